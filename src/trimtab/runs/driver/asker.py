"""A driver's dealings with the model: it sends each request, and reports to the machine how that ended."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from trimtab.client.call import Attempt, ModelCall
from trimtab.client.retry import Again
from trimtab.client.setup import Setup, Target
from trimtab.core.events import StreamEvent, TextDelta
from trimtab.core.messages import Dialect
from trimtab.core.model_errors import ContextOverflowError, ModelError
from trimtab.core.process import warn
from trimtab.core.response import Response, Usage
from trimtab.core.spans import Span
from trimtab.metadata.pricing import price
from trimtab.providers.registry import PROVIDERS
from trimtab.runs.definition import Definition
from trimtab.runs.driver.drafts import LiveText
from trimtab.runs.driver.env import Env
from trimtab.runs.driver.gathering import batches_of
from trimtab.runs.driver.subagents import Family
from trimtab.runs.driver.sync import Waiter
from trimtab.runs.events import ASKED_AGAIN, Restarted
from trimtab.runs.journal import Journal
from trimtab.runs.machine import calls, compaction, log, turns
from trimtab.runs.machine.compaction import READER_TOOL, Summarise
from trimtab.runs.machine.state import State, checkpoint

_SLIPS = 2
_OUTAGE_SECONDS = 30
_LONGEST_SERVER_DELAY = 600


def with_setup(call: ModelCall, setup: Setup, **changes: object) -> ModelCall:
    return replace(call, setup=setup, _fits={}, _endpoints={}, **changes)


def own_rows(call: ModelCall) -> tuple[tuple[str, Dialect, msgspec.Raw], ...]:
    """Of each provider that the user defined or changed, what decides a request's body."""
    rows = []
    for row in [lm.provider for lm, _ in call.routes]:
        usual = PROVIDERS.get(row.name)
        is_usual = usual and (usual.dialect, usual.quirks) == (row.dialect, row.quirks)
        if not is_usual and row.factory is None and row.variant is None:
            rows.append((row.name, row.dialect, msgspec.Raw(log.encode(row.quirks))))
    return tuple(rows)


def turn_attempt(call: ModelCall, state: State, stream: bool, last: Attempt | None = None) -> Attempt:
    """The request for a run's next reply. `call` has the logged set-up, and any reader that is offered."""
    unforced = state.has_called  # Forced to call a tool on every turn, a model could only repeat itself.
    return call.attempt(state.view.messages[:], state.retry, stream=stream, unforced=unforced, last=last)


def with_reader(call: ModelCall) -> ModelCall:
    return with_setup(call, replace(call.setup, tools=(*call.setup.tools, READER_TOOL)))


