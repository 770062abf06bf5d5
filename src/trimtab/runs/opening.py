"""From a prompt or an id to a claimed run with a driver."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from trimtab.core.errors import ConfigurationError, RunBusyError, RunConflictError
from trimtab.core.messages import Message, Prompt, as_messages
from trimtab.runs import log
from trimtab.runs.definition import (
    Definition,
    check_name,
    check_open_calls,
    setup_in_force,
    switch_in_force,
    with_caching,
)
from trimtab.runs.driver import Driver, Scope
from trimtab.runs.journal import Journal
from trimtab.runs.run import Run, load
from trimtab.runs.state import CallState, apply, begin
from trimtab.runs.stores.protocol import NewRun, RunInfo, Store
from trimtab.runs.waiting import POLL_SECONDS, Waiter

ID_LENGTH = 500
_TITLE_LENGTH = 120
_LETTING_GO_SECONDS = 0.1


class Opening(Struct, frozen=True):
    """A run that may or may not be stored yet."""

    run: NewRun
    created: log.Created

    def check(self, agent: Definition, stored: RunInfo) -> None:
        check_name(agent, stored.id, stored.agent)
        if stored.fingerprint != self.run.fingerprint or stored.parent != self.run.parent:
            raise RunConflictError(
                f"Run {stored.id!r} was started with another prompt or history ({stored.title!r}). "
                "Use a new id, or resume that run. For a follow-up, pass history=run.messages with a new id.",
                run_id=stored.id,
            )


def new_id() -> str:
    return "r_" + os.urandom(8).hex()


def check_id(id: object, longest: int = ID_LENGTH) -> str:
    if not isinstance(id, str) or not id.isprintable() or not 0 < len(id) <= longest:
        raise ConfigurationError(
            f"{str(id)[:80]!r} ({type(id).__name__}) cannot be a run's id. "
            f"Use a str of 1 to {ID_LENGTH} printable characters."
        )
    return id


def opening(
    agent: Definition, id: str, prompt: Prompt, history: Sequence[Message] = (), parent: str | None = None
) -> Opening:
    messages = (*as_messages(history), *as_messages(prompt))
    if not messages:
        raise ConfigurationError(f"Run {id!r} has no prompt. Pass a string or at least one message.")
    digest = hashlib.sha256(log.encode((agent.name, messages))).hexdigest()[:32]
    title = " ".join(messages[-1].text[: _TITLE_LENGTH * 2].replace("\0", " ").split())[:_TITLE_LENGTH]
    created = log.Created(time.time(), log.FORMAT, agent.name, messages, os.urandom(16).hex(), parent)
    return Opening(NewRun(id, agent.name, digest, title, parent), created)


async def start(
    agent: Definition,
    new: Opening,
    scope: Scope,
    waiter: Waiter,
    *,
    known_new: bool = False,
    reopen: bool = False,
) -> Run[Any]:
    """Create the run, or if it exists, drive it on or return it."""
    store, id = scope.store, new.run.id
    while True:
        stored = None if known_new else await waiter.call(store, lambda: store.info(id))
        if stored is not None:
            new.check(agent, stored)
            return await resume(agent, id, scope, waiter, reopen=reopen)
        ready = agent.ready(with_caching(await waiter.setup(agent, agent.models)))
        records = [log.encode(new.created), ready.record]
        epoch = await waiter.claim(store, id, lambda: store.create(new.run, records))  # noqa: B023
        if epoch is not None:
            break
        known_new = False
    state = begin(new.created)
    apply(state, ready.event)
    journal = Journal(store, id, state, len(records), epoch)
    return await Driver(agent, ready, journal, scope, waiter, _delegate).drive()


async def resume(
    agent: Definition, id: str, scope: Scope, waiter: Waiter, *, reopen: bool, models: tuple[str, ...] = ()
) -> Run[Any]:
    store = scope.store
    run = await waiter.call(store, lambda: load(store, id, agent.answer))
    journal = run.journal()
    check_name(agent, id, run.agent)
    if journal.state.closed or (run.outcome == "failed" and not reopen) or (run.blocked and not models):
        return run
    if (parent := journal.state.created.parent) is not None and scope.parent is None:
        raise RunConflictError(f"Run {id!r} is a sub-agent's. Resume its parent, {parent!r}.", run_id=id)

    switched_to = models or switch_in_force(agent, journal.state)
    fresh = with_caching(await waiter.setup(agent, switched_to or agent.models))
    journal.epoch = epoch = await _claim(store, id, waiter)
    try:
        await waiter.call(store, journal.catch_up)
        state = journal.state
        ready = agent.ready(setup_in_force(fresh, state), switched_to)
        if state.end is None or (reopen and not state.closed):
            check_open_calls(agent, id, state)
            journal.add(log.Resumed(time.time()))
            if state.config is None or log.encode(replace(state.config, at=0)) != ready.record:
                journal.add(replace(ready.event, at=time.time()))
    except BaseException:
        await waiter.call(store, lambda: store.release(id, epoch))
        raise
    return await Driver(agent, ready, journal, scope, waiter, _delegate).drive()


async def _claim(store: Store, id: str, waiter: Waiter) -> int:
    """A driver that has just been cancelled lets go from another thread, so a busy run gets a moment."""
    deadline = time.monotonic() + _LETTING_GO_SECONDS
    while True:
        try:
            return await waiter.claim(store, id, lambda: store.claim(id)) or 0
        except RunBusyError:
            if time.monotonic() > deadline:
                raise
            await waiter.next_job(_LETTING_GO_SECONDS / 4)


async def when_free(
    agent: Definition, new: Opening, scope: Scope, waiter: Waiter, **how: bool
) -> Run[Any] | None:
    """Like `start`, but wait for a driver that is still letting go. None if told to stop first."""
    while not scope.draining:
        try:
            return await start(agent, new, scope, waiter, **how)
        except RunBusyError:
            await waiter.next_job(POLL_SECONDS / 5)
    return None


async def _delegate(parent: Driver, call: CallState, task: str, waiter: Waiter) -> Run[Any] | None:
    agent = parent.agent.tools[call.tool].agent
    assert agent is not None and call.child is not None
    new = opening(agent, call.child, task, parent=parent.journal.run_id)
    return await when_free(agent, new, replace(parent.scope, parent=parent), waiter, reopen=True)
