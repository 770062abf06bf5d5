"""What an agent's stream yields, beside the deltas of its model's replies. Each is already in the store."""

from collections.abc import Mapping
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from trimtab.core.events import StreamEvent
from trimtab.core.messages import Message
from trimtab.core.response import Usage
from trimtab.runs.machine import log
from trimtab.runs.machine.calls import view
from trimtab.runs.machine.log import Outcome
from trimtab.runs.machine.phases import CallState
from trimtab.runs.machine.policy import Call
from trimtab.runs.machine.standing import Status


class RunStarted(Struct, frozen=True):
    """The first event: a driver has taken the run up."""

    run_id: str


class Restarted(Struct, frozen=True):
    """The deltas of the latest reply are void. A new reply follows."""

    reason: str


ASKED_AGAIN = Restarted("the reply is being asked for again")


class TurnFinished(Struct, frozen=True):
    """The model's reply is whole."""

    message: Message
    usage: Usage
    cost: Decimal | None


class ToolStarted(Struct, frozen=True):
    """A call's body has been started."""

    call: Call


class ToolFinished(Struct, frozen=True):
    """A call has its result, also if it was answered without being run."""

    call: Call
    content: str
    is_error: bool


class ApprovalNeeded(Struct, frozen=True):
    """A call waits for a person's approval."""

    call: Call


class ToolUncertain(Struct, frozen=True):
    """A call gave no result, and may have had its effect."""

    call: Call


class ToolDeferred(Struct, frozen=True):
    """A call waits for a value from outside, or for the user's answer."""

    call: Call


class MessageReceived(Struct, frozen=True):
    """A run was given a message. Only `follow` tells of these."""

    message: Message
    id: str | None = None
    """The id that its sender gave it."""


class RunStopped(Struct, frozen=True):
    """The last event: the run has finished, or waits."""

    run_id: str
    status: Status
    outcome: Outcome | None


RunEvent = (
    StreamEvent
    | RunStarted
    | Restarted
    | TurnFinished
    | ToolStarted
    | ToolFinished
    | ApprovalNeeded
    | ToolUncertain
    | ToolDeferred
    | MessageReceived
    | RunStopped
)


def announce(event: log.Event, calls: Mapping[str, CallState]) -> RunEvent | None:
    """What a stream says of a stored event. `calls` are those of its turn."""
    match event:
        case log.Replied(discarded=False):
            return TurnFinished(event.message, event.usage, event.cost)
        case log.Corrected(slip=False):
            return Restarted("the answer was not valid")
        case log.Started():
            return ToolStarted(view(calls[event.call]))
        case log.Finished():
            return ToolFinished(view(calls[event.call]), event.content, event.is_error)
        case log.Asked():
            return ApprovalNeeded(view(calls[event.call]))
        case log.Doubted():
            return ToolUncertain(view(calls[event.call]))
        case log.Parked() if calls[event.call].child is None:
            return ToolDeferred(
                replace(view(calls[event.call]), expires_at=event.until, choices=event.choices)
            )
    return None
