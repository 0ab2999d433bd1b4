"""The fast route: our own transforms, which read and write the arrays themselves.

With one term, the product happens in the innermost pass, between its two directions. A tile that
fits shared memory then takes one kernel, and a larger one three. With more terms, spectra go
through memory to the product. Parts of a tile that are all zeros, or that hold no output, are
skipped.
"""

from __future__ import annotations

import math
from typing import Any

from cupyconv.candidate import NOTHING, Card, Launch
from cupyconv.lowering import Correlation, View
from cupyconv.raw_kernels.parameters import Constants, ceil_div, divisor
from cupyconv.raw_kernels.spectral import passes, product
from cupyconv.raw_kernels.spectral.passes import Shape
from cupyconv.raw_kernels.spectral.steps import NOTE, Side, Steps, Track, held, spectrum_type
from cupyconv.raw_kernels.spectral.tiling import Tiling

ARRAYS = 6  # of scratch
BATCH_BYTES = 2**30  # more rows than fit this take turns, which costs nothing that shows
NEIGHBOURS = 8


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
        if shape.outer.length(a) == 1 and track.step == 1 and not side.extends:
            if not (track.per_tile or track.per_box):
                first, end = max(-track.start, 0), min(end, track.size - track.start)
        lanes = shape.outer.passive if a == len(side.tracks) - 1 else 1
        end = max(ceil_div(min(end, shape.inner.length(a)), lanes), 1)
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
        self.data_parts, self.filter_parts, self.result_parts = (
            math.prod(map(len, live(side, shape))) for side in (self.data, self.filters, self.result)
        )

    def scratch(self, rows: int) -> tuple[int, ...]:
        """The bytes of each array, if so many rows are taken at a time."""
        t, chunk, whole = self.t, self.shape.outer.points, self.shape.points
        batch = t._replace(rows=rows)
        first = batch.data_tiles * self.data_parts * chunk * self.two_passes
        second = batch.sum_tiles * self.result_parts * chunk * self.two_passes
        if not self.one_term:
            first, second = max(first, batch.sum_tiles * whole), max(second, batch.data_tiles * whole)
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

    def all(self, rows_at_once: int) -> list[Launch]:
        launches = self._spectra(self.filters, range(1), self.filter_chunks, self.filter_spectra)
        for first in range(0, self.t.rows, rows_at_once):
            launches += self._batch(range(first, min(first + rows_at_once, self.t.rows)))
        return [*launches, self.repair()]

    def _batch(self, rows: range) -> list[Launch]:
        data, result, first, second = self.data, self.result, self.first, self.second
        if self.one_term and not self.two_passes:
            return [self._pass(True, rows, data, result, data.view, result.view)]
        if self.one_term:
            launches = self._chunks(data, rows, first)
            launches.append(self._pass(False, rows, data, result, first, second))
        else:
            launches = self._spectra(data, rows, first, second)
            arrays = second.array, self.filter_spectra.array, first.array
            batch = self.t._replace(rows=len(rows))
            launches.append(product.launch(self.c, self.card, batch, self.shape.points, arrays))
            if self.two_passes:
                launches.append(self._pass(False, rows, None, result, first, second))
        sums = second if self.two_passes else first
        return [*launches, self._pass(True, rows, None, result, sums, result.view)]

    def _spectra(self, side: Side, rows: range, chunks: View, spectra: View) -> list[Launch]:
        if not self.two_passes:
            return self._chunks(side, rows, spectra)
        inner = self._pass(False, rows, side, None, chunks, spectra)
        return [*self._chunks(side, rows, chunks), inner]

    def _chunks(self, side: Side, rows: range, chunks: View) -> list[Launch]:
        launch = self._pass(True, rows, side, None, side.view, chunks)
        notes, bundles, each = self._notes(side, rows)
        if each == 1:
            return [launch]
        return [launch, self.level(chunks, notes, bundles, each, each * self.shape.outer.points, True)]

    def _notes(self, side: Side | None, rows: range) -> tuple[View, range, int]:
        """The notes of an operand, the bundles in hand, and how many blocks each of those has."""
        t = self.t
        if side is self.filters:
            return self.filter_notes, range(t.groups * t.columns), t.terms * self.filter_parts
        bundles = range(rows.start * t.groups, rows.stop * t.groups)
        return self.data_notes, bundles, t.terms * self.data_parts

    def _pass(
        self, outer: bool, rows: range, source: Side | None, sink: Side | None, x: View, y: View
    ) -> Launch:
        """Forward from `source`'s tiles, backward to `sink`'s, or both."""
        c, t, shape = self.c, self.t, self.shape
        own, either = shape.outer if outer else shape.inner, source or sink
        assert either
        columns = 1 if source is self.data and not sink else t.columns
        terms = 1 if sink else t.terms
        tiles, ranges = len(rows) * t.groups * columns * terms, live(either, shape)
        parts = math.prod(map(len, ranges)) if outer else shape.points // own.points
        notes, bundles, each = self._notes(source, rows)
        every = t.groups * (t.columns if source is self.filters else t.rows)
        ends = [source or either, sink or either]
        if not outer:
            ends = [self._strips(end) for end in ends]

        params = [n for m in (tiles, columns, terms, parts, *map(len, ranges)) for n in divisor(m)]
        params += [*[r.start for r in ranges], rows.start, every if each > 1 else bundles.start]
        params += [c.bias.offset, c.bias.group, c.bias.channel]
        params += [end.tracks[0].size * end.tracks[0].stride for end in ends]
        params += self.geometry + ends[0].params + ends[1].params

        block = passes.block(own, self.point.itemsize, bool(source and sink), self.card)
        gap, long_gap, padded = passes.gaps(own, self.point.itemsize)
        reads_array, writes_array = outer and source, outer and sink
        constants: Constants = {
            "RANK": len(c.axes),
            **(self.lattice if outer else dict.fromkeys(self.lattice, 0)),
            "EXTENDED": bool(reads_array and either.extends),
            "CONJUGATES": bool(reads_array and either.conjugate),
            "IS_OUTER": outer,
            "FORWARD": bool(source),
            "BACKWARD": bool(sink),
            "OUTER_DIGITS": shape.outer.packed,
            "INNER_DIGITS": shape.inner.packed,
            "LANES": shape.outer.passive,
            "STRIP": shape.inner.passive,
            "GAP": gap,
            "LONG_GAP": long_gap,
            "NEIGHBOURS": 1 if outer else math.gcd(parts, NEIGHBOURS),
            "BLOCKS_PER_SM": block.resident,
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
            threads=block.threads,
            shared=padded * self.point.itemsize * bool(block.shared),
            reach=reach // 2,
        )

    def _strips(self, side: Side) -> Side:
        """The chunks of an array's tiles, as the inner pass sees them."""
        tracks: list[Any] = []
        stride = self.shape.outer.points
        for parts in reversed(live(side, self.shape)):
            tracks.insert(0, Track(len(parts), parts.stop, stride, -parts.start))
            stride *= len(parts)
        return Side(held(NOTHING, self.point), (0, 0, 0, 0), tracks)
