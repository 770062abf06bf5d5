"""A driver's tool calls: admitting them, starting them and recording how they end."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from trimtab.core import spans
from trimtab.core.context import Context
from trimtab.core.errors import ToolError, TrimtabError
from trimtab.core.text import well_formed
from trimtab.runs import log, results
from trimtab.runs.decisions import record
from trimtab.runs.definition import Definition
from trimtab.runs.jobs import Job
from trimtab.runs.journal import Journal
from trimtab.runs.policy import Allow, Ask, Call, Deny
from trimtab.runs.run import Run
from trimtab.runs.state import CallState, State, may_have_acted
from trimtab.runs.tools import Tool
from trimtab.runs.waiting import POLL_SECONDS, Waiter
from trimtab.schema.values import InvalidValue

Delegate = Callable[[CallState, str, Waiter], Coroutine[Any, Any, Run[Any] | None]]


def _log_exception(message: str, *values: object, error: BaseException) -> None:
    """An exception's text may hold secrets, so it goes here and never to the model or the store."""
    import logging

    logging.getLogger("trimtab").error(message, *values, exc_info=error)


class Calls:
    def __init__(self, agent: Definition, journal: Journal, waiter: Waiter, context: Any) -> None:
        self._agent = agent
        self._journal = journal
        self._waiter = waiter
        self._context = context
        self._values: dict[str, dict[str, Any]] = {}
        self._jobs: dict[str, Job] = {}
        self._timed_out: list[Job] = []
        self._given_up: list[tuple[Job, CallState]] = []
        self.starting: list[str] = []
        """Recorded as started, but not run until that record is saved."""
        self.active: set[str] = set()
        self.fault: log.Failure | None = None
        """Why the run must fail, once the tools that are running have ended."""

    def check_all(self, now: float) -> None:
        """Answer at once each new call that names no tool or has bad arguments."""
        for call in list(self._journal.state.calls.values()):
            self._checked(call, now)

    def _checked(self, call: CallState, now: float) -> dict[str, Any] | None:
        checked = results.check_call(call, self._agent.tools)
        if isinstance(checked, str):
            self._journal.add(results.refused_call(call, "invalid", checked, now))
            return None
        self._values[call.id] = checked
        return checked

    async def admit(self, call: CallState, now: float) -> None:
        values = self._values.get(call.id) or self._checked(call, now)
        if values is None:
            return
        tool = self._agent.tools[call.tool]
        ruling: object = Allow
        # A sub-agent that has begun answers to its own policy from then on.
        if call.child is None and (self._agent.policy or tool.needs_approval):
            try:
                # What is ruled on is what runs, even where a default comes from a factory.
                values = self._values[call.id] = {**tool.derivation.defaults, **values}
                ruling = await self._rule(call, tool, dict(values))
            except Exception as error:
                _log_exception("The policy or approval predicate for %s raised", call.tool, error=error)
                self.fault = log.Failure(
                    f"{call.tool} was not run, as its policy or approval predicate raised "
                    f"{type(error).__name__}. The 'trimtab' logger has the traceback."
                )
                return
            now = time.time()

        if isinstance(ruling, Deny):
            self._journal.add(results.refused_call(call, "denied", f"Not run: {ruling.reason}", now))
        elif isinstance(ruling, Ask) and not call.approved and call.unsure:
            self._journal.add(results.refused_call(call, "denied", "it now needs approval", now))
        elif isinstance(ruling, Ask) and not call.approved:
            seconds = self._agent.limits.approval_seconds
            reason = None if ruling.reason is None else well_formed(str(ruling.reason))
            self._journal.add(log.Asked(now, call.id, reason, seconds and now + seconds))
        else:
            nonce = self._journal.state.created.nonce
            child = f"{self._journal.run_id}~{call.id}~{nonce[:6]}" if tool.agent else None
            self._journal.add(log.Started(now, call.id, "agent" if child else tool.effect, child))
            self.starting.append(call.id)
            self.active.add(call.id)

    async def _rule(self, call: CallState, tool: Tool[..., Any], values: dict[str, Any]) -> object:
        ruling: object = Allow()
        if (policy := self._agent.policy) is not None:
            seen = Call(call.id, call.tool, values, attempts=call.attempts)
            ruling = await self._resolved(policy(self._context, seen))
            if ruling is Allow or ruling is Ask:
                ruling = ruling()
            if not isinstance(ruling, Allow | Ask | Deny):
                raise TypeError(f"A policy must return Allow, Deny(reason) or Ask, not {ruling!r}.")
        if isinstance(ruling, Allow) and tool.needs_approval and not call.approved:
            return Ask() if await self._resolved(tool.needs_approval(values)) else ruling
        return ruling

    async def _resolved(self, value: object) -> object:
        return await self._waiter.resolve(value) if inspect.isawaitable(value) else value

    def launch(self, span: spans.Span | None, delegate: Delegate) -> None:
        """Call this only when the journal is saved."""
        state, waiter = self._journal.state, self._waiter
        while self.starting:
            id = self.starting.pop(0)
            call, values = state.calls.get(id), self._values.pop(id)
            if call is None or call.phase != "running" or state.end is not None:
                self.active.discard(id)  # A cancellation or a late result was saved in place of the start.
                continue
            tool = self._agent.tools[call.tool]
            timeout = None if tool.agent else tool.timeout(self._agent.limits.tool_timeout)
            tool_span = (
                spans.tracer.tool(call.tool, call.provider_id, call.arguments, span) if spans.tracer else None
            )
            job = self._jobs[id] = Job(id, timeout, tool_span, waiter.report)
            if tool.agent:
                waiter.spawn(job, partial(delegate, call, values["task"]))
                continue
            key = f"{state.created.nonce}-{id}"
            context = Context(self._journal.run_id, id, key, call.attempts, self._context)
            body = partial(tool.derivation.call, values, context)
            if not tool.is_async:
                job.run_in_thread(body, waiter.loop)
            elif waiter.loop is None:
                job.run_in_loop(body, None)
            else:
                job.run_here(body, waiter.loop)

    async def wait(self, until: float | None) -> bool:
        """Record the jobs that end or time out. False if none did within a poll's time."""
        seconds = POLL_SECONDS if until is None else min(POLL_SECONDS, until - time.time())
        for job in self._jobs.values():
            if job.deadline is not None:
                seconds = min(seconds, job.deadline - time.monotonic())
        ended = await self._waiter.next_job(max(seconds, 0))
        if ended is not None:
            if isinstance(ended.error, KeyboardInterrupt):
                raise ended.error
            self._collect(ended)

        late = [job for job in self._jobs.values() if job.deadline and job.deadline <= time.monotonic()]
        for job in late:
            if not job.done and not job.expire():
                self._give_up(job, f"it timed out after {job.timeout:g} s")
        return ended is not None or bool(late)

    def _take(self, job: Job) -> CallState | None:
        if self._jobs.get(job.call_id) is not job:
            return None
        del self._jobs[job.call_id]
        self.active.discard(job.call_id)
        return self._journal.state.calls.get(job.call_id)

    def _collect(self, job: Job) -> None:
        if (call := self._take(job)) is None:
            return
        now = time.time()
        if call.effect == "agent":
            events, fault = self._child_events(job, call, now)
        else:
            events, fault = self._tool_events(job, call, "returned", now)
        self.fault = self.fault or fault
        for event in events:
            self._journal.add(event)

    def _tool_events(
        self, job: Job, call: CallState, how: log.How, now: float
    ) -> tuple[list[log.Event], log.Failure | None]:
        limits = self._agent.limits
        if job.error is not None:
            reason = f"it timed out after {job.timeout:g} s" if job.timed_out else None
            if reason is None and isinstance(job.error, Exception | SystemExit):
                _log_exception("Tool %s of run %r raised", call.tool, self._journal.run_id, error=job.error)
            reason = reason or f"it raised {type(job.error).__name__}"
            running_in = self._running_in(call.id)
            if call.phase == "uncertain":
                return [log.Doubted(now, call.id, call.reason or reason, running_in)], None
            tool = self._agent.tools[call.tool]
            return [results.after_fault(call, tool, limits, reason, now, running_in)], None
        try:
            return [results.finished(call, job.value, how, limits.tool_result_bytes, now)], None
        except InvalidValue:
            reason = f"it ran, but returned a {type(job.value).__name__} that cannot be written as JSON"
            fault = log.Failure(f"The result of {call.tool} was lost: {reason}. Return text or plain data.")
            if call.effect == "read_only":
                return [log.Requeued(now, call.id, reason)], fault
            return [log.Doubted(now, call.id, reason)], fault

    def _child_events(
        self, job: Job, call: CallState, now: float
    ) -> tuple[list[log.Event], log.Failure | None]:
        if not isinstance(job.value, Run):
            if job.error is None:
                return [log.Requeued(now, call.id, "its sub-agent was told to stop")], None
            blocked: list[log.Event] = [log.Blocked(now, call.id, 0)]
            if isinstance(job.error, TrimtabError):
                return blocked, log.Failure(f"The sub-agent {call.tool} could not run: {job.error}")
            _log_exception("The sub-agent %s raised", call.tool, error=job.error)
            return blocked, log.Failure(f"The sub-agent {call.tool} raised {type(job.error).__name__}.")

        return results.after_child(call, job.value, self._agent.limits.tool_result_bytes, now)

    def _running_in(self, call_id: str) -> str | None:
        """This process, if an earlier attempt of the call has timed out and still runs."""
        lives = any(job.call_id == call_id and not job.done for job in self._timed_out)
        return self._journal.store.process_token() if lives else None

    def _give_up(self, job: Job, reason: str) -> None:
        if (call := self._take(job)) is None:
            return
        token = self._journal.store.process_token()
        tool = self._agent.tools[call.tool]
        self._journal.add(results.after_fault(call, tool, self._agent.limits, reason, time.time(), token))
        self._timed_out = [job, *(earlier for earlier in self._timed_out if not earlier.done)]
        self._given_up.append((job, call))

    def leave(self, reason: str) -> None:
        """The driver is going. Keep the results that have come, and record the rest as they stand."""
        while self.starting:
            self._journal.add(log.Requeued(time.time(), self.starting.pop(), reason, unstarted=True))
        for job in list(self._jobs.values()):
            call = self._journal.state.calls.get(job.call_id)
            if job.done and job.error is None:
                self._collect(job)
            elif call is not None:
                self._take(job)
                self._given_up.append((job, call))
                if call.effect == "default" or (call.phase == "uncertain" and may_have_acted(call)):
                    token = None if job.done else self._journal.store.process_token()
                    self._journal.add(log.Doubted(time.time(), call.id, reason, token))

    def let_go(self, *, listen: bool = True) -> None:
        """Call this once the giving up is saved, so that a late result is recorded after it."""
        while self._given_up:
            job, call = self._given_up.pop()
            heard = listen and may_have_acted(call)
            job.abandon(partial(self._late, call.attempts) if heard else lambda job: None)

    def _late(self, attempt: int, job: Job) -> None:
        def decide(state: State) -> list[log.Event]:
            call = state.calls.get(job.call_id)
            if call is None or state.created.nonce != self._journal.state.created.nonce:
                return []
            if call.effect == "repeatable":  # Its attempts are one effect, so any one's success counts.
                wanted = call.phase == "uncertain" or (
                    job.error is None and not isinstance(job.value, ToolError)
                )
            else:
                wanted = call.phase == "uncertain" and call.attempts == attempt
            return self._tool_events(job, call, "late", time.time())[0] if wanted else []

        try:
            record(self._journal.store, self._journal.run_id, decide, time.time())
        except TrimtabError as error:
            _log_exception("The late result of call %s could not be stored", job.call_id, error=error)
