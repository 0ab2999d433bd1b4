"""Plans correlate.cu: the forward pass and the input gradient."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from cupyconv.caches import cached
from cupyconv.candidate import NOTHING, SCRATCH, Candidate, Card, Launch
from cupyconv.lowering import Correlation, held
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.formats import HALVES, SPLIT, Format
from cupyconv.raw_kernels.gemm import correlate, operand, pack
from cupyconv.raw_kernels.gemm.operand import Operand
from cupyconv.raw_kernels.gemm.search import Capacity, Cut, Cuts, Many, stacks_up
from cupyconv.raw_kernels.gemm.tiling import Tiling, lattices
from cupyconv.raw_kernels.gemm.wgmma import cost
from cupyconv.raw_kernels.gemm.wgmma.block import (
    PATCH_TABLE,
    Block,
    RowsLayout,
    likely_widths,
    ring_start,
    sized,
)
from cupyconv.raw_kernels.parameters import ceil_div, lesser

STEP_TABLE = 128
LOOP_REGISTERS = 28  # a consumer's addresses and counters
HALVES_REGISTERS, MERGED_HALVES_REGISTERS = 20, 36  # the chains of merged phases differ in length
LEAST_SCALING_REGISTERS = 80  # of a producer of TwoHalves, which spills with fewer
MOST_STEP_TAPS = 8  # along the last axis, for its phases to be merged
MOST_NOTES = 8192  # every block that packs TwoHalves reads them all
# Over all its products. Longer chains gain 2%, and take seconds to compile. Merged phases also have
# code for the shorter ones of other phases, and get less, unless short chains would slow them.
MOST_CHAIN_SUMS = 1800


class Counts(NamedTuple):
    """What follows from a cut: integers, or arrays of them."""

    chunks: Any  # in a stage
    splits: Any
    slide: Any


def search(
    c: Correlation, card: Card, fmt: Format, count: int, like: Cut[Block, Counts] | None
) -> list[Cut[Block, Counts]]:
    if (
        fmt == HALVES
        and pack.packed_bytes(c, SPLIT, 16) > MOST_NOTES * pack.THREADS * SPLIT.cell_bytes
    ):
        return []
    merged = correlate.merge_phases(c, MOST_STEP_TAPS)
    x, phases = operand.input_of(merged, fmt, may_pair=True), merged.filters // c.filters
    blocks = _blocks(fmt, c.filters, phases)
    cuts = Cuts(
        merged, {block: (Capacity(block.columns, stack=block.tiles),) for block in blocks}, like
    )
    whole_steps = cuts.box_width >= (phases > 1) * merged.axes[2].taps
    feasible = (_room(c, merged, card, x, cuts) >= 1) & correlate.are_countable(merged, fmt, cuts)
    cuts.prune(feasible & whole_steps)
    return cuts.cheapest(*_estimate(c, merged, card, x, cuts), count)


@functools.cache
def _block(
    fmt: Format, rows: int, tiles: int, consumers: int, teams: int, phases: int = 1
) -> Block | None:
    at_once = max(128 // (fmt.short_sets * rows), 1) if fmt.short_chains else tiles
    batch = (
        1 if fmt == HALVES else 4 if rows <= 32 else 3 if fmt.short_chains and at_once == 1 else 2
    )
    start = ring_start(STEP_TABLE, 2 * teams * 8 * STEP_TABLE)
    block = Block(rows, tiles, consumers, teams, 0, 0, at_once, batch, start)
    if fmt != HALVES:
        return sized(fmt, block, LOOP_REGISTERS)
    if phases > 1:
        return sized(fmt, block, MERGED_HALVES_REGISTERS)
    return sized(fmt, block._replace(ahead=1), HALVES_REGISTERS)


@cached(256)
def _blocks(fmt: Format, filters: int, phases: int) -> tuple[Block, ...]:
    """Blocks with the usual number of sums, with more and with fewer: (tiles, consumers, teams)."""
    sums = 64 if fmt.short_chains else 128  # of a thread
    found = []
    for width in likely_widths(filters, (80 if fmt == HALVES else 128) // phases):
        rows = width * phases
        most = max(min(2 * sums // rows, 8), 1)
        half = max(most // 2, 1)
        shapes = [(most, 2, 1), (most, 2, 2), (half, 2, 2), (most * 3 // 2, 2, 1)]
        shapes += [(half, 3, 1)] * (fmt != HALVES)  # whose producers could not keep up
        found += [_block(fmt, rows, *shape, phases) for shape in shapes if shape[0] <= 8]
    least = LEAST_SCALING_REGISTERS * (fmt == HALVES)
    return tuple(dict.fromkeys([b for b in found if b and b.producer_registers >= least]))


def _filter_cells(c: Correlation, merged: Correlation, cuts: Cuts[Block]) -> Many:
    """For one chunk of a stage. Merged phases have only the taps of c."""
    cells: Many = (
        cuts.taps * cuts.block.rows * (c.taps * c.filters / (merged.taps * merged.filters))
    )
    return cells


def _room(c: Correlation, merged: Correlation, card: Card, x: Operand, cuts: Cuts[Block]) -> Many:
    """How many chunks a stage could hold."""
    cells = _filter_cells(c, merged, cuts) + cuts.cells + x.most_padding
    room = lesser(cuts.block.buffer_cells(card, x.format.planes) / cells, STEP_TABLE / cuts.taps)
    chunks: Many = np.floor(lesser(room, x.chunks_in_table(PATCH_TABLE - cuts.columns, cuts.rows)))
    return chunks


def _estimate(
    c: Correlation, merged: Correlation, card: Card, x: Operand, cuts: Cuts[Block]
) -> tuple[Many, Counts]:
    block, fmt, phases = cuts.block, x.format, merged.filters // c.filters
    all_chunks = ceil_div(c.channels, fmt.chunk)
    parts = np.ceil(all_chunks / _room(c, merged, card, x, cuts))
    chunks = np.ceil(all_chunks / parts)

    jobs, all_stages = correlate.unsplit_jobs(merged, fmt, cuts), cuts.boxes * parts
    packed = pack.packed_bytes(c, fmt, block.rows / phases)
    # The two formats would not split a sum at the same channels.
    filling = (fmt != HALVES) * card.multiprocessors / jobs
    stages, splits = correlate.share_stages(c, all_stages, filling, packed)

    # On average, since phases and the last box may have fewer taps.
    steps = all_chunks * merged.taps / math.prod(axis.up for axis in merged.axes) / all_stages
    filter_cells = _filter_cells(c, merged, cuts) * (steps / cuts.taps)
    slide = np.where(
        (block.tiles > 1) & stacks_up(lattices(merged)[1].outputs, block.tiles), cuts.slide, 1
    )
    together = lesser(block.at_once, block.tiles)
    fragments = steps * block.tiles * (together + slide - 1) / (together * slide)
    last = merged.axes[2]
    cells = chunks * (_filter_cells(c, merged, cuts) + cuts.cells)
    work = cost.Work(
        jobs * splits,
        stages,
        cost.products(block, fmt, filter_cells * block.tiles, fragments, cuts.width, 8),
        cost.loads(x, block, chunks, cuts.rows, cuts.columns, cuts.row_span),
        filter_cells * fmt.cell_bytes,
        cost.shared_sectors(c, cuts.positions * block.rows, cuts.width * phases, last.up),
        block.cramps_l1(card, fmt, cells, x.table_entries(chunks, cuts.rows, cuts.columns)),
    )
    seconds = cost.seconds(block, card, fmt, work) + correlate.other_seconds(c, packed, splits)
    seconds += correlate.lone_store_seconds(merged, card)
    if fmt == HALVES:
        seconds += pack.seconds(2 * packed)
    return seconds, Counts(chunks, splits, slide)


def candidate(c: Correlation, card: Card, fmt: Format, cut: Cut[Block, Counts]) -> Candidate:
    block, splits = cut.block, cut.counts.splits
    x = operand.input_of(correlate.merge_phases(c, MOST_STEP_TAPS), fmt, may_pair=True)
    if fmt != HALVES:
        route = finish.route(c, card, splits, SCRATCH + 1)
        main = _Main(route, card, x, cut, SCRATCH)
        launches, scratch = [main.packed.launch(card), main.launch()], [main.packed.bytes]
    else:
        ranges, marks = SCRATCH + 2, SCRATCH + 3
        route = finish.route(c, card, splits, SCRATCH + 4)
        main = _Main(route, card, x, cut, SCRATCH)
        # The same tile and as many chunks, which have half the channels in the same bytes.
        spare = _block(SPLIT, *block[:3], 1)
        assert spare is not None
        redo = _Main(route, card, x._replace(format=SPLIT), cut._replace(block=spare), SCRATCH + 1)
        launches = [
            redo.packed.launch(card, ranges),
            main.packed.launch(card, ranges, redo.packed.blocks),
            main.launch(ranges, marks),
            redo.launch(NOTHING, marks, redoes=True),
        ]
        scratch = [main.packed.bytes, redo.packed.bytes, 8 * (1 + redo.packed.blocks), main.marks]
    method = main.tiling.explain("wgmma", block.rows, splits)
    return Candidate(
        "gemm", method, cut.seconds, (*launches, *route.launches), (*scratch, *route.scratch)
    )


class _Main:
    """The launch of correlate.cu in one format, and the filters that it needs."""

    def __init__(
        self, route: finish.Route, card: Card, x: Operand, cut: Cut[Block, Counts], array: int
    ) -> None:
        self._card, self._cut, c = card, cut, route.correlation
        merged, block = correlate.merge_phases(c, MOST_STEP_TAPS), cut.block
        self.tiling = Tiling(merged, cut.tile, cut.box, x, cut.counts.chunks)
        self._work = work = correlate.Correlate(
            route, merged, self.tiling, block.rows, cut.counts.splits
        )
        width = block.rows // work.phases
        # More than one store's worth would have each store write halves of sectors.
        row_group = 2 if not work.rows_fastest else 4 if width % 32 or work.widest < 8 else 8
        self.packed = pack.Packed(c, x.format, width, array, row_group)
        self._blocks = min(work.jobs, card.multiprocessors)
        self.marks = self._blocks * ceil_div(work.jobs, self._blocks)

    def launch(self, ranges: int = NOTHING, marks: int = NOTHING, redoes: bool = False) -> Launch:
        (_, block, tile, box, counts), work, packed = self._cut, self._work, self.packed
        fmt, last = packed.format, packed.c.axes[2]
        stands = stacks_up(self.tiling.lattices[1].outputs, block.tiles)
        stack_pitch = tile[3] if stands else tile[3] // block.tiles
        if work.rows_fastest:
            widths = [min(packed.row_group, work.widest)]
        else:
            widths = [2 * work.phases] * (stack_pitch % 2 == 0) + [work.phases]
        widths = [n for n in widths if n <= work.widest and work.writes_vectors(n)]

        step_taps = last.taps if work.phases > 1 else 1
        steps = counts.chunks * self.tiling.taps // (box[2].size if work.phases > 1 else 1)
        terms = ceil_div(step_taps, work.phases)
        step_sums = block.tiles * step_taps * (1 + fmt.short_sets) * max(packed.rows, 32) // 2
        most_sums = MOST_CHAIN_SUMS * (3 if work.phases == 1 or fmt == HALVES else 2) // 3
        longest = min(fmt.longest_chain // terms, most_sums // step_sums)
        chains = tuple(
            range(max(longest, counts.slide) // counts.slide * counts.slide, 0, -counts.slide)
        )
        constants = {
            **work.sum_constants(chains, steps, terms),
            **block.stager_constants("X", self.tiling.input, redoes),
            "STEP_TABLE": STEP_TABLE,
            "STEP_TAPS": step_taps,
            "FIRST_PHASE": last.before % 2 if work.phases > 1 else 1,
            "STACK_AXIS": 2 if stands else 3,
            "SLIDE": counts.slide,
            "ROW_GROUP": packed.row_group,
            "WRITE_WIDTH": max(widths, default=1),
            "REDOES": redoes,
        }
        filters = RowsLayout(steps * step_taps * packed.rows * 2 * fmt.planes)
        jobs = self._blocks, work.jobs, self.marks // self._blocks
        patch = self.tiling.input
        loop = block.main_loop(
            self._card, "correlate", constants, jobs, patch, filters, patch.table, stack_pitch
        )
        others = (held(array, packed.c.dtype) for array in (ranges, marks))
        return work.launch(self._card, loop, packed, *others)
