"""`map`: one run for each of many prompts, so that a rerun does only what is left."""

from __future__ import annotations

import contextvars
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

from msgspec import Struct

from trimtab.client.options import warn
from trimtab.core.errors import ConfigurationError, ContextOverflowError, ModelError, RunConflictError
from trimtab.core.messages import Message, Prompt
from trimtab.core.response import plus
from trimtab.runs.definition import Definition
from trimtab.runs.driver import Driver, Scope
from trimtab.runs.opening import Opening, check_id, opening, when_free
from trimtab.runs.pace import Pace
from trimtab.runs.run import Run, load
from trimtab.runs.stores.protocol import Store
from trimtab.runs.waiting import Blocking, Waiter, finish

Prompts = Iterable[Prompt] | Mapping[Any, Prompt]
MAX_CONCURRENCY = 2000
_CHUNK = 1000
_SAME_FAILURES = 20
_NO_ITEM_CAN_PASS = {"API_KEY_INVALID", "model_not_found", "not_found_error", "NOT_FOUND"}


class MapProgress(Struct, frozen=True):
    total: int
    done: int = 0
    """Runs that have stopped, with those that an earlier map finished."""
    without_answer: int = 0
    cost: Decimal | None = Decimal(0)


def keyed(id: str, prompts: Prompts) -> dict[str, Prompt]:
    if isinstance(prompts, str | Message) or not isinstance(prompts, Iterable):
        raise ConfigurationError("map takes a list of prompts, or a mapping of keys to prompts, not this.")
    items: dict[str, Prompt] = {}
    for key, prompt in prompts.items() if isinstance(prompts, Mapping) else enumerate(prompts):
        run_id = check_id(f"{id}/{key}")
        if run_id in items or type(key).__repr__ is object.__repr__:
            raise ConfigurationError(
                f"The key {key!r} gives no run id of its own. Use distinct strings or numbers."
            )
        items[run_id] = prompt
    return items


def chunks(
    agent: Definition, store: Store, items: dict[str, Prompt]
) -> Iterator[list[tuple[Opening, str | None]]]:
    """Each item with its outcome or status, or None if it is not stored. Refuses changed inputs."""
    ids = list(items)
    for at in range(0, len(ids), _CHUNK):
        stored = store.infos(ids[at : at + _CHUNK])
        chunk: list[tuple[Opening, str | None]] = []
        for id in ids[at : at + _CHUNK]:
            new = opening(agent, id, items[id])
            if (info := stored.get(id)) is not None:
                new.check(agent, info)
            chunk.append((new, (info.outcome or info.status) if info else None))
        yield chunk


def dooms_all(error: ModelError, *, long_streak: bool, any_completed: bool) -> bool:
    """Whether a failure would hit the other items too."""
    if isinstance(error, ContextOverflowError):
        return False
    out_of_credit = error.status == 429 and not error.retryable
    if error.status in (401, 402) or out_of_credit or error.provider_code in _NO_ITEM_CAN_PASS:
        return True
    return long_streak and (error.retryable or not any_completed)


