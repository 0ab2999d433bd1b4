"""The planner's side of band.cuh: a tile's window, and where each lane gathers from."""

from __future__ import annotations

import abc
import math
from typing import Any, NamedTuple

import numpy as np

from cupyconv.caches import cached
from cupyconv.candidate import Card
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels.direct.banks import Access, skewed
from cupyconv.raw_kernels.direct.method import Method
from cupyconv.raw_kernels.direct.patch import BANKS, CHANNEL, DEPTH, UNIT, WIDTH, Layout
from cupyconv.raw_kernels.direct.search import (
    POWERS,
    Cuts,
    Many,
    balanced,
    triples,
    up_to,
)
from cupyconv.raw_kernels.formats import format_for
from cupyconv.raw_kernels.parameters import Constants, rounded_up

MOST_WARPS, MOST_PLANES = 16, 64
STEP = 8  # words in the sum of one mma
CHAIN = 9  # mma after which float32 leaves the tensor cores, which truncate
ISSUE = 0.8  # cycles that any other instruction takes from the mma
STEP_START = 50  # cycles of waiting for the first operands that other warps do not hide
CONFLICTS = 1.2  # typical, for a gather
NO_AXIS = -1
LANES = np.arange(32)


class Spread(NamedTuple):
    """How a patch's tiles are shared out. Each field is their coordinates, as (4, count)."""

    lanes: Any
    warps: Any
    rest: Any


