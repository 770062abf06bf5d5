"""Messages replies."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from trimtab.core.events import ReasoningDelta, TextDelta, ToolCallDelta
from trimtab.core.messages import Part, Reasoning, Text, ToolCall
from trimtab.core.response import SERVER_TOOL, SEVERAL_PASSES, Received, Usage
from trimtab.wire import citations
from trimtab.wire.decoding import StreamDecoder, Turn, known, parse, unless_standard
from trimtab.wire.limits import BadCall, BadReply, any_json, member
from trimtab.wire.replay import Block, present


class _MessagesDetails(Struct, frozen=True, gc=False):
    thinking_tokens: int | None = None
    ephemeral_1h_input_tokens: int | None = None
    web_search_requests: int | None = None


class _MessagesUsage(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: _MessagesDetails | None = None
    cache_creation: _MessagesDetails | None = None
    server_tool_use: _MessagesDetails | None = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None
    iterations: "list[_MessagesUsage] | None" = None
    """Each pass that the server made. The counts above leave out some, such as a compaction."""
    type: str | None = None
    """What kind of pass this is, on an entry of `iterations`."""


class _Message(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    content: list[Raw] | None = None
    stop_reason: str | None = None
    stop_details: dict[str, Any] | None = None
    usage: _MessagesUsage | None = None
    error: Any = None


class _MessagesDelta(Struct, gc=False):
    text: str | None = None
    partial_json: str | None = None
    thinking: str | None = None
    signature: str | None = None
    citation: Any = None
    content: Any = None
    encrypted_content: str | None = None
    stop_reason: str | None = None
    stop_details: dict[str, Any] | None = None


class _MessagesEvent(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: _MessagesDelta | None = None
    content_block: Raw = Raw()
    message: _Message | str | None = None
    usage: _MessagesUsage | None = None
    error: Any = None


class _Input(Struct, gc=False):
    input: Raw = Raw(b"{}")


class _OpenBlock(Struct):
    kind: str
    block: Block
    pieces: list[str] = []
    """Its text, thoughts or input so far."""
    call: ToolCallDelta | None = None
    input: str = ""
    """The arguments that a call started with, which stand if none are streamed."""
    signature: list[str] = []


_NO_DETAILS = _MessagesDetails()
_FREE_TOOLS = ("web_fetch", "tool_search")
"""Prefixes of the names of the server's own tools that cost only their tokens."""
_decode_input = msgspec.json.Decoder(_Input).decode


class _ReceivedMessage(Received, frozen=True):
    def parsed(self) -> Any:
        """A stream is given as the message that it adds up to, since a long call is streamed unasked."""
        events = super().parsed()
        if not self.streamed:
            return events
        message: Block = {}
        blocks: dict[int, Block] = {}
        pieces: dict[tuple[int, str], list[str]] = {}
        for event in events:
            kind, index, delta = event.get("type"), event.get("index", 0), event.get("delta") or {}
            if kind == "message_start" and isinstance(event.get("message"), dict):
                message = event["message"]
                blocks = dict(enumerate(message.get("content") or ()))
            elif kind == "message_delta":
                usage = (message.get("usage") or {}) | present(event.get("usage") or {})
                message |= _without(event, "type", "delta") | delta | {"usage": usage}
            elif kind == "content_block_start":
                blocks[index] = event["content_block"]
            elif kind == "content_block_delta":
                for key, value in delta.items():
                    if key == "citation":
                        blocks[index]["citations"] = [*(blocks[index].get("citations") or ()), value]
                    elif key != "type" and value and isinstance(value, str):
                        pieces.setdefault((index, key), []).append(value)
        for (index, key), texts in pieces.items():
            if key == "partial_json":  # A call that was cut off stays as its text.
                value = Received(("".join(texts).encode(errors="replace"),), False).parsed()
                blocks[index]["input"] = "".join(texts) if value is None else value
            else:
                blocks[index][key] = f"{blocks[index].get(key) or ''}{''.join(texts)}"
        return message | {"content": list(blocks.values())}


