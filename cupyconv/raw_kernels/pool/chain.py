"""Turns a pooling problem, or its gradient, into a chain of passes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cupyconv.arrays import Array, dense_steps
from cupyconv.candidate import FIRST, RESULT, SCRATCH, SECOND
from cupyconv.lowering import sum_type
from cupyconv.pool_problem import PoolProblem
from cupyconv.raw_kernels.pool.passes import Buffer, Line, Pass, Reduction, code_type


class Chain:
    """A problem's axes in memory order, from which it makes the passes of a chain."""

    def __init__(self, problem: PoolProblem) -> None:
        self.problem, settings = problem, problem.settings
        rank = len(settings.window)
        last = problem.x.channels_are_fastest
        self.order = (0, *range(2, rank + 2), 1) if last else tuple(range(rank + 2))
        axes = [Line(size, size) for size in problem.x.shape[:2]]
        for n, o, k, s, (before, after) in zip(
            problem.x.shape[2:],
            problem.y.shape[2:],
            settings.window,
            settings.stride,
            problem.padding,
            strict=True,
        ):
            counted = {"average_inc_pad": (-before, n + after), "average_exc_pad": (0, n)}
            # A lone window has no use for its stride, which might be too long to unroll.
            stride = s if o > 1 else max(k, 1 + (n > 1))
            axes.append(Line(n, o, k, stride, before, counted.get(settings.mode)))
        # Windows that take whole neighbouring axes are one window on one run of memory.
        for a in range(2, rank + 1):
            n, m = axes[a].inputs, axes[a + 1].inputs
            one_run = all(
                b.strides[a] == m * b.strides[a + 1] for b in (problem.x, problem.dx) if b
            )
            if one_run and n * m < 2**31 and axes[a].is_global and axes[a + 1].is_global:
                counted_cells = axes[a].counted and (0, n * m)
                axes[a : a + 2] = Line(1, 1), Line(n * m, 1, n * m, n * m, 0, counted_cells)
        self.lines = [axes[axis] for axis in self.order]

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
