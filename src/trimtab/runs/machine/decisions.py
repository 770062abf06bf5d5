"""What people decide about a run, checked against its state.

A decision is only recorded, and runs nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from trimtab.core.errors import RunBusyError, StaleDecisionError, ToolDerivationError
from trimtab.core.messages import Attachment
from trimtab.core.text import well_formed
from trimtab.runs.machine import calls, log
from trimtab.runs.machine.calls import LOST, finished
from trimtab.runs.machine.phases import CallState, Phase
from trimtab.runs.machine.standing import Need, need_of
from trimtab.runs.machine.state import State
from trimtab.runs.machine.turns import logged_setup
from trimtab.schema.jsontext import dump, parse
from trimtab.schema.values import InvalidValue, TypeCodec

_WORDS: dict[Phase, str] = {
    "queued": "is waiting for the run to be resumed",
    "pending": "awaits approval",
    "running": "is running",
    "uncertain": "is uncertain",
    "parked": "waits for a sub-agent or a value",
    "done": "already has its result",
}


def open_call(state: State, run_id: str, call_id: str, need: Need, now: float) -> CallState:
    """The call, if it still has this need."""
    call = state.calls.get(call_id)
    phase: Phase = "parked" if need == "deferred" else need
    if call is None:
        why = f"is not open. Calls that are {need}: {', '.join(state.by_phase[phase]) or 'none'}"
    elif call.result is not None and call.result.how == "withdrawn":
        why = "was withdrawn, as the user has sent a new message"
    elif state.closed and need != "uncertain":
        why = "will not run, as the run has finished"
    elif call.expired(now):
        why = "was not approved in time. Resume the run, and the model will be told"
    elif call.phase != phase:
        why = ("has been approved, and " if call.approved and need == "pending" else "") + _WORDS[call.phase]
    else:
        return call
    raise StaleDecisionError(
        f"Call {call_id!r} of run {run_id!r} {why}. Load the run again to see where it stands.", run_id=run_id
    )


def approve(
    state: State, call: CallState, edits: Mapping[str, Any] | None, by: str | None, now: float
) -> log.Approved:
    """`edits` replace some of the arguments.

    Raises `InvalidValue` if the tool's logged schema refuses them.
    """
    if edits is None or edits == {}:
        return log.Approved(now, call.id, by)
    if not isinstance(edits, Mapping) or not all(isinstance(name, str) for name in edits):
        raise InvalidValue(f"the arguments must be a dict by name, not {type(edits).__name__}")
    try:
        changed = parse(dump(dict(edits)))
    except TypeError as error:
        raise InvalidValue(f"the arguments are not JSON values ({error})") from None
    arguments, shown = (
        dump(parse(text.strip() or "{}") | changed) for text in (call.arguments, call.shown or call.arguments)
    )
    for tool in logged_setup(state.config).tools if state.config else ():
        if tool.name == call.tool:
            # Null for an optional argument means that it is left out.
            required = tool.parameters.get("required", ())
            given = {k: v for k, v in parse(arguments).items() if v is not None or k in required}
            with suppress(ToolDerivationError):  # Only its server can check such a schema.
                TypeCodec({"type": "object", **tool.parameters}).decode(dump(given))
    return log.Approved(now, call.id, by, arguments, None if shown == arguments else shown)


def reject(call: CallState, reason: str, by: str | None, now: float) -> log.Event:
    why = well_formed(f"Not run: a person rejected the call. {reason}".strip())
    return log.Finished(now, call.id, "rejected", why, True, by=by)


def settle(state: State, call: CallState, output: log.Output, by: str | None, now: float) -> log.Event:
    return finished(state, call, output, "settled", now, by)


def provide(
    state: State, call_id: str, output: log.Output, by: str | None, now: float
) -> list[log.Event] | None:
    """The events for a deferred call's value. None if the call cannot take one now.

    A webhook may come before the body has returned, or after its process has died, and is kept then too.
    """
    if (later := state.under_way.get(call_id)) and later.child is None and not later.expired(now):
        return [log.Provided(now, call_id, output, by)]
    call = state.calls.get(call_id)
    if call is None or call.child is not None or not call.attempts or call.provided or call.expired(now):
        return None
    is_over = state.closed and not state.may_reopen
    if call.phase in ("done", "pending") or (is_over and call.phase != "uncertain"):
        return None
    if call.phase == "running":
        return [log.Provided(now, call.id, output, by)]
    return [finished(state, call, output, "provided", now, by)]


def check_answer(call: CallState | None, value: object) -> None:
    """Raises `InvalidValue` unless `value` can answer this call, if it is a question."""
    if call is None or call.choices is None or isinstance(value, Exception):
        return
    if not isinstance(value, str) or (call.choices and value not in call.choices):
        wanted = f"one of {', '.join(map(repr, call.choices))}" if call.choices else "a str"
        raise InvalidValue(f"the answer must be {wanted}, not {str(value)[:60]!r}")


def was_provided(events: Sequence[log.Event], call_id: str, output: log.Output) -> bool:
    """Whether this very value has been given before, as when a webhook is sent again."""
    for event in events:
        if isinstance(event, log.Provided) and event.call == call_id:
            return event.output == output
        if isinstance(event, log.Finished) and event.call == call_id and event.how == "provided":
            return log.Output(event.content, event.is_error, event.attachments) == output
    return False


def post(state: State, posted: log.Posted) -> list[log.Event]:
    """The events for a message that comes while the run is open.

    Those that withdraw calls follow from them. Sub-agents are woken, so that the run is due until each has
    been passed the message. Any message has a failed run try again, and so wakes those that may have failed
    it.
    """
    if state.closed or (posted.mode != "steer" and state.end is None):
        return [posted]
    parked, now = state.by_phase["parked"].values(), posted.at
    events = [event for call in parked if call.child is not None for event in calls.wake(call, now)]
    if posted.mode != "steer":
        return [posted, *events]
    for question in [call for call in parked if call.choices is not None and not call.provided][:1]:
        files = tuple([part for part in posted.message.parts if isinstance(part, Attachment)])
        answer = log.Output(posted.message.text, False, files)
        events.append(finished(state, question, answer, "provided", now))
        posted = replace(posted, mode="answer")
        events += [log.Upgraded(now, 3)] if any(wait.run for wait in state.waits) else []
    return [posted, *events]


def hear(state: State, posted: log.Posted) -> list[log.Event]:
    """A sub-agent's events for a message to its conversation. None if it has that already."""
    if state.closed or posted.id in state.message_ids:
        return []
    return post(state, replace(posted, mode="steer", digest=posted.digest or ""))  # So its id is remembered.


