"""A prepared model call, and one attempt at it. `Client` and `Agent` both send through these."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from trimtab.client.answers import FormingAnswer, Verdict, interpret
from trimtab.client.retry import (
    Again,
    Patience,
    RetryState,
    after_failure,
    after_reply,
    next_model,
    start_afresh,
)
from trimtab.client.setup import Setup, Target
from trimtab.core import spans
from trimtab.core.events import StreamEvent
from trimtab.core.lm import Endpoint
from trimtab.core.messages import Message, Origin, are_plain, lift_system
from trimtab.core.model_errors import ContextOverflowError, ModelError
from trimtab.core.process import warn
from trimtab.core.request import Deadlines, HiddenHeaders
from trimtab.core.response import Adjustment, Plan, Response
from trimtab.core.routes import Resolution
from trimtab.fit import Fallback, Fitted, check_overflow, fit, is_deviation
from trimtab.metadata.pricing import price
from trimtab.providers.key import scrub_headers
from trimtab.wire import default_deadlines

if TYPE_CHECKING:
    from trimtab.client.trace import TraceFiles
    from trimtab.providers.lm import ProviderLM
    from trimtab.schema.values import TypeCodec

K = TypeVar("K")
V = TypeVar("V")

_FITS_KEPT = 32
_WARNINGS_KEPT = 10_000


def remember(cache: dict[K, V], key: K, value: V, limit: int) -> V:
    """Add to a bounded cache. It takes no lock, so neither a thread nor a fork can leave it stuck."""
    # Starting afresh costs one rebuild of each hot entry per `limit` misses, and nothing on a hit.
    if len(cache) >= limit:
        cache.clear()
    return cache.setdefault(key, value)


def jitter() -> float:
    """A random number from 0 to 1, to spread retries."""
    # `random` would give equally seeded workers equal delays, and disturb the program's own sequence.
    return int.from_bytes(os.urandom(2)) / 0xFFFF


class ClientOptions(Struct, frozen=True):
    """What a client applies to all of its calls."""

    strict: bool
    patience: Patience
    has_own_retries: bool
    deadlines: Deadlines | None
    trace: TraceFiles | None
    warned: dict[Hashable, object] | None = {}
    """The adjustments that have been logged. None logs none."""


class Body(Struct, frozen=True):
    """A conversation in the form that one model is sent."""

    given: Sequence[Message]
    messages: Sequence[Message]
    """The same, fitted to the model."""
    adjustments: tuple[Adjustment, ...]
    content: bytes


class Binding(Struct, frozen=True, eq=False):
    """All of a request but its messages, worked out for one target."""

    fitted: Fitted
    endpoint: Endpoint
    deadlines: Deadlines
    """The default ones."""
    origin: Origin
    """What the model's own replies have as their origin, when they hold no provider data."""

    def body(self, given: Sequence[Message], last: Body | None) -> Body:
        """Fit and encode these messages. If they only add a turn to `last`, only that turn is worked on."""
        fitted, extend = self.fitted, self.endpoint.extend
        if last and extend and (turn := given[len(last.given) :]):
            if given[: len(last.given)] == last.given and fitted.takes_as_it_is(turn):
                messages = given if last.messages is last.given else [*last.messages, *turn]
                return Body(given, messages, last.adjustments, extend(turn, last.content))
        needs_nothing = not fitted.capabilities.cuts_prompt and are_plain(given, self.origin)
        messages, adjustments = (given, ()) if needs_nothing else fitted.fit_messages(given)
        return Body(given, messages, adjustments, self.endpoint.encode(messages))


