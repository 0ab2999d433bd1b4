"""Plans correlate.cu: the forward pass and the input gradient."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import Candidate, Card
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.gemm import correlate, operand
from cupyconv.raw_kernels.gemm.operand import Operand
from cupyconv.raw_kernels.gemm.search import Capacity, Cut, Cuts, Many, stack_axis
from cupyconv.raw_kernels.gemm.tiling import Tiling, lattices
from cupyconv.raw_kernels.gemm.wgmma import cost
from cupyconv.raw_kernels.gemm.wgmma.block import CHAINS, PATCH_TABLE, WIDTHS, Block, fit
from cupyconv.raw_kernels.parameters import ceil_div

STEP_TABLE = 128
SLIDING = True


class Counts(NamedTuple):
    """What follows from a cut: integers, or arrays of them."""

    chunks: Any  # in a stage
    splits: Any
    slide: Any


def candidates(c: Correlation, card: Card, fmt: Format, count: int) -> list[Candidate]:
    merged = correlate.merge_phases(c)
    x = operand.input_of(merged, fmt, may_pair=True)
    cuts = Cuts(merged, {b: (Capacity(b.columns, stack=b.tiles),) for b in _blocks(card, fmt, merged.filters)})
    cuts.prune((_room(x, cuts) >= 1) & correlate.are_countable(merged, fmt, cuts))
    best = cuts.cheapest(*_estimate(merged, card, x, cuts), count)
    return [_candidate(c, merged, card, x, cut) for cut in best]


def block_for(card, fmt, rows, tiles, consumers, teams, team_warps, **more):
    tables = 2 * teams * 8 * (PATCH_TABLE + STEP_TABLE)
    return fit(card, fmt, rows, tiles, consumers, teams, team_warps, tables, STEP_TABLE, **more)


@functools.lru_cache(maxsize=256)
def _blocks(card: Card, fmt: Format, filters: int) -> tuple[Block, ...]:
    padded = {rows: ceil_div(filters, rows) * (rows + 16) for rows in WIDTHS}
    widths = sorted(WIDTHS, key=padded.__getitem__)[:2]
    found = [
        block_for(card, fmt, rows, tiles, 2, teams, 4)
        for rows in widths
        for tiles in (1, 2, 3, 4, 6, 8)
        for teams in (1, 2)
    ]
    return tuple(filter(None, found))


def _room(x: Operand, cuts: Cuts[Block]) -> Many:
    """How many chunks a stage could hold."""
    block = cuts.block
    cells = cuts.taps * block.rows + cuts.cells + x.most_padding
    room = np.minimum(block.buffer_cells(x.format) / cells, STEP_TABLE / cuts.taps)
    chunks: Many = np.floor(np.minimum(room, x.chunks_in_table(PATCH_TABLE - cuts.columns, cuts.rows)))
    return chunks


def _estimate(c: Correlation, card: Card, x: Operand, cuts: Cuts[Block]) -> tuple[Many, Counts]:
    block, fmt = cuts.block, x.format
    all_chunks = ceil_div(c.channels, fmt.chunk)
    parts = np.ceil(all_chunks / _room(x, cuts))
    chunks = np.ceil(all_chunks / parts)

    jobs, all_stages = correlate.unsplit_jobs(c, fmt, cuts), cuts.boxes * parts
    places = card.multiprocessors * block.resident
    filling = np.maximum(np.floor(places / jobs), 1)
    affordable = correlate.affordable_splits(c, fmt, block.rows)
    stages = np.ceil(all_stages / np.minimum(filling, affordable))
    splits = np.ceil(all_stages / stages)

    steps = all_chunks * c.taps / math.prod(axis.up for axis in c.axes) / all_stages  # on average
    loads = cost.loads(x, block, chunks, cuts.rows, cuts.columns, cuts.row_span)
    filter_bytes = steps * block.rows * fmt.cell_bytes
    loads = loads._replace(bytes=loads.bytes + filter_bytes, port=loads.port + filter_bytes / 128)
    height = lattices(c)[1].outputs
    stacked = (block.tiles > 1) & (2 * np.ceil(height / block.tiles) * block.tiles <= 3 * height)
    slide = np.where(stacked & SLIDING, cuts.slide, 1)
    products = cost.products(block, fmt, block.tiles, steps, cuts.width, 8, slide)
    writing = cost.writing(block, c, cuts.width)
    seconds = cost.seconds(block, np.ceil(jobs * splits / places), stages, products, loads, writing)
    return seconds + correlate.other_seconds(c, fmt, block.rows, splits), Counts(chunks, splits, slide)


def _candidate(
    c: Correlation, merged: Correlation, card: Card, x: Operand, cut: Cut[Block, Counts]
) -> Candidate:
    seconds, block, tile, box, counts = cut
    tiling = Tiling(merged, tile, box, x, counts.chunks)
    work = correlate.Correlate(c, card, tiling, block.rows, counts.splits)
    axis = stack_axis(tiling.lattices[1].outputs, block.tiles)
    stack_pitch = tile[3] if axis == 2 else tile[3] // block.tiles
    row_group, width = 2, 2
    if work.rows_fastest:
        row_group = 4 if block.rows % 32 else 8
        width = min(row_group // work.phases, work.widest)
    paired = work.rows_fastest or work.phases > 1 or stack_pitch % 2 == 0
    chains = tuple([n for n in (10, *CHAINS) if n % counts.slide == 0])
    constants = {
        **work.sum_constants(chains),
        **block.stager_constants("X", tiling.input),
        "STEP_TABLE": STEP_TABLE,
        "STACK_AXIS": axis,
        "SLIDE": counts.slide,
        "ROW_GROUP": row_group,
        "WRITE_WIDTH": width if paired and work.writes_vectors(width) else 1,
    }
    jobs = work.jobs, min(work.jobs, card.multiprocessors * block.resident)
    filter_units = work.steps * block.rows * 2 * x.format.planes
    loop = block.main_loop("correlate", constants, jobs, tiling.input, (filter_units, 0, 0, 0), 0, stack_pitch)
    return work.candidate(loop, seconds, row_group)
