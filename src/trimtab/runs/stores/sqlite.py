"""The store for one host: a SQLite file, with file locks to tell live drivers from dead ones."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from sqlite3 import Connection
from weakref import WeakValueDictionary

import msgspec

from trimtab.core.errors import RunError, StoreError
from trimtab.core.process import LateLock, watch_forks
from trimtab.runs.stores import rows
from trimtab.runs.stores.group_commit import Batcher
from trimtab.runs.stores.locks import Locks
from trimtab.runs.stores.protocol import Commit, NewRun, Piece, RunInfo, busy_run, refusal, unknown_run
from trimtab.runs.stores.rows import Row
from trimtab.runs.stores.sql import Query, SqlStore, Values
from trimtab.runs.stores.sqlite_file import ITS_LOG, SqliteFile

_INSERT_RUN = f"""INSERT INTO trimtab_runs ({rows.RUN_COLUMNS}, created_at, updated_at, epoch, claim)
    VALUES ({", ".join("?" * 23)}) ON CONFLICT (id) DO NOTHING"""
_INSERT_EVENT = """INSERT INTO trimtab_events
    VALUES ((SELECT key FROM trimtab_runs WHERE id = ?) << 32 | ?, ?, ?)"""
_CLAIM = "UPDATE trimtab_runs SET epoch = ?, claim = ?, strikes = strikes + 1 WHERE id = ?"
_ADVANCE = f"""UPDATE trimtab_runs SET strikes = CASE WHEN ? OR turns <> ? THEN 0 ELSE strikes END,
    updated_at = ?, events = ?, {rows.set_summary("?")} WHERE id = ? AND events = ? AND (? OR claim = ?)"""
_INDEX_LABELS = "INSERT INTO trimtab_labels SELECT key, value, ? FROM json_each(?)"
_UNINDEX_LABELS = "DELETE FROM trimtab_labels WHERE name = ? AND value = ? AND run = ?"
_DROP_DRAFTS = "DELETE FROM trimtab_drafts WHERE run_id = ?"
_HOLD = """INSERT OR IGNORE INTO trimtab_holders
    SELECT r.key, s.key FROM trimtab_runs r, trimtab_shared s WHERE id = ? AND digest = ?"""
_DROP_UNHELD = """DELETE FROM trimtab_shared
    WHERE key = ? AND NOT EXISTS (SELECT 1 FROM trimtab_holders WHERE shared = key)"""

LOT = 100
"""About how many runs are looked up and deleted together."""
STEP_SECONDS = 0.05
"""A large deletion commits after this long, and pauses so that other writers get their turn."""

_stores: WeakValueDictionary[str, SqliteStore] = WeakValueDictionary()
_recent: deque[SqliteStore] = deque(maxlen=2)
"""Keeps the latest stores open, so that a program which makes an agent for each request connects once."""


class SqliteStore(SqlStore):
    """A `Store` in one file. A claim is live for as long as its byte in the `-locks` file is locked."""

    CHOSEN = "id IN (SELECT value FROM json_each(:ids))"
    DRIVEN = "claim IS NOT NULL AND claim NOT IN (SELECT value FROM json_each(:dead))"
    SUBMITTED = "true"
    EVENTS = """SELECT id, events, checksum, CAST(body AS BLOB) FROM trimtab_runs LEFT JOIN trimtab_events
        ON place BETWEEN (key << 32) + :after AND (key << 32 | 0xFFFFFFFF) WHERE {} ORDER BY id, place"""
    SHARED = "SELECT CAST(body AS BLOB) FROM trimtab_shared WHERE digest = :digest"

    @classmethod
    def at(cls, path: str) -> SqliteStore:
        """The process's one store for a path without symbolic links. An unusable file is refused now."""
        store = _stores.get(path) or _stores.setdefault(path, cls(path))
        store._file.check()
        if store not in _recent:
            _recent.append(store)
        return store

    def __init__(self, path: str) -> None:
        self.location = path
        self._file = SqliteFile(path)
        self._locks = Locks(path)
        self._batcher = Batcher(self._file.write)
        self.forked()
        watch_forks(self)

    def forked(self) -> None:
        self._claims: dict[tuple[str, int], int] = {}
        self._token: int | None = None
        self._naming = LateLock()

    def _query(self, sql: str, values: Values, *, bulk: bool = False) -> list[Row]:
        if self.DRIVEN in sql:
            # Locks are probed before rows are read. The other way round, a run that finished
            # in between would show as unattended.
            values = values | {"dead": msgspec.json.encode(self._dead_claims(values)).decode()}
        return self._file.query(sql, values)

    def _dead_claims(self, values: Values) -> list[int]:
        """The claims that no driver holds any more, among the runs that a query's values can select."""
        among = self.CHOSEN if "ids" in values else "parent = :parent" if values.get("parent") else "true"
        sql = f"SELECT claim FROM trimtab_runs WHERE {among} AND claim IS NOT NULL AND phase <> 'finished'"
        return [claim for (claim,) in self._file.query(sql, values) if not self._locks.alive(claim)]

    def _chosen(self, run_ids: Sequence[str]) -> Values:
        return {"ids": msgspec.json.encode(list(filter(rows.storable, run_ids))).decode()}

    def create(self, run: NewRun, events: Sequence[bytes]) -> int | None:
        row = rows.run_row(run, events)

        def insert(claim: int, db: Connection) -> int | None:
            now, epoch = time.time(), _next_epoch(0)
            return epoch if _insert(db, (*row, now, now, epoch, claim), events, run.follows) else None

        self._file.ensure()
        return self._claiming(run.id, insert)

    def submit(self, runs: Sequence[tuple[NewRun, Sequence[bytes]]]) -> None:
        now = time.time()
        new = [((*rows.run_row(run, events), now, now, 0, None), events, run.follows) for run, events in runs]
        self._batcher.run(lambda db: [_insert(db, *each) for each in new])

    def restore(self, runs: Sequence[tuple[RunInfo, Sequence[bytes]]]) -> None:
        old = [((*rows.run_row(run, log), run.created_at, run.updated_at, 0, None), log) for run, log in runs]
        self._batcher.run(lambda db: [_insert(db, *each) for each in old])

    def claim(self, run_id: str) -> int:
        def take_over(claim: int, db: Connection) -> int | None:
            found = db.execute("SELECT epoch, claim FROM trimtab_runs WHERE id = ?", (run_id,)).fetchall()
            if not found:
                return None
            [(last, holder)] = found
            self._check_undriven(run_id, holder)
            db.execute(_CLAIM, (epoch := _next_epoch(last), claim, run_id))
            return epoch

        if rows.storable(run_id) and self._file.exists() and (epoch := self._claiming(run_id, take_over)):
            return epoch
        raise unknown_run(run_id, self.location)

    def _check_undriven(self, run_id: str, claim: int | None) -> None:
        if claim is not None and self._locks.alive(claim):
            raise busy_run(run_id)

    def _claiming(self, run_id: str, job: Callable[[int, Connection], int | None]) -> int | None:
        """Lock a new claim, then have `job` store it. In that order, so that no process takes it for dead."""

        def checked(db: Connection) -> int | None:
            self._file.check_format(db)
            return job(claim, db)

        claim = self._locks.take()
        try:
            epoch: int | None = self._batcher.run(checked)
        except BaseException:
            self._locks.drop(claim)
            raise
        if epoch is None:
            self._locks.drop(claim)
        else:
            self._claims[run_id, epoch] = claim
        return epoch

    def release(self, run_id: str, epoch: int) -> None:
        if (claim := self._claims.get((run_id, epoch))) is not None:
            self._locks.drop(claim)
            self._claims.pop((run_id, epoch), None)

    def append(self, commit: Commit) -> bool:
        return self._appended(commit, self._batcher.run(partial(self._append, commit)))

    async def aappend(self, commit: Commit) -> bool:
        return self._appended(commit, await self._batcher.arun(partial(self._append, commit)))

    def _append(self, commit: Commit, db: Connection) -> Exception | bool:
        run_id, after = commit.run_id, commit.after
        if not rows.storable(run_id):
            return unknown_run(run_id, self.location)
        claim = self._claims.get((run_id, commit.epoch or 0))
        counts = commit.release, commit.summary.turns, time.time(), after + len(commit.events)
        values = (*counts, *rows.summary_row(commit.summary), run_id, after, commit.epoch is None, claim)
        if not db.execute(_ADVANCE, values).rowcount:
            found = db.execute("SELECT events, claim = ? FROM trimtab_runs WHERE id = ?", (claim, run_id))
            events, holds = found.fetchone() or (None, False)
            return refusal(commit, events, holds, self.location)
        _insert_events(db, run_id, after, commit.events)
        if commit.release and commit.epoch:
            db.execute("UPDATE trimtab_runs SET claim = NULL WHERE id = ?", (run_id,))
        return True

    def _appended(self, commit: Commit, stored: bool) -> bool:
        if stored and commit.release and commit.epoch:
            self.release(commit.run_id, commit.epoch)
        return stored

    def put_drafts(self, drafts: Sequence[Piece]) -> None:
        sql = "INSERT OR IGNORE INTO trimtab_drafts SELECT id, ?, ?, ? FROM trimtab_runs WHERE id = ?"
        self._batcher.run(lambda db: db.executemany(sql, [(*piece[1:], piece.run_id) for piece in drafts]))

    def draft(self, run_id: str, event: int, after: int) -> list[str]:
        sql = "SELECT text FROM trimtab_drafts WHERE run_id = ? AND event = ? AND number >= ? ORDER BY number"
        return [text for (text,) in self._file.query(sql, (run_id, event, after))]

    def drop_drafts(self, run_id: str) -> None:
        self._batcher.run(lambda db: db.execute(_DROP_DRAFTS, (run_id,)))

    def delete(self, run_ids: Sequence[str], *, thorough: bool = False, before: float = inf) -> int:
        def doomed(lot: list[str], db: Connection) -> list[Row]:
            return self._doomed(lambda sql, values: db.execute(sql, values).fetchall(), lot, before)

        def step(lots: list[list[str]], db: Connection) -> tuple[int, int]:
            """Delete lots until the time is up. Returns how many lots, and how many runs."""
            began, count = time.monotonic(), 0
            for done, lot in enumerate(lots):
                try:
                    count += _remove(db, doomed(lot, db))
                except RunError:
                    if not done:
                        raise
                    return done, count  # A job may not raise once it has written, so the next step will.
                if time.monotonic() - began > STEP_SECONDS:
                    break
            return done + 1, count

        lots, total = self._lots(run_ids), 0
        for lot in lots[1:]:  # Refuse before the first step, if at all possible.
            self._file.use(partial(doomed, lot))
            time.sleep(0.0001)  # Let a thread that waits for the connection have it.
        try:
            while lots:
                done, count = self._batcher.run(partial(step, lots))
                lots, total = lots[done:], total + count
                time.sleep(STEP_SECONDS / 2 if lots else 0)
        finally:
            if total:
                with suppress(StoreError):  # The runs are gone, even if a full disk stops the tidying.
                    self._file.scrub(thorough)
        return total

    def _lots(self, run_ids: Sequence[str]) -> list[list[str]]:
        """Those of the runs that exist, in lots that split no conversation."""
        sql = f"SELECT id, conversation FROM trimtab_runs WHERE {self.CHOSEN}"
        lots: list[list[str]] = []
        homes: dict[str, list[str]] = {}
        for at in range(0, len(run_ids), LOT):
            for run_id, conversation in self._query(sql, self._chosen(run_ids[at : at + LOT])):
                if not lots or len(lots[-1]) >= LOT:
                    lots.append([])
                home = lots[-1] if conversation is None else homes.setdefault(conversation, lots[-1])
                home.append(run_id)
        return [lot for lot in lots if lot]

    def _undriven(self, query: Query, condition: str, values: Values) -> list[Row]:
        found = query(f"SELECT key, id, labels, claim FROM trimtab_runs WHERE {condition}", values)
        for _, run_id, _, claim in found:
            self._check_undriven(run_id, claim)
        return found

    def process_token(self) -> str:
        with self._naming():
            if self._token is None:
                self._file.ensure()
                self._token = self._locks.take()
            return str(self._token)

    def is_alive(self, token: str) -> bool:
        return rows.is_token(token) and self._locks.alive(int(token))

    def close(self) -> None:
        self._file.close()
        self._locks.close_if_idle()


