"""`drive`: the one way that any run is taken forward.

It claims the run, takes the machine's steps, and gives the run up again.
"""

from __future__ import annotations

import math
import time
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from trimtab.client.client import Client, preparer_of
from trimtab.core import spans
from trimtab.core.errors import RunBusyError, RunConflictError, ToolError, TrimtabError
from trimtab.core.process import warn
from trimtab.runs import chain
from trimtab.runs.definition import Definition, HookError, context_of
from trimtab.runs.driver.asker import Asker, own_rows
from trimtab.runs.driver.env import Env
from trimtab.runs.driver.runner import Runner
from trimtab.runs.driver.subagents import Family
from trimtab.runs.driver.sync import POLL_SECONDS, Waiter, awaited
from trimtab.runs.events import RunStarted, announce
from trimtab.runs.identity import Opening, check_agent
from trimtab.runs.journal import Journal, Snapshot, cancel_subagents
from trimtab.runs.machine import calls, log, turns
from trimtab.runs.machine.phases import CallState
from trimtab.runs.machine.state import State
from trimtab.runs.machine.steps import Admit, Append, AskModel, Check, Sleep, Step, next_step, out_of_turns
from trimtab.runs.stores.protocol import RunLostError

_LETTING_GO_SECONDS = 0.1
_CLOCK_STEP_SECONDS = 1.0
_WORKERS_LONGEST_SLEEP = 1.0


def awaiting() -> Waiter:
    """A waiter on the running event loop."""
    from trimtab.runs.driver.aio import Awaiting  # It imports asyncio, which sync programs never need.

    return Awaiting()


async def drive(
    agent: Definition,
    run: Opening | str,
    env: Env,
    waiter: Waiter,
    *,
    reopen: bool = False,
    models: tuple[str, ...] = (),
) -> Snapshot:
    """Take a new or stored run forward, until it is finished or suspended or `env` says to stop.

    `reopen` gives a run that ended with no answer another go. `models` switches its models for good.
    """
    store, id = env.store, run if isinstance(run, str) else run.run.id
    new = run if isinstance(run, Opening) else None
    while new is not None:
        if not new.is_new and (stored := await waiter.call(store, lambda: store.info(id))) is not None:
            new.check(stored)
            break
        if new.open_notes:
            await waiter.call(store, partial(new.follow_on, store))
        fresh = new.redacted(agent, env.context)
        driver = Driver(agent, Journal.new(store, id, fresh.created, fresh.before), env, waiter)
        if (left := await driver.create(fresh)) is not None:
            return left
        if new.run.follows is not None:
            raise RunConflictError(f"The conversation has changed before its run {id!r} began.", run_id=id)
        new = replace(new, is_new=False)  # Someone else has just created it.

    found = await waiter.call(store, lambda: chain.catch_up(Snapshot.load(store, id)))
    check_agent(agent.name, id, found.state.created.agent)
    driver = Driver(agent, found.journal(), env, waiter)
    is_waiting = found.standing.status == "suspended" and not (models or found.state.batch)
    if is_waiting or not driver.may_go_on(reopen, models):
        return found
    if (parent := found.state.created.parent) is not None and env.parent is None:
        raise RunConflictError(f"Run {id!r} is a sub-agent's. Resume its parent, {parent!r}.", run_id=id)
    return await driver.resume(reopen, models)


async def drive_when_free(
    agent: Definition, run: Opening | str, env: Env, waiter: Waiter, *, reopen: bool = True
) -> Snapshot | None:
    """`drive`, after waiting for another driver to let go. None if `env` says to stop first."""
    while not env.stopped:
        try:
            return await drive(agent, run, env, waiter, reopen=reopen)
        except RunBusyError:
            await waiter.next_job(POLL_SECONDS / 10)
    return None


