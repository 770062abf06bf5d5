"""Chat Completions replies. A whole reply is read as a stream of one chunk."""

from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Struct

from trimtab.core.events import ReasoningDelta, TextDelta
from trimtab.core.messages import Part, Reasoning, Text, ToolCall
from trimtab.core.response import SERVER_TOOL, Refusal, Usage
from trimtab.wire import citations
from trimtab.wire.decoding import (
    BAD_CALL_REASONS,
    NO_DETAILS,
    Ending,
    StreamDecoder,
    TokenDetails,
    Turn,
    known,
)
from trimtab.wire.limits import BadReply, member
from trimtab.wire.replay import Block


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _Call(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class _ChatDelta(Struct, gc=False):
    content: str | list[Any] | dict[str, Any] | None = None
    tool_calls: list[_Call] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Any] | None = None
    refusal: str | None = None
    extra_content: Any = None
    # Signs of a server's own tools.
    annotations: Any = None
    executed_tools: Any = None


class _ChatUsage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None
    # Other servers' names for the same counts.
    cached_tokens: int | None = None
    num_cached_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    reasoning_tokens: int | None = None
    service_tier: Any = None
    prompt_audio_seconds: Any = None
    num_sources_used: Any = None
    search_context_size: Any = None
    server_tool_use: Any = None
    cost: Any = None
    cost_details: Any = None
    is_byok: Any = None
    cost_in_usd_ticks: Any = None


class _Choice(Struct, gc=False):
    index: int | None = None
    delta: _ChatDelta | None = None
    finish_reason: str | None = None
    message: _ChatDelta | None = None
    native_finish_reason: str | None = None
    error: Any = None
    usage: _ChatUsage | None = None


class _Groq(Struct, gc=False):
    usage: _ChatUsage | None = None


class _ChatChunk(Struct, gc=False):
    id: str | int | None = None
    model: str | None = None
    choices: list[_Choice] | None = None
    usage: _ChatUsage | None = None
    service_tier: Any = None
    x_groq: _Groq | None = None
    citations: Any = None
    search_results: Any = None
    error: Any = None
    detail: Any = None
    message: Any = None


class _OpenCall(Struct):
    position: int
    id: str
    name: str
    minted: bool
    """Its id is ours, and gives way to one that the server sends later."""
    may_repeat: bool
    """It may be an earlier call sent again, so it counts only if it differs from those before."""
    pieces: list[str] = []
    extra: Any = None


_CUT_UPSTREAM = ("length", "max_tokens", "max_output_tokens", "MAX_TOKENS")


