"""Reads a server's metadata on a thread. Callers share one reading, and wait only so long for it."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from trimtab.core.errors import TrimtabError
from trimtab.core.model_errors import ModelError
from trimtab.core.process import in_thread
from trimtab.fit.capabilities import ModelCapabilities
from trimtab.metadata import openrouter, servers
from trimtab.metadata.cache import RETRY_AFTER, UNREADABLE, Documents
from trimtab.providers.lm import ProviderLM

PATIENCE = 4.0
"""Seconds that calls wait. After that they use the best that is known, and the reading goes on."""
_FETCH_TIMEOUT = 30.0

Keep = Callable[[ModelCapabilities, float], ModelCapabilities]
"""Stores a record until the given time, and returns the one to use."""
Expiry = Callable[[ModelCapabilities], float]


class Lookup:
    """One reading of one model's metadata. It starts when it is made."""

    def __init__(
        self, initial: ModelCapabilities, answers: Iterator[ModelCapabilities], expires: Expiry, keep: Keep
    ) -> None:
        self._best = initial
        self._keep = keep
        self._deadline = time.monotonic() + PATIENCE
        self._lock = threading.Lock()
        self._wakers: list[Callable[[], object]] = []
        self._result: ModelCapabilities | None = None
        self.done = threading.Event()
        in_thread(partial(self._run, answers, expires))

    def _run(self, answers: Iterator[ModelCapabilities], expires: Expiry) -> None:
        try:
            with suppress(TrimtabError, *UNREADABLE):
                for answer in answers:
                    self._best = answer
        finally:
            until = expires(self._best)
            with self._lock:
                self._result = self._keep(self._best, until)
                self.done.set()
            for wake in self._wakers:
                with suppress(RuntimeError):  # That loop has closed.
                    wake()

    def wait(self) -> ModelCapabilities:
        self.done.wait(self._deadline - time.monotonic())
        return self._settle()

    async def await_(self) -> ModelCapabilities:
        import asyncio

        done = asyncio.Event()
        with self._lock:
            if self._result is not None:
                return self._result
            self._wakers.append(partial(asyncio.get_running_loop().call_soon_threadsafe, done.set))
        with suppress(TimeoutError):
            await asyncio.wait_for(done.wait(), self._deadline - time.monotonic())
        return self._settle()

    def _settle(self) -> ModelCapabilities:
        with self._lock:
            return self._result or self._keep(self._best, time.time() + RETRY_AFTER)


class Lookups:
    """The readings of one process."""

    def __init__(self, cache_dir: str | os.PathLike[str] | None) -> None:
        self._cache_dir = cache_dir
        self._lock = threading.Lock()
        self._latest: dict[tuple[str, str], Lookup] = {}
        self._documents: dict[str, Documents] = {}

    def join(self, lm: ProviderLM, model: str, keep: Keep) -> Lookup:
        key = lm.provider.name, model
        with self._lock:
            lookup = self._latest.get(key)
            if lookup is None or lookup.done.is_set():
                lookup = self._latest[key] = self._start(lm, model, keep)
            return lookup

    def _start(self, lm: ProviderLM, model: str, keep: Keep) -> Lookup:
        base, source = lm.base_url.rstrip("/"), lm.provider.quirks.metadata
        if source == "openrouter":
            new = Documents(self._cache_dir, base, partial(_fetch, lm, base))
            documents = self._documents.setdefault(base, new)
            answers = openrouter.describe(documents, model)
            return Lookup(openrouter.UNKNOWN, answers, partial(_gateway_expiry, documents), keep)
        describe = servers.describe_ollama if source == "ollama" else servers.describe_llamacpp
        answers = describe(partial(_fetch, lm, base.removesuffix("/v1")), model)
        return Lookup(ModelCapabilities(), answers, _server_expiry, keep)


def _fetch(lm: ProviderLM, root: str, path: str, body: bytes = b"") -> bytes:
    response = lm.fetch("POST" if body else "GET", root + path, body, timeout=_FETCH_TIMEOUT)
    if response.status != 200:
        raise ModelError(f"{path} answered {response.status}.", kind="other", status=response.status)
    return response.body


def _gateway_expiry(documents: Documents, found: ModelCapabilities) -> float:
    soon = time.time() + RETRY_AFTER
    return max(soon, documents.expires("/models")) if found.hosts else soon


def _server_expiry(found: ModelCapabilities) -> float:
    """Soon, as a server may restart with another model. Ollama gives its window only after loading."""
    awaiting_window = found.source == "server" and found.cuts_prompt and not found.context_window
    return time.time() + (1 if awaiting_window else RETRY_AFTER)
