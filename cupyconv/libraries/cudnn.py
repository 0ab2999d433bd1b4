"""cuDNN 9: convolution through its frontend's graphs, and pooling, which that lacks, by ctypes.

Every tensor here is dense, channels first or last, with two or three spatial axes.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import math
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np

from cupyconv import libraries, runtime
from cupyconv.arrays import Shape, dense_steps

INSTALL = 'pip install "cupyconv[cudnn13]" (or cudnn12, with CUDA 12)'
TYPES = {"f": ("FLOAT", 0), "d": ("DOUBLE", 1), "e": ("HALF", 2), "E": ("BFLOAT16", 9)}
# cudnnPoolingMode_t. Plain "max" may send a tied gradient elsewhere on the next run.
POOL_MODES = {"max": 3, "sum": 1, "average_inc_pad": 1, "average_exc_pad": 2}
PROPAGATE_NAN = 1
MATRIX_PRODUCTS = {"fprop": "eng58", "dgrad": "eng63", "wgrad": "eng62"}  # pointwise engines
SHORT_SUM = 512  # terms; too few to be split often


def frontend() -> Any:
    import cudnn

    return cudnn


@functools.cache
def missing() -> str | None:
    """Why cuDNN cannot be used, with the remedy, or None if it can."""
    try:
        found, _ = version(), frontend().Handle  # which older frontends lack
    except (ImportError, AttributeError, OSError, RuntimeError) as error:
        return f"needs cuDNN and its frontend ({error}). Run {INSTALL}"
    return None if found >= 90000 else f"needs cuDNN 9, but found version {found}. Run {INSTALL}"


def version() -> int:
    number: int = frontend().backend_version()
    return number


class _Lease:
    """A thread's handle for one device. Graphs outlive the thread, so the handle is passed on."""

    spare: collections.defaultdict[int, list[Any]] = collections.defaultdict(list)  # noqa: RUF012

    def __init__(self, device: int) -> None:
        try:
            self.handle = self.spare[device].pop()
        except IndexError:
            self.handle = frontend().create_handle()
        weakref.finalize(self, self.spare[device].append, self.handle)


_thread = threading.local()


def _handle() -> Any:
    """This thread's handle for the current device, on the current stream."""
    leases, device = vars(_thread), runtime.current_device()
    if str(device) not in leases:
        leases[str(device)] = _Lease(device)
    handle = leases[str(device)].handle
    # Building a graph also looks at the handle's stream, and the last one may be destroyed by now.
    frontend().set_stream(handle, runtime.current_stream())
    return handle


def steps_of(shape: Shape, channels_last: bool) -> Shape:
    return dense_steps(shape, (0, *range(2, len(shape)), 1) if channels_last else None)


class Convolution(NamedTuple):
    operation: str  # "fprop", "dgrad" or "wgrad"
    shapes: tuple[Shape, ...]  # of the two operands and the result
    dtype: np.dtype[Any]
    channels_last: bool
    padding: Shape  # at both ends
    stride: Shape
    dilation: Shape
    tf32: bool
    workspace_limit: int

    def __str__(self) -> str:
        return f"cuDNN: {self.operation} in {self.dtype}"

    def build(self) -> BuiltConvolution:
        return BuiltConvolution(self)


class BuiltConvolution:
    def __init__(self, job: Convolution) -> None:
        cudnn = frontend()
        stored = getattr(cudnn.data_type, TYPES[job.dtype.char][0])
        summed = stored if job.dtype.itemsize == 8 else cudnn.data_type.FLOAT
        graph = cudnn.pygraph(io_data_type=stored, compute_data_type=summed, handle=_handle())
        *operands, result = [(list(s), list(steps_of(s, job.channels_last))) for s in job.shapes]
        tensors = [graph.tensor(dim=shape, stride=steps) for shape, steps in operands]
        output = getattr(graph, f"conv_{job.operation}")(
            *tensors,
            padding=list(job.padding),
            stride=list(job.stride),
            dilation=list(job.dilation),
        )
        output.set_output(True).set_dim(result[0]).set_stride(result[1])

        notes = cudnn.numerical_note
        barred = [notes.NONDETERMINISTIC, notes.FFT, notes.WINOGRAD]
        barred += [notes.REDUCED_PRECISION_REDUCTION]
        if not job.tf32:
            barred += [notes.DOWN_CONVERT_INPUTS, *[notes.TENSOR_CORE] * (job.dtype == np.float32)]
        try:
            graph.validate()
            graph.build_operation_graph()
            # The heuristic's first choice, never a stopwatch's, so that the bits repeat.
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_numeric_notes(barred)
            graph.deselect_engines(_unnoted_engines(job))
            graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])
            graph.deselect_workspace_greater_than(job.workspace_limit)
            graph.check_support()
            graph.build_plans()
        except cudnn.cudnnGraphNotSupportedError as error:
            raise ValueError(
                "cuDNN has no repeatable, accurate method for this call within workspace_limit. "
                "Raise the limit, or pass algo='direct', which takes everything."
            ) from error
        self._graph, self._tensors = graph, [*tensors, output]
        self.workspace: int = graph.get_workspace_size()

    def run(self, addresses: list[int]) -> None:
        bound = dict(zip(self._tensors, addresses, strict=False))
        self._graph.execute(bound, addresses[-1], handle=_handle())