class ChatDecoder(StreamDecoder):
    endings = {
        **dict.fromkeys(("stop", "eos", "eos_token", "stop_sequence", "end_turn"), "stop"),
        "tool_calls": "tool_calls",
        "function_call": "tool_calls",
        "length": "length",
        "content_filter": "filter",
        "sensitive": "filter",
        "model_length": "overflow",
        "model_context_window_exceeded": "overflow",
        "network_error": "transient",
        "insufficient_system_resource": "transient",
    }
    decode_whole = decode_event = msgspec.json.Decoder(_ChatChunk, strict=False).decode

    opaque: bool = True  # Chat keeps no ids or order, so whatever it keeps is content.
    _text: list[str] = []
    _thoughts: list[str] = []
    _reasoning_field: str | None = None
    _details: list[tuple[Block, list[str]]] = []
    _refusal: list[str] = []
    _extra: Any = None
    _calls: list[_OpenCall] = []
    _open: dict[int | str | None, _OpenCall] = {}
    """The calls by index and by id. The latest is under None."""
    _calling: int | None = None
    """The choice whose calls are taken."""
    _upstream_reason: str | None = None
    _used_own_tool: bool = False
    _annotations: list[Any] = []
    _listed: tuple[Any, Any] = (None, None)
    """The addresses that the whole reply cites, and the search results that describe them."""

    def take_whole(self, body: _ChatChunk) -> None:
        for index, choice in enumerate(body.choices or ()):
            choice.index, choice.delta = index, choice.message
        self.take_event(body)
        if not body.choices or not (body.choices[0].message or self.reason):
            raise BadReply("it holds no message")

    def take_event(self, event: _ChatChunk) -> None:
        if not self.id:
            self.id, self.model = str(event.id or ""), event.model or self.model
        if event.service_tier:
            self.tier = event.service_tier
        if event.usage:
            self.counts = event.usage
        if event.citations or event.search_results:
            self._listed = event.citations or self._listed[0], event.search_results or self._listed[1]
        choices = event.choices
        if not choices or event.error:
            if event.error or event.detail or event.message:
                raise self.reported()
            return
        for choice in choices:
            if choice.index:
                self._take_other_choice(choice, event)
                continue
            if delta := choice.delta:
                if delta.reasoning_content or delta.reasoning or delta.reasoning_details:
                    self._take_reasoning(delta)
                if content := delta.content:
                    if type(content) is str:
                        self._text.append(content)
                        self.deltas.append(TextDelta(content))
                    else:
                        self._take_structured(content)
                if delta.tool_calls:
                    self._take_calls(0, delta.tool_calls)
                if delta.refusal:
                    self._refusal.append(delta.refusal)
                if delta.extra_content:
                    self._extra = delta.extra_content
                if delta.annotations or delta.executed_tools:
                    self._used_own_tool = True
                    self._annotations += delta.annotations if type(delta.annotations) is list else ()
            if choice.finish_reason or choice.error:
                self._take_ending(choice, event)

    def _take_structured(self, content: Any) -> None:
        # Cloudflare gives a JSON answer already parsed. Mistral gives chunks of text and of thought.
        if isinstance(content, dict):
            content = [{"type": "text", "text": msgspec.json.encode(content).decode()}]
        for chunk in content:
            if member(chunk, "type", str) in ("thinking", "reasoning"):
                thoughts = member(chunk, "thinking", list) + member(chunk, "summary", list)
                if text := "".join([member(thought, "text", str) for thought in thoughts]):
                    self._think(text, "content")
            elif text := member(chunk, "text", str):
                self._text.append(text)
                self.deltas.append(TextDelta(text))

    def _take_other_choice(self, choice: _Choice, event: _ChatChunk) -> None:
        """Some gateways put a turn's text in one choice and its calls in the next."""
        if self.asked("n") not in (None, 1):
            return  # The choices are alternatives, and the first is the reply.
        if choice.delta and choice.delta.tool_calls:
            self._take_calls(choice.index or 0, choice.delta.tool_calls)
        if choice.index == self._calling and (choice.finish_reason or choice.error):
            self._take_ending(choice, event)

    def _take_ending(self, choice: _Choice, event: _ChatChunk) -> None:
        # Moonshot and Groq each have a place of their own for the usage.
        self.counts = event.usage or choice.usage or (event.x_groq or _Groq()).usage or self.counts
        if choice.error:
            raise self.reported(choice.error)
        # Some gateways close every stream with a plain stop, even after another reason.
        if not self.reason or choice.finish_reason != "stop":
            self.reason, self._upstream_reason = choice.finish_reason, choice.native_finish_reason

    def take_sentinel(self) -> None:
        self.done = True

    # Reasoning

    def _think(self, text: str, field: str) -> None:
        self._reasoning_field = field
        self._thoughts.append(text)
        self.deltas.append(ReasoningDelta(text))

    def _take_reasoning(self, delta: _ChatDelta) -> None:
        detailed = "".join([self._take_detail(detail) for detail in delta.reasoning_details or ()])
        if delta.reasoning_content:
            self._think(delta.reasoning_content, "reasoning_content")
        elif text := delta.reasoning or detailed:
            self._think(text, "reasoning")

    def _take_detail(self, detail: Any) -> str:
        """A detail is streamed in fragments, with its signature last, but must go back as one."""
        kind, text = member(detail, "type", str), member(detail, _text_field(detail), str)
        last, pieces = self._details[-1] if self._details else ({}, [])
        same = last.get("type") == kind and last.get("index") == detail.get("index")
        if same and not self.whole and "data" not in detail and not (text and last.get("signature")):
            last.update({key: value for key, value in detail.items() if value})
            pieces.append(text)
        else:
            self._details.append((detail, [text]))
        return text

    def _kept_reasoning(self, thoughts: str) -> Block:
        """What sending the reasoning back takes: the field that it came in, and any signed details."""
        details = [
            detail | {_text_field(detail): "".join(pieces)} if any(pieces) else dict(detail)
            for detail, pieces in self._details
        ]
        if not details:
            return {"field": self._reasoning_field}
        if details[0].get("text") != thoughts:
            return {"details": details}
        details[0]["text"] = None
        return {"field": "details", "details": details}

    # Tool calls

    def _take_calls(self, choice: int, fragments: list[_Call]) -> None:
        """Only one choice's calls are taken, since another's may be the same calls again."""
        if self._calling in (None, choice):
            self._calling = choice
            for fragment in fragments:
                self._take_call(fragment)

    def _take_call(self, fragment: _Call) -> None:
        function = fragment.function or _Function()
        name, arguments = function.name or "", function.arguments
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else msgspec.json.encode(arguments).decode()
        call = self._continued(fragment, name, arguments)
        if call is None:
            may_repeat = self._may_repeat(fragment)
            last = self._open.get(fragment.index)
            if may_repeat and last and arguments and (last.name, "".join(last.pieces)) == (name, arguments):
                return
            position = len(self._calls)
            id = fragment.id or self.mint_id(position)
            call = _OpenCall(position, id, name, minted=not fragment.id, may_repeat=may_repeat)
            self._calls.append(call)
        elif fragment.id and call.minted:
            call.id, call.minted, call.may_repeat = fragment.id, False, False
        self._open[fragment.index] = self._open[call.id] = self._open[None] = call
        call.name = call.name or name
        call.extra = fragment.extra_content or call.extra
        if arguments:
            call.pieces.append(arguments)
        self.show_call(call.position, call.id, call.name, arguments)

    def _may_repeat(self, fragment: _Call) -> bool:
        """Whether a fragment that starts a call could be a server sending an earlier one again."""
        if self.whole or not self._calls:
            return False
        last = self._open.get(fragment.index)
        if fragment.id:
            return last is not None and last.id == fragment.id
        # Where no call has an id or an index, two that are alike are still two.
        return not self._calls[0].minted or (last is not None and fragment.index is not None)

    def _continued(self, fragment: _Call, name: str, arguments: str) -> _OpenCall | None:
        """The call that a fragment belongs to. Servers omit indexes and ids, and repeat both."""
        if self.whole:
            return None
        if not name and fragment.id and fragment.id in self._open:
            return self._open[fragment.id]
        call = self._open.get(fragment.index)
        if call is None:
            # A fresh index opens a call, unless the fragment has nothing to open one with.
            return None if name or fragment.id or not arguments else self._open.get(None)
        if fragment.id and fragment.id != call.id and not (call.minted and not (name and call.name)):
            return None
        if name and call.name and (name != call.name or _starts_again(call, fragment, arguments)):
            return None
        return call

    # The finished turn

    def complete(self) -> bool:
        # A few servers give no reason. Their closing usage count shows that the stream was not cut.
        return self.whole or bool(self.reason) or (self.done and self.counts is not None)

    def ending(self, usage: Usage) -> Ending | None:
        if not self.reason:
            cap = self.request.max_output_tokens
            return "length" if cap and (usage.output_tokens or 0) >= cap else "stop"
        # Gemini's word for a bad call comes through gateways, alone or at the end of a longer reason.
        if (self._upstream_reason or self.reason).rpartition(" ")[2].upper() in BAD_CALL_REASONS:
            return "bad_call"
        # OpenRouter reports `tool_calls` for a call that its host cut short.
        return "length" if self._upstream_reason in _CUT_UPSTREAM else self.endings.get(self.reason)

    def turn(self) -> Turn:
        parts: list[Part] = []
        kept: Block = {}
        if self._thoughts or self._details:
            thoughts = "".join(self._thoughts)
            parts.append(Reasoning(thoughts))
            kept = self._kept_reasoning(thoughts)
        if self._text:
            parts.append(Text("".join(self._text)))
        if self._calls:
            calls = _without_repeats(self._calls)
            parts += [ToolCall(call.id, call.name, _arguments(call)) for call in calls]
            if any(call.extra for call in calls):
                kept["calls"] = [call.extra for call in calls]
        if self._extra:
            kept["extra_content"] = self._extra
        if self._refusal:
            kept["refusal"] = "".join(self._refusal)
            self.refusal = Refusal("model", kept["refusal"])
        if self._annotations or any(self._listed):
            placed = citations.of_texts([{"text": "".join(self._text), "annotations": self._annotations}])
            self.citations = citations.gathered(placed, citations.of_urls(*self._listed))
        return parts, [kept] if kept else None

    def tokens(self, reply: Any) -> list[Any]:
        first = [choice for choice in reply.get("choices") or () if not choice.get("index")][:1]
        return [token for choice in first for token in (choice.get("logprobs") or {}).get("content") or ()]

    def usage(self, counts: _ChatUsage) -> Usage:
        if self.quirks.reports_cost:
            self.cost = _cost(counts)
        inputs = counts.prompt_tokens_details or NO_DETAILS
        outputs = counts.completion_tokens_details or NO_DETAILS
        read, written = known(counts.prompt_tokens), known(counts.completion_tokens)
        if read is not None and written is not None and counts.total_tokens:
            # Mistral counts audio apart from its input; xAI and Google count reasoning apart from output.
            apart = max(counts.total_tokens - read - written, 0)
            if apart == inputs.audio_tokens:
                read += apart
            else:
                written += apart
        cached = _first(
            inputs.cached_tokens,
            counts.prompt_cache_hit_tokens,
            counts.cached_tokens,
            counts.num_cached_tokens,
            counts.cache_read_input_tokens,
        )
        cache_write = _first(inputs.cache_write_tokens, counts.cache_creation_input_tokens)
        reasoning = _first(outputs.reasoning_tokens, counts.reasoning_tokens)
        self.tier = self.tier or counts.service_tier
        searched = counts.num_sources_used or counts.search_context_size or counts.server_tool_use
        rate = None
        if inputs.audio_tokens or outputs.audio_tokens or counts.prompt_audio_seconds:
            rate = "audio"
        elif outputs.image_tokens:
            rate = "image"
        elif searched or self._used_own_tool or self.asked("web_search_options") is not None:
            rate = SERVER_TOOL
        return Usage(read, written, cached, cache_write, reasoning, rate)


