"""What the four reply decoders share: framing, limits, and the verdict on how a reply ended."""

import re
from abc import abstractmethod
from binascii import crc32
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from trimtab.core.events import Delta, ReasoningDelta, TextDelta, ToolCallDelta
from trimtab.core.messages import Citation, Message, Origin, Part, Reasoning, Text, ToolCall
from trimtab.core.model_errors import Cause, ContextOverflowError, ErrorKind, ModelError
from trimtab.core.quirks import Quirks
from trimtab.core.request import Request
from trimtab.core.response import BATCH, FinishReason, Logprob, Received, Refusal, Response, Usage
from trimtab.wire import limits
from trimtab.wire.limits import SHALLOW, BadCall, BadReply, quoted
from trimtab.wire.replay import Block, seal
from trimtab.wire.sse import EventParser

Ending = Literal[
    "stop", "tool_calls", "length", "pause", "filter", "overflow", "transient", "bad_call", "bad_output"
]
"""`bad_output` is output that broke a schema, which may be that of a call or of the answer."""
Turn = tuple[list[Part], list[Block] | None]

BAD_CALL_REASONS = (
    "MALFORMED_FUNCTION_CALL",
    "UNEXPECTED_TOOL_CALL",
    "TOO_MANY_TOOL_CALLS",
    "MALFORMED_TOOL_USE",
)
"""Gemini's and Bedrock's stop reasons for a slip in a tool call."""

_STANDARD = ("default", "standard", "auto", "on_demand", "standard_only", "global", "not_available")
_LEADING = b"\xef\xbb\xbf \t\r\n"  # A byte order mark, and white space.
_TOOL_NAME = re.compile(r"[a-zA-Z0-9_.:-]{1,128}")  # The widest grammar of the four dialects.
# Escapes are matched from the left, so that an escaped backslash before a `u` is not taken for one.
_ESCAPE = r"(?i)\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)"
_T = TypeVar("_T")


def parse(decode: Callable[[bytes], _T], data: bytes) -> _T:
    """Decode a reply's JSON within the limits. Raises `BadReply`."""
    if len(data) > SHALLOW:
        limits.check_depth(data)
    try:
        return decode(data)
    except (ValueError, RecursionError):
        pass
    try:
        return decode(_mended(data))
    except (ValueError, RecursionError) as error:
        raise BadReply(str(error)) from None


def _mended(data: bytes) -> bytes:
    """Replace any half character, as a model leaves when it is cut off, so that the rest can be read."""
    text = data.decode("utf-8-sig", "replace")
    return re.sub(_ESCAPE, lambda escape: "\ufffd" if escape[1] else escape[0], text).encode()


class TokenDetails(Struct, frozen=True, gc=False):
    """How Chat and Responses break down a count of input or of output."""

    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    audio_tokens: int | None = None
    image_tokens: int | None = None
    reasoning_tokens: int | None = None


NO_DETAILS = TokenDetails()


