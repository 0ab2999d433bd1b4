"""Pooling for NumPy arrays, and the yardstick for the other engines: plain NumPy, in 64 bits.

A window is a box, so it is reduced one axis at a time. The last axis goes first, which makes the
first of several equal maxima the first in row-major order.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cupyconv import reference
from cupyconv.pool_problem import PoolProblem
from cupyconv.problem import axis_order


def compute(
    problem: PoolProblem,
    x: NDArray[Any],
    dy: NDArray[Any] | None,
    out: NDArray[Any],
    alpha: complex,
    beta: complex,
) -> None:
    """Set `out` to `alpha * result + beta * out`."""
    order, wide = axis_order("x", problem.settings), reference.wide_type(out.dtype)
    x, out = x.transpose(order), out.transpose(order)
    axes = range(2, x.ndim)
    with np.errstate(invalid="ignore", over="ignore"):
        if problem.settings.mode == "max":
            result, cell = x, np.arange(x.size).reshape(x.shape)
            for axis in reversed(axes):
                result, cell = _maximum(problem, axis, result, cell)
            if dy is not None:
                result = np.zeros(x.shape, wide)
                np.add.at(result.reshape(-1), cell, dy.transpose(order).astype(wide))
        else:
            result = (x if dy is None else dy.transpose(order)).astype(wide)
            for axis in axes:
                result = _sum(problem, axis, result)
        reference.blend(result.astype(wide), out, alpha, beta)


def _starts(problem: PoolProblem, axis: int) -> NDArray[Any]:
    stride, (before, _) = problem.settings.stride[axis - 2], problem.padding[axis - 2]
    return np.arange(problem.y.shape[axis]) * stride - before


def _bounds(problem: PoolProblem, axis: int, low: int, high: int) -> tuple[Any, Any]:
    """Where each window starts and stops, once cut to [low, high)."""
    starts = _starts(problem, axis)
    return np.maximum(starts, low), np.minimum(starts + problem.settings.window[axis - 2], high)


def _steps(problem: PoolProblem, axis: int) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """The windows that have a first cell and those cells, then those with a second, and so on."""
    first, stop = _bounds(problem, axis, 0, problem.x.shape[axis])
    for step in range((stop - first).max(initial=0)):
        (windows,) = np.nonzero(first + step < stop)
        yield windows, first[windows] + step


def _maximum(
    problem: PoolProblem, axis: int, values: NDArray[Any], cells: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each window's maximum along one axis, and the cell of x that it came from."""
    values, cells = values.swapaxes(0, axis), cells.swapaxes(0, axis)
    first, _ = _bounds(problem, axis, 0, len(values))
    best, origin = values[first], cells[first]
    for windows, inputs in _steps(problem, axis):
        rival = values[inputs]
        wins = (rival > best[windows]) | (rival != rival)  # the last NaN wins, as in PyTorch
        best[windows] = np.where(wins, rival, best[windows])
        origin[windows] = np.where(wins, cells[inputs], origin[windows])
    return best.swapaxes(0, axis), origin.swapaxes(0, axis)


def _sum(problem: PoolProblem, axis: int, values: NDArray[Any]) -> NDArray[Any]:
    """Each window's sum or average along one axis, or else the adjoint of that."""
    n, mode = problem.x.shape[axis], problem.settings.mode
    before, after = problem.padding[axis - 2] if mode == "average_inc_pad" else (0, 0)
    first, stop = _bounds(problem, axis, -before, n + after)
    values = values.swapaxes(axis, -1)
    total = np.zeros((*values.shape[:-1], n if problem.dx else len(first)), values.dtype)
    if problem.dx and mode != "sum":
        values = values / (stop - first)
    for windows, inputs in _steps(problem, axis):
        if problem.dx:
            np.add.at(total.T, inputs, values.T[windows])
        else:
            total[..., windows] += values[..., inputs]
    if not problem.dx and mode != "sum":
        total /= stop - first
    return total.swapaxes(axis, -1)
