"""The planner's side of stager.cuh: how an array's patch is loaded."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from cupyconv.lowering import Correlation, View
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.parameters import Constants, ceil_div, greater, lesser

MOST_DEPTH = 8


class Operand(NamedTuple):
    view: View
    channels: int
    format: Format
    vectors: bool  # a chunk is contiguous and aligned
    width: int  # of the last axis
    step: int  # and its stride
    pairs: bool = False  # two neighbours along it are loaded together
    copy_width: int = 0  # or so many are copied as they are, past the stager

    @property
    def ragged(self) -> bool:
        return self.channels % self.format.chunk != 0

    @property
    def registers_per_load(self) -> int:
        """For what a thread loads at a time: a chunk, or with `pairs` two."""
        size = self.view.dtype.itemsize
        return self.format.chunk * (size if self.vectors else max(size, 4)) // 4

    @property
    def instructions(self) -> float:
        """To load, encode and store that much."""
        scale = 1.4 if self.pairs else 1
        return scale * self.format.stage_instructions - 2.5 * self.format.chunk * self.vectors

    def traffic(self, chunks: Any, rows: Any, columns: Any, span: Any) -> tuple[Any, Any]:
        """The lines and bytes of a patch whose rows hold `columns` cells, over `span` elements."""
        channels, size = lesser(chunks * self.format.chunk, self.channels), self.view.dtype.itemsize
        if abs(self.view.channel) == 1:
            cells, cell_bytes = rows * columns, greater(channels * size, 32)
            return cells * np.ceil(cell_bytes / 128), cells * cell_bytes
        row_bytes = lesser(span * size, columns * 128)
        lines = channels * rows * (row_bytes / 128 + 0.75)
        return lines, channels * rows * lesser(row_bytes + 28, columns * 32)

    def depth(self, loads_per_thread: Any, registers: Any) -> Any:
        """How many of those a thread has in flight, within so many registers."""
        most = lesser(greater(registers // self.registers_per_load, 1), MOST_DEPTH)
        return ceil_div(loads_per_thread, ceil_div(loads_per_thread, most))

    @property
    def most_padding(self) -> int:
        """The cells that `pitch` may add to a chunk."""
        return 7 * self.vectors

    def chunks_in_table(self, entries: Any, rows: Any) -> Any:
        """How many chunks of so many rows a table has room for. With `vectors` they share it."""
        return np.where(entries >= rows, np.inf, 0) if self.vectors else entries / rows

    def table_entries(self, chunks: Any, rows: Any, columns: Any) -> Any:
        """At most, for a patch of that shape."""
        return 0 if self.copy_width else columns + rows * (1 if self.vectors else chunks)

    def pitch(self, cells: int, chunks: int) -> int:
        """From chunk to chunk in shared memory."""
        if not self.vectors or chunks == 1:
            return cells
        return cells + (math.ceil(8 / chunks) - cells) % 8  # so that eight lanes meet eight banks

    def constants(self, name: str, depth: int, rounds: int, runs: int = 1) -> Constants:
        paired = "PARTED_PAIRS" if runs > 1 else "PAIRS"
        return {
            f"{name}_ACCESS": "VECTORS" if self.vectors else paired if self.pairs else "CELLS",
            f"{name}_DEPTH": depth,
            f"{name}_ROUNDS": rounds > 1,
            f"{name}_RAGGED": self.ragged,
        }


def input_of(c: Correlation, fmt: Format, may_pair: bool = False) -> Operand:
    last, strides = c.axes[2], [axis.x_stride for axis in c.axes]
    x = _operand(c.x, c.channels, fmt, strides, last.inputs)
    # The rows of a patch must have no gaps, whatever its tile.
    may_pair &= last.stride <= min(last.taps, 2) and (last.stride == 1 or last.dilation == 1)
    return x._replace(pairs=may_pair and not c.extends and _neighbours(x, strides) > 1)


def gradient_of(c: Correlation, fmt: Format, may_copy: bool = False) -> Operand:
    last, strides = c.axes[2], [axis.y_stride for axis in c.axes]
    dy = _operand(c.y, c.filters, fmt, strides, last.outputs)
    width = _neighbours(dy, strides)
    may_copy &= c.y.dtype == c.dtype and last.up == 1 and width > 1
    return dy._replace(copy_width=width * may_copy)


def _operand(view: View, channels: int, fmt: Format, strides: list[int], width: int) -> Operand:
    steps = math.gcd(fmt.chunk, view.offset, view.outer, view.group, *strides)
    aligned = steps * view.dtype.itemsize % 16 == view.misalignment == 0
    vectors = view.channel == 1 and aligned and channels % fmt.chunk == 0
    return Operand(view, channels, fmt, vectors, width, strides[2])


def _neighbours(operand: Operand, strides: list[int]) -> int:
    """How many 16-bit values of a row one aligned load can take. Wider types gain nothing."""
    view = operand.view
    if view.dtype.itemsize != 2 or strides[2] != 1 or operand.vectors:
        return 1
    return neighbours(view, *strides[:2], operand.width)


def neighbours(view: View, *steps: int) -> int:
    """The same for any run of them, given the other strides and the runs' lengths."""
    steps += view.offset, view.outer, view.group, view.channel
    return math.gcd(8, *steps, view.misalignment // 2)