def withdraw(state: State, now: float) -> list[log.Event]:
    return calls.on_message(state, now) if state.steering and not state.closed else []


def supersede(state: State, now: float, *, handed_over: bool = False) -> list[log.Event]:
    """Another run is to follow on from this one. Most runs can take no more anyway, and need no event."""
    is_needed = state.inbox if handed_over else not state.is_superseded and (state.may_reopen or state.calls)
    return [log.Superseded(now, handed_over)] if is_needed else []


def timed_out(state: State, now: float) -> list[log.Event]:
    """Give each call that is under way, and whose time is up, its default."""
    late = [call for call in state.under_way.values() if call.expired(now) and not call.provided]
    return [log.Provided(now, call.id, calls.default_of(call)) for call in late]


def delivered(state: State, call_id: str, now: float) -> list[log.Event]:
    return [log.Delivered(now, call_id)] if call_id in state.under_way else []


def subagent_ended(state: State, child: str, now: float) -> list[log.Event]:
    """The sub-agent may no longer hold up this run, or the messages that this run has left unanswered."""
    parked = [call for call in state.by_phase["parked"].values() if call.child == child]
    if state.closed:
        return [log.Parked(now, call.id) for call in parked if state.inbox]
    return [event for call in parked for event in calls.wake(call, now)]


def held_up(state: State, uncertain: Mapping[str, int], now: float) -> list[log.Event]:
    """Note how many uncertain calls each sub-agent has, so that an ended run is not due meanwhile."""
    return [
        log.Parked(now, call.id, count)
        for call in state.by_phase["parked"].values()
        if call.parked and not call.parked.waiting and (count := uncertain.get(call.child or ""))
    ]


def takes_no_value(state: State, run_id: str, call_id: str, now: float) -> StaleDecisionError:
    if (call := state.under_way.get(call_id) or state.calls.get(call_id)) is None:
        ids = [id for id, each in (state.under_way | state.by_phase["parked"]).items() if each.child is None]
        why = f"is not open, or has had another value. Calls that are deferred: {', '.join(ids) or 'none'}"
    elif not call.provided and (call.expired(now) or state.closed):
        why = "has stopped waiting for a value"
    elif call.provided or call.phase == "done":
        why = "has had another value"
    else:
        why = "is not waiting for a value"
    why = f"Call {call_id!r} of run {run_id!r} {why}. Nothing was changed."
    return StaleDecisionError(why, run_id=run_id)


def retry(
    state: State, run_id: str, call: CallState, is_alive: Callable[[str], bool], by: str | None, now: float
) -> log.Event:
    if state.closed:
        why = f"Run {run_id!r} has finished, so call {call.id!r} cannot run again. Settle it instead."
        raise StaleDecisionError(why, run_id=run_id)
    if call.running_in is not None and is_alive(call.running_in):
        raise RunBusyError(
            f"Call {call.id!r} of run {run_id!r} ({call.tool}) is still running, so a retry could do it "
            "twice. Wait: its result will settle it.",
            run_id=run_id,
        )
    return log.Requeued(now, call.id, "a person asked", by)


def cut_off(state: State, now: float) -> list[log.Event]:
    """Mark as uncertain the calls that a dead driver left running, so that a person can decide them."""
    running = state.by_phase["running"].values()
    return [
        log.Doubted(now, call.id, LOST) for call in running if need_of(call.wait, state.closed, now, False)
    ]


def check_cancellable(state: State, run_id: str) -> None:
    if state.end is not None and state.end.outcome not in ("failed", "cancelled"):
        why = f"Run {run_id!r} has already finished as {state.end.outcome}, so there is nothing to cancel."
        raise StaleDecisionError(why, run_id=run_id)


def cancel(state: State, by: str | None, now: float) -> list[log.Event]:
    why = f"The run was cancelled{f' by {by}' if by else ''}. Its messages can start a follow-up run."
    return [] if state.closed else [log.Ended(now, "cancelled", failure=log.Failure(why), by=by)]
