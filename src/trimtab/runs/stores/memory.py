"""A store that lasts as long as its process. It is the simplest example of the `Store` protocol."""

import os
import threading
import time
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import islice
from math import inf
from typing import Unpack
from weakref import WeakValueDictionary

from trimtab.core.process import watch_forks
from trimtab.core.response import plus
from trimtab.runs.machine.log import Outcome
from trimtab.runs.machine.standing import Status
from trimtab.runs.stores import shared
from trimtab.runs.stores.protocol import (
    Alike,
    Commit,
    Filters,
    NewRun,
    Piece,
    RunInfo,
    Store,
    busy_run,
    page,
    part_of_conversation,
    refusal,
    unknown_run,
)


class _Slice:
    """Some of an event's bytes. Unlike `bytes`, it can be referred to weakly."""

    def __init__(self, content: bytes) -> None:
        self.content = content


_Event = bytes | list[_Slice]


class _Stored:
    """One run. `epoch` is None while it has no driver."""

    __slots__ = ("created_at", "drafts", "epoch", "events", "run", "strikes", "summary", "updated_at")

    def __init__(self, run: NewRun | RunInfo, events: list[_Event]) -> None:
        self.run = run
        self.events = events
        self.summary = run.summary
        self.strikes = 0
        self.drafts: list[Piece] = []
        self.epoch: int | None = None
        self.created_at = self.updated_at = time.time()
        if isinstance(run, RunInfo):
            self.created_at, self.updated_at = run.created_at, run.updated_at

    def info(self) -> RunInfo:
        run, summary = self.run, self.summary
        driven: Status = "working" if self.epoch else "unattended"
        return RunInfo(
            run.id,
            run.agent,
            driven if summary.phase == "open" else summary.phase,
            summary.outcome,
            summary.may_wait,
            summary.turns,
            summary.tokens,
            summary.cost,
            run.title,
            run.parent,
            self.created_at,
            self.updated_at,
            len(self.events),
            run.fingerprint,
            summary.due_at,
            summary.waits,
            summary.checkpoint,
            run.labels,
            run.conversation,
            self.strikes,
            run.map,
            summary.reason,
        )


def _urgency(info: RunInfo) -> tuple[bool, float]:
    """Sorts the longest overdue first, and maps' items that have not begun last."""
    return info.due_at == 0, info.due_at or 0


