"""Plans the sum over terms: product.cu, or for many rows and columns tensor_product.cu."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import NOTHING, RESERVED_BYTES, Card, Launch
from cupyconv.lowering import Correlation, held
from cupyconv.raw_kernels import finish, formats, parameters
from cupyconv.raw_kernels.parameters import (
    Constants,
    Numbers,
    ceil_div,
    divisors,
    power_of_two,
)
from cupyconv.raw_kernels.spectral.steps import THREADS, spectrum_type
from cupyconv.raw_kernels.spectral.tiling import Tiling

CHAIN = 64  # equal terms round the same way every time, and this many stay within the contract
UNIT, UNITS, STEP, WARP_ROWS, WARP_COLUMNS = 16, 4, 4, 32, 16  # as in tensor_product.cu

# H100
STREAM = 0.37e-12  # seconds for a byte
PLAIN_RATE, TENSOR_RATE = 1.9e11, 5.4e11  # a multiprocessor's multiply-adds, times a sum's bytes
TERM_SECONDS = 0.2e-6  # one warp's wait for a term


class Block(NamedTuple):
    name: str
    constants: Constants
    rows: int
    columns: int
    frequencies: int
    threads: int
    shared: int = 0
    jobs: int = 1  # of that size


def seconds(card: Card, t: Tiling, tile_bytes: Any) -> Any:
    return finish.LAUNCH_SECONDS + np.minimum(*_seconds(card, t, tile_bytes))


def _seconds(card: Card, t: Tiling, tile_bytes: Any) -> tuple[Any, Any]:
    """On plain units, and on tensor cores."""
    moving = (t.data_tiles + t.filter_tiles + t.sum_tiles) * tile_bytes * STREAM
    share = t.groups * tile_bytes / card.multiprocessors

    def padded(rows: int, columns: int) -> Any:
        return share * np.ceil(t.rows / rows) * rows * np.ceil(t.columns / columns) * columns

    waves = np.ceil(padded(4, 4) / 2**16)  # of 16 warps, each with 4 x 4 sums of 256 bytes
    plain = np.hypot(moving, padded(1, 1) * t.terms / PLAIN_RATE)
    plain = np.maximum(plain, waves * t.terms * TERM_SECONDS)
    # Starting and ending a block costs about as much as two steps.
    tensor = padded(WARP_ROWS, WARP_COLUMNS) * (t.terms + 2 * STEP) / TENSOR_RATE
    tensor = np.maximum(np.hypot(moving, tensor), t.terms * TERM_SECONDS / 2)
    able = (card.arch >= 80) & (tile_bytes % UNIT == 0) & (t.terms <= STEP * CHAIN * CHAIN)
    return plain, np.where(able, tensor, np.inf)


def launch(
    c: Correlation, card: Card, t: Tiling, points: int, arrays: tuple[int, int, int]
) -> Launch:
    """From the spectra of the data and of the filters to those of the sums, `points` apart."""
    spectrum = spectrum_type(c)
    plain, tensor = _seconds(card, t, points * spectrum.itemsize)
    block = _tensor_block(c, card, t) if tensor < plain else _plain_block(c, t)
    counts = list(
        map(ceil_div, (t.columns, t.rows, points), (block.columns, block.rows, block.frequencies))
    )
    params = [t.groups, t.rows, t.columns, t.terms, points]
    params += divisors(*counts)
    data, filters, sums = (held(array, spectrum) for array in arrays)
    elements = max(t.data_tiles, t.filter_tiles, t.sum_tiles) * points
    return parameters.launch(
        (f"spectral/{block.name}.cu", f"fft_{block.name}"),
        card,
        Numbers(spectrum, elements // 2),
        (data, filters, held(NOTHING, spectrum), sums),
        block.constants,
        params,
        ceil_div(t.groups * counts[0] * counts[1] * counts[2], block.jobs),
        block.threads,
        block.shared,
    )


def _plain_block(c: Correlation, t: Tiling) -> Block:
    # As square a tile as fits: 4 x 4 was 20% faster on the H100 than 4 x 8, which crowds out the
    # loads in flight.
    rows, columns = (power_of_two(count, 8) for count in (t.rows, t.columns))
    while rows * columns * spectrum_type(c).itemsize > 128:
        rows, columns = (rows // 2, columns) if rows >= columns else (rows, columns // 2)
    warps = power_of_two(ceil_div(t.rows, rows), 4)
    constants: Constants = {
        "THREADS": THREADS,
        "ROWS": rows,
        "COLUMNS": columns,
        "ROW_WARPS": warps,
        "CHAIN": CHAIN,
        "LONG_SUM": t.terms > CHAIN,
    }
    return Block(
        "product", constants, rows * warps, columns, 32, THREADS, jobs=THREADS // 32 // warps
    )


def _tensor_block(c: Correlation, card: Card, t: Tiling) -> Block:
    point_bytes = spectrum_type(c).itemsize
    chosen = formats.DOUBLE if point_bytes == 16 else formats.TF32 if c.tf32 else formats.SPLIT
    # Short chains take registers, and then three small blocks do better than two large ones.
    short_chains = chosen.short_chains and c.dtype.itemsize >= 4
    wide = not short_chains and ceil_div(t.columns, WARP_COLUMNS) % 2 == 0
    warps, resident = (2, 2) if wide else (1, 3)
    columns = warps * WARP_COLUMNS
    step_bytes = STEP * UNITS * UNIT * (WARP_ROWS + columns)
    room = card.shared_per_multiprocessor // resident - RESERVED_BYTES
    steps = min(room // (2 * step_bytes), 2)
    sum_bytes = (UNITS * WARP_ROWS * columns + 8) * UNIT
    constants: Constants = {
        "FORMAT": "FineFloat" if short_chains else chosen.name,
        "SHORT_CHAINS": short_chains,
        "COLUMN_WARPS": warps,
        "STEPS": steps,
        "CHAIN": STEP * CHAIN,
        "BLOCKS_PER_SM": resident if sum_bytes <= room else 1,
    }
    frequencies, shared = UNITS * UNIT // point_bytes, max(2 * steps * step_bytes, sum_bytes)
    return Block(
        "tensor_product", constants, WARP_ROWS, columns, frequencies, 32 * UNITS * warps, shared
    )
