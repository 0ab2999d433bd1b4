"""The three passes as `torch.library` operators. The derivatives of each are the other two.

All take (first, second, bias, shape, settings). `shape` is the result's. The settings are `packed`
into one list, because PyTorch's own time for a call grows with the square of its arguments.
"""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from cupyconv import runtime
from cupyconv.caches import cached
from cupyconv.options import BOUNDARIES, PRECISIONS, choice, integer
from cupyconv.planner import execute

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
    with _beside(first):
        a, b, offsets, out = map(_array, (first, second, bias, result))
        execute(name, a, b, offsets, tuple(shape), dict(_unpacked(*settings), out=out))
    return result


def _beside(tensor: Tensor) -> AbstractContextManager[None]:
    """On the tensor's GPU, if it has one, with PyTorch's stream and allocator."""
    if not tensor.is_cuda:
        return nullcontext()
    device = tensor.get_device()
    return runtime.as_guest(device, torch.cuda.current_stream(device), _allocate)


def _array(tensor: Tensor | None) -> Any:
    """A CuPy or NumPy array on the same memory."""
    if tensor is None:
        return None
    dtype = DTYPES[tensor.dtype]
    if not tensor.is_cuda:
        plain = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
        return plain.detach().numpy().view(dtype)
    strides = [step * dtype.itemsize for step in tensor.stride()]
    return runtime.view(_memory(tensor), tensor.shape, dtype, strides)


def _memory(tensor: Tensor) -> Any:
    size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
    return runtime.borrowed(
        tensor, tensor.data_ptr(), size * bool(tensor.numel()), tensor.get_device()
    )


def _allocate(size: int) -> Any:
    """Scratch comes from PyTorch's pool, which would otherwise compete with CuPy's."""
    return _memory(torch.empty(size, dtype=torch.uint8, device="cuda"))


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
