"""The stored answers of `trimtab map`: which run answers a prompt, and asking for those that are missing.

A run is named `job/prompt`, by digests of what decides its answer. So the same command finds its answers
wherever the rows have moved, and a changed one cannot find them at all. `--fresh` begins a new round, whose
runs are named `job/prompt.1` and so on, so that an answer can stay until its replacement is in. A prompt
that was refused or got no valid answer is tried again as `job/prompt~1`, so that what it cost still counts.
"""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cache, partial
from itertools import islice, repeat
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from trimtab.cli import options
from trimtab.client.client import Client, preparer_of
from trimtab.client.setup import checked_system
from trimtab.core.errors import ConfigurationError
from trimtab.core.messages import Message, as_messages
from trimtab.runs.agent import parts
from trimtab.runs.identity import checked_labels
from trimtab.runs.journal import Snapshot
from trimtab.runs.machine import log
from trimtab.runs.map.driving import Map
from trimtab.runs.map.items import Items, is_in_batch, stored_runs
from trimtab.runs.map.money import Estimate, Estimator
from trimtab.runs.map.progress import MapProgress
from trimtab.runs.run import Run
from trimtab.runs.stores.protocol import RunInfo

Prompter = Callable[[], str | Message]
"""Makes a row's prompt, reading its attachments."""
_LOT = 10_000
_SAMPLES = 200
_FEW = 1000


class _Try(NamedTuple):
    """One stored run of a prompt."""

    round: int
    number: int
    outcome: str | None


_Tries = tuple[_Try, ...]


def _digest(data: bytes, length: int) -> str:
    return hashlib.sha256(data).hexdigest()[:length]


def key_of(prompt: str | Message) -> str:
    if isinstance(prompt, str):
        return _digest(prompt.encode(errors="backslashreplace"), 16)
    return _digest(msgspec.json.encode(prompt), 16)


def job_id(client: Client, models: Sequence[str], given: options.Options) -> str:
    """A digest of the question, less the prompt. Stored answers are found by it, so it must never change.

    The cap, timeout, tier and fallbacks are left out: people change those to get the missing answers.
    Labels count, since a run has one owner: no other may be given its answer, or lose it when it is deleted.
    """
    settings = options.settings(given)
    first = preparer_of(client).targets(models, settings, for_run=False)[0]
    intent = replace(first.intent, timeout=None, max_output_tokens=None, service_tier=None)
    target = (first.name, client.router.lm_for(first.provider).base_url, intent)
    question = [[target], checked_system(settings.get("system")), given["schema"]]
    if labels := given.get("labels"):
        question.append(sorted(checked_labels(labels).items()))
    return "map-" + _digest(msgspec.json.encode(question), 12)


# Most prompts have the same history, so these are worked out once, and the prompts share one tuple.
@cache
def _adding(tries: _Tries, round: int, number: int, outcome: str | None) -> _Tries:
    return tuple(sorted((*tries, _Try(round, number, outcome)), key=lambda each: each[:2]))


@cache
def _answered_in(tries: _Tries) -> int | None:
    """The latest round that has an answer."""
    return max((each.round for each in tries if each.outcome == "completed"), default=None)


@cache
def _last_of(tries: _Tries, fresh: int | None, newest: int) -> _Try:
    """The latest try in the round that is to answer a prompt."""
    round = next(each for each in (fresh, _answered_in(tries), newest) if each is not None)
    return next((each for each in reversed(tries) if each.round == round), _Try(round, 0, None))


