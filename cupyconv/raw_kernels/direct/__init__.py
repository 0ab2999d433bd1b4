"""The direct engine: few channels, small groups, depthwise filters and single images.

Two methods serve each pass: a register-tiled `stencil`, and a `band` product on tensor cores. All
four stage patches in the same way (`patch`, `tiling`), list their cuts (`method`, `search`), and
are ranked by `cost`. The general kernel takes whatever they cannot, and the tiny calls.
"""

from __future__ import annotations

from cupyconv.candidate import SCRATCH, Candidate, Card
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import finish, general
from cupyconv.raw_kernels.detour import by_way_of
from cupyconv.raw_kernels.direct import fourth_axis, late_taps, relayout
from cupyconv.raw_kernels.direct.band_correlate import BandCorrelate
from cupyconv.raw_kernels.direct.band_weight_gradient import BandWeightGradient
from cupyconv.raw_kernels.direct.method import Method
from cupyconv.raw_kernels.direct.refit import Refit
from cupyconv.raw_kernels.direct.stencil_correlate import StencilCorrelate
from cupyconv.raw_kernels.direct.stencil_weight_gradient import StencilWeightGradient

CORRELATE: tuple[type[Method], ...] = (StencilCorrelate, BandCorrelate)
WEIGHT_GRADIENT: tuple[type[Method], ...] = (StencilWeightGradient, BandWeightGradient)

MOST_WEIGHTS = 2**24  # of one filter; also bounds the steps that are compiled in
MOST_THIN = 12  # more channels and more filters than this fill the tiles of gemm
SHORTLIST = 8  # cuts of each method that are laid out exactly


def candidates(c: Correlation, card: Card, count: int) -> list[Candidate]:
    plain = general.candidate(c, card)
    if not _is_worth_a_search(c, plain):
        return [plain]

    def tuned(c: Correlation, scratch: int) -> list[Candidate]:
        return _tuned(c.in_three_axes(), card, count, scratch)

    if len(c.axes) > 3:
        return [plain, *by_way_of(fourth_axis.as_channels, c, card, tuned)]
    copies = relayout.is_large_depthwise_gradient(c)
    detour = relayout.channels_first if copies else late_taps.added_afterwards
    return [plain, *tuned(c, SCRATCH), *by_way_of(detour, c, card, tuned)]


def _is_worth_a_search(c: Correlation, plain: Candidate) -> bool:
    if c.unshared or plain.seconds < 2 * finish.LAUNCH_SECONDS:
        return False
    steps = [max(a.stride, a.up, a.taps * a.dilation) for a in c.axes]
    if max(c.channels * c.taps, *steps) > MOST_WEIGHTS:
        return False
    has_gemm = "gemm" in c.problem.settings.recipe.engines and c.dtype.kind not in "iu"
    return not has_gemm or min(c.channels, c.filters) <= MOST_THIN


def _tuned(c: Correlation, card: Card, count: int, scratch: int) -> list[Candidate]:
    kinds = WEIGHT_GRADIENT if c.weight_gradient else CORRELATE
    methods = [kind(c, card, scratch) for kind in kinds if kind.takes(c, card)]
    offers = [o for m in methods for o in m.offers(m.shortlist(max(count, SHORTLIST)))]
    best = sorted(offers, key=lambda offer: offer.seconds)[:count]
    return [offer.candidate()._replace(refit=Refit(offer)) for offer in best]
