"""Logs of the runs on show. A page asks for its run every second, so only new events are read."""

import threading
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from trimtab.core.errors import RequestChangedError, TrimtabError
from trimtab.core.response import Plan
from trimtab.runs import past
from trimtab.runs.journal import Journal, Snapshot
from trimtab.runs.machine import log
from trimtab.runs.machine.state import State
from trimtab.runs.run import Run
from trimtab.runs.stores.protocol import RunInfo, Store, unknown_run
from trimtab.runs.timeline import CallStep, Entry, timeline
from trimtab.ui.turns import system_sent

_KEPT_RUNS = 64
_KEPT_BYTES = 256 << 20


class Log(Struct, frozen=True):
    """What is kept of a run between requests. `size` is in bytes."""

    created_at: float
    size: int
    events: list[log.Event]
    state: State
    entries: list[Entry]


class Shown(Struct, frozen=True):
    """All that a page needs of one run."""

    info: RunInfo
    run: Run[object]
    snapshot: Snapshot
    events: list[log.Event]
    entries: list[Entry]


class Logs:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._kept: dict[str, Log] = {}
        self._systems: dict[tuple[str, int], str | None] = {}
        self._lock = threading.Lock()

    def _info(self, run_id: str) -> RunInfo:
        if (info := self._store.info(run_id)) is None:
            raise unknown_run(run_id, self._store.location)
        return info

    def load(self, run_id: str) -> Shown:
        info = self._info(run_id)
        while (current := self._read(info)) is None:
            info = self._info(run_id)
        self._keep(run_id, current)
        journal = Journal(self._store, run_id, current.state)
        # A log that has grown since `info` was read had a driver then.
        snapshot = Snapshot.of(journal, driven=info.status == "working" or journal.size > info.events)
        return Shown(info, Run(snapshot, None), snapshot, current.events, current.entries)

    def request(self, shown: Shown, turn: int) -> tuple[Plan, str | None]:
        """A turn's request, and why it is not the one that was sent, if it is not."""
        try:
            return past.request(self._store, shown.info.id, shown.events, turn, None), None
        except RequestChangedError as error:
            doubt = "Another release, or other providers, sent it. This is what would be sent today."
            return error.plan, doubt

    def system_sent(self, shown: Shown, turn: int) -> str | None:
        """The system prompt of a turn's request. None if that cannot be rebuilt."""
        key = shown.snapshot.state.created.nonce, turn
        if (found := self._systems.get(key)) is None:
            with suppress(TrimtabError):
                plan, doubt = self.request(shown, turn)
                found = None if doubt else system_sent(plan)
            self._systems = dict([*self._systems.items()][-_KEPT_RUNS:]) | {key: found}
        return found

    def decisions_below(self, entry: Entry) -> Iterator[tuple[str, Entry, CallStep]]:
        """What people decided in a call's sub-agent, at any depth: the agent's name, the call, the step."""
        call = entry.call
        has_waited = any(isinstance(step.event, log.Parked) for step in entry.steps)
        if call and call.child and (has_waited or call.result is None):
            with suppress(TrimtabError):
                child = self.load(call.child)
                for each in child.entries:
                    yield from ((child.info.agent, each, step) for step in each.steps if step.is_decision)
                    yield from self.decisions_below(each)

    def _read(self, info: RunInfo) -> Log | None:
        """None if the run was replaced by another of its id meanwhile."""
        kept = self._kept.get(info.id)
        if kept is None or kept.created_at != info.created_at or len(kept.events) > info.events:
            size, events = 0, []
        elif len(kept.events) == info.events:
            return kept
        else:
            size, events = kept.size, kept.events
        records = self._store.read(info.id, len(events))
        if self._info(info.id).created_at != info.created_at:
            return None
        events = events + log.decode(info.id, records)
        return Log(info.created_at, size + sum(map(len, records)), events, *timeline(events))

    def _keep(self, run_id: str, latest: Log) -> None:
        with self._lock:
            kept = {id: each for id, each in self._kept.items() if id != run_id}
            while len(kept) >= _KEPT_RUNS or sum(each.size for each in kept.values()) > _KEPT_BYTES:
                del kept[next(iter(kept))]
            self._kept = kept | {run_id: latest}
