"""The seam between Trimtab and HTTP."""

from collections.abc import Mapping
from typing import Literal, Protocol

from msgspec import Struct


class HttpRequest(Struct, frozen=True):
    method: Literal["GET", "POST"]
    url: str
    headers: tuple[tuple[str, str], ...] = ()
    body: bytes = b""

    def __repr__(self) -> str:
        # Headers hold keys.
        return f"HttpRequest({self.method} {self.url}, {len(self.body)} bytes)"


class HttpResponse(Struct, frozen=True):
    status: int
    headers: Mapping[str, str]
    """By lower-case name."""
    body: bytes


class HttpStream(Protocol):
    """A response whose status and headers have arrived."""

    @property
    def status(self) -> int: ...
    @property
    def headers(self) -> Mapping[str, str]: ...

    def read(self, timeout: float) -> bytes:
        """All that has arrived, waiting for some if need be. Empty at the end."""

    def close(self) -> None: ...


class AsyncHttpStream(Protocol):
    @property
    def status(self) -> int: ...
    @property
    def headers(self) -> Mapping[str, str]: ...

    async def read(self, timeout: float) -> bytes: ...
    async def close(self) -> None: ...


class Transport(Protocol):
    """Sends each request at most once and follows no redirect.

    Any HTTP status is a response. Every other failure is a `ModelError` with its `kind` and `delivery`.
    `timeout` is in seconds: for the whole exchange in `send`, and up to the headers in `open`.
    """

    def send(self, request: HttpRequest, timeout: float) -> HttpResponse: ...
    async def asend(self, request: HttpRequest, timeout: float) -> HttpResponse: ...
    def open(self, request: HttpRequest, timeout: float) -> HttpStream: ...
    async def aopen(self, request: HttpRequest, timeout: float) -> AsyncHttpStream: ...
