"""An MCP server's tools as agent tools."""

from trimtab.core.errors import MissingExtraError

try:
    from trimtab.mcp.server import McpServer
except ModuleNotFoundError as error:
    raise MissingExtraError.of("mcp", "MCP") from error

__all__ = ["McpServer"]