class Asker:
    """Asks the model for one driver. It also keeps each request within the model's window."""

    def __init__(
        self,
        agent: Definition,
        call: ModelCall,
        journal: Journal,
        env: Env,
        family: Family,
        waiter: Waiter,
        now: Callable[[], float],
    ) -> None:
        self._agent, self._call, self._journal, self._env = agent, call, journal, env
        self._family, self._waiter, self._now = family, waiter, now
        self._overhead = compaction.overhead_of(call.setup)
        self._stream = waiter.streaming or env.is_live
        self.is_batched = env.gathering is not None and env.gathering.is_on
        self._has_reader = False
        self._last: Attempt | None = None
        self._deadline: float | None = None
        """When the model call in hand runs out of time, over all its attempts."""
        self._summary: Summarise | None = None
        self._deltas: list[str] = []
        self._is_sent = False
        self.paced_at = 0.0
        """When a map's pace let the latest request go."""
        self._patience = replace(
            call.options.patience,
            slips=_SLIPS,
            longest_server_delay=_LONGEST_SERVER_DELAY,
            outage_seconds=0 if call.options.has_own_retries else _OUTAGE_SECONDS,
            is_endless=env.is_worker,
        )

    def announce(self, now: float) -> None:
        """Shorten the view as far as that is free, and record that a request is about to go."""
        journal = self._journal
        while isinstance(edit := self._next_edit(journal.state.view.ceiling, now), log.SetAside):
            journal.add([log.Upgraded(now, 3), edit] if edit.late else [edit])
            journal.add(checkpoint(journal.state, now))
        self._summary = edit
        if not journal.state.asking:
            journal.add(turns.asking(self._stream and edit is None, now))

    def _next_edit(self, ceiling: int | None, now: float) -> log.SetAside | Summarise | None:
        compact, view = self._agent.compact, self._journal.state.view
        if compact is None or (limit := compaction.limit_for(compact, self._target(), ceiling)) is None:
            return None
        return compaction.next_edit(view, limit, compact.at is None, self._overhead, now)

    def _target(self) -> Target:
        """The model that is to be asked next. A run may have been resumed with fewer."""
        targets = self._call.setup.targets
        return targets[min(self._journal.state.retry.target, len(targets) - 1)]

    def enlist(self, now: float) -> bool:
        """Put the announced request in a batch. False if it is to be sent now, as a summary's always is."""
        if self._env.gathering is None or not self.is_batched or self._summary is not None:
            return False
        try:
            attempt = self._attempt()
        except ModelError:
            return False  # `ask` records that.
        self._journal.add([self._env.gathering.place(self._journal.run_id, attempt, now)])
        return True

    def collect(self) -> None:
        """Record the result that a batch has given, like that of any attempt."""
        journal, gathering = self._journal, self._env.gathering
        assert gathering is not None and (place := journal.state.batch) is not None
        attempt, began = self._attempt(), time.monotonic()
        attempt.turn, self._deadline = (journal.run_id, journal.state.turns + 1), math.inf
        attempt.begin(attempt.call_seconds, False)
        api = batches_of(attempt)
        attempt.plan = replace(attempt.plan, content=api.sendable(attempt.plan.content))
        try:
            attempt.finish(api.reply(gathering.results.pop((place.label, place.item))))
        except ModelError as error:
            attempt.fail(error)
        self._record(attempt, began)
        self._deadline = None

    async def ask(self, span: Span | None) -> bool:
        """Make the attempt that was announced. False if it was dropped, as when the run is cancelled."""
        journal, waiter, began = self._journal, self._waiter, time.monotonic()
        try:
            attempt = self._attempt()
        except ModelError as error:
            journal.add(turns.after_failure(journal.state, error, error, self._ceiling(error), self._now()))
            return True
        attempt.turn = journal.run_id, journal.state.turns + 1
        self._deadline = self._deadline or began + attempt.call_seconds
        seconds = min(self._deadline - began, self._family.seconds_left(self._now()))
        attempt.begin(seconds, waiter.loop is not None, span)
        live = LiveText(journal.store, journal.run_id, journal.state.asking) if attempt.stream else None
        self._deltas, self._is_sent = live.deltas if live else [], True
        try:
            shown = await waiter.receive(attempt, self._family.cancelled, self._note)
        finally:
            if live is not None and live.close():
                await waiter.call(journal.store, live.drop)
        if attempt.result is None:
            return False
        self._is_sent = False
        if isinstance(self._record(attempt, began), Again) and shown:
            is_failure = isinstance(attempt.result, ModelError)
            await waiter.emit(Restarted(str(attempt.result)) if is_failure else ASKED_AGAIN)
        return True

    def _note(self, events: Sequence[StreamEvent]) -> None:
        self._deltas += [event.text for event in events if type(event) is TextDelta]

    def _attempt(self) -> Attempt:
        state, call = self._journal.state, self._call
        if self._summary is not None:
            setup = compaction.summary_setup(call.setup, self._summary)
            call = with_setup(call, setup, answer=None, options=replace(call.options, strict=False))
            return call.attempt(compaction.summary_prompt(self._summary), state.retry)
        if state.view.offers_reader and not self._has_reader:
            self._call, self._has_reader = with_reader(call), True
        self._last = turn_attempt(self._call, state, self._stream, self._last)
        return self._last

    def _record(self, attempt: Attempt, began: float) -> turns.Judgement | None:
        journal, result, pace = self._journal, attempt.result, self._env.pace
        assert result is not None and self._deadline is not None
        now, ended, state = self._now(), time.monotonic(), journal.state
        deadline, self._deadline = self._deadline, None
        if isinstance(result, Response) and self._summary is not None:
            journal.add(compaction.after_summary(state.view, self._summary, result, now))
            journal.add(checkpoint(state, now))
            return None
        # Only the user's own timeout also counts the waits between attempts.
        counts_waits = attempt.call.timeout is not None or deadline <= ended
        remaining = deadline - ended if counts_waits else 1e9
        try:
            step = attempt.call.judge(attempt, self._patience, remaining=remaining)
        except Exception as error:
            assert isinstance(result, Response)  # Only a reply is put to the answer's type.
            warn("A validator of the answer's type raised in run %r", journal.run_id, error=error)
            journal.add(turns.after_reply(state, result, Again(state.retry), 0, False, ended - began, now))
            journal.add(calls.fault(calls.raised("A validator of the answer's type", error), now))
            return None
        if state.batch and isinstance(result, ModelError):
            step = turns.in_next_batch(state, result, step, self._patience.retries)
        if isinstance(step, Again) and step.retry.rounds == state.retry.rounds:
            self._deadline = deadline + (0 if counts_waits else step.delay)
        if isinstance(result, ModelError):
            if pace is not None and not state.batch and result.kind == "rate_limited":
                pace.after_429(self.paced_at, ended, result, step)
            events = turns.after_failure(state, result, step, self._ceiling(step), now)
        else:
            attempts, is_checked = self._agent.answer_attempts, self._agent.hooks.check is not None
            events = turns.after_reply(state, result, step, attempts, is_checked, ended - began, now)
        journal.add(events[:1])
        self._family.children.clear()
        for event in events[1:]:  # A message that has come meanwhile overtakes an answer.
            sequel = turns.within_budget(event, self._family.over_budget(now))
            journal.add([sequel], if_possible=state.has_news)
        return step

    def _ceiling(self, step: turns.Judgement) -> int | None:
        """After an overflow, the size that was too much, if compaction can get below it."""
        if not isinstance(step, ContextOverflowError):
            return None
        view = self._journal.state.view
        # If a smaller request has already overflowed, the estimate is too low, so go lower still.
        ceiling = min(view.tokens(self._overhead), (view.ceiling or 1 << 62) * 3 // 4)
        return ceiling if ceiling > 100 and self._next_edit(ceiling, 0) is not None else None

    def drop(self, now: float, *, by_crash: bool = False) -> None:
        """Record that the announced request will get no reply. One that was sent counts, by an estimate."""
        state = self._journal.state
        if not state.asking or state.batch:
            return
        usage = cost = None
        if self._is_sent or by_crash:
            usage = Usage(state.view.tokens(self._overhead), sum(map(len, self._deltas)) // 3, 0, 0, 0)
            cost = price(usage, self._target().capabilities)
        self._is_sent = False
        self._journal.add(turns.dropped(usage, cost, now))
