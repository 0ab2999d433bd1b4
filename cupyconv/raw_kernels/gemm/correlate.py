"""Plans correlate.cu: the forward pass and the input gradient."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import SCRATCH, Candidate, Card
from cupyconv.lowering import Correlation, held
from cupyconv.raw_kernels import finish, parameters
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.gemm import cost, pack, tiling
from cupyconv.raw_kernels.gemm.block import MOST_MERGED, Operand, Shape, Tier, suitable
from cupyconv.raw_kernels.gemm.search import Cut, Cuts, Many
from cupyconv.raw_kernels.parameters import ceil_div, divisor

SOURCE = ("gemm/correlate.cu", "gemm_correlate")
# The small tables let a whole 3 x 3 x 3 filter fit the second tier of shared memory.
TIERS = (Tier(0, 640, 128, 16), Tier(32 << 10, 192, 32, 16))
# By the registers that a sum takes.
SHAPES = {
    2: (
        Shape(2, 8, 1, 4, 2),
        Shape(2, 8, 2, 2, 2),
        Shape(3, 5, 1, 4, 2),
        Shape(2, 4, 1, 4, 3),
        Shape(1, 16, 1, 4, 2),
        Shape(1, 8, 1, 4, 3),
    ),
    1: (
        Shape(4, 8, 1, 4, 2),
        Shape(4, 8, 2, 2, 2),
        Shape(3, 8, 1, 4, 2),
        Shape(2, 16, 1, 4, 2),
        Shape(2, 8, 1, 4, 3),
        Shape(1, 16, 1, 4, 3),
    ),
}


class Counts(NamedTuple):
    """What follows from a cut: integers, or arrays of them."""

    column_tiles: Any
    chunks: Any  # in a stage
    splits: Any
    tiles: Any
    depth: Any
    rounds: Any


def candidates(c: Correlation, card: Card, fmt: Format, count: int) -> list[Candidate]:
    merged = _merge_phases(c)
    cuts = _list_cuts(merged, card, fmt)
    best = cuts.cheapest(*_estimate(merged, card, fmt, cuts), count)
    return [_candidate(c, card, fmt, cut) for cut in best]


def _merge_phases(c: Correlation) -> Correlation:
    """Turn the output phases of the last axis into filters, if they all read the same inputs.

    Filter `f * up + p` then gives output `o * up + p` of filter f, from taps `t * up + up - 1 - p`.
    """
    axis = c.axes[2]
    up = axis.up
    whole_groups = math.gcd(axis.taps, axis.outputs, axis.before + 1) % up == 0
    if up != MOST_MERGED or axis.dilation > 1 or not whole_groups:
        return c
    last = axis._replace(
        outputs=axis.outputs // up,
        taps=axis.taps // up,
        before=axis.before // up,
        up=1,
        w_stride=axis.w_stride * up,
        y_stride=axis.y_stride * up,
    )
    w = c.w._replace(offset=c.w.offset + (up - 1) * axis.w_stride)
    return replace(c, filters=c.filters * up, axes=(*c.axes[:2], last), w=w)


def _list_cuts(c: Correlation, card: Card, fmt: Format) -> Cuts:
    blocks = suitable(SHAPES[fmt.registers_per_sum], TIERS, fmt, card, c.filters)
    cuts = Cuts(c, {block: (block.columns,) for block in blocks})
    row_blocks = np.ceil(c.filters * fmt.parts / cuts.block.rows)
    few = (cuts.tiles * row_blocks * c.groups < 2**31) & (cuts.boxes * c.channels < 2**31)
    cuts.prune((_room(cuts) >= 1) & few)
    return cuts


def _room(cuts: Cuts) -> Many:
    """How many chunks a stage could hold."""
    block = cuts.block
    room = np.minimum(
        block.cells / (cuts.taps * block.rows + cuts.cells), block.step_table / cuts.taps
    )
    chunks: Many = np.floor(np.minimum(room, (block.patch_table - cuts.columns) / cuts.rows))
    return chunks


def _estimate(c: Correlation, card: Card, fmt: Format, cuts: Cuts) -> tuple[Many, Counts]:
    block, all_chunks = cuts.block, ceil_div(c.channels, fmt.chunk)
    rows, threads = block.rows, block.threads
    parts = np.ceil(all_chunks / _room(cuts))
    chunks = np.ceil(all_chunks / parts)
    # Seven eighths suits widths such as 28. More sizes would mean more kernels to compile.
    fewer = (block.column_tiles >= 8) & (cuts.positions <= block.columns * (7 / 8))
    column_tiles = block.column_tiles * (1 - fewer / 8)

    blocks = cuts.tiles * c.groups * np.ceil(c.filters * fmt.parts / rows)
    packed_bytes = pack.packed_bytes(c, fmt, rows)
    all_stages = cuts.boxes * parts
    filling = np.floor(card.multiprocessors * block.resident / blocks)
    affordable = np.floor((c.workspace_limit - packed_bytes) / finish.bytes_per_split(c))
    stages = np.ceil(all_stages / np.maximum(np.minimum(filling, affordable), 1))
    splits = np.ceil(all_stages / stages)

    steps = all_chunks * c.taps / math.prod(axis.up for axis in c.axes) / all_stages  # on average
    registers = block.spare_registers(fmt, column_tiles)
    operand = Operand.input_of(c, fmt)
    x = cost.loads(operand, block, chunks, cuts.rows, cuts.columns, cuts.row_span, registers)
    staging = x._replace(
        instructions=x.instructions + cost.PER_FILTER_CELL * steps * rows / threads,
        bytes=x.bytes + steps * rows * fmt.cell_bytes,
    )
    mma = steps * cost.step_cycles(block, fmt, column_tiles, cuts.width, 8, steps)
    tables = cost.PER_TABLE * np.ceil(stages / parts)
    seconds = cost.seconds(
        block, card, blocks * splits, stages, mma, staging, tables, rows * cuts.positions
    )
    seconds += finish.seconds(c, splits)
    seconds += finish.LAUNCH_SECONDS + packed_bytes / finish.BYTES_PER_SECOND
    return seconds, Counts(column_tiles, chunks, splits, cuts.tiles, x.depth, x.rounds)


def _candidate(c: Correlation, card: Card, fmt: Format, cut: Cut[Counts]) -> Candidate:
    seconds, block, tile, box, counts = cut
    packed = held(SCRATCH, c.dtype)
    route = finish.route(c, card, counts.splits, SCRATCH + 1)
    plain, c = route.correlation, _merge_phases(route.correlation)
    phases, last = c.filters // plain.filters, plain.axes[2]
    packing = pack.launch(c, card, fmt, block.rows, packed, phases, -last.w_stride)
    strides = (c.axes[1].taps * c.axes[2].taps, c.axes[2].taps, 1)
    axes = (axis._replace(w_stride=s) for axis, s in zip(c.axes, strides, strict=True))
    c = replace(c, axes=tuple(axes))

    row_blocks = ceil_div(c.filters * fmt.parts, block.rows)
    parts = ceil_div(c.channels, counts.chunks * fmt.chunk)
    stages = parts * math.prod(axis.boxes for axis in box)
    share = ceil_div(stages, counts.splits)
    steps = counts.chunks * math.prod(axis.size for axis in box)
    ragged = c.upsamples or stages * steps != ceil_div(c.channels, fmt.chunk) * c.taps
    width = min(16 // c.y.dtype.itemsize, 4)
    params = tiling.parameters_of(c, tile, box)
    params += [*divisor(row_blocks), *divisor(c.groups), *divisor(parts), stages, share]
    params += [c.filters, c.channels, c.taps, counts.chunks, steps * block.rows]
    vectors = _writes_vectors(plain, tile[3], phases, width, route.split_stride)
    params += [route.split_stride, last.y_stride, vectors]
    params += [*parameters.view(c.x), *parameters.view(c.y), *parameters.view(c.bias)]
    constants = {
        **block.constants(fmt, counts.column_tiles, steps, share, ragged),
        **Operand.input_of(c, fmt).constants("X", counts.depth, counts.rounds),
        **tiling.constants_of(c, box),
        "ROWS_FASTEST": plain.filters_are_fastest and plain.filters > 1,
        "MERGED_PHASES": phases,
        "WRITE_WIDTH": width,
    }
    blocks = row_blocks * counts.tiles * c.groups * counts.splits
    arrays, shared = (c.x, packed, c.bias, c.y), block.cells * fmt.cell_bytes
    launch = parameters.launch(
        SOURCE, card, c, arrays, constants, params, blocks, block.threads, shared
    )
    method = tiling.explain(block, fmt, tile, box, counts.chunks, counts.splits)
    scratch = (pack.packed_bytes(c, fmt, block.rows), *route.scratch)
    return Candidate("gemm", method, seconds, (packing, launch, *route.launches), scratch)


def _writes_vectors(
    c: Correlation, tile_width: int, phases: int, width: int, split_stride: int
) -> bool:
    """Whether each `width` columns of a tile are contiguous and aligned in y."""
    *outer, last = c.axes
    strides = [*parameters.view(c.y), *(axis.y_stride for axis in outer), split_stride]
    aligned = math.gcd(*strides, tile_width * phases, last.outputs) % width == c.y.misalignment == 0
    return aligned and last.y_stride == 1 and last.up == phases
