"""What either main loop, mma.sync or wgmma, adds to the launch of a pass."""

from __future__ import annotations

from typing import NamedTuple

from cupyconv.candidate import Card, Launch
from cupyconv.lowering import Correlation, View
from cupyconv.raw_kernels import parameters
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.parameters import Constants, ceil_div


class MainLoop(NamedTuple):
    source: tuple[str, str]
    constants: Constants
    layout: list[int]  # the fields of `Layout`
    blocks: int
    threads: int
    shared_bytes: int
    most_shared_bytes: int = 0

    def launch(
        self,
        card: Card,
        c: Correlation,
        arrays: tuple[View, ...],
        constants: Constants,
        params: list[int],
    ) -> Launch:
        """Given what the pass itself compiles in, and its fields of `Params`."""
        constants, params = constants | self.constants, params + self.layout
        return parameters.launch(self.source, card, c, arrays, constants, params, *self[3:])


def sum_constants(
    fmt: Format, chains: tuple[int, ...], steps: int, stages: int, ragged: bool
) -> Constants:
    """Those of sums.cuh, for `stages` stages of `steps` steps; fewer if `ragged`."""
    # Longer chains would lose accuracy, and a remainder runs slower than a whole chain.
    chain = min(chains, key=lambda length: ceil_div(steps, length) + steps % length / 4)
    return {
        "FORMAT": fmt.name,
        "CHAIN": chain,
        "TAIL": ragged or steps % chain != 0,
        "SHORT_CHAINS": fmt.short_chains,
        "LONG_SUM": stages * ceil_div(steps, chain) * chain > 1.5 * fmt.retire_steps,
        "RETIRE_STEPS": fmt.retire_steps,
    }
