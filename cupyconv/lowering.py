"""Rewrites any problem as one `Correlation` on strided views.

A layout is strides, and a flip is a reversed view. The input gradient correlates dy, upsampled,
with the reversed filters. The weight gradient is the forward correlation with w as the unknown.
"""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from cupyconv.arrays import Array
from cupyconv.candidate import BIAS, FIRST, NOTHING, RESULT, SECOND, UnsupportedError
from cupyconv.options import Order
from cupyconv.problem import Problem

MOST_COLOURS = 16


class Unshared(enum.IntEnum):
    """The index that selects among unshared filters."""

    SHARED = 0
    BY_OUTPUT = 1
    BY_INPUT = 2
    BY_TAP = 3  # the result keeps its taps: the swapped weight gradient


class View(NamedTuple):
    """An array, with its offset and its strides in elements. `outer` is a sample, or a filter."""

    array: int
    dtype: np.dtype[Any]
    offset: int
    outer: int
    group: int
    channel: int
    conjugate: bool = False
    misalignment: int = 0

    def moved(self, outer: int, group: int, channel: int, elements: int = 0) -> View:
        """The view that starts at these indices, and so many elements further on."""
        shift = outer * self.outer + group * self.group + channel * self.channel + elements
        return self._replace(offset=self.offset + shift)


