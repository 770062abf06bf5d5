"""Responses replies. A turn is built from finished items, and from the deltas of any that is cut off."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from trimtab.core.events import ReasoningDelta, TextDelta, ToolCallDelta
from trimtab.core.messages import Part, Reasoning, Text, ToolCall
from trimtab.core.response import SERVER_TOOL, Received, Refusal, Usage
from trimtab.wire import citations
from trimtab.wire.decoding import NO_DETAILS, Ending, StreamDecoder, TokenDetails, Turn, known
from trimtab.wire.limits import BadCall, BadReply, member
from trimtab.wire.replay import Block, present


class _ResponsesUsage(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None
    num_server_side_tools_used: int | None = None


class _Incomplete(Struct, gc=False):
    reason: str | None = None


class _Response(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    status: str | None = None
    output: list[dict[str, Any]] | None = None
    usage: _ResponsesUsage | None = None
    service_tier: Any = None
    incomplete_details: _Incomplete | None = None
    error: Any = None
    detail: Any = None


class _ResponsesEvent(Struct, gc=False):
    type: str = ""
    output_index: int | None = None
    item_id: str | None = None
    delta: Any = None
    item: dict[str, Any] | None = None
    response: _Response | None = None
    error: Any = None


class _OpenItem(Struct):
    kind: str
    item: Block
    pieces: list[str] = []
    """Its deltas so far."""
    finished: bool = False
    call: ToolCallDelta | None = None

    @property
    def is_commentary(self) -> bool:
        """Whether it is a remark on the work in hand, as against the final answer."""
        return self.item.get("phase") == "commentary" and self.kind == "message"


_ITEM_OF_DELTA = {
    "response.output_text.delta": "message",
    "response.function_call_arguments.delta": "function_call",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning.delta": "reasoning",
}
_FREE_ITEMS = tuple(
    "message reasoning compaction function_call custom_tool_call mcp_ tool_search apply_patch local_shell "
    "computer_call".split()
)
"""Prefixes of the types of the items that cost only their tokens."""
_ITEM_EVENTS = ("response.output_item.added", "response.output_item.done")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.done")


class _ReceivedResponse(Received, frozen=True):
    def parsed(self) -> Any:
        """A stream is given as the response in its last event. Some servers leave the items out of that."""
        events = super().parsed()
        if not self.streamed:
            return events
        items = [event.get("item") for event in events if event.get("type") == "response.output_item.done"]
        response = events[-1]["response"]
        return response if len(response.get("output") or ()) >= len(items) else response | {"output": items}


class ResponsesDecoder(StreamDecoder):
    received_type = _ReceivedResponse
    endings = {
        "completed": "stop",
        "max_output_tokens": "length",
        "max_tokens": "length",
        "content_filter": "filter",
    }
    decode_whole = msgspec.json.Decoder(_Response, strict=False, float_hook=Raw).decode
    decode_event = msgspec.json.Decoder(_ResponsesEvent, strict=False, float_hook=Raw).decode

    _items: list[_OpenItem] = []
    _open: dict[int | str | None, _OpenItem] = {}
    _held: list[tuple[_OpenItem, str]] = []
    """Commentary that is not shown yet, since what follows it decides whether it is text or reasoning."""
    _call_keys: set[int | str] = set()

    def take_whole(self, body: _Response) -> None:
        self._take_response(body)
        if body.status is None:
            raise BadReply("it holds no response")

    def _take_response(self, response: _Response) -> None:
        self.id, self.model = response.id or self.id, response.model or self.model
        self.counts, self.tier = response.usage, response.service_tier
        details = response.incomplete_details
        self.reason = (details and details.reason) or response.status
        if response.output and len(response.output) >= len(self._items):
            self._take_output(response.output)
        self._release()
        if response.error or response.detail:
            raise self.reported()

    def _take_output(self, output: list[Block]) -> None:
        """Finish any items that the stream left open. The rest stay, as `output` encrypts reasoning anew."""
        streamed: dict[str, list[_OpenItem]] = {}
        for opened in reversed(self._items):
            streamed.setdefault(opened.kind, []).append(opened)
        items = []
        for item in output:
            alike = streamed.get(member(item, "type", str))
            items.append(alike.pop() if alike else self._add(item))
            if not items[-1].finished:
                self._finish(items[-1], item)
        self._items = items

    def take_event(self, event: _ResponsesEvent) -> None:
        # llama.cpp gives no index, and Copilot changes the id from event to event.
        key = event.item_id if event.output_index is None else event.output_index
        if kind := _ITEM_OF_DELTA.get(event.type):
            text = event.delta
            if type(text) is not str:
                raise BadReply(f"the delta of a {event.type} event is not text")
            opened = self._open.get(key)
            if opened is None or opened.kind != kind:
                opened = self._open[key] = self._unfinished(kind) or self._add({"type": kind})
            self._show(opened, text)
        elif event.item is not None and event.type in _ITEM_EVENTS:
            key = member(event.item, "id", str) or None if key is None else key
            self._take_item(key, event.item, event.type.endswith("added"))
        elif event.type == "response.reasoning_summary_part.added":
            if (opened := self._open.get(key)) and opened.kind == "reasoning" and opened.pieces:
                self._show(opened, "\n\n")
        elif event.type == "error" or event.error:
            raise self.reported()
        elif event.response and event.type in _LAST_EVENTS:
            self.done = True
            if event.type != "response.done":
                event.response.status = event.response.status or event.type.removeprefix("response.")
            self._take_response(event.response)
        elif event.response:
            self.id, self.model = event.response.id, event.response.model

    def _unfinished(self, kind: object) -> _OpenItem | None:
        last = self._items[-1] if self._items else None
        return last if last and not last.finished and last.kind == kind else None

    def _take_item(self, key: int | str | None, item: Block, is_new: bool) -> None:
        if key is not None and item.get("type") == "function_call":
            if (is_new or key not in self._open) and key in self._call_keys and not item.get("call_id"):
                raise BadCall("it starts one tool call twice")
            self._call_keys.add(key)
        if is_new:
            self._open[key] = self._add(item)
        else:
            opened = self._open.pop(key, None) or self._unfinished(item.get("type"))
            self._finish(opened or self._add(item), item)

    def _add(self, item: Block) -> _OpenItem:
        opened = _OpenItem(member(item, "type", str), item)
        self._items.append(opened)
        if self._held and opened.kind in ("message", "function_call") and not opened.is_commentary:
            self._release()
        if opened.kind == "function_call":
            opened.call = self.start_call(member(item, "call_id", str), member(item, "name", str))
        return opened

    def _has_answer(self) -> bool:
        return any(opened.kind == "message" and not opened.is_commentary for opened in self._items)

    def _release(self) -> None:
        """Show the commentary held so far. It is reasoning if an answer follows, and otherwise the text."""
        answered = self._held and self._has_answer()
        for opened, text in self._held:
            self.deltas.append(ReasoningDelta(text) if answered and opened.is_commentary else TextDelta(text))
        self._held = []

    def _show(self, opened: _OpenItem, text: str) -> None:
        if not text:
            return
        opened.pieces.append(text)
        if call := opened.call:
            self.show_call(call.index, call.id, call.name, text)
        elif opened.kind != "message":
            self.deltas.append(ReasoningDelta(text))
        elif opened.is_commentary:
            self._held.append((opened, text))
        else:
            self.deltas.append(TextDelta(text))

    def _finish(self, opened: _OpenItem, item: Block) -> None:
        kind = opened.kind = member(item, "type", str)
        opened.item, opened.finished = item, True
        if opened.pieces or self.whole:
            return
        if kind == "function_call":
            self._show(opened, member(item, "arguments", str))
        elif kind in ("message", "reasoning"):
            entries = member(item, "summary", list) + member(item, "content", list)
            texts = filter(None, [member(entry, "text", str) for entry in entries])
            self._show(opened, ("" if kind == "message" else "\n\n").join(texts))

    def ending(self, usage: Usage) -> Ending | None:
        # llama.cpp and Ollama say `completed` even of a reply that the cap cut.
        cap = self.request.max_output_tokens
        capped = self.reason == "completed" and cap is not None and usage.output_tokens == cap
        return "length" if capped else super().ending(usage)

    def turn(self) -> Turn:
        parts: list[Part] = []
        blocks, answer = [], []
        answered = self._has_answer()
        for position, opened in enumerate(self._items):
            kind, item = opened.kind, present(opened.item)
            streamed = None if opened.finished else "".join(opened.pieces)
            if kind == "function_call":
                minted = opened.call.id if opened.call else self.mint_id(position)
                id, name = member(item, "call_id", str) or minted, member(item, "name", str)
                parts.append(ToolCall(id, name, streamed or member(item, "arguments", str)))
                item = {key: item[key] for key in item if key not in ("call_id", "name", "arguments")}
            elif kind == "message":
                if streamed:
                    item["content"] = [{"type": "output_text", "text": streamed, "annotations": []}]
                is_thought = answered and opened.is_commentary
                answer += [] if is_thought else member(item, "content", list)
                parts += map(Reasoning if is_thought else Text, self._hollow(item))
                item["role"] = "assistant"
            elif kind == "reasoning":
                if streamed is not None:
                    item.pop("encrypted_content", None)  # Until the item is done, this may be partial.
                    item["summary"] = [{"type": "summary_text", "text": streamed}] if streamed else []
                parts += map(Reasoning, self._hollow(item) or [""])
                item.setdefault("summary", [])
                item.pop("status", None)  # Refused on the way back.
            self.opaque = self.opaque or kind not in ("message", "function_call")
            blocks.append(item)
        if self.opaque:
            self.citations = citations.gathered(citations.of_texts(answer))
        # Reasoning that nothing followed is refused on the way back.
        is_cut = self.reason != "completed"
        while blocks and blocks[-1].get("type") == "reasoning" and (is_cut or len(blocks) == 1):
            blocks.pop()
        return parts, blocks or None

    def tokens(self, reply: Any) -> list[Any]:
        messages = [item for item in reply.get("output") or () if item.get("type") == "message"]
        answers = [item for item in messages if item.get("phase") != "commentary"] or messages
        entries = [entry for item in answers for entry in item.get("content") or ()]
        return [token for entry in entries for token in entry.get("logprobs") or ()]

    def _hollow(self, item: Block) -> list[str]:
        """Take the texts out of an item, and leave a null where each is to go back."""
        texts = []
        for field in ("summary", "content"):
            if field not in item:
                continue
            entries = []
            for entry in member(item, field, list):
                text = member(entry, "text", str)
                entry = present(entry)
                entry.pop("logprobs", None)
                if text:
                    texts.append(text)
                    entry["text"] = None
                if refusal := member(entry, "refusal", str):
                    self.refusal = Refusal("model", refusal)
                self.opaque = self.opaque or bool(refusal or entry.get("annotations"))
                entries.append(entry)
            item[field] = entries
        return texts

    def usage(self, counts: _ResponsesUsage) -> Usage:
        inputs = counts.input_tokens_details or NO_DETAILS
        outputs = counts.output_tokens_details or NO_DETAILS
        rate = "audio" if inputs.audio_tokens or outputs.audio_tokens else None
        if counts.num_server_side_tools_used or not all(i.kind.startswith(_FREE_ITEMS) for i in self._items):
            rate = SERVER_TOOL
        return Usage(
            known(counts.input_tokens),
            known(counts.output_tokens),
            known(inputs.cached_tokens),
            known(inputs.cache_write_tokens),
            known(outputs.reasoning_tokens),
            rate,
        )
