"""The life of one tool call: its phases, and what each event makes of it.

One rule carries the promise that nothing is done twice: a call leaves `running` for `queued` only if its
body never began or its tool was declared safe to run again, and leaves `uncertain` only by a person's word or
its own late result.
"""

from __future__ import annotations

from collections.abc import Iterable
from decimal import Decimal
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from trimtab.core.messages import Message, ToolResult
from trimtab.core.response import Usage
from trimtab.runs.machine import log

Phase = Literal["queued", "pending", "running", "uncertain", "parked", "done"]

TRANSITIONS: dict[tuple[Phase, type[log.CallEvent]], Phase] = {
    ("queued", log.Asked): "pending",
    ("queued", log.Started): "running",
    ("queued", log.Finished): "done",
    ("queued", log.Doubted): "uncertain",
    ("queued", log.Parked): "parked",
    ("pending", log.Approved): "queued",
    ("pending", log.Finished): "done",
    ("running", log.Finished): "done",
    ("running", log.Requeued): "queued",
    ("running", log.Doubted): "uncertain",
    ("running", log.Parked): "parked",
    ("running", log.ChildSpent): "running",
    ("running", log.Provided): "running",
    ("uncertain", log.Finished): "done",
    ("uncertain", log.Requeued): "queued",
    ("uncertain", log.Doubted): "uncertain",
    ("uncertain", log.Parked): "parked",
    ("parked", log.Finished): "done",
    ("parked", log.Requeued): "queued",
    ("parked", log.Parked): "parked",
    ("parked", log.ChildSpent): "parked",
}
PHASES: tuple[Phase, ...] = get_args(Phase)
NOTHING = Usage(0, 0, 0, 0, 0)
FREE = Decimal(0)
NOT_RUN = "Interrupted. This call did not run."
NOT_KNOWN = "Interrupted. It is not known whether this call took effect, so do not repeat it."
_NOT_YET = "This call has not run yet, and still may. Do not repeat it."


class Wait(Struct, frozen=True, omit_defaults=True):
    """What holds up one call, several alike, or the next reply."""

    kind: Literal["pending", "uncertain", "deferred", "question", "under_way", "running", "subagent", "batch"]
    due_at: float | None = None
    """When the wait ends by itself."""
    run: str | None = None
    """The sub-agent's."""
    calls: int = 1
    within: str | None = None
    """The run of a sub-agent that has answered, and holds calls that are still under way."""


class CallState(Struct):
    """Where one tool call stands. Each event makes a new one, so that snapshots can share them."""

    id: str
    """Unique in the run, unlike the provider's id."""
    provider_id: str
    tool: str
    arguments: str
    phase: Phase = "queued"
    shown: str | None = None
    """The arguments as an approver was shown them, if not as the model wrote them."""
    approved: bool = False
    unedited: str | None = None
    """The model's own arguments, if a person has changed them."""
    effect: log.Effect = "default"
    attempts: int = 0
    lost_attempt: bool = False
    """An attempt of a repeatable call ended without a result, and no person has looked at it since."""
    not_before: float = 0
    reason: str | None = None
    expires_at: float | None = None
    running_in: str | None = None
    child: str | None = None
    """The id of its sub-agent's run."""
    child_usage: Usage = NOTHING
    child_cost: Decimal | None = FREE
    parked: log.Parked | None = None
    provided: log.Provided | None = None
    result: log.Finished | None = None

    def expired(self, now: float) -> bool:
        return self.phase in ("pending", "parked") and self.expires_at is not None and now >= self.expires_at

    @property
    def is_edited(self) -> bool:
        return self.unedited is not None

    @property
    def may_have_acted(self) -> bool:
        return self.attempts > 0 and self.effect in ("default", "repeatable")

    @property
    def wait(self) -> Wait | None:
        """What it waits for, if that can ever matter to anyone but its driver."""
        if self.child is not None:
            return None if self.phase == "done" else Wait("subagent", run=self.child)
        if self.phase == "running":
            return _RUNNING if self.effect == "default" and self.provided is None else None
        if self.phase == "parked":
            return Wait("deferred" if self.choices is None else "question", self.expires_at)
        if self.phase == "pending":
            return Wait("pending", self.expires_at)
        return Wait("uncertain") if self.phase == "uncertain" else None

    @property
    def choices(self) -> tuple[str, ...] | None:
        """Not None if it is a question that waits for the user."""
        return self.parked.choices if self.parked and self.phase == "parked" else None


_RUNNING = Wait("running")


def moved(old: CallState, event: log.CallEvent) -> CallState:
    """The call after an event that its phase admits."""
    if old.provided is not None and type(event) is log.Doubted:  # Its value shows that it took effect.
        event = log.Parked(event.at, old.id)
    call = replace(old, phase=TRANSITIONS[old.phase, type(event)])
    if type(event) is log.Started:
        call.attempts += 1
        call.effect, call.child, call.reason, call.running_in = event.effect, event.child, None, None
    elif type(event) is log.Finished:
        call.result, call.lost_attempt = event, False
    elif type(event) is log.Asked:
        call.reason, call.expires_at, call.shown = event.reason, event.expires_at, event.shown
        call.approved = False
    elif type(event) is log.Approved:
        call.approved, call.reason = True, None
        if event.arguments is not None:
            call.unedited = old.arguments if old.unedited is None else old.unedited
            call.arguments, call.shown = event.arguments, event.shown
    elif type(event) is log.Doubted:
        call.reason, call.running_in = event.reason, event.running_in
    elif type(event) is log.Requeued:
        if event.unstarted:
            call.attempts -= 1
        else:
            call.lost_attempt = old.phase == "running" and call.effect == "repeatable"
        call.not_before = event.at + event.delay if event.delay else 0
    elif type(event) is log.Parked:
        call.parked, call.expires_at, call.lost_attempt, call.reason = event, event.until, False, None
        if call.provided is not None:  # Its value came while this event was on its way to the store.
            call.expires_at = event.at
    elif type(event) is log.Provided:
        call.provided = event
    elif type(event) is log.ChildSpent:
        call.child_usage, call.child_cost = event.usage, event.cost
    return call


def effect_line(call: CallState) -> str | None:
    """What a call that is done may have changed, in a line. None if nothing."""
    done = call.result
    if done is None or not call.attempts or call.effect == "read_only" or done.how == "withdrawn":
        return None
    return f"{call.tool}({call.arguments[:200]}) {'failed:' if done.is_error else '->'} {done.content[:60]!r}"


def cut_off_effects(calls: Iterable[CallState]) -> list[tuple[str, str]]:
    """The tool and the line of each call that began, may have changed something, and has no result."""
    begun = [call for call in calls if call.result is None and call.attempts and call.effect != "read_only"]
    return [(call.tool, f"{call.tool}({call.arguments[:200]}) began, and was cut off") for call in begun]


def result_message(call: CallState) -> Message:
    """What the model reads of a call that is done."""
    done = call.result
    assert done is not None
    content = done.content
    if call.is_edited:
        content = f"[A person changed this call's arguments to: {call.shown or call.arguments}]\n{content}"
    return Message("tool", (ToolResult(call.provider_id, content, done.is_error, done.attachments),))


def closing_note(call: CallState, closed: bool, open_in: str | None) -> Message:
    """The call's result, or a truthful note in its place."""
    if call.result is not None:
        return result_message(call)
    note = NOT_KNOWN if call.attempts and call.effect != "read_only" else NOT_RUN if closed else _NOT_YET
    return Message("tool", (ToolResult(call.provider_id, note, True, (), open_in),))
