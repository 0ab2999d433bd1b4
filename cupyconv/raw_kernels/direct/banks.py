"""Skews a patch against bank conflicts, by trying some of the accesses that a warp will make."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cupyconv.raw_kernels.direct.patch import (
    BANKS,
    CHANNEL,
    DEPTH,
    HEIGHT,
    SAMPLE,
    UNIT,
    WIDTH,
    Layout,
    Operand,
)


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
    skews: dict[int, Any] = {}

    def laid_out() -> Layout:
        return operand.layout(cells, periods, lambda d, units: skews.get(d, 0))

    conflicts = 1.0
    for d in (WIDTH, HEIGHT, DEPTH, SAMPLE, CHANNEL):
        free = splits_rows if d == WIDTH else d not in (operand.inner, operand.fastest)
        if free and np.ndim(met[d]) and np.ptp(met[d], -1).any():
            skews[d] = np.arange(BANKS)[:, None, None]
            layout = laid_out()
            wavefronts = _wavefronts(layout.offset(met), access.bytes)
            skews[d] = int(np.argmin(wavefronts * np.sqrt(np.ravel(layout.bytes))))
            conflicts = wavefronts[skews[d]]
            if conflicts == 1:
                break
    return laid_out(), conflicts


def _wavefronts(offsets: Any, size: int) -> Any:
    """The mean over the samples, for each choice, of accesses at (choice, sample, lane)."""
    size = max(size, 4)
    banks = UNIT * BANKS // size  # and so many lanes are served together
    words = np.sort(offsets.reshape(len(offsets), -1, banks) // size)
    distinct = np.diff(words, prepend=-1) != 0
    accesses = np.arange(words[..., 0].size).reshape(*words.shape[:2], 1)
    per_bank = np.bincount((accesses * banks + words % banks)[distinct], minlength=words.size)
    return per_bank.reshape(words.shape).max(2).mean(1)
