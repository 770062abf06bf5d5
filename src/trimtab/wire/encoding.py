"""What the four request encoders share: the fields around the messages, and the walk over a conversation."""

import sys
from abc import ABC, abstractmethod
from binascii import b2a_base64
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from trimtab.core.messages import (
    Attachment,
    Dialect,
    Message,
    Origin,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from trimtab.core.model_errors import ModelError
from trimtab.core.quirks import SAMPLING, Quirks, with_defaults
from trimtab.core.request import FunctionTool, Request
from trimtab.core.response import Response
from trimtab.core.text import well_formed, well_formed_json
from trimtab.wire.decoding import StreamDecoder
from trimtab.wire.limits import check_depth
from trimtab.wire.replay import Block, blocks_of, present

Json = dict[str, Any]
Content = Text | Attachment
Answer = tuple[ToolCall, ToolResult]

_PARTS_BY_ROLE: dict[str, set[type]] = {
    "user": {Text, Attachment},
    "assistant": {Text, Reasoning, ToolCall, Attachment},
    "tool": {ToolResult},
}
_LARGE = 64_000  # Bytes.
_NO_TURN = Message("assistant", ())
_frames: dict[str, dict[str, list[bytes]]] = {}
_encode = msgspec.json.Encoder().encode
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Codec(ABC):
    """A request less its messages, encoded once. Each dialect fills in the abstract methods."""

    dialect: ClassVar[Dialect]
    history_field: ClassVar[str]
    decoder_type: ClassVar[type[StreamDecoder]]
    declarations: ClassVar[Mapping[str, Json]]
    """How each provider tool is declared."""

    def __init__(self, request: Request, quirks: Quirks, provider: str, stream: bool) -> None:
        self.request = request
        self.quirks = quirks
        self.provider = provider
        self.stream = stream or self.long_call_seconds(request) is not None
        self._origin = Origin(provider, request.model, self.dialect)
        # Names a message's encoded form in its __dict__, by all that the form depends on.
        self._key = sys.intern(f"wire {self.dialect} {provider} {hash(_encode(quirks))}")
        self._answers_key = sys.intern(f"{self._key} answers")
        fields = self._with_extra(present(self.fields()))
        opening = dump({**fields, self.history_field: []}).removesuffix(b"]}")
        self._head = opening + _items(self.preamble())
        self._frames = _frames.get(self._key) or _frames.setdefault(self._key, self._find_frames())

    @classmethod
    def long_call_seconds(cls, request: Request) -> float | None:
        """For a request that must be streamed because it may take so long, the time to allow it."""
        return None

    @property
    @abstractmethod
    def path(self) -> str:
        """What follows the base URL."""

    @property
    def headers(self) -> tuple[tuple[str, str], ...]:
        return ()

    @abstractmethod
    def fields(self) -> Json:
        """The body without its conversation. Members that are None are left out."""

    def preamble(self) -> list[Json]:
        """Items that go before the conversation."""
        return []

    @abstractmethod
    def user(self, parts: Sequence[Content]) -> list[Json]: ...

    @abstractmethod
    def assistant(self, turn: Message, blocks: list[Block] | None) -> list[Json]:
        """`blocks` is this provider's own data for the turn, if it has any."""

    @abstractmethod
    def results(self, turn: Message, answers: list[Answer]) -> list[Json]:
        """All the results for one turn, in the order of its calls."""

    def decoder(self) -> StreamDecoder:
        return self.decoder_type(self._origin, self.request, self.quirks)

    def decode(self, body: bytes) -> Response[Any]:
        return self.decoder().read_whole(body)

    def encode(self, messages: Sequence[Message], onto: bytes = b"") -> bytes:
        """The request's body, or the body `onto` with these messages added.

        A message keeps its encoded form for as long as it lives.
        """
        key = self._key
        pieces: list[bytes | memoryview] = [memoryview(onto)[:-2], b","] if onto else [self._head]
        results: list[Part] = []
        turn = _NO_TURN
        for message in messages:
            piece = message.__dict__.get(key)
            if piece is None:
                if message.role == "tool":
                    results += message.parts
                    continue
                piece = self._piece(message)
                if len(piece) < _LARGE or _is_sent_again(message, key):
                    message.__dict__[key] = piece
            if results:
                pieces.append(self._answers(turn, results))
                results = []
            turn = message
            if piece:
                pieces.append(piece)
        if results:
            pieces.append(self._answers(turn, results))
        if len(pieces) == 1:
            raise self.refuse("There is no message to send. Pass a prompt, or at least one message.")
        # Every piece ends in a comma, so that the body is built by one join, with no other copy.
        pieces[-1:] = memoryview(pieces[-1])[:-1], b"]}"
        return b"".join(pieces)

    def _find_frames(self) -> dict[str, list[bytes]]:
        """By role, the bytes before and after the text of a message that holds nothing else, as most do."""
        mark = Text("<the text>")
        return {
            role: _items(self._message(Message(role, (mark,)))).split(_encode(mark.text))
            for role in ("user", "assistant")
        }

    def _piece(self, message: Message) -> bytes:
        parts, origin, frame = message.parts, message.origin, self._frames.get(message.role)
        if frame and len(parts) == 1 and (origin is None or origin.data is None):
            # Each dialect has its own rule for a blank text.
            if type(part := parts[0]) is Text and part.text and not part.text.isspace():
                return _encode(part.text).join(frame)
        return _items(self._message(message))

    def _message(self, message: Message) -> list[Json]:
        role = message.role
        parts: Any = message.parts
        self._check_parts(role, parts)
        if role == "user":
            return self.user(parts)
        blocks = blocks_of(message) if message.origin and self.wrote(message) else None
        if blocks is None:
            for part in parts:
                if type(part) is Attachment:
                    raise self.refuse(
                        "An assistant turn cannot hold an attachment. Put it in a user message."
                    )
        return self.assistant(message, blocks)

    def _answers(self, turn: Message, results: list[Any]) -> bytes:
        """Results are encoded as a group, however they were listed, and kept on the turn they answer."""
        known: tuple[list[Part], bytes] | None = turn.__dict__.get(self._answers_key)
        if known and known[0] == results:
            return known[1]
        self._check_parts("tool", results)
        calls = {call.id: (n, call) for n, call in enumerate(turn.tool_calls)}
        stray = [result.call_id for result in results if result.call_id not in calls]
        if stray:
            raise self.refuse(
                f"There is a result for call {stray[0]!r}, but the turn before it made no such call. "
                "Put each result straight after the assistant turn that made its call."
            )
        ordered = sorted(results, key=lambda result: calls[result.call_id][0])
        answers, after = self._split_media([(calls[result.call_id][1], result) for result in ordered])
        items = self.results(turn, answers)
        piece = _items(items + self.user(after) if after else items)
        if len(piece) < _LARGE or _is_sent_again(turn, self._answers_key):
            turn.__dict__[self._answers_key] = results, piece
        return piece

    def _split_media(self, answers: list[Answer]) -> tuple[list[Answer], list[Content]]:
        """Where a result cannot hold an attachment, the model sees it in a user message just after."""
        inside = []
        after: list[Content] = []
        taken = self.quirks.result_media
        for call, result in answers:
            if moved := [a for a in result.attachments if not a.media_type.startswith(taken)]:
                after += Text(f"Attached to the result of {call.name} (call {call.id}):"), *moved
                kept = tuple(a for a in result.attachments if a.media_type.startswith(taken))
                result = msgspec.structs.replace(result, attachments=kept)
            inside.append((call, result))
        return inside, after

    def _check_parts(self, role: str, parts: Sequence[Part]) -> None:
        allowed = _PARTS_BY_ROLE.get(role)
        if allowed is None:
            raise self.refuse(
                f"A message's role is 'user', 'assistant' or 'tool', not {role!r}. "
                "Pass instructions as system=."
            )
        for part in parts:
            if type(part) not in allowed:
                raise self.refuse(
                    f"A message with role {role!r} cannot hold a {type(part).__name__}. Build it with "
                    "Message.user(), Message.assistant() or Message.tool_result()."
                )

    def _with_extra(self, fields: Json) -> Json:
        extra = self.request.extra
        if not extra:
            return fields
        if self.history_field in extra:
            raise self.refuse(f"extra cannot set {self.history_field!r}. Pass the conversation as messages.")
        if isinstance(extra.get("tools"), list | tuple):
            # A provider's own tools, such as search, must not displace the caller's functions.
            extra = {**extra, "tools": [*fields.get("tools", ()), *extra["tools"]]}
        return merged(fields, extra)

    def wrote(self, turn: Message) -> bool:
        """Whether the turn's data is this provider's. `fit_history` also tells one model from another."""
        origin = turn.origin
        return origin is not None and origin.provider == self.provider and origin.dialect == self.dialect

    def sampling(self) -> Json:
        """The settings of `SAMPLING` that are set, under this dialect's names."""
        fields = {}
        for name, spellings in SAMPLING.items():
            if (value := getattr(self.request, name)) is not None:
                if self.dialect not in spellings:
                    raise self.cannot_send(f"the setting {name!r}")
                fields[self.quirks.seed_field if name == "seed" else spellings[self.dialect]] = value
        return fields

    def service_tier(self) -> str | None:
        """The provider's word for the tier that is asked for."""
        tier = self.request.service_tier
        return tier and dict(with_defaults(self.quirks, self.dialect).service_tiers or ()).get(tier, tier)

    def provider_tools(self) -> list[Json]:
        """The declarations of the provider's own tools that the request offers."""
        for name in self.request.provider_tools:
            if name not in self.declarations or getattr(self.quirks, name) is None:
                raise self.cannot_send(f"the provider tool {name!r}")
        return [dict(self.declarations[name]) for name in self.request.provider_tools]

    def marks_cache(self) -> bool:
        prefix = self.quirks.cache_marks
        return self.request.prompt_cache and prefix is not None and self.request.model.startswith(prefix)

    def refuse(self, message: str) -> ModelError:
        return ModelError(message, kind="invalid_request", provider=self.provider)

    def cannot_send(self, what: str, instead: str = "Leave it out") -> ModelError:
        return self.refuse(f"{self.provider} cannot be sent {what}. {instead}, or use another provider.")

    def arguments_of(self, call: ToolCall) -> str:
        """For the dialects that carry arguments as text."""
        return object_arguments(call).decode() if self.quirks.object_arguments else text_arguments(call)

    def text_of(self, part: Content) -> str | None:
        """A part's text. A text file counts, since every model reads text and few take such files."""
        if isinstance(part, Text):
            return part.text
        if part.data is None or not part.media_type.startswith(("text/", "application/json")):
            return None
        try:
            text = part.data.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise self.refuse(
                f"The attachment {part.name or part.media_type!r} is not UTF-8 text. Save it as UTF-8."
            ) from None
        return f"{part.name}:\n{text}" if part.name else text


def _is_sent_again(message: Message, key: str) -> bool:
    """A large form is kept only from its second use.

    Many prompts that share a file would each hold a copy.
    """
    was_sent = key in message.__dict__
    message.__dict__[key] = None
    return was_sent


def declaration(tool: FunctionTool, schema_field: str) -> Json:
    if tool.description is None:  # A null is a 400 at several providers.
        return {"name": tool.name, schema_field: tool.parameters}
    return {"name": tool.name, "description": tool.description, schema_field: tool.parameters}


def url_of(attachment: Attachment) -> str | msgspec.Raw:
    if attachment.data is None:
        return str(attachment.url)
    # Base64 needs no escaping, so a large file is spared two copies and a scan.
    opening = dump(f"data:{attachment.media_type};base64,")[:-1]
    return msgspec.Raw(b"".join((opening, b2a_base64(attachment.data, newline=False), b'"')))


def file_name(attachment: Attachment) -> str:
    return attachment.name or f"document.{attachment.media_type.rpartition('/')[2]}"


def text_arguments(call: ToolCall) -> str:
    """Exactly what the model wrote, except that nothing at all, which servers refuse, is `{}`."""
    return well_formed(call.arguments) if call.arguments.strip() else "{}"


def object_arguments(call: ToolCall) -> bytes:
    """The model's own JSON if it is an object; anything else is wrapped in one."""
    text = text_arguments(call)
    data = text.encode()
    try:
        check_depth(data)
        _decode_object(data)
    except (ValueError, RecursionError):
        return dump({"unparsed_arguments": text})
    return data


def dump(value: Any) -> bytes:
    try:
        try:
            return _encode(value)
        except UnicodeEncodeError:
            return _encode(well_formed_json(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise ModelError(
            f"The request cannot be written as JSON: {error}. Use JSON values in extra= and in schemas.",
            kind="invalid_request",
        ) from None


def _items(items: list[Json]) -> bytes:
    return b"".join((memoryview(dump(items))[1:-1], b",")) if items else b""


def merged(under: object, over: Mapping[str, Any]) -> Json:
    """Objects merge key by key, and any other value replaces."""
    result = dict(under) if isinstance(under, Mapping) else {}
    for key, value in over.items():
        result[key] = merged(result.get(key), value) if isinstance(value, Mapping) else value
    return result
