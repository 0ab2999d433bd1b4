"""Plans relayout.cu, for the weight gradient of large depthwise filters on channels-last data.

A block has registers for the weights of only a few such groups, and so would use a few bytes of
each sector that it loads. Copying both operands to channels-first costs less than that.
"""

from __future__ import annotations

from dataclasses import replace

from cupyconv.arrays import dense_steps
from cupyconv.candidate import SCRATCH, Card, Launch
from cupyconv.lowering import Axis, Correlation, View, merge_pointwise, no_bias
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.direct.search import Cuts
from cupyconv.raw_kernels.direct.tiling import Detour, Tiling
from cupyconv.raw_kernels.parameters import ceil_div

LEAST_TAPS = 64
SLOWDOWN = 1.35  # against a plain copy
GROUP_BYTES, POSITIONS, THREADS = 128, 128, 256  # of a block


def channels_first(c: Correlation, card: Card) -> Detour | None:
    """None unless `c` is such a gradient, and the copies fit."""
    depthwise = c.channels == c.filters == 1 and c.x.group == c.y.group == 1 < c.groups
    if not (c.weight_gradient and depthwise and c.taps >= LEAST_TAPS):
        return None
    x = _copy(c, c.x, [(a.inputs, a.x_stride) for a in c.axes], SCRATCH)
    y = _copy(c, c.y, [(a.outputs, a.y_stride) for a in c.axes], SCRATCH + 1)
    scratch = tuple(copy.outputs * copy.dtype.itemsize for copy in (x, y))
    if len(x.axes) + len(y.axes) > 2 or sum(scratch) > c.workspace_limit:
        return None
    steps = (dense_steps([a.inputs for a in c.axes]), dense_steps([a.outputs for a in c.axes]))
    axes = tuple(a._replace(x_stride=i, y_stride=o) for a, i, o in zip(c.axes, *steps, strict=True))
    copied = replace(c, axes=axes, x=x.y, y=y.y, workspace_limit=c.workspace_limit - sum(scratch))
    launches = tuple(Relayout(copy.in_three_axes(), card).launch() for copy in (x, y))
    seconds = 2 * (SLOWDOWN * sum(scratch) / finish.MEMORY_BYTES_PER_SECOND + finish.LAUNCH_SECONDS)
    return Detour("copies to channels-first", copied, launches, scratch, seconds)


def _copy(c: Correlation, view: View, axes: list[tuple[int, int]], array: int) -> Correlation:
    """A correlation with one tap, from an operand with axes of (size, stride) to scratch."""
    sizes = [size for size, _ in axes]
    outer, group, *steps = dense_steps([c.batch, c.groups, *sizes])
    lines = [
        Axis(size, size, x_stride=stride, y_stride=step)
        for (size, stride), step in zip(axes, steps, strict=True)
        if size > 1
    ]
    return replace(
        c,
        axes=merge_pointwise(lines) or (Axis(),),
        x=view,
        w=no_bias(view.dtype),
        y=View(array, view.dtype, 0, outer, group, 0, view.conjugate),
        dtype=view.dtype,
        boundary="constant",
        weight_gradient=False,
    )


class Relayout(Tiling):
    source = ("direct/relayout.cu", "relayout")

    def hold(self) -> None:
        self.x.hold(self.c.dtype, keeps_order=False)
        self.y.hold(self.c.dtype, keeps_order=False)

    def launch(self) -> Launch:
        c, unit = self.c, self.x.vector
        blocks = ceil_div(c.groups * c.dtype.itemsize, GROUP_BYTES)
        groups = unit * ceil_div(c.groups, unit * blocks)
        cells = [1, groups, 1, 1, 1, POSITIONS]
        layout = self.x.layout(cells, [1] * 6, lambda d, units: 0)
        patches = c.batch * ceil_div(c.axes[2].inputs, POSITIONS)
        cut = Cuts(groups=groups, filters=1, channels=1, threads=THREADS, registers=64, buffers=1)
        cut.splits, cut.blocks, cut.persists = patches, patches * ceil_div(c.groups, groups), False
        layouts, constants = [layout] * 2, self.window_constants([1] * 3, [1] * 3)
        cut.shared = self.buffer_bytes(cut, layouts)
        return self.launches(cut, layouts, constants, [])[0][0]
