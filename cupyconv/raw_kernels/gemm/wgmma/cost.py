"""Estimates the time of the wgmma kernels, for many cuts at once.

Consumers and producers run side by side, so a block takes about as long as the slower of them.
Consumers wait for the tensor cores or for shared memory's one port, and then write. Producers wait
for their own loads and instructions, for room in L1, or for L2. The constants are cycles, fitted to
timings on an H100.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import Card
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.formats import HALVES, Format
from cupyconv.raw_kernels.gemm.operand import Operand
from cupyconv.raw_kernels.gemm.search import Many, soft_maximum
from cupyconv.raw_kernels.gemm.wgmma.block import STAGERS, Block
from cupyconv.raw_kernels.parameters import lesser

# Consumers:
TENSOR = 0.5  # one row of a 64-column product, which the port feeds in half that time
MISALIGNED = 0.066  # more for one whose units straddle two lines of shared memory
FRAGMENT = 19.0  # ldmatrix, for four warps
CONFLICT = 5.0  # more for one that straddles two rows of a patch
TURN = 84.0  # waiting for all that a consumer holds at once
PRODUCT = 11.0  # issuing one
PORT_LINE = 0.72  # a line of L1 that loads touch
STAGE = 370.0  # the handover, during which a consumer's products drain
JOB = 1700.0
SECTOR = 0.95  # of the result, that is written in part
APART = 3  # times as much, if another job writes the rest
# Producers:
ROUND = 1100.0  # waiting for loads
INSTRUCTION = 5.3  # a team has one warp on each scheduler
COPY, COPY_START = 8, 80  # the instructions of an asynchronous copy, and before the first
MISS = 0.61  # shared memory leaves L1 room for few lines in flight
CRAMPED_MISS = 0.76  # more, when L1 is at its smallest
BYTE = 0.023  # from L2, with all multiprocessors loading
# The launch:
UNCOUNTED = 0.04  # as a share of the whole
CRAMPED = 0.022  # likewise
START = 8300.0


class Products(NamedTuple):
    """Of one stage, for all consumers."""

    rows: Many
    fragments: Many
    straddling: Many  # fragments
    misaligned: Any = 0  # rows


def products(
    block: Block, fmt: Format, rows: Many, fragments: Many, width: Many, run: int
) -> Products:
    """From a consumer's `rows` of products, and its `fragments` of `run` cells in a row."""
    fragments = fragments * (block.consumers * fmt.planes)
    straddling = (width % run != 0) * lesser(run / width, 1) * fragments
    return Products(
        rows * (block.consumers * (3 if fmt == HALVES else fmt.planes)),
        fragments,
        straddling,
    )


class Loads(NamedTuple):
    """What staging one patch takes."""

    rounds: Many
    instructions: Many
    lines: Many
    bytes: Many
    stored_bytes: Many


def loads(
    operand: Operand, block: Block, chunks: Any, rows: Many, columns: Many, span: Many
) -> Loads:
    """For a patch whose rows hold `columns` cells, spread over `span` elements."""
    fmt = operand.format
    per_thread = np.ceil(
        chunks * rows * (columns / 2 + 0.5 if operand.pairs else columns) / STAGERS
    )
    depth = operand.depth(per_thread, block.load_registers(fmt))
    rounds = np.ceil(per_thread / depth)
    instructions = rounds * depth * operand.instructions
    if operand.copy_width:
        copies = (
            chunks * fmt.chunk * rows * columns / np.gcd(operand.copy_width, columns.astype(int))
        )
        rounds, instructions = 0 * rounds, COPY * copies / STAGERS + COPY_START
    lines, volume = operand.traffic(chunks, rows, columns, span)
    if operand.vectors:  # a chunk takes two loads or more
        lines = 2 * lines
    elif abs(operand.view.channel) == 1:  # each element does
        apart = min(abs(operand.step) * operand.view.dtype.itemsize / 128, 1)
        lines = rows * columns * lesser(chunks * fmt.chunk, operand.channels) * apart
    else:  # whole rows of the array run on into one another
        lines = np.where(span >= operand.width, lesser(lines, volume / 128), lines)
    return Loads(rounds, instructions, lines, volume, chunks * rows * columns * fmt.cell_bytes)


def shared_sectors(c: Correlation, sums: Many, width: Many, spacing: int) -> Any:
    """Those that a tile writes in part, if its rows are `width` outputs `spacing` apart."""
    size, outputs = c.y.dtype.itemsize, c.axes[2].outputs
    if c.filters_are_fastest:
        return sums * (c.filters * size % 32 != 0) / c.filters
    if spacing > 1:
        return sums * (APART * min(size * spacing / 32, 1))
    row_step = math.gcd(c.y.channel, *[axis.y_stride for axis in c.axes[:2]])
    aligned = (width * size % 32 == 0) & (row_step * size % 32 == 0)
    together = (width >= outputs) & (not c.upsamples)
    return sums * ~aligned / lesser(width, 16) * np.where(together, 1, APART)


class Work(NamedTuple):
    jobs: Many
    stages: Many  # of a job
    products: Products  # of a stage, as are the next two
    loads: Loads
    copied_bytes: Many
    shared_sectors: Many  # that a job writes
    cramped: Many  # whether L1 is at its smallest


def seconds(block: Block, card: Card, fmt: Format, work: Work) -> Many:
    jobs, stages, products, loads, copied, sectors, cramped = work
    port = products.rows / 4 + FRAGMENT * products.fragments + CONFLICT * products.straddling
    port += MISALIGNED * products.misaligned
    port += (loads.stored_bytes + copied) / 128 + PORT_LINE * loads.lines
    # With few products for each, a consumer also waits for its own fragments.
    alone = products.rows * (0.5 + PRODUCT / block.rows)
    alone = (alone + TURN * products.fragments / block.fragments) / block.consumers
    multiplying = soft_maximum(soft_maximum(TENSOR * products.rows, port), alone)
    consumers = stages * (multiplying + STAGE) + SECTOR * sectors + JOB

    path = ROUND * loads.rounds + INSTRUCTION * loads.instructions
    memory = (MISS + CRAMPED_MISS * cramped) * loads.lines + BYTE * (loads.bytes + copied)
    producers = stages * soft_maximum(path / block.teams, memory)

    cycles = (
        np.ceil(jobs / card.multiprocessors) * soft_maximum(consumers, producers) + path + START
    )
    cycles *= 1 + UNCOUNTED + CRAMPED * cramped
    launches = 2 if fmt == HALVES else 1
    time: Many = cycles / finish.CLOCK + launches * finish.LAUNCH_SECONDS
    return time
