"""A block of the wgmma kernels: its shape, registers and shared memory."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from cupyconv.candidate import RESERVED_BYTES, Card
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.gemm.main_loop import MainLoop
from cupyconv.raw_kernels.gemm.tiling import Patch
from cupyconv.raw_kernels.parameters import Constants, ceil_div, divisor, rounded_up

WIDTHS = (16, 32, 48, 64, 80, 96, 128)  # the rows that instructions.cuh has
MOST_BUFFERS = 4
PATCH_TABLE = 384  # entries
LOOP_REGISTERS = 24  # a consumer's addresses and counters
STAGER_REGISTERS = 32  # a producer's
CHAINS = (9, 8, 7, 6, 5, 4)


class Block(NamedTuple):
    """For the cost model, each field may be an array of many."""

    rows: Any
    tiles: Any  # of 64 columns, for each consumer
    consumers: Any  # warpgroups
    teams: Any  # of producers
    team_warps: Any
    consumer_registers: Any
    producer_registers: Any
    ring_start: Any  # in bytes
    ring_units: Any
    least_buffers: Any
    resident: Any = 1
    at_once: Any = 1
    batch: Any = 4

    @property
    def columns(self) -> Any:
        return 64 * self.tiles * self.consumers

    @property
    def stagers(self) -> Any:
        return 32 * self.team_warps

    def buffer_cells(self, fmt: Format) -> Any:
        """What a stage may take, less what aligning it may lose."""
        return self.ring_units // (self.least_buffers * 2 * fmt.planes) - 16

    def stager_constants(self, name: str, patch: Patch) -> Constants:
        loads = ceil_div(patch.loads, self.stagers)
        depth = patch.operand.depth(loads, self.producer_registers - STAGER_REGISTERS)
        return patch.constants(name, self.stagers, int(depth))

    def main_loop(
        self,
        name: str,
        constants: Constants,
        jobs: tuple[int, int],
        patch: Patch,
        rows_layout: tuple[int, int, int, int],
        least_units: int = 0,
        stack_pitch: int = 1,
    ) -> MainLoop:
        """`jobs` is how many there are, and the blocks that share them.

        `rows_layout` is the units that the rows' operand takes, then its three pitches.
        """
        patch_cell = rounded_up(rows_layout[0], 8)
        slice_pitch = rounded_up(patch.chunks * patch.pitch - 4, 8) + 4
        pitch = patch_cell + 2 * patch.operand.format.planes * slice_pitch
        buffers = min(self.ring_units // pitch, MOST_BUFFERS)
        constants = {
            **constants,
            "ROW_TILES": self.rows // 16,
            "COLUMN_TILES": 2 * self.tiles,
            "ROW_WARPS": 1,
            "COLUMN_WARPS": 4 * self.consumers,
            "TEAMS": self.teams,
            "TEAM_WARPS": self.team_warps,
            "BLOCKS_PER_SM": self.resident,
            "CONSUMER_REGISTERS": self.consumer_registers,
            "PRODUCER_REGISTERS": self.producer_registers,
            "AT_ONCE": min(self.at_once, self.tiles),
            "BATCH_SIZE": self.batch,
            "MOST_BUFFERS": MOST_BUFFERS,
            "PATCH_TABLE": PATCH_TABLE,
            "RING_START": self.ring_start,
        }
        return MainLoop(
            "wgmma",
            (f"gemm/wgmma/{name}.cu", f"wgmma_{name}"),
            constants,
            [*jobs, buffers, pitch, patch_cell, slice_pitch, *rows_layout[1:], *divisor(stack_pitch)],
            jobs[1],
            128 * self.consumers + self.teams * self.stagers,
            self.ring_start + 16 * max(buffers * pitch, least_units),
            227 << 10,
        )


def fit(card: Card, fmt: Format, rows: int, tiles: int, consumers: int, teams: int, team_warps: int,
        tables: int, step_table: int, least_buffers: int = 2, unused: int = 0, resident: int = 1, at_once: int = 0, batch: int = 0, extra: int = 0) -> Block | None:
    producers = teams * team_warps // 4
    groups = consumers + producers
    start = 512 // (groups * resident) // 8 * 8
    at_once = at_once or max(64 // rows, 1)
    batch = batch or min(max(128 // rows, 1) * (1 if fmt.short_chains else 2), 4)
    sums = (tiles + fmt.short_chains * fmt.step // 8 * min(at_once, tiles)) * rows // 2
    need = max(rounded_up(sums + 8 * batch * (1 + (fmt.planes * fmt.step == 32)) + tiles + LOOP_REGISTERS + extra, 8), start)
    rest = min((start * groups - need * consumers) // producers // 8 * 8, start)
    if rest < 48 or need > 248:
        return None
    need = (start * groups - rest * producers) // consumers // 8 * 8
    ring_start = rounded_up(MOST_BUFFERS * (20 + 4 * step_table) + tables, 128)
    shared = (card.shared_per_multiprocessor - unused) // resident - RESERVED_BYTES
    return Block(rows, tiles, consumers, teams, team_warps, need, rest, ring_start, (shared - ring_start) // 16, least_buffers, resident, at_once, batch)
