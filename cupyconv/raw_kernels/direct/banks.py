"""Skews a patch against bank conflicts, by trying some of the accesses that a warp will make."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cupyconv.raw_kernels.direct.patch import (
    BANKS,
    CHANNEL,
    DEPTH,
    DIMENSIONS,
    HEIGHT,
    SAMPLE,
    UNIT,
    WIDTH,
    Layout,
    Operand,
)

STRAYING = 1.05  # what an odd skew costs an operand that streams


class Access(NamedTuple):
    """The cells that lanes meet are the sums of these. Each has a row of lanes for every sample."""

    tiles: list[Any]
    within: list[Any]
    bytes: int


def skewed(operand: Operand, cells: list[int], width: int, access: Access) -> tuple[Layout, float]:
    """The layout in which the samples meet the fewest bank conflicts, and how many those are.

    Tiles are `width` cells apart along the last axis.
    """
    met = [tile + cell for tile, cell in zip(access.tiles, access.within, strict=True)]
    apart = width * operand.cell.itemsize
    splits_rows = operand.inner != WIDTH or apart % (2 * UNIT) == 0
    periods = [1, 1, 1, 1, 1, width if splits_rows else 1]
    fixed = (WIDTH, operand.inner, operand.fastest)
    varied = [d for d in DIMENSIONS if np.ndim(met[d]) and np.ptp(met[d], -1).any()]
    outer = [d for d in (HEIGHT, DEPTH, SAMPLE, CHANNEL) if d in varied and d not in fixed]

    def chosen(order: list[int]) -> tuple[float, Layout, float]:
        """Skews these dimensions one after another, each by what is best so far."""
        skews: dict[int, Any] = {}
        price, conflicts = np.inf, 1.0
        for d in order:
            skews[d] = np.arange(BANKS)[:, None, None]
            layout = operand.layout(cells, periods, lambda d, units: skews.get(d, 0))
            wavefronts = _wavefronts(layout.offset(met), access.bytes)
            prices = wavefronts * np.sqrt(np.ravel(layout.bytes))
            prices[1::2] *= STRAYING if operand.streams else 1
            skews[d] = int(np.argmin(prices))
            price, conflicts = prices[skews[d]], wavefronts[skews[d]]
            if conflicts == 1:
                break
        return price, operand.layout(cells, periods, lambda d, units: skews.get(d, 0)), conflicts

    # Skews within a row take the most room, so they come only when the others do not suffice.
    best = chosen(outer)
    if splits_rows and WIDTH in varied and (best[2] > 1 or not outer):
        best = min(best, chosen([WIDTH, *outer]), key=lambda choice: choice[0])
    return best[1:]


def _wavefronts(offsets: Any, size: int) -> Any:
    """The mean over the samples, for each choice, of accesses at (choice, sample, lane)."""
    size = max(size, 4)
    banks = UNIT * BANKS // size  # and so many lanes are served together
    words = np.sort(offsets.reshape(len(offsets), -1, banks) // size)
    distinct = np.diff(words, prepend=-1) != 0
    accesses = np.arange(words[..., 0].size).reshape(*words.shape[:2], 1)
    per_bank = np.bincount((accesses * banks + words % banks)[distinct], minlength=words.size)
    return per_bank.reshape(words.shape).max(2).mean(1)
