"""A reply as something to loop over. The request is sent on entering the stream, or on its first step."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from typing import Any, Self

from trimtab.core.events import Delta
from trimtab.core.lm import AsyncReply, Reply
from trimtab.core.response import Response
from trimtab.providers.replies import unfinished


class DeltaStream:
    def __init__(self, open: Callable[[], Reply]) -> None:
        self._open = open
        self._reply: Reply | None = None
        self._unseen: Iterator[Delta] = iter(())  # Kept, so that a second loop goes on where the first left.

    @property
    def response(self) -> Response[Any]:
        if self._reply is None:
            raise unfinished()
        return self._reply.response

    def _opened(self) -> Reply:
        if self._reply is None:
            self._reply = self._open()
        return self._reply

    def __iter__(self) -> Iterator[Delta]:
        is_entered = self._reply is not None
        reply = self._opened()
        try:
            yield from self._unseen
            while (deltas := reply.read()) is not None:
                self._unseen = iter(deltas)
                yield from self._unseen
        finally:
            if not is_entered:
                reply.close()

    def close(self) -> None:
        if self._reply is not None:
            self._reply.close()

    def __enter__(self) -> Self:
        self._opened()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncDeltaStream:
    def __init__(self, open: Callable[[], Awaitable[AsyncReply]]) -> None:
        self._open = open
        self._reply: AsyncReply | None = None
        self._unseen: Iterator[Delta] = iter(())

    @property
    def response(self) -> Response[Any]:
        if self._reply is None:
            raise unfinished()
        return self._reply.response

    async def _opened(self) -> AsyncReply:
        if self._reply is None:
            self._reply = await self._open()
        return self._reply

    async def __aiter__(self) -> AsyncIterator[Delta]:
        is_entered = self._reply is not None
        reply = await self._opened()
        try:
            for delta in self._unseen:
                yield delta
            while (deltas := await reply.read()) is not None:
                self._unseen = iter(deltas)
                for delta in self._unseen:
                    yield delta
        finally:
            if not is_entered:
                await reply.close()

    async def close(self) -> None:
        if self._reply is not None:
            await self._reply.close()

    async def __aenter__(self) -> Self:
        await self._opened()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()
