"""Plans pooling and its gradient on cuDNN."""

from __future__ import annotations

import math

import numpy as np

from cupyconv.arrays import Shape
from cupyconv.candidate import FIRST, SECOND, Call, Candidate, Card
from cupyconv.cudnn_engine.staging import MOST_TERMS, Staging, planar, require
from cupyconv.libraries import cudnn
from cupyconv.options import Pairs
from cupyconv.pool_problem import PoolProblem


def candidates(problem: PoolProblem, card: Card, count: int) -> list[Candidate]:
    settings, dtype, rank = problem.settings, problem.result.dtype, len(problem.padding)
    require(dtype, rank)
    if 0 in problem.y.shape:
        return [Candidate("cudnn", "nothing to pool", 0.0, (), ())]
    mode, pads = _padding(problem)
    padding = (0,) * rank if pads else tuple([before for before, _ in problem.padding])
    working = dtype
    if mode != "max" and math.prod(settings.window) > MOST_TERMS["float32"]:
        working = np.dtype(np.float64)
    elif problem.dx or problem.blends:  # overlapping windows would add up in 16 bits
        working = np.promote_types(dtype, np.float32)
    staging = Staging(card, dtype, working, (problem.x, problem.y))

    def job(gradient: bool, x_shape: Shape) -> cudnn.Pooling:
        x, y, window, stride = (
            planar(v, rank) for v in (x_shape, problem.y.shape, settings.window, settings.stride)
        )
        before = planar(padding, rank, 0)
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


def _padding(problem: PoolProblem) -> tuple[str, Pairs]:
    """cuDNN's mode, and the zeros that a copy of x must hold, if any.

    cuDNN takes a sum as an average that counts padding, and knows only equal padding at both ends.
    """
    settings, reached, equal = problem.settings, [], True
    for axis, (before, after) in enumerate(problem.padding):
        n, o = problem.x.shape[axis + 2], problem.y.shape[axis + 2]
        beyond = max((o - 1) * settings.stride[axis] + settings.window[axis] - before - n, 0)
        reached.append((before, beyond))
        equal &= beyond <= min(before, after)
    if equal or settings.mode in ("max", "average_exc_pad"):
        return settings.mode, ()
    return (
        ("sum", tuple(reached)) if settings.mode == "sum" else ("average_exc_pad", problem.padding)
    )
