"""The store for many hosts.

A connection can be lost after a commit and before its acknowledgement. So every write here can be
repeated, and carries a random number by which a repeat tells its own work from another's.
"""

from __future__ import annotations

import atexit
import re
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import inf

import msgspec

from trimtab.core.errors import StoreError
from trimtab.runs.stores import postgres_server, rows
from trimtab.runs.stores.group_commit import Batcher
from trimtab.runs.stores.leases import DOUBTFUL, LEASE_SECONDS, LIVE, Leases
from trimtab.runs.stores.outbox import Outbox
from trimtab.runs.stores.postgres_server import LOCKED_ADVICE, Connection, Server
from trimtab.runs.stores.protocol import (
    Commit,
    NewRun,
    Piece,
    RunInfo,
    busy_run,
    lost_run,
    refusal,
    unknown_run,
)
from trimtab.runs.stores.rows import Row
from trimtab.runs.stores.sql import Query, SqlStore, Values

SUBMITTED_TOGETHER = 1000
SLOW_SECONDS = LEASE_SECONDS / 2
"""A commit that takes longer to be acknowledged is followed by a check that the claim still stands."""

_NOW = "extract(epoch FROM now())::float8"
_SUMMARY = (
    "phase text, outcome text, may_wait int, turns int, tokens bigint, cost text, waits text, due_at float8, "
    "checkpoint int, reason text"
)
# Stores the events of each `item` that the statement's `written` step let through.
_ADD_EVENTS = """added AS (
    INSERT INTO trimtab_events SELECT written.key, number, checksum, written.writer, body
    FROM ROWS FROM (
        json_to_recordset(%(events)s::json) AS (item int, number int, checksum bigint),
        unnest(%(bodies)b::bytea[])
    ) AS e(item, number, checksum, body) JOIN written USING (item))"""
# Joins a statement only when its events hold something to share, so that others do not pay for it.
_ADD_SHARED = """, holding AS (
        SELECT key, digest FROM unnest(%(holders)s::int[], %(held)b::bytea[]) AS h(item, digest)
        JOIN written USING (item)),
    shared AS (
        INSERT INTO trimtab_shared
        SELECT * FROM unnest(%(digests)b::bytea[], %(contents)b::bytea[]) AS s(digest, body)
        WHERE digest IN (SELECT digest FROM holding) ORDER BY digest ON CONFLICT DO NOTHING),
    held AS (INSERT INTO trimtab_holders SELECT * FROM holding ON CONFLICT DO NOTHING)"""
_INSERT = f"""WITH given AS (
        SELECT * FROM json_to_recordset(%(items)s::json) AS (item int, id text, agent text, fingerprint text,
            title text, parent text, events int, labels text, conversation text, map text, {_SUMMARY},
            created_at float8, updated_at float8, follows text)),
    inserted AS (
        INSERT INTO trimtab_runs
            ({rows.RUN_COLUMNS}, created_at, updated_at, epoch, claim, renewed_at, submitted)
        SELECT {rows.RUN_COLUMNS}, coalesce(created_at, {_NOW}), coalesce(updated_at, {_NOW}), {_NOW} * 1e6,
            %(writer)s, CASE WHEN %(claimed)s THEN now() END, false
        FROM given WHERE follows IS NULL OR EXISTS (SELECT FROM trimtab_runs WHERE id = follows FOR KEY SHARE)
        ORDER BY item ON CONFLICT (id) DO NOTHING RETURNING key, id, epoch, claim, labels),
    labelled AS (
        INSERT INTO trimtab_labels SELECT inserted.key, label.key, label.value
        FROM inserted, json_each_text(inserted.labels::json) AS label),
    written AS (SELECT key, item, epoch, claim AS writer FROM inserted JOIN given ON inserted.id = given.id),
    {_ADD_EVENTS}
    SELECT epoch FROM written"""
_HAND_TO_WORKERS = """WITH handed AS (
        UPDATE trimtab_runs SET submitted = true WHERE id = ANY(%s) RETURNING key, id, agent)
    INSERT INTO trimtab_outbox (run_id, agent) SELECT id, agent FROM handed ORDER BY key"""
