"""The planner's side of patch.cuh: how an array is moved, and how its patch is laid out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cupyconv.lowering import View
from cupyconv.raw_kernels.direct.cost import Moves
from cupyconv.raw_kernels.direct.search import Many, rounded_up
from cupyconv.raw_kernels.parameters import ceil_div

SAMPLE, GROUP, CHANNEL, DEPTH, HEIGHT, WIDTH = DIMENSIONS = range(6)
UNIT = 16  # bytes: the widest access, and a row of the table
BANKS = 8  # units that shared memory serves at once


def small_divisor(value: int) -> list[int]:
    return [value, ceil_div(2**31, value)]


class Layout(NamedTuple):
    """A patch in shared memory. Cell i of a dimension lies at i * pitch + i // period * skew."""

    cells: Sequence[int]
    periods: Sequence[int]
    pitches: Sequence[Any]
    skews: Sequence[Any]
    bytes: Any

    def offset(self, cell: Sequence[Any]) -> Any:
        sides = zip(cell, self.periods, self.pitches, self.skews, strict=True)
        return sum(i * pitch + i // period * skew for i, period, pitch, skew in sides)


class Operand:
    """An array of six dimensions, whose patches hold cells of `cell_bytes`."""

    def __init__(
        self, view: View, sizes: list[int], strides: list[int], cell_bytes: int, used: list[bool]
    ) -> None:
        self.view, self.sizes, self.cell_bytes = view, sizes, cell_bytes
        self.strides = [view.outer, view.group, view.channel, *strides]
        self.used = [*(size > 1 for size in sizes[:DEPTH]), *used]
        lateral = CHANNEL if sizes[CHANNEL] > 1 else GROUP
        last = sizes[lateral] > 1 and 0 < abs(self.strides[lateral]) < abs(strides[-1])
        self.fastest = lateral if last else WIDTH
        self.column_dimensions = [GROUP, CHANNEL, WIDTH] if last else [WIDTH]

        # Along the last axis it is all or nothing, so that new sizes need few new kernels.
        others = [self.strides[d] for d in DIMENSIONS if d != self.fastest and sizes[d] > 1]
        widest = UNIT // max(cell_bytes, view.dtype.itemsize)
        start = view.misalignment // view.dtype.itemsize
        aligned = math.gcd(widest, start, view.offset, *others, sizes[lateral] if last else 0)
        fits = self.strides[self.fastest] == 1 and (
            last or aligned >= min(widest, 4 // cell_bytes if cell_bytes == 2 else widest)
        )
        self.vector = aligned if fits else 1

    def vector_for(self, cells: Any) -> Any:
        return np.where(cells[self.fastest] % self.vector == 0, self.vector, 1)

    def moves(self, cells: Many, threads: Many, copies: bool) -> Moves:
        """What it takes to move patches of these shapes. With `copies` no cell is converted."""
        total, itemsize = cells.prod(0), self.view.dtype.itemsize
        columns = cells[self.column_dimensions].prod(0)
        items = total / self.vector_for(cells)
        # A run of memory goes on into the next dimension where the patch spans this one.
        run, joined = np.full_like(total, min(abs(self.strides[self.fastest]) * itemsize, 32)), True
        for d in [CHANNEL, GROUP, WIDTH] if self.fastest != WIDTH else [WIDTH, HEIGHT]:
            run *= np.where(joined, np.minimum(cells[d], self.sizes[d]), 1)
            joined = joined & (cells[d] >= self.sizes[d])
        present = np.minimum(cells, np.array(self.sizes)[:, None]).prod(0)
        runs = (
            present * min(abs(self.strides[self.fastest]) * itemsize or 1, 32) / np.maximum(run, 1)
        )
        copies = copies and (self.fastest == WIDTH or self.vector == 1)
        return Moves(
            rows=total
            / columns
            * (sum(self.used) - sum(self.used[d] for d in self.column_dimensions) + 1),
            columns=np.maximum(columns * items / total, threads),
            items=items,
            handled=total * (not copies),
            wavefronts=total * (self.cell_bytes if self.fastest == WIDTH else 4) / 128,
            sectors=runs * np.ceil(run / 32),
            runs=runs,
            waits=np.ceil(
                items / threads / np.minimum(total / columns, 4 if self.vector > 1 else 8)
            )
            * (not copies),
        )

    def rough_bytes(self, cells: Many) -> Many:
        """The shared memory of these patches before skews, without their tables."""
        size: Many = cells[:WIDTH].prod(0) * rounded_up(cells[WIDTH] * self.cell_bytes, UNIT)
        return size

    def rows(self, cells: Any) -> Any:
        return math.prod([cells[d] for d in DIMENSIONS if d not in self.column_dimensions])

    def layout(
        self, cells: list[int], periods: Sequence[int], skew_of: Callable[[int, Any], Any]
    ) -> Layout:
        """`skew_of(dimension, units in a period)` gives the units to add after each period."""
        periods, pitches, skews = list(periods), [self.cell_bytes] * 6, [0] * 6
        size = rounded_up(cells[WIDTH] * self.cell_bytes, UNIT)
        for d in (HEIGHT, DEPTH, SAMPLE, CHANNEL, GROUP):
            if d == self.fastest:
                # Lanes that move neighbouring vectors take the banks that the last axis leaves.
                periods[d] = int(self.vector_for(cells))
                vectors = cells[GROUP] * cells[CHANNEL] // periods[d]
                skew = (max(BANKS // vectors, 1) - periods[d] * size // UNIT) % BANKS
            else:
                skew = skew_of(d, periods[d] * size // UNIT)
            pitches[d], skews[d] = size, skew * UNIT
            if periods[d] == 1:
                pitches[d], skews[d] = size + skew * UNIT, 0
            size = size + (cells[d] - 1) * pitches[d] + (cells[d] - 1) // periods[d] * skews[d]
        return Layout(cells, periods, pitches, skews, size)

    def constants(self, layout: Layout) -> str:
        """The last arguments of `Mover`."""
        used = sum(self.used[d] << d for d in DIMENSIONS)
        return ",".join(
            map(str, (self.fastest, self.vector_for(layout.cells), used, *layout.periods))
        )

    def parameters(
        self, layout: Layout, firsts: list[int], steps: list[int], places: list[int], threads: int
    ) -> list[int]:
        """The fields of `Patch`. `places` are those of the patch and its table."""
        items, itemsize = list(layout.cells), self.view.dtype.itemsize
        items[self.fastest] //= int(self.vector_for(layout.cells))
        params = []
        for d in DIMENSIONS:
            params += [*small_divisor(items[d]), firsts[d], steps[d], self.sizes[d]]
            params += [self.strides[d] * itemsize, layout.pitches[d], layout.skews[d]]
        rows, columns = self.rows(items), math.prod([items[d] for d in self.column_dimensions])
        lanes = _column_lanes(rows, columns, threads)
        params += [self.view.offset * itemsize, *places, rows, columns, threads // lanes]
        return [*params, *small_divisor(lanes)]


def _column_lanes(rows: int, columns: int, threads: int) -> int:
    """How many threads share a row: whatever finishes soonest, where a column costs three rows."""

    def turns(lanes: int) -> int:
        each: int = ceil_div(columns, lanes) * (3 + ceil_div(rows, threads // lanes))
        return each

    fewest = ceil_div(columns, threads)
    return min(
        (ceil_div(columns, parts) for parts in range(fewest, fewest + 1 + columns // 32)[:4]),
        key=turns,
    )
