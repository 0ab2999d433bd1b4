"""Corr3dMM and its gradients as implicit GEMM on tensor cores.

A *method* is a main loop, `mma` or `wgmma`, in one format. Each lists the ways to cut up a pass
(`search`), and ranks them by its own cost model.
"""

from __future__ import annotations

import functools
import math
from types import ModuleType
from typing import Any, NamedTuple

from cupyconv.candidate import Candidate, Card, UnsupportedError
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.formats import HALVES, SPLIT, Format, format_for
from cupyconv.raw_kernels.gemm.mma import correlate as mma_correlate
from cupyconv.raw_kernels.gemm.mma import weight_gradient as mma_weight_gradient
from cupyconv.raw_kernels.gemm.search import ANY_TILE, Cut
from cupyconv.raw_kernels.gemm.tiling import Tile, lattices
from cupyconv.raw_kernels.gemm.wgmma import correlate as wgmma_correlate
from cupyconv.raw_kernels.gemm.wgmma import weight_gradient as wgmma_weight_gradient
from cupyconv.raw_kernels.parameters import rounded_up
from cupyconv.raw_kernels.typical import due_seconds

# Offsets and coordinates have 64 bits, but the counts of channels, taps and tiles have 32.
MAX_COUNT = 2**30
MOST_TYPICAL_STEP = 8  # with longer dilations and strides, rounding could change a tile's lattice

# How much longer than is due a problem may take, for the sake of sharing these with similar ones.
SAME_TILE, SAME_BLOCK = 1.2, 1.35


class Offer(NamedTuple):
    planner: ModuleType
    format: Format
    cut: Cut[Any, Any]


def candidates(c: Correlation, card: Card, count: int) -> list[Candidate]:
    """`count` of each method; or if that is 1, the best of all."""
    c.require_tuned_kind()
    c = c.in_three_axes()
    if max(c.channels * c.taps, c.filters) >= MAX_COUNT:
        raise UnsupportedError("takes fewer than 2**30 filters, and weights in each")
    found = []
    for offer in _offers(c, card, count):
        found.append(_candidate(c, card, offer))
        if count == 1 and found[-1].planned_bytes <= c.workspace_limit:
            break
    if not found:
        raise UnsupportedError("would need too many blocks for this shape")
    return found


def _offers(c: Correlation, card: Card, count: int) -> list[Offer]:
    fmt = format_for(c, card)
    methods = [(mma_weight_gradient if c.weight_gradient else mma_correlate, fmt)]
    if card.has_wgmma and fmt.parts == 1 and fmt.sum_bytes == 4:  # it has no float64
        wgmma = wgmma_weight_gradient if c.weight_gradient else wgmma_correlate
        methods.append((wgmma, fmt))
        # What it redoes has half the channels in a chunk, and of bytes those are no whole vector.
        if fmt == SPLIT and min(c.x.dtype.itemsize, c.y.dtype.itemsize) > 1:
            methods.append((wgmma, HALVES))
    offers = [
        Offer(planner, fmt, cut)
        for planner, fmt in methods
        for cut in planner.search(c, card, fmt, count, None)
    ]
    return sorted(offers, key=lambda offer: offer.cut.seconds)


def _candidate(c: Correlation, card: Card, offer: Offer) -> Candidate:
    # The models rank cuts, which all move the same arrays, and so leave that out.
    moving = 1.2 * c.bytes / finish.MEMORY_BYTES_PER_SECOND
    candidate: Candidate = offer.planner.candidate(c, card, offer.format, offer.cut)
    seconds = (candidate.seconds**3 + moving**3) ** (1 / 3)
    return candidate._replace(seconds=seconds, refit=functools.partial(_refit, c, card, offer))


def _refit(typical: Correlation, card: Card, like: Offer, c: Correlation) -> Candidate | None:
    if max([max(a.up, a.dilation) for a in c.axes]) > MOST_TYPICAL_STEP:
        return None
    c = c.in_three_axes()
    due = due_seconds(c, typical, like.cut.seconds)

    search = functools.partial(like.planner.search, c, card, like.format, 1)
    fits = _overhang(c, like.cut.tile) <= SAME_TILE * _overhang(typical, like.cut.tile)
    cuts = search(like.cut) if fits else []
    if not cuts or cuts[0].seconds > SAME_TILE * due:
        cuts = search(like.cut._replace(tile=ANY_TILE))
    if not cuts:
        return None
    own = _candidate(c, card, like._replace(cut=cuts[0]))
    return own._replace(overdue=cuts[0].seconds > SAME_BLOCK * due)


def _overhang(c: Correlation, tile: Tile) -> float:
    """The outputs of whole tiles, for each real one."""
    sizes = [c.batch, *[axis.outputs for axis in lattices(c)]]
    return math.prod([rounded_up(n, side) / n for n, side in zip(sizes, tile, strict=True)])
