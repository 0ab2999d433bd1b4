"""Plans finish.cu, which adds up split reductions, pads, and folds the gradient of padding."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cupyconv.arrays import dense_steps
from cupyconv.candidate import NOTHING, Candidate, Card, Launch
from cupyconv.lowering import Correlation, Unshared, View, no_bias, sum_type
from cupyconv.raw_kernels import parameters
from cupyconv.raw_kernels.parameters import Numbers, ceil_div, divisor

THREADS = 256
LANES = (32, 8)  # threads that may share an output; a block's 8 outputs still fill a sector
MOST_SHARING = 2**18  # threads in all, which a large card runs at once
# H100: a launch that depends on the one before, and then the rate at which sums are read.
LAUNCH_SECONDS = 3e-6
BYTES_PER_SECOND = 1.5e12
MEMORY_BYTES_PER_SECOND = 2.7e12  # of a kernel that streams whole vectors
CLOCK = 1.75e9  # cycles a second


class Route(NamedTuple):
    """Where an engine writes its sums, and what has to follow."""

    correlation: Correlation  # y is the result, or else scratch and there is no bias
    split_stride: int
    launches: tuple[Launch, ...]
    scratch: tuple[int, ...]


class Dimension(NamedTuple):
    size: int  # in y
    x_stride: int
    y_stride: int
    bias_stride: int = 0
    pads: tuple[int, int] = (0, 0)  # the cells at each end that only one of x and y has


def launch(
    card: Card,
    dtype: np.dtype[Any],
    dimensions: list[Dimension],
    arrays: tuple[View, View, View],
    boundary: str = "constant",
    splits: int = 1,
    split_stride: int = 0,
    extends: bool = False,
) -> Launch:
    """Write y from (x, bias, y). The padding is in x and is folded, or if `extends` it is in y."""
    x, bias, y = arrays
    dimensions = _joined(dimensions)
    outputs = math.prod([d.size for d in dimensions])
    params = [outputs, splits, split_stride, x.offset, y.offset, parameters.boundary(boundary)]
    for d in dimensions:
        params += [*divisor(d.size), *d.pads, d.x_stride, d.y_stride, d.bias_stride]
    lanes = next((n for n in LANES if splits > 2 * n and outputs * n <= MOST_SHARING), 1)
    constants: parameters.Constants = {
        "THREADS": THREADS,
        "LANES": lanes,
        "DIMENSIONS": len(dimensions),
        "PADDED": sum(any(d.pads) << place for place, d in enumerate(dimensions)),
        "EXTENDS": extends,
    }
    return parameters.launch(
        ("finish.cu", "finish_sums"),
        card,
        Numbers(dtype, max(d.size + sum(d.pads) for d in dimensions)),
        (x, no_bias(dtype), bias, y),
        constants,
        params,
        ceil_div(outputs * lanes, THREADS),
        THREADS,
    )


def _joined(dimensions: list[Dimension]) -> list[Dimension]:
    """Slowest in y first, with those that are one run in every array as one."""
    joined: list[Dimension] = []
    for d in sorted(dimensions, key=lambda d: -abs(d.y_stride)):
        run = d.size * d.x_stride, d.size * d.y_stride, d.size * d.bias_stride, (0, 0)
        if joined and not any(d.pads) and joined[-1][1:] == run:
            joined[-1] = d._replace(size=joined[-1].size * d.size)
        elif d.size > 1 or any(d.pads):
            joined.append(d)
    return joined or dimensions[:1]


def bytes_per_split(c: Correlation) -> int:
    return c.outputs * sum_type(c.dtype).itemsize


def most_splits(c: Correlation, other_scratch: int = 0) -> int:
    return max((c.workspace_limit - other_scratch) // bytes_per_split(c), 1)


def seconds(c: Correlation, splits: Any) -> Any:
    """The time of the launch, if any, that `route` adds. `splits` may be an array."""
    reading = (splits + 1) * (bytes_per_split(c) / BYTES_PER_SECOND)
    return ((splits > 1) | c.folds) * (LAUNCH_SECONDS + reading)


def route(c: Correlation, card: Card, splits: int, array: int) -> Route:
    """Send `splits` partial sums of y through the scratch `array`, unless one suffices as it is."""
    if splits == 1 and not c.folds:
        return Route(c, 0, (), ())
    sizes = c.output_sizes
    # Scratch is dense, in the result's memory order.
    order = sorted(range(len(sizes)), key=lambda d: -abs(sizes[d][1]))
    strides = dense_steps([size for size, _ in sizes], order)

    rank = len(c.axes)
    folds = [(0, 0)] * 3 + [axis.fold for axis in c.axes] + [(0, 0)] * rank
    bias_strides = [0, c.bias.group, c.bias.channel] + [0] * 2 * rank
    dimensions = [
        Dimension(size - sum(fold), stride, y_stride, bias_stride, fold)
        for (size, y_stride), stride, bias_stride, fold in zip(
            sizes, strides, bias_strides, folds, strict=False
        )
    ]
    sums = View(array, sum_type(c.dtype), 0, strides[0], strides[1], strides[2])
    closing = launch(
        card, c.dtype, dimensions, (sums, c.bias, c.y), c.boundary, splits, split_stride=c.outputs
    )

    axes = [axis._replace(y_stride=s) for axis, s in zip(c.axes, strides[3:], strict=False)]
    if c.unshared == Unshared.BY_TAP:
        axes = [
            a._replace(position_stride=s) for a, s in zip(axes, strides[3 + rank :], strict=True)
        ]
    redirected = replace(c, axes=tuple(axes), y=sums, bias=no_bias(c.dtype))
    return Route(redirected, c.outputs, (closing,), (splits * bytes_per_split(c),))


def empty_sum(c: Correlation, card: Card, algo: str) -> Candidate:
    """A sum of no terms: the result is only the bias, and what beta keeps of `out`."""
    unfolded = replace(
        c, axes=tuple(a._replace(outputs=a.outputs - sum(a.fold), fold=(0, 0)) for a in c.axes)
    )
    launches = route(unfolded, card, 0, NOTHING).launches if unfolded.outputs else ()
    return Candidate("direct" if algo == "auto" else algo, "nothing to sum", 0.0, launches, ())
