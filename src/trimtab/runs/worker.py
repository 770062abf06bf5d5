"""`Worker`: drives every run of its agents that is due, with no server but the store."""

from __future__ import annotations

import asyncio
import inspect
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from trimtab.core.errors import ConfigurationError, RunBusyError, StoreError, TrimtabError, UnknownRunError
from trimtab.core.process import off_loop, run_until, warn
from trimtab.runs.agent import Agent, by_name, parts
from trimtab.runs.driver.driver import awaiting, drive
from trimtab.runs.driver.sync import WORKERS_THREADS
from trimtab.runs.journal import Snapshot, amend_undriven
from trimtab.runs.machine import turns
from trimtab.runs.stores.protocol import RunInfo, Store

ContextFactory = Callable[[str], Any] | Callable[[], Any]
CONCURRENCY = 64
POLL_SECONDS = 0.08
MOST_STRIKES = 5
_SUSPECT_STRIKES = 2
_LONGEST_HOLD = 30.0


class Worker:
    """Drives runs that are submitted, decided, timed out, backing off, or left by a dead process.

    Use it with `with` (on a thread), with `async with` (on your loop), or call `run`. On leaving, it starts
    nothing new and waits for running tools. Any number of workers can share a store.

    Args:
        agents: One or more, each with a name of its own.
        context: Makes a run's context each time that it is taken up. It takes the run's id or nothing.
        concurrency: Runs at once, for each agent.
    """

    def __init__(
        self,
        agents: Agent[Any] | Iterable[Agent[Any]],
        *,
        context: ContextFactory | None = None,
        concurrency: int = CONCURRENCY,
    ) -> None:
        self._agents = served(agents, concurrency)
        self._make_context = context_maker(context)
        self._concurrency = concurrency
        self._stop = threading.Event()
        self._look = threading.Event()
        self._queues: dict[str, deque[RunInfo]] = {name: deque() for name in self._agents}
        self._tasks: dict[str, dict[str, asyncio.Task[None]]] = {name: {} for name in self._agents}
        self._has_more = self._has_served = False
        self._held: dict[str, tuple[float, float]] = {}
        """Runs that could not be driven: until when each is left alone, and for how long."""
        self.problems: dict[str, str] = {}
        """By run, why its latest take-up failed. Its log has no record of that."""

    def _renew(self) -> None:
        """The stop that ended its last spell must not end the next."""
        if self._has_served:
            self._stop, self._has_served = threading.Event(), False

    async def __aenter__(self) -> Self:
        self._renew()
        stores: dict[Store, list[str]] = {}
        for name, agent in self._agents.items():
            self._agents[name] = agent = agent.using(store=agent.store)
            stores.setdefault(agent.store.backend, []).append(name)
        self._suspect = asyncio.Lock()
        WORKERS_THREADS.append(threading.get_ident())
        self._polling = off_loop(partial(self._poll, stores, asyncio.get_running_loop()))
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        WORKERS_THREADS.remove(threading.get_ident())
        self._has_served = True
        await self._polling
        if running := [task for tasks in self._tasks.values() for task in tasks.values()]:
            await asyncio.wait(running)

    def __enter__(self) -> Self:
        self._renew()
        self._thread = threading.Thread(None, run_to_end, "trimtab-worker", (self._serve,), daemon=True)
        self._thread.start()
        # Python's own answer to SIGTERM would skip `__exit__`, and leave running tools uncertain.
        unhandled = [signal.SIGTERM] if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL else []
        self._signals = on_signals(unhandled, lambda: sys.exit(128 + signal.SIGTERM))
        self._signals.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.stop()
            self._thread.join()
        finally:
            self._signals.__exit__(None, None, None)

    def run(self) -> None:
        """Work until SIGTERM, Ctrl-C or `stop`, then drain and return.

        A second signal ends the process at once.
        """
        with on_signals([signal.SIGTERM, signal.SIGINT], self.stop):
            run_to_end(self._serve)

    def stop(self) -> None:
        """Start nothing new. It can be called from any thread, and does not wait."""
        self._stop.set()
        self._look.set()

    async def _serve(self) -> None:
        async with self:
            await self._polling

    def _poll(self, stores: dict[Store, list[str]], loop: asyncio.AbstractEventLoop) -> None:
        """On a thread of its own, so that an idle worker never wakes its loop."""
        was_busy = False
        while not self._stop.is_set():
            self._look.clear()
            # Some are fetched ahead, so that a slot is filled as soon as it is free.
            limit, pause = 4 * self._concurrency + min(len(self._held), 10_000), POLL_SECONDS
            found: list[RunInfo] = []
            for store, names in stores.items():
                try:
                    found += store.due(names, time.time(), limit)
                except StoreError as error:
                    warn("A worker cannot look for runs, and will try again: %s", error)
                    pause = 1
            if found or was_busy or self.problems:
                loop.call_soon_threadsafe(self._found, found, len(found) >= limit)
            was_busy = bool(found)
            self._look.wait(pause)

    def _found(self, found: list[RunInfo], has_more: bool) -> None:
        now, self._has_more = time.monotonic(), has_more
        self._held = {id: hold for id, hold in self._held.items() if hold[0] + _LONGEST_HOLD > now}
        ready = [info for info in found if self._held.get(info.id, (0, 0))[0] <= now]
        for id in self.problems.keys() - {info.id for info in found}.union(*self._tasks.values()):
            if self._held.get(id, (0, 0))[0] <= now:  # Something else has ended or deleted it.
                del self.problems[id]
        for name, tasks in self._tasks.items():
            self._queues[name] = deque(info for info in ready if info.agent == name and info.id not in tasks)
            self._fill(name)

    def _fill(self, name: str) -> None:
        queue, tasks = self._queues[name], self._tasks[name]
        while queue and len(tasks) < self._concurrency and not self._stop.is_set():
            if (info := queue.popleft()).id not in tasks:
                tasks[info.id] = asyncio.create_task(self._drive(info))
        if self._has_more and len(queue) < self._concurrency:
            self._has_more = False
            self._look.set()

    async def _drive(self, info: RunInfo) -> None:
        take = partial(take_up, self._agents[info.agent], info, self._make_context, self._stop)
        try:
            if info.strikes < _SUSPECT_STRIKES:
                await take()
            else:
                # One of the runs under way at each crash may be its cause. One at a time shows which.
                async with self._suspect:
                    await take()
            self.problems.pop(info.id, None)
            self._held.pop(info.id, None)
        except (RunBusyError, UnknownRunError):
            pass  # Another driver was first, or it was deleted.
        except (Exception, SystemExit) as error:
            seconds = min(2 * self._held.get(info.id, (0, 0.5))[1], _LONGEST_HOLD)
            self._held[info.id] = time.monotonic() + seconds, seconds
            why = f"It raised {type(error).__name__}. See the worker's log."
            self.problems[info.id] = str(error) if isinstance(error, TrimtabError) else why
            warn("Run %r cannot be driven, and will be tried again in %g s.", info.id, seconds, error=error)
        finally:
            del self._tasks[info.agent][info.id]
            self._fill(info.agent)


