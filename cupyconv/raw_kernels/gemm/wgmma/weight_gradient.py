"""Plans weight_gradient.cu."""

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
from cupyconv.raw_kernels.gemm import operand, weight_gradient
from cupyconv.raw_kernels.gemm.operand import Operand
from cupyconv.raw_kernels.gemm.search import Capacity, Cut, Cuts, Many
from cupyconv.raw_kernels.gemm.tiling import MOST_SLIDE, Patch, Tiling
from cupyconv.raw_kernels.gemm.weight_gradient import octets_per_chunk
from cupyconv.raw_kernels.gemm.wgmma import cost
from cupyconv.raw_kernels.gemm.wgmma.block import (
    PATCH_TABLE,
    STAGERS,
    Block,
    RowsLayout,
    likely_widths,
    ring_start,
    sized,
)
from cupyconv.raw_kernels.parameters import ceil_div, lesser, rounded_up

STEP_TABLE = 512  # one entry for each position
TILE_CAPACITIES = (STEP_TABLE, 256, 128, 64)
LOOP_REGISTERS = 16  # a consumer's counters
CHAINS = (9, 8, 7, 6, 5, 4)
MOST_TILES = 10  # of a consumer
SWIZZLE_UNITS = 64  # after which its pattern repeats
LEAST_STRIP, MOST_STRIP = 4, 16  # the heights of tiles that slide


class Counts(NamedTuple):
    """What follows from a cut: integers, or arrays of them."""

    chunks: Any  # in a block
    splits: Any


def search(
    c: Correlation, card: Card, fmt: Format, count: int, like: Cut[Block, Counts] | None
) -> list[Cut[Block, Counts]]:
    operands, middle = _operands(c, fmt), c.axes[1]
    slides = middle.stride == 1 and middle.taps <= MOST_SLIDE and not fmt.short_chains
    blocks = _blocks(card, fmt, c.filters, middle.taps if slides else 1)
    capacities = tuple([Capacity(n, fmt.step) for n in TILE_CAPACITIES])
    cuts = Cuts(c, dict.fromkeys(blocks, capacities), like)
    strips = (
        (cuts.width % fmt.step == 0) & (cuts.height >= LEAST_STRIP) & (cuts.height <= MOST_STRIP)
    )
    suits = (cuts.block.slide == 1) | (strips & (cuts.slide == cuts.block.slide))
    suits &= cuts.width % (2 if operands[1].copy_width else 1) == 0
    cuts.prune(
        (_room(c, card, *operands, cuts) >= 1) & suits & weight_gradient.are_countable(c, cuts)
    )
    return cuts.cheapest(*_estimate(c, card, *operands, cuts), count)


def _operands(c: Correlation, fmt: Format) -> tuple[Operand, Operand]:
    return operand.input_of(c, fmt, may_pair=True), operand.gradient_of(c, fmt, may_copy=True)


