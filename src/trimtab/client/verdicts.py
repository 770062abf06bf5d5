"""What a complete reply means."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec import Struct

from trimtab.core.response import Response
from trimtab.schema.jsontext import InvalidValue

if TYPE_CHECKING:
    from trimtab.fit import Fitted
    from trimtab.schema.values import TypeCodec

STALL_LENGTH = 1000
FENCE = "```"


class Refused(Struct, frozen=True):
    """The model declined, or a content filter stopped it."""


class Cut(Struct, frozen=True):
    """The reply ended before it was complete."""


class Paused(Struct, frozen=True):
    """The provider wants the turn sent back, to go on with it."""


class Calls(Struct, frozen=True):
    arguments: tuple[str, ...]
    """Each call's arguments, in the shape of its tool's own schema."""


class Answered(Struct, frozen=True):
    json: str
    """The answer's own JSON, or the plain text when no typed answer was asked for."""
    value: Any


class Invalid(Struct, frozen=True):
    reason: str
    """Fit to show to the model."""


Verdict = Refused | Cut | Paused | Calls | Answered | Invalid
_UNFINISHED: dict[str, Verdict] = {"refusal": Refused(), "length": Cut(), "pause": Paused()}


def interpret(response: Response[Any], fitted: Fitted, answer: TypeCodec | None) -> Verdict:
    if response.finish_reason in _UNFINISHED:
        return _UNFINISHED[response.finish_reason]
    message = response.message
    if response.finish_reason == "tool_calls":
        return Calls(tuple([fitted.restore_arguments(c.name, c.arguments) for c in message.tool_calls]))
    text = message.text
    if answer is None:
        return Answered(text, text)
    text = fitted.restore_answer(unfenced(text))
    try:
        return Answered(text, answer.decode(text))
    except InvalidValue as error:
        return Invalid(str(error))


def unfenced(text: str) -> str:
    """The JSON of a reply that may have put it in one Markdown code block, with or without words around."""
    text = text.strip()
    if text.startswith("<think>"):
        # A server with no reasoning parser leaves the thoughts in the text, and a draft there is no answer.
        text = text.partition("</think>")[2].strip()
    start, end = text.find(FENCE), text.rfind(FENCE)
    if start == end or text[0] + text[-1] in ("{}", "[]", '""'):
        return text
    block = text[start + len(FENCE) : end].strip("`")
    return (block[4:] if block[:4].lower() == "json" else block).strip()


def is_stall(response: Response[Any], fitted: Fitted) -> bool:
    """A grammar that allows nothing the model wants to write leaves it writing whitespace up to the cap."""
    if response.finish_reason != "length" or fitted.request.output is None:
        return False
    tail = response.text[-STALL_LENGTH:]
    return len(tail) == STALL_LENGTH and tail.isspace()
