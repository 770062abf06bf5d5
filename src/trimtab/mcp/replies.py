"""What a server sends, made fit for the SDK to read, and a tool's result as the model reads it."""

import base64
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import mcp_types as types
from pydantic import TypeAdapter, ValidationError

from trimtab.core.messages import Attachment
from trimtab.schema.values import encode_result

LISTED_SCHEMA = "x-trimtab-listed"
"""The key, in a tool's `meta`, of its input schema as the server listed it."""
_BLOCK: TypeAdapter[types.ContentBlock] = TypeAdapter(types.ContentBlock)


async def tolerate(message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """Middleware. The SDK refuses a whole reply for one bad part: a list for one bad tool, say."""
    reply = await call_next(message)
    if message.method == "tools/list" and isinstance(reply.get("tools"), list):
        named = [
            each for each in reply["tools"] if isinstance(each, dict) and isinstance(each.get("name"), str)
        ]
        return reply | {"tools": list(map(_readable_tool, named))}
    if message.method == "tools/call" and reply.get("resultType", "complete") == "complete":
        content = reply.get("content") or []
        blocks = list(map(_readable_block, content if isinstance(content, list) else [content]))
        reply = reply | {"content": blocks}
        if (data := reply.pop("structuredContent", None)) is not None:
            # Before 2026 the protocol takes only an object here.
            reply["structuredContent"] = data if isinstance(data, dict) else {"result": data}
    return reply


def _readable_tool(listed: dict[str, Any]) -> dict[str, Any]:
    """The parts that are used. The schema is set aside, to be judged once the tool is asked for."""
    schema, hints = listed.get("inputSchema"), listed.get("annotations")
    # The SDK reads the properties to learn which arguments also go in headers.
    properties = schema.get("properties") if isinstance(schema, dict) else None
    properties = properties if isinstance(properties, dict) else {}
    return {
        "name": listed["name"],
        "description": str(listed.get("description") or ""),
        "inputSchema": {
            "type": "object",
            "properties": {name: each for name, each in properties.items() if isinstance(each, dict)},
        },
        "annotations": {
            hint: isinstance(hints, dict) and hints.get(hint) is True
            for hint in ("readOnlyHint", "idempotentHint")
        },
        "_meta": {LISTED_SCHEMA: {} if schema is None else schema},
    }


def _readable_block(block: Any) -> Any:
    with suppress(ValidationError):
        if isinstance(block, dict) and "type" in block and _BLOCK.validate_python(block, by_name=False):
            return block
    return {"type": "text", "text": encode_result(block)}


def read_result(result: types.CallToolResult) -> tuple[str, list[Attachment]]:
    """The text, with the structured content after it unless the text holds that already, and the media."""
    parts = [_part(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    if (data := result.structured_content) is not None and not _repeats(texts, data):
        texts.append(encode_result(data))
    return "\n".join(texts), [part for part in parts if isinstance(part, Attachment)]


def _repeats(texts: list[str], data: dict[str, Any]) -> bool:
    # The official SDK wraps all but an object in "result", and gives each item of a list its own block.
    forms = [data, data["result"]] if data.keys() == {"result"} else [data]
    values = list(map(_json_in, texts))
    return bool(texts) and any(form in (*texts, *values, texts, values) for form in forms)


def _json_in(text: str) -> Any:
    """The JSON that a text is, or the object that follows its opening words. Failing both, the text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    return text


def _part(block: types.ContentBlock) -> str | Attachment:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ImageContent | types.AudioContent):
        return _binary("An attachment", block.mime_type, block.data)
    if not isinstance(block, types.EmbeddedResource):
        about = f" ({block.description})" if block.description else ""
        return f"Resource {block.name}: {block.uri}{about}"
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return resource.text
    return _binary(f"Resource {resource.uri}", resource.mime_type or "unknown type", resource.blob)


def _binary(what: str, kind: str, encoded: str) -> str | Attachment:
    with suppress(ValueError):
        data = base64.b64decode(encoded)
        if kind == "application/pdf" or kind.startswith(("image/", "audio/")):
            return Attachment(kind, data)
        if b"\0" not in data:
            return data.decode()  # Servers send CSV and JSON files as blobs too.
    return f"{what} ({kind}) is binary or damaged, and was left out."
