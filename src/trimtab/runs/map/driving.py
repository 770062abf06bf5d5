"""Driving the runs of a map, many at once, until all have stopped or the map must."""

from __future__ import annotations

import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from trimtab.core.errors import ConfigurationError, RunConflictError
from trimtab.core.model_errors import ContextOverflowError, ModelError
from trimtab.core.process import finish, off_loop, warn
from trimtab.runs.definition import Definition
from trimtab.runs.driver.driver import awaiting, drive_when_free
from trimtab.runs.driver.env import Env
from trimtab.runs.driver.gathering import Gathering
from trimtab.runs.driver.pace import Pace
from trimtab.runs.driver.sync import Blocking, Waiter
from trimtab.runs.journal import Snapshot
from trimtab.runs.machine import log
from trimtab.runs.machine.phases import FREE
from trimtab.runs.map.batches import Courier
from trimtab.runs.map.items import CHUNK, Items, is_in_batch, stored_runs
from trimtab.runs.map.money import Cap, check_batchable
from trimtab.runs.map.progress import MapProgress, Progress, Tally
from trimtab.runs.map.results import Runs, Unasked
from trimtab.runs.run import Run

MAX_CONCURRENCY = 2000
_SAME_FAILURES = 20
_LOT_BYTES = 16 << 20


class _Left(Struct, frozen=True, gc=False):
    """An item that is still to be driven."""

    id: str
    stored: str | None
    """Its outcome or status, or None if it is new."""
    paid: Decimal | None
    """What it has cost before."""
    tokens: int
    """A guess at its input, if there is a cap."""


