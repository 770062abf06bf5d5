"""A tool's parameters, rewritten for providers that refuse the whole request over one tool's schema.

The rewritten schema admits every value that the original does, and calls are checked against the original.
"""

import re
from itertools import chain
from typing import Any

import msgspec
from msgspec.structs import replace

from trimtab.core.request import FunctionTool
from trimtab.fit.draft import Draft
from trimtab.schema.tree import (
    Node,
    Unsupported,
    follow,
    map_children,
    type_names,
    with_numeric_bounds,
    without,
)

_COMBINERS = ("allOf", "anyOf", "oneOf")
_NOT_AT_ROOT = (*_COMBINERS, "not", "enum", "const")
_EXCLUSIVE = ("exclusiveMinimum", "exclusiveMaximum")
# One step of a reference. The name of a property or a definition is passed over, since it is no keyword.
_STEP = r"/(properties|\$defs|definitions)/[^/]*|/items(?=/\d)|/additionalItems"
_RENAMED = {"/items": "/prefixItems", "/additionalItems": "/items"}
_CLAUDE_PROPERTY = r"[a-zA-Z0-9_.-]{1,64}"


def fit_parameters(draft: Draft, tool: FunctionTool, rules: str) -> FunctionTool:
    """The tool as a provider with these `Quirks.tool_rules` takes it. Raises `ModelError` if it cannot."""
    changes = ["the root's `$ref` written out"] if "$ref" in tool.parameters else []
    try:
        if (root := _flattened(tool.parameters, tool.parameters)) is None:
            raise Unsupported("its parameters are not an object")
        root = root if "type" in root else {"type": "object", **root}
        if rules != "anthropic" and "properties" not in root:
            root = root | {"properties": {}}
            changes.append("an empty `properties`")
        root = _respelled(root, rules, changes)
        is_claude = "anthropic" in (draft.capabilities.schema_subset, draft.quirks.schema_subset)
        for name in root.get("properties", ()) if is_claude else ():
            if not re.fullmatch(_CLAUDE_PROPERTY, name):
                raise Unsupported(f"its parameter {name!r} is not 1 to 64 ASCII letters, digits, _, . or -")
    except (Unsupported, TypeError, AttributeError, RecursionError) as error:
        problem = error if isinstance(error, Unsupported) else "its schema is malformed, or nested too deeply"
        raise draft.refuse(
            f"cannot take the tool {tool.name!r}: {problem}. Give it a valid object schema, or leave it out."
        ) from None
    if changes:
        reason = "the provider needs these spellings, which mean the same"
        draft.adjust(f"tools.{tool.name}.parameters", None, list(dict.fromkeys(changes)), reason)
    if moved := {key: value for key, value in tool.parameters.items() if key in _NOT_AT_ROOT}:
        reason = "the provider refuses these at the root of a schema, so they are in the tool's description"
        if tool.strict:
            draft.adjust(f"tools.{tool.name}.strict", True, False, f"{', '.join(moved)}: {reason}")
        else:
            draft.adjust(f"tools.{tool.name}", list(moved), None, reason)
        rule = f"The arguments must also match: {msgspec.json.encode(moved).decode()}"
        description = f"{tool.description}\n\n{rule}" if tool.description else rule
        tool = replace(tool, description=description, strict=False)
    return replace(tool, parameters=root)


def _flattened(node: Any, root: Node) -> Node | None:
    """One object with the properties of all of a node's branches. None if the node admits no object."""
    if not isinstance(node, dict):
        return {} if node else None
    if "object" not in node.get("type", "object"):
        return None
    flat = without(node, "$ref", *_NOT_AT_ROOT)
    groups = [(node[key], key == "allOf") for key in _COMBINERS if key in node]
    if "$ref" in node:
        groups.append(([follow(root, node["$ref"])], True))
    for members, all_hold in groups:
        branches = [branch for each in members if (branch := _flattened(each, root)) is not None]
        if not branches:
            return None
        forms: dict[str, list[Any]] = {}
        for branch in branches:
            for name, schema in branch.get("properties", {}).items():
                if schema not in forms.setdefault(name, []):
                    forms[name].append(schema)
        merged = {name: found[0] if len(found) == 1 else {"anyOf": found} for name, found in forms.items()}
        own = flat.get("properties", {})
        flat["properties"] = own | without(merged, *own)
        lists = [branch.get("required", []) for branch in branches]
        needed = [name for name in chain(*lists) if all_hold or all(name in each for each in lists)]
        if needed:
            flat["required"] = list(dict.fromkeys([*flat.get("required", ()), *needed]))
    return flat


def _respelled(node: Node, rules: str, changes: list[str]) -> Node:
    """A copy in JSON Schema 2020-12, against which providers check tools. Older drafts are common."""
    node = map_children(node, lambda child: _respelled(child, rules, changes))
    if (ref := node.get("$ref", "")).startswith(tuple(f"#/{key}/" for key in _COMBINERS)):
        raise Unsupported(f"the reference {ref!r} leads into a union at the root, which must be merged")
    if ref:  # It may lead into a tuple, whose keywords are renamed below.
        node["$ref"] = re.sub(_STEP, lambda step: _RENAMED.get(step[0], step[0]), ref)
    for key in [key for key, value in node.items() if value is None and key not in ("default", "const")]:
        del node[key]
        changes.append(f"no `{key}` of null")
    if isinstance(node.get("required"), bool):
        del node["required"]
        changes.append("no `required` on a property itself")
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", {})
        changes.append("`prefixItems` for a tuple")
    changes += [f"a number for `{key}`" for key in _EXCLUSIVE if isinstance(node.get(key), bool)]
    if "array" in type_names(node) and rules != "anthropic" and "items" not in node:
        node["items"] = {}
        changes.append("`items` on every array")
    return with_numeric_bounds(node)
