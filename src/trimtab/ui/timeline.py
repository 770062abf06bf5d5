"""A run's log as entries for a person to read. Entries are only ever added, so a number names one."""

from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Struct, field

from trimtab.client.steps import Setup
from trimtab.core.messages import Message, Part, ToolCall
from trimtab.runs import log
from trimtab.runs.decisions import is_lost
from trimtab.runs.state import CallState, State, apply, begin

Kind = Literal["message", "setup", "reply", "call", "failure", "correction", "resumed", "ended"]


class Entry(Struct):
    kind: Kind
    at: float
    event: log.Event
    message: Message | None = None
    parts: Sequence[Part] = ()
    """Those of the message that have no entry of their own."""
    call: CallState | None = None
    steps: list[log.CallEvent] = field(default_factory=list)
    seconds: float | None = None
    """How long the call ran, over its attempts. None if no attempt was seen to end."""

    @property
    def setup(self) -> Setup:
        assert isinstance(self.event, log.Configured)
        return msgspec.json.decode(self.event.setup, type=Setup)


def replay(events: Sequence[log.Event]) -> tuple[State, list[Entry]]:
    created, *rest = events
    assert isinstance(created, log.Created)
    state = begin(created)
    entries = [Entry("message", created.at, created, each, each.parts) for each in created.messages]
    calls: dict[str, Entry] = {}
    now = created.at
    for event in rest:
        now = event.at or now  # The first configuration has no time of its own.
        apply(state, event)
        match event:
            case log.CallEvent():
                _add_step(calls[event.call], event)
            case log.Replied(message=message):
                opened = [call for call in state.calls.values() if call.id not in calls]
                parts = [part for part in message.parts if not (opened and isinstance(part, ToolCall))]
                entries.append(Entry("reply", now, event, message, parts))
                for call in opened:  # The state goes on changing these, so they end as the calls stand.
                    calls[call.id] = Entry("call", now, event, call=call)
                    entries.append(calls[call.id])
            case log.Corrected(message=message):
                entries.append(Entry("correction", now, event, message, message.parts))
            case log.Configured():
                entries.append(Entry("setup", now, event))
            case log.AttemptFailed():
                entries.append(Entry("failure", now, event))
            case log.Resumed():
                entries.append(Entry("resumed", now, event))
            case log.Ended():
                entries.append(Entry("ended", now, event))
    return state, entries


def _add_step(entry: Entry, event: log.CallEvent) -> None:
    if isinstance(event, log.ChildSpent):
        return
    # An attempt that was lost is noticed at the next resume, which says nothing of how long it ran.
    ran = isinstance(event, log.Blocked) or (isinstance(event, log.Finished) and event.how != "settled")
    starts = [step.at for step in entry.steps if isinstance(step, log.Started)]
    if ran and starts and not isinstance(entry.steps[-1], log.Requeued | log.Asked | log.Approved):
        entry.seconds = (entry.seconds or 0) + event.at - starts[-1]
    entry.steps.append(event)


def step_text(event: log.CallEvent) -> str:
    by = f" by {name}" if (name := getattr(event, "by", None)) else ""
    match event:
        case log.Asked():
            return f"Approval asked: {event.reason}" if event.reason else "Approval asked"
        case log.Approved():
            return f"Approved{by}"
        case log.Doubted():
            return f"Uncertain: {event.reason}"
        case log.Requeued():
            return f"Retry ordered{by}" if by else f"Queued again: {event.reason}"
        case log.Blocked():
            return "The sub-agent waits for a person" if event.waiting else "The sub-agent stopped"
        case log.Finished():
            return _ENDINGS[event.how] + by
    return "Started"


_ENDINGS: dict[log.How, str] = {
    "returned": "Returned",
    "failed": "Failed",
    "invalid": "Not a valid call",
    "denied": "Denied by the policy",
    "rejected": "Rejected",
    "expired": "Not approved in time",
    "settled": "Settled",
    "late": "Returned late",
}


def call_status(call: CallState, closed: bool, unattended: bool, now: float) -> str:
    if unattended and call.phase == "running":
        return "uncertain" if is_lost(call) else "interrupted"
    if call.result is not None:
        return (
            "failed" if call.result.is_error and call.result.how in ("returned", "late") else call.result.how
        )
    if closed and call.phase != "uncertain":
        return "interrupted" if call.attempts else "not run"
    return "expired" if call.expired(now) else call.phase
