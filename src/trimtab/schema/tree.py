"""Reading and walking a JSON Schema: its keywords, subschemas and references, and the hooks on it."""

from collections.abc import Callable
from enum import Enum
from typing import Any

from trimtab.core.request import JsonSchema

MAX_NODES = 10_000
MAX_NESTING = 50
TOO_LARGE = f"its schema has over {MAX_NODES} parts once nested types are written out in place"

PROSE = ("title", "description", "default", "examples", "example")
"""The keywords that tell a model of a value, and check nothing."""

Node = dict[Any, Any]
"""A JSON Schema that may also have `Hook` keys."""


class Hook(Enum):
    BUILD = "a function from the checked value to the Python value"
    DECODE = "a function that both checks and builds, in place of the node's keywords"
    LAX = "marks a root with a part that Pydantic decodes, which takes more than its schema describes"
    TYPED_FORMAT = "the format that the node's Python type reads in its own way, as a time with no offset"
    CLASS_NAME = "the name of the class that the node describes"
    ADDED_NULL = "the properties for which projection made null stand for absence"


class Unsupported(Exception):
    """Why a type or schema cannot be used. Whoever catches it knows whose it is, and says so."""


TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_ONE = {"items", "additionalItems", "contains", "additionalProperties", "propertyNames"}
_ONE |= {"not", "if", "then", "else"}
_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems", "items"}
_MAPS = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
SUBSCHEMAS = frozenset(_ONE | _LISTS | _MAPS)
"""The keywords that hold other schemas."""


def type_names(node: Any) -> list[str]:
    """The JSON types that a node declares; none if it leaves that open."""
    declared = node.get("type", []) if isinstance(node, dict) else []
    names = [declared] if isinstance(declared, str) else list(declared)
    for name in names:
        if name not in TYPES:
            raise Unsupported(f"{name!r} is not a JSON Schema type; those are {', '.join(TYPES)}")
    return names


def choices(node: Node) -> Any:
    """The only values that a node allows; none if it does not list them."""
    return [node["const"]] if "const" in node else node.get("enum", ())


def is_tag(node: Any) -> bool:
    """Whether a property has one possible value, as the tag of a union's member does."""
    return isinstance(node, dict) and len(choices(node)) == 1


def required_names(node: Node) -> list[str]:
    """Draft 3 wrote `required: true` on the property itself, and some servers still do. That is ignored."""
    required = node.get("required")
    return required if isinstance(required, list) else []


def item_schemas(node: Node) -> tuple[Any, Any]:
    """The schemas of an array's leading items, and of the rest."""
    rest = node.get("items", True)
    if isinstance(rest, list):  # As drafts before 2020 write a tuple.
        return rest, node.get("additionalItems", True)
    return node.get("prefixItems", []), rest


def with_numeric_bounds(node: Node) -> Node:
    """Draft 4 and OpenAPI 3.0 write an exclusive bound as a flag on the inclusive one."""
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(flag := node.get(exclusive), bool):
            node = dict(node)
            if flag and bound in node:
                node[exclusive] = node.pop(bound)
            else:
                del node[exclusive]
    return node


def any_of(members: list[Node]) -> list[Node]:
    """The members of a union, with those of any bare union among them in its place."""
    return [part for each in members for part in (each["anyOf"] if each.keys() == {"anyOf"} else [each])]


def map_children(node: Node, change: Callable[[Node], Any]) -> Node:
    """A copy with `change` applied to each direct subschema, and never to data such as a default."""

    def visit(child: Any) -> Any:
        return change(child) if isinstance(child, dict) else child

    copy = dict(node)
    for key, value in node.items():
        if key in _LISTS and isinstance(value, list):
            copy[key] = [visit(child) for child in value]
        elif key in _MAPS and isinstance(value, dict):
            copy[key] = {name: visit(child) for name, child in value.items()}
        elif key in _ONE:
            copy[key] = visit(value)
    return copy


def without(node: Node, *keys: Any) -> Node:
    return {key: value for key, value in node.items() if key not in keys}


def only(node: Node, *keys: Any) -> Node:
    return {key: node[key] for key in keys if key in node}


