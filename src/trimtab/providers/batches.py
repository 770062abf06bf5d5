"""One interface to the batch APIs of OpenAI, Anthropic and Gemini."""

import re
import time
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from hashlib import sha256
from typing import Any, Literal

from msgspec import Raw, Struct
from msgspec.structs import replace

from trimtab import wire
from trimtab.core.errors import ConfigurationError
from trimtab.core.model_errors import ModelError
from trimtab.core.process import finish
from trimtab.core.request import Request
from trimtab.core.response import Response
from trimtab.providers import service
from trimtab.providers.lm import ProviderLM
from trimtab.providers.registry import Provider
from trimtab.wire.batches import BATCH_CODECS, BatchInfo, BatchItem, ItemResult, sendable
from trimtab.wire.service import ServiceRequest, unusable

REQUEST_SECONDS = 600.0
"""The limit on one request, which may carry 200 MB. A submit makes at most two."""
SETTLE_SECONDS = 60.0
"""How long after its sender stopped a batch may still appear in the provider's list."""
_CLOCK_ERROR = 86_400  # How far our clock may be from the provider's.
_KEPT_SECONDS = 28 * 86_400  # After this, providers begin to forget a batch.
_WRAPPING_BYTES = 256  # More than any provider puts around one item, with its id.


class Search(Struct, frozen=True):
    """What `find` learned. After `none` it is safe to submit again; after `not_yet`, look again later."""

    outcome: Literal["found", "none", "not_yet", "unknown"]
    batch: str | None = None


def check_batches(row: Provider) -> None:
    if not row.batches:
        raise ConfigurationError(
            f"Trimtab cannot send batches to {row.name}. Use openai, anthropic or gemini, or no batch."
        )