class MessagesDecoder(StreamDecoder):
    received_type = _ReceivedMessage
    endings = {
        "end_turn": "stop",
        "stop_sequence": "stop",
        "tool_use": "tool_calls",
        "max_tokens": "length",
        "refusal": "filter",
        "pause_turn": "pause",
        "compaction": "pause",
        "model_context_window_exceeded": "overflow",
        "schema_enforcement_failed": "bad_output",
        "server_timeout": "transient",
    }
    decode_whole = msgspec.json.Decoder(_Message, strict=False).decode
    decode_event = msgspec.json.Decoder(_MessagesEvent, strict=False).decode

    _blocks: list[_OpenBlock] = []
    _open: dict[int, _OpenBlock] = {}
    _call_indexes: set[int] = set()

    def take_whole(self, body: _Message) -> None:
        if body.error:
            raise self.reported()
        if body.content is None and body.stop_reason is None:
            raise BadReply("it holds no message")
        self._take_message(body)

    def _take_message(self, message: _Message) -> None:
        self.id, self.model = message.id, message.model
        self._take_ending(message, message.usage)
        for index, block in enumerate(message.content or ()):
            self._start(index, bytes(block))
            self._stop(index)

    def take_event(self, event: _MessagesEvent) -> None:
        kind, delta = event.type, event.delta
        if kind == "content_block_delta" and delta:
            if delta.text and (block := self._open.get(event.index)) and block.kind == "text":
                block.pieces.append(delta.text)
                self.deltas.append(TextDelta(delta.text))
            else:
                self._take_delta(event.index, delta)
        elif kind == "content_block_start":
            self._start(event.index, bytes(event.content_block))
        elif kind == "content_block_stop":
            self._stop(event.index)
        elif kind == "message_start" and isinstance(event.message, _Message):
            if self._blocks:
                raise BadReply("a second message starts inside the first")
            self._take_message(event.message)
        elif kind == "message_delta":
            self._take_ending(delta or _MessagesDelta(), event.usage)
        elif kind == "message_stop":
            self.done = True
        elif kind == "error" or event.error:
            raise self.reported()

    def _start(self, index: int, data: bytes) -> None:
        block = parse(any_json, data)
        kind = member(block, "type", str)
        opened = self._open[index] = _OpenBlock(kind, block)
        if kind in ("text", "thinking"):
            if text := member(block, kind, str):
                opened.pieces.append(text)
                self.deltas.append(TextDelta(text) if kind == "text" else ReasoningDelta(text))
        elif kind == "tool_use":
            if index in self._call_indexes and not block.get("id"):
                raise BadCall("it starts one tool call twice")
            self._call_indexes.add(index)
            opened.input = bytes(parse(_decode_input, data).input).decode(errors="replace")
            opened.call = self.start_call(member(block, "id", str), member(block, "name", str))
        self._blocks.append(opened)

    def _stop(self, index: int) -> None:
        block = self._open.pop(index, None)
        if block and block.call and not block.pieces:
            self._add_arguments(block, block.input)

    def _add_arguments(self, block: _OpenBlock, text: str) -> None:
        block.pieces.append(text)
        if block.call:
            self.show_call(block.call.index, block.call.id, block.call.name, text)

    def _take_delta(self, index: int, delta: _MessagesDelta) -> None:
        block = self._open.get(index)
        if block is None:
            raise BadReply(f"a delta is for block {index}, which is not open")
        if delta.partial_json and block.kind not in ("text", "thinking"):
            self._add_arguments(block, delta.partial_json)
        elif delta.thinking and block.kind == "thinking":
            block.pieces.append(delta.thinking)
            self.deltas.append(ReasoningDelta(delta.thinking))
        elif delta.signature:
            block.signature.append(delta.signature)
        elif delta.citation:
            cited = block.block["citations"] = member(block.block, "citations", list)
            cited.append(delta.citation)
        elif block.kind == "compaction":
            block.pieces += [delta.content] if isinstance(delta.content, str) else []
            if delta.encrypted_content:
                block.block["encrypted_content"] = delta.encrypted_content

    def _take_ending(self, ending: _Message | _MessagesDelta, counts: _MessagesUsage | None) -> None:
        self.reason = ending.stop_reason or self.reason
        if details := ending.stop_details:
            said = [details.get("category"), details.get("explanation")]
            self.explanation = ": ".join([text for text in said if isinstance(text, str)])
        if counts and self.counts:
            # Counts are running totals, and a later event may give only some of them.
            for name in counts.__struct_fields__:
                if getattr(counts, name) is None:
                    setattr(counts, name, getattr(self.counts, name))
        self.counts = counts or self.counts

    def turn(self) -> Turn:
        parts: list[Part] = []
        blocks, cited = [], []
        plain, length = True, 0
        for opened in self._blocks:
            text, block = "".join(opened.pieces), dict(opened.block)
            if opened.call:
                parts.append(ToolCall(opened.call.id, opened.call.name, text or opened.input))
                block = _without(block, "id", "name", "input")
            elif opened.kind == "text":
                parts.append(Text(text))
                block = _without(block, "text")
                if "citations" in block:
                    cited.append(citations.of_block(block["citations"], length, length + len(text)))
                length += len(text)
            elif opened.kind in ("thinking", "redacted_thinking"):
                parts.append(Reasoning(text))
                block.pop("thinking", None)
                if opened.signature:
                    block["signature"] = "".join(opened.signature)
            elif opened.kind == "compaction":
                block["content"] = text or block.get("content")
            elif text:
                block["input"] = _server_input(text)
            self.opaque = self.opaque or opened.kind not in ("text", "tool_use") or "citations" in block
            plain = plain and len(block) == 1 and not self.opaque
            blocks.append(block)
        if cited:
            self.citations = citations.gathered(*cited)
        return parts, None if plain else blocks

    def usage(self, counts: _MessagesUsage) -> Usage:
        self.tier = counts.service_tier
        total = _added(counts.iterations) if counts.iterations else counts
        read, written = known(total.cache_read_input_tokens), known(total.cache_creation_input_tokens)
        fresh = known(total.input_tokens)
        searches = known((counts.server_tool_use or _NO_DETAILS).web_search_requests)
        return Usage(
            None if fresh is None else fresh + (read or 0) + (written or 0),
            known(total.output_tokens),
            read,
            written,
            known((counts.output_tokens_details or _NO_DETAILS).thinking_tokens),
            self._special_rate(counts, searches),
            searches or 0 if self.quirks.search_fee else 0,
        )

    def _special_rate(self, counts: _MessagesUsage, searches: int | None) -> str | None:
        for word in (
            counts.speed or self.asked("speed"),
            counts.inference_geo or self.asked("inference_geo"),
        ):
            if word and (rate := unless_standard(word)):
                return rate
        passes = counts.iterations or ()
        for each in (counts, *passes):
            if each.type not in (None, "message", "compaction"):
                return "another model"
            if each.cache_creation and each.cache_creation.ephemeral_1h_input_tokens:
                return "1-hour cache"
        tools = [str(opened.block.get("name")) for opened in self._blocks if opened.kind == "server_tool_use"]
        if not (searches or tools or len(passes) > 1):
            return None
        # Only the count that comes with the stop reason is final.
        is_priced = searches is not None and self.quirks.search_fee and self.reason
        priced = (*_FREE_TOOLS, "web_search") if is_priced else _FREE_TOOLS
        is_unknown = (searches and not is_priced) or any(not name.startswith(priced) for name in tools)
        return SERVER_TOOL if is_unknown else SEVERAL_PASSES


def _added(passes: list[_MessagesUsage]) -> _MessagesUsage:
    """The token counts of several passes together. One that no pass gives stays None."""
    total = _MessagesUsage()
    for each in passes:
        for name in each.__struct_fields__:
            if name.endswith("_tokens") and (count := known(getattr(each, name))) is not None:
                setattr(total, name, (getattr(total, name) or 0) + count)
    return total


def _without(block: Block, *held: str) -> Block:
    """A copy of the block without the members that its part holds, or that are empty."""
    return {key: value for key, value in block.items() if key not in held and value not in (None, [])}


def _server_input(text: str) -> Any:
    try:
        return parse(any_json, text.encode())
    except BadReply:
        return {"unparsed_arguments": text}
