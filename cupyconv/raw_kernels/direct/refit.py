"""Fits the kernel that won a typical problem to a similar one."""

from __future__ import annotations

import functools

import numpy as np

from cupyconv.candidate import Candidate
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels.direct.method import Method, Offer
from cupyconv.raw_kernels.direct.search import Cuts, Many
from cupyconv.raw_kernels.typical import FIXED_SECONDS, due_seconds, has_usual_sides

# How much longer than is due a problem may take, for the sake of sharing a kernel; and failing
# that, than a search would give. There are few usual sizes, so those can afford their own.
SLACKS, USUAL_SLACKS = (1.4, 1.15), (1.28, 1.12)
MENU, SHORTLIST = 12, 4
# The columns that `Method.split` reads.
SPLIT_BY = {
    "counts",
    "tile",
    "taps",
    "groups",
    "filters",
    "channels",
    "threads",
    "registers",
    "shared",
    "persists",
    "most_patches",
}


class Refit:
    def __init__(self, like: Offer) -> None:
        self._like = like

    def __call__(self, c: Correlation) -> Candidate | None:
        like, c = self._like, c.in_three_axes()
        typical = like.method
        if not typical.takes(c, typical.card):
            return None
        method = type(typical)(c, typical.card, typical.scratch)
        if method.traits() != typical.traits():
            return None
        due = due_seconds(c, typical.c, like.seconds)
        slack, near_best = USUAL_SLACKS if has_usual_sides(c) else SLACKS
        offer = self._from_menu(method)
        if offer and offer.seconds <= slack * due:
            return offer.candidate()
        offer = _best(method, like)
        if not offer:
            return None
        # An awkward size may be slow on any kernel.
        kept = (
            offer.seconds <= slack * due
            or offer.seconds <= near_best * (_best(method) or offer).seconds
        )
        return offer.candidate() if kept else None

    @functools.cached_property
    def _menu(self) -> tuple[list[Offer], Cuts]:
        """Patches of several shapes for this kernel. Laying them out is what takes time."""
        like, typical = self._like, self._like.method
        offers = [like, *typical.offers(typical.shortlist(MENU, like))]
        cuts = Cuts.joined([offer.arrays for offer in offers])
        per_round = np.maximum(cuts.seconds - FIXED_SECONDS, 0) / _rounds(typical, cuts)
        columns = {name: column for name, column in vars(cuts).items() if name in SPLIT_BY}
        return offers, Cuts(**columns, place=np.arange(len(cuts)), per_round=per_round)

    def _from_menu(self, method: Method) -> Offer | None:
        """The best of those, with only its patches shared out anew."""
        offers, cuts = self._menu
        cuts = method.split(Cuts(**vars(cuts)))
        if not len(cuts):
            return None
        seconds = FIXED_SECONDS + cuts.per_round * _rounds(method, cuts)
        best = seconds.argmin()
        offer = offers[int(cuts.place[best])]
        shares = {"splits": int(cuts.splits[best]), "blocks": int(cuts.blocks[best])}
        cut = Cuts(**vars(offer.cut) | shares)
        return offer._replace(seconds=float(seconds[best]), method=method, cut=cut)


def _best(method: Method, like: Offer | None = None) -> Offer | None:
    offers = method.offers(method.shortlist(SHORTLIST, like))
    return min(offers, key=lambda offer: offer.seconds, default=None)


def _rounds(method: Method, cuts: Cuts) -> Many:
    """Of patches, on the busiest multiprocessor."""
    rounds: Many = np.ceil(cuts.blocks / method.card.multiprocessors) * cuts.each
    return rounds
