"""A user's own httpx client as the transport: for its certificates and hooks, or for respx and vcrpy."""

import asyncio
import contextvars
import copy
import os
import socket
import ssl
import threading
import urllib.request
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache, partial
from time import monotonic
from typing import Any, TypeVar

from trimtab.core.errors import ConfigurationError, MissingExtraError
from trimtab.core.model_errors import Delivery, ModelError
from trimtab.core.process import in_thread, on_fork
from trimtab.transport import descriptors, rules
from trimtab.transport.loops import PerLoop
from trimtab.transport.protocol import HttpRequest, HttpResponse

try:
    import httpx
except ImportError:
    raise MissingExtraError.of("httpx", "HttpxTransport") from None

AnyClient = TypeVar("AnyClient", httpx.Client, httpx.AsyncClient)
_FAILURES = (httpx.HTTPError, httpx.InvalidURL, httpx.StreamError, ssl.SSLError)
_LONGEST_WAIT = 86400


class HttpxTransport:
    """`client` serves sync calls and `async_client` async ones. They stay yours to close.

    With neither, Trimtab keeps a client of its own for each process and event loop.
    """

    def __init__(
        self,
        client: httpx.Client | None = None,
        async_client: httpx.AsyncClient | None = None,
        *,
        max_reply_bytes: int = rules.MAX_REPLY_BYTES,
    ) -> None:
        for given, kind in (client, httpx.Client), (async_client, httpx.AsyncClient):
            if given is not None and not isinstance(given, kind):
                raise ConfigurationError(
                    "Pass an httpx.Client as client=, and an httpx.AsyncClient as async_client=."
                )
        self._client = client
        self._async_client = async_client
        self._limit = max_reply_bytes
        self._used_by: int | None = None

    def send(self, request: HttpRequest, timeout: float) -> HttpResponse:
        with closing(self.open(request, timeout)) as stream:
            chunks = list(iter(lambda: stream.read(stream.pump.time_left()), b""))
        return HttpResponse(stream.status, stream.headers, b"".join(chunks))

    def open(self, request: HttpRequest, timeout: float) -> "Stream":
        pump = Pump(request, timeout, self._limit)
        client = self._given(self._client, "client=httpx.Client(...)") or _own_client()
        return Stream(pump, _direct_if_loopback(client, pump.origin))

    async def asend(self, request: HttpRequest, timeout: float) -> HttpResponse:
        stream = await self.aopen(request, timeout)
        chunks = []
        try:
            while chunk := await stream.read(stream.time_left()):
                chunks.append(chunk)
        finally:
            await stream.close()
        return HttpResponse(stream.status, stream.headers, b"".join(chunks))

    async def aopen(self, request: HttpRequest, timeout: float) -> "AsyncStream":
        stream = AsyncStream(request, timeout, self._limit)
        given = self._given(self._async_client, "async_client=httpx.AsyncClient(...)")
        await stream.start(_direct_if_loopback(given or await _own_async.get(), stream.origin))
        return stream

    def _given(self, client: AnyClient | None, argument: str) -> AnyClient | None:
        if client is None:
            if self._client or self._async_client:
                # A client of our own would go round the proxy and certificates that the other one has.
                raise ConfigurationError(f"This call needs HttpxTransport({argument}), which was not given.")
            return None
        self._used_by = self._used_by or os.getpid()
        if self._used_by != os.getpid():
            raise ConfigurationError(
                "This httpx client was used before the process forked, so its connections could return "
                "another request's reply. Make a new client and HttpxTransport in each process."
            )
        return client


def _new(kind: type[AnyClient]) -> AnyClient:
    with suppress(ValueError, OSError, ImportError, httpx.InvalidURL):  # Their text may quote a password.
        return kind(limits=httpx.Limits(max_connections=None))
    raise ModelError(
        "httpx cannot use the environment's settings. Check HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and "
        "SSL_CERT_FILE. A SOCKS proxy needs httpx's own 'socks' extra.",
        kind="other",
    )


_own_async = PerLoop(lambda: _new(httpx.AsyncClient), httpx.AsyncClient.aclose)
_own_client = cache(lambda: _new(httpx.Client))
on_fork(after_in_child=_own_client.cache_clear)


def _direct_if_loopback(client: AnyClient, origin: rules.Origin) -> AnyClient:
    """For a request to this machine, the client less its proxies, which would otherwise see the key."""
    if origin.loopback and client.trust_env and {"http", "https", "all"} & set(urllib.request.getproxies()):
        client = copy.copy(client)
        client._mounts = {}  # It has no public way to skip them for one request.
    return client