class Map:
    """The pace, the cap, the batches and the progress that a map's items share. It can take several lots.

    Its work is a series of stages. In each, workers drive runs; between them, it deals with batches.
    """

    def __init__(
        self,
        agent: Definition,
        env: Env,
        concurrency: int = 1,
        max_cost: Decimal | float | None = None,
        *,
        batch: bool = False,
        wait: bool = True,
        resend: bool = False,
    ) -> None:
        if type(concurrency) is not int or not 0 < concurrency <= MAX_CONCURRENCY:
            raise ConfigurationError(
                f"concurrency={concurrency!r} is not valid. Pass 1 to {MAX_CONCURRENCY}."
            )
        self.cap = None if max_cost is None else Cap(max_cost, batch)
        self._shares_cap = False
        """True if the cap is for all runs of the map's id, and not only for the given items."""
        self.tally = Tally()
        self.uncertain: str | None = None
        """One of the runs whose batch cannot be found."""
        self._agent, self._concurrency, self._waits = agent, concurrency, wait
        self._stop = threading.Event()
        self._busy: set[object] = set()
        self._gathering = Gathering(env.store, batch)
        self._env = replace(env, stop=self._stop, pace=Pace(), gathering=self._gathering, busy=self._busy)
        self._courier = Courier(agent, env, self._gathering, resend)
        self._ready: deque[_Left] = deque()
        """Items that are back from a batch. They have started, so the cap lets them finish."""
        self._todo: deque[_Left] = deque()
        self._failed_before: deque[_Left] = deque()
        self._batched: dict[str, str] = {}
        """The label of the batch that each run waits for."""
        self._later: list[Items] = []
        """What is left of each lot, once a batch has ended."""
        self._runs: dict[str, Run[Any]] = {}
        self._driving = 0
        self._lock = threading.Lock()
        self._error: BaseException | None = None
        self._streak = _Streak(_SAME_FAILURES + concurrency)

    def run(self, items: Items, progress: Progress) -> Runs[Any]:
        self._open_cap(items)
        with self.tally.showing(progress, MapProgress(len(items.keys))):
            self._on_threads(self._stages([items]))
        return self._results(items)

    async def arun(self, items: Items, progress: Progress) -> Runs[Any]:
        import asyncio

        await off_loop(lambda: self._open_cap(items))
        stages = self._stages([items])
        with self.tally.showing(progress, MapProgress(len(items.keys))):
            try:
                while (workers := await off_loop(lambda: next(stages, None))) is not None:
                    async with asyncio.TaskGroup() as group:
                        for _ in range(workers):
                            group.create_task(self._work(awaiting))
            except BaseException:
                self._stop.set()
                await off_loop(self._courier.abandon)
                raise
        return await off_loop(lambda: self._results(items))

    def submit(self, items: Items) -> Runs[Any]:
        """Hand what is left to workers."""
        self._plan(items)
        lot, size = [], 0
        for each in self._todo:
            if each.stored in (None, "unattended"):
                new = items.opening(self._agent, each.id).redacted(self._agent, None)
                lot.append(new.as_submitted(in_bulk=True))
                size += len(lot[-1][1][0])
            if lot and (len(lot) == CHUNK or size >= _LOT_BYTES or each is self._todo[-1]):
                self._env.store.submit(lot)
                lot, size = [], 0
        runs = [self._runs.get(id) or self._load(id) for id in items.keys]
        return Runs(items.keys, runs, self._agent.answer)

    def drive(self, lots: Iterable[Items]) -> None:
        """Take lots of items as far as they go, and keep none of their runs."""
        self._on_threads(self._stages(lots, keep=False))

    def _on_threads(self, stages: Iterator[int]) -> None:
        def new_thread() -> threading.Thread:
            work = partial(contextvars.copy_context().run, lambda: finish(self._work(Blocking)))
            return threading.Thread(target=work, name="trimtab-map", daemon=True)

        try:
            for workers in stages:
                threads = [new_thread() for _ in range(workers)]
                for thread in threads:
                    thread.start()
                for thread in threads:
                    thread.join()
        except BaseException:
            # Let running tools end, so that none becomes uncertain. A second Ctrl-C leaves at once.
            self._stop.set()
            self.tally.hide()
            while self._busy:
                time.sleep(0.02)
            self._courier.abandon()
            raise

    def _stages(self, lots: Iterable[Items], keep: bool = True) -> Iterator[int]:
        """The map's work, stage by stage. It yields how many workers to run, and goes on once they have.

        It takes each lot as far as it goes, then waits for a batch to end, and goes round with what is left.
        """
        done_before = -1
        while True:
            for lot in lots:
                if not keep:
                    self._runs = {}
                yield from self._advance(lot)
            # With no batch to wait for, go round only if an item has ended, and so left room under the cap.
            if not self._later or not (self._waits if self._batched else self.tally.done != done_before):
                return
            done_before = self.tally.done
            self._courier.wait(set(self._batched.values()), self._stop.wait)
            lots, self._later = () if self._stop.is_set() else self._later, []

    def _advance(self, items: Items) -> Iterator[int]:
        """Take a lot as far as it goes with no wait for a batch."""
        if self._gathering.is_on:
            check_batchable(self._agent, self._env)
        for label, waiting in self._plan(items).items():
            found = self._courier.look(label, {id: place for id, (place, _) in waiting.items()})
            for id, (_, item) in waiting.items():
                if found.get(id) == "ready":
                    self._ready.append(item)
                elif id in found:
                    self.uncertain = id
                    self._done(Snapshot.load(self._env.store, id), item.stored)
            if self._ready:
                yield from self._work_off()
        yield from self._work_off()
        self._courier.send(False, self._waits)
        may_go_on = self._batched or (self.cap and not self.cap.is_reached)
        if may_go_on and (left := [id for id in items.keys if id not in self._runs]):
            self._later.append(items.only(left))

    def _work_off(self) -> Iterator[int]:
        """Drive the items that can go on, and send each batch as it fills."""
        while True:
            yield min(self._concurrency, len(self._ready) + len(self._todo) + len(self._failed_before))
            if self._error is not None:
                raise self._error
            if not self._gathering.full:
                return
            self._courier.send(True, self._waits)

    def _open_cap(self, items: Items) -> None:
        if self.cap is not None:
            earlier = stored_runs(self._env.store, self._agent.name, items.id)
            in_batches = {info.id: info.cost for info in earlier if is_in_batch(info)}
            self.cap.open(self._agent, self._env, (info.cost for info in earlier), in_batches)
            self._shares_cap = True

    def _recount(self, cap: Cap) -> None:
        """Another map of this id may be spending too."""
        groups = self._env.store.count_items(agent=self._agent.name, map=self._items.id)
        with self._lock:
            cap.recount(sum((each.cost or FREE for each in groups), FREE))

    def _load(self, id: str) -> Run[Any]:
        return Run(Snapshot.load(self._env.store, id), self._agent, slim=True)

    def _plan(self, items: Items) -> dict[str, dict[str, tuple[log.Batched, _Left]]]:
        """Sort the items by what the store holds. Returns those in batches, by label and id."""
        self._items, self._todo, self._failed_before = items, deque(), deque()
        batches: dict[str, dict[str, tuple[log.Batched, _Left]]] = {}
        for new, info, found in items.survey(self._agent, self._env):
            stored = (info.outcome or info.status) if info else None
            self._batched.pop(new.run.id, None)
            if self.cap:
                self.cap.settle(new.run.id, info.cost if info else FREE, goes_on=not (info and info.outcome))
            if found is not None and found.state.closed:
                self._done(found, stored)
                continue
            tokens = self.cap.prices.input_tokens(new.created.messages) if self.cap else 0
            left = _Left(new.run.id, stored, info.cost if info else FREE, tokens)
            if found is not None and (place := found.state.batch) is not None:
                batches.setdefault(place.label, {})[left.id] = place, left
                self._batched[left.id] = place.label
                if self.cap:
                    self.cap.hold(left.id, tokens, left.paid)
            else:
                (self._failed_before if stored == "failed" else self._todo).append(left)
        return batches

    def _take(self) -> _Left | None:
        """The next item. None if there is none, a batch must be sent first, or the cap has no room now."""
        if self._gathering.full or not (queue := self._ready or self._todo or self._failed_before):
            return None
        # Bad items come in clumps, so look at the far end before blaming them all.
        far = queue is self._todo and self._streak.length >= _SAME_FAILURES // 2
        item = queue[-1 if far else 0]
        if self.cap and queue is not self._ready and not self.cap.admit(item.id, item.tokens, item.paid):
            return None
        return queue.pop() if far else queue.popleft()

    async def _work(self, waiter: Callable[[], Waiter]) -> None:
        """One worker: drive item after item, until none is left for it."""
        item = None
        try:
            while not self._stop.is_set():
                with self._lock:
                    last, item = item, self._take()
                    self._driving += (item is not None) - (last is not None)
                if item is not None:
                    if (left := await self._drive(item, waiter())) is not None:
                        self._stopped(item, left)
                    if self._shares_cap and self.cap and self.cap.wants_recount():
                        await waiter().call(self._env.store, partial(self._recount, self.cap))
                elif self.cap and self._driving and (self._todo or self._failed_before):
                    # Items in flight hold the room that is left. However many wait, they look seldom.
                    await waiter().next_job(max(self._concurrency / 2000, 0.02))
                else:
                    break
        except BaseException as error:
            self._fail(error)

    async def _drive(self, item: _Left, waiter: Waiter) -> Snapshot | None:
        id, stored, store = item.id, item.stored, self._env.store
        new = replace(self._items.opening(self._agent, id), is_new=stored is None)
        try:
            return await drive_when_free(self._agent, new, self._env, waiter)
        except RunConflictError as error:
            if stored is None:
                raise
            warn("%s", error)  # Its input was checked, so it is an open call that no longer fits.
            return await waiter.call(store, lambda: Snapshot.load(store, id))

    def _stopped(self, item: _Left, left: Snapshot) -> None:
        """Account for an item whose driver has left: it is either done, or waits for a batch."""
        place = None if left.state.end else left.state.batch
        with self._lock:
            if self.cap:
                self.cap.settle(item.id, left.standing.cost, goes_on=place is not None)
            if place is not None:
                self._gathering.confirm(item.id, place)
                self._batched[item.id] = place.label
                if self.cap:
                    self.cap.hold(item.id, item.tokens, left.standing.cost)
                return
        self._done(left, item.stored)

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._stop.set()

    def _done(self, snapshot: Snapshot, stored: str | None) -> None:
        run: Run[Any] = Run(snapshot, self._agent, slim=True)
        with self._lock:
            self._runs[run.id] = run
            self._batched.pop(run.id, None)
            is_last = not (self._todo or self._ready)
            if error := self._streak.add(run, failed_before=stored == "failed", is_last=is_last):
                error.add_note("This would hit every item, so the map stopped. Run it again to do the rest.")
                self._fail(error)
            self.tally.add(run)

    def _results(self, items: Items) -> Runs[Any]:
        runs = self._runs | {id: self._load(id) for id in self._batched}
        if self.uncertain:
            warn("Some items have no answer. %s", runs[self.uncertain].explain())
        if self.cap and (left := [*self._todo, *self._failed_before]):
            why = (
                f"The map has spent ${self.cap.spent:.4f} of max_cost={self.cap.limit}. "
                f"To go on, run it again with id={items.id!r} and a higher max_cost."
            )
            if not self.cap.is_reached:
                why = (
                    f"Batches hold the rest of max_cost={self.cap.limit}. Run it again once they have ended."
                )
            warn("%s of %s items were not asked. %s", f"{len(left):,}", f"{len(items.keys):,}", why)
            for each in left:
                new, store = items.opening(self._agent, each.id), self._env.store
                if info := store.info(each.id) if self.cap.elsewhere else None:
                    new.check(info)  # Another map of this id has asked it meanwhile.
                runs[each.id] = self._load(each.id) if each.stored or info else Unasked(store, new, why)
        return Runs(items.keys, [runs[id] for id in items.keys], self._agent.answer)


class _Streak:
    """Watches a map's results for a failure that would hit the other items too."""

    def __init__(self, limit: int) -> None:
        self.length = 0
        """How many items in a row have failed in the same way."""
        self._limit = limit
        self._like: object = None
        self._any_completed = False

    def add(self, run: Run[Any], *, failed_before: bool, is_last: bool) -> ModelError | None:
        """Take an item's result. Returns its error if the map should stop."""
        self._any_completed |= run.outcome == "completed"
        error = run.error if run.outcome == "failed" else None
        if not isinstance(error, ModelError):
            self.length = 0
            return None
        if not failed_before:  # An item that fails again says nothing of the others.
            like = (error.kind, error.status)
            self.length, self._like = self.length + 1 if like == self._like else 1, like
        if error.cause in ("bad_key", "no_credit", "unknown_model"):
            return error
        is_long = self.length >= self._limit and not is_last and not isinstance(error, ContextOverflowError)
        return error if is_long and (error.retryable or not self._any_completed) else None
