"""The keyword options of a call: their names, their values, and the checks that need no shapes."""

from __future__ import annotations

import difflib
import enum
import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex, TypeAlias, TypedDict

import numpy as np

PADDINGS = ("valid", "same", "half", "full", "causal")
BOUNDARIES = ("constant", "reflect", "symmetric", "edge", "wrap")
ALGOS = ("auto", "gemm", "direct", "fft", "cudnn")
OWN_KERNELS = ("direct", "gemm")  # the engines that compute the plain sum
PRECISIONS = ("full", "tf32")
POOL_ALGOS = ("auto", "direct", "cudnn")
POOL_MODES = ("max", "sum", "average_inc_pad", "average_exc_pad")

# Keeps the product of any two of stride, dilation and padding within the kernels' 64 bits.
MAX_STEP = 2**31 - 1

PerAxis: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Padding: TypeAlias = str | SupportsIndex | Sequence[PerAxis]
Pairs: TypeAlias = tuple[tuple[int, int], ...]


class Options(TypedDict, total=False):
    """The keywords that every convolution call takes; docs/api.md explains them."""

    stride: PerAxis
    dilation: PerAxis
    padding: Padding
    boundary: str
    groups: SupportsIndex
    unshared: bool
    flip: bool
    channels_last: bool
    algo: str
    precision: str
    out: Any
    alpha: complex
    beta: complex
    workspace_limit: SupportsIndex | None


class Order(enum.IntEnum):
    """The order in which an output's terms are added. ordered.cuh defines SciPy's two."""

    ANY = 0
    NDIMAGE = 1
    NDIMAGE_1D = 2


@dataclass(frozen=True)
class Recipe:
    """What an adapter passes as `algo`: a choice of engines, and details that the options lack.

    All but `engines` are for `conv` alone.
    """

    engines: tuple[str, ...] = ALGOS[1:]  # those that may compute it
    dtype: np.dtype[Any] | None = None  # that it is computed for, if not the operands' common type
    result_dtype: np.dtype[Any] | None = None  # if not `dtype`
    fill: complex = 0  # the value of a constant boundary
    conjugate: bool = False  # the filters
    order: Order = Order.ANY


@dataclass(frozen=True)
class Settings:
    """Checked options, with one entry for each spatial axis."""

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: str | Pairs
    boundary: str
    groups: int
    unshared: bool
    flip: bool
    channels_last: bool
    algo: str
    recipe: Recipe
    precision: str
    workspace_limit: int | None


@dataclass(frozen=True)
class PoolSettings:
    """Checked options of pooling, with one entry for each spatial axis."""

    window: tuple[int, ...]
    stride: tuple[int, ...]
    padding: str | Pairs
    mode: str
    ceil_mode: bool
    channels_last: bool
    algo: str
    may_be_empty: bool  # a window that does not fit gives no outputs, and no error


def freeze(value: Any) -> Any:
    """Turn lists and arrays into tuples, so that they can key a cache."""
    if type(value) in (int, str) or value is None:
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, (list, tuple, range)):
        return tuple(map(freeze, value))
    if isinstance(value, float):
        return value if value == value else math.nan  # the one NaN, which finds itself in a cache
    return value if isinstance(value, Hashable) else repr(value)  # which every check will refuse


def check(options: Mapping[str, Any], rank: int) -> Settings:
    """Check the options of a call on `rank` spatial axes, and fill in the defaults."""
    for name in options.keys() - Options.__optional_keys__:
        known = sorted(Options.__optional_keys__)
        close = difflib.get_close_matches(name, known, n=1)
        remedy = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."
        raise TypeError(f"there is no option {name!r}. {remedy}")
    limit, algo = options.get("workspace_limit"), options.get("algo", "auto")
    if isinstance(algo, Recipe):
        recipe = algo
    else:
        recipe = Recipe() if choice("algo", algo, ALGOS) == "auto" else Recipe((str(algo),))
    return Settings(
        stride=per_axis("stride", options.get("stride", 1), rank, least=1),
        dilation=per_axis("dilation", options.get("dilation", 1), rank, least=1),
        padding=_padding(options.get("padding", "valid"), rank),
        boundary=choice("boundary", options.get("boundary", "constant"), BOUNDARIES),
        groups=integer("groups", options.get("groups", 1), least=1),
        unshared=_flag("unshared", options.get("unshared", False)),
        flip=_flag("flip", options.get("flip", False)),
        channels_last=_flag("channels_last", options.get("channels_last", False)),
        algo="auto" if len(recipe.engines) > 1 else recipe.engines[0],
        recipe=recipe,
        precision=choice("precision", options.get("precision", "full"), PRECISIONS),
        workspace_limit=None if limit is None else integer("workspace_limit", limit, least=0),
    )


def check_pool(window: Any, options: Mapping[str, Any], rank: int) -> PoolSettings:
    stride = options.get("stride")
    return PoolSettings(
        window=per_axis("window", window, rank, least=1),
        stride=per_axis("stride", window if stride is None else stride, rank, least=1),
        padding=_padding(options.get("padding", 0), rank),
        mode=choice("mode", options.get("mode", "max"), POOL_MODES),
        ceil_mode=_flag("ceil_mode", options.get("ceil_mode", False)),
        channels_last=_flag("channels_last", options.get("channels_last", False)),
        algo=choice("algo", options.get("algo", "auto"), POOL_ALGOS),
        may_be_empty=options.get("may_be_empty", False),
    )


def integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} takes integers, not {value!r}.") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}.")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most}, not {number}.")
    return number


def per_axis(name: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
    return tuple(integer(name, entry, least, MAX_STEP) for entry in _entries(name, value, rank))


def scalar(name: str, value: Any, dtype: np.dtype[Any]) -> complex:
    """Check `alpha` or `beta` against the type of the result."""
    if isinstance(value, (np.ndarray, np.generic)) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, (int, float, complex)):
        raise TypeError(f"{name} must be a Python or NumPy number, not {type(value).__name__}.")
    if dtype.kind == "c":
        return complex(value)
    if value.imag != 0:
        raise ValueError(f"{name}={value} is complex, but the result is {dtype}. Cast an operand.")
    if dtype.kind not in "iu":
        return float(value.real)
    if value.real % 1 != 0:
        raise ValueError(
            f"{name}={value} is no integer, but the result is {dtype}. Cast an operand to float."
        )
    return int(value.real)


def _entries(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(
            f"{name}={value} has {len(value)} entries, but there are {rank} spatial axes. "
            "Give one integer, or one entry for each axis."
        )
    return value


def _padding(value: Any, rank: int) -> str | Pairs:
    if isinstance(value, str):
        return choice("padding", value, PADDINGS)
    pairs = []
    for entry in _entries("padding", value, rank):
        if isinstance(entry, tuple) and len(entry) != 2:
            raise ValueError(f"padding takes an integer or (before, after) per axis, not {entry}.")
        before, after = per_axis("padding", entry, 2, least=0)
        pairs.append((before, after))
    return tuple(pairs)


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return str(value)


def _flag(name: str, value: Any) -> bool:
    if value not in (False, True):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)