class Exchange:
    """What the sync and async streams decide alike."""

    status = 0
    headers: dict[str, str]

    def __init__(self, request: HttpRequest, timeout: float, limit: int) -> None:
        self.origin = rules.origin_of(request.url)
        rules.check_headers(request.headers)
        if not timeout > 0:
            raise rules.timed_out(self.origin, timeout, "not_sent")
        self.timeout = min(timeout, _LONGEST_WAIT)
        self.abandoned = False
        self._deadline = monotonic() + self.timeout
        self._request = request
        self._limit = limit
        self._received = 0
        self._connecting = False

    def build(self, client: httpx.Client | httpx.AsyncClient, trace: Callable[..., Any]) -> httpx.Request:
        """The request in httpx's form, with our timeouts."""
        request = self._request
        # gzip grows a chunk by a thousand times at most before it can be counted. Brotli has no such bound.
        headers = [("accept-encoding", "gzip"), *((name, value.strip()) for name, value in request.headers)]
        return client.build_request(
            request.method,
            request.url,
            headers=headers,
            content=request.body,
            timeout=httpx.Timeout(self.timeout, connect=min(self.timeout, rules.CONNECT_SECONDS)),
            extensions={"trace": trace},
        )

    def trace(self, event: str, info: dict[str, Any]) -> None:
        """Follow httpx's progress, so that a failure can say whether anything was sent."""
        if event.endswith(("connect_tcp.started", "start_tls.started")):
            self._connecting = True
        elif event.endswith("send_request_headers.started") and info["request"].method != b"CONNECT":
            self._connecting = False
            if self.abandoned:  # The caller may have been told that nothing was sent.
                raise httpx.ConnectTimeout("abandoned")

    def begin(self, response: httpx.Response) -> None:
        """Note that the reply's headers have arrived."""
        self.headers, self.status = dict(response.headers), response.status_code
        # From here on each read has a deadline of its own, which httpx cannot express.
        response.request.extensions["timeout"]["read"] = _LONGEST_WAIT

    def time_left(self) -> float:
        """Seconds until the deadline. Past it, this raises."""
        if (left := self._deadline - monotonic()) <= 0:
            raise self.timed_out(self.timeout)
        return left

    def count(self, chunk: bytes) -> bytes:
        """Pass a chunk on, unless the reply is now over its limit."""
        self._received += len(chunk)
        if self._received > self._limit:
            raise rules.too_large(self.origin, self._limit)
        return chunk

    def timed_out(self, seconds: float) -> ModelError:
        """The error for a wait that ran out."""
        return rules.timed_out(self.origin, seconds, "not_sent" if self._connecting else "maybe_sent")

    def explain(self, error: Exception) -> ModelError:
        """httpx's error as ours. Raise it outside the handler, as theirs holds the request with the key."""
        origin, name = self.origin, type(error).__name__
        unsent = self._connecting or isinstance(
            error, httpx.ConnectError | httpx.ConnectTimeout | httpx.PoolTimeout
        )
        delivery: Delivery = "not_sent" if unsent else "maybe_sent"
        if isinstance(error, httpx.TimeoutException):
            return rules.timed_out(origin, self.timeout, delivery)
        if isinstance(error, httpx.ProxyError):
            status = str(error)[:3]
            return rules.proxy_failed(origin, int(status) if status.isdecimal() else 0)
        if isinstance(error, httpx.InvalidURL | httpx.UnsupportedProtocol):
            return rules.bad_url()
        if isinstance(error, httpx.DecodingError):
            return rules.malformed(origin, "its compression is damaged")
        if unsent and descriptors.are_scarce():
            return rules.out_of_descriptors(origin, descriptors.limit())
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return rules.untrusted(origin, name)
        return rules.unreachable(origin, name, delivery)