class Batches:
    """One model's batches. It holds no state, each method blocks, and none retries.

    `request` is the fitted request that the items' bodies were made from, less its messages.
    """

    def __init__(self, lm: ProviderLM, request: Request) -> None:
        check_batches(row := lm.provider)
        self._lm, self._model, self._headers = lm, request.model, request.headers
        codec = wire.codec(row.dialect, request, row.quirks, provider=row.name, stream=False)
        self._codec = BATCH_CODECS[row.dialect](codec)

    sendable = staticmethod(sendable)

    def account(self) -> str:
        """A digest of the address, key and caller's headers, which decide whose batches are listed."""
        key, given = self._lm.sign(), sorted(self._headers.by_name.items()) if self._headers else ()
        return sha256(repr((key.base_url, key.headers, given)).encode()).hexdigest()[:16]

    @property
    def kind(self) -> Hashable:
        """What requests must share, beside the account, to go in one batch."""
        return self._model, self._codec.codec.path, self._codec.codec.headers

    def fits(self, count: int, size: int) -> bool:
        """Whether one batch takes this many items, with bodies of this many bytes in all."""
        most_items, most_bytes = self._codec.limits
        return count <= most_items and size + count * _WRAPPING_BYTES <= most_bytes

    def submit(self, label: str, items: Sequence[BatchItem]) -> str:
        """Create a batch, and return its id. No other submit may ever have this label.

        A `ModelError` has the `delivery` `maybe_sent` if the batch may exist, and otherwise `not_sent`.
        """
        ids = [id for id, _ in items]
        for name in (label, *ids):
            if not re.fullmatch(r"[\w-]{1,48}", name, re.ASCII):
                raise ValueError(f"A label or an item's id is 1 to 48 letters, digits, _ or -, not {name!r}.")
        if not ids or len(set(ids)) < len(ids):
            raise ValueError("A batch needs at least one item, and each needs an id of its own.")
        try:
            upload = self._codec.upload(items)
            create = self._codec.create(label, items, self._send(upload) if upload else b"")
        except ModelError as error:
            error.delivery = "not_sent"
            raise
        try:
            return self._codec.read_batch(self._send(create)).id
        except ModelError as error:
            # A server's fault, a timeout or a conflict can come after the batch was made.
            refused = 300 <= (error.status or 0) < 500 and error.status not in (408, 409, 499)
            error.delivery = "not_sent" if refused or error.delivery == "not_sent" else "maybe_sent"
            raise

    def find(self, label: str, since: float, count: int | None, until: float | None = None) -> Search:
        """Look for the batch of a submit whose outcome is not known.

        That submit began at Unix time `since`, and had stopped by `until`: by default, as late as it could.
        `count` is how many items it had, if that is known.
        """
        now, is_hidden, is_open = time.time(), False, False
        settled = (since + 2 * REQUEST_SECONDS if until is None else until) + SETTLE_SECONDS
        for batch in self._listed(since - _CLOCK_ERROR):
            if batch.label == label:
                return Search("found", batch.id)
            may_be_ours = count in (None, batch.count) and batch.created <= settled + _CLOCK_ERROR
            if self._codec.has_labels or not may_be_ours:
                continue
            # Only its results tell whose it is, and there are none until it has ended.
            if not batch.ended:
                is_open = True
            elif (line := self._first_line(batch)) is None:
                is_hidden = True
            elif self._codec.is_labelled(line, label):
                return Search("found", batch.id)
        if is_open or now < settled:
            return Search("not_yet")
        return Search("unknown" if is_hidden or now > since + _KEPT_SECONDS else "none")

    def poll(self, batch: str) -> Literal["running", "ended"]:
        """`ended` once its results are final: it finished, failed, expired or was cancelled."""
        return "ended" if self._get(batch).ended else "running"

    def results(self, batch: str, ids: Iterable[str]) -> Generator[tuple[str, ItemResult], None, None]:
        """Exactly one result for each of `ids`, in the provider's order, from a batch that has ended.

        If the download fails, this raises. Call it again with the ids that are left.
        """
        info, left, key = self._get(batch), dict.fromkeys(ids), self._lm.sign()
        if not info.ended:
            raise ValueError(f"The batch {batch} has not ended, so it has no results. Poll it first.")
        with closing(self._lines(info)) as lines:
            for id, result in map(self._codec.read_line, lines):
                if id in left:
                    del left[id]
                    yield id, key.scrub(result) if isinstance(result, ModelError) else result
        # An item that a finished batch leaves out may have been billed, so it must not pass for expired.
        why = f"the batch {batch} has no result for this item"
        rest = info.rest or unusable(self._lm.provider.name, why, "Run its map again to ask anew")
        if isinstance(rest, ModelError):
            key.scrub(rest)
        yield from ((id, rest) for id in left)

    def reply(self, result: ItemResult) -> Response[Any]:
        """The reply in a result, with a usage that prices it as part of a batch. Or raises `ModelError`."""
        if isinstance(result, str):
            why = "The batch expired or was cancelled before this item ran. Run the map again."
            raise ModelError(why, kind="timed_out", provider=self._lm.provider.name)
        if isinstance(result, ModelError):
            raise result
        try:
            return self._codec.decode(result)
        except ModelError as error:
            self._lm.sign().scrub(error)
            raise

    def cancel(self, batch: str) -> None:
        """Ask for a batch to stop, unless it has ended.

        What had been answered is billed, and in its results.
        """
        try:
            self._send(self._codec.cancel(batch))
        except ModelError as error:
            if error.status not in (400, 409) or not self._get(batch).ended:
                raise

    def _send(self, request: ServiceRequest) -> bytes:
        request = replace(request, callers=self._headers)
        return finish(service.send(self._lm, request, REQUEST_SECONDS, awaits=False))

    def _download(self, request: ServiceRequest) -> Generator[bytes, None, None]:
        return service.download(self._lm, replace(request, callers=self._headers), REQUEST_SECONDS)

    def _get(self, batch: str) -> BatchInfo:
        # Gemini puts the results in this reply, so it can be over the limit on an ordinary one.
        return self._codec.read_batch(b"".join(self._download(self._codec.get(batch))))

    def _lines(self, batch: BatchInfo) -> Generator[bytes | Raw, None, None]:
        yield from batch.lines
        for request in batch.downloads:
            yield from self._download(request)

    def _first_line(self, batch: BatchInfo) -> bytes | Raw | None:
        """None if the results are gone."""
        try:
            with closing(self._lines(batch)) as lines:
                return next(lines, None)
        except ModelError as error:
            if error.status not in (404, 410):
                raise
            return None

    def _listed(self, earliest: float) -> Iterator[BatchInfo]:
        cursor, seen = "", set()
        while cursor not in seen:
            seen.add(cursor)
            batches, cursor = self._codec.read_page(self._send(self._codec.page(cursor)))
            yield from (batch for batch in batches if batch.created >= earliest)
            if not cursor or (self._codec.lists_newest_first and batches[-1].created < earliest):
                return
        raise unusable(self._lm.provider.name, "its list of batches goes round in a circle")
