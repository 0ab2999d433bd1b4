"""Describes a call as a frozen `Problem`, after checking every shape and type in it.

Whichever array a call computes, a problem speaks of the forward convolution `y = conv(x, w)`:
N samples, C channels and F filters in G groups; per axis n inputs, k taps and o outputs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from cupyconv import options as option_rules
from cupyconv.options import Pairs, Settings
from cupyconv.shapes import AxisRule

MAX_RANK = 8
MAX_ELEMENTS = 2**44  # far beyond any memory, and keeps every offset within 64 bits

Shape: TypeAlias = tuple[int, ...]
Role: TypeAlias = Literal["x", "w", "y"]


class Array(NamedTuple):
    """All that planning may know about an array."""

    shape: Shape
    strides: Shape  # in bytes
    dtype: np.dtype[Any]
    device: int | None  # None on the host
    misalignment: int  # the address, modulo 16

    def transposed(self, order: Sequence[int]) -> Array:
        shape = tuple([self.shape[axis] for axis in order])
        return Array(shape, tuple([self.strides[axis] for axis in order]), *self[2:])

    @property
    def channels_are_fastest(self) -> bool:
        """Whether an (N, C, *n) array is beyond doubt channels-last in memory."""
        cells = zip(self.shape[2:], self.strides[2:], strict=True)
        spatial = [abs(stride) for size, stride in cells if size > 1 and stride]
        return self.shape[1] > 1 and 0 < abs(self.strides[1]) < min(spatial, default=0)

    @property
    def span(self) -> tuple[int, int]:
        """The bytes that the array lies within, counted from its first element."""
        if 0 in self.shape:
            return 0, 0
        reach = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(r, 0) for r in reach), sum(max(r, 0) for r in reach) + self.dtype.itemsize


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
    inputs: tuple[
        Array, ...
    ]  # the two operands and any bias, with their axes as the caller has them
    result: Array  # likewise

    @property
    def unknown(self) -> Role:
        return self.operation.roles[2]

    @property
    def rank(self) -> int:
        return len(self.padding)


def axis_order(role: Role, settings: Settings) -> Shape:
    """The transposition that takes a caller's array to the order that `Problem` uses."""
    rank = len(settings.stride)
    positions = range(1, rank + 1 if role == "w" and settings.unshared else 1)
    rest = range(positions.stop, positions.stop + rank + 1)
    inner = (rest[-1], *rest[:-1]) if settings.channels_last else rest
    return (0, *inner, *positions)


def describe(
    name: str,
    arrays: tuple[Array, Array, Array | None, Array | None],
    shape: Any,
    options: Mapping[str, Any],
) -> Problem:
    """Check a call on (first operand, second operand, bias, out), and describe it.

    `shape` is the result's shape, where the call takes one.
    """
    operation = OPERATIONS[name]
    options = {key: option_rules.freeze(value) for key, value in options.items()}
    try:
        return _describe(operation, arrays, option_rules.freeze(shape), options)
    except (TypeError, ValueError) as error:
        names = (*operation.parameters, "bias", "out")
        lines = [f"{name}: {error}"]
        lines += [f"  {n}: {a.shape} {a.dtype}" for n, a in zip(names, arrays, strict=True) if a]
        last = options.get("channels_last")
        layout = "(N, *n, C) and (F, *k, C/groups)" if last else "(N, C, *n) and (F, C/groups, *k)"
        lines.append(f"  Data and filters are read as {layout}.")
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind("\n".join(lines)) from None


