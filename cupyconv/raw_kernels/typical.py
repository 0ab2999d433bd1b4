"""Rounds a problem's sizes, so that a stream of similar ones shares one search and its kernels."""

from __future__ import annotations

import math
from dataclasses import replace

from cupyconv.lowering import Axis, Correlation, View

LEAST_ROUNDED, LEAST_ROUNDED_BATCH = 192, 8


def typical_of(c: Correlation) -> Correlation | None:
    """The problem with its large sizes rounded to powers of two; None if it has none.

    Long strides keep only their alignment, which is all that the search asks of them.
    """

    def rounded(size: int, least: int) -> int:
        return size if size < least else 1 << round(math.log2(size))

    def stride(step: int) -> int:
        return step if abs(step) < LEAST_ROUNDED else LEAST_ROUNDED + math.gcd(step, 16)

    def view(v: View) -> View:
        return v._replace(outer=stride(v.outer), group=stride(v.group), channel=stride(v.channel))

    def axis(a: Axis) -> Axis:
        outputs = rounded(a.outputs, LEAST_ROUNDED)
        if a.outputs >= LEAST_ROUNDED:
            a = a._replace(inputs=outputs * a.stride // a.up + 1, outputs=outputs)
        return a._replace(x_stride=stride(a.x_stride), y_stride=stride(a.y_stride))

    small = c.batch < LEAST_ROUNDED_BATCH and max(a.outputs for a in c.axes) < LEAST_ROUNDED
    if small or c.folds:
        return None
    batch, axes = rounded(c.batch, LEAST_ROUNDED_BATCH), tuple(map(axis, c.axes))
    limit = 1 << c.workspace_limit.bit_length() >> 1  # after a detour it varies with the sizes
    return replace(c, batch=batch, axes=axes, x=view(c.x), y=view(c.y), workspace_limit=limit)
