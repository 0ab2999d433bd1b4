"""Plans pack.cu, which encodes the filters for the correlation."""

from __future__ import annotations

from typing import Any, NamedTuple

from cupyconv.candidate import NOTHING, Card, Launch
from cupyconv.lowering import Correlation, View, held, no_bias
from cupyconv.raw_kernels import finish, parameters
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.parameters import Constants, ceil_div, divisor, divisors

SOURCE = ("gemm/pack.cu", "gemm_pack_filters")
THREADS = 128


def packed_bytes(c: Correlation, fmt: Format, rows: Any) -> Any:
    """The size of the filters when they are packed for blocks of `rows` rows."""
    per_row = c.groups * ceil_div(c.channels, fmt.chunk) * c.taps * fmt.cell_bytes
    return ceil_div(c.filters * fmt.parts, rows) * rows * per_row


def seconds(size: Any) -> Any:
    return finish.LAUNCH_SECONDS + size / finish.BYTES_PER_SECOND


class Packed(NamedTuple):
    """The filters of c, in a scratch array."""

    c: Correlation
    format: Format
    rows: int
    array: int
    row_group: int = 2
    phases: int = 1  # so many filters of c are one filter of w, at neighbouring taps

    @property
    def view(self) -> View:
        return held(self.array, self.c.dtype)

    @property
    def bytes(self) -> int:
        return int(packed_bytes(self.c, self.format, self.rows))

    @property
    def blocks(self) -> int:
        return int(ceil_div(self.bytes, self.format.cell_bytes * THREADS))

    @property
    def tap_strides(self) -> tuple[int, int, int]:
        _, height, width = self.c.axes
        return height.taps * width.taps, width.taps, 1

    def launch(self, card: Card, ranges: int = NOTHING, notes: int = 0) -> Launch:
        """It reads so many `notes` from the array `ranges`; or if none, it writes its own there."""
        c, fmt = self.c, self.format
        params = [self.bytes // fmt.cell_bytes, c.filters, c.channels, notes]
        params += divisor(ceil_div(c.filters * fmt.parts, self.rows))
        params += divisors(ceil_div(c.channels, fmt.chunk), *(axis.taps for axis in c.axes))
        params += [*parameters.view(c.w), *(axis.w_stride for axis in c.axes)]
        params += [-c.axes[2].w_stride // self.phases]
        constants: Constants = {
            "FORMAT": fmt.name,
            "PACK_THREADS": THREADS,
            "PACKED_ROWS": self.rows,
            "ROW_GROUP": self.row_group,
            "MERGED_PHASES": self.phases,
            "CONJUGATE_W": c.w.conjugate,
            "NOTES": ranges != NOTHING and not notes,
        }
        nothing = no_bias(c.dtype)
        arrays = (nothing, c.w, nothing, held(ranges, c.dtype), self.view)
        return parameters.launch(SOURCE, card, c, arrays, constants, params, self.blocks, THREADS)
