"""The planner's side of stencil.cuh: what a thread's tile and box cost, and the patches' skews."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cupyconv.candidate import Card
from cupyconv.lowering import Correlation
from cupyconv.options import Order
from cupyconv.raw_kernels import parameters
from cupyconv.raw_kernels.direct import cost
from cupyconv.raw_kernels.direct.method import Method
from cupyconv.raw_kernels.direct.patch import (
    BANKS,
    DEPTH,
    GROUP,
    HEIGHT,
    SAMPLE,
    UNIT,
    Layout,
    Operand,
    small_divisor,
)
from cupyconv.raw_kernels.direct.search import Cuts, Many, balanced, kind_of, triples, up_to
from cupyconv.raw_kernels.parameters import Constants

MOST_INSTRUCTIONS = 1800  # in an unrolled step, which has to stay in the instruction cache
MOST_SPAN = 1200  # cells of a window that the compiler has to consider
LEAST_ACROSS = 8  # groups, for threads to lie across them
TILES_KEPT = 6  # for each limit on registers
# The terms that one chain of additions may have, if they all round the same way.
FLOAT_CHAIN, DOUBLE_CHAIN, ROUGH_CHAIN = 81, 2048, 8192


class Stencil(Method):
    """Its cuts also have a `box`, and the `thread_filters` that each thread sums."""

    @staticmethod
    def takes(c: Correlation, card: Card) -> bool:
        return True

    def hold(self) -> None:
        c = self.c
        self.across = self.x.fastest == self.y.fastest == GROUP and c.groups >= LEAST_ACROSS
        narrow = c.dtype if self.across and c.dtype.kind not in "iu" else self.value
        if not c.weight_gradient:  # whose threads may be too few for all channels and filters
            self.x.weave()
            self.y.weave()
        self.x.hold(narrow, self.across)
        self.y.hold(narrow if c.weight_gradient else self.stored, self.across)
        self.vector = 1 if self.across else UNIT // self.value.itemsize
        self.words = self.value.itemsize / 4
        self.load_instructions = 1.3 if self.x.cell == self.value else 2.1  # for one of a patch
        self.load_wavefronts = self.vector * self.words

        single, rough = self.value.char in "fF", c.dtype.itemsize == 2 or c.tf32
        self.chain: float = ROUGH_CHAIN if rough else FLOAT_CHAIN
        if not single:
            self.chain = math.inf if self.value.kind == "u" else DOUBLE_CHAIN
        self.product_instructions = 2 if c.order or self.value.kind == "c" else 1
        both_complex = c.w.dtype.kind == "c" or (self.value.kind == "c" and c.weight_gradient)
        if both_complex or self.value == np.uint64:
            self.product_instructions = 4
        self.product_cycles = self.product_instructions * (1 if single else 2)

    def all_tiles(self, widths: tuple[int, ...]) -> Cuts:
        """Every tile with every box, and what one step of a thread takes. Widths are in vectors."""
        widths = (2, 4, 7, 8) if self.across else tuple(n * self.vector for n in widths)
        choices = zip(self.c.axes, ((1, 2, 4), (1, 2, 3, 4, 7, 8), widths), strict=True)
        sizes = [up_to(a.outputs, [n * a.up for n in counts]) for a, counts in choices]
        cuts = Cuts.of(thread_filters=self._filters(), tile=triples(*sizes), box=self._boxes())
        cuts.run = np.ones_like(cuts.tile)
        cuts.products = cuts.thread_filters * (cuts.tile * cuts.box / self.up).prod(0)

        spans = self.spans(cuts.tile, cuts.box)
        rows = np.minimum(spans[:2], cuts.tile[:2] * cuts.box[:2]).prod(0)
        skipped = max(self.phase[2, 0], 0) / self.up[2, 0] // self.vector
        apart = cuts.box[2] * np.ceil(cuts.tile[2] * self.stride[2] / self.vector + 1)
        vectors = np.minimum(np.ceil(spans[2] / self.vector) - skipped, apart)
        cuts.window_loads, cuts.row_cells = rows * vectors, vectors * self.vector
        if self.c.order == Order.NDIMAGE_1D:
            return cuts.where(cuts.tile.prod(0) <= 8)
        short = self.unrolled(cuts) <= MOST_INSTRUCTIONS
        cells = spans[:2].prod(0) * np.minimum(spans[2], 64)
        return cuts.where(short & (spans[2] <= MOST_SPAN) & (cells <= 4 * MOST_SPAN))

    def _filters(self) -> set[int]:
        """How many filters a thread may take."""
        if self.c.filters > 16:
            return {2, 4, 8}
        return {int(balanced(self.c.filters, most)) for most in (1, 2, 4, 8)}

    def _boxes(self) -> set[tuple[int, ...]]:
        """Whole inner axes, a part of the next, and as little as can be of those outside it."""
        whole = [a.taps for a in self.c.axes]
        if self.c.order == Order.NDIMAGE_1D:
            return {tuple(whole)}
        boxes = {tuple(whole)}
        for a, axis in enumerate(self.c.axes):
            outer = [min(before.tap_step, before.taps) for before in self.c.axes[:a]]
            unit = axis.tap_step * (self.vector if a == 2 else 1)
            for count in (2, 4, 8, 12) if a == 2 else (1, 2, 3, 4, 6, 8, 16):
                if count * unit < axis.taps:
                    boxes.add((*outer, count * unit, *whole[a + 1 :]))
        return boxes

    def promising(self, cuts: Cuts, registers: Many, wavefronts: Many, steps: Many) -> Cuts:
        """The quickest tiles for each limit on registers. A tile of one channel takes `steps`."""
        cuts.registers = cost.register_limit(registers)
        cuts.wavefronts = wavefronts * steps
        cuts.cycles = cuts.cycles * steps
        filters = np.ceil(self.c.filters / cuts.thread_filters)
        busy = (cuts.cycles**3 + (4 * cuts.wavefronts) ** 3) ** (1 / 3)
        cuts.price = busy * filters * self.overhang(cuts.tile) / cuts.tile.prod(0)
        cuts = cuts.where(cuts.registers < np.inf)
        cuts = cuts.best(1, cuts.price, kind_of(cuts.registers, cuts.thread_filters, *cuts.tile))
        return cuts.best(TILES_KEPT, cuts.price, cuts.registers)

    def reused(self, held: Many, moving: Many) -> Many:
        """How many rows of `held` stay in registers while the rows of a window pass by.

        Those are the weights' box in a correlation, and the tile of dy in a weight gradient.
        """
        together = np.minimum(moving, held)
        in_plane = np.where(together[1] > 1, together[1], 0)
        rows: Many = np.where(together[0] > 1, together[0] * held[1], in_plane)
        return rows

    def row_conflicts(self, cuts: Cuts) -> Many:
        """How many times over the banks serve a window's vector; see `Tile`."""
        if self.across:
            return np.ones(len(cuts))
        apart = (cuts.tile[2] * self.stride[2] / self.up[2] / self.vector).astype(int)
        rows = cuts.counts[:3].prod(0)
        straddles = (BANKS - np.gcd(rows.astype(int), BANKS)) / rows
        factor: Many = np.minimum(1 + straddles, np.minimum(np.gcd(apart, BANKS), cuts.counts[3]))
        return factor

    def unrolled(self, cuts: Cuts) -> Many:
        # In a correlation, a last box with fewer taps has code of its own.
        taps = cuts.box + self.taps % cuts.box * (not self.c.weight_gradient)
        length: Many = cuts.products * self.product_instructions * (taps / cuts.box).prod(0)
        return length

    def arrange(self, cut: Cuts) -> tuple[list[Layout], float]:
        steps = self.steps(cut.tile)
        rows_first = self.across or steps[2] // self.vector % 2 == 0
        x, y = self.cells(cut)
        inputs = self._layout(self.x, x, steps, cut, rows_first)
        return [inputs, self._layout(self.y, y, cut.tile, cut, rows_first)], 1

    def _layout(
        self, operand: Operand, cells: list[int], steps: list[int], cut: Cuts, rows_first: bool
    ) -> Layout:
        """Skew each dimension so that its threads take the banks after those of the last."""
        samples, depths, heights, widths = cut.counts
        lanes = {HEIGHT: heights, DEPTH: depths, SAMPLE: samples, GROUP: cut.groups}
        before = 1 if rows_first else widths  # threads that come before a dimension's second
        wanted = widths * steps[2] // self.vector
        if self.across:  # a warp's first threads read the groups of one cell
            before = wanted = max(cut.groups * operand.cell.itemsize // UNIT, 1)
            del lanes[GROUP]

        def skew_of(d: int, units: Any) -> int:
            nonlocal before, wanted
            if d == GROUP and rows_first and not self.across:
                before, wanted = before * widths, wanted * widths
            if lanes.get(d, 1) == 1 or before % BANKS == 0:
                return 0
            skew: int = ((units | 1 if before == 1 else wanted) - units) % BANKS
            before, wanted = before * lanes[d], (units + skew) * lanes[d]
            return skew

        return operand.layout(cells, [1, 1, 1, *steps[:2], 1], skew_of)

    def skewed(self, size: Many, cuts: Cuts) -> Many:
        """A patch's bytes with a typical skew."""
        periods = cuts.counts[:3].prod(0) * (1 if self.across else cuts.groups)
        total: Many = size + 2 * UNIT * periods
        return total

    def constants(self, cut: Cuts, chain: int) -> Constants:
        return {
            **self.window_constants(cut.tile, cut.box),
            **parameters.order(self.c),
            "FILTERS": cut.thread_filters,
            "CHAIN": chain,
        }

    def group_choices(self, most: int) -> list[int]:
        if not self.across:
            return super().group_choices(most)
        unit = self.x.vector
        vectors = {balanced(self.c.groups / unit, n // unit or 1) for n in (8, 16, 32, 64)}
        return sorted(int(count * unit) for count in vectors)

    def tile_counts(self, cut: Cuts) -> list[int]:
        return [word for count in cut.counts for word in small_divisor(count)]

    def describe(self, cut: Cuts) -> str:
        return f"stencil on tiles of {'x'.join(map(str, cut.tile))}; {self.explain(cut)}"
