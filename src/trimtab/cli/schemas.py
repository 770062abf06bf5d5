"""The three ways to write `--schema`: a file, JSON, or a short list of fields."""

import os
import re

import msgspec

from trimtab.cli import files
from trimtab.core.errors import ConfigurationError
from trimtab.core.request import JsonSchema
from trimtab.schema.values import SchemaValidator

_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_TYPES |= {name: name for name in _TYPES.values()}
_SHAPING = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


def read_schema(value: str) -> JsonSchema:
    if value.lstrip().startswith(("{", "[")):
        schema = _from_json(value, "--schema")
    elif re.fullmatch(r"(?i).*\.(json|ya?ml)|[^\s:]*[/.][^\s:]*", value) or os.path.isfile(value):
        schema = _from_json(files.read_text(value), value)
    else:
        schema = _from_fields(value)
    return SchemaValidator(schema).schema


def _from_json(text: str, source: str) -> JsonSchema:
    import json  # Its errors have line numbers.

    try:
        json.loads(text)
        schema = msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(
            f"{source} is not valid JSON: {error}. JSON needs straight double quotes, "
            "and allows no comments or trailing commas."
        ) from None
    # Any object is a schema that allows everything, so an example given by mistake would check nothing.
    if not isinstance(schema, dict) or not _SHAPING & schema.keys():
        raise ConfigurationError(
            f'{source} is JSON but not a JSON Schema: it has no "type" or "properties" at its top. '
            """Give the schema, as in {"type": "object", "properties": {"age": {"type": "integer"}}}."""
        )
    return schema


def _from_fields(text: str) -> JsonSchema:
    """`name [type][: description]`, between commas or on separate lines."""
    properties: dict[str, JsonSchema] = {}
    for field in filter(str.strip, text.split("\n" if "\n" in text.strip() else ",")):
        head, _, description = (part.strip() for part in field.partition(":"))
        name, _, kind = (part.strip() for part in head.partition(" "))
        if not kind and (description in _TYPES or "|" in description):
            kind, description = description, ""
        shape = _shape(kind or "str")
        if shape is None or not re.fullmatch(r"[\w-]+", name) or name in properties:
            raise ConfigurationError(
                f"Cannot read the field {field.strip()!r} of --schema. Write a name of its own, then str, "
                "int, float, bool, a list such as str[] or choices such as yes|no, then any description "
                "after a colon. If a description has a comma, put each field on its own line."
            )
        properties[name] = shape | ({"description": description} if description else {})
    if not properties:
        raise ConfigurationError("--schema is empty. Give a file, JSON, or fields such as 'name, age int'.")
    required = list(properties)
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _shape(kind: str) -> JsonSchema | None:
    if kind.endswith("[]"):
        items = _shape(kind[:-2]) if not kind.endswith("[][]") else None
        return items and {"type": "array", "items": items}
    if "|" in kind:
        choices = [choice.strip() for choice in kind.split("|")]
        return {"type": "string", "enum": choices} if all(choices) else None
    return {"type": _TYPES[kind]} if kind in _TYPES else None
