"""Trimtab's tracing seam on the OpenTelemetry API, with the attribute names of the GenAI conventions."""

from contextlib import AbstractContextManager
from typing import Any, SupportsFloat
from urllib.parse import urlsplit

from opentelemetry import trace

from trimtab.core import spans
from trimtab.core.messages import Attachment, Message, Part, Reasoning, Text, ToolCall
from trimtab.core.request import Request
from trimtab.core.response import Plan, Response, Usage
from trimtab.schema.jsontext import dump

_PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "openai-chat": "openai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}
_FINISH_REASONS = {"tool_calls": "tool_call", "refusal": "content_filter"}


class GenAiSpan:
    def __init__(self, inner: trace.Span, content: bool) -> None:
        self.inner = inner
        self.wants_content = content and inner.is_recording()

    def current(self) -> AbstractContextManager[object]:
        # An exception's text may hold secrets.
        return trace.use_span(self.inner, record_exception=False, set_status_on_exception=False)

    def end(self, result: Response[Any] | Usage | str | None = None, error: str | None = None) -> None:
        values: dict[str, Any] = {"error.type": error}
        if isinstance(result, Response):
            reason = (
                _FINISH_REASONS.get(result.finish_reason, result.finish_reason) if error is None else "error"
            )
            values |= _of_usage(result.usage) | {
                "gen_ai.response.id": result.id,
                "gen_ai.response.model": result.model,
                "gen_ai.response.finish_reasons": (reason,),
                "trimtab.cost": _float(result.cost),
            }
            if self.wants_content:
                values["gen_ai.output.messages"] = dump(
                    [_message(result.message) | {"finish_reason": reason}]
                )
        elif isinstance(result, Usage):
            values |= _of_usage(result)
        elif self.wants_content:
            values["gen_ai.tool.call.result"] = result
        self.inner.set_attributes(_known(values))
        if error is not None:
            self.inner.set_status(trace.StatusCode.ERROR)
        self.inner.end()


class GenAiTracer:
    def __init__(self, provider: trace.TracerProvider | None, content: bool) -> None:
        self._tracer = trace.get_tracer("trimtab", tracer_provider=provider)
        self._content = content

    def model(self, plan: Plan, request: Request, parent: spans.Span | None) -> GenAiSpan:
        span = self._start("chat", plan.resolution.model, _of_request(plan, request), parent)
        if span.wants_content:
            span.inner.set_attributes(_content_of(request))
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
        self, operation: str, subject: str, values: dict[str, Any], parent: spans.Span | None
    ) -> GenAiSpan:
        context = trace.set_span_in_context(parent.inner) if isinstance(parent, GenAiSpan) else None
        kind = trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL
        values = _known({"gen_ai.operation.name": operation, **values})
        return GenAiSpan(
            self._tracer.start_span(f"{operation} {subject}", context, kind, values), self._content
        )


def _of_request(plan: Plan, request: Request) -> dict[str, Any]:
    provider, url = plan.resolution.provider, urlsplit(plan.url)
    return {
        "gen_ai.provider.name": _PROVIDER_NAMES.get(provider, provider),
        "gen_ai.request.model": plan.resolution.model,
        "gen_ai.request.max_tokens": request.max_output_tokens,
        "gen_ai.request.temperature": _float(request.temperature),
        "gen_ai.request.top_p": _float(request.top_p),
        "gen_ai.request.top_k": _float(request.top_k),
        "gen_ai.request.seed": request.seed,
        "gen_ai.request.frequency_penalty": request.frequency_penalty,
        "gen_ai.request.presence_penalty": request.presence_penalty,
        "gen_ai.request.stop_sequences": tuple(request.stop) or None,
        "gen_ai.output.type": request.output and "json",
        "server.address": url.hostname,
        "server.port": url.port or {"http": 80, "https": 443}.get(url.scheme),
        "trimtab.adjusted": tuple([adjustment.field for adjustment in plan.adjustments]) or None,
    }


def _of_usage(usage: Usage) -> dict[str, Any]:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_input_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }


def _content_of(request: Request) -> dict[str, str]:
    content = {
        "gen_ai.system_instructions": request.system and [{"type": "text", "content": request.system}],
        "gen_ai.input.messages": [_message(message) for message in request.messages],
        "gen_ai.tool.definitions": [
            {"type": "function", "name": t.name, "description": t.description, "parameters": t.parameters}
            for t in request.tools
        ],
    }
    return {name: dump(value) for name, value in content.items() if value}


def _message(message: Message) -> dict[str, Any]:
    return {"role": message.role, "parts": [_part(part) for part in message.parts]}


def _part(part: Part) -> dict[str, Any]:
    if isinstance(part, Text | Reasoning):
        return {"type": "text" if isinstance(part, Text) else "reasoning", "content": part.text}
    if isinstance(part, ToolCall):
        return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": part.arguments}
    if isinstance(part, Attachment):
        # Its bytes can be megabytes, and its URL can carry a signature.
        return {"type": "attachment", "mime_type": part.media_type}
    return {"type": "tool_call_response", "id": part.call_id, "response": part.content}


def _known(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _float(value: SupportsFloat | None) -> float | None:
    return None if value is None else float(value)
