"""Messages requests."""

import re
from collections.abc import Sequence

from msgspec import Raw

from trimtab.core.messages import Attachment, Message, Reasoning, Text, ToolCall, ToolResult
from trimtab.core.request import Request
from trimtab.wire.encoding import Answer, Codec, Content, Json, declaration, object_arguments
from trimtab.wire.messages_reply import MessagesDecoder
from trimtab.wire.replay import Block, present

DEFAULT_OUTPUT_TOKENS = 8192
"""The dialect requires a cap. This one is sent, on top of any reasoning budget, when none is given."""

# Anthropic's SDK refuses to ask for more than this without a stream, and its lower limit for Opus 4 and 4.1.
_MOST_UNSTREAMED, _MOST_FOR_SLOW_MODELS = 21_333, 8192
_SLOW_MODELS = r"claude-(4-opus|opus-4(-[01]\b|-2025|@))"
_LEAST_TOKENS_A_SECOND = 10

_CACHED = {"type": "ephemeral"}
VERSION_HEADER = ("anthropic-version", "2023-06-01")
_VERTEX_VERSION = "vertex-2023-10-16"
_BLOCK_BINDING = ("anthropic-beta", "thinking-binding-controls-2026-08-01")
# The block that holds each kind of part.
_HOLDERS: dict[type, str] = {Text: "text", ToolCall: "tool_use"}


