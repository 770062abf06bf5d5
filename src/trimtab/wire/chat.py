"""Chat Completions requests."""

from collections.abc import Sequence
from typing import Any

from trimtab.core.messages import Attachment, Message, Text, ToolCall
from trimtab.wire.chat_reply import ChatDecoder
from trimtab.wire.encoding import Answer, Codec, Content, Json, declaration, file_name, url_of
from trimtab.wire.replay import Block, present

_AUDIO_FORMATS = {"mpeg": "mp3", "x-wav": "wav", "wave": "wav", "vnd.wave": "wav", "mp4": "m4a"}


class ChatCodec(Codec):
    dialect = "chat"
    history_field = "messages"
    decoder_type = ChatDecoder
    path = "/chat/completions"
    # The dialect itself has none. These are for a row that claims them, as the test kit's does.
    declarations = {"web_search": {"type": "web_search"}, "code_execution": {"type": "code_execution"}}

    def fields(self) -> Json:
        request, quirks = self.request, self.quirks
        tools = [
            {
                "type": "function",
                "function": declaration(t, "parameters") | ({"strict": True} if t.strict else {}),
            }
            for t in request.tools
        ]
        return {
            "model": request.model,
            "tools": tools + self.provider_tools() or None,
            "tool_choice": self._tool_choice() if tools else None,
            "response_format": self._format(),
            **self._reasoning(),
            quirks.output_cap_field: request.max_output_tokens,
            **self.sampling(),
            "service_tier": self.service_tier(),
            "stop": request.stop or None,
            "cache_control": {"type": "ephemeral"} if self.marks_cache() else None,
            "stream": self.stream or None,
            "stream_options": {"include_usage": True} if self.stream and quirks.stream_options else None,
        }

    def _tool_choice(self) -> str | Json | None:
        choice = self.request.tool_choice
        if choice == "required":
            return self.quirks.required_choice
        if choice in (None, "auto", "none"):
            return choice
        return {"type": "function", "function": {"name": choice}}

    def _format(self) -> Json | None:
        output = self.request.output
        if output is None:
            return None
        if output.schema is None:
            return {"type": "json_object"}
        schema = {"name": output.name, "schema": output.schema, "strict": output.strict}
        return {"type": "json_schema", "json_schema": schema}

    def _reasoning(self) -> Json:
        level, budget = self.request.reasoning, self.request.reasoning_budget
        style = self.quirks.reasoning_style
        if style == "object":
            if level == "off":
                return {"reasoning": {"enabled": False}}
            if budget is not None:
                return {"reasoning": {"max_tokens": budget}}  # A level beside a budget is refused.
            return {"reasoning": level and {"effort": level}}
        if budget is not None:
            raise self.cannot_send("a reasoning budget", "Set a reasoning level")
        if level == "off":
            return {"reasoning_effort": "none"} if style == "native" else {"thinking": {"type": "disabled"}}
        return {
            "thinking": {"type": "enabled"} if level and style == "switch" else None,
            "reasoning_effort": level,
        }

    def preamble(self) -> list[Json]:
        system = self.request.system
        return [{"role": self.quirks.system_role, "content": system}] if system else []

    def user(self, parts: Sequence[Content]) -> list[Json]:
        return [{"role": "user", "content": self._content(parts)}]

    def _content(self, parts: Sequence[Content]) -> str | list[Json]:
        if len(parts) == 1 and type(parts[0]) is Text:
            return parts[0].text
        texts = [self.text_of(part) for part in parts]
        if None not in texts:
            return "\n\n".join(filter(None, texts))  # Several servers take nothing but a string.
        return [
            self._media(part)
            if text is None and isinstance(part, Attachment)
            else {"type": "text", "text": text}
            for part, text in zip(parts, texts, strict=True)
            if text != ""
        ]

    def _media(self, attachment: Attachment) -> Json:
        family, _, subtype = attachment.media_type.partition("/")
        style = self.quirks.document_part
        if family in ("image", "video"):
            return {"type": f"{family}_url", f"{family}_url": {"url": url_of(attachment)}}
        if attachment.data is None and (family == "audio" or style == "file"):
            raise self.cannot_send(f"{attachment.media_type} by URL", "Attach the file's bytes")
        if family == "audio":
            audio = {"data": attachment.data, "format": _AUDIO_FORMATS.get(subtype, subtype)}
            return {"type": "input_audio", "input_audio": audio}
        if style == "document_url":
            return {"type": "document_url", "document_url": url_of(attachment)}
        return {"type": "file", "file": {"filename": file_name(attachment), "file_data": url_of(attachment)}}

    def assistant(self, turn: Message, blocks: list[Block] | None) -> list[Json]:
        kept = blocks[0] if blocks else {}
        text, calls = turn.text, turn.tool_calls
        if not (text or calls or "refusal" in kept):
            return []  # Several servers refuse a turn that says nothing.
        message: Json = {"role": "assistant", "content": text or (None if calls else "")}
        if calls:
            extras = kept.get("calls") or [None] * len(calls)
            message["tool_calls"] = [
                self._call(call, extra) for call, extra in zip(calls, extras, strict=True)
            ]
        if self.quirks.reasoning_replay == "required":
            message["reasoning_content"] = ""
        if kept:
            message |= self._thoughts(turn, kept)
            message |= present({key: kept.get(key) for key in ("refusal", "extra_content")})
        return [message]

    def _call(self, call: ToolCall, extra: Any) -> Json:
        arguments = self.arguments_of(call)
        function = {"name": call.name, "arguments": arguments}
        return present({"id": call.id, "type": "function", "function": function, "extra_content": extra})

    def _thoughts(self, turn: Message, kept: Block) -> Json:
        """Reasoning goes back in the field that it came in."""
        field, details = kept.get("field"), kept.get("details")
        if details:
            if field == "details":
                details[0]["text"] = turn.reasoning
            return {"reasoning_details": details}
        if not field or self.quirks.reasoning_replay == "never":
            return {}
        if field != "content":
            name = field if self.quirks.reasoning_replay == "as_received" else "reasoning_content"
            return {name: turn.reasoning}
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": turn.reasoning}]}
        return {"content": [thinking, {"type": "text", "text": turn.text}] if turn.text else [thinking]}

    def results(self, turn: Message, answers: list[Answer]) -> list[Json]:
        return [
            {
                "role": "tool",
                "tool_call_id": call.id,
                "content": self._content([Text(result.content), *result.attachments]),
            }
            for call, result in answers
        ]
