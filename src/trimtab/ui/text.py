"""How values are written on a page. `visible` is the only place where markup is made outside a template."""

import json
import re
import time
from decimal import Decimal

import msgspec
from markupsafe import Markup, escape
from msgspec.structs import replace

from trimtab.core.text import BLANK
from trimtab.fit.intent import OperationIntent
from trimtab.schema.jsontext import dump, parse

_BLANK = re.compile(BLANK)
# Ordinary writing needs these: joiners for emoji and Persian, other spaces, and Windows line ends.
_IN_PROSE = "\n\t\r\u00a0\u200c\u200d\u202f\u3000\ufe0f"
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def visible(text: str, spared: str = "\n") -> Markup:
    """Escaped text in which each character that would hide, or reorder others, shows as its code point."""
    hidden = [c for c in set(text) if c not in spared and _is_hidden(c)]
    if not hidden:
        return escape(text)
    return Markup(re.sub(f"[{re.escape(''.join(hidden))}]+", _mark, str(escape(text))))


def _is_hidden(character: str) -> bool:
    return not character.isprintable() or bool(_BLANK.match(character))


def _mark(found: re.Match[str]) -> str:
    return f"<mark>{' '.join(f'U+{ord(character):04X}' for character in found[0])}</mark>"


def prose(text: str) -> Markup:
    return visible(text, _IN_PROSE)


def is_web_address(url: str | None) -> bool:
    """Whether it may be a link. Any other scheme could run script or open a program."""
    return bool(url and url.isprintable() and re.match(r"(?ai)https?://", url))


def sentence(text: str) -> str:
    """With its first letter in upper case, and the rest left alone."""
    return text[:1].upper() + text[1:]


def laid_out(text: str) -> str:
    """JSON indented, with every digit as it was written. Anything else as it is."""
    try:
        indented = msgspec.json.format(text, indent=2)
    except (ValueError, RecursionError):
        return text
    return indented if len(indented) < 20 * len(text) else text  # Deep nesting would be all margin.


def arguments(text: str) -> list[tuple[str, str, bool]] | None:
    """Each name, its value and whether that is a string. None if the text is no JSON object."""
    try:
        members = _MEMBERS.decode(text.strip() or "{}")
        values = {name: bytes(raw).decode() for name, raw in members.items()}
        return [
            (name, msgspec.json.decode(value), True) if value[0] == '"' else (name, laid_out(value), False)
            for name, value in values.items()
        ]
    except (ValueError, RecursionError):
        return None


def settings(intent: OperationIntent) -> str:
    """As JSON, those that were set."""
    given = msgspec.to_builtins(replace(intent, cache_by_default=False))
    unset = msgspec.to_builtins(OperationIntent())
    return as_json({name: value for name, value in given.items() if value != unset.get(name)})


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def editable(text: str) -> str:
    """JSON for a text field, which cannot mark what is hidden. Such characters are written as escapes."""
    shown = laid_out(dump(parse(text.strip() or "{}")))
    return "".join(json.dumps(c)[1:-1] if c != "\n" and _is_hidden(c) else c for c in shown)


def number(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


def dollars(cost: Decimal | None) -> str:
    if cost is None:
        return "unknown"
    return f"${cost:,.{min(max(2, 1 - cost.adjusted()), 9)}f}" if cost else "$0"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{max(seconds, 0) * 1000:.0f} ms"


def ago(at: float) -> str:
    seconds = time.time() - at
    return "just now" if seconds < 120 else f"{duration(seconds)} ago"


def clock(at: float, layout: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    try:
        return time.strftime(layout, time.localtime(at))
    except (OverflowError, OSError, ValueError):  # As for an approval that may wait for ever.
        return "never"


_FOR_TEXT = (visible, prose, sentence, is_web_address, laid_out, arguments, settings, as_json, editable)
FILTERS = {each.__name__: each for each in (*_FOR_TEXT, number, dollars, duration, ago, clock)}
