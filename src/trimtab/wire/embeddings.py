"""Embedding requests and replies, for OpenAI-style servers, Mistral, Ollama and Gemini."""

import sys
from array import array
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct

from trimtab.wire.encoding import dump
from trimtab.wire.failures import classify
from trimtab.wire.gemini import model_path
from trimtab.wire.replay import present
from trimtab.wire.service import ServiceRequest, read_as, unusable

Style = Literal["openai", "mistral", "ollama", "gemini"]

_LIMITS: dict[Style, tuple[int, int]] = {
    "openai": (2048, 300_000),
    "mistral": (128, 16_384),
    "ollama": (256, 100_000),  # It has no limit. This much takes a slow machine well under the deadline.
    "gemini": (100, 1_000_000),
}
"""The most texts, and the most tokens, in one request."""


def most_tokens(text: str) -> int:
    """A bound that needs no tokenizer: a token is at least a byte, and a model may add one at each end."""
    return (len(text) if text.isascii() else len(text.encode())) + 2


class _Vector(Struct, gc=False):
    embedding: bytes | list[float]
    index: int | None = None


class _Values(Struct, gc=False):
    values: list[float]


class _EmbeddingCounts(Struct):
    prompt_tokens: int | None = None
    total_tokens: int | None = None
    promptTokenCount: int | None = None
    cost: Decimal | None = None


class _EmbeddingReply(Struct):
    """The fields of all four styles, which do not clash."""

    data: list[_Vector] = []
    embeddings: list[list[float] | _Values] = []
    usage: _EmbeddingCounts | None = None
    usageMetadata: _EmbeddingCounts | None = None
    prompt_eval_count: int | None = None
    error: Any = None


class _TokenCount(Struct):
    totalTokens: int


class EmbeddingCodec(Struct, frozen=True):
    """Writes the requests of one `embed` call, and reads their replies."""

    style: Style
    provider: str
    model: str
    dimensions: int | None
    extra: Mapping[str, Any]

    def groups(self, texts: Sequence[str]) -> Iterator[list[str]]:
        """The texts in order, as many to a request as fit. One that is over the limit goes alone."""
        count, tokens = _LIMITS[self.style]
        group: list[str] = []
        used = 0
        for text in texts:
            needed = most_tokens(text)
            if group and (len(group) == count or used + needed > tokens):
                yield group
                group, used = [], 0
            group.append(text)
            used += needed
        if group:
            yield group

    def encode(self, texts: Sequence[str]) -> ServiceRequest:
        if self.style == "gemini":
            path = model_path(self.model)
            each = {**present({"outputDimensionality": self.dimensions}), **self.extra, "model": path[1:]}
            requests = [{**each, "content": {"parts": [{"text": text}]}} for text in texts]
            return ServiceRequest("POST", f"{path}:batchEmbedContents", dump({"requests": requests}))
        fields: dict[str, Any]
        if self.style == "mistral":
            fields = {"output_dimension": self.dimensions}
        elif self.style == "ollama":  # Its OpenAI-style endpoint always cuts a long text, without a word.
            fields = {"dimensions": self.dimensions, "truncate": False}
        else:
            fields = {"dimensions": self.dimensions, "encoding_format": "base64"}
        body = dump(present({**fields, **self.extra, "model": self.model, "input": texts}))
        is_ollama = self.style == "ollama"
        return ServiceRequest("POST", "/api/embed" if is_ollama else "/embeddings", body, (), is_ollama)

    def decode(self, body: bytes, count: int) -> "tuple[list[array[float]], int | None, Decimal | None]":
        """One vector for each of `count` texts, in order; then the tokens and the cost, if they are given."""
        reply = read_as(_EmbeddingReply, body, self.provider)
        if reply.error:
            raise classify(200, {}, body, provider=self.provider)
        placed = {at if one.index is None else one.index: one.embedding for at, one in enumerate(reply.data)}
        placed |= enumerate(each if isinstance(each, list) else each.values for each in reply.embeddings)
        if placed.keys() != set(range(count)) or len(reply.data) > count:
            raise unusable(self.provider, f"it does not hold one vector for each of the {count:,} texts")
        counts = reply.usage or reply.usageMetadata or _EmbeddingCounts()
        # Servers that do not count write zero, which would pass for a free call.
        tokens = (
            counts.prompt_tokens or counts.total_tokens or counts.promptTokenCount or reply.prompt_eval_count
        )
        return [self._row(placed[at]) for at in range(count)], tokens or None, counts.cost

    def _row(self, sent: bytes | list[float]) -> "array[float]":
        """Each number keeps the precision that it came in."""
        if not sent or (isinstance(sent, bytes) and len(sent) % 4):
            raise unusable(self.provider, "a vector is empty or cut short")
        if isinstance(sent, list):
            return array("d", sent)
        row = array("f", sent)
        if sys.byteorder == "big":
            row.byteswap()
        return row

    def encode_count(self, text: str) -> ServiceRequest:
        """Gemini only: it cuts a long text without a word, so one that may be too long is counted first."""
        body = dump({"contents": [{"role": "user", "parts": [{"text": text}]}]})
        return ServiceRequest("POST", f"{model_path(self.model)}:countTokens", body)

    def decode_count(self, body: bytes) -> int:
        return read_as(_TokenCount, body, self.provider).totalTokens
