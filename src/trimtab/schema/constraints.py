"""What `Annotated` metadata asks for. msgspec, Pydantic and annotated-types name constraints alike."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Any

from msgspec import NODEFAULT, Meta, Struct, to_builtins

from trimtab.schema.jsontext import MAX_DEPTH, InvalidValue, complaining, dump, parse, plain, read_number
from trimtab.schema.keywords import DECIMAL_TEXT, NUMBERS, phrase
from trimtab.schema.tree import Hook, Node, Unsupported
from trimtab.schema.validator import compile_schema

_COMPARISONS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
NUMERIC = {**_COMPARISONS, "multiple_of": "multipleOf"}
_KEYWORDS = {
    "integer": NUMERIC,
    "number": NUMERIC,
    "string": {"min_length": "minLength", "max_length": "maxLength", "pattern": "pattern"},
    "array": {"min_length": "minItems", "max_length": "maxItems"},
    "object": {"min_length": "minProperties", "max_length": "maxProperties"},
}
_KEY_PATTERNS = {
    "integer": r"^-?(0|[1-9][0-9]*)$",
    "number": r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?$",
    "boolean": "^(true|false)$",
    "null": "^null$",
}


class Notes(Struct):
    limits: dict[str, Any] = {}
    keywords: Node = {}
    """The title, description, examples and extra schema."""
    predicates: list[Callable[[Any], object]] = []
    needs_pydantic: bool = False
    metadata: list[Any] = []
    """All of it, in order, with each group spelled out."""


def _package_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def is_pydantic_field(value: Any) -> bool:
    return hasattr(value, "is_required") and any(
        (base.__module__, base.__name__) == ("pydantic.fields", "FieldInfo") for base in type(value).__mro__
    )


def read_notes(metadata: tuple[Any, ...]) -> Notes:
    """Later metadata wins. What belongs to other libraries is ignored, as `Annotated` intends."""
    notes = Notes(metadata=list(_flatten(metadata)) if metadata else [])
    for item in notes.metadata:
        if isinstance(text := getattr(item, "documentation", item), str):
            notes.keywords["description"] = text
        elif isinstance(item, Meta) or is_pydantic_field(item):
            extra = item.extra_json_schema if isinstance(item, Meta) else item.json_schema_extra
            found = {"title": item.title, "description": item.description}
            with suppress(TypeError):  # As JSON, in which a date or a Decimal is a string.
                found["examples"] = as_json(to_builtins(item.examples))
            notes.keywords |= {key: value for key, value in found.items() if value not in (None, NODEFAULT)}
            notes.keywords |= extra if isinstance(extra, dict) else {}
            notes.needs_pydantic |= getattr(item, "discriminator", None) is not None
        elif _package_of(item) == "pydantic" or hasattr(item, "__get_pydantic_core_schema__"):
            notes.needs_pydantic = True
        elif _package_of(item) == "annotated_types" and hasattr(item, "func"):
            notes.predicates.append(item.func)
        if _package_of(item) in ("msgspec", "annotated_types"):
            for name in (*NUMERIC, "min_length", "max_length", "pattern"):
                if (limit := getattr(item, name, None)) is not None:
                    notes.limits[name] = limit
            if isinstance(item, Meta) and item.tz is not None:
                notes.limits["tz"] = item.tz
            elif type(item).__name__ == "Timezone":
                notes.limits["tz"] = item.tz is not None
    return notes


def _flatten(metadata: Any) -> Iterator[Any]:
    for item in metadata:
        if is_pydantic_field(item):
            yield item
            yield from _flatten(item.metadata)
        elif _package_of(item) == "annotated_types" and hasattr(item, "__iter__"):
            yield from _flatten(item)
        else:
            yield item


def limited(node: Node, limits: dict[str, Any]) -> Node:
    """State each limit in the schema. One that JSON Schema has no word for is checked on the built value."""
    for name, limit in limits.items():
        keyword = _KEYWORDS.get(node.get("type", ""), {}).get(name)
        if keyword in NUMERIC.values():
            if type(limit) not in NUMBERS:
                raise Unsupported(f"the constraint {name}={limit!r} is not a number")
            if math.isfinite(limit):
                node = {**node, keyword: float(limit) if isinstance(limit, Decimal) else limit}
        elif keyword:
            node = {**node, keyword: limit}
        elif name in _COMPARISONS and "format" in node:
            node = requiring(node, partial(_compares, name, limit), phrase(_COMPARISONS[name], limit))
        elif name == "tz":
            demand = "have a UTC offset" if limit else "have no UTC offset"
            node = requiring(node, _has_zone if limit else lambda value: not _has_zone(value), demand)
        else:
            raise Unsupported(f"the constraint {name}={limit!r} does not apply to it")
    return node


def _compares(name: str, limit: Any, value: Any) -> object:
    if hasattr(limit, "tzinfo") and _has_zone(value) != _has_zone(limit):
        raise InvalidValue(f"must have {'a' if _has_zone(limit) else 'no'} UTC offset")
    return getattr(operator, name)(value, limit)


def _has_zone(value: Any) -> bool:
    return value.tzinfo is not None


def requiring(node: Node, test: Callable[[Any], object], demand: str | None) -> Node:
    """The node, with a test of the value that it builds."""
    hook = Hook.DECODE if Hook.DECODE in node else Hook.BUILD
    build = node.get(hook, None if node else plain)

    def checked(value: Any) -> Any:
        value = build(value) if build else value
        if not test(value):
            raise InvalidValue(f"must {demand}")
        return value

    return {**node, hook: complaining(checked)}


def decimal_node(limits: dict[str, Any]) -> Node:
    """A number or a numeric string, since models write amounts both ways. Neither passes through a float."""
    number = limited({"type": "number", Hook.BUILD: Decimal}, limits)
    read = compile_schema(number)
    text: Node = {**DECIMAL_TEXT, Hook.BUILD: lambda value: read(read_number(value))}
    return {"anyOf": [number, text]}


def key_node(node: Node) -> Node:
    """The schema of a dict's keys, which JSON writes as strings whatever their type."""
    if not node or node.get("type") == "string":
        return node or {"type": "string"}
    if node.keys() == {"anyOf"}:
        return {"anyOf": [key_node(member) for member in node["anyOf"]]}
    text: Node
    if "enum" in node:
        spelled = {each if isinstance(each, str) else dump(each): each for each in node["enum"]}
        text = {"enum": list(spelled)}
    elif node.get("type") in _KEY_PATTERNS:
        spelled, text = {}, {"pattern": _KEY_PATTERNS[node["type"]]}
    else:
        raise Unsupported("it holds a dict whose keys are not strings, numbers or choices")
    read = compile_schema(node)
    return {"type": "string", **text, Hook.BUILD: lambda key: read(spelled[key] if spelled else parse(key))}


def as_json(value: Any, depth: int = 0) -> Any:
    """A default or an enum's value as JSON, or NODEFAULT if it is not JSON as it stands."""
    if isinstance(value, Enum):
        return as_json(value.value, depth)
    if type(value) in (str, int, bool, type(None)) or (type(value) is float and math.isfinite(value)):
        return value
    is_object = type(value) is dict and all(type(key) is str for key in value)
    if depth == MAX_DEPTH or not (is_object or type(value) in (list, tuple)):
        return NODEFAULT
    items = []
    for item in value.values() if is_object else value:
        items.append(as_json(item, depth + 1))
        if items[-1] is NODEFAULT:
            return NODEFAULT
    return dict(zip(value, items, strict=True)) if is_object else items
