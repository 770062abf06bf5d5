"""One SQLite file: creating it, checking its format, and this process's one connection to it."""

import atexit
import os
import re
import sqlite3
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, TypeVar
from weakref import WeakSet

from trimtab.core.errors import RunError, StoreError
from trimtab.core.process import on_fork
from trimtab.runs.stores import rows
from trimtab.runs.stores.group_commit import reentered
from trimtab.runs.stores.locks import identity, set_lock
from trimtab.runs.stores.rows import Row, newer_format

T = TypeVar("T")
Write = Callable[[sqlite3.Connection], Any]

APPLICATION_ID = int.from_bytes(b"Trim")
MIGRATIONS: list[tuple[str, ...]] = [
    (
        f"PRAGMA application_id = {APPLICATION_ID}",
        """CREATE TABLE trimtab_runs (
            key INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, agent TEXT NOT NULL, parent TEXT,
            events INTEGER NOT NULL, phase TEXT NOT NULL, outcome TEXT, waiting INTEGER NOT NULL,
            turns INTEGER NOT NULL, tokens INTEGER, cost TEXT, created_at REAL NOT NULL,
            updated_at REAL NOT NULL, epoch INTEGER NOT NULL, claim INTEGER,
            fingerprint TEXT NOT NULL, title TEXT NOT NULL)""",
        "CREATE INDEX trimtab_runs_by_age ON trimtab_runs (parent, created_at)",
        "CREATE INDEX trimtab_runs_waiting ON trimtab_runs (parent, created_at) WHERE waiting > 0",
        "CREATE INDEX trimtab_runs_claimed ON trimtab_runs (claim) WHERE claim IS NOT NULL",
        # `place` is the run's key << 32 | the event's number: a log lies together, with no index to write.
        """CREATE TABLE trimtab_events (
            place INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, body BLOB NOT NULL)""",
    ),
    (
        # The new name also stops a process of the older release that still has the file open.
        "ALTER TABLE trimtab_runs RENAME COLUMN waiting TO may_wait",
        "ALTER TABLE trimtab_runs ADD COLUMN waits TEXT",
        "ALTER TABLE trimtab_runs ADD COLUMN due_at REAL",
        "ALTER TABLE trimtab_runs ADD COLUMN checkpoint INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE trimtab_runs ADD COLUMN labels TEXT",
        "ALTER TABLE trimtab_runs ADD COLUMN conversation TEXT",
        "ALTER TABLE trimtab_runs ADD COLUMN strikes INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE trimtab_runs ADD COLUMN map TEXT",
        "ALTER TABLE trimtab_runs ADD COLUMN reason TEXT",
        "CREATE INDEX trimtab_maps ON trimtab_runs (map, created_at) WHERE map IS NOT NULL",
        """CREATE INDEX trimtab_runs_due ON trimtab_runs (agent, due_at)
            WHERE due_at IS NOT NULL AND parent IS NULL""",
        """CREATE INDEX trimtab_subagents_due ON trimtab_runs (due_at)
            WHERE due_at IS NOT NULL AND parent IS NOT NULL""",
        "CREATE INDEX trimtab_conversations ON trimtab_runs (conversation) WHERE conversation IS NOT NULL",
        """CREATE TABLE trimtab_labels (
            name TEXT, value TEXT, run INTEGER, PRIMARY KEY (name, value, run)) WITHOUT ROWID""",
        """CREATE TABLE trimtab_drafts (run_id TEXT, event INTEGER, number INTEGER, text TEXT NOT NULL,
            PRIMARY KEY (run_id, event, number)) WITHOUT ROWID""",
        "CREATE TABLE trimtab_shared (key INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, body "
        "BLOB NOT NULL)",
        "CREATE TABLE trimtab_holders (run INTEGER, shared INTEGER, PRIMARY KEY (run, shared)) WITHOUT ROWID",
        "CREATE INDEX trimtab_holders_by_shared ON trimtab_holders (shared)",
    ),
]
"""Entry n takes a store from format n to n + 1. Released entries never change."""

PAGE_BYTES = 1024
"""Events are a few KB each, and would leave larger pages up to half empty."""
WAL_BYTES = 320 * 1024
CHECKED_BYTES = 4 * 1024 * 1024
"""A file up to this size is checked whole when opened. In a larger one, damage shows when it is read."""
REBUILT_BYTES = 32 * 1024 * 1024
BUSY_SECONDS = 60.0
FOLD_SECONDS = 0.2
"""When no write has come for this long, the WAL is folded into the file."""

