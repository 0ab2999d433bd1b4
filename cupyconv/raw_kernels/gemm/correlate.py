"""Plans correlate.cu and pack.cu: the forward pass and the input gradient."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cupyconv.candidate import SCRATCH, Candidate, Card, Launch
from cupyconv.lowering import Correlation, View, no_bias
from cupyconv.raw_kernels import finish, parameters
from cupyconv.raw_kernels.gemm import cost, tiling
from cupyconv.raw_kernels.gemm.block import PATCH_TABLE, STEP_TABLE, Block, Shape, fitting
from cupyconv.raw_kernels.gemm.formats import Format
from cupyconv.raw_kernels.gemm.tiling import Grid
from cupyconv.raw_kernels.parameters import ceil_div, divisor

PACK_THREADS = 128
BOX_CAPACITIES = (64, 32, 16, 8, 4, 2, 1)
# By whether a sum takes two registers.
SHAPES = {
    True: (Shape(2, 8, 1, 4, 2), Shape(2, 8, 2, 2, 2), Shape(1, 16, 1, 4, 2), Shape(2, 4, 1, 4, 3), Shape(1, 8, 1, 4, 3), Shape(2, 8, 2, 4, 1), Shape(2, 4, 2, 4, 2), Shape(2, 4, 1, 8, 2)),
    False: (Shape(4, 8, 1, 4, 2), Shape(4, 8, 2, 2, 2), Shape(2, 16, 1, 4, 2), Shape(2, 8, 1, 4, 3), Shape(1, 16, 1, 4, 3), Shape(4, 4, 1, 4, 3), Shape(2, 8, 2, 4, 2)),
}


class Estimates(NamedTuple):
    seconds: Grid
    column_tiles: Grid
    chunks: Grid  # in a stage
    splits: Grid
    tiles: Grid
    cells: Grid  # in a stage
    depth: Grid


def candidates(c: Correlation, card: Card, fmt: Format, count: int) -> list[Candidate]:
    blocks = list(fitting(SHAPES[fmt.wide_sums], fmt, card, c.filters))
    options = tiling.Options(c, {block.shape.columns for block in blocks}, BOX_CAPACITIES)
    estimates = [_estimate(c, card, block, options) for block in blocks]
    found = []
    for which, index in cost.cheapest([each.seconds for each in estimates], count):
        shape = estimates[which].seconds.shape
        seconds, *counts = (np.broadcast_to(grid, shape)[index] for grid in estimates[which])
        tile, box = options.tiles[index[0]], options.boxes[index[1]]
        found.append(_candidate(c, card, blocks[which], tile, box, float(seconds), *map(int, counts)))
    return found


def _packed_cells(c: Correlation, block: Block) -> int:
    rows, fmt = block.shape.rows, block.format
    cells: int = c.groups * ceil_div(c.filters * fmt.parts, rows) * rows * ceil_div(c.channels, fmt.chunk) * c.taps
    return cells


def _estimate(c: Correlation, card: Card, block: Block, o: tiling.Options) -> Estimates:
    shape, fmt = block.shape, block.format
    all_chunks = ceil_div(c.channels, fmt.chunk)
    room = np.minimum(block.cells // (o.taps * shape.rows + o.cells), STEP_TABLE // o.taps)
    room = np.minimum(room, (PATCH_TABLE - o.patch_columns) // o.patch_rows)
    parts = np.ceil(all_chunks / np.maximum(room, 1))
    chunks = np.ceil(all_chunks / parts)
    # Only a few sizes are compiled, so that a stream of new images reuses its kernels.
    fewer = shape.column_tiles * 7 // 8 if shape.column_tiles >= 8 else 0
    column_tiles = np.where(o.positions <= fewer * 8 * shape.column_warps, fewer, shape.column_tiles)

    blocks = o.tile_count * (c.groups * ceil_div(c.filters * fmt.parts, shape.rows))
    packed_bytes = _packed_cells(c, block) * fmt.cell_bytes
    slots = card.multiprocessors * shape.blocks_per_multiprocessor
    all_stages = o.box_count * parts
    splits = np.minimum(np.clip(slots // blocks, 1, finish.most_splits(c, packed_bytes)), all_stages)
    stages = np.ceil(all_stages / splits)
    splits = np.ceil(all_stages / stages)

    share = stages / all_stages
    steps = share * (all_chunks * c.taps / math.prod(min(axis.up, axis.outputs) for axis in c.axes))
    patches = share * o.box_count * all_chunks
    depth = block.depth(c.x, chunks * o.cells, block.spare_registers)
    rounds = np.ceil(chunks * o.cells / (shape.threads * depth))
    row_bytes = cost.row_bytes(c.x, o.patch_columns, o.row_span)
    straddling = np.where(o.width % 8 == 0, 0, np.minimum(8 / o.width, 1))
    seconds = cost.seconds(
        block,
        card,
        blocks * splits,
        mma=steps * cost.step_cycles(block, column_tiles, straddling),
        instructions=patches * o.cells * (0.7 * fmt.stage_instructions / shape.threads)
        + stages * rounds * (0.3 * fmt.stage_instructions * depth)
        + steps * (10 * shape.rows / shape.threads)
        + share * o.box_count * cost.TABLE_INSTRUCTIONS,
        loaded_bytes=patches * o.patch_rows * row_bytes * min(fmt.chunk, c.channels) + steps * (shape.rows * fmt.cell_bytes),
        stages=stages,
        rounds=rounds,
        sums=shape.rows * o.positions,
    )
    seconds += cost.finishing_seconds(splits, finish.bytes_per_split(c))
    seconds += finish.LAUNCH_SECONDS + packed_bytes / finish.BYTES_PER_SECOND
    feasible = (room >= 1) & (o.positions <= shape.columns) & (blocks < 2**31) & (all_stages < 2**31)
    return Estimates(np.where(feasible, seconds, np.inf), column_tiles, chunks, splits, o.tile_count, chunks * o.cells, depth)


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
    cells: int,
    depth: int,
) -> Candidate:
    shape, fmt = block.shape, block.format
    packed = View(SCRATCH, c.dtype, 0, 0, 0, 0)
    pack = _pack(c, card, block, packed)
    route = finish.route(c, card, splits, SCRATCH + 1)
    c = route.correlation
    strides = (c.axes[1].taps * c.axes[2].taps, c.axes[2].taps, 1)
    c = c.with_axes(axis._replace(w_stride=s) for axis, s in zip(c.axes, strides, strict=True))

    row_blocks = ceil_div(c.filters * fmt.parts, shape.rows)
    parts = ceil_div(c.channels, chunks * fmt.chunk)
    stages = parts * math.prod(axis.boxes for axis in box)
    steps = chunks * math.prod(axis.size for axis in box)
    params = tiling.parameters_of(c, tile, box)
    params += [*divisor(row_blocks), *divisor(c.groups), *divisor(parts)]
    params += [stages, ceil_div(stages, splits), c.filters, c.channels, c.taps]
    params += [chunks, steps * shape.rows, route.split_stride]
    params += [*parameters.view(c.x), *parameters.view(c.y), *parameters.view(c.bias)]
    constants = {
        **block.constants(column_tiles, steps, ceil_div(stages, splits)),
        **block.loading("X", c.x, c.channels, [axis.x_stride for axis in c.axes], cells, depth),
        **tiling.constants_of(c, box),
        "STEP_TABLE": STEP_TABLE,
        "ROWS_FASTEST": c.filters_are_fastest and c.filters > 1,
    }
    launch = parameters.launch(
        ("gemm/correlate.cu", "gemm_correlate"),
        card,
        c,
        (c.x, packed, c.bias, c.y),
        constants,
        params,
        row_blocks * tiles * c.groups * splits,
        shape.threads,
        block.shared_bytes,
    )
    method = tiling.explain(block, tile, box, chunks, splits)
    scratch = (_packed_cells(c, block) * fmt.cell_bytes, *route.scratch)
    return Candidate("gemm", method, seconds, (pack, launch, *route.launches), scratch)


def _pack(c: Correlation, card: Card, block: Block, packed: View) -> Launch:
    rows, fmt = block.shape.rows, block.format
    cells = _packed_cells(c, block)
    params = [cells, c.filters, c.channels]
    params += [*divisor(ceil_div(c.filters * fmt.parts, rows)), *divisor(ceil_div(c.channels, fmt.chunk))]
    for axis in c.axes:
        params += divisor(axis.taps)
    params += [*parameters.view(c.w), *(axis.w_stride for axis in c.axes)]
    constants: dict[str, int | str] = {
        "FORMAT": fmt.name,
        "PACK_THREADS": PACK_THREADS,
        "PACKED_ROWS": rows,
        "CONJUGATE_W": c.w.conjugate,
    }
    arrays = (no_bias(c.dtype), c.w, no_bias(c.dtype), packed)
    return parameters.launch(
        ("gemm/pack.cu", "gemm_pack_filters"), card, c, arrays, constants, params, ceil_div(cells, PACK_THREADS), PACK_THREADS
    )
