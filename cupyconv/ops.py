"""The public calls. CuPy arrays run on their GPU, and NumPy arrays on SciPy."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, Unpack

from cupyconv import planner, runtime
from cupyconv.options import Options, PerAxis
from cupyconv.planner import Plan, execute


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


def plan(call: Callable[..., Any], /, *args: Any, tune: bool = False, **kwargs: Any) -> Plan:
    """Check a call and choose its method without running it. Print the plan, or call it.

    >>> import numpy as np, cupyconv as cc
    >>> x, w = np.ones((1, 2, 9, 9)), np.ones((4, 2, 3, 3))
    >>> p = cc.plan(cc.conv, x, w, stride=2)
    >>> p.shape == p(x, w).shape == (1, 4, 4, 4)
    True

    `tune=True` times the likeliest methods on these operands and keeps the fastest. The last bits
    of the result may then differ from one plan to the next.
    """
    if call not in (conv, conv_grad_input, conv_grad_weight, conv_transpose):
        raise TypeError(f"plan takes one of cupyconv's calls, such as cupyconv.conv, not {call!r}.")
    named = inspect.signature(call).bind(*args, **kwargs).arguments
    options = named.pop("options", {})
    if "output_padding" in named:
        options["output_padding"] = named.pop("output_padding")
    bias = named.pop("bias", None)
    first, second, *shape = named.values()
    return Plan(call.__name__, first, second, bias, shape[0] if shape else None, options, tune)


def clear_caches() -> None:
    """Forget every remembered plan and kernel. Existing `Plan` objects keep working."""
    planner.forget()
    runtime.load.cache_clear()
