"""The planner's side of formats.cuh: which format serves a precision, and what it costs."""

from __future__ import annotations

from typing import NamedTuple

from cupyconv.candidate import Card
from cupyconv.lowering import Correlation


class Format(NamedTuple):
    name: str  # in formats.cuh
    label: str
    step: int  # real channels in a chunk
    planes: int
    mma_cycles: float  # of one warp, for a 16 x 8 tile and one step
    stage_instructions: int  # to load, encode and store a chunk
    retire_steps: int  # longer sums than this go on in float64
    chains: tuple[int, ...] = (9, 8, 7, 6, 5)  # the lengths to which the main loop may be unrolled
    short_chains: bool = False
    sum_bytes: int = 4
    encode_instructions: int = 0  # for one value
    parts: int = 1  # 2 for complex data

    @property
    def chunk(self) -> int:
        """Channels of the arrays in a chunk."""
        return self.step // self.parts

    @property
    def cell_bytes(self) -> int:
        return 32 * self.planes

    @property
    def short_sets(self) -> int:
        """The sets of sums that a short chain has of its own."""
        return self.short_chains * self.step // 8

    @property
    def longest_chain(self) -> int:
        """On wgmma. A short one truncates the sum at each step, and a long one costs code."""
        return (27, 10, 16)[self.short_sets]

    @property
    def registers_per_sum(self) -> int:
        return 2 if self.short_chains or self.sum_bytes == 8 else 1


# Equal terms round the same way every time, so retire_steps is set for the worst case and not the
# average: 64 register additions in float32, and 2048 truncations where 1e-3 is promised.
SPLIT = Format(
    "SplitFloat",
    "float32 as TF32 + 2 bfloat16",
    8,
    2,
    12.6,
    85,
    512,
    short_chains=True,
    encode_instructions=3,
)
HALVES = SPLIT._replace(
    name="TwoHalves", label="float32 as 2 float16", step=16, stage_instructions=148
)
TF32 = Format("OneWordFloat<true>", "TF32", 8, 1, 6.3, 50, 2048, encode_instructions=1)
DOUBLE = Format("Double", "float64", 8, 2, 32.0, 50, 256, sum_bytes=8)
HALF = Format("SixteenBit<Half>", "float16", 16, 1, 6.3, 75, 2048)
BFLOAT = HALF._replace(name="SixteenBit<Bfloat>", label="bfloat16")
# sm_75 has tensor cores for float16 alone.
SHUFFLED = Format(
    "OneWordFloat<false>",
    "float32 without tensor cores",
    8,
    1,
    250.0,
    45,
    64,
    (1,),
    short_chains=True,
)


def format_for(c: Correlation, card: Card) -> Format:
    real = c.dtype.char if c.dtype.kind != "c" else c.dtype.char.lower()
    if real == "e":
        chosen = HALF
    elif real == "d":
        chosen = DOUBLE
    elif card.arch < 80:
        chosen = SHUFFLED
    elif real == "E":
        chosen = BFLOAT
    else:
        chosen = TF32 if c.tf32 else SPLIT
    return chosen._replace(parts=2) if c.dtype.kind == "c" else chosen
