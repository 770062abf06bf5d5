"""Where a run stands: its status, what it waits for, and when it is next due.

A log says nothing of the time now, or of whether its driver is alive. So `summary` keeps what the log does
say, and stores write that beside it. `standing` adds the rest. A `Run` and a listing both call it, and so
agree.
"""

from collections.abc import Mapping
from decimal import Decimal
from typing import Literal

from msgspec import Struct

from trimtab.core.response import plus
from trimtab.runs.machine.log import Outcome
from trimtab.runs.machine.phases import Wait
from trimtab.runs.machine.state import State

Status = Literal["working", "unattended", "suspended", "finished"]
Need = Literal["pending", "uncertain", "deferred"]
"""What a call needs from outside its run. Each is also the attribute of `Run` that lists such calls."""


def need_of(wait: Wait | None, closed: bool, now: float, driven: bool) -> Need | None:
    """What a wait asks of the outside just now.

    A run that is closed asks only about what may have happened.
    """
    if wait is None or wait.kind in ("subagent", "batch"):
        return None
    if wait.kind == "running" or wait.kind == "uncertain":
        # With no driver left, nobody will ever record a running call's result.
        return None if driven and wait.kind == "running" else "uncertain"
    if (closed and wait.kind != "under_way") or (wait.due_at is not None and now >= wait.due_at):
        return None
    return "pending" if wait.kind == "pending" else "deferred"


class Summary(Struct, frozen=True):
    """What follows from a run's own log. Stores keep it with each append, so that a listing reads no log."""

    phase: Literal["open", "suspended", "finished"] = "open"
    outcome: Outcome | None = None
    may_wait: int = 0
    """How many calls have a wait. Stores index it."""
    turns: int = 0
    tokens: int | None = 0
    cost: Decimal | None = Decimal(0)
    waits: tuple[Wait, ...] = ()
    due_at: float | None = 0
    """When the run has work with no word from outside. It is 0 for a map's item that has not begun."""
    checkpoint: int = 0
    """The event from which its log can be read."""
    reason: str | None = None
    """The kind of error that ended it, in words that runs which failed alike share."""


class Standing(Struct, frozen=True):
    """Where a run stands at one moment, with its sub-agents."""

    status: Status
    outcome: Outcome | None
    needs: Mapping[Need, int]
    due_at: float | None
    tokens: int | None
    cost: Decimal | None
    under_way: int
    """How many of the deferred calls a conversation has gone on without. These outlast their runs."""

    @property
    def owes_results(self) -> bool:
        """Whether a finished run still has a call under way, or one whose result is yet to be posted."""
        return self.under_way > 0 or self.due_at is not None

    @property
    def blocked(self) -> bool:
        """Whether nothing more can happen until someone outside acts, or `due_at` comes."""
        is_closed = self.outcome is not None and self.outcome != "failed"
        return self.status == "suspended" or (is_closed and "uncertain" in self.needs)


def summary(state: State) -> Summary:
    waits: tuple[Wait, ...] = ()
    count, due_at = 0, None
    if state.waits or state.under_way:
        waits = tuple([Wait(wait.kind, wait.due_at, wait.run, calls) for wait, calls in state.waits.items()])
        count = sum(state.waits.values()) + len(state.under_way)
        later = [Wait("under_way", call.expires_at, within=call.child) for call in state.under_way.values()]
        timed = later if state.end else [*waits, *later]
        due_at = min([wait.due_at for wait in timed if wait.due_at is not None], default=None)
        waits += tuple(later)
    phase: Literal["open", "suspended", "finished"] = "finished" if state.end else "suspended"
    if state.batch is not None and not state.closed:
        waits = (Wait("batch"),)
        if state.batch.is_uncertain:  # Only a person can say whether to pay for it again.
            waits, count = (*waits, Wait("uncertain")), 1
    elif state.end is not None:
        # Messages that it left unanswered need a next run, once no call is uncertain.
        if state.closed and state.inbox and state.created.conversation and not _is_held_up(state):
            due_at = state.created.at
    elif not state.calls or state.by_phase["queued"] or state.by_phase["running"] or _must_withdraw(state):
        # It is the same from commit to commit, so older runs stay first in line for workers.
        phase, due_at = "open", max(state.not_before, state.created.at)
    outcome, tokens, reason = state.end.outcome if state.end else None, state.usage.total_tokens, None
    if state.end and (failure := state.end.failure) and failure.kind:
        reason = (failure.cause or failure.kind) + (f" (HTTP {failure.status})" if failure.status else "")
    return Summary(
        phase, outcome, count, state.turns, tokens, state.cost, waits, due_at, state.checkpoint, reason
    )


def _is_held_up(state: State) -> bool:
    parked = state.by_phase["parked"].values()
    return bool(state.by_phase["uncertain"]) or any(call.parked and call.parked.waiting for call in parked)


def _must_withdraw(state: State) -> bool:
    """Whether a call began to wait just after a message came, and so has yet to give way to it."""
    return bool(state.steering) and any(wait.kind in ("question", "deferred") for wait in state.waits)


def standing(own: Summary, children: Mapping[str, Standing], now: float, driven: bool) -> Standing:
    """`children` holds the standing of each sub-agent's run that `own.waits` names, if it is stored yet."""
    needs: list[tuple[Need, int]] = []
    times, tokens, cost, under_way = [own.due_at], own.tokens, own.cost, 0
    is_closed = own.outcome is not None and own.outcome != "failed"
    for wait in own.waits:
        child = children.get(wait.run or wait.within or "")
        if wait.within is None and (need := need_of(wait, is_closed, now, driven)):
            needs.append((need, wait.calls))
            under_way += wait.kind == "under_way"
        if wait.run is not None and own.phase != "finished":
            times.append(child.due_at if child and child.blocked else now)
        if child is None:
            continue
        under_way += child.under_way
        times.append(child.due_at if child.status == "finished" else None)
        needs += [
            (need, count) for need, count in child.needs.items() if need == "uncertain" or not is_closed
        ]
        needs += [("deferred", child.under_way)] if is_closed and child.under_way else []
        if wait.run is not None:  # The cost of one that has answered is already in its parent's.
            tokens, cost = plus(tokens, child.tokens), plus(cost, child.cost)
    counts: dict[Need, int] = {}
    for need, count in needs:
        counts[need] = counts.get(need, 0) + count
    due_at = min([at for at in times if at is not None], default=None)
    status: Status = "working" if driven else "unattended"
    if own.phase == "finished" or (own.phase == "suspended" and (due_at is None or due_at > now)):
        status = own.phase
    return Standing(status, own.outcome, counts, due_at, tokens, cost, under_way)
