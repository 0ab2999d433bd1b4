"""The copies around a call to cuDNN, and the limits on what it is given."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cupyconv.arrays import Array, Shape
from cupyconv.candidate import (
    BIAS,
    RESULT,
    SCRATCH,
    Call,
    Candidate,
    Card,
    Launch,
    UnsupportedError,
)
from cupyconv.libraries import cudnn
from cupyconv.lowering import View, held, no_bias
from cupyconv.options import Pairs
from cupyconv.raw_kernels import finish

MOST_BYTES = 2**31 - 1  # some of cuDNN's kernels have had 32-bit offsets

# cuDNN adds in one float32 register, and tensor cores truncate as they add: on positive data the
# H100 loses 6e-9 a term. In TF32 it loses twice that, and some kernels another 7e-4 by truncating
# their operands. Longer sums than these would break the contract, and run in float64.
MOST_TERMS = {"float32": 2**17, "float16": 80_000, "bfloat16": 300_000, "tf32": 16_000}

# A call costs the host some 50 us, which only other queued work can hide. So it has to gain more
# than it could on a call this short.
LEAST_SECONDS = 1.2e-5


class Staging:
    """Collects the copies that bring arrays into cuDNN's form, and the result back."""

    def __init__(
        self,
        card: Card,
        result_type: np.dtype[Any],
        dtype: np.dtype[Any],
        data: tuple[Array, Array],
    ) -> None:
        self.card, self.result_type, self.dtype = card, result_type, dtype
        self.channels_last = any(array.channels_are_fastest for array in data)
        self.before: list[Launch | Call] = []
        self.after: list[Launch] = []
        self.scratch: list[int] = []

    def operand(
        self,
        array: Array,
        slot: int,
        pads: Pairs = (),
        boundary: str = "constant",
        flip: bool = False,
    ) -> tuple[int, Shape]:
        """Where cuDNN finds an operand, padded and flipped, and its shape there."""
        shape, dimensions = self._padded(array, pads, flip)
        if not flip and self._is_ready(array, shape):
            return slot, shape
        copy = self.new(shape)
        dimensions = [
            finish.Dimension(size, d.y_stride, d.x_stride, 0, d.pads)
            for size, d in zip(shape, dimensions, strict=True)
        ]
        arrays = (_view(array, slot, flip), no_bias(self.result_type), self._view(copy))
        self.before.append(
            finish.launch(self.card, self.result_type, dimensions, arrays, boundary, extends=True)
        )
        return copy, shape

    def result(
        self,
        array: Array,
        blends: bool,
        pads: Pairs = (),
        boundary: str = "constant",
        flip: bool = False,
        bias: Array | None = None,
    ) -> tuple[int, Shape]:
        """Where cuDNN writes the result, padding included, and its shape there."""
        shape, dimensions = self._padded(array, pads, flip)
        if not (flip or blends or bias) and self._is_ready(array, shape):
            return RESULT, shape
        sums = self.new(shape)
        if bias:
            dimensions[1] = dimensions[1]._replace(bias_stride=bias.steps[0])
        offsets = _view(bias, BIAS) if bias else no_bias(self.result_type)
        arrays = (self._view(sums), offsets, _view(array, RESULT, flip))
        self.after.append(finish.launch(self.card, self.result_type, dimensions, arrays, boundary))
        return sums, shape

    def new(self, shape: Shape) -> int:
        self.scratch.append(math.prod(shape) * self.dtype.itemsize)
        return SCRATCH + len(self.scratch) - 1

    def candidate(self, call: Call, method: str, seconds: float) -> Candidate:
        seconds += 2 * sum(self.scratch) / finish.BYTES_PER_SECOND
        seconds += finish.LAUNCH_SECONDS * (len(self.before) + len(self.after))
        launches = (*self.before, call, *self.after)
        return Candidate(
            "cudnn", method, max(seconds, LEAST_SECONDS), launches, tuple(self.scratch)
        )

    def _padded(
        self, array: Array, pads: Pairs, flip: bool
    ) -> tuple[Shape, list[finish.Dimension]]:
        """The shape of the dense copy, and the dimensions for reading `array` out of that."""
        every = [(0, 0)] * (len(array.shape) - len(pads)) + list(pads)
        shape = tuple([size + sum(pair) for size, pair in zip(array.shape, every, strict=True)])
        if math.prod(shape) * self.dtype.itemsize > MOST_BYTES:
            raise UnsupportedError(f"takes arrays under 2 GiB, here as {self.dtype}")
        steps = [-step if flip and axis > 1 else step for axis, step in enumerate(array.steps)]
        fields = zip(
            array.shape, cudnn.steps_of(shape, self.channels_last), steps, every, strict=True
        )
        return shape, [finish.Dimension(n, dense, step, 0, pair) for n, dense, step, pair in fields]

    def _is_ready(self, array: Array, shape: Shape) -> bool:
        steps = zip(shape, array.steps, cudnn.steps_of(shape, self.channels_last), strict=True)
        dense = all(size == 1 or step == wanted for size, step, wanted in steps)
        return dense and (array.shape, array.dtype, array.misalignment) == (shape, self.dtype, 0)

    def _view(self, slot: int) -> View:
        return held(slot, self.dtype)


def _view(array: Array, slot: int, flip: bool = False) -> View:
    last = sum((n - 1) * step for n, step in zip(array.shape[2:], array.steps[2:], strict=True))
    return View(slot, array.dtype, last if flip else 0, 0, 0, 0)


def planar(values: Shape, rank: int, unit: int = 1) -> Shape:
    """cuDNN has no 1-D operations, so one spatial axis gets another in front of it."""
    return (*values[:-1], unit, values[-1]) if rank == 1 else values


def require(dtype: np.dtype[Any], rank: int) -> None:
    if dtype.char not in cudnn.TYPES:
        raise UnsupportedError("takes only real floats")
    if rank > 3:
        raise UnsupportedError("takes up to 3 spatial axes")
    if reason := cudnn.missing():
        raise UnsupportedError(reason)