class MemoryStore(Store):
    """A `Store` in dictionaries, behind one lock."""

    blocking = False
    location = ":memory:"

    def __init__(self) -> None:
        self._runs: dict[str, _Stored] = {}
        self._children: dict[str | None, dict[str, _Stored]] = {}
        self._slices: WeakValueDictionary[bytes, _Slice] = WeakValueDictionary()
        self._epoch = 0
        self._lock = threading.RLock()
        watch_forks(self)

    def forked(self) -> None:
        self._lock = threading.RLock()

    def _shared(self, events: Sequence[bytes]) -> list[_Event]:
        """The events, with each attachment or set of tools as the one copy that all runs hold."""
        return [
            event
            if len(event) < shared.SMALLEST or len(slices := shared.cut(event)) == 1
            else [self._slices.setdefault(each, _Slice(each)) for each in slices]
            for event in events
        ]

    def _add(self, run: NewRun | RunInfo, events: Sequence[bytes]) -> bool:
        if run.id in self._runs or (
            isinstance(run, NewRun) and run.follows and run.follows not in self._runs
        ):
            return False
        entry = self._runs[run.id] = _Stored(run, self._shared(events))
        self._children.setdefault(run.parent, {})[run.id] = entry
        return True

    def create(self, run: NewRun, events: Sequence[bytes]) -> int | None:
        with self._lock:
            return self.claim(run.id) if self._add(run, events) else None

    def submit(self, runs: Sequence[tuple[NewRun | RunInfo, Sequence[bytes]]]) -> None:
        with self._lock:
            for run, events in runs:
                self._add(run, events)

    restore = submit

    def claim(self, run_id: str) -> int:
        with self._lock:
            entry = self._runs.get(run_id)
            if entry is None:
                raise unknown_run(run_id, self.location)
            if entry.epoch:
                raise busy_run(run_id)
            entry.strikes += 1
            entry.epoch = self._epoch = self._epoch + 1
            return self._epoch

    def release(self, run_id: str, epoch: int) -> None:
        with self._lock:
            entry = self._runs.get(run_id)
            if entry and entry.epoch == epoch:
                entry.epoch = None

    def append(self, commit: Commit) -> bool:
        with self._lock:
            entry = self._runs.get(commit.run_id)
            holds = entry is not None and commit.epoch in (None, entry.epoch)
            if entry is None or not holds or len(entry.events) != commit.after:
                if error := refusal(commit, len(entry.events) if entry else None, holds, self.location):
                    raise error
                return False
            # Read the clock first. Ctrl-C can strike at any call, so the changes below must make none.
            now, events = time.time(), self._shared(commit.events)
            entry.events += events
            if commit.release or entry.summary.turns != commit.summary.turns:
                entry.strikes = 0
            entry.summary, entry.updated_at = commit.summary, now
            if commit.release and commit.epoch:
                entry.epoch = None
            return True

    async def aappend(self, commit: Commit) -> bool:
        return self.append(commit)

    def read(self, run_id: str, after: int = 0) -> list[bytes]:
        entry = self._runs.get(run_id)
        return [
            event if isinstance(event, bytes) else b"".join([each.content for each in event])
            for event in (entry.events[after:] if entry else ())
        ]

    def read_many(self, run_ids: Sequence[str]) -> dict[str, list[bytes]]:
        return {run_id: events for run_id in run_ids if (events := self.read(run_id))}

    def due(
        self, agents: Sequence[str], now: float, limit: int, *, submitted: bool = False
    ) -> Sequence[RunInfo]:
        found: dict[str, dict[str, RunInfo]] = {agent: {} for agent in agents}
        with self._lock:
            for entry in self._runs.values():
                if entry.epoch or entry.summary.due_at is None or entry.summary.due_at > now:
                    continue
                root = entry
                while root.run.parent is not None:
                    root = self._runs[root.run.parent]
                may_go_on = root is entry or root.summary.phase == "suspended" or entry.summary.outcome
                if may_go_on and root.run.agent in agents and not root.epoch:
                    found[root.run.agent][root.run.id] = root.info()
        return [info for each in found.values() for info in sorted(each.values(), key=_urgency)[:limit]]

    def put_drafts(self, drafts: Sequence[Piece]) -> None:
        for piece in drafts:
            if entry := self._runs.get(piece.run_id):
                entry.drafts.append(piece)

    def draft(self, run_id: str, event: int, after: int) -> list[str]:
        entry = self._runs.get(run_id)
        return [piece.text for piece in (entry.drafts if entry else ()) if piece.event == event][after:]

    def drop_drafts(self, run_id: str) -> None:
        if entry := self._runs.get(run_id):
            entry.drafts = []

    def infos(self, run_ids: Sequence[str]) -> dict[str, RunInfo]:
        with self._lock:
            return {run_id: self._runs[run_id].info() for run_id in run_ids if run_id in self._runs}

    def find(self, **filters: Unpack[Filters]) -> Sequence[RunInfo]:
        with self._lock:
            entries = list(self._children.get(filters.get("parent"), {}).values())
        conversation, labels = filters.get("conversation"), (filters.get("labels") or {}).items()
        prefix, before = filters.get("prefix") or "", filters.get("updated_before")
        # These are lazy, since each message to a conversation asks for just its latest run.
        infos = (
            entry.info()
            for entry in reversed(entries)
            if entry.run.id.startswith(prefix)
            and conversation in (None, entry.run.conversation)
            and labels <= entry.run.labels.items()
        )
        found: Iterable[RunInfo] = (
            info
            for info in infos
            if filters.get("agent") in (None, info.agent)
            and filters.get("status") in (None, info.status)
            and filters.get("outcome") in (None, info.outcome)
            and (filters.get("agent_has") or "").lower() in info.agent.lower()
            and filters.get("reason") in (None, info.reason)
            and filters.get("map") in (None, info.map or "")
            and (info.waiting or not filters.get("waiting"))
            and not (info.outcome and filters.get("unfinished"))
            and (before is None or info.updated_at < before)
        )
        if conversation is None:
            found = sorted(found, key=lambda info: info.created_at, reverse=True)
        limit, offset = page(filters)
        return list(islice(found, offset, offset + limit))

    def count_items(self, **filters: Unpack[Filters]) -> Sequence[Alike]:
        groups: dict[tuple[str, str, Status, Outcome | None, str | None], list[RunInfo]] = {}
        for info in self.find(**filters | {"limit": None, "offset": 0}):
            if info.map:
                key = info.map, info.agent, info.status, info.outcome, info.reason
                groups.setdefault(key, []).append(info)
        return [
            Alike(
                *key,
                len(infos),
                min(info.id for info in infos),
                min(info.created_at for info in infos),
                max(info.updated_at for info in infos),
                reduce(plus, [info.tokens for info in infos]),
                reduce(plus, [info.cost for info in infos]),
            )
            for key, infos in groups.items()
        ]

    def delete(self, run_ids: Sequence[str], *, thorough: bool = False, before: float = inf) -> int:
        with self._lock:
            doomed: dict[str, _Stored] = {}
            unseen = list(run_ids)
            if before < inf:
                changed = [entry.run for entry in self._runs.values() if entry.updated_at >= before]
                active = {run.conversation for run in changed} - {None}
                spared = {id for id, entry in self._runs.items() if entry.run.conversation in active}
                unseen = list(set(unseen) - spared - {run.id for run in changed})
            while unseen:
                run_id = unseen.pop()
                if run_id in self._runs and run_id not in doomed:
                    doomed[run_id] = self._runs[run_id]
                    if doomed[run_id].epoch:
                        raise busy_run(run_id)
                    unseen += self._children.get(run_id, ())
            conversations = {entry.run.conversation for entry in doomed.values()} - {None}
            for run_id, entry in self._runs.items() if conversations else ():
                if entry.run.conversation in conversations and run_id not in doomed:
                    raise part_of_conversation(entry.run.conversation or "")
            for run_id, entry in doomed.items():
                del self._runs[run_id], self._children[entry.run.parent][run_id]
            for run_id in doomed:
                self._children.pop(run_id, None)
            return len(doomed)

    def process_token(self) -> str:
        return str(os.getpid())

    def is_alive(self, token: str) -> bool:
        return token == self.process_token()

    def close(self) -> None:
        pass
