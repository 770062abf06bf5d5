"""Group commit: writes that arrive while one is under way share the next transaction."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from trimtab.core.errors import StoreError
from trimtab.core.process import watch_forks

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

J = TypeVar("J")
BATCH_LIMIT = 500
IDLE_SECONDS = 1.0


class Batcher(Generic[J]):
    """Passes jobs to `write`, which stores them in one transaction and returns each one's result or error.

    A caller that finds no write under way writes its own job on its own thread. It never writes another's,
    so Ctrl-C fails only its own. Other callers queue for a writer thread, which ends when it is idle.
    """

    def __init__(self, write: Callable[[list[J]], Sequence[Any]]) -> None:
        self._write = write
        self.forked()
        watch_forks(self)

    def forked(self) -> None:
        self._waiting: deque[tuple[J, queue.SimpleQueue[Any] | Future[Any]]] = deque()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._writing = threading.Lock()
        self._writer: int | None = None
        self._starting = threading.Lock()
        self._running = False
        self._made_for = threading.get_ident

    def _follow_gevent(self) -> None:
        """Make the locks and queue anew once gevent has patched `threading`. See `LateLock`."""
        if self._made_for is not threading.get_ident:
            self.forked()

    def run(self, job: J) -> Any:
        """Write a job, and return its result or raise its error."""
        self._follow_gevent()
        if not self._waiting and not self._writing.locked():
            with self._writing:
                result = self._results([job])[0]
        elif self._writing.locked() and self._writer == threading.get_ident():
            raise reentered()
        else:
            reply: queue.SimpleQueue[Any] = queue.SimpleQueue()
            self._queue(job, reply)
            result = reply.get()
        if isinstance(result, Exception):
            raise result
        return result

    async def arun(self, job: J) -> Any:
        """Like `run`, but always on the writer thread."""
        import asyncio

        # Let the loop's other ready tasks reach their writes too. The writer would otherwise start on the
        # first few, and a busy loop would pay for ten times as many commits.
        await asyncio.sleep(0)
        self._follow_gevent()
        reply = asyncio.get_running_loop().create_future()
        self._queue(job, reply)
        result = await reply
        if isinstance(result, Exception):
            raise result
        return result

    def _results(self, jobs: list[J]) -> Sequence[Any]:
        try:
            self._writer = threading.get_ident()
            return self._write(jobs)
        finally:
            self._writer = None

    def _queue(self, job: J, reply: queue.SimpleQueue[Any] | Future[Any]) -> None:
        with self._starting:
            if not self._running:
                threading.Thread(target=self._serve, name="trimtab-store", daemon=True).start()
                self._running = True
            self._waiting.append((job, reply))
        self._bell.put(None)

    def _serve(self) -> None:
        while True:
            try:
                self._bell.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                with self._starting:
                    if not self._waiting:
                        self._running = False
                        return
            while self._waiting:
                self._write_waiting()

    def _write_waiting(self) -> None:
        with self._writing:
            batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), BATCH_LIMIT))]
            try:
                results = self._results([job for job, _ in batch])
            except Exception as error:
                results = [error] * len(batch)
        loops: dict[AbstractEventLoop, list[tuple[Future[Any], Any]]] = {}
        for (_, reply), result in zip(batch, results, strict=True):
            if isinstance(reply, queue.SimpleQueue):
                reply.put(result)
            else:
                loops.setdefault(reply.get_loop(), []).append((reply, result))
        for loop, replies in loops.items():
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(_resolve, replies)


def _resolve(replies: list[tuple[Future[Any], Any]]) -> None:
    for reply, result in replies:
        if not reply.cancelled():
            reply.set_result(result)


def reentered() -> StoreError:
    return StoreError(
        "The store was called from a signal handler or finalizer that interrupted another call to it, "
        "and would have waited for ever. Make the call from a thread of its own."
    )
