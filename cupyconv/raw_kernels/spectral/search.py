"""Ranks the tilings of the fast route roughly, and then the shapes of the best by `cost`."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cupyconv.caches import cached
from cupyconv.candidate import Card
from cupyconv.lowering import Axis, Correlation, sum_type
from cupyconv.raw_kernels.spectral import cost, passes, product, tiling
from cupyconv.raw_kernels.spectral.fused import FusedSteps, reaches_every_output
from cupyconv.raw_kernels.spectral.passes import Shape
from cupyconv.raw_kernels.spectral.steps import spectrum_type
from cupyconv.raw_kernels.spectral.tiling import Cut, Tiling

SHORTLIST, LOOKED_AT = 6, 64  # tilings; some turn out to have no shape
SHAPES = 3  # of each
MOST_BATCHES = 1024
NARROWEST = 64  # bytes of a tile's row, unless that is the array's whole row
# Every size has its own kernels. One that is no power of two has to save this many seconds, so
# that small images of all sizes share a few.
ODD_SIZE = 4e-6
# The stock sizes, two and three to an octave.
COARSE, FINE = ([n for n in passes.SIZES if n // (n & -n) <= odd] for odd in (3, 5))


class Stock(NamedTuple):
    """A few sizes that a stream of problems shares."""

    sizes: list[int]
    tiles: tuple[int, ...]  # times the overlap
    # The outer pass is compiled for two axes of a volume, so the middle one spans only for this.
    middle_gain: float


SMALL_STOCK, AMPLE_STOCK = Stock(COARSE, (4,), 1.3), Stock(FINE, (3, 5, 8), 1)


class Offer(NamedTuple):
    seconds: float
    steps: FusedSteps
    rows_at_once: int


class Search:
    def __init__(self, c: Correlation, card: Card, limit: int, scratch: int) -> None:
        """For offers within `limit` bytes, with their arrays numbered from `scratch` on."""
        self._c, self._card, self._limit, self._scratch = c, card, limit, scratch

    def offers(self, count: int, rounded: bool = False) -> list[Offer]:
        """The best few. With `rounded` they are only for `like`, and suit all similar sizes."""
        c = self._c
        options = [tiling.cuts(c, axis, passes.SIZES, rounded=rounded) for axis in c.axes]
        tilings = (
            [offer for shape in shapes[:SHAPES] if (offer := self._offer(t, shape))]
            for t, shapes in self._tilings(options)
        )
        found = itertools.chain(*itertools.islice(filter(None, tilings), SHORTLIST))
        return sorted(found, key=lambda offer: offer.seconds)[:count]

    def from_stock(self, stock: Stock) -> Offer | None:
        c = self._c
        options = [_stock_cuts(c, axis, stock) for axis in c.axes]
        # Taps that are cut into boxes cost a further pass, which is worth more kernels to avoid.
        boxed = any(axis.taps > axis.outputs for axis in c.axes)
        for t, shapes in self._tilings(options, 1 if boxed else stock.middle_gain):
            # With no joint axis, each pass serves all sizes of the other.
            apart = (shape for shape in shapes if shape.apart)
            if shapes and (offer := self._offer(t, next(apart, shapes[0]))):
                return offer
        return None

    def _tilings(
        self, options: list[list[Cut]], middle_gain: float = 1
    ) -> Iterator[tuple[Tiling, list[Shape]]]:
        """Those with these cuts, roughly the best first, and their shapes likewise."""
        c, card = self._c, self._card
        point_bytes, real = spectrum_type(c).itemsize, c.dtype.kind != "c"
        most = passes.most_points(card, point_bytes)
        narrowest = NARROWEST // sum_type(c.dtype).itemsize
        options[-1] = [
            cut for cut in options[-1] if cut.size >= narrowest or cut.tiles == cut.boxes == 1
        ]
        if not (all(options) and reaches_every_output(c)):
            return
        many = tiling.every_tiling(c, options)
        rough = _rough_seconds(c, card, many, most, self._limit) + _reluctance(many)
        if len(options) == 3:
            rough[:, 1:] *= middle_gain
        rough = rough.ravel()
        for index in np.argsort(rough)[:LOOKED_AT]:
            if rough[index] < np.inf:
                t = tiling.tiling_at(c, options, index)
                shapes = ranked_shapes(t.sizes, real, point_bytes, most, card)
                yield t, [shape for shape in shapes if self._allows(t, shape)]

    def like(self, other: Offer) -> Offer | None:
        """With the transforms of a similar problem."""
        c, shape = self._c, other.steps.shape
        options = [tiling.cuts(c, a, [n]) for a, n in zip(c.axes, other.steps.t.sizes, strict=True)]
        if not (all(options) and reaches_every_output(c)):
            return None
        t = tiling.tiling(c, [cuts[-1] for cuts in options])
        return self._offer(t, shape) if self._allows(t, shape) else None

    def _allows(self, t: Tiling, shape: Shape) -> bool:
        """A real tile's folded axis wraps round negated, so it cannot stand for a periodic one."""
        folded = t.cuts[shape.joint]
        return self._c.dtype.kind == "c" or not (self._c.extends and folded.size < folded.span)

    def _offer(self, t: Tiling, shape: Shape) -> Offer | None:
        steps = FusedSteps(self._c, self._card, t, shape, self._scratch)
        rows = steps.rows_at_once(self._limit)
        if sum(steps.scratch(rows)) > self._limit or t.rows > MOST_BATCHES * rows:
            return None
        return Offer(cost.seconds(steps, rows) + _reluctance(t), steps, rows)


