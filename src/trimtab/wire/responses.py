"""Responses requests. Nothing is stored at the provider: each turn is replayed from our own record."""

import re
from collections.abc import Sequence

from trimtab.core.messages import Attachment, Message, Reasoning, Text, ToolCall
from trimtab.wire.encoding import Answer, Codec, Content, Json, declaration, file_name, url_of
from trimtab.wire.replay import Block, present
from trimtab.wire.responses_reply import ResponsesDecoder


class ResponsesCodec(Codec):
    dialect = "responses"
    history_field = "input"
    decoder_type = ResponsesDecoder
    path = "/responses"
    declarations = {
        "web_search": {"type": "web_search"},
        "code_execution": {"type": "code_interpreter", "container": {"type": "auto"}},
    }

    def fields(self) -> Json:
        request = self.request
        if request.stop:
            raise self.cannot_send("stop sequences", "Leave them out")
        if request.reasoning_budget is not None:
            raise self.cannot_send("a reasoning budget", "Set a reasoning level")
        # Left unsaid, `strict` is true here, and most schemas fall outside what that takes.
        tools = [
            {"type": "function", **declaration(t, "parameters"), "strict": t.strict} for t in request.tools
        ]
        choice: str | Json | None = request.tool_choice
        if choice not in (None, "auto", "none", "required"):
            choice = {"type": "function", "name": choice}
        instructions = None if self.preamble() else request.system
        return {
            "model": request.model,
            "instructions": instructions or ("" if self.quirks.instructions_required else None),
            "tools": tools + self.provider_tools() or None,
            "tool_choice": choice if tools else None,
            "text": self._format(),
            "reasoning": request.reasoning and {"effort": request.reasoning.replace("off", "none")},
            "include": ["reasoning.encrypted_content"] if self._may_reason() else None,
            "max_output_tokens": request.max_output_tokens,
            **self.sampling(),
            "service_tier": self.service_tier(),
            "logprobs": None,  # Asked for in `include`.
            "store": False,
            "stream": self.stream or None,
        }

    def _with_extra(self, fields: Json) -> Json:
        """What a setting needs in `include` is added last, since a list in `extra` replaces ours."""
        fields = super()._with_extra(fields)
        needed = ["message.output_text.logprobs"] if self.request.logprobs else []
        if "code_execution" in self.request.provider_tools:
            needed.append("code_interpreter_call.outputs")  # Nothing is stored, so these must go back too.
        if needed and isinstance(given := fields.get("include") or [], list | tuple):
            fields["include"] = [*given, *[name for name in needed if name not in given]]
        return fields

    def _may_reason(self) -> bool:
        """Whether to ask for encrypted reasoning, which can be a 400 on a model that cannot reason."""
        pattern = self.quirks.encrypted_reasoning
        if pattern is None:
            return False
        return self.request.reasoning not in (None, "off") or bool(re.match(pattern, self.request.model))

    def _format(self) -> Json | None:
        output = self.request.output
        if output is None:
            return None
        if output.schema is None:
            return {"format": {"type": "json_object"}}
        schema = {"name": output.name, "schema": output.schema, "strict": output.strict}
        return {"format": {"type": "json_schema", **schema}}

    def preamble(self) -> list[Json]:
        system, output, role = self.request.system, self.request.output, self.quirks.system_role
        # JSON mode is refused unless the input says "JSON", and `instructions` does not count as input.
        if system and (role == "developer" or (output and output.schema is None)):
            return [{"role": role, "content": system}]
        return []

    def user(self, parts: Sequence[Content]) -> list[Json]:
        return [{"role": "user", "content": self._content(parts)}]

    def _content(self, parts: Sequence[Content]) -> str | list[Json]:
        if len(parts) == 1 and type(parts[0]) is Text:
            return parts[0].text
        content = []
        for part in parts:
            text = self.text_of(part)
            if text is None and isinstance(part, Attachment):
                content.append(self._media(part))
            elif text:
                content.append({"type": "input_text", "text": text})
        return content

    def _media(self, attachment: Attachment) -> Json:
        media_type = attachment.media_type
        if media_type.startswith("image/"):
            return {"type": "input_image", "image_url": url_of(attachment), "detail": "auto"}
        if media_type.startswith(("audio/", "video/")):
            raise self.cannot_send(f"this {media_type} attachment", "Attach an image or a document")
        if attachment.data is None:
            return {"type": "input_file", "file_url": attachment.url}
        return {"type": "input_file", "filename": file_name(attachment), "file_data": url_of(attachment)}

    def assistant(self, turn: Message, blocks: list[Block] | None) -> list[Json]:
        if blocks is None:
            return [
                self._call(part)
                if isinstance(part, ToolCall)
                else {"role": "assistant", "content": part.text}
                for part in turn.parts
                if isinstance(part, ToolCall) or (isinstance(part, Text) and part.text)
            ]
        calls = iter(turn.tool_calls)
        texts = iter([part.text for part in turn.parts if isinstance(part, Text | Reasoning) and part.text])
        for item in blocks:
            if item.get("type") == "function_call":
                item |= self._call(next(calls))
            elif item.get("type") in ("message", "reasoning"):
                for entry in (*(item.get("summary") or ()), *(item.get("content") or ())):
                    if entry.get("text", "") is None:
                        entry["text"] = next(texts)
        return self._replayable(blocks)

    def _call(self, call: ToolCall) -> Json:
        arguments = self.arguments_of(call)
        return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments}

    def _replayable(self, items: list[Json]) -> list[Json]:
        """Leave out reasoning that the server would have to look up by its id, as it has stored none."""
        readable = ("encrypted_content", "content", *["summary"] * (self.quirks.encrypted_reasoning is None))
        kept = [item for item in items if item.get("type") != "reasoning" or any(map(item.get, readable))]
        return items if len(kept) == len(items) else [_without_id(item) for item in kept]

    def results(self, turn: Message, answers: list[Answer]) -> list[Json]:
        return [
            {
                "type": "function_call_output",
                "call_id": call.id,
                "output": self._content([Text(result.content), *result.attachments]),
            }
            for call, result in answers
        ]


def _without_id(item: Json) -> Json:
    """The item without its id, which is refused once the reasoning before it has been left out."""
    if item.get("type") == "message":
        text = "".join([entry.get("text") or entry.get("refusal", "") for entry in item.get("content", ())])
        return present({"role": "assistant", "content": text, "phase": item.get("phase")})
    return present(item | {"id": None}) if item.get("type") == "function_call" else item
