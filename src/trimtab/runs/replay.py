"""Replaying stored runs with another set-up, to see what would change.

Each replay is a fork from the first turn. The forks go in a store of their own, so that no inbox, worker or
total of costs ever sees them.
"""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache
from itertools import zip_longest

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from trimtab.core.process import off_loop
from trimtab.core.response import Usage, total
from trimtab.metadata.pricing import price
from trimtab.runs import past
from trimtab.runs.definition import Definition
from trimtab.runs.driver.driver import awaiting, drive
from trimtab.runs.driver.env import Env
from trimtab.runs.journal import read_log
from trimtab.runs.machine import calls, log
from trimtab.runs.machine.state import fold
from trimtab.runs.map.money import Prices
from trimtab.runs.stores.protocol import Store


class Course(Struct, frozen=True):
    """How one run went. Its cost and time are those of its own model calls."""

    id: str
    outcome: log.Outcome | None
    """None if it waits, as a fork does at a call that its original did not make."""
    answer: object
    cost: Decimal | None
    seconds: float
    error: str | None


class Comparison(Struct, frozen=True):
    """A run, and its replay."""

    original: Course
    replay: Course
    difference: str | None
    """The first turn in which they made other calls."""
    is_same_answer: bool


def compare(
    original_id: str, original: Sequence[log.Event], id: str, replay: Sequence[log.Event]
) -> Comparison:
    """Pure. The calls of one turn may come in any order."""
    before, after, difference = _course(original_id, original), _course(id, replay), None
    for turn, (was, now) in enumerate(zip_longest(_turns(original), _turns(replay)), 1):
        if sorted(key for key, _ in was or ()) != sorted(key for key, _ in now or ()):
            old, new = (", ".join(shown for _, shown in each or ()) or "no call" for each in (was, now))
            difference = f"turn {turn}: {new}, in place of {old}"
            break
    is_same_answer = (before.outcome, before.answer) == (after.outcome, after.answer)
    return Comparison(before, after, difference, is_same_answer)


def _turns(events: Sequence[log.Event]) -> list[list[tuple[str, str]]]:
    """Each turn's calls: a key that is the same for the same call, and the call as text."""
    replies = [event.message for event in events if type(event) is log.Replied and not event.discarded]
    return [
        [
            (calls.key_of("", call.name, call.arguments), f"{call.name}({call.arguments})")
            for call in reply.tool_calls
        ]
        for reply in replies
    ]


def _course(id: str, events: Sequence[log.Event]) -> Course:
    state = fold(events, plain=True)
    end, answer = state.end, None
    if end is not None and end.outcome == "completed":
        answer = state.text.strip() if end.answer is None else msgspec.json.decode(end.answer)
    cost = total(event.cost for event in events if isinstance(event, log.Replied | log.Summarised))
    seconds = sum(event.seconds for event in events if type(event) is log.Replied)
    error = end.failure.message if end and end.failure else None
    return Course(id, end.outcome if end else None, answer, cost, round(seconds, 3), error)


def fork_id(name: str, agent: Definition, run_id: str) -> str:
    """The same for as long as the set-up is, so that a replay which is run again does only what is left."""
    digest = hashlib.sha256(repr((run_id, agent.models, agent.settings)).encode()).hexdigest()[:8]
    return f"{name}/{run_id[:200]}.{digest}"


def estimate(
    agent: Definition, source: Store, env: Env, name: str, run_ids: Sequence[str]
) -> tuple[int, Decimal | None]:
    """How many runs are left to replay, and their cost if each takes the tokens that its original did."""
    left, costs = 0, []
    prices = cache(lambda labels: Prices(agent, replace(env, labels=dict(labels))))
    for run_id in run_ids:
        begun = env.store.info(fork_id(name, agent, run_id))
        if begun is None or (begun.outcome in (None, "failed") and begun.status != "suspended"):
            created, *events = read_log(source, run_id)
            assert isinstance(created, log.Created)
            model = prices(tuple(created.labels.items())).target.capabilities
            used = [event.usage for event in events if type(event) is log.Replied]
            costs += [price(Usage(each.input_tokens, each.output_tokens), model) for each in used]
            left += 1
    return left, total(costs)


async def replay(
    agent: Definition,
    source: Store,
    env_for: Callable[[str], Env],
    name: str,
    run_ids: Sequence[str],
    concurrency: int,
) -> list[Comparison]:
    """Replay these runs of `source`. `env_for` gives each one's context, and the store for the forks."""
    slots = asyncio.Semaphore(concurrency)

    async def one(run_id: str) -> Comparison:
        async with slots:
            env, id = env_for(run_id), fork_id(name, agent, run_id)
            new = await off_loop(lambda: past.fork(source, run_id, 1, agent.name, id))
            await drive(agent, new, env, awaiting(), reopen=True)
            return await off_loop(
                lambda: compare(run_id, read_log(source, run_id), id, read_log(env.store, id))
            )

    return await asyncio.gather(*map(one, run_ids))
