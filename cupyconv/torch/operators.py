"""The three passes as `torch.library` operators. The derivatives of each are the other two.

All take (first, second, bias, shape, settings). `shape` is the result's. The settings are `packed`
into one list, because PyTorch's own time for a call grows with the square of its arguments.
"""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from cupyconv import runtime
from cupyconv.arrays import Array
from cupyconv.caches import cached
from cupyconv.options import BOUNDARIES, PRECISIONS, choice, integer
from cupyconv.planner import choose, execute
from cupyconv.program import Program

SCHEMA = "(Tensor first, Tensor second, Tensor? bias, SymInt[] shape, SymInt[] settings) -> Tensor"
DTYPES = {
    getattr(torch, dtype.name): dtype
    for dtype in map(np.dtype, [ml_dtypes.bfloat16, *"efdFDBbhiq"])
}
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

_library = torch.library.Library("cupyconv", "DEF")


def packed(axes: list[tuple[int, ...]], groups: int, boundary: str, precision: str) -> list[int]:
    """Each axis has its stride, its dilation, and its padding before and after."""
    return [
        integer("groups", groups, least=1),
        BOUNDARIES.index(choice("boundary", boundary, BOUNDARIES)),
        PRECISIONS.index(choice("precision", precision, PRECISIONS)),
        *[number for axis in axes for number in axis],
    ]


@cached(512)
def _unpacked(groups: int, boundary: int, precision: int, *axes: int) -> dict[str, Any]:
    return {
        "stride": axes[::4],
        "dilation": axes[1::4],
        "padding": tuple(zip(axes[2::4], axes[3::4], strict=True)),
        "groups": groups,
        "boundary": BOUNDARIES[boundary],
        "precision": PRECISIONS[precision],
    }


def _result(
    first: Tensor, second: Tensor, bias: Tensor | None, shape: list[int], *_: Any
) -> Tensor:
    """As in PyTorch, it is channels-last if either operand is."""
    order = CHANNELS_LAST.get(first.ndim)
    last = order and any(
        not t.is_contiguous() and t.is_contiguous(memory_format=order) for t in (first, second)
    )
    order = order if last else torch.contiguous_format
    return torch.empty(shape, dtype=first.dtype, device=first.device, memory_format=order)


def _compute(
    name: str,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    shape: list[int],
    settings: list[int],
) -> Tensor:
    result = _result(first, second, bias, shape)
    tensors = first, second, bias, result
    if not first.is_cuda:
        a, b, offsets, out = (t if t is None else _array(t) for t in tensors)
        execute(name, a, b, offsets, tuple(shape), dict(_unpacked(*settings), out=out))
        return result
    # Kernels take mere addresses, and making CuPy's views would take longer than the launches.
    program = _program(name, tuple(settings), *[t if t is None else _layout(t) for t in tensors])
    a, b, offsets, out = (t if t is None else t.data_ptr() for t in tensors)
    device = first.get_device()
    with runtime.as_guest(device, torch.cuda.current_stream(device), _allocate):
        program.run(a, b, offsets, out, 1, 0)
    return result


def _array(tensor: Tensor) -> Any:
    """A NumPy array on the same memory."""
    plain = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
    return plain.detach().numpy().view(DTYPES[tensor.dtype])


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), tensor.data_ptr() & 15


@cached(2048)
def _program(name: str, settings: tuple[int, ...], *layouts: Any) -> Program:
    def signature(shape: Any, steps: Any, dtype: Any, device: int, misalignment: int) -> Array:
        strides = tuple([step * dtype.itemsize for step in steps])
        return Array(
            tuple(shape), strides, DTYPES[dtype], None if device < 0 else device, misalignment
        )

    runtime.import_cupy()
    *inputs, result = [layout and signature(*layout) for layout in layouts]
    return choose((name, result.shape, False, *inputs, result), **_unpacked(*settings))


def _allocate(size: int) -> Any:
    """Scratch comes from PyTorch's pool, which would otherwise compete with CuPy's."""
    tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
    return runtime.borrowed(tensor, tensor.data_ptr(), size, tensor.get_device())


def refuse_tangent(tensor: Tensor) -> None:
    """A custom operator would drop it without a word."""
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError("cupyconv.torch has no forward-mode derivatives.")


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    first, second, _, _, ctx.settings = inputs
    ctx.shapes = first.shape, second.shape
    # Each operand is needed only for the other's gradient.
    ctx.save_for_backward(
        first if second.requires_grad else None, second if first.requires_grad else None
    )


def _differentiate(name: str, ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    refuse_tangent(gradient)
    first, second = ctx.saved_tensors
    passes = {
        "conv": [(grad_input, gradient, second), (grad_weight, first, gradient)],
        "conv_transpose": [(conv, gradient, second), (grad_weight, gradient, first)],
        "conv_grad_weight": [(grad_input, second, gradient), (conv, first, gradient)],
    }[name]
    results = [
        operator(a, b, None, shape, ctx.settings) if needed else None
        for (operator, a, b), shape, needed in zip(
            passes, ctx.shapes, ctx.needs_input_grad, strict=False
        )
    ]
    bias = gradient.sum([0, *range(2, gradient.ndim)]) if ctx.needs_input_grad[2] else None
    return *results, bias, None, None


def _define(name: str) -> Any:
    _library.define(name + SCHEMA, tags=torch.Tag.pt2_compliant_tag)
    for key in ("CUDA", "CPU"):
        _library.impl(name, functools.partial(_compute, name), key)
    operator = getattr(torch.ops.cupyconv, name).default
    torch.library.register_fake(operator, _result, lib=_library)
    backward = functools.partial(_differentiate, name)
    torch.library.register_autograd(operator, backward, setup_context=_remember, lib=_library)
    return operator


# The transposed convolution is the input gradient, with a bias.
conv, grad_input, grad_weight = map(_define, ("conv", "conv_transpose", "conv_grad_weight"))
