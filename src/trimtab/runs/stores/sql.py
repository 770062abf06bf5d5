"""What the SQLite and PostgreSQL stores do alike: every search, and the rules of a deletion.

The statements here have `:name` placeholders. Each store supplies the few parts that its database spells
differently, and writes in its own way.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import groupby
from typing import Any, ClassVar, Unpack

from trimtab.runs.stores import rows
from trimtab.runs.stores.protocol import Alike, Filters, RunInfo, Store, page, part_of_conversation
from trimtab.runs.stores.rows import Row

Values = dict[str, Any]
Query = Callable[[str, Values], list[Row]]


class SqlStore(Store):
    """The reading half of a `Store` whose runs are in the `trimtab_` tables."""

    blocking = True
    CHOSEN: ClassVar[str]
    """True of a run whose id is in `:ids`."""
    DRIVEN: ClassVar[str]
    """True of a run that has a live driver."""
    SUBMITTED: ClassVar[str]
    """True of a run that was handed to workers."""
    EVENTS: ClassVar[str]
    """Selects what `rows.verified` takes, from event `:after` on, for the runs that meet a condition `{}`."""
    SHARED: ClassVar[str]
    """Selects the shared bytes of a `:digest`."""

    @abstractmethod
    def _query(self, sql: str, values: Values, *, bulk: bool = False) -> list[Row]:
        """Run one statement. A `bulk` one can span the whole store, so it may be slow."""

    @abstractmethod
    def _chosen(self, run_ids: Sequence[str]) -> Values:
        """The value of `:ids`."""

    @abstractmethod
    def _undriven(self, query: Query, condition: str, values: Values) -> list[Row]:
        """The key, id, labels and claim of these runs, locked for the transaction.

        Raises if one is driven.
        """

    def read(self, run_id: str, after: int = 0) -> list[bytes]:
        if not rows.storable(run_id):
            return []
        return self._logs("id = :id", {"id": run_id, "after": after}, bulk=False).get(run_id, [])

    def read_many(self, run_ids: Sequence[str]) -> dict[str, list[bytes]]:
        return self._logs(self.CHOSEN, self._chosen(run_ids) | {"after": 0}, bulk=True)

    def _logs(self, condition: str, values: Values, bulk: bool) -> dict[str, list[bytes]]:
        found = rows.whole(
            lambda: self._query(self.EVENTS.format(condition), values, bulk=bulk),
            lambda digest: self._query(self.SHARED, {"digest": digest}),
        )
        runs = groupby(found, key=lambda row: row[0])
        return {id: rows.verified(list(each), values["after"], self.location) for id, each in runs}

    def infos(self, run_ids: Sequence[str]) -> dict[str, RunInfo]:
        found = self._query(f"{_select_infos(self.DRIVEN)} WHERE {self.CHOSEN}", self._chosen(run_ids))
        return {row[0]: rows.to_info(row) for row in found}

    def find(self, **filters: Unpack[Filters]) -> Sequence[RunInfo]:
        where, values = self._where(filters, is_narrow=False)
        order = "created_at DESC, key DESC" if filters.get("conversation") is None else "key DESC"
        limit, offset = page(filters)
        sql = f"{_select_infos(self.DRIVEN)} WHERE {where} ORDER BY {order} LIMIT {limit:d} OFFSET {offset:d}"
        return [rows.to_info(row) for row in self._query(sql, values, bulk=True)]

    def count_items(self, **filters: Unpack[Filters]) -> Sequence[Alike]:
        where, values = self._where(filters, is_narrow=True)
        sql = f"""SELECT map, agent, {_status(self.DRIVEN)}, outcome, reason, count(*), min(id),
            min(created_at), max(updated_at),
            CASE WHEN count(tokens) = count(*) THEN sum(CAST(tokens AS float8)) END,
            CASE WHEN count(cost) = count(*) THEN sum(CAST(cost AS numeric)) END
            FROM trimtab_runs WHERE map > '' AND {where} GROUP BY 1, 2, 3, 4, 5"""
        counts = []
        for *fields, tokens, cost in self._query(sql, values, bulk=True):
            fields.append(None if tokens is None else int(tokens))
            # SQLite sums in floating point, so its last digits are noise.
            fields.append(None if cost is None else Decimal(f"{cost:.11g}"))
            counts.append(Alike(*fields))
        return counts

    def _where(self, filters: Filters, is_narrow: bool) -> tuple[str, Values]:
        """The filters as a condition, with its values. `is_narrow` says that the caller adds one on `map`."""
        values: Values = {**filters, "labels": None}
        tests = {
            "parent": "parent = :parent",
            "agent": "agent = :agent",
            "agent_has": "replace(lower(agent), lower(:agent_has), '') <> lower(agent)",
            "conversation": "conversation = :conversation",
            "status": f"{_status(self.DRIVEN)} = :status",
            "outcome": "outcome = :outcome",
            "reason": "reason = :reason",
            "map": "map = :map" if filters.get("map") else "coalesce(map, '') = :map",
            "prefix": "substr(id, 1, length(:prefix)) = :prefix",
            "updated_before": "updated_at < :updated_before",
        }
        where = [test for name, test in tests.items() if values.get(name) is not None]
        for n, pair in enumerate((filters.get("labels") or {}).items()):
            values[f"name{n}"], values[f"value{n}"] = pair
            where.append(
                f"key IN (SELECT run FROM trimtab_labels WHERE name = :name{n} AND value = :value{n})"
            )
        if (prefix := filters.get("prefix")) and prefix[-1] < "~" and filters.get("limit") is None:
            # All matches are wanted, so the index of ids serves. For just the newest, that by age is better.
            # The bound ends in ASCII, which a database in any encoding has.
            where.append("id >= :prefix AND id < :past")
            values["past"], is_narrow = prefix[:-1] + chr(ord(prefix[-1]) + 1), True
        if filters.get("parent") is None:
            # The odd form keeps the planner from the index of all runs by age, when a narrower one serves.
            is_narrow |= any(map(filters.get, ("map", "labels", "conversation")))
            where.append("coalesce(parent, '') = ''" if is_narrow else "parent IS NULL")
        if filters.get("waiting"):
            where.append("may_wait > 0")
        if filters.get("unfinished"):
            where.append("phase <> 'finished'")
        can_match = all(rows.storable(value) for value in values.values() if isinstance(value, str))
        return (" AND ".join(where), values) if can_match else ("false", {})

    def due(
        self, agents: Sequence[str], now: float, limit: int, *, submitted: bool = False
    ) -> Sequence[RunInfo]:
        # The query is a union of parts, each of which reads only a stretch of an index.
        names = {f"agent{n}": name for n, name in enumerate(agents)}
        infos, free = _select_infos("false"), f"NOT coalesce({self.DRIVEN}, false)"
        wanted = f"{free} AND {self.SUBMITTED}" if submitted else free
        parts = [
            f"""{infos} WHERE id IN (WITH RECURSIVE up(id, has_ended) AS (
                SELECT parent, phase = 'finished' FROM trimtab_runs
                WHERE parent IS NOT NULL AND due_at <= :now AND {free}
                UNION SELECT r.parent, has_ended FROM trimtab_runs r JOIN up ON r.id = up.id
                WHERE r.parent IS NOT NULL)
                SELECT id FROM up JOIN trimtab_runs USING (id) WHERE has_ended OR phase = 'suspended')
            AND coalesce(parent, '') = ''
            AND agent IN ({", ".join(f":{name}" for name in names)}) AND {wanted}"""
        ]
        for when in ("due_at > 0 AND due_at <= :now", "due_at = 0"):
            for name in names:
                where = f"parent IS NULL AND agent = :{name} AND {when} AND {wanted}"
                parts.append(f"{infos} WHERE {where} ORDER BY due_at, key LIMIT {limit:d}")
        sql = " UNION ALL ".join(f"SELECT * FROM ({part}) AS part{n}" for n, part in enumerate(parts))
        return [rows.to_info(row) for row in self._query(sql, {**names, "now": now})]

    def _doomed(self, query: Query, run_ids: Sequence[str], before: float) -> list[Row]:
        """The runs that `delete` is to remove, as rows of `_undriven`. Raises if it may not."""
        chosen = self.CHOSEN
        their_conversations = f"""SELECT conversation FROM trimtab_runs
            WHERE conversation IN (SELECT conversation FROM trimtab_runs WHERE {chosen})"""
        unchanged = f"""SELECT id FROM trimtab_runs WHERE {chosen} AND updated_at < :before AND (
            conversation IS NULL OR conversation NOT IN ({their_conversations} AND updated_at >= :before))"""
        roots = self._chosen([id for (id,) in query(unchanged, self._chosen(run_ids) | {"before": before})])
        family = f"""WITH RECURSIVE family(id) AS (SELECT id FROM trimtab_runs WHERE {chosen}
            UNION SELECT r.id FROM trimtab_runs r JOIN family ON r.parent = family.id)
            SELECT id FROM family"""
        doomed = self._undriven(query, f"id IN ({family})", roots)
        if left := query(f"{their_conversations} AND NOT ({chosen}) LIMIT 1", roots):
            raise part_of_conversation(left[0][0])
        return doomed


def _status(driven: str) -> str:
    return f"CASE WHEN phase <> 'open' THEN phase WHEN {driven} THEN 'working' ELSE 'unattended' END"


def _select_infos(driven: str) -> str:
    """Selects the fields of `RunInfo`, in their order."""
    return f"""SELECT id, agent, {_status(driven)}, outcome, may_wait, turns, tokens, cost, title, parent,
        created_at, updated_at, events, fingerprint, due_at, waits, checkpoint, labels, conversation, strikes,
        map, reason FROM trimtab_runs"""
