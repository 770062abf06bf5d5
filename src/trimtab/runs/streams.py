"""A run that is driven by iterating over its events."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from inspect import CORO_CLOSED, getcoroutinestate
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from trimtab.core.errors import RunError
from trimtab.runs.driver.sync import Blocking, Waiter
from trimtab.runs.events import RunEvent, RunStopped
from trimtab.runs.run import Run

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
_BUFFERED_EVENTS = 256
_DRIVING: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.


class _RunStream(Generic[T]):
    def __init__(
        self, id: str, work: Callable[[Waiter], Coroutine[Any, Any, Run[T]]], load: Callable[[str], Run[T]]
    ) -> None:
        self.id = id
        self._work = work
        self._load = load
        self._run: Run[T] | None = None
        self._closed = False

    @property
    def run(self) -> Run[T]:
        """The run as the stream left it. One that was left early is unattended, and can be resumed."""
        if self._run is None and not self._closed:
            raise RunError(f"Run {self.id!r} is still streaming. Read its events first.", run_id=self.id)
        return self._run or self._load(self.id)

    def _stopped(self, run: Run[T]) -> RunStopped:
        self._run, self._closed = run, True
        return RunStopped(run.id, run.status, run.outcome)


class RunStream(_RunStream[T]):
    """A run's events. Iterating drives the run, so use it in a `with` block."""

    _driver: Coroutine[Any, Any, Run[T]] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> RunEvent:
        if self._closed:
            raise StopIteration
        if self._driver is None:
            self._waiter = Blocking(streaming=True)
            self._driver = self._work(self._waiter)
        try:
            event: RunEvent = self._driver.send(None)
        except StopIteration as stop:
            return self._stopped(stop.value)
        except BaseException:
            if self._waiter.detached and getcoroutinestate(self._driver) != CORO_CLOSED:
                raise StopIteration from None  # It is being closed, and another thread is inside the driver.
            self._closed = True
            raise
        return event

    def close(self) -> None:
        """Drop the model call, and wait for running tools, so that none becomes uncertain."""
        if self._driver is not None and not self._closed:
            self._waiter.detached = True
            if next(self, None) is None:
                return  # Another thread is reading, and its loop will end.
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is KeyboardInterrupt and self._driver is not None:
            self._closed = True
            self._driver.close()
        self.close()


class AsyncRunStream(_RunStream[T]):
    """`RunStream`, for asyncio. Use it in an `async with` block."""

    _task: asyncio.Task[None] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RunEvent:
        if self._closed:
            raise StopAsyncIteration
        if self._task is None:
            self._begin()
        try:
            item = await self._events.get()
            if isinstance(item, BaseException):
                raise item
        except BaseException:
            self._closed = True
            self._waiter.detach()
            raise
        return self._stopped(item) if isinstance(item, Run) else item

    def _begin(self) -> None:
        import asyncio
        import weakref

        from trimtab.runs.driver.aio import Awaiting

        self._events: asyncio.Queue[RunEvent | Run[T] | BaseException] = asyncio.Queue(_BUFFERED_EVENTS)
        work, waiter = self._work, Awaiting(self._events)

        async def drive() -> None:
            try:
                await waiter.emit(await work(waiter))
            except asyncio.CancelledError:
                raise
            except BaseException as error:
                await waiter.emit(error)

        self._waiter, self._task = waiter, asyncio.create_task(drive())
        _DRIVING.add(self._task)
        self._task.add_done_callback(_DRIVING.discard)
        # A stream that is dropped unread must not hold its run for ever.
        loop = waiter.loop
        weakref.finalize(self, lambda: loop.is_closed() or loop.call_soon_threadsafe(waiter.detach))

    async def aclose(self) -> None:
        """Drop the model call, and wait for running tools, so that none becomes uncertain."""
        import asyncio

        self._closed = True
        if self._task is not None and not self._task.done():
            self._waiter.detach()
            self._events.put_nowait(StopAsyncIteration())  # Another task may be waiting for an event.
            await asyncio.wait([self._task])

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
