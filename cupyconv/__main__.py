"""Reports the GPU and libraries, and checks a 3-D convolution and both gradients against SciPy."""

from __future__ import annotations

import functools
import platform
import sys
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
import scipy.signal

import cupyconv as cc
from cupyconv import runtime
from cupyconv.libraries import cudnn
from cupyconv.planner import ENGINES

X_SHAPE, W_SHAPE = (2, 16, 16, 16, 16), (16, 16, 3, 3, 3)
TOLERANCE, CUDNN_TOLERANCE = 2e-6, 2e-5


def by_scipy(x: Any, w: Any, dy: Any) -> list[Any]:
    """The three results straight from scipy.signal, so that the NumPy engine is checked too."""
    x, w, dy = (array.astype(np.float64) for array in (x, w, dy))
    correlate = functools.partial(scipy.signal.correlate, mode="valid", method="fft")
    y = np.concatenate([correlate(x, each[None]) for each in w], axis=1)
    dx = sum(scipy.signal.fftconvolve(dy[:, [f]], w[[f]], axes=(2, 3, 4)) for f in range(len(w)))
    dw = np.concatenate([correlate(x, dy[:, [f]]) for f in range(len(w))])
    return [y, dx, dw]


def main() -> int:
    print(
        f"cupyconv {cc.__version__}, Python {platform.python_version()}, "
        f"NumPy {np.__version__}, SciPy {scipy.__version__}"
    )
    put: Callable[[Any], Any]
    get: Callable[[Any], Any]
    seconds: Callable[[Callable[[], object]], float]
    if reason := runtime.missing_gpu():
        print(f"No GPU: {reason}. Running on NumPy.")
        engines, put, get = {"reference": "auto"}, np.asarray, np.asarray
        seconds = functools.partial(timeit.timeit, number=1)
    else:
        card, cupy = runtime.card(runtime.current_device()), runtime.cupy
        cuda = cupy.cuda.runtime.runtimeGetVersion()
        print(
            f"{card.name}: sm_{card.arch}, {card.multiprocessors} multiprocessors, "
            f"{card.memory / 2**30:.0f} GiB; CuPy {cupy.__version__}, "
            f"CUDA {cuda // 1000}.{cuda % 1000 // 10}"
        )
        engines, put, get = {name: name for name in ENGINES}, cupy.asarray, cupy.asnumpy
        if reason := cudnn.missing():
            print(f"The engine {engines.pop('cudnn')!r} {reason}.")
        else:
            print(f"cuDNN {cudnn.version()}")
        seconds = runtime.seconds

    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape, np.float32) for shape in (X_SHAPE, W_SHAPE))
    dy = random.standard_normal(cc.plan(cc.conv, x, w).shape, np.float32)
    calls: list[tuple[Callable[..., Any], Any, Any]] = [
        (cc.conv, put(x), put(w)),
        (cc.conv_grad_input, put(dy), put(w)),
        (cc.conv_grad_weight, put(x), put(dy)),
    ]
    print(f"\nfloat32 x {X_SHAPE}, w {W_SHAPE}")
    print(f"{'call':18}{'engine':11}{'error':>9}{'ms':>10}")
    accurate = True
    for (function, first, second), wanted in zip(calls, by_scipy(x, w, dy), strict=True):
        for engine, algo in engines.items():
            work = functools.partial(function, first, second, algo=algo)
            error = np.linalg.norm(get(work()) - wanted) / np.linalg.norm(wanted)
            accurate &= bool(error <= (CUDNN_TOLERANCE if algo == "cudnn" else TOLERANCE))
            print(f"{function.__name__:18}{engine:11}{error:9.1e}{1e3 * seconds(work):10.3f}")
    print(f"\n{'All' if accurate else 'NOT all'} results agree with SciPy to float32 accuracy.")
    return 0 if accurate else 1


if __name__ == "__main__":
    sys.exit(main())