_CLAIM = f"""UPDATE trimtab_runs
    SET claim = %(claim)s, renewed_at = now(), strikes = strikes + 1,
        epoch = greatest(epoch + 1, ({_NOW} * 1e6)::bigint)
    WHERE id = %(id)s AND (claim = %(claim)s OR NOT {LIVE} AND (%(sure)s OR NOT {DOUBTFUL}))
    RETURNING epoch"""
# Rows that another session has locked are skipped, so that one run cannot hold up the rest of its batch.
_APPEND = f"""WITH free AS MATERIALIZED (
        SELECT id FROM trimtab_runs WHERE id = ANY(%(ids)s) FOR NO KEY UPDATE SKIP LOCKED),
    written AS (
        UPDATE trimtab_runs r SET events = c.total, {rows.set_summary("c.{}")}, updated_at = {_NOW},
            strikes = CASE WHEN c.release OR r.turns <> c.turns THEN 0 ELSE strikes END,
            renewed_at = CASE WHEN c.decision THEN renewed_at WHEN NOT c.release THEN now() END
        FROM json_to_recordset(%(items)s::json) AS c(item int, id text, after int, total int,
            decision boolean, claim bigint, release boolean, wake text, writer bigint, {_SUMMARY})
        WHERE r.id = ANY(ARRAY(SELECT id FROM free)) AND r.id = c.id AND r.events = c.after
            AND (c.decision OR r.claim = c.claim)
        RETURNING r.key, c.item, c.wake, c.writer),
    {_ADD_EVENTS},
    woken AS (
        INSERT INTO trimtab_outbox (run_id, agent) SELECT id, agent FROM trimtab_runs
        WHERE id = ANY(ARRAY(SELECT wake FROM written WHERE wake IS NOT NULL)) AND submitted)
    SELECT item FROM written"""
_APPEND_FIELDS = f"id, after, total, decision, claim, release, wake, writer, {rows.SUMMARY_COLUMNS}"
_READ_BACK = """SELECT events, claim, (SELECT writer FROM trimtab_events WHERE run = key AND number = %s)
    FROM trimtab_runs WHERE id = %s"""
_PUT_DRAFTS = """INSERT INTO trimtab_drafts
    SELECT * FROM unnest(%s::text[], %s::int[], %s::int[], %b::bytea[]) AS d(run_id)
    WHERE EXISTS (SELECT FROM trimtab_runs WHERE id = d.run_id) ON CONFLICT DO NOTHING"""
_DELETE = """WITH runs AS (DELETE FROM trimtab_runs WHERE id = ANY(%(ids)s) RETURNING key),
    labels AS (DELETE FROM trimtab_labels WHERE run = ANY(ARRAY(SELECT key FROM runs))),
    drafts AS (DELETE FROM trimtab_drafts WHERE run_id = ANY(%(ids)s)),
    wakes AS (DELETE FROM trimtab_outbox WHERE run_id = ANY(%(ids)s))
    DELETE FROM trimtab_events WHERE run = ANY(ARRAY(SELECT key FROM runs))"""
# The lock makes deletions of one file's holders take turns, so that the last sees that none is left.
# It does not hold up a writer that comes to hold the file.
_LET_GO = """WITH gone AS (DELETE FROM trimtab_holders WHERE run = ANY(%(keys)s) RETURNING digest)
    SELECT digest FROM trimtab_shared WHERE digest = ANY(ARRAY(SELECT DISTINCT digest FROM gone))
    ORDER BY digest FOR NO KEY UPDATE"""
_DROP_UNHELD = """DELETE FROM trimtab_shared s
    WHERE digest = ANY(%(digests)s) AND NOT EXISTS (SELECT FROM trimtab_holders WHERE digest = s.digest)"""

_stores: dict[str, PostgresStore] = {}


