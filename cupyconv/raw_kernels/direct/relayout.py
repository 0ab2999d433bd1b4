"""Plans relayout.cu, which copies channels-last data for methods that take few channels at a time.

Those would use a few bytes of each sector that they load, and a copy costs less than that. They are
the FFT, and the weight gradient of large depthwise filters, where a block has registers for the
weights of only a few groups.
"""

from __future__ import annotations

from dataclasses import replace

from cupyconv.arrays import dense_steps
from cupyconv.candidate import SCRATCH, Card, Launch
from cupyconv.lowering import Axis, Correlation, View, merge_pointwise, no_bias
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.detour import Detour
from cupyconv.raw_kernels.direct.search import Cuts
from cupyconv.raw_kernels.direct.tiling import Tiling
from cupyconv.raw_kernels.parameters import ceil_div

LEAST_TAPS = 64
SLOWDOWN = 1.35  # against a plain copy
GROUP_BYTES, POSITIONS, THREADS = 128, 128, 256  # of a block


def is_large_depthwise_gradient(c: Correlation) -> bool:
    depthwise = c.channels == c.filters == 1 and c.x.group == c.y.group == 1 < c.groups
    return c.weight_gradient and depthwise and c.taps >= LEAST_TAPS


def channels_first(c: Correlation, card: Card) -> Detour | None:
    """Passes x and y through scratch if they are channels-last. None if neither is, or fits."""
    before, after = [], []
    if x := _copy(c, c.x, c.channels, [(a.inputs, a.x_stride) for a in c.axes], SCRATCH):
        steps = dense_steps([a.inputs for a in c.axes])
        axes = tuple(a._replace(x_stride=step) for a, step in zip(c.axes, steps, strict=True))
        c = replace(c, axes=axes, x=_regrouped(x.y, c.channels))
        before.append(x)
    # A sum that is still to be blended or folded must not be rounded to y's type.
    final = c.weight_gradient or not (c.blends or c.folds)
    sizes = [(a.outputs, a.y_stride) for a in c.axes]
    if final and (y := _copy(c, c.y, c.filters, sizes, SCRATCH + len(before))):
        steps = dense_steps([a.outputs for a in c.axes])
        axes = tuple(a._replace(y_stride=step) for a, step in zip(c.axes, steps, strict=True))
        c = replace(c, axes=axes, y=_regrouped(y.y, c.filters))
        if c.weight_gradient:
            before.append(y)
        else:
            back = [a._replace(x_stride=a.y_stride, y_stride=a.x_stride) for a in y.axes]
            after.append(replace(y, axes=tuple(back), x=y.y, y=y.x))
    scratch = [copy.outputs * copy.dtype.itemsize for copy in before + after]
    if not 0 < sum(scratch) <= c.workspace_limit:
        return None
    opening, closing = (
        tuple(Relayout(copy.in_three_axes(), card).launch() for copy in copies)
        for copies in (before, after)
    )
    seconds = 2 * SLOWDOWN * sum(scratch) / finish.MEMORY_BYTES_PER_SECOND
    seconds += len(scratch) * finish.LAUNCH_SECONDS
    c = replace(c, workspace_limit=c.workspace_limit - sum(scratch))
    return Detour("copies to channels-first", c, opening, tuple(scratch), seconds, closing)


def _regrouped(view: View, channels: int) -> View:
    return view._replace(group=channels * view.group, channel=view.group)


def _copy(
    c: Correlation, view: View, channels: int, axes: list[tuple[int, int]], array: int
) -> Correlation | None:
    """A correlation with one tap, from an operand with axes of (size, stride) to scratch.

    All channels become groups. None unless they come last, and the axes are one run of memory.
    """
    sizes, every = [size for size, _ in axes], c.groups * channels
    outer, group, *steps = dense_steps([c.batch, every, *sizes])
    lines = [
        Axis(size, size, x_stride=stride, y_stride=step)
        for (size, stride), step in zip(axes, steps, strict=True)
        if size > 1
    ]
    merged = merge_pointwise(lines)
    last = (channels == 1 or view.channel == 1) and (c.groups == 1 or view.group == channels)
    if every == 1 or not last or len(merged) != 1:
        return None
    return replace(
        c,
        groups=every,
        filters=1,
        channels=1,
        axes=merged,
        x=view._replace(group=1),
        w=no_bias(view.dtype),
        y=View(array, view.dtype, 0, outer, group, 0, view.conjugate),
        bias=no_bias(view.dtype),
        dtype=view.dtype,
        boundary="constant",
        weight_gradient=False,
        blends=False,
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
