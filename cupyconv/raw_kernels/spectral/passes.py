"""Takes a tile's transform apart into digits, and shares those between one or two passes.

A cell's index on each axis is a mixed-radix number, and a transform takes its digits from the
slowest on. The *outer* pass, which meets the arrays, has the slowest digits of each axis, and all
of the last axis if that fits. The *inner* pass has the rest, if there is any. So two passes serve
three axes, or one of a million cells.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cupyconv.caches import cached
from cupyconv.candidate import RESERVED_BYTES, Card
from cupyconv.raw_kernels.parameters import Constants, ceil_div

SIZES = sorted({1, 2, *[odd << power for odd in (1, 3, 5, 7, 9) for power in range(1, 24)]})
RADICES = {
    8: (2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 18, 20),
    16: (2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16),
}
LEAST_POINTS = 256  # of a block
MOST_BYTES = 160 << 10  # of a block
BANK_BYTES, STATIC_BYTES = 128, 512
# For a thread of a pass that goes forward, backward, or both ways; by the bytes of a point.
REGISTERS = {8: (56, 64, 80), 16: (96, 128, 168)}
LANES = (16, 32)
STRIP_BYTES = (32, 64, 128, 256, 512, 1024, 2048)

Digit = tuple[int, int]  # axis, radix


@dataclass(frozen=True)
class Pass:
    digits: tuple[Digit, ...]
    passive: int  # neighbouring points that a block also takes, for the sake of whole sectors

    @functools.cached_property
    def lengths(self) -> list[int]:
        """On each of three axes."""
        return [math.prod([radix for a, radix in self.digits if a == axis]) for axis in range(3)]

    @functools.cached_property
    def points(self) -> int:
        return self.passive * math.prod(self.lengths)

    @property
    def packed(self) -> int:
        return sum((radix + 64 * axis) << 8 * d for d, (axis, radix) in enumerate(self.digits))


class Shape(NamedTuple):
    outer: Pass
    inner: Pass = Pass((), 1)

    @property
    def points(self) -> int:
        return self.outer.points // self.outer.passive * (self.inner.points // self.inner.passive)

    @property
    def joint(self) -> int:
        """The outer pass's first axis, the only one that may have digits in both passes."""
        return self.outer.digits[0][0]

    @property
    def apart(self) -> bool:
        return self.inner.lengths[self.joint] == 1

    def seen_by(self, outer: bool) -> Shape:
        """What a pass is compiled for. It knows little of the other, so that many shapes share it.

        Of an axis that only the other pass has, it is told at most that there is a digit.
        """
        other = self.inner if outer else self.outer
        hints = tuple([(axis, 2) for axis in range(self.joint) if other.lengths[axis] > 1])
        known = tuple([digit for digit in other.digits if digit[0] == self.joint])
        if outer:
            return Shape(self.outer, Pass(hints + known, 1))
        return Shape(Pass(((self.joint, 2),) if self.apart else known, other.passive), self.inner)


class Block(NamedTuple):
    threads: int
    resident: int  # blocks on a multiprocessor


