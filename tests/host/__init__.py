"""Stands in for the GPU side of cupyconv.runtime, and runs the real plans and kernels with g++."""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
import time
import weakref
from pathlib import Path

import numpy as np

from cupyconv import runtime
from cupyconv.candidate import Card

from host import libraries

HERE = Path(__file__).parent
HEADERS = ("cuda_on_host.h", "hopper_on_host.h")
BUILDS = Path(__file__).parents[2] / "build" / "host-kernels"
FLAGS = [
    *["-march=native", "-fPIC", "-w", "-fno-strict-aliasing", f"-I{HERE}"],
    *["-fno-exceptions", "-fno-asynchronous-unwind-tables"],  # less to compile
    "-fno-gnu-unique",  # each library keeps its own shared memory
    *["-U_FORTIFY_SOURCE", "-fcf-protection=none"],  # lets longjmp change stacks
    *["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"],  # as a GPU would fault
]
LIBRARIES = ["-nodefaultlibs", "-lgcc", "-lc"]  # linking the others takes a quarter of a build
RACE_FLAGS = ["-DFINDS_RACES", "-g1"]
# races.cpp takes the place of its library, which -nodefaultlibs keeps out.
SANITIZER = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]
GUARD = 4096  # bytes around each array, all ones: NaN if read, and checked after every launch

CARDS = {
    75: Card("T4", 75, 40, 64 << 10, 16 << 30, threads_per_multiprocessor=1024),
    80: Card("A100", 80, 108, 164 << 10, 40 << 30),
    86: Card("RTX 3090", 86, 82, 100 << 10, 24 << 30, threads_per_multiprocessor=1536),
    89: Card("RTX 4090", 89, 128, 100 << 10, 24 << 30, threads_per_multiprocessor=1536),
    90: Card("H100", 90, 132, 228 << 10, 80 << 30, has_wgmma=True),
    120: Card("RTX 5090", 120, 170, 100 << 10, 32 << 30, threads_per_multiprocessor=1536),
}

_guarded = weakref.WeakValueDictionary()


class DeviceArray(np.ndarray):
    """Plays the part of cupy.ndarray."""


def empty(shape, dtype, strides, size):
    memory = np.full(size + 2 * GUARD, 0xFF, np.uint8)
    _guarded[id(memory)] = memory
    return DeviceArray(shape, dtype, memory, GUARD, strides)


def asarray(array):
    device = empty(array.shape, array.dtype, None, array.nbytes)
    device[...] = array
    return device


def signature(array):
    device = 0 if isinstance(array, DeviceArray) else None
    return array.shape, array.strides, array.dtype, device, array.ctypes.data % 16


def build(code, *options):
    """The path of what g++ makes of the code."""
    digest = hashlib.sha256(repr((code, options, FLAGS)).encode()).hexdigest()
    product = BUILDS / digest[:32]
    if not product.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILDS) as folder:
            command = ["g++", *FLAGS, "-o", f"{folder}/k", "-x", "c++", "-", "-x", "none", *options]
            subprocess.run(command, input=code, text=True, check=True)
            os.replace(f"{folder}/k", product)
    return str(product)


@functools.cache
def machine(*options):
    """An object file. Its name changes with any file here, and so then do those of the kernels."""
    files = sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp")])
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return build(f'// {digest}\n#include "machine.cpp"\n', "-O3", "-c", *options)


@functools.cache
def load(kernel, device):
    return compiled(kernel, finds_races=bool(os.getenv("CUPYCONV_TEST_RACES")))


def compiled(kernel, finds_races):
    code, options = runtime.source(kernel)
    headers = "".join(f'#include "{name}"\n' for name in HEADERS[: 1 + kernel.needs_wgmma])
    code = f"{headers}{code}\nHOST_ENTRY({kernel.name})\n"
    options = [option for option in options if not option.startswith("-arch")]
    # Most kernels take longer to build than to run, and -Og builds sooner than -O1.
    racing = RACE_FLAGS * finds_races
    options += ["-Og", *racing, *SANITIZER * finds_races]
    library = build(code, *options, "-shared", machine(*racing), *LIBRARIES)
    entry = ctypes.PyDLL(library).launch  # keeps the GIL: the fibres are global
    entry.restype = ctypes.c_char_p

    def launch(grid, block, args, shared):
        arrays = [np.frombuffer(args[-1].tobytes(), np.uint8), *args[:-1]]
        addresses = (ctypes.c_void_p * 7)(*[None if a is None else a.ctypes.data for a in arrays])
        failure = entry(grid[0], block[0], shared, addresses)
        assert failure is None, f"{kernel.name}: {failure.decode()}"
        for memory in list(_guarded.values()):
            assert min(memory[:GUARD].min(), memory[-GUARD:].min()) == 0xFF, (
                f"{kernel.name} overran"
            )

    return launch


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def replacements(card):
    """The attributes of cupyconv.runtime to replace."""
    return {
        "device_array": DeviceArray,
        "signature": signature,
        "address": lambda array: array.ctypes.data,
        "current_device": lambda: 0,
        "on_device": lambda device: contextlib.nullcontext(),
        "card": lambda device: card,
        "upload": lambda array, neighbour: asarray(array),
        "empty": empty,
        "scratch": lambda size: empty(size, np.uint8, None, size),
        "is_capturing": lambda: False,
        "wait": lambda array: None,
        "load": load,
        "work_area": lambda job, device: 0,
        "call": libraries.call,
        "to_device": asarray,
        "to_host": np.array,
        "seconds": seconds,
    }