ITS_LOG = "place BETWEEN :key << 32 AND (:key << 32 | 0xFFFFFFFF)"
"""True of the events of the run with this key."""

_MOUNTS = "/proc/self/mountinfo"
_ADVICE = {
    sqlite3.SQLITE_BUSY: "Another process has kept it locked. End that process's transaction, and retry.",
    sqlite3.SQLITE_FULL: "Free some space on that disk, then resume the run.",
    sqlite3.SQLITE_IOERR: "Check that the disk is sound and not full, then resume the run.",
    sqlite3.SQLITE_CORRUPT: "It is damaged. Restore it from a backup, or move it away to start anew.",
    sqlite3.SQLITE_NOTADB: "It is damaged or not a Trimtab store, and was left untouched. Check the path.",
    sqlite3.SQLITE_ERROR: "Its tables are damaged. Restore it from a backup, or move it away to start anew.",
    sqlite3.SQLITE_TOOBIG: "One event may hold at most 1 GB.",
}
_ACCESS = "Check that the path names a file, that you may write to it and its folder, and that there is room."


class SqliteFile:
    """This process's one connection to a store's file. Threads take turns on it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None
        self._identity: tuple[int, int] | None = None
        self._pins: dict[int, int] = {}
        self._mutex = threading.Lock()
        self._user: int | None = None
        self._written_at: float | None = None
        """When the WAL last gained something, or None if all of it is in the file."""
        with _files_mutex:
            _files.add(self)

    def query(self, sql: str, parameters: Any = ()) -> list[Row]:
        """Run one statement. A missing file gives no rows, so that reading creates nothing."""
        return self.use(lambda db: db.execute(sql, parameters).fetchall()) if self.exists() else []

    def exists(self) -> bool:
        try:
            return identity(self.path) is not None
        except OSError as error:
            raise self._failure(error) from error

    def check(self) -> None:
        """Refuse a file that cannot be used. Event loops call this, so it does not queue behind a write."""
        if not self._mutex.locked() and self.exists():
            self.use(self.check_format)

    def check_format(self, db: sqlite3.Connection) -> None:
        """Refuse the file if a newer Trimtab has migrated it since this process opened it."""
        if db.execute("PRAGMA user_version").fetchall() != [(len(MIGRATIONS),)]:
            self._version(db)

    def _in_place(self) -> bool:
        """Whether the path still names the open file. Writes to a deleted or replaced one would be lost."""
        try:
            return identity(self.path) == self._identity
        except OSError:
            return False

    def ensure(self) -> None:
        """Create the file and its tables if there is none."""
        if not self.exists():
            self.use(lambda db: None)

    def write(self, jobs: list[Write]) -> list[Any]:
        """Run jobs in one transaction. A job may raise `RunError`, but only before it has written."""

        def transaction(db: sqlite3.Connection) -> list[Any]:
            results = []
            with db:  # Commits or rolls back in C, where Ctrl-C cannot come between.
                db.execute("BEGIN IMMEDIATE")
                for job in jobs:
                    try:
                        results.append(job(db))
                    except RunError as error:
                        results.append(error)
                self._written_at = time.monotonic()
            return results

        try:
            return self.use(transaction)
        except StoreError as error:
            if len(jobs) == 1 or _code(error.__cause__) == sqlite3.SQLITE_BUSY:
                return [error] * len(jobs)
        # Write the jobs one by one, since the fault may be a single job's: its size, or its damaged run.
        return [self.write([job])[0] for job in jobs]

    def use(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Call `work` with the connection, again and again while another process has the file locked."""
        if self._mutex.locked() and self._user == threading.get_ident():
            raise reentered()
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            with self._mutex:
                try:
                    self._user = threading.get_ident()
                    result = work(self._connected())
                    break
                except (sqlite3.Error, OSError) as error:
                    if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                        raise self._failure(error) from error
                finally:
                    self._user = None
            # SQLite's own wait is kept short, because Ctrl-C cannot end it.
            time.sleep(0.002)
        if self._written_at is not None:
            _start_folding()
        return result

    def fold_if_idle(self) -> None:
        """Fold the WAL into the file, unless a write was made just now."""
        if self._written_at is not None and time.monotonic() - self._written_at >= FOLD_SECONDS:
            with self._mutex:
                self._fold()

    def _fold(self) -> None:
        """Move the WAL's commits into the file and empty it, so that a killed process leaves a whole file."""
        db, since, self._written_at = self._connection, self._written_at, None
        if db is not None and since is not None and self._in_place():
            with suppress(sqlite3.Error):  # The commits are safe in the WAL, and the next write tries again.
                # PASSIVE never stops a writer, so it goes first. Another process's reader can hold either up.
                [(busy, pages, moved)] = db.execute("PRAGMA wal_checkpoint(PASSIVE)")
                if busy or moved < pages or db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]:
                    self._written_at = since

    def scrub(self, thorough: bool) -> None:
        """After a delete, remove the copies that zeroing the rows has missed.

        The WAL holds some, and so do pages that the rows were once moved out of. Only a rebuild clears those.
        It stops every writer, so a large store gets one only if `thorough`.
        """
        [(pages, free)] = self.query("SELECT * FROM pragma_page_count, pragma_freelist_count")
        try:
            if thorough or (pages - free) * PAGE_BYTES <= REBUILT_BYTES:
                self.query("VACUUM")
        finally:
            for _ in range(100):  # Each try waits a moment for other processes' readers.
                if not self.query("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
                    break

    def close(self) -> None:
        with self._mutex:
            self._disconnect()
            self._identity = None  # So that it is checked afresh.

    def _connected(self) -> sqlite3.Connection:
        if self._connection is not None and self._in_place():
            return self._connection
        self._disconnect()
        _create_private(self.path)
        found = identity(self.path)
        if found != self._identity:
            _check_one_name(self.path)
        if os.path.exists(self.path + "-wal"):
            # Check it read-only first. A writable connection folds the WAL in as it closes, which
            # would change a file that we refuse.
            with closing(_connect(self.path, "ro")) as reader:
                self._check(reader, found)
        db = _connect(self.path, "rw")
        try:
            version = self._check(db, found)
            self._identity = found
            db.execute(f"PRAGMA page_size = {PAGE_BYTES}")
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = FULL")
            # On macOS a plain fsync leaves data in the drive's cache. Other systems ignore these two.
            db.execute("PRAGMA fullfsync = ON")
            db.execute("PRAGMA checkpoint_fullfsync = ON")
            db.execute("PRAGMA secure_delete = ON")
            db.execute(f"PRAGMA wal_autocheckpoint = {WAL_BYTES // PAGE_BYTES}")
            db.execute(f"PRAGMA journal_size_limit = {WAL_BYTES * 5 // 4}")
            if version < len(MIGRATIONS):
                self._migrate(db)
            self._pin(db)
        except BaseException:
            db.close()
            raise
        self._connection = db
        self._written_at = time.monotonic()  # A migration, or a process that was killed, may have left a WAL.
        return db

    def _check(self, db: sqlite3.Connection, found: tuple[int, int] | None) -> int:
        version = self._version(db)
        if version == 0 and os.path.getsize(self.path) == 1:  # SQLite takes one byte for an empty database.
            raise StoreError(f"Cannot use the store at {self.path}. {_ADVICE[sqlite3.SQLITE_NOTADB]}")
        if version == len(MIGRATIONS):
            db.execute("SELECT 1 FROM trimtab_runs, trimtab_events LIMIT 0")
        if found != self._identity and os.path.getsize(self.path) <= CHECKED_BYTES:
            if db.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
                raise StoreError(f"Cannot use the store at {self.path}. {_ADVICE[sqlite3.SQLITE_CORRUPT]}")
        return version

    def _version(self, db: sqlite3.Connection) -> int:
        [(application, version, tables)] = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if (application, version, tables) != (0, 0, 0) and (application != APPLICATION_ID or version < 1):
            raise StoreError(
                f"{self.path} is a SQLite database but not a Trimtab store. It was left untouched. "
                "Give the store a file of its own."
            )
        if version > len(MIGRATIONS):
            raise newer_format(self.path, version, len(MIGRATIONS))
        return int(version)

    def _migrate(self, db: sqlite3.Connection) -> None:
        with db:
            db.execute("BEGIN IMMEDIATE")
            for migration in MIGRATIONS[self._version(db) :]:  # Another process may have been first.
                for statement in migration:
                    db.execute(statement)
            bodies = f"SELECT CAST(body AS BLOB) FROM trimtab_events WHERE {ITS_LOG} ORDER BY place"
            rows.summarise_again(db.execute, bodies, "?")
            db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def _pin(self, db: sqlite3.Connection) -> None:
        """Take lasting locks on the two bytes by which SQLite marks the file and its WAL as in use.

        SQLite's own locks vanish when any code in this process closes the file, as a tool that searches or
        copies the folder does. The next process to exit would then delete the WAL that we go on writing to.
        """
        if sys.platform == "linux" or sys.platform == "darwin":
            self._version(db)  # A read makes SQLite open both files and lock them first.
            for path, byte in (self.path, 0x40000002), (self.path + "-shm", 128):
                fd = os.open(path, os.O_RDONLY)
                self._pins[fd] = byte
                set_lock(fd, byte, "shared")

    def _disconnect(self) -> None:
        self._fold()  # Closing folds too, but only if no other process has the file open.
        self._written_at = None
        db, self._connection = self._connection, None
        pins, self._pins = self._pins, {}
        for fd, byte in pins.items():
            set_lock(fd, byte, "none")
        if db is not None:
            db.close()
        for fd in pins:  # Last, since closing one drops SQLite's own locks.
            os.close(fd)

    __del__ = _disconnect

    def _failure(self, error: Exception) -> StoreError:
        cause = error.strerror if isinstance(error, OSError) else error
        advice = _ADVICE.get(_code(error), _ACCESS)
        return StoreError(f"Cannot use the store at {self.path}: {cause}. {advice}")


def _code(error: BaseException | None) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _connect(path: str, mode: str) -> sqlite3.Connection:
    escaped = path.replace("%", "%25").replace("?", "%3F").replace("#", "%23")
    return sqlite3.connect(
        f"file:{escaped}?mode={mode}", uri=True, timeout=0.05, isolation_level=None, check_same_thread=False
    )


def _check_one_name(path: str) -> None:
    """Refuse a file that can also be reached from another folder or by another name.

    The WAL and the locks are found by the file's name. Under a second name there would be a second set,
    so neither user would see the other's runs or drivers.
    """
    if os.path.isfile(path) and (links := os.stat(path).st_nlink) > 1:
        raise StoreError(
            f"Cannot use the store at {path}: the file has {links} hard links, and each name would get its "
            "own latest runs. Remove the other links, or make them copies or symbolic links."
        )
    # os.path.ismount misses a file mounted from the same disk, so this reads Linux's list of mounts.
    if os.path.exists(_MOUNTS):
        listed = re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % found[0][0], os.fsencode(path))
        with open(_MOUNTS, "rb") as lines:
            if os.path.isfile(path) and any(line.split(b" ")[4] == listed for line in lines):
                raise StoreError(
                    f"Cannot use the store at {path}: the file is mounted by itself, so the latest runs, "
                    "which are kept beside it, would be lost with the container. Mount its folder instead."
                )


