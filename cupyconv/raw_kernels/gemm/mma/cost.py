"""Estimates the time of the mma.sync kernels, for many cuts at once.

A block alternates between staging and multiplying, and resident blocks overlap the two. A wave of
them takes about the longest of three times: one block's own critical path, the issue slots of all
(on the H100 an mma.sync leaves almost none free), and their traffic. The constants are cycles,
fitted to the timings of a thousand cuts on an H100.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import Card
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.gemm.mma.block import Block
from cupyconv.raw_kernels.gemm.operand import Operand
from cupyconv.raw_kernels.gemm.search import Many, soft_maximum

LDMATRIX = 16.0  # of four warps, which share one port
CONFLICT = 0.8  # extra time for a fragment that straddles two rows of a patch
ISSUE = 1.0  # an instruction's share of its scheduler
DELAY = 1.5  # and of its own warp's time
LINE = 0.6  # a line that loads touch
SPILLED_LINE = 5.0  # one that finds no room in L1
BYTE = 0.04  # from L2, with all multiprocessors loading
ROUND = 1300.0  # waiting for loads that were not issued ahead
CROWDED = 0.3  # extra staging time when two operands in several rounds run short of registers
STAGE = 1200.0  # barriers, and refilling the pipeline
START = 7000.0  # of a launch, whose code comes from memory
BLOCK = 2000.0  # the first loads, and the last stores
# Instructions of a thread.
PER_BLOCK = 430.0
PER_STAGE = 160.0
PER_TABLE = 140.0
PER_FILTER_CELL = 7.0
PER_SUM = 30.0
PER_CHAIN_SUM = 1.3


class Loads(NamedTuple):
    """What staging one patch takes."""

    depth: Many
    rounds: Many
    instructions: Many
    lines: Many
    bytes: Many


def loads(
    operand: Operand,
    block: Block,
    chunks: Any,
    rows: Many,
    columns: Many,
    span: Many,
    registers: Any,
) -> Loads:
    """For a patch whose rows hold `columns` cells, spread over `span` elements."""
    cells = chunks * rows * columns
    per_thread = np.ceil(cells / block.threads)
    depth = operand.depth(per_thread, registers)
    rounds = np.ceil(per_thread / depth)
    lines, volume = operand.traffic(chunks, rows, columns, span)
    lines = cells if abs(operand.view.channel) == 1 else lines
    return Loads(depth, rounds, depth * rounds * operand.instructions, lines, volume)


def step_cycles(
    block: Block, fmt: Format, column_tiles: Many, width: Many, run: int, steps: Many
) -> Many:
    """One mma step of four warps. A fragment gathers `run` cells, and a stage has `steps` steps."""
    straddling = (width % run != 0) * np.minimum(run / width, 1)
    gathered = fmt.planes / 2 * column_tiles
    fragments = fmt.planes * block.row_tiles + gathered
    per_tile = fmt.mma_cycles + fmt.short_chains * 4 * PER_CHAIN_SUM * np.ceil(steps / 9) / steps
    issue = block.row_tiles * column_tiles * per_tile + ISSUE * (fragments + gathered / 2)
    cycles: Many = np.maximum(issue, LDMATRIX * (fragments + CONFLICT * gathered * straddling))
    return cycles


def seconds(
    block: Block,
    card: Card,
    blocks: Many,
    stages: Many,
    mma: Many,
    staging: Loads,
    extra_instructions: Many,
    sums: Many,
) -> Many:
    """The time of a launch. `mma` and `staging` are per stage, and the last two per block."""
    threads, resident = block.threads, block.resident
    instructions = (
        stages * (staging.instructions + PER_STAGE)
        + extra_instructions
        + PER_BLOCK
        + PER_SUM * sums / threads
    )
    mma = stages * mma * (threads / 128)
    spilled = np.maximum(staging.lines / staging.rounds - block.cache_bytes / 128 / resident, 0)
    waits = STAGE + ROUND * (staging.rounds - 1) + SPILLED_LINE * spilled
    path = mma + DELAY * instructions + stages * waits + BLOCK
    slots = mma + ISSUE / 128 * threads * instructions + LINE * stages * staging.lines
    shared = soft_maximum(slots, BYTE * stages * staging.bytes)
    queue = np.ceil(blocks / card.multiprocessors)
    waves, rest = np.divmod(queue, resident)
    cycles = waves * soft_maximum(path, resident * shared) + (rest > 0) * soft_maximum(
        path, rest * shared
    )
    time: Many = (cycles + START) / finish.CLOCK + finish.LAUNCH_SECONDS
    return time
