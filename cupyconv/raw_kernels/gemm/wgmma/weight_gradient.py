"""Plans weight_gradient.cu."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import Candidate, Card
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.gemm import operand, weight_gradient
from cupyconv.raw_kernels.gemm.operand import Operand
from cupyconv.raw_kernels.gemm.search import Capacity, Cut, Cuts, Many
from cupyconv.raw_kernels.gemm.tiling import Patch, Tiling
from cupyconv.raw_kernels.gemm.weight_gradient import octets_per_chunk
from cupyconv.raw_kernels.gemm.wgmma import cost
from cupyconv.raw_kernels.gemm.wgmma.block import CHAINS, MOST_BUFFERS, PATCH_TABLE, WIDTHS, Block, fit
from cupyconv.raw_kernels.parameters import ceil_div

TILE_CAPACITIES = (512, 256, 128, 64)
SKEW = 1


class Counts(NamedTuple):
    """What follows from a cut: integers, or arrays of them."""

    tiles: Any  # of columns, for each consumer
    chunks: Any  # in a block
    splits: Any


def candidates(c: Correlation, card: Card, fmt: Format, count: int) -> list[Candidate]:
    operands = operand.input_of(c, fmt, may_pair=True), operand.gradient_of(c, fmt, may_pair=True)
    capacities = tuple([Capacity(n, fmt.step) for n in TILE_CAPACITIES])
    cuts = Cuts(c, dict.fromkeys(_blocks(card, fmt, c.filters), capacities))
    cuts.prune((_room(c, *operands, cuts) >= 1) & weight_gradient.are_countable(c, cuts))
    best = cuts.cheapest(*_estimate(c, card, *operands, cuts), count)
    return [_candidate(c, card, *operands, cut) for cut in best]


def block_for(card, fmt, rows, tiles, consumers, teams, team_warps, **more):
    tables = 2 * teams * 8 * PATCH_TABLE
    block = fit(card, fmt, rows, tiles, consumers, teams, team_warps, tables, max(TILE_CAPACITIES), **more)
    return block if block and _epilogue_units(block) <= block.ring_units else None


@functools.lru_cache(maxsize=256)
def _blocks(card: Card, fmt: Format, filters: int) -> tuple[Block, ...]:
    padded = {rows: ceil_div(filters, rows) * (rows + 16) for rows in WIDTHS}
    widths = sorted(WIDTHS, key=padded.__getitem__)[:2]
    found = [
        next(filter(None, (block_for(card, fmt, rows, tiles, consumers, teams, 4) for tiles in range(8, 0, -1))), None)
        for rows in widths
        for consumers, teams in ((2, 1), (2, 2), (3, 1))
    ]
    return tuple(filter(None, found))


def _epilogue_units(block: Block) -> int:
    units: int = (block.rows * (block.columns + 4) + 3 * block.columns) // 4
    return units


def _room(c: Correlation, x: Operand, dy: Operand, cuts: Cuts[Block]) -> Many:
    """How many chunks of x a block could take."""
    block, fmt = cuts.block, x.format
    dy_chunks, dy_rows = block.rows / fmt.step, cuts.positions / cuts.width
    table = PATCH_TABLE - cuts.width - dy_rows * (1 if dy.vectors else dy_chunks) - cuts.columns
    dy_cells = dy_chunks * (cuts.positions + 1) + cuts.positions / 8
    room = np.minimum(
        (block.buffer_cells(fmt) - dy_cells) / (cuts.cells + x.most_padding),
        x.chunks_in_table(table, cuts.rows),
    )
    chunks: Many = np.floor(
        np.minimum(room, block.columns / (8 * octets_per_chunk(c, fmt) * cuts.taps))
    )
    return chunks


def _estimate(
    c: Correlation, card: Card, x: Operand, dy: Operand, cuts: Cuts[Block]
) -> tuple[Many, Counts]:
    block, fmt = cuts.block, x.format
    all_chunks = ceil_div(c.channels, fmt.chunk)
    channel_blocks = np.ceil(all_chunks / _room(c, x, dy, cuts))
    chunks = np.ceil(all_chunks / channel_blocks)
    tiles = np.ceil(chunks * cuts.taps * octets_per_chunk(c, fmt) / (8 * block.consumers))

    jobs = channel_blocks * cuts.boxes * c.groups * np.ceil(c.filters / block.rows)
    places = card.multiprocessors * block.resident
    stages, splits = weight_gradient.share_tiles(c, cuts.tiles, places / jobs)

    dy_rows = cuts.positions / cuts.width
    both = zip(
        cost.loads(x, block, chunks, cuts.rows, cuts.columns, cuts.row_span),
        cost.loads(dy, block, block.rows / fmt.step, dy_rows, cuts.width, cuts.width),
        strict=True,
    )
    loads = cost.Loads(*[a + b for a, b in both])
    products = cost.products(block, fmt, tiles, cuts.positions / fmt.step, cuts.width, fmt.step // 2)
    writing = 30 * tiles * block.rows / 2
    seconds = cost.seconds(block, np.ceil(jobs * splits / places), stages, products, loads, writing)
    return seconds + finish.seconds(c.swapped(), splits), Counts(tiles, chunks, splits)


def _gradient_layout(dy: Patch, rows: int) -> tuple[int, int, int, int]:
    """Its units, and their pitches along the sum, the rows and the planes.

    An odd pitch keeps the banks apart, in the direction in which a warp's stores run.
    """
    fmt, across = dy.operand.format, dy.operand.vectors
    squares = dy.cells * 2 // fmt.step  # along the sum
    if across or fmt.step == 16:
        depth_pitch, octet_pitch = 8, 8 * squares + across * SKEW
        plane_pitch = rows // 8 * octet_pitch
    else:
        depth_pitch, octet_pitch = rows + SKEW, 8
        plane_pitch = squares * depth_pitch
    return fmt.planes * plane_pitch, depth_pitch, octet_pitch, plane_pitch


def _candidate(
    c: Correlation, card: Card, x: Operand, dy: Operand, cut: Cut[Block, Counts]
) -> Candidate:
    seconds, block, tile, box, counts = cut
    tiling, block = Tiling(c, tile, box, x, counts.chunks), block._replace(tiles=counts.tiles)
    work = weight_gradient.WeightGradient(c, card, tiling, dy, block.rows, counts.splits)
    constants = {
        **work.sum_constants(CHAINS),
        **block.stager_constants("X", tiling.input),
        **block.stager_constants("W", work.gradient),
        "STEP_TABLE": max(TILE_CAPACITIES),
        "SLIDE": 1,
    }
    in_flight = sum(ceil_div(p.loads, block.stagers) * p.operand.registers_per_load for p in (tiling.input, work.gradient))
    constants["BOTH_AT_ONCE"] = in_flight <= block.producer_registers - 40
    layout = _gradient_layout(work.gradient, block.rows)
    loop = block.main_loop(
        "weight_gradient", constants, (work.jobs, work.jobs), tiling.input, layout, _epilogue_units(block)
    )
    return work.candidate(loop, seconds)
