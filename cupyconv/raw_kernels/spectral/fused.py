"""The fast route: our own transforms, which read and write the arrays themselves.

With one term, the product happens in the innermost pass, between its two directions. A tile that
fits shared memory then takes one kernel, and a larger one three. With more terms, spectra go
through memory to the product. Parts of a tile that are all zeros, or that hold no output, are
skipped.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from cupyconv.candidate import NOTHING, Card, Launch
from cupyconv.lowering import Correlation, View, held
from cupyconv.raw_kernels.parameters import Constants, ceil_div, divisors, words_of
from cupyconv.raw_kernels.spectral import passes, product
from cupyconv.raw_kernels.spectral.passes import Shape
from cupyconv.raw_kernels.spectral.steps import NOTE, Side, Steps, Track, spectrum_type
from cupyconv.raw_kernels.spectral.tiling import Tiling

ARRAYS = 6  # of scratch
BATCH_BYTES = 2**30  # more rows than fit this take turns, which costs nothing that shows
NEIGHBOURS = 32  # strips that share cache lines, and so run together


class Sweep(NamedTuple):
    """A pass over some tiles: forward from `source`'s, backward to `sink`'s, or both."""

    outer: bool
    source: Side | None
    sink: Side | None
    x: View
    y: View


def reaches_every_output(c: Correlation) -> bool:
    """Outputs are written from the tiles, so one that no tap reaches would be left out."""
    return not c.upsamples or all(
        a.tap_step == a.up <= a.taps and a.input_step <= a.inputs for a in c.axes
    )


def live(side: Side, shape: Shape) -> list[range]:
    """On each axis, the parts of a tile in which any tile may have an element."""
    found = []
    for a, track in enumerate(side.tracks):
        first, end = 0, track.cells
        alone = track.step == 1 and not (track.per_tile or track.per_box or side.extends)
        if alone and shape.outer.lengths[a] == 1:
            first, end = max(-track.start, 0), min(end, track.size - track.start)
        lanes = shape.outer.passive if a == len(side.tracks) - 1 else 1
        end = max(ceil_div(min(end, shape.inner.lengths[a]), lanes), 1)
        found.append(range(min(first, end - 1), end))
    return found


class FusedSteps(Steps):
    def __init__(self, c: Correlation, card: Card, t: Tiling, shape: Shape, scratch: int) -> None:
        """Its scratch arrays are numbered from `scratch` on."""
        super().__init__(c, card, t, (scratch, scratch + 1))
        self.shape, self.point = shape, spectrum_type(c)
        self.filter_chunks, self.filter_spectra, self.first, self.second = (
            held(array, self.point) for array in range(scratch + 2, scratch + ARRAYS)
        )
        self.two_passes, self.one_term = bool(shape.inner.digits), t.terms == 1
        sides = self.data, self.filters, self.result
        self._live = {side: live(side, shape) for side in sides}
        self.data_parts, self.filter_parts, self.result_parts = map(self.parts, sides)

    def parts(self, side: Side) -> int:
        """The blocks that the outer pass has for a tile."""
        return math.prod(map(len, self._live[side]))

    def scratch(self, rows: int) -> tuple[int, ...]:
        """The bytes of each array, if so many rows are taken at a time."""
        t, chunk, whole = self.t, self.shape.outer.points, self.shape.points
        batch = t._replace(rows=rows)
        first = batch.data_tiles * self.data_parts * chunk * self.two_passes
        second = batch.sum_tiles * self.result_parts * chunk * self.two_passes
        if not self.one_term:
            first, second = (
                max(first, batch.sum_tiles * whole),
                max(second, batch.data_tiles * whole),
            )
        filter_chunks = t.filter_tiles * self.filter_parts * chunk * self.two_passes
        notes = (
            t.groups * t.rows + batch.data_tiles * self.data_parts,
            t.groups * t.columns + t.filter_tiles * self.filter_parts,
        )
        points = filter_chunks, t.filter_tiles * whole, first, second
        return (*[n * NOTE.itemsize for n in notes], *[n * self.point.itemsize for n in points])

    def rows_at_once(self, limit: int) -> int:
        """As many as fit `limit` bytes, in equal batches; but at least one."""
        fixed = sum(self.scratch(0))
        most = max(min(limit - fixed, max(BATCH_BYTES, fixed)) // (sum(self.scratch(1)) - fixed), 1)
        return int(ceil_div(self.t.rows, ceil_div(self.t.rows, most)))

    def describe(self, rows_at_once: int) -> str:
        method = "overlap-save on fused transforms of " + " x ".join(map(str, self.t.sizes))
        batches: int = ceil_div(self.t.rows, rows_at_once)
        return (
            method + " in two passes" * self.two_passes + f", in {batches} pieces" * (batches > 1)
        )

    def all(self, rows_at_once: int) -> list[Launch]:
        t, launches = self.t, self._launches(self.filter_sweeps(), range(1))
        forward, backward = self.data_sweeps()
        for first in range(0, t.rows, rows_at_once):
            rows = range(first, min(first + rows_at_once, t.rows))
            launches += self._launches(forward, rows)
            if not self.one_term:
                arrays = self.second.array, self.filter_spectra.array, self.first.array
                batch = t._replace(rows=len(rows))
                launches.append(product.launch(self.c, self.card, batch, self.shape.points, arrays))
            launches += self._launches(backward, rows)
        return [*launches, self.repair()]

    def filter_sweeps(self) -> list[Sweep]:
        return self._to_spectra(self.filters, self.filter_chunks, self.filter_spectra)

    def data_sweeps(self) -> tuple[list[Sweep], list[Sweep]]:
        """Those before the product's launch, if there is one, and the others."""
        data, result, first, second = self.data, self.result, self.first, self.second
        forward = self._to_spectra(data, first, second)
        backward = [Sweep(True, None, result, second if self.two_passes else first, result.view)]
        if self.two_passes:
            backward.insert(0, Sweep(False, None, result, first, second))
        if self.one_term:
            backward[0] = backward[0]._replace(source=data, x=forward.pop().x)
        return forward, backward

    def tiles_of(self, sweep: Sweep, rows: int) -> tuple[int, int, int]:
        """How many tiles a sweep takes, and of those how many columns and terms."""
        columns = 1 if sweep.source is self.data and not sweep.sink else self.t.columns
        terms = 1 if sweep.sink else self.t.terms
        return rows * self.t.groups * columns * terms, columns, terms

    def _to_spectra(self, side: Side, chunks: View, spectra: View) -> list[Sweep]:
        if not self.two_passes:
            return [Sweep(True, side, None, side.view, spectra)]
        return [
            Sweep(True, side, None, side.view, chunks),
            Sweep(False, side, None, chunks, spectra),
        ]

    def _launches(self, sweeps: list[Sweep], rows: range) -> list[Launch]:
        launches = []
        for sweep in sweeps:
            launches.append(self._transform(sweep, rows))
            notes, bundles, each = self._notes(sweep.source, rows)
            if sweep.outer and not sweep.sink and each > 1:
                cells = each * self.shape.outer.points
                launches.append(self.level(sweep.y, notes, bundles, each, cells, scaled=True))
        return launches

    def _notes(self, side: Side | None, rows: range) -> tuple[View, range, int]:
        """The notes of an operand, the bundles in hand, and how many blocks each of those has."""
        t = self.t
        if side is self.filters:
            return self.filter_notes, range(t.groups * t.columns), t.terms * self.filter_parts
        bundles = range(rows.start * t.groups, rows.stop * t.groups)
        return self.data_notes, bundles, t.terms * self.data_parts

    def _transform(self, sweep: Sweep, rows: range) -> Launch:
        outer, source, sink, x, y = sweep
        c, t, shape = self.c, self.t, self.shape
        own, either = shape.outer if outer else shape.inner, source or sink
        assert either
        (tiles, columns, terms), ranges = self.tiles_of(sweep, len(rows)), self._live[either]
        parts = self.parts(either) if outer else shape.points // own.points
        notes, bundles, each = self._notes(source, rows)
        every = t.groups * (t.columns if source is self.filters else t.rows)
        ends = [source or either, sink or either]
        if not outer:
            ends = [self._strips[end] for end in ends]

        params = divisors(tiles, columns, terms, parts, *map(len, ranges))
        params += [*[r.start for r in ranges], rows.start, every if each > 1 else bundles.start]
        params += [c.bias.offset, c.bias.group, c.bias.channel]
        params += [end.tracks[0].size * end.tracks[0].stride for end in ends]
        params += self._shape_params + self.geometry + ends[0].params + ends[1].params

        threads, shared, own_constants = passes.compiled(
            shape, outer, bool(source), bool(sink), self.point.itemsize, self.card
        )
        reads_array, writes_array = outer and source, outer and sink
        constants: Constants = {
            "RANK": len(c.axes),
            **(self.lattice if outer else dict.fromkeys(self.lattice, 0)),
            "EXTENDED": bool(reads_array and either.extends),
            "CONJUGATES": bool(reads_array and either.conjugate),
            **own_constants,
        }
        null = held(NOTHING, self.point)
        w = self.filter_spectra if source and sink else null
        bias, w_notes = (c.bias, self.filter_notes) if writes_array else (self.nothing, null)
        arrays = x, w, bias, notes if outer else null, w_notes, y
        axis, radix = own.digits[0]
        step = t.sizes[axis] // radix  # at least that of window.cuh, whose bytes are an Index
        tracks = [end.tracks[axis] for end in ends]
        reach = max(step * track.step * abs(track.stride) for track in tracks) * self.value.itemsize
        return self.launch(
            "transform",
            arrays,
            constants,
            params,
            tiles * parts,
            threads=threads,
            shared=shared,
            reach=reach // 2,
        )

    @functools.cached_property
    def _shape_params(self) -> list[int]:
        """From `share` to `chunk` in transform.cu."""
        shape, (_, radix) = self.shape, self.shape.outer.digits[-1]
        points = shape.outer.points // shape.outer.passive
        neighbours = math.gcd(shape.points // shape.inner.points, NEIGHBOURS)
        return [
            *words_of(np.array(1 / shape.points, self.value).real, 1),
            *divisors(neighbours, points // radix),
            radix,
            *divisors(points // shape.outer.lengths[shape.joint]),
        ]

    @functools.cached_property
    def _strips(self) -> dict[Side, Side]:
        """The chunks of each array's tiles, as the inner pass sees them."""
        found = {}
        for side, ranges in self._live.items():
            tracks: list[Track] = []
            stride = self.shape.outer.points
            for parts in reversed(ranges):
                tracks.insert(0, Track(len(parts), parts.stop, stride, -parts.start))
                stride *= len(parts)
            found[side] = Side(held(NOTHING, self.point), (0, 0, 0, 0), tracks)
        return found
