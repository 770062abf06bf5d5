"""What a driven run shares with the runs above and below it: budgets, cancellation and leaving."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from trimtab.core.errors import TrimtabError, UnknownRunError
from trimtab.core.process import warn
from trimtab.core.response import plus
from trimtab.runs import chain
from trimtab.runs.definition import Definition, context_of
from trimtab.runs.driver.jobs import Job
from trimtab.runs.journal import Journal, Snapshot
from trimtab.runs.machine import calls, decisions, log
from trimtab.runs.machine.phases import CallState
from trimtab.runs.machine.steps import over_budget, seconds_used


class Family:
    """One run's place among its parent and the sub-agents of its turn, while they are driven."""

    def __init__(
        self, journal: Journal, agent: Definition, parent: Family | None, draining: Callable[[], bool]
    ) -> None:
        self.children: dict[str, Family] = {}
        self.gone = False
        self._journal = journal
        self._agent, self._context = agent, None
        self._parent = parent
        self.draining = draining
        """Whether this driver, or one above it, must start nothing new and leave."""
        self._root: Journal = parent._root if parent else journal
        if parent is not None:
            parent.children[journal.run_id] = self

    def set_up(self, agent: Definition, context: Any) -> None:
        """`agent` has plain values in place of its functions."""
        self._agent, self._context = agent, context

    def cancelled(self) -> bool:
        """Whether this run, or one above it, has been cancelled. It reads the store."""
        info = self._journal.store.info(self._journal.run_id)
        return bool((info and info.outcome == "cancelled") or (self._parent and self._parent.cancelled()))

    def word_from_above(self, now: float) -> list[log.Event]:
        """A sub-agent's events for a cancellation or a message that has not reached it.

        It reads the store.
        """
        state, root = self._journal.state, self._root
        if self._parent is not None and self._parent.cancelled():
            return decisions.cancel(state, None, now)
        if root.state.created.conversation is not None and _may_have_a_message(root):
            for posted in Journal.read(root.store, root.run_id).state.steering:
                if not state.closed and posted.id not in state.message_ids:
                    return decisions.hear(state, self._from_the_top(posted))
        return []

    def _from_the_top(self, posted: log.Posted) -> log.Posted:
        """A message to the conversation, after the `redact` of each agent from there down to this one."""
        if (parent := self._parent) is None:
            return posted
        return parent._for(self._agent, self._journal.run_id, parent._from_the_top(posted))

    def _for(self, child: Definition, run_id: str, posted: log.Posted) -> log.Posted:
        context = context_of(run_id, self._journal.state.created.labels, self._context)
        return child.passed_down(self._agent, context, posted)

    def pass_down(self) -> None:
        """Give the run's new messages to its sub-agents. It reads and writes the store."""
        store, state = self._journal.store, self._journal.state
        for call in state.calls.values() if state.steering else ():
            if call.child and call.phase != "done" and (child := self._agent.subagent(call.tool)):
                with suppress(UnknownRunError):
                    chain.tell(
                        store, call.child, [self._for(child, call.child, p) for p in state.steering], child
                    )

    def over_budget(self, now: float) -> log.Ended | None:
        """The end that a budget of this run, or of one above it, calls for."""
        limits = self._agent.limits
        if limits.max_tokens or limits.max_cost or limits.max_seconds:
            state = self._journal.state
            seconds = state.seconds if state.end else seconds_used(state, now)
            if end := over_budget(limits, *self._spent(), seconds, now):
                return end
        return self._parent.over_budget(now) if self._parent else None

    def seconds_left(self, now: float) -> float:
        limit = self._agent.limits.max_seconds
        left = limit - seconds_used(self._journal.state, now) + 0.01 if limit else math.inf
        return min(left, self._parent.seconds_left(now)) if self._parent else left

    def _spent(self) -> tuple[int | None, Decimal | None]:
        state = self._journal.state
        tokens, cost = state.usage.total_tokens, state.cost
        for call in list(state.calls.values()):
            if call.child is not None and call.phase != "done":
                child = self.children.get(call.child)
                more = child._spent() if child else (call.child_usage.total_tokens, call.child_cost)
                tokens, cost = plus(tokens, more[0]), plus(cost, more[1])
        return tokens, cost

    def wake(self, now: float) -> list[log.Event]:
        """Queue again each parked call whose sub-agent can go on. It reads the store."""
        events = []
        for call in self._journal.state.by_phase["parked"].values():
            try:
                if call.child is None or Snapshot.load(self._journal.store, call.child).standing.blocked:
                    continue
            except UnknownRunError:
                pass
            events += calls.wake(call, now)
        return events

    def after_job(
        self, call: CallState, job: Job, as_output: Callable[[object], log.Output], now: float
    ) -> list[log.Event]:
        """The events for a sub-agent's job that has ended. Its value is None if it was told to stop."""
        if isinstance(child := job.value, Snapshot):
            is_spent, how = self.over_budget(now) is not None, (child.state, child.standing, child.usage)
            return calls.after_subagent(self._journal.state, call, *how, is_spent, as_output, now)
        if job.error is None:
            return calls.wake(call, now)
        if isinstance(job.error, TrimtabError):
            return calls.subagent_broke(call, f"could not run: {job.error}", now)
        warn("The sub-agent %s raised", call.tool, error=job.error)
        return calls.subagent_broke(call, f"raised {type(job.error).__name__}.", now)


def _may_have_a_message(root: Journal) -> bool:
    """Asks only what is new in a driven run's log, which spares each of its sub-agents reading all of it."""
    size = root.size  # Its driver goes on meanwhile, so this comes first.
    if root.state.steering:
        return True
    return log.Posted in map(type, log.decode(root.run_id, root.store.read(root.run_id, size)))
