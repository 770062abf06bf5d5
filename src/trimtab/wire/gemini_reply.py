"""Gemini replies. A stream is a series of whole replies, with no closing event."""

from binascii import a2b_base64
from itertools import chain, repeat
from typing import Any

import msgspec
from msgspec import Raw, Struct

from trimtab.core.events import ReasoningDelta, TextDelta
from trimtab.core.messages import Attachment, Part, Reasoning, Text, ToolCall
from trimtab.core.response import SERVER_TOOL, Refusal, Usage
from trimtab.wire import citations
from trimtab.wire.decoding import BAD_CALL_REASONS, Ending, StreamDecoder, Turn, known, parse, unless_standard
from trimtab.wire.limits import BadReply, any_json, member
from trimtab.wire.replay import Block, present

# Read one level deep: text is ready to use, and a call's arguments are still the model's exact bytes.
_Part = dict[str, str | bool | int | float | None | list[Raw] | dict[str, Raw]]


class _Content(Struct, gc=False):
    parts: list[_Part] | None = None


class _Candidate(Struct, rename="camel", gc=False):
    content: _Content | None = None
    index: int | None = None
    finish_reason: str | None = None
    finish_message: str | None = None
    grounding_metadata: dict[str, Any] | None = None
    citation_metadata: Any = None


class _Feedback(Struct, rename="camel", gc=False):
    block_reason: str | None = None
    block_reason_message: str | None = None


class _Share(Struct, gc=False):
    modality: str | None = None


class _GeminiUsage(Struct, rename="camel", gc=False):
    prompt_token_count: int | None = None
    candidates_token_count: int | None = None
    thoughts_token_count: int | None = None
    cached_content_token_count: int | None = None
    tool_use_prompt_token_count: int | None = None
    prompt_tokens_details: list[_Share] | None = None
    candidates_tokens_details: list[_Share] | None = None
    service_tier: str | None = None
    traffic_type: str | None = None


class _GeminiChunk(Struct, rename="camel", gc=False):
    candidates: list[_Candidate] | None = None
    usage_metadata: _GeminiUsage | None = None
    model_version: str | None = None
    response_id: str | None = None
    prompt_feedback: _Feedback | None = None
    error: Any = None


_FILTERS = (
    "SAFETY RECITATION BLOCKLIST PROHIBITED_CONTENT SPII IMAGE_SAFETY IMAGE_PROHIBITED_CONTENT "
    "IMAGE_RECITATION ESCALATION MODEL_ARMOR PUP_LIMITED_DISABLED"
).split()
_PLAIN_BLOCKS: tuple[Block, ...] = ({"text": None}, {"functionCall": {}})


