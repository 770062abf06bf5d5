"""The ways to write `--schema`: a file, JSON, a class, or a short list of fields."""

import os
import re
from typing import Any

import msgspec

from trimtab.cli import files, output
from trimtab.core.errors import ConfigurationError
from trimtab.core.request import JsonSchema
from trimtab.schema.values import TypeCodec

_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_TYPES |= {name: name for name in _TYPES.values()}
# How other notations, and plain words, begin a type or a list of choices.
_OTHER_NOTATION = re.compile(
    r"""(?ix) ["'(\[{=] | \w+ [(\[<] | (?: (?:one|any) \s+ of | either | enum | choices? ) \s
    | (?: str | string | int | integer | float | number | bool | boolean | list | array ) \s+ \S"""
)
_TYPE_WORD = re.compile(r"(?i)(?:int|integer|float|number|decimal|bool|boolean|list|array)\b|\w*\[")


def read_schema(value: str) -> Any:
    """A JSON Schema, or a type."""
    if _names_class(value):
        from trimtab.cli.agents import load_type

        output.divert_prints()
        return load_type(value)
    if value.lstrip().startswith(("{", "[")):
        schema = _from_json(value, "--schema")
    elif re.fullmatch(r"(?i).*\.(json|ya?ml)|[^\s:]*[/.][^\s:]*", value) or os.path.isfile(value):
        schema = _from_json(files.read_text(value), value)
    else:
        schema = _from_fields(value)
    return TypeCodec(schema).schema


def _names_class(value: str) -> bool:
    """`models:Ticket` could also be a field and its description, so that needs a models.py here."""
    where, _, name = value.rpartition(":")
    is_dotted = "." in where and all(part.isidentifier() for part in where.split("."))
    is_here = os.path.isfile(f"{where}.py") and name.lower() not in _TYPES
    is_file = where.endswith(".py") and ": " not in where
    return name.isidentifier() and (is_file or is_dotted or is_here)


def _from_json(text: str, source: str) -> JsonSchema:
    import json  # Its errors have line numbers.

    try:
        json.loads(text)
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.ValidationError:
        raise ConfigurationError(f"{source} is JSON but not a JSON Schema, which is an object.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(
            f"{source} is not valid JSON: {error}. JSON needs straight double quotes, "
            "and allows no comments or trailing commas."
        ) from None


def _from_fields(text: str) -> JsonSchema:
    """`name [type][: description]`, between commas or on separate lines."""
    properties: dict[str, JsonSchema] = {}
    on_lines, described = "\n" in text.strip(), False
    for field in filter(str.strip, text.split("\n" if on_lines else ",")):
        name, kind, description = _parts(field)
        shape = _shape(kind or "str")
        # With no type before the colon, a description that speaks of one would give text instead.
        hides_type = not kind and ("|" in description or _TYPE_WORD.match(description))
        if shape is None or hides_type or not re.fullmatch(r"[\w-]+", name) or name in properties:
            raise ConfigurationError(
                f"Cannot read the field {field.strip()!r} of --schema. Write a name of its own, then str, "
                "int, float, bool, a list such as str[] or choices such as yes|no, then any description "
                "after a colon, as in 'mood good|bad: the tone'. If a description has a comma, put each "
                "field on its own line."
            )
        if described and not (on_lines or kind or description):
            raise ConfigurationError(
                f"In --schema, {name!r} could be a field, or the rest of the description before it. For a "
                f"field, write '{name} str'. Otherwise drop the comma, or put each field on its own line."
            )
        properties[name] = shape | ({"description": description} if description else {})
        described = bool(description)
    if not properties:
        raise ConfigurationError("--schema is empty. Give a file, JSON, or fields such as 'name, age int'.")
    required = list(properties)
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _parts(field: str) -> tuple[str, str, str]:
    """A field's name, type and description. The type may follow a colon too, as in `age: int`."""
    head, _, description = (part.strip() for part in field.partition(":"))
    name, _, kind = (part.strip() for part in head.partition(" "))
    first, _, rest = (part.strip() for part in description.partition(":"))
    if not kind and not re.search(r"[^|\s]\s+[^|\s]", first) and _shape(first):
        return name, first, rest
    return name, kind, description


def _shape(kind: str) -> JsonSchema | None:
    if kind.endswith("[]"):
        items = _shape(kind[:-2]) if not kind.endswith("[][]") else None
        return items and {"type": "array", "items": items}
    if "|" in kind:
        choices = [choice.strip() for choice in kind.split("|")]
        is_union = all(choice.lower().removesuffix("[]") in (*_TYPES, "null", "none") for choice in choices)
        if is_union or not all(choices) or _OTHER_NOTATION.match(kind):
            return None
        return {"type": "string", "enum": choices}
    return {"type": _TYPES[kind.lower()]} if kind.lower() in _TYPES else None
