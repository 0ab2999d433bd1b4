"""The convolutions of `scipy.signal`, with its parameters, alignment, types and exceptions.

They take CuPy or NumPy arrays. docs/scipy.md lists the few differences.

>>> from cupyconv import signal
>>> signal.convolve([1, 2, 3, 4], [1, 10], mode="same")
array([ 1, 12, 23, 34])
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from cupyconv import options, runtime
from cupyconv.arrays import Shape, result_type
from cupyconv.caches import cached
from cupyconv.options import OWN_KERNELS, Recipe
from cupyconv.planner import Recast
from cupyconv.plans import Plan

__all__ = [
    "choose_conv_method",
    "convolve",
    "convolve2d",
    "correlate",
    "correlate2d",
    "fftconvolve",
    "oaconvolve",
]

MODES = ("full", "same", "valid")
ENGINES = {"auto": (*OWN_KERNELS, "fft"), "direct": OWN_KERNELS, "fft": ("fft",)}
BOUNDARIES = {
    "fill": "constant",
    "pad": "constant",
    "wrap": "wrap",
    "circular": "wrap",
    "symm": "symmetric",
    "symmetric": "symmetric",
}


def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """Convolve two arrays of any rank. `method` is "auto", "direct" or "fft"."""
    return _run(in1, in2, _Request(mode, method))


def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """Cross-correlate two arrays of any rank, conjugating `in2`."""
    return _run(in1, in2, _Request(mode, method, correlates=True))


def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Any:
    """Convolve along `axes` in floating point, broadcasting the others, by the quickest method."""
    return _run(in1, in2, _Request(mode, "auto", "fft", axes=options.freeze(axes)))


def oaconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Any:
    """The same as `fftconvolve`, which already cuts a long input into blocks."""
    return fftconvolve(in1, in2, mode, axes)


def convolve2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Any:
    """Convolve two 2-D arrays directly, extending `in1` by `boundary`."""
    return _run_2d(in1, in2, False, mode, boundary, fillvalue)


def correlate2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Any:
    """Cross-correlate two 2-D arrays directly, conjugating `in2` and extending `in1`."""
    return _run_2d(in1, in2, True, mode, boundary, fillvalue)


def choose_conv_method(in1: Any, in2: Any, mode: str = "full", measure: bool = False) -> Any:
    """The method that `convolve` would take: "fft" or "direct".

    With `measure`, both are timed, and the result is the quicker and a dict of their seconds.
    """
    in1, in2 = runtime.adopt_together(in1, in2)
    if not runtime.is_on_device(in1) and not runtime.is_on_device(in2):
        import scipy.signal  # which makes the choice for NumPy arrays

        return scipy.signal.choose_conv_method(in1, in2, mode, measure)
    if measure:
        calls = {m: functools.partial(convolve, in1, in2, mode, m) for m in ("fft", "direct")}
        times = {method: runtime.seconds(call) for method, call in calls.items()}
        return min(times, key=times.__getitem__), times
    form = _form(in1.shape, in2.shape, in1.dtype, in2.dtype, _Request(mode, "auto"))
    x, w = form.reshaped(*form.operands(in1, in2))
    plan = Plan("conv", x, w, None, None, dict(form.conv.options), tune=False)
    return "fft" if plan.algo == "fft" else "direct"


class _Request(NamedTuple):
    mode: str
    method: str
    family: str = "convolve"  # whose rules apply: this, "fft" or "2d"
    correlates: bool = False
    axes: Any = None
    boundary: str = "fill"
    fill: Any = 0


class _Form(NamedTuple):
    """A call as a `conv`: the larger operand is x, and the other is the filter."""

    swapped: bool
    conjugates_x: bool
    x_index: tuple[Any, ...]
    w_index: tuple[Any, ...]
    order: Shape | None  # puts the axes that become groups and filters first, if there are any
    conv: Recast  # its result is in that order; it has no options if that is all zeros
    dtype: np.dtype[Any]

    def operands(self, in1: Any, in2: Any) -> tuple[Any, Any]:
        x, w = (in2, in1) if self.swapped else (in1, in2)
        x, w = x[self.x_index] if self.x_index else x, w[self.w_index] if self.w_index else w
        if not (self.order or self.conjugates_x):
            return x, w
        with runtime.as_scratch(x):  # either step may copy
            if self.order:
                x, w = self.reshaped(x.transpose(self.order), w.transpose(self.order))
            return x.conj() if self.conjugates_x else x, w

    def reshaped(self, x: Any, w: Any) -> tuple[Any, Any]:
        return x.reshape(self.conv.x_shape), w.reshape(self.conv.w_shape)


def _run(in1: Any, in2: Any, request: _Request) -> Any:
    in1, in2 = runtime.adopt_together(in1, in2)
    form = _form(in1.shape, in2.shape, in1.dtype, in2.dtype, request)
    conv = form.conv
    if not conv.options:
        with runtime.beside(in1):
            return np.zeros_like(in1, form.dtype, shape=conv.shape)
    y = conv(*form.operands(in1, in2))
    if form.order:
        return y.transpose(np.argsort(form.order).tolist())
    return y if conv.shape else y[()]


def _run_2d(in1: Any, in2: Any, correlates: bool, mode: str, boundary: str, fillvalue: Any) -> Any:
    fill = options.freeze(fillvalue)
    return _run(in1, in2, _Request(mode, "direct", "2d", correlates, None, boundary, fill))


@cached(512)
def _form(
    first: Shape, second: Shape, dtype1: np.dtype[Any], dtype2: np.dtype[Any], request: _Request
) -> _Form:
    _check(first, second, request)
    summed = _summed_axes(first, second, request)
    windows = _windows(first, second, summed, request)
    shape = tuple(map(len, windows))
    dtype = result_type([dtype1, dtype2], sums=False)
    if request.family == "fft" and summed:
        dtype = result_type([_floating(dtype1), _floating(dtype2)])
    if 0 in first + second:
        shape, dtype = ((0,), np.dtype(float)) if request.family == "fft" else (shape, dtype)
        return _Form(False, False, (), (), None, Recast((), (), shape, {}), dtype)

    boundary = BOUNDARIES[request.boundary]
    fill = _fill_value(request.fill, dtype) if boundary == "constant" else 0
    if request.mode == "valid":
        boundary, fill = "constant", 0
    commutes = boundary == "constant" and fill == 0
    swapped = commutes and math.prod(second[a] for a in summed) > math.prod(
        first[a] for a in summed
    )
    inputs, taps = (second, first) if swapped else (first, second)

    axes = range(len(shape))
    groups = [a for a in axes if a not in summed and inputs[a] == taps[a] > 1]
    filters = [a for a in axes if commutes and inputs[a] == 1 < taps[a]]
    spatial = [a for a in axes if a not in groups + filters]
    # Where the window needs less than all of an operand, the rest is cut off.
    x_cuts, w_cuts, padding = [range(n) for n in inputs], [range(k) for k in taps], []
    for a in filters:
        w_cuts[a] = windows[a]
    for a in spatial:
        before, after = taps[a] - 1 - windows[a].start, windows[a].stop - inputs[a]
        x_cuts[a] = range(max(-before, 0), inputs[a] + min(after, 0))
        padding.append((max(before, 0), max(after, 0)))

    group_count = math.prod(shape[a] for a in groups)
    order = (*groups, *filters, *spatial)
    # Integers are exact only when they are summed directly, and FFT takes up to three axes.
    method = request.method
    if method == "fft" and (dtype.kind in "iub" or len(spatial) > 3):
        method = "direct"
    conjugates = request.correlates and dtype2.kind == "c"
    recipe = Recipe(
        ENGINES[method],
        np.dtype(np.uint32) if dtype.kind == "b" else dtype,
        dtype,
        fill,
        conjugate=conjugates and not swapped,
    )
    # Reversing the filter and flipping it cancel, except along axes that become filters.
    reverses_w = request.correlates and not swapped
    flips = bool(filters) or not reverses_w
    conv = Recast(
        (1, group_count, *([len(x_cuts[a]) for a in spatial] or [1])),
        (math.prod(shape[a] for a in groups + filters), 1, *([taps[a] for a in spatial] or [1])),
        tuple(shape[a] for a in order),
        {
            "padding": tuple(padding) or 0,
            "boundary": boundary,
            "groups": group_count,
            "flip": flips,
            "algo": recipe,
        },
    )
    return _Form(
        swapped,
        conjugates and swapped,
        _index(x_cuts, inputs, request.correlates and swapped),
        _index(w_cuts, taps, reverses_w and flips),
        order if groups or filters else None,
        conv,
        dtype,
    )


def _check(first: Shape, second: Shape, request: _Request) -> None:
    shapes = f"Got shapes {first} and {second}."
    if request.family == "2d" and not len(first) == len(second) == 2:
        raise ValueError(f"in1 and in2 must both be 2-D. {shapes}")
    if len(first) != len(second):
        raise ValueError(f"in1 and in2 must have the same number of axes. {shapes}")
    options.choice("mode", request.mode, MODES)
    options.choice("method", request.method, tuple(ENGINES))
    options.choice("boundary", request.boundary, tuple(BOUNDARIES))
    if request.family == "convolve" and 0 in first + second:
        raise ValueError(f"in1 and in2 must not be empty. {shapes}")


def _summed_axes(first: Shape, second: Shape, request: _Request) -> list[int]:
    """The axes that are convolved. fftconvolve merely broadcasts the others."""
    axes = range(len(first))
    if request.family != "fft":
        return list(axes)
    if 0 in first + second:
        return []
    if request.axes == ():
        raise ValueError("axes must not be empty. None takes all.")
    try:
        chosen = axes if request.axes is None else normalize_axis_tuple(request.axes, len(axes))
    except TypeError:
        raise ValueError(f"axes takes integers, not {request.axes!r}.") from None
    for a in set(axes) - set(chosen):
        if 1 != first[a] != second[a] != 1:
            raise ValueError(
                f"axis {a} is not convolved, so its sizes must match or be 1. "
                f"Got shapes {first} and {second}."
            )
    return [a for a in chosen if 1 not in (first[a], second[a])]


def _windows(first: Shape, second: Shape, summed: list[int], request: _Request) -> list[range]:
    """The part of the full result that the mode keeps, along each axis."""
    larger = {first[a] > second[a] for a in summed if first[a] != second[a]}
    if request.mode == "valid" and len(larger) > 1:
        raise ValueError(
            "mode='valid' needs one operand to be at least as large as the other on every axis. "
            f"Got shapes {first} and {second}."
        )
    windows = []
    for a, (n, k) in enumerate(zip(first, second, strict=True)):
        size = n + k - 1 if a in summed else max(n, k)
        if request.mode == "same":
            start = (size - n + (request.family == "2d" and request.correlates)) // 2
            windows.append(range(start, start + n))
        else:
            cut = min(n, k) - 1 if request.mode == "valid" and a in summed else 0
            windows.append(range(cut, size - cut))
    return windows


def _floating(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind in "iub":
        return np.dtype(np.float64)
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def _fill_value(fill: Any, dtype: np.dtype[Any]) -> Any:
    value = np.asarray(fill)
    if value.size != 1 or value.dtype.kind not in "iubfc":
        raise ValueError(f"fillvalue must be one number, not {fill!r}.")
    if dtype.kind != "c" and value.imag.any():
        raise ValueError(
            f"fillvalue={fill} is complex, but the result is {dtype}. Cast an operand."
        )
    return (value if dtype.kind == "c" else value.real).astype(dtype).item()


def _index(cuts: list[range], shape: Shape, reverses: bool) -> tuple[slice, ...]:
    """Takes these cuts of an array, which is first reversed if asked; empty if that is all."""
    if not reverses and tuple(map(len, cuts)) == shape:
        return ()
    if not reverses:
        return tuple(slice(cut.start, cut.stop) for cut in cuts)
    return tuple(slice(-1 - cut.start, -1 - cut.stop, -1) for cut in cuts)
