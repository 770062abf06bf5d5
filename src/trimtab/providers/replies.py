"""Reading a streamed reply within its deadlines. `Reading` decides; the two replies only wait."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import inf
from time import monotonic, time
from typing import Any, Generic, Protocol, TypeVar

from trimtab.core.errors import TrimtabError
from trimtab.core.events import Delta
from trimtab.core.model_errors import ModelError
from trimtab.core.request import Deadlines
from trimtab.core.response import Response
from trimtab.providers.key import Key
from trimtab.transport.protocol import AsyncHttpStream, HttpStream

MAX_ERROR_BYTES = 1 << 20
TAIL_WAIT = 3.0
"""Seconds to wait for the rest once the outcome is known: usage after a stop reason, or an error's body."""
LINGER = 0.25
"""Seconds to wait, after the last event, for the end of the body that lets the connection be reused."""
_TIMER_SLACK = 0.02  # A transport's timer may fire a little early.


class Decoder(Protocol):
    """What reads a stream's bytes. `wire.decoding.StreamDecoder` says what each member means."""

    events: int
    done: bool

    def feed(self, data: bytes, /) -> Sequence[Delta]: ...
    def complete(self) -> bool: ...
    def finish(self) -> Response[Any]: ...
    def partial(self) -> Response[Any] | None: ...


def failure(provider: str, status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
    from trimtab.wire.failures import classify

    return classify(status, headers, body, provider=provider, now=time())


class _ErrorBody:
    """Takes the decoder's place when a stream is answered with an error status."""

    events = 0
    done = False

    def __init__(self, provider: str, status: int, headers: Mapping[str, str]) -> None:
        self._head = provider, status, headers
        self._body = bytearray()

    def feed(self, data: bytes) -> Sequence[Delta]:
        self._body += data
        self.done = len(self._body) >= MAX_ERROR_BYTES
        return ()

    def complete(self) -> bool:
        return True

    def finish(self) -> Response[Any]:
        raise failure(*self._head, bytes(self._body))

    def partial(self) -> None:
        return None


class Reading:
    """One streamed call, from just before it is sent. No I/O."""

    def __init__(self, provider: str, decoder: Decoder, deadlines: Deadlines, key: Key) -> None:
        self._provider = provider
        self._decoder = decoder
        self._deadlines = deadlines
        self._key = key
        self._events = 0
        self._has_output = False
        self._is_done = False
        self._patience = inf if deadlines.first_token is None else deadlines.first_token
        self._end = monotonic() + deadlines.whole_call
        # None after an event. The wait starts at the next read, so a slow reader is not a silent server.
        self._quiet_end: float | None = None
        self.response: Response[Any] | None = None
        self.error: ModelError | None = None

    def begin(self, status: int, headers: Mapping[str, str]) -> bool:
        """Whether the status is a success."""
        self._quiet_end = None
        if 200 <= status < 300:
            return True
        self._decoder = _ErrorBody(self._provider, status, headers)
        return False

    def timeout(self) -> float:
        """How long the next wait may be."""
        now = monotonic()
        if self._quiet_end is None:
            patience = min(self._patience, TAIL_WAIT) if self._decoder.complete() else self._patience
            self._quiet_end = now + patience
        left = (self._quiet_end if self._quiet_end < self._end else self._end) - now
        if left <= 0:
            raise ModelError(self._lateness(), kind="timed_out", delivery="maybe_sent")
        return left

    def take(self, data: bytes) -> Sequence[Delta]:
        """Empty `data` is the end of the body, which sets `response` or raises."""
        decoder = self._decoder
        if not data:
            last = decoder.feed(b"")
            self.response = decoder.finish()
            return last
        if self._is_done:
            return ()
        deltas = decoder.feed(data)
        if deltas and not self._has_output:
            self._has_output = True
            self._patience = inf if self._deadlines.idle is None else self._deadlines.idle
        if decoder.done:
            self._is_done, self._patience, self._quiet_end = True, LINGER, None
        elif decoder.events != self._events:
            self._events, self._quiet_end = decoder.events, None
        return deltas

    def interrupted(self, error: ModelError) -> bytes:
        """A wait failed. That is the end of the body if the outcome is known already."""
        if self._is_done or self._decoder.complete():
            return b""
        raise error

    def fail(self, error: ModelError) -> None:
        """Keep the error that ended the call, with what had arrived and without the key."""
        overdue = monotonic() + _TIMER_SLACK >= min(self._end, self._quiet_end or inf)
        if error.kind == "timed_out" and error.delivery == "maybe_sent" and overdue:
            error.args = (self._lateness(),)
        error.provider = error.provider or self._provider
        error.partial = error.partial or self._decoder.partial()
        self.error = self._key.scrub(error)

    def _lateness(self) -> str:
        if self._end <= (self._quiet_end or inf):
            what = f"did not finish its reply in {self._deadlines.whole_call:.3g} s"
            return f"{self._provider} {what}. Try again, or allow a longer timeout."
        what, name = ("stalled", "idle") if self._has_output else ("sent no output", "first_token")
        return (
            f"{self._provider} {what} for {self._patience:g} s. "
            f"Try again, or allow longer with deadlines=Deadlines({name}=...)."
        )

    def abandon(self) -> None:
        if self.response is None and self.error is None:
            self.error = ModelError(
                "The stream was closed before its end. Read it to the end before closing it.",
                kind="other",
                delivery="maybe_sent",
                provider=self._provider,
                partial=self._decoder.partial(),
            )


def unfinished() -> TrimtabError:
    return TrimtabError(
        "This stream has no response, because it failed or was not read to its end. "
        "Loop over all its events inside the `with` block first."
    )


_Body = TypeVar("_Body")


class _Reply(Generic[_Body]):
    def __init__(self, body: _Body, reading: Reading) -> None:
        self._body = body
        self._reading = reading
        self._is_closed = False

    @property
    def response(self) -> Response[Any]:
        if self._reading.response is None:
            raise self._reading.error or unfinished()
        return self._reading.response


class HttpReply(_Reply[HttpStream]):
    def read(self) -> Sequence[Delta] | None:
        reading = self._reading
        if reading.error:
            raise reading.error
        try:
            while reading.response is None:
                try:
                    data = self._body.read(reading.timeout())
                except ModelError as error:
                    data = reading.interrupted(error)
                if deltas := reading.take(data):
                    return deltas
        except ModelError as error:
            reading.fail(error)
            self.close()
            raise
        self.close()
        return None

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._body.close()
            self._reading.abandon()


class AsyncHttpReply(_Reply[AsyncHttpStream]):
    async def read(self) -> Sequence[Delta] | None:
        reading = self._reading
        if reading.error:
            raise reading.error
        try:
            while reading.response is None:
                try:
                    data = await self._body.read(reading.timeout())
                except ModelError as error:
                    data = reading.interrupted(error)
                if deltas := reading.take(data):
                    return deltas
        except ModelError as error:
            reading.fail(error)
            await self.close()
            raise
        await self.close()
        return None

    async def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            await self._body.close()
            self._reading.abandon()
