"""Cuts a correlation into the tiles that cuFFT transforms: overlap-save, on sub-lattices.

Stride, dilation and upsampling are taken apart first. On each axis the outputs fall into *phases*
and the taps into *tap phases*, such that each pair is a dense correlation on evenly spaced inputs.
So no zeros are inserted and no outputs thrown away. Each phase is then cut into *tiles* of outputs,
and each tap phase into *boxes* of taps. A weight gradient has one tile and many boxes.
"""

from __future__ import annotations

import bisect
import math
from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import Card
from cupyconv.lowering import Axis, Correlation, sum_type
from cupyconv.raw_kernels.parameters import ceil_div

# The sizes that cuFFT transforms at the speed of memory on an H100; 96, 200 and 1280 are among
# those that it does not. A short list also lets it reuse its kernels for new image sizes.
SIZES = [1, *range(2, 22, 2), 24, 28, 32, 36, 40, 48, 56, 64, 72, 80, 100, 112, 128, 144, 160, 192]
SIZES += [2**power for power in range(8, 26)]
ALIGNMENT = 128  # bytes from one tile to the next come in whole cache lines

# H100, in seconds for each byte of tiles. cuFFT makes one pass over memory for each axis.
TRANSFORM, COPY, STREAM = 0.8e-12, 0.75e-12, 0.37e-12
# The passes that an axis of so many bytes costs. A long one does not fit in shared memory.
PASSES = (8, 64, 2**16, 2**17, 2**18, 2**19), (1.6, 1.0, 1.1, 1.45, 2.0, 4.7)
PRODUCT_BYTES_PER_SECOND = 1.9e11  # a multiprocessor's multiply-adds, times the bytes of a sum
TERM_SECONDS = 0.2e-6  # one warp's wait for a term
HOST_SECONDS = 8e-5  # for all the launches of one piece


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


class Tiling(NamedTuple):
    """The matrix product that a correlation becomes; tiles.cuh explains it."""

    cuts: tuple[Cut, ...]
    groups: int
    rows: Any
    columns: Any
    terms: Any
    cells: Any  # elements from one tile to the next
    itemsize: int

    @property
    def bundles(self) -> Any:
        return self.groups * (self.rows + self.columns)

    @property
    def operand_bytes(self) -> Any:
        return self.bundles * self.terms * self.cells * self.itemsize

    @property
    def sum_bytes(self) -> Any:
        return self.groups * self.rows * self.columns * self.cells * self.itemsize

    @property
    def mark_words(self) -> Any:
        return 1 + self.bundles * (self.cells // 32 + 4)

    @property
    def work_bytes(self) -> Any:
        """Set aside for cuFFT, which at these sizes needs at most a copy of what it transforms."""
        return np.maximum(self.operand_bytes, self.sum_bytes)

    @property
    def bytes(self) -> Any:
        return self.operand_bytes + self.sum_bytes + 4 * self.mark_words + self.work_bytes


def pitches(cuts: tuple[Cut, ...], dtype: np.dtype[Any]) -> list[Any]:
    """A tile's shape in memory. A real transform of n cells gives n / 2 + 1 complex ones."""
    return [*[cut.size for cut in cuts[:-1]], cuts[-1].size + 2 * (dtype.kind != "c")]


def tiling(c: Correlation, cuts: tuple[Cut, ...]) -> Tiling:
    itemsize = sum_type(c.dtype).itemsize
    line = ALIGNMENT // itemsize
    tap_phases = math.prod([cut.tap_phases for cut in cuts])
    return Tiling(
        cuts,
        c.groups,
        rows=c.batch * math.prod([cut.phases * cut.tiles for cut in cuts]),
        columns=c.filters * (tap_phases if c.upsamples else 1),
        terms=c.channels
        * math.prod([cut.boxes for cut in cuts])
        * (1 if c.upsamples else tap_phases),
        cells=ceil_div(math.prod(pitches(cuts, c.dtype)), line) * line,
        itemsize=itemsize,
    )


def best(c: Correlation, card: Card, whole: list[bool], limit: int) -> tuple[float, Tiling]:
    """The fastest tiling within `limit` bytes and its seconds, or else the smallest.

    An axis is `whole` unless `c` stands for several pieces that lie at different places on it.
    """
    options = [_cuts(c, axis, entire) for axis, entire in zip(c.axes, whole, strict=True)]
    grids = []
    for place, cuts in enumerate(options):
        fields = np.array(cuts, float).T
        grids.append(Cut(*fields.reshape(7, -1, *[1] * (len(options) - 1 - place))))
    many = tiling(c, tuple(grids))
    times, sizes = _seconds(c, card, many), many.bytes
    ranking = np.where(sizes <= limit, times, np.inf) if sizes.min() <= limit else sizes
    index = np.unravel_index(ranking.argmin(), ranking.shape)
    chosen = tuple([cuts[i] for cuts, i in zip(options, index, strict=True)])
    return float(times[index]), tiling(c, chosen)


def _cuts(c: Correlation, axis: Axis, whole: bool) -> list[Cut]:
    """The cuts of an axis that waste less than any with a shorter transform."""
    grid = lattice(axis, c.upsamples)
    places, taps = grid.places, grid.taps
    short, long = sorted((places, taps))
    # Padding zeros at both ends of a lone tile may share cells, since the transform wraps round.
    reach = (grid.phases - 1) * grid.x_phase + (grid.tap_phases - 1) * grid.x_tap_phase
    leading = ceil_div(-grid.x_start - reach, grid.x_step)
    trailing = places + taps - 1 - ceil_div(axis.inputs - grid.x_start, grid.x_step)
    shared = max(min(leading, trailing), 0) if whole and not c.extends else 0
    enough = max(places + taps - 1 - shared, long)

    least = max(short, 1 + (axis is c.axes[-1]))
    found: list[Cut] = []
    covered = math.inf
    for size in SIZES[bisect.bisect_left(SIZES, least) :]:
        run = long if size >= enough else size - short + 1
        count = ceil_div(long, run)
        if (size + 2) * count < 0.98 * covered:
            covered = (size + 2) * count
            cut = Cut(size, places, 1, taps, 1, grid.phases, grid.tap_phases)
            if places >= taps:
                found.append(cut._replace(tile=run, tiles=count))
            else:
                found.append(cut._replace(box=run, boxes=count))
        if count == 1:
            break
    return found


def _seconds(c: Correlation, card: Card, t: Tiling) -> Any:
    passes = sum((cut.size > 1) * np.interp(cut.size * t.itemsize, *PASSES) for cut in t.cuts)
    tile_bytes = t.groups * t.cells * t.itemsize
    filter_bytes = tile_bytes * t.columns * t.terms
    moved = t.operand_bytes + t.sum_bytes
    copying = (t.operand_bytes - filter_bytes / 2 + c.outputs * t.itemsize) * COPY

    rows, columns = np.ceil(t.rows / 4), np.ceil(t.columns / 4)
    arithmetic = t.sum_bytes * t.terms / (PRODUCT_BYTES_PER_SECOND * card.multiprocessors)
    warps = np.ceil(tile_bytes / 256) * rows * columns
    waiting = np.ceil(warps / (16 * card.multiprocessors)) * t.terms * TERM_SECONDS
    product = np.maximum(np.hypot(moved * STREAM, arithmetic), waiting)
    return np.hypot(moved * passes * TRANSFORM + copying + product, HOST_SECONDS)
