"""Plans weight_gradient.cu."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import SCRATCH, Candidate, Card
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.gemm import operand, weight_gradient
from cupyconv.raw_kernels.gemm.mma import cost
from cupyconv.raw_kernels.gemm.mma.block import Block, Shape, Tier, suitable
from cupyconv.raw_kernels.gemm.operand import Operand
from cupyconv.raw_kernels.gemm.search import Capacity, Cut, Cuts, Many
from cupyconv.raw_kernels.gemm.tiling import Tiling
from cupyconv.raw_kernels.gemm.weight_gradient import octets_per_chunk
from cupyconv.raw_kernels.parameters import ceil_div

TILE_CAPACITIES = (128, 64, 16)
TIERS = tuple(Tier(unused << 10, 640, max(TILE_CAPACITIES), 4, skew=4) for unused in (32, 64))
MOST_IN_FLIGHT = 7  # cells of both operands; with more, their addresses spill
# By the registers that a sum takes.
SHAPES = {
    2: (Shape(2, 8, 1, 4, 2), Shape(2, 8, 2, 4, 1), Shape(1, 16, 1, 4, 2), Shape(1, 8, 1, 4, 3)),
    1: (Shape(4, 8, 1, 4, 2), Shape(2, 16, 1, 4, 2), Shape(1, 16, 1, 4, 3)),
}


class Counts(NamedTuple):
    """What follows from a cut: integers, or arrays of them."""

    column_tiles: Any
    chunks: Any  # in a block
    splits: Any
    x_depth: Any
    dy_depth: Any


def search(
    c: Correlation, card: Card, fmt: Format, count: int, like: Cut[Block, Counts] | None
) -> list[Cut[Block, Counts]]:
    operands = operand.input_of(c, fmt), operand.gradient_of(c, fmt)
    blocks = suitable(SHAPES[fmt.registers_per_sum], TIERS, fmt, card, c.filters)
    cuts = Cuts(
        c, dict.fromkeys(blocks, tuple([Capacity(n, fmt.step) for n in TILE_CAPACITIES])), like
    )
    cuts.prune((_room(c, *operands, cuts) >= 1) & weight_gradient.are_countable(c, cuts))
    return cuts.cheapest(*_estimate(c, card, *operands, cuts), count)


def _room(c: Correlation, x: Operand, dy: Operand, cuts: Cuts[Block]) -> Many:
    """How many chunks of x a block could take."""
    block, fmt = cuts.block, x.format
    dy_chunks = block.rows / fmt.step
    table = block.patch_table - cuts.width - dy_chunks * cuts.positions / cuts.width - cuts.columns
    cells = block.cells - dy_chunks * (cuts.positions + dy.most_padding)
    room = np.minimum(cells / (cuts.cells + x.most_padding), table / cuts.rows)
    chunks: Many = np.floor(
        np.minimum(room, block.columns / (8 * octets_per_chunk(c, fmt) * cuts.taps))
    )
    return chunks


def _estimate(
    c: Correlation, card: Card, x_operand: Operand, dy_operand: Operand, cuts: Cuts[Block]
) -> tuple[Many, Counts]:
    block, fmt = cuts.block, x_operand.format
    rows, all_chunks = block.rows, ceil_div(c.channels, fmt.chunk)
    channel_blocks = np.ceil(all_chunks / _room(c, x_operand, dy_operand, cuts))
    chunks = np.ceil(all_chunks / channel_blocks)
    column_tiles = np.ceil(chunks * cuts.taps * octets_per_chunk(c, fmt) / block.column_warps)

    blocks = channel_blocks * cuts.boxes * c.groups * np.ceil(c.filters * fmt.parts / rows)
    filling = card.multiprocessors * block.resident / blocks
    stages, splits = weight_gradient.share_tiles(c, fmt, cuts, filling)

    # Both operands are in flight together, and share the registers by their sizes.
    registers = block.spare_registers(fmt, column_tiles)
    registers = np.minimum(registers, MOST_IN_FLIGHT * x_operand.registers_per_load)
    dy_chunks = rows / fmt.step
    x_share = 1 / (1 + cuts.positions * dy_chunks / (chunks * cuts.cells))
    x = cost.loads(
        x_operand, block, chunks, cuts.rows, cuts.columns, cuts.row_span, registers * x_share + 6
    )
    registers -= x.depth * x_operand.registers_per_load
    dy = cost.loads(
        dy_operand, block, dy_chunks, cuts.positions / cuts.width, cuts.width, cuts.width, registers
    )
    both = cost.Loads(*map(np.add, x, dy))
    steps = cuts.positions / fmt.step
    mma = steps * cost.step_cycles(block, fmt, column_tiles, cuts.width, fmt.step // 2, steps)
    sums = rows * 8 * block.column_warps * column_tiles
    crowding = 1 + cost.CROWDED * (both.rounds > 2)
    staging = both._replace(rounds=both.rounds - 1, instructions=both.instructions * crowding)
    tables = 1.5 * cost.PER_TABLE * stages
    seconds = cost.seconds(block, card, blocks * splits, stages, mma, staging, tables, sums)
    seconds += finish.seconds(c.swapped, splits)
    return seconds, Counts(column_tiles, chunks, splits, x.depth, dy.depth)


def candidate(c: Correlation, card: Card, fmt: Format, cut: Cut[Block, Counts]) -> Candidate:
    seconds, block, tile, box, counts = cut
    tiling = Tiling(c, tile, box, operand.input_of(c, fmt), counts.chunks)
    dy = operand.gradient_of(c, fmt)
    route = finish.route(c.swapped, card, counts.splits, SCRATCH)
    work = weight_gradient.WeightGradient(route, tiling, dy, block.rows, counts.splits)
    constants = work.sum_constants(fmt.chains)
    constants |= tiling.input.constants("X", block.threads, counts.x_depth)
    constants |= work.gradient.constants("W", block.threads, counts.dy_depth)
    patch_cell = work.gradient.chunks * work.gradient.pitch
    loop = block.main_loop(
        "weight_gradient", fmt, counts.column_tiles, constants, patch_cell, work.jobs
    )
    method = tiling.explain("mma.sync", block.rows, counts.splits)
    return Candidate(
        "gemm", method, seconds, (work.launch(card, loop), *route.launches), route.scratch
    )
