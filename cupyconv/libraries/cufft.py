"""Batched transforms in place, on the plans that `cupy.fft` runs on.

`cupy.fft` keeps one work area with each cached plan, which two streams would share. These plans
hold none, and each call brings its own.
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from cupyconv import libraries, runtime


class Transform(NamedTuple):
    """Unnormalised. A real tile has two spare cells at the end of each row."""

    shape: tuple[int, ...]
    distance: int  # elements from one tile to the next
    tiles: int
    dtype: np.dtype[Any]
    inverse: bool

    def __str__(self) -> str:
        shape = " x ".join(map(str, self.shape))
        return f"cuFFT: {self.tiles} {'inverse ' * self.inverse}transforms of {shape}"

    def build(self) -> BuiltTransform:
        return BuiltTransform(self)


class BuiltTransform:
    def __init__(self, job: Transform) -> None:
        from cupy.cuda import cufft

        *outer, last = job.shape
        layouts = [(job.shape, 1, job.distance)] * 2
        kind = {"F": "C2C", "D": "Z2Z", "f": "R2C", "d": "D2Z"}[job.dtype.char]
        self._direction = [cufft.CUFFT_INVERSE if job.inverse else cufft.CUFFT_FORWARD]
        if job.dtype.kind != "c":
            layouts = [
                ((*outer, last + 2), 1, job.distance),
                ((*outer, last // 2 + 1), 1, job.distance // 2),
            ]
            self._direction = []
            if job.inverse:
                layouts, kind = layouts[::-1], kind[::-1]

        def note_size(size: int) -> Any:
            self.workspace = size
            return runtime.cupy.cuda.MemoryPointer(runtime.cupy.cuda.Memory(0), 0)

        self.workspace = 0
        with runtime.cupy.cuda.using_allocator(note_size):
            self._plan = cufft.PlanNd(
                job.shape,
                *layouts[0],
                *layouts[1],
                getattr(cufft, f"CUFFT_{kind}"),
                job.tiles,
                "C",
                0,
                None,
            )
        self._execute, self._check = getattr(cufft, f"exec{kind}"), cufft.check_result
        self._library = libraries.load("cufft")  # CuPy has no way to replace a plan's work area

    def run(self, addresses: list[int]) -> None:
        handle, (tiles, work) = self._plan.handle, addresses
        self._check(self._library.cufftSetStream(handle, ctypes.c_void_p(runtime.current_stream())))
        if self.workspace:
            self._check(self._library.cufftSetWorkArea(handle, ctypes.c_void_p(work)))
        self._execute(handle, tiles, tiles, *self._direction)