def _text_field(detail: Block) -> str:
    return "summary" if detail.get("type") == "reasoning.summary" else "text"


def _arguments(call: _OpenCall) -> str:
    """A call's arguments, once. Some servers stream them twice, which no valid JSON object looks like."""
    text = "".join(call.pieces)
    half = len(text) // 2
    return text[:half] if text[half : half + 1] == "{" and text[:half] == text[half:] else text


def _without_repeats(calls: list[_OpenCall]) -> list[_OpenCall]:
    """Drop each call that is marked `may_repeat` and has the name and arguments of an earlier one."""
    if not any(call.may_repeat for call in calls):
        return calls
    kept, seen = [], set()
    for call in calls:
        text = (_arguments(call) or "{}").encode()
        with suppress(ValueError, RecursionError):  # A repeat may be spaced or ordered differently.
            text = msgspec.json.encode(msgspec.json.decode(text), order="sorted")
        if not (call.may_repeat and (call.name, text) in seen):
            kept.append(call)
        seen.add((call.name, text))
    return kept


def _starts_again(call: _OpenCall, fragment: _Call, arguments: str) -> bool:
    """Whether a fragment that repeats the name is a second call, which would otherwise give `{..}{..}`."""
    if not call.pieces or not call.pieces[-1].endswith("}"):
        return False
    if not arguments:
        return call.minted and fragment.index is None
    return arguments.startswith('{"') or call.pieces == ["{}"]


def _first(*counts: int | None) -> int | None:
    """The first of a count's several spellings that the server used."""
    for count in counts:
        if count is not None:
            return known(count)
    return None


def _cost(counts: _ChatUsage) -> Decimal | None:
    if type(counts.cost_in_usd_ticks) is int:
        return Decimal(counts.cost_in_usd_ticks).scaleb(-10)
    charges = [counts.cost]
    if counts.is_byok:
        # With the user's own key at the host, OpenRouter's figure is only its fee.
        details = counts.cost_details
        charges.append(details.get("upstream_inference_cost") if isinstance(details, dict) else None)
    if all(type(charge) in (int, float) and charge >= 0 for charge in charges):
        return sum([Decimal(str(charge)) for charge in charges], Decimal(0))
    return None
