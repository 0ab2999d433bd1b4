"""Plans finish.cu, which adds up split reductions and folds the gradient of padding."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from cupyconv.candidate import NOTHING, Candidate, Card, Launch
from cupyconv.lowering import Correlation, Unshared, View, no_bias, sum_type
from cupyconv.raw_kernels import parameters
from cupyconv.raw_kernels.parameters import ceil_div, divisor

THREADS = 256
# H100: a launch that depends on the one before, and then the rate at which sums are read.
LAUNCH_SECONDS = 3e-6
BYTES_PER_SECOND = 1.5e12


class Route(NamedTuple):
    """Where an engine writes its sums, and what has to follow."""

    correlation: Correlation  # y is the result, or else scratch and there is no bias
    split_stride: int
    launches: tuple[Launch, ...]
    scratch: tuple[int, ...]


def bytes_per_split(c: Correlation) -> int:
    return c.outputs * sum_type(c.dtype).itemsize


def most_splits(c: Correlation, other_scratch: int = 0) -> int:
    return max((c.workspace_limit - other_scratch) // bytes_per_split(c), 1)


def route(c: Correlation, card: Card, splits: int, array: int) -> Route:
    """Send `splits` partial sums of y through the scratch `array`, unless one suffices as it is."""
    if splits == 1 and not c.folds:
        return Route(c, 0, (), ())
    sizes = c.output_sizes
    # Scratch is dense, in the result's memory order.
    order = sorted(range(len(sizes)), key=lambda d: -abs(sizes[d][1]))
    strides, split_stride = [0] * len(sizes), 1
    for d in reversed(order):
        strides[d] = split_stride
        split_stride *= sizes[d][0]

    rank = len(c.axes)
    folds = [(0, 0)] * 3 + [axis.fold for axis in c.axes] + [(0, 0)] * rank
    bias_strides = [0, c.bias.group, c.bias.channel] + [0] * 2 * rank
    real_sizes = [size - sum(fold) for (size, _), fold in zip(sizes, folds, strict=False)]
    outputs = math.prod(real_sizes)
    params = [outputs, splits, split_stride, c.y.offset, parameters.boundary(c)]
    for d in order:
        params += [*divisor(real_sizes[d]), *folds[d], strides[d], sizes[d][1], bias_strides[d]]
    folded = sum(any(folds[d]) << place for place, d in enumerate(order))
    sums = View(array, sum_type(c.dtype), 0, strides[0], strides[1], strides[2])
    launch = parameters.launch(
        ("finish.cu", "finish_sums"),
        card,
        c,
        (sums, no_bias(c.dtype), c.bias, c.y),
        {"THREADS": THREADS, "DIMENSIONS": len(sizes), "FOLDED": folded},
        params,
        ceil_div(outputs, THREADS),
        THREADS,
    )

    axes = [axis._replace(y_stride=s) for axis, s in zip(c.axes, strides[3:], strict=False)]
    if c.unshared == Unshared.BY_TAP:
        axes = [
            a._replace(position_stride=s) for a, s in zip(axes, strides[3 + rank :], strict=True)
        ]
    redirected = replace(c, axes=tuple(axes), y=sums, bias=no_bias(c.dtype))
    return Route(redirected, split_stride, (launch,), (splits * bytes_per_split(c),))


def empty_sum(c: Correlation, card: Card, algo: str) -> Candidate:
    """A sum of no terms: the result is only the bias, and what beta keeps of `out`."""
    unfolded = replace(
        c, axes=tuple(a._replace(outputs=a.outputs - sum(a.fold), fold=(0, 0)) for a in c.axes)
    )
    launches = route(unfolded, card, 0, NOTHING).launches if unfolded.outputs else ()
    return Candidate("direct" if algo == "auto" else algo, "nothing to sum", 0.0, launches, ())
