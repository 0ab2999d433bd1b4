"""The planner's side of patch.cuh: how an array is moved, and how its patch is laid out."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cupyconv.lowering import View
from cupyconv.raw_kernels.direct.cost import Moves
from cupyconv.raw_kernels.direct.search import Many
from cupyconv.raw_kernels.parameters import ceil_div, rounded_up

SAMPLE, GROUP, CHANNEL, DEPTH, HEIGHT, WIDTH = DIMENSIONS = range(6)
UNIT = 16  # bytes: the widest access, and a row of the table
SECTOR = 32  # bytes that L2 moves at once
BANKS = 8  # units that shared memory serves at once
WALKERS, LEAST_WALK = 32, 48  # threads that walk along a row together, and vectors that repay it
MOST_WOVEN = 7  # channels, whose vectors a thread has to hold together
HELD = STEPS = 4  # the rows that a walk holds, and the steps that it takes at a time


def small_divisor(value: int) -> list[int]:
    return [value, ceil_div(2**31, value)]


class Layout(NamedTuple):
    """A patch in shared memory. Cell i of a dimension lies at i * pitch + i // period * skew."""

    cells: Sequence[int]
    periods: Sequence[int]
    pitches: Sequence[Any]
    skews: Sequence[Any]
    bytes: Any  # from the patch's place, which is `Operand.lead` bytes before its first cell

    def offset(self, cell: Sequence[Any]) -> Any:
        sides = zip(cell, self.periods, self.pitches, self.skews, strict=True)
        total: Any = 0
        for i, period, pitch, skew in sides:
            total = total + i * pitch
            if period > 1:  # or else its skew is part of its pitch
                total = total + i // period * skew
        return total


