"""The convolutions of `torch.nn.functional`, with its parameters, plus `precision`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from cupyconv import options
from cupyconv.options import Pairs
from cupyconv.shapes import AxisRule, axis_rules
from cupyconv.torch import operators

Sizes: TypeAlias = int | Sequence[int]


def _convolution(rank: int) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        boundary: str = "constant",
        precision: str = "full",
    ) -> Tensor:
        x, weight, bias = _operands(rank, input, weight, bias)
        pads = (
            options.choice("padding", padding, options.PADDINGS)
            if isinstance(padding, str)
            else _pairs(padding, rank)
        )
        rules = _rules(rank, stride, pads, dilation)
        axes = zip(rules, x.shape[2:], weight.shape[2:], strict=True)
        shape = [x.shape[0], weight.shape[0], *[rule.outputs(n, k) for rule, n, k in axes]]
        settings = operators.packed(
            _axes(rules, x.shape, weight.shape), groups, boundary, precision
        )
        y = operators.conv(x, weight, bias, _sane(shape), settings)
        return y if input.ndim == y.ndim else y.squeeze(0)

    return _named(function, f"conv{rank}d", "`boundary` and `precision` are")


def _transposed_convolution(rank: int) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
        *,
        precision: str = "full",
    ) -> Tensor:
        x, weight, bias = _operands(rank, input, weight, bias)
        rules = _rules(rank, stride, _pairs(padding, rank), dilation)
        extra = _per_axis("output_padding", output_padding, rank, 0)
        shape, zeros = [x.shape[0], weight.shape[1] * groups], [0, 0]
        for rule, m, k, more in zip(rules, x.shape[2:], weight.shape[2:], extra, strict=True):
            if more >= max(rule.stride, rule.dilation):
                raise ValueError(f"output_padding={extra} must be less than stride or dilation.")
            shape.append(rule.least_inputs(m, k) + more)
            zeros = [0, more // rule.stride, *zeros]
        # A result that is longer by a whole stride belongs to a longer input.
        x = torch.nn.functional.pad(x, zeros) if any(zeros) else x
        settings = operators.packed(
            _axes(rules, shape, weight.shape), groups, "constant", precision
        )
        # Ours is the adjoint, and PyTorch's does not conjugate.
        y = operators.grad_input(x, weight.conj(), bias, _sane(shape), settings)
        return y if input.ndim == y.ndim else y.squeeze(0)

    return _named(function, f"conv_transpose{rank}d", "`precision` is")


def _named(function: Callable[..., Tensor], name: str, added: str) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`torch.nn.functional.{name}`. {added} as for `cupyconv.conv`."
    return function


def _operands(rank: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Any]:
    """Checked, with a batch axis, and in the type that autocast gives a convolution."""
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)):
        raise TypeError("input and weight must be tensors. For arrays, call cupyconv.conv.")
    if x.ndim not in (rank + 1, rank + 2) or weight.ndim != rank + 2:
        raise ValueError(
            f"a {rank}-D convolution takes a weight of {rank + 2} axes, and an input of as many "
            f"or one fewer, not shapes {tuple(weight.shape)} and {tuple(x.shape)}."
        )
    tensors = [x.unsqueeze(0) if x.ndim < weight.ndim else x, weight, bias]
    kind = x.device.type
    casts = kind != "meta" and torch.is_autocast_enabled(kind)
    for index, tensor in enumerate(tensors):
        if tensor is None:
            continue
        if tensor.device != x.device:
            raise ValueError(
                f"the tensors are on {x.device} and {tensor.device}. Move them to one."
            )
        if casts and tensor.is_floating_point() and tensor.dtype != torch.float64:
            tensors[index] = tensor = tensor.to(torch.get_autocast_dtype(kind))
        operators.refuse_tangent(tensor)
    types = [tensor.dtype for tensor in tensors if tensor is not None]
    if len(set(types)) > 1 or types[0] not in operators.DTYPES:
        raise TypeError(f"input, weight and bias must have one numeric type, not {types}.")
    return tensors


def _rules(rank: int, stride: Sizes, pads: Pairs | str, dilation: Sizes) -> list[AxisRule]:
    return axis_rules(
        _per_axis("stride", stride, rank, 1), _per_axis("dilation", dilation, rank, 1), pads
    )


def _pairs(padding: Sizes, rank: int) -> Pairs:
    return tuple([(p, p) for p in _per_axis("padding", padding, rank, 0)])


def _per_axis(name: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
    """PyTorch also repeats a sequence of one."""
    if isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0:
        value = value[0] if len(value) == 1 else tuple(value)
    return options.per_axis(name, value, rank, least)


def _axes(rules: list[AxisRule], x: Sequence[int], w: Sequence[int]) -> list[tuple[int, ...]]:
    sizes = zip(rules, x[2:], w[2:], strict=True)
    return [(rule.stride, rule.dilation, *rule.pads(n, k)) for rule, n, k in sizes]


def _sane(shape: list[int]) -> list[int]:
    """One that can be allocated, so that the call gets as far as saying what is wrong."""
    return [size if size > 0 else 0 for size in shape]


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, (1, 2, 3))
