"""What the whole process shares: forks, threads, background event loops, files and the logger.

Threads, locks and queues are looked up when first used and not on import, so that gevent can patch them late.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol, TypeVar
from weakref import WeakSet

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future
    from queue import SimpleQueue

T = TypeVar("T")
Work = Callable[[], Callable[[], object] | None]
"""It may return a report to make, which is called once its thread is free for more work."""

_IDLE_SECONDS = 30
_idle: list[SimpleQueue[Work]] = []
_loops: dict[str, AbstractEventLoop] = {}


def on_fork(**when: Callable[[], object]) -> None:
    """`os.register_at_fork`, on systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**when)


class Forkable(Protocol):
    """An object with state that a forked child must discard, such as its parent's claims."""

    def forked(self) -> None: ...


_watched: WeakSet[Forkable] = WeakSet()
watch_forks = _watched.add
"""Have the object's `forked` called in every child, for as long as the object lives."""


def _in_child() -> None:
    _idle.clear()  # A forked child has none of its parent's threads.
    _loops.clear()
    for item in list(_watched):
        item.forked()


on_fork(after_in_child=_in_child)


class LateLock:
    """A lock that is made on first use, and again once gevent has patched `threading`. Use `with lock():`.

    A lock from before the patch blocks every greenlet while it waits, including the one that holds it.
    """

    def __init__(self) -> None:
        self._made: dict[object, threading.Lock] = {}

    def __call__(self) -> threading.Lock:
        kind = threading.get_ident  # The function itself, which the patch replaces.
        return self._made.get(kind) or self._made.setdefault(kind, threading.Lock())


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, with no event loop. This lets sync and async share their code."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    raise AssertionError("blocking code suspended")


def in_thread(work: Work) -> None:
    """Start `work` at once, on an idle daemon thread or a new one.

    `ThreadPoolExecutor` will not do: it joins its threads at exit, so one hung tool would hang the process.
    """
    try:
        inbox = _idle.pop()
    except IndexError:
        import queue

        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="trimtab-thread", daemon=True).start()
    inbox.put(work)


def _serve(inbox: SimpleQueue[Work]) -> None:
    from queue import Empty

    while True:
        try:
            report = inbox.get(timeout=_IDLE_SECONDS)()
        except Empty:
            try:
                return _idle.remove(inbox)
            except ValueError:
                continue  # Someone has just taken this thread, and work is on its way.
        _idle.append(inbox)
        if report is not None:
            report()
        del report


def off_loop(work: Callable[[], T]) -> Future[T]:
    """Run blocking `work` for the running event loop, on one of our threads.

    The loop's own executor is avoided, because users' tools can fill it.
    """
    import asyncio
    import contextvars

    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    future: Future[T] = loop.create_future()

    def run() -> Callable[[], None]:
        try:
            try:
                value = context.run(work)
            except StopIteration as error:  # A future refuses to hold it, and would be awaited for ever.
                raise RuntimeError("Blocking code raised StopIteration.") from error
        except BaseException as error:
            return lambda error=error: deliver(future.set_exception, error)  # type: ignore[misc]
        return lambda: deliver(future.set_result, value)

    def deliver(settle: Callable[[Any], None], outcome: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(lambda: None if future.done() else settle(outcome))

    in_thread(run)
    return future


def background_loop(name: str, kind: Callable[[], AbstractEventLoop] | None = None) -> AbstractEventLoop:
    """The process's one event loop of this name, running on a thread of its own."""
    import asyncio

    # Sync code that was called from this very loop blocks it, and so needs another.
    if (own := threading.current_thread().name.removeprefix("trimtab-loop-")).rstrip("+") == name:
        name = own + "+"
    if (loop := _loops.get(name)) is None:
        new = (kind or asyncio.new_event_loop)()
        if (loop := _loops.setdefault(name, new)) is not new:
            new.close()
            return loop
        try:
            forever = partial(run_until, loop, loop.create_future())
            threading.Thread(target=forever, name=f"trimtab-loop-{name}", daemon=True).start()
        except BaseException:
            del _loops[name]
            raise
    return loop


def run_until(loop: AbstractEventLoop, done: Future[T]) -> T:
    """Run a loop that many runs share, until `done` is.

    asyncio stops a loop when any task raises SystemExit, as argparse does. Here only that task fails.
    """
    while not done.done():
        try:
            loop.run_until_complete(done)
        except SystemExit:
            pass
        except KeyboardInterrupt:
            if threading.current_thread() is threading.main_thread():
                raise
    return done.result()


@contextmanager
def replacing(path: str, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole, so that no reader sees half of it."""
    draft = os.path.join(os.path.dirname(path), f".trimtab-{os.urandom(6).hex()}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def warn(message: str, *values: object, error: BaseException | None = None) -> None:
    """Log to the `trimtab` logger: a warning, or with `error` an error and its traceback."""
    import logging

    logging.getLogger("trimtab").log(
        logging.ERROR if error else logging.WARNING, message, *values, exc_info=error
    )