@cached(1024)
def ranked_shapes(
    sizes: tuple[int, ...], real: bool, point_bytes: int, most: int, card: Card
) -> list[Shape]:
    shapes = passes.shapes(sizes, real, point_bytes, most)
    return sorted(shapes, key=lambda shape: cost.typical_seconds(shape, point_bytes, card))


def _stock_cuts(c: Correlation, axis: Axis, stock: Stock) -> list[Cut]:
    """Tiles that depend on the filter alone, and then one that spans the axis."""
    grid = tiling.lattice(axis, c.upsamples)
    is_middle = len(c.axes) == 3 and axis is c.axes[1]
    tiles = {_at_least(stock.sizes, n * (min(grid.taps, grid.places) - 1)) for n in stock.tiles}
    whole = tiling.lone_size(axis, grid, not c.extends)
    lone = _at_least(stock.sizes if is_middle else FINE, whole)
    sizes = [*sorted([tile for tile in tiles if tile < lone]), lone]
    return [cut for size in sizes for cut in tiling.cuts(c, axis, [size])]


def _at_least(sizes: list[int], least: int) -> int:
    return sizes[min(bisect.bisect_left(sizes, least), len(sizes) - 1)]


def _reluctance(t: Tiling) -> Any:
    return ODD_SIZE * sum([2**32 % size > 0 for size in t.sizes])


def _rough_seconds(c: Correlation, card: Card, t: Tiling, most: int, limit: int) -> Any:
    """As if every shape were typical. Infinite where there can be none."""
    point_bytes = spectrum_type(c).itemsize
    size = math.prod(t.sizes) * sum_type(c.dtype).itemsize
    points, one_term = size / point_bytes, t.terms == 1
    two_passes = points > most
    tiles = t.data_tiles + t.sum_tiles + t.filter_tiles
    # How often a tile's bytes pass to or from scratch.
    passages = np.where(one_term, t.filter_tiles, tiles) + tiles * two_passes * (
        2 - 0.5 * ~one_term
    )
    moving = (passages * size + c.bytes) * cost.STREAM * (1 + cost.ALONE / 2 * two_passes)

    block = np.where(two_passes, np.sqrt(points * 8), points)
    alone = 1 + cost.ALONE * np.minimum(block / most, 1)
    digits = [np.ceil(np.log(n) / np.log(20.5)) for n in t.sizes]
    butterflies = sum(d / n ** (1 / np.maximum(d, 1)) for d, n in zip(digits, t.sizes, strict=True))
    instructions = (
        points * (cost.HALVING * np.log2(points) + cost.BUTTERFLY * butterflies) + cost.BLOCK
    )
    work = instructions * alone * (cost.DOUBLE if point_bytes == 16 else 1) / cost.ISSUE
    transforms = np.where(one_term, 2 * t.sum_tiles + t.filter_tiles, tiles)
    computing = work * (transforms / card.multiprocessors + 2 * block / points)
    seconds = np.cbrt(moving**3 + computing**3) + ~one_term * product.seconds(card, t, size)
    seconds = cost.with_host(seconds, np.where(two_passes | ~one_term, 8, 3))

    least = (t.filter_tiles + t.groups * (t.columns + t.terms) * two_passes) * size
    able = (points >= passes.LEAST_POINTS) & (points <= most * most / 4) & (least < limit)
    return np.where(able, seconds, np.inf)
