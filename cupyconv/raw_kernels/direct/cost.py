"""Estimates the time of the direct kernels, for many cuts at once.

A block alternates between moving patches and computing, and resident blocks overlap the two. A
launch takes about the longest of four times: the blocks' own critical paths, the issue slots, the
shared memory's wavefronts, and the traffic. The constants are cycles, fitted on an H100.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import Card
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.direct.search import Many

CLOCK = 1.75e9
MEMORY_BYTES_PER_SECOND = 2.7e12
REGISTERS = (64, 80, 96, 128, 168, 255)  # the limits that whole warps on each scheduler allow
# Instructions of one thread.
PER_ROW = 13.0  # for each of its dimensions
PER_COLUMN = 35.0
PER_ITEM = 9.0
PER_CELL = 1.5
PER_STAGE = 60.0
PER_BLOCK = 200.0
COMPUTE = 1.1  # the arithmetic's own stalls
WAVEFRONT = 1.1
ITEM_WAVEFRONTS = 2.0  # of a warp: the table, and the pass through L1
SECTOR = 1.2  # of L2, with all multiprocessors at work
BAND_SECTOR = 0.7  # some are still in L1
RUN = 1.0
DELAY = 1.5  # an instruction's share of its own warp's time
MOVE_DELAY = 3.0
STAGE = 1500.0
BUFFERED_STAGE = 500.0
WAIT = 700.0
BLOCK = 1000.0
SHARPNESS = 3.0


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
    buffers: Many
    setup: Many  # instructions of a thread, once
    most_patches: Many  # of a block
    patches: Many  # on average
    # For each patch:
    stages: Any
    cycles: Many  # of one warp's arithmetic
    wavefronts: Many  # likewise
    closing: Any  # instructions of a thread
    moves: Moves
    # For the whole launch:
    memory_bytes: int
    other_seconds: Any  # of further launches
    band_sectors: Any = 0  # for each patch


def register_limit(registers: Many) -> Many:
    limits: Many = np.array([*REGISTERS, np.inf])[np.searchsorted(REGISTERS, registers)]
    return limits


def resident(card: Card, threads: Many, registers: Many, shared: Any = 0) -> Many:
    """How many blocks a multiprocessor holds."""
    warps = 4 * np.floor(512 / registers)
    blocks: Many = np.floor(
        np.minimum(32 * warps / threads, card.shared_per_multiprocessor / (shared + 1024))
    )
    return blocks


def seconds(card: Card, work: Work) -> Many:
    moves, warps = work.moves, work.threads / 32
    moving = PER_ROW * moves.rows + PER_COLUMN * moves.columns + PER_ITEM * moves.items
    moving = (
        (moving + PER_CELL * moves.handled) / work.threads + PER_STAGE * work.stages + work.closing
    )
    setup = PER_BLOCK + work.setup
    slots = (COMPUTE * work.cycles + moving + setup / work.patches) * warps / 4
    wavefronts = work.wavefronts * warps + moves.wavefronts + ITEM_WAVEFRONTS * moves.items / 32
    traffic = SECTOR * moves.sectors + BAND_SECTOR * work.band_sectors + RUN * moves.runs
    waiting = np.where(work.buffers == 1, STAGE, BUFFERED_STAGE) * work.stages + WAIT * moves.waits
    path = (DELAY * work.cycles + MOVE_DELAY * moving + waiting) * work.most_patches
    path += BLOCK + MOVE_DELAY * setup

    queue = np.ceil(work.blocks / card.multiprocessors)
    waves = np.maximum(queue / work.resident, 1)
    # Few waves stay in step, so that the last takes as long as a whole one.
    waves += (np.ceil(waves) - waves) / waves
    queue *= work.patches
    limits = (
        waves * path,
        queue * slots,
        queue * wavefronts * WAVEFRONT,
        np.maximum(queue * traffic, work.memory_bytes * (CLOCK / MEMORY_BYTES_PER_SECOND)),
    )
    cycles = sum(limit**SHARPNESS for limit in limits) ** (1 / SHARPNESS)
    time: Many = cycles / CLOCK + finish.LAUNCH_SECONDS + work.other_seconds
    return time
