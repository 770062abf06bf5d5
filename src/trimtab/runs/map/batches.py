"""A map's batches: sending each at most once, finding it again, and fetching its results.

Each run logs its place in a batch before anything is sent. One of them is the batch's *lead*, and what
happens to the batch as a whole is logged there first, by compare-and-set. So of sending a batch and calling
it off, only one can happen, however many processes try.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from msgspec.structs import replace

from trimtab.client.client import preparer_of
from trimtab.core.errors import UnknownRunError
from trimtab.core.model_errors import ModelError
from trimtab.core.process import finish, warn
from trimtab.runs.definition import Definition, context_of
from trimtab.runs.driver.asker import turn_attempt, with_reader
from trimtab.runs.driver.env import Env
from trimtab.runs.driver.gathering import Gathered, Gathering, batches_of
from trimtab.runs.driver.sync import Blocking, awaited
from trimtab.runs.journal import Journal, amend, read_log
from trimtab.runs.machine import log, turns
from trimtab.runs.machine.state import State

if TYPE_CHECKING:
    from trimtab.providers.batches import Batches

FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 60.0
_SENDER_SECONDS = 3600
"""A sender that is alive and has said nothing for this long has given up."""
_SUBMITS = 5
_WRITERS = 16


class Courier:
    """Deals with the providers for one map. Each method blocks."""

    def __init__(self, agent: Definition, env: Env, gathering: Gathering, resend: bool) -> None:
        self._agent, self._env, self._gathering, self._resend = agent, env, gathering, resend
        self._running: dict[str, tuple[Batches, str]] = {}
        self._failures = 0
        self._pause = FIRST_PAUSE

    def send(self, only_full: bool, may_retry: bool) -> None:
        """Submit what has been gathered. The runs of a batch that was not made are free to be asked again."""
        while (group := self._gathering.take(only_full)) is not None:
            try:
                self._submit(group)
            except ModelError as error:
                self._failures += 1
                if error.delivery == "not_sent" and not (error.retryable and may_retry):
                    raise
                if self._failures >= _SUBMITS:
                    error.add_note("The map stopped. Run it again to go on; no batch will be sent twice.")
                    raise
                self._pause = max(self._pause, min(error.retry_after or 0, 10 * _LONGEST_PAUSE))
                warn("A batch may not have been made. If it was not, its items will go again. %s", error)

    def _submit(self, group: Gathered) -> None:
        label, lead, runs = group.label, group.lead, group.logged
        if not (runs and self._note(label, lead, since=time.time(), count=len(runs))):
            return self._give_up(group)
        try:
            id = group.api.submit(label, [group.items[run] for run in runs])
        except BaseException as error:
            if isinstance(error, ModelError) and error.delivery == "not_sent":
                self._give_up(group)
            else:
                self._note(label, lead, until=time.time())
            raise
        if not self._note(label, lead, id=id) and self._lead_says(label, lead)[1]:
            return group.api.cancel(id)  # This process stalled for so long that it was taken for dead.
        self._each(partial(self._note, id=id), label, runs)
        self._running[label], self._failures = (group.api, id), 0

    def abandon(self) -> None:
        """Give up what was gathered and will not be sent, so that no other map waits for it."""
        while (group := self._gathering.take(False)) is not None:
            self._give_up(group)

    def _give_up(self, group: Gathered) -> None:
        self._free(group.label, group.lead)
        self._each(self._free, group.label, group.logged)

    def wait(self, labels: Collection[str], sleep: Callable[[float], bool]) -> None:
        """Return when one of these batches is worth another `look`, or `sleep` says to stop."""
        while labels and not sleep(self._pause):
            self._pause = min(self._pause * 1.5, _LONGEST_PAUSE)
            try:
                if any(label not in self._running for label in labels) or any(
                    api.poll(id) == "ended" for api, id in map(self._running.__getitem__, labels)
                ):
                    return
            except ModelError:
                return

    def look(self, label: str, runs: Mapping[str, log.Batched]) -> dict[str, Literal["ready", "uncertain"]]:
        """Find out how a batch stands, and fetch any results for these runs. Those left out still wait."""
        self._running.pop(label, None)
        try:
            outcome = self._outcome(label, runs)
        except ModelError as error:
            if not error.retryable:
                raise
            warn("A batch cannot be read just now. %s", error)
            outcome = "not_yet"
        rest = {run: place for run, place in runs.items() if not self._gathering.has_result(place)}
        if outcome == "none":
            self._each(self._free, label, rest)
            return dict.fromkeys(runs, "ready")
        is_lost = outcome == "unknown"
        changed = [run for run, place in rest.items() if place.is_uncertain != is_lost]
        self._each(partial(self._note, is_uncertain=is_lost), label, changed)
        return {run: "uncertain" if run in rest else "ready" for run in runs if is_lost or run not in rest}

    def _outcome(self, label: str, runs: Mapping[str, log.Batched]) -> str:
        """Whether the batch is `found`, was never made (`none`), is `unknown`, or it is `not_yet` clear.

        A batch is called off before this says `none`, so its runs are then free to be asked again.
        """
        known = max(runs.values(), key=lambda each: (each.id is not None, each.until is not None))
        if known.id is None:
            latest, is_off = self._lead_says(label, known.lead)
            if is_off:
                return "none"
            known = latest or known
        if (api := self._api(label, runs)) is None:
            return "not_yet"
        outcome, id = ("found", known.id) if known.id else self._find(api, known, runs)
        if id is not None:
            self._note(label, known.lead, id=id)
            self._each(partial(self._note, id=id), label, [run for run in runs if not runs[run].id])
            outcome = self._fetch(api, label, id, runs)
        if outcome == "none" or (outcome == "unknown" and self._resend):
            return "none" if id or not known.is_lead or self._call_off(known) else "not_yet"
        return outcome

    def _lead_says(self, label: str, lead: str) -> tuple[log.Batched | None, bool]:
        """The last that a batch's lead has logged of it, and whether it then called it off."""
        is_dropped = False
        with suppress(UnknownRunError):
            for event in reversed(read_log(self._env.store, lead)):
                is_dropped |= type(event) is log.Dropped
                if type(event) is log.Batched and event.label == label:
                    return event, is_dropped and event.id is None
        return None, False

    def _find(self, api: Batches, known: log.Batched, runs: Collection[str]) -> tuple[str, str | None]:
        """Look for a batch whose id was never logged."""
        store, now, until = self._env.store, time.time(), known.until
        if until is None and now < known.since + _SENDER_SECONDS and store.is_alive(known.sender):
            return "not_yet", None
        if known.is_lead and known.count is None:
            return "none", None
        # A sender that has only lost its lease may be sending still. One that has lost a file lock is dead.
        if until is None and not store.location.startswith("postgresql:"):
            self._note(known.label, known.lead if known.is_lead else next(iter(runs)), until=(until := now))
        search = api.find(known.label, known.since, known.count, until)
        if search.outcome == "none" and api.account() != known.account:
            return "unknown", None  # This may be another account's list.
        return search.outcome, search.batch

    def _fetch(self, api: Batches, label: str, id: str, runs: Mapping[str, log.Batched]) -> str:
        """Gather these runs' results if the batch has ended. It is `unknown` if the provider has lost it."""
        try:
            if api.poll(id) == "running":
                self._running[label] = api, id
                return "found"
            for item, result in api.results(id, [place.item for place in runs.values()]):
                self._gathering.results[label, item] = result
        except ModelError as error:
            if error.status in (404, 410):
                return "unknown"
            raise
        self._pause = FIRST_PAUSE
        return "found"

    def _api(self, label: str, runs: Iterable[str]) -> Batches | None:
        """The provider's API for a batch, built from one of its runs. None if that run has just left it."""
        agent, state = self._agent, Journal.read(self._env.store, run := next(iter(runs))).state
        if not _is_in(state, label) or (setup := turns.own_setup(state)) is None:
            return None
        if agent.is_dynamic:
            context = context_of(run, state.created.labels, self._env.context)
            agent = finish(agent.bound(context, setup, partial(awaited, Blocking())))
        client = self._env.client_for(agent)
        headers = finish(agent.prepare(client, agent.models, False)).headers
        call = preparer_of(client).restore(setup, agent.answer).given(setup.system, None, headers)
        return batches_of(turn_attempt(with_reader(call) if state.view.offers_reader else call, state, False))

    def _call_off(self, known: log.Batched) -> bool:
        """Call a batch off, unless its sender has got further since `known` was read."""

        def decide(state: State) -> list[log.Event]:
            now = state.batch
            is_same = now and (now.label, now.count, now.id) == (known.label, known.count, None)
            return turns.dropped(None, None, time.time()) if is_same else []

        self._amend(known.lead, decide)
        return self._lead_says(known.label, known.lead)[1]

    def _note(self, label: str, run: str, **news: Any) -> bool:
        """Log more of a batch in one of its runs. False if that run is no longer in it."""

        def decide(state: State) -> list[log.Event]:
            old = state.batch
            if old is None or old.label != label or replace(old, **news) == old:
                return []
            return [replace(old, at=time.time(), **news)]

        return _is_in(self._amend(run, decide), label)

    def _free(self, label: str, run: str) -> None:
        """Take a run out of a batch, so that its turn can be asked again."""
        self._amend(run, lambda state: turns.dropped(None, None, time.time()) if _is_in(state, label) else [])

    def _amend(self, run: str, decide: Callable[[State], list[log.Event]]) -> State | None:
        with suppress(UnknownRunError):
            return amend(self._env.store, run, decide)
        return None

    def _each(self, write: Callable[[str, str], object], label: str, runs: Iterable[str]) -> None:
        """Call `write` for each run, on several threads so that the writes share commits."""
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_WRITERS, "trimtab-map") as pool:
            list(pool.map(partial(write, label), runs))


def _is_in(state: State | None, label: str) -> bool:
    return state is not None and state.batch is not None and state.batch.label == label
