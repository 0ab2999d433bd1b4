"""The general route: tiles of any size are copied out, and cuFFT transforms them in place."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cupyconv.candidate import SCRATCH, Call, Card, Launch
from cupyconv.libraries.cufft import Transform
from cupyconv.lowering import Correlation, View, held, sum_type
from cupyconv.raw_kernels import parameters
from cupyconv.raw_kernels.parameters import (
    Constants,
    ceil_div,
    divisors,
    power_of_two,
    rounded_up,
)
from cupyconv.raw_kernels.spectral import cost, product, tiling
from cupyconv.raw_kernels.spectral.steps import NOTE, THREADS, Side, Steps, spectrum_type
from cupyconv.raw_kernels.spectral.tiling import Tiling

DATA, FILTERS, SUMS, DATA_NOTES, FILTER_NOTES, NEXT_SCRATCH = range(SCRATCH, SCRATCH + 6)
PER_THREAD = 8  # cells that a thread gathers or scatters
ALIGNMENT = 128  # bytes from one tile to the next come in whole cache lines

# The sizes that cuFFT transforms at the speed of memory on an H100; 96, 200 and 1280 are among
# those that it does not. A short list also lets it reuse its kernels for new image sizes.
SIZES = [1, *range(2, 22, 2), 24, 28, 32, 36, 40, 48, 56, 64, 72, 80, 100, 112, 128, 144, 160, 192]
SIZES += [2**power for power in range(8, 26)]

# H100, in seconds for each byte of tiles. cuFFT makes one pass over memory for each axis.
TRANSFORM, COPY = 0.8e-12, 0.75e-12
# The passes that an axis of so many bytes costs. A long one does not fit in shared memory.
PASSES = (8, 64, 2**16, 2**17, 2**18, 2**19), (1.6, 1.0, 1.1, 1.45, 2.0, 4.7)
HOST_SECONDS = 9e-5  # for all the launches of one piece


def best(c: Correlation, card: Card, whole: list[bool], limit: int) -> tuple[float, Tiling]:
    """The fastest tiling within `limit` bytes and its seconds, or else the smallest."""
    options = [tiling.cuts(c, a, SIZES, entire) for a, entire in zip(c.axes, whole, strict=True)]
    many = tiling.every_tiling(c, options)
    times, sizes = _seconds(c, card, many), total_bytes(c, many)
    index = (np.where(sizes <= limit, times, np.inf) if sizes.min() <= limit else sizes).argmin()
    return float(times.flat[index]), tiling.tiling_at(c, options, index)


def scratch(c: Correlation, t: Tiling) -> tuple[Any, ...]:
    cells = _cells(c, t)
    tiles = [
        n * cells * sum_type(c.dtype).itemsize for n in (t.data_tiles, t.filter_tiles, t.sum_tiles)
    ]
    # A smaller piece may round up otherwise, but no block of gather.cu has less than this.
    notes = (t.terms * (cells // THREADS + 1) + 1) * NOTE.itemsize * t.groups
    return (*tiles, t.rows * notes, t.columns * notes)


def work_bytes(c: Correlation, t: Tiling) -> Any:
    """Set aside for cuFFT, which at these sizes needs at most a copy of what it transforms."""
    data, filters, sums, *_ = scratch(c, t)
    return np.maximum(np.maximum(data, filters), sums)


def total_bytes(c: Correlation, t: Tiling) -> Any:
    return sum(scratch(c, t)) + work_bytes(c, t)


def _pitches(c: Correlation, t: Tiling) -> list[Any]:
    """A tile's shape in memory. A real transform of n cells gives n / 2 + 1 complex ones."""
    return [*t.sizes[:-1], t.sizes[-1] + 2 * (c.dtype.kind != "c")]


def _cells(c: Correlation, t: Tiling) -> Any:
    """Elements from one tile to the next."""
    line = ALIGNMENT // sum_type(c.dtype).itemsize
    return rounded_up(math.prod(_pitches(c, t)), line)


def _seconds(c: Correlation, card: Card, t: Tiling) -> Any:
    itemsize = sum_type(c.dtype).itemsize
    passes = sum((size > 1) * np.interp(size * itemsize, *PASSES) for size in t.sizes)
    data, filters, sums, *_ = scratch(c, t)
    transforms = (data + filters + sums) * passes * TRANSFORM
    copying = (data + filters / 2 + c.outputs * itemsize) * COPY
    copying += _strided_seconds(c)
    multiplying = product.seconds(card, t, _cells(c, t) * itemsize)
    return np.hypot(transforms + copying + multiplying, HOST_SECONDS)


