"""The engine for NumPy arrays, and the yardstick for all others: scipy.signal, in 64 bits.

It shares nothing with lowering.py. Stride and dilation are taken apart into dense correlations on
sub-lattices, because an inserted zero would carry a NaN to outputs that it does not belong to.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cupyconv.options import Order
from cupyconv.problem import Problem, axis_order

Index: TypeAlias = tuple[Any, ...]
_pad: Callable[..., NDArray[Any]] = np.pad  # its stubs take only literal modes


def compute(
    problem: Problem,
    first: NDArray[Any],
    second: NDArray[Any],
    bias: NDArray[Any] | None,
    out: NDArray[Any],
    alpha: complex,
    beta: complex,
) -> None:
    """Set `out` to `alpha * (result + bias) + beta * out`."""
    wide = wide_type(problem.dtype)
    arrays = {
        role: array.transpose(axis_order(role, problem.settings))
        for role, array in zip(problem.operation.roles, (first, second, out), strict=True)
    }
    target = arrays[problem.unknown]
    x, w, y = (
        np.zeros(target.shape, wide) if role == problem.unknown else arrays[role].astype(wide)
        for role in ("x", "w", "y")
    )
    with np.errstate(invalid="ignore", over="ignore"):
        if problem.settings.recipe.order:
            target[...] = _as_ndimage(problem, x, w, out.dtype)
            return
        if x.size and w.size and y.size:
            _accumulate(problem, x, w, y)
        result = {"x": x, "w": w, "y": y}[problem.unknown]
        if bias is not None:
            result += bias.astype(wide).reshape(-1, *[1] * problem.rank)
        blend(result, target, alpha, beta)


def wide_type(dtype: np.dtype[Any]) -> Any:
    """The type that sums run in. Unsigned integers wrap exactly as signed ones do."""
    return np.uint64 if dtype.kind in "iu" else np.complex128 if dtype.kind == "c" else np.float64


def blend(result: NDArray[Any], out: NDArray[Any], alpha: complex, beta: complex) -> None:
    """Set `out` to `alpha * result + beta * out`, using up `result`."""
    if result.dtype.kind in "iu":
        alpha, beta = int(alpha.real) % 2**64, int(beta.real) % 2**64
    if alpha != 1:
        result *= alpha
    if beta != 0:
        result += beta * out.astype(result.dtype)
    out[...] = result


def _correlands(
    problem: Problem, x: NDArray[Any], w: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The padded x, and the filters that correlate it."""
    settings, recipe = problem.settings, problem.settings.recipe
    if settings.flip:
        w = np.flip(w, tuple(range(2, 2 + problem.rank)))
    fill = {"constant_values": np.array(recipe.fill).astype(x.dtype)} if recipe.fill else {}
    padded = _pad(x, ((0, 0), (0, 0), *problem.padding), settings.boundary, **fill)
    return padded, w.conj() if recipe.conjugate else w


