"""NVIDIA's libraries. Each kind of work is a hashable `Job`, which is built at its first launch."""

from __future__ import annotations

import ctypes
import functools
from typing import Any


@functools.cache
def load(name: str) -> ctypes.CDLL:
    """The copy of a library that the process already has, or else the installed one."""
    from cuda.pathfinder import load_nvidia_dynamic_lib  # comes with CuPy

    return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)


def call(library: str, function: str, *arguments: Any) -> int:
    """The status that a C function returns. An integer goes as an `int`, a tuple as an array."""
    values = [(ctypes.c_int * len(a))(*a) if isinstance(a, tuple) else a for a in arguments]
    status: int = getattr(load(library), function)(*values)
    return status
