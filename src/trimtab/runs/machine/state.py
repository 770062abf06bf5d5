"""A run's state, which is a fold of its log and of nothing else.

A run alternates between asking the model and working through the calls of its reply. Each call moves
through the phases in `phases.py`. The next model turn waits until every call is done.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from trimtab.client.retry import RetryState
from trimtab.core.messages import Message
from trimtab.core.response import SEVERAL_PASSES, Adjustment, Usage, plus
from trimtab.runs.machine import log, phases
from trimtab.runs.machine.phases import FREE, NOT_RUN, NOTHING, PHASES, TRANSITIONS, CallState, Phase
from trimtab.runs.machine.view import View

REOPENABLE = ("output_limited", "answer_invalid", "budget_exhausted")
MESSAGE_IDS_KEPT = 10_000
_CHECKPOINT_VERSION = 2
"""Raise this whenever `State` changes, or what a log folds to."""
_CHECKPOINT_BYTES = 64_000
_SET_ASIDE = Adjustment(
    "history", None, "set aside", "large or old results are read from the log when needed"
)
_WITHHELD = Adjustment("history", None, "left out", "the model had refused an earlier message or its file")
_SUMMARISED = Adjustment("history", None, "summarised", "old turns gave way to a summary, to fit the window")


class State(Struct):
    """All that a run's log says so far."""

    created: log.Created
    view: View
    clock: float
    """The time of the latest event that a driver wrote."""
    is_plain: bool = False
    """Fold with no compaction, so that the view is the run's own transcript."""
    events: int = 1
    checkpoint: int = 0
    """The index of the latest `Checkpoint`, or 0."""
    unchecked_bytes: int = 0
    """About how much has been said since that one."""
    config: log.Configured | None = None
    retry: RetryState = RetryState()
    calls: dict[str, CallState] = {}
    """Those of the turn in hand."""
    # These two spare each step and each commit a look through all the calls of a large turn.
    by_phase: dict[Phase, dict[str, CallState]] = field(default_factory=lambda: {p: {} for p in PHASES})
    waits: dict[Any, int] = {}
    call_count: int = 0
    under_way: dict[str, CallState] = {}
    """Deferred calls that a conversation has gone on without, and sub-agents that ended with such calls."""
    inbox: tuple[log.Posted, ...] = ()
    """Messages that have not joined yet."""
    steering: tuple[log.Posted, ...] = ()
    """Messages that have come since the model was last asked. With any, no call of that reply may start."""
    message_ids: dict[str, tuple[str, str]] = {}
    """For each id that a sender chose: the digest of its message, and the id of the run that took it."""
    tools_called: dict[str, None] = {}
    """Those that may have changed something."""
    recalled: dict[str, int] = {}
    """In a fork, how many of each call's recorded results have been used."""
    asking: int = 0
    """The index of the `Asking` whose request has had no reply yet, or 0."""
    batch: log.Batched | None = None
    """Set while that request is in a batch. Nothing else may be asked meanwhile."""
    turns: int = 0
    dropped: int = 0
    corrections: int = 0
    usage: Usage = NOTHING
    cost: Decimal | None = FREE
    """With `usage`: the run's own, and that of its sub-agents that are done."""
    seconds: float = 0
    adjustments: tuple[Adjustment, ...] = ()
    text: str = ""
    not_before: float = 0
    proposed: log.Proposed | None = None
    fault: log.Failure | None = None
    end: log.Ended | None = None
    is_superseded: bool = False
    handed_over: tuple[str, ...] = ()
    """The ids of the messages that the next run has taken over."""
    has_own_config: bool = False
    """False while `config` is that of the run before it in a conversation."""
    follows_calls: bool = False
    """Whether any earlier run of its conversation ended with a call under way."""

    @property
    def closed(self) -> bool:
        """Whether it has ended, other than as `failed`. A failed run's calls stay open for a resume."""
        return self.end is not None and self.end.outcome != "failed"

    @property
    def may_reopen(self) -> bool:
        return self.end is not None and self.end.outcome in REOPENABLE and not self.is_superseded

    @property
    def has_news(self) -> bool:
        """Whether a message waits to join this very run."""
        return any(posted.mode != "queue" for posted in self.inbox) if self.inbox else False

    @property
    def has_left_calls(self) -> bool:
        """Whether its conversation has ever gone on without a call. If not, no later result can be owed."""
        return self.follows_calls or bool(self.under_way)

    @property
    def has_called(self) -> bool:
        """Whether the model has called a tool."""
        return self.call_count > 0 or bool(self.created.fork and self.created.fork.has_called)

    def copy(self) -> State:
        """One that can be changed without changing this."""
        changing = ("view", "calls", "waits", "under_way", "message_ids", "tools_called", "recalled")
        by_phase = {phase: calls.copy() for phase, calls in self.by_phase.items()}
        return replace(self, by_phase=by_phase, **{name: getattr(self, name).copy() for name in changing})

    def closing_notes(self, open_in: str | None = None) -> list[Message]:
        """A result or a truthful note for each call of the last reply, so that any provider takes what
        follows.

        `open_in` is the run's id, if those calls may still run.
        """
        if not self.calls:  # A cut or refused turn's calls never opened.
            unopened = self.view.messages[-1].tool_calls if self.view.messages else []
            return [Message.tool_result(call.id, NOT_RUN, True) for call in unopened]
        return [phases.closing_note(call, self.closed, open_in) for call in self.calls.values()]

    def transcript(self, open_in: str | None = None) -> list[Message]:
        """The run's own messages, with closing notes. The view must not have been shortened."""
        return self.view.messages + self.closing_notes(open_in)


