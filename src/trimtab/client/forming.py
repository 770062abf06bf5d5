"""A typed answer while it streams: partial values, the whitespace stall, and text that is held back."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from trimtab.client.verdicts import STALL_LENGTH, Invalid, interpret
from trimtab.core.events import PartialAnswer, StreamEvent, TextDelta
from trimtab.core.messages import Message
from trimtab.core.response import Response
from trimtab.fit import Fitted
from trimtab.schema.partial import PartialJson
from trimtab.schema.values import TypeCodec

# A snapshot costs as much as the text so far. Waiting for the text to grow by a fixed share keeps the sum
# linear, and a short answer still gets one for each delta.
_GROWTH_SHARE = 64
_ESCAPE = re.compile(r"\\.", re.DOTALL)


class FormingAnswer:
    def __init__(self, fitted: Fitted, answer: TypeCodec | None) -> None:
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
        inside_string = _ESCAPE.sub("", "".join(self._pieces)).count('"') % 2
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
