"""What a page asks a person, and what their answer does. A form decides only what it showed."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from trimtab.core.errors import ConfigurationError, StaleDecisionError, ToolError
from trimtab.runs.limits import Limits
from trimtab.runs.run import Run
from trimtab.runs.state import CallState, State

DONE = {
    "approve": "Approved",
    "reject": "Rejected",
    "settle": "Settled",
    "settle-failed": "Settled as failed",
    "retry": "Retry ordered",
    "cancel": "Cancelled",
    "resume": "Resuming",
}


class Question(Struct, frozen=True):
    """A call that waits for a person: for approval if it is pending, and otherwise to be settled."""

    run_id: str
    """The run that made the call, which may be a sub-agent's."""
    agent: str
    call: CallState
    reason: str | None
    seal: str
    closed: bool


def seal(state: State, call: CallState | None = None) -> str:
    """Names one incarnation of a run, or one attempt at a call in it. Ids alone can be used again."""
    shown = call and (call.id, call.phase == "pending", call.attempts, call.tool, call.arguments)
    return hashlib.sha256(msgspec.json.encode((state.created.nonce, shown))).hexdigest()[:32]


def questions(run: Run[Any], load: Callable[[str], Run[Any]]) -> Iterator[Question]:
    state = run.journal().state
    reasons = {call.id: call.reason for call in (*run.uncertain, *run.pending)}
    through = {id.partition("/")[0] for id in reasons}
    for call in state.calls.values():
        if call.id in reasons:
            yield Question(run.id, run.agent, call, reasons[call.id], seal(state, call), state.closed)
        elif call.id in through and call.child is not None:
            yield from questions(load(call.child), load)


def decide(run: Run[Any], form: Mapping[str, str], by: str) -> None:
    """`run` must be freshly loaded. Its own methods then refuse any change between that and the write."""
    state, action, call_id = run.journal().state, form.get("action"), form.get("call", "")
    if action not in DONE:
        raise ConfigurationError(f"There is no action {action!r}. Use one of: {', '.join(DONE)}.")
    call = state.calls.get(call_id)
    if form.get("seal") != seal(state, call) or (call is None) != (action in ("cancel", "resume")):
        raise StaleDecisionError(
            "Nothing was recorded: this has been decided or has changed since the page showed it. "
            "Look at the run as it stands now.",
            run_id=run.id,
        )
    text = form.get("text", "").replace("\r\n", "\n")  # Browsers send every line break as CRLF.
    if len(text.encode()) > (limit := Limits().tool_result_bytes):
        raise ConfigurationError(f"The text is over the limit of {limit:,} bytes. Shorten it.")
    if action in ("settle", "settle-failed") and not text.strip():
        raise ConfigurationError("Write what happened first. The model reads it as the call's result.")
    match action:
        case "approve":
            run.approve(call_id, by)
        case "reject":
            run.reject(call_id, text, by)
        case "settle":
            run.settle(call_id, text, by)
        case "settle-failed":
            run.settle(call_id, ToolError(text), by)
        case "retry":
            run.retry(call_id, by)
        case "cancel":
            run.cancel(by)