def _next_epoch(last: int) -> int:
    """The time in microseconds, so that a run that was deleted and made anew does not repeat an epoch."""
    return max(last + 1, time.time_ns() // 1000)


def _insert(db: Connection, row: Row, events: Sequence[bytes], follows: str | None = None) -> bool:
    if follows and not db.execute("SELECT 1 FROM trimtab_runs WHERE id = ?", (follows,)).fetchall():
        return False
    if not (inserted := db.execute(_INSERT_RUN, row)).rowcount:
        return False
    if labels := row[6]:
        db.execute(_INDEX_LABELS, (inserted.lastrowid, labels))
    _insert_events(db, row[0], 0, events)
    return True


def _insert_events(db: Connection, run_id: str, after: int, events: Sequence[bytes]) -> None:
    for number, event in enumerate(events, after):
        checksum, body, shared = rows.event_row(run_id, number, event)
        db.execute(_INSERT_EVENT, (run_id, number, checksum, body))
        for digest, content in shared.items():
            if not db.execute("SELECT 1 FROM trimtab_shared WHERE digest = ?", (digest,)).fetchall():
                db.execute("INSERT INTO trimtab_shared (digest, body) VALUES (?, ?)", (digest, content))
            db.execute(_HOLD, (run_id, digest))


def _remove(db: Connection, runs: list[Row]) -> int:
    """Delete these runs, each a row of `_doomed`, with all that is theirs alone."""
    for key, run_id, labels, _ in runs:
        if labels:
            db.executemany(_UNINDEX_LABELS, [(*pair, key) for pair in msgspec.json.decode(labels).items()])
        if held := db.execute("SELECT shared FROM trimtab_holders WHERE run = ?", (key,)).fetchall():
            db.execute("DELETE FROM trimtab_holders WHERE run = ?", (key,))
            db.executemany(_DROP_UNHELD, held)
        db.execute(_DROP_DRAFTS, (run_id,))
        db.execute(f"DELETE FROM trimtab_events WHERE {ITS_LOG}", {"key": key})
        db.execute("DELETE FROM trimtab_runs WHERE key = ?", (key,))
    return len(runs)