class Axis(NamedTuple):
    """Output o and tap t meet input (o * stride + t * dilation - before) / up, if that is whole."""

    inputs: int = 1
    outputs: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    up: int = 1
    x_stride: int = 0
    w_stride: int = 0
    y_stride: int = 0
    position_stride: int = 0  # of unshared filters
    # The outputs at each end that are padding, to be added to the cells that they copy.
    fold: tuple[int, int] = (0, 0)

    @property
    def tap_step(self) -> int:
        """The distance between the taps that reach one output."""
        return self.up // math.gcd(self.up, self.dilation)

    @property
    def input_step(self) -> int:
        """The distance between the inputs that those taps meet."""
        return self.dilation // math.gcd(self.up, self.dilation)

    @property
    def taps_per_output(self) -> int:
        return -(-self.taps // self.tap_step)

    @property
    def is_pointwise(self) -> bool:
        """Whether each output meets just the input at its own place."""
        unpadded = self.before == 0 and self.fold == (0, 0) and self.inputs == self.outputs
        return unpadded and self.taps == self.stride == self.up == 1


# Never changed in place, but not `frozen`: planning makes many, and that slows each one.
@dataclass(unsafe_hash=True)
class Correlation:
    """y[n,g,f,o] = bias[g,f] + sum over c, t of w[g,f,c,t] * x[n,g,c, input(o,t)]."""

    batch: int
    groups: int
    filters: int  # in a group
    channels: int  # in a group
    axes: tuple[Axis, ...]
    x: View
    w: View
    y: View
    bias: View
    dtype: np.dtype[Any]  # sets the type of the sums
    boundary: str  # extends x, unless the axes fold
    fill: complex  # the value of a constant boundary
    order: Order
    unshared: Unshared
    weight_gradient: bool  # y is given, and w is to be found
    tf32: bool
    workspace_limit: int
    blends: bool  # alpha and beta may differ from 1 and 0
    problem: Problem = field(compare=False)  # what it was lowered from

    @functools.cached_property
    def folds(self) -> bool:
        return any(axis.fold != (0, 0) for axis in self.axes)

    @property
    def extends(self) -> bool:
        return self.boundary != "constant" and not self.folds

    @functools.cached_property
    def upsamples(self) -> bool:
        return any(axis.up > 1 for axis in self.axes)

    @property
    def output_sizes(self) -> list[tuple[int, int]]:
        """(size, stride) for each axis of y: batch, groups, filters, outputs, and any kept taps."""
        sizes = [
            (self.batch, self.y.outer),
            (self.groups, self.y.group),
            (self.filters, self.y.channel),
        ]
        sizes += [(axis.outputs, axis.y_stride) for axis in self.axes]
        if self.unshared == Unshared.BY_TAP:
            sizes += [(axis.taps, axis.position_stride) for axis in self.axes]
        return sizes

    @functools.cached_property
    def outputs(self) -> int:
        return math.prod([size for size, _ in self.output_sizes])

    @property
    def bytes(self) -> int:
        """Of x and y together."""
        inputs = self.batch * self.groups * self.channels * math.prod([a.inputs for a in self.axes])
        return inputs * self.x.dtype.itemsize + self.outputs * self.y.dtype.itemsize

    @functools.cached_property
    def taps(self) -> int:
        return math.prod([axis.taps for axis in self.axes])

    @property
    def terms(self) -> int:
        """The most terms that one output sums."""
        if self.unshared == Unshared.BY_TAP:
            return self.channels
        return self.channels * math.prod([axis.taps_per_output for axis in self.axes])

    @functools.cached_property
    def reach(self) -> int:
        """The largest count or coordinate, even in a tile that overhangs the array."""
        reaches = [
            max(
                a.inputs,
                abs(a.before),
                a.up**2,
                (a.outputs + 1024 * max(a.up, a.dilation)) * a.stride,
                (a.taps + a.up) * a.dilation,
            )
            for a in self.axes
        ]
        return max(self.batch, self.channels, *reaches)

    @property
    def filters_are_fastest(self) -> bool:
        """Whether neighbours in y's memory differ in their filter rather than their position."""
        step = self.y.channel if self.filters > 1 else self.y.group
        spatial = [abs(axis.y_stride) for axis in self.axes if axis.outputs > 1]
        return self.filters * self.groups > 1 and abs(step) < min(spatial, default=math.inf)

    def require_tuned_kind(self) -> None:
        """Refuse what only the direct engine takes."""
        if self.fill != 0 or self.order:
            raise UnsupportedError("takes no fill value, and adds terms in its own order")
        if self.dtype.kind in "iu":
            raise UnsupportedError("has no integer arithmetic")
        if self.unshared:
            raise UnsupportedError("cannot take unshared filters")
        if len(self.axes) > 3:
            raise UnsupportedError("takes up to 3 spatial axes")

    def in_three_axes(self) -> Correlation:
        missing = 3 - len(self.axes)
        return replace(self, axes=(Axis(),) * missing + self.axes) if missing > 0 else self

    @functools.cached_property
    def swapped(self) -> Correlation:
        """Turn a weight gradient into a correlation that writes dw, or turn that back.

        The batch becomes the channels, dy the filter, and the stride its dilation.
        """
        axes = tuple(
            axis._replace(
                outputs=axis.taps,
                taps=axis.outputs,
                stride=axis.dilation,
                dilation=axis.stride,
                w_stride=axis.y_stride,
                y_stride=axis.w_stride,
            )
            for axis in self.axes
        )
        unshared = Unshared.BY_TAP if self.weight_gradient else Unshared.BY_OUTPUT
        return replace(
            self,
            batch=self.channels,
            channels=self.batch,
            axes=axes,
            x=_transposed(self.x),
            w=_transposed(self.y),
            y=_transposed(self.w),
            unshared=self.unshared and unshared,
            weight_gradient=not self.weight_gradient,
        )

    def solved_for_y(self) -> Correlation:
        return self.swapped if self.weight_gradient else self


def sum_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type that sums run in. Unsigned integers wrap exactly as signed ones do."""
    if dtype.kind in "iu":
        return np.dtype(np.uint64 if dtype.itemsize > 4 else np.uint32)
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def lower(problem: Problem, workspace_limit: int) -> Correlation:
    settings, unknown = problem.settings, problem.unknown
    places = dict(zip(problem.operation.roles, (FIRST, SECOND, RESULT), strict=True))
    channels, filters = problem.w.shape[1], problem.w.shape[0] // settings.groups
    x = _view(problem.x, places["x"], group_axis=1, group_size=channels)
    w = _view(problem.w, places["w"], group_axis=0, group_size=filters)
    y = _view(problem.y, places["y"], group_axis=1, group_size=filters)
    axes = [_forward_axis(problem, axis) for axis in range(problem.rank)]
    unshared = Unshared.BY_OUTPUT if settings.unshared else Unshared.SHARED

    if settings.flip != (unknown == "x"):
        w = w._replace(offset=sum((axis.taps - 1) * axis.w_stride for axis in axes))
        axes = [axis._replace(w_stride=-axis.w_stride) for axis in axes]
    if unknown == "x":
        # The adjoint of a periodic convolution is periodic itself, and so has nothing to fold.
        periodic = all(a.stride == 1 and a.inputs == a.outputs for a in axes)
        padded = settings.boundary != "constant" and not (settings.boundary == "wrap" and periodic)
        axes = [_adjoint(a, pads, padded) for a, pads in zip(axes, problem.padding, strict=True)]
        x, y, w = y, x, _transposed(w)._replace(conjugate=w.dtype.kind == "c")
        channels, filters = filters, channels
        unshared = unshared and Unshared.BY_INPUT
    elif unknown == "w":
        x = x._replace(conjugate=x.dtype.kind == "c")
    elif settings.recipe.conjugate:
        w = w._replace(conjugate=w.dtype.kind == "c")

    dtype, order = problem.dtype, settings.recipe.order
    bias = no_bias(dtype)
    if problem.bias:
        step = problem.bias.strides[0] // problem.bias.dtype.itemsize
        bias = View(BIAS, problem.bias.dtype, 0, 0, filters * step, step)
    axes = [
        axis for axis in axes if (axis.inputs, axis.outputs, axis.taps, axis.before) != (1, 1, 1, 0)
    ]
    if order != Order.NDIMAGE:
        axes.sort(key=lambda axis: -abs(axis.x_stride) if axis.inputs > 1 else -math.inf)
    folds_nothing = unknown == "x" and not any(map(any, problem.padding))
    c = Correlation(
        batch=problem.x.shape[0],
        groups=settings.groups,
        filters=filters,
        channels=channels,
        axes=(tuple(axes) if unshared else merge_pointwise(axes)) or (Axis(),),
        x=x,
        w=w,
        y=y,
        bias=bias,
        dtype=dtype,
        boundary="constant" if folds_nothing else settings.boundary,
        fill=settings.recipe.fill,
        order=order,
        unshared=unshared,
        weight_gradient=unknown == "w",
        tf32=settings.precision == "tf32",
        workspace_limit=workspace_limit,
        blends=problem.blends,
        problem=problem,
    )
    return c if c.weight_gradient or unshared else _lift_pointwise(c)


def held(array: int, dtype: np.dtype[Any]) -> View:
    """An array that a kernel indexes by itself, or with NOTHING a null pointer of this type."""
    return View(array, dtype, 0, 0, 0, 0)


def no_bias(dtype: np.dtype[Any]) -> View:
    """A null bias. It has a type, so that one compiled kernel serves with and without."""
    return held(NOTHING, dtype)


def merge_pointwise(axes: list[Axis]) -> tuple[Axis, ...]:
    """Join neighbouring axes that the filter does not span, where they are one run of memory."""

    def joins(outer: Axis, inner: Axis) -> bool:
        n = inner.inputs
        one_run = outer.x_stride == n * inner.x_stride and outer.y_stride == n * inner.y_stride
        return one_run and outer.is_pointwise and inner.is_pointwise

    merged: list[Axis] = []
    for axis in axes:
        if merged and joins(merged[-1], axis):
            size = merged.pop().inputs * axis.inputs
            axis = axis._replace(inputs=size, outputs=size)
        merged.append(axis)
    return tuple(merged)


def _lift_pointwise(c: Correlation) -> Correlation:
    """Turn axes that the filter does not span into what engines expect in their place.

    A short last one, such as an image's colours, becomes groups that share their filters. Any
    other but the last becomes the batch.
    """
    *outer, last = c.axes
    alone = c.groups == c.channels == c.filters == 1
    if alone and outer and last.is_pointwise and last.inputs <= MOST_COLOURS:
        c = replace(
            c,
            groups=last.inputs,
            axes=tuple(outer),
            x=c.x._replace(group=last.x_stride),
            w=c.w._replace(group=0),
            y=c.y._replace(group=last.y_stride),
            bias=c.bias._replace(group=0),
        )
    for a, axis in enumerate(c.axes[:-1]):
        if c.batch == 1 and axis.is_pointwise:
            x, y = c.x._replace(outer=axis.x_stride), c.y._replace(outer=axis.y_stride)
            return replace(c, batch=axis.inputs, axes=c.axes[:a] + c.axes[a + 1 :], x=x, y=y)
    return c


def _view(array: Array, place: int, group_axis: int, group_size: int) -> View:
    outer, channel = array.steps[:2]
    group = group_size * (outer, channel)[group_axis]
    return View(place, array.dtype, 0, outer, group, channel, misalignment=array.misalignment)


def _transposed(view: View) -> View:
    return view._replace(outer=view.channel, channel=view.outer)


def _forward_axis(problem: Problem, axis: int) -> Axis:
    def stride(array: Array, index: int) -> int:
        return array.strides[index] // array.dtype.itemsize if array.shape[index] > 1 else 0

    settings, index = problem.settings, axis + 2
    taps = problem.w.shape[index]
    return Axis(
        inputs=problem.x.shape[index],
        outputs=problem.y.shape[index],
        taps=taps,
        stride=settings.stride[axis],
        dilation=settings.dilation[axis] if taps > 1 else 1,
        before=problem.padding[axis][0],
        x_stride=stride(problem.x, index),
        w_stride=stride(problem.w, index),
        y_stride=stride(problem.y, index),
        position_stride=stride(problem.w, index + problem.rank) if settings.unshared else 0,
    )


def _adjoint(axis: Axis, pads: tuple[int, int], padded: bool) -> Axis:
    """The input gradient's axis. If `padded`, it also gives the gradient of the padding cells."""
    fold = pads if padded else (0, 0)
    return axis._replace(
        inputs=axis.outputs,
        outputs=axis.inputs + sum(fold),
        stride=1,
        before=(axis.taps - 1) * axis.dilation - axis.before + fold[0],
        up=axis.stride,
        x_stride=axis.y_stride,
        y_stride=axis.x_stride,
        fold=fold,
    )
