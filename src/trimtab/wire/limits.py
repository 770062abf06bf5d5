"""Reading a provider's JSON within bounds. Past a limit a reply is refused; below it the cost is linear."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

_T = TypeVar("_T")

MAX_REPLY_BYTES = 256 * 2**20
"""A whole reply or stream. 128,000 tokens, streamed one to an event, come to about 40 MiB."""
MAX_EVENT_BYTES = 64 * 2**20
"""One event of a stream, which may hold a generated image."""
MAX_CALLS = 1000
"""Tool calls in one reply."""
MAX_ARGUMENTS = 8_000_000
"""Characters in the arguments of one reply's calls, together. 128,000 tokens come to about 500,000."""
MAX_CITATIONS = 10_000
"""Citations in one reply. A long research report has a few hundred."""
MAX_DEPTH = 400
"""Arrays and objects inside one another."""
SHALLOW = 2 * MAX_DEPTH
"""JSON of this many bytes or fewer cannot be too deep."""

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_NOT_OPENING = _NOT_STRUCTURE + b'"]}'
_STEP = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


class BadReply(ValueError):
    """Bytes that break the dialect or a limit. The decoder turns this into a `ModelError`."""


class BadCall(BadReply):
    """A sound reply whose tool calls cannot be run. The slip is the model's, so another go may mend it."""


# Floats stay as they were written, so that what is replayed is what was received.
any_json: Callable[[bytes], Any] = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


def check_depth(data: bytes) -> None:
    if len(data) <= SHALLOW or len(data.translate(None, _NOT_OPENING)) <= MAX_DEPTH:
        return
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = b"".join(structure.split(b'"')[::2])
    if any(map(MAX_DEPTH.__lt__, accumulate(map(_STEP.__getitem__, brackets)))):
        raise BadReply(f"its JSON is nested more than {MAX_DEPTH} levels deep")


def too_large(what: str, limit: int) -> BadReply:
    return BadReply(f"{what} is over the limit of {limit // 2**20} MiB")


def check_calls(count: int, characters: int) -> None:
    """Refuse a reply that has this many calls, with this much in their arguments, if either is too much."""
    if count > MAX_CALLS:
        raise BadCall(f"it makes more than the limit of {MAX_CALLS:,} tool calls")
    if characters > MAX_ARGUMENTS:
        raise BadCall(f"its tool calls' arguments are over the limit of {MAX_ARGUMENTS:,} characters")


def member(block: Any, key: str, kind: type[_T]) -> _T:
    """A member of an untyped JSON object; empty if it is missing or null."""
    if type(block) is not dict:
        raise BadReply(f"expected an object with {key!r}, got {type(block).__name__}")
    value = block.get(key)
    if value is None:
        return kind()
    if type(value) is not kind:
        raise BadReply(f"expected {kind.__name__} at {key!r}, got {type(value).__name__}")
    return value


def quoted(text: str, limit: int = 500) -> str:
    """A provider's words on one bounded line, with nothing that a terminal would act on."""
    words = "".join([c if c.isprintable() else " " for c in text[:limit]]).split()
    # Whole words only: part of an echoed key would escape redaction.
    return " ".join(words if len(text) <= limit else [*words[:-1], "..."])