class StreamDecoder(Struct, eq=False):
    """Reads one reply, whole or in pieces. Any bytes give a `Response` or a `ModelError`.

    A dialect gathers what `take_whole` and `take_event` are given, and hands it over in `turn`.
    It is a `Struct` because one is made for every call, and a struct is quick to make.
    """

    endings: ClassVar[Mapping[str, Ending]]
    """What each known stop reason means. Any other is a failure."""
    decode_whole: ClassVar[Any]
    decode_event: ClassVar[Any]
    """The functions from JSON to what `take_whole` and `take_event` are given."""
    received_type: ClassVar[type[Received]] = Received

    origin: Origin
    request: Request
    quirks: Quirks

    deltas: list[Delta] = []
    events: int = 0
    """Events so far. Comments, which only keep a connection alive, do not count."""
    done: bool = False
    """No more bytes are needed: call `finish`."""
    whole: bool = False
    """The reply came as one JSON value, and not as events."""

    # What the dialect finds in the reply.
    id: str | None = None
    model: str | None = None
    reason: str | None = None
    """The stop reason in the provider's word. A reply is complete only once it has one."""
    explanation: str | None = None
    refusal: Refusal | None = None
    counts: Any = None
    """The token counts in the dialect's shape, which `usage` reads."""
    cost: Decimal | None = None
    tier: object = None
    """The service tier that the provider says it used."""
    opaque: bool = False
    """See `Sealed.opaque`."""
    citations: tuple[Citation, ...] = ()
    """Set by `turn`."""

    _size: int = 0
    _argument_size: int = 0
    _calls_started: int = 0
    _unframed: bytearray = bytearray()
    _parser: EventParser | None = None
    _received: list[bytes] = []
    _ended: bool = False
    _failure: ModelError | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"  # A struct would show what was received, which may echo the key.

    def __rich_repr__(self) -> list[Any]:
        return []

    # What a dialect fills in

    @abstractmethod
    def take_whole(self, body: Any) -> None: ...

    @abstractmethod
    def take_event(self, event: Any) -> None: ...

    @abstractmethod
    def turn(self) -> Turn:
        """The parts so far, and the blocks to replay them with, or None if the parts say everything."""

    @abstractmethod
    def usage(self, counts: Any) -> Usage: ...

    def tokens(self, reply: Any) -> list[Any]:
        """The logprobs in a body or an event, in the shape that Chat gives them."""
        return []

    def ending(self, usage: Usage) -> Ending | None:
        """What the stop reason means. None if it is not a known one."""
        return self.endings.get(self.reason or "")

    def complete(self) -> bool:
        """Whether enough has arrived for the reply to count as whole, even if the stream is cut now."""
        return self.done

    def take_sentinel(self) -> None:
        """`[DONE]` belongs to Chat, but gateways add it to any dialect."""

    # What a dialect can use

    def start_call(self, id: str, name: str, arguments: str = "") -> ToolCallDelta:
        """Pass on the start of the next call, and return it for its position, id and name."""
        position = self._calls_started
        self._calls_started += 1
        return self.show_call(position, id or self.mint_id(position), name, arguments)

    def show_call(self, position: int, id: str, name: str, arguments: str) -> ToolCallDelta:
        """Pass on more of a call. A reply that runs away is stopped here, without waiting for its end."""
        self._argument_size += len(arguments)
        limits.check_calls(position + 1, self._argument_size)
        self.deltas.append(delta := ToolCallDelta(position, id, name, arguments))
        return delta

    def mint_id(self, position: int) -> str:
        """An id for a call that came without: the same for the same bytes, and valid on every provider."""
        return f"c{(crc32((self.id or '').encode()) + position) % 2**32:08x}"

    def asked(self, field: str) -> Any:
        """A raw field of the request."""
        return self.request.extra.get(field) if self.request.extra else None

    def reported(self, error: object = None) -> ModelError:
        """The failure that the JSON just read reports: in its piece `error`, or else as a whole."""
        from trimtab.wire.failures import classify

        body = msgspec.json.encode({"error": error}) if error else self._received[-1]
        return classify(200, {}, body, provider=self.origin.provider)

    def stated_reason(self) -> str:
        reason = quoted(self.reason or "no reason")
        return f"{reason} ({quoted(self.explanation)})" if self.explanation else reason

    # From bytes to JSON

    def read_whole(self, body: bytes) -> Response[Any]:
        if body[:1] == b"{" and len(body) <= limits.MAX_REPLY_BYTES:
            try:
                self._read_json(body)
            except (BadReply, ModelError) as fault:
                self._fail(fault)
        else:
            self.feed(body)
        return self.finish()

    def feed(self, data: bytes) -> list[Delta]:
        """The deltas that these bytes complete. Empty bytes mark the end.

        A failure sets `done` and is raised by `finish`, so that the deltas before it are not lost.
        """
        self.deltas = []
        if self.done or self._ended:
            return self.deltas
        self._size += len(data)
        try:
            if self._size > limits.MAX_REPLY_BYTES:
                raise limits.too_large("its size", limits.MAX_REPLY_BYTES)
            if not data:
                self._end()
            elif self._parser:
                self._read_events(self._parser.feed(data))
            else:
                self._begin(data)
        except (BadReply, ModelError) as fault:
            self._fail(fault)
        return self.deltas

    def _begin(self, data: bytes) -> None:
        """Tell JSON from events by the first byte, as some servers send one when asked for the other."""
        if not self._unframed:
            data = data.lstrip(_LEADING)
        self._unframed += data
        if self._unframed and self._unframed[0] not in b"{[":
            del self._unframed[200:]  # Kept only to be quoted, should this be no reply at all.
            self._parser = EventParser()
            self._read_events(self._parser.feed(data))

    def _end(self) -> None:
        self._ended = True
        if self._parser:
            try:
                self._read_events(self._parser.feed(b"\n\n"))
            except BadCall:
                raise
            except BadReply:
                pass  # Half an event: the stream was cut, which `finish` reports.
        elif self._unframed:
            self._read_json(bytes(self._unframed))
            self.deltas = as_deltas(self.turn()[0])

    def _read_json(self, body: bytes) -> None:
        self.events += 1
        self._received.append(body)
        decoded = parse(self.decode_whole, body)
        self.whole = self.done = True
        self.take_whole(decoded)

    def _read_events(self, events: list[bytes]) -> None:
        self.events += len(events)
        decode = self.decode_event
        for data in events:
            self._received.append(data)
            # This loop is the cost of a stream, so a short, sound event is spared the call to `parse`.
            try:
                event = decode(data) if len(data) <= SHALLOW else parse(decode, data)
            except (ValueError, RecursionError):
                if data.strip() == b"[DONE]":
                    self.take_sentinel()
                elif data.strip():
                    self.take_event(parse(decode, data))
            else:
                self.take_event(event)
            if self.done:
                return

    # From what was gathered to a response

    def finish(self) -> Response[Any]:
        """The reply, once `done` is set or the bytes have ended."""
        if not self.done:
            self.feed(b"")
        try:
            if not self._failure:
                return self._conclude()
        except (BadReply, ModelError) as fault:
            self._fail(fault)
        assert self._failure
        self._failure.partial = self.partial()
        raise self._failure

    def partial(self) -> Response[Any] | None:
        """Whatever has arrived. It is marked as cut, so that its calls are never run."""
        try:
            turn = self.turn()
        except BadReply:
            return None
        usage = self._used(turn)
        try:
            _calls_within_limits(turn[0])
        except BadCall:
            turn = [part for part in turn[0] if type(part) is not ToolCall], None
        if not turn[0] and self.reason is None and usage == Usage():
            return None
        # What was received is left out, since an error in it may echo the key.
        return self._response(turn, "length", usage, None)

    def _used(self, turn: Turn) -> Usage:
        """The usage, less what cannot be true, and marked with any tier that has prices of its own."""
        usage = self.usage(self.counts) if self.counts else Usage()
        if usage.input_tokens == 0 and _took_tokens(turn):
            # Servers that do not count write zeros, which would pass for a free call.
            usage = replace(usage, input_tokens=None) if usage.output_tokens else Usage()
            self.cost = self.cost or None
        extra = self.request.extra or {}
        tier = self.tier or extra.get("service_tier") or extra.get("serviceTier") or self.request.service_tier
        if tier and (rate := unless_standard(tier)):
            # A batch has a known price, so it must not hide a reason for which the price is unknown.
            other = rate == BATCH and usage.special_rate
            usage = replace(usage, special_rate=f"{rate}, {other}" if other else rate)
        return usage

    def _conclude(self) -> Response[Any]:
        if not self.complete():
            raise self._cut()
        turn = self.turn()
        usage = self._used(turn)
        finish = self._verdict(self.ending(usage), _calls_within_limits(turn[0]))
        return self._response(turn, finish, usage, self.received_type(tuple(self._received), not self.whole))

    def _verdict(self, ending: Ending | None, calls: list[ToolCall]) -> FinishReason:
        """How a complete reply ended. Raises if it is no answer, or its calls cannot be run."""
        if ending == "filter" or (self.refusal and ending in ("stop", "length")):
            self.refusal = self.refusal or Refusal("output", self.stated_reason())
            return "refusal"
        if ending == "length":
            return "length"
        if ending not in ("stop", "tool_calls", "pause"):
            raise self._stopped(ending, bool(calls))
        if ending == "tool_calls" and not calls:
            raise BadCall("it stopped to call tools, but holds no call")
        seen = set()
        for call in calls:
            if call.id in seen:
                raise BadCall(f"two of its tool calls have the id {call.id!r}")
            seen.add(call.id)
            if not _TOOL_NAME.fullmatch(call.name) and call.name not in [t.name for t in self.request.tools]:
                raise BadCall(f"it calls {call.name!r}, which cannot be a tool's name")
        # The calls outrank the reason, which some servers give as a plain stop.
        return "pause" if ending == "pause" else "tool_calls" if calls else "stop"

    def _response(self, turn: Turn, finish: Any, usage: Usage, received: Received | None) -> Response[Any]:
        parts, blocks = turn
        origin = self.origin
        if blocks is not None:
            origin = Origin(origin.provider, origin.model, origin.dialect, seal(parts, blocks, self.opaque))
        return Response(
            Message("assistant", tuple(parts), origin, self.citations),
            finish,
            usage,
            self.id or None,
            self.model or None,
            self.reason,
            self.refusal,
            self.cost,
            logprobs=self._logprobs(received) if self.request.logprobs and received else (),
            received=received,
        )

    def _logprobs(self, received: Received) -> tuple[Logprob, ...]:
        """The logprobs, read in a second pass so that a reply without them pays nothing."""
        try:
            parsed = received.parsed()
            replies = parsed if isinstance(parsed, list) else [parsed]
            return tuple([_logprob(token) for reply in replies for token in self.tokens(reply)])
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
            raise BadReply("its logprobs are not in the dialect's shape") from None

    # Failures

    def _fail(self, fault: BadReply | ModelError) -> None:
        self._failure = self._invalid(fault) if isinstance(fault, BadReply) else fault
        self.done = True

    def _invalid(self, fault: BadReply) -> ModelError:
        message = f"sent a reply that cannot be used: {quoted(str(fault))}."
        if isinstance(fault, BadCall):
            return self._error(f"{message} Try again.", "invalid_reply", "bad_call")
        advice = f"check that the base URL is of a server that speaks the {self.origin.dialect} dialect"
        return self._error(f"{message} If this keeps happening, {advice}.", "invalid_reply")

    def _cut(self) -> ModelError:
        if not self.events and self._unframed and self._unframed[0] not in b":de":
            return self._invalid(BadReply(f"it starts {self._unframed.decode(errors='replace')!r}"))
        error = self._error("ended its reply before it was complete. Try again.", "unreachable")
        error.delivery = "maybe_sent"
        return error

    def _stopped(self, ending: Ending | None, has_calls: bool) -> ModelError:
        message = f"stopped without an answer, giving {self.stated_reason()}."
        if ending == "overflow":
            advice = "The context window is full: shorten the conversation, or use a model with a larger one."
            return self._error(f"{message} {advice}", "rejected", cls=ContextOverflowError)
        message += " Try again; the error's `partial` holds what arrived."
        if ending in ("bad_call", "bad_output"):
            is_answer = ending == "bad_output" and self.request.output is not None and not has_calls
            return self._error(message, "invalid_reply", "bad_answer" if is_answer else "bad_call")
        return self._error(message, "overloaded" if ending == "transient" else "invalid_reply")

    def _error(
        self, message: str, kind: ErrorKind, cause: Cause | None = None, cls: type[ModelError] = ModelError
    ) -> ModelError:
        return cls(
            f"{self.origin.provider} {message}",
            kind=kind,
            delivery="completed",
            status=200,
            provider=self.origin.provider,
            provider_code=quoted(self.reason) if self.reason else None,
            cause=cause,
        )


