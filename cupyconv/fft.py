"""The FFT engine: overlap-save, with the channel sum as a product for each frequency.

It computes one thing, a correlation; the weight gradient is the swapped one. Our own transforms
are the fast route, and cuFFT the general one: see `raw_kernels/spectral`.
"""

from __future__ import annotations

import functools
import math

from cupyconv.candidate import SCRATCH, Candidate, Card, UnsupportedError
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.detour import by_way_of
from cupyconv.raw_kernels.direct import relayout
from cupyconv.raw_kernels.parameters import ceil_div
from cupyconv.raw_kernels.spectral import fused, pieces, search
from cupyconv.raw_kernels.typical import due_seconds, has_usual_sides

# FFT spreads its error over a tile, so "auto" keeps it for filters where it clearly gains.
LEAST_TAPS_FOR_AUTO, LEAST_GAIN_FOR_AUTO = 49, 1.1
MOST_PIECES, MOST_PIECES_FOR_AUTO = 4096, 128
# How much longer than is due a problem may take, for the sake of sharing its transforms' kernels.
# There are few usual sizes, so those can afford their own.
SLACK, USUAL_SLACK = 1.3, 1.05
# The same for stock sizes, and in seconds. Past those, nearly every size of a stream compiles.
STOCK_SLACK, MOST_LOST = 1.55, 4e-4
LONG_CALL = 3e-4  # seconds, from which a larger stock is worth its kernels


def candidates(c: Correlation, card: Card, count: int) -> list[Candidate]:
    c.require_tuned_kind()
    named = c.problem.settings.algo == "fft"
    taps = math.prod([ceil_div(a.taps, max(a.stride, a.up)) for a in c.axes])
    if not named and taps < LEAST_TAPS_FOR_AUTO:
        return []

    def on_own_transforms(c: Correlation, scratch: int) -> list[Candidate]:
        return _Fused(c, card, scratch).candidates(count)

    found = on_own_transforms(c, SCRATCH)
    if found:
        found += by_way_of(relayout.channels_first, c, card, on_own_transforms)
    most_pieces = 1 if found else MOST_PIECES if named else MOST_PIECES_FOR_AUTO
    try:
        found.append(pieces.candidate(c.solved_for_y(), card, most_pieces))
    except UnsupportedError:
        if not found:
            raise
    return found if named else list(map(_handicapped, found))


def _handicapped(candidate: Candidate) -> Candidate:
    def refit(similar: Correlation) -> Candidate | None:
        own = candidate.refit(similar)
        return own and _handicapped(own)

    return candidate._replace(seconds=LEAST_GAIN_FOR_AUTO * candidate.seconds, refit=refit)


class _Fused:
    """The fast route for one problem, with its arrays numbered from `scratch` on."""

    def __init__(self, c: Correlation, card: Card, scratch: int) -> None:
        self._c, self._card, self._scratch = c.solved_for_y(), card, scratch
        self._route = route = finish.route(self._c, card, 1, scratch + fused.ARRAYS)
        limit = c.workspace_limit - sum(route.scratch)
        self._search = search.Search(route.correlation, card, limit, scratch)

    def candidates(self, count: int) -> list[Candidate]:
        return [
            self._candidate(offer)._replace(refit=functools.partial(self._refit, offer))
            for offer in self._search.offers(count)
        ]

    def _candidate(self, offer: search.Offer) -> Candidate:
        seconds, steps, rows = offer
        return Candidate(
            "fft",
            steps.describe(rows),
            seconds + finish.seconds(self._c, 1),
            (*steps.all(rows), *self._route.launches),
            (*steps.scratch(rows), *self._route.scratch),
        )

    @functools.cached_property
    def _for_any_size(self) -> list[search.Offer]:
        return self._search.offers(1, rounded=True)

    def _refit(self, best: search.Offer, c: Correlation) -> Candidate | None:
        usual = has_usual_sides(c)
        likes, slack = ([best], USUAL_SLACK) if usual else (self._for_any_size, SLACK)
        own = _Fused(c, self._card, self._scratch)
        due = due_seconds(own._c, self._c, best.seconds)
        # Where the filter is so large that a tile spans the array, none suits many sizes.
        for like in [like for like in likes if like.seconds <= slack * best.seconds]:
            if (offer := own._search.like(like)) and offer.seconds <= slack * due:
                return own._candidate(offer)
        # With several channels the best tiles are small, and so lie close together.
        ample = due > LONG_CALL or c.groups * c.channels * c.filters > 1
        stock = search.AMPLE_STOCK if ample else search.SMALL_STOCK
        if usual or not (offer := own._search.from_stock(stock)):
            return None
        overdue = offer.seconds > min(STOCK_SLACK * due, due + MOST_LOST)
        return own._candidate(offer)._replace(overdue=overdue)
