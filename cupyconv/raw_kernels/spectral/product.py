"""Plans the sum over terms: product.cu, or for many rows and columns tensor_product.cu."""

from __future__ import annotations

from typing import Any

import numpy as np

from cupyconv.candidate import NOTHING, RESERVED_BYTES, Card, Launch
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import formats, parameters
from cupyconv.raw_kernels.parameters import Constants, Numbers, ceil_div, divisor
from cupyconv.raw_kernels.spectral.steps import THREADS, held, spectrum_type
from cupyconv.raw_kernels.spectral.tiling import Tiling

CHAIN = 64  # equal terms round the same way every time, and this many stay within the contract
UNIT = 16  # bytes
UNITS, ROW_WARPS, COLUMN_WARPS, STEPS, BLOCKS, FORCE = 2, 2, 2, 2, 2, None

# H100
STREAM = 0.37e-12  # seconds for a byte
PLAIN_RATE, TENSOR_RATE = 1.9e11, 7e11  # a multiprocessor's multiply-adds, times the bytes of one
TERM_SECONDS = 0.2e-6  # one warp's wait for a term


def seconds(card: Card, t: Tiling, tile_bytes: Any) -> Any:
    return np.minimum(*_seconds(card, t, tile_bytes))


def _seconds(card: Card, t: Tiling, tile_bytes: Any) -> tuple[Any, Any]:
    """On plain units, and on tensor cores."""
    moving = (t.data_tiles + t.filter_tiles + t.sum_tiles) * tile_bytes * STREAM
    work = t.groups * t.terms * tile_bytes / card.multiprocessors
    waves = np.ceil(work / t.terms / 4096 * np.ceil(t.rows / 4) * np.ceil(t.columns / 4))
    plain = np.hypot(moving, work * t.rows * t.columns / PLAIN_RATE)
    tensor = np.hypot(moving, work * ceil_div(t.rows, 32) * ceil_div(t.columns, 16) * 512 / TENSOR_RATE)
    able = (card.arch >= 80) & (tile_bytes % UNIT == 0) & (t.terms <= 4 * CHAIN * CHAIN)
    return np.maximum(plain, waves * t.terms * TERM_SECONDS), np.where(able, 1.15 * tensor, np.inf)


def launch(
    c: Correlation, card: Card, t: Tiling, points: int, arrays: tuple[int, int, int]
) -> Launch:
    """From the spectra of the data and of the filters to those of the sums, `points` apart."""
    spectrum = spectrum_type(c)
    plain, tensor = _seconds(card, t, points * spectrum.itemsize)
    constants: Constants
    if tensor < plain if FORCE is None else FORCE and tensor < 1:
        name, number = "tensor_product", spectrum.char.lower()
        row_warps = min(_power_of_two(ceil_div(t.rows, 32)), ROW_WARPS)
        column_warps = min(_power_of_two(ceil_div(t.columns, 16)), COLUMN_WARPS, 2)
        row_warps = min(row_warps, 2)
        units = UNITS * ROW_WARPS * COLUMN_WARPS // (row_warps * column_warps)
        rows, columns, threads = 32 * row_warps, 16 * column_warps, 32 * units * row_warps * column_warps
        room = card.shared_per_multiprocessor // BLOCKS - RESERVED_BYTES
        step_bytes = 4 * units * (rows + columns) * UNIT
        steps = max(min(room // (2 * step_bytes), STEPS), 1)
        shared = max(2 * steps * step_bytes, (rows * columns * units + 8) * UNIT)
        chosen = formats.DOUBLE if number == "d" else formats.TF32 if c.tf32 else formats.SPLIT
        constants = {
            "FORMAT": chosen.name,
            "SHORT_CHAINS": number == "f",
            "UNITS": units,
            "ROW_WARPS": row_warps,
            "COLUMN_WARPS": column_warps,
            "STEPS": steps,
            "CHAIN": 4 * CHAIN,
            "BLOCKS_PER_SM": BLOCKS,
        }
        spots, blocks_for = ceil_div(points * spectrum.itemsize, units * UNIT), 1
    else:
        # As square a tile as fits: 4 x 4 was 20% faster on the H100 than 4 x 8, which crowds out
        # the loads in flight.
        rows, columns = (min(_power_of_two(n), 8) for n in (t.rows, t.columns))
        while rows * columns * spectrum.itemsize > 128:
            rows, columns = (rows // 2, columns) if rows >= columns else (rows, columns // 2)
        row_warps = min(_power_of_two(ceil_div(t.rows, rows)), 4)
        name, threads, shared = "product", THREADS, 0
        constants = {
            "THREADS": THREADS,
            "ROWS": rows,
            "COLUMNS": columns,
            "ROW_WARPS": row_warps,
            "CHAIN": CHAIN,
            "LONG_SUM": t.terms > CHAIN,
        }
        rows, spots, blocks_for = rows * row_warps, ceil_div(points, 32), THREADS // 32 // row_warps
    counts = ceil_div(t.columns, columns), ceil_div(t.rows, rows), spots
    jobs = t.groups * counts[0] * counts[1] * spots
    params = [jobs * row_warps, t.groups, t.rows, t.columns, t.terms, points]
    params += [n for count in counts for n in divisor(count)]
    data, filters, sums = (held(array, spectrum) for array in arrays)
    elements = max(t.data_tiles, t.filter_tiles, t.sum_tiles) * points
    return parameters.launch(
        (f"spectral/{name}.cu", f"fft_{name}"),
        card,
        Numbers(spectrum, elements // 2),
        (data, filters, held(NOTHING, spectrum), sums),
        constants,
        params,
        ceil_div(jobs, blocks_for),
        threads,
        shared,
    )


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
