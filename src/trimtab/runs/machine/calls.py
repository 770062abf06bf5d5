"""The tools' side of a run: from what happened to a call, to the events that record it."""

import hashlib
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import msgspec
from msgspec.structs import replace

from trimtab.core.errors import ToolError
from trimtab.core.messages import Attachment
from trimtab.core.response import Usage
from trimtab.core.text import well_formed
from trimtab.runs.machine import log
from trimtab.runs.machine.limits import Limits
from trimtab.runs.machine.phases import CallState
from trimtab.runs.machine.policy import Allow, Ask, AskUser, Call, Defer, Deny
from trimtab.runs.machine.standing import Standing
from trimtab.runs.machine.state import State
from trimtab.schema.values import InvalidValue, encode_result

RESULT_BYTES = 64 << 20
"""The most that is stored of one result's text, and again of its attachments."""
LOST = "its process stopped answering"
_REPEAT_DELAY = 0.1


def view(call: CallState, prefix: str = "") -> Call:
    """A call for people to read. A number keeps every digit that the tool would get."""
    try:
        arguments = _plain(call.shown or call.arguments)
    except (ValueError, ArithmeticError, RecursionError):  # The model wrote no JSON object.
        arguments = {}
    return Call(
        prefix + call.id, call.tool, arguments, call.reason, call.expires_at, call.attempts, call.choices
    )


def _number(text: str) -> object:
    return float(text) if Decimal(repr(float(text))) == Decimal(text) else Decimal(text)


_ARGUMENTS = msgspec.json.Decoder(dict[str, Any], float_hook=_number)


def fault(why: str, now: float) -> list[log.Event]:
    """Something of the user's broke, and the run must fail."""
    return [log.Faulted(now, log.Failure(well_formed(why)))]


def raised(what: str, error: BaseException) -> str:
    """An exception's text may hold secrets, so only its class is stored."""
    return f"{what} raised {type(error).__name__}. The 'trimtab' logger has the traceback."


def refused(call: CallState, how: log.How, why: str, now: float) -> list[log.Event]:
    """The call will not be run."""
    if call.lost_attempt:  # The model must not be told that nothing happened.
        return [log.Doubted(now, call.id, f"an attempt gave no result, and it may not run again: {why}")]
    return [log.Finished(now, call.id, how, well_formed(why), True)]


def after_ruling(
    run_id: str, state: State, call: CallState, ruling: Allow | Deny, effect: log.Effect, now: float
) -> list[log.Event]:
    """The policy has ruled on a call that needs no further approval."""
    if isinstance(ruling, Deny):
        return refused(call, "denied", f"Not run: {ruling.reason}", now)
    child = f"{run_id}~{call.id}~{state.created.nonce[:6]}" if effect == "agent" else None
    return [log.Started(now, call.id, effect, child)]


def key_of(agent: str, tool: str, arguments: str) -> str:
    """What two calls share if they are the same, however their JSON is spaced or ordered."""
    try:
        data = msgspec.json.encode(_plain(arguments), order="sorted")
    except (ValueError, ArithmeticError, RecursionError):
        data = arguments.encode()
    return hashlib.sha256(log.encode((agent, tool)) + data).hexdigest()[:24]


def recall(state: State, call: CallState, now: float) -> list[log.Event]:
    """In a fork, answer a new call as the original's matching call was. Nothing if there is none left."""
    if state.created.fork is None or call.approved or call.attempts:
        return []
    key = key_of(state.created.agent, call.tool, call.arguments)
    left = state.created.fork.recorded.get(key, ())[state.recalled.get(key, 0) :]
    return [replace(finished(state, call, left[0], "recorded", now), key=key)] if left else []


def ask_approval(call: CallState, ask: Ask, shown: str, limits: Limits, now: float) -> list[log.Event]:
    """The call needs a person's approval. `shown` is its arguments as they will run."""
    if call.lost_attempt:
        return refused(call, "denied", "it now needs approval", now)
    reason = None if ask.reason is None else well_formed(str(ask.reason))
    expires_at = limits.approval_seconds and now + limits.approval_seconds
    if expires_at and now + 60 <= expires_at < math.inf:
        expires_at = math.ceil(expires_at)  # So that a turn's approvals are one `Wait`.
    is_as_written = _plain(shown) == _plain(call.arguments)
    return [log.Asked(now, call.id, reason, expires_at, None if is_as_written else shown)]


def differs_from_approved(call: CallState, shown: str, again: str) -> bool:
    """Whether the arguments now decode to other values than the approver saw.

    `shown` and `again` are two decodings. A part that differs between them, such as a new UUID, is not
    compared.
    """
    return _differs(_plain(call.shown or call.arguments), _plain(shown), _plain(again))


def _plain(arguments: str) -> Any:
    return _ARGUMENTS.decode(arguments.strip() or "{}")


