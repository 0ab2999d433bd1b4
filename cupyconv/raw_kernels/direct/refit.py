"""Fits the kernel that won a typical problem to a similar one."""

from __future__ import annotations

import functools

import numpy as np

from cupyconv.candidate import Candidate
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels.direct.method import Method, Offer
from cupyconv.raw_kernels.direct.search import Cuts, Many
from cupyconv.raw_kernels.parameters import rounded_up
from cupyconv.raw_kernels.typical import due_seconds, needs_many_kernels, scaled

# How much longer than is due a problem may take, for the sake of sharing a kernel. The second
# is for one that `needs_many_kernels`.
SLACK, THRIFTY_SLACK = 1.28, 1.4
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
        slack = THRIFTY_SLACK if needs_many_kernels(c) else SLACK
        most = slack * due_seconds(c, typical.c, like.seconds)
        offer = self._from_menu(method)
        if not offer or offer.seconds > most:
            offers = method.offers(method.shortlist(SHORTLIST, like))
            offer = min(offers, key=lambda offer: offer.seconds, default=None)
        return offer and offer.candidate()._replace(overdue=offer.seconds > most)

    @functools.cached_property
    def _menu(self) -> tuple[list[Offer], Cuts]:
        """Patches of several shapes for this kernel. Laying them out is what takes time."""
        like, typical = self._like, self._like.method
        offers = [like, *typical.offers(typical.shortlist(MENU, like))]
        cuts = Cuts.joined([offer.arrays for offer in offers])
        columns = {name: column for name, column in vars(cuts).items() if name in SPLIT_BY}
        columns |= {"seconds": cuts.seconds, "rounds": _rounds(typical, cuts)}
        return offers, Cuts(**columns, place=np.arange(len(cuts)))

    def _from_menu(self, method: Method) -> Offer | None:
        """The best of those, with only its patches shared out anew."""
        offers, cuts = self._menu
        cuts = method.split(Cuts(**vars(cuts)))
        if not len(cuts):
            return None
        seconds = scaled(cuts.seconds, _rounds(method, cuts) / cuts.rounds)
        best = seconds.argmin()
        offer = offers[int(cuts.place[best])]
        shares = {"splits": int(cuts.splits[best]), "blocks": int(cuts.blocks[best])}
        cut = Cuts(**vars(offer.cut) | shares)
        return offer._replace(seconds=float(seconds[best]), method=method, cut=cut)


def _rounds(method: Method, cuts: Cuts) -> Many:
    """Of patches, on the busiest multiprocessor. The last wave's empty places cost half."""
    queue = np.ceil(cuts.blocks / method.card.multiprocessors)
    rounds: Many = (queue + rounded_up(queue, cuts.resident)) / 2 * cuts.each
    return rounds
