"""From what an MCP server lists, and returns, to tools and their results."""

import asyncio
import base64
import re
from collections.abc import Collection, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import mcp
import mcp_types as types
from mcp.shared.exceptions import MCPError

from trimtab.core.context import Context
from trimtab.core.errors import ConfigurationError, ToolDerivationError, ToolError
from trimtab.core.messages import Attachment
from trimtab.core.request import FunctionTool
from trimtab.mcp.connection import Connection, NotReached
from trimtab.runs.threads import background_loop
from trimtab.runs.tools import Approval, Tool, ToolOptions, tool

T = TypeVar("T")
_REFUSED_UNRUN = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)


class McpServer:
    """`target` is the URL of a Streamable HTTP server, or a command with its arguments for a stdio one.

    A command gets `env` and a few harmless variables such as PATH, and none of your keys.
    """

    def __init__(
        self,
        target: str | Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        headers: Mapping[str, str] | None = None,
        allow_http: bool = False,
    ) -> None:
        where: str | mcp.StdioServerParameters
        if isinstance(target, str):
            url, where = urlsplit(target), target
            if url.scheme not in ("http", "https"):
                raise ConfigurationError(
                    "An MCP server is an http(s) URL, or a command as a list such as ['python', 'server.py']."
                )
            self.name = str(url.hostname)
            is_local = url.hostname in ("localhost", "127.0.0.1", "::1")
            if headers and url.scheme == "http" and not (is_local or allow_http):
                raise ConfigurationError(
                    f"Headers for {self.name} would go over plain HTTP. Use https, or pass allow_http=True."
                )
        else:
            self.name, *arguments = map(str, target)
            where = mcp.StdioServerParameters(command=self.name, args=arguments, env=dict(env or {}), cwd=cwd)
        self._connection = Connection(where, headers or {})

    def __repr__(self) -> str:
        return f"McpServer({self.name!r})"

    def tools(
        self,
        *,
        only: Collection[str] | None = None,
        approval: bool | Collection[str] | Mapping[str, Approval] = False,
        trust_hints: bool = False,
        prefix: str = "",
    ) -> list[Tool[..., Any]]:
        """The server's tools. This waits for the server; in async code, call it at start-up or in a thread.

        `approval` is True for all, their names, or a predicate by name. With `trust_hints`, the server's own
        word makes a tool read-only or repeatable.
        """
        try:
            listed = _submit(self._connection.tools()).result()
        except Exception as error:
            raise ConfigurationError(
                f"Cannot list the tools of the MCP server {self.name!r}: {_root(error)}. "
                "Check its address or command, and that it starts by itself."
            ) from error
        names = [each.name for each in listed]
        if isinstance(approval, bool):
            approval = names if approval else []
        approvals = approval if isinstance(approval, Mapping) else dict.fromkeys(approval, True)
        # A mistyped name would leave a tool unguarded.
        if unknown := {*approvals, *(only or ())} - set(names):
            raise ConfigurationError(
                f"The MCP server {self.name!r} has no tool {min(unknown)!r}. It has: {', '.join(names)}."
            )
        return [
            self._tool(
                each, prefix, _effect(each, trust_hints) | {"approval": approvals.get(each.name, False)}
            )
            for each in listed
            if only is None or each.name in only
        ]

    def _tool(self, listed: types.Tool, prefix: str, options: ToolOptions) -> Tool[..., Any]:
        async def call(_context: Context, **arguments: Any) -> object:
            try:
                result = await asyncio.wrap_future(_submit(self._connection.call(listed.name, arguments)))
            except NotReached as error:
                if _context.attempt > 1 and options.get("repeatable"):
                    raise  # An earlier attempt may have got through.
                raise ToolError(f"Not run: the server cannot be reached ({_root(error)}).") from error
            except MCPError as error:
                if error.code in _REFUSED_UNRUN:
                    raise ToolError(error.message) from error
                raise
            return _value(result)

        name = re.sub(r"[^a-zA-Z0-9_-]", "_", prefix + listed.name)[:64]
        schema = FunctionTool(name, listed.description, {"properties": {}, **listed.input_schema})
        try:
            return tool(call, **options | {"schema": schema})
        except ToolDerivationError:
            # The server checks its arguments too, so a schema that we cannot check is still offered whole.
            loose: dict[str, Any] = {"properties": dict.fromkeys(schema.parameters["properties"], {})}
            made = tool(call, **options | {"schema": FunctionTool(name, None, loose)})
            made.derivation.tool = schema
            return made

    def close(self) -> None:
        """Disconnect, and stop a stdio server. A later call connects again."""
        _submit(self._connection.close()).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    """One loop owns the connection, so that sync runs and any number of other loops can share it."""
    return asyncio.run_coroutine_threadsafe(work, background_loop("mcp"))


def _root(error: BaseException) -> str:
    """The class alone, as a message may hold a URL with a token in it."""
    inner = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
    return _root(inner) if inner else type(error).__name__


def _effect(listed: types.Tool, trusted: bool) -> ToolOptions:
    hints = listed.annotations
    if hints is None or not trusted:
        return {}
    return {"read_only": bool(hints.read_only_hint), "repeatable": bool(hints.idempotent_hint)}


def _value(result: types.CallToolResult) -> object:
    parts = [_part(block) for block in result.content]
    text = "\n".join(part for part in parts if isinstance(part, str))
    if result.is_error:
        raise ToolError(text or "The tool failed.")
    if attachments := [part for part in parts if isinstance(part, Attachment)]:
        return [text, *attachments]
    return text if parts or result.structured_content is None else result.structured_content


def _part(block: types.ContentBlock) -> str | Attachment:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ImageContent | types.AudioContent):
        return Attachment(block.mime_type, base64.b64decode(block.data))
    if not isinstance(block, types.EmbeddedResource):
        return f"Resource {block.name}: {block.uri}"
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return resource.text
    kind = resource.mime_type or "unknown type"
    if kind == "application/pdf" or kind.startswith(("image/", "audio/")):
        return Attachment(kind, base64.b64decode(resource.blob))
    return f"Resource {resource.uri} ({kind}) is binary, and was left out."
