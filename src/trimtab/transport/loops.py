"""What belongs to one event loop, and must end with it."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Generic, TypeVar

from trimtab.transport import forking

T = TypeVar("T")


class PerLoop(Generic[T]):
    def __init__(self, make: Callable[[], T], close: Callable[[T], Awaitable[None]]) -> None:
        self._make = make
        self._close = close
        self._held: dict[asyncio.AbstractEventLoop, tuple[T, AsyncGenerator[T, None]]] = {}
        self._inherited: list[object] = []
        forking.in_child(self._set_aside)

    async def get(self) -> T:
        loop = asyncio.get_running_loop()
        if held := self._held.get(loop):
            return held[0]
        for other in list(self._held):
            if other.is_closed():  # By hand, without shutting down its generators.
                self._held.pop(other, None)
        keeper = self._keep(loop)
        value = await anext(keeper)
        self._held[loop] = value, keeper
        return value

    async def _keep(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[T, None]:
        # A loop has no hook for its end, but asyncio.run closes unfinished generators just before it.
        value = self._make()
        try:
            yield value
        finally:
            if self._held.pop(loop, None):
                await self._close(value)

    def _set_aside(self) -> None:
        self._inherited.append(self._held)
        self._held = {}
