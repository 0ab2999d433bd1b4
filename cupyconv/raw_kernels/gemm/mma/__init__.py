"""The mma.sync main loop, for every card and type. Each pass lists cuts, and `cost` ranks them."""

from __future__ import annotations

from cupyconv.candidate import Candidate, Card
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.gemm.mma import correlate, weight_gradient


def candidates(c: Correlation, card: Card, fmt: Format, count: int) -> list[Candidate]:
    plan = weight_gradient.candidates if c.weight_gradient else correlate.candidates
    return plan(c, card, fmt, count)
