"""The direct engine: few channels, small groups, depthwise filters and single images.

Two methods serve each pass: a register-tiled `stencil`, and a `band` product on tensor cores. All
four stage patches in the same way (`patch`, `tiling`), list their cuts (`search`), and are ranked
by `cost`. The general kernel takes whatever they cannot, and the tiny calls.
"""

from __future__ import annotations

from cupyconv.candidate import Candidate, Card
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import finish, general
from cupyconv.raw_kernels.direct.band_correlate import BandCorrelate
from cupyconv.raw_kernels.direct.band_weight_gradient import BandWeightGradient
from cupyconv.raw_kernels.direct.stencil_correlate import StencilCorrelate
from cupyconv.raw_kernels.direct.stencil_weight_gradient import StencilWeightGradient
from cupyconv.raw_kernels.direct.tiling import Method

CORRELATE: tuple[type[Method], ...] = (StencilCorrelate, BandCorrelate)
WEIGHT_GRADIENT: tuple[type[Method], ...] = (StencilWeightGradient, BandWeightGradient)

MOST_WEIGHTS = 2**24  # of one filter; also bounds the steps that are compiled in
MOST_THIN = 24  # with more channels and more filters than this, gemm is always quicker


def candidates(c: Correlation, card: Card, count: int) -> list[Candidate]:
    found = [general.candidate(c, card)]
    if _is_worth_a_search(c, found[0]):
        c = c.in_three_axes()
        for method in WEIGHT_GRADIENT if c.weight_gradient else CORRELATE:
            if method.takes(c, card):
                found += method(c, card).candidates(count)
    return found


def _is_worth_a_search(c: Correlation, plain: Candidate) -> bool:
    if c.unshared or len(c.axes) > 3 or plain.seconds < 2 * finish.LAUNCH_SECONDS:
        return False
    steps = [max(a.stride, a.up, a.taps * a.dilation) for a in c.axes]
    if max(c.channels * c.taps, *steps) > MOST_WEIGHTS:
        return False
    has_gemm = "gemm" in c.problem.settings.recipe.engines and c.dtype.kind not in "iu"
    return not has_gemm or min(c.channels, c.filters) <= MOST_THIN
