"""What both routes share: the records of tiles.cuh, and the launches of level.cu and repair.cu."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import NOTHING, Card, Launch
from cupyconv.lowering import Correlation, View, held, sum_type
from cupyconv.raw_kernels import parameters
from cupyconv.raw_kernels.parameters import Constants, Numbers, ceil_div, divisor, divisors
from cupyconv.raw_kernels.spectral.tiling import Tiling, lattice

THREADS = 256
NOTE = np.dtype(np.uint32)
PATCH_BYTES = 16384  # the sums that a block of repair.cu holds


class Track(NamedTuple):
    size: int
    cells: int
    stride: int
    start: int = 0
    per_tile: int = 0
    per_phase: int = 0
    per_box: int = 0
    per_tap_phase: int = 0
    step: int = 1


@dataclass(eq=False)
class Side:
    view: View
    strides: tuple[int, int, int, int]  # for a sample, a group, a filter and a channel
    tracks: list[Track]
    conjugate: bool = False  # of the values, as they are read into a tile
    extends: bool = False

    @functools.cached_property
    def params(self) -> list[int]:
        params = [self.view.offset, *self.strides]
        for t in self.tracks:
            params += [t.start, t.per_tile, t.per_phase, t.per_box, t.per_tap_phase]
            params += [*divisor(t.step), t.size, t.cells, t.stride]
        return params


def spectrum_type(c: Correlation) -> np.dtype[Any]:
    return np.result_type(sum_type(c.dtype), np.complex64)


def sides(c: Correlation, t: Tiling) -> tuple[Side, Side, Side]:
    """How the tiles lie in x, in w and in y."""
    data, filters, result = [], [], []
    for a, cut in zip(c.axes, t.cuts, strict=True):
        grid = lattice(a, c.upsamples)
        tile, box = cut.tile * (cut.tiles > 1), cut.box * (cut.boxes > 1)
        x_step, w_step, y_step = grid.x_step, grid.w_step, grid.phase_step * a.up
        starts = grid.x_start, tile * x_step, grid.x_phase, box * x_step, grid.x_tap_phase
        data.append(Track(a.inputs, min(cut.span, cut.size), a.x_stride, *starts, x_step))
        filters.append(Track(a.taps, cut.box, a.w_stride, 0, 0, 0, box * w_step, 1, w_step))
        y_start, y_tap_phase = (grid.x_start * a.up + a.before, -a.dilation * c.upsamples)
        starts = y_start, tile * y_step, a.up, 0, y_tap_phase
        result.append(Track(a.outputs, cut.tile, a.y_stride, *starts, y_step))
    x, w, y = c.x, c.w, c.y
    # The product conjugates the filter's spectrum, which alone would conjugate its taps too.
    conjugates_w = c.dtype.kind == "c" and not w.conjugate
    return (
        Side(x, (x.outer, x.group, 0, x.channel), data, x.conjugate, c.extends),
        Side(w, (0, w.group, w.outer, w.channel), filters, conjugates_w),
        Side(y, (y.outer, y.group, y.channel, 0), result),
    )


class Steps:
    """The launches that compute one correlation on a given tiling."""

    def __init__(self, c: Correlation, card: Card, t: Tiling, notes: tuple[int, int]) -> None:
        """`notes` are the scratch arrays for those of the data and of the filters."""
        self.c, self.card, self.t = c, card, t
        self.value = sum_type(c.dtype)
        self.data, self.filters, self.result = every = sides(c, t)
        self.data_notes, self.filter_notes = (held(array, NOTE) for array in notes)
        self.nothing = held(NOTHING, self.value)

        self.geometry = divisors(c.groups, c.filters, c.channels)
        self.geometry.append(parameters.boundary(c.boundary))
        for cut in t.cuts:
            self.geometry += divisors(cut.tiles, cut.phases, cut.boxes, cut.tap_phases)
        step = max(track.step for side in every for track in side.tracks)
        self.reach = max(c.reach, step * max(t.sizes))
        self.lattice: Constants = {"PHASED": step > 1, "UPSAMPLED": c.upsamples}

    def launch(
        self,
        name: str,
        arrays: tuple[View, ...],
        constants: Constants,
        params: list[int],
        blocks: int,
        *,
        threads: int = THREADS,
        shared: int = 0,
        reach: int = 0,
    ) -> Launch:
        source = f"spectral/{name}.cu", f"fft_{name}"
        numbers = Numbers(self.c.dtype, max(self.reach, reach))
        constants = {"THREADS": threads, **constants}
        return parameters.launch(
            source, self.card, numbers, arrays, constants, params, blocks, threads, shared
        )

    def level(
        self, tiles: View, notes: View, bundles: range, each: int, cells: int, scaled: bool
    ) -> Launch:
        """These bundles have `each` notes and `cells` cells. Those notes follow all merged ones."""
        t = self.t
        every = t.groups * (t.rows if notes is self.data_notes else t.columns)
        parts = min(
            ceil_div(4 * self.card.multiprocessors, len(bundles)), ceil_div(cells, 64 * THREADS)
        )
        params = [*divisor(parts), bundles.start, every, each, cells, cells // each]
        arrays = (self.nothing,) * 3 + (notes, self.nothing, tiles)
        return self.launch("level", arrays, {"SCALED": scaled}, params, len(bundles) * parts)

    def repair(self) -> Launch:
        c, t = self.c, self.t
        most = PATCH_BYTES // self.value.itemsize
        patch = [cut.tile for cut in t.cuts]
        while math.prod(patch) > most:
            a = patch.index(max(patch))
            patch[a] = ceil_div(patch[a], 2)
        patches = [ceil_div(cut.tile, n) for cut, n in zip(t.cuts, patch, strict=True)]
        boxes = [cut.box for cut in t.cuts]
        windows = [n + box - 1 for n, box in zip(patch, boxes, strict=True)]
        words = [n for *rest, last in (windows, boxes) for n in (*rest, ceil_div(last, 32))]
        jobs = t.sum_tiles * math.prod(patches)
        blocks = min(jobs, 4 * self.card.multiprocessors)
        params = [jobs, blocks, t.terms]
        params += divisors(t.columns, *patches, *patch, *words)
        tracks = [
            track._replace(cells=cut.span)
            for track, cut in zip(self.data.tracks, t.cuts, strict=True)
        ]
        params += (
            self.geometry
            + replace(self.data, tracks=tracks).params
            + self.filters.params
            + self.result.params
        )
        constants: Constants = {
            "RANK": len(c.axes),
            **self.lattice,
            "EXTENDED": c.extends,
            "CONJUGATE_X": c.x.conjugate,
            "CONJUGATE_W": c.w.conjugate,
            "MOST_OUTPUTS": most,
        }
        arrays = c.x, c.w, self.nothing, self.data_notes, self.filter_notes, c.y
        return self.launch("repair", arrays, constants, params, blocks, reach=jobs)