class Operand:
    """An array of six dimensions, and how its patches are held."""

    def __init__(self, view: View, sizes: list[int], strides: list[int], used: list[bool]) -> None:
        self.view, self.sizes = view, sizes
        self.strides = [view.outer, view.group, view.channel, *strides]
        self.used = [*(size > 1 for size in sizes[:DEPTH]), *used]
        lateral = CHANNEL if sizes[CHANNEL] > 1 else GROUP
        last = sizes[lateral] > 1 and 0 < abs(self.strides[lateral]) < abs(strides[-1])
        self.column_dimensions = [CHANNEL, GROUP, WIDTH] if last else [WIDTH]
        self.fastest, self.woven = lateral if last else WIDTH, 1
        self.streams, self.lead = False, 0
        self.aligned = self._alignment([self.fastest], sizes[lateral] if last else 0)

    def _alignment(self, run: list[int], length: int) -> int:
        """The elements that can move together, in runs of memory along these dimensions."""
        view, size = self.view, self.view.dtype.itemsize
        others = [self.strides[d] for d in DIMENSIONS if d not in run and self.sizes[d] > 1]
        aligned = math.gcd(UNIT // size, view.misalignment // size, view.offset, length, *others)
        return aligned if self.strides[run[0]] == 1 else 1

    def weave(self) -> None:
        """Move a few channels along with the last axis, where they make no whole vectors."""
        lateral, count = self.fastest, self.sizes[GROUP] * self.sizes[CHANNEL]
        dense = self.strides[lateral] == 1 and self.sizes[lateral] == self.strides[WIDTH] == count
        short = self.aligned * self.view.dtype.itemsize < UNIT // 2
        if lateral != WIDTH and dense and short and count <= MOST_WOVEN:
            self.fastest, self.woven = WIDTH, count
            self.aligned = self._alignment([lateral, WIDTH], 0)

    def whole(self, d: int) -> int:
        """The channels, or groups, that a patch has to take together."""
        return self.sizes[d] if self.woven > 1 else 1

    def hold(self, cell: np.dtype[Any], keeps_order: bool) -> None:
        """Patches have cells of this type, and the last axis contiguous unless `keeps_order`."""
        self.cell, self.inner = cell, self.fastest if keeps_order else WIDTH
        widest = UNIT // cell.itemsize if self.inner == self.fastest else UNIT
        self.vector = min(self.aligned, widest)
        # Words are moved singly or in units, so that new image sizes need few new kernels.
        if self.fastest == WIDTH and cell.itemsize >= 4 and self.vector < widest:
            self.vector = 1

        self.is_short = self.vector < widest
        self.contiguous = self.inner == self.fastest or self.vector == 1
        shuffled = self.vector > 1 and (self.woven > 1 or not self.contiguous)
        self.plain = cell == self.view.dtype and not shuffled
        self.copies = self.plain and self.vector * cell.itemsize >= 4  # with no stop in registers

    def stream(self, firsts: list[int]) -> None:
        """Patches are loaded asynchronously where they can be. The first starts at these cells.

        A copy of whole units bypasses L1. It fetches a sector twice unless the two halves land in
        one aligned 32 bytes, so layouts keep each unit in the half that it has in the array.
        """
        self.streams = self.copies and self.vector * self.cell.itemsize == UNIT
        start = self.view.offset + sum(map(operator.mul, firsts, self.strides))
        self.lead = start * self.cell.itemsize % SECTOR * self.streams

    def strays(self, layout: Layout, steps: list[int]) -> bool:
        """Whether some units land in the other half after all. Patches are `steps` apart."""
        size, cells = self.cell.itemsize, layout.cells
        run = cells[self.inner] * size
        alone = run == UNIT < abs(self.strides[WIDTH]) * size  # each has a sector to itself anyway
        if not self.streams or run % UNIT or alone:
            return False
        shifts = [
            shift
            for d in DIMENSIONS
            for shift, occurs in (
                (layout.pitches[d] - self.strides[d] * size, cells[d] > 1),
                (layout.skews[d], cells[d] > layout.periods[d]),
                (steps[d] * self.strides[d] * size, steps[d] < self.sizes[d]),
            )
            if occurs
        ]
        return any(shift % SECTOR for shift in shifts)

    def aligns(self, step: Many) -> Any:
        """Whether patches so far apart along the last axis all start at whole vectors."""
        return step % (self.vector if self.fastest == WIDTH else 1) == 0

    def vector_for(self, cells: Any) -> Any:
        return np.gcd(np.asarray(cells[self.fastest], int), self.vector)

    def moves(self, cells: Many, threads: Many, may_copy: bool, strays: Any = 0) -> Moves:
        """What it takes to move patches of these shapes. With `may_copy` it can be asynchronous."""
        total, vector = cells.prod(0), self.vector_for(cells)
        rows, items = self.rows(cells), total / vector
        copies = self.copies and may_copy

        # A run of memory goes on into the next dimension where the patch spans this one.
        present = np.minimum(cells, np.array(self.sizes)[:, None])
        run, joined = 1.0, True
        for d in [WIDTH, HEIGHT] if self.column_dimensions == [WIDTH] else self.column_dimensions:
            run, joined = run * present[d] ** joined, joined & (cells[d] >= self.sizes[d])
        runs = present.prod(0) / run
        step = abs(self.strides[self.fastest]) // self.woven
        spacing = min(step * self.view.dtype.itemsize, SECTOR)
        located = sum(self.used[d] for d in DIMENSIONS if d not in self.column_dimensions)
        accesses = items if self.contiguous else total
        return Moves(
            rows=rows * (located + 1),
            columns=np.maximum(items / rows / self.woven, threads),
            items=items,
            short=items * self.is_short,
            strays=items * strays,
            handled=total * (not self.plain) + items * (not copies),
            wavefronts=np.maximum(total * self.cell.itemsize / 4, accesses) / 32,
            sectors=runs * np.ceil(run * spacing / SECTOR),
            runs=runs,
            written=0 * runs,
            waits=np.ceil(items / threads / np.minimum(rows * self.woven, 7)) * (not copies),
        )

    def rough_bytes(self, cells: Many) -> Many:
        """The shared memory of these patches before skews, without their tables."""
        inner = cells[self.inner]
        size: Many = cells.prod(0) / inner * self._inner_bytes(inner)
        return size

    def _inner_bytes(self, cells: Any) -> Any:
        unit = UNIT if self.inner == WIDTH else self.vector * self.cell.itemsize
        return rounded_up(cells * self.cell.itemsize, unit)

    def rows(self, cells: Any) -> Any:
        return math.prod([cells[d] for d in DIMENSIONS if d not in self.column_dimensions])

    def layout(
        self, cells: list[int], periods: Sequence[int], skew_of: Callable[[int, Any], Any]
    ) -> Layout:
        """`skew_of(dimension, units in a period)` gives the units to add after each period."""
        periods, pitches, skews = list(periods), [self.cell.itemsize] * 6, [0] * 6
        size, planes = self._inner_bytes(cells[self.inner]), [HEIGHT, DEPTH, SAMPLE]
        if self.inner == WIDTH and periods[WIDTH] > 1:
            skews[WIDTH] = UNIT * skew_of(WIDTH, periods[WIDTH] * self.cell.itemsize // UNIT)
            size = size + (cells[WIDTH] - 1) // periods[WIDTH] * skews[WIDTH]
        order = [CHANNEL, GROUP, WIDTH, *planes] + [CHANNEL, GROUP] * (self.inner == WIDTH)
        for d in order[order.index(self.inner) + 1 :]:
            if self.streams and cells[d] > 1:  # see `stream`; a short pitch would grow too much
                other_half = (size - self.strides[d] * self.cell.itemsize) % SECTOR == UNIT
                size = size + UNIT * (other_half & (size > 4 * UNIT))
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
        # Room for any `lead`, since similar problems share layouts.
        size = rounded_up(UNIT * self.streams + size, SECTOR)
        return Layout(cells, periods, pitches, skews, size)

    def constants(self, layout: Layout, extends: bool = False) -> str:
        """The last arguments of `Mover`."""
        used = sum(self.used[d] << d for d in DIMENSIONS)
        vector = self.vector_for(layout.cells)
        walkers = WALKERS * self._walks(layout)
        in_runs = self.fastest == WIDTH and (vector > 1 or walkers > 0)
        ragged = int(in_runs and (extends or self.sizes[WIDTH] % vector > 0))
        arguments = self.fastest, self.inner, vector, ragged, walkers, self.woven, used
        return ",".join(map(str, (*arguments, *layout.periods)))

    def parameters(
        self, layout: Layout, firsts: list[int], steps: list[int], places: list[int], threads: int
    ) -> list[int]:
        """The fields of `Patch`. `places` are those of the patch and its table."""
        items, itemsize = list(layout.cells), self.view.dtype.itemsize
        items[self.fastest] //= int(self.vector_for(layout.cells))
        params, (start, table) = [], places
        for d in DIMENSIONS:
            params += [*small_divisor(items[d]), firsts[d], steps[d], self.sizes[d]]
            params += [self.strides[d] * itemsize, layout.pitches[d], layout.skews[d]]
        rows = self.rows(items)
        columns = items[WIDTH] if self.fastest == WIDTH else math.prod(items) // rows
        lanes = (_walking_lanes if self._walks(layout) else _column_lanes)(rows, columns, threads)
        params += [self.view.offset * itemsize, start + self.lead, table]
        return [*params, rows, columns, threads // lanes, *small_divisor(lanes)]

    def _walks(self, layout: Layout) -> bool:
        dense = self.fastest == WIDTH and self.strides[WIDTH] == 1
        return dense and self.is_short and layout.cells[WIDTH] >= LEAST_WALK * self.vector


def _walking_lanes(rows: int, columns: int, threads: int) -> int:
    """How many threads share a row: whole teams of walkers, in whatever way finishes soonest."""

    def turns(teams: int) -> int:
        down = ceil_div(rows, threads // WALKERS // teams)
        steps = min(ceil_div(columns, WALKERS), STEPS * ceil_div(columns, teams * WALKERS * STEPS))
        each: int = steps * (down + ceil_div(down, HELD)) + 2 * down
        return each

    return WALKERS * min(range(1, threads // WALKERS + 1), key=turns)


def _column_lanes(rows: int, columns: int, threads: int) -> int:
    """How many threads share a row: whatever finishes soonest, where a column costs three rows."""

    def turns(lanes: int) -> int:
        each: int = ceil_div(columns, lanes) * (3 + ceil_div(rows, threads // lanes))
        return each

    fewest: int = ceil_div(columns, threads)
    choices: list[int] = [ceil_div(columns, fewest + i) for i in range(min(1 + columns // 32, 4))]
    return min(choices, key=turns)
