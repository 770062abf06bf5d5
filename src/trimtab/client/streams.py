"""A call whose reply is read as it forms."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Sequence
from itertools import chain
from typing import Any, Generic, Self, TypeVar

from trimtab.client.call import Call, pause
from trimtab.core.errors import ModelError, TrimtabError
from trimtab.core.events import StreamEvent
from trimtab.core.response import Response

T_co = TypeVar("T_co", covariant=True)


class Stream(Generic[T_co]):
    """Use it in a `with` block, which sends the request on entry and frees the connection on exit."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._batches = _batches(call)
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
        self._batches.close()

    @property
    def response(self) -> Response[T_co]:
        """The whole reply. While the stream is open, this first reads whatever is left."""
        for _ in self._batches:
            pass
        return _finished(self._call)


class AsyncStream(Generic[T_co]):
    """Use it in an `async with` block."""

    def __init__(self, start: Callable[[], Awaitable[Call]]) -> None:
        # A list, so that the generator can hand the call over without holding on to this stream.
        self._calls: list[Call] = []
        self._batches = _async_batches(start, self._calls)
        self._events: Iterator[StreamEvent] = iter(())

    async def __aenter__(self) -> Self:
        self._events = chain(self._events, await anext(self._batches, ()))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> StreamEvent:
        while True:
            for event in self._events:
                return event
            self._events = iter(await anext(self._batches))

    async def aclose(self) -> None:
        await self._batches.aclose()

    @property
    def response(self) -> Response[T_co]:
        """The whole reply, once every event has been read."""
        return _finished(self._calls[0] if self._calls else None)


def _finished(call: Call | None) -> Response[Any]:
    if call is None or call.response is None:
        raise TrimtabError(
            "This stream has no response, because it failed or was not read to its end. "
            "Loop over all its events inside the `with` block first."
        )
    return call.response


def _batches(call: Call) -> Generator[Sequence[StreamEvent], None, None]:
    """Each attempt that connects starts with an empty batch, so that entering waits for no more than that."""
    while call.response is None:
        attempt = call.attempt(True)
        shown = False
        result: Response[Any] | ModelError
        try:
            reply = attempt.open(call.remaining())
            try:
                yield ()
                while (events := reply.read()) is not None:
                    if events:
                        shown = True
                        yield events
                result = reply.response
            finally:
                reply.close()
        except ModelError as error:
            result = error
        if delay := call.settle(attempt, result, shown):
            time.sleep(delay)


async def _async_batches(
    start: Callable[[], Awaitable[Call]], started: list[Call]
) -> AsyncGenerator[Sequence[StreamEvent], None]:
    started.append(call := await start())
    while call.response is None:
        attempt = call.attempt(True)
        shown = False
        result: Response[Any] | ModelError
        try:
            reply = await attempt.aopen(call.remaining())
            try:
                yield ()
                while (events := await reply.read()) is not None:
                    if events:
                        shown = True
                        yield events
                result = reply.response
            finally:
                await reply.close()
        except ModelError as error:
            result = error
        if delay := call.settle(attempt, result, shown):
            await pause(delay)
