"""A schema in the form that a provider enforces, and a reply back in the original's terms.

A projection may drop a constraint, which the local check still enforces, but never takes away a value that
the schema describes. Where it would have to, as by closing a free-form object, there is no projection.
"""

import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

import msgspec
from msgspec import Struct

from trimtab.core.quirks import SchemaSubset
from trimtab.core.request import JsonSchema
from trimtab.schema.jsontext import JSON_TYPES, InvalidValue, clip, dump, parse
from trimtab.schema.keywords import CONSTRAINTS, DECIMAL_TEXT, FORMATS, NUMBERS, applies_to, is_regex, phrase
from trimtab.schema.tree import (
    MAX_NODES,
    PROSE,
    TOO_LARGE,
    Hook,
    Node,
    Unsupported,
    any_of,
    choices,
    follow,
    is_tag,
    item_schemas,
    map_children,
    only,
    published,
    required_names,
    standard,
    type_names,
    with_numeric_bounds,
    without,
)
from trimtab.schema.validator import fitting

_COMMON_FORMATS = frozenset("date-time time date duration email hostname ipv4 ipv6 uuid".split())


class _Subset(Struct, frozen=True, kw_only=True):
    """The part of JSON Schema that a provider enforces."""

    keeps: frozenset[str] = frozenset()
    """The constraints that it takes, beside `enum`."""
    formats: frozenset[str] = frozenset()
    closed: bool = True
    """Every value needs a type, and every object a fixed list of keys."""
    all_required: bool = False
    recursion: Literal["any", "optional", "none"] = "none"
    """Whether a schema may contain itself; `optional` is only by way of a property that may be left out."""
    enum_types: frozenset[str] = frozenset({"string", "integer", "number", "boolean"})
    limits: dict[str, int] = {}
    """The most that it takes of each thing that projection counts."""


_SUBSETS = {
    "openai": _Subset(
        keeps=CONSTRAINTS - {"uniqueItems", "minProperties", "maxProperties"},
        formats=_COMMON_FORMATS,
        all_required=True,
        recursion="any",
        limits={"levels of nesting": 10, "properties": 5000, "enum values": 1000},
    ),
    # Anthropic states 16 unions, but has refused a schema with exactly 16 as too complex.
    "anthropic": _Subset(formats=_COMMON_FORMATS | {"uri"}, limits={"optional properties": 24, "unions": 15}),
    "gemini": _Subset(
        keeps=frozenset({"minimum", "maximum", "minItems", "maxItems"}),
        formats=frozenset({"date-time", "date", "time"}),
        closed=False,
        recursion="optional",
        enum_types=frozenset({"string", "integer", "number"}),
    ),
    "strict_all_required": _Subset(all_required=True),
}


_NEVER_SENT = {
    *("not", "if", "allOf", "anyOf", "oneOf", "contains", "propertyNames", "patternProperties"),
    *("dependentRequired", "dependentSchemas", "dependencies"),
}
_WRAPPER = msgspec.json.Decoder(dict[str, msgspec.Raw])
_LOOKAROUND = r"\(\?<?[=!]|\\[1-9]"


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
    def _fits(self) -> Callable[[Any, Any], bool]:
        return fitting(self._tree)


def project(schema: JsonSchema, subset: SchemaSubset) -> Projection | str:
    """The projection, or the reason that there is none. `schema` has an object at its root; see `wrap`."""
    try:
        return Projection(schema) if subset == "any" else _Rewriter(schema, _SUBSETS[subset]).run()
    except Unsupported as error:
        return str(error)
    except (TypeError, AttributeError, RecursionError):
        return "the schema is malformed, or nested too deeply"


