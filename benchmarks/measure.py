"""How a row is timed and checked."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import cupy as cp
import numpy as np

from benchmarks.workloads import Row

TOLERANCE = {"fp32": 2e-6, "fp64": 1e-13, "tf32": 1e-3, "bf16": 4e-3, "fp16": 1e-3}

# Measured on an H100 80GB HBM3 with wgmma, and mma for float64. float32 takes four 16-bit products.
PEAK_FLOPS = {"fp32": 890e12 / 4, "fp64": 65e12, "tf32": 478e12, "bf16": 890e12, "fp16": 890e12}
PEAK_BYTES = 2.97e12


def floor_seconds(row: Row) -> float:
    return max(row.flops / PEAK_FLOPS[row.precision], row.bytes / PEAK_BYTES)


def seconds(row: Row, work: Callable[[], object]) -> float:
    work()
    return host_seconds(work) if row.family == "tiny" else device_seconds(work)


def device_seconds(work: Callable[[], object], repeats: int = 11) -> float:
    """The median time between CUDA events, each call starting from a cold L2."""
    filler = cp.empty(256 << 20, np.uint8)
    pairs = [(cp.cuda.Event(), cp.cuda.Event()) for _ in range(repeats)]
    for start, end in pairs:
        filler.fill(1)
        start.record()
        work()
        end.record()
    cp.cuda.Device().synchronize()
    return statistics.median(cp.cuda.get_elapsed_time(*pair) for pair in pairs) / 1e3


def host_seconds(work: Callable[[], object], calls: int = 200, repeats: int = 15) -> float:
    """The median time on the host's clock for one of many calls in a row."""
    times = []
    for _ in range(repeats):
        cp.cuda.Device().synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        cp.cuda.Device().synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def expected(row: Row, *arrays: Any) -> Any:
    """The result in float64, from one cuBLAS product for each tap. SciPy would take hours."""
    x, w, dy = (array.astype("f8", order="C") for array in arrays)
    x = cp.pad(x, [(0, 0), (0, 0), *[(p, p) for p in row.padding]])
    result = {"forward": dy, "grad_input": x, "grad_weight": w}[row.direction]
    result.fill(0)
    y = dy.reshape(len(dy), row.groups, dy.shape[1] // row.groups, -1)
    for tap in np.ndindex(row.w_shape[2:]):
        sizes = zip(tap, dy.shape[2:], row.stride, row.dilation, strict=True)
        window = x[..., *[slice(t * d, t * d + (o - 1) * s + 1, s) for t, o, s, d in sizes]]
        matrix = w[..., *tap].reshape(row.groups, -1, w.shape[1])
        if row.direction == "grad_input":
            window += (matrix.swapaxes(1, 2) @ y).reshape(window.shape)
            continue
        columns = window.reshape(len(x), row.groups, w.shape[1], -1)
        if row.direction == "forward":
            y += matrix @ columns
        else:
            # In pieces, or cuBLAS's own rounding would exceed what is being measured.
            pieces = math.gcd(y.shape[-1], 64)
            a, b = (m.reshape(*m.shape[:3], pieces, -1).swapaxes(2, 3) for m in (y, columns))
            w[..., *tap] = (a @ b.swapaxes(3, 4)).sum((0, 2)).reshape(w.shape[:2])
    if row.direction == "grad_input":
        return x[..., *[slice(p, p + n) for p, n in zip(row.padding, row.x_shape[2:], strict=True)]]
    return result


def error(row: Row, result: Any, wanted: Any) -> float:
    """The relative L2 error: of the worst sample, or of the whole weight gradient."""
    samples = 1 if row.direction == "grad_weight" else len(wanted)
    wrong, right = (a.reshape(samples, -1) for a in (result.astype("f8") - wanted, wanted))
    squares = [(w * w).sum() / (r * r).sum() for w, r in zip(wrong, right, strict=True)]
    return float(cp.stack(squares).max()) ** 0.5
