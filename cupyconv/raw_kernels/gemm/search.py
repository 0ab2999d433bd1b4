"""The ways to cut up a problem that are worth costing, as flat NumPy arrays.

A *cut* is a block, a tile of outputs and a box of taps. Some hundreds are costed at once, so that a
new shape is planned in about a millisecond.
"""

from __future__ import annotations

import math
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from cupyconv.caches import cached
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels.gemm.tiling import Box, BoxAxis, Tile, lattices, slide
from cupyconv.raw_kernels.parameters import ceil_div, power_of_two, rounded_up

Many: TypeAlias = NDArray[Any]  # one entry for each cut
Block = TypeVar("Block", bound=NamedTuple)  # that of a main loop
Counts = TypeVar("Counts", bound=NamedTuple)

ANY_TILE = (0, 0, 0, 0)
BOX_CAPACITIES = (64, 32, 16, 8, 4, 1)


def _even(total: int, most: int) -> int:
    """The smallest piece that covers `total` in as few pieces as `most` would."""
    return -(-total // -(-total // most))


class Capacity(NamedTuple):
    """What a block asks of its tiles."""

    positions: int  # at most
    multiple: int = 1
    stack: int = 1  # divides their size along one axis; see `stacks_up`


def stacks_up(height: int, stack: Any) -> Any:
    """Whether a stack lies along the height. If much of it would be empty, it takes the width."""
    return 2 * rounded_up(height, stack) <= 3 * height


def _tiles(batch: int, sizes: tuple[int, ...], capacity: Capacity) -> set[Tile]:
    positions, multiple, stack = capacity
    h, w = (stack, 1) if stacks_up(sizes[1], stack) else (1, stack)
    sizes = sizes[0], ceil_div(sizes[1], h), ceil_div(sizes[2], w)
    heights = (2, 4, 8) if h == 1 else (1, 2)
    faces = _unstacked_tiles(batch, sizes, positions // stack, multiple, heights)
    return {(face[0], face[1], face[2] * h, face[3] * w) for face in faces}


def _unstacked_tiles(
    batch: int, sizes: tuple[int, ...], capacity: int, multiple: int, heights: tuple[int, ...]
) -> set[Tile]:
    """Tiles of at most `capacity` positions, and of a multiple of `multiple`."""
    depth, height, width = sizes
    widths = {min(w, capacity) for w in (8, 16, 32, 64, capacity) if w < 2 * width}
    pair = 2 - (width % 2 or capacity % 2)  # even rows are loaded and stored two at a time
    widths |= {rounded_up(_even(width, min(most, capacity)), pair) for most in (32, capacity)}
    if depth * height * batch < capacity // 8:  # so few rows that only wide ones fill a tile
        widths.add(_even(width, capacity // (depth * height * batch)))
    faces = [
        (_even(depth, capacity // (h * w)), h, w)
        for w in widths
        for h in {_even(height, min(most, capacity // w)) for most in (*heights, capacity)}
    ]
    if multiple > 1:  # odd sizes may have no multiple that fits, but powers of two do
        w = power_of_two(width, min(capacity, 32))
        h = power_of_two(height, capacity // w)
        faces.append((power_of_two(depth, capacity // (h * w)), h, w))
    found = set()
    for d, h, w in faces:
        unit = multiple // math.gcd(multiple, d * h * w)
        if most_units := capacity // (d * h * w * unit):
            found.add((unit * _even(ceil_div(batch, unit), most_units), d, h, w))
    return found


@cached(256)
def _boxes(filter_axes: tuple[tuple[int, int, int], ...]) -> list[Box]:
    """Boxes for axes of (taps, stride, dilation).

    Taps a stride apart read the same residue of the input, so on the first axes a box may take
    only those, which shrinks its patch.
    """
    found = set()
    for capacity in BOX_CAPACITIES:
        for strided_axes in range(3):
            box, room = [], capacity
            for a in (2, 1, 0):
                taps, stride, dilation = filter_axes[a]
                step = min(stride // math.gcd(stride, dilation), taps) if a < strided_axes else 1
                size = _even(ceil_div(taps, step), room)
                room //= size
                runs = min(stride // math.gcd(stride, dilation * step), size)
                shift = dilation * step * runs // stride if runs < size else 0
                box.append(BoxAxis(step, size, step * ceil_div(taps, step * size), runs, shift))
            found.add(tuple(reversed(box)))
    return sorted(found)


@cached(128)  # a refit asks for the same at any size
def _pair_table(
    tiles: tuple[Tile, ...], boxes: tuple[Box, ...], slides: tuple[int, ...]
) -> tuple[Many, Many]:
    """The sides of each tile, and the fields of `Cuts` for each tile with each box."""
    _, size, count, runs, shift = np.array(boxes, float).transpose(2, 1, 0)[:, :, None, :]
    sides = np.array(tiles, float)
    tile = sides.T[:, :, None]
    cells = np.minimum(runs * (tile[1:] + (size - 1) // runs * shift), size * tile[1:])
    pairs = np.empty((10, len(tiles), len(boxes)))
    pairs[0], pairs[1], pairs[2], pairs[3] = tile[3], tile.prod(0), size.prod(0), count.prod(0)
    pairs[4], pairs[5], pairs[6] = tile[0] * cells[0] * cells[1], cells[2], cells[2] / runs[2]
    pairs[7], pairs[8], pairs[9] = slides, tile[2], size[2]
    return sides, pairs.reshape(10, -1)


@cached(64)
def _numbered(spans: tuple[tuple[int, int], ...], boxes: int) -> tuple[Many, Many]:
    """The pair and the block of each cut, given each block's first tile and the end of them."""
    pairs = [np.arange(first * boxes, end * boxes) for first, end in spans]
    return np.concatenate(pairs), np.arange(len(pairs)).repeat([len(some) for some in pairs])


@cached(64)
def _block_table(blocks: tuple[NamedTuple, ...]) -> Many:
    return np.array(blocks, float).T


class Cut(NamedTuple, Generic[Block, Counts]):
    seconds: float
    block: Block
    tile: Tile
    box: Box
    counts: Counts  # what the kernel's planner derived from the rest


class Cuts(Generic[Block]):
    """Every block with every box and every tile of the capacities that it asks for."""

    def __init__(
        self,
        c: Correlation,
        capacities: dict[Block, tuple[Capacity, ...]],
        like: Cut[Block, Any] | None = None,
    ) -> None:
        """Or only those with the block, box and tile of `like`, a similar problem's cut."""
        axes = lattices(c)
        sizes = tuple(axis.outputs for axis in axes)
        self._tiles: list[Tile] = []
        places: dict[tuple[Capacity, ...], tuple[int, int]] = {}
        if like:
            capacities = {like.block: capacities[like.block]}
        self._boxes = [like.box] if like else _boxes(tuple(axis[2:] for axis in axes))
        for wanted in set(capacities.values()):
            if like and like.tile != ANY_TILE:
                tiles = [like.tile]
            else:
                tiles = sorted(set().union(*[_tiles(c.batch, sizes, most) for most in wanted]))
            places[wanted] = len(self._tiles), len(self._tiles) + len(tiles)
            self._tiles += tiles
        self._blocks = tuple(capacities)
        slides = tuple([slide(c.axes[1], box[1]) for box in self._boxes])
        sides, self._pairs = _pair_table(tuple(self._tiles), tuple(self._boxes), slides)
        self._tile_counts = np.ceil((c.batch, *sizes) / sides).prod(1).repeat(len(self._boxes))

        spans = tuple([places[wanted] for wanted in capacities.values()])
        self._pair, self._which_block = _numbered(spans, len(self._boxes))
        self._phases, self._stride = math.prod(axis.phases for axis in axes), axes[2].stride
        self._gather()

    def prune(self, feasible: Many) -> None:
        """Keep the feasible cuts, less those whose box is far smaller than it could be."""
        wanted = feasible & (4 * self.taps >= self.taps.max(initial=0, where=feasible))
        if not wanted.all():
            wanted = np.atleast_1d(wanted)
            self._pair, self._which_block = self._pair[wanted], self._which_block[wanted]
            self._gather()

    def _gather(self) -> None:
        # Arithmetic on scalars is several times as fast as on arrays of one.
        kept = 0 if len(self._pair) == 1 else slice(None)
        table = _block_table(self._blocks).take(self._which_block[kept], axis=1)
        self.block: Block = self._blocks[0]._make(table)
        fields = self._pairs.take(self._pair[kept], axis=1)
        self.width, self.positions, self.taps, self.boxes = fields[:4]
        self.rows, self.columns, run, self.slide, self.height, self.box_width = fields[4:]
        self.tiles = self._tile_counts[self._pair[kept]] * self._phases
        self.cells = self.rows * self.columns  # of the input patch, for one chunk
        self.row_span = run * self._stride  # the elements from one end of its rows to the other

    def cheapest(self, seconds: Many, counts: Counts, count: int) -> list[Cut[Block, Counts]]:
        """The best cut of each block, then the next best of each, and so on, up to `count`."""
        seconds, *fields = np.atleast_1d(seconds, *counts)
        order = np.argsort(seconds, kind="stable")
        if count > 1:
            blocks = self._which_block[order]
            ranks = np.tril(blocks[:, None] == blocks).sum(axis=1)
            order = order[np.argsort(ranks, kind="stable")]
        found = []
        for i in order[np.isfinite(seconds[order])][:count]:
            tile, box = divmod(int(self._pair[i]), len(self._boxes))
            chosen = counts._make([int(field[i]) for field in fields])
            block = self._blocks[self._which_block[i]]
            found.append(Cut(float(seconds[i]), block, self._tiles[tile], self._boxes[box], chosen))
        return found


def soft_maximum(a: Many, b: Many) -> Many:
    """Limits that nearly tie delay one another."""
    a, b = a * a, b * b
    result: Many = np.sqrt(np.sqrt(a * a + b * b))
    return result