class MessagesCodec(Codec):
    dialect = "messages"
    history_field = "messages"
    decoder_type = MessagesDecoder
    # Every current model takes these versions. Later ones are for some models only.
    declarations = {
        "web_search": {"type": "web_search_20250305", "name": "web_search"},
        "code_execution": {"type": "code_execution_20250825", "name": "code_execution"},
    }

    @property
    def path(self) -> str:
        if not self.quirks.raw_predict:
            return "/messages"
        from urllib.parse import quote

        method = "streamRawPredict" if self.stream else "rawPredict"
        return f"/models/{quote(self.request.model, '@')}:{method}"

    @classmethod
    def long_call_seconds(cls, request: Request) -> float | None:
        cap = (request.extra or {}).get("max_tokens", _cap(request))
        if type(cap) is not int or cap <= _MOST_FOR_SLOW_MODELS:
            return None
        is_long = cap > _MOST_UNSTREAMED or re.search(_SLOW_MODELS, request.model)
        return cap / _LEAST_TOKENS_A_SECOND if is_long else None

    @property
    def headers(self) -> tuple[tuple[str, str], ...]:
        thinking = (self.request.extra or {}).get("thinking")
        binds = isinstance(thinking, dict) and "block_binding" in thinking
        return (VERSION_HEADER, _BLOCK_BINDING) if binds else (VERSION_HEADER,)

    def fields(self) -> Json:
        request = self.request
        tools = [
            declaration(t, "input_schema") | ({"strict": True} if t.strict else {}) for t in request.tools
        ] + self.provider_tools()
        system: str | list[Json] | None = request.system or None
        if self.marks_cache():
            # The top-level mark follows one conversation. This one lets others share the same opening.
            if system:
                system = [{"type": "text", "text": system, "cache_control": _CACHED}]
            elif tools:
                tools[-1]["cache_control"] = _CACHED
        thinking, effort = self._thinking()
        return {
            "anthropic_version": _VERTEX_VERSION if self.quirks.raw_predict else None,
            "model": None if self.quirks.raw_predict else request.model,
            "max_tokens": _cap(request),
            "system": system,
            "tools": tools or None,
            "tool_choice": self._tool_choice() if request.tools else None,
            "thinking": thinking,
            "output_config": present({"effort": effort, "format": self._format()}) or None,
            **self.sampling(),
            "service_tier": self.service_tier(),
            "stop_sequences": request.stop or None,
            "cache_control": _CACHED if self.marks_cache() else None,
            "stream": self.stream or None,
        }

    def _tool_choice(self) -> Json | None:
        choice = self.request.tool_choice
        if choice is None:
            return None
        kind = {"auto": "auto", "none": "none", "required": "any"}.get(choice)
        return {"type": kind} if kind else {"type": "tool", "name": choice}

    def _thinking(self) -> tuple[Json | None, str | None]:
        level, budget = self.request.reasoning, self.request.reasoning_budget
        if level == "off":
            return {"type": "disabled"}, None
        if budget is not None:
            return {"type": "enabled", "budget_tokens": budget}, None
        switch = {"native": "adaptive", "switch": "enabled"}.get(self.quirks.reasoning_style)
        return {"type": switch} if level and switch else None, level

    def _format(self) -> Json | None:
        output = self.request.output
        if output is None:
            return None
        if output.schema is None:
            raise self.cannot_send("a request for JSON with no schema", "Give a schema")
        return {"type": "json_schema", "schema": output.schema}

    def user(self, parts: Sequence[Content]) -> list[Json]:
        return [{"role": "user", "content": self._content(parts)}]

    def _content(self, parts: Sequence[Content]) -> str | list[Json]:
        if len(parts) == 1 and type(parts[0]) is Text:
            return parts[0].text
        blocks: list[Json] = []
        for part in parts:
            text = self.text_of(part)
            if text is None and isinstance(part, Attachment):
                blocks.append(self._media(part))
            elif text and not text.isspace():
                blocks.append({"type": "text", "text": text})
        return blocks

    def _media(self, attachment: Attachment) -> Json:
        media_type = attachment.media_type
        if not media_type.startswith(("image/", "application/pdf")):
            raise self.cannot_send(f"this {media_type} attachment", "Attach an image, a PDF or a text file")
        source: Json = {"type": "url", "url": attachment.url}
        if attachment.data is not None:
            source = {"type": "base64", "media_type": media_type, "data": attachment.data}
        return {"type": "image" if media_type.startswith("image/") else "document", "source": source}

    def assistant(self, turn: Message, blocks: list[Block] | None) -> list[Json]:
        parts = [part for part in turn.parts if blocks is not None or type(part) in _HOLDERS]
        if blocks is None:
            blocks = [{"type": _HOLDERS[type(part)]} for part in parts]
        held = iter(parts)
        content = []
        for block in blocks:
            if block.get("type") in ("text", "tool_use", "thinking", "redacted_thinking"):
                part = next(held)
                if isinstance(part, ToolCall):
                    block |= {"id": part.id, "name": part.name, "input": Raw(object_arguments(part))}
                elif isinstance(part, Text):
                    block["text"] = part.text
                elif isinstance(part, Reasoning) and block["type"] == "thinking":
                    block["thinking"] = part.text
            unsigned = block.get("type") == "thinking" and not block.get("signature")
            if not (unsigned and self.quirks.signed_thinking):
                content.append(block)
        content = _without_blank_text(content)
        return [{"role": "assistant", "content": content}] if content else []

    def results(self, turn: Message, answers: list[Answer]) -> list[Json]:
        return [{"role": "user", "content": [self._result(result) for _, result in answers]}]

    def _result(self, result: ToolResult) -> Json:
        content = self._content([Text(result.content), *result.attachments])
        block = {"type": "tool_result", "tool_use_id": result.call_id, "content": content}
        # An error with no content is a 400.
        return block | {"content": content or "Error", "is_error": True} if result.is_error else block


def _cap(request: Request) -> int:
    cap = request.max_output_tokens
    return DEFAULT_OUTPUT_TOKENS + (request.reasoning_budget or 0) if cap is None else cap


def _without_blank_text(content: list[Json]) -> list[Json]:
    """Join blank text to the text before it, or else drop it, since a blank block is a 400."""
    kept: list[Json] = []
    for block in content:
        if block.get("type") != "text" or block["text"].strip():
            kept.append(block)
        elif kept and kept[-1].get("type") == "text":
            kept[-1]["text"] += block["text"]
    return kept
