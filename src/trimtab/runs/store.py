"""A store of runs as users see it: list, load, export, delete and prune."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, get_args

import msgspec

from trimtab.core.errors import ConfigurationError, RunConflictError
from trimtab.runs import stores
from trimtab.runs.opening import check_id
from trimtab.runs.run import Run, load, stored_answer
from trimtab.runs.stores.protocol import Outcome, RunInfo, Status, Store

_ANY_ID = 10_000  # A sub-agent's id is longer than its parent's.
EXPORT_FORMAT = "trimtab.run.v1"


class RunStore:
    """`where` is a path, `":memory:"` or a `postgresql://` URL. Left out, it is the default store."""

    def __init__(self, where: str | os.PathLike[str] | Store | None = None) -> None:
        is_spec = where is None or not hasattr(where, "aappend")
        self.backend: Store = stores.open_store(where) if is_spec else where  # type: ignore[arg-type,assignment]

    def __repr__(self) -> str:
        return f"RunStore({self.backend.location!r})"

    def load(self, id: str) -> Run[Any]:
        """Any agent's run. Decisions work on it; its answer is plain JSON."""
        return load(self.backend, check_id(id, _ANY_ID), None)

    def list(
        self,
        *,
        agent: str | None = None,
        status: Status | None = None,
        outcome: Outcome | None = None,
        waiting: bool = False,
        prefix: str | None = None,
        parent: str | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> Sequence[RunInfo]:
        """Newest first. `waiting` keeps those that need a person. Sub-agents' runs are listed by `parent`."""
        for name, value, words in (
            ("status", status, get_args(Status)),
            ("outcome", outcome, get_args(Outcome)),
        ):
            if value is not None and value not in words:
                raise ConfigurationError(f"There is no {name} {value!r}. Use one of: {', '.join(words)}.")
        return self.backend.find(
            agent=agent,
            status=status,
            outcome=outcome,
            waiting=waiting,
            prefix=prefix,
            parent=parent,
            limit=limit,
            offset=offset,
        )

    def export(self, ids: Iterable[str] | str | None = None) -> Iterator[str]:
        """One line of JSON for each run and each of its sub-agents' runs, with the whole log."""
        for id in (
            [info.id for info in self.list()] if ids is None else [ids] if isinstance(ids, str) else ids
        ):
            run = self.load(id)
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

    def delete(self, *ids: str) -> int:
        """Remove runs with their sub-agents' runs. Their ids can then start new runs, effects and all."""
        for info in self.backend.infos([check_id(id, _ANY_ID) for id in ids]).values():
            if info.parent is not None:
                raise RunConflictError(
                    f"Run {info.id!r} is part of run {info.parent!r}, which would do its work again. "
                    "Delete that run instead.",
                    run_id=info.id,
                )
        return self.backend.delete(ids)

    def prunable(self, older_than: timedelta, *, agent: str | None = None) -> Sequence[RunInfo]:
        """Finished runs last changed before then, less those that failed or have an uncertain call."""
        if not isinstance(older_than, timedelta):
            raise ConfigurationError(
                f"older_than={older_than!r} has no unit. Pass timedelta(days=30) or such."
            )
        before = time.time() - older_than.total_seconds()
        found = self.backend.find(agent=agent, status="finished", updated_before=before)
        return [info for info in found if info.outcome != "failed" and not self._unsettled(info)]

    def _unsettled(self, info: RunInfo) -> bool:
        return bool(info.waiting or (info.outcome != "completed" and self.load(info.id).uncertain))

    def prune(self, older_than: timedelta, *, agent: str | None = None) -> int:
        return self.backend.delete([info.id for info in self.prunable(older_than, agent=agent)])
