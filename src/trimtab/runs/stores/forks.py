"""A forked child has none of its parent's threads, and must not act on its parent's claims."""

import os
from typing import Protocol
from weakref import WeakSet


class Forkable(Protocol):
    def forked(self) -> None: ...


_watched: WeakSet[Forkable] = WeakSet()
watch = _watched.add
"""Have the object's `forked` called in every child, for as long as the object lives."""


def _in_child() -> None:
    for item in list(_watched):
        item.forked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