def _differs(approved: Any, now: Any, again: Any) -> bool:
    if isinstance(approved, dict) and isinstance(now, dict) and isinstance(again, dict):
        return any(_differs(approved.get(key), now.get(key), again.get(key)) for key in {*approved, *now})
    if all(isinstance(each, list) and len(each) == len(now) for each in (now, approved, again)):
        return any(map(_differs, approved, now, again))
    return bool(approved != now and now == again)


def output_of(value: object) -> log.Output:
    """What a tool returned, or raised as a `ToolError`. Raises `InvalidValue` if it has no JSON form."""
    if isinstance(value, Defer):
        raise InvalidValue("a Defer is no result")
    attachments: tuple[Attachment, ...] = ()
    if isinstance(value, Attachment):
        value = [value]
    if isinstance(value, list | tuple) and Attachment in map(type, value):
        attachments = tuple(item for item in value if isinstance(item, Attachment))
        value = "\n".join(encode_result(item) for item in value if not isinstance(item, Attachment))
    failed = isinstance(value, ToolError)
    return log.Output(well_formed(str(value)) if failed else encode_result(value), failed, attachments)


def after_return(
    state: State, call: CallState, output: log.Output, how: log.How, now: float
) -> list[log.Event]:
    """The body gave its result."""
    return [finished(state, call, output, "failed" if output.is_error and how == "returned" else how, now)]


def after_defer(
    state: State, call: CallState, defer: Defer, default: log.Output | None, now: float
) -> list[log.Event]:
    """The body has started something, whose result is to come from outside."""
    if call.provided is not None:
        return _provided(state, call, now)
    until = None if defer.seconds is None else now + defer.seconds
    choices = defer.choices if isinstance(defer, AskUser) else None
    return [log.Parked(now, call.id, 0, until, default, choices)]


def _provided(state: State, call: CallState, now: float) -> list[log.Event]:
    assert call.provided is not None
    return [finished(state, call, call.provided.output, "provided", now, call.provided.by)]


def result_lost(call: CallState, why: str, advice: str, how: log.How, now: float) -> list[log.Event]:
    """The body ran, but what it gave cannot be stored."""
    lost = (log.Requeued if call.effect == "read_only" else log.Doubted)(now, call.id, f"it ran, but {why}")
    if how == "late":
        return [lost]
    return [lost, *fault(f"The result of {call.tool} was lost: it ran, but {why}. {advice}", now)]


def finished(
    state: State, call: CallState, output: log.Output, how: log.How, now: float, by: str | None = None
) -> log.Finished:
    """The call's result, within the limit on its size."""
    config, content, failed = state.config, output.content, output.is_error
    limit = RESULT_BYTES if config is None or config.sets_aside else config.result_bytes
    size = len(content) if content.isascii() else len(content.encode())
    if size <= limit and output.attachments:
        size, limit = sum(len(item.data or b"") for item in output.attachments), RESULT_BYTES
    if size <= limit:
        return log.Finished(now, call.id, how, content, failed, output.attachments, by)
    # Calling an effect a failure would invite the model to repeat it.
    did = "failed" if failed else "succeeded"
    content = f"The call {did}, but its result of {size} bytes is over the limit of {limit} and was left out."
    content += " Ask for less." if call.effect == "read_only" else " Do not repeat it."
    return log.Finished(now, call.id, how, content, failed or call.effect == "read_only", by=by)


def lapsed(state: State, call: CallState, now: float) -> log.Event:
    """The time for a call's approval, or for its value, has run out."""
    if call.provided is not None:
        return _provided(state, call, now)[0]
    if call.phase == "pending":
        return log.Finished(now, call.id, "expired", "Not run: nobody approved the call in time.", True)
    return finished(state, call, default_of(call), "timed_out", now)


def default_of(call: CallState) -> log.Output:
    """The result of a deferred call for which no value came."""
    why = "No result came in time. What this call started may still be going on, so do not repeat it."
    return (call.parked and call.parked.default) or log.Output(why, True)


def on_message(state: State, now: float) -> list[log.Event]:
    """A message has come. Nothing starts that was asked for before it, and no deferred call holds it up."""
    why = "Not run: the user has sent a new message. If this call is still wanted, ask for it again."
    later = "This is under way. Its result will come in a later message, so do not repeat the call."
    events: list[log.Event] = []
    for call in state.calls.values():
        if call.child is not None:
            continue  # A sub-agent is passed the message, and withdraws its own calls.
        if call.provided is not None and call.phase in ("queued", "parked"):
            events += _provided(state, call, now)
        elif call.phase in ("queued", "pending") or call.choices is not None:
            events += refused(call, "withdrawn", why, now)
        elif call.phase == "parked":
            events += [log.Upgraded(now, 3)] if state.created.parent else []
            events.append(log.Finished(now, call.id, "under_way", later))
    return events


