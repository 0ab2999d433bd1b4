"""Builds launches: the types that a kernel is compiled for, and the record that it is passed.

After its scalars, a kernel's `Params` is nothing but 64-bit integers. Each function here that
returns a list gives the fields of the like-named struct in geometry.cuh, in order.
"""

from __future__ import annotations

import functools
import math
import struct
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cupyconv.caches import cached
from cupyconv.candidate import Card, Kernel, Launch
from cupyconv.lowering import Axis, Correlation, View, sum_type
from cupyconv.options import BOUNDARIES, Order

Constants: TypeAlias = dict[str, int | str]

NARROW_LIMIT = 2**31

_FLOAT_TYPES = {
    "e": "Half",
    "E": "Bfloat",
    "f": "float",
    "d": "double",
    "F": "Complex<float>",
    "D": "Complex<double>",
}


class Numbers(NamedTuple):
    """What a launch needs to know of work that is not a correlation."""

    dtype: np.dtype[Any]  # sets the type that sums run in
    reach: int  # the largest count or coordinate


def ceil_div(a: Any, b: Any) -> Any:
    """For integers, or arrays of them."""
    return -(-a // b)


def rounded_up(size: Any, unit: Any) -> Any:
    return ceil_div(size, unit) * unit


def lesser(a: Any, b: Any) -> Any:
    """For numbers, or arrays of them. A refit has numbers, on which NumPy's own is slow."""
    return np.minimum(a, b) if type(a) is np.ndarray or type(b) is np.ndarray else min(a, b)


def greater(a: Any, b: Any) -> Any:
    return np.maximum(a, b) if type(a) is np.ndarray or type(b) is np.ndarray else max(a, b)


def power_of_two(count: int, most: int) -> int:
    """The least one that is not below `count`, unless that passes `most`."""
    return min(1 << (count - 1).bit_length(), most)


@functools.cache
def c_type(dtype: np.dtype[Any]) -> str:
    """The name that numbers.cuh has for a type. A bool is a byte that holds 0 or 1."""
    return (
        _FLOAT_TYPES.get(dtype.char) or f"{'i' if dtype.kind == 'i' else 'u'}{8 * dtype.itemsize}"
    )


def divisor(value: int) -> list[int]:
    return [value, (2**32 - 1) // value]


def divisors(*values: int) -> list[int]:
    return [field for value in values for field in divisor(value)]


def view(v: View) -> list[int]:
    return [v.offset, v.outer, v.group, v.channel]


def axis(a: Axis) -> list[int]:
    lead = ceil_div(a.before, a.up)
    return [
        *(a.inputs, a.taps, a.stride, lead, lead * a.up - a.before),
        *divisor(math.gcd(a.up, a.dilation)),
        *divisor(a.tap_step),
        a.input_step,
        pow(-a.input_step, -1, a.tap_step),
        *(a.x_stride, a.w_stride, a.y_stride),
    ]


def boundary(name: str) -> int:
    return BOUNDARIES.index(name)


def words_of(number: NDArray[Any], count: int) -> list[int]:
    """A field that is no integer, filled out to `count` words."""
    return list(struct.unpack(f"{count}q", number.tobytes().ljust(8 * count, b"\0")))


def edges(c: Correlation) -> list[int]:
    return [boundary(c.boundary), *words_of(np.array(c.fill, c.dtype).astype(sum_type(c.dtype)), 2)]


def order(c: Correlation) -> Constants:
    """The constants of ordered.cuh."""
    line = max(range(len(c.axes)), key=lambda a: c.axes[a].taps)
    return {"ORDER": c.order, "LINE_AXIS": line if c.order == Order.NDIMAGE_1D else 0}


def launch(
    source: tuple[str, str],
    card: Card,
    c: Correlation | Numbers,
    arrays: tuple[View, ...],
    constants: Constants,
    params: list[int],
    blocks: int,
    threads: int,
    shared_bytes: int = 0,
    most_shared_bytes: int = 0,
) -> Launch:
    """Launch the kernel (file, name) on (x, w, bias, any others, y), as a step in computing `c`.

    `most_shared_bytes` is for a kernel whose launches differ in their shared memory.
    """
    x, w, bias, *_, y = arrays
    # `Params` is aligned to 16 bytes.
    words = len(params) + len(params) % 2
    kernel = _kernel(
        source,
        card.arch,
        (x.dtype, w.dtype, bias.dtype, y.dtype, c.dtype),
        max(4 * c.reach, blocks * threads) < NARROW_LIMIT,
        ("PARAM_WORDS", *constants),
        (words, *constants.values()),
        most_shared_bytes or shared_bytes,
    )
    record = struct.pack(f"{len(params)}q", *params).ljust(8 * words, b"\0")
    return Launch(kernel, blocks, threads, shared_bytes, tuple([v.array for v in arrays]), record)


@cached(1024)  # similar problems ask for the same few
def _kernel(
    source: tuple[str, str],
    arch: int,
    dtypes: tuple[np.dtype[Any], ...],
    narrow: bool,
    names: tuple[str, ...],
    values: tuple[int | str, ...],
    shared_bytes: int,
) -> Kernel:
    x, w, bias, y, result = dtypes
    compiled_in = {
        "ARCH": arch,
        "X_TYPE": c_type(x),
        "W_TYPE": c_type(w),
        "BIAS_TYPE": c_type(bias),
        "Y_TYPE": "Flag" if y.kind == "b" != result.kind else c_type(y),
        "VALUE_TYPE": c_type(sum_type(result)),
        "INDEX_TYPE": "i32" if narrow else "i64",
        **{n: v if isinstance(v, str) else int(v) for n, v in zip(names, values, strict=True)},
    }
    return Kernel(*source, tuple(compiled_in.items()), shared_bytes)
