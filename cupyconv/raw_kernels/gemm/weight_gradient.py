"""Plans weight_gradient.cu."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cupyconv.candidate import SCRATCH, Candidate, Card
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import finish, parameters
from cupyconv.raw_kernels.gemm import cost, tiling
from cupyconv.raw_kernels.gemm.block import PATCH_TABLE, POSITION_TABLE, Block, Shape, fitting
from cupyconv.raw_kernels.gemm.formats import Format
from cupyconv.raw_kernels.gemm.tiling import Grid
from cupyconv.raw_kernels.parameters import ceil_div, divisor

TILE_CAPACITIES = {512, 256, 192, 128, 64, 16}
BOX_CAPACITIES = (64, 32, 16, 8, 4, 2, 1)
# By whether a sum takes two registers.
SHAPES = {
    True: (Shape(2, 8, 1, 4, 2), Shape(2, 8, 2, 2, 2), Shape(1, 16, 1, 4, 2), Shape(2, 8, 2, 4, 1), Shape(2, 4, 1, 8, 2), Shape(2, 4, 1, 4, 3), Shape(4, 4, 1, 4, 2)),
    False: (Shape(4, 8, 1, 4, 2), Shape(4, 8, 2, 2, 2), Shape(2, 16, 1, 4, 2), Shape(1, 16, 1, 4, 3), Shape(2, 8, 1, 4, 3)),
}


class Estimates(NamedTuple):
    seconds: Grid
    column_tiles: Grid
    chunks: Grid  # in a block
    splits: Grid
    tiles: Grid
    table: Grid  # the entries that the input patch needs
    x_cells: Grid
    x_depth: Grid
    dy_depth: Grid


def candidates(c: Correlation, card: Card, fmt: Format, count: int) -> list[Candidate]:
    blocks = list(fitting(SHAPES[fmt.wide_sums], fmt, card, c.filters, skew=4))
    options = tiling.Options(c, TILE_CAPACITIES, BOX_CAPACITIES, multiple=fmt.step)
    estimates = [_estimate(c, card, block, options) for block in blocks]
    found = []
    for which, index in cost.cheapest([each.seconds for each in estimates], count):
        shape = estimates[which].seconds.shape
        seconds, *counts = (np.broadcast_to(grid, shape)[index] for grid in estimates[which])
        tile, box = options.tiles[index[0]], options.boxes[index[1]]
        found.append(_candidate(c, card, blocks[which], tile, box, float(seconds), *map(int, counts)))
    return found


def _estimate(c: Correlation, card: Card, block: Block, o: tiling.Options) -> Estimates:
    shape, fmt = block.shape, block.format
    all_chunks = ceil_div(c.channels, fmt.chunk)
    octets_per_chunk = min(fmt.step // 8, ceil_div(c.channels * fmt.parts, 8))
    dy_chunks = shape.rows // fmt.step
    dy_cells = o.positions * dy_chunks
    dy_table = o.width + o.positions / o.width * dy_chunks
    room = np.minimum(shape.columns // 8 // (o.taps * octets_per_chunk), (block.cells - dy_cells) // o.cells)
    room = np.minimum(room, (PATCH_TABLE - dy_table - o.patch_columns) // o.patch_rows)
    channel_blocks = np.ceil(all_chunks / np.maximum(room, 1))
    chunks = np.ceil(all_chunks / channel_blocks)
    column_tiles = np.ceil(chunks * o.taps * (octets_per_chunk / shape.column_warps))

    blocks = channel_blocks * o.box_count * (c.groups * ceil_div(c.filters * fmt.parts, shape.rows))
    slots = card.multiprocessors * shape.blocks_per_multiprocessor
    swapped = c.swapped()
    # One wave of blocks, or two, whichever fills the card better.
    one, two = np.maximum(slots // blocks, 1), np.maximum(2 * slots // blocks, 1)
    splits = np.minimum(np.where(two > 2.2 * one, two, one), np.minimum(o.tile_count, finish.most_splits(swapped)))
    stages = np.ceil(o.tile_count / splits)
    splits = np.ceil(o.tile_count / stages)

    x_cells = chunks * o.cells
    spare = block.spare_registers + (shape.column_tiles - column_tiles) * shape.row_tiles * (8 if fmt.wide_sums else 4)
    x_depth = block.depth(c.x, x_cells, spare * x_cells / (x_cells + dy_cells) + 4)
    dy_depth = block.depth(c.y, dy_cells, spare - x_depth * block.registers_per_cell(c.x))
    rounds = np.ceil(x_cells / x_depth / shape.threads) + np.ceil(dy_cells / dy_depth / shape.threads) - 1
    x_bytes = o.patch_rows * cost.row_bytes(c.x, o.patch_columns, o.row_span) * np.minimum(chunks * fmt.chunk, c.channels)
    dy_bytes = o.positions / o.width * cost.row_bytes(c.y, o.width, o.width) * min(shape.rows // fmt.parts, c.filters)
    run = fmt.step // 2
    straddling = np.where(o.width % run == 0, 0, np.minimum(run / o.width, 1))
    seconds = cost.seconds(
        block,
        card,
        blocks * splits,
        mma=stages * (o.positions / fmt.step) * cost.step_cycles(block, column_tiles, straddling),
        instructions=stages
        * (
            (x_cells + dy_cells) * (0.8 * fmt.stage_instructions / shape.threads)
            + rounds * (0.3 * fmt.stage_instructions * (x_depth + dy_depth))
            + 1.5 * cost.TABLE_INSTRUCTIONS
        ),
        loaded_bytes=stages * (x_bytes + dy_bytes),
        stages=stages,
        rounds=rounds,
        sums=shape.rows * 8 * shape.column_warps * column_tiles,
    )
    seconds += cost.finishing_seconds(splits, finish.bytes_per_split(swapped))
    feasible = (room >= 1) & (blocks < 2**31) & (o.tile_count < 2**31)
    table = o.patch_columns + chunks * o.patch_rows
    return Estimates(np.where(feasible, seconds, np.inf), column_tiles, chunks, splits, o.tile_count, table, x_cells, x_depth, dy_depth)


def _candidate(
    c: Correlation,
    card: Card,
    block: Block,
    tile: tiling.Tile,
    box: tiling.Box,
    seconds: float,
    column_tiles: int,
    chunks: int,
    splits: int,
    tiles: int,
    table: int,
    x_cells: int,
    x_depth: int,
    dy_depth: int,
) -> Candidate:
    shape, fmt = block.shape, block.format
    route = finish.route(c.swapped(), card, splits, SCRATCH)
    c = route.correlation.swapped()

    row_blocks = ceil_div(c.filters * fmt.parts, shape.rows)
    channel_blocks = ceil_div(c.channels, chunks * fmt.chunk)
    steps = math.prod(tile) // fmt.step
    params = tiling.parameters_of(c, tile, box)
    params += [*divisor(row_blocks), *divisor(channel_blocks), *divisor(c.groups)]
    params += [tiles, ceil_div(tiles, splits), c.filters, c.channels]
    params += [chunks, steps * shape.rows, table, route.split_stride]
    params += [*parameters.view(c.x), *parameters.view(c.y), *parameters.view(c.w)]
    tap_strides = [abs(axis.w_stride) for axis in c.axes if axis.taps > 1]
    constants = {
        **block.constants(column_tiles, steps, ceil_div(tiles, splits)),
        **block.loading("X", c.x, c.channels, [axis.x_stride for axis in c.axes], x_cells, x_depth),
        **block.loading("W", c.y, c.filters, [axis.y_stride for axis in c.axes], steps * shape.rows, dy_depth),
        **tiling.constants_of(c, box),
        "POSITION_TABLE": POSITION_TABLE,
        "ROWS_FASTEST": False,
        "CHANNELS_FASTEST": abs(c.w.channel) < min(tap_strides, default=0),
    }
    launch = parameters.launch(
        ("gemm/weight_gradient.cu", "gemm_weight_gradient"),
        card,
        c,
        (c.x, c.y, c.bias, c.w),
        constants,
        params,
        row_blocks * channel_blocks * math.prod(axis.boxes for axis in box) * c.groups * splits,
        shape.threads,
        block.shared_bytes,
    )
    method = tiling.explain(block, tile, box, chunks, splits)
    return Candidate("gemm", method, seconds, (launch, *route.launches), route.scratch)
