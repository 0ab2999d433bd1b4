"""Plans pack.cu, which encodes the filters for correlate.cu."""

from __future__ import annotations

from typing import Any

from cupyconv.candidate import Card, Launch
from cupyconv.lowering import Correlation, View, no_bias
from cupyconv.raw_kernels import parameters
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.parameters import Constants, ceil_div, divisor, divisors

SOURCE = ("gemm/pack.cu", "gemm_pack_filters")
THREADS = 128


def packed_bytes(c: Correlation, fmt: Format, rows: Any) -> Any:
    """The size of the filters when they are packed for blocks of `rows` rows."""
    per_row = c.groups * ceil_div(c.channels, fmt.chunk) * c.taps * fmt.cell_bytes
    return ceil_div(c.filters * fmt.parts, rows) * rows * per_row


def launch(
    c: Correlation, card: Card, fmt: Format, rows: int, row_group: int, packed: View, phases: int, phase_stride: int
) -> Launch:
    """Each `phases` filters of c are one filter of w, at taps `phase_stride` apart."""
    cells = packed_bytes(c, fmt, rows) // fmt.cell_bytes
    params = [cells, c.filters, c.channels, *divisor(ceil_div(c.filters * fmt.parts, rows))]
    params += divisors(ceil_div(c.channels, fmt.chunk), *(axis.taps for axis in c.axes))
    params += [*parameters.view(c.w), *(axis.w_stride for axis in c.axes), phase_stride]
    constants: Constants = {
        "FORMAT": fmt.name,
        "PACK_THREADS": THREADS,
        "PACKED_ROWS": rows,
        "ROW_GROUP": row_group,
        "MERGED_PHASES": phases,
        "CONJUGATE_W": c.w.conjugate,
    }
    arrays = (no_bias(c.dtype), c.w, no_bias(c.dtype), packed)
    blocks = ceil_div(cells, THREADS)
    return parameters.launch(SOURCE, card, c, arrays, constants, params, blocks, THREADS)
