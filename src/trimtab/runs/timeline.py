"""A run's log as entries for a person to read. The command line and the inspector both show these.

Entries are only ever added, so a number names one.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

from trimtab.client.setup import Setup
from trimtab.core.messages import Message, Part, ToolCall
from trimtab.runs.machine import log
from trimtab.runs.machine.phases import CallState
from trimtab.runs.machine.standing import need_of
from trimtab.runs.machine.state import State, apply, fold
from trimtab.runs.machine.turns import logged_setup

Kind = Literal["message", "setup", "reply", "call", "failure", "correction", "resumed", "ended", "compaction"]

_ENDINGS: dict[log.How, str] = {
    "returned": "returned",
    "failed": "failed",
    "invalid": "not a valid call",
    "denied": "denied by the policy",
    "rejected": "rejected",
    "expired": "not approved in time",
    "settled": "settled",
    "late": "returned late",
    "provided": "given its value",
    "timed_out": "given no value in time",
    "withdrawn": "withdrawn, as a new message came",
    "under_way": "left under way",
    "recorded": "given the result that the original run recorded",
}
_FAILED_ENDINGS = {"settled": "settled as failed", "provided": "given an error"}


class CallStep(Struct, frozen=True):
    """One thing that happened to a call."""

    event: log.CallEvent
    title: str
    """In lower case, to follow the call's id."""
    by: str | None = None

    @property
    def is_decision(self) -> bool:
        """Whether a person, or another program, made it happen."""
        how = self.event.how if isinstance(self.event, log.Finished) else None
        is_given = isinstance(self.event, log.Approved | log.Provided)
        return is_given or how in ("rejected", "settled", "provided") or self.by is not None


class Entry(Struct):
    """A message, a call with its steps, or another event of the run."""

    kind: Kind
    event: log.Event
    title: str
    text: str = ""
    message: Message | None = None
    parts: Sequence[Part] = ()
    """Those of the message that have no entry of their own."""
    call: CallState | None = None
    steps: list[CallStep] = field(default_factory=list)
    seconds: float | None = None
    """How long the call ran, over its attempts. None if no attempt was seen to end."""
    turn: int = 0
    """A reply's number, as `Run.request` takes it. For a set-up, that of the first reply under it, if any."""

    @property
    def setup(self) -> Setup:
        assert isinstance(self.event, log.Configured)
        return logged_setup(self.event)


def timeline(events: Sequence[log.Event]) -> tuple[State, list[Entry]]:
    """The state that a log folds to, and its entries."""
    state = fold(events[:1], plain=True)
    created = state.created
    entries = [Entry("message", created, each.role, "", each, each.parts) for each in created.messages]
    calls: dict[str, Entry] = {}
    setup: Entry | None = None
    names: list[str] = []
    for event in events[1:]:
        turn, target = state.calls, state.retry.target
        apply(state, event)
        if isinstance(event, log.CallEvent):
            calls[event.call].call = turn.get(event.call) or calls[event.call].call
            _add_step(calls[event.call], event)
        elif isinstance(event, log.Replied):
            opened = [call for call in state.calls.values() if call.id not in calls]
            parts = [part for part in event.message.parts if not (opened and isinstance(part, ToolCall))]
            model = event.message.origin.model if event.message.origin else "model"
            entries.append(Entry("reply", event, model, "", event.message, parts, turn=state.turns))
            if setup is not None:
                setup.turn = setup.turn or state.turns
            for call in opened:
                calls[call.id] = Entry("call", event, call.tool, call=call)
                entries.append(calls[call.id])
        elif isinstance(event, log.Configured):
            names = [each.name for each in logged_setup(event).targets]
            entries.append(setup := Entry("setup", event, f"using {', then '.join(names)}"))
        elif isinstance(event, log.AttemptFailed):
            # A conversation's run may have its set-up from the run before.
            asked = names[target] if target < len(names) else event.failure.provider
            title = f"model call failed: {asked}" if asked else "model call failed"
            entries.append(Entry("failure", event, title, event.failure.message))
        elif (entry := _entry(event)) and not entry.kind == entries[-1].kind == "resumed":
            entries.append(entry)
    for call in state.calls.values():  # An end changes calls with no event of their own.
        calls[call.id].call = call
    return state, entries


