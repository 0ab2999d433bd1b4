"""Plans correlate.cu: the forward pass and the input gradient."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import SCRATCH, Candidate, Card
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.gemm import correlate, operand, pack
from cupyconv.raw_kernels.gemm.mma import cost
from cupyconv.raw_kernels.gemm.mma.block import Block, Shape, Tier, suitable
from cupyconv.raw_kernels.gemm.operand import Operand
from cupyconv.raw_kernels.gemm.search import Capacity, Cut, Cuts, Many
from cupyconv.raw_kernels.gemm.tiling import Tiling
from cupyconv.raw_kernels.parameters import ceil_div

# The small tables let a whole 3 x 3 x 3 filter fit the second tier of shared memory.
TIERS = (Tier(0, 640, 128, 16), Tier(32 << 10, 192, 32, 16))
# By the registers that a sum takes.
SHAPES = {
    2: (
        Shape(2, 8, 1, 4, 2),
        Shape(2, 8, 2, 2, 2),
        Shape(2, 8, 4, 1, 2),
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
    depth: Any


def search(
    c: Correlation, card: Card, fmt: Format, count: int, like: Cut[Block, Counts] | None
) -> list[Cut[Block, Counts]]:
    merged, x = correlate.merge_phases(c), operand.input_of(c, fmt)
    blocks = suitable(SHAPES[fmt.registers_per_sum], TIERS, fmt, card, merged.filters)
    cuts = Cuts(merged, {block: (Capacity(block.columns),) for block in blocks}, like)
    cuts.prune((_room(x, cuts) >= 1) & correlate.are_countable(merged, fmt, cuts))
    return cuts.cheapest(*_estimate(merged, card, x, cuts), count)


def _room(x: Operand, cuts: Cuts[Block]) -> Many:
    """How many chunks a stage could hold."""
    block = cuts.block
    cells = cuts.taps * block.rows + cuts.cells + x.most_padding
    room = np.minimum(block.cells / cells, block.step_table / cuts.taps)
    chunks: Many = np.floor(np.minimum(room, (block.patch_table - cuts.columns) / cuts.rows))
    return chunks


def _estimate(c: Correlation, card: Card, x: Operand, cuts: Cuts[Block]) -> tuple[Many, Counts]:
    block, fmt = cuts.block, x.format
    rows, threads, all_chunks = block.rows, block.threads, ceil_div(c.channels, fmt.chunk)
    parts = np.ceil(all_chunks / _room(x, cuts))
    chunks = np.ceil(all_chunks / parts)
    # Seven eighths suits widths such as 28. More sizes would mean more kernels to compile.
    fewer = (block.column_tiles >= 8) & (cuts.positions <= block.columns * (7 / 8))
    column_tiles = block.column_tiles * (1 - fewer / 8)

    blocks, all_stages = correlate.unsplit_jobs(c, fmt, cuts), cuts.boxes * parts
    packed, filling = (
        pack.packed_bytes(c, fmt, rows),
        card.multiprocessors * block.resident / blocks,
    )
    stages, splits = correlate.share_stages(c, all_stages, filling, packed)

    steps = all_chunks * c.taps / math.prod(axis.up for axis in c.axes) / all_stages  # on average
    registers = block.spare_registers(fmt, column_tiles)
    loads = cost.loads(x, block, chunks, cuts.rows, cuts.columns, cuts.row_span, registers)
    staging = loads._replace(
        instructions=loads.instructions + cost.PER_FILTER_CELL * steps * rows / threads,
        bytes=loads.bytes + steps * rows * fmt.cell_bytes,
    )
    mma = steps * cost.step_cycles(block, fmt, column_tiles, cuts.width, 8, steps)
    tables = cost.PER_TABLE * np.ceil(stages / parts)
    seconds = cost.seconds(
        block, card, blocks * splits, stages, mma, staging, tables, rows * cuts.positions
    )
    seconds += correlate.other_seconds(c, packed, splits) + correlate.lone_store_seconds(c, card)
    return seconds, Counts(column_tiles, chunks, splits, loads.depth)


def candidate(c: Correlation, card: Card, fmt: Format, cut: Cut[Block, Counts]) -> Candidate:
    seconds, block, tile, box, counts = cut
    route = finish.route(c, card, counts.splits, SCRATCH + 1)
    merged = correlate.merge_phases(route.correlation)
    tiling = Tiling(merged, tile, box, operand.input_of(c, fmt), counts.chunks)
    work = correlate.Correlate(route, merged, tiling, block.rows, counts.splits)
    packed = pack.Packed(merged, fmt, block.rows, SCRATCH, phases=work.phases)
    steps = counts.chunks * tiling.taps
    constants = {
        **work.sum_constants(fmt.chains, steps),
        **tiling.input.constants("X", block.threads, counts.depth),
        "WRITE_WIDTH": min(work.widest, 4),
    }
    loop = block.main_loop(
        "correlate", fmt, counts.column_tiles, constants, steps * block.rows, work.jobs
    )
    launches = (packed.launch(card), work.launch(card, loop, packed), *route.launches)
    method = tiling.explain("mma.sync", block.rows, counts.splits)
    return Candidate("gemm", method, seconds, launches, (packed.bytes, *route.scratch))
