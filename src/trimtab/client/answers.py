"""What a reply means, once it is whole and while it forms. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from trimtab.core.events import PartialAnswer, StreamEvent, TextDelta
from trimtab.core.messages import Message, Text
from trimtab.core.response import Response
from trimtab.fit import Fitted
from trimtab.schema.jsontext import InvalidValue
from trimtab.wire.leaks import after_thoughts, is_json

if TYPE_CHECKING:
    from trimtab.schema.values import TypeCodec

STALL_LENGTH = 1000
_FENCE = "```"
_MOST_RIVALS = 1000
"""How many other pieces of a reply are tried as its answer, which bounds the time that a reply can take."""
# A snapshot costs as much as the text so far. Waiting for the text to grow by a fixed share keeps the sum
# linear, and a short answer still gets one for each delta.
_GROWTH_SHARE = 64


class Refused(Struct, frozen=True):
    """The model declined, or a content filter stopped it."""


class Cut(Struct, frozen=True):
    """The reply ended before it was complete."""


class Paused(Struct, frozen=True):
    """The provider wants the turn sent back, to go on with it."""


class Called(Struct, frozen=True):
    """The model asks for tools."""

    arguments: tuple[str, ...]
    """Each call's arguments, in the shape of its tool's own schema."""


class Answered(Struct, frozen=True):
    """The model gave its answer. Both fields are None for a plain one, which is the reply's text."""

    value: Any = None
    json: str | None = None


class Invalid(Struct, frozen=True):
    """The text is not the typed answer that was asked for."""

    reason: str
    """Fit to show to the model."""


Verdict = Refused | Cut | Paused | Called | Answered | Invalid
_UNFINISHED: dict[str, Verdict] = {"refusal": Refused(), "length": Cut(), "pause": Paused()}
_PLAIN = Answered()


def interpret(response: Response[Any], fitted: Fitted, answer: TypeCodec | None) -> Verdict:
    """What a whole reply amounts to."""
    if response.finish_reason in _UNFINISHED:
        return _UNFINISHED[response.finish_reason]
    if response.finish_reason == "tool_calls":
        return Called(tuple([fitted.restore_arguments(c.name, c.arguments) for c in response.tool_calls]))
    if answer is None:
        return _PLAIN
    try:
        text, around = _split(response.text)
        if fitted.request.provider_tools and not is_json(text):
            text, around = _after_remarks(response.message)
        value, accepted = answer.accept(fitted.restore_answer(text))
        for rival in _json_values(around) if around else ():
            with suppress(InvalidValue):
                if answer.decode(fitted.restore_answer(rival)) != value:
                    return Invalid("the reply holds two different answers; give only the final one")
    except InvalidValue as error:
        return Invalid(str(error))
    return Answered(value, accepted)


def _split(text: str) -> tuple[str, str]:
    """The JSON that is meant as the answer, and the words around its Markdown code block, if it has one."""
    text = text.strip()
    # A server with no reasoning parser leaves the thoughts in the text, and a draft there is no answer.
    if not is_json(text) and not (
        text.startswith(_FENCE) and text.endswith(_FENCE) and is_json(_unfenced(text)[0])
    ):
        text = after_thoughts(text).strip()
    return (text, "") if is_json(text) else _unfenced(text)


def _after_remarks(message: Message) -> tuple[str, str]:
    """As `_split`, for a turn in which the model spoke, used a provider's tool, and then answered."""
    texts = [part.text for part in message.parts if type(part) is Text]
    for first in range(max(len(texts) - _MOST_RIVALS, 1), len(texts)):
        if is_json(text := "".join(texts[first:]).strip()):
            return text, "".join(texts[:first])
    return _split(message.text)


def _unfenced(text: str) -> tuple[str, str]:
    start, end = text.find(_FENCE), text.rfind(_FENCE)
    if start == end:
        return text, ""
    block = text[start + len(_FENCE) : end].strip("`")
    around = f"{text[:start]}\n{text[end + len(_FENCE) :]}".strip()
    return (block[4:] if block[:4].lower() == "json" else block).strip(), around


