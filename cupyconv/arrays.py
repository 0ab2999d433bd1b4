"""What planning knows about an array, and the checks on arrays that every call makes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

MAX_RANK = 8
MAX_ELEMENTS = 2**44  # far beyond any memory, and keeps every offset within 64 bits

Shape: TypeAlias = tuple[int, ...]


class Array(NamedTuple):
    """All that planning may know about an array."""

    shape: Shape
    strides: Shape  # in bytes
    dtype: np.dtype[Any]
    device: int | None  # None on the host
    misalignment: int  # the address, modulo 16

    def transposed(self, order: Sequence[int]) -> Array:
        shape = tuple([self.shape[axis] for axis in order])
        return Array(shape, tuple([self.strides[axis] for axis in order]), *self[2:])

    def split(self, shape: Shape) -> Array:
        """The view of this shape, which may only split axes, and add or drop those of size one."""
        axes = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] > 1]
        strides, left, stride = [], 1, self.dtype.itemsize
        for size in reversed(shape):
            if left == 1 < size:
                left, stride = axes.pop()
            strides.append(stride)
            left, stride = left // size, stride * size
        return Array(shape, tuple(reversed(strides)), *self[2:])

    @property
    def steps(self) -> Shape:
        """The strides in elements."""
        return tuple([stride // self.dtype.itemsize for stride in self.strides])

    @property
    def channels_are_fastest(self) -> bool:
        """Whether an (N, C, *n) array is beyond doubt channels-last in memory."""
        cells = zip(self.shape[2:], self.strides[2:], strict=True)
        spatial = [abs(stride) for size, stride in cells if size > 1 and stride]
        return self.shape[1] > 1 and 0 < abs(self.strides[1]) < min(spatial, default=0)

    @property
    def span(self) -> tuple[int, int]:
        """The bytes that the array lies within, counted from its first element."""
        if 0 in self.shape:
            return 0, 0
        reach = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(r, 0) for r in reach), sum(max(r, 0) for r in reach) + self.dtype.itemsize


def dense_steps(shape: Sequence[int], slowest_first: Iterable[int] | None = None) -> Shape:
    """The strides, in elements, of an array with no gaps and its axes in this order."""
    steps, step = [0] * len(shape), 1
    for axis in reversed(list(slowest_first or range(len(shape)))):
        steps[axis] = step
        step *= max(shape[axis], 1)
    return tuple(steps)


@contextlib.contextmanager
def explained(call: str, arrays: Mapping[str, Array | None], layout: str) -> Iterator[None]:
    """Adds the call, its arrays and how they are read to the message of a failed check."""
    try:
        yield
    except (TypeError, ValueError) as error:
        lines = [f"{call}: {error}"]
        lines += [f"  {name}: {a.shape} {a.dtype}" for name, a in arrays.items() if a]
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind("\n".join([*lines, f"  {layout}"])) from None


def spatial_rank(name: str, array: Array) -> int:
    rank = len(array.shape) - 2
    if not 1 <= rank <= MAX_RANK:
        raise ValueError(
            f"{name} needs a batch axis, a channel axis and 1 to {MAX_RANK} "
            "spatial axes. One plain image or volume is a[None, None]."
        )
    return rank


def check_placement(arrays: list[Array]) -> None:
    devices = {array.device for array in arrays}
    if devices == {None}:
        return
    if None in devices:
        raise TypeError("NumPy and CuPy arrays are mixed. Move all with cupy.asarray or asnumpy.")
    if len(devices) > 1:
        raise ValueError(f"the arrays are on different GPUs: {devices}. Move them to one.")
    for array in arrays:
        if math.gcd(array.misalignment, *array.strides) % array.dtype.itemsize:
            raise ValueError("an array's elements are not aligned to their size. Pass a copy.")


def result_type(dtypes: list[np.dtype[Any]], sums: bool = True) -> np.dtype[Any]:
    for dtype in dtypes:
        if dtype.char not in "?bBhHiIlLqQefdFD" and dtype.name != "bfloat16":
            raise TypeError(f"{dtype} is not supported. Use an integer, float or complex type.")
    try:
        result = np.result_type(*dtypes)
    except TypeError:
        raise TypeError("the arrays have no common type. Cast one of them.") from None
    if result.kind == "b" and sums:
        raise TypeError("sums of bool are not defined. Cast an operand to an integer or a float.")
    return result


def result_array(
    shape: Shape, dtype: np.dtype[Any], out: Array | None, first: Array, channel: int, last: bool
) -> Array:
    """`out` once it is checked, or else a new array in the memory order of the first operand.

    `first` is (N, C, *n). The result has its channels on axis `channel`, the final one if `last`.
    """
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ValueError(f"the result would be {shape}, past the limit of 2**44 elements.")
    if out:
        _check_out(out, shape, dtype)
        return out
    axes = list(range(len(shape)))  # in doubt, the shape's own order
    if last:
        clear = first.shape[1] > 1 and math.prod(first.shape[2:]) > 1 and all(first.strides[1:])
        if clear and not first.channels_are_fastest:
            axes.insert(channel - len(first.shape[2:]), axes.pop())
    elif first.channels_are_fastest:
        axes.append(axes.pop(channel))
    strides = tuple([step * dtype.itemsize for step in dense_steps(shape, axes)])
    return Array(shape, strides, dtype, first.device, 0)


def _check_out(out: Array, shape: Shape, dtype: np.dtype[Any]) -> None:
    if out.shape != shape:
        raise ValueError(f"out must have the result's shape, {shape}.")
    if out.dtype != dtype:
        raise TypeError(f"out must have the result's type, {dtype}. Cast it, or the operands.")
    reach = dtype.itemsize
    for stride, size in sorted(zip(map(abs, out.strides), shape, strict=True)):
        if size > 1 and stride < reach and 0 not in shape:
            raise ValueError("out's elements overlap one another. Pass an array, not a broadcast.")
        reach += (size - 1) * stride
