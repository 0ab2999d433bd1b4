"""Estimates the time of the direct kernels, for many cuts at once.

A block alternates between moving patches and computing, and resident blocks overlap the two. A
launch takes about the longest of four times: the blocks' own critical paths, the issue slots, the
shared memory's wavefronts, and the traffic. The constants are cycles, fitted on an H100.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import RESERVED_BYTES, Card
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.direct.search import Many

REGISTERS = (64, 80, 96, 128, 168, 255)  # the limits that whole warps on each scheduler allow
# Instructions of one thread.
PER_ROW = 8.1  # for each of its dimensions
PER_COLUMN = 36.0
PER_ITEM = 2.1
PER_CELL = 0.65
ITEM_WAVEFRONTS = 2.6  # of a warp: the table, and the pass through L1
# Of L2, with all multiprocessors at work.
SECTOR = 1.0
BAND_SECTOR = 0.41  # some are still in L1
RUN = 1.1
MEMORY = 0.66
MOVE_DELAY = 4.7  # an instruction's share of its own warp's time
WAIT = 610.0
BAND_WAIT = 200.0
IMBALANCE = 0.77  # the weight of the scheduler with the most warps
# How nearly the longest limit hides the others: at least, and more for each doubling of the
# resident blocks, for a second buffer, and for each doubling of the waves.
SHARPNESS = 1.9
OVERLAP_BLOCKS = 0.25
OVERLAP_BUFFERS = 0.82
OVERLAP_WAVES = 0.16
RAMP = 14000.0  # for a long launch to fill the card, and to drain


class Rates(NamedTuple):
    """The constants that differ from kernel to kernel."""

    arithmetic: float  # what a cycle of it takes of its scheduler
    others: float  # likewise, for the main loop's other instructions
    delay: float  # and what both take of their own warp's time
    wavefront: float
    per_stage: float  # instructions
    per_block: float  # instructions
    stage: float  # waiting for loads
    buffered_stage: float
    # Extra time, as a share of the whole:
    unrolled: float  # for each thousand cycles of an unrolled step, which the caches have to fetch
    cramped: float  # when shared memory leaves L1 nothing
    wide: float  # for each doubling of the warps that wait for one another


STENCIL_CORRELATE = Rates(0.9, 3.5, 1.2, 0.41, 12.0, 200.0, 3600.0, 2800.0, 0.047, 0.13, 0.0049)
STENCIL_WEIGHT_GRADIENT = Rates(
    0.9, 1.1, 1.4, 0.27, 350.0, 730.0, 2200.0, 310.0, 0.023, 0.27, 0.0056
)
BAND_CORRELATE = Rates(0.67, 1.5, 1.4, 1.0, 150.0, 260.0, 3100.0, 1800.0, 0.0015, 0.2, 0.044)
BAND_WEIGHT_GRADIENT = Rates(0.78, 1.1, 0.68, 0.7, 280.0, 1200.0, 300.0, 78.0, 0.0029, 0.086, 0.089)


class Moves(NamedTuple):
    """What moving patches takes."""

    rows: Many  # times the dimensions that each has to locate
    columns: Many
    items: Many  # vectors, or single cells
    handled: Many  # cells that pass through registers
    wavefronts: Many
    sectors: Many
    runs: Many
    waits: Many  # for loads, one after another

    def times(self, count: Any) -> Moves:
        return Moves(*[field * count for field in self])

    def plus(self, other: Moves) -> Moves:
        return Moves(*map(np.add, self, other))


class Work(NamedTuple):
    """What a launch does."""

    blocks: Many
    threads: Many
    resident: Many
    shared: Many
    unrolled: Many
    buffers: Many
    setup: Many  # instructions of a thread, once
    most_patches: Many  # of a block
    patches: Many  # on average
    # For each patch:
    stages: Any
    arithmetic: Many  # cycles of one warp
    cycles: Many  # of its whole main loop
    wavefronts: Many  # of that loop
    closing: Any  # instructions of a thread
    moves: Moves
    # For the whole launch:
    memory_bytes: int
    other_seconds: Any  # of further launches
    # For each patch again:
    band_sectors: Any = 0
    band_waits: Any = 0  # the times that all the fragments in flight are used up


def register_limit(registers: Many) -> Many:
    limits: Many = np.array([*REGISTERS, np.inf])[np.searchsorted(REGISTERS, registers)]
    return limits


def resident(card: Card, threads: Many, registers: Many, shared: Any = 0) -> Many:
    """How many blocks a multiprocessor holds."""
    warps = 4 * np.floor(512 / registers)
    by_memory = card.shared_per_multiprocessor / (shared + RESERVED_BYTES)
    blocks: Many = np.floor(np.minimum(32 * warps / threads, by_memory))
    return blocks


def seconds(card: Card, rates: Rates, work: Work) -> Many:
    moves, warps = work.moves, work.threads / 32
    moving = PER_ROW * moves.rows + PER_COLUMN * moves.columns + PER_ITEM * moves.items
    moving = (moving + PER_CELL * moves.handled) / work.threads
    moving += rates.per_stage * work.stages + work.closing
    setup = rates.per_block + work.setup
    loop = rates.arithmetic * work.arithmetic + rates.others * (work.cycles - work.arithmetic)
    loop *= 1 + rates.unrolled * work.unrolled / 1000

    queue = np.ceil(work.blocks / card.multiprocessors)
    together = np.minimum(queue, work.resident)
    each = warps * together / 4  # warps of a scheduler
    slots = (loop + moving + setup / work.patches) * warps / 4 * (np.ceil(each) / each) ** IMBALANCE
    wavefronts = rates.wavefront * work.wavefronts * warps
    wavefronts += moves.wavefronts + ITEM_WAVEFRONTS * moves.items / 32
    traffic = SECTOR * moves.sectors + BAND_SECTOR * work.band_sectors + RUN * moves.runs
    waiting = np.where(work.buffers == 1, rates.stage, rates.buffered_stage) * work.stages
    computing = np.hypot(rates.delay * loop, BAND_WAIT * work.band_waits)
    path = computing + MOVE_DELAY * moving + waiting + WAIT * moves.waits
    path = path * work.most_patches + MOVE_DELAY * setup

    waves = np.maximum(queue / work.resident, 1)
    # Few waves stay in step, so that the last takes as long as a whole one.
    waves += (np.ceil(waves) - waves) / waves
    queue *= work.patches
    memory = MEMORY * work.memory_bytes * (finish.CLOCK / finish.MEMORY_BYTES_PER_SECOND)
    limits = waves * path, queue * slots, queue * wavefronts, np.maximum(queue * traffic, memory)
    sharpness = SHARPNESS + OVERLAP_BLOCKS * np.log2(together) + OVERLAP_WAVES * np.log2(waves)
    sharpness += OVERLAP_BUFFERS * (work.buffers - 1)
    cycles = sum(limit**sharpness for limit in limits) ** (1 / sharpness)
    filled = together * work.shared / card.shared_per_multiprocessor
    cycles *= (1 + rates.cramped * filled**4) * (1 + rates.wide * np.log2(warps))
    time: Many = (
        (cycles + RAMP * cycles / (cycles + RAMP)) / finish.CLOCK
        + finish.LAUNCH_SECONDS
        + work.other_seconds
    )
    return time
