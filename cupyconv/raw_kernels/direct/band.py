"""The planner's side of band.cuh: a tile's window, and where each lane gathers from."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cupyconv.candidate import Card
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels.direct.patch import BANKS, CHANNEL, HEIGHT, UNIT, Layout, Operand
from cupyconv.raw_kernels.direct.search import POWERS, Cuts, Many, balanced, triples, up_to
from cupyconv.raw_kernels.direct.tiling import MOST_THREADS, Method
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.parameters import Constants

MOST_WARPS, MOST_OCTETS = MOST_THREADS // 32, 32
STEP = 8  # words in the sum of one mma
CHAIN = 8  # steps after which float32 leaves the tensor cores, which truncate
ISSUE = 0.8  # cycles that any other instruction takes from the mma
CONFLICTS = 1.25  # typical, for a gather
LANES = np.arange(32)


class Band(Method):
    """Its cuts also have the `entries` of a window along each axis, their product `window`, a
    warp's `row_tiles` and `column_tiles`, and the `tile_warps` that share out a patch's tiles."""

    @staticmethod
    def takes(c: Correlation, card: Card) -> bool:
        return c.dtype.kind not in "iuc" and card.arch >= 80 and not c.order

    def __init__(self, c: Correlation, card: Card, fmt: Format, cell: np.dtype[Any] | None) -> None:
        super().__init__(c, card, cell)
        self.format, self.pair = fmt, 2 if self.cell.itemsize == 2 else 1
        self.word_bytes = self.pair * self.cell.itemsize
        self.cells_in_entry = np.array([1, 1, self.pair])[:, None]

    def tiles(self) -> Cuts:
        """Every tile, with each number of row tiles that it can use."""
        c = self.c
        sizes = [
            up_to(a.outputs, [n * a.up for n in POWERS[: 1 if a.taps == 1 and most < 6 else most]])
            for a, most in zip(c.axes, (3, 4, 6), strict=True)
        ]
        cuts = Cuts.of(tile=triples(*sizes), row_tiles=(1, 2, 3, 4))
        outputs = cuts.tile.prod(0)
        cuts.filters = balanced(c.filters, np.maximum(np.floor(16 * cuts.row_tiles / outputs), 1))
        whole_words = cuts.tile[2] * self.stride[2] / self.up[2] % self.pair == 0
        cuts = cuts.where(whole_words & (np.ceil(cuts.filters * outputs / 16) == cuts.row_tiles))
        cuts.taps = np.repeat(self.taps, len(cuts), 1)
        cuts.entries = (
            np.floor(
                (self.spans(cuts.tile, self.taps) - 1 - self._firsts()) / self._gaps(cuts.tile)
            )
            + 1
        )
        cuts.window = np.maximum(cuts.entries, 0).prod(0)
        return cuts.where(cuts.window > 0)

    def _firsts(self) -> Many:
        firsts: Many = np.ceil(self.phase / self.up) // self.cells_in_entry * self.cells_in_entry
        return firsts

    def _gaps(self, tile: Many) -> Many:
        gaps = np.where((tile == 1) & (self.up == 1), self.dilation, 1)
        return np.where(self.cells_in_entry > 1, self.cells_in_entry, gaps)

    def sum_registers(self, cuts: Cuts, two_levels: Any) -> Many:
        count: Many = (
            4 * cuts.row_tiles * cuts.column_tiles * (self.format.sum_bytes / 4 + two_levels)
        )
        return count

    def step_cycles(self, cuts: Cuts, gathers: Many, others: Any, two_levels: Any) -> Many:
        """Of a warp that gathers and encodes so many words, and issues some other instructions."""
        fmt = self.format
        each = 1 + fmt.encode_instructions
        mma = cuts.row_tiles * cuts.column_tiles * (fmt.mma_cycles + ISSUE * 6 / CHAIN * two_levels)
        cycles: Many = mma + ISSUE * (gathers * each + others)
        return cycles

    def price(self, cuts: Cuts, steps: Many) -> Many:
        """Of an output and channel, if a warp takes `steps` steps for eight tiles."""
        busy = (cuts.cycles**3 + (4 * cuts.wavefronts) ** 3) ** (1 / 3)
        blocks = np.ceil(self.c.filters / cuts.filters)
        price: Many = busy * steps * blocks * self.overhang(cuts.tile) / cuts.tile.prod(0)
        return price

    def spread(self, cut: Cuts) -> list[Any]:
        """The tiles of the lanes, the warps and the octets, each as coordinates (4, count).

        Lanes go along the last axis as far as the banks do, and warps take the largest strides.
        """
        axis = self.c.axes[2]
        apart = cut.tile[2] * axis.stride // axis.up * self.cell.itemsize
        bits = [
            (d, 1 << bit) for d in (3, 2, 1, 0) for bit in range(cut.counts[d].bit_length() - 1)
        ]
        near = [(d, size) for d, size in bits[:3] if d == 3 and 2 * size * apart <= UNIT * BANKS]
        order = near + sorted(bits[len(near) :], key=lambda bit: bit[0] == 3)
        lanes, rest = order[:3], [bit for bit in bits if bit not in order[:3]]
        octets = len(rest) - (cut.tile_warps.bit_length() - 1)
        return [_coordinates(part) for part in (lanes, rest[octets:], rest[:octets])]

    def tile_cells(self, cut: Cuts, tiles: Any) -> tuple[list[Any], list[Any]]:
        """The first cells of these tiles, in the patches of x and of y."""
        outputs = [t * n for t, n in zip(tiles[1:], cut.tile, strict=True)]
        inputs = [o * a.stride // a.up for o, a in zip(outputs, self.c.axes, strict=True)]
        return [tiles[0], 0, 0, *inputs], [tiles[0], 0, 0, *outputs]

    def entry_cells(self, cut: Cuts, entries: Any) -> list[Any]:
        channel, *along = np.unravel_index(
            entries % (cut.channels * cut.window), (cut.channels, *cut.entries)
        )
        gaps = self._gaps(np.array(cut.tile)[:, None]).astype(int).ravel()
        return [0, 0, channel, *(i * gap for i, gap in zip(along, gaps, strict=True))]

    def row_cells(self, cut: Cuts, rows: Any) -> list[Any]:
        shape = (cut.filters, *cut.tile)
        return [0, 0, *np.unravel_index(rows % math.prod(shape), shape)]

    def layout(self, operand: Operand, cells: list[int], *parts: list[Any]) -> Layout:
        """Pad the rows and the channels, so that the sample gathers meet few bank conflicts.

        A gather's cells are the sum of the `parts`, each with a row of lanes for every sample.
        """
        gathered = [sum(indices) for indices in zip(*parts, strict=True)]
        skews: dict[int, Any] = {}

        def laid_out() -> Layout:
            return operand.layout(cells, [1] * 6, lambda d, units: skews.get(d, 0))

        for d in (HEIGHT, CHANNEL):
            if cells[d] > 1 and d != operand.fastest and np.ptp(gathered[d]) > 0:
                skews[d] = np.arange(BANKS)[:, None, None]
                layout = laid_out()
                growth = np.ravel(layout.bytes / np.min(layout.bytes))
                skews[d] = int(np.argmin(_wavefronts(layout.offset(gathered)) * growth))
        return laid_out()

    def tile_parameters(self, cut: Cuts, spread: list[Any], layouts: list[Layout]) -> list[int]:
        """The fields of `Tiles`."""
        params = []
        for tiles, length in zip(spread, (8, MOST_WARPS, MOST_OCTETS), strict=True):
            cells = self.tile_cells(cut, tiles)
            offsets = np.transpose(
                [layout.offset(c) for layout, c in zip(layouts, cells, strict=True)]
            )
            params += offsets.ravel().tolist() + [0, 0] * (length - len(offsets))
        return params

    def constants(self, cut: Cuts) -> Constants:
        return {
            **self.window_constants(cut.tile, [a.taps for a in self.c.axes]),
            "FORMAT": self.format.name,
            "ROW_TILES": cut.row_tiles,
            "MOST_OCTETS": MOST_OCTETS,
        }

    def describe(self, cut: Cuts) -> str:
        tile = "x".join(map(str, cut.tile))
        how = (
            "taps folded into a product"
            if math.prod(cut.tile) == 1
            else f"banded product on tiles of {tile}"
        )
        return f"{how}, in {self.format.label}; {self.explain(cut)}"


def _coordinates(bits: list[tuple[int, int]]) -> Any:
    """Every sum of the (dimension, size) steps, with the first of them changing fastest."""
    numbers = np.arange(1 << len(bits))
    coordinates = np.zeros((4, len(numbers)), int)
    for place, (d, size) in enumerate(bits):
        coordinates[d] += (numbers >> place & 1) * size
    return coordinates


def _wavefronts(offsets: Any) -> Any:
    """The mean over the samples, for each choice, of offsets (choice, sample, lane) in bytes."""
    words = np.sort(offsets // 4)
    distinct = np.diff(words, prepend=-1) != 0
    gathers = np.arange(words[..., 0].size).reshape(*words.shape[:2], 1)
    per_bank = np.bincount((gathers * 32 + words % 32)[distinct], minlength=words.size)
    return per_bank.reshape(words.shape).max(2).mean(1)
