"""A run turn by turn: what each one cost, and how its request differs from the one before."""

import difflib
from collections.abc import Sequence
from decimal import Decimal
from os.path import commonprefix
from typing import Any

from msgspec import Struct

from trimtab.core.response import Plan, Usage, total
from trimtab.runs.machine import log
from trimtab.ui.text import laid_out

_MOST_BARS = 60
_MOST_COMPARED = 2000
_CONTEXT_LINES = 3


class Bar(Struct, frozen=True):
    """One turn in a chart, or several in a row if the run is long."""

    first: int
    last: int
    usage: Usage
    cost: Decimal | None


def bars(events: Sequence[log.Event]) -> list[Bar]:
    replies = [event for event in events if isinstance(event, log.Replied)]
    size, found = len(replies) // _MOST_BARS + 1, []
    for at in range(0, len(replies), size):
        some = replies[at : at + size]
        usage = sum([each.usage for each in some[1:]], some[0].usage)
        found.append(Bar(at + 1, at + len(some), usage, total(each.cost for each in some)))
    return found


def lines_of(plan: Plan) -> list[str]:
    return laid_out(plan.content.decode()).split("\n")


def difference(old: list[str], new: list[str]) -> list[tuple[str, str]]:
    """Lines, each marked `added`, `removed`, `same` or `skipped`. Only those near a change are kept."""
    # Most requests only grow, so what they share at each end is dropped before the slow comparison.
    start = max(len(commonprefix([old, new])) - _CONTEXT_LINES, 0)
    old, new = old[start:], new[start:]
    end = max(len(commonprefix([old[::-1], new[::-1]])) - _CONTEXT_LINES, 0)
    old, new = old[: len(old) - end], new[: len(new) - end]
    if max(len(old), len(new)) > _MOST_COMPARED:
        return [("removed", line) for line in old] + [("added", line) for line in new]
    marks = {"+": "added", "-": "removed", " ": "same", "@": "skipped"}
    changes = list(difflib.unified_diff(old, new, n=_CONTEXT_LINES))[3:]
    return [(marks[line[0]], "⋯" if line[0] == "@" else line[1:]) for line in changes]


def system_sent(plan: Plan) -> str:
    """The system prompt in a request's body, which may hold more than the agent's own."""
    body = plan.body
    said = body.get("messages") or body.get("input") or []
    places = [body.get(name) for name in ("system", "instructions", "systemInstruction")]
    return _text(places + [each for each in said[:1] if each.get("role") in ("system", "developer")])


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return _text([value.get(name) for name in ("text", "content", "parts")])
    return "\n".join(filter(None, map(_text, value))) if isinstance(value, list) else value or ""
