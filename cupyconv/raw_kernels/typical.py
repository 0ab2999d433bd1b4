"""Rounds a problem's sizes, so that a stream of similar ones shares one search and its kernels."""

from __future__ import annotations

import math
from dataclasses import replace

from cupyconv.lowering import Axis, Correlation, View

# Sides are rounded from the first of these on. Networks use few smaller ones, such as 56 and 96,
# and those get a search of their own; but if any side is unusual, the second limit holds.
LEAST_ROUNDED, LEAST_UNUSUAL = 192, 33
LEAST_ROUNDED_BATCH = 8
FIXED_SECONDS = 1e-5  # of a call, whatever its size


def typical_of(c: Correlation) -> Correlation | None:
    """The problem with its large sizes rounded to powers of two; None if it has none.

    Long strides keep only their common alignment, which is all that a search asks of them.
    """
    usual = all(_is_usual(a.inputs) or _is_usual(a.outputs) for a in c.axes)
    least = LEAST_ROUNDED if usual else LEAST_UNUSUAL

    def rounded(size: int, least: int) -> int:
        return size if size < least else 1 << round(math.log2(size))

    def is_long(step: int) -> bool:
        # That of a few channels that come last decides how a patch is loaded, and stays.
        few = 0 < step <= min(c.groups * max(c.channels, c.filters), LEAST_ROUNDED - 1)
        return abs(step) >= least and not few

    def shortened(v: View, spatial: list[int]) -> tuple[View, list[int]]:
        steps = [v.outer, v.group, v.channel, *spatial]
        aligned = LEAST_ROUNDED + math.gcd(16, *filter(is_long, steps))
        outer, group, channel, *rest = [aligned if is_long(step) else step for step in steps]
        return v._replace(outer=outer, group=group, channel=channel), rest

    def axis(a: Axis, x_stride: int, y_stride: int) -> Axis:
        outputs = rounded(a.outputs, least)
        inputs = a.inputs if a.outputs < least else outputs * a.stride // a.up + 1
        return a._replace(inputs=inputs, outputs=outputs, x_stride=x_stride, y_stride=y_stride)

    small = c.batch < LEAST_ROUNDED_BATCH and max(a.outputs for a in c.axes) < least
    if small or c.folds:
        return None
    x, x_strides = shortened(c.x, [a.x_stride for a in c.axes])
    y, y_strides = shortened(c.y, [a.y_stride for a in c.axes])
    batch, axes = (
        rounded(c.batch, LEAST_ROUNDED_BATCH),
        tuple(map(axis, c.axes, x_strides, y_strides)),
    )
    limit = 1 << c.workspace_limit.bit_length() >> 1  # after a detour it varies with the sizes
    return replace(c, batch=batch, axes=axes, x=x, y=y, workspace_limit=limit)


def scaled(seconds: float, factor: float) -> float:
    """The time for `factor` times the work."""
    return FIXED_SECONDS + max(seconds - FIXED_SECONDS, 0) * factor


def due_seconds(c: Correlation, typical: Correlation, seconds: float) -> float:
    """What c should take, if its typical problem takes so many seconds."""
    return scaled(seconds, c.outputs / typical.outputs)


def _is_usual(side: int) -> bool:
    """Whether it is small, or has at most three significant bits."""
    return side < LEAST_UNUSUAL or side // (side & -side) < 8
