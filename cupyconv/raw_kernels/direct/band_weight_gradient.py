"""Plans band_weight_gradient.cu."""

from __future__ import annotations

from typing import Any

import numpy as np

from cupyconv.candidate import Candidate
from cupyconv.raw_kernels.direct import cost
from cupyconv.raw_kernels.direct.band import (
    CHAIN,
    CONFLICTS,
    LANES,
    MOST_PLANES,
    MOST_WARPS,
    NO_AXIS,
    STEP,
    Band,
)
from cupyconv.raw_kernels.direct.banks import Access
from cupyconv.raw_kernels.direct.method import MOST_TOGETHER
from cupyconv.raw_kernels.direct.patch import CHANNEL, UNIT, WIDTH, Layout, Operand, small_divisor
from cupyconv.raw_kernels.direct.search import POWERS, Cuts, Many, kind_of, up_to
from cupyconv.raw_kernels.parameters import Constants, rounded_up

MOST_STEPS, MOST_COLUMN_TILES = 32, 24
RUNS = (8, 7, 6, 4)  # the earlier are preferred
TILES_KEPT = 4  # for each limit on registers, narrow and not
BY_CELLS, BY_WORDS, BY_MATRICES = range(3)


class BandWeightGradient(Band):
    source = ("direct/band_weight_gradient.cu", "band_weight_gradient")
    rates = cost.BAND_WEIGHT_GRADIENT

    def cuts(self, tiles: Cuts) -> Cuts:
        lanes = STEP * self.pair
        cuts = self.shaped(tiles, lanes, POWERS[-1], lanes)
        warps = Cuts.of(tile_warps=POWERS[:4], groups=self.group_choices(MOST_WARPS))
        run = cuts.run.prod(0)[:, None]
        steps = cuts.counts.prod(0)[:, None] / (lanes * run * warps.tile_warps)
        count = cuts.entry_warps[:, None] * (warps.tile_warps * warps.groups)
        useful = (steps % 1 == 0) & (steps * run >= 2) & (steps <= MOST_STEPS)
        most = np.maximum(np.maximum(warps.groups, MOST_WARPS / 2), cuts.entry_warps[:, None])
        cuts = cuts.paired(warps, useful & (count >= 3) & (count <= most))
        cuts.threads = 32 * cuts.entry_warps * cuts.tile_warps * cuts.groups
        cuts.steps = cuts.counts.prod(0) / (lanes * cuts.run.prod(0) * cuts.tile_warps)
        x, y, tables = self.rough_bytes(cuts)
        cuts.buffer = 1.04 * (x + y) + tables
        cuts = self.buffered(cuts)
        cuts.shared = np.maximum(cuts.buffers * cuts.buffer, self._final_bytes(cuts))
        cuts.most_patches = np.floor(self.format.retire_steps / (cuts.steps * cuts.run.prod(0)))
        return cuts

    def tiles(self) -> Cuts:
        c, fmt = self.c, self.format
        cuts = self.all_tiles((6, 8, 12))
        runs = [self._run(axis.outputs) for axis in c.axes]
        cuts.run = np.where(self.along(cuts), np.array(runs)[:, None], 1)
        self._weigh(cuts, np.ceil(c.channels * cuts.window / (8 * cuts.octets)))
        cuts = cuts.best(
            4, self.price(cuts, 1 / cuts.run.prod(0)), kind_of(cuts.rows, *cuts.way + 1)
        )

        chunks = sorted({self.chunk(most) for most in up_to(c.channels, POWERS[:7])})
        shares = Cuts.of(channels=chunks, entry_warps=(*range(1, 9), 10, 12))
        cuts.widths = cuts.window / (8 * cuts.octets)  # column tiles for each channel
        column_tiles = np.ceil(cuts.widths[:, None] * shares.channels / shares.entry_warps)
        tiles = column_tiles * (cuts.slides * cuts.row_tiles)[:, None]
        cuts = cuts.paired(shares, (column_tiles <= MOST_COLUMN_TILES) & (tiles <= 48))
        cuts.column_tiles = np.ceil(cuts.widths * cuts.channels / cuts.entry_warps)
        self._weigh(cuts, cuts.column_tiles)

        sliding, run = cuts.axis != NO_AXIS, cuts.run.prod(0)
        mma = cuts.row_tiles * cuts.slides * cuts.column_tiles
        sums = mma * fmt.sum_bytes * (1 + fmt.short_chains)
        live = np.minimum(run, np.ceil(cuts.slides / cuts.slide_step) + sliding)  # fragments of dy
        held = fmt.planes * (cuts.rows / 4 * live + 8 * cuts.octets)
        each = 1 + 2 * self.pair * sliding
        corners = np.where(cuts.dy_gather == BY_MATRICES, 2 * cuts.row_tiles, cuts.rows / 8 * each)
        corners += cuts.column_tiles * np.where(cuts.x_gather == BY_MATRICES, 2, cuts.octets * each)
        cuts.registers = cost.register_limit(sums + held + corners + np.where(sliding, 22, 34))

        channel_blocks = np.ceil(c.channels / cuts.channels)
        filter_blocks = np.ceil(c.filters / cuts.filters)
        steps = cuts.entry_warps * channel_blocks / (c.channels * run * self.pair)
        cuts.cycles = cuts.step_cycles * steps * 4
        # Each block loads its own dy, and its own x.
        loads = c.filters / cuts.channels + filter_blocks * (self.stride.prod() + 1)
        cuts.price = self.price(cuts, steps) + loads / self.pair
        blocks = cost.resident(self.card, 32 * cuts.entry_warps, cuts.registers)
        cuts.warps = blocks * cuts.entry_warps
        cuts = cuts.where((blocks >= 1) & (self.planes(cuts, run) <= MOST_PLANES))
        cuts.price *= np.sqrt(rounded_up(cuts.warps, 4) / cuts.warps)  # some schedulers have fewer
        return cuts.best(TILES_KEPT, cuts.price, kind_of(cuts.registers, cuts.octets))

    def _run(self, outputs: int) -> int:
        return min(RUNS, key=lambda run: rounded_up(outputs, run) * (1 + 1 / run))

    def _weigh(self, cuts: Cuts, column_tiles: Many) -> None:
        """What a step takes."""
        run = cuts.run.prod(0)
        cuts.x_gather = self._gather(self.x, np.full(len(cuts), self.c.channels), False)
        cuts.dy_gather = self._gather(self.y, cuts.filters, cuts.tile[2] == 1)
        dy, x = cuts.rows / 4 * run, 2 * cuts.octets * column_tiles * self.planes(cuts, run)
        # The words that take two loads and a merge, and those that share their load with others.
        paired, shared = (
            x * (cuts.x_gather == how) + dy * (cuts.dy_gather == how)
            for how in (BY_CELLS, BY_MATRICES)
        )
        mma = cuts.row_tiles * column_tiles * cuts.slides * run
        others = 2 * paired - shared / 2 + 8
        cuts.step_cycles = self.step_cycles(mma, x + dy, others, self.format.short_chains)
        cuts.percent_in_y = 100 * dy / (x + dy)
        cuts.wavefronts = CONFLICTS * (x + dy + paired) * self.word_bytes / 4

    def _gather(self, operand: Operand, channels: Many, adjoin: Any) -> Many:
        """How fragments are read. The first two tiles may `adjoin` along the last axis."""
        octets = (operand.inner == CHANNEL and operand.vector == 8) & (channels % 8 == 0)
        words = (self.pair == 1) | (adjoin & (operand.inner == WIDTH))
        return np.select([octets, words], [BY_MATRICES, BY_WORDS], BY_CELLS)

    def _pitch(self, cuts: Cuts) -> Any:
        return 8 * cuts.octets * cuts.column_tiles * cuts.entry_warps * cuts.slides + 4

    def _final_bytes(self, cuts: Cuts) -> Any:
        rows = cuts.groups * cuts.tile_warps * cuts.rows
        return rows * self._pitch(cuts) * self.value.itemsize

    def work(self, cuts: Cuts) -> cost.Work:
        closing = (20 * cuts.row_tiles * cuts.slides + 40) * cuts.column_tiles
        mma = cuts.row_tiles * cuts.column_tiles * cuts.slides * cuts.run.prod(0)
        arithmetic = cuts.steps * mma * self.format.mma_cycles
        wavefronts = cuts.steps * cuts.wavefronts * cuts.conflicts
        loop = cuts.steps, arithmetic, cuts.steps * cuts.step_cycles, wavefronts
        return self.total_work(cuts, loop, closing)

    def accesses(self, cut: Cuts) -> list[Access]:
        lanes = self.spread(cut, 2 + self.pair).lanes
        octets, accesses = 8 * np.arange(6)[:, None], []
        sides = (
            (cut.x_gather, self.entry_cells, octets),
            (cut.dy_gather, self.row_cells, octets[:2]),
        )
        for side, (how, cells, lines) in enumerate(sides):
            tiles, size = LANES % 16, UNIT
            if how != BY_MATRICES:
                tiles, lines, size = LANES % 4 * self.pair, lines + LANES // 4, self.word_bytes
            accesses += [
                Access(self.tile_cells(cut, lanes[:, tiles])[side], cells(cut, lines), size)
            ]
        return accesses

    def shared_bytes(self, cut: Cuts, layouts: list[Layout]) -> int:
        return max(self.buffer_bytes(cut, layouts), int(self._final_bytes(cut)))

    def candidate(self, cut: Cuts, layouts: list[Layout], seconds: float) -> Candidate:
        launches = self.launches(cut, layouts, *self.once(cut, lambda: self._own(cut, layouts)))
        return Candidate("direct", self.describe(cut), seconds, *launches)

    def _own(self, cut: Cuts, layouts: list[Layout]) -> tuple[Constants, list[int]]:
        """The constants and parameters that follow those of `Tiling`."""
        spread = self.spread(cut, 2 + self.pair)
        params = self.tile_parameters(cut, spread, layouts)
        params += self.offsets(self.tile_cells(cut, spread.rest), layouts, MOST_STEPS)
        params += [*small_divisor(cut.tile_warps), *small_divisor(cut.entry_warps)]
        params += [cut.steps, self._pitch(cut)]
        run = max(cut.run)
        constants = self.constants(cut) | {
            "COLUMN_TILES": cut.column_tiles,
            "RUN": run,
            "TOGETHER": max(n for n in range(1, MOST_TOGETHER + 1) if cut.filters % n == 0),
            "X_GATHER": cut.x_gather,
            "DY_GATHER": int(
                self._gather(self.y, cut.filters, cut.tile[2] == spread.lanes[3, 1] == 1)
            ),
            "CHAIN": CHAIN // run * self.format.short_chains,
            "MOST_STEPS": MOST_STEPS,
        }
        return constants, params
