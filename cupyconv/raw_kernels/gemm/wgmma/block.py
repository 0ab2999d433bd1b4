"""A block of the wgmma kernels: its shape, registers and shared memory."""

from __future__ import annotations

from typing import Any, NamedTuple

from cupyconv.candidate import RESERVED_BYTES, Card
from cupyconv.raw_kernels.formats import HALVES, Format
from cupyconv.raw_kernels.gemm.main_loop import MainLoop
from cupyconv.raw_kernels.gemm.tiling import Patch
from cupyconv.raw_kernels.parameters import Constants, ceil_div, divisor, rounded_up

WIDTHS = (16, 32, 48, 64, 80, 96, 128)  # the rows of a product that instructions.cuh has
STAGERS = 128  # the threads of a team
MOST_BUFFERS = 4
PATCH_TABLE = 384  # entries, at most
# Shared memory takes from L1 in steps. Loads run up to 15% faster if the last one is left to it.
L1_STEP = 32 << 10
STAGER_REGISTERS, LEAST_PRODUCER_REGISTERS = 32, 48  # its addresses and counters; with its loads
SCALE_REGISTERS = 8
REDO_LOADS = 24  # registers. The launch that redoes marked work is rare, and so compiles sooner
NOTES_BYTES = 256


def likely_widths(filters: int, most: int) -> list[int]:
    """The two widths that waste least, on padding and on gathering the patch again."""
    widths = [width for width in WIDTHS if width <= most]
    best, second, *_ = sorted(widths, key=lambda width: ceil_div(filters, width) * (width + 16))
    return [best, second] if second < filters else [best]


class RowsLayout(NamedTuple):
    """The operand at the start of a buffer: its units, and for dy its fields of `Layout`."""

    units: int
    depth: int = 0
    octet: int = 0
    plane: int = 0
    copy_width: int = 0
    alignment: int = 8  # in units


class Block(NamedTuple):
    """For the cost model, each field may be an array of many."""

    rows: Any
    tiles: Any  # of 64 columns, for each consumer
    consumers: Any  # warpgroups
    teams: Any  # of producers
    consumer_registers: Any
    producer_registers: Any
    at_once: Any  # the tiles of a short chain
    batch: Any  # fragments that are multiplied together
    ring_start: Any  # in bytes
    slide: Any = 1  # in the weight gradient, where it shapes the block
    ahead: Any = 0  # further fragments that are gathered before a batch is issued

    @property
    def fragments(self) -> Any:
        """Those that a consumer holds at once."""
        return 2 * self.batch + self.ahead

    @property
    def columns(self) -> Any:
        return 64 * self.tiles * self.consumers

    def ring_units(self, card: Card, table: Any = PATCH_TABLE) -> Any:
        """What is left for buffers, beside patch tables of so many entries."""
        room = card.shared_per_multiprocessor - RESERVED_BYTES - self.ring_start
        return room // 16 - self.teams * rounded_up(table, 2)

    def cramps_l1(self, card: Card, fmt: Format, cells: Any, table: Any) -> Any:
        """Whether even two buffers of so many cells take its last step."""
        return 2 * (cells + 8) * fmt.cell_bytes > 16 * self.ring_units(card, table) - L1_STEP

    def buffer_cells(self, card: Card, planes: int) -> Any:
        """What a stage may take of two buffers, less what aligning it may lose."""
        return self.ring_units(card) // (4 * planes) - 16

    def load_registers(self, fmt: Format) -> Any:
        """What a producer has left for loads in flight."""
        return self.producer_registers - STAGER_REGISTERS - SCALE_REGISTERS * (fmt == HALVES)

    def stager_constants(self, name: str, patch: Patch, redoes: bool) -> Constants:
        loads = ceil_div(patch.loads, STAGERS)
        registers = REDO_LOADS if redoes else self.load_registers(patch.operand.format)
        return patch.constants(name, STAGERS, patch.operand.depth(loads, registers))

    def main_loop(
        self,
        card: Card,
        name: str,
        constants: Constants,
        counts: tuple[int, int, int],
        patch: Patch,
        rows: RowsLayout,
        table: int,
        stack_pitch: int = 1,
        least_units: int = 0,
    ) -> MainLoop:
        """`counts` is the blocks, the jobs that they share, and the marks of each block.

        `table` is the entries of a patch table.
        """
        patch_cell = rounded_up(rows.units, 8)
        slice_pitch = rounded_up(patch.chunks * patch.pitch - 4, 8) + 4
        pitch = patch_cell + 2 * patch.operand.format.planes * slice_pitch
        pitch = rounded_up(pitch, rows.alignment)
        room = self.ring_units(card, table)
        buffers = min(room // pitch, max((room - L1_STEP // 16) // pitch, 2), MOST_BUFFERS)
        table_pitch = ceil_div(table, 2)
        assert buffers >= self.teams
        constants = {
            "ROW_TILES": self.rows // 16,
            "COLUMN_TILES": 2 * self.tiles,
            "ROW_WARPS": 1,
            "COLUMN_WARPS": 4 * self.consumers,
            "TEAMS": self.teams,
            "CONSUMER_REGISTERS": self.consumer_registers,
            "PRODUCER_REGISTERS": self.producer_registers,
            "AT_ONCE": min(self.at_once, self.tiles),
            "BATCH_SIZE": self.batch,
            "AHEAD": self.ahead,
            "MOST_BUFFERS": MOST_BUFFERS,
            "RING_START": self.ring_start,
            **constants,
        }
        return MainLoop(
            (f"gemm/wgmma/{name}.cu", f"wgmma_{name}"),
            constants,
            [
                *divisor(counts[0]),
                *counts[1:],
                buffers,
                pitch,
                patch_cell,
                slice_pitch,
                buffers * pitch,
                table_pitch,
                rows.depth,
                rows.octet,
                rows.plane,
                rows.copy_width,
                *divisor(stack_pitch),
                0,
            ],
            counts[0],
            STAGERS * (self.consumers + self.teams),
            self.ring_start + 16 * max(buffers * pitch + 2 * self.teams * table_pitch, least_units),
            card.shared_per_multiprocessor - RESERVED_BYTES,
        )


def sized(fmt: Format, block: Block, others: int) -> Block | None:
    """Shares out the registers, if there are enough. A consumer needs `others` for its loop."""
    consumers, teams = block.consumers, block.teams
    sums = (block.tiles + fmt.short_sets * min(block.at_once, block.tiles)) * block.rows // 2
    if consumers == 2:  # too few to hide one another's waits for fragments
        half = block.batch // 2
        block = block._replace(batch=block.batch - half, ahead=block.ahead + 2 * half)
    need = sums + 4 * block.fragments * max(fmt.short_sets, 1) + others
    start = 512 // (consumers + teams) // 8 * 8  # what every thread is launched with
    pool = start * (consumers + teams)
    rest = min((pool - rounded_up(need, 8) * consumers) // teams // 8 * 8, start)
    if rest < LEAST_PRODUCER_REGISTERS:
        return None
    most = (pool - rest * teams) // consumers // 8 * 8
    return block._replace(consumer_registers=most, producer_registers=rest)


def ring_start(step_table: int, tables: int) -> int:
    """What `Control` takes, and then so many bytes of a kernel's own tables."""
    start: int = rounded_up(MOST_BUFFERS * (24 + 4 * step_table) + tables + NOTES_BYTES, 128)
    return start
