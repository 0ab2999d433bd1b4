"""The planner's side of window.cuh and tiling.cuh: a problem's patches, and a launch over them."""

from __future__ import annotations

import abc
import math
import operator
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from cupyconv.candidate import RESERVED_BYTES, RESULT, SCRATCH, Card, Launch
from cupyconv.lowering import Correlation, View, sum_type
from cupyconv.raw_kernels import finish, parameters
from cupyconv.raw_kernels.direct.patch import (
    DEPTH,
    SECTOR,
    UNIT,
    WIDTH,
    Layout,
    Operand,
    small_divisor,
)
from cupyconv.raw_kernels.direct.search import Cuts
from cupyconv.raw_kernels.parameters import Constants, ceil_div, divisors, rounded_up


class Tiling(abc.ABC):
    source: ClassVar[tuple[str, str]]

    def __init__(self, c: Correlation, card: Card, scratch: int = SCRATCH) -> None:
        """`scratch` is the first array of that kind that is free."""
        self.card, self.scratch, self.value = card, scratch, sum_type(c.dtype)
        self.route = finish.Route(c, 0, (), ())
        if not c.weight_gradient:
            self.route = finish.route(c, card, 1, scratch)
        self.c = c = self.route.correlation
        self.x, self.y = _operands(c)
        self.blends = c.blends and c.y.array == RESULT
        self.stored = self.value if self.blends else c.y.dtype  # as a correlation's sums wait
        self.hold()

        self.leads = [a.before // a.up for a in c.axes]
        if self.x.fastest == WIDTH:
            self.leads[2] = rounded_up(self.leads[2], self.x.vector)
        self.lines = [
            (a.taps, a.stride, a.dilation, a.up, lead * a.up - a.before)
            for a, lead in zip(c.axes, self.leads, strict=True)
        ]
        self.firsts = [0, 0, 0, *(-lead for lead in self.leads)]
        if card.arch >= 80:
            self.x.stream(self.firsts)
            if c.weight_gradient:
                self.y.stream([0] * 6)
        columns = np.array(self.lines, float).T[..., None]
        self.taps, self.stride, self.dilation, self.up, self.phase = columns
        self.positions = np.array([c.batch, *self.y.sizes[DEPTH:]], float)[:, None]

    @abc.abstractmethod
    def hold(self) -> None:
        """Say how the patches of x and y are held."""

    def traits(self) -> list[Any]:
        """What a tile depends on, besides the types and the counts of channels and filters."""
        return [self.lines, *((o.fastest, o.inner, o.vector, o.woven) for o in (self.x, self.y))]

    def steps(self, outputs: Sequence[int]) -> list[int]:
        """The cells of x, along each axis, between neighbouring boxes of so many outputs."""
        return [n * a.stride // a.up for n, a in zip(outputs, self.c.axes, strict=True)]

    def _patch_steps(self, x: Layout, y: Layout) -> tuple[list[int], list[int]]:
        return [*x.cells[:DEPTH], *self.steps(y.cells[DEPTH:])], list(y.cells)

    def strays(self, layouts: Sequence[Layout]) -> list[bool]:
        return list(map(Operand.strays, (self.x, self.y), layouts, self._patch_steps(*layouts)))

    def window_constants(self, tile: Sequence[int], box: Sequence[int]) -> Constants:
        names = ("DEPTH_LINE", "HEIGHT_LINE", "WIDTH_LINE")
        lines = zip(names, self.lines, tile, box, strict=True)
        constants: Constants = {n: ",".join(map(str, (*line, t, b))) for n, line, t, b in lines}
        return constants | {"CELL_TYPE": parameters.c_type(self.x.cell)}

    def _buffer(self, x: Layout, y: Layout) -> list[int]:
        """Where a buffer has its two tables, and where it ends.

        The patch of y follows that of x in a weight gradient, and otherwise takes its place.
        """
        patches = x.bytes + y.bytes if self.c.weight_gradient else max(x.bytes, y.bytes)
        rows = self.x.rows(x.cells), self.y.rows(y.cells)
        return [patches, patches + UNIT * rows[0], rounded_up(patches + UNIT * sum(rows), SECTOR)]

    def buffer_bytes(self, cut: Cuts, layouts: Sequence[Layout]) -> int:
        size: int = cut.buffers * self._buffer(*layouts)[-1]
        return size

    def launches(
        self,
        cut: Cuts,
        layouts: Sequence[Layout],
        constants: Constants,
        params: list[int],
        w: tuple[View, Sequence[int]] | None = None,
    ) -> tuple[tuple[Launch, ...], tuple[int, ...]]:
        """The kernel and any that closes its sums, and the scratch of that.

        `params` follow the `Tiling`. `w` replaces the filters and the strides of their taps.
        """
        c, route, (x, y) = self.c, self.route, layouts
        if c.weight_gradient:
            route = finish.route(c.swapped, self.card, cut.splits, self.scratch)
            c = route.correlation.swapped
        filters, tap_strides = w or (c.w, [a.w_stride for a in c.axes])
        x_table, y_table, buffer_bytes = self._buffer(x, y)
        x_steps, y_steps = self._patch_steps(x, y)
        counts = list(map(ceil_div, self.y.sizes, y.cells))
        chunks, patches = ceil_div(c.channels, cut.channels), counts[0] * math.prod(counts[DEPTH:])

        head = self.x.parameters(x, self.firsts, x_steps, [0, x_table], cut.threads)
        places = [x.bytes if c.weight_gradient else 0, y_table]
        head += self.y.parameters(y, [0] * 6, y_steps, places, cut.threads)
        head += divisors(*counts, chunks)
        for count in (cut.channels, cut.groups, cut.filters):
            head += small_divisor(count)
        head += [cut.threads, patches, cut.splits, buffer_bytes, route.split_stride]
        head += parameters.edges(c)
        head += [*parameters.view(filters), *tap_strides, *parameters.view(c.bias)]
        holds_result = not (c.weight_gradient or self.blends)
        constants = constants | {
            "WEIGHT_GRADIENT": c.weight_gradient,
            "OUTPUT_CELL_TYPE": "Y" if holds_result else parameters.c_type(self.y.cell),
            "BLENDS": self.blends,
            "BUFFERS": cut.buffers,
            "PERSISTS": cut.persists,
            "CHUNKED": chunks > 1 and not c.weight_gradient,
            "EXTENDED": c.extends,
            "FILLED": c.fill != 0,
            "INPUT_PATCH": self.x.constants(x, c.extends),
            "OUTPUT_PATCH": self.y.constants(y),
            "THREAD_BOUND": 128 * (512 // cut.registers),
        }
        arrays = (c.x, c.y, c.bias, c.w) if c.weight_gradient else (c.x, filters, c.bias, c.y)
        overhang = max(map(operator.add, self.x.sizes + self.y.sizes, [*x.cells, *y.cells]))
        numbers = parameters.Numbers(c.dtype, max(c.reach, overhang))
        block = cut.threads, cut.shared, self.card.shared_per_multiprocessor - RESERVED_BYTES
        launch = parameters.launch(
            self.source, self.card, numbers, arrays, constants, head + params, cut.blocks, *block
        )
        return (launch, *route.launches), route.scratch


def _operands(c: Correlation) -> tuple[Operand, Operand]:
    inputs, outputs, used = [], [a.outputs for a in c.axes], []
    for a in c.axes:
        size = a.inputs
        if c.weight_gradient and not c.extends:
            # Cells that no output reads stay out, so that a NaN there meets no overhanging tile.
            last = (a.outputs - 1) * a.stride + (a.taps - 1) * a.dilation - a.before
            size = min(size, max(last, 0) + 1)
        inputs.append(size)
        used.append((size, a.outputs, a.taps, a.before, a.up) != (1, 1, 1, 0, 1))
    x = Operand(c.x, [c.batch, c.groups, c.channels, *inputs], [a.x_stride for a in c.axes], used)
    y = Operand(c.y, [c.batch, c.groups, c.filters, *outputs], [a.y_stride for a in c.axes], used)
    return x, y
