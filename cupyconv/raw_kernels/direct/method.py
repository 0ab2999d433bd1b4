"""What the direct methods share: how they choose patches, share them out, and count their work.

Every method's cuts have these columns:
  tile, taps, run   three each: a tile's outputs; the taps that a patch covers, which may be rounded
                    up; and the tiles that it has to take together
  counts            the tiles of a patch, along the batch and the three axes
  groups, filters, channels   those of a patch
  threads, registers, buffers, shared   of a block; its shared bytes are rough until `offers`
"""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from cupyconv.candidate import RESERVED_BYTES, Candidate, Card
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.direct import cost
from cupyconv.raw_kernels.direct.patch import CHANNEL, DEPTH, GROUP, UNIT, WIDTH, Layout
from cupyconv.raw_kernels.direct.search import (
    POWERS,
    SHAPES,
    Cuts,
    Many,
    balanced,
    up_to,
)
from cupyconv.raw_kernels.direct.tiling import Tiling
from cupyconv.raw_kernels.parameters import rounded_up

T = TypeVar("T")

MOST_THREADS = 256
MOST_TOGETHER = 8  # filters whose gradients a thread writes at once
MOST_SCRATCH = 64 << 20
WAVES = np.array([0, 1, 2, 3, 5, 8])  # beyond the fewest that are possible
SHAPES_KEPT = 6  # for each tile, and each number of tiles in a patch
TYPICAL_STRAYS = 0.3  # until a patch is laid out; see `Operand.strays`
ROW_CELLS, CELL_CYCLES = 24, 3  # for that first choice: what a row costs, and what a cell does


class Offer(NamedTuple):
    seconds: float
    method: Method
    cut: Cuts
    layouts: list[Layout]
    tile: Cuts  # the one of the method's tiles that the cut has
    arrays: Cuts  # the cut again, in that form

    def candidate(self) -> Candidate:
        return self.method.candidate(self.cut, self.layouts, self.seconds)


