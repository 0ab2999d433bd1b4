"""A block of the mma.sync kernels: its shape, registers and shared memory."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cupyconv.caches import cached
from cupyconv.candidate import LEAST_L1, RESERVED_BYTES, Card
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.gemm.correlate import MOST_MERGED
from cupyconv.raw_kernels.gemm.main_loop import MainLoop
from cupyconv.raw_kernels.parameters import Constants, ceil_div

LOOP_REGISTERS = 52  # addresses, counters and gathered fragments


class Shape(NamedTuple):
    row_tiles: int
    column_tiles: int  # at most
    row_warps: int
    column_warps: int
    resident: int  # blocks on a multiprocessor


class Tier(NamedTuple):
    """How a kernel spends a multiprocessor's shared memory.

    What it leaves unused becomes L1, of which every load in flight holds a line. On the H100,
    leaving 32 or 64 KiB gains up to 20%.
    """

    unused: int
    patch_table: int  # entries
    step_table: int  # in the weight gradient, one entry for each position
    bytes_per_step: int
    skew: int = 0  # slices lie this many cells more than a multiple of the banks apart


class Block(NamedTuple):
    """A shape as it fits a card. For the cost model, each field may be an array of many."""

    row_tiles: Any
    column_tiles: Any
    row_warps: Any
    column_warps: Any
    resident: Any
    cells: Any  # the capacity of dynamic shared memory
    patch_table: Any
    step_table: Any
    cache_bytes: Any  # of L1, which has what shared memory leaves

    @property
    def rows(self) -> Any:
        return 16 * self.row_tiles * self.row_warps

    @property
    def columns(self) -> Any:
        return 8 * self.column_tiles * self.column_warps

    @property
    def threads(self) -> Any:
        return 32 * self.row_warps * self.column_warps

    def spare_registers(self, fmt: Format, column_tiles: Any) -> Any:
        """What a thread has left for loads in flight, beside the main loop's own."""
        registers = np.minimum(65536 // (self.threads * self.resident), 255)
        per_row_tile = 4 * (column_tiles * fmt.registers_per_sum + fmt.planes)
        return registers - self.row_tiles * per_row_tile - LOOP_REGISTERS

    def main_loop(
        self,
        name: str,
        fmt: Format,
        column_tiles: int,
        constants: Constants,
        patch_cell: int,
        jobs: int,
    ) -> MainLoop:
        constants = {
            **constants,
            "ROW_TILES": self.row_tiles,
            "COLUMN_TILES": column_tiles,
            "ROW_WARPS": self.row_warps,
            "COLUMN_WARPS": self.column_warps,
            "TEAMS": 0,
            "SLIDE": 1,
            "BLOCKS_PER_SM": self.resident,
            "SLICE_PITCH": self.cells,
            "PATCH_TABLE": self.patch_table,
            "STEP_TABLE": self.step_table,
        }
        source, shared = (f"gemm/mma/{name}.cu", f"gemm_{name}"), self.cells * fmt.cell_bytes
        return MainLoop(source, constants, [patch_cell], jobs, self.threads, shared)


@cached(256)
def suitable(
    shapes: tuple[Shape, ...], tiers: tuple[Tier, ...], fmt: Format, card: Card, filters: int
) -> tuple[Block, ...]:
    """The blocks worth costing: over half full and not tiny beside the problem, if any fit."""
    if card.shared_per_multiprocessor < 164 << 10:
        tiers = (tiers[0]._replace(unused=0),)
    blocks = [
        block for shape in shapes for tier in tiers if (block := _fit(shape, tier, fmt, card))
    ]
    rows = filters * fmt.parts
    likely = [block for block in blocks if _suits(block.rows, rows)]
    return tuple(likely or blocks)


def _suits(block_rows: int, rows: int) -> bool:
    if block_rows == 48:  # it fits few tiles well, so it has to save padding
        return bool(ceil_div(rows, 48) * 48 < ceil_div(rows, 32) * 32)
    return rows < 64 if block_rows == 16 else block_rows < 2 * rows


def _fit(shape: Shape, tier: Tier, fmt: Format, card: Card) -> Block | None:
    """The shape with as many of its resident blocks as have room for their epilogues."""
    shared = card.shared_per_multiprocessor - tier.unused
    static = RESERVED_BYTES + 8 * tier.patch_table + tier.bytes_per_step * tier.step_table
    for resident in range(shape.resident, 0, -1):
        cells = ((shared // resident - static) // fmt.cell_bytes - tier.skew) // 8 * 8 + tier.skew
        block = Block(
            *shape[:4], resident, cells, tier.patch_table, tier.step_table, LEAST_L1 + tier.unused
        )
        sums = max(block.rows * (block.columns + 9), (block.rows + 5) * block.columns)
        epilogue = sums * fmt.sum_bytes + (8 * MOST_MERGED + 4) * block.columns
        if cells * fmt.cell_bytes >= epilogue:
            return block
    return None
