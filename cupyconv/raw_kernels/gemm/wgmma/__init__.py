"""The wgmma main loop, for Hopper. Each pass lists cuts, and `cost` ranks them."""

from __future__ import annotations

from cupyconv.candidate import Candidate, Card
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels.formats import HALVES, SPLIT, Format
from cupyconv.raw_kernels.gemm.wgmma import correlate, weight_gradient


def candidates(c: Correlation, card: Card, fmt: Format, count: int) -> list[Candidate]:
    if not card.has_wgmma or fmt.parts > 1 or fmt.sum_bytes > 4:  # it has no float64
        return []
    plan = weight_gradient.candidates if c.weight_gradient else correlate.candidates
    formats = (HALVES, SPLIT) if fmt == SPLIT else (fmt,)
    return [candidate for fmt in formats for candidate in plan(c, card, fmt, count)]