def _logprob(token: Any) -> Logprob:
    value = token["logprob"]  # JSON has no minus infinity, so some servers write null for it.
    top = tuple(map(_logprob, token.get("top_logprobs") or ()))
    return Logprob(str(token["token"]), float("-inf" if value is None else value), top)


def _calls_within_limits(parts: list[Part]) -> list[ToolCall]:
    calls = [part for part in parts if type(part) is ToolCall]
    if calls:
        limits.check_calls(len(calls), sum([len(call.arguments) for call in calls]))
    return calls


def _took_tokens(turn: Turn) -> bool:
    """Whether the model wrote anything. A call made by a program that it wrote earlier takes no tokens."""
    parts, blocks = turn
    callers = [block.get("caller") for block in blocks or ()]
    if any(isinstance(caller, dict) and caller.get("type") != "direct" for caller in callers):
        return False
    return any(not isinstance(part, Text | Reasoning) or part.text for part in parts)


def unless_standard(word: object) -> str | None:
    """A provider's word for a tier, speed or region, unless that is the one that listed prices are for."""
    word = word.lower() if isinstance(word, str) else ""
    return None if not word or word in _STANDARD or word.endswith("unspecified") else quoted(word[:40])


def known(count: int | None) -> int | None:
    """The count, or None for the -1 that some servers write when they do not have it."""
    return None if count is None or count < 0 else count


def as_deltas(parts: Iterable[Part]) -> list[Delta]:
    """A whole turn as a stream would give it, with one delta for each part."""
    deltas: list[Delta] = []
    calls = 0
    for part in parts:
        if isinstance(part, ToolCall):
            deltas.append(ToolCallDelta(calls, part.id, part.name, part.arguments))
            calls += 1
        elif isinstance(part, Text | Reasoning) and part.text:
            deltas.append(TextDelta(part.text) if isinstance(part, Text) else ReasoningDelta(part.text))
    return deltas
