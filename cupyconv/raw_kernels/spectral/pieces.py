"""Cuts a correlation for the general route into pieces that reuse the same scratch in turn."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from cupyconv.candidate import Candidate, Card, UnsupportedError
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.parameters import ceil_div
from cupyconv.raw_kernels.spectral import library, tiling

MOST_BYTES = 2**33  # of a piece, which keeps its offsets and cuFFT's counts within 32 bits
MOST_SHORT = library.SIZES[-1] // 2  # of outputs and taps on an axis, the fewer must fit one tile


class Extent(NamedTuple):
    """A size, or a start, on each dimension along which a correlation can be cut."""

    free: tuple[int, ...]  # batch, groups, filters, and each axis's outputs
    summed: tuple[int, ...]  # channels, and each axis's taps


class Layout(NamedTuple):
    piece: Extent
    pieces: int
    splits: int
    tiles: tiling.Tiling
    seconds: float
    tile_bytes: int
    bytes: int


def candidate(c: Correlation, card: Card, most_pieces: int) -> Candidate:
    layout = _layout(c, card, most_pieces)
    method = "overlap-save on cuFFT's transforms of " + " x ".join(
        str(a.size) for a in layout.tiles.cuts
    )
    if layout.pieces > 1:
        method += f", in {layout.pieces} pieces"
    if layout.bytes > c.workspace_limit:  # the planner drops it, or says how much it needs
        return Candidate("fft", method, layout.seconds, (), (layout.bytes,))
    if layout.tile_bytes > MOST_BYTES:
        raise UnsupportedError("would need too many pieces for this shape")

    route = finish.route(c, card, layout.splits, library.NEXT_SCRATCH)
    whole, launches = _extent(c), []
    for split, summed in enumerate(_starts(whole.summed, layout.piece.summed)):
        for free in _starts(whole.free, layout.piece.free):
            piece = _piece(route.correlation, Extent(free, summed), layout.piece)
            piece = replace(piece, y=piece.y.moved(0, 0, 0, split * route.split_stride))
            launches += library.LibrarySteps(
                piece, card, tiling.tiling(piece, layout.tiles.cuts)
            ).all()
    scratch = (*library.scratch(c, layout.tiles), *route.scratch)
    reserve = int(library.work_bytes(c, layout.tiles))
    return Candidate("fft", method, layout.seconds, (*launches, *route.launches), scratch, reserve)


def _layout(c: Correlation, card: Card, most_pieces: int) -> Layout:
    """Halve the piece until its tiles fit, each time where that frees the most for its cost."""
    whole = _extent(c)

    def layout_of(piece: Extent) -> Layout:
        apart, splits = (
            math.prod(map(ceil_div, *sizes)) for sizes in zip(whole, piece, strict=True)
        )
        partial = splits * finish.bytes_per_split(c) if splits > 1 or c.folds else 0
        first = _piece(c, Extent(*[(0,) * len(sizes) for sizes in whole]), piece)
        entire = [
            (a.outputs, a.taps) == (b.outputs, b.taps)
            for a, b in zip(c.axes, first.axes, strict=True)
        ]
        seconds, tiles = library.best(
            first, card, entire, min(c.workspace_limit - partial, MOST_BYTES)
        )
        seconds = apart * splits * seconds + partial / finish.BYTES_PER_SECOND
        size = int(library.total_bytes(c, tiles))
        return Layout(piece, apart * splits, splits, tiles, seconds, size, size + partial)

    def fits(layout: Layout) -> bool:
        return layout.bytes <= c.workspace_limit and layout.tile_bytes <= MOST_BYTES

    taps = [min(a.taps, MOST_SHORT) if a.outputs > MOST_SHORT else a.taps for a in c.axes]
    layout = layout_of(whole._replace(summed=(c.channels, *taps)))
    while not fits(layout) and 2 * layout.pieces <= most_pieces:
        # No later cut shrinks the partial sums of a split, so they get at most half the room.
        halves = [
            half
            for half in map(layout_of, _halves(layout.piece))
            if half.splits == layout.splits
            or 2 * (half.bytes - half.tile_bytes) <= c.workspace_limit
        ]
        if not halves:
            break
        fitting = list(filter(fits, halves))
        layout = min(fitting or halves, key=lambda h: h.seconds * (1 if fitting else h.bytes))
    return layout


def _extent(c: Correlation) -> Extent:
    outputs, taps = zip(*[(axis.outputs, axis.taps) for axis in c.axes], strict=True)
    return Extent((c.batch, c.groups, c.filters, *outputs), (c.channels, *taps))


def _halves(piece: Extent) -> list[Extent]:
    def halved(sizes: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [(*sizes[:d], ceil_div(n, 2), *sizes[d + 1 :]) for d, n in enumerate(sizes) if n > 1]

    return [
        *[piece._replace(free=free) for free in halved(piece.free)],
        *[piece._replace(summed=summed) for summed in halved(piece.summed)],
    ]


def _starts(whole: tuple[int, ...], piece: tuple[int, ...]) -> list[tuple[int, ...]]:
    return list(itertools.product(*[range(0, *sizes) for sizes in zip(whole, piece, strict=True)]))


def _piece(c: Correlation, start: Extent, size: Extent) -> Correlation:
    """The part of `c` from `start` on, of up to `size`."""
    (sample, group, filter, *outputs), (channel, *taps) = start
    (batch, groups, filters, *output_counts), (channels, *tap_counts) = (
        [min(most, whole - first) for whole, first, most in zip(*sizes, strict=True)]
        for sizes in zip(_extent(c), start, size, strict=True)
    )
    axes = tuple(
        a._replace(outputs=n, taps=k, before=a.before - o * a.stride - t * a.dilation)
        for a, o, t, n, k in zip(c.axes, outputs, taps, output_counts, tap_counts, strict=True)
    )
    w_shift = sum(t * a.w_stride for t, a in zip(taps, c.axes, strict=True))
    y_shift = sum(o * a.y_stride for o, a in zip(outputs, c.axes, strict=True))
    return replace(
        c,
        batch=batch,
        groups=groups,
        filters=filters,
        channels=channels,
        axes=axes,
        x=c.x.moved(sample, group, channel),
        w=c.w.moved(filter, group, channel, w_shift),
        y=c.y.moved(sample, group, filter, y_shift),
        bias=c.bias.moved(0, group, filter),
    )
