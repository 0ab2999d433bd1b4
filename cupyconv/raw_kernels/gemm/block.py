"""The planner's side of block.cuh: a block's shape, registers and shared memory."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import LEAST_L1, RESERVED_BYTES, Card
from cupyconv.lowering import Correlation, View
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.parameters import Constants, ceil_div

MOST_MERGED = 2  # output phases in one tile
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

    def constants(
        self, fmt: Format, column_tiles: int, steps: int, stages: int, ragged: bool
    ) -> Constants:
        """What both kernels compile in, for `stages` stages of `steps` steps; fewer if `ragged`."""
        # Longer chains would lose accuracy, and a remainder runs slower than a whole chain.
        chain = min(fmt.chains, key=lambda length: ceil_div(steps, length) + steps % length / 4)
        return {
            "FORMAT": fmt.name,
            "ROW_TILES": self.row_tiles,
            "COLUMN_TILES": column_tiles,
            "ROW_WARPS": self.row_warps,
            "COLUMN_WARPS": self.column_warps,
            "BLOCKS_PER_SM": self.resident,
            "SLICE_PITCH": self.cells,
            "PATCH_TABLE": self.patch_table,
            "STEP_TABLE": self.step_table,
            "CHAIN": chain,
            "TAIL": ragged or steps % chain != 0,
            "SHORT_CHAINS": fmt.short_chains,
            "LONG_SUM": stages * ceil_div(steps, chain) * chain > 1.5 * fmt.retire_steps,
            "RETIRE_STEPS": fmt.retire_steps,
        }


@functools.lru_cache(maxsize=256)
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
        epilogue = (
            block.rows * (block.columns + 9) * fmt.sum_bytes + (8 * MOST_MERGED + 4) * block.columns
        )
        if cells * fmt.cell_bytes >= epilogue:
            return block
    return None


class Operand(NamedTuple):
    """An array that a `Stager` moves to shared memory."""

    view: View
    channels: int
    strides: tuple[int, ...]  # spatial
    format: Format

    @classmethod
    def input_of(cls, c: Correlation, fmt: Format) -> Operand:
        return cls(c.x, c.channels, tuple(axis.x_stride for axis in c.axes), fmt)

    @property
    def ragged(self) -> bool:
        return self.channels % self.format.chunk != 0

    @property
    def vectors(self) -> bool:
        view = self.view
        step = (
            math.gcd(self.format.chunk, view.outer, view.group, *self.strides) * view.dtype.itemsize
        )
        return view.channel == 1 and step % 16 == view.misalignment == 0 and not self.ragged

    @property
    def registers_per_cell(self) -> int:
        size = self.view.dtype.itemsize
        return self.format.chunk * (size if self.vectors else max(size, 4)) // 4

    def depth(self, cells_per_thread: Any, registers: Any) -> Any:
        """How many cells a thread loads at once, within so many registers."""
        most = np.clip(registers // self.registers_per_cell, 1, 8)
        return np.ceil(cells_per_thread / np.ceil(cells_per_thread / most))

    def constants(self, name: str, depth: int, rounds: int) -> Constants:
        return {
            f"{name}_DEPTH": depth,
            f"{name}_ROUNDS": rounds > 1,
            f"{name}_RAGGED": self.ragged,
            f"{name}_VECTOR": self.vectors,
        }
