"""What a page asks a person, and what their answer does. A form decides only what it showed."""

import hashlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from trimtab.core.errors import ConfigurationError, StaleDecisionError, ToolError
from trimtab.runs import past
from trimtab.runs.definition import Definition
from trimtab.runs.journal import Snapshot
from trimtab.runs.machine import calls, turns
from trimtab.runs.machine.phases import CallState
from trimtab.runs.machine.standing import Need
from trimtab.runs.machine.state import State
from trimtab.runs.run import Run
from trimtab.schema.jsontext import InvalidValue, dump, parse

DONE = {
    "approve": "Approved",
    "reject": "Rejected",
    "settle": "Settled",
    "settle-failed": "Settled as failed",
    "retry": "Retry ordered",
    "provide": "Value given",
    "provide-error": "Error given",
    "fork": "Forked",
    "cancel": "Cancelled",
    "resume": "Resuming",
}


class Question(Struct, frozen=True):
    """A call that waits for a person: to approve it, to settle it, or to give it a value."""

    need: Need
    run_id: str
    """The run that made the call, which may be a sub-agent's."""
    agent: str
    call: CallState
    reason: str | None
    seal: str
    closed: bool
    redacts: bool


def seal(state: State, call: CallState | None = None) -> str:
    """Names one incarnation of a run, or one attempt at a call in it. Ids alone can be used again."""
    shown = call and (call.id, call.phase == "pending", call.attempts, call.tool, call.arguments, call.shown)
    return hashlib.sha256(msgspec.json.encode((state.created.nonce, shown))).hexdigest()[:32]


def questions(snapshot: Snapshot) -> Iterator[Question]:
    """All that a run and its sub-agents ask of a person."""
    for need in ("uncertain", "pending", "deferred"):
        for _, run, call in snapshot.calls(need):
            state, reason = run.state, call.reason or (calls.LOST if need == "uncertain" else None)
            redacts = bool(state.config and state.config.redacts)
            yield Question(
                need, run.id, state.created.agent, call, reason, seal(state, call), state.closed, redacts
            )


def decide(snapshot: Snapshot, agent: Definition | None, form: Mapping[str, str], by: str) -> str | None:
    """Record what a form says. Returns the id of the run that it began, if any.

    `snapshot` must be fresh. The run's own methods then refuse any change between it and the write.
    """
    run: Run[Any] = Run(snapshot, agent)
    state, action, call_id = snapshot.state, form.get("action"), form.get("call", "")
    if action not in DONE:
        raise ConfigurationError(f"There is no action {action!r}. Use one of: {', '.join(DONE)}.")
    if agent is None and action in ("resume", "fork"):
        raise ConfigurationError(f"The inspector has no agent {run.agent!r}. Name it to `trimtab ui`.")
    call = state.calls.get(call_id) or state.under_way.get(call_id)
    if form.get("seal") != seal(state, call) or (call is None) != (action in ("cancel", "resume", "fork")):
        raise _stale(run.id)
    text = form.get("text", "").replace("\r\n", "\n")  # Browsers send every line break as CRLF.
    # A choice is sent by its number, so that no browser can alter it.
    if call and call.choices and action == "provide":
        text = {str(n): choice for n, choice in enumerate(call.choices)}.get(form.get("choice", ""), text)
    if state.config and len(text.encode()) > (limit := state.config.result_bytes):
        raise ConfigurationError(f"The text is over the limit of {limit:,} bytes. Shorten it.")
    if action.startswith(("settle", "provide")) and not text.strip():
        raise ConfigurationError("Write the result first. The model reads it as what the call gave.")
    match action:
        case "approve" if call:
            run.approve(call_id, by, arguments=_edits(call, form.get("arguments")))
        case "reject":
            run.reject(call_id, text, by)
        case "settle" | "settle-failed":
            run.settle(call_id, text if action == "settle" else ToolError(text), by)
        case "provide" | "provide-error":
            run.provide(call_id, text if action == "provide" else ToolError(text), by)
        case "retry":
            run.retry(call_id, by)
        case "cancel":
            run.cancel(by)
        case "resume":
            _reopen(snapshot)
        case "fork":
            return _fork(snapshot, form.get("turn", ""), form.get("name", ""))
    return None


def _edits(call: CallState, text: str | None) -> dict[str, Any] | None:
    """The arguments that differ from those that were shown. One that was deleted is left out."""
    if text is None:
        return None
    try:
        shown, given = parse((call.shown or call.arguments).strip() or "{}"), parse(text)
    except InvalidValue as error:
        raise InvalidValue(f"Nothing was approved, as the arguments cannot be read: {error}") from None
    if not isinstance(given, dict):
        raise InvalidValue("Nothing was approved. Write the arguments as a JSON object, by name.")
    changed = {
        name: value for name, value in given.items() if name not in shown or dump(value) != dump(shown[name])
    }
    return dict.fromkeys(shown.keys() - given.keys()) | changed


def _reopen(run: Snapshot) -> None:
    """Make a failed run due, so that a worker takes it up."""
    if run.standing.outcome != "failed":
        raise _stale(run.id)
    journal, now = run.journal(), time.time()
    journal.add(turns.on_resume(run.state, now))
    for call in run.state.by_phase["parked"].values():
        if call.child is not None:  # Its sub-agent may be what failed.
            journal.add(calls.wake(call, now))
    # `release` clears the count of its crashes, for which a worker would give it up again at once.
    if not run.store.append(journal.commit(release=True, wake=run.id)):
        raise _stale(run.id)


def _fork(run: Snapshot, turn: str, name: str) -> str:
    """Store a fork for a worker to drive. The same form sent twice names the same fork."""
    if not turn.isdecimal() or len(turn) > 9:
        raise ConfigurationError(f"{turn[:20]!r} is not a turn. Use a whole number, from 1.")
    id = name.strip() or f"{run.id[:450]}-fork-{turn}"
    new = past.fork(run.store, run.id, int(turn), run.state.created.agent, id)
    if (stored := run.store.info(id)) is not None:
        new.check(stored)
    run.store.submit([new.as_submitted()])
    return id


def _stale(run_id: str) -> StaleDecisionError:
    return StaleDecisionError(
        "Nothing was recorded: this has been decided or has changed since the page showed it. "
        "Look at the run as it stands now.",
        run_id=run_id,
    )
