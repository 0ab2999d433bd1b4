"""Plans band_weight_gradient.cu."""

from __future__ import annotations

from typing import Any

import numpy as np

from cupyconv.candidate import Candidate, Card
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels.direct import cost
from cupyconv.raw_kernels.direct.band import CHAIN, CONFLICTS, LANES, MOST_OCTETS, MOST_WARPS, Band
from cupyconv.raw_kernels.direct.patch import small_divisor
from cupyconv.raw_kernels.direct.search import POWERS, Cuts, kind_of, up_to
from cupyconv.raw_kernels.formats import WIDENED, format_for

MOST_COLUMN_TILES = 24
TILES_KEPT = 2  # for each limit on registers


class BandWeightGradient(Band):
    source = ("direct/band_weight_gradient.cu", "band_weight_gradient")

    def __init__(self, c: Correlation, card: Card) -> None:
        super().__init__(c, card, WIDENED if c.dtype.itemsize == 2 else format_for(c, card), None)

    def cuts(self) -> Cuts:
        cuts = self.shaped(self._tiles(), 32, POWERS[-1], balance=False)
        warps = Cuts.of(tile_warps=POWERS[:4], groups=self.group_choices(MOST_WARPS))
        steps = cuts.counts.prod(0)[:, None] / (8 * warps.tile_warps)
        count = cuts.entry_warps[:, None] * (warps.tile_warps * warps.groups)
        cuts = cuts.paired(
            warps, (steps >= 2) & (steps <= MOST_OCTETS) & (count >= 3) & (count <= MOST_WARPS)
        )
        cuts.threads = 32 * cuts.entry_warps * cuts.tile_warps * cuts.groups
        cuts.steps = cuts.counts.prod(0) / (8 * cuts.tile_warps)
        x, y, tables = self.rough_bytes(cuts)
        cuts.shared = np.maximum(1.1 * x + 1.05 * y, self._final_bytes(cuts)) + tables
        cuts = self.fits(cuts)
        return self.split(cuts, self.format.retire_steps / cuts.steps)

    def _tiles(self) -> Cuts:
        c, two_levels = self.c, self.format.short_chains
        cuts = self.tiles()
        chunks = sorted({self.chunk(most) for most in up_to(c.channels, POWERS[:7])})
        shares = Cuts.of(channels=chunks, entry_warps=(1, 2, 3, 4, 6, 8))
        column_tiles = np.ceil(cuts.window[:, None] * shares.channels / (8 * shares.entry_warps))
        cuts = cuts.paired(shares, column_tiles <= MOST_COLUMN_TILES)
        cuts.column_tiles = np.ceil(cuts.window * cuts.channels / (8 * cuts.entry_warps))
        gathers = 4 * cuts.row_tiles + 2 * cuts.column_tiles
        operands = (
            self.format.planes * (4 * cuts.row_tiles + 8) + 2 * cuts.row_tiles + cuts.column_tiles
        )
        cuts.registers = cost.register_limit(self.sum_registers(cuts, two_levels) + operands + 30)
        cuts.cycles = cuts.step_cycles = self.step_cycles(cuts, gathers, 8, two_levels)
        cuts.wavefronts = CONFLICTS * gathers * self.word_bytes / 4
        steps = cuts.entry_warps * np.ceil(c.channels / cuts.channels) / c.channels
        # Each block loads its own dy, and its own x.
        loads = c.filters / cuts.channels + np.ceil(c.filters / cuts.filters) * (
            self.stride.prod() + 1
        )
        price = self.price(cuts, steps) + loads
        cuts.cycles = cuts.cycles * steps * 4
        cuts = cuts.best(TILES_KEPT, price, kind_of(np.minimum(cuts.registers, 256)))
        return cuts.where(cuts.registers < np.inf)

    def _pitch(self, cuts: Cuts) -> Any:
        return 8 * cuts.column_tiles * cuts.entry_warps + 4

    def _final_bytes(self, cuts: Cuts) -> Any:
        rows = cuts.groups * cuts.tile_warps * 16 * cuts.row_tiles
        return rows * self._pitch(cuts) * self.value.itemsize

    def work(self, cuts: Cuts) -> cost.Work:
        closing = 20 * cuts.row_tiles * cuts.column_tiles + 25 * cuts.column_tiles
        return self.gradient_work(
            cuts, cuts.steps * cuts.step_cycles, cuts.steps * cuts.wavefronts, closing
        )

    def candidate(self, cut: Cuts, seconds: float) -> Candidate:
        spread, (x_cells, y_cells) = self.spread(cut), self.cells(cut)
        x_tiles, y_tiles = self.tile_cells(cut, spread[0][:, LANES % 4])
        samples = 8 * np.arange(8)[:, None] + LANES // 4
        x = self.layout(self.x, x_cells, x_tiles, self.entry_cells(cut, samples))
        y = self.layout(self.y, y_cells, y_tiles, self.row_cells(cut, samples[:2]))
        params = self.tile_parameters(cut, spread, [x, y])
        params += [
            *small_divisor(cut.tile_warps),
            *small_divisor(cut.entry_warps),
            cut.steps,
            self._pitch(cut),
        ]
        chain = CHAIN * self.format.short_chains
        constants = self.constants(cut) | {"COLUMN_TILES": cut.column_tiles, "CHAIN": chain}
        shared = max(x.bytes + y.bytes, self._final_bytes(cut))
        launches = self.launches(cut, (x, y), shared, constants, params)
        return Candidate("direct", self.describe(cut), seconds, *launches)
