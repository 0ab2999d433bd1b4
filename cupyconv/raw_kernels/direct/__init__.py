"""The direct engine: few channels, small groups, depthwise filters and single images.

Two methods serve each pass: a register-tiled `stencil`, and a `band` product on tensor cores. All
four stage patches in the same way (`patch`, `tiling`), list their cuts (`method`, `search`), and
are ranked by `cost`. The general kernel takes whatever they cannot, and the tiny calls.
"""

from __future__ import annotations

import functools

from cupyconv.candidate import SCRATCH, Candidate, Card
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import finish, general
from cupyconv.raw_kernels.direct import fourth_axis, late_taps, relayout
from cupyconv.raw_kernels.direct.band_correlate import BandCorrelate
from cupyconv.raw_kernels.direct.band_weight_gradient import BandWeightGradient
from cupyconv.raw_kernels.direct.method import Method, Offer
from cupyconv.raw_kernels.direct.stencil_correlate import StencilCorrelate
from cupyconv.raw_kernels.direct.stencil_weight_gradient import StencilWeightGradient
from cupyconv.raw_kernels.typical import due_seconds, typical_of

CORRELATE: tuple[type[Method], ...] = (StencilCorrelate, BandCorrelate)
WEIGHT_GRADIENT: tuple[type[Method], ...] = (StencilWeightGradient, BandWeightGradient)

MOST_WEIGHTS = 2**24  # of one filter; also bounds the steps that are compiled in
MOST_THIN = 12  # more channels and more filters than this fill the tiles of gemm
# How much longer than is due a problem may take, for the sake of sharing these with similar ones.
SAME_CUT, SAME_KERNEL = 1.15, 1.4
SHORTLIST = 8  # cuts of each method that are laid out exactly


def candidates(c: Correlation, card: Card, count: int) -> list[Candidate]:
    found = [general.candidate(c, card)]
    if not _is_worth_a_search(c, found[0]):
        return found
    if len(c.axes) > 3:
        detour = fourth_axis.as_channels(c, card)
    else:
        c = c.in_three_axes()
        found += _tuned(c, card, count, SCRATCH)
        copies = relayout.is_large_depthwise_gradient(c)
        detour = (relayout.channels_first if copies else late_taps.added_afterwards)(c, card)
    if detour:
        rest = _tuned(detour.correlation, card, count, SCRATCH + len(detour.scratch))
        found += map(detour.around, rest)
    return found


def forget() -> None:
    _typical_offer.cache_clear()


def _is_worth_a_search(c: Correlation, plain: Candidate) -> bool:
    if c.unshared or plain.seconds < 2 * finish.LAUNCH_SECONDS:
        return False
    steps = [max(a.stride, a.up, a.taps * a.dilation) for a in c.axes]
    if max(c.channels * c.taps, *steps) > MOST_WEIGHTS:
        return False
    has_gemm = "gemm" in c.problem.settings.recipe.engines and c.dtype.kind not in "iu"
    return not has_gemm or min(c.channels, c.filters) <= MOST_THIN


def _tuned(c: Correlation, card: Card, count: int, scratch: int) -> list[Candidate]:
    """Similar sizes keep to one kernel, which also shortens the search."""
    methods = WEIGHT_GRADIENT if c.weight_gradient else CORRELATE
    methods = tuple(method for method in methods if method.takes(c, card))
    offers, typical = [], typical_of(c) if count == 1 else None
    if typical and (like := _typical_offer(typical, card, methods)):
        method = type(like.method)(c, card, scratch)
        if method.traits() == like.method.traits():
            due = due_seconds(c, typical, like.seconds)
            offers = [offer for offer in method.reuse(like) if offer.seconds <= SAME_CUT * due]
            if not offers:
                near = method.offers(method.shortlist(SHORTLIST // 2, like))
                offers = [offer for offer in near if offer.seconds <= SAME_KERNEL * due]
    offers = offers or _offers(c, card, methods, max(count, SHORTLIST), scratch)
    best = sorted(offers, key=lambda offer: offer.seconds)[:count]
    return [o.method.candidate(o.cut, o.layouts, o.seconds) for o in best]


def _offers(
    c: Correlation, card: Card, methods: tuple[type[Method], ...], count: int, scratch: int
) -> list[Offer]:
    able = [method(c, card, scratch) for method in methods]
    return [offer for method in able for offer in method.offers(method.shortlist(count))]


@functools.lru_cache(maxsize=256)
def _typical_offer(c: Correlation, card: Card, methods: tuple[type[Method], ...]) -> Offer | None:
    return min(_offers(c, card, methods, SHORTLIST, SCRATCH), key=lambda o: o.seconds, default=None)
