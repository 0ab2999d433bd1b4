"""The right answer and the peers for a row that filters a single array."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable
from typing import Any

import cupy as cp
import cupyx.scipy.ndimage
import cupyx.scipy.signal
import numpy as np
import scipy.ndimage

from benchmarks import measure
from benchmarks.workloads import SignalRow

NAMES = ("ndimage", "fftconvolve", "oaconvolve", "direct", "torch")
MOST_DIRECT_TAPS = 1000  # past this, direct sums are far slower than FFT
warnings.filterwarnings("ignore", "cupyx.jit.rawkernel is experimental")


def expected(row: SignalRow, x: Any, w: Any) -> Any:
    """cupyx's result in 64 bits: its direct sum, where that does not take minutes.

    Truncated integers can only come from SciPy itself.
    """
    if x.dtype.kind == "u" and row.call.startswith("ndimage"):
        return cp.asarray(operator.attrgetter(row.call)(scipy)(x.get(), w.get(), **row.options))
    wide = [array.astype(np.result_type(array, np.float64)) for array in (x, w)]
    result = _peers(row, *wide)[
        "direct" if row.call else "ndimage" if _is_short(w) else "fftconvolve"
    ]()
    return result.astype("i8").astype(x.dtype) if x.dtype.kind == "u" else result


def fastest(
    row: SignalRow, names: tuple[str, ...], arrays: tuple[Any, ...], wanted: Any
) -> tuple[str, float]:
    """The quickest of the named peers, and its seconds."""
    times = {}
    for name, work in _peers(row, *arrays).items():
        if name in names and (_is_short(arrays[1]) or name.endswith("convolve")):
            # cupyx's own integers differ from SciPy's, in the last bit and where they wrap.
            if (
                wanted.dtype.kind != "u"
                and measure.error(row, cp.from_dlpack(work()), wanted) > 1e-3
            ):
                raise RuntimeError(f"{name} computes something else for {row}")
            times[name] = measure.seconds(row, work)
    return min(times.items(), key=lambda item: item[1])


def _is_short(w: Any) -> bool:
    return bool(w.size <= MOST_DIRECT_TAPS)


def _peers(row: SignalRow, x: Any, w: Any) -> dict[str, Callable[[], Any]]:
    signal, options = cupyx.scipy.signal, row.options
    if row.call == "signal.correlate":  # whose default method takes only one axis
        methods = {"direct": "direct", "fftconvolve": "fft"}
        return {name: lambda m=m: signal.correlate(x, w, method=m) for name, m in methods.items()}
    if row.call:
        function = operator.attrgetter(row.call)(cupyx.scipy)
        return {"direct": lambda: function(x, w, **options)}
    origin = [k % 2 - 1 for k in w.shape]
    return {
        "ndimage": lambda: cupyx.scipy.ndimage.convolve(x, w, mode="constant", origin=origin),
        "fftconvolve": lambda: signal.fftconvolve(x, w, "same"),
        "oaconvolve": lambda: signal.oaconvolve(x, w, "same"),
        "direct": lambda: signal.convolve(x, w, "same", "direct"),
        "torch": lambda: _by_torch(x, w),
    }


def _by_torch(x: Any, w: Any) -> Any:
    import torch

    conv = getattr(torch.nn.functional, f"conv{x.ndim}d")
    x, w = torch.from_dlpack(x), torch.from_dlpack(w).flip(tuple(range(w.ndim)))
    with torch.backends.cudnn.flags(True, benchmark=True, allow_tf32=False):
        y = conv(x[None, None], w[None, None], padding=[k // 2 for k in w.shape])
    return y[0, 0, *map(slice, x.shape)]
