"""Describes a call as a frozen `Problem`, after checking every shape and type in it.

Whichever array a call computes, a problem speaks of the forward convolution `y = conv(x, w)`:
N samples, C channels and F filters in G groups; per axis n inputs, k taps and o outputs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from cupyconv import options as option_rules
from cupyconv.arrays import (
    Array,
    Shape,
    check_placement,
    explained,
    result_array,
    result_type,
    spatial_rank,
)
from cupyconv.options import Pairs, PoolSettings, Settings
from cupyconv.shapes import AxisRule, axis_rules

Role: TypeAlias = Literal["x", "w", "y"]


class Operation(NamedTuple):
    name: str
    parameters: tuple[str, str]
    roles: tuple[Role, Role, Role]  # of the two operands, then of the result


OPERATIONS = {
    operation.name: operation
    for operation in (
        Operation("conv", ("x", "w"), ("x", "w", "y")),
        Operation("conv_grad_input", ("dy", "w"), ("y", "w", "x")),
        Operation("conv_grad_weight", ("x", "dy"), ("x", "y", "w")),
        Operation("conv_transpose", ("x", "w"), ("y", "w", "x")),
    )
}


@dataclass(frozen=True)
class Problem:
    operation: Operation
    settings: Settings
    padding: Pairs
    x: Array  # (N, C, *n)
    w: Array  # (F, C/G, *k), followed by (*o) if unshared
    y: Array  # (N, F, *o)
    bias: Array | None
    inputs: tuple[Array, ...]  # the operands and any bias, with the caller's order of axes
    result: Array  # likewise
    dtype: np.dtype[Any]  # sets the type of the sums; only an adapter's result has another
    blends: bool  # alpha and beta may differ from 1 and 0

    @property
    def name(self) -> str:
        return self.operation.name

    @property
    def input_names(self) -> tuple[str, ...]:
        return (*self.operation.parameters, "bias")

    @property
    def summary(self) -> str:
        s = self.settings
        return (
            f"stride={s.stride} dilation={s.dilation} padding={self.padding} "
            f"boundary={s.boundary!r} groups={s.groups} flip={s.flip} precision={s.precision!r}"
        )

    @property
    def unknown(self) -> Role:
        return self.operation.roles[2]

    @property
    def rank(self) -> int:
        return len(self.padding)


def axis_order(role: Role, settings: Settings | PoolSettings) -> Shape:
    """The transposition that takes a caller's array to the order that `Problem` uses."""
    rank = len(settings.stride)
    unshared = role == "w" and isinstance(settings, Settings) and settings.unshared
    positions = range(1, rank + 1 if unshared else 1)
    rest = range(positions.stop, positions.stop + rank + 1)
    inner = (rest[-1], *rest[:-1]) if settings.channels_last else rest
    return (0, *inner, *positions)


def describe(
    name: str,
    arrays: tuple[Array, Array, Array | None, Array | None],
    shape: Any,
    options: Mapping[str, Any],
    blends: bool = False,
) -> Problem:
    """Check a call on (first operand, second operand, bias, out), and describe it.

    `shape` is the result's shape, where the call takes one.
    """
    operation = OPERATIONS[name]
    options = {key: option_rules.freeze(value) for key, value in options.items()}
    named = dict(zip((*operation.parameters, "bias", "out"), arrays, strict=True))
    last = options.get("channels_last")
    layout = "(N, *n, C) and (F, *k, C/groups)" if last else "(N, C, *n) and (F, C/groups, *k)"
    with explained(name, named, f"Data and filters are read as {layout}."):
        return _describe(operation, arrays, option_rules.freeze(shape), options, blends)


def _describe(
    operation: Operation,
    arrays: tuple[Array, Array, Array | None, Array | None],
    shape: Any,
    options: dict[str, Any],
    blends: bool,
) -> Problem:
    first, second, bias, out = arrays
    check_placement([array for array in arrays if array])
    rank = spatial_rank(operation.parameters[0], first)
    extra = None
    if operation.name == "conv_transpose":
        extra = option_rules.per_axis("output_padding", options.pop("output_padding", 0), rank, 0)
    settings = option_rules.check(options, rank)
    rules = axis_rules(settings.stride, settings.dilation, settings.padding)
    recipe = settings.recipe
    dtype = result_type([array.dtype for array in arrays[:3] if array], sums=recipe.dtype is None)
    dtype = dtype if recipe.dtype is None else recipe.dtype
    stored = dtype if recipe.result_dtype is None else recipe.result_dtype

    known: dict[Role, Array] = {}
    for parameter, role, array in zip(
        operation.parameters, operation.roles, (first, second), strict=False
    ):
        order = axis_order(role, settings)
        if len(array.shape) != len(order):
            raise ValueError(f"{parameter} has {len(array.shape)} axes, but needs {len(order)}.")
        known[role] = array.transposed(order)

    unknown = operation.roles[2]
    order = axis_order(unknown, settings)
    shapes = {role: array.shape for role, array in known.items()}
    if shape is None and out and unknown != "y" and len(out.shape) == len(order) and extra is None:
        shape = out.shape
    if unknown == "y":
        shapes["y"] = _output_shape(shapes["x"], shapes["w"], rules, settings)
    elif shape is not None:
        if extra is not None and any(extra):
            raise ValueError("give output_padding or output_shape, not both.")
        shapes[unknown] = _given_shape(shape, order)
    elif unknown == "x":
        shapes["x"] = _input_shape(shapes["y"], shapes["w"], rules, settings, extra)
    else:
        shapes["w"] = _filter_shape(shapes["x"], shapes["y"], rules, settings)

    inverse = sorted(range(len(order)), key=order.__getitem__)
    result_shape = tuple(shapes[unknown][axis] for axis in inverse)
    if unknown != "y":
        _check_gradient(operation, shapes, result_shape, rules, settings)
    if bias and bias.shape != shapes[unknown][1:2]:
        raise ValueError(f"bias needs one value per output channel: shape {shapes[unknown][1:2]}.")
    like = known[operation.roles[0]]
    out = result_array(result_shape, stored, out, like, order[1], settings.channels_last)
    known[unknown] = out.transposed(order)
    padding = tuple(map(AxisRule.pads, rules, shapes["x"][2:], shapes["w"][2:]))
    inputs = (first, second, bias) if bias else (first, second)
    x, w, y = known["x"], known["w"], known["y"]
    return Problem(operation, settings, padding, x, w, y, bias, inputs, out, dtype, blends)


