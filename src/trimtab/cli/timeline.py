"""A run's log, for a person to read."""

import time
from collections.abc import Iterator, Sequence

from trimtab.cli import output
from trimtab.core.messages import Attachment, Message, Reasoning, Text, ToolCall, ToolResult
from trimtab.runs import log

_BRIEF_LINES = 12
_BRIEF_LENGTH = 1500


def show(events: Sequence[log.Event], full: bool) -> None:
    began: dict[str, float] = {}
    day, now = "", 0.0
    for event in events:
        now = event.at or now  # The first configuration has no time of its own.
        if isinstance(event, log.Started):
            began[event.call] = now
        for heading, body in _entries(event, began, full):
            if day != (day := time.strftime("%Y-%m-%d", time.localtime(now))):
                output.line(day, dim=True)
            output.line(
                f"{time.strftime('%H:%M:%S', time.localtime(now))}  {output.one_line(heading)}", bold=True
            )
            # Indented, so that no text can pass for an entry.
            for line in output.harmless(body if full else _brief(body)).splitlines():
                output.line(f"          {line}")


def _brief(text: str) -> str:
    kept = "\n".join(text[:_BRIEF_LENGTH].split("\n")[:_BRIEF_LINES])
    return text if kept == text else f"{kept}\n… {len(text) - len(kept):,} more characters: see --full"


def _entries(event: log.Event, began: dict[str, float], full: bool) -> Iterator[tuple[str, str]]:
    by = f" by {name}" if (name := getattr(event, "by", None)) else ""
    match event:
        case log.Created():
            yield from ((message.role, _content(message, full)) for message in event.messages)
        case log.Configured():
            yield f"using {', '.join(event.switched_to or event.models)}", ""
        case log.Replied():
            spent = output.spent(event.usage.input_tokens, event.usage.output_tokens, event.cost)
            fate = " · discarded" if event.discarded else ""
            yield f"assistant · {event.seconds:.1f} s · {spent}{fate}", _content(event.message, full)
            yield from (("adjusted", str(adjustment)) for adjustment in event.adjustments)
        case log.AttemptFailed():
            yield "model call failed", event.failure.message
        case log.Corrected():
            yield "correction", event.message.text
        case log.Asked():
            yield f"{event.call} needs approval", event.reason or ""
        case log.Approved():
            yield f"{event.call} approved{by}", ""
        case log.Started():
            yield f"{event.call} started" + (f" as run {event.child}" if event.child else ""), ""
        case log.Finished():
            timed = event.call in began and event.how != "settled"
            took = f" · {event.at - began[event.call]:.1f} s" if timed else ""
            yield f"{event.call} {event.how}{by}{took}", event.content
        case log.Doubted():
            yield f"{event.call} is uncertain", event.reason
        case log.Requeued():
            yield f"{event.call} queued again{by}", event.reason
        case log.Resumed():
            yield "resumed", ""
        case log.Ended():
            yield f"{event.outcome}{by}", ""


def _content(message: Message, full: bool) -> str:
    lines = []
    for part in message.parts:
        match part:
            case Text():
                lines.append(part.text)
            case Reasoning() if full and part.text:
                lines.append(f"(reasoning) {part.text}")
            case Attachment():
                lines.append(f"[{part.name or part.url or 'attachment'}: {part.media_type}]")
            case ToolCall():
                lines.append(f"→ {part.name} {part.arguments}")
            case ToolResult():
                lines.append(part.content)
    return "\n".join(filter(None, lines))
