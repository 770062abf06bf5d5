"""Types that Pydantic defines. This module is imported only once a user's annotation holds one.

Pydantic gives the schema, and it alone checks and builds the value, as `model_validate_json` would.
"""

import re
from decimal import Decimal
from typing import Annotated, Any

from msgspec import NODEFAULT, Meta
from pydantic import Field, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from trimtab.schema.constraints import NUMERIC, as_json, decimal_node, is_pydantic_field, key_node, read_notes
from trimtab.schema.jsontext import InvalidValue, clip, complaining, dump, exact
from trimtab.schema.scopes import Resolved
from trimtab.schema.tree import Hook, Node, Outline, Unsupported, follow, item_schemas, map_children, without
from trimtab.schema.validator import Check

_DECIMAL = "x-decimal"
_CLASSES = "x-classes"
_MIXED = "x-mixed"
_KEYS = "x-keys"
_LONG_NUMBER = re.compile(r"[\d.]{17}")


class _Generator(GenerateJsonSchema):
    """Marks what Pydantic's schema alone does not tell."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}

    def generate(self, schema: Any, mode: Any = "validation") -> Node:
        self._classes: list[str] = []
        return {**super().generate(schema, mode), _CLASSES: self._classes}

    def generate_inner(self, schema: Any) -> Node:
        if isinstance(schema.get("cls"), type):
            self._classes.append(schema["cls"].__name__)
        return super().generate_inner(schema)

    def field_title_should_be_set(self, schema: Any) -> bool:
        """A title made from a field's name says nothing new. One that the user wrote is kept."""
        return False

    def decimal_schema(self, schema: Any) -> Node:
        limits = {name: float(schema[name]) for name in NUMERIC if schema.get(name) is not None}
        return {"type": "number", _DECIMAL: limits}

    def tuple_schema(self, schema: Any) -> Node:
        node = super().tuple_schema(schema)
        items = node.get("prefixItems", [])
        if any(item != items[0] for item in items):
            return {**node, _MIXED: True}
        return {**without(node, "prefixItems"), "items": items[0]} if items else node

    def dict_schema(self, schema: Any) -> Node:
        keys = self.resolve_ref_schema(self.generate_inner(schema.get("keys_schema", {"type": "any"})))
        node = super().dict_schema(schema)
        return node if keys.get("type", "string") == "string" else {**node, _KEYS: keys}


def annotated(annotation: Resolved, limits: dict[str, Any]) -> Any:
    """The type with its metadata in Pydantic's terms, and with `limits` from a union around it."""
    metadata = []
    for item in read_notes(annotation.notes).metadata:
        if isinstance(item, Meta):
            limits = read_notes((item,)).limits | limits
        elif not is_pydantic_field(item):
            metadata.append(item)
        elif item.discriminator is not None:  # The rest of a Field is about the member, not its type.
            metadata.append(Field(discriminator=item.discriminator))
    if limits := without(limits, "tz"):
        metadata.insert(0, Field(**limits))
    return Annotated[annotation.type, *metadata] if metadata else annotation.type


def pydantic_node(kind: Any, outline: Outline) -> Node:
    """Pydantic's schema for a type, in the form that `shapes` gives others, with Pydantic as its decoder."""
    known = set(outline.defs)
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(kind)
        schema = adapter.json_schema(schema_generator=_Generator)
    except Exception as error:
        raise Unsupported(f"Pydantic cannot describe it ({str(error).partition(chr(10))[0]})") from error
    classes = schema.pop(_CLASSES)

    def tidy(node: Node) -> Node:
        node = map_children(without(node, "discriminator"), tidy)
        if node.get("title") in classes:
            node[Hook.CLASS_NAME] = node.pop("title")
        if "format" in node:
            node[Hook.TYPED_FORMAT] = node["format"]
        outline.unions.append(node.get("anyOf", []))
        if "oneOf" in node:
            node["anyOf"] = node.pop("oneOf")
        if "const" in node:
            node["enum"] = [node.pop("const")]
        if "properties" in node:
            node.setdefault("additionalProperties", False)
        if node.pop(_MIXED, False):
            outline.require_answer("it holds a tuple that mixes types by position; use a nested model")
        if keys := node.pop(_KEYS, None):
            outline.require_answer("it holds a dict whose keys are not strings")
            node["propertyNames"] = key_node(tidy(keys))
        if as_json(node.get("default")) is NODEFAULT:
            del node["default"]
        return without(node, "type", _DECIMAL) | decimal_node(node[_DECIMAL]) if _DECIMAL in node else node

    node = tidy(outline.inline(schema))
    outline.defs |= {name: tidy(each) for name, each in outline.defs.items() if name not in known}
    return node | {Hook.DECODE: decoder(adapter, node | {"$defs": outline.defs})}


def decoder(kind: Any, schema: Node) -> Check:
    """Gives a parsed value to Pydantic, and words its complaints for the model."""
    adapter = kind if isinstance(kind, TypeAdapter) else TypeAdapter(kind)

    @complaining  # Pydantic lets a validator's ToolError through.
    def decode(value: Any) -> Any:
        if _LONG_NUMBER.search(text := dump(value)):
            text = dump(_with_digits(value, [schema], schema))
        try:
            return adapter.validate_json(text)
        except ValidationError as error:
            faults = [InvalidValue(clip(each["msg"], 500), each["loc"]) for each in error.errors()[:20]]
            whole = faults[0] if len(faults) == 1 else InvalidValue(clip("; ".join(map(str, faults)), 2000))
            raise whole from error

    return decode


def _with_digits(value: Any, nodes: list[Any], root: Node) -> Any:
    """Pydantic reads a JSON number through a float. A Decimal that would lose digits so becomes a string."""
    seen: list[Node] = []
    for node in nodes:  # The list grows meanwhile, to all the schemas that may describe the value.
        if isinstance(node, dict) and all(node is not each for each in seen):
            seen.append(node)
            nodes += [follow(root, node["$ref"])] if "$ref" in node else node.get("anyOf", [])
    if type(value) is dict:
        parts = [(node.get("properties", {}), node.get("additionalProperties")) for node in seen]
        return {
            key: _with_digits(v, [own.get(key, rest) for own, rest in parts], root)
            for key, v in value.items()
        }
    if type(value) is list:
        parts = [(dict(enumerate(first)), rest) for first, rest in map(item_schemas, seen)]
        return [_with_digits(v, [own.get(n, rest) for own, rest in parts], root) for n, v in enumerate(value)]
    builders = {node.get(Hook.BUILD) for node in seen if node.get("type") == "number"}
    is_cut = type(value) is Decimal and builders == {Decimal} and exact(float(value)) != value
    return str(value) if is_cut else value
