"""Ranks the tilings and shapes of the fast route by their estimated time."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import Card
from cupyconv.lowering import Correlation, sum_type
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.spectral import passes, product, tiling
from cupyconv.raw_kernels.spectral.fused import FusedSteps
from cupyconv.raw_kernels.spectral.passes import Pass
from cupyconv.raw_kernels.spectral.steps import spectrum_type
from cupyconv.raw_kernels.spectral.tiling import Tiling

SHORTLIST = 6


class Offer(NamedTuple):
    seconds: float
    steps: FusedSteps
    rows_at_once: int


def offers(c: Correlation, card: Card, limit: int, scratch: int, count: int) -> list[Offer]:
    point_bytes, real = spectrum_type(c).itemsize, c.dtype.kind != "c"
    most = passes.most_points(card, point_bytes)
    options = [tiling.cuts(c, axis, passes.SIZES) for axis in c.axes]
    if not all(options):
        return []
    many = tiling.every_tiling(c, options)
    rough = _rough_seconds(c, card, many, most, limit).ravel()
    found: list[Offer] = []
    tried = 0
    for index in np.argsort(rough)[: 8 * SHORTLIST]:
        if tried == SHORTLIST or rough[index] == np.inf:
            break
        t = tiling.tiling_at(c, options, index)
        shapes = passes.shapes(t.sizes, real, point_bytes, most)
        tried += bool(shapes)
        for shape in shapes:
            steps = FusedSteps(c, card, t, shape, scratch)
            rows = steps.rows_at_once(limit)
            if sum(steps.scratch(rows)) <= limit:
                found.append(Offer(_seconds(steps, rows), steps, rows))
    return sorted(found, key=lambda offer: offer.seconds)[:count]


def _rough_seconds(c: Correlation, card: Card, t: Tiling, most: int, limit: int) -> Any:
    point_bytes = spectrum_type(c).itemsize
    size = math.prod(t.sizes) * sum_type(c.dtype).itemsize
    points = size / point_bytes
    two = points > most
    fused = t.terms == 1
    moves = np.where(fused, 2 * (t.data_tiles + t.sum_tiles) * two + t.filter_tiles * (2 + two), (t.data_tiles + t.sum_tiles + t.filter_tiles * (1 - 0.3 * two)) * (1 + 2 * two))
    work = (t.data_tiles + t.sum_tiles + t.filter_tiles) * size * (np.log2(points) * 5 + 15) / 8 / 2e13
    seconds = np.hypot((moves * size + c.bytes) / 2.6e12, work) + ~fused * product.seconds(card, t, size)
    least = (t.filter_tiles + 2 * t.groups * t.columns * two) * size
    able = (points >= passes.LEAST_POINTS) & (points <= most * most / 8) & (least < limit)
    return np.where(able, seconds, np.inf)


def _seconds(steps: FusedSteps, rows: int) -> float:
    t, shape = steps.t, steps.shape
    size = shape.points * steps.point.itemsize
    total = 0.0
    for p in shape:
        if p.digits:
            block = passes.block(p, steps.point.itemsize, False, steps.card)
            total += (len(p.digits) + 2) * (1 + 0.3 / block.resident) * (1 + 0.1 * (p.passive > 1) * 64 / p.passive / steps.point.itemsize)
    return total * (t.data_tiles + t.sum_tiles + t.filter_tiles) * size * 1e-13 + (t.terms > 1) * product.seconds(steps.card, t, size) + 2e-5