class MapJob:
    """The runs that answer a file's prompts. It holds a few bytes for each, and the store has the rest."""

    def __init__(self, keys: Sequence[str | None], given: options.Options) -> None:
        """`keys` has each row's `key_of`, or None if it has nothing to ask."""
        self._agent = agent = options.plain_agent("map", given, given["store"])
        self.keys, self.schema = keys, agent.answer_schema
        self._id = job_id(agent.client, agent.models, given | {"schema": self.schema})
        batching = {"batch": given["batch"], "wait": not given["no_wait"], "resend": given["resend"]}
        self._map = Map(
            *parts(agent, labels=given["labels"]), given["concurrency"], given["max_cost"], **batching
        )
        self._batch, self._labels = given["batch"], given["labels"]
        self.cap = self._map.cap
        self.read_together = 1 if given["attach"] else 50
        """How many keys to give `runs` at once. A log holds its attachments, which can be large."""
        self._tries: dict[str, _Tries] = {key: () for key in keys if key}
        self._look()
        is_under_way = self.half_renewed or any(id.endswith(f".{self._newest}") for id in self.in_batches)
        self._fresh = self._newest + (not is_under_way) if given["fresh"] else None
        """The round that `--fresh` asks in. One that is unfinished goes on."""
        self.reused = sum(self._is_answered(key) for key in keys if key)
        """How many rows had their answer already."""
        self.cost: Decimal | None = None
        """What `ask` spent."""
        if self.cap and not given["dry_run"]:
            rounds = [each for each in self._costs if self._fresh in (None, each)]
            unknown = repeat(None, sum(self._unpriced[each] for each in rounds))
            self.cap.open(*parts(agent), [*(self._costs[each] for each in rounds), *unknown], self.in_batches)

    def runs(self, keys: Iterable[str]) -> dict[str, Run[Any]]:
        """The runs of those prompts that have finished, read with one query."""
        agent, env = parts(self._agent)
        ids = {self._run_id(key, last): key for key in keys if (last := self._last(key)).outcome}
        logs = env.store.read_many(list(ids)) if ids else {}
        return {ids[id]: Run(Snapshot.alone(env.store, id, log.decode(id, logs[id])), agent) for id in logs}

    def batch_advice(self) -> str:
        """What to do about the rows that are in batches. An uncertain batch comes first."""
        run = self._agent.load(self._map.uncertain or next(iter(self.in_batches)))
        return run.explain()

    def estimate(self, prompters: Iterable[Prompter]) -> Estimate:
        estimator, done, in_batches = Estimator(*parts(self._agent), self._batch), 0, 0
        for key, prompter in self._distinct(prompters):
            if self._run_id(key, self._last(key)) in self.in_batches:
                in_batches += 1
            elif not self._is_answered(key):
                estimator.add_left(as_messages(prompter()))
            elif (done := done + 1) <= _SAMPLES and (run := self.runs([key]).get(key)):
                estimator.add_done(as_messages(prompter()), run.usage)
        return estimator.result(done, in_batches)

    def ask(self, prompters: Iterable[Prompter], progress: bool | None) -> None:
        """Ask for what is missing. `runs` then has the answers, also if an exception stopped the work."""
        spent, unpriced = sum(self._costs.values()), self._unpriced.total()
        start = MapProgress(len(self._tries), sum(map(self._is_answered, self._tries)))
        if start.done < start.total:
            left = ((key, each) for key, each in self._distinct(prompters) if not self._is_answered(key))
            try:
                with self._map.tally.showing(progress, start):
                    self._map.drive(self._lots(left))
            finally:
                self._look()
        if self._unpriced.total() == unpriced:
            self.cost = sum(self._costs.values(), Decimal(0)) - spent
        replaced = (
            id
            for key, tries in self._tries.items()
            for each in tries
            if each.round < (_answered_in(tries) or 0)
            if (id := self._run_id(key, each)) in self.in_batches or each.outcome
        )
        while ids := list(islice(replaced, _LOT)):
            self._agent.store.delete(*ids)

    def _lots(self, left: Iterator[tuple[str, Prompter]]) -> Iterator[Items]:
        while lot := dict(islice(left, _LOT)):
            keys = {self._run_id(key, self._next(key)): key for key in lot}
            items = Items(self._id, keys, partial(_unchanged, lot), self._labels)
            # Store the last replacement unasked. However `--fresh` stops, that shows it to be unfinished.
            if replacing := [id for id, key in keys.items() if _answered_in(self._tries[key]) is not None]:
                Map(*parts(self._agent)).submit(items.only(replacing[-1:]))
            # What is in a batch is paid for, so it is fetched even past the cap.
            if self.cap and self.cap.is_reached and not self.in_batches:
                return
            yield items

    def _distinct(self, prompters: Iterable[Prompter]) -> Iterator[tuple[str, Prompter]]:
        """The first row of each prompt. `_tries` is in that order, so no set of those seen is needed."""
        firsts = iter(self._tries)
        wanted = next(firsts, None)
        for key, prompter in zip(self.keys, prompters, strict=True):
            if key and key == wanted:
                yield key, prompter
                wanted = next(firsts, None)

    def _run_id(self, key: str, at: _Try) -> str:
        retried, renewed = f"~{at.number}" if at.number else "", f".{at.round}" if at.round else ""
        return f"{self._id}/{key}{retried}{renewed}"

    def _last(self, key: str) -> _Try:
        return _last_of(self._tries[key], self._fresh, self._newest)

    def _next(self, key: str) -> _Try:
        # `map` would take a refusal or an invalid answer as final. These runs have no effects to repeat.
        last = self._last(key)
        return last if last.outcome in (None, "failed") else _Try(last.round, last.number + 1, None)

    def _is_answered(self, key: str) -> bool:
        return self._last(key).outcome == "completed"

    def _stored(self) -> Iterator[RunInfo]:
        """The prompts' runs, and perhaps others of the job.

        A few prompts are each looked up, as the job may have far more runs. Many are read in 256 pages, by
        the first two digits of their keys.
        """
        store = self._agent.store.backend
        for start in self._tries if len(self._tries) <= _FEW else sorted({key[:2] for key in self._tries}):
            yield from stored_runs(store, "map", self._id, start)

    def _look(self) -> None:
        """Read how the prompts' runs stand, and what each round has cost."""
        self._costs: dict[int, Decimal] = defaultdict(Decimal)
        self._unpriced: Counter[int] = Counter()
        self.in_batches: dict[str, Decimal | None] = {}
        """The runs that wait for a batch, and what each has cost so far."""
        for key in self._tries:
            self._tries[key] = ()
        for info in self._stored():
            name, _, suffix = info.id.partition("/")[2].partition(".")
            key, _, number = name.partition("~")
            if key in self._tries:
                round = int(suffix or 0)
                self._tries[key] = _adding(self._tries[key], round, int(number or 0), info.outcome)
                self._costs[round] += info.cost or 0
                self._unpriced[round] += info.cost is None
                if is_in_batch(info):
                    self.in_batches[info.id] = info.cost
        self._newest = max(self._costs, default=0)
        self.half_renewed = any(
            tries and tries[-1].round == self._newest and _answered_in(tries) not in (None, self._newest)
            for tries in self._tries.values()
        )
        """True if the newest `--fresh` tried to replace an answer and has not, so another would go on."""


def _unchanged(lot: dict[str, Prompter], key: str) -> str | Message:
    """The prompt, checked against its digest, since the answer will be stored under that."""
    if key_of(prompt := lot[key]()) != key:
        raise ConfigurationError("An attached file has changed since the command began.")
    return prompt
