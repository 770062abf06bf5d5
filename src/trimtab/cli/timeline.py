"""A run's log, for a person to read."""

import time
from collections.abc import Iterator, Sequence

from trimtab.cli import output
from trimtab.core.messages import Attachment, Message, Reasoning, Text, ToolCall, ToolResult
from trimtab.runs.machine import log
from trimtab.runs.timeline import Entry, timeline

_BRIEF_LINES = 12
_BRIEF_LENGTH = 1500


def show(events: Sequence[log.Event], full: bool, turns: range | None = None) -> None:
    """Print the log, or some `turns`. A turn is a reply, what led up to it, and its calls."""
    entries, turn = timeline(events)[1], 0
    lines: list[tuple[log.Event, str, str]] = []
    last = sum(entry.kind == "reply" for entry in entries)
    for entry in entries:
        turn += entry.kind == "reply"
        belongs_to = turn if entry.kind in ("reply", "call", "ended") else min(turn + 1, last)
        if turns is None or belongs_to in turns:
            lines += _lines(entry, full, turn)
    # The steps of a turn's calls are told in the order in which they happened.
    order, day = {id(event): number for number, event in enumerate(events)}, ""
    for event, heading, body in sorted(lines, key=lambda line: order[id(line[0])]):
        at = time.localtime(event.at or events[0].at)  # A set-up may have no time of its own.
        if day != (day := time.strftime("%Y-%m-%d", at)):
            output.line(day, dim=True)
        output.line(f"{time.strftime('%H:%M:%S', at)}  {output.one_line(heading)}", bold=True)
        # Indented, so that no text can pass for an entry.
        for line in output.harmless(body if full else _brief(body)).splitlines():
            output.line(f"          {line}")


def _brief(text: str) -> str:
    kept = "\n".join(text[:_BRIEF_LENGTH].split("\n")[:_BRIEF_LINES])
    return text if kept == text else f"{kept}\n… {len(text) - len(kept):,} more characters: see --full"


def _lines(entry: Entry, full: bool, turn: int) -> Iterator[tuple[log.Event, str, str]]:
    event = entry.event
    if entry.call is not None:
        for step in entry.steps:
            result = step.event.content if isinstance(step.event, log.Finished) else None
            took = f" · {entry.seconds:.1f} s" if result is not None and entry.seconds is not None else ""
            yield step.event, f"{entry.call.id} {step.title}{took}", result or ""
    elif isinstance(event, log.Replied):
        heading = (
            f"turn {turn} · {entry.title} · {event.seconds:.1f} s · {output.spent(event.usage, event.cost)}"
        )
        yield event, heading + (" · discarded" if event.discarded else ""), _content(event.message, full)
        if sources := output.sources(event.message):
            yield event, "sources", "\n".join(sources)
        yield from ((event, "adjusted", str(adjustment)) for adjustment in event.adjustments)
    else:
        yield event, entry.title, _content(entry.message, full) if entry.message else entry.text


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
