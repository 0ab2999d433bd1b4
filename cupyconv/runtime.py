"""The one door to CuPy: recognise arrays, allocate, compile, launch and time.

CuPy is imported when a GPU array first arrives, so the package works without it.
"""

from __future__ import annotations

import atexit
import functools
import hashlib
import statistics
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from cupyconv import caches
from cupyconv.caches import cached
from cupyconv.candidate import Built, Card, Job, Kernel

SOURCES = Path(__file__).parent / "raw_kernels"
_DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 2, 13

cupy: Any = None
device_array: type | None = None
# A CUDA graph uses the tables and code of a library's plan, and may replay at any later time.
_captured: set[Built] = set()


def import_cupy() -> Any:
    global cupy, device_array
    try:
        import cupy as module
    except ImportError as error:
        raise ImportError("CuPy is not installed; the cuda12 or cuda13 extra brings it") from error
    cupy, device_array = module, module.ndarray
    return module


def missing_gpu() -> str | None:
    """Why there is no GPU to use, or None if there is one."""
    try:
        return None if import_cupy().cuda.runtime.getDeviceCount() else "CUDA finds no device"
    except (ImportError, RuntimeError) as error:
        return str(error)


def adopt(array: Any, writable: bool = False) -> Any:
    """A CuPy or NumPy array on the same memory. Unless `writable`, lists are converted too."""
    if type(array) is device_array:
        return array
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask. Pass array.filled(value).")
    if hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in (
        _DLPACK_CUDA,
        _DLPACK_CUDA_MANAGED,
    ):
        return array if isinstance(array, import_cupy().ndarray) else cupy.from_dlpack(array)
    if writable and not isinstance(array, np.ndarray):
        raise TypeError(f"out must be a NumPy or GPU array, not {type(array).__name__}.")
    return np.asarray(array)


def adopt_together(first: Any, second: Any) -> tuple[Any, Any]:
    """Adopt two operands. A list or a number joins the other on its GPU; an array never moves."""
    if type(first) is type(second) is device_array:
        return first, second
    a, b = adopt(first), adopt(second)
    if is_on_device(a) and not hasattr(second, "__dlpack__"):
        b = upload(b, a)
    elif is_on_device(b) and not hasattr(first, "__dlpack__"):
        a = upload(a, b)
    return a, b


def is_on_device(array: Any) -> bool:
    return type(array) is not np.ndarray


def upload(array: Any, neighbour: Any) -> Any:
    with neighbour.device:
        return cupy.asarray(array)


def beside(array: Any) -> AbstractContextManager[Any]:
    """Work on the array's GPU, if it has one. By itself CuPy would use the current one."""
    return on_device(signature(array)[3]) if is_on_device(array) else nullcontext()


@contextmanager
def as_scratch(array: Any) -> Iterator[None]:
    """Work beside the array, and give new arrays the lifetime of `scratch`."""
    with beside(array):
        captured = is_on_device(array) and is_capturing()
        with cupy.cuda.using_allocator(cupy.cuda.malloc_async) if captured else nullcontext():
            yield


def wait(array: Any) -> None:
    """Until the current stream of the array's GPU is done."""
    with array.device:
        cupy.cuda.get_current_stream().synchronize()


def signature(array: Any) -> tuple[Any, ...]:
    """The fields of `problem.Array`, as a plain tuple because every call builds these."""
    if type(array) is np.ndarray:
        return array.shape, array.strides, array.dtype, None, 0
    data = array.data
    return array.shape, array.strides, array.dtype, data.device_id, data.ptr & 15


def address(array: Any) -> int:
    """As in a kernel's launch, an address may stand for its array."""
    pointer: int = array if type(array) is int else array.data.ptr
    return pointer


def current_device() -> int:
    device: int = cupy.cuda.runtime.getDevice()
    return device


def current_stream() -> int:
    pointer: int = cupy.cuda.get_current_stream().ptr
    return pointer


def on_device(device: int) -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = cupy.cuda.Device(device)
    return context


