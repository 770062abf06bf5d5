"""Drives one claimed run: take the next step, and save before acting on the world."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

from msgspec import Struct

from trimtab.client.steps import Again, Verdict
from trimtab.core import spans
from trimtab.core.errors import ModelError, TrimtabError
from trimtab.core.events import StreamEvent
from trimtab.core.response import Response, plus
from trimtab.runs import decisions, log, results
from trimtab.runs.calls import Calls
from trimtab.runs.definition import Definition, Ready
from trimtab.runs.events import Restarted, RunStarted, announce
from trimtab.runs.journal import Journal
from trimtab.runs.pace import Pace
from trimtab.runs.policy import Call
from trimtab.runs.run import Run, load_child, view
from trimtab.runs.state import CallState, summary
from trimtab.runs.steps import Admit, Stop, Wait, next_step, out_of_turns, over_budget
from trimtab.runs.stores.protocol import RunLostError, Store
from trimtab.runs.waiting import Waiter


class Scope(Struct, frozen=True):
    """The live things around a run. None of them is stored."""

    store: Store
    context: Any = None
    stop: threading.Event | None = None
    """Once set, nothing new starts, and the driver leaves when the running tools have ended."""
    pace: Pace | None = None
    drivers: set[Driver] | None = None
    """Kept up to date with those at work."""
    parent: Driver | None = None

    @property
    def draining(self) -> bool:
        if self.parent is not None:
            return self.parent.gone or self.parent.draining
        return self.stop is not None and self.stop.is_set()


Delegate = Callable[["Driver", CallState, str, Waiter], Coroutine[Any, Any, Run[Any] | None]]


class Driver:
    def __init__(
        self,
        agent: Definition,
        ready: Ready,
        journal: Journal,
        scope: Scope,
        waiter: Waiter,
        delegate: Delegate,
    ) -> None:
        self.agent = agent
        self.scope = scope
        self.journal = journal
        self.children: dict[str, Driver] = {}
        self.asking = False
        self._ready = ready
        self._waiter = waiter
        self._delegate = delegate
        self._calls = Calls(agent, journal, waiter, scope.context)
        self.gone = False
        self._span: spans.Span | None = None
        self._deadline: float | None = None
        self._shown = False
        self._seen: dict[str, CallState] = dict(journal.state.calls)
        if scope.parent is not None:
            scope.parent.children[journal.run_id] = self

    async def drive(self) -> Run[Any]:
        journal, drivers = self.journal, self.scope.drivers
        self._span = spans.tracer.run(self.agent.name, journal.run_id) if spans.tracer else None
        problem = None
        try:
            if drivers is not None:
                drivers.add(self)
            if self._waiter.streaming:
                await self._waiter.emit(RunStarted(journal.run_id))
            await self._wake_children()
            await self._loop()
        except BaseException as error:
            problem, self.gone = type(error).__name__, True
            await self._waiter.call(journal.store, lambda: self._interrupted(problem or ""))
            raise
        finally:
            self.gone = True
            if drivers is not None:
                drivers.discard(self)
            if self._span is not None:
                end = journal.state.end
                unusual = end.outcome if end and end.outcome != "completed" else None
                self._span.end(journal.state.usage, problem or unusual)
        if not journal.state.calls:
            return Run(journal, self.agent.answer)
        return await self._waiter.call(journal.store, self._conclude)

    async def _loop(self) -> None:
        journal, calls, agent = self.journal, self._calls, self.agent
        while True:
            now = time.time()
            step = next_step(
                journal.state,
                agent.tools,
                agent.limits,
                active=calls.active,
                stop=self._must_stop(now),
                draining=self.draining,
                now=now,
            )
            if type(step) is Admit:
                if not (self.scope.parent and await self._orphaned()):
                    await calls.admit(step.call, now)
            elif type(step) is Wait:
                if await self._save():
                    if not await calls.wait(step.until):
                        await self._waiter.call(journal.store, journal.catch_up)
                        await self._orphaned()
            elif isinstance(step, log.Event):
                journal.add(step)
            elif step == "ask":
                if not (self.scope.parent and await self._orphaned()) and await self._save():
                    await self._ask()
            elif not (journal.state.calls and await self._wake_children()):
                calls.leave("the run was cancelled while it was running")
                if await self._save(release=True):
                    return

    @property
    def draining(self) -> bool:
        return self._waiter.detached or self.scope.draining

    async def _save(self, release: bool = False) -> bool:
        """False if someone else wrote first. The step must then be decided again."""
        journal, waiter = self.journal, self._waiter
        if not (journal.unsaved or release):
            return True
        if not await waiter.append(journal.store, journal.commit(release=release)):
            await waiter.call(journal.store, journal.rebase)
            return False
        events = journal.saved()
        if self._calls.starting:
            self._calls.launch(self._span, partial(self._delegate, self))
        self._calls.let_go()
        if waiter.streaming:
            self._seen.update(journal.state.calls)
            for event in events:
                call = self._seen.get(event.call) if isinstance(event, log.CallEvent) else None
                if (told := announce(event, _view(call) if call else None)) is not None:
                    await waiter.emit(told)
        return True

    async def _ask(self) -> None:
        journal, pace = self.journal, self.scope.pace
        state, began = journal.state, time.time()
        prepared = self._ready.unforced if state.call_count else self._ready.prepared
        if pace is not None and (delay := pace.take(began)):
            await self._calls.wait(began + delay)
            return
        if self._deadline is None:
            self._deadline = time.monotonic() + prepared.timeout
        result: Response[Any] | ModelError | None
        try:
            attempt = prepared.attempt(state.messages, state.progress, stream=self._waiter.streaming)
        except ModelError as error:
            return journal.add(log.Ended(began, "failed", failure=log.Failure.of(error)))
        self.asking, self._shown = True, False
        try:
            timeout = max(min(self._deadline - time.monotonic(), self._time_left(began)), 0.001)
            result = await self._waiter.ask(attempt, timeout, self._span, self._show, self._cancelled)
        except ModelError as error:
            result = error
        self.asking = False
        if result is None:
            return await self._waiter.call(journal.store, journal.catch_up)

        now = time.time()
        verdict = prepared.decide(attempt, result, remaining=self._deadline - time.monotonic())
        again = verdict if isinstance(verdict, Again) else None
        if again is None:
            self._deadline = None
        if isinstance(result, ModelError):
            if pace is not None and result.kind == "rate_limited":
                pace.limited(began, now, again.delay if again else 0)
            journal.add(results.after_failure(state, result, again, now))
        else:
            if pace is not None:
                pace.passed()
            assert not isinstance(verdict, ModelError)  # Only a failure is decided into one.
            self._record_reply(result, verdict, began, now)
        if isinstance(verdict, ModelError):
            journal.add(results.after_last_failure(verdict, self._over_budget(now), now))
        elif again is not None and self._shown:
            why = str(result) if isinstance(result, ModelError) else "the reply is being asked for again"
            await self._waiter.emit(Restarted(why))

    def _record_reply(
        self, response: Response[Any], verdict: Again | Verdict, began: float, now: float
    ) -> None:
        journal, agent = self.journal, self.agent
        replied, *rest = results.after_reply(
            journal.state,
            response,
            verdict,
            typed=agent.answer is not None,
            attempts=agent.answer_attempts,
            began=began,
            now=now,
        )
        journal.add(replied)
        self._seen = dict(journal.state.calls)
        self.children.clear()
        # Even a run that needs no more turns says so when its limit is one that cannot be enforced.
        if rest and (stop := self._over_budget(now)) and stop[0] == "budget_unverifiable":
            rest = [log.Ended(now, stop[0], failure=stop[1])]
        for event in rest:
            journal.add(event)
        self._calls.check_all(now)

    async def _show(self, events: Sequence[StreamEvent]) -> None:
        for event in events:
            self._shown = True
            await self._waiter.emit(event)

    def _cancelled(self) -> bool:
        info = self.journal.store.info(self.journal.run_id)
        return info is not None and info.outcome == "cancelled"

    async def _orphaned(self) -> bool:
        """A sub-agent ends with the runs above it, even if their cancellation has not reached it."""
        parent = self.scope.parent
        while parent is not None:
            if await self._waiter.call(self.journal.store, parent._cancelled):
                self.journal.add(decisions.cancelled(time.time()))
                return True
            parent = parent.scope.parent
        return False

    def _must_stop(self, now: float) -> Stop | None:
        if self._calls.fault is not None:
            return "failed", self._calls.fault
        return out_of_turns(self.journal.state, self.agent.limits) or self._over_budget(now)

    def _over_budget(self, now: float) -> Stop | None:
        limits, parent = self.agent.limits, self.scope.parent
        if limits.max_tokens or limits.max_cost or limits.max_seconds:
            if stop := over_budget(limits, *self._spent(), self._seconds(now)):
                return stop
        return parent._over_budget(now) if parent else None

    def _spent(self) -> tuple[int | None, Decimal | None]:
        state = self.journal.state
        tokens, cost = state.usage.total_tokens, state.cost
        for call in list(state.calls.values()):
            child = self.children.get(call.child or "")
            more = child._spent() if child else (call.child_usage.total_tokens, call.child_cost)
            tokens, cost = plus(tokens, more[0]), plus(cost, more[1])
        return tokens, cost

    def _seconds(self, now: float) -> float:
        return self.journal.state.seconds + max(now - self.journal.state.clock, 0)

    def _time_left(self, now: float) -> float:
        limit, parent = self.agent.limits.max_seconds, self.scope.parent
        left = limit - self._seconds(now) + 0.01 if limit else float("inf")
        return min(left, parent._time_left(now)) if parent else left

    async def _wake_children(self) -> bool:
        """Queue again each sub-agent that no longer waits for a person."""
        journal, woke = self.journal, False
        if journal.state.end is not None or self.draining:
            return False
        for call in [call for call in journal.state.calls.values() if call.phase == "delegated"]:
            child = await self._waiter.call(journal.store, partial(load_child, journal.store, call))
            if child is None or not child.blocked:
                journal.add(log.Requeued(time.time(), call.id, "its sub-agent can go on"))
                woke = True
        return woke

    def _conclude(self) -> Run[Any]:
        if self.journal.state.closed:
            decisions.cancel_children(
                self.journal.store, self.journal.run_id, self.journal.state, time.time()
            )
        run: Run[Any] = Run(self.journal, self.agent.answer)
        if run.status == "unattended" and summary(self.journal.state).phase == "suspended":
            # A sub-agent's call was decided just as this driver left, too late to be listed here.
            decisions.wake(self.journal.store, run.id, time.time())
        return run

    def _interrupted(self, by: str) -> None:
        """Save what is known and give the run up, so that it can be resumed at once."""
        journal, lost = self.journal, False
        assert journal.epoch is not None
        try:
            journal.rebase()
            self._calls.leave(f"its run was interrupted by {by}")
            while not journal.store.append(journal.commit(release=True)):
                journal.rebase()
        except RunLostError:
            lost = True
        except TrimtabError:
            pass  # The caller is about to hear of the first error, and the log is safe as it stands.
        finally:
            journal.store.release(journal.run_id, journal.epoch)
            self._calls.leave("")
            self._calls.let_go(listen=not lost)


def _view(call: CallState) -> Call:
    try:
        return view(call)
    except (ValueError, TypeError, ArithmeticError, RecursionError):  # Arguments that are no JSON object.
        return Call(call.id, call.tool, {})
