"""The convolutions of `scipy.ndimage`, with its parameters, alignment, types and exceptions.

They take CuPy or NumPy arrays, and never use FFT. An integer result is SciPy's to the last bit.
docs/scipy.md lists the few differences.

>>> from cupyconv import ndimage
>>> ndimage.convolve([1, 2, 3, 4], [1, 10], mode="constant")
array([12, 23, 34, 40])
"""

from __future__ import annotations

import operator
import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from cupyconv import options, runtime
from cupyconv.arrays import Shape
from cupyconv.caches import cached
from cupyconv.options import OWN_KERNELS, Order, Recipe
from cupyconv.planner import Recast

__all__ = ["convolve", "convolve1d", "correlate", "correlate1d"]

BOUNDARIES = {
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "mirror": "reflect",
    "wrap": "wrap",
    "grid-wrap": "wrap",
    "nearest": "edge",
    "constant": "constant",
    "grid-constant": "constant",
}


def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Convolve `input` with `weights` along `axes`. The result has the input's shape."""
    return _run(input, weights, output, (True, False, mode, cval, origin, axes))


def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Correlate `input` with the conjugate of `weights` along `axes`."""
    return _run(input, weights, output, (False, False, mode, cval, origin, axes))


def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Any:
    """Convolve each line of `input` along `axis` with the 1-D `weights`."""
    return _run(input, weights, output, (True, True, mode, cval, origin, axis))


def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Any:
    """Correlate each line of `input` along `axis` with the conjugate of the 1-D `weights`."""
    return _run(input, weights, output, (False, True, mode, cval, origin, axis))


class _Request(NamedTuple):
    flips: bool
    is_line: bool
    mode: Any
    cval: Any
    origin: Any
    axes: Any


def _run(input: Any, weights: Any, output: Any, request: tuple[Any, ...]) -> Any:
    """`request` has the fields of `_Request`. Every microsecond here shows on a small image."""
    input, weights = runtime.adopt_together(input, weights)
    shape, data, out = input.shape, input.dtype, None
    if output is not None and not isinstance(output, (type, np.dtype, str)):
        out = runtime.adopt(output, writable=True)
        if out.shape != shape:
            raise RuntimeError(f"output must have the input's shape {shape}, not {out.shape}.")
    dtype = _output_type(data, weights.dtype, output, out)
    arrays = shape, data, weights.shape, weights.dtype, dtype
    try:
        form = _form(arrays, *request)
    except TypeError:  # lists cannot key the cache; any other TypeError comes again
        form = None
    order, conv = form or _form(arrays, *options.freeze(request))
    if 0 in shape:
        with runtime.beside(input):
            return np.empty_like(input, dtype) if out is None else output

    y = conv(input, weights.transpose(order) if order else weights, out)
    return y if out is None else output


def _output_type(data: np.dtype[Any], weights: np.dtype[Any], output: Any, out: Any) -> Any:
    dtype = data if output is None else np.dtype(output) if out is None else out.dtype
    if dtype.kind != "c" and "c" in (data.kind, weights.kind):
        if out is not None or isinstance(output, str):
            raise RuntimeError(f"the result is complex, but output is {dtype}.")
        if output is not None:
            warnings.warn("promoting specified output dtype to complex", stacklevel=4)
        dtype = np.promote_types(dtype, np.complex64)
    return dtype


@cached(512, typed=True)
def _form(arrays: tuple[Any, ...], *fields: Any) -> tuple[Shape, Recast]:
    """How to transpose the weights, if at all, and the call to make."""
    shape, data, taps, weights, result = arrays
    request = _Request(*options.freeze(fields))
    axes = _axes(len(shape), request)
    if len(taps) != len(axes) or 0 in taps:
        raise RuntimeError(
            f"weights must have {len(axes)} axes, none of them empty. Got shape {taps}."
        )
    origins = request.origin if isinstance(request.origin, tuple) else (request.origin,) * len(axes)
    if len(origins) != len(axes):
        raise RuntimeError(f"origin={origins} needs one entry for each of the {len(axes)} axes.")
    sizes, padding = [1] * max(len(shape), 1), [(0, 0)] * max(len(shape), 1)
    for axis, k, origin in zip(axes, taps, map(operator.index, origins), strict=True):
        pads = k // 2 + origin, (k - 1) // 2 - origin
        if min(pads) < 0:
            raise ValueError(
                f"origin={origin} must be from {-(k // 2)} to {(k - 1) // 2} for {k} taps."
            )
        sizes[axis], padding[axis] = k, pads[::-1] if request.flips else pads
    if request.mode not in BOUNDARIES:
        raise RuntimeError(f"mode must be one of {', '.join(BOUNDARIES)}, not {request.mode!r}.")

    order = tuple(np.argsort(axes).tolist())
    settings = {
        "padding": tuple(padding),
        "boundary": BOUNDARIES[request.mode],
        "flip": request.flips,
        "algo": _recipe(data, weights, result, request),
    }
    conv = Recast((1, 1, *(shape or [1])), (1, 1, *sizes), shape, settings)
    return () if axes == tuple(sorted(axes)) else order, conv


def _axes(rank: int, request: _Request) -> tuple[int, ...]:
    if request.is_line:
        return (normalize_axis_index(request.axes, rank),)
    return normalize_axis_tuple(range(rank) if request.axes is None else request.axes, rank)


def _recipe(
    data: np.dtype[Any], weights: np.dtype[Any], result: np.dtype[Any], request: _Request
) -> Recipe:
    is_complex = "c" in (data.kind, weights.kind)
    for dtype in (data, result):
        if dtype.char not in "?bBhHiIlLqQfd" + "FD" * is_complex:
            raise RuntimeError(f"{dtype} is not supported here, as in SciPy. Cast the array.")
    if isinstance(request.cval, complex) and request.cval.imag and data.kind != "c":
        kind = ValueError if is_complex else TypeError
        raise kind(f"cval={request.cval} is complex, but the input is {data}.")
    exact = result.kind in "iub"
    dtype = np.dtype(np.float64) if exact else np.result_type(data, result, np.float32)
    fill = options.scalar("cval", request.cval, dtype)
    return Recipe(
        OWN_KERNELS,
        dtype,
        result,
        fill if BOUNDARIES[request.mode] == "constant" else 0,
        conjugate=not request.flips,
        order=(Order.NDIMAGE_1D if request.is_line else Order.NDIMAGE) if exact else Order.ANY,
    )