@functools.cache
def card(device: int) -> Card:
    facts = cupy.cuda.runtime.getDeviceProperties(device)
    arch = 10 * facts["major"] + facts["minor"]
    return Card(
        name=facts["name"].decode(),
        arch=arch,
        multiprocessors=facts["multiProcessorCount"],
        shared_per_multiprocessor=facts["sharedMemPerMultiprocessor"],
        memory=facts["totalGlobalMem"],
        # CuPy adds its own -arch to ours. Older NVRTCs refuse two, and newer ones take sm_90a.
        has_wgmma=arch == 90 and cupy.cuda.nvrtc.getVersion() >= (12, 9),
        threads_per_multiprocessor=facts["maxThreadsPerMultiProcessor"],
    )


def empty(shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...], size: int) -> Any:
    return cupy.ndarray(shape, dtype, cupy.cuda.alloc(size), strides)


def borrowed(owner: object, pointer: int, size: int, device: int) -> Any:
    """Another library's memory, which `owner` keeps alive, as CuPy's allocators give theirs."""
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(pointer, size, owner, device), 0)


@contextmanager
def as_guest(device: int, stream: object, allocate: Callable[[int], Any]) -> Iterator[None]:
    """Work on another library's stream, which has `__cuda_stream__`, and in its memory."""
    cuda = cupy.cuda
    with cuda.Device(device), cuda.Stream.from_external(stream), cuda.using_allocator(allocate):
        yield


def scratch(size: int) -> Any:
    """Memory that lives until the work now queued on the current stream is done."""
    # A graph replays long after the pool has handed the block to someone else. Under capture,
    # a stream-ordered allocation becomes part of the graph instead.
    allocate = cupy.cuda.malloc_async if is_capturing() else cupy.cuda.alloc
    return cupy.ndarray(size, np.uint8, allocate(size))


def is_capturing() -> bool:
    stream = cupy.cuda.get_current_stream()
    return bool(stream.ptr and stream.is_capturing())


def source(kernel: Kernel) -> tuple[str, tuple[str, ...]]:
    """The code and the compiler options of a kernel."""
    defines = [f"-D{name}={value}" for name, value in kernel.constants]
    code = f'// {_source_digest()}\n#include "{kernel.file}"\n'
    target = ["-arch=sm_90a"] if kernel.needs_wgmma else []
    return code, ("-std=c++17", f"-I{SOURCES}", *defines, *target)


@functools.cache
def _source_digest() -> str:
    """CuPy's disk cache does not look into included files, so their contents go into its key."""
    files = sorted(SOURCES.rglob("*.cu*"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@cached(1024)
def load(kernel: Kernel, device: int) -> Callable[..., None]:
    """Compile for `device`, the current one. Call the result with (grid, block, args, shared)."""
    code, options = source(kernel)
    function = cupy.RawModule(code=code, options=options).get_function(kernel.name)
    if kernel.shared_bytes:
        function.max_dynamic_shared_size_bytes = kernel.shared_bytes
    launch: Callable[..., None] = function.kernel
    return launch


@cached(256, typed=True)
def _build(job: Job, device: int) -> tuple[Built, threading.Lock]:
    return job.build(), threading.Lock()


@atexit.register
def _release_built() -> None:
    """PyTorch keeps this module alive to the end, and cuDNN's frontend would report leaks."""
    caches.clear()
    _captured.clear()


def work_area(job: Job, device: int) -> int:
    """Build a library's plan for `device`, the current one, and say how many bytes it needs."""
    return _build(job, device)[0].workspace


def call(job: Job, device: int, arrays: tuple[Any, ...]) -> None:
    """Queue a library's work on the current stream. The last array is its work area."""
    built, lock = _build(job, device)
    if is_capturing():
        _captured.add(built)
    with lock:
        built.run([0 if array is None else address(array) for array in arrays])


def to_device(array: Any) -> Any:
    """On the current GPU."""
    return import_cupy().asarray(array)


def to_host(array: Any) -> Any:
    return array.get() if is_on_device(array) else array


def seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The median device time of `work` on the current stream, after one warm-up call."""
    work()
    events = [cupy.cuda.Event() for _ in range(repeats + 1)]
    events[0].record()
    for event in events[1:]:
        work()
        event.record()
    events[-1].synchronize()
    milliseconds: float = statistics.median(map(cupy.cuda.get_elapsed_time, events, events[1:]))
    return milliseconds / 1e3
