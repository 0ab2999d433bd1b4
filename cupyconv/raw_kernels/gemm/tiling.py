"""The planner's side of tiling.cuh: the input patch of a tile of outputs and a box of taps."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

from cupyconv.caches import cached
from cupyconv.lowering import Axis, Correlation
from cupyconv.raw_kernels import parameters
from cupyconv.raw_kernels.gemm.operand import Operand
from cupyconv.raw_kernels.parameters import Constants, ceil_div, divisor

Tile: TypeAlias = tuple[int, int, int, int]  # samples, then outputs along each axis

MOST_SLIDE = 9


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
    return _lattices(c.axes)


@cached(8)  # planning one problem asks many times
def _lattices(axes: tuple[Axis, ...]) -> tuple[Lattice, ...]:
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

    return tuple(lattice(axis, outer=a < 2) for a, axis in enumerate(axes))


def slide(axis: Axis, part: BoxAxis) -> int:
    """A box's taps along an axis, if they are a cell apart and no box has fewer; otherwise 1."""
    whole = part.boxes * part.size * axis.tap_step == axis.taps
    return part.size if whole and part.runs == part.shift == 1 and part.size <= MOST_SLIDE else 1


class PatchAxis(NamedTuple):
    runs: int
    length: int
    run_step: int
    step: int


class Patch:
    """Some chunks of a box of an array, as they lie in shared memory."""

    def __init__(
        self, axes: list[PatchAxis], operand: Operand, chunks: int, odd: bool = False
    ) -> None:
        """`odd`: a row may begin at an odd index."""
        last = axes[3]
        if last.runs != last.step:  # taps so far apart that the row has gaps
            operand = operand._replace(pairs=False)
        self.axes, self.operand, self.chunks = axes, operand, chunks
        *outer, columns = (axis.runs * axis.length for axis in axes)
        self.rows = math.prod(outer)
        self.cells = self.rows * columns
        self.pitch = operand.pitch(self.cells, chunks)
        self.loads_per_row = ceil_div(columns + odd, 2) if operand.pairs else columns
        self.loads = chunks * self.rows * self.loads_per_row
        self.table = operand.table_entries(chunks, self.rows, self.loads_per_row)

    def constants(self, name: str, threads: int, depth: int) -> Constants:
        rounds = ceil_div(self.loads, threads * depth)
        return self.operand.constants(name, depth, rounds, self.axes[3].runs)

    def fields(self, extents: list[tuple[int, int]]) -> list[int]:
        """Those of `Patch`, in an array whose four axes have these (size, stride)."""
        params, view = [], self.operand.view
        for (runs, length, *steps), (size, stride) in zip(self.axes, extents, strict=True):
            params += [*divisor(runs * length), *divisor(length), *steps]
            params += [size, stride * view.dtype.itemsize]
        params += [self.rows, self.cells]
        for small in (self.chunks, self.pitch, self.loads_per_row):
            params += [small, ceil_div(2**31, small)]
        return [*params, view.channel * view.dtype.itemsize]


class Tiling:
    def __init__(self, c: Correlation, tile: Tile, box: Box, x: Operand, chunks: int) -> None:
        """`chunks` of x are staged at a time."""
        self.tile, self.box, self.lattices = tile, box, lattices(c)
        self.positions, self.taps = math.prod(tile), math.prod([axis.size for axis in box])
        self.boxes = math.prod([axis.boxes for axis in box])
        self.tiles = ceil_div(c.batch, tile[0])
        inputs, self._outputs = [PatchAxis(1, tile[0], 0, 1)], [PatchAxis(1, tile[0], 0, 1)]
        for axis, lattice, outputs, part in zip(c.axes, self.lattices, tile[1:], box, strict=True):
            runs, length = part.runs, outputs + (part.size - 1) // part.runs * part.shift
            if part.size * outputs < runs * length:
                runs, length = (
                    part.size,
                    outputs,
                )  # the taps lie so far apart that they share nothing
            inputs.append(PatchAxis(runs, length, part.step * lattice.dilation, lattice.stride))
            self._outputs.append(PatchAxis(1, outputs, 0, lattice.stride * axis.up // axis.stride))
            self.tiles *= lattice.phases * ceil_div(lattice.outputs, outputs)
        last = c.axes[2]
        even = (
            math.gcd(last.before, tile[3] * last.stride) % 2 == 0 and last.up == box[2].boxes == 1
        )
        self.input = Patch(inputs, x, chunks, odd=not even)

    def output(self, y: Operand, chunks: int) -> Patch:
        return Patch(self._outputs, y, chunks)

    def fields(self, c: Correlation, output: Patch) -> list[int]:
        """Those of `Tiling`. c may differ from the first one in its strides."""
        params: list[int] = []
        for axis, lattice, outputs, part, patch in zip(
            c.axes, self.lattices, self.tile[1:], self.box, self.input.axes[1:], strict=True
        ):
            params += parameters.axis(axis)
            params += parameters.divisors(
                lattice.phases, ceil_div(lattice.outputs, outputs), part.step, part.boxes
            )
            params += [part.size, *divisor(patch.runs), part.shift]
        return [
            *params,
            *divisor(ceil_div(c.batch, self.tile[0])),
            *self.input.fields([(c.batch, c.x.outer), *[(a.inputs, a.x_stride) for a in c.axes]]),
            *output.fields([(c.batch, c.y.outer), *[(a.outputs, a.y_stride) for a in c.axes]]),
            parameters.boundary(c.boundary),
        ]

    def constants(self, c: Correlation) -> Constants:
        return {
            "UPSAMPLED": c.upsamples,
            "PHASED": any(lattice.phases > 1 for lattice in self.lattices),
            "HAS_RUNS": any(axis.runs > 1 or axis.shift > 1 for axis in self.box),
            "EXTENDED": c.extends,
        }

    def explain(self, instruction: str, rows: int, splits: int) -> str:
        fmt = self.input.operand.format
        positions, taps = ("x".join(map(str, s)) for s in (self.tile, [a.size for a in self.box]))
        return (
            f"{fmt.label} on {instruction}; {rows // fmt.parts} filters by {positions} "
            f"positions; {self.input.chunks * fmt.chunk} channels and {taps} taps at a time"
            + (f"; sum split {splits} ways" if splits > 1 else "")
        )