def _as_ndimage(problem: Problem, x: NDArray[Any], w: NDArray[Any], dtype: np.dtype[Any]) -> Any:
    """One image and one filter, rounded and cast as scipy.ndimage does."""
    import scipy.ndimage

    padded, w = _correlands(problem, x, w)
    if problem.settings.recipe.order == Order.NDIMAGE:
        whole = scipy.ndimage.correlate(padded, w, dtype, "constant")
    else:
        whole = scipy.ndimage.correlate1d(padded, w.ravel(), np.argmax(w.shape), dtype, "constant")
    return whole[tuple(slice(k // 2, k // 2 + n) for k, n in zip(w.shape, x.shape, strict=True))]


def _accumulate(problem: Problem, x: NDArray[Any], w: NDArray[Any], y: NDArray[Any]) -> None:
    """Add to whichever of the three arrays is the unknown."""
    settings = problem.settings
    padded, w = _correlands(problem, x, w)
    groups = [np.split(a, settings.groups, axis) for a, axis in ((padded, 1), (w, 0), (y, 1))]
    add = {"y": _add_output, "x": _add_input_gradient, "w": _add_weight_gradient}[problem.unknown]
    allow_fft = settings.algo == "auto" and "fft" in settings.recipe.engines
    for x_part, w_part, y_part in _dense_parts(problem):
        for x_group, w_group, y_group in zip(*groups, strict=True):
            add(x_group[x_part], w_group[w_part], y_group[y_part], allow_fft)
    if problem.unknown == "x":
        x[...] = _unpad(padded, problem)


def _dense_parts(problem: Problem) -> Iterator[tuple[Index, Index, Index]]:
    """Indices into the padded x, w and y, each a correlation with no stride and no dilation.

    Outputs r, r + d, ... and taps a, a + s, ... meet the inputs r * s + a * d, every s * d cells.
    An unshared filter serves a single output.
    """
    settings, per_axis = problem.settings, []
    sizes = zip(
        problem.y.shape[2:], problem.w.shape[2:], settings.stride, settings.dilation, strict=False
    )
    for o, k, s, d in sizes:
        parts = []
        output_step, tap_step = (o, 1) if settings.unshared else (d, s)
        for r, a in itertools.product(range(min(output_step, o)), range(min(tap_step, k))):
            cells = len(range(r, o, output_step)) + len(range(a, k, tap_step)) - 1
            start, step = r * s + a * d, tap_step * d
            reached = slice(start, start + (cells - 1) * step + 1, step)
            parts.append((reached, slice(a, k, tap_step), slice(r, o, output_step)))
        per_axis.append(parts)
    for combination in itertools.product(*per_axis):
        inputs, taps, outputs = zip(*combination, strict=True)
        position = [output.start for output in outputs] if settings.unshared else []
        yield (..., *inputs), (..., *taps, *position), (..., *outputs)


def _add_output(x: NDArray[Any], w: NDArray[Any], y: NDArray[Any], allow_fft: bool) -> None:
    for f in range(len(w)):
        y[:, f : f + 1] += _correlate(x, w[f : f + 1], allow_fft)


def _add_input_gradient(
    dx: NDArray[Any], w: NDArray[Any], dy: NDArray[Any], allow_fft: bool
) -> None:
    dy = np.pad(dy, [(0, 0), (0, 0), *[(k - 1, k - 1) for k in w.shape[2:]]])
    _add_output(dy, np.flip(w, tuple(range(2, w.ndim))).swapaxes(0, 1).conj(), dx, allow_fft)


def _add_weight_gradient(
    x: NDArray[Any], dw: NDArray[Any], dy: NDArray[Any], allow_fft: bool
) -> None:
    _add_output(x.swapaxes(0, 1).conj(), dy.swapaxes(0, 1), dw.swapaxes(0, 1), allow_fft)


def _correlate(data: NDArray[Any], weights: NDArray[Any], allow_fft: bool) -> NDArray[Any]:
    """The 'valid' correlation, without conjugation."""
    import scipy.signal  # takes a second, which a program that only uses the GPU need not pay

    weights = np.flip(weights)
    method = "direct"
    # FFT would round integers, spread NaN, and overflow where the plain sum does not.
    if allow_fft and data.dtype.kind in "fc" and all(abs(a).max() < 1e100 for a in (data, weights)):
        method = scipy.signal.choose_conv_method(data, weights, mode="valid")
    result: NDArray[Any] = scipy.signal.convolve(data, weights, mode="valid", method=method)
    return result


def _unpad(gradient: NDArray[Any], problem: Problem) -> NDArray[Any]:
    """The adjoint of numpy.pad: add each padding cell to the cell that it copied."""
    for axis, (n, (before, after)) in enumerate(
        zip(problem.x.shape[2:], problem.padding, strict=True), 2
    ):
        gradient = gradient.swapaxes(0, axis)
        inner = gradient[before : before + n]
        if problem.settings.boundary != "constant":
            source = _pad(np.arange(n), (before, after), problem.settings.boundary)
            for cell in (*range(before), *range(before + n, len(source))):
                inner[source[cell]] += gradient[cell]
        gradient = inner.swapaxes(0, axis)
    return gradient
