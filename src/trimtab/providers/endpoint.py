"""A codec joined to a transport: one signed request out, one reply or scrubbed error back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from trimtab.core.errors import ModelError
from trimtab.core.lm import Endpoint
from trimtab.core.messages import Message
from trimtab.core.request import Deadlines
from trimtab.core.response import Response
from trimtab.providers.credentials import Headers, Key
from trimtab.providers.replies import AsyncHttpReply, Decoder, HttpReply, Reading, failure
from trimtab.transport.protocol import HttpRequest, HttpResponse, Transport


class Codec(Protocol):
    def encode(self, messages: Sequence[Message], /) -> bytes: ...
    def decode(self, body: bytes, /) -> Response[Any]: ...
    def decoder(self) -> Decoder: ...


class HttpEndpoint:
    def __init__(
        self,
        provider: str,
        url: str,
        headers: Headers,
        codec: Codec,
        transport: Transport,
        sign: Callable[[], Key],
    ) -> None:
        self.url = url
        self.encode: Callable[[Sequence[Message]], bytes] = codec.encode
        self._provider = provider
        self._headers = headers
        self._codec = codec
        self._transport = transport
        self._sign = sign

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"

    def send(self, body: bytes, deadlines: Deadlines) -> Response[Any]:
        key = self._sign()
        try:
            return self._decode(self._transport.send(self._post(body, key), deadlines.whole_call))
        except ModelError as error:
            self._label(error, key)
            raise

    async def asend(self, body: bytes, deadlines: Deadlines) -> Response[Any]:
        key = self._sign()
        try:
            return self._decode(await self._transport.asend(self._post(body, key), deadlines.whole_call))
        except ModelError as error:
            self._label(error, key)
            raise

    def open(self, body: bytes, deadlines: Deadlines) -> HttpReply:
        key = self._sign()
        reading = Reading(self._provider, self._codec.decoder(), deadlines, key)
        try:
            stream = self._transport.open(self._post(body, key), reading.timeout())
        except ModelError as error:
            reading.fail(error)
            raise
        reply = HttpReply(stream, reading)
        if not reading.begin(stream.status, stream.headers):
            try:
                reply.read()  # Raises the error in the body.
            finally:
                reply.close()
        return reply

    async def aopen(self, body: bytes, deadlines: Deadlines) -> AsyncHttpReply:
        key = self._sign()
        reading = Reading(self._provider, self._codec.decoder(), deadlines, key)
        try:
            stream = await self._transport.aopen(self._post(body, key), reading.timeout())
        except ModelError as error:
            reading.fail(error)
            raise
        reply = AsyncHttpReply(stream, reading)
        if not reading.begin(stream.status, stream.headers):
            try:
                await reply.read()
            finally:
                await reply.close()
        return reply

    def _post(self, body: bytes, key: Key) -> HttpRequest:
        return HttpRequest("POST", self.url, self._headers + key.headers, body)

    def _decode(self, reply: HttpResponse) -> Response[Any]:
        if 200 <= reply.status < 300:
            return self._codec.decode(reply.body)
        raise failure(self._provider, reply.status, reply.headers, reply.body)

    def _label(self, error: ModelError, key: Key) -> None:
        error.provider = error.provider or self._provider
        key.scrub(error)


class StreamOnly:
    """For a service that only streams: a whole reply is a stream read to its end."""

    def send(self: Endpoint, body: bytes, deadlines: Deadlines) -> Response[Any]:
        reply = self.open(body, Deadlines(deadlines.whole_call, None, None))
        try:
            while reply.read() is not None:
                pass
        finally:
            reply.close()
        return reply.response

    async def asend(self: Endpoint, body: bytes, deadlines: Deadlines) -> Response[Any]:
        reply = await self.aopen(body, Deadlines(deadlines.whole_call, None, None))
        try:
            while await reply.read() is not None:
                pass
        finally:
            await reply.close()
        return reply.response
