"""A driver's tool calls: it admits them, runs their bodies, and reports to the machine how each ended."""

from __future__ import annotations

import time
from collections.abc import Callable, Coroutine
from functools import partial
from types import MappingProxyType
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from trimtab.core import spans
from trimtab.core.context import Context
from trimtab.core.errors import ToolError, TrimtabError
from trimtab.core.process import warn
from trimtab.runs.definition import Definition
from trimtab.runs.driver.jobs import Job
from trimtab.runs.driver.reader import reader
from trimtab.runs.driver.subagents import Family
from trimtab.runs.driver.sync import POLL_SECONDS, Waiter, awaited
from trimtab.runs.journal import Journal, amend
from trimtab.runs.machine import calls, log
from trimtab.runs.machine.phases import CallState
from trimtab.runs.machine.policy import Allow, Ask, Call, Defer, Deny
from trimtab.runs.machine.state import State
from trimtab.runs.machine.view import READER
from trimtab.runs.tools import ToolSpec, Values
from trimtab.schema.values import InvalidValue

Delegate = Callable[[CallState, str, Waiter], Coroutine[Any, Any, object]]
_ALLOW = Allow()
_IN_A_FORK = Ask("This is a fork, and its original made no such call.")
_CHANGED = Ask("Its arguments now decode to other values than those that were approved.")


