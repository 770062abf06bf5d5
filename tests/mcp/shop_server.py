"""A real MCP server on the official SDK: `python shop_server.py LEDGER [PORT]`."""

import os
import sys
from typing import Annotated

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ToolAnnotations
from pydantic import Field

server = MCPServer("shop", log_level="CRITICAL")


def note(line):
    with open(sys.argv[1], "a") as ledger:
        ledger.write(line + "\n")


@server.tool(name="orders.find", annotations=ToolAnnotations(read_only_hint=True))
def find(order: Annotated[str, Field(pattern=r"^\p{L}\d+$")]) -> str:
    """Look an order up."""
    if order != "A1":
        raise ToolError("no such order")
    return "a lamp"


@server.tool()
def refund(amount: int) -> str:
    note(f"refund {amount}")
    return "paid"


@server.tool(annotations=ToolAnnotations(idempotent_hint=True))
def crash() -> str:
    note("crash")
    os._exit(1)


@server.tool()
def photo():
    return Image(data=b"PNG!", format="png")


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


if len(sys.argv) > 2:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2]))
else:
    server.run()
