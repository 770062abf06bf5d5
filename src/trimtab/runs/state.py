"""A run's state, which is a fold of its log and of nothing else.

A run alternates between asking the model and working through the calls of its reply. Each call moves
through the phases of `TRANSITIONS`. The next model turn waits until every call is done.

One rule carries the promise that nothing is done twice: a call leaves `running` for `queued` only if its
body never began or its tool was declared safe to run again, and leaves `uncertain` only by a person's word or
its own late result.
"""

from collections.abc import Iterable
from decimal import Decimal
from typing import Literal

from msgspec import Struct, field

from trimtab.client.steps import Progress
from trimtab.core.messages import Message, ToolResult
from trimtab.core.response import Adjustment, Usage, plus
from trimtab.runs import log
from trimtab.runs.stores.protocol import Summary

Phase = Literal["queued", "pending", "running", "uncertain", "delegated", "done"]

TRANSITIONS: dict[tuple[Phase, type[log.CallEvent]], Phase] = {
    ("queued", log.Asked): "pending",
    ("queued", log.Started): "running",
    ("queued", log.Finished): "done",
    ("queued", log.Doubted): "uncertain",
    ("pending", log.Approved): "queued",
    ("pending", log.Finished): "done",
    ("running", log.Finished): "done",
    ("running", log.Requeued): "queued",
    ("running", log.Doubted): "uncertain",
    ("running", log.Blocked): "delegated",
    ("running", log.ChildSpent): "running",
    ("uncertain", log.Finished): "done",
    ("uncertain", log.Requeued): "queued",
    ("uncertain", log.Doubted): "uncertain",
    ("delegated", log.Requeued): "queued",
    ("delegated", log.Blocked): "delegated",
    ("delegated", log.ChildSpent): "delegated",
}
NOTHING = Usage(0, 0, 0, 0, 0)
FREE = Decimal(0)


class CallState(Struct):
    id: str
    """Unique in the run, unlike the provider's id."""
    provider_id: str
    tool: str
    arguments: str
    phase: Phase = "queued"
    approved: bool = False
    effect: log.Effect = "default"
    attempts: int = 0
    unsure: bool = False
    """An attempt ended without a result, and no person has looked at it since."""
    not_before: float = 0
    reason: str | None = None
    expires_at: float | None = None
    running_in: str | None = None
    child: str | None = None
    child_waiting: int = 0
    child_usage: Usage = NOTHING
    child_cost: Decimal | None = FREE
    result: log.Finished | None = None

    def expired(self, now: float) -> bool:
        return self.phase == "pending" and self.expires_at is not None and now >= self.expires_at


class State(Struct):
    created: log.Created
    messages: list[Message]
    """Up to the last reply. Results join it together, in call order, when the last one is in."""
    clock: float
    config: log.Configured | None = None
    progress: Progress = Progress()
    calls: dict[str, CallState] = field(default_factory=dict)
    """Those of the turn in hand."""
    call_count: int = 0
    effects: list[str] = field(default_factory=list)
    """The tools that have been started and may have changed something."""
    turns: int = 0
    corrections: int = 0
    usage: Usage = NOTHING
    cost: Decimal | None = FREE
    """With `usage`: the run's own, and that of the sub-agents of earlier turns."""
    seconds: float = 0
    adjustments: list[Adjustment] = field(default_factory=list)
    text: str = ""
    not_before: float = 0
    end: log.Ended | None = None

    @property
    def closed(self) -> bool:
        """Ended for good. A failed run can be resumed."""
        return self.end is not None and self.end.outcome != "failed"


def begin(created: log.Created) -> State:
    return State(created, list(created.messages), created.at)


def fold(events: Iterable[log.Event]) -> State:
    first, *rest = events
    assert isinstance(first, log.Created)
    state = begin(first)
    for event in rest:
        apply(state, event)
    return state


def admits(state: State, event: log.Event) -> bool:
    """Whether `event` can follow. After the end, only evidence can: what was spent, and what a tool did."""
    if isinstance(event, log.CallEvent):
        call = state.calls.get(event.call)
        if call is None or (call.phase, type(event)) not in TRANSITIONS:
            return False
        if type(event) is log.Finished and event.how == "expired" and call.phase != "pending":
            return False  # An approval got there first.
        return not state.closed or (
            call.phase in ("uncertain", "delegated") and type(event) is not log.Requeued
        )
    return not state.closed or isinstance(event, log.Replied | log.AttemptFailed)