class Method(Tiling):
    rates: ClassVar[cost.Rates]
    entry_width = 1  # the cells along the last axis that are read together

    @staticmethod
    @abc.abstractmethod
    def takes(c: Correlation, card: Card) -> bool: ...

    @abc.abstractmethod
    def tiles(self) -> Cuts:
        """The promising shapes for the work of one thread or warp. They are compiled in."""

    @abc.abstractmethod
    def cuts(self, tiles: Cuts) -> Cuts: ...

    @abc.abstractmethod
    def work(self, cuts: Cuts) -> cost.Work: ...

    @abc.abstractmethod
    def unrolled(self, cuts: Cuts) -> Many:
        """The length of the main loop's code, in cycles."""

    @abc.abstractmethod
    def arrange(self, cut: Cuts) -> tuple[list[Layout], float]:
        """The layouts of the two patches, and their bank conflicts relative to typical ones."""

    @abc.abstractmethod
    def shared_bytes(self, cut: Cuts, layouts: list[Layout]) -> int: ...

    @abc.abstractmethod
    def candidate(self, cut: Cuts, layouts: list[Layout], seconds: float) -> Candidate: ...

    def shortlist(self, count: int, like: Offer | None = None) -> Cuts:
        """The quickest cuts by rough figures; if asked, those that make the kernel of `like`."""
        tiles = self.tiles() if like is None else like.tile
        tiles.number, self.tried = np.arange(len(tiles)), tiles
        cuts = self.cuts(tiles)
        # A block that takes just one patch needs fewer registers, and the card balances them.
        persists = (like.cut.persists,) if like else (1,) if self.c.weight_gradient else (0, 1)
        typical = [TYPICAL_STRAYS * operand.streams for operand in (self.x, self.y)]
        if like:
            cuts = cuts.where(cuts.buffers == like.cut.buffers)
        guesses = Cuts.of(persists=persists, conflicts=(1,), strays=[typical])
        cuts = self._timed(cuts.paired(guesses))
        cuts = cuts.where((cuts.each > 1) | (cuts.persists == min(persists)))
        return cuts.best(count, cuts.seconds)

    def offers(self, cuts: Cuts) -> list[Offer]:
        """Lay out these cuts, which takes a while, and time them again by their true figures."""
        singles = cuts.singles()
        arranged = [self.arrange(cut) for cut in singles]
        layouts = [layouts for layouts, _ in arranged]
        cuts.shared = np.array(list(map(self.shared_bytes, singles, layouts)), float)
        cuts.conflicts = np.array([conflicts for _, conflicts in arranged])
        cuts.strays = np.reshape(list(map(self.strays, layouts)), (-1, 2)).T
        cuts.place = np.arange(len(cuts))
        cuts = self._timed(cuts)
        timed = enumerate(zip(cuts.seconds.tolist(), cuts.singles(), strict=True))
        return [
            Offer(
                s,
                self,
                Cuts(**vars(c), memo=[]),
                layouts[c.place],
                self.tried.at([c.number]),
                cuts.at([i]),
            )
            for i, (s, c) in timed
        ]

    def once(self, cut: Cuts, work: Callable[[], T]) -> T:
        """What follows from an offer's cut and holds for any size, since refits ask again."""
        memo: list[T] = cut.memo
        if not memo:
            memo.append(work())
        return memo[0]

    def _timed(self, cuts: Cuts) -> Cuts:
        cuts = self.split(cuts)
        cuts.seconds = cost.seconds(self.card, self.rates, self.work(cuts))
        return cuts

    def spans(self, outputs: Many, taps: Many) -> Many:
        """The cells of x, along each axis, that so many outputs and taps reach."""
        reach = (outputs - 1) * self.stride + (taps - 1) * self.dilation + self.phase
        cells: Many = np.maximum(np.floor(reach / self.up + 1e-6), 0) + 1
        return cells

    def overhang(self, tile: Many) -> Many:
        """The outputs of whole tiles, for each real one."""
        outputs = self.positions[1:]
        ratio: Many = (np.ceil(outputs / tile) * tile / outputs).prod(0)
        return ratio

    def patches(self, cuts: Cuts) -> tuple[Many, Many]:
        """The cells of the patches of x and of y, along each dimension."""
        counts, tile = np.reshape(cuts.counts, (4, -1)), np.reshape(cuts.tile, (3, -1))
        outputs = counts[1:] * tile
        spans = self.spans(outputs, np.reshape(cuts.taps, (3, -1)))
        vector = self.x.vector if self.x.fastest == WIDTH else 1
        spans[2] = rounded_up(spans[2], max(self.entry_width, vector))
        x = np.vstack([counts[0], cuts.groups, cuts.channels, spans])
        return x, np.vstack([counts[0], cuts.groups, cuts.filters, outputs])

    def shaped(self, tiles: Cuts, least: int, most: int, multiple: Any = 1) -> Cuts:
        """Give each tile its best patches of `least` to `most` runs, in powers of two.

        The counts then shrink where that needs no more patches, and leaves their product a
        `multiple`. `tiles.cycles` is what a warp spends on 32 tiles of one channel.
        """
        needed = np.ceil(self.positions / np.vstack([np.ones(len(tiles)), tiles.tile * tiles.run]))
        sizes = SHAPES.prod(0)
        useful = (2 * needed.max(1, keepdims=True, initial=0) > SHAPES).all(0)
        shapes = SHAPES[:, useful & (sizes >= least) & (sizes <= most)]
        chosen, shape = np.nonzero((shapes[:, None] < 2 * needed[..., None]).all(0))
        needed, counts = needed[:, chosen], shapes[:, shape]
        kind, patches = chosen * 2 * most + counts.prod(0), np.ceil(needed / counts)
        multiple = np.broadcast_to(multiple, len(tiles))[chosen]
        for d, fewer in enumerate(np.ceil(needed / patches)):
            allowed = counts.prod(0) / counts[d] * fewer % multiple == 0
            counts[d] = np.where(allowed, fewer, counts[d])
        counts[1:] *= tiles.run[:, chosen]

        outputs = counts[1:] * tiles.tile[:, chosen]
        spans = self.spans(outputs, tiles.taps[:, chosen])
        x, y = (cells[0] * cells[1] * (cells[2] + ROW_CELLS) for cells in (spans, outputs))
        moving = CELL_CYCLES * counts[0] * (x + y * (self.c.filters / self.c.channels))
        price = patches.prod(0) * (moving + counts.prod(0) * tiles.cycles[chosen])
        shaped = Cuts(chosen=chosen, counts=counts, kind=kind, price=price)
        x_step = outputs[2] * self.stride[2] / self.up[2]
        shaped = shaped.where(self.x.aligns(x_step) & self.y.aligns(outputs[2]))
        shaped = shaped.best(SHAPES_KEPT, shaped.price, shaped.kind)
        cuts = tiles.at(shaped.chosen)
        cuts.counts = shaped.counts
        return cuts

    def group_choices(self, most: int) -> list[int]:
        """A patch takes several groups where they are neighbours in memory, or samples are few."""
        if (whole := max(self.x.whole(GROUP), self.y.whole(GROUP))) > 1:
            return [whole]
        interleaved = self.x.fastest != WIDTH or self.y.fastest != WIDTH
        small = self.positions.prod() < 2**14
        return up_to(min(self.c.groups, most), POWERS) if interleaved or small else [1]

    def chunk(self, most: Any) -> Many:
        """The channels of a patch, if `most` fit: whole vectors where they are neighbours."""
        unit = self._channel_unit()
        units = balanced(self.c.channels / unit, np.maximum(np.floor(most / unit), 1))
        channels: Many = units * unit
        return channels

    def buffered(self, cuts: Cuts) -> Cuts:
        """Each cut with one buffer, and also with two if its loads are asynchronous."""
        loaded = (self.x, self.y) if self.c.weight_gradient else (self.x,)
        asynchronous = self.card.arch >= 80 and all(operand.copies for operand in loaded)
        return cuts.paired(Cuts.of(buffers=(1, 2) if asynchronous else (1,)))

    def cut_channels(
        self, cuts: Cuts, fixed: Many, skewed: Callable[[Many], Many], share: float = 1
    ) -> Cuts:
        """Give a correlation's patches as many channels as do not crowd out a block.

        `fixed` bytes follow the buffers, and blocks may fill this `share` of shared memory.
        """
        cuts.fixed, cuts.channels = fixed, np.ones(len(cuts))
        x_cells, y_cells = self.patches(cuts)
        x_table, y_table = UNIT * self.x.rows(x_cells), UNIT * self.y.rows(y_cells)
        cuts.x_table = x_table * (CHANNEL not in self.x.column_dimensions)  # for each channel
        cuts.tables = x_table + y_table - cuts.x_table
        cuts.y_bytes = skewed(self.y.rough_bytes(y_cells))
        x_cells[CHANNEL] = unit = self._channel_unit()
        cuts.x_bytes = skewed(self.x.rough_bytes(x_cells)) / unit

        cuts = self.buffered(cuts)
        least = cuts.fixed + cuts.buffers * (cuts.y_bytes + cuts.tables)
        blocks = np.maximum(cost.resident(self.card, cuts.threads, cuts.registers, least), 1)
        room = share * self.card.shared_per_multiprocessor / blocks - cuts.fixed
        room = (room - 1.5 * RESERVED_BYTES) / cuts.buffers - cuts.tables
        cuts.channels = self.chunk(room / (cuts.x_bytes + cuts.x_table))
        patch = np.maximum(cuts.x_bytes * cuts.channels, cuts.y_bytes)
        tables = cuts.tables + cuts.x_table * cuts.channels
        cuts.shared = cuts.fixed + cuts.buffers * (patch + tables)
        return cuts

    def _channel_unit(self) -> int:
        return self.x.vector if self.x.fastest == CHANNEL else self.x.whole(CHANNEL)

    def split(self, cuts: Cuts) -> Cuts:
        """Share the patches among blocks, for the cuts that fit a multiprocessor."""
        cuts.resident = cost.resident(self.card, cuts.threads, cuts.registers, cuts.shared)
        cuts = cuts.where((cuts.resident >= 1) & (cuts.filters >= self.y.whole(CHANNEL)))
        most_patches = cuts.most_patches if self.c.weight_gradient else np.inf
        counts = np.ceil(np.array(self.y.sizes)[:, None] / self.patches(cuts)[1])
        owners, patches = counts[GROUP] * counts[CHANNEL], counts[0] * counts[DEPTH:].prod(0)
        room, most_splits = self.card.multiprocessors * cuts.resident, np.inf
        if self.c.weight_gradient:
            owners, swapped = owners * np.ceil(self.c.channels / cuts.channels), self.c.swapped
            scratch = max(MOST_SCRATCH // finish.bytes_per_split(swapped), 1)
            most_splits = min(finish.most_splits(swapped), scratch)
        # More waves of blocks may fill the card better than one, but each has to start and finish.
        fewest = np.ceil(patches / np.clip(most_patches, 1, patches))
        waves = np.ceil(fewest * owners / room) + WAVES[:, None]
        each = np.ceil(patches / np.clip(np.floor(waves * room / owners), 1, most_splits))
        splits = np.ceil(patches / each)
        overhead = 1 if self.c.weight_gradient else 0.3  # in patches
        best = (np.ceil(splits * owners / room) * (each + overhead)).argmin(0)
        cuts.splits = np.where(cuts.persists, splits[best, np.arange(len(cuts))], patches)
        cuts.all_patches = patches
        cuts.each, cuts.blocks = np.ceil(patches / cuts.splits), cuts.splits * owners
        small = (patches < 2**30) & (cuts.blocks < 2**31)
        return cuts.where((cuts.each <= most_patches) & small)

    def total_work(
        self, cuts: Cuts, loop: tuple[Many, Many, Many, Many], setup: Many, closing: Any = 0
    ) -> cost.Work:
        """From a warp's main `loop` on a patch (steps, cycles of arithmetic, all cycles and
        wavefronts), and a thread's other instructions: `setup` for the block, and `closing` for
        each patch."""
        c, (x, y) = self.c, self.patches(cuts)
        chunks: Any = 1
        copies, strays = self.card.arch >= 80, cuts.strays
        loads = self.x.moves(x, cuts.threads, copies, strays[0])
        if c.weight_gradient:
            moves = loads.plus(self.y.moves(y, cuts.threads, copies, strays[1]))
            weights = cuts.groups * cuts.filters * cuts.channels * c.taps
            per_weight = 15 + 80 / np.minimum(cuts.filters, MOST_TOGETHER)
            setup = setup + per_weight * np.ceil(weights / cuts.threads)
            others = finish.seconds(c.swapped, cuts.splits)
        else:
            chunks, others = np.ceil(c.channels / cuts.channels), finish.seconds(c, 1)
            loads = loads.times(chunks)._replace(rows=loads.rows * np.minimum(chunks, cuts.buffers))
            stores = self.y.moves(y, cuts.threads, may_copy=False)
            moves = loads.plus(stores._replace(waits=0 * chunks, written=stores.sectors))
        return cost.Work(
            cuts.blocks,
            cuts.threads,
            cuts.resident,
            cuts.shared,
            self.unrolled(cuts),
            cuts.buffers,
            setup,
            cuts.each,
            cuts.all_patches / cuts.splits,
            chunks,
            *loop,
            closing,
            moves,
            c.bytes,
            others,
        )

    def cells(self, cut: Cuts) -> list[list[int]]:
        return [cells[:, 0].astype(int).tolist() for cells in self.patches(cut)]

    def rough_bytes(self, cuts: Cuts) -> tuple[Many, Many, Many]:
        """Of the patches of x and y, and of both their tables."""
        x, y = self.patches(cuts)
        tables = UNIT * (self.x.rows(x) + self.y.rows(y))
        return self.x.rough_bytes(x), self.y.rough_bytes(y), tables

    def explain(self, cut: Cuts) -> str:
        """What a block takes."""
        outputs = [cut.counts[0], *(n * t for n, t in zip(cut.counts[1:], cut.tile, strict=True))]
        counts = {"groups": cut.groups, "filters": cut.filters, "channels": cut.channels}
        parts = [f"{'x'.join(map(str, outputs))} positions"]
        parts += [f"{count} {name}" for name, count in counts.items() if count > 1]
        split = f"; sum split {cut.splits} ways" * (self.c.weight_gradient and cut.splits > 1)
        return f"{', '.join(parts)} at a time{split}"