class Driver:
    """Drives one run, from its claim to its release. It decides nothing: it asks the machine."""

    def __init__(self, agent: Definition, journal: Journal, env: Env, waiter: Waiter) -> None:
        self._agent = agent
        self._journal = journal
        self._env = replace(env, is_live=True) if journal.state.created.conversation else env
        self._waiter = waiter
        self._family = Family(journal, agent, env.parent, lambda: waiter.detached or env.stopped)
        self._now = _Clock(journal).now
        self._runner = Runner(agent, journal, waiter, self._family, self._now)
        self._asker: Asker | None = None
        """None until the run is set up. It then has no step to take but to leave."""
        self._client: Client | None = None
        self._span: spans.Span | None = None
        self._turn: dict[str, CallState] = {}
        """The latest reply's calls, for a stream. The state forgets them once all are done."""

    async def create(self, run: Opening) -> Snapshot | None:
        """Store the run and drive it. None if its id is taken."""
        journal = self._journal
        try:
            failure = await self._set_up(turns.switch_in_force(self._agent.models, journal.state))
            # The first request is announced in the same commit, which saves one.
            asker, now = self._asker, self._now()
            if asker is not None and not asker.is_batched and type(self._next_step(now)) is AskModel:
                asker.announce(now)
            commit = journal.commit()
            await self._waiter.claim(journal, lambda: journal.store.create(run.run, commit.events))
            if journal.epoch is None:
                return None
            journal.saved()
            journal.add(failure)
            return await self._drive()
        except BaseException as error:
            await self._interrupted(error)
            raise

    def may_go_on(self, reopen: bool, models: tuple[str, ...]) -> bool:
        """Whether the run is open, or has ended in a way that another go could mend."""
        agent, state, now = self._agent, self._journal.state, time.time()
        if state.batch and not (self._env.gathering and self._env.gathering.has_result(state.batch)):
            return False
        if state.end is None or not reopen or not state.closed:
            return state.end is None or reopen
        if not state.may_reopen:
            return False
        if state.end.outcome == "budget_exhausted":
            return not (self._family.over_budget(now) or out_of_turns(state, agent.limits, now))
        models = models or turns.switch_in_force(agent.models, state) or agent.models
        targets = agent.targets(self._env.client_for(agent), models)
        return turns.deserves_another_go(state, targets, agent.answer_attempts)

    async def resume(self, reopen: bool, models: tuple[str, ...]) -> Snapshot:
        """Claim a stored run and drive it."""
        journal = self._journal
        try:
            await self._claim()
            if self.may_go_on(reopen, models):
                await self._take_up(models or turns.switch_in_force(self._agent.models, journal.state))
            return await self._drive()
        except BaseException as error:
            if self._asker is None:
                journal.unsaved.clear()  # It could not be set up, so it stays just as it was.
            await self._interrupted(error)
            raise

    async def _claim(self) -> None:
        """A driver that has just been cancelled lets go from another thread, so a busy run gets a moment."""
        journal, deadline = self._journal, time.monotonic() + _LETTING_GO_SECONDS
        while True:
            try:
                return await self._waiter.claim(journal, journal.claim)
            except RunBusyError:
                if self._env.is_worker or time.monotonic() > deadline:
                    raise
                await self._waiter.next_job(_LETTING_GO_SECONDS / 4)

    async def _take_up(self, switched_to: tuple[str, ...]) -> None:
        """Set a stored run up, and account for what its last driver left unfinished."""
        journal, store = self._journal, self._journal.store
        if self._env.make_context is not None:
            context = await self._env.make_context(journal.run_id)
            self._env = replace(self._env, context=context, make_context=None)
        journal.add(await self._set_up(switched_to, is_resumed=True))
        if self._asker is None:
            return
        state, agent = journal.state, self._runner.agent
        if state.asking and not state.batch:
            self._asker.drop(self._now(), by_crash=True)
            await self._waiter.call(store, lambda: store.drop_drafts(journal.run_id))
        self._turn = dict(state.calls)
        declared = {name: tool.effect for name, tool in agent.tools.items()}
        journal.add(calls.after_crash(state, declared, agent.limits, self._now()))
        if state.batch:
            self._asker.collect()
            self._runner.check_new_calls(self._now())
        await self._wake_subagents()

    async def _set_up(self, switched_to: tuple[str, ...], is_resumed: bool = False) -> list[log.Event]:
        """Ask the agent's functions, prepare its model call, and log the set-up.

        Returns a failure's events.
        """
        journal, env, waiter = self._journal, self._env, self._waiter
        state, agent = journal.state, self._agent
        try:
            if agent.is_dynamic:
                context = context_of(journal.run_id, state.created.labels, env.context)
                agent = await agent.bound(context, turns.own_setup(state), partial(awaited, waiter))
        except HookError as error:
            now = self._now()
            return (turns.on_resume(state, now) if is_resumed else []) + turns.broke(str(error), now)
        client = self._client = env.client_for(agent)
        call = await agent.prepare(client, switched_to or agent.models, waiter.loop is not None)
        self._runner.set_up(agent, env.context)
        self._family.set_up(agent, env.context)
        if is_resumed:
            self._runner.agent.check_open_calls(journal.run_id, state)
            if (setup := turns.setup_in_force(call.setup, state)) is not call.setup:
                restored = preparer_of(client).restore(setup, agent.answer)
                call = restored.given(setup.system, call.timeout, call.headers)
            journal.add(turns.on_resume(state, self._now()))
        rules = agent.limits, agent.compact, agent.hooks.redact is not None
        config = turns.configured(agent.models, switched_to, call.setup, *rules, own_rows(call), self._now())
        journal.add(turns.on_setup(state, config))
        self._asker = Asker(agent, call, journal, env, self._family, waiter, self._now)
        return []

    def _next_step(self, now: float) -> Step:
        spent, draining = self._family.over_budget(now), self._family.draining()
        return next_step(self._journal.state, self._agent.limits, spent, draining, now)

    async def _drive(self) -> Snapshot:
        journal, runner, waiter = self._journal, self._runner, self._waiter
        self._span = spans.tracer.run(self._agent.name, journal.run_id) if spans.tracer else None
        self._set_busy(True)
        if waiter.streaming:
            await waiter.emit(RunStarted(journal.run_id))
        while True:
            step = self._next_step(now := self._now())
            if type(step) is Admit:
                await runner.admit(step.call, now)
            elif type(step) is AskModel:
                if not (self._env.parent and await self._overtaken()):
                    await self._ask(now)
            elif type(step) is Append:
                journal.add(step.events)
            elif type(step) is Check:
                if await self._save():
                    await self._check()
            elif type(step) is Sleep and not self._is_better_left(step, now):
                if await self._save() and not await runner.wait((step.until or math.inf) - now):
                    await waiter.call(journal.store, journal.catch_up)
                    await self._overtaken()
            elif not await self._wake_subagents():
                self._leave("the run was cancelled while it was running")
                if await self._save(release=True):
                    break
        journal.epoch, state = None, journal.state
        self._left(state.end.outcome if state.end else None)
        journal.keep()
        if state.calls or state.inbox or state.under_way:
            return await waiter.call(journal.store, self._conclude)
        return Snapshot.of(journal)

    def _is_better_left(self, sleep: Sleep, now: float) -> bool:
        """Whether a worker should free its slot, and come back when the run is due."""
        is_long = sleep.until is not None and sleep.until - now > _WORKERS_LONGEST_SLEEP
        return is_long and self._env.is_worker and self._env.parent is None and not self._journal.state.calls

    async def _save(self, release: bool = False) -> bool:
        """Store the unsaved events, and then act on them. False if someone else wrote first."""
        journal, waiter = self._journal, self._waiter
        if not (journal.unsaved or release):
            return True
        if not await waiter.append(journal.store, journal.commit(release=release)):
            await waiter.call(journal.store, journal.rebase)
            return False
        events = journal.saved()
        # A sub-agent's starts are in its own log, so it looks above only once they are saved. Whatever is
        # stored there after this look is then also later than they are.
        if self._env.parent and self._runner.has_admitted and await self._overtaken():
            return False
        self._runner.after_save(self._span, self._delegate)
        if waiter.streaming:
            self._turn.update(journal.state.calls)
            for event in events:
                if (told := announce(event, self._turn)) is not None:
                    await waiter.emit(told)
        return True

    async def _ask(self, now: float) -> None:
        journal, asker, pace = self._journal, self._asker, self._env.pace
        assert asker is not None
        asker.paced_at = time.monotonic()
        if pace is not None and (delay := pace.take(asker.paced_at)):
            if await self._save():
                await self._runner.wait(delay)
            return
        asker.announce(now)
        if asker.enlist(now) or not await self._save() or self._family.draining():
            return
        self._set_busy(False)
        is_answered = await asker.ask(self._span)
        self._set_busy(True)
        if is_answered:
            self._turn = dict(journal.state.calls) if self._waiter.streaming else self._turn
            self._runner.check_new_calls(self._now())
        else:  # The run was cancelled, or the stream's reader has left.
            asker.drop(self._now())
            await self._waiter.call(journal.store, journal.catch_up)
            await self._overtaken()

    async def _check(self) -> None:
        """Put the proposed answer to the agent's `check`, if it still has one."""
        agent, journal, objection = self._agent, self._journal, None
        state = journal.state
        assert state.proposed is not None
        try:
            if agent.hooks.check is not None:
                text = state.text if state.proposed.answer is None else state.proposed.answer
                context = context_of(journal.run_id, state.created.labels, self._env.context)
                answer = agent.answer.decode(text) if agent.answer else text
                said = await awaited(self._waiter, agent.hooks.check(context, answer))
                if said is False:
                    raise ToolError("It did not pass a check.")
                if not (said is None or said is True or said is answer):  # It may be meant as an objection.
                    raise TypeError(f"check= returned a {type(said).__name__}. To object, raise a ToolError.")
        except ToolError as error:
            objection = str(error)
        except Exception as error:
            warn("The check of run %r raised", journal.run_id, error=error)
            return journal.add(calls.fault(calls.raised("The agent's check", error), self._now()))
        journal.add(turns.after_check(state, objection, agent.answer_attempts, self._now()))

    def _set_busy(self, busy: bool) -> None:
        if (drivers := self._env.busy) is not None:
            drivers.add(self) if busy else drivers.discard(self)

    async def _delegate(self, call: CallState, task: str, waiter: Waiter) -> Snapshot | None:
        agent, journal = self._runner.agent.subagent(call.tool), self._journal
        assert agent is not None
        env = replace(self._env, gathering=None, parent=self._family, parents_client=self._client)
        new = Opening.of(agent.name, call.child, task, (), journal.run_id, journal.state.created.labels)
        if (fork := journal.state.created.fork) is not None:
            fork = replace(fork, view=None, has_called=False)
            new = replace(new, created=replace(new.created, fork=fork))
        left = await drive_when_free(agent, new, env, waiter)
        if left and left.children and left.state.closed and not self._family.over_budget(time.time()):
            # Its own budget has ended it. This run now goes on without it, so its sub-agents never can.
            await waiter.call(left.store, partial(cancel_subagents, left.store, left.state))
            return await waiter.call(left.store, partial(Snapshot.load, left.store, left.id))
        return left

    async def _wake_subagents(self) -> bool:
        """Queue again each parked call whose sub-agent can go on. False if there is none."""
        journal, state = self._journal, self._journal.state
        if not state.by_phase["parked"] or state.end is not None:
            return False
        now = self._now()

        def look() -> list[log.Event]:
            self._family.pass_down()
            return [] if self._family.draining() else self._family.wake(now)

        journal.add(events := await self._waiter.call(journal.store, look))
        return bool(events)

    async def _overtaken(self) -> bool:
        """Whether a sub-agent's parent has been cancelled, or has had a message, without word reaching it."""
        journal, now = self._journal, self._now()
        if self._env.parent is None:
            return False
        if events := await self._waiter.call(journal.store, lambda: self._family.word_from_above(now)):
            self._runner.take_back("word came from the run above")
            journal.add(events)
        return bool(events)

    def _leave(self, reason: str) -> None:
        self._runner.leave(reason)
        if self._asker is not None:
            self._asker.drop(time.time())

    def _conclude(self) -> Snapshot:
        state: State = self._journal.state
        if state.closed and not state.may_reopen:
            cancel_subagents(self._journal.store, state)
        return chain.catch_up(Snapshot.of(self._journal))

    def _left(self, how: str | None) -> None:
        self._family.gone = True
        self._set_busy(False)
        span, self._span = self._span, None
        if span is not None:
            span.end(self._journal.state.usage, None if how == "completed" else how)

    async def _interrupted(self, error: BaseException) -> None:
        """Save what is known and give the run up, so that it can be resumed at once."""
        journal, epoch = self._journal, self._journal.epoch
        reason, self._family.gone = f"its run was interrupted by {type(error).__name__}", True

        def release() -> None:
            assert epoch is not None
            is_lost = False
            try:
                # After another error, the caller is about to hear of the first. The log is safe as it stands.
                with suppress(TrimtabError):
                    try:
                        journal.rebase()
                        self._leave(reason)
                        while not journal.store.append(journal.commit(release=True)):
                            journal.rebase()
                    except RunLostError:
                        is_lost = True
            finally:
                journal.store.release(journal.run_id, epoch)
                self._runner.leave(reason)  # In case the store failed before the jobs were given up.
                self._runner.let_go(listen=not is_lost)

        try:
            if epoch is not None:
                await self._waiter.call(journal.store, release)
        finally:
            self._left(type(error).__name__)


class _Clock:
    """The time of day, for one driver. If that jumps, as when it is set, the log is told."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        now = time.time()
        if abs(step := now - time.monotonic() - self._offset) > _CLOCK_STEP_SECONDS:
            self._offset += step
            self._journal.add(turns.clock_stepped(step, now))
        return now
