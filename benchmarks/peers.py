"""The PyTorch routes that a row is raced against. They share CuPy's memory and default stream."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import scipy.fft
import torch

from benchmarks import measure
from benchmarks.workloads import PoolRow, Row

NAMES = ("torch", "torch_relayout", "torch_no_cudnn", "torch_fft")


def fastest(
    row: Row | PoolRow, names: tuple[str, ...], arrays: tuple[Any, ...], wanted: Any
) -> tuple[str, float]:
    """The quickest of the named peers that can compute the row, and its seconds."""
    tensors = [_tensor(array) for array in arrays]
    truth = torch.from_dlpack(wanted)
    times = {}
    for name in names:
        work = (_pooling if isinstance(row, PoolRow) else _work)(name, row, *tensors)
        if work is not None:
            with _settings(name, row):
                # Loose on purpose: a peer has to compute the same thing, not keep our contract.
                if (work().double() - truth).norm() > 0.03 * truth.norm():
                    raise RuntimeError(f"{name} computes something else for {row}")
                times[name] = measure.seconds(row, work)
            torch.cuda.empty_cache()
    return min(times.items(), key=lambda item: item[1])


def _tensor(array: Any) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_dlpack(array.view("i2")).view(torch.bfloat16)
    return torch.from_dlpack(array)


@contextlib.contextmanager
def _settings(name: str, row: Row | PoolRow) -> Iterator[None]:
    tf32 = row.precision == "tf32"
    torch.backends.cuda.matmul.allow_tf32 = tf32
    limit = 0 if row.precision == "fp32" else 10  # 0 tries every cuDNN engine; 10 is the default
    with torch.backends.cudnn.flags(
        name != "torch_no_cudnn", benchmark=True, benchmark_limit=limit, allow_tf32=tf32
    ):
        yield


def _pooling(name: str, row: PoolRow, x: Any, dy: Any) -> Callable[[], torch.Tensor] | None:
    """The operators that autograd would call, without its cost on the host."""
    if name != "torch":
        return None
    geometry, shape = [row.window, row.stride, row.padding], x.shape
    if x.ndim == 3:  # as PyTorch itself does
        x, dy = x.unsqueeze(2), dy.unsqueeze(2)
        geometry = [(unit, *values) for unit, values in zip((1, 1, 0), geometry, strict=True)]
    rank = x.ndim - 2
    if row.mode == "max":
        operator, settings = f"max_pool{rank}d_with_indices", ([1] * rank, False)
    else:
        operator, settings = f"avg_pool{rank}d", (False, row.mode == "average_inc_pad", None)
    forward, backward = (
        getattr(torch.ops.aten, operator + end).default for end in ("", "_backward")
    )
    y_shape = row.y_shape

    def work() -> torch.Tensor:
        result = forward(x, *geometry, *settings)
        y, *indices = result if row.mode == "max" else [result]
        if row.direction == "forward":
            return y.view(y_shape)
        return backward(dy, x, *geometry, *settings, *indices).view(shape)

    return work


def _work(name: str, row: Row, x: Any, w: Any, dy: Any) -> Callable[[], torch.Tensor] | None:
    if name == "torch_fft":
        return (lambda: _by_fft(row, x, w, dy)) if {*row.stride, *row.dilation} == {1} else None
    if name != "torch_relayout":
        return _native(row, x, w, dy)
    if x.ndim == 3:
        return None
    orders = torch.contiguous_format, torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    given, other = orders if row.layout == "first" else orders[::-1]
    unknown = {"forward": dy, "grad_input": x, "grad_weight": w}[row.direction]
    stand_in = unknown.contiguous(memory_format=other)  # only its shape and order are used

    def relayout() -> torch.Tensor:
        moved = [
            stand_in if t is unknown else t.contiguous(memory_format=other) for t in (x, w, dy)
        ]
        return _native(row, *moved)().contiguous(memory_format=given)

    return relayout


def _native(row: Row, x: Any, w: Any, dy: Any) -> Callable[[], torch.Tensor]:
    geometry, groups = (row.stride, row.padding, row.dilation), row.groups
    if row.direction == "forward":
        conv = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")
        return lambda: conv(x, w, None, *geometry, groups)
    which = int(row.direction == "grad_weight")
    args = (
        dy,
        x,
        w,
        None,
        *geometry,
        False,
        [0] * (x.ndim - 2),
        groups,
        [which == 0, which == 1, False],
    )
    backward = torch.ops.aten.convolution_backward.default
    return lambda: backward(*args)[which]


def _by_fft(row: Row, x: Any, w: Any, dy: Any) -> torch.Tensor:
    padded = [n + 2 * p for n, p in zip(x.shape[2:], row.padding, strict=True)]
    # cuFFT's real transforms are much quicker at even sizes.
    sizes = [2 * scipy.fft.next_fast_len(-(-n // 2), real=True) for n in padded]

    def spectrum(t: torch.Tensor, group_axis: int, pad: bool = False) -> torch.Tensor:
        if pad and any(row.padding):
            t = torch.nn.functional.pad(t, [p for p in reversed(row.padding) for _ in range(2)])
        t = t if t.dtype == torch.float64 else t.float()
        return torch.fft.rfftn(t, sizes).unflatten(group_axis, (row.groups, -1))

    def product(rule: str, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if rule == "ngc,ngf->gfc" and 1 in (a.shape[2], b.shape[2]):
            return (a[:, :, None] * b[:, :, :, None]).sum(0)  # einsum is up to 60 times slower
        return torch.einsum(rule.replace(",", "...,").replace("->", "...->") + "...", a, b)

    if row.direction == "forward":
        like, starts = dy, [0] * len(sizes)
        total = product("ngc,gfc->ngf", spectrum(x, 1, True), spectrum(w, 0).conj()).flatten(1, 2)
    elif row.direction == "grad_input":
        like, starts = x, list(row.padding)
        total = product("ngf,gfc->ngc", spectrum(dy, 1), spectrum(w, 0)).flatten(1, 2)
    else:
        like, starts = w, [0] * len(sizes)
        total = product("ngc,ngf->gfc", spectrum(x, 1, True), spectrum(dy, 1).conj()).flatten(0, 1)
    crop = [slice(start, start + n) for start, n in zip(starts, like.shape[2:], strict=True)]
    return torch.empty_like(like).copy_(torch.fft.irfftn(total, sizes)[..., *crop])