def begin(created: log.Created, before: State | None = None, *, plain: bool = False) -> State:
    """The state after a log's first event. `before` is that of the run which it follows in a conversation."""
    state = State(created, View(), created.at, plain)
    if before is not None:
        state.view, state.message_ids = before.view.copy(), before.message_ids.copy()
        state.config, state.unchecked_bytes = before.config, before.unchecked_bytes
        state.view.is_transcript = False
        state.follows_calls = before.has_left_calls
        _withhold_refused(state)
        for message in before.closing_notes():
            state.view.add(message)
        for tool, line in phases.cut_off_effects(before.calls.values()) if created.format >= 3 else ():
            state.view.add_effect(tool, line)
    # The task is what the user said last, with the first message of a history that was passed whole.
    users = [n for n, each in enumerate(created.messages, state.view.said) if each.role == "user"]
    for message in created.messages:
        _say(state, message)
    state.view.task = tuple(sorted({*users[:1], *users[-1:]}))
    if created.fork is not None and created.fork.view is not None and not plain:
        state.view = replace(created.fork.view.copy(), is_transcript=False)
    for id, digest in created.message_ids.items():
        _remember_id(state, id, digest)
    return state


def fold(events: Iterable[log.Event], before: State | None = None, *, plain: bool = False) -> State:
    """The state after a whole log."""
    first, *rest = events
    assert isinstance(first, log.Created)
    state = begin(first, before, plain=plain)
    for event in rest:
        apply(state, event)
    return state


def finished_calls(events: Sequence[log.Event]) -> Iterator[tuple[int, CallState]]:
    """Each call of a log that has its result, with the place in the log where that came."""
    state = fold(events[:1], plain=True)
    for at, event in enumerate(events[1:], 1):
        turn = state.calls  # The state lets go of these with the turn's last result.
        apply(state, event)
        if type(event) is log.Finished:
            yield at, turn[event.call]


def effects_in(events: Sequence[log.Event]) -> list[str]:
    """A line for each call that may have changed something. A fork's begin with its original's."""
    last = fold(events, plain=True)
    inherited = fork.view.effects if (fork := last.created.fork) and fork.view else []
    lines = [phases.effect_line(call) for _, call in finished_calls(events)]
    cut_off = phases.cut_off_effects(last.calls.values()) if last.closed else []
    return [*inherited, *filter(None, lines), *[line for _, line in cut_off]]


