"""A reply as something to loop over. Clients and routers both return these."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, Generic, Self, TypeVar

from msgspec import Struct

from trimtab.core.events import StreamEvent
from trimtab.core.lm import AsyncReply, Reply
from trimtab.core.response import Response
from trimtab.providers.replies import unfinished

T_co = TypeVar("T_co", covariant=True)


class _Held(Struct):
    """What a stream shares with its generator.

    If the generator held the stream itself, a dropped stream would keep its connection until the garbage
    collector ran.
    """

    reply: Any = None
    is_closed: bool = False

    def response(self) -> Response[Any]:
        if self.reply is None:
            raise unfinished()
        return self.reply.response  # type: ignore[no-any-return]


class Stream(Generic[T_co]):
    """A reply's events as they come. A `with` block sends the request, and frees the connection on exit."""

    def __init__(self, open: Callable[[], Reply], *, is_lazy: bool = False) -> None:
        """A lazy reply connects at its first `read`, so it can be closed while it is still trying to."""
        self._held = _Held()
        self._batches = _batches(open, is_lazy, self._held)
        self._events = chain.from_iterable(self._batches)

    def __enter__(self) -> Self:
        self._events = chain(next(self._batches, ()), self._events)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[StreamEvent]:
        return self._events

    def __next__(self) -> StreamEvent:
        return next(self._events)

    def close(self) -> None:
        """Hang up, and free the connection. A loop over the stream ends, also one on another thread."""
        self._held.is_closed = True
        if self._held.reply is not None:
            self._held.reply.close()

    @property
    def response(self) -> Response[T_co]:
        """The whole reply. While the stream is open, this first reads whatever is left."""
        for _ in self._batches:
            pass
        return self._held.response()


class AsyncStream(Generic[T_co]):
    """`Stream`, for asyncio. Use it in an `async with` block."""

    def __init__(self, open: Callable[[], Awaitable[AsyncReply]], *, is_lazy: bool = False) -> None:
        self._held = _Held()
        self._batches = _async_batches(open, is_lazy, self._held)
        self._events: Iterator[StreamEvent] = iter(())

    async def __aenter__(self) -> Self:
        self._events = chain(self._events, await anext(self._batches, ()))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> StreamEvent:
        while True:
            for event in self._events:
                return event
            self._events = iter(await anext(self._batches))

    async def aclose(self) -> None:
        """Hang up, and free the connection. A loop over the stream ends, also one in another task."""
        self._held.is_closed = True
        if self._held.reply is not None:
            await self._held.reply.close()
        with suppress(RuntimeError):  # Another task is inside it, and will end it.
            await self._batches.aclose()

    @property
    def response(self) -> Response[T_co]:
        """The whole reply, once every event has been read."""
        return self._held.response()


def _batches(open: Callable[[], Reply], is_lazy: bool, held: _Held) -> Iterator[Sequence[StreamEvent]]:
    """The first batch is empty, so that entering a stream waits only for the connection."""
    if held.is_closed:
        return
    held.reply = reply = open()
    try:
        if not is_lazy:
            yield ()
        while not held.is_closed and (events := reply.read()) is not None:
            yield events
    except Exception:
        if not held.is_closed:  # Otherwise the read failed because the stream was closed under it.
            raise
    finally:
        reply.close()


async def _async_batches(
    open: Callable[[], Awaitable[AsyncReply]], is_lazy: bool, held: _Held
) -> AsyncGenerator[Sequence[StreamEvent], None]:
    held.reply = reply = await open()
    try:
        if not is_lazy:
            yield ()
        while not held.is_closed and (events := await reply.read()) is not None:
            yield events
    except Exception:
        if not held.is_closed:
            raise
    finally:
        await reply.close()
