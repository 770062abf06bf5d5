"""A store of runs as users see it: list, load, export, delete and prune."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from functools import reduce
from typing import Any, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from trimtab.core.errors import ConfigurationError, RunConflictError
from trimtab.core.response import plus, total
from trimtab.core.tracebacks import hides_locals
from trimtab.runs import stores
from trimtab.runs.identity import ANY_ID_LENGTH, check_id, checked_labels
from trimtab.runs.journal import Snapshot, read_log
from trimtab.runs.machine.log import Outcome
from trimtab.runs.machine.standing import Standing, Status, standing
from trimtab.runs.run import Run, stored_answer
from trimtab.runs.stores.protocol import Alike, Filters, RunInfo, Store, page

EXPORT_FORMAT = "trimtab.run.v1"
_PAGE = 10_000


sandbox: Store | None = None
"""While a test sets this, it stands in for every store, also for those that were opened before."""


class MapInfo(Struct, frozen=True):
    """A map as one row of a listing. It counts the items that are stored, and reads none of their logs."""

    id: str
    agent: str
    items: int
    counts: dict[str, int]
    """How many items have each outcome, or each status if they have not finished."""
    failures: tuple[Alike, ...]
    """The items that ended with no answer, by `outcome` and `reason`, the commonest first."""
    tokens: int | None
    cost: Decimal | None
    created_at: float
    updated_at: float

    @classmethod
    def of(cls, groups: Sequence[Alike]) -> MapInfo:
        """From what the store counted of one map."""
        groups = sorted(groups, key=lambda each: (-each.count, each.example))
        counts: dict[str, int] = {}
        for each in groups:
            word = each.outcome or each.status
            counts[word] = counts.get(word, 0) + each.count
        return cls(
            groups[0].map,
            groups[0].agent,
            sum(counts.values()),
            counts,
            tuple(each for each in groups if each.outcome not in (None, "completed")),
            reduce(plus, [each.tokens for each in groups]),
            reduce(plus, [each.cost for each in groups]),
            min(each.created_at for each in groups),
            max(each.updated_at for each in groups),
        )


class RunStore:
    """The runs at a path, in `":memory:"` or at a `postgresql://` URL, or else of the default store."""

    @hides_locals
    def __init__(self, where: str | os.PathLike[str] | Store | None = None) -> None:
        is_open = hasattr(where, "aappend")
        self._backend: Store = where if is_open else sandbox or stores.open_store(where)  # type: ignore[arg-type,assignment]

    @property
    def backend(self) -> Store:
        """The store underneath, as `copy_runs` takes it."""
        return sandbox or self._backend

    def __repr__(self) -> str:
        return f"RunStore({self.backend.location!r})"

    def load(self, id: str) -> Run[Any]:
        """Any agent's run. Decisions work on it; its answer is plain JSON."""
        return Run(Snapshot.load(self.backend, check_id(id, ANY_ID_LENGTH)), None)

    def list(
        self,
        *,
        agent: str | None = None,
        agent_has: str | None = None,
        status: Status | None = None,
        outcome: Outcome | None = None,
        waiting: bool = False,
        prefix: str | None = None,
        parent: str | None = None,
        labels: Mapping[str, str] | None = None,
        conversation: str | None = None,
        map: str | None = None,
        reason: str | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> Sequence[RunInfo]:
        """Newest first.

        `waiting` keeps those with a call that is pending, uncertain or deferred, or whose batch is lost.
        Sub-agents' runs are listed by `parent`. `map` keeps one map's items, and `reason` those of one of its
        `failures`. `agent_has` is any part of an agent's name.
        """
        for name, value, kind in (("status", status, Status), ("outcome", outcome, Outcome)):
            if value is not None and value not in (words := get_args(kind)):
                raise ConfigurationError(f"There is no {name} {value!r}. Use one of: {', '.join(words)}.")
        filters: Filters = {"agent": agent, "outcome": outcome, "prefix": prefix, "parent": parent}
        filters |= {
            "labels": None if labels is None else checked_labels(labels),
            "conversation": conversation,
            "agent_has": agent_has or None,
            "map": map,
            "reason": reason,
        }
        if status is None and not waiting:
            return current(self.backend, self.backend.find(**filters | {"limit": limit, "offset": offset}))
        # The store narrows the search by what the logs say. The time now, and sub-agents, decide the rest.
        filters |= {"waiting": waiting, "unfinished": status in ("working", "unattended")}
        filters["status"] = None if filters["unfinished"] else status
        limit, offset = page({"limit": limit, "offset": offset})
        size = offset + limit
        while True:
            found = current(self.backend, self.backend.find(**filters | {"limit": size}))
            kept = [info for info in found if status in (None, info.status) and (info.waiting or not waiting)]
            if len(kept) >= offset + limit or len(found) < size:
                return kept[offset : offset + limit]
            size *= 4

    def overview(
        self, *, limit: int | None = None, offset: int = 0, **filters: Any
    ) -> Sequence[RunInfo | MapInfo]:
        """As `list`, with the same filters, but each map is one row, which counts its items that match.

        Items stay apart under `waiting`, since each needs a person, and under `map` or `parent`.
        """
        if any(filters.get(name) for name in ("waiting", "map", "parent")):
            return self.list(limit=limit, offset=offset, **filters)
        limit, offset = page({"limit": limit, "offset": offset})
        loose: dict[str, Any] = filters | {"map": ""}
        found: list[RunInfo | MapInfo] = [*self.list(limit=offset + limit, **loose)]
        maps: dict[str, list[Alike]] = {}
        for each in self.backend.count_items(**filters):
            maps.setdefault(each.map, []).append(each)
        found += [MapInfo.of(groups) for groups in maps.values()]
        return sorted(found, key=lambda row: -row.created_at)[offset : offset + limit]

    def map(self, id: str) -> MapInfo | None:
        """The map of this id, or None if the store has no item of it."""
        groups = self.backend.count_items(map=id)
        return MapInfo.of(groups) if groups else None

    def cost(self, *, labels: Mapping[str, str] | None = None, agent: str | None = None) -> Decimal | None:
        """What these runs have cost in US dollars, with their sub-agents. None if any part is unknown."""
        return total(info.cost for info in self.list(labels=labels, agent=agent))

    def export(self, ids: Iterable[str] | str | None = None) -> Iterator[str]:
        """One line of JSON for each run and each of its sub-agents' runs, with the whole log."""
        ids = [info.id for info in self.list()] if ids is None else ids
        for id in [ids] if isinstance(ids, str) else ids:
            run = self._load_alone(id)
            record = {
                "format": EXPORT_FORMAT,
                "id": run.id,
                "agent": run.agent,
                "status": run.status,
                "outcome": run.outcome,
                "answer": stored_answer(run),
                "usage": run.usage,
                "cost": run.cost,
                "messages": run.messages,
                "events": run.events,
            }
            yield msgspec.json.encode(record).decode()
            yield from self.export([child.id for child in self.list(parent=id)])

    def _load_alone(self, id: str) -> Run[Any]:
        """`load`, but a conversation's finished run is not folded on top of all before it."""
        info = self.backend.info(check_id(id, ANY_ID_LENGTH))
        if info is None or info.conversation is None or info.status != "finished":
            return self.load(id)
        return Run(Snapshot.alone(self.backend, id, read_log(self.backend, id)), None)

    def delete(self, *ids: str, labels: Mapping[str, str] | None = None) -> int:
        """Remove runs, by id or by labels, with their sub-agents' runs.

        Their ids can then start new runs, effects and all.
        """
        if labels is not None and (ids or not labels):
            raise ConfigurationError(
                "Pass either ids or labels=, and at least one label. Nothing was deleted."
            )
        if labels:
            return self.backend.delete([info.id for info in self.list(labels=labels)], thorough=True)
        for info in self.backend.infos([check_id(id, ANY_ID_LENGTH) for id in ids]).values():
            if info.parent is not None:
                raise RunConflictError(
                    f"Run {info.id!r} is part of run {info.parent!r}, which would do its work again. "
                    "Delete that run instead.",
                    run_id=info.id,
                )
        return self.backend.delete(ids)

    def prunable(self, older_than: timedelta, *, agent: str | None = None) -> Sequence[RunInfo]:
        """Finished runs last changed before then, less those that failed or have an uncertain call."""
        filters: Filters = {"agent": agent, "status": "finished", "updated_before": _ago(older_than)}
        old: dict[str, RunInfo] = {}
        for offset in itertools.count(0, _PAGE):  # In pages, so that this process's writers get their turn.
            found = current(self.backend, self.backend.find(**filters | {"limit": _PAGE, "offset": offset}))
            old |= {i.id: i for i in found if i.outcome != "failed" and not i.waiting and i.due_at is None}
            if len(found) < _PAGE:
                break
        # A conversation goes whole, or not at all.
        kept = {
            conversation
            for conversation in {info.conversation for info in old.values()} - {None}
            if any(each.id not in old for each in self.backend.find(conversation=conversation))
        }
        return [info for info in old.values() if info.conversation not in kept]

    def prune(self, older_than: timedelta, *, agent: str | None = None) -> int:
        """Delete the runs that `prunable` lists, and count them. One that changes meanwhile is kept."""
        before = _ago(older_than)
        ids = [info.id for info in self.prunable(older_than, agent=agent)]
        return self.backend.delete(ids, before=before)


def _ago(older_than: timedelta) -> float:
    if not isinstance(older_than, timedelta):
        raise ConfigurationError(f"older_than={older_than!r} has no unit. Pass timedelta(days=30) or such.")
    return time.time() - older_than.total_seconds()


def current(store: Store, stored: Sequence[RunInfo]) -> list[RunInfo]:
    """Stored rows brought up to now, as loading each run would show it. No log is read."""
    standings = _standings(store, [info for info in stored if info.waits], time.time())
    return [_as_it_stands(info, standings[info.id]) if info.waits else info for info in stored]


def _as_it_stands(info: RunInfo, now: Standing) -> RunInfo:
    waiting = sum(now.needs.values())
    return replace(
        info, status=now.status, waiting=waiting, tokens=now.tokens, cost=now.cost, due_at=now.due_at
    )


def _standings(store: Store, infos: Sequence[RunInfo], now: float) -> dict[str, Standing]:
    below = [id for info in infos for wait in info.waits if (id := wait.run or wait.within)]
    children = _standings(store, [*store.infos(below).values()], now) if below else {}
    return {info.id: standing(info.summary, children, now, info.status == "working") for info in infos}