def checkpoint(state: State, now: float) -> list[log.Event]:
    """A checkpoint, if reading one would be much less than reading what has been said since the last."""
    if state.calls or state.unchecked_bytes < _CHECKPOINT_BYTES:
        return []
    saved = log.encode(replace(state, created=replace(state.created, messages=())))
    is_worth_it = 2 * len(saved) <= state.unchecked_bytes
    return [log.Checkpoint(now, state.events, _CHECKPOINT_VERSION, msgspec.Raw(saved))] if is_worth_it else []


def restore(event: log.Event) -> State | None:
    """The state just after this event, if it is a checkpoint that this release can read."""
    if not isinstance(event, log.Checkpoint) or event.version != _CHECKPOINT_VERSION:
        return None
    state = msgspec.json.decode(event.state, type=State)
    apply(state, event)
    return state


def admits(state: State, event: log.Event) -> bool:
    """Whether `event` can follow. After the end, only evidence can: what was spent, and what a tool did."""
    match event:
        case log.CallEvent():
            return _admits_to_call(state, event)
        case log.Asking():
            # A message that has come overtakes a request. So does an approval, if it beat its own expiry.
            return not (state.has_news or state.calls or state.closed)
        case log.Replied() | log.AttemptFailed() | log.Summarised():
            return True
        case log.Ended(outcome="completed" | "answer_invalid" | "refused" | "output_limited"):
            return not (state.has_news or state.closed)  # A message that has come must be answered.
        case log.Joined() | log.SetAside():
            return not (state.calls or state.closed)
        case log.ClockStepped() | log.Delivered() | log.Upgraded():
            return True
        case log.Dropped():
            return state.asking > 0
        case log.Batched():
            return event.label == state.batch.label if state.batch else state.asking > 0 and not state.closed
        case log.Reopened():
            return state.may_reopen
        case log.Superseded():
            return state.closed
        case log.Posted():  # A sub-agent can hear of one message in two ways.
            return not state.is_superseded and event.id not in state.message_ids
    return not state.closed


def _admits_to_call(state: State, event: log.CallEvent) -> bool:
    kind, call = type(event), state.calls.get(event.call)
    if kind is log.Provided and event.call in state.under_way:
        return True
    if call is None or (call.phase, kind) not in TRANSITIONS:
        return False
    if state.steering and kind in (log.Started, log.Asked, log.Approved) and call.child is None:
        return False
    if call.phase != "pending" and type(event) is log.Finished and event.how == "expired":
        return False  # An approval got there first.
    return not state.closed or (call.phase in ("uncertain", "parked") and kind is not log.Requeued)


# Time counts while a driver works: not up to a resume, in a batch, or between people's decisions.
_NOT_WORK = {log.ClockStepped, log.Resumed, log.Reopened, log.Upgraded, log.Posted, log.Delivered}
_NOT_WORK |= {log.Approved, log.Requeued, log.Doubted, log.Parked, log.ChildSpent, log.Provided}
_DECIDED = {"rejected", "settled", "late", "provided", "withdrawn", "under_way"}


