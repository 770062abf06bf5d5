"""Sending to one provider: its row, a key, an address and a transport, joined to a codec."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any, Literal

from msgspec.structs import replace

from trimtab import transport as transports
from trimtab import wire
from trimtab.core.errors import ConfigurationError, MissingCredentialError, NotConfiguredError
from trimtab.core.lm import Endpoint
from trimtab.core.messages import Message, as_messages
from trimtab.core.model_errors import ModelError
from trimtab.core.process import off_loop
from trimtab.core.request import Deadlines, HiddenHeaders, Request
from trimtab.core.response import Response
from trimtab.core.routes import ModelInfo
from trimtab.core.tracebacks import hides_locals
from trimtab.providers import address
from trimtab.providers.credentials import Credentials, KeySource
from trimtab.providers.key import Headers, Key
from trimtab.providers.registry import Provider
from trimtab.providers.replies import AsyncHttpReply, HttpReply, Reading, failure
from trimtab.providers.streams import AsyncStream, Stream
from trimtab.transport.protocol import HttpRequest, HttpResponse, Transport

DEFAULT_DEADLINES = Deadlines()


class ProviderLM:
    """Sends requests as they are given, once each. `request.model` is the provider's own id."""

    @hides_locals
    def __init__(
        self,
        provider: Provider,
        *,
        api_key: KeySource | None = None,
        base_url: str | None = None,
        env: Mapping[str, str] | None = None,
        transport: Transport | None = None,
        allow_http: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self.provider = provider
        self.cache_dir = cache_dir
        self._env = os.environ if env is None else env
        self._credentials = Credentials(provider, api_key, self._env)
        self._transport = transport
        self._allow_http = allow_http
        self._address = address.Address(provider, base_url, self._env)
        self._cleared: tuple[Key, address.Place, Key] | None = None
        self._variants: dict[str, ProviderLM] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.provider.name!r})"

    @property
    def base_url(self) -> str:
        """The address in force, which follows the environment as the key does."""
        return self._address.place().url

    @property
    def credential_library(self) -> str | None:
        """The cloud's library that finds the credentials, if no key is set and its extra is installed."""
        chain = self._credentials.chain
        return chain.library if chain else None

    @property
    def own_window(self) -> int | None:
        """The context window in tokens, if this object runs the model itself and so sets it."""
        return None

    def for_model(self, model: str) -> ProviderLM:
        """The LM whose row and address are this model's. It is this one, unless the model has a variant."""
        row = self.provider.for_model(model)
        if row is self.provider or row.variant is None:
            return self
        if (lm := self._variants.get(row.variant.name)) is None:
            given = self._address.given
            lm = type(self)(
                row,
                api_key=self._credentials.given,
                base_url=given.url if given else None,
                env=self._env,
                transport=self._transport,
                allow_http=self._allow_http,
                cache_dir=self.cache_dir,
            )
        return self._variants.setdefault(row.variant.name, lm)

    def check_credentials(self) -> None:
        """Raise now if a call would fail for want of a key or an address. Nothing is fetched to find out."""
        if self._credentials.is_fetched:
            self._check_address(url := self.base_url)
            if url == self.provider.base_url and self.credential_library:
                raise self._credentials.missing()  # Only an API key implies the account.
        else:
            self.sign()

    def bind(self, request: Request, *, stream: bool = False) -> Endpoint:
        """Work out all of a request but its messages, so that many calls can share the work."""
        lm = self.for_model(request.model)
        row = lm.provider
        codec = wire.codec(row.dialect, request, row.quirks, provider=row.name, stream=stream)
        accept = "text/event-stream" if codec.stream else "application/json"
        headers = lm._headers((("accept", accept), *codec.headers))
        if request.headers:
            headers = lm._with_callers(headers, request.headers)
        kind = StreamedEndpoint if codec.stream else HttpEndpoint
        return kind(lm, headers, codec, lm._transport or transports.default_transport())

    def complete(self, request: Request, *, deadlines: Deadlines = DEFAULT_DEADLINES) -> Response[Any]:
        """Send the request once, and return the whole reply."""
        endpoint, body, deadlines = self._ready(request, deadlines, stream=False)
        return endpoint.send(body, deadlines)

    async def acomplete(self, request: Request, *, deadlines: Deadlines = DEFAULT_DEADLINES) -> Response[Any]:
        """As `complete`, without blocking the event loop."""
        endpoint, body, deadlines = self._ready(request, deadlines, stream=False)
        return await endpoint.asend(body, deadlines)

    def stream(self, request: Request, *, deadlines: Deadlines = DEFAULT_DEADLINES) -> Stream[Any]:
        """Stream the reply as deltas. Use it in `with`, so that leaving early hangs up."""
        endpoint, body, deadlines = self._ready(request, deadlines, stream=True)
        return Stream(lambda: endpoint.open(body, deadlines))

    def astream(self, request: Request, *, deadlines: Deadlines = DEFAULT_DEADLINES) -> AsyncStream[Any]:
        """As `stream`, for `async with` and `async for`."""
        endpoint, body, deadlines = self._ready(request, deadlines, stream=True)
        return AsyncStream(lambda: endpoint.aopen(body, deadlines))

    def list_models(self, *, timeout: float = 30) -> list[ModelInfo]:
        """Every page of the provider's own list. `timeout` is for each page."""
        from trimtab.providers.listing import list_models

        def get(path: str, headers: Headers) -> bytes:
            key = self._sign_if_possible(self.provider.quirks.metadata != "openrouter")  # Its list is public.
            try:
                reply = self._send(key, "GET", key.base_url + path, b"", timeout, headers)
                return body_of(reply, self.provider.name)
            except ModelError as error:
                key.scrub(error)
                raise

        return list_models(self.provider, get)

    def fetch(
        self, method: Literal["GET", "POST"], url_or_path: str, body: bytes = b"", *, timeout: float
    ) -> HttpResponse:
        """Ask for metadata. Any status is returned. The key goes along only to the provider's own host."""
        url = url_or_path if url_or_path.startswith(("http://", "https://")) else self.base_url + url_or_path
        is_own = address.origin(url) == address.origin(self.base_url)
        key = self._sign_if_possible(False) if is_own else Key()
        try:
            return key.scrub_reply(self._send(key, method, url, body, timeout))
        except ModelError as error:
            key.scrub(error)
            raise

    def _ready(self, request: Request, limits: Deadlines, stream: bool) -> tuple[Endpoint, bytes, Deadlines]:
        endpoint = self.bind(request, stream=stream)
        if limits is DEFAULT_DEADLINES:
            limits = wire.default_deadlines(self.provider.for_model(request.model).dialect, request)
        return endpoint, endpoint.encode(as_messages(request.messages)), limits

    def _headers(self, own: Headers, with_rows: bool = True) -> Headers:
        pairs = (
            ("content-type", "application/json"),
            ("user-agent", "trimtab"),
            *own,
            *(self.provider.headers if with_rows else ()),
        )
        return tuple({name.lower(): value for name, value in pairs}.items())

    @hides_locals
    def _with_callers(self, ours: Headers, given: HiddenHeaders) -> Headers:
        """A caller's header replaces ours of that name, but betas add up. A secret is guarded as a key is."""
        row = self.provider
        if row.auth.lower() in given.by_name:
            raise ConfigurationError(
                f"headers cannot set {row.auth!r}, which signs the request. "
                f"Pass Client(api_keys={{{row.name!r}: key}})."
            )
        if Key().at("", replace(row, headers=tuple(given.by_name.items()))).is_secret:
            self._check_address(self.base_url)
        headers = dict(ours) | given.by_name
        if "anthropic-beta" in given.by_name and (betas := dict(ours).get("anthropic-beta")):
            headers["anthropic-beta"] = f"{betas},{headers['anthropic-beta']}"
        return tuple(headers.items())

    def _send(
        self,
        key: Key,
        method: Literal["GET", "POST"],
        url: str,
        body: bytes,
        timeout: float,
        headers: Headers = (),
    ) -> HttpResponse:
        transport = self._transport or transports.default_transport()
        # The row's own headers may hold secrets, so they go only where a key may.
        headers = self._headers(headers, with_rows=bool(key.base_url))
        return transport.send(_signed(key, method, url, headers, body), timeout)

    def _key(self) -> Key:
        """A provider that has a login in place of an API key overrides this."""
        return self._credentials.key()

    def sign(self) -> Key:
        """The key for the next request, with the address that it was cleared for."""
        key, place, last = self._key(), self._address.place(), self._cleared
        if last and last[0] is key and last[1] is place:
            return last[2]
        cleared = self._clear(key, place.url)
        self._cleared = key, place, cleared
        return cleared

    async def asign(self, deadlines: Deadlines) -> tuple[Key, Deadlines]:
        """The same, and the time that is left. Fetching a key may block, so it runs on a thread."""
        if not self._credentials.is_fetched:
            return self.sign(), deadlines
        import asyncio

        began = monotonic()
        try:
            async with asyncio.timeout(deadlines.whole_call):
                key = await off_loop(self.sign)
        except TimeoutError:
            pass
        else:
            if (left := deadlines.whole_call - (monotonic() - began)) > 0:
                return key, replace(deadlines, whole_call=left)
        slow = f"the function in api_keys[{self.provider.name!r}]. Cache the token inside it"
        if library := self.credential_library:
            slow = f"{library} to find credentials. Check your cloud login"
        raise ModelError(
            f"Gave up after waiting {deadlines.whole_call:.3g} s for {slow}, or allow a longer timeout.",
            kind="timed_out",
            provider=self.provider.name,
        )

    def _sign_if_possible(self, required: bool) -> Key:
        try:
            return self.sign()
        except MissingCredentialError:
            if required:
                raise
            return self._clear(Key(), self.base_url)

    def _clear(self, key: Key, url: str) -> Key:
        """The key tied to this address. Raises if it may not go there."""
        key = key.at(url, self.provider)
        if key.is_secret:
            self._check_address(url)
        if url == self.provider.base_url and key.is_token:
            address.require_template(self.provider)
        return key

    def _check_address(self, url: str) -> None:
        if not (address.is_private(url) or self._allow_http):
            raise NotConfiguredError(
                f"The key for {self.provider.name} would go unencrypted to {address.origin(url)}. "
                "Use an https address, or pass allow_http=True if you trust that network.",
                provider=self.provider.name,
            )


