"""The cuDNN engine. It hands cuDNN only what cuDNN is known to get right.

That is dense, aligned tensors under 2**31 bytes, with equal zero padding at both ends: with unequal
padding, cuDNN 9.19 returned wrong weight gradients. Anything else is copied into that form, and
bias, alpha and beta are applied by our own kernel on the way out.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cupyconv.arrays import Array, Shape
from cupyconv.candidate import (
    BIAS,
    FIRST,
    RESULT,
    SCRATCH,
    SECOND,
    Call,
    Candidate,
    Card,
    Launch,
    UnsupportedError,
)
from cupyconv.libraries import cudnn
from cupyconv.lowering import Correlation, View, no_bias
from cupyconv.options import Pairs
from cupyconv.pool_problem import PoolProblem
from cupyconv.problem import Problem
from cupyconv.raw_kernels import finish

MOST_BYTES = 2**31 - 1  # some of cuDNN's kernels have had 32-bit offsets
OPERATIONS = {"y": "fprop", "x": "dgrad", "w": "wgrad"}

# cuDNN adds in one float32 register, and tensor cores truncate as they add: on positive data the
# H100 loses 6e-9 a term, and twice that in TF32. Longer sums than these run in float64.
MOST_TERMS = {"float32": 2**17, "float16": 150_000, "bfloat16": 600_000, "tf32": 60_000}

# H100, 16-bit channels-last data; TF32 runs at half the rate.
FLOPS_PER_MULTIPROCESSOR = 5.4e12  # from 128 filters and 32 channels on
BYTES_PER_SECOND = 2.6e12
LAUNCH_SECONDS, HOST_SECONDS = 1.2e-5, 4.5e-5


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
        return Candidate("cudnn", method, max(seconds, HOST_SECONDS), launches, tuple(self.scratch))

    def _padded(
        self, array: Array, pads: Pairs, flip: bool
    ) -> tuple[Shape, list[finish.Dimension]]:
        """The shape of the dense copy, and the dimensions for reading `array` out of that."""
        every = [(0, 0)] * (len(array.shape) - len(pads)) + list(pads)
        shape = tuple([size + sum(pair) for size, pair in zip(array.shape, every, strict=True)])
        if math.prod(shape) * self.result_type.itemsize > MOST_BYTES:
            raise UnsupportedError("takes arrays under 2 GiB")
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
        return View(slot, self.dtype, 0, 0, 0, 0)


def _view(array: Array, slot: int, flip: bool = False) -> View:
    last = sum((n - 1) * step for n, step in zip(array.shape[2:], array.steps[2:], strict=True))
    return View(slot, array.dtype, last if flip else 0, 0, 0, 0)


def _planar(values: Shape, rank: int, unit: int = 1) -> Shape:
    """cuDNN has no 1-D operations, so one spatial axis gets another in front of it."""
    return (*values[:-1], unit, values[-1]) if rank == 1 else values


def _require(dtype: np.dtype[Any], rank: int) -> None:
    if dtype.char not in cudnn.TYPES:
        raise UnsupportedError("takes only real floats")
    if rank > 3:
        raise UnsupportedError("takes up to 3 spatial axes")
    if reason := cudnn.missing():
        raise UnsupportedError(reason)


def candidates(c: Correlation, card: Card, count: int) -> list[Candidate]:
    problem, settings = c.problem, c.problem.settings
    dtype, tf32 = _arithmetic(c, card)
    if settings.algo == "auto" and not _suits_auto(c, card, dtype):
        return []
    c.require_tuned_kind()
    _require(c.dtype, problem.rank)
    padding, extra = _split_padding(problem)

    staging = Staging(card, c.dtype, dtype, (problem.x, problem.y))
    forms: dict[str, tuple[Array, dict[str, Any]]] = {
        "x": (problem.x, {"pads": extra, "boundary": settings.boundary}),
        "w": (problem.w, {"flip": settings.flip}),
        "y": (problem.y, {}),
    }
    (first, first_form), (second, second_form), (result, form) = map(
        forms.__getitem__, problem.operation.roles
    )
    staged = [
        staging.operand(first, FIRST, **first_form),
        staging.operand(second, SECOND, **second_form),
        staging.result(result, problem.blends, bias=problem.bias, **form),
    ]
    # A lone output has no use for its stride, nor a lone tap for its dilation.
    padded = [n + sum(pads) for n, pads in zip(problem.x.shape[2:], problem.padding, strict=True)]
    stride, dilation = (
        tuple(map(min, steps, padded)) for steps in (settings.stride, settings.dilation)
    )
    job = cudnn.Convolution(
        OPERATIONS[problem.unknown],
        tuple([_planar(shape, problem.rank) for _, shape in staged]),
        dtype,
        staging.channels_last,
        _planar(padding, problem.rank, 0),
        _planar(stride, problem.rank),
        _planar(dilation, problem.rank),
        tf32,
        c.workspace_limit - sum(staging.scratch),
    )
    method = f"cuDNN's own choice, in {'TF32' if tf32 else dtype}"
    call = Call(job, tuple([slot for slot, _ in staged]))
    return [staging.candidate(call, method, _seconds(c, card, staging))]


def _arithmetic(c: Correlation, card: Card) -> tuple[np.dtype[Any], bool]:
    """The type that cuDNN is given, and whether it may round float32 to TF32."""
    tf32 = c.tf32 and c.dtype == np.float32
    # alpha may bring a sum that overflows float16 back into range. TF32 holds float16 exactly.
    widened = c.dtype == np.float16 and c.problem.blends
    widened |= c.dtype.name == "bfloat16" and card.arch < 80
    dtype, tf32 = (np.dtype(np.float32), True) if widened else (c.dtype, tf32)
    terms: float = c.solved_for_y().terms
    if c.weight_gradient and (tf32 or dtype.itemsize == 2):
        # These kernels split a sum at least so often to fill the card.
        terms /= min(max(4096 * card.multiprocessors / math.prod(c.problem.w.shape), 1), 20)
    if terms > MOST_TERMS.get("tf32" if tf32 else dtype.name, math.inf):
        return np.dtype(np.float64), False
    return dtype, tf32


def _suits_auto(c: Correlation, card: Card, dtype: np.dtype[Any]) -> bool:
    """Whether cuDNN has a fast kernel for this, and keeps the whole contract on it."""
    settings = c.problem.settings
    narrow = c.dtype.itemsize == 2 or (c.tf32 and c.dtype == np.float32)
    on_tensor_cores = narrow and dtype == c.dtype and card.arch >= 80
    wide = all(count >= 32 and count % 8 == 0 for count in (c.channels, c.filters))
    # Its kernels pad groups, and upsampled dilated filters, with zeros that would carry NaN along.
    nan_stays_local = c.groups == 1 and not (c.upsamples and max(settings.dilation) > 1)
    # With less room, the heuristic falls back on kernels that are a thousand times slower.
    has_room = c.workspace_limit >= 4 * _operand_bytes(c.problem) + 2**26
    return on_tensor_cores and wide and nan_stays_local and has_room


def _operand_bytes(problem: Problem) -> int:
    elements = sum(math.prod(array.shape) for array in (problem.x, problem.w, problem.y))
    return elements * problem.result.dtype.itemsize


def _split_padding(problem: Problem) -> tuple[Shape, Pairs]:
    """The padding that cuDNN adds at both ends, and the rest, which a copy of x must hold."""
    settings, equal, extra = problem.settings, [], []
    for axis, (before, after) in enumerate(problem.padding):
        n, k, o = (array.shape[axis + 2] for array in (problem.x, problem.w, problem.y))
        if n + before + after > MOST_BYTES // 2:
            raise UnsupportedError("takes padded axes under 2**30 cells")
        spare = n + 2 * before - (k - 1) * settings.dilation[axis] - 1
        if settings.boundary != "constant":
            both = 0
        elif spare // settings.stride[axis] + 1 == o:  # the difference is never read
            both = after = before
        else:
            both = min(before, after)
        equal.append(both)
        extra.append((before - both, after - both))
    return tuple(equal), tuple(extra)


def _seconds(c: Correlation, card: Card, staging: Staging) -> float:
    problem = c.problem
    flops = 2 * math.prod(problem.y.shape) * math.prod(problem.w.shape[1:])
    across = min(c.filters, c.channels) if c.weight_gradient else c.filters
    share = min(across / 112, 1) * min(c.channels / 32, 1) * (0.75 if c.upsamples else 1)
    rate = FLOPS_PER_MULTIPROCESSOR * card.multiprocessors * share * 2 / staging.dtype.itemsize
    streaming = _operand_bytes(problem) / BYTES_PER_SECOND
    seconds = LAUNCH_SECONDS + math.hypot(flops / rate, streaming)
    # For channels-first data cuDNN transposes all three arrays.
    return seconds if staging.channels_last else seconds + LAUNCH_SECONDS + 2.4 * streaming


def pool_candidates(problem: PoolProblem, card: Card, count: int) -> list[Candidate]:
    settings, dtype, rank = problem.settings, problem.result.dtype, len(problem.padding)
    _require(dtype, rank)
    if 0 in problem.y.shape:
        return [Candidate("cudnn", "nothing to pool", 0.0, (), ())]
    mode, padding = settings.mode, tuple([before for before, _ in problem.padding])
    pads: Pairs = ()
    if mode == "average_inc_pad" and settings.ceil_mode:
        # cuDNN would count the overhang too. With the padding as real zeros, it counts just that.
        mode, padding, pads = "average_exc_pad", (0,) * rank, problem.padding
    wide = np.float64 if math.prod(settings.window) > MOST_TERMS["float32"] else np.float32
    staging = Staging(card, dtype, np.promote_types(dtype, wide), (problem.x, problem.y))

    def job(gradient: bool, x_shape: Shape) -> cudnn.Pooling:
        x, y, window, stride = (
            _planar(v, rank) for v in (x_shape, problem.y.shape, settings.window, settings.stride)
        )
        before = _planar(padding, rank, 0)
        return cudnn.Pooling(
            gradient, x, y, staging.dtype, staging.channels_last, mode, window, before, stride
        )

    if not problem.dx:
        x, x_shape = staging.operand(problem.x, FIRST, pads)
        y, _ = staging.result(problem.y, problem.blends)
        call = Call(job(False, x_shape), (x, y))
    else:
        dy, _ = staging.operand(problem.y, SECOND)
        dx, x_shape = staging.result(problem.dx, problem.blends, pads)
        x, y = dx, dy  # an average reads neither
        if mode == "max":
            (x, _), y = staging.operand(problem.x, FIRST), staging.new(problem.y.shape)
            staging.before.append(Call(job(False, x_shape), (x, y)))
        call = Call(job(True, x_shape), (y, dy, x, dx))
    return [staging.candidate(call, f"cuDNN's pooling, in {staging.dtype}", 0.0)]
