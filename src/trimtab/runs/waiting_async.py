"""`Waiter` for asyncio. It stands apart so that sync programs never import asyncio."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from trimtab.client.steps import Attempt, Setup
from trimtab.core.errors import StoreError
from trimtab.core.response import Response
from trimtab.core.spans import Span
from trimtab.runs.jobs import Job
from trimtab.runs.stores.protocol import Commit, Store
from trimtab.runs.threads import in_thread
from trimtab.runs.waiting import POLL_SECONDS, Show, Waiter
from trimtab.transport.loops import Alarm

if TYPE_CHECKING:
    from trimtab.runs.definition import Definition

T = TypeVar("T")


class Awaiting:
    def __init__(self, events: asyncio.Queue[Any] | None = None) -> None:
        self.loop = asyncio.get_running_loop()
        self.streaming = events is not None
        self.detached = False
        self._events = events
        self._asking: asyncio.Timeout | None = None
        self._cancelled: Callable[[], bool] | None = None
        self._alarm = Alarm(self.loop, self._ring)
        self._thread = threading.get_ident()
        self._ended: deque[Job] = deque()
        self._woken: asyncio.Future[None] | None = None

    async def call(self, store: Store, work: Callable[[], T]) -> T:
        # Shielded, so that a second cancellation cannot stop the clean-up after a first.
        return await asyncio.shield(self.loop.run_in_executor(None, work)) if store.blocking else work()

    async def claim(self, store: Store, run_id: str, work: Callable[[], int | None]) -> int | None:
        if not store.blocking:
            return work()
        claiming = self.loop.run_in_executor(None, work)

        def give_back(claimed: asyncio.Future[int | None]) -> None:
            if not claimed.cancelled() and not claimed.exception() and (epoch := claimed.result()):
                in_thread(lambda: store.release(run_id, epoch))

        try:
            return await asyncio.shield(claiming)
        except asyncio.CancelledError:
            claiming.add_done_callback(give_back)
            raise

    async def append(self, store: Store, commit: Commit) -> bool:
        return await store.aappend(commit)

    async def setup(self, agent: Definition, models: Sequence[str]) -> Setup:
        return await agent.client.asetup(models, agent.settings, agent.schemas, agent.answer_schema)

    async def ask(
        self, attempt: Attempt, timeout: float, span: Span | None, show: Show, cancelled: Callable[[], bool]
    ) -> Response[Any] | None:
        if self.detached:
            return None
        scope = self._asking = asyncio.timeout(None)

        self._cancelled = cancelled
        self._alarm.ring_by(monotonic() + POLL_SECONDS)
        try:
            async with scope:
                if not self.streaming:
                    return await attempt.asend(timeout, span)
                reply = await attempt.aopen(timeout, span)
                try:
                    while (events := await reply.read()) is not None:
                        await show(events)
                    return reply.response
                finally:
                    await reply.close()
        except TimeoutError:
            if scope.expired():
                return None
            raise
        finally:
            self._asking = self._cancelled = None

    def _ring(self) -> None:
        self._wake()
        if self._cancelled is not None:
            self.loop.run_in_executor(None, self._cancelled).add_done_callback(self._looked)

    def _looked(self, cancelled: asyncio.Future[bool]) -> None:
        # A store that cannot be read just now will say so at the next commit.
        with contextlib.suppress(StoreError):
            if cancelled.result():
                return self._hang_up()
        self._alarm.ring_by(monotonic() + POLL_SECONDS)

    def _hang_up(self) -> None:
        if self._asking is not None and not self._asking.expired():
            self._asking.reschedule(0)

    def detach(self) -> None:
        self.detached = True
        self._hang_up()
        self._wake()
        while self._events is not None and not self._events.empty():
            self._events.get_nowait()

    async def resolve(self, awaitable: Awaitable[T]) -> T:
        return await awaitable

    async def emit(self, event: Any) -> None:
        if self._events is not None and not self.detached:
            await self._events.put(event)

    def report(self, job: Job) -> None:
        self._ended.append(job)
        if threading.get_ident() == self._thread:
            return self._wake()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    async def next_job(self, timeout: float) -> Job | None:
        if not self._ended:
            self._woken = self.loop.create_future()
            self._alarm.ring_by(monotonic() + timeout)
            await self._woken
        return self._ended.popleft() if self._ended else None

    def spawn(self, job: Job, work: Callable[[Waiter], Coroutine[Any, Any, object]]) -> None:
        job.run_here(lambda: work(Awaiting()), self.loop)
