"""One PostgreSQL database: reaching it, bringing its tables up to date, and riding out its restarts."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import psycopg
from psycopg import OperationalError
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg_pool import ConnectionPool, PoolClosed

from trimtab.core.errors import ConfigurationError, StoreError
from trimtab.core.process import LateLock, watch_forks
from trimtab.runs.stores import rows
from trimtab.runs.stores.rows import Row, newer_format

T = TypeVar("T")

MIGRATIONS = [
    """
    CREATE TABLE trimtab_store (format integer NOT NULL, id uuid NOT NULL);
    INSERT INTO trimtab_store VALUES (0, gen_random_uuid());
    CREATE TABLE trimtab_runs (
        key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id text COLLATE "C" NOT NULL UNIQUE,
        agent text NOT NULL, parent text COLLATE "C", events integer NOT NULL, phase text NOT NULL,
        outcome text, waiting integer NOT NULL, turns integer NOT NULL, tokens bigint, cost text,
        created_at float8 NOT NULL, updated_at float8 NOT NULL, epoch bigint NOT NULL, claim bigint,
        renewed_at timestamptz, submitted boolean NOT NULL, fingerprint text NOT NULL, title text NOT NULL
    ) WITH (fillfactor = 80);
    CREATE INDEX trimtab_runs_by_age ON trimtab_runs (created_at, key) WHERE parent IS NULL;
    CREATE INDEX trimtab_runs_waiting ON trimtab_runs (created_at, key) WHERE parent IS NULL AND waiting > 0;
    CREATE INDEX trimtab_runs_by_parent ON trimtab_runs (parent) WHERE parent IS NOT NULL;
    CREATE TABLE trimtab_events (
        run bigint, number integer, checksum bigint NOT NULL, writer bigint, body bytea NOT NULL,
        PRIMARY KEY (run, number));
    CREATE TABLE trimtab_outbox (
        key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, run_id text NOT NULL, agent text NOT NULL,
        due timestamptz NOT NULL DEFAULT now());
    CREATE INDEX trimtab_outbox_due ON trimtab_outbox (agent, due);
    CREATE TABLE trimtab_processes (token bigint PRIMARY KEY, renewed_at timestamptz NOT NULL);
    CREATE UNLOGGED TABLE trimtab_recovered (at timestamptz NOT NULL);
    """,
    # The column's new name also stops a process of the older release that is still connected.
    """
    ALTER TABLE trimtab_runs RENAME COLUMN waiting TO may_wait;
    ALTER TABLE trimtab_runs ADD COLUMN waits text, ADD COLUMN due_at float8,
        ADD COLUMN checkpoint integer NOT NULL DEFAULT 0, ADD COLUMN labels text,
        ADD COLUMN conversation text COLLATE "C", ADD COLUMN strikes integer NOT NULL DEFAULT 0,
        ADD COLUMN map text COLLATE "C", ADD COLUMN reason text;
    CREATE INDEX trimtab_maps ON trimtab_runs (map, created_at) WHERE map IS NOT NULL;
    CREATE INDEX trimtab_runs_due ON trimtab_runs (agent, due_at, key)
        WHERE due_at IS NOT NULL AND parent IS NULL;
    CREATE INDEX trimtab_subagents_due ON trimtab_runs (due_at)
        WHERE due_at IS NOT NULL AND parent IS NOT NULL;
    CREATE INDEX trimtab_conversations ON trimtab_runs (conversation, key) WHERE conversation IS NOT NULL;
    CREATE TABLE trimtab_labels (run bigint, name text, value text NOT NULL, PRIMARY KEY (run, name));
    CREATE INDEX trimtab_labels_by_value ON trimtab_labels (name, value, run);
    CREATE UNLOGGED TABLE trimtab_drafts (
        run_id text, event integer, number integer, text bytea NOT NULL, PRIMARY KEY (run_id, event, number));
    CREATE TABLE trimtab_shared (digest bytea PRIMARY KEY, body bytea NOT NULL);
    CREATE TABLE trimtab_holders (
        run bigint, digest bytea REFERENCES trimtab_shared, PRIMARY KEY (run, digest));
    CREATE INDEX trimtab_holders_by_digest ON trimtab_holders (digest);
    """,
]
"""Entry n takes a store from format n to n + 1. Released entries never change."""

PATIENCE_SECONDS = 60.0
"""How long a call is tried again while the database is away, silent or locked."""
BULK_SECONDS = 600.0
"""The same, for a listing or a deletion that the server is working on."""
STATEMENT_SECONDS = 3.0
"""The deadline of a first try. It is short enough for a stalled renewal to be repeated within its lease."""
POOL_SIZE = 4

_GRACE_SECONDS = 1.0  # The client waits this much longer, so that the server's own timeout comes first.
_LOCK_SECONDS = 0.25
_CONNECTING: dict[str, Any] = {"autocommit": True, "prepare_threshold": None}
_DEFAULTS = {
    "application_name": "trimtab",
    "connect_timeout": "10",
    # A server that vanishes without closing its sockets is given up in seconds, and not in hours.
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
}
_LOCKED, _TOO_SLOW, _LEFT_IDLE = "55P03", "57014", "25P03"  # The codes of the server's three timeouts.
# Also lost connections, deadlocks and serialization failures, shutdowns, and no free connection slot.
# The last is the foreign key's, when one session deletes shared bytes just as another comes to hold them.
_TRANSIENT = (_LOCKED, _TOO_SLOW, _LEFT_IDLE, "08", "40", "57P", "53300", "23503")
LOCKED_ADVICE = "Another session holds a lock on it. End that transaction (see pg_locks), and retry."
_ADVICE = {
    _LOCKED: LOCKED_ADVICE,
    "42501": "The role needs to read and write the trimtab_ tables, and to create them on first use.",
    "42P07": "A table of that name is there already and is not Trimtab's. Use another database or schema.",
    "42P01": "The store's tables are damaged. Restore them from a backup.",
    "53100": "Free some space on the server's disk, then resume the run.",
    "25006": "Give the address of the primary, not of a replica.",
}


class _Silence(OperationalError):
    """The server sent nothing for too long, though the socket is still open."""


class Connection(psycopg.Connection[Row]):
    """A connection that gives up on a silent server, as TCP's timeouts cannot if a proxy on the way hangs."""

    silence_seconds = STATEMENT_SECONDS + _GRACE_SECONDS
    private = False
    """Whether the session is this connection's alone. Behind a pooler it is shared with other programs."""

    def rows(self, sql: str, parameters: Any, prepare: bool | None = None) -> list[Row]:
        """Run a statement, and return its rows if it has any."""
        cursor = self.execute(sql, parameters, prepare=prepare, binary=True)
        return cursor.fetchall() if cursor.rownumber is not None else []

    def wait(self, gen: PQGen[T], *args: Any, **options: Any) -> T:
        """psycopg waits for every reply here."""
        try:
            return super().wait(_until_silent(gen, self.silence_seconds), *args, **options)
        except _Silence:
            self.pgconn.finish()
            raise


