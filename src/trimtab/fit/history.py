"""Makes a conversation sendable to one model: checks it, and translates the turns that others wrote.

Another model's turn keeps its text and calls. Its reasoning and provider data are left out: they would be
refused, or read as the assistant's own words. The caller's messages are never changed.
"""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from typing import NoReturn

from msgspec import Struct
from msgspec.structs import replace

from trimtab.core.messages import Message, Part, Reasoning, Text, ToolCall, ToolResult
from trimtab.core.model_errors import ModelError
from trimtab.core.response import Adjustment
from trimtab.providers.registry import Provider
from trimtab.wire.replay import unseal

_ID_GRAMMAR = {"portable": r"[a-zA-Z0-9_-]{1,40}", "nine_characters": r"[a-zA-Z0-9]{9}"}
_SNAPSHOT = r"[-@](\d{4}-\d\d-\d\d|\d{8}|\d{4}|\d{3})$"
_ALIAS = r"(-0|-latest|:latest|:nitro|:floor|:exacto|:online)$"


class Recipient:
    """The model that a conversation goes to.

    Without `keeps_reasoning`, its own reasoning is like another's.
    """

    def __init__(self, row: Provider, model: str, keeps_reasoning: bool = True) -> None:
        self.row, self.model, self.keeps_reasoning = row, model, keeps_reasoning
        self.key = sys.intern(
            f"history {row.dialect} {row.name} {model} {row.quirks.call_ids} {keeps_reasoning}"
        )
        """Under which a message keeps its note for this recipient."""

    def wrote(self, turn: Message) -> bool:
        """A signature holds for one provider's model: even Vertex and the Gemini API refuse each other's."""
        origin = turn.origin
        return (
            origin is not None
            and (origin.provider, origin.dialect) == (self.row.name, self.row.dialect)
            and same_model(origin.model, self.model)
            and (self.keeps_reasoning or Reasoning not in map(type, turn.parts))
        )


class _Note(Struct, frozen=True, eq=False):
    """What one message needs, for one model. It is worked out once, and kept on the message."""

    calls: list[str] = []
    results: list[str] = []
    keeps_ids: bool = False
    """The model wrote these ids itself, or will never be sent them."""
    valid_ids: bool = True
    translated: Message | None = None
    author: str | None = None
    """Set if the translation left out reasoning or data: the model that wrote it."""


_PLAIN = _Note()


def fit_history(
    messages: Sequence[Message], to: Recipient
) -> tuple[Sequence[Message], tuple[Adjustment, ...]]:
    """The very same sequence, if it can go as it stands.

    Raises `ModelError` if calls and results do not pair.
    """
    notes = [message.__dict__.get(to.key) or _note(message, to) for message in messages]
    if notes.count(_PLAIN) == len(notes) or _check(notes):
        return messages, ()
    return _translate(messages, notes, f"{to.row.name}:{to.model}")


def same_model(a: str, b: str) -> bool:
    """Whether one id is an alias of the other. Two dated snapshots are two models."""
    if a == b:
        return True
    a, b = (re.sub(_ALIAS, "", name.removeprefix("models/")) for name in (a, b))
    return a == b or re.sub(_SNAPSHOT, "", a) == b or a == re.sub(_SNAPSHOT, "", b)


def _note(message: Message, to: Recipient) -> _Note:
    parts, note = message.parts, _PLAIN
    if message.role == "tool":
        note = _Note(results=[part.call_id for part in parts if type(part) is ToolResult])
    elif message.role == "assistant" and (message.origin or len(parts) != 1 or type(parts[0]) is not Text):
        note = _note_on_turn(message, to)
    message.__dict__[to.key] = note
    return note


def _note_on_turn(turn: Message, to: Recipient) -> _Note:
    calls = [call.id for call in turn.tool_calls]
    if not all(calls) or len(set(calls)) < len(calls):
        _refuse(f"The tool calls of one turn have the ids {calls}. Give each an id of its own.")
    sealed, origin, form = unseal(turn), turn.origin, to.row.quirks.call_ids
    if to.wrote(turn):
        return _Note(calls, keeps_ids=True) if calls else _PLAIN
    keeps_ids = form == "unsent"
    valid_ids = keeps_ids or all(re.fullmatch(_ID_GRAMMAR[form], id) for id in calls)
    portable = tuple([part for part in turn.parts if isinstance(part, Text | ToolCall)])
    if origin is None and len(portable) == len(turn.parts):
        return _Note(calls, [], keeps_ids, valid_ids)
    lost = len(portable) < len(turn.parts) or (sealed is not None and sealed.opaque)
    author = f"{origin.provider}:{origin.model}" if origin else "no known model"
    return _Note(calls, [], keeps_ids, valid_ids, Message("assistant", portable), author if lost else None)