def apply(state: State, event: log.Event) -> None:
    """Change the state by one event that it admits."""
    state.events += 1
    if (seconds := event.at - state.clock) > 0 and type(event) not in _NOT_WORK:
        if type(event) is not log.Finished or event.how not in _DECIDED:
            state.seconds += 0 if state.end or state.batch else seconds
            state.clock = event.at
    match event:
        case log.CallEvent():
            _apply_to_call(state, event)
        case log.Asking():
            state.asking, state.has_own_config = state.events - 1, True
        case log.Replied():
            _apply_reply(state, event)
        case log.Ended():
            _apply_end(state, event)
        case log.Configured():
            state.config, state.retry, state.has_own_config = event, RetryState(), True
            state.view.ceiling = None
        case log.AttemptFailed():
            state.retry, state.not_before = event.retry, event.at + event.delay
            state.view.ceiling = event.ceiling or state.view.ceiling
            state.view.ceiling_lapses |= event.for_one_turn
            _end_request(state, event.usage, event.cost)
        case log.Dropped():
            state.dropped += event.usage is not None
            _end_request(state, event.usage, event.cost)
        case log.Batched():
            state.batch = event
        case log.Proposed():
            state.proposed = event
        case log.Corrected():
            _say(state, event.message)
            state.corrections, state.proposed = state.corrections + (not event.slip), None
        case log.Posted():
            _apply_post(state, event)
        case log.Joined():
            _apply_join(state)
        case log.Superseded():
            state.is_superseded = True
            if event.handed_over:
                state.handed_over, state.inbox = tuple([posted.id for posted in state.inbox]), ()
        case log.Delivered():
            state.under_way.pop(event.call, None)
        case log.SetAside():
            if not state.is_plain:
                state.view.set_aside(event.upto, event.late)
            _adjust(state, _SET_ASIDE)
        case log.Summarised():
            state.retry = state.retry.renewed()
            _end_request(state, event.usage, event.cost)
            if not state.is_plain:
                state.view.summarise(event.upto, event.message, event.offers_reader, event.keeps_task)
            _adjust(state, _SUMMARISED)
        case log.Checkpoint():
            state.checkpoint, state.unchecked_bytes = event.index, 0
        case log.Faulted():
            state.fault = state.fault or event.failure
        case log.ClockStepped():
            _shift(state, event.seconds)
        case log.Resumed():
            _restart_clock(state, event.at)
            state.end = state.fault = None
        case log.Reopened():
            assert state.end is not None
            _restart_clock(state, event.at)
            if state.end.outcome != "budget_exhausted" and state.view.messages[-1].role == "assistant":
                state.view.drop_last()  # The cut or invalid reply is asked for again.
            state.end, state.corrections, state.proposed = None, 0, None


def _apply_post(state: State, event: log.Posted) -> None:
    state.inbox += () if event.mode == "answer" else (event,)
    if event.mode == "steer" or (event.mode == "answer" and state.calls):
        state.steering += (event,)
    if event.digest is not None:
        _remember_id(state, event.id, event.digest)
    if state.end is not None and not state.closed:  # A message is a reason to try a failed run again.
        state.end = state.fault = None


def _apply_join(state: State) -> None:
    _withhold_refused(state)
    for message in state.closing_notes():
        _say(state, message)
    for posted in state.inbox:
        if posted.mode != "queue":
            state.view.task = (*state.view.task[:2], state.view.said)
            _say(state, posted.message)
    state.inbox = tuple([posted for posted in state.inbox if posted.mode == "queue"])
    state.steering, state.proposed = (), None


def _restart_clock(state: State, now: float) -> None:
    _shift(state, min(now - state.clock, 0))  # The clock was set back, or this is another host's.
    if state.end is None:  # A pause between attempts counts, also if a worker left the run meanwhile.
        state.seconds += max(min(now, state.not_before) - state.clock, 0)
    state.clock = now


def _shift(state: State, seconds: float) -> None:
    state.clock += seconds
    state.not_before = state.not_before and state.not_before + seconds
    for id, call in state.by_phase["queued"].items():
        if call.not_before:
            shifted = replace(call, not_before=call.not_before + seconds)
            state.calls[id] = state.by_phase["queued"][id] = shifted


def _say(state: State, message: Message) -> None:
    before = state.view.size
    state.view.add(message)
    state.unchecked_bytes += state.view.size - before + 200


def _withhold_refused(state: State) -> None:
    if state.view.refused and state.view.withhold_refused():
        _adjust(state, _WITHHELD)


def _adjust(state: State, adjustment: Adjustment) -> None:
    if adjustment not in state.adjustments:
        state.adjustments += (adjustment,)


def _end_request(state: State, usage: Usage | None, cost: Decimal | None) -> None:
    state.asking, state.batch = 0, None
    if usage is not None:
        _spend(state, usage, cost)


def _spend(state: State, usage: Usage, cost: Decimal | None) -> None:
    state.usage, state.cost = state.usage + usage, plus(state.cost, cost)