def apply(state: State, event: log.Event) -> None:
    if type(event) is log.Configured:
        state.config, state.progress = event, Progress()
        return
    # Time counts while a driver works, so not up to a resume, and not between people's decisions.
    if event.at > state.clock and not _is_decision(event):
        if type(event) is not log.Resumed and state.end is None:
            state.seconds += event.at - state.clock
        state.clock = event.at

    if isinstance(event, log.CallEvent):
        _apply_to_call(state, state.calls[event.call], event)
    elif type(event) is log.Replied:
        _apply_reply(state, event)
    elif type(event) is log.AttemptFailed:
        state.progress, state.not_before = event.progress, event.at + event.delay
        if event.usage is not None:
            state.usage, state.cost = state.usage + event.usage, plus(state.cost, event.cost)
    elif type(event) is log.Corrected:
        state.messages.append(event.message)
        state.corrections += 1
    elif type(event) is log.Resumed:
        state.end = None
    elif type(event) is log.Ended:
        state.end = event
        for call in state.calls.values() if state.closed else ():
            if call.child is not None and call.phase != "done":
                call.phase, call.child_waiting = "delegated", 0
            elif (call.phase == "running" or call.unsure) and may_have_acted(call):
                call.phase, call.reason = "uncertain", call.reason or "the run ended while it was running"


def _is_decision(event: log.Event) -> bool:
    """Whether something other than a driver may have written it."""
    if type(event) is log.Finished:
        return event.how in ("rejected", "settled", "late")
    return type(event) in (log.Approved, log.Requeued, log.Doubted, log.Blocked, log.ChildSpent)


def _apply_reply(state: State, event: log.Replied) -> None:
    state.turns += 1
    state.usage, state.cost = state.usage + event.usage, plus(state.cost, event.cost)
    state.adjustments += event.adjustments
    state.progress = event.progress
    if event.discarded or state.end is not None:
        return
    state.text = event.message.text
    if event.message.parts:
        state.messages.append(event.message)
    # A cut or refused turn has no `arguments`, so its calls never open.
    for call, restored in zip(event.message.tool_calls, event.arguments, strict=False):
        state.call_count += 1
        id = f"c{state.call_count}"
        state.calls[id] = CallState(id, call.id, call.name, call.arguments if restored is None else restored)


def _apply_to_call(state: State, call: CallState, event: log.CallEvent) -> None:
    before, call.phase = call.phase, TRANSITIONS[call.phase, type(event)]
    if type(event) is log.Started:
        if not call.attempts and event.effect != "read_only":
            state.effects.append(call.tool)
        call.attempts += 1
        call.effect, call.child, call.reason, call.running_in = event.effect, event.child, None, None
    elif type(event) is log.Finished:
        call.result, call.unsure = event, False
        if all(other.phase == "done" for other in state.calls.values()):
            state.messages += [_result(other) for other in state.calls.values()]
            state.usage, state.cost = totals(state)
            state.calls = {}
    elif type(event) is log.Asked:
        call.reason, call.expires_at = event.reason, event.expires_at
    elif type(event) is log.Approved:
        call.approved, call.reason = True, None
    elif type(event) is log.Doubted:
        call.reason, call.running_in = event.reason, event.running_in
    elif type(event) is log.Requeued:
        if event.unstarted:
            call.attempts -= 1
        else:
            call.unsure = before == "running" and call.effect == "repeatable"
        call.not_before = event.at + event.delay if event.delay else 0
    elif type(event) is log.Blocked:
        call.child_waiting = event.waiting
    elif type(event) is log.ChildSpent:
        call.child_usage, call.child_cost = event.usage, event.cost


def may_have_acted(call: CallState) -> bool:
    return call.attempts > 0 and call.effect in ("default", "repeatable")


def _result(call: CallState) -> Message:
    if (done := call.result) is not None:
        return Message("tool", (ToolResult(call.provider_id, done.content, done.is_error, done.attachments),))
    if call.attempts and call.effect != "read_only":
        why = "Interrupted. It is not known whether this call took effect, so do not repeat it."
    else:
        why = "Interrupted. This call did not run."
    return Message.tool_result(call.provider_id, why, is_error=True)


def sendable(state: State) -> list[Message]:
    """The conversation with a result for every call, so that any provider accepts it."""
    if state.calls:
        return state.messages + [_result(call) for call in state.calls.values()]
    unopened = state.messages[-1].tool_calls
    return state.messages + [_result(CallState("", call.id, call.name, "")) for call in unopened]


def totals(state: State) -> tuple[Usage, Decimal | None]:
    usage, cost = state.usage, state.cost
    for call in state.calls.values():
        if call.child is not None:
            usage, cost = usage + call.child_usage, plus(cost, call.child_cost)
    return usage, cost


def _waits(state: State) -> bool:
    for call in state.calls.values():
        if call.phase == "queued" or call.phase == "running":
            return False
    return bool(state.calls)


def summary(state: State) -> Summary:
    waiting = 0
    for call in state.calls.values():
        if call.phase == "uncertain":
            waiting += 1
        elif call.phase == "delegated":
            waiting += call.child_waiting
        elif call.phase == "pending" and not state.closed:
            waiting += 1
    usage, cost = totals(state)
    phase: Literal["open", "suspended", "finished"]
    phase = "finished" if state.end else "suspended" if _waits(state) else "open"
    outcome = state.end.outcome if state.end else None
    return Summary(phase, outcome, waiting, state.turns, usage.total_tokens, cost)