class GeminiDecoder(StreamDecoder):
    # CONTINUATION is output cut at a limit of the server's own.
    endings = {
        "STOP": "stop",
        "MAX_TOKENS": "length",
        "CONTINUATION": "length",
        "MALFORMED_RESPONSE": "bad_output",
        **dict.fromkeys(BAD_CALL_REASONS, "bad_call"),
        **dict.fromkeys(_FILTERS, "filter"),
    }
    decode_whole = msgspec.json.Decoder(_GeminiChunk | list[_GeminiChunk], strict=False).decode
    decode_event = msgspec.json.Decoder(_GeminiChunk, strict=False).decode

    _parts: list[tuple[Block, Part | list[str] | None]] = []
    """Each block, with the part that it holds, or the pieces of its text."""
    _run: list[str] | None = None
    """The pieces of the last part, while that is unsigned text that more can join."""
    _run_is_thought: bool = False
    _grounded: bool = False
    _reports: list[Any] = []
    """What the candidate has said of its sources."""

    def take_whole(self, body: _GeminiChunk | list[_GeminiChunk]) -> None:
        # A gateway that drops `alt=sse` gives the chunks as one array.
        for chunk in body if isinstance(body, list) else [body]:
            self.take_event(chunk)
        if self.reason is None:
            raise BadReply("it holds no finished candidate")

    def take_event(self, event: _GeminiChunk) -> None:
        if event.error:
            raise self.reported(event.error)
        if not self.id:
            self.id, self.model = event.response_id, event.model_version or self.model
        if counts := event.usage_metadata:
            self.tier = counts.traffic_type or counts.service_tier or self.tier
            if counts.prompt_token_count is not None or counts.candidates_token_count is not None:
                self.counts = counts
        for candidate in event.candidates or ():
            if candidate.index:
                continue
            if candidate.content and candidate.content.parts:
                shown = len(self.deltas)
                for part in candidate.content.parts:
                    self._take_part(part)
                if self.reason == "STOP" and len(self.deltas) > shown:
                    self.reason = None  # It went on, so it has to stop again.
            if candidate.grounding_metadata:
                self._grounded = True
                self._reports.append(candidate.grounding_metadata)
            if candidate.citation_metadata:
                self._reports.append(candidate.citation_metadata)
            if candidate.finish_reason:
                self.reason, self.explanation = candidate.finish_reason, candidate.finish_message
            break
        if (feedback := event.prompt_feedback) and feedback.block_reason:
            self.reason, self.explanation = feedback.block_reason, feedback.block_reason_message
            self.refusal = Refusal("prompt", self.stated_reason())

    def _take_part(self, part: Block) -> None:
        text, thought = part.get("text"), part.get("thought") is True
        # Text is streamed in pieces, which are joined again. A signed part must stay as it came.
        unsigned = type(text) is str and len(part) == 1 + ("thought" in part)
        if text and type(text) is str:
            self.deltas.append(ReasoningDelta(text) if thought else TextDelta(text))
            if unsigned and self._run and thought == self._run_is_thought:
                self._run.append(text)
                return
        elif unsigned or not part:
            return
        block = present(part if unsigned else parse(any_json, msgspec.json.encode(part)))
        self._run = None
        if text := member(block, "text", str):
            if "functionCall" in block:
                raise BadReply("one part holds both text and a call")
            pieces = [text]
            self._run, self._run_is_thought = pieces if unsigned else None, thought
            self._parts.append((block | {"text": None}, pieces))
        elif "functionCall" in block:
            self._take_call(block, part["functionCall"])
        elif "inlineData" in block and not thought and (attachment := _attachment(block["inlineData"])):
            self._parts.append((block | {"inlineData": None}, attachment))
        else:
            # A search can show as this part alone. Running code has parts of its own, and no fee.
            self._grounded = self._grounded or "toolCall" in block
            self._parts.append((block, None))

    def _take_call(self, block: Block, raw: dict[str, Raw]) -> None:
        function = member(block, "functionCall", dict)
        if function.get("willContinue") or function.get("partialArgs"):
            raise BadReply("its calls come as partialArgs; leave streamFunctionCallArguments off")
        arguments = "{}" if function.get("args") is None else bytes(raw["args"]).decode(errors="replace")
        id = member(function, "id", str)
        shown = self.start_call(id, member(function, "name", str), arguments)
        call = ToolCall(shown.id, shown.name, arguments)
        self._parts.append((block | {"functionCall": {"id": id} if id else {}}, call))

    def complete(self) -> bool:
        if self.reason == "STOP" and not self.done and self._parts:
            # A stream also says STOP where it waits for one of the server's own tools.
            return self._parts[-1][0].keys().isdisjoint(("executableCode", "toolCall"))
        return self.reason is not None

    def ending(self, usage: Usage) -> Ending | None:
        return "filter" if self.refusal else super().ending(usage)

    def turn(self) -> Turn:
        parts: list[Part] = []
        blocks = []
        for block, held in self._parts:
            if isinstance(held, list):
                parts.append((Reasoning if block.get("thought") is True else Text)("".join(held)))
            elif held:
                parts.append(held)
            self.opaque = self.opaque or not block.keys() <= {"text", "functionCall"}
            blocks.append(block)
        if self._reports:
            text = "".join([part.text for part in parts if type(part) is Text])
            self.citations = citations.gathered(citations.of_grounding(self._reports, text))
        return parts, None if all(block in _PLAIN_BLOCKS for block in blocks) else blocks

    def tokens(self, reply: Any) -> list[Any]:
        first = [each for each in reply.get("candidates") or () if not each.get("index")][:1]
        result = (first[0].get("logprobsResult") if first else None) or {}
        tops: Any = chain(result.get("topCandidates") or (), repeat({}))
        return [
            _token(chosen) | {"top_logprobs": [_token(each) for each in top.get("candidates") or ()]}
            for chosen, top in zip(result.get("chosenCandidates") or (), tops, strict=False)
        ]

    def usage(self, counts: _GeminiUsage) -> Usage:
        # Pictures, video and documents are read at the price of text. Sound is not, nor is anything drawn.
        heard = [share for share in counts.prompt_tokens_details or () if share.modality == "AUDIO"]
        made = [share for share in counts.candidates_tokens_details or () if share.modality != "TEXT"]
        rate = SERVER_TOOL if self._grounded else None
        for share in heard + made:
            rate = unless_standard(share.modality) or rate
        # Here a count of zero is left out.
        return Usage(
            _sum(counts.prompt_token_count, counts.tool_use_prompt_token_count),
            _sum(counts.candidates_token_count, counts.thoughts_token_count),
            counts.cached_content_token_count,
            None,
            counts.thoughts_token_count,
            rate,
        )


def _token(candidate: Block) -> Block:
    return {"token": candidate.get("token", ""), "logprob": candidate.get("logProbability", 0)}


def _sum(a: int | None, b: int | None) -> int:
    return (known(a) or 0) + (known(b) or 0)


def _attachment(blob: Any) -> Attachment | None:
    """None for data that is not base64. The part is then only kept for replay."""
    text = member(blob, "data", str).replace("-", "+").replace("_", "/")
    try:
        return Attachment(member(blob, "mimeType", str), a2b_base64(text, strict_mode=True))
    except ValueError:
        return None
