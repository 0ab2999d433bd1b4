"""Pooling on our own kernels.

A window is a box, so pooling is a chain of poolings along fewer axes. Small windows take all axes
in one pass of `tiles`. Large ones take an axis at a time, so their cost grows with the window's
side and not with its volume. The gradient runs the chain backwards.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cupyconv.arrays import Array, dense_steps
from cupyconv.candidate import FIRST, RESULT, SCRATCH, SECOND, Candidate, Card
from cupyconv.lowering import sum_type
from cupyconv.pool_problem import PoolProblem
from cupyconv.raw_kernels.pool import lines, tiles
from cupyconv.raw_kernels.pool.passes import Buffer, Line, Pass, Reduction, code_type


def candidates(problem: PoolProblem, card: Card, count: int) -> list[Candidate]:
    if 0 in problem.y.shape:  # so is the result: a gradient's windows always fit
        return [Candidate("direct", "nothing to pool", 0.0, (), ())]
    chain = Chain(problem)
    pooled = [axis for axis, line in enumerate(chain.lines) if line.is_pooled]
    # The last axis goes first, so that the first of equal maxima is the first in row-major order.
    ways = {"all axes at once": [pooled]}
    if len(pooled) > 1:
        ways["one axis at a time"] = [[axis] for axis in reversed(pooled)]
    found = []
    for method, stages in ways.items():
        passes, scratch = chain.passes(stages)
        planned = [
            tiles.plan(step, card) or (lines.plan(step, card) if len(stages[0]) == 1 else None)
            for step in passes
        ]
        if all(planned):
            times, launches = zip(*filter(None, planned), strict=True)
            found.append(Candidate("direct", method, sum(times), launches, scratch))
    return found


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

        shapes, stage_lines = [[line.inputs for line in self.lines]], []
        for stage in stages:
            sizes = enumerate(shapes[-1])
            stage_lines.append(tuple(self.lines[a] if a in stage else Line(n, n) for a, n in sizes))
            shapes.append([line.outputs for line in stage_lines[-1]])

        takes_max, wide = problem.settings.mode == "max", sum_type(problem.result.dtype)
        passes, codes = [], []
        data = given(problem.x, FIRST)
        for axes, shape in zip(stage_lines, shapes[1:], strict=True):
            if problem.dx and takes_max:
                codes.append(new(shape, code_type(axes)))
                passes.append(Pass(Reduction.ARGMAX, axes, data, codes[-1]))
            final = axes is stage_lines[-1]
            if not problem.dx or (takes_max and not final):
                target = (
                    given(problem.y, RESULT)
                    if final
                    else new(shape, data.dtype if takes_max else wide)
                )
                passes.append(
                    Pass(Reduction.MAX if takes_max else Reduction.SUM, axes, data, target)
                )
                data = target
        if problem.dx:
            data = given(problem.y, SECOND)
            for link in reversed(range(len(stages))):
                target = new(shapes[link], wide) if link else given(problem.dx, RESULT)
                reduction = Reduction.ROUTE if takes_max else Reduction.SPREAD
                passes.append(
                    Pass(reduction, stage_lines[link], data, target, *codes[link : link + 1])
                )
                data = target
        return [step.joined() for step in passes], tuple(scratch)
