"""Pooling on our own kernels.

A window is a box, so pooling is a chain of poolings along fewer axes. Small windows take all axes
in one pass of `tiles`. Large ones take an axis at a time, so their cost grows with the window's
side and not with its volume. The gradient runs the chain backwards.
"""

from __future__ import annotations

import math

from cupyconv.candidate import Candidate, Card
from cupyconv.pool_problem import PoolProblem
from cupyconv.raw_kernels.pool import lines, tiles
from cupyconv.raw_kernels.pool.chain import Chain

SPARE_BYTES = 2**26  # scratch beyond the arrays' own size is a last resort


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
        offers = [[*tiles.offers(step, card), *lines.offers(step, card)] for step in passes]
        if all(offers):
            chosen = [min(rivals, key=lambda offer: offer.seconds) for rivals in offers]
            seconds = sum(offer.seconds for offer in chosen)
            found.append((Candidate("direct", method, seconds, (), scratch), chosen))
    arrays = (*problem.inputs, problem.result)
    room = SPARE_BYTES + sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
    found.sort(key=lambda way: (way[0].planned_bytes > room, way[0].seconds))
    return [
        candidate._replace(launches=tuple([offer.launch() for offer in chosen]))
        for candidate, chosen in found[:count]
    ]
