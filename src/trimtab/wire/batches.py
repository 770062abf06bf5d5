"""The batch APIs of OpenAI, Anthropic and Gemini: their requests, and what their replies mean."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import datetime
from hashlib import sha256
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import quote

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from trimtab.core.model_errors import ModelError
from trimtab.core.response import BATCH, Response
from trimtab.wire.encoding import Codec, dump
from trimtab.wire.failures import classify
from trimtab.wire.service import ServiceRequest, read_as, unusable

BatchItem = tuple[str, bytes]
"""An item's id, and the body of its request."""
ItemResult = bytes | ModelError | Literal["expired"]
"""A whole reply's body, a failure, or `expired` for an item that never ran, as its batch timed out or was
cancelled."""

_Id = Annotated[str, Meta(min_length=1)]
_NULL = Raw(b"null")
_STOPPED = ("failed", "expired", "cancelled")


class BatchInfo(Struct, frozen=True):
    """What a provider says of one batch."""

    id: str
    created: float
    ended: bool
    label: str | None = None
    count: int | None = None
    downloads: Sequence[ServiceRequest] = ()
    """Where the lines of its results are."""
    lines: Sequence[Raw] = ()
    """The results that came with this reply."""
    rest: ModelError | Literal["expired"] | None = None
    """What became of the items that have no line. None if each should have one."""


class BatchCodec(ABC):
    """One provider's batch API, for requests like the one that `codec` was made for."""

    limits: ClassVar[tuple[int, int]]
    """The most items and bytes in a batch."""
    root = "/batches"
    paging: ClassVar[tuple[str, str]]
    """The query for a full page of batches, and the name of its cursor."""
    cancel_suffix = "/cancel"
    lists_newest_first = True
    has_labels = True
    halves_cached_input = True

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.provider = codec.provider

    def upload(self, items: Sequence[BatchItem]) -> ServiceRequest | None:
        """What must be sent before `create`. It costs nothing, and starts nothing."""
        return None

    @abstractmethod
    def create(self, label: str, items: Sequence[BatchItem], uploaded: bytes) -> ServiceRequest: ...

    @abstractmethod
    def read_batch(self, body: bytes | Raw) -> BatchInfo: ...

    @abstractmethod
    def read_line(self, line: bytes | Raw) -> tuple[str, ItemResult]: ...

    def get(self, batch: str) -> ServiceRequest:
        return self._request(self._path(batch))

    def cancel(self, batch: str) -> ServiceRequest:
        return self._request(self._path(batch) + self.cancel_suffix, {})

    def page(self, cursor: str) -> ServiceRequest:
        """One page of the account's batches. The first has an empty cursor."""
        size, name = self.paging
        return self._request(f"{self.root}?{size}" + (cursor and f"&{name}={quote(cursor, '')}"))

    def read_page(self, body: bytes) -> tuple[list[BatchInfo], str]:
        """The batches, and the next page's cursor, which is empty at the end."""
        page = read_as(_BatchPage, body, self.provider)
        batches = [self.read_batch(each) for each in page.data]
        return batches, batches[-1].id if page.has_more and batches else ""

    def is_labelled(self, line: bytes | Raw, label: str) -> bool:
        """Where batches have no label: whether this line of results is from the batch with that label."""
        return False

    def decode(self, body: bytes) -> Response[Any]:
        """An item's reply, marked so that it is priced as part of a batch. Most replies do not say so."""
        try:
            return self._marked(self.codec.decode(body))
        except ModelError as error:
            error.partial = error.partial and self._marked(error.partial)
            raise

    def _marked(self, response: Response[Any]) -> Response[Any]:
        usage = response.usage
        is_unpriced = usage.cached_input_tokens and not self.halves_cached_input
        rate = "cached input" if is_unpriced else usage.special_rate or BATCH
        rate = rate if rate.startswith(BATCH) else f"{BATCH}, {rate}"
        return replace(response, usage=replace(usage, special_rate=rate))

    def _path(self, batch: str) -> str:
        return f"{self.root}/{quote(batch.removeprefix('batches/'), '')}"  # Gemini's ids start so.

    def _request(self, path: str, body: object = None) -> ServiceRequest:
        if body is None:
            return ServiceRequest("GET", path, b"", self.codec.headers)
        return ServiceRequest("POST", path, dump(body), self.codec.headers)

    def _failure(self, error: object, status: int = 200) -> ModelError:
        return classify(status, {}, msgspec.json.encode(error), provider=self.provider)

    def _rest(self, state: str, error: object) -> ModelError | Literal["expired"] | None:
        """See `BatchInfo.rest`."""
        if state == "failed":
            return self._failure(error or {"message": "The batch failed"})
        return "expired" if state in _STOPPED else None