def _strided_seconds(c: Correlation) -> float:
    """What gather.cu loses on operands whose last axis is not contiguous."""
    last, channels = c.axes[-1], c.groups * c.channels
    inputs = c.batch * math.prod([axis.inputs for axis in c.axes])
    return channels * (
        inputs * cost.strided_seconds(last.x_stride, c.x.dtype.itemsize)
        + c.filters * c.taps * cost.strided_seconds(last.w_stride, c.w.dtype.itemsize)
    )


class LibrarySteps(Steps):
    def __init__(self, c: Correlation, card: Card, t: Tiling) -> None:
        super().__init__(c, card, t, (DATA_NOTES, FILTER_NOTES))
        self.cells = _cells(c, t)
        self.reach = max(self.reach, self.cells, c.outputs // 2)

    def all(self) -> list[Launch | Call]:
        c, t = self.c, self.t
        points = self.cells * self.value.itemsize // spectrum_type(c).itemsize
        return [
            *self._spectra(self.filters, FILTERS, self.filter_notes, 1, t.columns),
            *self._spectra(self.data, DATA, self.data_notes, t.rows, 1),
            product.launch(c, self.card, t, points, (DATA, FILTERS, SUMS)),
            self._transform(SUMS, t.sum_tiles, inverse=True),
            self._scatter(),
            self.repair(),
        ]

    def _spectra(
        self, side: Side, array: int, notes: View, rows: int, columns: int
    ) -> list[Launch | Call]:
        c, t, tiles = self.c, self.t, held(array, self.value)
        chunk, bundles = power_of_two(c.channels, PER_THREAD), rows * t.groups * columns
        spots = ceil_div(self.cells, PER_THREAD // chunk * 32) * 32
        chunks = ceil_div(c.channels, chunk)
        jobs = spots * chunks * (t.terms // c.channels)
        parts = ceil_div(jobs, THREADS)
        params = [jobs, parts, t.terms, self.cells]
        params += divisors(bundles, columns, spots, chunks, *_pitches(c, t))
        constants: Constants = {
            "RANK": len(c.axes),
            **self.lattice,
            "EXTENDED": side.extends,
            "CONJUGATES": side.conjugate,
            "CHUNK": chunk,
            "SPOTS": PER_THREAD // chunk,
        }
        arrays = side.view, self.nothing, self.nothing, notes, self.nothing, tiles
        params += self.geometry + side.params
        return [
            self.launch("gather", arrays, constants, params, bundles * parts),
            self.level(tiles, notes, range(bundles), parts, t.terms * self.cells, scaled=False),
            self._transform(array, bundles * t.terms, inverse=False),
        ]

    def _transform(self, array: int, count: int, inverse: bool) -> Call:
        *outer, last = self.t.sizes
        shape = (*[size for size in outer if size > 1], last)
        return Call(Transform(shape, self.cells, count, self.value, inverse), (array,))

    def _scatter(self) -> Launch:
        c, t = self.c, self.t
        chunk = power_of_two(c.filters, PER_THREAD)
        spots = ceil_div(math.prod([axis.outputs for axis in c.axes]), PER_THREAD // chunk)
        chunks = ceil_div(c.filters, chunk)
        jobs = c.batch * c.groups * chunks * spots
        params = [jobs, c.filters, t.columns, self.cells, math.prod(t.sizes)]
        params += divisors(c.groups, spots, chunks)
        params += parameters.view(c.y) + parameters.view(c.bias)
        for axis, cut, pitch in zip(c.axes, t.cuts, _pitches(c, t), strict=True):
            grid = tiling.lattice(axis, c.upsamples)
            params += parameters.axis(axis)
            params += divisors(axis.outputs, grid.phase_step, cut.tile)
            params += [cut.phases, cut.tap_phases, cut.tiles, pitch, grid.x_start]
        constants: Constants = {
            "RANK": len(c.axes),
            **self.lattice,
            "CHUNK": chunk,
            "SPOTS": PER_THREAD // chunk,
            "GROUPS_FASTEST": c.groups > 1 and c.filters_are_fastest,
        }
        notes = self.data_notes, self.filter_notes
        arrays = held(SUMS, self.value), self.nothing, c.bias, *notes, c.y
        return self.launch("scatter", arrays, constants, params, ceil_div(jobs, THREADS))
