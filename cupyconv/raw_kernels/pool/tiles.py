"""Plans tiles.cu, which pools small windows in registers: chooses the tile that a thread owns."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from cupyconv.candidate import Card, Launch
from cupyconv.raw_kernels.parameters import Constants, ceil_div
from cupyconv.raw_kernels.pool.passes import Buffer, Pass, Reduction

THREADS = 128
MOST_TAPS = 32  # on one axis. Longer sums need compensating, and their code would be long.
MOST_REGISTERS = 72  # for a tile's cells
MOST_INSTRUCTIONS = 4000  # keeps compiling within about two seconds

# Instructions of a thread.
SETUP, PER_ROW, PER_LOAD, PER_STORE = 70, 5, 3, 4
PER_TAP = {
    Reduction.MAX: 1,
    Reduction.ARGMAX: 4,
    Reduction.SUM: 0.6,
    Reduction.SPREAD: 0.6,
    Reduction.ROUTE: 2.5,
}


class Reach(NamedTuple):
    """A tile along one axis."""

    tile: int
    sources: int  # the cells that it reads
    taps: float  # the pairs of a source and a target that it combines


class Choice(NamedTuple):
    tile: tuple[int, ...]
    instructions: float  # of one thread


def plan(step: Pass, card: Card) -> tuple[float, Launch] | None:
    """The estimated seconds and the launch, unless the windows are too large to unroll."""
    timed = [(seconds(step, card, choice), choice.tile) for choice in choices(step)]
    if not timed:
        return None
    time, tile = min(timed)
    return time, launch(step, card, tile)


def seconds(step: Pass, card: Card, choice: Choice) -> float:
    threads = math.prod(map(ceil_div, step.targets, choice.tile))
    return step.seconds(card, max(threads, 1024 * card.multiprocessors) * choice.instructions)


def choices(step: Pass) -> tuple[Choice, ...]:
    windows = tuple([(line.window, line.stride, line.before) for line in step.lines])
    sizes = step.source.dtype.itemsize, step.target.dtype.itemsize
    return _choices(step.reduction, windows, sizes, _vectors(step))


@functools.lru_cache(maxsize=256)
def _choices(
    reduction: Reduction,
    windows: tuple[tuple[int, int, int], ...],
    sizes: tuple[int, int],
    vectors: tuple[int, int],
) -> tuple[Choice, ...]:
    if max(max(window) for window in windows) > MOST_TAPS:
        return ()
    if sum(window != (1, 1, 0) for window in windows) > 3:
        return ()
    gradient = reduction.is_gradient
    per_axis = []
    for axis, (k, s, p) in enumerate(windows):
        # Away from the last axis, a longer tile only pays where windows overlap.
        counts = (1, 2, 4, 8, 16) if axis == len(windows) - 1 else (1, 2, 4, 8) if k > s else (1,)
        per_axis.append([_reach(gradient, k, s, p, count) for count in counts])
    words = ceil_div(max(sizes), 4) + (reduction in (Reduction.ARGMAX, Reduction.ROUTE))
    found = []
    for *outer, row in itertools.product(*per_axis):
        tile = (*[reach.tile for reach in outer], row.tile)
        step = row.tile // windows[-1][1] if gradient else row.tile * windows[-1][1]
        if math.prod(tile) * words > MOST_REGISTERS:
            continue
        # Wider than this, the lanes of a warp touch too many lines at once.
        spans = step * sizes[0] / vectors[0] ** 0.5, row.tile * sizes[1] / vectors[1] ** 0.5
        if max(spans) > WIDEST and row is not per_axis[-1][0]:
            continue
        loads = ceil_div(row.sources, math.gcd(vectors[0], step)) * (
            1 + (reduction == Reduction.ROUTE)
        )
        work, cells = PER_ROW + PER_LOAD * loads + row.sources * (sizes[0] < 4), 1
        for reach in (row, *reversed(outer)):
            work = (
                work * (1 if reach is row and cells == 1 else reach.sources)
                + PER_TAP[reduction] * reach.taps * cells
            )
            cells *= reach.tile
        work += SETUP + PER_STORE * cells / math.gcd(vectors[1], row.tile)
        if work <= MOST_INSTRUCTIONS:
            found.append(Choice(tile, work))
    return tuple(found)


WIDEST = 16


def _reach(gradient: bool, k: int, s: int, p: int, count: int) -> Reach:
    """A tile of `count` windows, or in a gradient of `count` strides."""
    if gradient:
        return Reach(count * s, (count * s - 1 + p) // s - (p - k) // s, count * k * (k > 1))
    return Reach(count, (count - 1) * min(s, k) + k, count * (k - 1))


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


def launch(step: Pass, card: Card, tile: tuple[int, ...]) -> Launch:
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
        "BLOCKS_PER_SM": 1,
    }
    jobs = list(map(ceil_div, step.targets, tile))
    return step.launch(("pool/tiles.cu", "pool_tiles"), card, jobs, 1, THREADS, constants)
