"""The planner's side of tiling.cuh: the input patch of a tile of outputs and a box of taps."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

from cupyconv.lowering import Axis, Correlation, View
from cupyconv.raw_kernels import parameters
from cupyconv.raw_kernels.formats import Format
from cupyconv.raw_kernels.gemm.block import Block
from cupyconv.raw_kernels.parameters import Constants, ceil_div, divisor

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
        return Lattice(
            min(phases, axis.outputs), outputs, axis.taps_per_output, stride, axis.input_step
        )

    return tuple(lattice(axis, outer=a < 2) for a, axis in enumerate(c.axes))


def parameters_of(c: Correlation, tile: Tile, box: Box) -> list[int]:
    """The fields of `Tiling`."""
    params: list[int] = []
    input_axes = [(1, tile[0], 0, 1, c.batch, c.x.outer)]
    output_axes = [(1, tile[0], 0, 1, c.batch, c.y.outer)]
    for axis, lattice, outputs, part in zip(c.axes, lattices(c), tile[1:], box, strict=True):
        runs, length = part.runs, outputs + (part.size - 1) // part.runs * part.shift
        if part.size * outputs < runs * length:
            runs, length = part.size, outputs  # the taps lie so far apart that they share nothing
        params += [
            *parameters.axis(axis),
            *divisor(lattice.phases),
            *divisor(ceil_div(lattice.outputs, outputs)),
        ]
        params += [*divisor(part.step), *divisor(part.boxes), part.size, *divisor(runs), part.shift]
        input_axes.append(
            (runs, length, part.step * lattice.dilation, lattice.stride, axis.inputs, axis.x_stride)
        )
        output_axes.append(
            (1, outputs, 0, lattice.stride * axis.up // axis.stride, axis.outputs, axis.y_stride)
        )
    params += divisor(ceil_div(c.batch, tile[0]))
    return [
        *params,
        *_patch(input_axes, c.x),
        *_patch(output_axes, c.y),
        parameters.boundary(c.boundary),
    ]


def _patch(axes: list[tuple[int, int, int, int, int, int]], view: View) -> list[int]:
    """The fields of `Patch`, from axes of (runs, length, run_step, step, size, stride)."""
    params = []
    for runs, length, *rest, stride in axes:
        params += [*divisor(runs * length), *divisor(length), *rest, stride * view.dtype.itemsize]
    *outer, columns = (runs * length for runs, length, *_ in axes)
    return [
        *params,
        math.prod(outer),
        math.prod(outer) * columns,
        ceil_div(2**31, columns),
        view.channel * view.dtype.itemsize,
    ]


def constants_of(c: Correlation, box: Box) -> Constants:
    return {
        "UPSAMPLED": c.upsamples,
        "PHASED": any(lattice.phases > 1 for lattice in lattices(c)),
        "HAS_RUNS": any(axis.runs > 1 or axis.shift > 1 for axis in box),
        "EXTENDED": c.extends,
    }


def explain(block: Block, fmt: Format, tile: Tile, box: Box, chunks: int, splits: int) -> str:
    positions, taps = ("x".join(map(str, sizes)) for sizes in (tile, [axis.size for axis in box]))
    return (
        f"{fmt.label}; {block.rows // fmt.parts} filters by {positions} "
        f"positions; {chunks * fmt.chunk} channels and {taps} taps at a time"
        + (f"; sum split {splits} ways" if splits > 1 else "")
    )
