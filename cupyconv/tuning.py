"""Chooses among a problem's candidates by stopwatch, and remembers the winner."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from cupyconv import display, runtime
from cupyconv.caches import cached
from cupyconv.candidate import Candidate
from cupyconv.program import AnyProblem, DeviceProgram, allocate, compile_together

CANDIDATES = 4  # of each method
HOPELESS = 3  # times the best estimate. Such a one cannot win, and might take very long to lose


def rivals(problem: AnyProblem, found: list[Candidate]) -> list[DeviceProgram]:
    """The candidates that are worth timing beside the first one, compiled."""
    likely = [c for c in found if c.seconds <= HOPELESS * found[0].seconds]
    programs = [DeviceProgram(problem, candidate) for candidate in likely]
    compile_together(likely, programs[0].device, shown=True)
    return programs


def fastest(
    problem: AnyProblem, find: Callable[[int], list[Candidate]], first: Any, second: Any, bias: Any
) -> DeviceProgram:
    """Time the candidates `find(count)` on these operands, unless that has been done."""
    winners = _winners(problem)
    if not winners:
        programs = rivals(problem, find(CANDIDATES))
        with runtime.on_device(programs[0].device):
            # The caller's `out` must stay as it is, so the trials write to memory of the same span.
            low, high = problem.result.span
            (out,) = allocate(problem, [max(high - low, 1)])
            arguments = first, second, bias, out[-low:], 1, 0
            trials = display.progress(programs, len(programs), "Tuning")
            winners.append(
                min(trials, key=lambda p: runtime.seconds(functools.partial(p.run, *arguments)))
            )
    return winners[0]  # the same one for all, if several threads have raced


@cached(2048)
def _winners(problem: AnyProblem) -> list[DeviceProgram]:
    return []
