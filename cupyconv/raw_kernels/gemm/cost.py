"""Estimates the time of the gemm kernels, for whole grids of candidates at once.

On the H100 an mma.sync leaves almost no free issue slots: every other instruction adds its own
time. So a block keeps its multiprocessor busy for the sum of both, or for as long as its loads
take if that is longer. While it waits for a stage, the other resident blocks may fill the gap.
The constants are cycles of that card.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from cupyconv.candidate import Card
from cupyconv.lowering import View
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.gemm.block import Block
from cupyconv.raw_kernels.gemm.tiling import Grid

CLOCK = 1.7e9
INSTRUCTION = 0.9
LOAD_BYTE = 1 / 24  # from L2, with all multiprocessors loading
ROUND_LATENCY = 1100  # of one round of loads
STAGE_LATENCY = 500  # barriers, and refilling the pipeline
BLOCK_LATENCY = 3500  # setting up, and draining the stores
BLOCK_INSTRUCTIONS = 500
WRITE_INSTRUCTIONS = 10  # for each sum
TABLE_INSTRUCTIONS = 250  # to locate one patch
CONFLICT = 0.6  # extra ldmatrix time for a fragment that straddles two rows of a patch


def step_cycles(block: Block, column_tiles: Any, straddling: Any) -> Any:
    """One mma step of four warps, each on its own scheduler but all on one shared memory."""
    rows, planes = block.shape.row_tiles, block.format.planes
    loads = planes * (rows + column_tiles / 2)
    issue = rows * column_tiles * block.format.mma_cycles + INSTRUCTION * (loads + column_tiles)
    return np.maximum(issue, 17 * (loads + CONFLICT * planes * column_tiles / 2 * straddling))


def row_bytes(view: View, columns: Any, span: Any) -> Any:
    """The bytes of whole sectors that one channel of a patch's row brings in."""
    size = view.dtype.itemsize
    return columns * size if abs(view.channel) == 1 else np.minimum(span * size + 28, columns * 32)


def seconds(
    block: Block,
    card: Card,
    blocks: Grid,
    *,
    mma: Grid,
    instructions: Grid,
    loaded_bytes: Grid,
    stages: Grid,
    rounds: Grid,
    sums: Any,
) -> Grid:
    """The time of a launch. The keywords count one block's work; `instructions` one thread's."""
    threads, resident = block.shape.threads, block.shape.blocks_per_multiprocessor
    instructions = instructions + (BLOCK_INSTRUCTIONS + WRITE_INSTRUCTIONS / threads * sums)
    busy = np.maximum((mma + INSTRUCTION * instructions) * (threads / 128), LOAD_BYTE * loaded_bytes)
    waiting = stages * (STAGE_LATENCY + ROUND_LATENCY * (rounds - 1)) + BLOCK_LATENCY
    queue = np.ceil(blocks / card.multiprocessors)
    exposed = waiting * waiting / (waiting + (np.minimum(queue, resident) - 1) * busy)
    cycles: Grid = queue * busy + np.ceil(queue / resident) * exposed
    return cycles / CLOCK + finish.LAUNCH_SECONDS


def finishing_seconds(splits: Grid, bytes_per_split: int) -> Grid:
    time: Grid = (splits > 1) * (finish.LAUNCH_SECONDS + (splits + 1) * (bytes_per_split / finish.BYTES_PER_SECOND))
    return time


def cheapest(grids: list[Grid], count: int) -> list[tuple[int, tuple[int, ...]]]:
    """The best entry of each grid, then the next best of each, and so on: (grid, index) pairs."""
    ranked = []
    for which, grid in enumerate(grids):
        flat = grid.ravel()
        order = np.argsort(flat, kind="stable")[:count] if count > 1 else [flat.argmin()]
        ranked += [(place, flat[i], which, i) for place, i in enumerate(order) if flat[i] < np.inf]
    return [(which, tuple(map(int, np.unravel_index(i, grids[which].shape)))) for _, _, which, i in sorted(ranked)[:count]]
