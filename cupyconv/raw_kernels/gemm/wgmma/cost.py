"""Estimates the time of the wgmma kernels, for many cuts at once."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.gemm.operand import Operand
from cupyconv.raw_kernels.gemm.search import Many
from cupyconv.raw_kernels.gemm.wgmma.block import STAGER_REGISTERS, Block


class Loads(NamedTuple):
    path: Many
    port: Many
    bytes: Many


def loads(operand: Operand, block: Block, chunks: Any, rows: Many, columns: Many, span: Many) -> Loads:
    fmt, size = operand.format, operand.view.dtype.itemsize
    per_thread = np.ceil(chunks * rows * (columns / 2 + 1 if operand.pairs else columns) / block.stagers)
    depth = operand.depth(per_thread, block.producer_registers - STAGER_REGISTERS)
    rounds = np.ceil(per_thread / depth)
    channels = np.minimum(chunks * fmt.chunk, operand.channels)
    if abs(operand.view.channel) == 1:
        volume = rows * columns * np.maximum(channels * size, 32)
        lines = rows * columns * np.ceil(channels * size / 128) * 2
    else:
        row_bytes = np.minimum(span * size, columns * 128)
        lines = channels * rows * (row_bytes / 128 + 0.75)
        volume = channels * rows * np.minimum(row_bytes + 28, columns * 32)
    instructions = fmt.stage_instructions - (2.5 * fmt.chunk if operand.vectors else 0)
    path = np.maximum(rounds * (900 + 2.5 * depth * instructions), 4 * lines * block.teams * (abs(operand.view.channel) != 1))
    return Loads(path, lines + volume / 128 + chunks * rows * columns * fmt.cell_bytes / 128, volume)


def products(block: Block, fmt: Format, tiles: Many, steps: Many, width: Many, run: int, slide: Any = 1) -> tuple[Many, Many]:
    count = steps * tiles * block.consumers * fmt.planes
    together = np.minimum(block.at_once, tiles) if fmt.short_chains else tiles
    straddling = (width % run != 0) * np.minimum(run / width, 1)
    rows = block.rows * (1.5 if fmt.planes * fmt.step == 32 else 1)
    return count * rows / 2 + 150, count * (rows / 4 + 16 * (together + slide - 1) / (together * slide) * (1 + 0.8 * straddling))


def writing(block: Block, c: Correlation, width: Many) -> Many:
    return 600 + 12 * block.tiles * block.rows / 2 * (1 + 8 / width)


def seconds(block: Block, waves: Many, stages: Many, products: tuple[Many, Many], loads: Loads, writing: Many) -> Many:
    tensor, port = products
    consumers = stages * np.maximum(tensor, port + loads.port) * block.resident + writing
    path = loads.path + 600
    producers = stages * np.maximum(path / block.teams, 0.04 * loads.bytes * block.resident)
    cycles = waves * (consumers**4 + producers**4) ** 0.25 + path
    return cycles / finish.CLOCK + finish.LAUNCH_SECONDS
