"""Plans tiles.cu, which pools small windows in registers: chooses the tile that a thread owns."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cupyconv.caches import cached
from cupyconv.candidate import Card, Launch
from cupyconv.raw_kernels.parameters import Constants, ceil_div
from cupyconv.raw_kernels.pool.passes import Buffer, Offer, Pass, Reduction

THREADS, BLOCKS_PER_SM = 128, 4  # which leaves a thread 128 registers
MOST_TAPS = 32  # on one axis. Longer sums need compensating, and their code would be long.
MOST_REGISTERS = 104  # for the cells of a tile, and of the parts that it is made from
MOST_INSTRUCTIONS = 5000  # keeps compiling within about two seconds

# Instructions of a thread, fitted to the timings of a thousand tiles on an H100.
SETUP, PER_ROW, PER_LOAD, PER_STORE = 25, 5, 2.3, 1.6
PER_LINE = 0.85  # that a warp's load touches in L1
PER_TAP = {
    Reduction.MAX: 0.7,
    Reduction.ARGMAX: 4,
    Reduction.SUM: 0.3,
    Reduction.SPREAD: 0.3,
    Reduction.ROUTE: 2.2,
}
PER_REGISTER = 0.0025  # the share of time lost, as fewer warps fit


class Reach(NamedTuple):
    """A tile along one axis."""

    tile: int
    step: int  # from its first source to the next tile's
    sources: int  # the cells that it reads
    taps: int  # the pairs of a source and a target that it combines


class Choice(NamedTuple):
    tile: tuple[int, ...]
    instructions: float  # of one thread
    stores: int  # in a row. Each fills only its share of every sector, but costs L2 all of it.
    crowding: float


def offers(step: Pass, card: Card) -> list[Offer]:
    """The best tile, unless the windows are too large to unroll."""
    windows = tuple([(line.window, line.stride, line.before) for line in step.lines])
    sizes = step.source.dtype.itemsize, step.target.dtype.itemsize
    if not (columns := _choices(step.reduction, windows, sizes, _vectors(step))):
        return []
    tiles, instructions, stores, crowding = columns
    threads = ceil_div(np.array(step.targets, float), tiles).prod(axis=1)
    work = np.maximum(threads, BLOCKS_PER_SM * THREADS * card.multiprocessors) * instructions
    times = step.seconds(card, work, stores) * crowding
    best = times.argmin()
    return [Offer(float(times[best]), lambda: _launch(step, card, tiles[best].tolist()))]


@cached(256)
def _choices(
    reduction: Reduction,
    windows: tuple[tuple[int, int, int], ...],
    sizes: tuple[int, int],
    vectors: tuple[int, int],
) -> tuple[NDArray[Any], ...]:
    """Every tile that fits a thread, as one array for each field of `Choice`."""
    pooled = [window for window in windows if window != (1, 1, 0)]
    if len(pooled) > 3 or any(max(window) > MOST_TAPS for window in pooled):
        return ()
    per_axis = []
    for axis, (k, s, p) in enumerate(windows):
        # Away from the last axis, a longer tile only pays where windows overlap.
        counts = (1, 2, 4, 8) if k > s or axis == len(windows) - 1 else (1,)
        per_axis.append([_reach(reduction.is_gradient, k, s, p, count) for count in counts])
    found = [
        _choice(reduction, reaches, sizes, vectors) for reaches in itertools.product(*per_axis)
    ]
    return tuple(map(np.array, zip(*filter(None, found), strict=True)))


def _reach(gradient: bool, k: int, s: int, p: int, count: int) -> Reach:
    """A tile of `count` windows, or in a gradient of `count` strides."""
    if gradient:
        sources = (count * s - 1 + p) // s - (p - k) // s
        return Reach(count * s, count, sources, count * k * (k > 1))
    return Reach(count, count * s, (count - 1) * min(s, k) + k, count * (k - 1))


def _choice(
    reduction: Reduction,
    reaches: tuple[Reach, ...],
    sizes: tuple[int, int],
    vectors: tuple[int, int],
) -> Choice | None:
    row, coded = reaches[-1], reduction in (Reduction.ARGMAX, Reduction.ROUTE)
    loads = ceil_div(row.sources, math.gcd(vectors[0], row.step))
    loads *= 1 + (reduction == Reduction.ROUTE)
    lines = max(row.step * sizes[0] / 4, 1)
    work = PER_ROW + loads * (PER_LOAD + PER_LINE * lines) + row.sources * (sizes[0] < 4)
    work += PER_TAP[reduction] * row.taps
    cells = live = row.tile
    for reach in reversed(reaches[:-1]):
        work = work * reach.sources + PER_TAP[reduction] * reach.taps * cells
        cells *= reach.tile
        live += cells * (reach.sources > 1)
    stores = row.tile // math.gcd(vectors[1], row.tile)
    work += SETUP + PER_STORE * stores * cells / row.tile
    registers = live * (ceil_div(max(sizes), 4) + coded)
    if max(registers, cells) > MOST_REGISTERS or work > MOST_INSTRUCTIONS:
        return None
    return Choice(
        tuple([reach.tile for reach in reaches]), work, stores, 1 + PER_REGISTER * registers
    )


def _vector(buffer: Buffer, length: int) -> int:
    """The longest aligned run of elements, up to 16 bytes, that every row is made of."""
    if buffer.steps[-1] != 1:
        return 1
    size = buffer.dtype.itemsize
    return math.gcd(16 // size, buffer.misalignment // size, length, *buffer.steps[:-1])


def _vectors(step: Pass) -> tuple[int, int]:
    return _vector(step.source, step.sources[-1]), _vector(step.target, step.targets[-1])


def _fill(dtype: np.dtype[Any]) -> int:
    """64 bits of the type's lowest value."""
    lowest = np.iinfo(dtype).min if dtype.kind in "iu" else 0 if dtype.kind == "b" else -np.inf
    return int(np.full(8 // dtype.itemsize, lowest, dtype).view(np.uint64)[0])


def _launch(step: Pass, card: Card, tile: list[int]) -> Launch:
    def listed(numbers: Any) -> str:
        return ",".join(map(str, numbers))

    stride = step.lines[-1].stride
    x_vector, y_vector = _vectors(step)
    x_step = tile[-1] // stride if step.reduction.is_gradient else tile[-1] * stride
    constants: Constants = {
        "WINDOWS": listed(line.window for line in step.lines),
        "STRIDES": listed(line.stride for line in step.lines),
        "BEFORES": listed(line.before for line in step.lines),
        "TILES": listed(tile),
        "X_VECTOR": math.gcd(x_vector, x_step),
        "Y_VECTOR": math.gcd(y_vector, tile[-1]),
        "UNIT_STRIDE": all(b.steps[-1] == 1 for b in (step.source, step.codes) if b),
        "FILL": f"{_fill(step.source.dtype) if step.reduction.compares else 0}ull",
        "BLOCKS_PER_SM": BLOCKS_PER_SM,
    }
    jobs = list(map(ceil_div, step.targets, tile))
    return step.launch(("pool/tiles.cu", "pool_tiles"), card, jobs, 1, THREADS, constants)