class ModelCall(Struct, frozen=True, eq=False):
    """A `Setup` that is ready to send: it builds each attempt, and says what follows one.

    It holds no call's state, so it is safe to share, and cheaper the more it is used.
    """

    options: ClientOptions
    setup: Setup
    routes: tuple[tuple[ProviderLM, Resolution], ...]
    """For each target, what sends to it and how its name was resolved."""
    answer: TypeCodec | None
    # Fitting is the costly half, so it is cached apart from a system prompt that may change on each call.
    _fits: dict[Hashable, Fitted]
    _endpoints: dict[Hashable, Binding]
    timeout: float | None = None
    """The caller's limit in seconds, over all attempts."""
    headers: HiddenHeaders | None = None
    """They are no part of the set-up, so that no run's log or trace can hold them."""

    def given(self, system: str | None, timeout: float | None, headers: HiddenHeaders | None) -> ModelCall:
        """The same call, with its caches, under these settings."""
        # An endpoint holds its headers, so calls with other headers must not share it.
        endpoints = self._endpoints if headers is self.headers else {}
        setup = replace(self.setup, system=system)
        return replace(self, setup=setup, timeout=timeout, headers=headers, _endpoints=endpoints)

    def attempt(
        self,
        messages: Sequence[Message],
        retry: RetryState,
        *,
        stream: bool = False,
        unforced: bool = False,
        last: Attempt | None = None,
    ) -> Attempt:
        """Build the next request, with no I/O. `unforced` leaves out a `tool_choice` that forces a call.

        With the `last` attempt of a growing conversation, the work does not grow with it.
        """
        targets = self.setup.targets
        if retry.target >= len(targets):  # A run was resumed with a shorter list of models.
            retry = retry.next_turn()
        target = targets[retry.target]
        fallback = retry.fallback_for(target) if retry.stalled or retry.stale_reasoning else retry.fallback
        system, turns = self.setup.system, messages
        if messages and messages[0].role == "system":
            system, turns = lift_system(system, messages)
        key = (retry.target, fallback, unforced, stream, system)
        bound = self._endpoints.get(key) or remember(self._endpoints, key, self._bind(*key), _FITS_KEPT)
        fitted, endpoint = bound.fitted, bound.endpoint
        try:
            body = bound.body(turns, last.body if last and last.endpoint is endpoint else None)
        except ContextOverflowError as error:
            if (moved := next_model(error, retry, targets)) is None:
                raise
            return self.attempt(messages, moved, stream=stream, unforced=unforced)
        adjustments = fitted.adjustments + body.adjustments
        if adjustments or retry.adjustments:
            self._refuse_if_strict(target, adjustments)
            adjustments = retry.adjustments + adjustments
            self._warn_once(target, adjustments)
        plan = Plan(self.routes[retry.target][1], endpoint.url, body.content, adjustments)
        # The default limits never cut a caller's timeout short.
        deadlines = self.options.deadlines or (Deadlines(self.timeout) if self.timeout else bound.deadlines)
        return Attempt(self, target, fitted, endpoint, retry, body, plan, stream, deadlines)

    def judge(
        self, attempt: Attempt, patience: Patience, *, remaining: float, shown: bool = False
    ) -> Again | Verdict | ModelError:
        """Say what follows an attempt that has its result. An `Again` after a reply discards that reply.

        `shown` means that some of the reply has reached a reader who cannot be told to forget it.
        """
        result, fitted, retry, strict = attempt.result, attempt.fitted, attempt.retry, self.options.strict
        assert result is not None
        if isinstance(result, ModelError):
            step = after_failure(result, retry, fitted, self.setup.targets, patience, strict, jitter())
            if shown or (isinstance(step, Again) and step.delay >= remaining):
                step = result
            is_given_up = step is result and result.retryable
            return start_afresh(result, retry, jitter()) if is_given_up and patience.is_endless else step
        verdict = interpret(result, fitted, self.answer)
        may_refit = remaining > 0 and not shown and not strict
        return after_reply(result, verdict, retry, fitted, attempt.target, patience, may_refit)

    def _bind(
        self, index: int, fallback: Fallback, unforced: bool, stream: bool, system: str | None
    ) -> Binding:
        target, lm = self.setup.targets[index], self.routes[index][0]
        if (fitted := self._fits.get(key := (index, fallback, unforced))) is None:
            forces = target.intent.forces_tool
            fitted = fit(
                replace(target.intent, tool_choice=None) if unforced and forces else target.intent,
                target.capabilities,
                lm.provider,
                target.model,
                tools=self.setup.tools,
                answer_schema=self.setup.answer_schema,
                fallback=fallback,
            )
            remember(self._fits, key, fitted, _FITS_KEPT)
        request = replace(fitted.with_system(system), headers=self.headers)
        return Binding(
            replace(fitted, request=request),
            lm.bind(request, stream=stream),
            default_deadlines(lm.provider.dialect, request),
            Origin(fitted.row.name, request.model, fitted.row.dialect),
        )

    def _refuse_if_strict(self, target: Target, adjustments: Sequence[Adjustment]) -> None:
        if self.options.strict and (changes := "; ".join([str(a) for a in adjustments if is_deviation(a)])):
            raise ModelError(
                f"{target.name} cannot take this request as it is, and the client is strict. {changes}. "
                "Change the request, or leave out strict=True to have it adjusted.",
                kind="invalid_request",
                provider=target.provider,
            )

    def _warn_once(self, target: Target, adjustments: Sequence[Adjustment]) -> None:
        operation, warned = target.intent.operation, self.options.warned
        if warned is None:
            return
        for adjustment in adjustments:
            key, mark = (operation, target.provider, target.model, adjustment.field), object()
            # Of the threads that race here, only the one whose mark is kept speaks.
            if key not in warned and remember(warned, key, mark, _WARNINGS_KEPT) is mark:
                warn("%s%s: %s", target.name, f" ({operation})" if operation else "", adjustment)


