"""What a provider gives a client: an endpoint to send to, and a reply to read."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from trimtab.core.events import StreamEvent
from trimtab.core.messages import Message
from trimtab.core.request import Deadlines
from trimtab.core.response import Response


class Reply(Protocol):
    """A reply that is still arriving. Always close it."""

    def read(self) -> Sequence[StreamEvent] | None:
        """Wait for more. None at the end, when `response` is set. A failure is a `ModelError`."""

    def close(self) -> None:
        """Hang up. It may be called again, and while another thread waits in `read`."""

    @property
    def response(self) -> Response[Any]: ...


class AsyncReply(Protocol):
    async def read(self) -> Sequence[StreamEvent] | None: ...
    async def close(self) -> None: ...

    @property
    def response(self) -> Response[Any]: ...


class Endpoint(Protocol):
    """A request with everything but its messages worked out, to be used for many calls.

    One bound with `stream=True` serves `open` and `aopen`; any other serves `send` and `asend`.
    Each sends once, and never retries.
    """

    extend: Callable[[Sequence[Message], bytes], bytes] | None
    """Adds messages to a body that it has encoded. None if its bodies cannot be added to."""

    @property
    def url(self) -> str: ...

    def encode(self, messages: Sequence[Message]) -> bytes: ...
    def send(self, body: bytes, deadlines: Deadlines) -> Response[Any]: ...
    async def asend(self, body: bytes, deadlines: Deadlines) -> Response[Any]: ...
    def open(self, body: bytes, deadlines: Deadlines) -> Reply: ...
    async def aopen(self, body: bytes, deadlines: Deadlines) -> AsyncReply: ...
