"""Recording what people and other programs say of a run: approvals, results, values and cancellations."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from trimtab.core.errors import ConfigurationError, RunBusyError, StaleDecisionError
from trimtab.core.process import finish
from trimtab.core.text import well_formed
from trimtab.runs import chain
from trimtab.runs.definition import Definition, HookError, context_of
from trimtab.runs.driver.sync import Blocking, awaited
from trimtab.runs.journal import Journal, Snapshot, amend, amend_undriven, cancel_subagents, lineage, read_log
from trimtab.runs.machine import calls, decisions, log
from trimtab.runs.machine.phases import CallState
from trimtab.runs.machine.policy import Call
from trimtab.runs.machine.standing import Need
from trimtab.runs.machine.state import State, finished_calls
from trimtab.runs.stores.protocol import Store
from trimtab.schema.jsontext import dump, parse
from trimtab.schema.values import InvalidValue

_SHOWN = attrgetter("attempts", "shown", "arguments")


class Decision:
    """One decision on one call, made from a snapshot. It is checked against the store, and runs nothing."""

    def __init__(self, seen: Snapshot, agent: Definition | None, call_id: str | Call, by: object) -> None:
        self._store, self._root = seen.store, seen
        self._by = None if by is None else well_formed(str(by))
        self._path = call_id.id if isinstance(call_id, Call) else str(call_id)
        # An id such as `c2/c1` names a sub-agent's call. Find the run, and the agent, that made it.
        self._run_id, self._id, self._agent = seen.id, self._path, agent
        shown: Snapshot | None = seen
        while "/" in self._id:
            head, _, rest = self._id.partition("/")
            through = Journal.read(self._store, self._run_id).state.calls.get(head)
            if through is None:  # The sub-agent has answered, and a value may come later, or come again.
                done = finished_calls(read_log(self._store, self._run_id))
                through = next((call for _, call in done if call.id == head), None)
            if through is None or through.child is None:
                break
            if self._agent is not None:
                self._agent = with_subagents(self._agent, self._store, through.child).subagent(through.tool)
            self._run_id, self._id = through.child, rest
            shown = shown and shown.children.get(through.child)
        self._seen = shown.state.calls.get(self._id) if shown else None

    def approve(self, edits: Mapping[str, Any] | None) -> None:
        def decide(state: State, call: CallState, now: float) -> log.Event:
            try:
                approved = decisions.approve(state, call, edits, self._by, now)
                tool = self._agent and self._agent.tools.get(call.tool)
                if tool and edits and approved.arguments is not None:
                    # The editor has seen these values, though decoding may write them in another way.
                    typed = parse(tool.derivation.shown(tool.derivation.decode(approved.arguments)))
                    seen = parse(approved.shown or approved.arguments)
                    if (shown := seen | {name: typed[name] for name in edits if name in typed}) != seen:
                        approved = replace(approved, shown=dump(shown))
            except InvalidValue as error:
                raise InvalidValue(
                    f"Call {self._path!r} was not approved, as the edit is not valid: {error}"
                ) from None
            return approved

        self._decide("pending", decide)

    def reject(self, reason: str) -> None:
        self._decide("pending", lambda state, call, now: decisions.reject(call, reason, self._by, now))

    def settle(self, result: object) -> None:
        try:
            output = self._output(result)
        except InvalidValue as error:
            raise TypeError(f"Cannot settle call {self._path!r} with this result: {error}") from None
        self._record_cut_off()
        by = self._by
        self._decide("uncertain", lambda state, call, now: decisions.settle(state, call, output, by, now))

    def retry(self) -> None:
        self._record_cut_off()
        run_id, is_alive = self._run_id, self._store.is_alive
        self._decide(
            "uncertain",
            lambda state, call, now: decisions.retry(state, run_id, call, is_alive, self._by, now),
        )

    def provide(self, value: object) -> None:
        store, run_id, call_id = self._store, self._run_id, self._id

        def decide(state: State) -> Sequence[log.Event]:
            self._check_same_run(state)
            now = time.time()
            decisions.check_answer(state.calls.get(call_id), value)
            # A late result goes straight to the conversation, past the agents that would have redacted it.
            given = self._for_those_above(state, output) if call_id in state.under_way else output
            if (events := decisions.provide(state, call_id, given, self._by, now)) is not None:
                return events
            stored = read_log(store, run_id)
            if any(
                decisions.was_provided(stored, call_id, each)
                for each in (output, self._for_those_above(state, output))
            ):
                return []
            raise decisions.takes_no_value(state, run_id, call_id, now)

        try:
            output = self._output(value)
            state = amend(store, run_id, decide)
        except InvalidValue as error:
            raise InvalidValue(f"Call {self._path!r} cannot take this value: {error}") from None
        if call_id in state.under_way:
            chain.catch_up(Snapshot.load(store, lineage(store, run_id)[-1]))

    def _output(self, value: object) -> log.Output:
        """A result as it may be stored."""
        output, state = calls.output_of(value), Journal.read(self._store, self._run_id).state
        if state.config is None or not state.config.redacts:
            return output
        is_below = state.created.parent is not None
        if self._agent is None or (is_below and self._agent.hooks.redact is None):
            top = " A sub-agent's run must be loaded from the agent at the top." if is_below else ""
            raise ConfigurationError(
                f"The results of run {self._root.id!r} pass through its agent's redact= before they are "
                "stored, so that agent is needed here. Use agent.load(id), or name the agent to the "
                f"command.{top}"
            )
        return self._agent.redacted_output(context_of(self._run_id, state.created.labels, None), output)

    def _for_those_above(self, state: State, output: log.Output) -> log.Output:
        agent, context = self._agent, context_of(self._run_id, state.created.labels, None)
        while agent is not None and (agent := agent.above) is not None:
            output = agent.redacted_output(context, output)
        return output

    def _decide(self, need: Need, decide: Callable[[State, CallState, float], log.Event]) -> None:
        def checked(state: State) -> list[log.Event]:
            seen, now = self._seen, time.time()
            call = decisions.open_call(state, self._run_id, self._id, need, now)
            self._check_same_run(state)
            # What someone saw of one attempt, or of one set of arguments, says nothing of the next.
            if seen and seen.phase in (need, "running") and _SHOWN(seen) != _SHOWN(call):
                raise _changed(f"Call {self._path!r} of run {self._root.id!r}", self._root.id)
            return [decide(state, call, now)]

        amend(self._store, self._run_id, checked)

    def _check_same_run(self, state: State) -> None:
        if self._run_id == self._root.id and state.created.nonce != self._root.state.created.nonce:
            raise _changed(f"Run {self._root.id!r}", self._root.id)

    def _record_cut_off(self) -> None:
        """Mark calls that a dead driver left running as uncertain. If the claim fails, it is alive."""
        store, run_id = self._store, self._run_id
        if decisions.cut_off(Journal.read(store, run_id).state, 0):
            with suppress(RunBusyError):
                amend_undriven(store, run_id, lambda state: decisions.cut_off(state, time.time()))


def with_subagents(agent: Definition, store: Store, child: str) -> Definition:
    """The agent with its tools, if these come from a function and the run `child` needs one's `redact`."""
    if agent.hooks.tools is None or store.info(child) is None:
        return agent
    state = Journal.read(store, child).state
    if state.config is None or not state.config.redacts:
        return agent
    context = context_of(state.created.parent or "", state.created.labels, None)
    asked = replace(agent, hooks=replace(agent.hooks, system=None, client=None))
    try:
        return finish(asked.bound(context, None, partial(awaited, Blocking())))
    except HookError:  # It has been logged. Approvals need no agent, and a value is refused.
        return agent


def cancel(seen: Snapshot, by: object) -> None:
    """End a run and its sub-agents."""

    def decide(state: State) -> list[log.Event]:
        if state.created.nonce != seen.state.created.nonce:
            raise _changed(f"Run {seen.id!r}", seen.id)
        if state.may_reopen:  # It keeps its outcome, but no higher limit can now start its calls.
            return decisions.supersede(state, time.time())
        decisions.check_cancellable(state, seen.id)
        return decisions.cancel(state, None if by is None else well_formed(str(by)), time.time())

    cancel_subagents(seen.store, amend(seen.store, seen.id, decide))


def _changed(what: str, run_id: str) -> StaleDecisionError:
    advice = "Load the run again, and decide on what it shows."
    return StaleDecisionError(f"{what} has changed since this snapshot was made. {advice}", run_id=run_id)
