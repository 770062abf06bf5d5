"""One connection to an MCP server. All of this runs on the background loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError
from mcp_types import CONNECTION_CLOSED, CallToolResult, Tool

_CONNECT_SECONDS = 60
_MAX_PAGES = 1000


class NotReached(Exception):
    """No connection could be made, so nothing was asked of the server."""


class Connection:
    """Opened when first needed, and again after it breaks."""

    def __init__(self, target: str | mcp.StdioServerParameters, headers: Mapping[str, str]) -> None:
        self._target = target
        self._headers = dict(headers)
        self._lock = asyncio.Lock()
        self._client: mcp.Client | None = None
        self._holder: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()

    @contextlib.asynccontextmanager
    async def _open(self) -> AsyncIterator[mcp.Client]:
        async with contextlib.AsyncExitStack() as stack:
            target: Any = self._target
            if isinstance(target, str):
                # The tool's own timeout bounds a call.
                http = httpx2.AsyncClient(headers=self._headers, timeout=httpx2.Timeout(30, read=None))
                target = streamable_http_client(target, http_client=await stack.enter_async_context(http))
            yield await stack.enter_async_context(mcp.Client(target))

    async def _hold(self, opened: asyncio.Future[mcp.Client], closing: asyncio.Event) -> None:
        """The SDK's task groups must be entered and left by one task."""
        try:
            async with self._open() as client:
                opened.set_result(client)
                await closing.wait()
        except Exception as error:
            if not opened.done():
                opened.set_exception(error)

    async def _connected(self) -> mcp.Client:
        async with self._lock:
            if self._client is None or self._holder is None or self._holder.done():
                opened: asyncio.Future[mcp.Client] = asyncio.get_running_loop().create_future()
                self._closing = asyncio.Event()
                self._holder = asyncio.create_task(self._hold(opened, self._closing))
                self._client = None
                try:
                    self._client = await asyncio.wait_for(opened, _CONNECT_SECONDS)
                except Exception as error:
                    raise NotReached from error
                finally:
                    if self._client is None:
                        self._holder.cancel()
            return self._client

    async def tools(self) -> list[Tool]:
        client, cursor = await self._connected(), None
        tools: list[Tool] = []
        for _ in range(_MAX_PAGES):
            page = await asyncio.wait_for(client.list_tools(cursor=cursor), _CONNECT_SECONDS)
            tools += page.tools
            if not (cursor := page.next_cursor):
                return tools
        raise OverflowError(f"its list of tools has more than {_MAX_PAGES} pages")

    async def call(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        client = await self._connected()
        try:
            return await client.call_tool(name, arguments)
        except MCPError as error:
            if error.code == CONNECTION_CLOSED and self._client is client:
                await self.close()
            raise

    async def close(self) -> None:
        self._client = None
        self._closing.set()
        if self._holder is not None:
            await asyncio.wait([self._holder])
