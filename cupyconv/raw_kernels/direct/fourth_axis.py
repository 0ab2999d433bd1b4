"""Fits a single channel with four axes to the kernels for three.

The outputs along the first axis become the batch, and its taps the channels. Those two know no
boundary, so where that axis needs one, a copy supplies it.
"""

from __future__ import annotations

from dataclasses import replace

from cupyconv.arrays import dense_steps
from cupyconv.candidate import SCRATCH, Card
from cupyconv.lowering import Correlation, View, no_bias
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.detour import Detour

METHOD = "takes the first axis as batch and channels"


def as_channels(c: Correlation, card: Card) -> Detour | None:
    """None unless `c` is of that kind, and the copy fits."""
    first = c.axes[0]
    if c.weight_gradient or c.folds or (len(c.axes), c.batch, c.channels, first.up) != (4, 1, 1, 1):
        return None
    end = (first.outputs - 1) * first.stride + (first.taps - 1) * first.dilation + 1 - first.before
    pads = max(first.before, 0), max(end - first.inputs, 0)
    if not any(pads):
        return Detour(METHOD, _without_first_axis(c), (), (), 0)

    sizes = [c.groups, first.inputs + sum(pads), *(axis.inputs for axis in c.axes[1:])]
    steps = dense_steps(sizes)
    # The copy passes through the type of the sums, from which only narrower reals return exactly.
    returns = c.x.dtype.itemsize < c.dtype.itemsize and c.dtype.kind != "c"
    dtype = c.x.dtype if returns else c.dtype
    size = c.groups * steps[0] * dtype.itemsize
    if c.fill != 0 or size > c.workspace_limit:
        return None
    strides = [c.x.group, *(axis.x_stride for axis in c.axes)]
    dimensions = list(map(finish.Dimension, sizes, strides, steps))
    dimensions[1] = dimensions[1]._replace(pads=pads)
    padded = View(SCRATCH, dtype, 0, 0, steps[0], 0)
    arrays = c.x, no_bias(c.dtype), padded
    copy = finish.launch(card, c.dtype, dimensions, arrays, c.boundary, extends=True)

    axes = [axis._replace(x_stride=step) for axis, step in zip(c.axes, steps[1:], strict=True)]
    axes[0] = axes[0]._replace(before=first.before - pads[0])
    c = replace(c, axes=tuple(axes), x=padded, workspace_limit=c.workspace_limit - size)
    seconds = finish.LAUNCH_SECONDS + 2 * size / finish.BYTES_PER_SECOND
    return Detour(f"pads, and {METHOD}", _without_first_axis(c), (copy,), (size,), seconds)


def _without_first_axis(c: Correlation) -> Correlation:
    first, step = c.axes[0], c.axes[0].x_stride
    x = c.x._replace(outer=first.stride * step, channel=first.dilation * step)
    return replace(
        c,
        batch=first.outputs,
        channels=first.taps,
        axes=c.axes[1:],
        x=x._replace(offset=x.offset - first.before * step),
        w=c.w._replace(channel=first.w_stride),
        y=c.y._replace(outer=first.y_stride),
    )