class Pump(Exchange):
    """Runs one sync exchange on a thread, since httpx bounds single reads and never a whole wait."""

    def __init__(self, request: HttpRequest, timeout: float, limit: int) -> None:
        super().__init__(request, timeout, limit)
        self.changed = threading.Condition()
        self.chunk = b""
        self.done = False
        self.error: BaseException | None = None
        self._network: Any = None
        self._owns_socket = False
        self._process = os.getpid()

    def run(self, client: httpx.Client) -> None:
        try:
            request = self.build(client, self.trace)
            with closing(client.send(request, stream=True, follow_redirects=False)) as response:
                self._relay(response)
        except _FAILURES as error:
            self.error = self.explain(error)
        except BaseException as error:
            self.error = error
        with self.changed:
            self.done = True
            self.changed.notify_all()

    def _relay(self, response: httpx.Response) -> None:
        with self.changed:
            self.begin(response)
            self._network = response.extensions.get("network_stream")
            self.changed.notify_all()
        if self.abandoned:
            return
        for chunk in response.iter_bytes():
            with self.changed:
                self.changed.wait_for(lambda: len(self.chunk) < 2**16 or self.abandoned)
                if self.abandoned:
                    return
                self.chunk += self.count(chunk)
                self.changed.notify_all()

    def trace(self, event: str, info: dict[str, Any]) -> None:
        super().trace(event, info)
        if event == "http11.receive_response_headers.complete":
            self._owns_socket = True
        elif event == "http11.response_closed.started":
            with self.changed:  # After this the connection may carry someone else's request.
                self._owns_socket = False

    def abandon(self) -> None:
        """Stop the exchange, and hang up if its connection is not shared. A forked child leaves it alone."""
        if self._process != os.getpid():
            return
        with self.changed:
            self.abandoned = True
            self.changed.notify_all()
            # Only a shutdown wakes a blocked read. An HTTP/2 socket is shared, so that read ends by itself.
            if self._network and self._owns_socket:
                with suppress(OSError):
                    socket.socket.shutdown(self._network.get_extra_info("socket"), socket.SHUT_RDWR)


class Stream:
    """Starts a pump, and waits for the headers. The thread holds only the pump, so this can be collected."""

    def __init__(self, pump: Pump, client: httpx.Client) -> None:
        self.pump = pump
        in_thread(partial(contextvars.copy_context().run, pump.run, client))
        try:
            with pump.changed:
                pump.changed.wait_for(lambda: pump.status or pump.done, pump.timeout)
                if not pump.status:
                    pump.abandoned = True
                    raise pump.error or pump.timed_out(pump.timeout)
        except BaseException:
            self.close()
            raise
        self.status, self.headers = pump.status, pump.headers

    def read(self, timeout: float) -> bytes:
        pump = self.pump
        with pump.changed:
            left = min(timeout, _LONGEST_WAIT)
            if not pump.changed.wait_for(lambda: pump.chunk or pump.done or pump.abandoned, left):
                raise pump.timed_out(timeout)
            if pump.abandoned:
                raise rules.closed(pump.origin)
            if pump.error and not pump.chunk:
                raise pump.error
            chunk, pump.chunk = pump.chunk, b""
            pump.changed.notify_all()
            return chunk

    def close(self) -> None:
        self.pump.abandon()

    __del__ = close


class AsyncStream(Exchange):
    """A reply from an async client. Call `start` before anything else."""

    _next: asyncio.Future[bytes] | None = None

    async def start(self, client: httpx.AsyncClient) -> None:
        """Send the request and wait for the reply's headers."""
        try:
            async with asyncio.timeout(self.timeout):
                request = self.build(client, self._atrace)
                self._response = response = await client.send(request, stream=True, follow_redirects=False)
        except TimeoutError:
            failure = self.timed_out(self.timeout)
        except _FAILURES as error:
            failure = self.explain(error)
        else:
            self.begin(response)
            self._chunks = response.aiter_bytes()
            return
        raise failure

    async def _atrace(self, event: str, info: dict[str, Any]) -> None:
        self.trace(event, info)  # An async client needs a coroutine function.

    async def read(self, timeout: float) -> bytes:
        if self.abandoned:
            raise rules.closed(self.origin)
        # In a task of its own, since cancelling httpx's read at a timeout would end the stream.
        self._next = pending = self._next or asyncio.ensure_future(self._next_chunk())
        await asyncio.wait([pending], timeout=min(timeout, _LONGEST_WAIT))
        if pending.cancelled():
            raise rules.closed(self.origin)
        if not pending.done():
            raise self.timed_out(timeout)
        chunk = pending.result()
        self._next = None
        return chunk

    async def _next_chunk(self) -> bytes:
        try:
            return self.count(await anext(self._chunks, b""))
        except _FAILURES as error:
            failure = self.explain(error)
        raise failure

    async def close(self) -> None:
        self.abandoned = True
        if self._next:
            self._next.cancel()
            await asyncio.gather(self._next, return_exceptions=True)
        await self._response.aclose()
