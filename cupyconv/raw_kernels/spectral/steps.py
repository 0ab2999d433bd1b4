"""The launches and transforms that compute one correlation on a given tiling."""

from __future__ import annotations

import math

import numpy as np

from cupyconv.candidate import NOTHING, SCRATCH, Call, Card, Launch
from cupyconv.libraries.cufft import Transform
from cupyconv.lowering import Correlation, View, no_bias, sum_type
from cupyconv.raw_kernels import finish, parameters
from cupyconv.raw_kernels.parameters import Constants, Numbers, ceil_div, divisor
from cupyconv.raw_kernels.spectral.tiling import Tiling, lattice, pitches

OPERANDS, SUMS, MARKS, NEXT_SCRATCH = range(SCRATCH, SCRATCH + 4)
THREADS = 256
PER_THREAD = 8  # cells that a thread gathers or scatters
CHAIN = 64  # equal terms round the same way every time, and this many stay within the contract


def scratch(t: Tiling) -> tuple[int, ...]:
    return t.operand_bytes, t.sum_bytes, 4 * t.mark_words


class Steps:
    def __init__(self, c: Correlation, card: Card, t: Tiling) -> None:
        self.c, self.card, self.t = c, card, t
        value = sum_type(c.dtype)
        self.operands, self.sums = (View(a, value, 0, 0, 0, 0) for a in (OPERANDS, SUMS))
        self.marks = View(MARKS, np.dtype(np.uint32), 0, 0, 0, 0)
        self.nothing = no_bias(value)
        elements = max(t.operand_bytes, t.sum_bytes) // t.itemsize
        self.numbers = Numbers(c.dtype, max(c.reach, elements // 4 + 1, c.outputs // 2))

        params = [n for count in (t.groups, t.rows, t.columns) for n in divisor(count)]
        params += [*divisor(c.filters), *divisor(c.channels), t.terms, t.cells]
        params += [math.prod([cut.size for cut in t.cuts]), parameters.boundary(c.boundary)]
        for view in (c.x, c.w, c.y, c.bias):
            params += parameters.view(view)
        grids = [lattice(axis, c.upsamples) for axis in c.axes]
        shape = pitches(t.cuts, c.dtype)
        for axis, grid, cut, pitch in zip(c.axes, grids, t.cuts, shape, strict=True):
            counts = axis.outputs, cut.phases, cut.tap_phases, cut.tiles, cut.boxes, cut.tile, pitch
            params += [*parameters.axis(axis), *[n for count in counts for n in divisor(count)]]
            params += [cut.box, min(cut.size, cut.tile + cut.box - 1), *divisor(grid.phase_step)]
            params += [grid.x_start, grid.x_phase, grid.x_tap_phase, grid.x_step, grid.w_step]
        self.params = params
        self.geometry: Constants = {
            "PHASED": any(grid.phase_step > 1 or grid.w_step > 1 for grid in grids),
            "UPSAMPLED": c.upsamples,
            "EXTENDED": c.extends,
            "CONJUGATE_X": c.x.conjugate,
            "CONJUGATE_W": c.w.conjugate,
        }

    def all(self) -> list[Launch | Call]:
        t = self.t
        return [
            self._clear(),
            self._gather(filters=False),
            self._gather(filters=True),
            self._rescale(),
            self._transform(OPERANDS, t.bundles * t.terms, inverse=False),
            self._product(),
            self._transform(SUMS, t.groups * t.rows * t.columns, inverse=True),
            self._repair(),
            self._scatter(),
        ]

    def _launch(
        self,
        name: str,
        arrays: tuple[View, View, View, View],
        blocks: int,
        constants: Constants | None = None,
        *,
        jobs: int = 0,
        parts: int = 1,
        spots: int = 1,
        chunks: int = 1,
    ) -> Launch:
        params = [jobs, *divisor(parts), *divisor(spots), *divisor(chunks), *self.params]
        # Kernels that see only tiles are the same for every geometry, and compile once.
        geometry = dict.fromkeys(self.geometry, 0) if arrays[0] is self.operands else self.geometry
        compiled_in = {
            "THREADS": THREADS,
            "RANK": len(self.c.axes),
            **geometry,
            **(constants or {}),
        }
        source = (f"spectral/{name}.cu", f"fft_{name}")
        return parameters.launch(
            source, self.card, self.numbers, arrays, compiled_in, params, blocks, THREADS
        )

    def _clear(self) -> Launch:
        words = [finish.Dimension(self.t.mark_words, 0, 1)]
        nothing = self.marks._replace(array=NOTHING)
        return finish.launch(
            self.card, nothing.dtype, words, (nothing, nothing, self.marks), splits=0
        )

    def _gather(self, filters: bool) -> Launch:
        c, t = self.c, self.t
        chunk = _chunk(c.channels)
        spots = ceil_div(t.cells, PER_THREAD // chunk * 32) * 32
        chunks = ceil_div(c.channels, chunk)
        jobs = spots * chunks * (t.terms // c.channels)
        bundles = t.groups * (t.columns if filters else t.rows)
        return self._launch(
            "gather",
            (c.w if filters else c.x, self.nothing, self.marks, self.operands),
            bundles * ceil_div(jobs, THREADS),
            {"FILTERS": filters, "CHUNK": chunk, "SPOTS": PER_THREAD // chunk},
            jobs=jobs,
            parts=bundles,
            spots=spots,
            chunks=chunks,
        )

    def _rescale(self) -> Launch:
        parts = ceil_div(8 * self.card.multiprocessors, self.t.bundles)
        arrays = (self.operands, self.nothing, self.marks, self.operands)
        return self._launch("rescale", arrays, self.t.bundles * parts, parts=parts)

    def _transform(self, array: int, count: int, inverse: bool) -> Call:
        *outer, last = [cut.size for cut in self.t.cuts]
        shape = (*[size for size in outer if size > 1], last)
        return Call(Transform(shape, self.t.cells, count, self.sums.dtype, inverse), (array,))

    def _product(self) -> Launch:
        t = self.t
        spectrum = np.result_type(self.sums.dtype, np.complex64)
        # As square a tile as fits: 4 x 4 was 20% faster on the H100 than 4 x 8, which crowds out
        # the loads in flight.
        rows, columns = _chunk(t.rows), _chunk(t.columns)
        while rows * columns * spectrum.itemsize > 128:
            rows, columns = (rows // 2, columns) if rows >= columns else (rows, columns // 2)
        row_warps = min(_chunk(ceil_div(t.rows, rows)), 4)
        parts, chunks = ceil_div(t.rows, rows * row_warps), ceil_div(t.columns, columns)
        spots = ceil_div(t.cells * t.itemsize, 32 * spectrum.itemsize)
        jobs = t.groups * spots * parts * chunks * row_warps
        constants: Constants = {
            "ROWS": rows,
            "COLUMNS": columns,
            "ROW_WARPS": row_warps,
            "CHAIN": CHAIN,
            "LONG_SUM": t.terms > CHAIN,
        }
        arrays = (self.operands, self.nothing, self.nothing, self.sums)
        blocks = ceil_div(32 * jobs, THREADS)
        return self._launch(
            "product", arrays, blocks, constants, jobs=jobs, parts=parts, spots=spots, chunks=chunks
        )

    def _repair(self) -> Launch:
        c, t = self.c, self.t
        parts = ceil_div(t.cells, THREADS)
        jobs = t.groups * t.rows * t.columns * parts
        blocks = min(jobs, 8 * self.card.multiprocessors)
        arrays = (c.x, c.w, self.marks, self.sums)
        return self._launch("repair", arrays, blocks, jobs=jobs, parts=parts, spots=blocks)

    def _scatter(self) -> Launch:
        c = self.c
        chunk = _chunk(c.filters)
        spots = ceil_div(math.prod([axis.outputs for axis in c.axes]), PER_THREAD // chunk)
        chunks = ceil_div(c.filters, chunk)
        groups_fastest = c.groups > 1 and c.filters_are_fastest
        jobs = c.batch * c.groups * chunks * spots
        return self._launch(
            "scatter",
            (self.sums, self.nothing, c.bias, c.y),
            ceil_div(jobs, THREADS),
            {"CHUNK": chunk, "SPOTS": PER_THREAD // chunk, "GROUPS_FASTEST": groups_fastest},
            jobs=jobs,
            spots=spots,
            chunks=chunks,
        )


def _chunk(count: int) -> int:
    """How many of `count` channels, filters or rows a thread takes: a power of two."""
    return min(1 << (count - 1).bit_length(), PER_THREAD)
