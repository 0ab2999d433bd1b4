"""Plans stencil_weight_gradient.cu."""

from __future__ import annotations

from typing import Any

import numpy as np

from cupyconv.candidate import Candidate
from cupyconv.raw_kernels.direct import cost
from cupyconv.raw_kernels.direct.method import MOST_THREADS
from cupyconv.raw_kernels.direct.patch import Layout, small_divisor
from cupyconv.raw_kernels.direct.search import POWERS, Cuts, balanced, up_to
from cupyconv.raw_kernels.direct.stencil import FLOAT_CHAIN, Stencil
from cupyconv.raw_kernels.parameters import rounded_up

TEAM = 8  # threads that add up their sums by shuffles
MOST_OWNERS = MOST_THREADS // TEAM
MOST_TURNS = 16  # tiles of a thread in one patch
PER_TILE = 40  # instructions to find it


class StencilWeightGradient(Stencil):
    source = ("direct/stencil_weight_gradient.cu", "stencil_weight_gradient")
    rates = cost.STENCIL_WEIGHT_GRADIENT

    def cuts(self, tiles: Cuts) -> Cuts:
        c, team = self.c, self._team()
        cuts = self.shaped(tiles, team, 512)
        owned = Cuts.of(
            channels=sorted({self.chunk(most) for most in up_to(c.channels, POWERS[:6])}),
            lanes=up_to(c.filters, POWERS[:6]),
            groups=self.group_choices(MOST_OWNERS),
            threads=(MOST_THREADS // 2, MOST_THREADS),
        )
        owned = owned.where((owned.groups == 1) | (owned.channels >= c.channels))
        owners = cuts.boxes[:, None] * (owned.channels * owned.lanes * owned.groups)
        sharers, count = owned.threads / owners, cuts.counts.prod(0)[:, None]
        needed = np.ceil(c.filters / cuts.thread_filters)[:, None]
        allowed = (sharers >= team) & (sharers < 2 * count) & (count <= MOST_TURNS * sharers)
        cuts = cuts.paired(owned, allowed & (owned.lanes < 2 * needed))
        cuts.lanes = balanced(np.ceil(c.filters / cuts.thread_filters), cuts.lanes)
        cuts.filters = cuts.lanes * cuts.thread_filters
        owners, count = cuts.boxes * cuts.channels * cuts.lanes * cuts.groups, cuts.counts.prod(0)
        teams = balanced(np.ceil(count / team), np.floor(cuts.threads / owners / team))
        cuts.sharers, cuts.turns = team * teams, np.ceil(count / (team * teams))
        cuts.threads = rounded_up(owners * cuts.sharers, 32)
        x, y, tables = self.rough_bytes(cuts)
        cuts.buffer = self.skewed(x, cuts) + self.skewed(y, cuts) + tables
        cuts = self.buffered(cuts)
        cuts.shared = np.maximum(cuts.buffers * cuts.buffer, self._final_bytes(cuts))
        terms = self.chain * (self.chain / 2 if self._two_levels() else 1)
        cuts.most_patches = np.floor(terms / (cuts.turns * cuts.tile.prod(0)))
        return cuts

    def _team(self) -> int:
        return 1 if self.across else TEAM

    def _final_bytes(self, cuts: Cuts) -> Any:
        sums = cuts.thread_filters * np.prod(cuts.box, 0)
        return cuts.threads // self._team() * (sums // 2 * 2 + 1) * self.value.itemsize

    def _two_levels(self) -> bool:
        return self.chain == FLOAT_CHAIN

    def tiles(self) -> Cuts:
        cuts = self.all_tiles((1, 2, 3, 4))
        boxes = np.ceil(self.taps / cuts.box)
        cuts.taps, cuts.boxes = boxes * cuts.box, boxes.prod(0)
        cuts = cuts.where((cuts.boxes <= MOST_OWNERS) & (cuts.tile.prod(0) <= FLOAT_CHAIN))
        tile, two_levels = cuts.tile.prod(0), self._two_levels()
        cuts.chain = np.floor(FLOAT_CHAIN / tile) * two_levels

        sums = cuts.thread_filters * cuts.box.prod(0)
        rows = self.reused(cuts.tile, np.ceil(cuts.box / self.stride))
        held = np.maximum(rows * cuts.tile[2] * cuts.thread_filters, 4)
        registers = self.words * ((1 + two_levels) * sums + cuts.row_cells + held) + 32
        loads = cuts.window_loads + cuts.thread_filters * tile / self.vector
        flushes = 1.5 * sums * self.words / np.maximum(cuts.chain, 1) * two_levels
        others = self.load_instructions * loads + flushes + PER_TILE
        cuts.cycles = cuts.products * self.product_cycles + others
        return self.promising(cuts, registers, self.load_wavefronts * loads, cuts.boxes)

    def work(self, cuts: Cuts) -> cost.Work:
        turns = cuts.turns / cuts.boxes  # each thread takes one box
        closing = (2 if self.across else 8) * self.words * cuts.thread_filters * cuts.box.prod(0)
        wavefronts = turns * cuts.wavefronts * self.row_conflicts(cuts)
        arithmetic = cuts.turns * cuts.products * self.product_cycles
        loop = cuts.turns, arithmetic, turns * cuts.cycles, wavefronts
        return self.total_work(cuts, loop, closing)

    def shared_bytes(self, cut: Cuts, layouts: list[Layout]) -> int:
        return max(self.buffer_bytes(cut, layouts), int(self._final_bytes(cut)))

    def candidate(self, cut: Cuts, layouts: list[Layout], seconds: float) -> Candidate:
        params = [*self.tile_counts(cut), *small_divisor(cut.sharers), *small_divisor(cut.lanes)]
        launches = self.launches(cut, layouts, self.constants(cut, cut.chain), params)
        return Candidate("direct", self.describe(cut), seconds, *launches)
