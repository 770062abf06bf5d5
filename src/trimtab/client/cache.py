"""Bounded caches that need no lock, so that neither a thread nor a fork can leave one stuck."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def remember(cache: dict[K, V], key: K, value: V, limit: int) -> V:
    # Starting afresh costs one rebuild of each hot entry per `limit` misses, and nothing on a hit.
    if len(cache) >= limit:
        cache.clear()
    return cache.setdefault(key, value)
