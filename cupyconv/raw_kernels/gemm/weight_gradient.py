"""Plans weight_gradient.cu."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import SCRATCH, Candidate, Card
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import finish, parameters
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.gemm import cost, tiling
from cupyconv.raw_kernels.gemm.block import Operand, Shape, Tier, suitable
from cupyconv.raw_kernels.gemm.search import Cut, Cuts, Many
from cupyconv.raw_kernels.parameters import ceil_div, divisor

SOURCE = ("gemm/weight_gradient.cu", "gemm_weight_gradient")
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
    tiles: Any
    x_table: Any  # the entries that the input patch takes
    x_depth: Any
    x_rounds: Any
    dy_depth: Any
    dy_rounds: Any


def candidates(c: Correlation, card: Card, fmt: Format, count: int) -> list[Candidate]:
    cuts = _list_cuts(c, card, fmt)
    best = cuts.cheapest(*_estimate(c, card, fmt, cuts), count)
    return [_candidate(c, card, fmt, cut) for cut in best]


def _list_cuts(c: Correlation, card: Card, fmt: Format) -> Cuts:
    blocks = suitable(SHAPES[fmt.registers_per_sum], TIERS, fmt, card, c.filters)
    cuts = Cuts(c, dict.fromkeys(blocks, TILE_CAPACITIES), fmt.step)
    few = (cuts.tiles < 2**31) & (cuts.boxes * (c.channels * c.filters * c.groups) < 2**31 * 16)
    cuts.prune((_room(c, fmt, cuts) >= 1) & few)
    return cuts


def _octets_per_chunk(c: Correlation, fmt: Format) -> int:
    return min(fmt.step // 8, math.ceil(c.channels * fmt.parts / 8))


def _room(c: Correlation, fmt: Format, cuts: Cuts) -> Many:
    """How many chunks of x a block could take."""
    block = cuts.block
    dy_cells = cuts.positions * block.rows / fmt.step
    table = block.patch_table - cuts.width - dy_cells / cuts.width - cuts.columns
    room = np.minimum((block.cells - dy_cells) / cuts.cells, table / cuts.rows)
    chunks: Many = np.floor(
        np.minimum(room, block.columns / (8 * _octets_per_chunk(c, fmt) * cuts.taps))
    )
    return chunks


def _operands(c: Correlation, fmt: Format) -> tuple[Operand, Operand]:
    dy = Operand(c.y, c.filters, tuple(axis.y_stride for axis in c.axes), fmt)
    return Operand.input_of(c, fmt), dy


def _estimate(c: Correlation, card: Card, fmt: Format, cuts: Cuts) -> tuple[Many, Counts]:
    block, all_chunks = cuts.block, ceil_div(c.channels, fmt.chunk)
    rows, swapped = block.rows, c.swapped()
    channel_blocks = np.ceil(all_chunks / _room(c, fmt, cuts))
    chunks = np.ceil(all_chunks / channel_blocks)
    column_tiles = np.ceil(chunks * cuts.taps * _octets_per_chunk(c, fmt) / block.column_warps)

    blocks = channel_blocks * cuts.boxes * c.groups * np.ceil(c.filters * fmt.parts / rows)
    # One wave of blocks, or up to three if those fill the card clearly better.
    filling = card.multiprocessors * block.resident / blocks
    one, two, three = (np.maximum(np.floor(waves * filling), 1) for waves in (1, 2, 3))
    wanted = np.where(one > 0.93 * filling, one, np.where(two > 1.86 * filling, two, three))
    stages = np.ceil(cuts.tiles / np.minimum(wanted, finish.most_splits(swapped)))
    splits = np.ceil(cuts.tiles / stages)

    # Both operands are in flight together, and share the registers by their sizes.
    x_operand, dy_operand = _operands(c, fmt)
    registers = block.spare_registers(fmt, column_tiles)
    registers = np.minimum(registers, MOST_IN_FLIGHT * x_operand.registers_per_cell)
    dy_chunks = rows / fmt.step
    x_share = 1 / (1 + cuts.positions * dy_chunks / (chunks * cuts.cells))
    x = cost.loads(
        x_operand, block, chunks, cuts.rows, cuts.columns, cuts.row_span, registers * x_share + 6
    )
    registers -= x.depth * x_operand.registers_per_cell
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
    seconds += finish.seconds(swapped, splits)
    x_table = cuts.columns + chunks * cuts.rows
    return seconds, Counts(column_tiles, chunks, splits, cuts.tiles, x_table, *x[:2], *dy[:2])


def _candidate(c: Correlation, card: Card, fmt: Format, cut: Cut[Counts]) -> Candidate:
    seconds, block, tile, box, counts = cut
    route = finish.route(c.swapped(), card, counts.splits, SCRATCH)
    c = route.correlation.swapped()

    row_blocks = ceil_div(c.filters * fmt.parts, block.rows)
    channel_blocks = ceil_div(c.channels, counts.chunks * fmt.chunk)
    steps, share = math.prod(tile) // fmt.step, ceil_div(counts.tiles, counts.splits)
    params = tiling.parameters_of(c, tile, box)
    params += [*divisor(row_blocks), *divisor(channel_blocks), *divisor(c.groups)]
    params += [counts.tiles, share, c.filters, c.channels, counts.chunks]
    params += [steps * block.rows, counts.x_table, route.split_stride]
    params += [*parameters.view(c.x), *parameters.view(c.y), *parameters.view(c.w)]
    x, dy = _operands(c, fmt)
    tap_strides = [abs(axis.w_stride) for axis in c.axes if axis.taps > 1]
    constants = {
        **block.constants(fmt, counts.column_tiles, steps, share, ragged=False),
        **x.constants("X", counts.x_depth, counts.x_rounds),
        **dy.constants("W", counts.dy_depth, counts.dy_rounds),
        **tiling.constants_of(c, box),
        "CHANNELS_FASTEST": abs(c.w.channel) < min(tap_strides, default=0),
        "ROWS_FASTEST": False,
        "WRITE_WIDTH": 1,
        "MERGED_PHASES": 1,
    }
    boxes = math.prod(axis.boxes for axis in box)
    blocks = row_blocks * channel_blocks * boxes * c.groups * counts.splits
    arrays, shared = (c.x, c.y, c.bias, c.w), block.cells * fmt.cell_bytes
    launch = parameters.launch(
        SOURCE, card, c, arrays, constants, params, blocks, block.threads, shared
    )
    method = tiling.explain(block, fmt, tile, box, counts.chunks, counts.splits)
    return Candidate("gemm", method, seconds, (launch, *route.launches), route.scratch)
