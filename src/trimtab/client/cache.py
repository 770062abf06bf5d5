"""Bounded caches that need no lock, so that neither a thread nor a fork can leave one stuck."""

from collections.abc import Callable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

NO_KEY = (TypeError, ValueError, OverflowError, RecursionError)
"""What is raised for a value that cannot be part of a key. Such a value works, uncached."""


def remember(cache: dict[K, V], key: K, value: V, limit: int) -> V:
    # Starting afresh costs one rebuild of each hot entry per `limit` misses, and nothing on a hit.
    if len(cache) >= limit:
        cache.clear()
    return cache.setdefault(key, value)


def memoized(cache: dict[K, V], make_key: Callable[[], K], build: Callable[[], V], limit: int) -> V:
    try:
        value = cache.get(key := make_key())
    except NO_KEY:
        return build()
    return remember(cache, key, build(), limit) if value is None else value
