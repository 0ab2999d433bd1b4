"""Plans band_correlate.cu, and band_pack.cu before it."""

from __future__ import annotations

from typing import Any

import numpy as np

from cupyconv.arrays import dense_steps
from cupyconv.candidate import Candidate, Launch
from cupyconv.lowering import View, no_bias
from cupyconv.raw_kernels import finish, parameters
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
    Spread,
)
from cupyconv.raw_kernels.direct.banks import Access
from cupyconv.raw_kernels.direct.method import MOST_SCRATCH
from cupyconv.raw_kernels.direct.patch import CHANNEL, UNIT, WIDTH, Layout, small_divisor
from cupyconv.raw_kernels.direct.search import POWERS, Cuts, Many, balanced, kind_of
from cupyconv.raw_kernels.parameters import Constants, ceil_div, divisors

PACK_SOURCE, PACK_THREADS = ("direct/band_pack.cu", "band_pack"), 128
MOST_MMA = 600  # in an unrolled step
TURN_MMA = 0.85  # in several steps that overlap, for each register that a thread has
MOST_CHAINS = 100
TILES_KEPT = 4  # for each limit on registers, narrow and not
NO_PAIRS, ROW_PAIRS, TILE_PAIRS = range(3)


class BandCorrelate(Band):
    source = ("direct/band_correlate.cu", "band_correlate")
    rates = cost.BAND_CORRELATE

    def cuts(self, tiles: Cuts) -> Cuts:
        c = self.c
        columns = 8 * tiles.octets * tiles.column_tiles
        cuts = self.shaped(tiles, 8, 1024, columns / tiles.run.prod(0))
        cuts.tile_warps = cuts.counts.prod(0) / (8 * cuts.octets * cuts.column_tiles)
        groups = Cuts.of(groups=self.group_choices(MOST_WARPS))
        warps, tile_warps = cuts.tile_warps[:, None] * groups.groups, cuts.tile_warps[:, None]
        most = np.maximum(groups.groups, MOST_WARPS / 2)
        cuts = cuts.paired(groups, (tile_warps >= 1) & (warps >= 2) & (warps <= most))
        cuts.threads = 32 * cuts.tile_warps * cuts.groups

        # The bands come through L1, which has what shared memory leaves.
        entries = 4 * cuts.window * min(c.channels, 16)
        cuts = self.cut_channels(cuts, entries, lambda size: 1.04 * size, share=0.9)
        # With less to spare than this, the longer loop of two buffers spills.
        spare = 12 * (cuts.buffers - 1) * (self.pair - 1)
        cuts.registers = cost.register_limit(cuts.needed + spare)
        cuts.steps = np.ceil(cuts.channels / self.entry_channels * cuts.window / STEP)
        slides = cuts.steps * cuts.slides * np.ceil(c.channels / cuts.channels)
        bands = c.groups * np.ceil(c.filters / cuts.filters)
        cuts.band_bytes = bands * slides * self._slide_bytes(cuts)
        room = min(c.workspace_limit - sum(self.route.scratch), MOST_SCRATCH)
        most_slides = np.where(cuts.two_levels, CHAIN * MOST_CHAINS, 2 * self.format.retire_steps)
        fits = cuts.band_bytes + self._copy_bytes(cuts) <= room
        return cuts.where(fits & (slides <= most_slides))

    def tiles(self) -> Cuts:
        c, fmt, cuts = self.c, self.format, self._warps(self.all_tiles((MOST_PLANES,)))
        steps = np.ceil(c.channels / self.entry_channels * cuts.window / STEP)
        steps *= 1.02 if c.channels > 1 else 1  # chunks may end within a step
        long = np.full(len(cuts), c.terms > STEP * self.pair * fmt.retire_steps)
        cuts.two_levels = 1.0 * (steps * cuts.slides > CHAIN if fmt.short_chains else long)

        loads, sliding = cuts.rows / 16 * fmt.planes, cuts.axis != NO_AXIS  # in units
        evenly = balanced(cuts.slides, np.maximum(cuts.ahead, np.minimum(4 // loads, 4)))
        cuts.ahead = np.where(sliding, evenly, cuts.ahead)
        mma, planes = cuts.row_tiles * cuts.column_tiles, self.planes(cuts, cuts.column_tiles)
        words = 2 * cuts.octets  # of a gathered fragment
        held = np.where(sliding, cuts.column_tiles * cuts.slide_step + 2, 5) * words * fmt.planes
        sums, band = mma * fmt.sum_bytes * (1 + cuts.two_levels), 4 * loads * cuts.ahead
        cuts.needed = sums + band + held + 4 * cuts.row_tiles + (28 if fmt.sum_bytes == 4 else 42)
        cuts.registers = cost.register_limit(cuts.needed)
        others = cuts.row_tiles * fmt.planes * cuts.slides + 6
        cuts.step_cycles = self.step_cycles(
            mma * cuts.slides, words * planes, others, cuts.two_levels
        )
        cuts.wavefronts = (
            CONFLICTS * planes * words * self.word_bytes / 4 + 4 * loads * cuts.slides + 1
        )
        steps /= cuts.octets * cuts.column_tiles
        cuts.percent_in_y = np.zeros(len(cuts))
        cuts.cycles = cuts.step_cycles * steps / c.channels * 4

        # Among equals, small tiles come first, and then those that load further ahead.
        cuts.price = self.price(cuts, steps) + 0.05 * cuts.tile.prod(0)
        cuts.price *= 1 + 0.05 / cuts.ahead
        cuts = cuts.where((cuts.registers < np.inf) & (planes <= MOST_PLANES))
        width = np.ceil(np.log2(cuts.column_tiles))
        cuts = cuts.best(1, cuts.price, kind_of(cuts.registers, cuts.rows, width, cuts.axis + 1))
        cuts = cuts.best(TILES_KEPT, cuts.price, kind_of(cuts.registers, cuts.octets))
        return cuts.where(cuts.price < 2 * cuts.price.min(initial=np.inf))

    def _warps(self, cuts: Cuts) -> Cuts:
        """Each tile with each width of a warp, and each number of slides that it loads `ahead`."""
        cuts = cuts.where(((cuts.entries == 1) | ~self.along(cuts)).all(0))  # all slides at once
        warps = Cuts.of(column_tiles=(4, 6, 7, 8, 12, 14, 16), ahead=(2, 4))
        # Odd runs are for small images: large ones gain little, and would need more kernels.
        small = np.array([[a.outputs < 128 * a.up] for a in self.c.axes])
        odd = (self.along(cuts) & small).any(0)[:, None]
        mma = cuts.row_tiles[:, None] * warps.column_tiles
        short = mma * cuts.slides[:, None] * self.format.planes <= MOST_MMA
        cuts = cuts.paired(warps, (odd | np.isin(warps.column_tiles, POWERS)) & (mma <= 32) & short)
        cuts.run = np.where(self.along(cuts), cuts.column_tiles, 1)
        return cuts

    def _slide_bytes(self, cuts: Cuts) -> Any:
        return cuts.rows * self.format.planes * 2 * UNIT

    def _copy_bytes(self, cuts: Cuts) -> Any:
        """What follows the bands. The main loop reads ahead from the end of a whole turn."""
        c = self.c
        dense = c.groups * c.filters * c.channels * c.taps * c.dtype.itemsize
        return np.maximum(dense, 2 * cuts.ahead * self._slide_bytes(cuts))

    def work(self, cuts: Cuts) -> cost.Work:
        steps: Many = cuts.steps * np.ceil(self.c.channels / cuts.channels)
        sums = 4 * cuts.row_tiles * cuts.column_tiles
        packing = finish.LAUNCH_SECONDS + 2 * cuts.band_bytes / finish.BYTES_PER_SECOND
        spilling = sums * max(self.y.cell.itemsize / 4, 0.7)
        wavefronts = steps * cuts.wavefronts * cuts.conflicts + spilling
        setup = 50 * cuts.row_tiles + 40 * np.ceil(STEP * cuts.steps / cuts.threads)
        mma = steps * cuts.slides * sums / 4 * self.format.mma_cycles
        loop = steps, mma, steps * cuts.step_cycles, wavefronts
        work = self.total_work(cuts, loop, setup, 2 * sums)
        return work._replace(
            band_bytes=steps * cuts.slides * cuts.groups * self._slide_bytes(cuts),
            band_waits=steps * cuts.slides / cuts.ahead,
            other_seconds=work.other_seconds + packing,
        )

    def _lanes(self, cut: Cuts) -> tuple[Spread, int]:
        """Unless a lane stores its two tiles together, the lanes of a row take neighbours."""
        spread = self.spread(cut, 2 + cut.octets)
        pairs = self._pairs(cut, spread)
        order = np.arange(8 * cut.octets)
        if pairs != TILE_PAIRS:
            order = order.reshape(2, -1).T.ravel()
        return spread._replace(lanes=spread.lanes[:, order]), pairs

    def accesses(self, cut: Cuts) -> list[Access]:
        (spread, pairs), samples = self._lanes(cut), np.arange(6)[:, None]
        gathered, _ = self.tile_cells(cut, spread.lanes[:, LANES // 4 * cut.octets])
        row, tile = (LANES % 4, LANES // 4) if cut.octets == 2 else (LANES // 4, LANES % 4)
        _, spilled = self.tile_cells(cut, spread.lanes[:, 2 * tile])
        entries = self.entry_cells(cut, 4 * samples + LANES % 4)
        rows = self.row_cells(cut, 16 * samples[: cut.row_tiles] + 2 * row)
        stored = self.y.cell.itemsize * (1 if pairs == NO_PAIRS else 2)
        return [Access(gathered, entries, self.word_bytes), Access(spilled, rows, stored)]

    def shared_bytes(self, cut: Cuts, layouts: list[Layout]) -> int:
        size: int = self.buffer_bytes(cut, layouts) + 4 * STEP * (cut.steps + cut.ahead)
        return size

    def candidate(self, cut: Cuts, layouts: list[Layout], seconds: float) -> Candidate:
        c, (constants, own, params) = self.c, self.once(cut, lambda: self._own(cut, layouts))
        outer, channel, *taps = dense_steps([c.filters, c.channels, *(a.taps for a in c.axes)])
        start, slot = cut.band_bytes // c.dtype.itemsize, self.scratch + len(self.route.scratch)
        dense = View(slot, c.dtype, start, outer, outer * c.filters, channel)
        launches, scratch = self.launches(cut, layouts, constants | own, params, (dense, taps))
        launches = (self._packing(cut, dense, constants), *launches)
        scratch = (*scratch, cut.band_bytes + int(self._copy_bytes(cut)))
        return Candidate("direct", self.describe(cut), seconds, launches, scratch)

    def _own(self, cut: Cuts, layouts: list[Layout]) -> tuple[Constants, Constants, list[int]]:
        """The constants that band_pack.cu shares, the others, and the parameters."""
        spread, pairs = self._lanes(cut)
        params = self.tile_parameters(cut, spread, layouts)
        params += [*small_divisor(cut.tile_warps), cut.steps, self.buffer_bytes(cut, layouts)]
        turn_steps, constants = self._turn_steps(cut), self.constants(cut)
        turn = turn_steps * cut.slides
        own: Constants = {
            "COLUMN_TILES": cut.column_tiles,
            "AHEAD": cut.ahead,
            "TURN_STEPS": turn_steps,
            "WHOLE_TURNS": cut.steps % turn_steps == 0,
            "PAIRS": pairs,
            "CHAIN_SLIDES": int(balanced(turn, CHAIN)),
            "CHAIN": cut.two_levels * max(CHAIN // turn, 1),
        }
        return constants, own, params

    def _turn_steps(self, cut: Cuts) -> int:
        """At least those that are loaded ahead; more, if they are short and make whole turns."""
        least: int = ceil_div(cut.ahead, cut.slides)
        mma = cut.row_tiles * cut.column_tiles * cut.slides * self.format.planes
        most = int(TURN_MMA * cut.registers / mma)
        return next((n for n in range(most, least, -1) if cut.steps % n == 0), least)

    def _pairs(self, cut: Cuts, spread: Spread) -> int:
        """Which of a lane's sums are neighbours in the patch of y."""
        if self.y.cell.itemsize < 2 or (self.y.inner == CHANNEL and self.y.vector < 2):
            return NO_PAIRS
        if (cut.filters if self.y.inner == CHANNEL else cut.tile[2]) % 2 == 0:
            return ROW_PAIRS
        neighbours = self.y.inner == WIDTH and cut.tile[2] == spread.lanes[3, 1] == 1
        return TILE_PAIRS if neighbours else NO_PAIRS

    def _packing(self, cut: Cuts, dense: View, constants: Constants) -> Launch:
        c = self.c
        fragments = cut.band_bytes // self._slide_bytes(cut) * cut.row_tiles
        copied = int(self._copy_bytes(cut)) // c.dtype.itemsize
        params = [fragments, c.groups * dense.group, copied, cut.channels]
        chunks, filter_blocks = ceil_div(c.channels, cut.channels), ceil_div(c.filters, cut.filters)
        params += divisors(cut.steps, chunks, filter_blocks, c.channels, c.filters)
        params += [dense.offset, *parameters.view(c.w), *(a.w_stride for a in c.axes)]
        blocks = ceil_div(max(32 * fragments, copied), PACK_THREADS)
        arrays = (no_bias(c.dtype), c.w, no_bias(c.dtype), dense)
        constants = constants | {"THREADS": PACK_THREADS}
        return parameters.launch(
            PACK_SOURCE, self.card, c, arrays, constants, params, blocks, PACK_THREADS
        )