class _Append:
    """One commit on its way to the database, through as many tries as it takes."""

    def __init__(self, commit: Commit, location: str) -> None:
        if not rows.storable(commit.run_id):  # An id that PostgreSQL refuses would fail its whole batch.
            raise unknown_run(commit.run_id, location)
        self.commit = commit
        self.writer = rows.new_claim()
        """Stored with the events, so that a repeat can tell them from another writer's."""
        self.stored = False
        self._location = location
        self._began = self._tried = time.monotonic()
        self._tried_by_wall = time.time()

    def next_try(self, result: bool | None) -> float | None:
        """Take a try's result, which is None if the row was locked. Return a pause, or None when done."""
        commit, now = self.commit, time.monotonic()
        # The monotonic clock stops while a machine is suspended, and the wall clock can be set back.
        slow = max(now - self._tried, time.time() - self._tried_by_wall) > SLOW_SECONDS
        overdue = now - self._began > postgres_server.PATIENCE_SECONDS
        self._tried, self._tried_by_wall = now, time.time()
        if result is None:
            if overdue:
                raise StoreError(f"Cannot write run {commit.run_id!r} in {self._location}. {LOCKED_ADVICE}")
            return min(max((now - self._began) / 2, 0.002), 0.5)
        checking, self.stored = self.stored, self.stored or result
        if not (self.stored and slow and commit.epoch and not commit.release):
            return None
        if checking and overdue:
            raise lost_run(commit.run_id)
        # The lease may have lapsed while the reply was on its way, and the driver is about to start a tool.
        # An empty commit renews the lease, or raises if another driver has taken the run.
        after = commit.after + len(commit.events)
        self.commit = Commit(commit.run_id, after, (), commit.summary, commit.epoch)
        return 0