class Batch:
    def __init__(
        self,
        agent: Definition,
        store: Store,
        items: dict[str, Prompt],
        context: Any,
        concurrency: int,
    ) -> None:
        if type(concurrency) is not int or not 0 < concurrency <= MAX_CONCURRENCY:
            raise ConfigurationError(
                f"concurrency={concurrency!r} is not valid. Pass 1 to {MAX_CONCURRENCY}."
            )
        self._agent, self._items, self._concurrency = agent, items, concurrency
        self._stop = threading.Event()
        self._drivers: set[Driver] = set()
        self._scope = Scope(store, context, self._stop, Pace(), self._drivers)
        self._todo: deque[tuple[str, str | None]] = deque()
        self._failed_before: deque[tuple[str, str | None]] = deque()
        self._runs: dict[str, Run[Any]] = {}
        self._lock = threading.Lock()
        self._progress = MapProgress(len(items))
        self._report: Callable[[MapProgress], object] = lambda progress: None
        self._error: BaseException | None = None
        self._any_completed = False
        self._streak: tuple[object, int] = (None, 0)

    def _plan(self) -> None:
        store = self._scope.store
        for chunk in chunks(self._agent, store, self._items):
            for new, standing in chunk:
                if standing == "failed":
                    self._failed_before.append((new.run.id, standing))
                elif standing in (None, "working", "unattended", "suspended"):
                    self._todo.append((new.run.id, standing))
                else:
                    self._done(load(store, new.run.id, self._agent.answer), standing)

    def _take(self) -> tuple[str, str | None] | None:
        with self._lock:
            if not self._todo:
                return self._failed_before.popleft() if self._failed_before else None
            # Bad items come in clumps, so look at the far end before blaming them all.
            return self._todo.pop() if self._streak[1] >= _SAME_FAILURES // 2 else self._todo.popleft()

    async def _work(self, waiter: Callable[[], Waiter]) -> None:
        try:
            while not self._stop.is_set() and (item := self._take()):
                if (run := await self._drive(*item, waiter())) is not None:
                    self._done(run, item[1])
        except BaseException as error:
            self._fail(error)

    async def _drive(self, id: str, standing: str | None, waiter: Waiter) -> Run[Any] | None:
        agent, store = self._agent, self._scope.store
        new = opening(agent, id, self._items[id])
        try:
            return await when_free(agent, new, self._scope, waiter, known_new=standing is None, reopen=True)
        except RunConflictError as error:
            if standing is None:
                raise
            warn("%s", error)  # Its input was checked, so it is an open call that no longer fits.
            return await waiter.call(store, lambda: load(store, id, agent.answer))

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._stop.set()

    def _done(self, run: Run[Any], standing: str | None) -> None:
        error = run.error if run.outcome == "failed" else None
        with self._lock:
            self._runs[run.id] = run.slim()
            completed, before = run.outcome == "completed", self._progress
            self._any_completed |= completed
            like = (error.kind, error.status) if isinstance(error, ModelError) else None
            if like is None or standing != "failed":  # An item that fails again says nothing of the others.
                self._streak = (
                    like,
                    (like is not None) + (self._streak[1] if like == self._streak[0] else 0),
                )
            long_streak = bool(self._todo) and self._streak[1] >= _SAME_FAILURES + self._concurrency
            if isinstance(error, ModelError):
                if dooms_all(error, long_streak=long_streak, any_completed=self._any_completed):
                    error.add_note(
                        "This would hit every item, so the map stopped. Run it again to do the rest."
                    )
                    self._fail(error)
            self._progress = MapProgress(
                before.total,
                before.done + 1,
                before.without_answer + (not completed),
                plus(before.cost, run.cost),
            )
            self._report(self._progress)

    def _results(self) -> list[Run[Any]]:
        if self._error is not None:
            raise self._error
        return [self._runs[id] for id in self._items]

    @contextmanager
    def _showing(self, progress: bool | Callable[[MapProgress], object] | None) -> Iterator[None]:
        if callable(progress):
            self._report = progress
        if progress is True or (progress is None and sys.stderr is not None and sys.stderr.isatty()):
            from trimtab.runs.progress_bar import progress_bar

            with progress_bar(self._progress) as self._report:
                yield
        else:
            yield

    def run(self, progress: bool | Callable[[MapProgress], object] | None) -> list[Run[Any]]:
        with self._showing(progress):
            self._plan()
            threads = [
                threading.Thread(
                    target=contextvars.copy_context().run,
                    args=(lambda: finish(self._work(Blocking)),),
                    name="trimtab-map",
                    daemon=True,
                )
                for _ in range(min(self._concurrency, len(self._todo) + len(self._failed_before)))
            ]
            try:
                for thread in threads:
                    thread.start()
                for thread in threads:
                    thread.join()
            except KeyboardInterrupt:
                # Let running tools end, so that none becomes uncertain. A second Ctrl-C leaves at once.
                self._stop.set()
                while not all(driver.asking for driver in list(self._drivers)):
                    time.sleep(0.02)
                self._report = lambda progress: None
                raise
        return self._results()

    async def arun(self, progress: bool | Callable[[MapProgress], object] | None) -> list[Run[Any]]:
        import asyncio

        from trimtab.runs.waiting_async import Awaiting

        with self._showing(progress):
            await asyncio.to_thread(self._plan)
            async with asyncio.TaskGroup() as group:
                for _ in range(min(self._concurrency, len(self._todo) + len(self._failed_before))):
                    group.create_task(self._work(Awaiting))
        return self._results()
