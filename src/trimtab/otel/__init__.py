"""OpenTelemetry spans for runs, model calls and tools, in the GenAI semantic conventions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trimtab.core import spans
from trimtab.core.errors import MissingExtraError

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

__all__ = ["instrument", "uninstrument"]


def instrument(tracer_provider: TracerProvider | None = None, *, content: bool = False) -> None:
    """Trace every client and agent in this process, in place of any earlier call.

    Args:
        tracer_provider: Where spans go. By default, OpenTelemetry's global provider.
        content: Also record prompts, replies, tool arguments and tool results.
    """
    try:
        from trimtab.otel.tracer import GenAiTracer
    except ModuleNotFoundError as error:
        raise MissingExtraError.of("otel", "Tracing with OpenTelemetry") from error
    spans.tracer = GenAiTracer(tracer_provider, content)


def uninstrument() -> None:
    """Stop tracing."""
    spans.tracer = None