def _output_shape(x: Shape, w: Shape, rules: list[AxisRule], settings: Settings) -> Shape:
    groups = settings.groups
    if w[0] % groups:
        raise ValueError(f"groups={groups} must divide the {w[0]} filters.")
    if x[1] != w[1] * groups:
        fits = w[1] and x[1] and x[1] % w[1] == 0 and w[0] % (x[1] // w[1]) == 0
        remedy = f"Pass groups={x[1] // w[1]}, or check" if fits else "Check"
        raise ValueError(
            f"the input has {x[1]} channels, but the filters with groups={groups} need "
            f"{w[1] * groups}. {remedy} the order of the axes."
        )
    outputs = []
    for axis, (rule, n, k) in enumerate(zip(rules, x[2:], w[2:], strict=False)):
        if k < 1:
            raise ValueError(f"the filter has no taps on spatial axis {axis}.")
        padded = n + sum(rule.pads(n, k))
        if padded < rule.extent(k):
            raise ValueError(
                f"on spatial axis {axis} the filter spans {rule.extent(k)} cells, but the padded "
                f"input has only {padded}. Add padding, or use a smaller filter or dilation."
            )
        if n == 0 and settings.boundary != "constant":
            raise ValueError(f"boundary={settings.boundary!r} cannot extend empty axis {axis}.")
        outputs.append(rule.outputs(n, k))
    if settings.unshared and w[2 + len(rules) :] != tuple(outputs):
        raise ValueError(
            f"unshared filters need one filter for each of the {tuple(outputs)} output positions, "
            f"not {w[2 + len(rules) :]}."
        )
    return (x[0], w[0], *outputs)


def _given_shape(shape: Any, order: Shape) -> Shape:
    if not isinstance(shape, tuple) or len(shape) != len(order):
        raise ValueError(f"the result's shape must be whole, with {len(order)} sizes, not {shape}.")
    return tuple(option_rules.integer("a shape", shape[axis], least=0) for axis in order)


def _input_shape(
    y: Shape, w: Shape, rules: list[AxisRule], settings: Settings, extra: Shape | None
) -> Shape:
    """The shape of x. `extra` is conv_transpose's output_padding, and None for a gradient."""
    choices = list(map(AxisRule.input_sizes, rules, y[2:], w[2:]))
    if extra is None:
        sizes = _only_sizes([range(max(c.start, 1), c.stop) for c in choices], "x_shape")
    else:
        if any(a >= stride for a, stride in zip(extra, settings.stride, strict=True)):
            raise ValueError(f"output_padding={extra} must be less than stride={settings.stride}.")
        if settings.padding == "same" and any(extra):
            raise ValueError("padding='same' gives size times stride. Use output_shape for less.")
        picks = [-1] * len(rules) if settings.padding == "same" else extra
        sizes = [choice[pick] for choice, pick in zip(choices, picks, strict=True)]
        if min(sizes) < 1:
            raise ValueError(f"the padding leaves an output of size {tuple(sizes)}. Use less.")
    return (y[0], w[1] * settings.groups, *sizes)


def _filter_shape(x: Shape, y: Shape, rules: list[AxisRule], settings: Settings) -> Shape:
    sizes = _only_sizes(list(map(AxisRule.filter_sizes, rules, x[2:], y[2:])), "w_shape")
    if x[1] % settings.groups:
        raise ValueError(f"groups={settings.groups} must divide the {x[1]} channels.")
    return (y[1], x[1] // settings.groups, *sizes, *(y[2:] if settings.unshared else ()))


def _only_sizes(choices: Sequence[range | None], parameter: str) -> list[int]:
    sizes = []
    for axis, choice in enumerate(choices):
        if choice is None or len(choice) > 1:
            raise ValueError(
                f"several sizes are possible on spatial axis {axis}. Pass {parameter}."
            )
        if not choice:
            raise ValueError(
                f"no {parameter} gives dy's size on spatial axis {axis}. "
                "Pass the options of the forward call."
            )
        sizes.append(choice[0])
    return sizes


def _check_gradient(
    operation: Operation,
    shapes: dict[Role, Shape],
    result_shape: Shape,
    rules: list[AxisRule],
    settings: Settings,
) -> None:
    """A shape is right exactly when the forward call maps it to the given one."""
    expected = _output_shape(shapes["x"], shapes["w"], rules, settings)
    given = operation.parameters[operation.roles.index("y")]
    if expected[1] != shapes["y"][1]:
        raise ValueError(
            f"{given} has {shapes['y'][1]} channels, but the first axis of the filters has "
            f"{expected[1]}. Filters keep the layout of the forward call."
        )
    if expected != shapes["y"]:
        raise ValueError(
            f"a result of shape {result_shape} is impossible: the forward call would give "
            f"{expected[0]} samples of size {expected[2:]}, which is not {given}'s. "
            "Pass the shape and the options of the forward call."
        )
