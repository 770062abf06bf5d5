"""All that is printed or asked. Data goes to standard output, and remarks and questions to standard error.

Models and files can hold characters that command a terminal. Each is shown as an escape, one character
at a time, so that a sequence is harmless however a stream splits it.
"""

from __future__ import annotations

import io
import logging
import os
import re
import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, TextIO

import click
import msgspec

from trimtab.core.messages import Message
from trimtab.core.response import Adjustment, Usage
from trimtab.core.text import BLANK

# Controls but for tab and line feed, and the marks that reorder what follows them.
_COMMANDS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_COLOURS = {"completed": "green", "ready": "green", "working": "cyan", "suspended": "yellow", "failed": "red"}


def prepare() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # The caller closed it.
            setattr(sys, name, open(os.devnull, mode))
            setattr(sys, f"__{name}__", getattr(sys, name))
    if isinstance(sys.stdout, io.TextIOWrapper):
        if sys.stdout.isatty():
            sys.stdout.reconfigure(errors="backslashreplace")
        else:
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    # As the last resort, it gives way to any logging that an agent's module sets up.
    logging.lastResort = _Remarks(logging.WARNING)


class _Remarks(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(self.format(record))


def divert_prints() -> None:
    """Send whatever the user's own code prints to standard error, so that it cannot mix with the data."""
    sys.stdout = sys.stderr


def _stdout() -> TextIO:
    """The real one, also after `divert_prints`."""
    return sys.__stdout__ or sys.stdout


def discard() -> None:
    """Drop output that could not be written, so that Python does not try again on its way out."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), _stdout().fileno())


def on_terminal() -> bool:
    return _stdout().isatty()


def can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def ask_person(question: str) -> str | None:
    """None at the end of input."""
    if sys.platform != "win32":
        import termios

        # Keys pressed before the question was shown are no answer to it.
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    note(question, end=" ", bold=True)
    if not (reply := sys.stdin.buffer.readline()):
        note()
        return None
    return reply.decode(sys.stdin.encoding, "replace").strip()


def declined(question: str) -> bool:
    """True if there is a person to ask, and they do not say yes."""
    return can_ask() and (ask_person(f"{question} [y/N]") or "").lower() not in ("y", "yes")


def _escape(match: re.Match[str]) -> str:
    """As JSON writes it, so that escaped JSON keeps its value."""
    units = match[0].encode("utf-16-be", "surrogatepass").hex(" ", 2)
    return "".join(f"\\u{unit}" for unit in units.split())


def harmless(text: str) -> str:
    return _COMMANDS.sub(_escape, text.replace("\r", ""))


def revealed(text: str) -> str:
    """Also show what would be invisible, for a person who must judge exactly this text."""
    shown = re.sub(r"[^\n -~]", lambda match: match[0] if match[0].isprintable() else _escape(match), text)
    return re.sub(BLANK, _escape, shown)


def one_line(text: str, width: int | None = None) -> str:
    text = harmless(" ".join(text.split()))
    return text if width is None or len(text) <= width else text[: width - 1] + "…"


def sources(message: Message) -> list[str]:
    """A line for each source that a turn cites."""
    named = [" · ".join(filter(None, (each.title, each.url))) for each in message.sources]
    return [f"[{number}] {one_line(name)}" for number, name in enumerate(named, 1)]


def _styled(stream: TextIO, text: str, **style: Any) -> str:
    plain = not style or not stream.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return harmless(text) if plain else click.style(harmless(text), **style)


def _put(stream: TextIO, text: str) -> None:
    stream.write(text)
    stream.flush()


def write(text: str) -> None:
    """Exactly this text, unless a terminal would read it."""
    _put(_stdout(), harmless(text) if on_terminal() else text)


def line(text: str = "", **style: Any) -> None:
    _put(_stdout(), _styled(_stdout(), text, **style) + "\n")


def note(text: str = "", end: str = "\n", **style: Any) -> None:
    _put(sys.stderr, _styled(sys.stderr, text, **style) + end)


def warn(text: str) -> None:
    note(text, fg="yellow")


def error(text: str) -> None:
    _put(sys.stderr, f"{_styled(sys.stderr, 'Error:', fg='red', bold=True)} {harmless(text)}\n")


def mute_adjustments() -> None:
    """Keep them out of the log, for a command that prints them all from its result."""
    logging.getLogger("trimtab").addFilter(
        lambda record: not any(isinstance(value, Adjustment) for value in record.args or ())
    )


def show_adjustments(adjustments: Sequence[Adjustment]) -> None:
    for adjustment in adjustments:
        warn(f"Adjusted {one_line(str(adjustment))}")


class Flow:
    """A model's text as it arrives, with its reasoning as a remark."""

    def __init__(self) -> None:
        self._text_open = self._reasoning_open = False

    def text(self, piece: str) -> None:
        if self._reasoning_open:
            self.end()
        if piece:
            write(piece)
            self._text_open = not piece.endswith("\n")

    def reasoning(self, piece: str) -> None:
        note(piece, end="", dim=True)
        self._reasoning_open = True

    def end(self) -> None:
        """Let what follows start on a line of its own, without adding to piped text."""
        shown_together = sys.stderr.isatty() or os.path.sameopenfile(_stdout().fileno(), sys.stderr.fileno())
        if self._text_open and on_terminal():
            write("\n")
        elif self._reasoning_open or (self._text_open and shown_together):
            note()
        self._text_open = self._reasoning_open = False


def _users_object(value: object) -> msgspec.Raw:
    from trimtab.schema.values import encode_result

    return msgspec.Raw(encode_result([value])[1:-1])


_encode = msgspec.json.Encoder(decimal_format="number", enc_hook=_users_object).encode


def json_text(value: object, indent: int = 2) -> str:
    """An indent of 0 gives one line."""
    return _COMMANDS.sub(_escape, msgspec.json.format(_encode(value), indent=indent).decode())


def show_json(value: object) -> None:
    line(json_text(value))


def table(header: Sequence[str], rows: Sequence[Sequence[str]], *, cut: bool = False) -> None:
    """With `cut`, the last column is shortened to fit a terminal."""
    cells = [[one_line(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)][:-1]
    is_shown, room = on_terminal(), None
    if cut and is_shown:
        room = max(os.get_terminal_size(_stdout().fileno()).columns - sum(widths) - 2 * len(widths), 20)
    for number, row in enumerate(cells):
        padded = [*map(str.ljust, row, widths), row[-1] if room is None else one_line(row[-1], room)]
        if is_shown:
            padded = [_styled(_stdout(), cell, **_cell_style(cell, number == 0)) for cell in padded]
        _stdout().write("  ".join(padded).rstrip() + "\n")
    _stdout().flush()


def _cell_style(cell: str, is_header: bool) -> dict[str, Any]:
    colour = _COLOURS.get(cell.strip())
    return {"bold": True} if is_header else {"fg": colour} if colour else {}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def dollars(cost: Decimal | None) -> str:
    if cost is None:
        return "cost unknown"
    return "$0" if not cost else f"${cost:.{min(max(2, 1 - cost.adjusted()), 9)}f}"


def spent(usage: Usage, cost: Decimal | None) -> str:
    if usage.total_tokens is None:
        return f"tokens unknown · {dollars(cost)}"
    return f"{usage.input_tokens:,} in, {usage.output_tokens:,} out · {dollars(cost)}"