def most_points(card: Card, point_bytes: int) -> int:
    """Of one block, with room for its gaps."""
    room = card.shared_per_multiprocessor - RESERVED_BYTES - STATIC_BYTES
    return min(room * 3 // 4, MOST_BYTES) // point_bytes


def shapes(sizes: tuple[int, ...], real: bool, point_bytes: int, most: int) -> list[Shape]:
    """The ways to transform a tile with blocks of up to `most` points."""
    found = []
    for lengths, lanes in _outer_lengths(sizes, (1 + real) * most):
        rest = [size // length for size, length in zip(sizes, lengths, strict=True)]
        folded = next((a for a, length in enumerate(lengths) if length > 1), 0)
        if real and (lengths[folded] % 2 or lengths[folded] == 2):
            continue
        lengths[folded] //= 1 + real
        if math.prod(lengths) * lanes < LEAST_POINTS or math.prod(rest) > most:
            continue
        outer, inner = Pass(_digits(lengths, point_bytes), lanes), _digits(rest, point_bytes)
        if len(outer.digits) < 2:
            continue
        if not inner:
            found.append(Shape(outer))
        elif lanes > 1:
            # A butterfly of the first digit steps over whole runs of lanes.
            axis, radix = inner[0]
            if axis < len(sizes) - 1 or rest[-1] // radix % lanes == 0:
                found += [Shape(outer, Pass(inner, 1))] * (math.prod(rest) >= LEAST_POINTS)
        else:
            strips = [size // point_bytes for size in STRIP_BYTES]
            found += [
                Shape(outer, Pass(inner, strip))
                for strip in strips
                if LEAST_POINTS <= strip * math.prod(rest) <= most and outer.points % strip == 0
            ]
    return found


def _outer_lengths(sizes: tuple[int, ...], most: int) -> Iterator[tuple[list[int], int]]:
    """How much of each axis the outer pass may take, and its lanes."""
    for a, size in enumerate(sizes):
        room = most // math.prod(sizes[a + 1 :])
        for length in SIZES[1:]:
            if length > min(size, room):
                break
            if size % length:
                continue
            lengths = [*[1] * a, length, *sizes[a + 1 :]]
            if a < len(sizes) - 1 or length == size:
                yield lengths, 1
            else:
                for lanes in LANES:
                    if size // length % lanes == 0 and length * lanes <= most:
                        yield list(lengths), lanes


def _digits(lengths: list[int], point_bytes: int) -> tuple[Digit, ...]:
    """The first and the last digit meet memory, and so are the large ones."""
    digits = [(a, r) for a, length in enumerate(lengths) for r in _radices(length, point_bytes)]
    last = [digit for digit in digits if digit[0] == digits[-1][0]]
    return (*digits[: len(digits) - len(last)], *last[1:], *last[:1])


@functools.cache
def _radices(length: int, point_bytes: int) -> tuple[int, ...]:
    """As few as can be, and those as even as can be. Largest first."""
    ways = [
        tuple(sorted((radix, *_radices(length // radix, point_bytes)), reverse=True))
        for radix in RADICES[point_bytes]
        if length % radix == 0
    ]
    return min(ways, key=lambda radices: (len(radices), radices), default=())


def resident(p: Pass, point_bytes: int, card: Card) -> int:
    """The blocks that a multiprocessor has shared memory for, gaps included."""
    shared = p.points * point_bytes * (len(p.digits) > 1) * 9 // 8
    return min(card.shared_per_multiprocessor // (shared + RESERVED_BYTES + STATIC_BYTES), 16)


@cached(4096)
def compiled(
    shape: Shape, outer: bool, forward: bool, backward: bool, point_bytes: int, card: Card
) -> tuple[int, int, Constants]:
    """A pass's threads, its bytes of shared memory, and what transform.cu is told of it."""
    own, seen = shape.outer if outer else shape.inner, shape.seen_by(outer)
    registers = REGISTERS[point_bytes][backward + (forward and backward)]
    threads, blocks = block(own, point_bytes, registers, card)
    gap, long_gap, padded = gaps(own, point_bytes)
    constants: Constants = {
        "IS_OUTER": outer,
        "FORWARD": forward,
        "BACKWARD": backward,
        "OUTER_DIGITS": seen.outer.packed,
        "INNER_DIGITS": seen.inner.packed,
        "LANES": seen.outer.passive,
        "STRIP": seen.inner.passive,
        "GAP": gap,
        "LONG_GAP": long_gap,
        "BLOCKS_PER_SM": blocks,
    }
    return threads, padded * point_bytes * (len(own.digits) > 1), constants


@cached(1024)
def block(p: Pass, point_bytes: int, registers: int, card: Card) -> Block:
    """The threads that leave the fewest idle, while the card holds as many as registers allow."""
    by_memory = resident(p, point_bytes, card)
    largest = max(radix for _, radix in p.digits)
    most = min(2**16 // (registers * max(largest, 16) // 16), card.threads_per_multiprocessor)

    def busy(threads: int) -> float:
        turns = sum(ceil_div(p.points // radix, threads) * radix for _, radix in p.digits)
        return min(by_memory, most // threads) / turns

    threads = max(range(32, min(most, 1024) + 1, 32), key=busy)
    return Block(threads, min(by_memory, most // threads))


@cached(1024)
def gaps(p: Pass, point_bytes: int) -> tuple[int, int, int]:
    """The gaps of digits.cuh that give the fewest bank conflicts, and the points with them."""
    banks = BANK_BYTES // point_bytes
    radices = [radix for _, radix in p.digits]
    spans = [p.passive * math.prod(radices[d:]) for d in range(len(radices) + 1)]
    run, long_run = spans[-2], spans[max(len(radices) - 2, 0)]
    options = [(gap, long) for gap in sorted({0, p.passive % banks}) for long in range(banks)]
    options = [(g, long) for g, long in options if 8 * (g * long_run // run + long) <= long_run]
    gap, long_gap = np.array(options).T[..., None, None]
    b = np.arange(8 * banks).reshape(8, banks)
    conflicts = 0
    for radix, span in zip(radices, spans[1:], strict=True):
        at = b // span * span * radix + b % span
        bank = (at + at // run * gap + at // long_run * long_gap) % banks
        conflicts += (bank[..., None] == np.arange(banks)).sum(-2).max(-1).sum(-1)
    best, long_best = options[np.argmin(conflicts)]
    return best, long_best, p.points + p.points // run * best + p.points // long_run * long_best