def _entry(event: log.Event) -> Entry | None:
    match event:
        case log.Corrected():
            return Entry("correction", event, "correction", event.message.text)
        case log.Dropped() if event.usage is not None:
            why = "Its reply was never read, so its cost is an estimate."
            return Entry("failure", event, "model call dropped", why)
        case log.Batched(is_uncertain=True):
            return Entry("failure", event, "batch not found", "It may have been paid for.")
        case log.Batched() if event.id is not None:
            return Entry("resumed", event, f"in the batch {event.id}")
        case log.Posted():
            title = "user, for the next run" if event.mode == "queue" else "user"
            return Entry("message", event, title, "", event.message, event.message.parts)
        case log.SetAside():
            return Entry("compaction", event, f"{'late' if event.late else 'old'} results set aside")
        case log.Summarised():
            return Entry("compaction", event, "old turns summarised", event.message.text)
        case log.Resumed():
            return Entry("resumed", event, "resumed")
        case log.Reopened():
            return Entry("resumed", event, "reopened")
        case log.Ended():
            title = event.outcome.replace("_", " ") + (f" by {event.by}" if event.by else "")
            return Entry("ended", event, title, event.failure.message if event.failure else "")
    return None


def _add_step(entry: Entry, event: log.CallEvent) -> None:
    if (title := _step_title(event, bool(entry.call and entry.call.child))) is None:
        return
    # An attempt that was lost is noticed at the next resume, which says nothing of how long it ran.
    ran = isinstance(event, log.Parked) or (
        isinstance(event, log.Finished) and event.how not in ("settled", "provided", "timed_out", "under_way")
    )
    starts = [step.event.at for step in entry.steps if isinstance(step.event, log.Started)]
    if ran and starts and not isinstance(entry.steps[-1].event, log.Requeued | log.Asked | log.Approved):
        entry.seconds = (entry.seconds or 0) + event.at - starts[-1]
    by = getattr(event, "by", None)
    entry.steps.append(CallStep(event, f"{title} by {by}" if by else title, by))


def _step_title(event: log.CallEvent, is_subagent: bool) -> str | None:
    match event:
        case log.Asked():
            return f"approval asked: {event.reason}" if event.reason else "approval asked"
        case log.Approved():
            return "approved" if event.arguments is None else f"approved with the arguments {event.arguments}"
        case log.Provided():
            return "given its value"
        case log.Parked() if not is_subagent:
            return "waits for a value" if event.choices is None else "waits for the user's answer"
        case log.Started():
            return f"started as run {event.child}" if event.child else "started"
        case log.Doubted():
            return f"uncertain: {event.reason}"
        case log.Requeued():
            return "retry ordered" if event.by else f"queued again: {event.reason}"
        case log.Parked():
            return "the sub-agent waits for a person" if event.waiting else "the sub-agent stopped"
        case log.Finished():
            return _FAILED_ENDINGS.get(event.how if event.is_error else "", _ENDINGS[event.how])
    return None


def call_status(call: CallState, closed: bool, driven: bool, now: float) -> str:
    """A word or two for where a call stands."""
    if call.result is not None:
        how = call.result.how
        if call.result.is_error and how == "settled":
            return "settled as failed"
        is_given = how in ("returned", "late", "provided", "recorded")
        return "failed" if call.result.is_error and is_given else how
    if need := need_of(call.wait, closed, now, driven):
        return need
    if closed or (call.phase == "running" and not driven):
        return "interrupted" if call.attempts else "not run"
    return "expired" if call.expired(now) else "delegated" if call.phase == "parked" else call.phase
