"""The few lines that wait, once for threads and once for asyncio.

The driver is written once, as a coroutine. Given `Blocking`, it never suspends except to hand over a stream
event, so `finish` can run it with no event loop.
"""

from __future__ import annotations

import time
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from trimtab.client.steps import Attempt, Setup
from trimtab.core.events import StreamEvent
from trimtab.core.response import Response
from trimtab.core.spans import Span
from trimtab.runs.jobs import Job
from trimtab.runs.stores.protocol import Commit, Store
from trimtab.runs.threads import background_loop

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from trimtab.runs.definition import Definition

T = TypeVar("T")
Show = Callable[[Sequence[StreamEvent]], Awaitable[None]]
POLL_SECONDS = 0.5
"""How long a waiting driver may go without looking for decisions made elsewhere."""


class Waiter(Protocol):
    """One serves one driver."""

    streaming: bool
    detached: bool
    """The stream's reader has left: the model call is dropped, and the driver drains."""

    @property
    def loop(self) -> AbstractEventLoop | None: ...

    async def call(self, store: Store, work: Callable[[], T]) -> T: ...

    async def claim(self, store: Store, run_id: str, work: Callable[[], int | None]) -> int | None:
        """Like `call`, but a claim that comes after the caller has gone is given back."""

    async def append(self, store: Store, commit: Commit) -> bool: ...
    async def setup(self, agent: Definition, models: Sequence[str]) -> Setup: ...

    async def ask(
        self, attempt: Attempt, timeout: float, span: Span | None, show: Show, cancelled: Callable[[], bool]
    ) -> Response[Any] | None:
        """None if the call was given up because `cancelled`, which may block, said so."""

    async def resolve(self, awaitable: Awaitable[T]) -> T: ...
    async def emit(self, event: Any) -> None: ...
    def report(self, job: Job) -> None: ...

    async def next_job(self, timeout: float) -> Job | None:
        """The next to have been reported. None after `timeout`, or sooner."""

    def spawn(self, job: Job, work: Callable[[Waiter], Coroutine[Any, Any, object]]) -> None:
        """Start another driver."""


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    raise AssertionError("a blocking driver suspended")


@types.coroutine
def _hand_over(event: object) -> Generator[object, None, None]:
    yield event


class Blocking:
    loop = None
    detached = False

    def __init__(self, streaming: bool = False) -> None:
        self.streaming = streaming
        self._ended: SimpleQueue[Job] = SimpleQueue()

    async def call(self, store: Store, work: Callable[[], T]) -> T:
        return work()

    async def claim(self, store: Store, run_id: str, work: Callable[[], int | None]) -> int | None:
        return work()

    async def append(self, store: Store, commit: Commit) -> bool:
        return store.append(commit)

    async def setup(self, agent: Definition, models: Sequence[str]) -> Setup:
        return agent.client.setup(models, agent.settings, agent.schemas, agent.answer_schema)

    async def ask(
        self, attempt: Attempt, timeout: float, span: Span | None, show: Show, cancelled: Callable[[], bool]
    ) -> Response[Any] | None:
        if not self.streaming:
            return attempt.send(timeout, span)
        reply = attempt.open(timeout, span)
        try:
            look_at = time.monotonic() + POLL_SECONDS
            while (events := reply.read()) is not None:
                await show(events)
                if self.detached:
                    return None
                if time.monotonic() > look_at:
                    if cancelled():
                        return None
                    look_at = time.monotonic() + POLL_SECONDS
            return reply.response
        finally:
            reply.close()

    async def resolve(self, awaitable: Awaitable[T]) -> T:
        import asyncio

        async def wait() -> T:
            return await awaitable

        return asyncio.run_coroutine_threadsafe(wait(), background_loop()).result()

    async def emit(self, event: Any) -> None:
        if not self.detached:
            await _hand_over(event)

    def report(self, job: Job) -> None:
        self._ended.put(job)

    async def next_job(self, timeout: float) -> Job | None:
        try:
            return self._ended.get(timeout=timeout)
        except Empty:
            return None

    def spawn(self, job: Job, work: Callable[[Waiter], Coroutine[Any, Any, object]]) -> None:
        job.run_in_thread(lambda: finish(work(Blocking())), None)
