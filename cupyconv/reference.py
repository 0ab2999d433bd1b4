"""The engine for NumPy arrays, and the yardstick for all others: scipy.signal, in 64 bits.

It shares nothing with lowering.py. Stride and dilation are taken apart into dense correlations on
sub-lattices, because an inserted zero would carry a NaN to outputs that it does not belong to.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cupyconv.options import Order
from cupyconv.problem import Problem, axis_order


class _Axis(NamedTuple):
    """A spatial axis, taken apart into correlations with no stride and no dilation."""

    sources: NDArray[Any]  # the cells of x that the parts read, one part after another
    parts: list[tuple[slice, slice, slice]]  # of those cells, of the taps and of the outputs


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
    problem: Problem, x: NDArray[Any], w: NDArray[Any], axes: list[_Axis]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The cells of the padded x that are read, and the filters that correlate them."""
    settings, recipe = problem.settings, problem.settings.recipe
    if settings.flip:
        w = np.flip(w, tuple(range(2, 2 + problem.rank)))
    fill = np.array(recipe.fill).astype(x.dtype)
    x = np.pad(x, [(0, 0), (0, 0), *[(0, 1)] * problem.rank], constant_values=fill)
    for axis, (sources, _) in enumerate(axes, 2):
        x = x.take(sources, axis)
    return x, w.conj() if recipe.conjugate else w


def _as_ndimage(problem: Problem, x: NDArray[Any], w: NDArray[Any], dtype: np.dtype[Any]) -> Any:
    """One image and one filter, rounded and cast as scipy.ndimage does."""
    import scipy.ndimage

    padded, w = _correlands(problem, x, w, _axes(problem))
    if problem.settings.recipe.order == Order.NDIMAGE:
        whole = scipy.ndimage.correlate(padded, w, dtype, "constant")
    else:
        whole = scipy.ndimage.correlate1d(padded, w.ravel(), np.argmax(w.shape), dtype, "constant")
    return whole[tuple(slice(k // 2, k // 2 + n) for k, n in zip(w.shape, x.shape, strict=True))]


def _accumulate(problem: Problem, x: NDArray[Any], w: NDArray[Any], y: NDArray[Any]) -> None:
    """Add to whichever of the three arrays is the unknown."""
    settings, axes = problem.settings, _axes(problem)
    padded, w = _correlands(problem, x, w, axes)
    groups = [np.split(a, settings.groups, axis) for a, axis in ((padded, 1), (w, 0), (y, 1))]
    add = {"y": _add_output, "x": _add_input_gradient, "w": _add_weight_gradient}[problem.unknown]
    allow_fft = settings.algo == "auto" and "fft" in settings.recipe.engines
    for part in itertools.product(*[axis.parts for axis in axes]):
        cells, taps, outputs = zip(*part, strict=True)
        taps += tuple([output.start for output in outputs if settings.unshared])
        for x_group, w_group, y_group in zip(*groups, strict=True):
            add(x_group[..., *cells], w_group[..., *taps], y_group[..., *outputs], allow_fft)
    if problem.unknown == "x":  # each cell's gradient goes back to the one that it copied
        for axis, (sources, _) in enumerate(axes, 2):
            copies = padded.swapaxes(0, axis)
            sums = np.zeros((x.shape[axis] + 1, *copies.shape[1:]), x.dtype)
            np.add.at(sums, sources, copies)
            padded = sums[:-1].swapaxes(0, axis)
        x[...] = padded


def _axes(problem: Problem) -> list[_Axis]:
    """Outputs r, r + d, ... and taps a, a + s, ... meet every s * d-th input from r * s + a * d.

    An unshared filter serves a single output. Padding that nothing reads takes no memory.
    """
    settings, axes = problem.settings, []
    for axis, (before, _) in enumerate(problem.padding):
        n, k, o = (array.shape[axis + 2] for array in (problem.x, problem.w, problem.y))
        s, d = settings.stride[axis], settings.dilation[axis]
        output_step, tap_step = (o, 1) if settings.unshared else (d, s)
        places, parts, used = [], [], 0
        for r, a in itertools.product(range(min(output_step, o)), range(min(tap_step, k))):
            cells = len(range(r, o, output_step)) + len(range(a, k, tap_step)) - 1
            places.append(r * s + a * d - before + np.arange(cells) * (tap_step * d))
            parts.append(
                (slice(used, used + cells), slice(a, k, tap_step), slice(r, o, output_step))
            )
            used += cells
        axes.append(_Axis(source_cells(np.concatenate(places), n, settings.boundary), parts))
    return axes


def source_cells(places: NDArray[Any], n: int, boundary: str) -> Any:
    """The cells that numpy.pad would copy to these places; n for a constant."""
    if boundary == "constant":
        return np.where((places >= 0) & (places < n), places, n)
    if boundary == "edge":
        return places.clip(0, n - 1)
    if boundary == "wrap":
        return places % n
    repeats = boundary == "symmetric"  # the cell at each end
    period = max(2 * (n - 1 + repeats), 1)
    return np.minimum(places % period, (-repeats - places) % period)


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
