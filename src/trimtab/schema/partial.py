"""The value of a JSON text that is still arriving."""

import re
from typing import Any

import msgspec

from trimtab.schema.jsontext import MAX_DEPTH, MAX_DIGITS

_SEPARATORS = re.compile(r"[ \t\r\n,:]*")
_WORD = re.compile(r"[\w.+-]*")
# Characters and whole escapes. The first half of a surrogate pair waits for the second.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]\w\w\\u\w{4}|\\u(?![dD][89abAB])\w{4})*+', re.ASCII
)
_LONGEST_ESCAPE = len(r"\ud83d\ude00")


class PartialJson:
    """Reads each character once, however the text is cut up.

    Strings show as they grow; a number shows when it is whole, since 12 is no part of 125. Nothing is
    validated: at text that cannot be JSON the value stays as it was, and the final decoding says why.
    """

    def __init__(self) -> None:
        self._top: list[Any] = []
        self._open: list[Any] = [self._top]
        self._keys: list[str | None] = [None]
        """For each open object, the key of its latest value."""
        self._expects_key = False
        self._string: list[str] | None = None
        self._unread = ""
        self._stopped = False
        self._changed = False

    def feed(self, text: str) -> bool:
        """Take the next piece, and say whether the value changed."""
        if self._stopped:
            return False
        text, position, self._changed = self._unread + text, 0, False
        try:
            while position < len(text) and not self._stopped:
                step = self._read_token if self._string is None else self._read_string
                if (end := step(text, position)) == position:
                    break
                position = end
        except (ValueError, msgspec.DecodeError):
            self._stopped = True
        self._unread = text[position:]
        return self._changed

    @property
    def value(self) -> Any:
        """A snapshot that later pieces do not alter; None at first. Snapshots share their finished parts."""
        copies = [container.copy() for container in self._open]
        for level in range(len(copies) - 1):
            _replace_last(copies[level], self._keys[level], copies[level + 1])
        if self._string is not None and not self._expects_key:
            self._string[:] = ["".join(self._string)]
            _replace_last(copies[-1], self._keys[-1], self._string[0])
        return copies[0][0] if copies[0] else None

    def _read_token(self, text: str, position: int) -> int:
        character = text[position]
        if character in " \t\r\n,:":
            return _end(_SEPARATORS, text, position)
        if character == "`" and not self._top:  # A code fence, with its language.
            newline = text.find("\n", position)
            self._stopped = newline < 0 and len(text) - position > 20
            return max(newline, position)
        if character == '"':
            self._string = []
            if not self._expects_key:
                self._add("")
        elif character in "[{":
            if len(self._open) > MAX_DEPTH:
                raise ValueError("too deep")
            container: Any = [] if character == "[" else {}
            self._add(container)
            self._open.append(container)
            self._keys.append(None)
            self._expects_key = character == "{"
        elif character in "]}" and len(self._open) > 1:
            self._open.pop()
            self._keys.pop()
            self._finish_value()
        else:
            end = _end(_WORD, text, position)
            word = text[position:end]
            if end == len(text) and len(word) <= MAX_DIGITS and word not in ("true", "false", "null"):
                return position
            self._add(msgspec.json.decode(word))
            self._finish_value()
            return end
        return position + 1

    def _read_string(self, text: str, position: int) -> int:
        assert self._string is not None
        end = _end(_CHARACTERS, text, position)
        if end > position:
            piece = text[position:end]
            self._string.append(msgspec.json.decode(f'"{piece}"') if "\\" in piece else piece)
            self._changed |= not self._expects_key
        if not text.startswith('"', end):
            self._stopped = len(text) - end >= _LONGEST_ESCAPE
            return end
        whole, self._string = "".join(self._string), None
        if self._expects_key:
            self._keys[-1], self._expects_key = whole, False
        else:
            _replace_last(self._open[-1], self._keys[-1], whole)
            self._finish_value()
        return end + 1

    def _add(self, value: Any) -> None:
        if self._expects_key:
            raise ValueError("a key must be a string")
        container = self._open[-1]
        if isinstance(container, dict):
            container[self._keys[-1]] = value
        else:
            container.append(value)
        self._changed = True

    def _finish_value(self) -> None:
        self._expects_key = isinstance(self._open[-1], dict)
        self._stopped = len(self._open) == 1


def _end(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _replace_last(container: Any, key: str | None, value: Any) -> None:
    container[key if isinstance(container, dict) else -1] = value
