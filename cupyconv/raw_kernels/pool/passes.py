"""One launch of a pooling kernel, as a value: the Python side of reduction.cuh."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import NOTHING, Card, Launch
from cupyconv.lowering import held, sum_type
from cupyconv.raw_kernels import finish, parameters
from cupyconv.raw_kernels.parameters import Constants, Numbers, c_type, ceil_div, divisor

# H100: the bytes that a streaming kernel moves in a second, and the instructions of one thread
# that a multiprocessor retires when most are comparisons and selections, which issue at half rate.
BYTES_PER_SECOND = 2.8e12
INSTRUCTIONS_PER_SECOND = 1.4e11


class Reduction(enum.IntEnum):
    MAX = 0
    ARGMAX = 1
    SUM = 2
    SPREAD = 3
    ROUTE = 4

    @property
    def compares(self) -> bool:
        return self in (Reduction.MAX, Reduction.ARGMAX)

    @property
    def is_gradient(self) -> bool:
        return self in (Reduction.SPREAD, Reduction.ROUTE)


class Average(enum.IntEnum):
    NO_AVERAGE = 0
    WHOLE = 1
    COUNTED = 2


class Line(NamedTuple):
    """One axis of the forward pooling."""

    inputs: int
    outputs: int
    window: int = 1
    stride: int = 1
    before: int = 0
    counted: tuple[int, int] | None = None  # the cells that an average counts

    @property
    def is_pooled(self) -> bool:
        return self.window > 1 or self.stride > 1

    @property
    def is_global(self) -> bool:
        return (self.window, self.outputs, self.before) == (self.inputs, 1, 0)

    @property
    def is_cut_short(self) -> bool:
        """Whether some window's average counts fewer cells than the window has."""
        end = (self.outputs - 1) * self.stride - self.before + self.window
        return bool(self.counted and (-self.before < self.counted[0] or end > self.counted[1]))


class Buffer(NamedTuple):
    array: int
    dtype: np.dtype[Any]
    steps: tuple[int, ...]
    misalignment: int = 0


class Offer(NamedTuple):
    """A kernel's way to run a pass. Only the winner's launch is built."""

    seconds: float
    launch: Callable[[], Launch]


class Pass(NamedTuple):
    reduction: Reduction
    lines: tuple[Line, ...]  # slowest first
    source: Buffer
    target: Buffer
    codes: Buffer | None = None

    @property
    def sources(self) -> list[int]:
        return [line.outputs if self.reduction.is_gradient else line.inputs for line in self.lines]

    @property
    def targets(self) -> list[int]:
        return [line.inputs if self.reduction.is_gradient else line.outputs for line in self.lines]

    def joined(self) -> Pass:
        """The same pass, with neighbouring unpooled axes as one where they are one run."""
        buffers = [buffer for buffer in (self.source, self.target, self.codes) if buffer]
        lines: list[Line] = []
        kept: list[int] = []
        for axis, line in enumerate(self.lines):
            if line.inputs == 1 and not line.is_pooled:
                continue
            if (
                kept
                and not (line.is_pooled or lines[-1].is_pooled)
                and all(b.steps[kept[-1]] == line.inputs * b.steps[axis] for b in buffers)
            ):
                kept.pop()
                size = lines.pop().inputs * line.inputs
                line = Line(size, size)
            lines.append(line)
            kept.append(axis)
        moved = [b._replace(steps=tuple([b.steps[a] for a in kept or [0]])) for b in buffers]
        return Pass(self.reduction, tuple(lines) or self.lines[:1], *moved)

    def seconds(self, card: Card, instructions: Any, stores: Any = 1) -> Any:
        """For numbers, or arrays of them. Each sector of the target is written `stores` times."""
        read = math.prod(self.sources) * self.source.dtype.itemsize
        written = math.prod(self.targets) * self.target.dtype.itemsize
        moving = np.maximum(read + written, float(written) * stores) / BYTES_PER_SECOND
        computing = instructions / (INSTRUCTIONS_PER_SECOND * card.multiprocessors)
        return finish.LAUNCH_SECONDS + np.hypot(moving, computing)

    def launch(
        self,
        source: tuple[str, str],
        card: Card,
        jobs: list[int],
        lanes: int,
        threads: int,
        constants: Constants,
    ) -> Launch:
        """Launch a kernel with `lanes` threads for each job, and so many jobs along each axis."""
        codes = self.codes or Buffer(NOTHING, np.dtype(np.uint8), (0,) * len(jobs))
        params = [math.prod(jobs)]
        for axis, (line, *sizes) in enumerate(
            zip(self.lines, self.sources, self.targets, strict=True)
        ):
            params += [*divisor(jobs[axis]), *sizes, line.window, line.before]
            params += [*divisor(line.stride), *(line.counted or (0, 0))]
            params += [buffer.steps[axis] for buffer in (self.source, codes, self.target)]

        dtype = self.source.dtype if self.reduction.compares else self.target.dtype
        exact = self.reduction.compares and dtype.kind in "iub"
        average = Average.NO_AVERAGE
        if any(line.counted for line in self.lines):
            cut_short = any(line.is_cut_short for line in self.lines)
            average = Average.COUNTED if cut_short else Average.WHOLE
        constants = {
            "THREADS": threads,
            "RANK": len(jobs),
            "REDUCTION": self.reduction,
            "AVERAGE": average,
            "NUMBER_TYPE": c_type(dtype if exact else sum_type(dtype)),
            **constants,
        }
        reach = max(a.inputs + a.window + (a.outputs + 64) * a.stride for a in self.lines)
        x, w, y = (held(b.array, b.dtype) for b in (self.source, codes, self.target))
        arrays = (x, w, w._replace(array=NOTHING), y)
        blocks = ceil_div(math.prod(jobs) * lanes, threads)
        numbers = Numbers(dtype, reach)
        return parameters.launch(source, card, numbers, arrays, constants, params, blocks, threads)


def code_type(lines: tuple[Line, ...]) -> np.dtype[Any]:
    """The narrowest type with a field for each axis's tap, and a spare top bit."""
    return np.min_scalar_type(1 << sum((line.window - 1).bit_length() for line in lines))
