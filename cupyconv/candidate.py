"""What the engines, the planner and the runtime tell one another: cards, launches, candidates."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

# A launch names its arrays by their place in (first, second, bias, result, None, *scratch).
FIRST, SECOND, BIAS, RESULT, NOTHING, SCRATCH = range(6)
RESERVED_BYTES = 1024  # CUDA's own share of each block's shared memory, from sm_80 on
LEAST_L1 = 28 << 10  # bytes that shared memory cannot take from it


class Card(NamedTuple):
    """The facts about a GPU that planning depends on."""

    name: str
    arch: int  # 90 for sm_90
    multiprocessors: int
    shared_per_multiprocessor: int  # bytes
    memory: int  # bytes
    has_wgmma: bool = False  # and a compiler that can be made to use it
    threads_per_multiprocessor: int = 2048


class Kernel(NamedTuple):
    """A function in a CUDA file, with the types and constants that are compiled in."""

    file: str
    name: str
    constants: tuple[tuple[str, int | str], ...]
    shared_bytes: int  # the most dynamic shared memory that a launch may ask for

    @property
    def needs_wgmma(self) -> bool:
        return self.name.startswith("wgmma_")


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    arrays: tuple[int, ...]  # the kernel's x, w, bias, any others, and y
    params: bytes  # the fields of `Params` that follow alpha and beta


class Built(Protocol):
    """A cuFFT plan or a cuDNN graph."""

    workspace: int  # bytes

    def run(self, addresses: list[int]) -> None:
        """Queue the work, from one thread at a time. The last address is the work area."""


class Job(Hashable, Protocol):
    """Work for a library, as a value. `str` describes it."""

    def build(self) -> Built: ...


class Call(NamedTuple):
    job: Job
    arrays: tuple[int, ...]


def _never(similar: Any) -> None:
    return None


class Candidate(NamedTuple):
    """One way to compute a problem. The kernels that write the result apply alpha and beta."""

    algo: str
    method: str  # for people
    seconds: float  # an estimate, good only for ranking
    launches: tuple[Launch | Call, ...]
    scratch: tuple[int, ...]  # the bytes of each scratch array
    reserve: int = 0  # bytes set aside for a library's work area, whose size shows once it is built
    # The same way for a problem like this one, or None if it suits that badly; see typical.py.
    refit: Callable[[Any], Candidate | None] = _never
    overdue: bool = False  # a refit that is so slow that a search may well beat it

    @property
    def planned_bytes(self) -> int:
        return sum(self.scratch) + self.reserve


class UnsupportedError(ValueError):
    """An engine cannot compute a problem; the message says why."""