def after_fault(
    state: State,
    call: CallState,
    declared: log.Effect,
    limits: Limits,
    reason: str,
    running_in: str | None,
    now: float,
) -> list[log.Event]:
    """The body raised or timed out. `running_in` names this process if an attempt is still running in it."""
    if call.provided is not None:  # Its value has come, so it did start what it was to start.
        return _provided(state, call, now)
    if call.phase == "uncertain":
        return [log.Doubted(now, call.id, call.reason or reason, running_in)]
    if call.effect == "read_only":
        return [_harmless_failure(call, reason, now)]
    if _may_repeat(call, declared) and call.attempts < limits.tool_attempts:
        return [log.Requeued(now, call.id, reason, delay=_REPEAT_DELAY * 2 ** min(call.attempts - 1, 8))]
    return [log.Doubted(now, call.id, reason, running_in)]


def after_crash(
    state: State, declared: Mapping[str, log.Effect], limits: Limits, now: float
) -> list[log.Event]:
    """The run's last driver is gone, and left these calls running."""
    events: list[log.Event] = []
    for call in state.by_phase["running"].values():
        is_safe = _may_repeat(call, declared.get(call.tool, "default"))
        if call.provided is not None:
            events += _provided(state, call, now)
        elif call.effect == "agent" or (is_safe and call.attempts < limits.tool_attempts):
            events.append(log.Requeued(now, call.id, LOST))  # A sub-agent's own log knows where it stands.
        elif is_safe and call.effect == "read_only":
            events.append(_harmless_failure(call, LOST, now))
        else:
            events.append(log.Doubted(now, call.id, LOST))
    return events


def _may_repeat(call: CallState, declared: log.Effect) -> bool:
    """Whether its tool was declared safe to run again, both when it started and now."""
    return call.effect != "default" and declared != "default"


def _harmless_failure(call: CallState, reason: str, now: float) -> log.Finished:
    return log.Finished(now, call.id, "failed", f"The tool failed: {reason}.", True)


def never_began(call: CallState, reason: str, now: float) -> list[log.Event]:
    """The driver is leaving, after the call's start was recorded and before its body ran."""
    return [log.Requeued(now, call.id, reason, unstarted=True)]


def left_running(call: CallState, reason: str, running_in: str | None, now: float) -> list[log.Event]:
    """The driver is leaving while the body runs. A call that is safe to repeat is left to the next driver."""
    is_unsafe = call.effect == "default" and call.provided is None
    is_in_doubt = call.phase == "uncertain" and call.may_have_acted
    return [log.Doubted(now, call.id, reason, running_in)] if is_unsafe or is_in_doubt else []


def counts_late(call: CallState, attempt: int, succeeded: bool) -> bool:
    """Whether to record how an attempt ended, after its driver had given it up."""
    if call.effect == "repeatable":  # Its attempts are one effect, so any one's success counts.
        return call.phase == "uncertain" or succeeded
    return call.phase == "uncertain" and call.attempts == attempt


def after_subagent(
    state: State,
    call: CallState,
    child: State,
    standing: Standing,
    usage: Usage,
    is_spent: bool,
    as_output: Callable[[object], log.Output],
    now: float,
) -> list[log.Event]:
    """The call's sub-agent has stopped. `is_spent` if a budget of this run has run out too."""
    spent, end = log.ChildSpent(now, call.id, usage, standing.cost), child.end
    parked = log.Parked(now, call.id, sum(standing.needs.values()))
    if end is not None and end.failure is not None and end.outcome == "failed":
        # It may have had effects. Told of the failure, the model would delegate them again.
        return [spent, parked, log.Faulted(now, end.failure)]
    if standing.blocked or (is_spent and standing.outcome == "budget_exhausted"):
        return [spent, parked]
    if end is None:
        return [spent, *wake(call, now)]
    value: object = child.text if end.answer is None else end.answer
    if end.outcome != "completed":
        ran = ", ".join(child.tools_called)
        caution = f" It had already called {ran}; do not have that repeated." if ran else ""
        value = ToolError(f"The sub-agent ended as {end.outcome}, with no answer.{caution}")
    output = as_output(value)
    if not standing.owes_results:
        return [spent, *after_return(state, call, output, "returned", now)]
    note = "[A call of this sub-agent is under way. Its result will come later, so do not have it repeated.]"
    output = replace(output, content=f"{note}\n{output.content}")
    return [spent, log.Upgraded(now, 3), finished(state, call, output, "under_way", now)]


def subagent_broke(call: CallState, why: str, now: float) -> list[log.Event]:
    """The call's sub-agent could not be driven."""
    return [log.Parked(now, call.id), *fault(f"The sub-agent {call.tool} {why}", now)]


def wake(call: CallState, now: float) -> list[log.Event]:
    """The call's sub-agent has work to do."""
    return [log.Requeued(now, call.id, "its sub-agent can go on")]