def _until_silent(steps: PQGen[T], seconds: float) -> PQGen[T]:
    """Pass psycopg's steps through. It resumes them often, with a false value if the socket is not ready."""
    try:
        wanted, heard_at = next(steps), time.monotonic()
        while True:
            if ready := (yield wanted):
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > seconds:
                raise _Silence(f"the server did not answer for {seconds:g} s")
            wanted = steps.send(ready)
    except StopIteration as end:
        result: T = end.value
        return result


class Server:
    """A small pool of connections to one database. Every statement has a deadline, and is tried again."""

    def __init__(self, url: str) -> None:
        settings = _parse(url)
        self._conninfo = make_conninfo(**{**_DEFAULTS, **settings, "client_encoding": "utf8"})
        user = f"{settings['user']}@" if "user" in settings else ""
        port = f":{settings['port']}" if "port" in settings else ""
        self.location = f"postgresql://{user}{settings.get('host', '')}{port}/{settings.get('dbname', '')}"
        self._pool: ConnectionPool[Connection] | None = None
        self._reached = False
        self._inherited: list[object] = []
        self.forked()
        watch_forks(self)

    def forked(self) -> None:
        # Keep the parent's pool referenced and unused. Collecting it would close the parent's sessions.
        self._inherited.append(self._pool)
        self._pool = None
        self._opening = LateLock()

    def query(
        self, sql: str, parameters: Any = None, *, patient: bool = True, bulk: bool = False
    ) -> list[Row]:
        """Run one statement as its own transaction.

        It is tried only once unless `patient`. A `bulk` one can span the whole store, so it may be slow.
        """
        execute = partial(Connection.rows, sql=sql, parameters=parameters)
        return self._retrying(execute, patient=patient, bulk=bulk, alone=True)

    def transact(self, work: Callable[[Connection], T], *, bulk: bool = False) -> T:
        """Run `work` in one transaction. It must be repeatable, since a commit's reply can be lost."""
        return self._retrying(work, patient=True, bulk=bulk, alone=False)

    def _retrying(self, work: Callable[[Connection], T], *, patient: bool, bulk: bool, alone: bool) -> T:
        """Try `work`, which is one statement if `alone`, until it succeeds or patience runs out."""
        began, seconds, pause = time.monotonic(), STATEMENT_SECONDS, 0.05
        while True:
            try:
                # The pool's own `connection()` can turn a Ctrl-C into an UnboundLocalError.
                pool = self._open(seconds)
                with ExitStack() as borrowed:
                    borrowed.callback(pool.putconn, db := pool.getconn())
                    borrowed.enter_context(db)
                    db.silence_seconds = seconds + _GRACE_SECONDS
                    if alone and db.private and seconds == STATEMENT_SECONDS:
                        return work(db)  # The session has the settings, so this takes one round trip.
                    with db.transaction():
                        _configure(db, seconds, local=True)
                        _note_recovery(db)
                        return work(db)
            except PoolClosed:
                continue
            except KeyboardInterrupt:
                self.close()  # It may have struck inside the pool, which would then be a connection short.
                raise
            except psycopg.Error as error:
                state, silent = error.sqlstate or "", isinstance(error, _Silence)
                transient = state.startswith(_TRANSIENT) if state else isinstance(error, OperationalError)
                failure = self._failure(error, transient)
            # Raise outside the `except`, so as not to chain psycopg's error, which can hold the password.
            if silent:
                self.close()  # Whatever stalled this connection may have stalled the others.
            # A first connection that fails is far more often a wrong URL than a restart.
            again = patient and transient and (self._reached or state == _LOCKED)
            patience = BULK_SECONDS if bulk and state == _TOO_SLOW else PATIENCE_SECONDS
            if not again or time.monotonic() - began > patience:
                raise failure
            if silent or state in (_TOO_SLOW, _LEFT_IDLE):
                seconds *= 2  # It may only have been slow.
            elif state == _LOCKED:
                pause = min(pause * 2, 1)  # Leave the connections to runs that are not locked.
            time.sleep(pause)

    def close(self) -> None:
        """Close the pool. The next call opens another."""
        with self._opening():
            pool, self._pool = self._pool, None
        if pool is not None:
            pool.close(timeout=1)  # Its thread may be stuck connecting, and a lease must not wait for that.

    def _open(self, seconds: float) -> ConnectionPool[Connection]:
        with self._opening():
            if self._pool is None:
                # Not through the pool, which reports a refused login only as a timeout.
                with self._connect() as db:
                    db.silence_seconds = seconds + _GRACE_SECONDS
                    self._migrate(db, seconds)
                self._reached = True
                self._pool = ConnectionPool(
                    self._conninfo,
                    connection_class=Connection,
                    kwargs=_CONNECTING,
                    configure=_admit,
                    min_size=0,
                    max_size=POOL_SIZE,
                    max_idle=60,
                    num_workers=1,
                    timeout=1,
                    reconnect_timeout=0,  # Its own back-off would outlast a lease; `_retrying` tries again.
                    open=True,
                )
            return self._pool

    def _connect(self) -> Connection:
        """Connect. Whatever is raised has none of psycopg's frames, whose locals hold the password."""
        try:
            return Connection.connect(self._conninfo, **_CONNECTING)
        except UnicodeError:  # Raised for a host name with an empty or overlong part.
            failure: BaseException = OperationalError("the host's name is not valid")
        except BaseException as error:
            failure = error.with_traceback(None)
            failure.__context__ = failure.__cause__ = None
        raise failure

    def _migrate(self, db: Connection, seconds: float) -> None:
        with db.transaction():
            _configure(db, seconds, local=True)
            if self._format(db) < len(MIGRATIONS):
                # A migration, ours or another process's, takes as long as it takes.
                db.silence_seconds = math.inf
                db.execute("SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0")
                db.execute("SELECT pg_advisory_xact_lock(%s)", [int.from_bytes(b"trimtab")])
                for migration in MIGRATIONS[self._format(db) :]:  # Another process may have been first.
                    db.execute(migration)
                bodies = "SELECT body FROM trimtab_events WHERE run = %(key)s ORDER BY number"
                rows.summarise_again(db.execute, bodies, "%s")
                db.execute("UPDATE trimtab_store SET format = %s", [len(MIGRATIONS)])

    def _format(self, db: Connection) -> int:
        exists = "SELECT 1 FROM pg_class WHERE relname = 'trimtab_store' AND pg_table_is_visible(oid)"
        if not db.execute(exists).fetchall():
            return 0
        [(found,)] = db.execute("SELECT coalesce(max(format), 0) FROM trimtab_store")
        if found > len(MIGRATIONS):
            raise newer_format(self.location, found, len(MIGRATIONS))
        return int(found)

    def _failure(self, error: psycopg.Error, transient: bool) -> StoreError:
        cause = error.diag.message_primary or str(error).strip().partition("\n")[0]
        advice = _ADVICE.get(error.sqlstate or "", "See the server's log.")
        if transient and error.sqlstate != _LOCKED:
            advice = "Check the URL and that the server is up."
            if self._reached:
                advice += " A write that was under way may have been stored: load the run to see."
        return StoreError(f"Cannot use the store at {self.location}: {cause}. {advice}")


