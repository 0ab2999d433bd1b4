"""The planner's side of weight_gradient.cuh."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cupyconv.candidate import SCRATCH, Candidate, Card
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import finish, parameters
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.gemm.main_loop import MainLoop, sum_constants
from cupyconv.raw_kernels.gemm.operand import Operand
from cupyconv.raw_kernels.gemm.search import Cuts, Many
from cupyconv.raw_kernels.gemm.tiling import Tiling
from cupyconv.raw_kernels.parameters import Constants, ceil_div, divisors


def are_countable(c: Correlation, cuts: Cuts[Any]) -> Many:
    """Whether a cut's tiles and blocks have 32-bit numbers."""
    return (cuts.tiles < 2**31 - 2**16) & (cuts.boxes * (c.channels * c.filters * c.groups) < 2**31 * 16)


def octets_per_chunk(c: Correlation, fmt: Format) -> int:
    return min(fmt.step // 8, math.ceil(c.channels * fmt.parts / 8))


def share_tiles(c: Correlation, tiles: Many, filling: Many) -> tuple[Many, Many]:
    """A block's tiles, and the splits of the sum, of which `filling` would just fill the card."""
    # One wave of blocks, or up to three if those fill the card clearly better.
    one, two, three = (np.maximum(np.floor(waves * filling), 1) for waves in (1, 2, 3))
    wanted = np.where(one > 0.93 * filling, one, np.where(two > 1.86 * filling, two, three))
    share = np.ceil(tiles / np.minimum(wanted, finish.most_splits(c.swapped())))
    return share, np.ceil(tiles / share)


class WeightGradient:
    """One way to cut up the pass, which then takes a main loop."""

    def __init__(
        self, c: Correlation, card: Card, tiling: Tiling, dy: Operand, rows: int, splits: int
    ) -> None:
        self._card, self._tiling, self._rows, self._splits = card, tiling, rows, splits
        self._route = finish.route(c.swapped(), card, splits, SCRATCH)
        self._format = fmt = dy.format
        self._row_blocks = ceil_div(c.filters * fmt.parts, rows)
        self._channel_blocks = ceil_div(c.channels, tiling.input.chunks * fmt.chunk)
        self._share = ceil_div(tiling.tiles, splits)
        self.gradient = tiling.output(dy, rows // fmt.step)
        self.jobs = self._row_blocks * self._channel_blocks * tiling.boxes * c.groups * splits

    def sum_constants(self, chains: tuple[int, ...]) -> Constants:
        steps = self._tiling.positions // self._format.step
        return sum_constants(self._format, chains, steps, self._share, ragged=False)

    def candidate(self, loop: MainLoop, seconds: float) -> Candidate:
        route, tiling = self._route, self._tiling
        c = route.correlation.swapped()
        params = tiling.fields(c, self.gradient)
        params += divisors(self._row_blocks, self._channel_blocks, c.groups)
        params += [tiling.tiles, self._splits, c.filters, c.channels, tiling.input.table]
        params += [route.split_stride]
        params += [*parameters.view(c.x), *parameters.view(c.y), *parameters.view(c.w)]
        tap_strides = [abs(axis.w_stride) for axis in c.axes if axis.taps > 1]
        constants = {
            **tiling.constants(c),
            "CHANNELS_FASTEST": abs(c.w.channel) < min(tap_strides, default=0),
            "ROWS_FASTEST": False,
            "WRITE_WIDTH": 1,
        }
        launch = loop.launch(self._card, c, (c.x, c.y, c.bias, c.w), constants, params)
        method = tiling.explain(loop.instruction, self._rows, self._splits)
        return Candidate("gemm", method, seconds, (launch, *route.launches), route.scratch)
