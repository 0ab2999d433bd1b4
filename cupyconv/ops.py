"""The public calls. CuPy arrays run on their GPU, and NumPy arrays on SciPy."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, Unpack

from cupyconv import caches
from cupyconv.comparison import Comparison
from cupyconv.options import Options, Padding, PerAxis
from cupyconv.planner import execute
from cupyconv.plans import Plan


def conv(x: Any, w: Any, bias: Any = None, **options: Unpack[Options]) -> Any:
    """Correlate `x` (N, C, *n) with the filters `w` (F, C/groups, *k), giving (N, F, *o).

    >>> import numpy as np, cupyconv as cc
    >>> x, w = np.ones((2, 4, 16, 16, 16)), np.ones((8, 4, 3, 3, 3))
    >>> cc.conv(x, w, stride=2, padding=1).shape
    (2, 8, 8, 8, 8)

    `flip=True` gives true convolution. `bias` has one value for each filter.

    >>> cc.conv([[[1, 2, 3]]], [[[1, 10]]], padding="full", flip=True)
    array([[[ 1, 12, 23, 30]]])

    The options are `stride`, `dilation`, `padding`, `boundary`, `groups`, `unshared`, `flip`,
    `channels_last`, `algo`, `precision`, `workspace_limit`, and `out`, `alpha` and `beta`, which
    give `out = alpha * (result + bias) + beta * out`.
    """
    return execute("conv", x, w, bias, None, options)


def conv_grad_input(
    dy: Any, w: Any, x_shape: Sequence[SupportsIndex] | None = None, **options: Unpack[Options]
) -> Any:
    """The gradient of `conv(x, w, **options)` with respect to `x`, given the gradient `dy`.

    >>> import numpy as np, cupyconv as cc
    >>> dy, w = np.ones((2, 8, 8, 8)), np.ones((8, 4, 3, 3))
    >>> cc.conv_grad_input(dy, w, (2, 4, 16, 16), stride=2, padding=1).shape
    (2, 4, 16, 16)

    `x_shape` may be left out where only one is possible, or where `out` shows it. For complex data
    this is the adjoint, so `w` is conjugated.
    """
    return execute("conv_grad_input", dy, w, None, x_shape, options)


def conv_grad_weight(
    x: Any, dy: Any, w_shape: Sequence[SupportsIndex] | None = None, **options: Unpack[Options]
) -> Any:
    """The gradient of `conv(x, w, **options)` with respect to `w`, given the gradient `dy`.

    >>> import numpy as np, cupyconv as cc
    >>> x, dy = np.ones((2, 4, 16, 16)), np.ones((2, 8, 16, 16))
    >>> cc.conv_grad_weight(x, dy, padding=1).shape
    (8, 4, 3, 3)

    `w_shape` may be left out where only one is possible, or where `out` shows it. For complex data
    this is the adjoint, so `x` is conjugated.
    """
    return execute("conv_grad_weight", x, dy, None, w_shape, options)


def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    output_padding: PerAxis = 0,
    output_shape: Sequence[SupportsIndex] | None = None,
    **options: Unpack[Options],
) -> Any:
    """Transposed convolution of `x` (N, C, *m) with `w` (C, F/groups, *k), as in PyTorch.

    >>> import numpy as np, cupyconv as cc
    >>> x, w = np.ones((2, 8, 4, 4, 4)), np.ones((8, 3, 4, 4, 4))
    >>> cc.conv_transpose(x, w, stride=2, padding=1).shape
    (2, 3, 8, 8, 8)

    This is `conv_grad_input` plus a bias. Each size is the smallest that `conv` would map back to
    m, plus `output_padding`; with `padding="same"` it is m times the stride. `output_shape` gives
    the whole shape instead.
    """
    every_option = {**options, "output_padding": output_padding}
    return execute("conv_transpose", x, w, bias, output_shape, every_option)


def pool(
    x: Any,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    mode: str = "max",
    ceil_mode: bool = False,
    channels_last: bool = False,
    algo: str = "auto",
    out: Any = None,
) -> Any:
    """Reduce each window of `x` (N, C, *n) to one value. The stride defaults to the window.

    >>> import cupyconv as cc
    >>> cc.pool([[[1, 5, 2, 4, 3]]], 2)
    array([[[5, 4]]])
    >>> cc.pool([[[1.0, 5, 2, 4, 3]]], 2, mode="average_exc_pad", ceil_mode=True)
    array([[[3., 3., 3.]]])

    The modes are "max", "sum", "average_inc_pad" and "average_exc_pad". Padding never wins a
    maximum. With `ceil_mode`, the last window may overhang the input.
    """
    options = _pool_options(stride, padding, mode, ceil_mode, channels_last, algo, out)
    return execute("pool", x, None, None, window, options)


def pool_grad(
    x: Any,
    dy: Any,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    mode: str = "max",
    ceil_mode: bool = False,
    channels_last: bool = False,
    algo: str = "auto",
    out: Any = None,
) -> Any:
    """The gradient of `pool(x, window, ...)` with respect to `x`, given the gradient `dy`.

    >>> import cupyconv as cc
    >>> cc.pool_grad([[[1, 5, 4, 4, 3]]], [[[10, 20]]], 2)
    array([[[ 0, 10, 20,  0,  0]]])

    Of several equal maxima, the first in row-major order gets the gradient.
    """
    options = _pool_options(stride, padding, mode, ceil_mode, channels_last, algo, out)
    return execute("pool_grad", x, dy, None, window, options)


def _pool_options(*values: Any) -> dict[str, Any]:
    names = "stride", "padding", "mode", "ceil_mode", "channels_last", "algo", "out"
    return dict(zip(names, values, strict=True))


def plan(call: Callable[..., Any], /, *args: Any, tune: bool = False, **kwargs: Any) -> Plan:
    """Check a call and choose its method without running it. Print the plan, or call it.

    >>> import numpy as np, cupyconv as cc
    >>> x, w = np.ones((1, 2, 9, 9)), np.ones((4, 2, 3, 3))
    >>> p = cc.plan(cc.conv, x, w, stride=2)
    >>> p.shape == p(x, w).shape == (1, 4, 4, 4)
    True

    `tune=True` times the likeliest methods on these operands and keeps the fastest, which later
    tuned plans of the same call take at once. The last bits of the result may then differ from
    those of an ordinary call, and from one process to the next.
    """
    return Plan(*_unpack("plan", call, args, kwargs), tune)


def compare(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Run a call on every engine, and show each one's time, scratch and error against SciPy.

    >>> import numpy as np, cupyconv as cc
    >>> x, w = np.ones((1, 2, 9, 9)), np.ones((4, 2, 3, 3))
    >>> [(row.algo, row.error) for row in cc.compare(cc.conv, x, w, stride=2)]
    [('reference', 0.0)]

    `out` is left as it is.
    """
    return Comparison(*_unpack("compare", call, args, kwargs))


_signature = functools.cache(inspect.signature)


def _unpack(
    caller: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, Any, Any, Any, Any, dict[str, Any]]:
    """What `call` would pass to `execute`."""
    if call not in (conv, conv_grad_input, conv_grad_weight, conv_transpose, pool, pool_grad):
        raise TypeError(
            f"{caller} takes one of cupyconv's calls, such as cupyconv.conv, not {call!r}."
        )
    signature = _signature(call)
    named = signature.bind(*args, **kwargs).arguments
    named |= named.pop("options", {})
    first, *parameters = signature.parameters
    operands = named.pop(first), None if call is pool else named.pop(parameters[0])
    bias = named.pop("bias", None) if "bias" in parameters else None
    shapes = {"x_shape", "w_shape", "output_shape", "window"}.intersection(parameters)
    shape = named.pop(shapes.pop(), None) if shapes else None
    return call.__name__, *operands, bias, shape, named


def clear_caches() -> None:
    """Forget every remembered plan and kernel. Existing `Plan` objects keep working."""
    caches.clear()
