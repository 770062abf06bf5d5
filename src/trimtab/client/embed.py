"""One `embed` call: its texts are checked, split to the provider's limits, sent in order and priced."""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable, Iterable, Mapping, Set
from decimal import Decimal
from typing import Any, TypeVar

from trimtab.client.call import ClientOptions, jitter
from trimtab.client.exchange import pause
from trimtab.client.retry import RetryState, back_off
from trimtab.client.setup import Target, checked_timeout
from trimtab.core.errors import ConfigurationError
from trimtab.core.messages import Message
from trimtab.core.model_errors import ContextOverflowError, ModelError
from trimtab.core.request import Deadlines, Request
from trimtab.core.response import Plan, Response, Usage, plus
from trimtab.core.text import well_formed
from trimtab.core.vectors import Embeddings, Vectors
from trimtab.fit import resolve_intent
from trimtab.metadata.lookup import CapabilitySource
from trimtab.metadata.pricing import price
from trimtab.providers import service
from trimtab.routing import LMRouter
from trimtab.wire.embeddings import EmbeddingCodec, most_tokens
from trimtab.wire.failures import size_complaint
from trimtab.wire.service import ServiceRequest

T = TypeVar("T")

_LEAST_GEMINI_WINDOW = 2048


class Embedder:
    """Serves one call, sync or async. Unless `awaits`, its coroutines block and never suspend."""

    def __init__(
        self,
        router: LMRouter,
        metadata: CapabilitySource,
        options: ClientOptions,
        model: str,
        dimensions: int | None,
        extra: Mapping[str, Any] | None,
        timeout: float | None,
        awaits: bool,
    ) -> None:
        if isinstance(model, list | tuple):
            raise ConfigurationError("embed takes one model, since two models' vectors cannot be compared.")
        if dimensions is not None and (type(dimensions) is not int or dimensions < 1):
            raise ConfigurationError(f"dimensions must be a whole number above 0, not {dimensions!r}.")
        self._route = route = router.resolve(model)
        self._lm = router.lm_for(route.provider).for_model(route.model)
        row = self._lm.provider
        if row.embeddings is None or row.factory or row.dialect == "messages":
            raise ConfigurationError(
                f"Trimtab has no embeddings from {row.name}. "
                "Use an OpenAI-style server, gemini, mistral or ollama, as in "
                "'openai:text-embedding-3-small'."
            )
        intent = resolve_intent({"extra": extra} if extra else {}, None, row.name, route.model)
        self._target = Target(row.name, route.model, intent, metadata.without_asking(row, route.model))
        style = "gemini" if row.dialect == "gemini" else row.embeddings
        self._codec = EmbeddingCodec(style, row.name, route.model, dimensions, intent.extra or {})
        self._options, self._awaits = options, awaits
        timeout = checked_timeout(timeout)
        self._attempt_seconds = (options.deadlines or Deadlines(timeout or Deadlines().whole_call)).whole_call
        self._request_seconds = timeout or self._attempt_seconds
        self._rows: list[array[float]] = []
        self._usage = Usage(0, 0)
        self._cost: Decimal | None = Decimal(0)

    async def embed(self, given: str | Iterable[str]) -> Embeddings:
        texts = _checked(given)
        try:
            if self._codec.style == "gemini":
                await self._refuse_what_would_be_cut(texts)
            for group in self._codec.groups(texts):
                await self._add(group)
        except ModelError as error:
            error.embedded = self._result()
            if self._rows:
                error.add_note(
                    f"The vectors of the first {len(self._rows):,} texts are in this error's .embedded."
                )
            raise
        return self._result()

    def _result(self) -> Embeddings:
        return Embeddings(Vectors(self._rows), self._usage, self._cost)

    async def _refuse_what_would_be_cut(self, texts: list[str]) -> None:
        window = self._target.capabilities.context_window or _LEAST_GEMINI_WINDOW
        for index, text in enumerate(texts):
            if most_tokens(text) > window:
                tokens = await self._send(self._codec.encode_count(text), self._codec.decode_count)
                if tokens > window:
                    raise self._too_long(
                        index, text, f"It has {tokens:,} tokens, and the limit is {window:,}"
                    )

    async def _add(self, texts: list[str]) -> None:
        """Embed these texts. A refusal of their size is free, so they are halved until it is one text's."""
        try:
            await self._send(self._codec.encode(texts), lambda body: self._take(body, len(texts)))
            return
        except ModelError as error:
            if (complaint := size_complaint(error)) is None:
                raise
            if len(texts) == 1:
                raise self._too_long(len(self._rows), texts[0], complaint, error) from None
        await self._add(texts[: len(texts) // 2])
        await self._add(texts[len(texts) // 2 :])

    def _take(self, body: bytes, count: int) -> Response[Any]:
        """Keep a reply's vectors. What it used is returned in the form that the trace takes."""
        rows, tokens, reported = self._codec.decode(body, count)
        usage = Usage(tokens, 0)
        is_reported = reported is not None and self._lm.provider.quirks.reports_cost
        cost = reported if is_reported else price(usage, self._target.capabilities)
        self._usage, self._cost = self._usage + usage, plus(self._cost, cost)
        width = self._codec.dimensions or len((self._rows or rows)[0])
        if other := next((len(row) for row in rows if len(row) != width), None):
            advice = (
                "Leave out dimensions, which it ignores" if self._codec.dimensions else "Check the server"
            )
            raise ModelError(
                f"{self._target.name} gave a vector of {other:,} numbers, and not of {width:,}. {advice}.",
                kind="invalid_reply",
                delivery="completed",
                provider=self._target.provider,
            )
        self._rows += rows
        return Response(Message("assistant", ()), "stop", usage, cost=cost)

    async def _send(self, request: ServiceRequest, read: Callable[[bytes], T]) -> T:
        """One request with its retries. Each request has a budget and a time limit of its own."""
        retry, deadline = RetryState(), time.monotonic() + self._request_seconds
        while True:
            began = time.monotonic()
            seconds = max(min(deadline - began, self._attempt_seconds), 0.001)
            try:
                result = read(await service.send(self._lm, request, seconds, self._awaits))
            except ModelError as error:
                self._trace(request, began, None, error)
                step = back_off(error, retry, self._options.patience, jitter())
                # llama.cpp reports a text that is too long as a fault of its own, which would be retried.
                if isinstance(step, ModelError) or size_complaint(error):
                    raise
                if time.monotonic() + step.delay >= deadline:
                    raise
            else:
                self._trace(request, began, result if isinstance(result, Response) else None, None)
                return result
            retry = step.retry
            await pause(step.delay) if self._awaits else time.sleep(step.delay)

    def _trace(
        self, request: ServiceRequest, began: float, response: Response[Any] | None, error: ModelError | None
    ) -> None:
        if (trace := self._options.trace) is not None:
            plan = Plan(self._route, service.url_of(request, self._lm.base_url), request.body)
            sent = Request(self._target.model, extra=self._target.intent.extra)
            kind, status = (error.kind, error.status) if error else (None, None)
            trace.record(self._target, sent, plan, time.monotonic() - began, response, kind, status)

    def _too_long(self, index: int, text: str, why: str, refusal: ModelError | None = None) -> ModelError:
        error = ContextOverflowError(
            f"The text at index {index} ({len(text):,} characters, from {text[:30]!r}) is too long for "
            f"{self._target.name}. Split it into shorter texts. {why}.",
            kind="rejected",
            delivery="completed" if refusal else "not_sent",
            status=refusal.status if refusal else None,
            provider=self._target.provider,
            provider_code=refusal.provider_code if refusal else None,
        )
        error.index = index
        return error


def _checked(texts: str | Iterable[str]) -> list[str]:
    if isinstance(texts, str):
        texts = [texts]
    # A mapping or a table would give its keys or its columns' names, and a set has no order.
    if (
        isinstance(texts, Mapping | Set | bytes)
        or hasattr(texts, "columns")
        or not isinstance(texts, Iterable)
    ):
        raise ConfigurationError(f"texts must be a list of strings, not a {type(texts).__name__}.")
    checked = []
    for index, text in enumerate(texts):
        if not isinstance(text, str) or not text:
            what = "empty" if isinstance(text, str) else f"a {type(text).__name__}"
            raise ConfigurationError(
                f"The text at index {index} is {what}. Leave it out, or give it some text."
            )
        checked.append(well_formed(text))
    return checked
