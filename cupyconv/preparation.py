"""Runs once the launches of a program that depend only on its filter, and keeps what they write.

No engine takes part: a launch writes the last of its arrays, and that shows what depends on what.
"""

from __future__ import annotations

from typing import Any

from cupyconv import runtime
from cupyconv.candidate import BIAS, FIRST, RESULT, SCRATCH, Candidate
from cupyconv.program import DeviceProgram, Program, allocate

# A CUDA graph may hold the address of a preparation, so none is dropped. Further ones are not kept.
MOST_PREPARATIONS = 8
MOST_PROGRAMS = 64


def split(candidate: Candidate) -> tuple[Candidate, Candidate]:
    """The launches that need run only once, and the others. Each has just the scratch it names."""
    changing = {FIRST, BIAS, RESULT}
    while True:
        known, read = len(changing), set[int]()
        for step in candidate.launches:
            # An array that is written again after a call has read it cannot be kept.
            if not changing.isdisjoint(step.arrays) or step.arrays[-1] in read:
                changing.add(step.arrays[-1])
                read.update(step.arrays)
        if len(changing) == known:
            break

    def part(once: bool) -> Candidate:
        steps = tuple([s for s in candidate.launches if changing.isdisjoint(s.arrays) == once])
        named = {array for step in steps for array in step.arrays}
        sizes = [size * (a in named) for a, size in enumerate(candidate.scratch, SCRATCH)]
        return candidate._replace(launches=steps, scratch=tuple(sizes))

    return part(once=True), part(once=False)


class Preparations:
    """What has been prepared from one filter, which must never change."""

    def __init__(self, w: Any) -> None:
        self._w = w
        self._kept: dict[tuple[Any, ...], dict[int, Any]] = {}
        self._programs: dict[Program, Program] = {}
        if runtime.is_on_device(w):
            runtime.wait(w)  # any stream may use it

    def of(self, program: Program) -> Program:
        """A program with the same result that leaves out the work on the filter."""
        if prepared := self._programs.get(program):
            return prepared
        # Work that is being captured does not run now, so nothing could be kept of it.
        if not isinstance(program, DeviceProgram) or runtime.is_capturing():
            return program
        with runtime.on_device(program.device):
            prepared = self._prepare(program)
        if len(self._programs) >= MOST_PROGRAMS:
            self._programs.clear()
        self._programs[program] = prepared
        return prepared

    def _prepare(self, program: DeviceProgram) -> DeviceProgram:
        once, rest = split(program.candidate)
        places = tuple([a for a, size in enumerate(once.scratch) if size and rest.scratch[a]])
        key = once.launches, places
        if places and key not in self._kept and len(self._kept) < MOST_PREPARATIONS:
            sizes = [once.scratch[a] for a in places]
            arrays = dict(zip(places, allocate(program.problem, sizes), strict=True))
            # These launches name no result, so the filter can stand in for one.
            DeviceProgram(program.problem, once, kept=arrays).run(
                None, self._w, None, self._w, 1, 0
            )
            runtime.wait(self._w)
            self._kept.setdefault(key, arrays)
        if key not in self._kept:
            return program
        return DeviceProgram(program.problem, rest, kept=self._kept[key])
