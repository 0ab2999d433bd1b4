"""A problem together with one way to compute it, ready to run on arrays that fit the problem."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from cupyconv import display, options, pool_reference, reference, runtime
from cupyconv.arrays import Shape
from cupyconv.candidate import RESULT, Call, Candidate, Kernel, Launch
from cupyconv.lowering import sum_type
from cupyconv.pool_problem import PoolProblem
from cupyconv.problem import Problem

AnyProblem = Problem | PoolProblem
MOST_REMEMBERED = 4096

_compiled: set[tuple[Kernel, int]] = set()  # only to spare the threads


class HostProgram:
    candidate = Candidate("reference", "SciPy and NumPy on the host", math.nan, (), ())
    workspace = 0

    def __init__(self, problem: AnyProblem) -> None:
        self.problem = problem

    def endangered(self, inputs: tuple[Any, ...], out: Any) -> list[int]:
        return []  # the reference reads everything before it writes

    def run(self, first: Any, second: Any, bias: Any, out: Any, alpha: Any, beta: Any) -> Any:
        alpha, beta = check_scalars(self.problem, alpha, beta, out)
        if out is None:
            result = self.problem.result
            memory = np.empty(math.prod(result.shape), result.dtype)
            out = np.ndarray(result.shape, result.dtype, memory, strides=result.strides)
        elif not out.flags.writeable:
            raise ValueError("out is read-only. Pass an array that can be written.")
        if isinstance(self.problem, PoolProblem):
            pool_reference.compute(self.problem, first, second, out, alpha, beta)
        else:
            reference.compute(self.problem, first, second, bias, out, alpha, beta)
        return out


class DeviceProgram:
    """Works out all that it can once, so that a warm call only allocates and launches."""

    def __init__(
        self,
        problem: AnyProblem,
        candidate: Candidate,
        shape: Shape | None = None,
        kept: dict[int, Any] | None = None,
    ) -> None:
        """A new result is given `shape`, if there is one; see `Array.split`.

        `kept` has arrays that outlive a call, in place of the scratch with these numbers.
        """
        self._kept = kept or {}
        result = problem.result if shape is None else problem.result.split(shape)
        assert result.device is not None
        self.problem, self.candidate, self.device = problem, candidate, result.device
        size = math.prod(result.shape) * result.dtype.itemsize
        self._allocation = (result.shape, result.dtype, result.strides, size)
        self._last_scaled: tuple[object, list[tuple[Any, ...]]] = None, []

    def endangered(self, inputs: tuple[Any, ...], out: Any) -> list[int]:
        """Which of (first, second, bias) writing `out` might change."""
        *spans, (out_low, out_high) = self._spans
        start = runtime.address(out)
        return [
            index
            for index, (low, high) in enumerate(spans)
            if out_low - high < runtime.address(inputs[index]) - start < out_high - low
        ]

    def run(self, first: Any, second: Any, bias: Any, out: Any, alpha: Any, beta: Any) -> Any:
        if runtime.current_device() != self.device:
            with runtime.on_device(self.device):
                return self.run(first, second, bias, out, alpha, beta)
        if type(alpha) is type(beta) is int and alpha == 1 and beta == 0:
            steps = self._plain_steps
        else:
            steps = self._scaled_steps(check_scalars(self.problem, alpha, beta, out))
        if out is None:
            out = runtime.empty(*self._allocation)
        arrays: tuple[Any, ...] = (first, second, bias, out, None)
        if self._scratch:
            scratch = allocate(self.problem, self._scratch)
            for number, array in self._kept.items():
                scratch[number] = array
            arrays += tuple(scratch)
        for function, grid, block, pick, record, shared in steps:
            function(grid, block, pick(arrays) + record, shared)
        return out

    @property
    def workspace(self) -> int:
        with runtime.on_device(self.device):
            return sum(self._scratch)

    @functools.cached_property
    def _scratch(self) -> tuple[int, ...]:
        """The candidate's scratch arrays, then one work area for all its calls to a library."""
        jobs = {step.job for step in self.candidate.launches if isinstance(step, Call)}
        areas = [runtime.work_area(job, self.device) for job in jobs]
        sizes = [size * (a not in self._kept) for a, size in enumerate(self.candidate.scratch)]
        return (*sizes, max(areas)) if areas else tuple(sizes)

    @functools.cached_property
    def _plain_steps(self) -> list[tuple[Any, ...]]:
        """The launches. All compile before the first one runs, so a failure writes nothing."""
        compile_together([self.candidate], self.device)
        return [self._step(launch, 1, 0) for launch in self.candidate.launches]

    def _scaled_steps(self, scalars: tuple[complex, complex]) -> list[tuple[Any, ...]]:
        """The launches, with alpha and beta given to those that write the result."""
        last_scalars, steps = self._last_scaled
        if scalars != last_scalars:
            steps = [
                self._step(launch, *scalars) if launch.arrays[-1] == RESULT else plain
                for launch, plain in zip(self.candidate.launches, self._plain_steps, strict=True)
            ]
            self._last_scaled = scalars, steps
        return steps

    def _step(self, launch: Launch | Call, *scalars: complex) -> tuple[Any, ...]:
        """What `run` needs for one launch. A call to a library is given a kernel's signature."""
        device = self.device
        if isinstance(launch, Call):
            assert scalars == (1, 0), "a problem that blends ends in a kernel of ours"

            def call(grid: None, block: None, arrays: tuple[Any, ...], shared: None) -> None:
                runtime.call(launch.job, device, arrays)

            return call, None, None, operator.itemgetter(*launch.arrays, -1), (), None
        return (
            runtime.load(launch.kernel, device),
            (launch.blocks, 1, 1),
            (launch.threads, 1, 1),
            operator.itemgetter(*launch.arrays),
            self._record(launch, *scalars),
            launch.shared_bytes,
        )

    @functools.cached_property
    def _spans(self) -> list[tuple[int, int]]:
        return [array.span for array in (*self.problem.inputs, self.problem.result)]

    def _record(self, launch: Launch, *scalars: complex) -> tuple[np.void]:
        """A kernel's `Params`. CuPy passes a scalar by value, and 3 us sooner than an array."""
        dtype = sum_type(self.problem.dtype)
        if dtype.kind == "u":
            scalars = tuple(int(scalar.real) % 256**dtype.itemsize for scalar in scalars)
        head = b"".join(dtype.type(scalar).tobytes().ljust(16, b"\0") for scalar in scalars)
        words = np.frombuffer(head + launch.params, np.int64)
        return (words.view([("words", np.int64, words.shape)])[0],)


