"""The size rules of one spatial axis: n inputs and k taps give o outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class AxisRule(NamedTuple):
    stride: int
    dilation: int
    padding: str | tuple[int, int]

    def extent(self, k: int) -> int:
        """How many inputs a dilated filter spans."""
        return (k - 1) * self.dilation + 1

    def pads(self, n: int, k: int) -> tuple[int, int]:
        """The padding before and after the input."""
        if not isinstance(self.padding, str):
            return self.padding
        e = self.extent(k)
        if self.padding == "same":
            total = max((n - 1) // self.stride * self.stride + e - n, 0)
            return total // 2, total - total // 2
        named = {"valid": (0, 0), "half": (e // 2,) * 2, "full": (e - 1,) * 2, "causal": (e - 1, 0)}
        before, after = named[self.padding]
        return before, after

    def outputs(self, n: int, k: int) -> int:
        """The output size; zero or less if the filter does not fit."""
        return (n + sum(self.pads(n, k)) - self.extent(k)) // self.stride + 1

    def ceil_outputs(self, n: int, k: int) -> int:
        """The output size if the last window may overhang, though not start after the input."""
        before, after = self.pads(n, k)
        overhanging = max(-((self.extent(k) - n - before - after) // self.stride), 0) + 1
        return min(overhanging, -(-(n + before) // self.stride))

    def least_inputs(self, o: int, k: int) -> int:
        """The smallest input size that gives o outputs. With heavy padding it is negative."""
        padding = self.extent(k) - 1 if self.padding == "same" else sum(self.pads(0, k))
        return (o - 1) * self.stride + self.extent(k) - padding

    def input_sizes(self, o: int, k: int) -> range:
        """All `stride` of those that do."""
        least = self.least_inputs(o, k)
        return range(least, least + self.stride)

    def filter_sizes(self, n: int, o: int) -> range | None:
        """The filter sizes that give o outputs, or None if the padding hides the size."""
        if self.padding in ("same", "half", "causal"):
            return None
        if self.padding == "full":
            least = (o - 1) * self.stride + 1 - n
        else:
            least = n + sum(self.pads(n, 1)) - o * self.stride
        # k - 1 dilations must span `least` cells, or up to stride - 1 more.
        most = least + self.stride - 1
        return range(max(-(-least // self.dilation), 0) + 1, most // self.dilation + 2)


def axis_rules(
    stride: Sequence[int], dilation: Sequence[int], padding: str | Sequence[tuple[int, int]]
) -> list[AxisRule]:
    paddings = [padding] * len(stride) if isinstance(padding, str) else padding
    return list(map(AxisRule, stride, dilation, paddings))