def _check(notes: list[_Note]) -> bool:
    """Require one result for each call, straight after its turn. True if all can go as it stands."""
    as_it_stands = True
    foreign_ids: list[str] = []
    calls: list[str] = []
    results: list[str] = []
    for note in [*notes, _PLAIN]:
        if note.results:
            results += note.results
            continue
        if results != calls:
            _check_coverage(calls, results)
        calls, results = note.calls, []
        if note.translated or not note.valid_ids:
            as_it_stands = False
        if calls and not note.keeps_ids:
            foreign_ids += calls
    return as_it_stands and len(set(foreign_ids)) == len(foreign_ids)


def _check_coverage(calls: list[str], results: list[str]) -> None:
    counts, made = Counter(results), set(calls)
    for id, count in counts.items():
        if id not in made:
            _refuse(
                f"There is a result for call {id!r}, but the message before the results made no such call. "
                "Put each result straight after the assistant turn that made its call."
            )
        if count > 1:
            _refuse(f"Tool call {id!r} has {count} results. Give each call exactly one.")
    for id in calls:
        if id not in counts:
            _refuse(
                f"Tool call {id!r} has no result. Add Message.tool_result({id!r}, ...) straight after the "
                "assistant turn that made it, with is_error=True if the tool was not run."
            )


def _translate(
    messages: Sequence[Message], notes: list[_Note], target: str
) -> tuple[list[Message], tuple[Adjustment, ...]]:
    fitted = []
    seen: set[str] = set()
    renamed: dict[str, str] = {}
    changes: list[tuple[str, str]] = []
    for position, (message, note) in enumerate(zip(messages, notes, strict=True)):
        if not note.results:
            # Servers reuse ids from turn to turn, but Anthropic wants each to be unique.
            unfit = [] if note.keeps_ids else [id for id in note.calls if id in seen or not note.valid_ids]
            renamed = {id: _new_id(id, position) for id in unfit}
            changes += renamed.items()
            seen.update(() if note.keeps_ids else note.calls)
        message = note.translated or message
        fitted.append(_with_ids(message, renamed) if renamed else message)

    adjustments = [
        Adjustment(
            "history",
            f"reasoning and provider data of {count} turn{'s' * (count > 1)} from {author}",
            None,
            f"{target} {'no longer takes' if author == target else 'did not write'} them, "
            "so only their text and tool calls were sent",
        )
        for author, count in Counter([note.author for note in notes if note.author]).items()
    ]
    if changes:
        old, new = map(list, zip(*changes, strict=True))
        reason = f"{target} needs tool call ids that are unique and of its own form"
        adjustments.append(Adjustment("history.call_ids", old, new, reason))
    return fitted, tuple(adjustments)


def _new_id(id: str, position: int) -> str:
    """Nine letters and digits suit every provider. Later turns do not change it, so caches still hit."""
    from hashlib import sha256

    return sha256(f"{position} {id}".encode(errors="replace")).hexdigest()[:9]


def _with_ids(message: Message, renamed: dict[str, str]) -> Message:
    """The renamed copy is kept on the message, so that it too is encoded only once."""
    known: tuple[dict[str, str], Message] | None = message.__dict__.get("renamed")
    if known is None or known[0] != renamed:
        copy = Message(message.role, tuple([_with_id(part, renamed) for part in message.parts]))
        known = message.__dict__["renamed"] = renamed, copy
    return known[1]


def _with_id(part: Part, renamed: dict[str, str]) -> Part:
    if isinstance(part, ToolCall):
        return replace(part, id=renamed.get(part.id, part.id))
    if isinstance(part, ToolResult):
        return replace(part, call_id=renamed.get(part.call_id, part.call_id))
    return part


def _refuse(message: str) -> NoReturn:
    raise ModelError(message, kind="invalid_request")
