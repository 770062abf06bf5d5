"""Where tools run: reused daemon threads, and one event loop for the async tools of sync runs.

`ThreadPoolExecutor` will not do: it joins its threads at exit, so one hung tool would hang the process.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_IDLE_SECONDS = 30
_Inbox = SimpleQueue[Callable[[], Callable[[], object] | None]]


class _Threads:
    def __init__(self) -> None:
        self.idle: list[_Inbox] = []
        self.loops: dict[str, AbstractEventLoop] = {}
        self.lock = threading.Lock()


_threads = _Threads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.__init__)  # type: ignore[misc]


def in_thread(work: Callable[[], Callable[[], object] | None]) -> None:
    """`work` may return a report, which is made once its thread is free to be given more."""
    try:
        inbox = _threads.idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="trimtab-tool", daemon=True).start()
    inbox.put(work)


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            report = inbox.get(timeout=_IDLE_SECONDS)()
        except Empty:
            try:
                return _threads.idle.remove(inbox)
            except ValueError:
                continue  # Taken just now: work is on its way.
        _threads.idle.append(inbox)
        if report is not None:
            report()
        del report


def background_loop(name: str = "tools") -> AbstractEventLoop:
    """One loop of each name for the process, since a client that async tools share is bound to its first."""
    import asyncio

    # A sync run inside an async tool blocks that tool's loop, so its own async tools need another.
    if name == "tools" and (own := threading.current_thread().name).startswith("trimtab-loop-tools"):
        name = own.removeprefix("trimtab-loop-") + "+"
    with _threads.lock:
        if name not in _threads.loops:
            loop = _threads.loops[name] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name=f"trimtab-loop-{name}", daemon=True).start()
        return _threads.loops[name]
