"""Estimates the time of the direct kernels, for many cuts at once.

A block alternates between moving patches and computing, and resident blocks overlap the two. A
launch takes about the longest of five times: the blocks' own critical paths, the arithmetic, the
issue slots, the shared memory's wavefronts, and the traffic. The constants are cycles, fitted on an
H100.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import LEAST_L1, RESERVED_BYTES, Card
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.direct.search import Many

REGISTERS = (64, 80, 96, 128, 168, 255)  # the limits that whole warps on each scheduler allow
# Instructions of one thread.
PER_ROW = 29.0  # for each of its dimensions
PER_COLUMN = 28.0
PER_ITEM = 0.31
PER_SHORT = 11.0
PER_CELL = 3.9
# Of a warp: the table, and the pass through L1.
ITEM_WAVEFRONTS = 3.3
STRAY_WAVEFRONTS = 10.0
# Of L2, with all multiprocessors at work.
SECTOR = 1.2
WRITTEN_SECTOR = 0.26  # in addition
STRAY_SECTOR = 0.19
BAND_SECTOR = 0.7  # some are still in L1
# What a byte and a separate run count for, in bytes of a copy.
MEMORY = 0.81
RUN = 17.0
MOVE_DELAY = 1.7  # an instruction's share of its own warp's time
WAIT = 480.0
BAND_WAIT = 30.0
BAND_MISS = 240.0  # in addition, for a band that L1 cannot hold
IN_STEP = 2.7  # waves
# How nearly the longest limit hides the others: at least, and more for each doubling of the
# resident blocks, for a second buffer, and for each doubling of the waves.
SHARPNESS = 2.5
OVERLAP_BLOCKS = 0.48
OVERLAP_BUFFERS = 1.0
OVERLAP_WAVES = 0.26
RAMP = 18000.0  # for a long launch to fill the card, and to drain


class Rates(NamedTuple):
    """The constants that differ from kernel to kernel."""

    pipe: float  # what a cycle of arithmetic takes of its unit
    arithmetic: float  # and of its scheduler
    others: float  # likewise, for the main loop's other instructions
    delay: float  # and what both take of their own warp's time
    wavefront: float
    per_stage: float  # instructions
    per_block: float  # instructions
    # Waiting:
    step: float  # for the first operands of a step
    stage: float  # for loads
    buffered_stage: float
    block: float
    transfer: float  # for each cycle of the patch's own traffic
    # Extra time, as a share of the whole:
    unrolled: float  # for each thousand cycles of an unrolled step, which the caches have to fetch
    cramped: float  # when shared memory leaves L1 nothing
    persistent: float  # for blocks that the card cannot balance
    wide: float  # for each doubling of the warps that wait for one another


STENCIL_CORRELATE, STENCIL_WEIGHT_GRADIENT, BAND_CORRELATE, BAND_WEIGHT_GRADIENT = map(
    Rates,
    (0.24, 0.26, 0.94, 0.42),  # pipe
    (1.1, 0.94, 0.74, 0.77),  # arithmetic
    (1.3, 1.4, 1.1, 1.1),  # others
    (1.5, 1.2, 0.99, 0.82),  # delay
    (0.71, 0.5, 0.63, 0.64),  # wavefront
    (94, 370, 550, 360),  # per_stage
    (180, 870, 9.7, 1800),  # per_block
    (220, 16, 250, 280),  # step
    (2400, 2900, 2000, 980),  # stage
    (830, 350, 940, 81),  # buffered_stage
    (2900, 560, 2000, 1900),  # block
    (0.027, 0.57, 0.56, 0.39),  # transfer
    (0.013, 0.012, 0.00073, 0.00079),  # unrolled
    (0.13, 0.13, 0.13, 0.044),  # cramped
    (0.052, 0.015, 0.0024, 0.0022),  # persistent
    (0.00085, 0.0022, 0.009, 0.048),  # wide
)


class Moves(NamedTuple):
    """What moving patches takes."""

    rows: Many  # times the dimensions that each has to locate
    columns: Many
    items: Many  # vectors, or single cells
    short: Many  # the items that are less than a unit
    strays: Many  # those that are fetched twice, as a rule; see `Operand.stream`
    handled: Many  # cells that pass through registers
    wavefronts: Many
    sectors: Many
    runs: Many
    written: Many  # of the sectors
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
    steps: Many  # of the main loop
    arithmetic: Many  # cycles of one warp
    cycles: Many  # of its whole main loop
    wavefronts: Many  # of that loop
    closing: Any  # instructions of a thread
    moves: Moves
    # For the whole launch:
    memory_bytes: int
    other_seconds: Any  # of further launches
    # For each patch again:
    band_bytes: Any = 0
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
    moving = (moving + PER_SHORT * moves.short + PER_CELL * moves.handled) / work.threads
    moving += rates.per_stage * work.stages + work.closing
    setup = rates.per_block + work.setup
    loop = rates.arithmetic * work.arithmetic + rates.others * (work.cycles - work.arithmetic)
    loop *= 1 + rates.unrolled * work.unrolled / 1000

    queue = np.ceil(work.blocks / card.multiprocessors)
    together = np.minimum(queue, work.resident)
    slots = (loop + moving + setup / work.patches) * np.ceil(warps * together / 4) / together
    pipe = rates.pipe * work.arithmetic * warps / 4
    wavefronts = rates.wavefront * work.wavefronts * warps + moves.wavefronts
    wavefronts += (ITEM_WAVEFRONTS * moves.items + STRAY_WAVEFRONTS * moves.strays) / 32
    traffic = SECTOR * moves.sectors + WRITTEN_SECTOR * moves.written + STRAY_SECTOR * moves.strays
    traffic += BAND_SECTOR * work.band_bytes / 32

    taken = together * work.shared
    missed = work.band_bytes / (work.band_bytes + card.shared_per_multiprocessor - taken + LEAST_L1)
    computing = np.hypot(rates.delay * loop, (BAND_WAIT + BAND_MISS * missed) * work.band_waits)
    waiting = rates.step * work.steps + rates.transfer * traffic + WAIT * moves.waits
    waiting += np.where(work.buffers == 1, rates.stage, rates.buffered_stage) * work.stages
    path = (computing + MOVE_DELAY * moving + waiting) * work.most_patches
    path += MOVE_DELAY * setup + rates.block

    waves = np.maximum(queue / work.resident, 1)
    # Few waves stay in step, so that the last takes as long as a whole one.
    waves += (np.ceil(waves) - waves) * np.minimum(IN_STEP / waves, 1)
    queue *= work.patches
    memory = MEMORY * work.memory_bytes + RUN * moves.runs * work.blocks * work.patches
    memory = np.maximum(queue * traffic, memory * (finish.CLOCK / finish.MEMORY_BYTES_PER_SECOND))
    limits = waves * path, queue * pipe, queue * slots, queue * wavefronts, memory
    sharpness = SHARPNESS + OVERLAP_BLOCKS * np.log2(together) + OVERLAP_WAVES * np.log2(waves)
    sharpness += OVERLAP_BUFFERS * (work.buffers - 1)
    cycles = sum(limit**sharpness for limit in limits) ** (1 / sharpness)
    cycles *= 1 + rates.cramped * (taken / card.shared_per_multiprocessor) ** 4
    cycles *= 1 + rates.wide * np.log2(warps) + rates.persistent * (work.patches > 1)
    time: Many = (
        (cycles + RAMP * cycles / (cycles + RAMP)) / finish.CLOCK
        + finish.LAUNCH_SECONDS
        + work.other_seconds
    )
    return time
