"""One attempt of one call, running beside its driver."""

from __future__ import annotations

import contextvars
import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

from trimtab.core.errors import ToolError
from trimtab.core.spans import Span
from trimtab.runs.threads import background_loop, in_thread

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Task

_TASKS: set[Task[None]] = set()  # A loop holds its tasks only weakly.
_CANCEL_SECONDS = 1.0


class Job:
    """Ends with a `value` (a `ToolError` is one) or an `error`, and reports that once."""

    value: object = None
    error: BaseException | None = None
    timed_out = False
    _done = False
    _abandoned = False
    _cancel: Callable[[], object] | None = None

    def __init__(
        self, call_id: str, timeout: float | None, span: Span | None, report: Callable[[Job], object]
    ) -> None:
        self.call_id = call_id
        self.timeout = timeout
        self.deadline = None if timeout is None else time.monotonic() + timeout
        """When its driver stops waiting for it."""
        self._span = span
        self._report = report
        self._lock = threading.Lock()

    def run_in_thread(self, body: Callable[[], object], loop: AbstractEventLoop | None) -> None:
        in_thread(partial(contextvars.copy_context().run, self._call, body, loop))

    def run_in_loop(self, body: Callable[[], Awaitable[object]], loop: AbstractEventLoop | None) -> None:
        loop = loop or background_loop()
        left = None
        if self.deadline is not None:
            # A task is cancelled at its timeout, and gets a moment to unwind.
            left = self.deadline - time.monotonic()
            self.deadline += _CANCEL_SECONDS

        def ended(task: Task[None]) -> None:
            _TASKS.discard(task)
            if task.cancelled():  # Before its first step.
                self.error = InterruptedError()
            self._end()

        def start() -> None:
            task = loop.create_task(self._await(body, left))
            _TASKS.add(task)
            task.add_done_callback(ended)
            self._cancel = partial(loop.call_soon_threadsafe, task.cancel)
            if self._abandoned:
                task.cancel()

        loop.call_soon_threadsafe(start)

    def _call(self, body: Callable[[], object], loop: AbstractEventLoop | None) -> Callable[[], None] | None:
        try:
            with self._span.current() if self._span else nullcontext():
                value = body()
            if type(value) is not str and inspect.isawaitable(value):  # An async function behind a wrapper.
                self.run_in_loop(lambda: value, loop)
                return None
            self.value = value
        except ToolError as failure:
            self.value = failure
        except BaseException as error:
            self.error = error
        return self._end

    async def _await(self, body: Callable[[], Awaitable[object]], seconds: float | None) -> None:
        import asyncio

        scope = asyncio.timeout(seconds)
        try:
            async with scope:
                with self._span.current() if self._span else nullcontext():
                    self.value = await body()
        except ToolError as failure:
            self.value = failure
        except BaseException as error:
            self.error, self.timed_out = error, scope.expired()

    def _end(self) -> None:
        if self._span is not None:
            failure = self.value if isinstance(self.value, ToolError) else self.error
            self._span.end(
                self.value if isinstance(self.value, str) else None,
                type(failure).__name__ if failure else None,
            )
        with self._lock:
            self._done = True
            report = self._report
        report(self)

    @property
    def done(self) -> bool:
        return self._done

    def abandon(self, late: Callable[[Job], None]) -> None:
        """Cancel a task. A thread cannot be stopped. Either way `late` hears how it ends, off the loop."""

        def report(job: Job) -> None:
            in_thread(lambda: late(job))

        with self._lock:
            self._abandoned, self._report, done = True, report, self._done
        if done:
            report(self)
        elif self._cancel is not None:
            self._cancel()
