"""A schema in the form that a provider enforces, and a reply back in the original's terms.

A projection may drop a constraint, which the local check still enforces, but never takes away a value that
the schema describes. Where it would have to, as by closing a free-form object, there is no projection.
"""

from functools import cached_property
from typing import Any

import msgspec
from msgspec import Struct

from trimtab.core.quirks import SchemaSubset
from trimtab.core.request import JsonSchema
from trimtab.schema.jsontext import JSON_TYPES, InvalidValue, dump, parse
from trimtab.schema.tree import (
    Hook,
    Node,
    Unsupported,
    follow,
    map_children,
    published,
    without,
)

ANSWER = "answer"
_wrapper = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Unprojectable(Struct, frozen=True):
    reason: str


class Projection(Struct, frozen=True, dict=True):
    schema: JsonSchema
    stripped: list[str] = []
    """The constraints that only the local check now enforces, each as `path: keyword`."""
    changed_shape: bool = False
    """Whether null now stands for some property's absence, so that a reply needs `restore`."""
    optional: int = 0
    """This counts optional properties. Anthropic limits them, and unions, over a whole request."""
    unions: int = 0
    _tree: Node = {}

    def restore(self, json_text: str) -> str:
        """Take out each null that stands for absence. Broken JSON is left for the decoder to report."""
        if not self.changed_shape or "null" not in json_text:
            return json_text
        try:
            value = parse(json_text)
            restored = self._restore(value, self._tree)
        except (InvalidValue, Unsupported, RecursionError):
            return json_text
        return json_text if restored == value else dump(restored)

    def _restore(self, value: Any, node: Node) -> Any:
        if not isinstance(value, dict | list):
            return value
        if "$ref" in node:
            return self._restore(value, follow(self._tree, node["$ref"]))
        if "anyOf" in node:
            kind = JSON_TYPES[type(value)]
            members = [member for member in node["anyOf"] if member.get("type", kind) == kind]
            if len(members) > 1:
                members = [member for member in members if self._fits(member, value)]
            return self._restore(value, members[0]) if members else value
        if isinstance(value, list):
            return [self._restore(item, node.get("items", {})) for item in value]
        properties, absent = node.get("properties", {}), node.get(Hook.ADDED_NULL, ())
        return {
            key: self._restore(item, properties.get(key, {}))
            for key, item in value.items()
            if item is not None or key not in absent
        }

    @cached_property
    def _checks(self) -> dict[int, Any]:
        return {}

    def _fits(self, member: Node, value: Any) -> bool:
        from trimtab.schema.validator import compile_schema, passes

        if id(member) not in self._checks:
            self._checks[id(member)] = compile_schema(member, root=self._tree)
        return passes(self._checks[id(member)], value)


def project(schema: JsonSchema, subset: SchemaSubset) -> Projection | Unprojectable:
    """`schema` has an object at its root; see `wrap`. It is not altered."""
    if subset == "any":
        return Projection(schema)
    # Every call imports this module, and most have no schema.
    from trimtab.schema.rewrite import Rewriter
    from trimtab.schema.subsets import SUBSETS

    rewriter = Rewriter(schema, SUBSETS[subset])
    try:
        tree = rewriter.run()
    except Unsupported as error:
        return Unprojectable(str(error))
    except (TypeError, AttributeError, RecursionError):
        return Unprojectable("the schema is malformed, or nested too deeply")
    counts = rewriter.counts
    stripped = list(dict.fromkeys(rewriter.stripped))
    return Projection(
        published(tree), stripped, counts["nulls"] > 0, counts["optional properties"], counts["unions"], tree
    )


def needs_wrapper(schema: JsonSchema) -> bool:
    """Providers need a plain object at the root of an output schema."""
    return schema.get("type") != "object" or "anyOf" in schema or "oneOf" in schema


def wrap(schema: JsonSchema) -> JsonSchema:
    """The schema of `{"answer": <a value of schema>}`."""
    top = ("$schema", "$id", "$defs", "definitions")

    def moved(node: Node) -> Node:
        node = map_children(node, moved)
        ref = node.get("$ref")
        if (
            isinstance(ref, str)
            and ref.startswith("#")
            and not ref.startswith(("#/$defs/", "#/definitions/"))
        ):
            node["$ref"] = f"#/properties/{ANSWER}{ref[1:]}"
        return node

    inner = moved(schema)
    return {
        "type": "object",
        "properties": {ANSWER: without(inner, *top)},
        "required": [ANSWER],
        "additionalProperties": False,
        **{key: inner[key] for key in top if key in inner},
    }


def unwrap(json_text: str) -> str:
    """The answer's own text, character for character. Anything but exactly the wrapper is kept as sent."""
    try:
        members = _wrapper.decode(json_text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return json_text
    return bytes(members[ANSWER]).decode() if members.keys() == {ANSWER} else json_text
