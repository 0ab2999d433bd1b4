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
from cupyconv.raw_kernels.gemm.search import Cut, Cuts, Many
from cupyconv.raw_kernels.gemm.tiling import Tiling
from cupyconv.raw_kernels.gemm.wgmma import cost
from cupyconv.raw_kernels.gemm.wgmma.block import CHAINS, PATCH_TABLE, WIDTHS, Block, fit
from cupyconv.raw_kernels.parameters import ceil_div

STEP_TABLE = 128


class Counts(NamedTuple):
    """What follows from a cut: integers, or arrays of them."""

    chunks: Any  # in a stage
    splits: Any


def candidates(c: Correlation, card: Card, fmt: Format, count: int) -> list[Candidate]:
    merged = correlate.merge_phases(c)
    x = operand.input_of(merged, fmt, may_pair=True)
    cuts = Cuts(merged, {block: (block.columns,) for block in _blocks(card, fmt, merged.filters)})
    cuts.prune((_room(x, cuts) >= 1) & correlate.are_countable(merged, fmt, cuts))
    best = cuts.cheapest(*_estimate(merged, card, x, cuts), count)
    return [_candidate(c, merged, card, x, cut) for cut in best]


def _slab(rows: int, tiles: int, rows_fastest: bool) -> tuple[int, int]:
    """The rows and tiles that a warp writes at a time: about 512 sums."""
    if rows_fastest:
        return (16 if rows % 32 else 32), 1
    across = tiles if tiles <= 4 else tiles // 2
    return (8 if across > 2 else 16), across


def block_for(card, fmt, rows, tiles, consumers, teams, team_warps, **more):
    epilogue = 4 * 16 * 40 + 4 * rows + 8 * 16 * tiles * correlate.MOST_MERGED
    tables = 4 * consumers * epilogue + 2 * teams * 8 * (PATCH_TABLE + STEP_TABLE)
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
    products = cost.products(block, fmt, block.tiles, steps, cuts.width, 8)
    writing = cost.writing(block, c, cuts.width)
    seconds = cost.seconds(block, np.ceil(jobs * splits / places), stages, products, loads, writing)
    return seconds + correlate.other_seconds(c, fmt, block.rows, splits), Counts(chunks, splits)


def _candidate(
    c: Correlation, merged: Correlation, card: Card, x: Operand, cut: Cut[Block, Counts]
) -> Candidate:
    seconds, block, tile, box, counts = cut
    tiling = Tiling(merged, tile, box, x, counts.chunks)
    work = correlate.Correlate(c, card, tiling, block.rows, counts.splits)
    slab_rows, slab_tiles = _slab(block.rows, block.tiles, work.rows_fastest)
    constants = {
        **work.sum_constants(CHAINS),
        **block.stager_constants("X", tiling.input),
        "STEP_TABLE": STEP_TABLE,
        "SLAB_ROWS": slab_rows,
        "SLAB_TILES": slab_tiles,
    }
    jobs = work.jobs, min(work.jobs, card.multiprocessors * block.resident)
    filter_units = work.steps * block.rows * 2 * x.format.planes
    loop = block.main_loop("correlate", constants, jobs, tiling.input, (filter_units, 0, 0, 0))
    return work.candidate(loop, seconds)
