"""The planner's side of block.cuh: the shape of a block, and how its shared memory is spent."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import Card
from cupyconv.lowering import View
from cupyconv.raw_kernels.gemm.formats import Format
from cupyconv.raw_kernels.parameters import ceil_div

# Entries in the kernels' static tables, and the bytes that those take at most.
PATCH_TABLE, STEP_TABLE, POSITION_TABLE = 640, 128, 512
TABLE_BYTES = 8 * PATCH_TABLE + 4 * max(4 * STEP_TABLE, POSITION_TABLE) + 512
LOOP_REGISTERS = 52  # addresses, counters and gathered fragments
RESERVED_BYTES = 1024  # CUDA's own share of each block, from sm_80 on


class Shape(NamedTuple):
    row_tiles: int
    column_tiles: int
    row_warps: int
    column_warps: int
    blocks_per_multiprocessor: int

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles * self.row_warps

    @property
    def columns(self) -> int:
        return 8 * self.column_tiles * self.column_warps

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.column_warps


class Block(NamedTuple):
    """A shape as it fits on a card."""

    shape: Shape
    format: Format
    cells: int  # the capacity of dynamic shared memory

    @property
    def shared_bytes(self) -> int:
        return self.cells * self.format.cell_bytes

    @property
    def spare_registers(self) -> int:
        """What a thread has left for loads in flight, beside the main loop's sums and fragments."""
        shape, fmt = self.shape, self.format
        registers = min(65536 // (shape.threads * shape.blocks_per_multiprocessor), 255)
        sums = shape.row_tiles * shape.column_tiles * (8 if fmt.wide_sums else 4)
        return registers - sums - fmt.planes * 4 * shape.row_tiles - LOOP_REGISTERS

    def depth(self, view: View, cells: Any, registers: Any) -> Any:
        """How many of these cells a thread loads at once, within so many registers."""
        per_cell = self.registers_per_cell(view)
        return np.maximum(np.minimum(np.ceil(cells / self.shape.threads), registers // per_cell), 1)

    def registers_per_cell(self, view: View) -> int:
        size = view.dtype.itemsize
        return self.format.chunk * (size if view.channel == 1 else max(size, 4)) // 4

    def loading(self, name: str, view: View, channels: int, strides: list[int], cells: int, depth: int) -> dict[str, int | str]:
        """How a `Stager` reads a patch of `view`, whose spatial axes have these strides."""
        size, chunk = view.dtype.itemsize, self.format.chunk
        ragged = channels % chunk != 0
        aligned = math.gcd(chunk, view.outer, view.group, *strides) * size % 16 == view.misalignment == 0
        return {
            f"{name}_DEPTH": depth,
            f"{name}_ROUNDS": cells > depth * self.shape.threads,
            f"{name}_RAGGED": ragged,
            f"{name}_VECTOR": view.channel == 1 and aligned and not ragged,
        }

    def constants(self, column_tiles: int, steps: int, stages: int) -> dict[str, int | str]:
        """What both kernels compile in, for a block that runs `stages` stages of `steps` steps."""
        shape, fmt = self.shape, self.format
        # A chain of 9 steps suits filters of 3 x 3; longer ones would lose accuracy.
        chain = min((8, 9), key=lambda length: steps % length) if fmt.retire_steps > 64 else 1
        return {
            "FORMAT": fmt.name,
            "ROW_TILES": shape.row_tiles,
            "COLUMN_TILES": column_tiles,
            "ROW_WARPS": shape.row_warps,
            "COLUMN_WARPS": shape.column_warps,
            "BLOCKS_PER_SM": shape.blocks_per_multiprocessor,
            "SLICE_PITCH": self.cells,
            "PATCH_TABLE": PATCH_TABLE,
            "CHAIN": chain,
            "SHORT_CHAINS": fmt.short_chains,
            "LONG_SUM": stages * ceil_div(steps, chain) * chain > 1.5 * fmt.retire_steps,
            "RETIRE_STEPS": fmt.retire_steps,
        }


def fitting(shapes: Iterable[Shape], fmt: Format, card: Card, filters: int, skew: int = 0) -> Iterator[Block]:
    """The shapes that suit this many filters, each with as many blocks at once as the card holds.

    Slices lie `skew` cells more than a multiple of the banks apart.
    """
    for shape in shapes:
        if shape.rows > 16 and shape.rows >= 2 * filters * fmt.parts:
            continue
        epilogue_bytes = shape.rows * (shape.columns + 8) * fmt.sum_bytes
        for blocks in range(shape.blocks_per_multiprocessor, 0, -1):
            budget = card.shared_per_multiprocessor // blocks - RESERVED_BYTES - TABLE_BYTES
            cells = (budget // fmt.cell_bytes - skew) // 8 * 8 + skew
            if cells * fmt.cell_bytes >= epilogue_bytes:
                yield Block(shape._replace(blocks_per_multiprocessor=blocks), fmt, cells)
                break