class Attempt(Struct, eq=False):
    """One request to one model: sent once, priced and traced.

    Call `begin`, then `read` until it gives None, and `close` if you leave sooner. The same steps serve whole
    and streamed replies, and sync and async callers.
    """

    call: ModelCall
    target: Target
    fitted: Fitted
    endpoint: Endpoint
    retry: RetryState
    body: Body
    plan: Plan
    stream: bool
    deadlines: Deadlines
    result: Response[Any] | ModelError | None = None
    turn: tuple[str, int] | None = None
    """The run and the turn that it is for."""
    _awaits: bool = False
    _reply: Any = None
    """A `Reply`, or if `_awaits` an `AsyncReply`."""
    _answer: FormingAnswer | None = None
    _span: spans.Span | None = None
    _began: float = 0.0
    _over: bool = False

    def __repr__(self) -> str:
        return f"Attempt({self.plan!r})"

    @property
    def call_seconds(self) -> float:
        """The limit over all of the call's attempts.

        By default, a model that hangs leaves time for the next.
        """
        return self.call.timeout or self.deadlines.whole_call * len(self.call.routes)

    def begin(self, timeout: float, awaits: bool, parent_span: spans.Span | None = None) -> None:
        """Start the clock. Unless `awaits`, `read` and `close` block and never suspend."""
        # A wait can end just past the deadline, and some transports take a timeout of 0 as no limit.
        if timeout <= self.deadlines.whole_call:
            self.deadlines = replace(self.deadlines, whole_call=max(timeout, 0.001))
        self._awaits, self._began = awaits, monotonic()
        if spans.tracer is not None:
            request = replace(self.fitted.request, messages=self.body.messages)
            self._span = spans.tracer.model(self.plan, request, parent_span)

    async def read(self) -> Sequence[StreamEvent] | None:
        """Wait for more events, of which there may be none to show. None once `result` is set."""
        if self._over:
            return None
        try:
            if (reply := self._reply) is not None:
                deltas = await reply.read() if self._awaits else reply.read()
                return deltas if deltas is not None and self._answer is None else self._take(deltas)
            endpoint, request = self.endpoint, (self.plan.content, self.deadlines)
            if self.stream:
                if self.call.answer is not None or self.fitted.request.output is not None:
                    self._answer = FormingAnswer(self.fitted, self.call.answer)
                self._reply = await endpoint.aopen(*request) if self._awaits else endpoint.open(*request)
                return ()
            self.finish(await endpoint.asend(*request) if self._awaits else endpoint.send(*request))
        except ModelError as error:
            self.fail(error)
        except BaseException as error:
            self._end(None, type(error).__name__ if isinstance(error, Exception) else "cancelled")
            raise
        finally:
            if self._over and self._reply is not None:
                await self.close()
        return None

    async def close(self) -> None:
        """Hang up, if the reply is still coming."""
        self._end(None, "cancelled")
        if (reply := self._reply) is not None:
            await reply.close() if self._awaits else reply.close()

    def finish(self, response: Response[Any]) -> Response[Any]:
        """Take the whole reply, however it came."""
        response = self._priced(response)
        if self.fitted.capabilities.cuts_prompt:
            check_overflow(response, self.fitted.capabilities, self.body.messages)
        self.result = response
        self._end(response, None)
        return response

    def fail(self, error: ModelError) -> None:
        """Take a failure, however it came."""
        scrub_headers(error, self.call.headers)
        if error.partial is not None:
            error.partial = self._priced(error.partial)
        self.result = error
        self._end(error.partial, error.kind, error.status)

    def _take(self, deltas: Sequence[StreamEvent] | None) -> Sequence[StreamEvent] | None:
        """The events to show for a typed answer's deltas, or for the end of any stream."""
        answer = self._answer
        if deltas is None:
            response = self.finish(self._reply.response)
            return None if answer is None else answer.finish(response)
        assert answer is not None
        events = answer.feed(deltas)
        if answer.stalled:
            self.finish(answer.cut_response())
        return events

    def _priced(self, response: Response[Any]) -> Response[Any]:
        if (cost := response.cost) is None:
            cost = price(response.usage, self.target.capabilities, None, self.fitted.row.quirks.search_fee)
        return replace(response, cost=cost, plan=self.plan)

    def _end(self, response: Response[Any] | None, error: str | None, status: int | None = None) -> None:
        """Close the span and write the trace. Only the first ending counts."""
        if self._over:
            return
        self._over = True
        if self._span is not None:
            self._span.end(response, error)
        if (trace := self.call.options.trace) is not None:
            seconds = monotonic() - self._began
            trace.record(
                self.target, self.fitted.request, self.plan, seconds, response, error, status, self.turn
            )
