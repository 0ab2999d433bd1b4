"""The rows of a benchmark: a case from workloads.toml in one precision, memory order and pass."""

from __future__ import annotations

import csv
import itertools
import math
import operator
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cupy as cp
import ml_dtypes
import numpy as np

import cupyconv as cc

HERE = Path(__file__).parent
DTYPES = {"fp32": "f4", "fp64": "f8", "tf32": "f4", "bf16": ml_dtypes.bfloat16, "fp16": "f2"}
SIGNAL_DTYPES = {"fp32": "f4", "fp64": "f8", "c64": "c8", "u8": "u1"}
LAYOUTS = ("first", "last")
PASSES = ("forward", "grad_input", "grad_weight", "both")  # "both" is pooling and its gradient


class Row(NamedTuple):
    family: str
    case: str
    precision: str
    layout: str
    direction: str
    x_shape: tuple[int, ...]
    w_shape: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that a user would write: only those that differ from their defaults."""
        options: dict[str, Any] = {"precision": "tf32"} if self.precision == "tf32" else {}
        for name, default in (("stride", 1), ("padding", 0), ("dilation", 1)):
            if set(getattr(self, name)) != {default}:
                options[name] = getattr(self, name)
        return options | ({"groups": self.groups} if self.groups > 1 else {})

    @property
    def y_shape(self) -> tuple[int, ...]:
        x, w = (np.broadcast_to(0.0, shape) for shape in (self.x_shape, self.w_shape))
        return cc.plan(cc.conv, x, w, **self.options).shape

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.y_shape) * math.prod(self.w_shape[1:])

    @property
    def bytes(self) -> int:
        elements = sum(map(math.prod, (self.x_shape, self.w_shape, self.y_shape)))
        return elements * np.dtype(DTYPES[self.precision]).itemsize

    def arrays(self) -> tuple[Any, ...]:
        """Random x, w and dy."""
        return random_arrays(self, self.x_shape, self.w_shape, self.y_shape)

    def calls(self, x: Any, w: Any, dy: Any) -> list[tuple[Any, ...]]:
        """What is timed: each of cupyconv's functions, then its positional arguments."""
        return {
            "forward": [(cc.conv, x, w)],
            "grad_input": [(cc.conv_grad_input, dy, w, self.x_shape)],
            "grad_weight": [(cc.conv_grad_weight, x, dy, self.w_shape)],
        }[self.direction]


class PoolRow(NamedTuple):
    family: str
    case: str
    precision: str
    layout: str
    direction: str
    x_shape: tuple[int, ...]
    window: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    mode: str

    flops = 0

    @property
    def options(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.padding, "mode": self.mode}

    @property
    def y_shape(self) -> tuple[int, ...]:
        return cc.plan(
            cc.pool, np.broadcast_to(0.0, self.x_shape), self.window, **self.options
        ).shape

    @property
    def bytes(self) -> int:
        """The gradient of a maximum reads x again."""
        x, y = math.prod(self.x_shape), math.prod(self.y_shape)
        elements = x + y if self.direction == "forward" else 2 * (x + y) + x * (self.mode == "max")
        return elements * np.dtype(DTYPES[self.precision]).itemsize

    def arrays(self) -> tuple[Any, ...]:
        """Random x and dy."""
        return random_arrays(self, self.x_shape, self.y_shape)

    def calls(self, x: Any, dy: Any) -> list[tuple[Any, ...]]:
        both = [(cc.pool, x, self.window), (cc.pool_grad, x, dy, self.window)]
        return both[:1] if self.direction == "forward" else both


class SignalRow(NamedTuple):
    family: str
    case: str
    precision: str
    layout: str
    direction: str
    x_shape: tuple[int, ...]
    taps: tuple[int, ...]
    call: str  # a SciPy function; if empty, a "same" convolution by any means
    axis: int | None

    @property
    def options(self) -> dict[str, Any]:
        return (
            {"mode": "same"} if not self.call else {} if self.axis is None else {"axis": self.axis}
        )

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.x_shape) * math.prod(self.taps)

    @property
    def bytes(self) -> int:
        return 2 * math.prod(self.x_shape) * np.dtype(SIGNAL_DTYPES[self.precision]).itemsize

    def arrays(self) -> tuple[Any, ...]:
        """A random array and filter of the row's type. For ndimage, bytes meet float64 weights."""
        random, dtype = cp.random.default_rng(0), SIGNAL_DTYPES[self.precision]
        if dtype != "u1":
            parts = (random.standard_normal((2, *shape)) for shape in (self.x_shape, self.taps))
            return tuple((re + 1j * im if dtype == "c8" else re).astype(dtype) for re, im in parts)
        x, w = ((256 * random.random(shape)).astype(dtype) for shape in (self.x_shape, self.taps))
        return x, w / w.sum() if self.call.startswith("ndimage") else w

    def calls(self, x: Any, w: Any) -> list[tuple[Any, ...]]:
        return [(operator.attrgetter(self.call or "signal.convolve")(cc), x, w)]


AnyRow = Row | PoolRow | SignalRow


def random_arrays(row: Row | PoolRow, *shapes: tuple[int, ...]) -> tuple[Any, ...]:
    """A channels-last array keeps its channels-first shape."""
    random, last = cp.random.default_rng(0), row.layout == "last"

    def make(shape: tuple[int, ...]) -> Any:
        array = random.standard_normal((shape[0], *shape[2:], shape[1]) if last else shape)
        array = array.astype(DTYPES[row.precision])
        return cp.moveaxis(array, -1, 1) if last else array

    return tuple(map(make, shapes))


def rows(
    names: Sequence[str], precisions: Sequence[str], layouts: Sequence[str], passes: Sequence[str]
) -> Iterator[AnyRow]:
    """The rows of the named families and cases; of all if none is named."""
    families = tomllib.loads((HERE / "workloads.toml").read_text())
    known = {*families, *itertools.chain(*families.values())}
    if unknown := set(names) - known:
        raise SystemExit(f"no workload {sorted(unknown)}; there are {', '.join(sorted(known))}")
    for family, cases in families.items():
        for case, spec in cases.items():
            if names and not {family, case} & set(names):
                continue
            stride, padding, dilation, window = (
                tuple(np.broadcast_to(spec.get(name, default), len(spec["x"][2:])).tolist())
                for name, default in (("stride", 1), ("padding", 0), ("dilation", 1), ("window", 1))
            )
            for *kind, direction in itertools.product(precisions, layouts, passes):
                head = family, case, *kind, direction, tuple(spec["x"])
                if "taps" in spec:
                    if kind[0] in SIGNAL_DTYPES and (kind[1], direction) == ("first", "forward"):
                        yield SignalRow(
                            *head, tuple(spec["taps"]), spec.get("call", ""), spec.get("axis")
                        )
                elif kind[0] not in DTYPES:
                    continue
                elif "window" in spec and direction in ("forward", "both"):
                    yield PoolRow(*head, window, stride, padding, spec["mode"])
                elif "w" in spec and direction != "both":
                    yield Row(
                        *head, tuple(spec["w"]), stride, padding, dilation, spec.get("groups", 1)
                    )


def stored_peer(row: AnyRow) -> tuple[str, float] | None:
    """The row's fastest peer in peer_times.csv, and its seconds. float16 borrows bfloat16's."""
    key = [row.family, row.case, row.precision.replace("fp16", "bf16"), row.layout, row.direction]
    with (HERE / "peer_times.csv").open() as file:
        return next(((r[5], float(r[6]) / 1e3) for r in csv.reader(file) if r[:5] == key), None)