def sendable(body: bytes) -> bytes:
    """A body as a batch takes it: on one line, and without the `stream` that a large output cap adds."""
    if b'"stream"' in body:
        fields = msgspec.json.decode(body, type=dict[str, Raw])
        body = dump({key: value for key, value in fields.items() if key not in ("stream", "stream_options")})
    # JSON has these two only between values, as in a tool call's arguments that a model laid out.
    return body.replace(b"\n", b" ").replace(b"\r", b" ")


class _BatchPage(Struct):
    data: list[Raw]
    has_more: bool


# OpenAI


class _OpenAIFile(Struct):
    id: _Id


class _OpenAIErrors(Struct):
    data: list[Any] | None = None


class _OpenAIBatch(Struct):
    id: _Id
    status: str
    created_at: float
    metadata: dict[str, Any] | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: _OpenAIErrors | None = None


class _OpenAIAnswer(Struct):
    status_code: int
    body: Raw = _NULL


class _OpenAILine(Struct):
    custom_id: str
    response: _OpenAIAnswer | None = None
    error: dict[str, Any] | None = None


class OpenAIBatchCodec(BatchCodec):
    limits = 50_000, 200_000_000
    paging = "limit=100", "after"

    def upload(self, items: Sequence[BatchItem]) -> ServiceRequest:
        url = f"/v1{self.codec.path}"
        lines = [
            dump({"custom_id": id, "method": "POST", "url": url, "body": Raw(sendable(b))}) for id, b in items
        ]
        # A boundary follows a carriage return, and the lines have none, so a fixed one is safe.
        head = (
            b'--trimtab\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
            b'--trimtab\r\nContent-Disposition: form-data; name="file"; filename="batch.jsonl"\r\n'
            b"Content-Type: application/jsonl\r\n\r"
        )
        body = b"\n".join([head, *lines, b"\r\n--trimtab--\r\n"])
        content_type = "content-type", "multipart/form-data; boundary=trimtab"
        return ServiceRequest("POST", "/files", body, (content_type,))

    def create(self, label: str, items: Sequence[BatchItem], uploaded: bytes) -> ServiceRequest:
        body = {
            "input_file_id": read_as(_OpenAIFile, uploaded, self.provider).id,
            "endpoint": f"/v1{self.codec.path}",
            "completion_window": "24h",
            "metadata": {"trimtab": label},
        }
        return self._request(self.root, body)

    def read_batch(self, body: bytes | Raw) -> BatchInfo:
        batch = read_as(_OpenAIBatch, body, self.provider)
        files = [quote(id, "") for id in (batch.output_file_id, batch.error_file_id) if id]
        return BatchInfo(
            batch.id,
            batch.created_at,
            ended=batch.status in ("completed", *_STOPPED),
            label=(batch.metadata or {}).get("trimtab"),
            downloads=[self._request(f"/files/{id}/content") for id in files],
            rest=self._rest(batch.status, batch.errors and batch.errors.data and batch.errors.data[0]),
        )

    def read_line(self, line: bytes | Raw) -> tuple[str, ItemResult]:
        item = read_as(_OpenAILine, line, self.provider)
        if item.error and item.error.get("code") in ("batch_expired", "batch_cancelled"):
            return item.custom_id, "expired"
        if item.error or item.response is None:
            return item.custom_id, self._failure(item.error)
        status, body = item.response.status_code, item.response.body
        return item.custom_id, bytes(body) if status < 300 else self._failure(body, status)


# Anthropic


class _AnthropicBatch(Struct):
    id: _Id
    processing_status: str
    created_at: datetime
    request_counts: dict[str, int]


class _AnthropicResult(Struct):
    type: str
    message: Raw = _NULL
    error: Raw = _NULL


class _AnthropicLine(Struct):
    custom_id: str
    result: _AnthropicResult


class AnthropicBatchCodec(BatchCodec):
    """A batch has no label here, so each item's id begins with a digest of the label."""

    limits = 100_000, 256_000_000
    root = "/messages/batches"
    paging = "limit=1000", "after_id"
    has_labels = False

    def create(self, label: str, items: Sequence[BatchItem], uploaded: bytes) -> ServiceRequest:
        tag = _tag(label)
        requests = [{"custom_id": tag + id, "params": Raw(sendable(body))} for id, body in items]
        return self._request(self.root, {"requests": requests})

    def read_batch(self, body: bytes | Raw) -> BatchInfo:
        batch = read_as(_AnthropicBatch, body, self.provider)
        # Its own `results_url` is not used, as that would send the key past a gateway.
        results = self._request(f"{self._path(batch.id)}/results")
        ended, count = batch.processing_status == "ended", sum(batch.request_counts.values())
        return BatchInfo(batch.id, batch.created_at.timestamp(), ended, count=count, downloads=[results])

    def read_line(self, line: bytes | Raw) -> tuple[str, ItemResult]:
        item = read_as(_AnthropicLine, line, self.provider)
        id, result = item.custom_id.split("_", 1)[-1], item.result
        if result.type in ("expired", "canceled"):
            return id, "expired"
        return id, bytes(result.message) if result.type == "succeeded" else self._failure(result.error)

    def is_labelled(self, line: bytes | Raw, label: str) -> bool:
        return read_as(_AnthropicLine, line, self.provider).custom_id.startswith(_tag(label))