def published(node: Node, *, named: bool = False) -> JsonSchema:
    """The schema as a model sees it. With `named`, a class's name is its title."""
    title = {"title": node[Hook.CLASS_NAME]} if named and Hook.CLASS_NAME in node else {}
    own = {key: value for key, value in node.items() if type(key) is not Hook}
    return map_children(title | own, lambda child: published(child, named=named))


def standard(node: Node) -> Node:
    """The schema with OpenAPI's `nullable: true` in JSON Schema's own words."""
    node = map_children(node, standard)
    if node.get("nullable") is not True:
        return node
    del node["nullable"]
    if not node.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf", "const", "not")):
        outer = only(node, *PROSE, "$defs", "definitions")
        return {**outer, "anyOf": [without(node, *outer), {"type": "null"}]}
    for keyword, null in (("type", "null"), ("enum", None)):
        if keyword in node:
            listed = node[keyword] if isinstance(node[keyword], list) else [node[keyword]]
            node[keyword] = listed if null in listed else [*listed, null]
    return node


def follow(root: Node, ref: str) -> Any:
    """The target of a `$ref`. Nothing is ever fetched."""
    if ref != "#" and not ref.startswith("#/"):
        raise Unsupported(
            f"the reference {ref!r} does not start with '#/', so is not a path inside the schema"
        )
    from urllib.parse import unquote  # It is slow to import, and most schemas have no reference.

    target: Any = root
    try:
        for step in unquote(ref).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target[int(name) if isinstance(target, list) else name]
    except (LookupError, TypeError, ValueError):
        raise Unsupported(f"the reference {ref!r} points at nothing") from None
    return target


def without_labels(value: Any) -> Any:
    """JSON with every schema's `title` and `examples` left out, to compare what two schemas ask for."""
    if isinstance(value, list):
        return [without_labels(item) for item in value]
    if not isinstance(value, dict):
        return value
    # A property that is itself called `title` has a schema as its value, and so is kept.
    labels = {key for key, kind in (("title", str), ("examples", list)) if isinstance(value.get(key), kind)}
    return {key: without_labels(item) for key, item in value.items() if key not in labels}


class Outline:
    """What the parts of one schema share while they are written out in place."""

    def __init__(self, *, is_answer: bool = False) -> None:
        self.is_answer = is_answer
        self.nodes = 0
        self.defs: Node = {}
        """The parts that contain themselves."""
        self.unions: list[list[Node]] = []
        """The members of each union, to be told apart once all of `defs` is written."""

    def count(self) -> None:
        self.nodes += 1
        if self.nodes > MAX_NODES:
            raise Unsupported(TOO_LARGE)

    def require_answer(self, reason: str) -> None:
        """Only an answer may contain itself, mix types in a tuple, or have keys that are not strings."""
        if not self.is_answer:
            raise Unsupported(reason)

    def define(self, name: str, cycle: list[str]) -> str:
        """Reserve a place in `defs` for a schema that contains itself, and return its name there."""
        self.require_answer(f"it contains itself ({' -> '.join(cycle)}), which only an answer may")
        while name in self.defs:
            name += "_"
        self.defs[name] = {}
        return name

    def inline(self, root: Node) -> Node:
        """The schema with every `$ref` replaced by its target. Those that contain themselves go in `defs`."""
        names: dict[str, str] = {}

        def visit(node: Node, trail: tuple[str, ...]) -> Node:
            own = map_children(without(node, "$ref", "$defs", "definitions"), lambda part: visit(part, trail))
            if (ref := node.get("$ref")) is None or not isinstance(target := follow(root, ref), dict):
                self.count()
                return own if ref is None or target else {"not": {}}
            if ref in trail and ref not in names:
                cycle = [step.rpartition("/")[2] for step in (*trail[trail.index(ref) :], ref)]
                names[ref] = self.define(cycle[0], cycle)
            if ref not in names:
                target = visit(target, (*trail, ref))
                if ref not in names:  # It was not met again inside itself.
                    clash = (own.keys() & target.keys()) - set(PROSE)
                    return {**own, "allOf": [target, *own.get("allOf", ())]} if clash else target | own
                self.defs[names[ref]] = target
            return {**own, "$ref": f"#/$defs/{names[ref]}"}

        return visit(root, ())