def _json_values(words: str) -> Iterator[str]:
    """Whatever in these words could be read as another answer: all of them, or an object or array inside."""
    import json

    yield words
    starts = list(islice(re.finditer(r"[{\[]", words), _MOST_RIVALS + 1))
    if len(starts) > _MOST_RIVALS:
        raise InvalidValue("the reply holds much JSON beside its answer; give only the answer")
    end = 0
    for start in (found.start() for found in starts):
        if start >= end:
            try:
                end = json.JSONDecoder().raw_decode(words, start)[1]
            except (ValueError, RecursionError):
                continue
            yield words[start:end]


def is_stall(response: Response[Any], fitted: Fitted) -> bool:
    """Whether the model wrote whitespace up to the cap, as when a grammar forbids all it wants to write."""
    if response.finish_reason != "length" or fitted.request.output is None:
        return False
    tail = response.text[-STALL_LENGTH:]
    return len(tail) == STALL_LENGTH and tail.isspace()


class FormingAnswer:
    """A typed answer while it streams: its partial values, text that is held back, and a stall."""

    def __init__(self, fitted: Fitted, answer: TypeCodec | None) -> None:
        from trimtab.schema.jsontext import PartialJson

        self.stalled = False
        self._fitted = fitted
        self._answer = answer
        self._pieces: list[str] = []
        self._length = 0
        self._blank = 0
        self._stall_at = STALL_LENGTH
        self._parser = PartialJson()
        self._parsed = 0
        self._next_snapshot = 0
        self._last_snapshot = ""

    def feed(self, deltas: Sequence[StreamEvent]) -> list[StreamEvent]:
        """The events to show for these deltas."""
        events: list[StreamEvent] = []
        earlier = len(self._pieces)
        for delta in deltas:
            if type(delta) is not TextDelta:
                events.append(delta)
                continue
            self._pieces.append(delta.text)
            self._length += len(delta.text)
            # With the schema held, this text is likely to be discarded.
            if not self._fitted.schema_held:
                events.append(delta)
                if self._length >= self._next_snapshot:
                    events += self._snapshot()
        self._check_stall("".join(self._pieces[earlier:]))
        return events

    def finish(self, response: Response[Any]) -> list[StreamEvent]:
        """The events that are left to show at the end."""
        if not self._fitted.schema_held:
            return self._snapshot()
        text = "".join(self._pieces)
        if not text or type(interpret(response, self._fitted, self._answer)) is Invalid:
            return []
        return [TextDelta(text), *self._snapshot()]

    def cut_response(self) -> Response[Any]:
        """What the output cap would have given, had the stall been left to run."""
        return Response(Message.assistant("".join(self._pieces)), "length", raw_finish_reason="stalled")

    def _check_stall(self, text: str) -> None:
        solid = len(text.rstrip())
        self._blank = len(text) - solid + (0 if solid else self._blank)
        if self._blank < self._stall_at or self._fitted.request.output is None:
            return
        # Whitespace inside a string may be part of the answer, so that is left to the output cap.
        inside_string = re.sub(r"(?s)\\.", "", "".join(self._pieces)).count('"') % 2
        if inside_string:
            self._stall_at *= 2
        else:
            self.stalled = True

    def _snapshot(self) -> list[StreamEvent]:
        unparsed, self._parsed = self._pieces[self._parsed :], len(self._pieces)
        if self._answer is None or not self._parser.feed("".join(unparsed)):
            return []
        self._next_snapshot = self._length + self._length // _GROWTH_SHARE
        value = self._parser.value
        # Words before a tool call can start like a number, and an empty wrapper is no answer yet.
        if not isinstance(value, dict | list) or (self._fitted.wrapped and value == {}):
            return []
        text = self._fitted.restore_answer(msgspec.json.encode(value).decode())
        if text == self._last_snapshot:
            return []
        self._last_snapshot = text
        return [PartialAnswer(msgspec.json.decode(text))]