def _admit(db: Connection) -> None:
    """Set up a new connection. Only a private session may keep settings and prepared statements.

    A pooler tells its clients a process id of its own making, which differs from the server's.
    """
    db.private = db.execute("SELECT pg_backend_pid()").fetchall() == [(db.info.backend_pid,)]
    if db.private:
        db.prepare_threshold = 5
        _configure(db, STATEMENT_SECONDS, local=False)
        _note_recovery(db)


def _note_recovery(db: Connection) -> None:
    """Record when an outage ended, if nobody has yet. A crash or failover empties this unlogged table."""
    if not db.execute("SELECT 1 FROM trimtab_recovered").fetchall():
        db.execute("INSERT INTO trimtab_recovered VALUES (now())")


def _configure(db: Connection, seconds: float, *, local: bool) -> None:
    """Set deadlines, and override defaults that would lose commits, for the transaction or the session.

    Scans are off because a plan is kept: one made while the tables were small would read every run
    on each append, once a large batch has been submitted.
    """
    scope = "LOCAL" if local else "SESSION"
    db.execute(
        f"""SET {"" if local else "SESSION CHARACTERISTICS AS"} TRANSACTION ISOLATION LEVEL READ COMMITTED;
        SET {scope} statement_timeout = '{seconds:g}s'; SET {scope} lock_timeout = '{_LOCK_SECONDS}s';
        SET {scope} idle_in_transaction_session_timeout = '{seconds:g}s';
        SET {scope} enable_seqscan = off; SET {scope} jit = off;
        SELECT set_config('synchronous_commit', 'on', {local})
        WHERE current_setting('synchronous_commit') = 'off'
        """,
        prepare=False,
    )


def _parse(url: str) -> dict[str, Any]:
    """Split a URL into libpq's settings, or refuse it without showing it.

    libpq's own errors quote the URL. A stray @, / or & can also move the password into a part that we show.
    """
    try:
        settings = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        settings = None
    if settings is not None:
        shown = f"{settings.get('host', '')}{settings.get('dbname', '')}"
        misplaced = "@" in shown or "password=" in f"{shown}{settings.get('user', '')}".lower()
        if not misplaced and not str(settings.get("port", "")).strip("0123456789,"):
            return settings
    raise ConfigurationError(
        "The PostgreSQL URL cannot be read; it is not shown, as it may hold a password. The form is "
        "postgresql://user:password@host:5432/database, with libpq's parameters after a '?'. "
        "Percent-encode any of @ / ? % & and spaces in the password, or give it in PGPASSWORD."
    )
