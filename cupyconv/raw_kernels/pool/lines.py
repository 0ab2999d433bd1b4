"""Plans lines.cu, which pools one axis with a window of any length."""

from __future__ import annotations

import math

from cupyconv.candidate import Card
from cupyconv.raw_kernels.parameters import Constants, ceil_div
from cupyconv.raw_kernels.pool.passes import Offer, Pass

SOURCE = ("pool/lines.cu", "pool_lines")
THREADS = 256
SETUP, PER_TAP = 115, 12  # instructions of a thread


def offers(step: Pass, card: Card) -> list[Offer]:
    """One offer, if just one axis is pooled."""
    pooled = [axis for axis, line in enumerate(step.lines) if line.is_pooled]
    if len(pooled) != 1:
        return []
    (axis,) = pooled
    line, jobs = step.lines[axis], math.prod(step.targets)
    gradient = step.reduction.is_gradient
    taps = min(ceil_div(line.window, line.stride) if gradient else line.window, step.sources[axis])
    # Along a row, neighbouring windows start a stride apart; lanes fill the memory in between.
    gap = line.stride if axis == len(step.lines) - 1 and not gradient else 1
    lanes = 1
    while lanes < THREADS and 8 * lanes <= taps:
        if lanes >= min(gap, 32) and jobs * lanes >= 2048 * card.multiprocessors:
            break
        lanes *= 2
    seconds = float(step.seconds(card, jobs * (lanes * SETUP + taps * PER_TAP)))
    constants: Constants = {"AXIS": axis, "LANES": lanes, "SHORT": taps < 4 * lanes}
    return [
        Offer(seconds, lambda: step.launch(SOURCE, card, step.targets, lanes, THREADS, constants))
    ]
