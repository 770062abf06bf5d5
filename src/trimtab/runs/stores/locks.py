"""Who is alive on this host, as told by locks on single bytes of an empty file.

Each claim locks a byte that was never used before. The kernel drops the lock when its process dies,
so there is no lease to wait out, and giving a claim up needs no write, so it works on a full disk.
"""

import os
import struct
import sys
import threading
from contextlib import suppress
from typing import Literal

from trimtab.core.errors import StoreError
from trimtab.runs.stores import forks
from trimtab.runs.stores.rows import new_claim

Mode = Literal["exclusive", "shared", "none"]

if sys.platform == "win32":
    import msvcrt

    def set_lock(fd: int, byte: int, mode: Mode) -> None:
        os.lseek(fd, byte, os.SEEK_SET)
        msvcrt.locking(fd, msvcrt.LK_UNLCK if mode == "none" else msvcrt.LK_NBLCK, 1)

elif sys.platform == "linux":
    import fcntl

    def set_lock(fd: int, byte: int, mode: Mode) -> None:
        # Unlike a classic lock, this kind outlives a tool that opens and closes the same file.
        kind = {"exclusive": fcntl.F_WRLCK, "shared": fcntl.F_RDLCK, "none": fcntl.F_UNLCK}[mode]
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi0q", kind, os.SEEK_SET, byte, 1, 0))

else:
    import fcntl

    def set_lock(fd: int, byte: int, mode: Mode) -> None:
        kind = {"exclusive": fcntl.LOCK_EX, "shared": fcntl.LOCK_SH, "none": fcntl.LOCK_UN}[mode]
        fcntl.lockf(fd, kind | fcntl.LOCK_NB, 1, byte)


def identity(file: str | int) -> tuple[int, int] | None:
    """What tells a file from another that later took its name. None if there is no file."""
    try:
        found = os.stat(file)
    except FileNotFoundError:
        return None
    return found.st_dev, found.st_ino


class Locks:
    def __init__(self, database: str) -> None:
        self._database = database
        self._path = database + "-locks"
        self._fd: int | None = None
        self.forked()
        forks.watch(self)

    def forked(self) -> None:
        # Otherwise the child's copy of the descriptor would keep a dead parent's claims alive.
        self._close()
        self._held: set[int] = set()
        self._mutex = threading.RLock()

    def take(self) -> int:
        claim = new_claim()
        with self._mutex:
            try:
                set_lock(self._open(), claim, "exclusive")
            except OSError as error:
                raise self._failure(error) from error
            self._held.add(claim)
        return claim

    def drop(self, claim: int) -> None:
        with self._mutex, suppress(OSError, KeyError):
            self._held.remove(claim)
            if self._fd is not None:
                set_lock(self._fd, claim, "none")

    def alive(self, claim: int) -> bool:
        with self._mutex:
            if claim in self._held:
                return True
            try:
                if identity(self._path) is None:
                    return False
                fd = self._open()
            except OSError as error:
                raise self._failure(error) from error
            try:
                set_lock(fd, claim, "shared")
                return False
            except (BlockingIOError, PermissionError):
                return True
            except OSError as error:
                raise self._failure(error) from error
            finally:
                with suppress(OSError):
                    set_lock(fd, claim, "none")

    def close_if_idle(self) -> None:
        with self._mutex:
            if not self._held:
                self._close()

    def _open(self) -> int:
        if self._fd is None or identity(self._fd) != identity(self._path):
            self._close()
            # Whoever may use the database may use its locks, as with SQLite's own side files.
            mode = os.stat(self._database).st_mode & 0o666
            self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT, mode | 0o600)
            for claim in self._held:
                set_lock(self._fd, claim, "exclusive")
        return self._fd

    def _close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

    __del__ = _close

    def _failure(self, error: OSError) -> StoreError:
        return StoreError(
            f"Cannot lock {self._path}: {error.strerror}. Keep the store in a folder that you can write "
            "to, on a local disk with free space."
        )
