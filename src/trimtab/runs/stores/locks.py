"""File locks that show which drivers on this host are alive.

A claim is a random number, and its holder locks the byte at that offset in an empty file. The kernel drops
the lock when the process dies, so there is no lease to wait out. Giving a claim up needs no write, so it
works on a full disk.
"""

import errno
import os
import struct
import sys
import threading
from contextlib import suppress
from typing import Literal

from trimtab.core.errors import StoreError
from trimtab.core.process import watch_forks
from trimtab.runs.stores.rows import new_claim

Mode = Literal["exclusive", "shared", "none"]
OFFSETS = 2**40
"""New claims are below this, because Wine cannot seek much further. Stores may hold larger, older ones."""

if sys.platform == "win32":
    import msvcrt

    def set_lock(fd: int, byte: int, mode: Mode) -> None:
        os.lseek(fd, byte, os.SEEK_SET)
        msvcrt.locking(fd, msvcrt.LK_UNLCK if mode == "none" else msvcrt.LK_NBLCK, 1)

elif sys.platform == "linux" or sys.platform == "darwin":
    import fcntl

    def set_lock(fd: int, byte: int, mode: Mode) -> None:
        # An "open file description" lock, which belongs to `fd`. A classic lock belongs to the process,
        # and is dropped when any code in it, such as a tool, opens and closes the same file.
        kind = {"exclusive": fcntl.F_WRLCK, "shared": fcntl.F_RDLCK, "none": fcntl.F_UNLCK}[mode]
        if sys.platform == "linux":
            fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi0q", kind, os.SEEK_SET, byte, 1, 0))
        else:  # 90 is F_OFD_SETLK, which a Python built with an older macOS SDK does not name.
            fcntl.fcntl(fd, 90, struct.pack("qqihh", byte, 1, 0, kind, os.SEEK_SET))

else:
    import fcntl

    def set_lock(fd: int, byte: int, mode: Mode) -> None:
        kind = {"exclusive": fcntl.LOCK_EX, "shared": fcntl.LOCK_SH, "none": fcntl.LOCK_UN}[mode]
        fcntl.lockf(fd, kind | fcntl.LOCK_NB, 1, byte)


def _try_lock(fd: int, byte: int, mode: Mode) -> bool:
    """False if someone else holds the byte."""
    with suppress(BlockingIOError, PermissionError):
        set_lock(fd, byte, mode)
        return True
    return False


def identity(file: str | int) -> tuple[int, int] | None:
    """What tells a file from another that later took its name. None if there is no file."""
    try:
        found = os.stat(file)
    except FileNotFoundError:
        return None
    return found.st_dev, found.st_ino


class Locks:
    """This process's locks in one store's `-locks` file."""

    def __init__(self, database: str) -> None:
        self._database = database
        self._path = database + "-locks"
        self._fd: int | None = None
        self.forked()
        watch_forks(self)

    def forked(self) -> None:
        # Close the child's copy of the descriptor, which would keep a dead parent's claims alive.
        self._close()
        self._held: set[int] = set()
        self._mutex = threading.RLock()

    def take(self) -> int:
        """Make a claim that nobody holds, and lock its byte."""
        with self._mutex:
            try:
                fd = self._open()
                while (claim := new_claim() % OFFSETS) in self._held or not _try_lock(fd, claim, "exclusive"):
                    pass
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
                try:
                    return not _try_lock(fd, claim, "shared")
                finally:
                    with suppress(OSError):
                        set_lock(fd, claim, "none")
            except OSError as error:
                if claim >= OFFSETS and error.errno == errno.EINVAL:
                    return False  # This system cannot reach the byte, so no process on it holds the lock.
                raise self._failure(error) from error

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
