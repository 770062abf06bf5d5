"""Trimtab's tracing seam, on the OpenTelemetry API."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from opentelemetry import trace

from trimtab.core import spans
from trimtab.core.request import Request
from trimtab.core.response import Plan, Response, Usage
from trimtab.otel import attributes


class GenAiTracer:
    def __init__(self, provider: trace.TracerProvider | None, content: bool) -> None:
        self._tracer = trace.get_tracer("trimtab", tracer_provider=provider)
        self._content = content

    def model(self, plan: Plan, request: Request, parent: spans.Span | None) -> GenAiSpan:
        values = attributes.of_request(plan, request)
        span = self._start("chat", plan.resolution.model, values, parent, trace.SpanKind.CLIENT)
        if span.wants_content:
            span.inner.set_attributes(attributes.request_content(request))
        return span

    def run(self, agent: str, run_id: str) -> GenAiSpan:
        values = {"gen_ai.agent.name": agent, "gen_ai.conversation.id": run_id}
        return self._start("invoke_agent", agent, values, None)

    def tool(self, name: str, call_id: str, arguments: str, parent: spans.Span | None) -> GenAiSpan:
        values = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id, "gen_ai.tool.type": "function"}
        span = self._start("execute_tool", name, values, parent)
        if span.wants_content:
            span.inner.set_attribute("gen_ai.tool.call.arguments", arguments)
        return span

    def _start(
        self,
        operation: str,
        subject: str,
        values: dict[str, Any],
        parent: spans.Span | None,
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
    ) -> GenAiSpan:
        context = trace.set_span_in_context(parent.inner) if isinstance(parent, GenAiSpan) else None
        values = {"gen_ai.operation.name": operation, **values}
        span = self._tracer.start_span(f"{operation} {subject}", context, kind, values)
        return GenAiSpan(span, self._content and span.is_recording())


class GenAiSpan:
    def __init__(self, inner: trace.Span, wants_content: bool) -> None:
        self.inner = inner
        self.wants_content = wants_content

    def current(self) -> AbstractContextManager[object]:
        # An exception's text may hold secrets.
        return trace.use_span(self.inner, record_exception=False, set_status_on_exception=False)

    def end(self, result: Response[Any] | Usage | str | None = None, error: str | None = None) -> None:
        span = self.inner
        if isinstance(result, Response):
            span.set_attributes(attributes.of_response(result, failed=error is not None))
            if self.wants_content:
                span.set_attributes(attributes.response_content(result, failed=error is not None))
        elif isinstance(result, Usage):
            span.set_attributes(attributes.of_usage(result))
        elif result is not None and self.wants_content:
            span.set_attribute("gen_ai.tool.call.result", result)
        if error is not None:
            span.set_attribute("error.type", error)
            span.set_status(trace.StatusCode.ERROR)
        span.end()
