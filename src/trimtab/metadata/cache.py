"""One server's metadata documents, kept in memory and on disk. Nothing here raises for a failure."""

import os
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress

import msgspec

from trimtab.core.errors import TrimtabError
from trimtab.core.process import replacing

LIFETIME = 24 * 3600
RETRY_AFTER = 60
"""Seconds before a source that failed, or lacked what was wanted, is asked again."""

UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
"""What reading JSON of an unexpected shape raises."""


class Documents:
    """The documents of the server at `base_url`, by path. `fetch` gets one from there."""

    def __init__(
        self, folder: str | os.PathLike[str] | None, base_url: str, fetch: Callable[[str], bytes]
    ) -> None:
        self._folder = folder
        self._base_url = base_url
        self._fetch = fetch
        self._held: dict[str, tuple[float, bytes]] = {}
        self._tried: dict[str, float] = {}
        self._locks: dict[str, threading.Lock] = {}

    def read(self, path: str) -> bytes:
        """The document, however old. Empty if there is none."""
        return self._entry(path)[1]

    def expires(self, path: str) -> float:
        return self._entry(path)[0] + LIFETIME

    def refresh(self, path: str, parse: Callable[[bytes], object], *, soon: bool = False) -> bool:
        """Fetch the document if it is due, and keep what `parse` makes of it. True if it is now newer."""
        before = self._entry(path)
        with self._locks.setdefault(path, threading.Lock()):
            now = time.time()
            due = not 0 <= now - self._entry(path)[0] < (RETRY_AFTER if soon else LIFETIME)
            if due and not 0 <= now - self._tried.get(path, 0) < RETRY_AFTER:
                with suppress(TrimtabError, *UNREADABLE):
                    # An empty list is a fault at the source, and worth less than a stale one.
                    if parsed := parse(self._fetch(path)):
                        self._keep(path, msgspec.json.encode(parsed))
                self._tried[path] = time.time()
        return self._entry(path) is not before

    def _entry(self, path: str) -> tuple[float, bytes]:
        if path not in self._held:
            self._held.setdefault(path, self._load(path))
        return self._held[path]

    def _load(self, path: str) -> tuple[float, bytes]:
        with suppress(OSError), open(self._file(path), "rb") as file:
            digest, _, document = file.read().partition(b"\n")
            if digest == _digest(document).encode():
                return os.fstat(file.fileno()).st_mtime, document
        return 0, b""

    def _keep(self, path: str, document: bytes) -> None:
        self._held[path] = time.time(), document
        target = self._file(path)
        with suppress(OSError):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            with replacing(target) as file:
                file.write(_digest(document).encode() + b"\n" + document)

    def _file(self, path: str) -> str:
        if self._folder is None:
            import platformdirs

            self._folder = platformdirs.user_cache_dir("trimtab")
        name = _digest((self._base_url + path).encode())
        return os.path.join(os.path.expanduser(self._folder), "metadata", f"{name}.v1")


def _digest(data: bytes) -> str:
    """A checksum, against accidents only. Importing hashlib would cost more than reading the cache."""
    return f"{zlib.crc32(data):08x}{zlib.adler32(data):08x}"
