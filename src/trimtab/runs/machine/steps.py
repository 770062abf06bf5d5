"""What a driver does next, and the budgets that can stop it."""

from decimal import Decimal

from msgspec import Struct

from trimtab.runs.machine import calls, log
from trimtab.runs.machine.limits import Limits
from trimtab.runs.machine.phases import CallState
from trimtab.runs.machine.state import State
from trimtab.runs.machine.turns import ended


class Append(Struct, frozen=True):
    """Add these events to the log."""

    events: list[log.Event]


class AskModel(Struct, frozen=True):
    """Make one attempt at the next reply."""


class Check(Struct, frozen=True):
    """Put the answer to the agent's `check`."""


class Admit(Struct, frozen=True):
    """Put the call to the policy, and start it if that allows."""

    call: CallState


class Sleep(Struct, frozen=True):
    """Wait for a running tool to end, or until a time."""

    until: float | None = None


class Leave(Struct, frozen=True):
    """Give the run up: it has ended, or waits for something outside, or its driver must go."""


Step = Append | AskModel | Check | Admit | Sleep | Leave


def next_step(state: State, limits: Limits, spent: log.Ended | None, draining: bool, now: float) -> Step:
    """`spent` is the end that a budget calls for. While `draining`, nothing new starts."""
    if state.end is not None or state.batch is not None:
        return Leave()
    failed = state.fault and log.Ended(now, "failed", failure=state.fault)
    end = failed or spent or out_of_turns(state, limits, now)
    if not state.calls:
        if state.proposed is not None and not (state.has_news or state.fault):
            return Leave() if draining else Check()  # The answer is paid for, so no budget stops this.
        if end is not None:
            return Append([end])
        if state.has_news:
            return Append([log.Joined(now)])
        return Leave() if draining else Sleep(state.not_before) if state.not_before > now else AskModel()

    if state.steering and (withdrawn := calls.on_message(state, now)):
        return Append(withdrawn)
    running, later = state.by_phase["running"], None
    if end is None and not draining and len(running) < limits.parallel_tools:
        for call in state.by_phase["queued"].values():
            if call.not_before <= now:
                return Admit(call)
            later = min(later or call.not_before, call.not_before)
    if any(wait.due_at is not None and wait.due_at <= now for wait in state.waits):
        return Append([calls.lapsed(state, call, now) for call in state.calls.values() if call.expired(now)])
    if running or later:
        return Sleep(later)
    return Leave() if end is None else Append([end])


def out_of_turns(state: State, limits: Limits, now: float) -> log.Ended | None:
    """This stops tools too: none starts if no turn is left to read its result."""
    used = state.turns + state.dropped
    return _exhausted("max_turns", used, limits.max_turns, now) if used >= limits.max_turns else None


def seconds_used(state: State, now: float) -> float:
    """The time that a run has worked, while it has a driver."""
    return state.seconds + max(now - state.clock, 0)


def over_budget(
    limits: Limits, tokens: int | None, cost: Decimal | None, seconds: float, now: float
) -> log.Ended | None:
    """The end that one of the budgets calls for. A run shares these with its sub-agents."""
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
            return ended(now, "budget_unverifiable", f"{why} {fix}, or lift the limit.")
        if spent >= limit:
            return _exhausted(name, spent, limit, now)
    return None


def _exhausted(name: str, spent: object, limit: object, now: float) -> log.Ended:
    why = f"The run has used {spent} of Limits({name}={limit})."
    return ended(now, "budget_exhausted", f"{why} To go on, raise that limit and resume it.")
