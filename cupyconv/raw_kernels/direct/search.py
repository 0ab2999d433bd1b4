"""Holds many ways to cut up a problem as columns of numbers, so that NumPy weighs them at once."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

# A number for each cut along the last axis. Floats, because they divide quickly and never wrap.
Many: TypeAlias = NDArray[np.float64]


class Cuts:
    """Named columns. One that has several numbers for each cut, such as a tile, is 2-D."""

    def __init__(self, **columns: Any) -> None:
        self.__dict__.update(columns)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def __setattr__(self, name: str, column: Any) -> None:
        self.__dict__[name] = column

    def __len__(self) -> int:
        length: int = next(iter(self.__dict__.values())).shape[-1]
        return length

    @classmethod
    def of(cls, **choices: Iterable[Any]) -> Cuts:
        """Every combination of the choices."""
        columns = [np.array(list(values), float).T for values in choices.values()]
        picks = np.indices([column.shape[-1] for column in columns]).reshape(len(columns), -1)
        return cls(**{n: c[..., p] for n, c, p in zip(choices, columns, picks, strict=True)})

    @classmethod
    def joined(cls, parts: list[Cuts]) -> Cuts:
        return cls(**{n: np.concatenate([vars(p)[n] for p in parts], -1) for n in vars(parts[0])})

    def at(self, picks: Any) -> Cuts:
        return Cuts(**{name: column.take(picks, -1) for name, column in self.__dict__.items()})

    def where(self, kept: NDArray[np.bool_]) -> Cuts:
        return self.at(np.flatnonzero(kept))

    def paired(self, others: Cuts, allowed: Any = True) -> Cuts:
        """Each cut with each of the others, where `allowed[cut, other]`."""
        mine, theirs = np.nonzero(np.broadcast_to(allowed, (len(self), len(others))))
        return Cuts(**self.at(mine).__dict__ | others.at(theirs).__dict__)

    def best(self, count: int, cost: Many, kind: Many | None = None) -> Cuts:
        """The `count` cheapest, or so many of each kind."""
        if kind is None:
            return self.at(np.argsort(cost, kind="stable")[:count])
        order = np.lexsort((cost, kind))
        kinds = kind[order]
        return self.at(order[np.arange(len(order)) - np.searchsorted(kinds, kinds) < count])

    def singles(self) -> list[Cuts]:
        """Each cut by itself, in Python's own integers."""
        names = self.__dict__
        columns = [np.minimum(c.T, 2**62).astype(int).tolist() for c in names.values()]
        return [Cuts(**dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]


def triples(*choices: Iterable[int]) -> list[tuple[int, ...]]:
    return list(itertools.product(*choices))


def up_to(size: int, choices: Iterable[int]) -> list[int]:
    """The rising choices, up to the first that covers `size`."""
    found = []
    for choice in choices:
        found.append(choice)
        if choice >= size:
            break
    return found


def balanced(size: Any, most: Any) -> Any:
    """The smallest part that cuts `size` into as few parts as `most` does."""
    return np.ceil(size / np.ceil(size / most))


def kind_of(*digits: Many) -> Many:
    """One number for each combination of digits below 256."""
    kind: Many = 256.0 ** np.arange(len(digits)) @ np.array(digits)
    return kind


POWERS = tuple(2**bit for bit in range(11))
# The tiles that a patch may have along the batch and the three axes, as (4, count).
SHAPES = 2.0 ** np.argwhere(np.indices([len(POWERS)] * 4).sum(0) < len(POWERS)).T
