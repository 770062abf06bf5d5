"""One request to one model: sent once, priced and traced."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from trimtab.client.replies import AsyncReply, Reply
from trimtab.client.route import Binding, Route
from trimtab.client.state import Progress
from trimtab.core import spans
from trimtab.core.errors import ModelError
from trimtab.core.messages import Message
from trimtab.core.request import Deadlines
from trimtab.core.response import Plan, Response
from trimtab.fit import check_overflow, price

if TYPE_CHECKING:
    from trimtab.client.steps import Prepared


class Attempt(Struct, eq=False):
    prepared: Prepared
    route: Route
    binding: Binding
    progress: Progress
    messages: Sequence[Message]
    plan: Plan
    _span: spans.Span | None = None
    _started: float = 0.0

    def __repr__(self) -> str:
        return f"Attempt({self.plan!r})"

    def send(self, timeout: float, parent_span: spans.Span | None = None) -> Response[Any]:
        deadlines = self._begin(timeout, parent_span)
        try:
            return self.succeed(self.binding.endpoint.send(self.plan.content, deadlines))
        except BaseException as error:
            self.fail(error)
            raise

    async def asend(self, timeout: float, parent_span: spans.Span | None = None) -> Response[Any]:
        deadlines = self._begin(timeout, parent_span)
        try:
            return self.succeed(await self.binding.endpoint.asend(self.plan.content, deadlines))
        except BaseException as error:
            self.fail(error)
            raise

    def open(self, timeout: float, parent_span: spans.Span | None = None) -> Reply:
        deadlines = self._begin(timeout, parent_span)
        try:
            return Reply(self, self.binding.endpoint.open(self.plan.content, deadlines))
        except BaseException as error:
            self.fail(error)
            raise

    async def aopen(self, timeout: float, parent_span: spans.Span | None = None) -> AsyncReply:
        deadlines = self._begin(timeout, parent_span)
        try:
            return AsyncReply(self, await self.binding.endpoint.aopen(self.plan.content, deadlines))
        except BaseException as error:
            self.fail(error)
            raise

    def succeed(self, response: Response[Any]) -> Response[Any]:
        response, capabilities = self._priced(response), self.route.target.capabilities
        if capabilities.cuts_prompt:
            check_overflow(response, capabilities, self.messages)
        self._end(response, None)
        return response

    def fail(self, error: BaseException | None) -> None:
        """None stands for a reader who left before the end."""
        if isinstance(error, ModelError):
            if error.partial is not None:
                error.partial = self._priced(error.partial)
            self._end(error.partial, error.kind, error.status)
        else:
            self._end(None, type(error).__name__ if isinstance(error, Exception) else "cancelled")

    def _priced(self, response: Response[Any]) -> Response[Any]:
        cost = response.cost
        if cost is None:
            cost = price(response.usage, self.route.target.capabilities)
        return replace(response, cost=cost, plan=self.plan)

    def _begin(self, timeout: float, parent_span: spans.Span | None) -> Deadlines:
        self._started = monotonic()
        if spans.tracer is not None:
            request = replace(self.binding.request, messages=self.messages)
            self._span = spans.tracer.model(self.plan, request, parent_span)
        limits = self.prepared.deadlines
        # A wait can end just past the deadline, and to some transports no time means no limit.
        seconds = min(timeout, limits.whole_call) if timeout > 0 else 0.001
        return Deadlines(seconds, limits.first_token, limits.idle)

    def _end(self, response: Response[Any] | None, error: str | None, status: int | None = None) -> None:
        if self._span is not None:
            self._span.end(response, error)
        if (trace := self.prepared.options.trace) is not None:
            trace.record(self, monotonic() - self._started, response, error, status)