def _remember_id(state: State, id: str, digest: str) -> None:
    state.message_ids[id] = digest, state.created.run
    if len(state.message_ids) > MESSAGE_IDS_KEPT:
        del state.message_ids[next(iter(state.message_ids))]


def _apply_reply(state: State, event: log.Replied) -> None:
    state.turns += 1
    _end_request(state, event.usage, event.cost)
    state.adjustments += event.adjustments
    state.retry = event.retry
    if state.view.ceiling_lapses:
        state.view.ceiling, state.view.ceiling_lapses = None, False
    if event.usage.input_tokens and event.usage.special_rate != SEVERAL_PASSES:
        state.view.counted = event.usage.input_tokens, state.view.size
    if event.discarded or state.end is not None:
        return
    state.text, state.view.refused = event.message.text, None
    if event.message.parts or event.finish == "pause":  # A paused search may be provider data alone.
        _say(state, event.message)
    # A cut or refused turn has no `arguments`, so its calls never open.
    for asked, restored in zip(event.message.tool_calls, event.arguments, strict=False):
        state.call_count += 1
        id = f"c{state.call_count}"
        call = CallState(id, asked.id, asked.name, asked.arguments if restored is None else restored)
        state.calls[id] = state.by_phase["queued"][id] = call


def _apply_end(state: State, event: log.Ended) -> None:
    """An end implies an event for each call that it cuts off."""
    state.end, failure = event, event.failure
    if state.created.conversation and not state.is_plain and failure is not None:
        is_bad_request = failure.kind in ("invalid_request", "rejected") and failure.cause is None
        if event.outcome == "refused" or is_bad_request:
            state.view.refused = "files" if is_bad_request else "all"
    for call in list(state.calls.values()) if state.closed else ():
        if call.child is not None and call.phase != "done":
            _apply_to_call(state, log.Parked(event.at, call.id))
        elif (call.phase == "running" or call.lost_attempt) and call.may_have_acted:
            reason = call.reason or "the run ended while it was running"
            _apply_to_call(state, log.Doubted(event.at, call.id, reason, call.running_in))


def _apply_to_call(state: State, event: log.CallEvent) -> None:
    if type(event) is log.Provided and (later := state.under_way.get(event.call)) is not None:
        state.under_way[later.id] = replace(later, provided=event, expires_at=state.created.at)  # Due now.
        return
    old = state.calls[event.call]
    call = state.calls[old.id] = phases.moved(old, event)
    del state.by_phase[old.phase][old.id]
    state.by_phase[call.phase][old.id] = call
    if type(event) is log.Started and event.effect != "read_only":
        state.tools_called[call.tool] = None
    waits = state.waits
    if (wait := old.wait) is not None and (left := waits.pop(wait) - 1):
        waits[wait] = left
    if (wait := call.wait) is not None:
        waits[wait] = waits.get(wait, 0) + 1
    if type(event) is log.Finished:
        _apply_result(state, old, call, event)


def _apply_result(state: State, old: CallState, call: CallState, event: log.Finished) -> None:
    """Results join the transcript together, in call order, once all are in."""
    if call.child is not None:
        _spend(state, call.child_usage, call.child_cost)
    if event.how == "recorded" and event.key is not None:
        state.recalled[event.key] = state.recalled.get(event.key, 0) + 1
    if event.how == "under_way":
        state.under_way[call.id] = old if old.child is None else replace(old, expires_at=None)
    if (line := phases.effect_line(call)) is not None:
        state.view.add_effect(call.tool, line)
    if len(state.by_phase["done"]) < len(state.calls):
        return
    config, view = state.config, state.view
    for each in state.calls.values():
        if config is None or not config.sets_aside or state.is_plain or each.result is None:
            _say(state, phases.result_message(each))
            continue
        state.unchecked_bytes += len(each.result.content) + 400
        if view.add_result(phases.result_message(each), config.result_bytes):
            _adjust(state, _SET_ASIDE)
    state.calls, state.by_phase["done"] = {}, {}
    if state.steering:  # An answer has joined as a result.
        state.steering = tuple([posted for posted in state.steering if posted.mode == "steer"])
