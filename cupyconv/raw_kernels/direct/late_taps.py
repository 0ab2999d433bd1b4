"""Leaves the sum over the last axis's taps to a second kernel, for many channels and few filters.

So few filters fill the rows of a band only as shifted copies, which are largely zeros. A cell that
gives one output for each tap fills them with none, and needs no halo along that axis. That is the
same correlation with the axis upsampled by its taps. late_taps.cu shifts and adds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from cupyconv.arrays import dense_steps
from cupyconv.candidate import SCRATCH, Card, Launch
from cupyconv.lowering import Axis, Correlation, View, no_bias, sum_type
from cupyconv.raw_kernels import finish, parameters
from cupyconv.raw_kernels.detour import Detour
from cupyconv.raw_kernels.direct.method import MOST_SCRATCH
from cupyconv.raw_kernels.direct.patch import DIMENSIONS, UNIT, WIDTH
from cupyconv.raw_kernels.parameters import ceil_div, divisor, rounded_up

SOURCE, THREADS, ROWS = ("direct/late_taps.cu", "late_taps"), 256, 8
METHOD = "adds the last axis's taps afterwards"
LEAST_CHANNELS = 3  # for each sum that a cell leaves
MOST_SUMS = 24


def added_afterwards(c: Correlation, card: Card) -> Detour | None:
    """None unless `c` is of that kind, and the sums fit."""
    c = c.in_three_axes()
    *outer, last = c.axes
    if c.weight_gradient or c.folds or c.order or c.fill != 0 or last.stride > 1:
        return None
    most = min(MOST_SUMS, c.channels // LEAST_CHANNELS)
    if min(last.taps, last.outputs) == 1 or c.filters * last.taps > most:
        return None
    dtype, length = sum_type(c.dtype), last.inputs * last.taps
    sizes = [size for size, _ in c.output_sizes[:WIDTH]]
    pitch = rounded_up(length, UNIT // dtype.itemsize)
    steps, size = dense_steps([*sizes, pitch]), math.prod(sizes) * pitch * dtype.itemsize
    room = min(c.workspace_limit, c.bytes + MOST_SCRATCH)
    if size > room:
        return None

    spread = Axis(last.inputs, length, last.taps, before=last.taps - 1, up=last.taps)
    axes = [*outer, spread._replace(x_stride=last.x_stride, w_stride=last.w_stride)]
    first = replace(
        c,
        axes=tuple(a._replace(y_stride=step) for a, step in zip(axes, steps[3:], strict=True)),
        y=View(SCRATCH, dtype, 0, steps[0], steps[1], steps[2]),
        bias=no_bias(c.dtype),
        workspace_limit=room - size,
    )
    moved = size + c.outputs * c.y.dtype.itemsize
    seconds = finish.LAUNCH_SECONDS + moved / finish.MEMORY_BYTES_PER_SECOND
    return Detour(METHOD, first, (), (size,), seconds, (_adding(c, card, first.y, steps),))


def _adding(c: Correlation, card: Card, sums: View, steps: Sequence[int]) -> Launch:
    sizes, y_strides = map(list, zip(*c.output_sizes, strict=True))
    x_strides, bias_strides = [*steps[:WIDTH], 0], [0, c.bias.group, c.bias.channel, 0, 0, 0]
    down = max(range(WIDTH), key=lambda d: (min(sizes[d], ROWS), d))
    used = [d for d in DIMENSIONS if sizes[d] > 1 or d in (down, WIDTH)]
    order = sorted(used, key=lambda d: abs(y_strides[d]))
    params = [*parameters.axis(c.axes[2]), sizes[down], c.y.offset, parameters.boundary(c.boundary)]
    rows = min(sizes[down], ROWS)
    sizes[down] = ceil_div(sizes[down], rows)
    for d in order:
        params += [*divisor(sizes[d]), x_strides[d], y_strides[d], bias_strides[d]]
    constants: parameters.Constants = {
        "THREADS": THREADS,
        "DIMENSIONS": len(order),
        "LAST_DIMENSION": order.index(WIDTH),
        "ROW_DIMENSION": order.index(down),
        "ROWS": rows,
        "MOST_TAPS": c.axes[2].taps_per_output,
        "UPSAMPLED": c.axes[2].up > 1,
        "EXTENDED": c.extends,
    }
    arrays, blocks = (sums, no_bias(c.dtype), c.bias, c.y), ceil_div(math.prod(sizes), THREADS)
    return parameters.launch(SOURCE, card, c, arrays, constants, params, blocks, THREADS)