def _create_private(path: str) -> None:
    """Create the file and its folders for this user alone, since runs hold prompts and results."""
    _make_folder(os.path.dirname(path))
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))


def _make_folder(folder: str) -> None:
    # os.makedirs gives its mode to the last folder only.
    if not os.path.exists(folder) and folder != os.path.dirname(folder):
        _make_folder(os.path.dirname(folder))
        with suppress(FileExistsError):
            os.mkdir(folder, 0o700)


_files: WeakSet[SqliteFile] = WeakSet()
_files_mutex = threading.RLock()
_paused: list[SqliteFile] = []
_folding: threading.Thread | None = None


def _start_folding() -> None:
    """Make sure that a thread is folding idle files. If a race starts two, no harm is done."""
    global _folding
    if _folding is None or not _folding.is_alive():
        with suppress(RuntimeError):  # No thread can start. That must not fail a write that was stored.
            _folding = threading.Thread(target=_fold_files, name="trimtab-fold", daemon=True)
            _folding.start()


def _fold_files() -> None:
    """Fold each file as it falls idle, and end after a few seconds with nothing to fold."""
    global _folding
    needed_at = time.monotonic()
    while time.monotonic() - needed_at < 5:
        time.sleep(FOLD_SECONDS)
        if _fold_once():
            needed_at = time.monotonic()
    _folding = None
    if _fold_once():  # A write came just as this thread was ending.
        _start_folding()


def _fold_once() -> bool:
    """Fold the idle files, and say whether any file had something to fold."""
    with _files_mutex:
        unfolded = [file for file in _files if file._written_at is not None]
    for file in unfolded:
        file.fold_if_idle()
    return bool(unfolded)


def _pause() -> None:
    """Close every connection before a fork. A child that inherited one would count on its parent's locks."""
    _files_mutex.acquire()
    for file in list(_files):
        file._mutex.acquire()
        _paused.append(file)
        file._disconnect()


def _resume() -> None:
    while _paused:
        _paused.pop()._mutex.release()
    _files_mutex.release()


@atexit.register
def _close_all() -> None:
    """Close every connection at exit, which leaves all runs in the one file."""
    _pause()
    _resume()


on_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume)
