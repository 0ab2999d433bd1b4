"""Shows how time and scratch grow with a problem, and whether memory grows with use."""

from __future__ import annotations

import gc
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cupy as cp

import cupyconv as cc
from benchmarks import measure, workloads
from benchmarks.one_off import Stream
from benchmarks.workloads import Row

GROWN = ["unet3d_64", "dcgan_mid", "video_stem", "convnext_7", "connectome_9", "max3d_3"]
GROWTH = 10
CALLS, REPORTS = 10_000, 10

LEAST, MOST = (1, 200, 200), (4, 360, 360)
# Each with its `algo`, pass and stride. A stride past the filter sends that gradient to cuFFT.
STREAMS = [
    (Stream("gemm", LEAST, MOST, (32, 32, 3, 3)), "forward", 1),
    (Stream("direct", LEAST, MOST, (8, 3, 5, 5)), "grad_weight", 1),
    (Stream("fft", LEAST, MOST, (1, 1, 31, 31)), "forward", 1),
    (Stream("fft", LEAST, MOST, (1, 1, 3, 3)), "grad_input", 4),
    (Stream("cudnn", LEAST, MOST, (32, 32, 3, 3)), "forward", 1),
]


def cost(row: Any) -> tuple[float, float]:
    """Milliseconds, and MiB of scratch."""
    function, *args = row.calls(*row.arrays())[-1]
    seconds = measure.seconds(row, lambda: function(*args, **row.options))
    return seconds * 1e3, cc.plan(function, *args, **row.options).workspace / 2**20


def growth() -> None:
    print(f"{f'{GROWTH} times the':40}{'ms':>16}{'ratio':>7}{'scratch MiB':>18}")
    for row in workloads.rows(GROWN, ["fp32"], ["first"], workloads.PASSES):
        time, scratch = cost(row)
        for axis, name in ((0, "batch"), (2, "first side")):
            shape = [n * GROWTH if a == axis else n for a, n in enumerate(row.x_shape)]
            later, more = cost(row._replace(x_shape=tuple(shape)))
            print(
                f"{name:12}{row.case:15}{row.direction:13}"
                f"{time:8.2f}{later:8.2f}{later / time:7.1f}{scratch:9.1f}{more:9.1f}"
            )


def varied() -> Iterator[tuple[Row, str]]:
    """Rows with their `algo`, from the streams in turn."""
    usable = [each for each in STREAMS if each[0].name != "cudnn" or cc.dnn.available()]
    streams = [stream.rows("fp32", direction, CALLS) for stream, direction, _ in usable]
    for rows in zip(*streams, strict=False):
        for row, (stream, _, stride) in zip(rows, usable, strict=True):
            yield row._replace(stride=(stride, stride)), stream.name


def memory() -> str:
    """What CuPy's pool keeps on offer is not ours, so it does not count."""
    gc.collect()
    pool, (free, total) = cp.get_default_memory_pool(), cp.cuda.Device().mem_info
    host = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    sizes = host, total - free - pool.total_bytes(), pool.used_bytes()
    return "".join(f"{size / 2**20:14.1f}" for size in sizes)


def endurance() -> None:
    print(f"\n{'MiB after':14}{'host':>14}{'CUDA itself':>14}{'arrays':>14}")
    for count, (row, algo) in zip(range(1, CALLS + 1), varied(), strict=False):
        ((function, *args),) = row.calls(*row.arrays())
        function(*args, algo=algo, **row.options)
        del args
        if count % (CALLS // REPORTS) == 0:
            print(f"{f'{count} calls':14}{memory()}")
    cc.clear_caches()
    print(f"{'clear_caches':14}{memory()}")


if __name__ == "__main__":
    growth()
    endurance()