@functools.cache
def _block(
    fmt: Format, rows: int, tiles: int, consumers: int, teams: int, slide: int = 1
) -> Block | None:
    at_once = max(32 // rows, 1) if fmt.short_chains else tiles
    batch = 1 if fmt == HALVES else (4 if rows <= 32 else 2) // min(slide, 2)
    addresses = tiles // slide + (8 if slide == 1 else 0)
    start = rounded_up(ring_start(STEP_TABLE, 0), 16 * SWIZZLE_UNITS)
    block = Block(rows, tiles, consumers, teams, 0, 0, at_once, batch, start, slide)
    return sized(fmt, block, max(addresses + LOOP_REGISTERS, 26))


@cached(256)
def _blocks(card: Card, fmt: Format, filters: int, slide: int) -> tuple[Block, ...]:
    found = []
    for rows in likely_widths(filters, 64 if fmt.short_chains else 128):
        found += [
            _block(fmt, rows, tiles, 2, teams)
            for tiles in range(1, MOST_TILES - 1)
            for teams in (2, 1)[: 1 + (fmt == SPLIT)]
        ]
        if slide > 1:
            found += [
                _block(fmt, rows, tiles, consumers, 2, slide)
                or _block(fmt, rows, tiles, consumers, 1, slide)
                for tiles in range(slide, MOST_TILES + 1, slide)
                for consumers in (2, 3, 4, 5)
            ]
    return tuple([b for b in found if b and _epilogue_units(b) <= b.ring_units(card)])


def _epilogue_units(block: Block) -> int:
    units: int = (block.rows * (block.columns + 4) + 3 * block.columns) // 4
    return units


def _gradient_share(dy: Operand, cuts: Cuts[Block]) -> tuple[Many, Any]:
    """What dy takes: the cells of a buffer, and the entries of a table."""
    chunks, step = cuts.block.rows / dy.format.step, dy.format.step
    if dy.copy_width:
        cells = chunks * rounded_up(cuts.positions, 4 * step) + SWIZZLE_UNITS / 2
    else:
        cells = chunks * (cuts.positions + 1) + cuts.positions / 8
    return cells, dy.table_entries(chunks, cuts.positions / cuts.width, cuts.width)


def _room(c: Correlation, card: Card, x: Operand, dy: Operand, cuts: Cuts[Block]) -> Many:
    """How many chunks of x a block could take."""
    block, fmt = cuts.block, x.format
    dy_cells, dy_table = _gradient_share(dy, cuts)
    table = PATCH_TABLE - dy_table - cuts.columns
    room = lesser(
        (block.buffer_cells(card, fmt.planes) - dy_cells) / (cuts.cells + x.most_padding),
        x.chunks_in_table(table, cuts.rows),
    )
    chunks: Many = np.floor(
        lesser(room, block.columns / (8 * octets_per_chunk(c, fmt) * cuts.taps))
    )
    return chunks


def _spare_tiles(c: Correlation, fmt: Format, block: Block, chunks: Any, taps: Any) -> Any:
    """Those that the last consumer can leave out; it keeps some."""
    # The launch that redoes stages may have a chunk past the last channel.
    octets = lesser(chunks, ceil_div(c.channels, fmt.chunk)) * taps * octets_per_chunk(c, fmt)
    used = np.ceil(octets / (8 * block.slide)) * block.slide
    return lesser(block.consumers * block.tiles - used, block.tiles - block.slide)


def _estimate(
    c: Correlation, card: Card, x: Operand, dy: Operand, cuts: Cuts[Block]
) -> tuple[Many, Counts]:
    block, fmt = cuts.block, x.format
    all_chunks = ceil_div(c.channels, fmt.chunk)
    channel_blocks = np.ceil(all_chunks / _room(c, card, x, dy, cuts))
    chunks = np.ceil(all_chunks / channel_blocks)
    jobs = channel_blocks * cuts.boxes * c.groups * np.ceil(c.filters / block.rows)
    stages, splits = weight_gradient.share_tiles(c, fmt, cuts, card.multiprocessors / jobs)

    dy_rows, steps = cuts.positions / cuts.width, cuts.positions / fmt.step
    both = zip(
        cost.loads(x, block, chunks, cuts.rows, cuts.columns, cuts.row_span),
        cost.loads(dy, block, block.rows / fmt.step, dy_rows, cuts.width, cuts.width),
        strict=True,
    )
    tiles = block.tiles - _spare_tiles(c, fmt, block, chunks, cuts.taps) / block.consumers
    fragments = steps * tiles * (cuts.height + block.slide - 1) / (cuts.height * block.slide)
    sums = block.rows * chunks * fmt.chunk * cuts.taps
    dy_cells, dy_table = _gradient_share(dy, cuts)
    table = dy_table + x.table_entries(chunks, cuts.rows, cuts.columns)
    products = cost.products(
        block, fmt, steps * tiles * block.rows, fragments, cuts.width, fmt.step // 2
    )
    work = cost.Work(
        jobs * splits,
        stages,
        products._replace(misaligned=products.rows * (dy.vectors or fmt.step == 8)),
        cost.Loads(*[a + b for a, b in both]),
        0 * stages,
        (cuts.boxes > 1) * (abs(c.w.channel) > 1) * sums / cuts.taps,
        block.cramps_l1(card, fmt, dy_cells + chunks * cuts.cells, table),
    )
    seconds = cost.seconds(block, card, fmt, work) + finish.seconds(c.swapped, splits)
    if fmt == HALVES:  # what is redone is added to partial sums
        seconds = np.where(splits > 1, seconds, np.inf)
    return seconds, Counts(chunks, splits)


def candidate(c: Correlation, card: Card, fmt: Format, cut: Cut[Block, Counts]) -> Candidate:
    seconds, block, tile, box, (chunks, splits) = cut
    scales = fmt == HALVES
    route = finish.route(c.swapped, card, splits, SCRATCH + scales)
    x, dy = _operands(c, fmt)
    tiling = Tiling(c, tile, box, x, chunks)
    launches = [_launch(route, card, tiling, dy, block, splits, SCRATCH if scales else NOTHING)]
    scratch = [launches[0].blocks * ceil_div(tiling.tiles, splits)] * scales
    if scales:
        # The same tile and channels take twice the room, so there may be just one buffer.
        spare = _block(SPLIT, *block[:3], 1)
        assert spare is not None
        twice = Tiling(c, tile, box, x._replace(format=SPLIT), 2 * chunks)
        launches += [_launch(route, card, twice, dy._replace(format=SPLIT), spare, splits, SCRATCH)]
    method = tiling.explain("wgmma", block.rows, splits)
    return Candidate(
        "gemm", method, seconds, (*launches, *route.launches), (*scratch, *route.scratch)
    )


def _launch(
    route: finish.Route,
    card: Card,
    tiling: Tiling,
    dy: Operand,
    block: Block,
    splits: int,
    marks: int,
) -> Launch:
    c = route.correlation.swapped
    work = weight_gradient.WeightGradient(route, tiling, dy, block.rows, splits)
    patches = tiling.input, work.gradient
    copies, redoes = dy.copy_width > 0, marks != NOTHING and dy.format == SPLIT
    in_flight = sum(ceil_div(p.loads, STAGERS) * p.operand.registers_per_load for p in patches)
    constants = {
        **work.sum_constants(CHAINS if block.slide == 1 else tiling.tile[2:3]),
        **block.stager_constants("X", tiling.input, redoes),
        **(dy.constants("W", 1, 1) if copies else block.stager_constants("W", patches[1], redoes)),
        "BOTH_AT_ONCE": not (copies or redoes) and in_flight + 8 <= block.load_registers(dy.format),
        "W_COPIES": copies,
        "STEP_TABLE": STEP_TABLE,
        "SLIDE": block.slide,
        "SPARE_TILES": int(_spare_tiles(c, dy.format, block, tiling.input.chunks, tiling.taps)),
        "REDOES": redoes,
    }
    if redoes:  # it adds to the sums of the first launch
        constants["BLENDS"] = True
    counts = work.jobs, work.jobs, ceil_div(tiling.tiles, splits)
    layout = _gradient_layout(c, work.gradient, block.rows)
    table = sum(patch.table for patch in patches)
    loop = block.main_loop(
        card,
        "weight_gradient",
        constants,
        counts,
        tiling.input,
        layout,
        table,
        least_units=_epilogue_units(block),
    )
    return work.launch(card, loop, held(marks, dy.view.dtype))


def _gradient_layout(c: Correlation, dy: Patch, rows: int) -> RowsLayout:
    """See gradient.cuh. An odd pitch keeps the banks apart, in the direction of a warp's stores."""
    fmt, across = dy.operand.format, dy.operand.vectors
    if dy.operand.copy_width:
        units = 8 * rows * ceil_div(dy.cells, 4 * fmt.step)
        return RowsLayout(units, copy_width=_copy_width(c, dy), alignment=SWIZZLE_UNITS)
    squares = dy.cells * 2 // fmt.step  # along the sum
    if across or fmt.step == 16:
        depth, octet = 8, 8 * squares + across
        plane = rows // 8 * octet
    else:
        depth, octet = rows + 1, 8
        plane = squares * depth
    return RowsLayout(fmt.planes * plane, depth, octet, plane)


def _copy_width(c: Correlation, dy: Patch) -> int:
    """A copy may run on from row to row, if the tile has whole ones that are neighbours in dy."""
    (depth, middle, last), (*_, rows, row) = c.axes, dy.axes
    if not (row.length == last.outputs == middle.y_stride and rows.step == 1):
        return math.gcd(dy.operand.copy_width, row.length)
    lengths = rows.length * row.length, middle.outputs * row.length
    return operand.neighbours(dy.operand.view, depth.y_stride, *lengths)