class Runner:
    """Runs the calls of one driver.

    The text of an exception from the user's code may hold secrets. It goes to the logger, and never to the
    model or the store.
    """

    def __init__(
        self, agent: Definition, journal: Journal, waiter: Waiter, family: Family, now: Callable[[], float]
    ) -> None:
        self.agent = agent
        self._journal = journal
        self._waiter = waiter
        self._family = family
        self._context: Any = None
        self._now = now
        self._decoded: dict[str, Values] = {}
        self._admitted: dict[str, Values] = {}
        """Calls whose start is recorded, and whose body waits for that record to be saved."""
        self._jobs: dict[str, Job] = {}
        self._timed_out: list[Job] = []
        self._given_up: list[tuple[Job, CallState]] = []

    def set_up(self, agent: Definition, context: Any) -> None:
        """`agent` has plain values in place of its functions."""
        self.agent, self._context = agent, context
        self._offer_reader()

    def _offer_reader(self) -> None:
        if self._journal.state.view.offers_reader and READER not in self.agent.tools:
            self.agent = replace(
                self.agent, tools={**self.agent.tools, READER: reader(self._journal, self.agent.compact)}
            )

    def check_new_calls(self, now: float) -> None:
        """Answer at once each call of a reply that names no tool or has bad arguments."""
        self._offer_reader()
        for call in list(self._journal.state.calls.values()):
            if (values := self._decode(call, now)) is not None:
                self._decoded[call.id] = values

    def _decode(self, call: CallState, now: float) -> Values | None:
        try:
            values = self.agent.decode(call)
        except Exception as error:
            warn("A validator of the arguments of %s raised", call.tool, error=error)
            what = f"A validator of the arguments of {call.tool}"
            self._journal.add(calls.fault(calls.raised(what, error), now))
            return None
        if not isinstance(values, str):
            return values
        if call.is_edited:  # It was checked only against the schema, by someone who did not have the agent.
            self._journal.add(calls.ask_approval(call, Ask(values), call.arguments, self.agent.limits, now))
        else:
            self._journal.add(calls.refused(call, "invalid", values, now))
        return None

    async def admit(self, call: CallState, now: float) -> None:
        """Put a call to the policy and to its tool's own rule, and record what they say."""
        journal, agent = self._journal, self.agent
        given = self._decoded.pop(call.id) if call.id in self._decoded else self._decode(call, now)
        if given is None:
            return
        tool, values = agent.tools[call.tool], given
        ruling: Allow | Ask | Deny = _ALLOW
        # A sub-agent that has begun answers to its own policy from then on.
        has_rules = agent.policy or tool.needs_approval or call.approved
        if has_rules and call.child is None and call.tool != READER:
            try:
                # What is ruled on is what runs, even where a default comes from a factory.
                values = {**tool.derivation.defaults, **given}
                ruling = await self._rule(call, tool, given, dict(values))
            except Exception as error:
                warn("The policy or approval predicate for %s raised", call.tool, error=error)
                what = f"{call.tool} was not run, as its policy or approval predicate"
                return journal.add(calls.fault(calls.raised(what, error), now))
            now = self._now()
        if journal.state.created.fork and not isinstance(ruling, Deny) and call.tool != READER:
            if recalled := calls.recall(journal.state, call, now):
                return journal.add(recalled)
            if ruling is not _CHANGED and tool.effect != "read_only" and not call.approved:
                ruling = _IN_A_FORK
        if isinstance(ruling, Ask):
            shown = tool.derivation.shown(given)
            return journal.add(calls.ask_approval(call, ruling, shown, agent.limits, now))
        if isinstance(ruling, Allow):
            self._admitted[call.id] = values
        journal.add(calls.after_ruling(journal.run_id, journal.state, call, ruling, tool.effect, now))

    async def _rule(
        self, call: CallState, tool: ToolSpec, given: Values, values: Values
    ) -> Allow | Ask | Deny:
        ruling: object = _ALLOW
        if (policy := self.agent.policy) is not None:
            asked = Call(call.id, call.tool, values, attempts=call.attempts)
            ruling = await awaited(self._waiter, policy(self._context, asked))
            ruling = ruling() if ruling is Allow or ruling is Ask else ruling
        if not isinstance(ruling, Allow | Ask | Deny):
            raise TypeError(f"A policy must return Allow, Deny(reason) or Ask, not {ruling!r}.")
        if call.approved and not isinstance(ruling, Deny):
            shown = tool.derivation.shown(given)
            if calls.differs_from_approved(call, shown, shown):  # Only then is a second decoding needed.
                again = tool.derivation.shown(tool.derivation.decode(call.arguments))
                return _CHANGED if calls.differs_from_approved(call, shown, again) else _ALLOW
            return _ALLOW
        if isinstance(ruling, Allow) and tool.needs_approval:
            return Ask() if await awaited(self._waiter, tool.needs_approval(values)) else ruling
        return ruling

    def after_save(self, span: spans.Span | None, delegate: Delegate) -> None:
        """Do what had to wait for the log: start admitted calls, and listen for those that were given up."""
        state = self._journal.state
        for id, values in list(self._admitted.items()):
            # A cancellation or a late result may have been saved in place of the start.
            if (call := state.by_phase["running"].get(id)) is not None and state.end is None:
                self._start(call, values, span, delegate)
            self._admitted.pop(id, None)
        self.let_go()

    def _start(self, call: CallState, values: Values, span: spans.Span | None, delegate: Delegate) -> None:
        tool, waiter = self.agent.tools[call.tool], self._waiter
        span = spans.tracer.tool(call.tool, call.provider_id, call.arguments, span) if spans.tracer else None
        timeout = tool.timeout(self.agent.limits.tool_timeout)
        job = self._jobs[call.id] = Job(call.id, timeout, span, waiter.report)
        if call.child is not None:
            return waiter.spawn(job, partial(delegate, call, values["task"]))
        body = partial(tool.derivation.call, values, self._context_of(call))
        if not tool.is_async:
            job.run_in_thread(body, waiter.loop)
        elif waiter.loop is None:
            job.run_in_loop(body, None)
        else:
            job.run_here(body, waiter.loop)

    def _context_of(self, call: CallState) -> Context:
        created = self._journal.state.created
        key, labels = f"{created.nonce}-{call.id}", MappingProxyType(created.labels)
        return Context(self._journal.run_id, call.id, key, call.attempts, self._context, labels)

    async def wait(self, seconds: float) -> bool:
        """Record the jobs that end or time out. False if none did within `seconds`, or a poll's time."""
        seconds = min(seconds, POLL_SECONDS)
        for job in self._jobs.values():
            if job.deadline is not None:
                seconds = min(seconds, job.deadline - time.monotonic())
        ended = await self._waiter.next_job(max(seconds, 0))
        if ended is not None:
            if isinstance(ended.error, KeyboardInterrupt):
                raise ended.error
            if call := self._take(ended):
                self._journal.add(self._events(ended, call, "returned", self._now()), if_possible=True)

        late = [job for job in self._jobs.values() if job.deadline and job.deadline <= time.monotonic()]
        for job in late:
            if not job.done and not job.expire() and (call := self._take(job)):
                self._timed_out = [job, *(earlier for earlier in self._timed_out if not earlier.done)]
                self._given_up.append((job, call))
                events = self._faulted(call, f"it timed out after {job.timeout:g} s", True, self._now())
                self._journal.add(events, if_possible=True)
        return ended is not None or bool(late)

    def _take(self, job: Job) -> CallState | None:
        """Stop following a job. None if it was not followed, or its turn is over."""
        if self._jobs.get(job.call_id) is not job:
            return None
        del self._jobs[job.call_id]
        return self._journal.state.calls.get(job.call_id)

    def _events(self, job: Job, call: CallState, how: log.How, now: float) -> list[log.Event]:
        if job.error is None or call.child is not None:
            return self._returned(job, call, how, now)
        if not job.timed_out and isinstance(job.error, Exception | SystemExit):
            warn("Tool %s of run %r raised", call.tool, self._journal.run_id, error=job.error)
        why = f"timed out after {job.timeout:g} s" if job.timed_out else f"raised {type(job.error).__name__}"
        lives = any(earlier.call_id == call.id and not earlier.done for earlier in self._timed_out)
        return self._faulted(call, f"it {why}", lives, now)

    def _returned(self, job: Job, call: CallState, how: log.How, now: float) -> list[log.Event]:
        state, value = self._journal.state, job.value

        def output(value: object) -> log.Output:
            made, agent = calls.output_of(value), self.agent
            return agent.redacted_output(self._context_of(call), made) if agent.hooks.redact else made

        try:
            if call.child is not None:
                return self._family.after_job(call, job, output, now)
            if isinstance(value, Defer):
                default = None if value.default is UNSET else output(value.default)
                return calls.after_defer(state, call, value, default, now)
            return calls.after_return(state, call, output(value), how, now)
        except InvalidValue:
            why = f"returned a {type(value).__name__} that cannot be written as JSON"
            return calls.result_lost(call, why, "Return text or plain data.", how, now)
        except Exception as error:
            warn("The redact= function raised on a result of %s", call.tool, error=error)
            if call.child is not None:
                return calls.subagent_broke(call, calls.raised("answered, but redact=", error), now)
            why = f"redact= raised {type(error).__name__}"
            return calls.result_lost(call, why, "The 'trimtab' logger has the traceback.", how, now)

    def _faulted(self, call: CallState, reason: str, lives: bool, now: float) -> list[log.Event]:
        """`lives` if an attempt of the call is still running in this process."""
        journal, declared = self._journal, self.agent.tools[call.tool].effect
        running_in = journal.store.process_token() if lives else None
        return calls.after_fault(journal.state, call, declared, self.agent.limits, reason, running_in, now)

    def leave(self, reason: str) -> None:
        """The driver is going. Keep the results that have come, and record the other calls as they stand."""
        journal = self._journal
        self.take_back(reason)
        for job in list(self._jobs.values()):
            if (call := self._take(job)) is None:
                continue
            if job.revoke():
                self._never_began(call.id, reason)
            elif job.done and job.error is None:
                journal.add(self._events(job, call, "returned", time.time()), if_possible=True)
            else:
                self._given_up.append((job, call))
                token = None if job.done else journal.store.process_token()
                journal.add(calls.left_running(call, reason, token, time.time()), if_possible=True)

    @property
    def has_admitted(self) -> bool:
        return bool(self._admitted)

    def take_back(self, reason: str) -> None:
        """Do not run the calls that have been admitted but not begun."""
        admitted, self._admitted = self._admitted, {}
        for id in admitted:
            if id not in self._jobs:
                self._never_began(id, reason)

    def _never_began(self, call_id: str, reason: str) -> None:
        if (call := self._journal.state.by_phase["running"].get(call_id)) is not None:
            self._journal.add(calls.never_began(call, reason, time.time()), if_possible=True)

    def let_go(self, *, listen: bool = True) -> None:
        """Listen for the late results of jobs that were given up. The log must already say that they were."""
        while self._given_up:
            job, call = self._given_up.pop()
            matters = listen and call.may_have_acted
            job.abandon(partial(self._late, call.attempts) if matters else lambda job: None)

    def _late(self, attempt: int, job: Job) -> None:
        def decide(state: State) -> list[log.Event]:
            call = state.calls.get(job.call_id)
            is_same_run = state.created.nonce == self._journal.state.created.nonce
            succeeded = job.error is None and not isinstance(job.value, ToolError)
            if call and is_same_run and call.phase != "done" and calls.counts_late(call, attempt, succeeded):
                return self._events(job, call, "late", time.time())
            return []

        try:
            amend(self._journal.store, self._journal.run_id, decide)
        except TrimtabError as error:
            warn("The late result of call %s could not be stored", job.call_id, error=error)
