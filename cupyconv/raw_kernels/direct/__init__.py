"""The direct engine: few channels, small groups, depthwise filters and single images.

Two methods serve each pass: a register-tiled `stencil`, and a `band` product on tensor cores. All
four stage patches in the same way (`patch`, `tiling`), list their cuts (`search`), and are ranked
by `cost`. The general kernel takes whatever they cannot, and the tiny calls.
"""

from __future__ import annotations

import itertools

from cupyconv.candidate import Candidate, Card, Launch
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
SPARES = 2  # a cut knows its shared memory only roughly, and may turn out not to fit
MOST_THIN = 24  # with more channels and more filters than this, gemm is always quicker


def candidates(c: Correlation, card: Card, count: int) -> list[Candidate]:
    plain = general.candidate(c, card)
    if not _is_worth_a_search(c, plain):
        return [plain]
    c = c.in_three_axes()
    methods = WEIGHT_GRADIENT if c.weight_gradient else CORRELATE
    offers = [o for m in methods if m.takes(c, card) for o in m(c, card).offers(count + SPARES)]
    built = (build() for _, build in sorted(offers, key=lambda offer: offer[0]))
    return [plain, *itertools.islice(filter(_fits, built), count)]


def _fits(candidate: Candidate) -> bool:
    launches = [step for step in candidate.launches if isinstance(step, Launch)]
    return all(launch.shared_bytes <= launch.kernel.shared_bytes for launch in launches)


def _is_worth_a_search(c: Correlation, plain: Candidate) -> bool:
    if c.unshared or len(c.axes) > 3 or plain.seconds < 2 * finish.LAUNCH_SECONDS:
        return False
    steps = [max(a.stride, a.up, a.taps * a.dilation) for a in c.axes]
    if max(c.channels * c.taps, *steps) > MOST_WEIGHTS:
        return False
    has_gemm = "gemm" in c.problem.settings.recipe.engines and c.dtype.kind not in "iu"
    return not has_gemm or min(c.channels, c.filters) <= MOST_THIN
