"""The planner's side of tiling.cuh: the tiles of outputs and the boxes of taps worth trying.

Candidates are NumPy arrays with tiles along the first axis and boxes along the second, so that a
new shape is planned in a few hundred microseconds.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cupyconv.lowering import Axis, Correlation, View
from cupyconv.raw_kernels import parameters
from cupyconv.raw_kernels.gemm.block import Block
from cupyconv.raw_kernels.parameters import ceil_div, divisor

Grid: TypeAlias = NDArray[Any]
Tile: TypeAlias = tuple[int, int, int, int]  # samples, then outputs along each axis


class Lattice(NamedTuple):
    """An axis as one of its output phases sees it: an ordinary correlation."""

    phases: int
    outputs: int
    taps: int
    stride: int
    dilation: int


class BoxAxis(NamedTuple):
    step: int  # between the taps of a box
    size: int
    boxes: int
    runs: int
    shift: int


Box: TypeAlias = tuple[BoxAxis, ...]


def lattices(c: Correlation) -> tuple[Lattice, ...]:
    def lattice(axis: Axis, outer: bool) -> Lattice:
        phases = axis.up
        # Outputs a dilation apart share their inputs, so a tile of them has a small halo. On the
        # last axis that would scatter every load and store.
        if outer and axis.up == axis.stride == 1 and axis.outputs >= 4 * axis.dilation:
            phases = axis.dilation
        outputs, stride = ceil_div(axis.outputs, phases), phases * axis.stride // axis.up
        return Lattice(min(phases, axis.outputs), outputs, axis.taps_per_output, stride, axis.input_step)

    return tuple(lattice(axis, outer=a < 2) for a, axis in enumerate(c.axes))


def _even(total: int, most: int) -> int:
    """The smallest piece that covers `total` in as few pieces as `most` would."""
    return -(-total // -(-total // most))


@functools.lru_cache(maxsize=256)
def tiles(batch: int, sizes: tuple[int, ...], capacity: int, multiple: int) -> list[Tile]:
    """Tiles of at most `capacity` positions, and of a multiple of `multiple`."""
    depth, height, width = sizes
    widths = {min(w, capacity) for w in (8, 16, 32, capacity) if w < 2 * width}
    widths |= {_even(width, min(most, capacity)) for most in (32, capacity)}
    if depth * height * batch < capacity // 8:
        widths.add(_even(width, capacity // (depth * height * batch)))
    found = set()
    for w in widths:
        rows = capacity // w
        for h in {_even(height, min(most, rows)) for most in (2, 4, 8, rows)}:
            d = _even(depth, rows // h)
            unit = multiple // math.gcd(multiple, d * h * w)
            if most_units := rows // (h * d * unit):
                found.add((unit * _even(ceil_div(batch, unit), most_units), d, h, w))
    return sorted(found)


@functools.lru_cache(maxsize=256)
def boxes(filter_axes: tuple[tuple[int, int, int], ...], capacities: tuple[int, ...]) -> tuple[list[Box], Grid]:
    """Boxes of up to each capacity, for axes of (taps, stride, dilation); as records and an array.

    Taps a stride apart read the same residue of the input, so on the first axes a box may take
    only those, which shrinks its patch.
    """
    found = set()
    for capacity in capacities:
        for strided_axes in range(4):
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
    ordered = sorted(found)
    return ordered, np.array(ordered, float).transpose(2, 1, 0)[:, :, None, :]


class Options:
    """Every pairing of some tiles and boxes, with the counts that feasibility and cost rest on."""

    def __init__(self, c: Correlation, tile_capacities: set[int], box_capacities: tuple[int, ...], multiple: int = 1) -> None:
        self.lattices = lattices(c)
        sizes = tuple(lattice.outputs for lattice in self.lattices)
        self.tiles = sorted({t for most in tile_capacities for t in tiles(c.batch, sizes, most, multiple)})
        self.boxes, (_, size, count, runs, shift) = boxes(tuple(each[2:] for each in self.lattices), box_capacities)
        tile = np.array(self.tiles, float).T[:, :, None]
        self.width: Grid = tile[3]
        self.positions: Grid = tile.prod(0)
        self.phases = math.prod(lattice.phases for lattice in self.lattices)
        extents = np.array([c.batch, *sizes])[:, None, None]
        self.tile_count: Grid = np.ceil(extents / tile).prod(0) * self.phases
        self.taps: Grid = size.prod(0)
        self.box_count: Grid = count.prod(0)
        cells = np.minimum(runs * (tile[1:] + (size - 1) // runs * shift), size * tile[1:])
        self.patch_rows: Grid = tile[0] * cells[0] * cells[1]
        self.patch_columns: Grid = cells[2]
        self.cells: Grid = self.patch_rows * self.patch_columns
        # The elements of a row that lie between the first and the last that a box reads.
        self.row_span: Grid = self.patch_columns / runs[2] * self.lattices[2].stride


def parameters_of(c: Correlation, tile: Tile, box: Box) -> list[int]:
    """The fields of `Tiling`."""
    params: list[int] = []
    input_axes = [(1, tile[0], 0, 1, c.batch, c.x.outer)]
    output_axes = [(1, tile[0], 0, 1, c.batch, c.y.outer)]
    for axis, lattice, outputs, part in zip(c.axes, lattices(c), tile[1:], box, strict=True):
        runs, length = part.runs, outputs + (part.size - 1) // part.runs * part.shift
        if part.size * outputs < runs * length:
            runs, length = part.size, outputs  # the taps lie so far apart that they share nothing
        params += [*parameters.axis(axis), *divisor(lattice.phases), *divisor(ceil_div(lattice.outputs, outputs))]
        params += [*divisor(part.step), *divisor(part.boxes), part.size, *divisor(runs), part.shift]
        input_axes.append((runs, length, part.step * lattice.dilation, lattice.stride, axis.inputs, axis.x_stride))
        output_axes.append((1, outputs, 0, lattice.stride * axis.up // axis.stride, axis.outputs, axis.y_stride))
    params += divisor(ceil_div(c.batch, tile[0]))
    return [*params, *_patch(input_axes, c.x), *_patch(output_axes, c.y), parameters.boundary(c)]


def _patch(axes: list[tuple[int, int, int, int, int, int]], view: View) -> list[int]:
    """The fields of `Patch`, from axes of (runs, length, run_step, step, size, stride)."""
    params = []
    for runs, length, *rest, stride in axes:
        params += [*divisor(runs * length), *divisor(length), *rest, stride * view.dtype.itemsize]
    *outer, columns = (runs * length for runs, length, *_ in axes)
    return [*params, math.prod(outer), math.prod(outer) * columns, ceil_div(2**31, columns), view.channel * view.dtype.itemsize]


def constants_of(c: Correlation, box: Box) -> dict[str, int | str]:
    return {
        "UPSAMPLED": c.upsamples,
        "PHASED": any(lattice.phases > 1 for lattice in lattices(c)),
        "HAS_RUNS": any(axis.runs > 1 or axis.shift > 1 for axis in box),
        "EXTENDED": c.extends,
    }


def explain(block: Block, tile: Tile, box: Box, chunks: int, splits: int) -> str:
    positions, taps = ("x".join(map(str, sizes)) for sizes in (tile, [axis.size for axis in box]))
    return (
        f"{block.format.label}; {block.shape.rows // block.format.parts} filters by {positions} "
        f"positions; {chunks * block.format.chunk} channels and {taps} taps at a time"
        + (f"; sum split {splits} ways" if splits > 1 else "")
    )
