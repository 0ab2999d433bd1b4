"""Cuts a correlation into the tiles that are transformed: overlap-save, on sub-lattices.

Stride, dilation and upsampling are taken apart first. On each axis the outputs fall into *phases*
and the taps into *tap phases*, such that each pair is a dense correlation on evenly spaced inputs.
So no zeros are inserted and no outputs thrown away. Each phase is then cut into *tiles* of outputs,
and each tap phase into *boxes* of taps. A weight gradient has one tile and many boxes.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cupyconv.lowering import Axis, Correlation
from cupyconv.raw_kernels.parameters import ceil_div
from cupyconv.raw_kernels.typical import LEAST_UNUSUAL


class Lattice(NamedTuple):
    """One axis: place q of phase r meets tap u of tap phase a, at the input

    x_start + r * x_phase + a * x_tap_phase + (q + u) * x_step.
    """

    phases: int
    phase_step: int
    places: int  # in a phase
    tap_phases: int
    taps: int  # in a tap phase
    x_start: int
    x_phase: int
    x_tap_phase: int
    x_step: int
    w_step: int


def lattice(a: Axis, upsampled: bool) -> Lattice:
    """Tap phases are summed over; but if `upsampled`, each output is reached by only one."""
    if upsampled:
        step, tap_phases = a.input_step, min(a.tap_step, a.taps)
        first = -(a.before // a.up) // step
        # The most places, wherever the outputs start, so that it holds for every piece.
        places = (a.outputs - 1 + (tap_phases - 1) * a.dilation) // (a.up * step) + 1
        places += a.up * step > 1
        return Lattice(
            min(step, a.inputs), step, places, tap_phases, a.taps_per_output,
            first * step, 1, 0, step, a.tap_step,
        )  # fmt: skip
    common = math.gcd(a.stride, a.dilation)
    step, tap_step = a.dilation // common, a.stride // common
    return Lattice(
        min(step, a.outputs), step, ceil_div(a.outputs, step),
        min(tap_step, a.taps), ceil_div(a.taps, tap_step),
        -a.before, a.stride, a.dilation, a.stride * step, tap_step,
    )  # fmt: skip


class Cut(NamedTuple):
    """How one axis is cut. The fields may be arrays, which then hold many cuts."""

    size: Any  # of the transform
    tile: Any
    tiles: Any
    box: Any
    boxes: Any
    phases: Any
    tap_phases: Any

    @property
    def span(self) -> Any:
        """The cells that the outputs read. Those past `size` are the first ones again."""
        return self.tile + self.box - 1


class Tiling(NamedTuple):
    """The matrix product that a correlation becomes; tiles.cuh explains it."""

    cuts: tuple[Cut, ...]
    groups: int
    rows: Any
    columns: Any
    terms: Any

    @property
    def sizes(self) -> tuple[Any, ...]:
        return tuple([cut.size for cut in self.cuts])

    @property
    def data_tiles(self) -> Any:
        return self.groups * self.rows * self.terms

    @property
    def filter_tiles(self) -> Any:
        return self.groups * self.columns * self.terms

    @property
    def sum_tiles(self) -> Any:
        return self.groups * self.rows * self.columns


def tiling(c: Correlation, cuts: Sequence[Cut]) -> Tiling:
    tap_phases = math.prod([cut.tap_phases for cut in cuts])
    return Tiling(
        tuple(cuts),
        c.groups,
        rows=c.batch * math.prod([cut.phases * cut.tiles for cut in cuts]),
        columns=c.filters * (tap_phases if c.upsamples else 1),
        terms=c.channels
        * math.prod([cut.boxes for cut in cuts])
        * (1 if c.upsamples else tap_phases),
    )


def every_tiling(c: Correlation, options: list[list[Cut]]) -> Tiling:
    """A tiling of arrays, with an axis for the options of each axis."""
    grids = []
    for place, some in enumerate(options):
        fields = np.array(some, float).T
        grids.append(Cut(*fields.reshape(7, -1, *[1] * (len(options) - 1 - place))))
    return tiling(c, grids)


def tiling_at(c: Correlation, options: list[list[Cut]], flat_index: Any) -> Tiling:
    index = np.unravel_index(flat_index, list(map(len, options)))
    return tiling(c, [some[i] for some, i in zip(options, index, strict=True)])


def lone_size(axis: Axis, grid: Lattice, zeros_at_ends: bool) -> int:
    """The shortest transform that takes the axis in one tile."""
    span = grid.places + grid.taps - 1
    # Padding zeros at both ends may share cells, since the transform wraps round.
    reach = (grid.phases - 1) * grid.x_phase + (grid.tap_phases - 1) * grid.x_tap_phase
    leading = ceil_div(-grid.x_start - reach, grid.x_step)
    trailing = span - ceil_div(axis.inputs - grid.x_start, grid.x_step)
    shared: int = max(min(leading, trailing), 0) * zeros_at_ends
    return max(span - shared, grid.places, grid.taps)


def cuts(
    c: Correlation, axis: Axis, sizes: Sequence[int], whole: bool = True, rounded: bool = False
) -> list[Cut]:
    """The cuts of an axis that waste less than any with a shorter transform.

    The axis is `whole` unless `c` stands for several pieces that lie at different places on it.
    If it is `rounded`, it stands for many lengths, and the cuts have their average count of tiles.
    """
    grid = lattice(axis, c.upsamples)
    places, taps = grid.places, grid.taps
    short, long = sorted((places, taps))
    enough = lone_size(axis, grid, whole and not c.extends)

    rounded &= long >= LEAST_UNUSUAL - 2
    least = max(short, 1 + (axis is c.axes[-1]))
    found: list[Cut] = []
    covered = math.inf
    for size in sizes[bisect.bisect_left(sizes, least) :]:
        run = long if size >= enough and not rounded else size - short + 1
        if run < long and axis is c.axes[-1]:  # then tiles start on whole sectors
            run -= run % math.gcd(32, 1 << max(run.bit_length() - 6, 0))
        count = max(long / run + 0.5, 1) if rounded else ceil_div(long, run)
        if (size + 2) * count < 0.98 * covered:
            covered = (size + 2) * count
            cut = Cut(size, places, 1, taps, 1, grid.phases, grid.tap_phases)
            if places >= taps:
                found.append(cut._replace(tile=run, tiles=count))
            else:
                found.append(cut._replace(box=run, boxes=count))
        if count == 1:
            break
    # A transform of just the axis's length wraps round as that boundary does.
    wraps = c.extends and c.boundary == "wrap" and grid.x_step == 1 and not c.upsamples
    if wraps and max(long, least) <= axis.inputs < enough and axis.inputs in sizes:
        found.append(Cut(axis.inputs, places, 1, taps, 1, grid.phases, grid.tap_phases))
    return found