async def take_up(
    agent: Agent[Any],
    info: RunInfo,
    make_context: Callable[[str], Awaitable[Any]] | None,
    stop: threading.Event,
) -> Snapshot:
    """Drive a due run as far as it goes, as every kind of worker does."""
    definition, env = parts(agent, stop=stop)
    waiter, store = awaiting(), env.store
    if info.strikes >= MOST_STRIKES and info.status != "working":
        await waiter.call(store, lambda: _give_up(store, info))
    # Nobody watches a map's items form, and a whole reply costs less than a stream.
    env = replace(env, make_context=make_context, is_worker=True, is_live=info.due_at != 0)
    return await drive(definition, info.id, env, waiter)


def _give_up(store: Store, info: RunInfo) -> None:
    why = f"Its process died {info.strikes} times in a row while driving it, so it may be the cause."
    why += " Resume it to try again."
    amend_undriven(store, info.id, lambda state: [] if state.end else turns.broke(why, time.time()))


def served(agents: Agent[Any] | Iterable[Agent[Any]], concurrency: int) -> dict[str, Agent[Any]]:
    """A worker's agents by name, once its arguments have been checked."""
    listed = list(agents) if isinstance(agents, Iterable) and not isinstance(agents, str) else [agents]
    are_agents = listed and all(isinstance(each, Agent) for each in listed)
    if not are_agents or len(by_name(listed)) < len(listed):
        raise ConfigurationError(f"A worker needs one or more agents with distinct names, and got {listed}.")
    if type(concurrency) is not int or concurrency < 1:
        raise ConfigurationError(f"concurrency must be at least 1, not {concurrency!r}.")
    return by_name(listed)


def context_maker(factory: ContextFactory | None) -> Callable[[str], Awaitable[Any]] | None:
    """The user's factory in one form, whether or not it takes the id and whether or not it is async."""
    if factory is None:
        return None
    takes_id = _takes_run_id(factory)

    async def make(run_id: str) -> Any:
        made = await off_loop(partial(factory, *[run_id] * takes_id))
        return await made if inspect.iscoroutine(made) else made

    return make


def _takes_run_id(factory: ContextFactory) -> bool:
    """Only a required parameter gets it: a class's optional first argument is meant for something else."""
    if callable(factory):
        try:
            parameters = inspect.signature(factory).parameters.values()
        except ValueError:  # Built-in types, such as dict, have no signature.
            return False
        required = [
            p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        if len(required) <= 1 and all(p.kind is not p.KEYWORD_ONLY for p in required):
            return bool(required)
    raise ConfigurationError(
        f"context= must be a function that takes a run's id, or nothing, and returns its context. "
        f"This {type(factory).__name__} is not. To share one value, pass `lambda: value`."
    )


def run_to_end(main: Callable[[], Any]) -> None:
    """`asyncio.run`, on a loop that a tool's `sys.exit` cannot stop."""
    with asyncio.Runner() as runner:
        run_until(runner.get_loop(), runner.get_loop().create_task(main()))


@contextmanager
def on_signals(numbers: list[signal.Signals], action: Callable[[], object]) -> Iterator[None]:
    """Answer the first of these signals with `action`. A second one ends the process."""
    previous: dict[signal.Signals, Any] = {}

    def handle(*_: object) -> None:
        for number in previous:
            signal.signal(number, signal.SIG_DFL)
        action()

    with suppress(ValueError):  # Only the main thread can have signals.
        for number in numbers:
            previous[number] = signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
