"""The estimated time of the fast route. Its constants are fitted to an H100's launches."""

from __future__ import annotations

import math
from typing import Any

from cupyconv.candidate import Card
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.spectral import passes, product
from cupyconv.raw_kernels.spectral.fused import FusedSteps, Sweep
from cupyconv.raw_kernels.spectral.passes import Pass, Shape
from cupyconv.raw_kernels.spectral.steps import Side

ISSUE = 128 * finish.CLOCK  # instructions that a multiprocessor's lanes take in a second
# The instructions, waits included, of each halving of a point's transform, of starting a butterfly,
# of starting a block, and of each run of neighbours in a strip.
HALVING, BUTTERFLY, BLOCK, RUN = 6.1, 58.0, 15000.0, 70.0
DOUBLE = 1.7  # what float64 multiplies those by
CROWDED = 1.14  # and a radix above 16 that keeps its twiddles in registers
ALONE = 0.27  # the further time of a block that has no neighbour to hide its waits
STREAM, CACHED = 0.29e-12, 0.06e-12  # seconds for a byte of memory, and for one that L2 has
FEW_LOADS = 0.3  # over the first radix, the further time of memory
# Seconds for each cache line that a warp reads, or writes, only scattered cells of.
STRIDED_LOAD, STRIDED_STORE, LINE = 7e-12, 16e-12, 128
LAUNCH, HOST_LAUNCH = 2.4e-6, 7e-6  # the second with its share of the allocations


def seconds(steps: FusedSteps, rows_at_once: int) -> float:
    t, (forward, backward) = steps.t, steps.data_sweeps()
    batches, filters = math.ceil(t.rows / rows_at_once), steps.filter_sweeps()
    each = sum(sweep_seconds(steps, sweep, t.rows / batches) for sweep in forward + backward)
    if not steps.one_term:
        size = steps.shape.points * steps.point.itemsize
        each += product.seconds(steps.card, t._replace(rows=t.rows / batches), size)
    device = batches * each + sum(sweep_seconds(steps, sweep, 1) for sweep in filters)
    idle = 1 + (1 + batches) * bool(forward)  # level.cu and repair.cu
    launches = idle + len(filters) + batches * (len(forward + backward) + (not steps.one_term))
    return float(with_host(device + idle * LAUNCH, launches))


def with_host(device: Any, launches: Any) -> Any:
    """Nearly the longer of the two times, so that the other still breaks a tie."""
    return (device**4 + (launches * HOST_LAUNCH) ** 4) ** 0.25


def typical_seconds(shape: Shape, point_bytes: int, card: Card) -> float:
    """For each point, of the passes that a tile takes with one term. It ranks a tile's shapes."""

    def one(own: Pass, both_ways: bool) -> float:
        resident = passes.resident(own, point_bytes, card)
        computing = _block_seconds(shape, own, both_ways, point_bytes) / own.points
        computing *= (1 + ALONE / resident) / card.multiprocessors
        return _joined(computing, 2 * point_bytes * STREAM, own, resident)

    return 2 * one(shape.outer, False) + one(shape.inner, True) if shape.inner.digits else 0


def sweep_seconds(steps: FusedSteps, sweep: Sweep, rows: float) -> float:
    shape, card, point_bytes = steps.shape, steps.card, steps.point.itemsize
    own, sides = shape.outer if sweep.outer else shape.inner, (sweep.source, sweep.sink)
    both_ways, tiles = all(sides), rows * steps.tiles_of(sweep, 1)[0]
    chunks = [steps.parts(side) * shape.outer.points if side else 0 for side in sides]
    points = tiles * (max(chunks) if sweep.outer else shape.points)

    moving = points * point_bytes * max(STREAM / rows, CACHED) * both_ways  # the filter's spectrum
    for side, chunk, stores in zip(sides, chunks, (False, True), strict=True):
        # A source that several columns read comes from memory only once.
        byte = max(STREAM / (steps.t.columns if both_ways and not stores else 1), CACHED)
        if side and sweep.outer:
            moving += tiles * _tile_seconds(side, byte, stores)
        else:
            moving += (tiles * chunk or points) * point_bytes * byte

    resident = passes.resident(own, point_bytes, card)
    blocks = math.ceil(points / own.points / card.multiprocessors)
    computing = blocks * _block_seconds(shape, own, both_ways, point_bytes)
    return LAUNCH + _joined(computing * (1 + ALONE / min(resident, blocks)), moving, own, resident)


def _joined(computing: float, moving: float, own: Pass, resident: int) -> float:
    moving *= 1 + ALONE / resident**2 + FEW_LOADS / own.digits[0][1]
    return math.cbrt(computing**3 + moving**3)


def _tile_seconds(side: Side, byte: float, stores: bool) -> float:
    """To read or write one tile of an array."""
    itemsize, last = side.view.dtype.itemsize, side.tracks[-1]
    cells = math.prod([min(t.cells, math.ceil(t.size / t.step)) for t in side.tracks])
    return cells * (itemsize * byte + strided_seconds(last.stride * last.step, itemsize, stores))


def strided_seconds(stride: int, itemsize: int, stores: bool = False) -> float:
    """The further time for a cell whose neighbour in the warp is `stride` elements away."""
    lines = min(max(abs(stride) - 1, 0) * itemsize / LINE, 1)
    return lines * (STRIDED_STORE if stores else STRIDED_LOAD)


def _block_seconds(shape: Shape, own: Pass, both_ways: bool, point_bytes: int) -> float:
    count = sum(HALVING * math.log2(radix) + BUTTERFLY / radix for _, radix in own.digits)
    if both_ways and any(radix > 16 for _, radix in own.digits[1:]):
        count *= CROWDED
    count *= DOUBLE if point_bytes == 16 else 1
    if own is shape.inner:
        count += RUN / min(own.passive * shape.outer.passive, LINE // point_bytes)
    return (own.points * count * (1 + both_ways) + BLOCK) / ISSUE
