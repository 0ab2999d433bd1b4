"""Plans band_correlate.cu, and band_pack.cu before it."""

from __future__ import annotations

from typing import Any

import numpy as np

from cupyconv.arrays import dense_steps
from cupyconv.candidate import SCRATCH, Candidate, Card, Launch
from cupyconv.lowering import Correlation, View, no_bias
from cupyconv.raw_kernels import finish, parameters
from cupyconv.raw_kernels.direct import cost
from cupyconv.raw_kernels.direct.band import CHAIN, CONFLICTS, LANES, MOST_WARPS, STEP, Band
from cupyconv.raw_kernels.direct.patch import UNIT, small_divisor
from cupyconv.raw_kernels.direct.search import Cuts, Many, kind_of
from cupyconv.raw_kernels.direct.tiling import MOST_SCRATCH
from cupyconv.raw_kernels.formats import format_for
from cupyconv.raw_kernels.parameters import Constants, ceil_div, divisor

PACK_SOURCE, PACK_THREADS = ("direct/band_pack.cu", "band_pack"), 128
TILES_KEPT = 1  # for each shape of a warp


class BandCorrelate(Band):
    source = ("direct/band_correlate.cu", "band_correlate")

    def __init__(self, c: Correlation, card: Card) -> None:
        super().__init__(c, card, format_for(c, card), c.dtype)

    def cuts(self) -> Cuts:
        c = self.c
        cuts = self.shaped(self._tiles(), 32, 8 * 16 * MOST_WARPS, balance=False)
        cuts.tile_warps = cuts.counts.prod(0) / (8 * cuts.column_tiles)
        groups = Cuts.of(groups=self.group_choices(MOST_WARPS))
        warps = cuts.tile_warps[:, None] * groups.groups
        cuts = cuts.paired(
            groups, (cuts.tile_warps >= 1)[:, None] & (warps >= 2) & (warps <= MOST_WARPS)
        )
        cuts.threads = 32 * cuts.tile_warps * cuts.groups

        cuts.channels = np.ones(len(cuts))
        x, y, tables = self.rough_bytes(cuts)
        x_table = UNIT * self.x.rows(self.patches(cuts)[0]) * (len(self.x.column_dimensions) == 1)
        x, y = 1.1 * x + 4 * cuts.window, 1.05 * y
        blocks = np.maximum(cost.resident(self.card, cuts.threads, cuts.registers, y + tables), 1)
        # The bands come through L1, which has what shared memory leaves.
        room = 0.85 * self.card.shared_per_multiprocessor / blocks - 2048 - tables
        cuts.channels = self.chunk(room / (x + x_table))
        cuts.shared = np.maximum(x * cuts.channels, y) + tables + x_table * (cuts.channels - 1)
        cuts.steps = np.ceil(cuts.channels * cuts.window / STEP)
        steps = cuts.steps * np.ceil(c.channels / cuts.channels)
        fragments = c.groups * np.ceil(c.filters / cuts.filters) * steps * cuts.row_tiles
        cuts.band_bytes = fragments * self.format.planes * 32 * UNIT
        room = min(c.workspace_limit - sum(self.route.scratch), MOST_SCRATCH) - self._dense_bytes()
        return self.fits(
            cuts.where((steps <= self.format.retire_steps) & (cuts.band_bytes <= room))
        )

    def _tiles(self) -> Cuts:
        cuts, planes = self.tiles(), self.format.planes
        warps = Cuts.of(column_tiles=(4, 8, 16))
        cuts = cuts.paired(warps, cuts.row_tiles[:, None] * warps.column_tiles <= 32)
        # Chunks may end within a step, so that a sum can have more steps than this.
        steps = cuts.window / STEP + 0.5 / self.c.channels
        cuts.two_levels = 1.0 * (
            self.format.short_chains & (self.c.channels * cuts.window > STEP * CHAIN)
        )
        gathers, loads = 2 * cuts.column_tiles, cuts.row_tiles * planes
        cuts.registers = cost.register_limit(
            self.sum_registers(cuts, cuts.two_levels) + 8 * loads + 10 * planes + 30
        )
        cuts.cycles = cuts.step_cycles = self.step_cycles(cuts, gathers, loads + 8, cuts.two_levels)
        cuts.wavefronts = CONFLICTS * gathers * self.word_bytes / 4 + 4 * loads + 1
        price = self.price(cuts, steps / cuts.column_tiles)
        cuts.cycles = cuts.cycles * steps * 4 / cuts.column_tiles
        cuts = cuts.best(TILES_KEPT, price, kind_of(cuts.row_tiles, cuts.column_tiles))
        return cuts.where(cuts.registers < np.inf)

    def _dense_bytes(self) -> int:
        c = self.c
        return c.groups * c.filters * c.channels * c.taps * c.dtype.itemsize

    def work(self, cuts: Cuts) -> cost.Work:
        steps: Many = cuts.steps * np.ceil(self.c.channels / cuts.channels)
        sums = 4 * cuts.row_tiles * cuts.column_tiles
        instructions = (
            3 * sums + 50 * cuts.row_tiles + 25 * np.ceil(STEP * cuts.steps / cuts.threads)
        )
        packing = finish.LAUNCH_SECONDS + 2 * cuts.band_bytes / finish.BYTES_PER_SECOND
        wavefronts = steps * cuts.wavefronts + 2 * sums * self.value.itemsize / 4
        work = self.correlation_work(
            cuts, steps * cuts.step_cycles, wavefronts, instructions, packing
        )
        sectors = steps * cuts.groups * cuts.row_tiles * self.format.planes * UNIT
        return work._replace(moves=work.moves._replace(sectors=work.moves.sectors + sectors))

    def candidate(self, cut: Cuts, seconds: float) -> Candidate:
        c, spread, (x_cells, y_cells) = self.c, self.spread(cut), self.cells(cut)
        samples = np.arange(8)[:, None]
        gathered, _ = self.tile_cells(cut, spread[0][:, LANES // 4])
        _, spilled = self.tile_cells(cut, spread[0][:, LANES % 4 * 2])
        x = self.layout(self.x, x_cells, gathered, self.entry_cells(cut, 4 * samples + LANES % 4))
        y = self.layout(self.y, y_cells, spilled, self.row_cells(cut, 8 * samples[:2] + LANES // 4))

        outer, *taps = dense_steps([c.filters, c.channels, *(a.taps for a in c.axes)])
        start = cut.band_bytes // c.dtype.itemsize
        dense = View(
            SCRATCH + len(self.route.scratch), c.dtype, start, outer, outer * c.filters, taps.pop(0)
        )
        constants = self.constants(cut)
        params = [
            *self.tile_parameters(cut, spread, [x, y]),
            *small_divisor(cut.tile_warps),
            cut.steps,
            x.bytes,
        ]
        shared = max(x.bytes + 4 * STEP * cut.steps, y.bytes)
        own: Constants = {"COLUMN_TILES": cut.column_tiles, "CHAIN": cut.two_levels * CHAIN // 2}
        launches, scratch = self.launches(
            cut, (x, y), shared, constants | own, params, (dense, taps)
        )
        launches = (self._packing(cut, dense, constants), *launches)
        scratch = (*scratch, cut.band_bytes + self._dense_bytes())
        return Candidate("direct", self.describe(cut), seconds, launches, scratch)

    def _packing(self, cut: Cuts, dense: View, constants: Constants) -> Launch:
        c = self.c
        fragments = cut.band_bytes // (self.format.planes * 32 * UNIT)
        weights = self._dense_bytes() // c.dtype.itemsize
        params: list[Any] = [fragments, weights, cut.channels, cut.filters]
        chunks, filter_blocks = ceil_div(c.channels, cut.channels), ceil_div(c.filters, cut.filters)
        for count in (cut.steps, chunks, filter_blocks, c.channels, c.filters):
            params += divisor(count)
        params += [dense.offset, *parameters.view(c.w), *(a.w_stride for a in c.axes)]
        blocks = ceil_div(max(32 * fragments, weights), PACK_THREADS)
        arrays = (no_bias(c.dtype), c.w, no_bias(c.dtype), dense)
        constants = constants | {"THREADS": PACK_THREADS}
        return parameters.launch(
            PACK_SOURCE, self.card, c, arrays, constants, params, blocks, PACK_THREADS
        )
