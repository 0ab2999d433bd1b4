"""Convolution and pooling by descriptor, always on cuDNN. NumPy arrays run on SciPy, as everywhere.

>>> import numpy as np
>>> from cupyconv import dnn
>>> descriptor = dnn.ConvDescriptor(stride=2, padding=1, flip=True)
>>> x, w = np.ones((2, 4, 16, 16, 16), "f4"), np.ones((8, 4, 3, 3, 3), "f4")
>>> y = np.zeros(descriptor.output_shape(x.shape, w.shape), "f4")
>>> dnn.conv(x, w, descriptor, out=y, alpha=0.5, beta=1) is y
True

Every call sets `out = alpha * result + beta * out`, and with `beta=0` does not read `out`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from cupyconv import options, runtime
from cupyconv.arrays import Array
from cupyconv.libraries import cudnn
from cupyconv.options import Padding, PerAxis
from cupyconv.planner import execute
from cupyconv.pool_problem import describe_pool
from cupyconv.problem import describe

Sizes: TypeAlias = Sequence[SupportsIndex]


def available() -> bool:
    """Whether there are both a GPU and cuDNN 9."""
    return not (runtime.missing_gpu() or cudnn.missing())


def version() -> int:
    """cuDNN's version, such as 91900 for 9.19.0. Without it, an error says how to install it."""
    if reason := cudnn.missing():
        raise RuntimeError(f"dnn.version {reason}.")
    return cudnn.version()


@dataclass(frozen=True)
class ConvDescriptor:
    """The geometry of a convolution. Each field is the option of `cupyconv.conv` with its name."""

    stride: PerAxis = 1
    padding: Padding = 0
    dilation: PerAxis = 1
    groups: SupportsIndex = 1
    flip: bool = False
    precision: str = "full"

    def __post_init__(self) -> None:
        options.check(vars(self), _freeze_fields(self))

    def output_shape(self, x_shape: Sizes, w_shape: Sizes) -> tuple[int, ...]:
        arrays = _described(x_shape), _described(w_shape), None, None
        return describe("conv", arrays, None, vars(self)).result.shape


@dataclass(frozen=True)
class PoolDescriptor:
    """The geometry of a pooling. Each field is the option of `cupyconv.pool` with its name."""

    window: PerAxis
    stride: PerAxis | None = None
    padding: Padding = 0
    mode: str = "max"

    def __post_init__(self) -> None:
        rank = _freeze_fields(self)
        options.check_pool(self.window, vars(self), rank)

    def output_shape(self, x_shape: Sizes) -> tuple[int, ...]:
        arrays = _described(x_shape), None, None, None
        return describe_pool("pool", arrays, self.window, vars(self)).result.shape


def conv(
    x: Any, w: Any, descriptor: ConvDescriptor, out: Any = None, alpha: float = 1, beta: float = 0
) -> Any:
    """Correlate `x` (N, C, *n) with `w` (F, C/groups, *k), or convolve if the descriptor flips."""
    keywords = _keywords(descriptor, ConvDescriptor, out, alpha, beta)
    return execute("conv", x, w, None, None, keywords)


def conv_grad_input(
    dy: Any,
    w: Any,
    descriptor: ConvDescriptor,
    out: Any = None,
    alpha: float = 1,
    beta: float = 0,
    *,
    x_shape: Sizes | None = None,
) -> Any:
    """The gradient for `x`. Where several shapes are possible, `out` or `x_shape` says which."""
    keywords = _keywords(descriptor, ConvDescriptor, out, alpha, beta)
    return execute("conv_grad_input", dy, w, None, x_shape, keywords)


def conv_grad_weight(
    x: Any,
    dy: Any,
    descriptor: ConvDescriptor,
    out: Any = None,
    alpha: float = 1,
    beta: float = 0,
    *,
    w_shape: Sizes | None = None,
) -> Any:
    """The gradient for `w`. Where several shapes are possible, `out` or `w_shape` says which."""
    keywords = _keywords(descriptor, ConvDescriptor, out, alpha, beta)
    return execute("conv_grad_weight", x, dy, None, w_shape, keywords)


def pool(
    x: Any, descriptor: PoolDescriptor, out: Any = None, alpha: float = 1, beta: float = 0
) -> Any:
    """Pool `x` (N, C, *n)."""
    keywords = _keywords(descriptor, PoolDescriptor, out, alpha, beta)
    return execute("pool", x, None, None, keywords.pop("window"), keywords)


def pool_grad(
    x: Any, dy: Any, descriptor: PoolDescriptor, out: Any = None, alpha: float = 1, beta: float = 0
) -> Any:
    """The gradient of `pool` for `x`."""
    keywords = _keywords(descriptor, PoolDescriptor, out, alpha, beta)
    return execute("pool_grad", x, dy, None, keywords.pop("window"), keywords)


def _keywords(descriptor: Any, kind: type, out: Any, alpha: float, beta: float) -> dict[str, Any]:
    if not isinstance(descriptor, kind):
        raise TypeError(f"descriptor must be a {kind.__name__}, not {type(descriptor).__name__}.")
    return {**vars(descriptor), "algo": "cudnn", "out": out, "alpha": alpha, "beta": beta}


def _freeze_fields(descriptor: Any) -> int:
    """Turn a descriptor's lists into tuples, and return the number of axes that they show."""
    fields = vars(descriptor)
    fields.update({name: options.freeze(value) for name, value in fields.items()})
    return next((len(value) for value in fields.values() if isinstance(value, tuple)), 1)


def _described(shape: Sizes) -> Array:
    sizes = tuple([options.integer("a shape", size, least=0) for size in options.freeze(shape)])
    return Array(sizes, (0,) * len(sizes), np.dtype(np.float32), None, 0)
