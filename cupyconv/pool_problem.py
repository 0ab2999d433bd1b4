"""Describes a pooling call as a frozen `PoolProblem`, after checking every shape and type in it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cupyconv import options as option_rules
from cupyconv.arrays import (
    Array,
    check_placement,
    explained,
    result_array,
    result_type,
    spatial_rank,
)
from cupyconv.options import Pairs, PoolSettings
from cupyconv.problem import axis_order
from cupyconv.shapes import AxisRule, axis_rules

POOLS = ("pool", "pool_grad")


@dataclass(frozen=True)
class PoolProblem:
    """Window j covers `window` cells from j * stride - before, cut to the input."""

    settings: PoolSettings
    padding: Pairs
    x: Array  # (N, C, *n)
    y: Array  # (N, C, *o): the result, or dy
    dx: Array | None  # the result of a gradient
    inputs: tuple[Array, ...]  # x and any dy, with the caller's order of axes
    result: Array  # likewise
    blends: bool  # alpha and beta may differ from 1 and 0

    input_names = ("x", "dy")

    @property
    def name(self) -> str:
        return "pool_grad" if self.dx else "pool"

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.result.dtype

    @property
    def summary(self) -> str:
        s = self.settings
        return (
            f"window={s.window} stride={s.stride} padding={self.padding} mode={s.mode!r} "
            f"ceil_mode={s.ceil_mode}"
        )


def describe_pool(
    name: str,
    arrays: tuple[Array, Array | None, Array | None, Array | None],
    window: Any,
    options: Mapping[str, Any],
    blends: bool = False,
) -> PoolProblem:
    """Check a call on (x, dy, None, out), and describe it."""
    x, dy, _, out = arrays
    options = {key: option_rules.freeze(value) for key, value in options.items()}
    layout = "(N, *n, C)" if options.get("channels_last") else "(N, C, *n)"
    with explained(name, {"x": x, "dy": dy, "out": out}, f"Data is read as {layout}."):
        check_placement([array for array in arrays if array])
        rank = spatial_rank("x", x)
        settings = option_rules.check_pool(option_rules.freeze(window), options, rank)
        return _describe(x, dy, out, settings, blends)


def _describe(
    x: Array, dy: Array | None, out: Array | None, settings: PoolSettings, blends: bool
) -> PoolProblem:
    inputs = (x, dy) if dy else (x,)
    mode = settings.mode
    dtype = result_type([array.dtype for array in inputs], sums=mode != "max" or bool(dy))
    if mode == "max" and x.dtype.kind == "c":
        raise TypeError("complex numbers have no maximum. Pool abs(x), or take an average.")
    if mode.startswith("average") and dtype.kind in "iu":
        raise TypeError(f"an average of {dtype} would be cut off. Cast to a float, or take 'sum'.")

    order = axis_order("x", settings)
    data = x.transposed(order)
    rules = axis_rules(settings.stride, [1] * len(settings.stride), settings.padding)
    axes = [_axis(settings, a, rule, data.shape[a + 2]) for a, rule in enumerate(rules)]
    padding, outputs = zip(*axes, strict=True)
    batch, channels = data.shape[:2]
    shape = (batch, *outputs, channels) if settings.channels_last else (batch, channels, *outputs)
    if dy and dy.shape != shape:
        raise ValueError(
            f"dy must have the shape that pool gives, {shape}. Pass the options of that call."
        )
    out = result_array(x.shape if dy else shape, dtype, out, data, order[1], settings.channels_last)
    y, dx = (dy or out).transposed(order), dy and out.transposed(order)
    return PoolProblem(settings, padding, data, y, dx, inputs, out, blends)


def _axis(settings: PoolSettings, axis: int, rule: AxisRule, n: int) -> tuple[tuple[int, int], int]:
    """The padding and the output size."""
    k = settings.window[axis]
    pads = rule.pads(n, k)
    if max(pads) >= k:
        raise ValueError(
            f"on spatial axis {axis} padding of {max(pads)} would fill a whole window of {k}. "
            "Keep the padding below the window."
        )
    outputs = rule.ceil_outputs(n, k) if settings.ceil_mode else rule.outputs(n, k)
    if n > 0 and outputs > 0:
        return pads, outputs
    if settings.may_be_empty:
        return pads, 0
    if n == 0:
        raise ValueError(f"spatial axis {axis} is empty, so a window would hold no cells.")
    raise ValueError(
        f"on spatial axis {axis} the window has {k} cells, but the padded input only "
        f"{n + sum(pads)}. Use a smaller window, more padding, or ceil_mode=True."
    )
