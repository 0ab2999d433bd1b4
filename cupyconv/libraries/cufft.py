"""Batched transforms in place, on cuFFT's C interface.

`cupy.fft` keeps one work area with each cached plan, which two streams would share. These plans
hold none, and each call brings its own.
"""

from __future__ import annotations

import ctypes
import weakref
from typing import Any, NamedTuple

import numpy as np

from cupyconv import libraries, runtime

KINDS = {"R2C": 0x2A, "C2R": 0x2C, "C2C": 0x29, "D2Z": 0x6A, "Z2D": 0x6C, "Z2Z": 0x69}  # cufftType
FORWARD, INVERSE = -1, 1
ALLOC_FAILED = 2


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
        *outer, last = job.shape
        layouts = [(job.shape, 1, job.distance)] * 2
        kind = {"F": "C2C", "D": "Z2Z", "f": "R2C", "d": "D2Z"}[job.dtype.char]
        self._direction = [INVERSE if job.inverse else FORWARD]
        if job.dtype.kind != "c":
            layouts = [
                ((*outer, last + 2), 1, job.distance),
                ((*outer, last // 2 + 1), 1, job.distance // 2),
            ]
            self._direction = []
            if job.inverse:
                layouts, kind = layouts[::-1], kind[::-1]

        self._plan, self._execute = ctypes.c_int(), f"cufftExec{kind}"
        _call("cufftCreate", ctypes.byref(self._plan))
        weakref.finalize(self, libraries.call, "cufft", "cufftDestroy", self._plan)
        _call("cufftSetAutoAllocation", self._plan, 0)
        size = ctypes.c_size_t()
        fields = len(job.shape), job.shape, *layouts[0], *layouts[1], KINDS[kind], job.tiles
        try:
            _call("cufftMakePlanMany", self._plan, *fields, ctypes.byref(size))
        except MemoryError:  # its tables come from the driver, and CuPy's pool may hold the rest
            runtime.cupy.get_default_memory_pool().free_all_blocks()
            _call("cufftMakePlanMany", self._plan, *fields, ctypes.byref(size))
        self.workspace = size.value

    def run(self, addresses: list[int]) -> None:
        tiles, work = map(ctypes.c_void_p, addresses)
        _call("cufftSetStream", self._plan, ctypes.c_void_p(runtime.current_stream()))
        _call("cufftSetWorkArea", self._plan, work)
        _call(self._execute, self._plan, tiles, tiles, *self._direction)


def _call(name: str, *arguments: Any) -> None:
    status = libraries.call("cufft", name, *arguments)
    if status == ALLOC_FAILED:
        raise MemoryError(f"{name}: no room on the GPU. Free some memory.")
    if status:
        raise RuntimeError(f"{name} failed with cufftResult {status}.")
