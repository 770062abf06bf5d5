"""One PostgreSQL database: reaching it, bringing its tables up to date, and riding out its restarts."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg_pool import ConnectionPool, PoolClosed

from trimtab.core.errors import ConfigurationError, StoreError
from trimtab.runs.stores import forks
from trimtab.runs.stores.rows import Row, newer_format

T = TypeVar("T")
Connection = psycopg.Connection[Row]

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
]
"""Entry n takes a store from format n to n + 1. Released entries never change."""

PATIENCE_SECONDS = 60.0
"""How long a call waits for a database that was reachable and has gone away."""
POOL_SIZE = 4

_DEFAULTS = {
    "application_name": "trimtab",
    "connect_timeout": "10",
    # A server that vanishes without closing its sockets is given up in seconds, and not in hours.
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
}
# Lost connections, deadlocks and serialization failures, shutdowns, and no free connection slot.
_TRANSIENT = ("08", "40", "57P", "53300")
_ADVICE = {
    "42501": "The role needs to read and write the trimtab_ tables, and to create them on first use.",
    "42P07": "A table of that name is there already and is not Trimtab's. Use another database or schema.",
    "42P01": "The store's tables are damaged. Restore them from a backup.",
    "53100": "Free some space on the server's disk, then resume the run.",
    "25006": "Give the address of the primary, not of a replica.",
}


class Server:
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
        forks.watch(self)

    def forked(self) -> None:
        # Those sockets are the parent's. Closing them, as the collector would, ends its sessions.
        self._inherited.append(self._pool)
        self._pool = None
        self._opening = threading.Lock()

    def query(self, sql: str, parameters: Any = None, *, patient: bool = True) -> list[Row]:
        """Run one statement as its own transaction, so that a client that freezes holds no lock."""

        def execute(db: Connection) -> list[Row]:
            cursor = db.execute(sql, parameters, binary=True)
            return cursor.fetchall() if cursor.rownumber is not None else []

        return self.use(execute, patient=patient)

    def use(self, work: Callable[[Connection], T], *, patient: bool = True) -> T:
        """`work` is run again if the connection is lost, even during a commit, so it must be repeatable."""
        deadline = time.monotonic() + (PATIENCE_SECONDS if patient else 0)
        while True:
            try:
                with self._open().connection() as db:
                    return work(db)
            except PoolClosed:
                continue
            except KeyboardInterrupt:
                self.close()  # It may have struck inside the pool, which would then be a connection short.
                raise
            except psycopg.Error as error:
                lost = isinstance(error, psycopg.OperationalError) and not error.sqlstate
                transient = lost or (error.sqlstate or "").startswith(_TRANSIENT)
                # A first connection that fails is far more often a wrong URL than a restart.
                if not (transient and self._reached and time.monotonic() < deadline):
                    raise self._failure(error, transient) from None
            time.sleep(0.05)

    def close(self) -> None:
        with self._opening:
            pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()

    def _open(self) -> ConnectionPool[Connection]:
        with self._opening:
            if self._pool is None:
                # Not through the pool, which reports a refused login only as a timeout.
                with psycopg.connect(self._conninfo, autocommit=True) as db:
                    self._migrate(db)
                    _admit(db)
                self._reached = True
                self._pool = ConnectionPool(
                    self._conninfo,
                    kwargs={"autocommit": True},
                    configure=_admit,
                    min_size=0,
                    max_size=POOL_SIZE,
                    max_idle=60,
                    num_workers=1,
                    timeout=1,
                    reconnect_timeout=0,  # Its own back-off would outlast a lease; `use` tries again.
                    open=True,
                )
            return self._pool

    def _migrate(self, db: Connection) -> None:
        _configure(db)
        if self._format(db) == len(MIGRATIONS):
            return
        with db.transaction():
            db.execute("SELECT pg_advisory_xact_lock(%s)", [int.from_bytes(b"trimtab")])
            for migration in MIGRATIONS[self._format(db) :]:  # Another process may have been first.
                db.execute(migration)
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
        if transient:
            advice = "Check the URL and that the server is up."
            if self._reached:
                advice += " A write that was under way may have been stored: load the run to see."
        return StoreError(f"Cannot use the store at {self.location}: {cause}. {advice}")


def _admit(db: Connection) -> None:
    """A crash or failover empties an unlogged table, so the first to return notes when the outage ended."""
    _configure(db)
    if not db.execute("SELECT 1 FROM trimtab_recovered").fetchall():
        db.execute("INSERT INTO trimtab_recovered VALUES (now())")


def _configure(db: Connection) -> None:
    """Override server defaults that would lose commits, or let a frozen client hold locks.

    Scans are off because a plan is kept: one made while the tables were small would read every run
    on each append, once a large batch has been submitted.
    """
    db.execute(
        """SELECT set_config('idle_in_transaction_session_timeout', '10s', false),
            set_config('enable_seqscan', 'off', false), set_config('jit', 'off', false),
            set_config('default_transaction_isolation', 'read committed', false),
            set_config('synchronous_commit', CASE current_setting('synchronous_commit')
                WHEN 'off' THEN 'on' ELSE current_setting('synchronous_commit') END, false)"""
    )


def _parse(url: str) -> dict[str, Any]:
    """libpq's own errors quote the URL, and a stray @ or / moves the password into the parts we show."""
    try:
        settings = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        settings = None
    if settings is not None:
        shown = f"{settings.get('host', '')}{settings.get('dbname', '')}"
        if "@" not in shown and not str(settings.get("port", "")).strip("0123456789,"):
            return settings
    raise ConfigurationError(
        "The PostgreSQL URL cannot be read; it is not shown, as it may hold a password. The form is "
        "postgresql://user:password@host:5432/database, with libpq's parameters after a '?'. "
        "Percent-encode any of @ / ? % & and spaces in the password, or give it in PGPASSWORD."
    )
