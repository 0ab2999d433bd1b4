"""Solves a problem by way of another, such as the same one on a copy in another memory order."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from cupyconv.candidate import SCRATCH, Candidate, Card, Launch
from cupyconv.lowering import Correlation


class Detour(NamedTuple):
    """Another problem with the same result, and the launches that come before and after it."""

    method: str
    correlation: Correlation
    launches: tuple[Launch, ...]
    scratch: tuple[int, ...]
    seconds: float
    closing: tuple[Launch, ...] = ()

    def around(self, rest: Candidate) -> Candidate:
        return Candidate(
            rest.algo,
            f"{self.method}; {rest.method}",
            self.seconds + rest.seconds,
            self.launches + rest.launches + self.closing,
            self.scratch + rest.scratch,
            overdue=rest.overdue,
        )


def by_way_of(
    find: Callable[[Correlation, Card], Detour | None],
    c: Correlation,
    card: Card,
    solve: Callable[[Correlation, int], list[Candidate]],
) -> list[Candidate]:
    """`solve` takes the other problem, and the first scratch array that is free."""
    detour = find(c, card)
    if not detour:
        return []
    arrays = len(detour.scratch)

    def refit(rest: Candidate, similar: Correlation) -> Candidate | None:
        own = find(similar, card)
        if own and len(own.scratch) == arrays and (fitted := rest.refit(own.correlation)):
            return own.around(fitted)
        return None

    return [
        detour.around(rest)._replace(refit=functools.partial(refit, rest))
        for rest in solve(detour.correlation, SCRATCH + arrays)
    ]
