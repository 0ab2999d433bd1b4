"""How a row is timed and checked."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import cupy as cp
import numpy as np

from benchmarks.workloads import AnyRow, PoolRow, Row, SignalRow

TOLERANCE = {"fp32": 2e-6, "fp64": 1e-13, "tf32": 1e-3, "bf16": 4e-3, "fp16": 1e-3}
TOLERANCE |= {"c64": 2e-6, "u8": 0}
ON_THE_HOSTS_CLOCK = ("tiny", "scipy_small")

# Measured on an H100 80GB HBM3 with wgmma, and mma for float64. float32 takes four 16-bit products.
PEAK_FLOPS = {"fp32": 890e12 / 4, "fp64": 65e12, "tf32": 478e12, "bf16": 890e12, "fp16": 890e12}
PEAK_BYTES = 2.97e12


def floor_seconds(row: AnyRow) -> float:
    return max(row.flops / PEAK_FLOPS.get(row.precision, math.inf), row.bytes / PEAK_BYTES)


def seconds(row: AnyRow, work: Callable[[], object]) -> float:
    work()
    return host_seconds(work) if row.family in ON_THE_HOSTS_CLOCK else device_seconds(work)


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


def expected(row: Row | PoolRow, *arrays: Any) -> Any:
    """The result in float64, a tap at a time on the GPU. SciPy would take hours."""
    return _pooled(row, *arrays) if isinstance(row, PoolRow) else _convolved(row, *arrays)


def _unpadded(row: Row | PoolRow, x: Any) -> Any:
    return x[..., *[slice(p, p + n) for p, n in zip(row.padding, row.x_shape[2:], strict=True)]]


def _pooled(row: PoolRow, x: Any, dy: Any) -> Any:
    def padded(array: Any, value: float) -> Any:
        return cp.pad(
            array, [(0, 0), (0, 0), *[(p, p) for p in row.padding]], constant_values=value
        )

    def tap_views(array: Any) -> Iterator[Any]:
        for tap in np.ndindex(row.window):
            sizes = zip(tap, dy.shape[2:], row.stride, strict=True)
            yield array[..., *[slice(t, t + (o - 1) * s + 1, s) for t, o, s in sizes]]

    inside = padded(cp.ones((1, 1, *x.shape[2:])), row.mode == "average_inc_pad")
    x, dy = padded(x.astype("f8"), -np.inf if row.mode == "max" else 0), dy.astype("f8")
    count = sum(tap_views(inside)) if row.mode.startswith("average") else 1
    y = functools.reduce(cp.maximum if row.mode == "max" else cp.add, tap_views(x)) / count
    if row.direction == "forward":
        return y
    dx, unclaimed = cp.zeros_like(x), dy / count
    for values, gradient in zip(tap_views(x), tap_views(dx), strict=True):
        share = unclaimed * (values == y) if row.mode == "max" else unclaimed
        gradient += share
        if row.mode == "max":
            unclaimed = unclaimed - share
    return _unpadded(row, dx)


def _convolved(row: Row, *arrays: Any) -> Any:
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
    return _unpadded(row, x) if row.direction == "grad_input" else result


def error(row: AnyRow, result: Any, wanted: Any) -> float:
    """The relative L2 error: of the worst sample, or of the whole weight gradient."""
    samples = 1 if row.direction == "grad_weight" or isinstance(row, SignalRow) else len(wanted)
    result, wanted = (
        a.astype("c16" if a.dtype.kind == "c" else "f8", copy=False) for a in (result, wanted)
    )
    wrong, right = (abs(a).reshape(samples, -1) for a in (result - wanted, wanted))
    squares = [(w * w).sum() / (r * r).sum() for w, r in zip(wrong, right, strict=True)]
    return float(cp.stack(squares).max()) ** 0.5
