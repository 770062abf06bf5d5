"""What a run does next. Everything here is decided from the record, so a restart decides the same way."""

from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct

from trimtab.runs import log
from trimtab.runs.limits import Limits
from trimtab.runs.state import CallState, State
from trimtab.runs.stores.protocol import Outcome
from trimtab.runs.tools import Tool

Tools = Mapping[str, Tool[..., Any]]
LOST = "its process stopped"
Stop = tuple[Outcome, log.Failure]


class Admit(Struct, frozen=True):
    """Put the call to the policy, and start it if that allows."""

    call: CallState


class Wait(Struct, frozen=True):
    """For a running tool, or until a time."""

    until: float | None = None


Step = log.Event | Admit | Wait | Literal["ask", "leave"]


def next_step(
    state: State,
    tools: Tools,
    limits: Limits,
    *,
    active: Collection[str],
    stop: Stop | None,
    draining: bool,
    now: float,
) -> Step:
    """`active` holds the calls that this driver started. `stop` is why the run must end, if it must."""
    if state.end is not None:
        return "leave"
    may_start = stop is None and not draining and len(active) < limits.parallel_tools
    later = None
    for call in state.calls.values():
        if call.phase == "running" and call.id not in active:
            return without_result(call, tools.get(call.tool), limits, LOST, now, delay=0)
        if call.expired(now):
            return log.Finished(now, call.id, "expired", "Not run: nobody approved the call in time.", True)
        if call.phase == "queued" and may_start:
            if call.not_before <= now:
                return Admit(call)
            later = min(later or call.not_before, call.not_before)
    if active or later:
        return Wait(later)
    if stop is not None:
        return log.Ended(now, stop[0], failure=stop[1])
    if state.calls or draining:
        return "leave"
    return Wait(state.not_before) if state.not_before > now else "ask"


def without_result(
    call: CallState,
    tool: Tool[..., Any] | None,
    limits: Limits,
    reason: str,
    now: float,
    *,
    delay: float,
    running_in: str | None = None,
) -> log.Event:
    """A started call gave no result. It runs again only if it was declared safe to, then and now."""
    if call.effect == "agent":
        return log.Requeued(now, call.id, reason)  # Its own log knows where it stands.
    if call.effect != "default" and tool is not None and tool.effect != "default":
        if call.attempts < limits.tool_attempts:
            return log.Requeued(now, call.id, reason, delay=delay)
        if call.effect == "read_only":
            return harmless_failure(call, reason, now)
    return log.Doubted(now, call.id, reason, running_in)


def harmless_failure(call: CallState, reason: str, now: float) -> log.Finished:
    """Of a read-only call, which the model can simply be told about."""
    return log.Finished(now, call.id, "failed", f"The tool failed: {reason}.", True)


def over_budget(limits: Limits, tokens: int | None, cost: Decimal | None, seconds: float) -> Stop | None:
    """The budgets that a run shares with its sub-agents."""
    for name, spent, limit in (
        ("max_tokens", tokens, limits.max_tokens),
        ("max_cost", cost, limits.max_cost),
        ("max_seconds", round(seconds, 3), limits.max_seconds),
    ):
        if limit is None:
            continue
        if spent is None:
            fix = "Give the model a price" if name == "max_cost" else "Use a provider that reports usage"
            why = f"Limits({name}={limit}) cannot be enforced, as a reply's share of it is unknown."
            return "budget_unverifiable", log.Failure(f"{why} {fix}, or lift the limit.")
        if spent >= limit:
            return _exhausted(name, spent, limit)
    return None


def out_of_turns(state: State, limits: Limits) -> Stop | None:
    """This stops tools too: none starts if no turn is left to read its result."""
    return _exhausted("max_turns", state.turns, limits.max_turns) if state.turns >= limits.max_turns else None


def _exhausted(name: str, spent: object, limit: object) -> Stop:
    why = f"The run has used {spent} of Limits({name}={limit})."
    return "budget_exhausted", log.Failure(f"{why} To go on, start another with history=run.messages.")