def _describe(
    operation: Operation,
    arrays: tuple[Array, Array, Array | None, Array | None],
    shape: Any,
    options: dict[str, Any],
) -> Problem:
    first, second, bias, out = arrays
    _check_placement([array for array in arrays if array])
    dtype = _result_type([array.dtype for array in arrays[:3] if array])
    rank = len(first.shape) - 2
    if not 1 <= rank <= MAX_RANK:
        raise ValueError(
            f"{operation.parameters[0]} needs a batch axis, a channel axis and 1 to {MAX_RANK} "
            "spatial axes. One plain image or volume is a[None, None]."
        )
    extra = None
    if operation.name == "conv_transpose":
        extra = option_rules.per_axis("output_padding", options.pop("output_padding", 0), rank, 0)
    settings = option_rules.check(options, rank)
    paddings = [settings.padding] * rank if isinstance(settings.padding, str) else settings.padding
    rules = list(map(AxisRule, settings.stride, settings.dilation, paddings))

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
    if math.prod(filter(None, result_shape)) > MAX_ELEMENTS:
        raise ValueError(f"the result would be {result_shape}, past the limit of 2**44 elements.")
    if bias and bias.shape != shapes[unknown][1:2]:
        raise ValueError(f"bias needs one value per output channel: shape {shapes[unknown][1:2]}.")
    if out:
        _check_out(out, result_shape, dtype)
    else:
        strides = _result_strides(result_shape, dtype, known[operation.roles[0]], order, settings)
        out = Array(result_shape, strides, dtype, first.device, 0)
    known[unknown] = out.transposed(order)
    padding = tuple(map(AxisRule.pads, rules, shapes["x"][2:], shapes["w"][2:]))
    inputs = (first, second, bias) if bias else (first, second)
    return Problem(
        operation, settings, padding, known["x"], known["w"], known["y"], bias, inputs, out
    )


def _check_placement(arrays: list[Array]) -> None:
    devices = {array.device for array in arrays}
    if devices == {None}:
        return
    if None in devices:
        raise TypeError("NumPy and CuPy arrays are mixed. Move all with cupy.asarray or asnumpy.")
    if len(devices) > 1:
        raise ValueError(f"the arrays are on different GPUs: {devices}. Move them to one.")
    for array in arrays:
        if math.gcd(array.misalignment, *array.strides) % array.dtype.itemsize:
            raise ValueError("an array's elements are not aligned to their size. Pass a copy.")


def _result_type(dtypes: list[np.dtype[Any]]) -> np.dtype[Any]:
    for dtype in dtypes:
        if dtype.char not in "?bBhHiIlLqQefdFD" and dtype.name != "bfloat16":
            raise TypeError(f"{dtype} is not supported. Use an integer, float or complex type.")
    try:
        result = np.result_type(*dtypes)
    except TypeError:
        raise TypeError("the arrays have no common type. Cast one of them.") from None
    if result.kind == "b":
        raise TypeError("sums of bool are not defined. Cast an operand to an integer or a float.")
    return result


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


def _check_out(out: Array, shape: Shape, dtype: np.dtype[Any]) -> None:
    if out.shape != shape:
        raise ValueError(f"out must have the result's shape, {shape}.")
    if out.dtype != dtype:
        raise TypeError(f"out must have the result's type, {dtype}. Cast it, or the operands.")
    reach = dtype.itemsize
    for stride, size in sorted(zip(map(abs, out.strides), shape, strict=True)):
        if size > 1 and stride < reach and 0 not in shape:
            raise ValueError("out's elements overlap one another. Pass an array, not a broadcast.")
        reach += (size - 1) * stride


def _result_strides(
    shape: Shape, dtype: np.dtype[Any], first: Array, order: Shape, settings: Settings
) -> Shape:
    """Dense strides in the memory order of the first operand; in doubt, in the shape's own."""
    axes = list(range(len(shape)))
    channel = order[1]
    if settings.channels_last:
        clear = first.shape[1] > 1 and math.prod(first.shape[2:]) > 1 and all(first.strides[1:])
        if clear and not first.channels_are_fastest:
            axes.insert(channel - len(settings.stride), axes.pop())
    elif first.channels_are_fastest:
        axes.append(axes.pop(channel))
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in reversed(axes):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)
