"""What the engines, the planner and the runtime tell one another: cards, launches, candidates."""

from __future__ import annotations

from typing import NamedTuple

# A launch names its arrays by their place in (first, second, bias, result, None, *scratch).
FIRST, SECOND, BIAS, RESULT, NOTHING, SCRATCH = range(6)


class Card(NamedTuple):
    """The facts about a GPU that planning depends on."""

    name: str
    arch: int  # 90 for sm_90
    multiprocessors: int
    shared_per_multiprocessor: int  # bytes
    memory: int  # bytes


class Kernel(NamedTuple):
    """A function in a CUDA file, with the types and constants that are compiled in."""

    file: str
    name: str
    constants: tuple[tuple[str, int | str], ...]
    shared_bytes: int  # dynamic


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    arrays: tuple[int, int, int, int]  # the kernel's x, w, bias and y
    params: bytes  # the fields of `Params` that follow alpha and beta


class Candidate(NamedTuple):
    """One way to compute a problem. Its last launch writes the result."""

    algo: str
    method: str  # for people
    seconds: float  # an estimate, good only for ranking
    launches: tuple[Launch, ...]
    scratch: tuple[int, ...]  # the bytes of each scratch array


class UnsupportedError(ValueError):
    """An engine cannot compute a problem; the message says why."""