def _signed(key: Key, method: Literal["GET", "POST"], url: str, headers: Headers, body: bytes) -> HttpRequest:
    if key.signer is None:
        return HttpRequest(method, url, headers + key.headers, body)
    return HttpRequest(method, url, key.signer(HttpRequest(method, url, headers, body)), body)


def body_of(reply: HttpResponse, provider: str) -> bytes:
    """Raises the provider's error, unless the status is a success."""
    if 200 <= reply.status < 300:
        return reply.body
    raise failure(provider, reply.status, reply.headers, reply.body)


class HttpEndpoint:
    """Sends one prepared request with any messages. Each send looks up the key and address anew."""

    def __init__(self, lm: ProviderLM, headers: Headers, codec: wire.Codec, transport: Transport) -> None:
        self.encode: Callable[[Sequence[Message]], bytes] = codec.encode
        self.extend: Callable[[Sequence[Message], bytes], bytes] | None = codec.encode
        self._lm = lm
        self._provider = lm.provider.name
        self._path = codec.path
        self._headers = headers
        self._codec = codec
        self._transport = transport

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._provider!r}, {self._path!r})"

    @property
    def url(self) -> str:
        """Where a request would go now."""
        return self._lm.base_url + self._path

    def send(self, body: bytes, deadlines: Deadlines) -> Response[Any]:
        """Send the body once, and wait for the whole reply."""
        key = self._lm.sign()
        try:
            reply = self._transport.send(self._post(body, key), deadlines.whole_call)
            return self._codec.decode(body_of(reply, self._provider))
        except ModelError as error:
            self._label(error, key)
            raise

    async def asend(self, body: bytes, deadlines: Deadlines) -> Response[Any]:
        """As `send`, without blocking the event loop."""
        key, deadlines = await self._lm.asign(deadlines)
        try:
            reply = await self._transport.asend(self._post(body, key), deadlines.whole_call)
            return self._codec.decode(body_of(reply, self._provider))
        except ModelError as error:
            self._label(error, key)
            raise

    def open(self, body: bytes, deadlines: Deadlines) -> HttpReply:
        """Send the body once, and return when the reply begins. An error status raises here."""
        key = self._lm.sign()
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
        """As `open`, without blocking the event loop."""
        key, deadlines = await self._lm.asign(deadlines)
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
        return _signed(key, "POST", key.base_url + self._path, self._headers, body)

    def _label(self, error: ModelError, key: Key) -> None:
        error.provider = error.provider or self._provider
        key.scrub(error)


def _unwatched(deadlines: Deadlines) -> Deadlines:
    """For a stream that nobody watches. Silence may last at least as long as an ordinary whole call."""
    least = Deadlines().whole_call
    first, idle = (limit and max(limit, least) for limit in (deadlines.first_token, deadlines.idle))
    return Deadlines(deadlines.whole_call, first, idle)


class StreamOnly:
    """For a service that only streams: a whole reply is a stream read to its end."""

    def send(self: Endpoint, body: bytes, deadlines: Deadlines) -> Response[Any]:
        """Read a stream to its end."""
        reply = self.open(body, _unwatched(deadlines))
        try:
            while reply.read() is not None:
                pass
        finally:
            reply.close()
        return reply.response

    async def asend(self: Endpoint, body: bytes, deadlines: Deadlines) -> Response[Any]:
        """As `send`, without blocking the event loop."""
        reply = await self.aopen(body, _unwatched(deadlines))
        try:
            while await reply.read() is not None:
                pass
        finally:
            await reply.close()
        return reply.response


class StreamedEndpoint(StreamOnly, HttpEndpoint):
    """Its requests ask for a stream, even when the caller wants the whole reply."""
