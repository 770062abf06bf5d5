"""From what an MCP server lists, and returns, to tools and their results."""

import asyncio
import hashlib
import re
from collections import Counter
from collections.abc import Collection, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import mcp
import mcp_types as types
from mcp.shared.exceptions import MCPError

from trimtab.core.context import Context
from trimtab.core.errors import ConfigurationError, ToolDerivationError, ToolError
from trimtab.core.hosts import is_loopback
from trimtab.core.process import background_loop, warn
from trimtab.core.request import FunctionTool
from trimtab.mcp.connection import McpConnection, NotReached, TurnedAway
from trimtab.mcp.replies import LISTED_SCHEMA, read_result
from trimtab.runs.tools import Approval, Tool, ToolOptions, spec_of, tool
from trimtab.schema.handwritten import checkable

T = TypeVar("T")
_REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
_MAY_HAVE_ACTED = (
    "The tool may have acted before it failed. Unless the error rules that out, check before retrying."
)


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
            has_secrets = headers or url.username or url.password
            if has_secrets and url.scheme == "http" and not (is_loopback(self.name) or allow_http):
                raise ConfigurationError(
                    f"Headers or a login for {self.name} would go over plain HTTP. "
                    "Use https, or pass allow_http=True."
                )
        else:
            self.name, *arguments = map(str, target)
            where = mcp.StdioServerParameters(command=self.name, args=arguments, env=dict(env or {}), cwd=cwd)
        self._connection = McpConnection(where, headers or {})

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
        tools = []
        offered = _offered_names(names, prefix)
        for each in listed:
            if only is not None and each.name not in only:
                continue
            options: ToolOptions = _hinted(each) if trust_hints else {}
            options["approval"] = approvals.get(each.name, False)
            try:
                tools.append(self._tool(each, offered[each.name], options))
            except ToolDerivationError as error:
                fault = f"The tool {each.name!r} of the MCP server {self.name!r} has a malformed schema"
                if only is not None:
                    raise ConfigurationError(f"{fault}: {error.__cause__}. Take it out of only=.") from error
                # A provider would refuse every request that offered it.
                warn("%s, and is left out: %s.", fault, error.__cause__)
        return tools

    def _tool(self, listed: types.Tool, name: str, options: ToolOptions) -> Tool[..., Any]:
        caution = "" if any(_hinted(listed).values()) else f"\n{_MAY_HAVE_ACTED}"

        async def call(_trimtab_context: Context, **arguments: Any) -> object:
            try:
                result = await asyncio.wrap_future(_submit(self._connection.call(listed.name, arguments)))
            except NotReached as error:
                if _trimtab_context.attempt > 1 and options.get("repeatable"):
                    raise  # An earlier attempt may have got through.
                raise ToolError(f"Not run: the server cannot be reached ({_root(error)}).") from error
            except MCPError as error:
                if error.code in _REFUSALS:
                    # Some servers use these codes for a result that fails their own check, after the effect.
                    raise ToolError(error.message + caution) from error
                raise
            text, attachments = read_result(result)
            if result.is_error:
                raise ToolError((text or "The tool failed.") + caution)
            return [text, *attachments] if attachments else text

        schema = _parameters((listed.meta or {})[LISTED_SCHEMA])
        # The server checks its arguments too, so what we cannot check is still offered whole.
        made = tool(call, **options | {"schema": FunctionTool(name, None, checkable(schema))})
        spec_of(made).derivation.tool = FunctionTool(name, listed.description or None, schema)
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
    if isinstance(error, TurnedAway):
        return str(error)
    inner = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
    return _root(inner) if inner else type(error).__name__


def _hinted(listed: types.Tool) -> ToolOptions:
    """What the server says of a tool's effect."""
    hints = listed.annotations or types.ToolAnnotations()
    return {"read_only": bool(hints.read_only_hint), "repeatable": bool(hints.idempotent_hint)}


def _parameters(schema: Any) -> dict[str, Any]:
    """A listed schema, with what servers leave out and providers need."""
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ToolDerivationError("The schema is malformed.") from TypeError("it does not describe an object")
    given = {key: value for key, value in schema.items() if value is not None}
    return {"type": "object", "properties": {}, **given}


def _offered_names(names: list[str], prefix: str) -> dict[str, str]:
    """Names that providers take. One that respelling would merge with another ends in a hash of itself."""
    spelled = {name: re.sub(r"[^a-zA-Z0-9_-]", "_", prefix + name)[:64] for name in names}
    counts = Counter(spelled.values())
    return {
        name: offered
        if counts[offered] == 1 or offered == prefix + name
        else f"{offered[:55]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        for name, offered in spelled.items()
    }
