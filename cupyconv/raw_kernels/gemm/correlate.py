"""The planner's side of correlate.cuh: the forward pass and the input gradient."""

from __future__ import annotations

from dataclasses import replace
from math import gcd
from typing import Any

import numpy as np

from cupyconv.candidate import RESULT, Card, Launch
from cupyconv.lowering import Correlation, View
from cupyconv.raw_kernels import finish, parameters
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.gemm import operand, pack
from cupyconv.raw_kernels.gemm.main_loop import MainLoop, sum_constants
from cupyconv.raw_kernels.gemm.search import Cuts, Many
from cupyconv.raw_kernels.gemm.tiling import Tiling
from cupyconv.raw_kernels.parameters import Constants, ceil_div, divisors, greater, lesser

MOST_MERGED = 2  # output phases in one tile
LONE_STORE = 0.3  # cycles of a multiprocessor for each value, on an H100


def merge_phases(c: Correlation, most_spread: int = 0) -> Correlation:
    """Turn two output phases of the last axis into filters, which read the union of their inputs.

    Filter `2 * f + p` then gives output `2 * o + p` of filter f. Where both read the same inputs,
    its taps are `2 * t + 1 - p`. Otherwise they merge only if there are at most `most_spread` taps.
    """
    axis = c.axes[2]
    same_inputs = axis.taps % 2 == 0 and axis.before % 2 == 1
    fits = axis.taps <= most_spread if most_spread else same_inputs
    if axis.up != MOST_MERGED or axis.dilation > 1 or axis.outputs % 2 or axis.taps < 2 or not fits:
        return c
    last = axis._replace(
        outputs=axis.outputs // 2,
        taps=(axis.taps - axis.before % 2) // 2 + 1,
        before=axis.before // 2,
        up=1,
        w_stride=axis.w_stride * 2,
        y_stride=axis.y_stride * 2,
    )
    w = c.w._replace(offset=c.w.offset + axis.w_stride)
    return replace(c, filters=c.filters * 2, axes=(*c.axes[:2], last), w=w)


def unsplit_jobs(c: Correlation, fmt: Format, cuts: Cuts[Any]) -> Many:
    jobs: Many = cuts.tiles * c.groups * np.ceil(c.filters * fmt.parts / cuts.block.rows)
    return jobs


def are_countable(c: Correlation, fmt: Format, cuts: Cuts[Any]) -> Any:
    """Whether a cut's jobs and stages have 32-bit numbers, with room to step past the last."""
    return (unsplit_jobs(c, fmt, cuts) < 2**31 - 2**16) & (cuts.boxes * c.channels < 2**31)


def share_stages(c: Correlation, stages: Many, filling: Many, packed: Many) -> tuple[Many, Many]:
    """A job's stages, and the splits of the sum, of which `filling` would just fill the card."""
    affordable = (c.workspace_limit - packed) / finish.bytes_per_split(c)
    share = np.ceil(stages / greater(np.floor(lesser(filling, affordable)), 1))
    return share, np.ceil(stages / share)


def other_seconds(c: Correlation, packed: Many, splits: Many) -> Many:
    """Packing so many bytes of filters before, and adding up a split sum afterwards."""
    seconds: Many = pack.seconds(packed) + finish.seconds(c, splits)
    return seconds


def lone_store_seconds(merged: Correlation, card: Card) -> float:
    """More if rows are written a value at a time: they start at odd places, or phases alternate."""
    *outer, last = merged.axes
    row_step = gcd(merged.y.channel, *[axis.y_stride for axis in outer if axis.outputs > 1])
    lone = (row_step % 2 or last.up > 1) and not merged.filters_are_fastest
    return lone * merged.outputs * LONE_STORE / (card.multiprocessors * finish.CLOCK)


class Correlate:
    """One way to cut up the pass, which then takes a main loop."""

    def __init__(
        self, route: finish.Route, merged: Correlation, tiling: Tiling, rows: int, splits: int
    ) -> None:
        """`merged` is the route's correlation after `merge_phases`, and `tiling` is of that."""
        self._route, self._merged, self._tiling, self._splits = route, merged, tiling, splits
        c, self._format = route.correlation, tiling.input.operand.format
        self._row_blocks = ceil_div(merged.filters * self._format.parts, rows)
        self._parts = ceil_div(c.channels, tiling.input.chunks * self._format.chunk)
        self._stages = self._parts * tiling.boxes
        self.jobs = self._row_blocks * tiling.tiles * c.groups * splits
        self.phases = merged.filters // c.filters  # that are merged
        self.widest = 16 // c.y.dtype.itemsize  # of a store
        self.rows_fastest = c.filters_are_fastest and c.filters > 1

    def sum_constants(self, chains: tuple[int, ...], steps: int, terms: int = 1) -> Constants:
        """For stages of so many steps, each of which adds `terms` chunks to a sum."""
        c, fmt, tiling = self._merged, self._format, self._tiling
        whole = self._stages * tiling.input.chunks * tiling.taps
        ragged = c.upsamples or whole != ceil_div(c.channels, fmt.chunk) * c.taps
        fmt = fmt._replace(retire_steps=fmt.retire_steps // terms)
        return sum_constants(fmt, chains, steps, ceil_div(self._stages, self._splits), ragged)

    def launch(self, card: Card, loop: MainLoop, packed: pack.Packed, *others: View) -> Launch:
        c, tiling, route = self._merged, self._tiling, self._route
        axes = zip(c.axes, packed.tap_strides, strict=True)
        c = replace(c, axes=tuple([axis._replace(w_stride=stride) for axis, stride in axes]))
        params = tiling.fields(c, tiling.output(operand.gradient_of(c, self._format), 1))
        params += divisors(self._row_blocks, c.groups, self._parts)
        params += [self._stages, ceil_div(self._stages, self._splits), c.filters, c.channels]
        params += [packed.c.taps, route.split_stride, route.correlation.axes[2].y_stride]
        params += [self.writes_vectors(int(loop.constants["WRITE_WIDTH"]))]
        params += [*parameters.view(c.x), *parameters.view(c.y), *parameters.view(c.bias)]
        constants = {
            **tiling.constants(c),
            "BLENDS": c.blends and c.y.array == RESULT,
            "ROWS_FASTEST": self.rows_fastest,
            "MERGED_PHASES": self.phases,
        }
        return loop.launch(card, c, (c.x, packed.view, c.bias, *others, c.y), constants, params)

    def writes_vectors(self, width: int) -> bool:
        """Whether each `width` values along a tile's fastest axis are contiguous and aligned."""
        c, phases = self._route.correlation, self.phases
        y, (*outer, last) = c.y, c.axes
        counts = [
            y.offset,
            y.outer,
            y.group,
            *(a.y_stride for a in outer),
            self._route.split_stride,
        ]
        if self.rows_fastest:
            contiguous = y.channel == 1
            counts += [last.y_stride, c.filters]
        else:
            contiguous = last.y_stride == 1 and last.up == phases
            counts += [y.channel, self._tiling.tile[3] * phases, last.outputs]
        return contiguous and gcd(*counts) % width == y.misalignment == 0
