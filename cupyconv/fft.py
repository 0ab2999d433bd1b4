"""The FFT engine: overlap-save, with the channel sum as a product for each frequency.

It computes one thing, a correlation; the weight gradient is the swapped one. Our own transforms
are the fast route, and cuFFT the general one: see `raw_kernels/spectral`.
"""

from __future__ import annotations

import math

from cupyconv.candidate import SCRATCH, Candidate, Card, UnsupportedError
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.direct import relayout
from cupyconv.raw_kernels.parameters import ceil_div
from cupyconv.raw_kernels.spectral import fused, pieces, search

# FFT spreads its error over a tile, so "auto" keeps it for filters where it clearly gains.
LEAST_TAPS_FOR_AUTO, LEAST_GAIN_FOR_AUTO = 49, 1.1
MOST_PIECES, MOST_PIECES_FOR_AUTO = 4096, 128


def candidates(c: Correlation, card: Card, count: int) -> list[Candidate]:
    c.require_tuned_kind()
    named = c.problem.settings.algo == "fft"
    taps = math.prod([ceil_div(a.taps, max(a.stride, a.up)) for a in c.axes])
    if not named and taps < LEAST_TAPS_FOR_AUTO:
        return []
    found = _fused(c, card, count, SCRATCH)
    if found and (detour := relayout.channels_first(c, card)):
        rest = _fused(detour.correlation, card, count, SCRATCH + len(detour.scratch))
        found += map(detour.around, rest)
    most_pieces = MOST_PIECES if named else MOST_PIECES_FOR_AUTO
    try:
        found.append(pieces.candidate(c.solved_for_y(), card, 1 if found else most_pieces))
    except UnsupportedError:
        if not found:
            raise
    gain = 1 if named else LEAST_GAIN_FOR_AUTO
    return [candidate._replace(seconds=gain * candidate.seconds) for candidate in found]


def _fused(c: Correlation, card: Card, count: int, scratch: int) -> list[Candidate]:
    c = c.solved_for_y()
    if not fused.reaches_every_output(c):
        return []
    route = finish.route(c, card, 1, scratch + fused.ARRAYS)
    limit = c.workspace_limit - sum(route.scratch)
    return [
        Candidate(
            "fft",
            steps.describe(rows),
            seconds + finish.seconds(c, 1),
            (*steps.all(rows), *route.launches),
            (*steps.scratch(rows), *route.scratch),
        )
        for seconds, steps, rows in search.offers(route.correlation, card, limit, scratch, count)
    ]
