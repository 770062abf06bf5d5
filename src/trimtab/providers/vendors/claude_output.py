"""Decodes what `claude --print --output-format stream-json` writes: one JSON object a line. No I/O."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from trimtab.core.events import Delta, ReasoningDelta, TextDelta
from trimtab.core.model_errors import Delivery, ErrorKind, ModelError
from trimtab.core.response import Response
from trimtab.providers.replies import failure
from trimtab.wire.limits import MAX_REPLY_BYTES

# The program's words for a failed API call, for when it does not give the status.
_STATUSES = {
    "authentication_failed": 401,
    "billing_error": 402,
    "invalid_request": 400,
    "rate_limit": 429,
    "server_error": 500,
}
# The program would go on from these with further model calls that nobody asked for.
_FINAL_STOPS = ("max_tokens", "model_context_window_exceeded", "refusal")
_UPDATE = "Update it and Trimtab."


class _PrintedBlock(Struct, frozen=True):
    """A block of a message, or a change to one."""

    text: str = ""
    thinking: str = ""
    stop_reason: str | None = None


class _PrintedMessage(Struct, frozen=True):
    id: str | None = None
    model: str | None = None
    content: tuple[_PrintedBlock, ...] = ()
    stop_reason: str | None = None
    usage: dict[str, Any] | None = None


class _PrintedEvent(Struct, frozen=True):
    message: _PrintedMessage | None = None
    delta: _PrintedBlock = _PrintedBlock()
    usage: dict[str, Any] | None = None


class _Kind(Struct):
    type: str = ""


class _Line(Struct):
    subtype: str = "success"
    event: _PrintedEvent = _PrintedEvent()
    message: _PrintedMessage = _PrintedMessage()
    error: str | None = None
    is_error: bool = False
    api_error_status: int | None = None
    result: str | None = None
    errors: list[str] | None = None
    stop_reason: str | None = None
    usage: dict[str, Any] | None = None


class ClaudeDecoder:
    """Gathers the reply as a Messages body for `decode`, so that usage and stop reasons are read one way."""

    def __init__(self, provider: str, decode: Callable[[bytes], Response[Any]]) -> None:
        self._provider = provider
        self._decode = decode
        self._pending = bytearray()
        self._size = 0
        self._streamed: list[str] = []
        self._thoughts: list[str] = []
        self._blocks: list[str] = []
        self._head = _PrintedMessage()
        self._usage: dict[str, Any] = {}
        self._stop_reason: str | None = None
        self._error_word: str | None = None
        self._error: ModelError | None = None
        self.events = 0
        self.done = False

    def feed(self, data: bytes) -> Sequence[Delta]:
        """The deltas in more of the program's output. Empty data marks its end."""
        self._size += len(data)
        if self._size > MAX_REPLY_BYTES:
            raise _error(f"wrote over {MAX_REPLY_BYTES >> 20} MiB. {_UPDATE}", "invalid_reply")
        data = data or b"\n"  # The end of the output ends its last line.
        self._pending += data
        if b"\n" not in data:
            return ()
        *lines, self._pending = self._pending.split(b"\n")
        return [delta for line in lines if not self.done and (delta := self._take(line))]

    def _take(self, text: bytearray) -> Delta | None:
        if not text.startswith(b"{"):
            return None  # A notice from the program or its wrapper.
        try:
            kind = msgspec.json.decode(text, type=_Kind).type
            if kind not in ("stream_event", "assistant", "result"):
                return None
            line = msgspec.json.decode(text, type=_Line)
        except (ValueError, RecursionError) as error:
            raise _error(f"wrote a line that cannot be read ({error}). {_UPDATE}", "invalid_reply") from None
        self.events += 1
        if kind == "stream_event":
            return self._take_event(line.event)
        if kind == "result":
            return self._take_result(line)
        if line.error:
            self._error_word = line.error
        else:
            self._head = line.message
            self._blocks += [block.text for block in line.message.content]
            self._stop_reason = line.message.stop_reason or self._stop_reason
        return None

    def _take_result(self, line: _Line) -> Delta | None:
        self.done = True
        if line.is_error or line.subtype != "success":
            self._error = self._failure(line)
            return None
        self._usage = line.usage or self._usage
        self._stop_reason = line.stop_reason or self._stop_reason or "end_turn"
        text = "".join(self._blocks) or line.result
        if text and not self._streamed:
            self._streamed.append(text)
            return TextDelta(text)
        if text and text.strip() != "".join(self._streamed).strip():
            self._error = _error("started its reply again, so the text so far is void. Try again.")
        return None

    def _take_event(self, event: _PrintedEvent) -> Delta | None:
        if event.message:
            self._head = event.message
        usage = event.usage or (event.message and event.message.usage) or {}
        self._usage |= {name: count for name, count in usage.items() if count is not None}
        change = event.delta
        if change.stop_reason:
            self._stop_reason = change.stop_reason
            self.done = change.stop_reason in _FINAL_STOPS
        if change.text:
            self._streamed.append(change.text)
            return TextDelta(change.text)
        if change.thinking:
            self._thoughts.append(change.thinking)
            return ReasoningDelta(change.thinking)
        return None

    def complete(self) -> bool:
        """Whether the reply has ended."""
        return self.done

    def finish(self) -> Response[Any]:
        """The whole reply. It raises if the program failed or stopped short."""
        if self._error or not self.done:
            raise self._error or _error("ended before its reply did. Try again.")
        return self._response(self._stop_reason)

    def partial(self) -> Response[Any] | None:
        """What has arrived so far, for an error to carry."""
        if not (self._streamed or self._thoughts):
            return None
        cut = self._response("max_tokens")
        return msgspec.structs.replace(cut, raw_finish_reason=None)

    def _response(self, stop_reason: str | None) -> Response[Any]:
        content = [{"type": "text", "text": "".join(self._streamed)}]
        if self._thoughts:
            content.insert(0, {"type": "thinking", "thinking": "".join(self._thoughts), "signature": ""})
        body = {
            "type": "message",
            "role": "assistant",
            "id": self._head.id,
            "model": self._head.model,
            "content": content,
            "stop_reason": stop_reason,
            "usage": self._usage,
        }
        return self._decode(msgspec.json.encode(body))

    def _failure(self, result: _Line) -> ModelError:
        said = result.result or "; ".join(result.errors or ()) or result.subtype
        status = result.api_error_status or _STATUSES.get(self._error_word or "")
        if status == 401 or "/login" in said:
            return ModelError(
                f"`claude` is not logged in: {said!r}. Run `claude`, then /login.",
                kind="rejected",
                delivery="completed",
                status=401,
                cause="bad_key",
            )
        if status:
            return failure(self._provider, status, {}, msgspec.json.encode({"error": {"message": said}}))
        return _error(f"failed: {said!r}. Check that it works in a terminal.", "other", "completed")


def _error(what: str, kind: ErrorKind = "unreachable", delivery: Delivery = "maybe_sent") -> ModelError:
    return ModelError(f"`claude` {what}", kind=kind, delivery=delivery)
