"""Turns a pooling problem, or its gradient, into a chain of passes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cupyconv.arrays import Array, dense_steps
from cupyconv.candidate import FIRST, RESULT, SCRATCH, SECOND
from cupyconv.lowering import sum_type
from cupyconv.options import MAX_STEP
from cupyconv.pool_problem import PoolProblem
from cupyconv.raw_kernels.pool.passes import Buffer, Line, Pass, Reduction, code_type


def _line(problem: PoolProblem, axis: int) -> Line:
    settings, (before, after) = problem.settings, problem.padding[axis]
    n, o, k = problem.x.shape[axis + 2], problem.y.shape[axis + 2], settings.window[axis]
    counted = {"average_inc_pad": (-before, n + after), "average_exc_pad": (0, n)}
    # A lone window has no use for its stride, which might be too long to unroll.
    stride = settings.stride[axis] if o > 1 else max(k, min(n, 2))
    return Line(n, o, k, stride, before, counted.get(settings.mode))


class Chain:
    """A problem's axes in memory order, from which it makes the passes of a chain."""

    def __init__(self, problem: PoolProblem) -> None:
        self.problem, settings = problem, problem.settings
        lines = [Line(size, size) for size in problem.x.shape[:2]]
        lines += [_line(problem, axis) for axis in range(len(settings.window))]
        # Windows that take whole neighbouring axes are one window on one run of memory. Only a
        # small forward one is quicker as it stands, with a thread to itself.
        joins = problem.dx or math.prod(settings.window) > 64
        arrays = [array for array in (problem.x, problem.dx) if array]
        for a in range(2, len(lines) - 1):
            outer, inner = lines[a : a + 2]
            cells = outer.inputs * inner.inputs
            one_run = all(b.strides[a] == inner.inputs * b.strides[a + 1] for b in arrays)
            if joins and one_run and outer.is_global and inner.is_global and cells <= MAX_STEP:
                counted = outer.counted and (0, cells)
                lines[a : a + 2] = Line(1, 1), Line(cells, 1, cells, cells, 0, counted)
        self.order = list(range(len(lines)))
        if problem.x.channels_are_fastest:
            self.order.append(self.order.pop(1))
        self.lines = [lines[axis] for axis in self.order]

    def passes(self, stages: list[list[int]]) -> tuple[list[Pass], tuple[int, ...]]:
        """The passes that pool these groups of axes in turn, and the bytes of their scratch."""
        problem = self.problem
        scratch: list[int] = []

        def given(array: Array, slot: int) -> Buffer:
            return Buffer(slot, array.dtype, array.transposed(self.order).steps, array.misalignment)

        def new(shape: list[int], dtype: np.dtype[Any]) -> Buffer:
            scratch.append(math.prod(shape) * dtype.itemsize)
            return Buffer(SCRATCH + len(scratch) - 1, dtype, dense_steps(shape))

        shape, links = [line.inputs for line in self.lines], []
        for stage in stages:
            links.append(
                tuple(self.lines[a] if a in stage else Line(n, n) for a, n in enumerate(shape))
            )
            shape = [line.outputs for line in links[-1]]
        shapes = [[line.outputs for line in link] for link in links]

        # Between two links lie maxima, in x's type, or else sums. A gradient reuses that memory.
        takes_max, x_type = problem.settings.mode == "max", problem.x.dtype
        wide = x_type if takes_max and not problem.dx else sum_type(problem.result.dtype)
        between = [new(shape, wide) for shape in shapes[:-1]]
        values = [buffer._replace(dtype=x_type) if takes_max else buffer for buffer in between]
        values = [given(problem.x, FIRST), *values, given(problem.y, RESULT)]
        reduction = Reduction.MAX if takes_max else Reduction.SUM
        passes = list(map(Pass, [reduction] * len(links), links, values, values[1:]))
        if problem.dx:
            codes = [
                new(*pair) for pair in zip(shapes, map(code_type, links), strict=True) if takes_max
            ]
            finding = list(map(Pass, [Reduction.ARGMAX] * len(links), links, values, codes))
            flows = [given(problem.dx, RESULT), *between, given(problem.y, SECOND)]
            reduction = Reduction.ROUTE if takes_max else Reduction.SPREAD
            backward = [
                Pass(reduction, link, flows[i + 1], flows[i], *codes[i : i + 1])
                for i, link in enumerate(links)
            ]
            passes = [*(passes[:-1] if takes_max else []), *finding, *reversed(backward)]
        return [step.joined() for step in passes], tuple(scratch)
