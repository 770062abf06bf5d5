"""Schemas as people and servers write them: in a provider's wrapper, past checking, or no schema at all."""

import msgspec

from trimtab.core.errors import ToolDerivationError
from trimtab.core.request import JsonSchema
from trimtab.schema.keywords import CONSTRAINTS, is_regex
from trimtab.schema.mending import Reader
from trimtab.schema.tree import SUBSCHEMAS, Node, Unsupported, follow, map_children, standard, without
from trimtab.schema.validator import UNCHECKABLE

_SHAPING = {*SUBSCHEMAS, "$ref", "enum", "const"} - {"$defs", "definitions"}
_CHECKING = {*_SHAPING, *CONSTRAINTS, *UNCHECKABLE, "type", "required", "dependentRequired", "minContains"}
_PROSE = {"title", "description", "default", "example", "examples", "definitions", "xml", "externalDocs"}
_TYPE_WORDS = ("str", "string", "int", "integer", "float", "number", "bool", "boolean", "list", "array")
_WRAPPED = ("response_format", "format", "json_schema", "function", "schema", "parameters", "input_schema")


def handwritten(schema: JsonSchema, *, is_answer: bool) -> tuple[JsonSchema, Reader]:
    """A private copy of a user's schema for an answer or a tool, and its reader."""
    try:
        schema = _answer_schema(schema) if is_answer else raw_schema(schema)
        return schema, Reader(schema, null_is_absent=not is_answer)
    except Unsupported as error:
        raise ToolDerivationError(f"Cannot use this JSON Schema: {error}. Change that part of it.") from error


def raw_schema(schema: JsonSchema) -> JsonSchema:
    """A private copy of a user's schema, as it will read once sent."""
    try:
        return standard(msgspec.json.decode(msgspec.json.encode(schema), type=dict))
    except (TypeError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Unsupported(f"the schema is not a JSON object ({error})") from error


def _answer_schema(schema: JsonSchema) -> JsonSchema:
    """The schema, out of any wrapper. Any dict is a schema that allows everything, so a slip is refused."""
    key = next((key for key in _WRAPPED if isinstance(schema.get(key), dict)), None)
    beside = schema.keys() - {key, "name", "description", "strict", "type"}
    if key and not beside and schema.get("type") in (None, "json_schema", "function"):
        # A name that is a type, as in {"name": "str", "schema": {...}}, belongs to a list of fields.
        if schema.get("name") not in _TYPE_WORDS:
            prose = {"title": schema.get("name"), "description": schema.get("description")}
            return {k: v for k, v in prose.items() if isinstance(v, str)} | _answer_schema(schema[key])
    schema = raw_schema(schema)
    if schema and _CHECKING.isdisjoint(schema):
        raise _no_schema(next(iter(schema)))
    return _refuse_fields(schema)


def _refuse_fields(node: Node) -> Node:
    """Refuses fields that stand where keywords should, as in {"type": "object", "city": "str"}."""
    if _SHAPING.isdisjoint(node) and node.get("type", "object") in ("object", "array"):
        for key, value in without(node, *_CHECKING, *_PROSE).items():
            if not key.startswith(("$", "x-")) and (isinstance(value, dict | list) or value in _TYPE_WORDS):
                raise _no_schema(key)
    return map_children(node, _refuse_fields)


def _no_schema(key: str) -> Unsupported:
    return Unsupported(
        f"{key!r} says nothing of a value's shape, so anything would pass. Fields go under 'properties', "
        'as in {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}'
    )


def checkable(root: JsonSchema) -> JsonSchema:
    """The schema without what cannot be checked here. It allows every value that the original does."""

    def cut(node: Node) -> Node:
        node = without(node, *UNCHECKABLE)
        if isinstance(node.get("pattern"), str) and not is_regex(node["pattern"]):
            del node["pattern"]
        try:
            follow(root, str(node.get("$ref", "#")))
        except Unsupported:
            del node["$ref"]
        patterns = node.get("patternProperties")
        if isinstance(patterns, dict) and not all(map(is_regex, patterns)):
            node = without(node, "patternProperties", "additionalProperties")
        return map_children(node, cut)

    def widen(node: Node) -> Node:
        """Under these keywords, a part that allows more makes the whole allow less."""
        return map_children(without(node, "not", "if", "oneOf", "maxContains"), widen)

    loose = cut(root)
    return root if loose == root else widen(loose)