class Band(Method):
    """Its cuts also have a warp's `rows`, in `row_tiles`; its `column_tiles`, of one or two
    `octets` each; the `tile_warps` that share out a patch; the `axis` of the `slides`; and a
    window's `entries` (three), `window` in all. Of the accesses, `percent_in_y` go to y."""

    @staticmethod
    def takes(c: Correlation, card: Card) -> bool:
        # Split float32 loses the smallest numbers, and algo="direct" promises the whole range.
        barred = c.dtype == np.float32 and not c.tf32 and c.problem.settings.algo == "direct"
        return c.dtype.kind not in "iuc" and card.arch >= 80 and not (c.order or barred)

    def hold(self) -> None:
        c = self.c
        y_cell = c.dtype if c.weight_gradient else self.stored
        for operand, cell in ((self.x, c.dtype), (self.y, y_cell)):
            operand.weave()
            operand.hold(cell, keeps_order=operand.fastest == CHANNEL and operand.aligned > 1)
        self.format, self.pair = format_for(c, self.card), 2 if c.dtype.itemsize == 2 else 1
        self.word_bytes = self.pair * c.dtype.itemsize
        entry_cells = 1 if c.weight_gradient else self.pair
        self.entry_channels = entry_cells if self.x.inner == CHANNEL else 1
        self.entry_width = entry_cells // self.entry_channels

    def all_tiles(self, most_slides: tuple[int, ...]) -> Cuts:
        """Every tile, with each number of row tiles that it can use, and each way to slide."""
        c = self.c
        odd = {3, 5} & {16 // c.filters, 32 // c.filters}  # fills rows that powers would leave
        choices = [sorted({*POWERS[:most], *odd}) for most in (3, 4, 6)]
        sizes = [
            up_to(a.outputs, [n * a.up for n in (counts if a.taps > 1 else plain)])
            for a, counts, plain in zip(c.axes, choices, ([1], [1], POWERS[:6]), strict=True)
        ]
        # Sliding gains where the windows of neighbouring tiles overlap.
        spans, steps = self.spans(self.up, self.taps).ravel(), self.stride.ravel()
        axes = [a for a in (0, 1) if c.axes[a].outputs > 2 * c.axes[a].up]
        ways = {(a, balanced(spans[a], most)) for a in axes for most in most_slides}
        ways = {(NO_AXIS, 1), *((a, slides) for a, slides in ways if slides > steps[a])}
        cuts = Cuts.of(tile=triples(*sizes), rows=(8, 16, 32, 48, 64), way=sorted(ways))
        cuts.axis, cuts.slides = cuts.way
        cuts.row_tiles, cuts.octets = np.ceil(cuts.rows / 16), 1.0 + (cuts.rows == 8)
        outputs, along = cuts.tile.prod(0), self.along(cuts)
        cuts.filters = balanced(c.filters, np.maximum(np.floor(cuts.rows / outputs), 1))
        whole_words = cuts.tile[2] * self.stride[2] / self.up[2] % self.entry_width == 0
        used = cuts.filters * outputs
        fills = np.where(used <= 8, 8, rounded_up(used, 16)) == cuts.rows
        fills &= cuts.filters >= self.y.whole(CHANNEL)
        cuts = cuts.where(whole_words & fills & ((cuts.tile == self.up) | ~along).all(0))

        cuts.slide_step = np.where(cuts.axis == NO_AXIS, 1, steps[cuts.axis.astype(int)])
        gaps, width = self._gaps(cuts), self.entry_width
        firsts = np.ceil(self.phase / self.up)
        firsts[2] -= firsts[2] % width
        spans = self.spans(cuts.tile, self.taps)
        cuts.entries = np.floor((spans - 1 - firsts) / gaps) + 1
        cuts.window = np.maximum(cuts.entries, 0).prod(0)
        # Whole slides may reach past the window.
        beyond = np.ceil((cuts.entries * gaps - spans) / self.dilation)
        cuts.taps = self.taps + self.along(cuts) * beyond
        return cuts.where(cuts.window > 0)

    def planes(self, cuts: Cuts, run: Many) -> Many:
        """How many planes the windows of so many neighbouring tiles have."""
        count: Many = (run - 1) * cuts.slide_step + cuts.slides
        return count

    def along(self, cuts: Cuts) -> Any:
        """For each of the three axes, whether the band slides along it."""
        return np.arange(3)[:, None] == cuts.axis

    def _gaps(self, cuts: Cuts) -> Many:
        """The cells between entries, along each axis."""
        gaps = np.where((np.reshape(cuts.tile, (3, -1)) == 1) & (self.up == 1), self.dilation, 1)
        if self.entry_width > 1:
            gaps[2] = self.entry_width
        return np.where(self.along(cuts), cuts.slides, gaps)

    def step_cycles(self, mma: Many, gathers: Many, others: Any, two_levels: Any) -> Many:
        """Of a warp that also gathers and encodes so many words, and has other instructions."""
        fmt = self.format
        each = fmt.mma_cycles + ISSUE * 6 / CHAIN * two_levels
        cycles: Many = mma * each + ISSUE * (gathers * (1 + fmt.encode_instructions) + others)
        return cycles

    def price(self, cuts: Cuts, steps: Many) -> Many:
        """Of an output and channel, if a warp takes `steps` steps for eight tiles."""
        busy = (cuts.step_cycles**3 + (4 * cuts.wavefronts) ** 3) ** (1 / 3) + STEP_START
        blocks = np.ceil(self.c.filters / cuts.filters)
        tiles = self.overhang(cuts.tile * cuts.run) / cuts.tile.prod(0)
        price: Many = busy * steps * blocks * tiles
        return price

    def spread(self, cut: Cuts, lane_bits: int) -> Spread:
        """Lanes go along the last axis as far as the banks do, and warps take the longest steps."""
        bits, odd = [], []  # as (dimension, step, count)
        for d, count, run in zip((3, 2, 1, 0), cut.counts[::-1], [*cut.run[::-1], 1], strict=True):
            runs = count // run
            even = runs & -runs
            bits += [(d, run << bit, 2) for bit in range(even.bit_length() - 1)]
            odd += [(d, run * even, runs // even)]
        apart = self.steps(cut.tile)[2] * self.x.cell.itemsize * (self.x.inner == WIDTH)
        near = [b for b in bits[:lane_bits] if b[0] == 3 and 2 * b[1] * apart <= UNIT * BANKS]
        # Tiles that are a run apart tend to fall in the same banks.
        later = sorted(
            bits[len(near) :], key=lambda b: 2 * (b[0] == cut.axis + 1 > 0) + (b[0] == 3)
        )
        lanes = (near + later)[:lane_bits]
        rest, warps, wanted = [], [], cut.tile_warps
        for digit in reversed([bit for bit in bits if bit not in lanes] + odd):
            if wanted % digit[2] == 0:
                warps.append(digit)
                wanted //= digit[2]
            else:
                rest.append(digit)
        return Spread(_coordinates(*lanes), _coordinates(*warps[::-1]), _coordinates(*rest[::-1]))

    def tile_cells(self, cut: Cuts, tiles: Any) -> list[list[Any]]:
        """The first cells of these tiles, in the patches of x and of y."""
        return [
            [tiles[0], 0, 0, *(t * n for t, n in zip(tiles[1:], steps, strict=True))]
            for steps in (self.steps(cut.tile), cut.tile)
        ]

    def entry_cells(self, cut: Cuts, entries: Any) -> list[Any]:
        channels = cut.channels // self.entry_channels
        channel, *along = _digits(entries, channels, cut.entries, self.x.inner == CHANNEL)
        gaps = self._gaps(cut).astype(int).ravel()
        return [
            0,
            0,
            channel * self.entry_channels,
            *(i * g for i, g in zip(along, gaps, strict=True)),
        ]

    def row_cells(self, cut: Cuts, rows: Any) -> list[Any]:
        return [0, 0, *_digits(rows, cut.filters, cut.tile, self.y.inner == CHANNEL)]

    @abc.abstractmethod
    def accesses(self, cut: Cuts) -> list[Access]:
        """Samples of how a warp reads or writes each of the two patches."""

    def unrolled(self, cuts: Cuts) -> Many:
        length: Many = cuts.step_cycles
        return length

    def arrange(self, cut: Cuts) -> tuple[list[Layout], float]:
        operands, widths = (self.x, self.y), (self.steps(cut.tile)[2], cut.tile[2])
        (x, in_x), (y, in_y) = map(skewed, operands, self.cells(cut), widths, self.accesses(cut))
        return [x, y], (in_x + (in_y - in_x) * cut.percent_in_y / 100) / CONFLICTS

    def offsets(self, cells: list[list[Any]], layouts: list[Layout], length: int) -> list[int]:
        """An array of `Offsets`."""
        x, y = (layout.offset(c) for layout, c in zip(layouts, cells, strict=True))
        words: list[int] = (x + (y << 32)).tolist()
        return words + [0] * (length - len(words))

    def tile_parameters(self, cut: Cuts, spread: Spread, layouts: list[Layout]) -> list[int]:
        """The fields of `Tiles`. Unless they slide, the column tiles are `spread.rest`."""
        lanes, warps, columns = (self.tile_cells(cut, tiles) for tiles in spread)
        if cut.axis != NO_AXIS:
            planes, d = np.arange(MOST_PLANES), DEPTH + cut.axis
            columns = [[planes * n * (e == d) for e in range(6)] for n in (1, cut.tile[cut.axis])]
        lengths = (16, MOST_WARPS, MOST_PLANES)
        parts = zip((lanes, warps, columns), lengths, strict=True)
        return [word for cells, length in parts for word in self.offsets(cells, layouts, length)]

    def constants(self, cut: Cuts) -> Constants:
        return {
            **self.window_constants(cut.tile, [a.taps for a in self.c.axes]),
            "FORMAT": self.format.name,
            "WEIGHT_GRADIENT": self.c.weight_gradient,
            "FILTERS": cut.filters,
            "ROW_TILES": cut.row_tiles,
            "NARROW": cut.octets == 2,
            "SLIDE_AXIS": cut.axis,
            "SLIDES": cut.slides,
            "CHANNELS_INNER": self.x.inner == CHANNEL,
            "FILTERS_INNER": self.y.inner == CHANNEL,
            "MOST_PLANES": MOST_PLANES,
        }

    def describe(self, cut: Cuts) -> str:
        tile = "x".join(map(str, cut.tile))
        how = (
            f"banded product on tiles of {tile}"
            if tile != "1x1x1"
            else "taps folded into a product"
        )
        sliding = ", sliding" * (cut.axis != NO_AXIS)
        return f"{how}{sliding}, in {self.format.label}; {self.explain(cut)}"


@cached(1024)
def _coordinates(*digits: tuple[int, int, int]) -> Any:
    """Every number with these digits of (dimension, step, count), the first changing fastest."""
    numbers = np.arange(math.prod(count for *_, count in digits))
    coordinates = np.zeros((4, len(numbers)), int)
    for d, step, count in digits:
        numbers, digit = np.divmod(numbers, count)
        coordinates[d] += digit * step
    return coordinates


def _digits(numbers: Any, channels: int, box: list[int], channels_inner: bool) -> list[Any]:
    """The channel, and then the place in the box, that each number stands for."""
    shape = [*box, channels] if channels_inner else [channels, *box]
    digits = list(np.unravel_index(numbers % math.prod(shape), shape))
    return [digits.pop(), *digits] if channels_inner else digits