def _tag(label: str) -> str:
    return sha256(label.encode()).hexdigest()[:15] + "_"


# Gemini


class _GeminiLines(Struct):
    inlinedResponses: list[Raw] = []


class _GeminiOutput(Struct):
    inlinedResponses: _GeminiLines | None = None
    responsesFile: str | None = None


class _GeminiBatch(Struct):
    createTime: datetime
    state: str = ""
    displayName: str | None = None
    output: _GeminiOutput | None = None


class _GeminiOperation(Struct):
    name: _Id
    metadata: _GeminiBatch
    response: _GeminiOutput | None = None
    error: Any = None


class _GeminiPage(Struct, forbid_unknown_fields=True):
    """An empty page is `{}`. Unknown fields are refused, so that no other object reads as "no batches"."""

    operations: list[Raw] = []
    nextPageToken: str = ""
    unreachable: tuple[()] = ()


class _GeminiLine(Struct):
    key: str = ""
    metadata: dict[str, Any] = {}
    response: Raw = _NULL
    error: dict[str, Any] | None = None


# An item's error has only the number of a gRPC status. These are the HTTP statuses of those that may pass.
_GRPC_STATUS = {4: 504, 8: 429, 10: 409, 13: 500, 14: 503}


class GeminiBatchCodec(BatchCodec):
    # Requests go inline. Their results then come back in one piece, so a batch is kept to a size for memory.
    limits = 5_000, 20_000_000
    paging = "pageSize=100", "pageToken"
    cancel_suffix = ":cancel"
    lists_newest_first = False
    halves_cached_input = False  # It does for some models, and not for others.

    def create(self, label: str, items: Sequence[BatchItem], uploaded: bytes) -> ServiceRequest:
        requests = [{"request": Raw(body), "metadata": {"key": id}} for id, body in items]
        batch = {"displayName": label, "inputConfig": {"requests": {"requests": requests}}}
        path = self.codec.path.rpartition(":")[0] + ":batchGenerateContent"
        return self._request(path, {"batch": batch})

    def read_page(self, body: bytes) -> tuple[list[BatchInfo], str]:
        page = read_as(_GeminiPage, body, self.provider)
        return [self.read_batch(each) for each in page.operations], page.nextPageToken

    def read_batch(self, body: bytes | Raw) -> BatchInfo:
        operation = read_as(_GeminiOperation, body, self.provider)
        batch, state = operation.metadata, operation.metadata.state.rpartition("_")[2].lower()
        output = batch.output or operation.response or _GeminiOutput()
        path = output.responsesFile and f"/download/v1beta/{quote(output.responsesFile)}:download?alt=media"
        return BatchInfo(
            operation.name,
            batch.createTime.timestamp(),
            # It may say that it succeeded a little before it shows its output.
            ended=state in _STOPPED or (state == "succeeded" and output != _GeminiOutput()),
            label=batch.displayName,
            downloads=[ServiceRequest("GET", path, unversioned=True)] if path else (),
            lines=output.inlinedResponses.inlinedResponses if output.inlinedResponses else (),
            rest=self._rest(state, operation.error),
        )

    def read_line(self, line: bytes | Raw) -> tuple[str, ItemResult]:
        item = read_as(_GeminiLine, line, self.provider)
        if not (id := item.key or item.metadata.get("key")) or not isinstance(id, str):
            raise unusable(self.provider, "a result does not say which item it is for")
        if item.error is None:
            return id, bytes(item.response)
        code = item.error.get("code")
        status = _GRPC_STATUS.get(code, 400) if isinstance(code, int) and code < 100 else 200
        return id, "expired" if code == 1 else self._failure(item.error, status)  # 1 is "cancelled".


BATCH_CODECS: dict[str, type[BatchCodec]] = {
    "chat": OpenAIBatchCodec,
    "responses": OpenAIBatchCodec,
    "messages": AnthropicBatchCodec,
    "gemini": GeminiBatchCodec,
}
