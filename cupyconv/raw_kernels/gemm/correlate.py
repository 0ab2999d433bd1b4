"""The planner's side of correlate.cuh: the forward pass and the input gradient."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from cupyconv.candidate import SCRATCH, Candidate, Card
from cupyconv.lowering import Correlation, held
from cupyconv.raw_kernels import finish, parameters
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.gemm import operand, pack
from cupyconv.raw_kernels.gemm.main_loop import MainLoop, sum_constants
from cupyconv.raw_kernels.gemm.search import Cuts, Many
from cupyconv.raw_kernels.gemm.tiling import Tiling
from cupyconv.raw_kernels.parameters import Constants, ceil_div, divisors

MOST_MERGED = 2  # output phases in one tile


def merge_phases(c: Correlation) -> Correlation:
    """Turn the output phases of the last axis into filters, if they all read the same inputs.

    Filter `f * up + p` then gives output `o * up + p` of filter f, from taps `t * up + up - 1 - p`.
    """
    axis = c.axes[2]
    up = axis.up
    whole_groups = math.gcd(axis.taps, axis.outputs, axis.before + 1) % up == 0
    if up != MOST_MERGED or axis.dilation > 1 or not whole_groups:
        return c
    last = axis._replace(
        outputs=axis.outputs // up,
        taps=axis.taps // up,
        before=axis.before // up,
        up=1,
        w_stride=axis.w_stride * up,
        y_stride=axis.y_stride * up,
    )
    w = c.w._replace(offset=c.w.offset + (up - 1) * axis.w_stride)
    return replace(c, filters=c.filters * up, axes=(*c.axes[:2], last), w=w)


def unsplit_jobs(c: Correlation, fmt: Format, cuts: Cuts[Any]) -> Many:
    jobs: Many = cuts.tiles * c.groups * np.ceil(c.filters * fmt.parts / cuts.block.rows)
    return jobs


def are_countable(c: Correlation, fmt: Format, cuts: Cuts[Any]) -> Many:
    """Whether a cut's jobs and stages have 32-bit numbers, with room to step past the last."""
    return (unsplit_jobs(c, fmt, cuts) < 2**31 - 2**16) & (cuts.boxes * c.channels < 2**31)


def affordable_splits(c: Correlation, fmt: Format, rows: Many) -> Many:
    room = c.workspace_limit - pack.packed_bytes(c, fmt, rows)
    splits: Many = np.maximum(np.floor(room / finish.bytes_per_split(c)), 1)
    return splits


def other_seconds(c: Correlation, fmt: Format, rows: Many, splits: Many) -> Many:
    """Packing the filters before, and adding up a split sum afterwards."""
    packing = finish.LAUNCH_SECONDS + pack.packed_bytes(c, fmt, rows) / finish.BYTES_PER_SECOND
    seconds: Many = packing + finish.seconds(c, splits)
    return seconds


class Correlate:
    """One way to cut up the pass, which then takes a main loop."""

    def __init__(self, c: Correlation, card: Card, tiling: Tiling, rows: int, splits: int) -> None:
        """`tiling` is that of c with its phases merged."""
        self._card, self._tiling, self._rows, self._splits = card, tiling, rows, splits
        self._route = finish.route(c, card, splits, SCRATCH + 1)
        plain = self._route.correlation
        self._merged, self._format = merge_phases(plain), tiling.input.operand.format
        self._row_blocks = ceil_div(self._merged.filters * self._format.parts, rows)
        self._parts = ceil_div(c.channels, tiling.input.chunks * self._format.chunk)
        self._stages = self._parts * tiling.boxes
        self.steps = tiling.input.chunks * tiling.taps  # in a stage
        self.jobs = self._row_blocks * tiling.tiles * c.groups * splits
        self.phases = self._merged.filters // c.filters  # that are merged
        self.widest = 16 // plain.y.dtype.itemsize  # of a store
        self.rows_fastest = plain.filters_are_fastest and plain.filters > 1

    def sum_constants(self, chains: tuple[int, ...]) -> Constants:
        c, fmt = self._merged, self._format
        ragged = c.upsamples or self._stages * self.steps != ceil_div(c.channels, fmt.chunk) * c.taps
        return sum_constants(fmt, chains, self.steps, ceil_div(self._stages, self._splits), ragged)

    def candidate(self, loop: MainLoop, seconds: float, row_group: int = 2) -> Candidate:
        c, card, fmt, route, tiling = self._merged, self._card, self._format, self._route, self._tiling
        plain, packed = route.correlation, held(SCRATCH, c.dtype)
        phases, last = self.phases, plain.axes[2]
        packing = pack.launch(c, card, fmt, self._rows, row_group, packed, phases, -last.w_stride)
        strides = (c.axes[1].taps * c.axes[2].taps, c.axes[2].taps, 1)
        axes = (axis._replace(w_stride=s) for axis, s in zip(c.axes, strides, strict=True))
        c = replace(c, axes=tuple(axes))

        params = tiling.fields(c, tiling.output(operand.gradient_of(c, fmt), 1))
        params += divisors(self._row_blocks, c.groups, self._parts)
        params += [self._stages, ceil_div(self._stages, self._splits), c.filters, c.channels, c.taps]
        params += [route.split_stride, last.y_stride, self.writes_vectors(int(loop.constants["WRITE_WIDTH"]))]
        params += [*parameters.view(c.x), *parameters.view(c.y), *parameters.view(c.bias)]
        constants = {
            **tiling.constants(c),
            "ROWS_FASTEST": self.rows_fastest,
            "MERGED_PHASES": phases,
        }
        launch = loop.launch(card, c, (c.x, packed, c.bias, c.y), constants, params)
        method = tiling.explain(loop.instruction, self._rows, self._splits)
        scratch = (pack.packed_bytes(c, fmt, self._rows), *route.scratch)
        return Candidate("gemm", method, seconds, (packing, launch, *route.launches), scratch)

    def writes_vectors(self, width: int) -> bool:
        """Whether each `width` values along a tile's fastest axis are contiguous and aligned."""
        c, phases = self._route.correlation, self.phases
        y, (*outer, last) = c.y, c.axes
        counts = [y.offset, y.outer, y.group, *(a.y_stride for a in outer), self._route.split_stride]
        if self.rows_fastest:
            contiguous = y.channel == 1
            counts += [last.y_stride, c.filters]
        else:
            contiguous = last.y_stride == 1 and last.up == phases
            counts += [y.channel, self._tiling.tile[3] * phases, last.outputs]
        return contiguous and math.gcd(*counts) % width == y.misalignment == 0