Program = HostProgram | DeviceProgram


def allocate(problem: AnyProblem, sizes: Sequence[int]) -> list[Any]:
    """Scratch arrays of these bytes, and None for each empty one."""
    try:
        return [runtime.scratch(size) if size else None for size in sizes]
    except MemoryError as error:
        # The allocator's own error goes on, since callers may catch it by its type.
        error.args = (
            f"{problem.name}: no room for {sum(sizes):,} bytes of scratch. "
            "Free some memory; conv and its gradients also take a lower workspace_limit. "
            f"{error}",
        )
        raise


def compile_together(candidates: list[Candidate], device: int, shown: bool = False) -> None:
    """Compile the new kernels side by side, if there are several; if `shown`, with progress."""

    def load(kernel: Kernel) -> None:
        with runtime.on_device(device):
            runtime.load(kernel, device)

    steps = [step for candidate in candidates for step in candidate.launches]
    new = {(step.kernel, device) for step in steps if isinstance(step, Launch)} - _compiled
    if len(new) > 1:
        with ThreadPoolExecutor() as pool:
            loads = pool.map(load, [kernel for kernel, _ in new])
            list(display.progress(loads, len(new), "Compiling") if shown else loads)
    if len(_compiled) > MOST_REMEMBERED:
        _compiled.clear()
    _compiled.update(new)


def check_scalars(problem: AnyProblem, alpha: Any, beta: Any, out: Any) -> tuple[complex, complex]:
    dtype = problem.dtype
    alpha, beta = options.scalar("alpha", alpha, dtype), options.scalar("beta", beta, dtype)
    if beta != 0 and out is None:
        raise ValueError(f"beta={beta} scales the old contents of out. Pass out.")
    return alpha, beta
