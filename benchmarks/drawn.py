"""Draws realistic convolutions at random: the layers of networks, and banks of large filters."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from benchmarks.workloads import PASSES, Row

T = TypeVar("T")

KINDS = (
    ("dense",) * 4
    + ("strided",) * 2
    + ("pointwise", "thin", "thin", "grouped", "depthwise", "wide")
)
COLUMNS = [("fp32", "first")] * 3 + [("bf16", "first"), ("fp16", "first"), ("tf32", "first")]
COLUMNS += [("bf16", "last"), ("bf16", "last"), ("fp32", "last"), ("fp64", "first")]
WIDTHS = (16, 24, 32, 48, 64, 64, 80, 96, 128, 160, 192, 256, 384, 512)
# Large enough that the GPU's time shows beside the host's, and small enough to time many.
ELEMENTS, MOST_FLOPS = (2e6, 6e7), 1.5e11


def rows(count: int, seed: int) -> Iterator[Row]:
    """The first rows of a seed do not depend on `count`."""
    for number in range(count):
        yield _row(np.random.default_rng([seed, number]), f"{seed}.{number}")


def _row(rng: np.random.Generator, case: str) -> Row:
    def pick(choices: Sequence[T]) -> T:
        return choices[rng.integers(len(choices))]

    kind, rank = pick(KINDS), pick((1, 2, 2, 2, 3, 3, 3))
    channels = pick(WIDTHS)
    filters = pick([n for n in WIDTHS if channels / 2 <= n <= 2 * channels])
    groups, stride, dilation = 1, 1, 1
    side = pick([(3, 5, 7, 9), (3, 3, 3, 5), (3,)][rank - 1])
    if kind == "dense":
        dilation = pick((1, 1, 1, 1, 2, 3))
    elif kind == "strided":
        stride, side = 2, pick((2, 3, 3, 4))
    elif kind == "pointwise":
        side = 1
    elif kind == "thin":
        few, others = pick((1, 2, 3, 4, 6, 8)), pick((4, 8, 16, 32, 64))
        channels, filters = pick([(few, others), (few, others), (others, few)])
        stride, side = pick((1, 1, 2)), pick((3, 3, 5, 7)[: 6 - rank])
    elif kind == "grouped":
        groups, each = pick((2, 4, 8, 16, 32)), pick((2, 4, 8, 16, 32))
        channels = filters = groups * each
    elif kind == "depthwise":
        groups = filters = channels
        stride, side = pick((1, 1, 1, 2)), pick((3, 3, 5, 7))
    else:
        channels, filters = pick((1, 4, 8, 16, 32)), pick((1, 4, 8, 16, 32))
        side = pick([(33, 65, 129), (9, 11, 15), (5, 7, 9)][rank - 1])
    taps = [side] * rank
    if rank == 3 and rng.random() < 0.2:
        taps[0] = min(pick((1, 3)), side)

    per_position = 2 * math.prod(taps) * filters * channels / groups / stride**rank
    elements = math.exp(rng.uniform(*np.log(ELEMENTS)))
    positions = min(elements / max(channels, filters / stride**rank), MOST_FLOPS / per_position)
    batch = pick([(1, 8, 32, 64), (1, 4, 16, 32, 64, 128), (1, 1, 2, 4, 8)][rank - 1])
    unit = pick((1, 2, 4, 8, 8))  # that the sides are multiples of
    sides = (positions / batch) ** (1 / rank) * rng.uniform(0.75, 1.33, rank)
    sizes = [max(round(n / unit) * unit, side * dilation, 6) for n in sides]
    same = side == 3 or rng.random() < 0.8
    padding = [(k - 1) * dilation // 2 * same for k in taps]
    return Row(
        kind,
        case,
        *pick(COLUMNS),
        pick(PASSES[:3]),
        (batch, channels, *sizes),
        (filters, channels // groups, *taps),
        (stride,) * rank,
        tuple(padding),
        (dilation,) * rank,
        groups,
    )