class PostgresStore(SqlStore):
    """A `Store` in a PostgreSQL database. A claim is live for as long as its lease is renewed."""

    CHOSEN = "id = ANY(:ids)"
    DRIVEN = LIVE
    SUBMITTED = "submitted"
    EVENTS = """SELECT id, events, checksum, body FROM trimtab_runs
        LEFT JOIN trimtab_events ON run = key AND number >= :after WHERE {} ORDER BY id, number"""
    SHARED = "SELECT body FROM trimtab_shared WHERE digest = :digest"

    @classmethod
    def at(cls, url: str) -> PostgresStore:
        """The process's one store for a URL. It connects when first used."""
        return _stores.get(url) or _stores.setdefault(url, cls(url))

    def __init__(self, url: str) -> None:
        self._server = Server(url)
        self.location = self._server.location
        self.outbox = Outbox(self._server)
        self._leases = Leases(self._server)
        self._batcher = Batcher(self._append_all)
        atexit.register(self.close)

    def _query(self, sql: str, values: Values, *, bulk: bool = False) -> list[Row]:
        return self._server.query(_for_psycopg(sql), values, bulk=bulk)

    def _chosen(self, run_ids: Sequence[str]) -> Values:
        return {"ids": list(filter(rows.storable, run_ids))}

    def create(self, run: NewRun, events: Sequence[bytes]) -> int | None:
        values = _new_runs([(run, events)], claimed=True)

        def insert(claim: int) -> list[Row]:
            ours = "SELECT epoch FROM trimtab_runs WHERE id = %s AND claim = %s"
            query = self._server.query
            return query(*_sharing(_INSERT, {**values, "writer": claim})) or query(ours, [run.id, claim])

        return self._claiming(run.id, insert)

    def submit(self, runs: Sequence[tuple[NewRun, Sequence[bytes]]]) -> None:
        def hand_over(some: Sequence[tuple[NewRun, Sequence[bytes]]], db: Connection) -> None:
            values = _new_runs(some, claimed=False)
            db.execute(*_sharing(_INSERT, values))
            db.execute(_HAND_TO_WORKERS, [[run.id for run, _ in some]])

        for start in range(0, len(runs), SUBMITTED_TOGETHER):
            self._server.transact(partial(hand_over, runs[start : start + SUBMITTED_TOGETHER]))

    def restore(self, runs: Sequence[tuple[RunInfo, Sequence[bytes]]]) -> None:
        self._server.query(*_sharing(_INSERT, _new_runs(runs, claimed=False)))

    def claim(self, run_id: str) -> int:
        def take(sure: bool, claim: int) -> list[Row]:
            return self._server.query(_CLAIM, {"id": run_id, "claim": claim, "sure": sure})

        if rows.storable(run_id):
            if epoch := self._claiming(run_id, partial(take, False)):
                return epoch
            live = self._leases.is_live("trimtab_runs WHERE id = %s", run_id)
            if live is False and (epoch := self._claiming(run_id, partial(take, True))):
                return epoch
            if live is not None:
                raise busy_run(run_id)
        raise unknown_run(run_id, self.location)

    def _claiming(self, run_id: str, write: Callable[[int], list[Row]]) -> int | None:
        claim = rows.new_claim()
        try:
            found = write(claim)
        except KeyboardInterrupt:
            self._leases.end(run_id, claim)
            raise
        if not found:
            return None
        self._leases.hold(run_id, found[0][0], claim)
        return int(found[0][0])

    def release(self, run_id: str, epoch: int) -> None:
        if (claim := self._leases.forget(run_id, epoch)) is not None:
            self._leases.end(run_id, claim)

    def append(self, commit: Commit) -> bool:
        write = _Append(commit, self.location)
        while (pause := write.next_try(self._batcher.run(write))) is not None:
            time.sleep(pause)
        return write.stored

    async def aappend(self, commit: Commit) -> bool:
        import asyncio

        write = _Append(commit, self.location)
        while (pause := write.next_try(await self._batcher.arun(write))) is not None:
            await asyncio.sleep(pause)
        return write.stored

    def _append_all(self, writes: list[_Append]) -> list[Exception | bool | None]:
        # One statement can change a row only once, so a second commit to a run goes in the next statement.
        results: dict[_Append, Exception | bool | None] = {}
        while len(results) < len(writes):
            firsts: dict[str, _Append] = {}
            for write in writes:
                if write not in results:
                    firsts.setdefault(write.commit.run_id, write)
            batch = list(firsts.values())
            try:
                results.update(zip(batch, self._append_distinct(batch), strict=True))
            except StoreError as error:
                results.update(dict.fromkeys(batch, error))
        return [results[write] for write in writes]

    def _append_distinct(self, writes: list[_Append]) -> list[Exception | bool | None]:
        commits = [write.commit for write in writes]
        claims = [self._leases.claim(c.run_id, c.epoch) for c in commits]
        items = (
            (c.run_id, c.after, c.after + len(c.events), c.epoch is None, claim, c.release, c.wake, w.writer)
            + rows.summary_row(c.summary)
            for w, c, claim in zip(writes, commits, claims, strict=True)
        )
        values = _batch(_APPEND_FIELDS, items, [(c.run_id, c.after, c.events) for c in commits])
        values["ids"] = [commit.run_id for commit in commits]
        written = {item for (item,) in self._server.query(*_sharing(_APPEND, values))}
        results: list[Exception | bool | None] = []
        for item, commit in enumerate(commits):
            result = item in written or self._read_back(commit, claims[item], writes[item].writer)
            if result is True and commit.release and commit.epoch:
                self._leases.forget(commit.run_id, commit.epoch)
            results.append(result)
        return results

    def _read_back(self, commit: Commit, claim: int | None, writer: int) -> Exception | bool | None:
        """Why a commit was not written: an earlier try was, or it is refused, or (None) its row is locked."""
        found = self._server.query(_READ_BACK, [commit.after, commit.run_id])
        events, holder, written_by = found[0] if found else (None, None, None)
        holds = claim is not None and holder == claim
        if written_by == writer:
            # A driver that was replaced during the outage must not go on to start the tool that it logged.
            return holds or commit.epoch is None or commit.release or lost_run(commit.run_id)
        if events == commit.after and (holds or commit.epoch is None):
            return None
        return refusal(commit, events, holds, self.location)

    def put_drafts(self, drafts: Sequence[Piece]) -> None:
        ids, events, numbers, texts = map(list, zip(*drafts, strict=True))
        self._server.query(
            _PUT_DRAFTS, [ids, events, numbers, [text.encode() for text in texts]], patient=False
        )

    def draft(self, run_id: str, event: int, after: int) -> list[str]:
        sql = "SELECT text FROM trimtab_drafts WHERE run_id = %s AND event = %s AND number >= %s"
        sql += " ORDER BY number"
        return [text.decode() for (text,) in self._server.query(sql, [run_id, event, after])]

    def drop_drafts(self, run_id: str) -> None:
        self._server.query("DELETE FROM trimtab_drafts WHERE run_id = %s", [run_id])

    def delete(self, run_ids: Sequence[str], *, thorough: bool = False, before: float = inf) -> int:
        removed: set[str] = set()  # Kept across tries, since a repeat finds nothing left to count.

        def remove(db: Connection) -> None:
            def query(sql: str, values: Values) -> list[Row]:
                # Not prepared, since the best plan for one id is not the best for a hundred thousand.
                return db.rows(_for_psycopg(sql), values, prepare=False)

            query(
                f"SELECT FROM trimtab_runs WHERE {self.CHOSEN} ORDER BY key FOR UPDATE", self._chosen(run_ids)
            )
            doomed = self._doomed(query, run_ids, before)
            gone = {"keys": [row[0] for row in doomed], "ids": [row[1] for row in doomed]}
            removed.update(gone["ids"])
            query(_DELETE, gone)
            if held := query(_LET_GO, gone):
                query(_DROP_UNHELD, {"digests": [digest for (digest,) in held]})

        self._server.transact(remove, bulk=True)
        return len(removed)

    def _undriven(self, query: Query, condition: str, values: Values) -> list[Row]:
        found = query(
            f"SELECT key, id, labels, {LIVE} FROM trimtab_runs WHERE {condition} FOR UPDATE", values
        )
        for _, run_id, _, is_live in found:
            if is_live:
                raise busy_run(run_id)
        return found

    def process_token(self) -> str:
        return self._leases.process_token()

    def is_alive(self, token: str) -> bool:
        return self._leases.is_alive(token)

    def close(self) -> None:
        self._server.close()