def wrap(schema: JsonSchema) -> JsonSchema:
    """Providers need a plain object at the root, so any other schema is put under the key `answer`."""
    if schema.get("type") == "object" and "anyOf" not in schema and "oneOf" not in schema:
        return schema
    top = ("$schema", "$id", "$defs", "definitions")

    def moved(node: Node) -> Node:
        node = map_children(node, moved)
        if isinstance(ref := node.get("$ref"), str) and re.match(r"#(?!/\$defs/|/definitions/)", ref):
            node["$ref"] = f"#/properties/answer{ref[1:]}"
        return node

    inner = moved(schema)
    return {
        "type": "object",
        "properties": {"answer": without(inner, *top)},
        "required": ["answer"],
        "additionalProperties": False,
        **only(inner, *top),
    }


def unwrap(json_text: str) -> str:
    """The answer's own text, character for character. Anything but exactly the wrapper is kept as sent."""
    try:
        members = _WRAPPER.decode(json_text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return json_text
    return bytes(members["answer"]).decode() if members.keys() == {"answer"} else json_text


class _Place(Struct, frozen=True):
    """Where in the schema the rewriter is."""

    path: str = ""
    depth: int = 0
    refs: dict[str, int] = {}
    """The references being written out, each with the value of `optionals` when it was entered."""
    optionals: int = 0
    """How many optional properties lie on the way here."""

    def inside(self, step: str, *, optional: bool = False) -> "_Place":
        path = (self.path + step).removeprefix(".")
        return _Place(path, self.depth + 1, self.refs, self.optionals + optional)

    def __str__(self) -> str:
        return self.path or "the root"


class _Rewriter:
    def __init__(self, root: JsonSchema, subset: _Subset) -> None:
        self.root = standard(root)
        self.fits = fitting(self.root)
        self.subset = subset
        self.stripped: list[str] = []
        self.counts: Counter[str] = Counter()
        self.recursive: list[str] = []
        """The references that contain themselves, which go in `$defs` as d0, d1 and so on."""

    def run(self) -> Projection:
        tree = self.node(self.root, _Place(refs={"#": 0}))
        if self.recursive:  # Again, now that the parts which need not be written out in place are known.
            self.counts.clear()
            tree = self.node(self.root, _Place(refs={"#": 0}))
        if tree.get("type") != "object":
            raise Unsupported("the root is not an object")
        for index, ref in enumerate(self.recursive):  # The list may grow meanwhile.
            place = _Place(ref, refs=dict.fromkeys(self.recursive, -1))
            defs = tree.setdefault("$defs", {})
            defs[f"d{index}"] = self.node(follow(self.root, ref), place, in_union=True)
        counts = self.counts
        for what, limit in self.subset.limits.items():
            if counts[what] > limit:
                raise Unsupported(f"it has {counts[what]} {what}, and the provider takes {limit}")
        stripped, optional = list(dict.fromkeys(self.stripped)), counts["optional properties"]
        return Projection(published(tree), stripped, counts["nulls"] > 0, optional, counts["unions"], tree)

    def node(self, node: Any, place: _Place, *, in_union: bool = False) -> Node:
        self.counts["nodes"] += 1
        if self.counts["nodes"] > MAX_NODES:
            raise Unsupported(TOO_LARGE)
        if node is False:
            raise Unsupported(f"{place} allows no value")
        node = {} if node is True else node
        if "$ref" in node:
            return self.reference(node, place, in_union)
        if "allOf" in node and "properties" not in node and len(node["allOf"]) == 1:
            return self.node(node["allOf"][0] | without(node, "allOf"), place, in_union=in_union)
        members = _alternatives(node)
        if members and DECIMAL_TEXT in members and "pattern" not in self.subset.keeps:
            # Without its pattern, a decimal's string form would let in any text. The number form is enough.
            if any("number" in type_names(member) for member in members):
                members = [member for member in members if member != DECIMAL_TEXT]
        if members and len(members) == 1 and isinstance(members[0], dict):
            return self.node(members[0] | only(node, *PROSE), place, in_union=in_union)
        if members is None:
            result, words = self.single(node, place, in_union)
            return result | _prose(node, words)
        members = any_of([self.node(member, place, in_union=True) for member in members])
        self.counts["unions"] += not in_union
        if "oneOf" in node:
            self.stripped.append(f"{place}: oneOf")
        return {"anyOf": members} | _prose(node, [])

    def reference(self, node: Node, place: _Place, in_union: bool) -> Node:
        ref = node["$ref"]
        recursion = self.subset.recursion
        is_defined = recursion == "any" and place.depth and ref in self.recursive
        if ref not in place.refs and not is_defined:  # Its target is written out in place.
            target = follow(self.root, ref)
            inner = msgspec.structs.replace(place, refs={**place.refs, ref: place.optionals})
            return self.node(_joined(target, without(node, "$ref")), inner, in_union=in_union)
        if recursion == "none" or (recursion == "optional" and place.optionals == place.refs[ref]):
            raise Unsupported(f"{place} contains itself")
        if ref not in self.recursive:
            self.recursive.append(ref)
        result = {"$ref": f"#/$defs/d{self.recursive.index(ref)}"}
        # Providers take nothing beside a reference.
        return {"anyOf": [result], "description": node["description"]} if "description" in node else result

    def single(self, node: Node, place: _Place, in_union: bool) -> tuple[Node, list[str]]:
        """A node of one JSON type, and sentences for the constraints that it lost."""
        kind = next(iter(_by_type(node)), None)
        if "allOf" in node and (self.subset.closed or kind is None):
            raise Unsupported(f"{place} combines schemas with allOf")
        if kind is None and self.subset.closed:
            raise Unsupported(f"{place} may be any JSON value")
        result: Node = {"type": kind} if kind else {}
        lost: dict[str, str | None] = {}
        enum = {"enum": choices(node)} if choices(node) and kind != "null" else {}
        for keyword, argument in (without(with_numeric_bounds(node), "const", "enum") | enum).items():
            if keyword in _NEVER_SENT:
                lost[keyword] = (
                    f"have keys that match {dump(argument)}" if keyword == "propertyNames" else None
                )
            elif applies_to(keyword, kind) and (demand := phrase(keyword, argument)):
                if self.takes(keyword, argument, kind):
                    result[keyword] = argument
                else:
                    lost[keyword] = demand
        if kind == "array" and self.subset.closed and (first := item_schemas(node)[0]):
            lost["prefixItems"] = f"hold, in this order: {', '.join(map(_named, first))}"
        self.stripped += [f"{place}: {keyword}" for keyword in lost]
        words = [f"Must {demand}." for demand in lost.values() if demand]
        if isinstance(name := node.get("format"), str) and name not in FORMATS:
            words.append(f"Format: {name}.")
        self.counts["enum values"] += len(result.get("enum", ()))
        if kind in ("object", "array"):
            self.counts["levels of nesting"] = max(self.counts["levels of nesting"], place.depth + 1)
            result |= self.object(node, place, in_union) if kind == "object" else self.array(node, place)
        return result, words

    def takes(self, keyword: str, argument: Any, kind: str | None) -> bool:
        if keyword == "enum":
            return kind in self.subset.enum_types
        if keyword == "format":
            return argument in self.subset.formats
        if keyword not in self.subset.keeps:
            return False
        if keyword == "pattern":
            return is_regex(argument) and not re.search(_LOOKAROUND, argument)
        return type(argument) in NUMBERS

    def array(self, node: Node, place: _Place) -> Node:
        first, rest = item_schemas(node)
        if first and self.subset.closed:
            # No position can have a type of its own, so each may have any of them.
            has_rest = rest is not False and node.get("maxItems") != len(first)
            return {"items": self.node({"anyOf": [*first, *[rest] * has_rest]}, place.inside("[]"))}
        result: Node = {}
        if first:
            result["prefixItems"] = [self.node(item, place.inside("[]")) for item in first]
        if not first or isinstance(rest, dict):
            result["items"] = self.node(rest, place.inside("[]"))
        return result

    def object(self, node: Node, place: _Place, in_union: bool) -> Node:
        listed = node.get("properties", {})
        required = list(required_names(node))
        extra = node.get("additionalProperties")
        # Listing properties and saying nothing of others is how most people write a closed object.
        is_open = extra is not False and (
            extra is not None or "properties" not in node or (place.depth and not listed)
        )
        members = [member for key in ("anyOf", "oneOf") for member in node.get(key, ())]
        names = {*required, *(name for member in members for name in member.get("properties", ()))}
        if self.subset.closed and (is_open or "patternProperties" in node or not names <= listed.keys()):
            raise Unsupported(f"{place} is an object with free-form keys")
        properties, added_null = {}, set()
        for name, child in listed.items():
            if name not in required and in_union and is_tag(child):
                required.append(name)  # Without its tag, a member could be taken for another.
            optional = name not in required
            projected = self.node(child, place.inside(f".{name}", optional=optional))
            if optional and self.subset.all_required and not self.fits(child, None):
                added_null.add(name)
                nullable = any_of([without(projected, *PROSE), {"type": "null"}])
                projected = {"anyOf": nullable, **only(projected, *PROSE)}
            properties[name] = projected
            self.counts["optional properties"] += optional and not self.subset.all_required
        self.counts.update(properties=len(properties), nulls=len(added_null))
        result: Node = {"properties": properties} if "properties" in node or self.subset.closed else {}
        if required or self.subset.all_required:
            result["required"] = list(properties) if self.subset.all_required else required
        if self.subset.closed or (extra is False and "patternProperties" not in node):
            result["additionalProperties"] = False
        elif isinstance(extra, dict) and extra and "patternProperties" not in node:
            result["additionalProperties"] = self.node(extra, place.inside(".*", optional=True))
        return {**result, Hook.ADDED_NULL: added_null}


def _joined(target: Any, own: Node) -> Any:
    """A reference's target, with the keywords that stood beside the reference."""
    if not isinstance(target, dict):
        return target
    # One list of properties must not replace the other, since a closed object would then forbid those.
    return own | {"allOf": [target]} if "properties" in target and "properties" in own else target | own


def _prose(node: Node, lost: list[str]) -> Node:
    """A node's title and description. What the provider will not enforce, the model should still be told."""
    words = [node.get("description"), *lost]
    if examples := node.get("examples", [node["example"]] if "example" in node else None):
        words.append(f"Examples: {dump(examples)}.")
    if node.get("default") is not None:
        words.append(f"Defaults to {clip(dump(node['default']), 200)}.")
    prose = {"description": " ".join(filter(None, words)) or None, "title": node.get("title")}
    return {key: text for key, text in prose.items() if isinstance(text, str)}


def _named(node: Node) -> str:
    return node.get("title") or " or ".join(_by_type(node) or map(_named, node.get("anyOf", ()))) or "a value"


def _by_type(node: Node) -> dict[str, Node]:
    """For each JSON type that a node declares or implies, the keywords that narrow the node to that type."""
    names = type_names(node)
    if not (options := [(JSON_TYPES[type(each)], each) for each in choices(node) or ()]):
        implied = ["object"] if "properties" in node else ["array"] if "items" in node else []
        return {name: {"type": name} for name in names or implied}
    found = {}
    for name in names or [kind for kind, _ in options]:
        if own := [each for kind, each in options if kind == name or (kind, name) == ("integer", "number")]:
            found[name] = {"type": name, "enum": own}
    return found


def _alternatives(node: Node) -> list[Any] | None:
    """The members of a union however it is written, each with the keywords that stood beside them."""
    if "properties" not in node and (members := node.get("anyOf") or node.get("oneOf")):
        shared = without(node, "anyOf", "oneOf", *PROSE)
        return [shared | member if isinstance(member, dict) else member for member in members]
    types = _by_type(node).values()
    return [without(node, *PROSE) | each for each in types] if len(types) > 1 else None
