"""Plans stencil_correlate.cu."""

from __future__ import annotations

from typing import Any

import numpy as np

from cupyconv.candidate import Candidate
from cupyconv.options import Order
from cupyconv.raw_kernels.direct import cost
from cupyconv.raw_kernels.direct.method import MOST_THREADS
from cupyconv.raw_kernels.direct.patch import UNIT, Layout, small_divisor
from cupyconv.raw_kernels.direct.search import POWERS, Cuts, balanced, up_to
from cupyconv.raw_kernels.direct.stencil import Stencil
from cupyconv.raw_kernels.parameters import divisor, rounded_up

MOST_UNROLLED_LINE = 17
PER_WEIGHT = 45  # instructions to stage those of one tap


class StencilCorrelate(Stencil):
    source = ("direct/stencil_correlate.cu", "stencil_correlate")
    rates = cost.STENCIL_CORRELATE

    def cuts(self, tiles: Cuts) -> Cuts:
        c = self.c
        cuts = self.shaped(tiles, 1, MOST_THREADS)
        lanes = Cuts.of(lanes=up_to(c.filters, POWERS[:6]), groups=self.group_choices(32))
        threads = cuts.counts.prod(0)[:, None] * (lanes.lanes * lanes.groups)
        needed = np.ceil(c.filters / cuts.thread_filters)[:, None]
        allowed = (threads <= MOST_THREADS) & (lanes.lanes < 2 * needed)
        fewest = min(48, threads[allowed].max(initial=0) / 4)
        cuts = cuts.paired(lanes, allowed & (threads > fewest))
        cuts.lanes = balanced(np.ceil(c.filters / cuts.thread_filters), cuts.lanes)
        cuts.filters = cuts.lanes * cuts.thread_filters
        cuts.threads = rounded_up(cuts.counts.prod(0) * cuts.lanes * cuts.groups, 32)

        weights = cuts.groups * cuts.lanes * c.channels * self._channel_bytes(cuts)
        return self.cut_channels(cuts, weights, lambda size: self.skewed(size, cuts))

    def tiles(self) -> Cuts:
        c = self.c
        flat = c.axes[0].outputs == c.axes[1].outputs == 1
        cuts = self.all_tiles((1, 3, 5, 7) if flat else (1, 2, 3, 4))
        cuts.taps = np.repeat(self.taps, len(cuts), 1)
        terms = np.ceil(cuts.box / [[a.tap_step] for a in c.axes]).prod(0)
        two_levels = c.terms > self.chain and not c.order
        cuts.chain = np.floor(self.chain / terms) if two_levels else 0 * terms
        cuts = cuts.where(cuts.chain >= two_levels)

        sums, weight_words = cuts.thread_filters * cuts.tile.prod(0), self._weight_bytes() / 4
        row_weights = cuts.box[2] * cuts.thread_filters
        held = np.maximum(self.reused(cuts.box, np.ceil(cuts.tile / self.up)) * row_weights, 4)
        levels = 1 + two_levels + (self._long_sum() and self.value.char in "fF")
        registers = self.words * (levels * sums + cuts.row_cells) + weight_words * held + 26
        if c.order == Order.NDIMAGE_1D:
            window = self.spans(cuts.tile, cuts.box).prod(0) + c.taps
            registers = 40 + 2 * (sums + (window if c.taps <= MOST_UNROLLED_LINE else 20))

        loads = cuts.box[0] * cuts.box[1] * np.ceil(row_weights * weight_words / 4)
        flush = (10.5 if self._long_sum() else 1.5) * sums * self.words * two_levels
        others = self.load_instructions * cuts.window_loads + loads + 8
        cuts.cycles = (
            cuts.products * self.product_cycles + others + flush / np.maximum(cuts.chain, 1)
        )
        wavefronts = self.load_wavefronts * cuts.window_loads + (4 if self.across else 2) * loads
        return self.promising(cuts, registers, wavefronts, c.taps / cuts.box.prod(0))

    def _weight_bytes(self) -> int:
        real = self.value.kind == "c" and self.c.w.dtype.kind != "c"
        return self.value.itemsize // (1 + real)

    def _long_sum(self) -> bool:
        """Whether the totals too would be a long chain, and so need float64."""
        return self.c.terms > self.chain * self.chain / 2

    def _channel_bytes(self, cuts: Cuts) -> Any:
        """The weights of one channel and one thread's filters, in shared memory."""
        box = np.reshape(cuts.box, (3, -1))
        row = rounded_up(box[2] * cuts.thread_filters * self._weight_bytes(), UNIT)
        return np.ceil(self.taps / box).prod(0) * box[0] * box[1] * row

    def work(self, cuts: Cuts) -> cost.Work:
        c = self.c
        sums = cuts.thread_filters * cuts.tile.prod(0)
        weights = np.ceil(cuts.groups * cuts.lanes * c.channels * c.taps / cuts.threads)
        setup = weights * (PER_WEIGHT + 5 * cuts.thread_filters)
        closing = (2.5 if self.across else 1.5) * sums * self.words
        wavefronts = c.channels * cuts.wavefronts * self.row_conflicts(cuts) + sums * self.words
        products = sums * c.channels * c.taps / self.up.prod()
        steps = c.channels * np.ceil(self.taps / cuts.box).prod(0)
        loop = steps, products * self.product_cycles, c.channels * cuts.cycles, wavefronts
        return self.total_work(cuts, loop, setup, closing)

    def _lane_pitch(self, cut: Cuts) -> int:
        return self.c.channels * int(self._channel_bytes(cut).item()) | UNIT  # odd, in units

    def shared_bytes(self, cut: Cuts, layouts: list[Layout]) -> int:
        weights: int = cut.groups * cut.lanes * self._lane_pitch(cut)
        return self.buffer_bytes(cut, layouts) + weights

    def candidate(self, cut: Cuts, layouts: list[Layout], seconds: float) -> Candidate:
        constants = self.constants(cut, cut.chain) | {
            "LONG_SUM": self._long_sum(),
            "CONJUGATE_W": self.c.w.conjugate,
            "MOST_UNROLLED_LINE": MOST_UNROLLED_LINE,
        }
        params = [*self.tile_counts(cut), *small_divisor(cut.lanes), *divisor(self.c.channels)]
        params += [self.buffer_bytes(cut, layouts), self._lane_pitch(cut)]
        launches = self.launches(cut, layouts, constants, params)
        return Candidate("direct", self.describe(cut), seconds, *launches)