def _for_psycopg(sql: str) -> str:
    """Write each `:name` placeholder as `%(name)s`."""
    return re.sub(r"(?<!:):(\w+)", r"%(\1)s", sql)


def _new_runs(runs: Sequence[tuple[NewRun | RunInfo, Sequence[bytes]]], *, claimed: bool) -> Values:
    distinct: dict[str, tuple[NewRun | RunInfo, Sequence[bytes]]] = {}
    for run, events in runs:
        distinct.setdefault(run.id, (run, events))
    items = (
        rows.run_row(run, events)
        + ((run.created_at, run.updated_at, None) if isinstance(run, RunInfo) else (None, None, run.follows))
        for run, events in distinct.values()
    )
    logs = [(run.id, 0, events) for run, events in distinct.values()]
    values = _batch(f"{rows.RUN_COLUMNS}, created_at, updated_at, follows", items, logs)
    return {**values, "claimed": claimed, "writer": None}


def _batch(fields: str, items: Iterable[Row], logs: Sequence[tuple[str, int, Sequence[bytes]]]) -> Values:
    """Pack any number of rows into a few parameters, so that one prepared statement serves every batch."""
    names = fields.split(", ")
    records = [dict(zip(names, row, strict=True), item=item) for item, row in enumerate(items)]
    events, bodies, holds, contents = [], [], [], {}
    for item, (run_id, after, log) in enumerate(logs):
        for number, event in enumerate(log, after):
            checksum, body, shared = rows.event_row(run_id, number, event)
            events.append({"item": item, "number": number, "checksum": checksum})
            bodies.append(body)
            holds += [(item, digest) for digest in shared]
            contents.update(shared)
    return {
        "items": msgspec.json.encode(records).decode(),
        "events": msgspec.json.encode(events).decode(),
        "bodies": bodies,
        "holders": [item for item, _ in holds],
        "held": [digest for _, digest in holds],
        "digests": list(contents),
        "contents": list(contents.values()),
    }


def _sharing(sql: str, values: Values) -> tuple[str, Values]:
    """A statement that adds events, with its values from `_batch`."""
    return sql.replace(_ADD_EVENTS, _ADD_EVENTS + _ADD_SHARED) if values["held"] else sql, values
