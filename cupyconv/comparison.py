"""Runs one call on every engine, and sets the results beside SciPy's."""

from __future__ import annotations

import functools
import math
import timeit
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cupyconv import display, planner, runtime
from cupyconv.plans import Plan
from cupyconv.pool_problem import PoolProblem
from cupyconv.problem import axis_order
from cupyconv.program import AnyProblem

MOST_CHECKED_TERMS = 2 * 10**7  # about a second of SciPy; beyond, one channel is checked
MOST_SECONDS = 2.0  # an engine that is expected to take longer is not run
HEADINGS = "", "engine", "ms", "scratch MB", "error", "method"


class Row(NamedTuple):
    algo: str
    method: str  # or, if it did not run, why not
    chosen: bool = False  # whether the call as given uses this engine
    seconds: float | None = None
    workspace: int | None = None  # bytes
    error: float | None = None  # relative L2


class Comparison:
    """One `Row` for each engine, fastest first. Make one with `cupyconv.compare`, and print it."""

    def __init__(
        self, name: str, first: Any, second: Any, bias: Any, shape: Any, options: dict[str, Any]
    ) -> None:
        operands = [None if a is None else runtime.adopt(a) for a in (first, second, bias)]
        out = options.pop("out", None)
        old = None if out is None else runtime.adopt(out, writable=True)

        def plan_for(**changes: Any) -> tuple[Plan, Any]:
            out = None if old is None else old.copy("K")
            first, second, bias = operands
            keywords = options | changes | {"out": out}
            return Plan(name, first, second, bias, shape, keywords, tune=False), out

        given, _ = plan_for()
        self._title = given.title
        self._part, wanted = _expected(given.problem, [*operands, old], shape, options)
        on_host = given.algo == "reference"
        engines = (
            planner.POOL_ENGINES if isinstance(given.problem, PoolProblem) else planner.ENGINES
        )
        rows = []
        algos = [given.problem.settings.algo] if on_host else list(engines)
        for algo in display.progress(algos, len(algos), "Comparing engines"):
            try:
                plan, out = plan_for(algo=algo)
                workspace = plan.workspace
            except ValueError as error:
                rows.append(Row(algo, str(error).removeprefix(f"{name}: ")))
                continue
            row = Row(plan.algo, plan.candidate.method, plan.algo == given.algo, None, workspace)
            if plan.candidate.seconds > MOST_SECONDS and not row.chosen:
                rows.append(row._replace(method=f"not run: about {plan.candidate.seconds:.0f} s"))
                continue
            work = functools.partial(plan, *operands, out=out)
            deviation = _error(runtime.to_host(work()[self._part]), wanted)
            if on_host:
                seconds = timeit.timeit(work, number=1)
            else:
                with runtime.on_device(given.problem.result.device or 0):
                    seconds = runtime.seconds(work)
            rows.append(row._replace(seconds=seconds, error=deviation))
        self.rows = sorted(rows, key=lambda row: math.inf if row.seconds is None else row.seconds)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __repr__(self) -> str:
        lines = [
            f"{mark:2}{algo:10}{ms:>10}{scratch:>12}{error:>9}  {method}"
            for mark, algo, ms, scratch, error, method in [HEADINGS, *self._cells()]
        ]
        return "\n".join([self._title, *lines, self._note])

    def _repr_html_(self) -> str:
        times = {row.algo: 1e3 * row.seconds for row in self.rows if row.seconds is not None}
        table = display.table(self._title, self._cells(), HEADINGS, self._note)
        return table + display.bar_chart(times, "ms")

    def _cells(self) -> Iterator[tuple[str, ...]]:
        for algo, method, chosen, seconds, workspace, error in self.rows:
            figures = "", "", ""
            if seconds is not None:
                figures = f"{1e3 * seconds:.3f}", f"{(workspace or 0) / 1e6:.1f}", f"{error:.1e}"
            yield "*" * chosen, algo, *figures, method

    @property
    def _note(self) -> str:
        part = "the first channel of the first sample or filter"
        scope = "the whole result" if self._part is ... else part
        return f"* The call's own choice. Errors are relative to SciPy's, on {scope}."


def _expected(
    problem: AnyProblem, arrays: list[Any], shape: Any, options: dict[str, Any]
) -> tuple[Any, Any]:
    """An index into the result, and SciPy's values there, from (first, second, bias, out)."""
    parts = _parts(problem)
    options = options | {"algo": "auto"}
    if parts[0] is not ... and "groups" in options:
        options["groups"] = 1
    first, second, bias, out = (
        None if array is None else _widened(runtime.to_host(array[part]), problem.result.dtype)
        for array, part in zip(arrays, parts, strict=True)
    )
    if problem.name in ("conv_grad_input", "conv_grad_weight", "conv_transpose"):
        shape = np.broadcast_to(0, problem.result.shape)[parts[3]].shape
        options.pop("output_padding", None)
    return parts[3], planner.execute(
        problem.name, first, second, bias, shape, options | {"out": out}
    )


def _parts(problem: AnyProblem) -> list[Any]:
    """Indices into (first, second, bias, result) that make a problem small enough for SciPy."""
    if isinstance(problem, PoolProblem):
        small = math.prod(problem.x.shape) * sum(problem.settings.window) <= MOST_CHECKED_TERMS
        return [... if small else _leading(axis_order("x", problem.settings), 1, 1)] * 4
    filters, *weights = problem.w.shape[: 2 + problem.rank]
    if math.prod(problem.y.shape) * math.prod(weights) <= MOST_CHECKED_TERMS:
        return [...] * 4
    # The axis that is summed over stays whole within the first group. The other two are cut to one.
    samples, channels, filters = {
        "y": (1, weights[0], 1),
        "x": (1, 1, filters // problem.settings.groups),
        "w": (problem.x.shape[0], 1, 1),
    }[problem.unknown]
    sizes = {"x": (samples, channels), "w": (filters, channels), "y": (samples, filters)}
    first, second, result = (
        _leading(axis_order(role, problem.settings), *sizes[role])
        for role in problem.operation.roles
    )
    return [first, second, slice(1), result]


def _leading(order: tuple[int, ...], outer: int, channels: int) -> tuple[slice, ...]:
    index = [slice(None)] * len(order)
    index[order[0]], index[order[1]] = slice(outer), slice(channels)
    return tuple(index)


def _widened(array: Any, result: np.dtype[Any]) -> Any:
    """A copy from which the reference computes a result that it does not round."""
    if result.kind in "iub":
        return array.copy()
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _error(result: Any, wanted: Any) -> float:
    """Non-finite values count as right where they match, and otherwise make the error NaN."""
    result, wanted = (np.asarray(array).astype(np.complex128) for array in (result, wanted))
    finite = np.isfinite(wanted)
    if not np.array_equal(result[~finite], wanted[~finite], equal_nan=True):
        return math.nan
    scale = np.abs(wanted[finite]).max(initial=0) or 1
    size = np.linalg.norm(wanted[finite] / scale) or 1
    return float(np.linalg.norm((result[finite] - wanted[finite]) / scale) / size)
