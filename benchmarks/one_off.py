"""Times what a call pays only once: compiling, and choosing a plan for a new size.

Run it with empty compiler caches; docs/performance.md has the command.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import cupy as cp
import numpy as np

import cupyconv as cc
from benchmarks import workloads
from benchmarks.workloads import DTYPES, Row
from cupyconv.candidate import Launch

FIRST_CALLS = ["unet3d_64", "dcgan_mid", "video_stem", "convnext_7", "connectome_9"]
SIZES = 200  # of a stream


class Stream(NamedTuple):
    name: str
    least: tuple[int, ...]  # the batch, and then the sides
    most: tuple[int, ...]
    w_shape: tuple[int, ...]
    groups: int = 1

    def rows(self, precision: str, direction: str, count: int = SIZES) -> Iterator[Row]:
        taps, rng = self.w_shape[2:], np.random.default_rng(0)
        ones, padding = (1,) * len(taps), tuple(k // 2 for k in taps)
        sizes = rng.integers(self.least, self.most, (count, len(self.least)), endpoint=True)
        for batch, *sides in dict.fromkeys(map(tuple, sizes.tolist())):
            shapes = (batch, self.groups * self.w_shape[1], *sides), self.w_shape
            kind = "stream", self.name, precision, "first", direction
            yield Row(*kind, *shapes, ones, padding, ones, self.groups)


STREAMS = [
    Stream("dense, batches", (1, 28, 28), (256, 28, 28), (128, 128, 3, 3)),
    Stream("dense, images", (1, 400, 400), (1, 600, 600), (64, 32, 3, 3)),
    Stream("dense, volumes", (2, 64, 64, 64), (2, 128, 128, 128), (32, 32, 3, 3, 3)),
    Stream("thin, images", (1, 400, 400), (1, 600, 600), (32, 3, 3, 3)),
    Stream("thin, volumes", (2, 64, 64, 64), (2, 128, 128, 128), (32, 1, 3, 3, 3)),
    Stream("depthwise, batches", (1, 56, 56), (256, 56, 56), (96, 1, 7, 7), 96),
    Stream("5 x 5, images", (1, 1000, 1000), (1, 3000, 3000), (1, 1, 5, 5)),
    Stream("2049 taps, signals", (4, 10**5), (4, 10**6), (1, 1, 2049)),
    Stream("63 x 63, images", (1, 1500, 1500), (1, 2900, 2900), (1, 1, 63, 63)),
    Stream("21^3, volumes", (1, 100, 100, 100), (1, 200, 200, 200), (1, 1, 21, 21, 21)),
    Stream("15^3, large volumes", (1, 100, 200, 200), (1, 300, 600, 600), (1, 1, 15, 15, 15)),
]


def first_call_seconds(row: Any) -> float:
    ((function, *args),) = row.calls(*row.arrays())
    cp.cuda.Device().synchronize()
    start = time.perf_counter()
    function(*args, **row.options)
    cp.cuda.Device().synchronize()
    return time.perf_counter() - start


def follow(rows: Iterator[Row]) -> str:
    """Plans each row, and launches nothing."""
    cc.clear_caches()
    times, kernels, compiles = [], set(), 0
    for row in rows:
        shapes = row.x_shape, row.w_shape, row.y_shape
        ((function, *args),) = row.calls(*[cp.empty(s, DTYPES[row.precision]) for s in shapes])
        options = row.options
        start = time.perf_counter()
        plan = cc.plan(function, *args, **options)
        times.append((time.perf_counter() - start) * 1e3)
        own = {step.kernel for step in plan.candidate.launches if isinstance(step, Launch)}
        compiles += not own <= kernels
        kernels |= own
    quick = statistics.fmean(ms < 1 for ms in times)
    return (
        f"{statistics.median(times):8.2f}{quick:8.0%}{max(times):8.0f}{compiles:10} of {len(times)}"
    )


def main() -> None:
    print("The first call, in seconds")
    for row in workloads.rows(FIRST_CALLS, ["fp32", "bf16"], ["first"], workloads.PASSES):
        print(f"{row.case:14}{row.precision:5}{row.direction:12}{first_call_seconds(row):6.2f}")
    print(
        f"\n{'Planning a new size, in ms':38}{'median':>8}{'under 1':>8}{'most':>8}{'compiles':>10}"
    )
    for stream in STREAMS:
        for precision in ("fp32", "bf16"):
            for direction in ("forward", "grad_weight"):
                figures = follow(stream.rows(precision, direction))
                print(f"{stream.name:21}{precision:5}{direction:12}{figures}")


if __name__ == "__main__":
    main()
