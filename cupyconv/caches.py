"""What the package remembers about problems: each cache is bounded, and one call empties all."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_caches: list[functools._lru_cache_wrapper[Any]] = []


def cached(most: int, typed: bool = False) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`functools.lru_cache`, which `clear` reaches."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        cache = functools.lru_cache(most, typed)(function)
        _caches.append(cache)
        return cache

    return decorate


def clear() -> None:
    for cache in _caches:
        cache.cache_clear()
