"""Rounds a problem's sizes, so that a stream of similar ones shares one search and its kernels.

The planner searches for the *typical* problem, and has the winner `refit` to each real one. That
holds if it takes little longer than is *due*. The result depends on the problem alone.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from cupyconv.arrays import dense_steps
from cupyconv.lowering import Axis, Correlation, View
from cupyconv.raw_kernels.parameters import lesser

# Sides are rounded from the first of these on. Networks use few smaller ones, such as 56 and 96,
# and those get a search of their own; but if any side is unusual, the second limit holds.
LEAST_ROUNDED, LEAST_UNUSUAL = 192, 33
LEAST_ROUNDED_BATCH = 8
SECTOR = 32  # bytes; no search asks for more alignment
FIXED_SECONDS = 1e-5  # of a call, whatever its size; but at most half of a short one


def typical_of(c: Correlation, coarse: bool = False) -> Correlation | None:
    """The problem with its large sizes rounded to powers of two; None if it has none.

    If `coarse`, that is to every other power, and as if the sides were unusual.
    """
    least = LEAST_ROUNDED if has_usual_sides(c) and not coarse else LEAST_UNUSUAL
    small = c.batch < LEAST_ROUNDED_BATCH and max([a.outputs for a in c.axes]) < least
    if small or c.folds:
        return None
    inputs, outputs = zip(*[_sides(a, least, a is c.axes[-1], coarse) for a in c.axes], strict=True)
    x, x_strides = _strides(c.x, [(a.inputs, a.x_stride) for a in c.axes], inputs, least)
    y, y_strides = _strides(c.y, [(a.outputs, a.y_stride) for a in c.axes], outputs, least)
    axes = [
        a._replace(inputs=n, outputs=o, x_stride=x_stride, y_stride=y_stride)
        for a, n, o, x_stride, y_stride in zip(
            c.axes, inputs, outputs, x_strides, y_strides, strict=True
        )
    ]
    batch = _rounded(c.batch, LEAST_ROUNDED_BATCH, coarse)
    return replace(c, batch=batch, axes=tuple(axes), x=x, y=y)


def has_usual_sides(c: Correlation) -> bool:
    """Whether each is small, or has at most three significant bits."""
    return all(
        any(side < LEAST_UNUSUAL or side // (side & -side) < 8 for side in (a.inputs, a.outputs))
        for a in c.axes
    )


def needs_many_kernels(c: Correlation) -> bool:
    """Rows of a narrow type and of any length have four alignments or more, each compiled in."""
    return c.x.dtype.itemsize <= 2 and not has_usual_sides(c)


def scaled(seconds: Any, factor: Any) -> Any:
    """The time for `factor` times the work. Both may be arrays."""
    fixed = lesser(FIXED_SECONDS, seconds / 2)
    return fixed + (seconds - fixed) * factor


def due_seconds(c: Correlation, typical: Correlation, seconds: float) -> float:
    """What c should take, if its typical problem takes so many seconds."""
    return float(scaled(seconds, c.outputs * c.terms / (typical.outputs * typical.terms)))


def _rounded(size: int, least: int, coarse: bool) -> int:
    return size if size < least else 1 << (round(math.log2(size)) | coarse)


def _sides(a: Axis, least: int, is_last: bool, coarse: bool) -> tuple[int, int]:
    """Inputs and outputs. The last axis stays odd or even, for pairs and for merged phases."""
    if a.outputs < least:
        return a.inputs, a.outputs
    outputs = _rounded(a.outputs, least, coarse) - a.outputs % 2 * is_last
    inputs = max((outputs * a.stride + (a.taps - 1) * a.dilation - 2 * a.before) // a.up, 2)
    return inputs - (inputs - a.inputs) % 2 * is_last, outputs


def _strides(
    v: View, axes: list[tuple[int, int]], sizes: tuple[int, ...], least: int
) -> tuple[View, list[int]]:
    """From axes of (size, stride), those for the new sizes.

    Long ones keep only their common alignment, which is all that a search asks of them; and if
    channels come last, whether the axes are one run of memory.
    """
    real_sizes, strides = map(list, zip(*axes, strict=True))
    last = strides[-1]
    least = max(least, abs(last) + 1)
    steps = [v.outer, v.group, v.channel, *strides]
    alignment = math.gcd(
        SECTOR // v.dtype.itemsize, *[step for step in steps if abs(step) >= least]
    )
    long = SECTOR * (LEAST_ROUNDED + abs(last)) + alignment
    outer, group, channel, *rest = [long if abs(step) >= least else step for step in steps]
    if last > 1 and strides == [last * step for step in dense_steps(real_sizes)]:
        rest = [last * step for step in dense_steps(sizes)]
    return v._replace(outer=outer, group=group, channel=channel), rest