def _unnoted_engines(job: Convolution) -> list[str]:
    """Those that break the contract in cuDNN 9.19, though their notes do not say so."""
    is_wgrad = job.operation == "wgrad"
    engines = ["eng17"] * is_wgrad  # Winograd's
    if rounds_parts(job.dtype, math.inf if is_wgrad else job.shapes[0][1]):
        engines += [MATRIX_PRODUCTS[job.operation], *["eng47", "eng61"] * is_wgrad]
    return engines


def rounds_parts(dtype: np.dtype[Any], terms: float) -> bool:
    """Whether its matrix products may split such a sum, and round it to 16 bits after each part."""
    return dtype.itemsize == 2 and terms > SHORT_SUM


class Pooling(NamedTuple):
    """Takes (x, y), or for the gradient (y, dy, x, dx). y's size may make windows overhang."""

    gradient: bool
    x_shape: Shape
    y_shape: Shape
    dtype: np.dtype[Any]
    channels_last: bool
    mode: str
    window: Shape
    padding: Shape  # before
    stride: Shape

    def __str__(self) -> str:
        return f"cuDNN: {self.mode} pooling{' gradient' * self.gradient} in {self.dtype}"

    def build(self) -> BuiltPooling:
        return BuiltPooling(self)


class BuiltPooling:
    workspace = 0

    def __init__(self, job: Pooling) -> None:
        pooling = self._descriptor(
            "Pooling",
            POOL_MODES[job.mode],
            PROPAGATE_NAN,
            len(job.window),
            job.window,
            job.padding,
            job.stride,
        )
        x, y = (
            self._descriptor(
                "Tensor",
                TYPES[job.dtype.char][1],
                len(shape),
                shape,
                steps_of(shape, job.channels_last),
            )
            for shape in (job.x_shape, job.y_shape)
        )
        scalar = ctypes.c_double if job.dtype.itemsize == 8 else ctypes.c_float
        alpha = math.prod(job.window) if job.mode == "sum" else 1  # cuDNN has only averages
        self._name = "cudnnPoolingBackward" if job.gradient else "cudnnPoolingForward"
        self._front = pooling, ctypes.byref(scalar(alpha))
        self._tensors, self._beta = (
            (y, y, x, x) if job.gradient else (x, y),
            ctypes.byref(scalar(0)),
        )

    def _descriptor(self, kind: str, *fields: int | Shape) -> ctypes.c_void_p:
        descriptor = ctypes.c_void_p()
        _call(f"cudnnCreate{kind}Descriptor", ctypes.byref(descriptor))
        weakref.finalize(self, _call, f"cudnnDestroy{kind}Descriptor", descriptor)
        _call(f"cudnnSet{kind}NdDescriptor", descriptor, *fields)
        return descriptor

    def run(self, addresses: list[int]) -> None:
        pairs = zip(self._tensors, map(ctypes.c_void_p, addresses), strict=False)
        arrays = [argument for pair in pairs for argument in pair]
        handle = ctypes.c_void_p(_handle().backend_handle)
        _call(self._name, handle, *self._front, *arrays[:-2], self._beta, *arrays[-2:])


def _call(name: str, *arguments: Any) -> None:
    if status := libraries.call("cudnn", name, *arguments):
        describe = libraries.load("cudnn").cudnnGetErrorString
        describe.restype = ctypes.c_char_p
        raise RuntimeError(f"{name}: {describe(status).decode()}")
