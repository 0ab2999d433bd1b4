"""The planner's side of weight_gradient.cuh."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cupyconv.arrays import dense_steps
from cupyconv.candidate import RESULT, Card, Launch
from cupyconv.lowering import Correlation, View
from cupyconv.raw_kernels import finish, parameters
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.gemm.main_loop import MainLoop, sum_constants
from cupyconv.raw_kernels.gemm.operand import Operand
from cupyconv.raw_kernels.gemm.search import Cuts, Many
from cupyconv.raw_kernels.gemm.tiling import Tiling
from cupyconv.raw_kernels.parameters import Constants, ceil_div, divisors

WAVES = np.array([1, 2, 3])  # more may fill the card better
BLOCK_CYCLES = 700  # for each 16 x 8 sums of a further block: writing them, and adding them up


def are_countable(c: Correlation, cuts: Cuts[Any]) -> Any:
    """Whether a cut's tiles and blocks have 32-bit numbers."""
    return (cuts.tiles < 2**31 - 2**16) & (
        cuts.boxes * (c.channels * c.filters * c.groups) < 2**31 * 16
    )


def octets_per_chunk(c: Correlation, fmt: Format) -> int:
    return min(fmt.step // 8, math.ceil(c.channels * fmt.parts / 8))


def share_tiles(c: Correlation, fmt: Format, cuts: Cuts[Any], filling: Many) -> tuple[Many, Many]:
    """A block's tiles, and the splits of the sum, of which `filling` would just fill the card."""
    wanted = np.minimum(
        np.maximum(np.floor(np.multiply.outer(WAVES, filling)), 1), finish.most_splits(c.swapped)
    )
    share = np.ceil(cuts.tiles / wanted)
    splits = np.ceil(cuts.tiles / share)
    overhead = BLOCK_CYCLES / fmt.mma_cycles * fmt.step / cuts.positions  # in tiles
    best = (np.ceil(splits / filling) * (share + overhead)).argmin(0)
    return best.choose(share), best.choose(splits)


class WeightGradient:
    """One way to cut up the pass, which then takes a main loop."""

    def __init__(
        self, route: finish.Route, tiling: Tiling, dy: Operand, rows: int, splits: int
    ) -> None:
        """`route` is that of the swapped correlation."""
        self._tiling, self._splits, self._split_stride = tiling, splits, route.split_stride
        self._c = c = route.correlation.swapped
        self._format = fmt = dy.format
        self._row_blocks = ceil_div(c.filters * fmt.parts, rows)
        self._channel_blocks = ceil_div(c.channels, tiling.input.chunks * fmt.chunk)
        self._share = ceil_div(tiling.tiles, splits)
        self.gradient = tiling.output(dy, rows // fmt.step)
        self.jobs = self._row_blocks * self._channel_blocks * tiling.boxes * c.groups * splits

    def sum_constants(self, chains: tuple[int, ...]) -> Constants:
        steps = self._tiling.positions // self._format.step
        return sum_constants(self._format, chains, steps, self._share, ragged=False)

    def launch(self, card: Card, loop: MainLoop, *others: View) -> Launch:
        c, tiling = self._c, self._tiling
        tap_strides = [abs(axis.w_stride) for axis in c.axes if axis.taps > 1]
        channels_fastest = abs(c.w.channel) < min(tap_strides, default=0)
        width = min(16 // c.w.dtype.itemsize, 4)
        params = tiling.fields(c, self.gradient)
        params += divisors(self._row_blocks, self._channel_blocks, c.groups)
        params += [tiling.tiles, self._splits, c.filters, c.channels, tiling.input.table]
        params += [self._split_stride, self._writes_vectors(channels_fastest, width)]
        params += [*parameters.view(c.x), *parameters.view(c.y), *parameters.view(c.w)]
        constants = {
            **tiling.constants(c),
            "BLENDS": c.blends and c.w.array == RESULT,
            "CHANNELS_FASTEST": channels_fastest,
            "ROWS_FASTEST": False,
            "WRITE_WIDTH": width,
        }
        return loop.launch(card, c, (c.x, c.y, c.bias, *others, c.w), constants, params)

    def _writes_vectors(self, channels_fastest: bool, width: int) -> bool:
        """Whether each `width` columns of a block are contiguous and aligned in dw."""
        c, dw = self._c, self._c.w
        counts = [dw.offset, dw.outer, dw.group, self._split_stride]
        if channels_fastest:
            contiguous = dw.channel == 1
            counts += [c.channels, *(axis.w_stride for axis in c.axes if axis.taps > 1)]
        else:
            dense = zip(c.axes, dense_steps([axis.taps for axis in c.axes], range(3)), strict=True)
            contiguous = all(axis.taps == 1 or axis.w_stride == step for axis, step in dense)
            contiguous &= self._tiling.boxes == 1 and dw.channel == c.taps
            counts += [c.channels * c.taps]
        return contiguous and math.gcd(*counts) % width == dw.misalignment == 0
