"""What an agent's stream yields, beside the deltas of its model's replies. Each is already in the store."""

from decimal import Decimal

from msgspec import Struct

from trimtab.core.events import StreamEvent
from trimtab.core.messages import Message
from trimtab.core.response import Usage
from trimtab.runs import log
from trimtab.runs.policy import Call
from trimtab.runs.stores.protocol import Outcome, Status


class RunStarted(Struct, frozen=True):
    run_id: str


class Restarted(Struct, frozen=True):
    """The deltas of the latest reply are void. A new reply follows."""

    reason: str


class TurnFinished(Struct, frozen=True):
    message: Message
    usage: Usage
    cost: Decimal | None


class ToolStarted(Struct, frozen=True):
    call: Call


class ToolFinished(Struct, frozen=True):
    """Also for a call that was answered without being run."""

    call: Call
    content: str
    is_error: bool


class ApprovalNeeded(Struct, frozen=True):
    call: Call


class ToolUncertain(Struct, frozen=True):
    call: Call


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
    | RunStopped
)


def announce(event: log.Event, call: Call | None) -> RunEvent | None:
    match event:
        case log.Replied(discarded=False):
            return TurnFinished(event.message, event.usage, event.cost)
        case log.Corrected():
            return Restarted("the answer was not valid")
        case log.Started() if call:
            return ToolStarted(call)
        case log.Finished() if call:
            return ToolFinished(call, event.content, event.is_error)
        case log.Asked() if call:
            return ApprovalNeeded(call)
        case log.Doubted() if call:
            return ToolUncertain(call)
    return None
