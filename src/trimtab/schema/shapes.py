"""From a Python type to its schema, with a builder on each node whose value is not plain JSON."""

import collections
import sys
import types
import typing
from collections import abc
from decimal import Decimal
from enum import Enum
from functools import partial
from itertools import combinations
from typing import Any, get_args, get_origin

from msgspec import NODEFAULT, Struct, UnsetType, convert
from msgspec.structs import replace

from trimtab.core.context import Context
from trimtab.schema.constraints import as_json, decimal_node, key_node, limited, read_notes, requiring
from trimtab.schema.docstrings import read_docstring
from trimtab.schema.jsontext import JSON_TYPES, InvalidValue, complaining, identity, plain, read_number
from trimtab.schema.keywords import FORMAT_OF
from trimtab.schema.records import Member, filled, is_record, members_of, supplies_of
from trimtab.schema.scopes import Resolved, Scope, resolve, typing_name
from trimtab.schema.tree import (
    MAX_NESTING,
    PROSE,
    TOO_LARGE,
    Hook,
    Node,
    Outline,
    Unsupported,
    any_of,
    follow,
    map_children,
    without,
)

_SCALARS: dict[type, Node] = {
    type(None): {"type": "null"},
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number", Hook.BUILD: lambda n: float(read_number(str(n)) if type(n) is int else n)},
    str: {"type": "string"},
    **{
        kind: {
            "type": "string",
            "format": name,
            Hook.TYPED_FORMAT: name,
            Hook.BUILD: partial(convert, type=kind),
        }
        for kind, name in FORMAT_OF.items()
    },
}
_ARRAYS: dict[type, type] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    **{kind: kind for kind in (frozenset, tuple, collections.deque)},
}
_MAPS: dict[type, type] = {
    **dict.fromkeys((dict, abc.Mapping, abc.MutableMapping), dict),
    collections.OrderedDict: collections.OrderedDict,
}


def type_name(annotation: Any) -> str:
    if isinstance(annotation, type):
        return "None" if annotation is type(None) else annotation.__name__
    return str(getattr(annotation, "__forward_arg__", annotation)).replace("typing.", "")


def is_union(annotation: Any) -> bool:
    return get_origin(annotation) in (typing.Union, types.UnionType)


def _is_pydantic(annotation: Resolved) -> bool:
    cls = get_origin(annotation.type) or annotation.type
    is_own = hasattr(cls, "__get_pydantic_core_schema__") or hasattr(cls, "__pydantic_validator__")
    return is_own or (bool(annotation.notes) and read_notes(annotation.notes).needs_pydantic)


def _as_set(cls: type, items: list[Any]) -> Any:
    try:
        return cls(items)
    except TypeError as error:
        raise InvalidValue(f"a set cannot hold these items ({error})") from None


class Shaper(Outline):
    """Makes one schema, and keeps it within bounds."""

    def __init__(self, *, is_answer: bool = False) -> None:
        super().__init__(is_answer=is_answer)
        self._lax = False
        self._open: list[tuple[Any, str | None]] = []
        """The meaning of each type that is being written out, and its name if it is a record."""
        self._defined: list[tuple[Any, str]] = []
        """The meaning of each type that contains itself, and its name in `defs`."""

    def root(self, annotation: Resolved) -> Node:
        """The whole schema of a type. Raises `Unsupported`."""
        node = self.shape(annotation)
        node = node | ({"$defs": self.defs} if self.defs else {}) | ({Hook.LAX: True} if self._lax else {})
        while self.unions:
            _require_distinct([follow(node, m["$ref"]) if "$ref" in m else m for m in self.unions.pop()])
        return node

    def shape(self, annotation: Resolved, outer_limits: dict[str, Any] | None = None) -> Node:
        """`outer_limits` are those written on a union, which hold for each of its members."""
        self.count()
        if len(self._open) > MAX_NESTING:
            raise Unsupported(f"it is nested more than {MAX_NESTING} levels deep")
        kind, notes = annotation.type, read_notes(annotation.notes)
        limits = notes.limits | (outer_limits or {})
        is_scalar = type(kind) is type and kind in _SCALARS
        if notes.needs_pydantic or (not is_scalar and _is_pydantic(annotation)):
            from trimtab.schema.pydantic_types import annotated, pydantic_node

            self._lax = True
            node = pydantic_node(annotated(annotation, outer_limits or {}), self)
            return limited(node, {"tz": limits["tz"]} if "tz" in limits else {}) | notes.keywords
        if kind is Decimal:
            node = decimal_node(limits)
        elif is_scalar:
            node = limited(_SCALARS[kind], limits)
        else:
            node = self.composite(kind, annotation.scope, limits)
        for test in notes.predicates:
            node = requiring(node, test, f"pass the check {getattr(test, '__name__', 'on it')}")
        return node | notes.keywords

    def composite(self, kind: Any, scope: Scope, limits: dict[str, Any]) -> Node:
        """The type written out in place, or a reference to it if it contains itself."""
        cls, meaning = get_origin(kind) or kind, (scope.meaning(kind), limits)
        record = cls.__name__ if isinstance(cls, type) and is_record(cls) else None

        def defined() -> str | None:
            return next((name for known, name in self._defined if known == meaning), None)

        if (meaning, record) in self._open and not defined():
            path = [name for _, name in self._open[self._open.index((meaning, record)) :] if name]
            if record or not path:  # A cycle that passes through a record is cut there.
                cycle = [*path, record] if record else [type_name(kind)]
                self._defined.append((meaning, self.define(record or "Value", cycle)))
        if not (name := defined()):
            self._open.append((meaning, record))
            if is_union(kind):
                node = self.union(get_args(kind), scope, limits)
            else:
                node = limited(self.single(kind, scope), limits)
            self._open.pop()
            if not (name := defined()):  # It was not met again inside itself.
                return node
            self.defs[name] = node
        return {"$ref": f"#/$defs/{name}"}

    def single(self, kind: Any, scope: Scope) -> Node:
        cls, arguments = get_origin(kind) or kind, get_args(kind)
        if cls is Any:
            return {}
        if typing_name(cls) == "Literal":
            return _choices(arguments)
        if typing_name(cls) == "LiteralString":
            return _SCALARS[str]
        if cls is Context:
            raise Unsupported("a Context can only be a parameter of its own, which the model does not see")
        if isinstance(cls, type):
            if cls in _ARRAYS:
                return self.array(kind, _ARRAYS[cls], scope)
            if cls in _MAPS:
                return self.map(kind, _MAPS[cls], scope)
            if issubclass(cls, Enum):
                return _choices(tuple(cls.__members__.values())) | {Hook.CLASS_NAME: cls.__name__}
            if is_record(cls):
                with_self = replace(scope, variables={**scope.variables, "Self": (kind, scope)})
                return self.record(cls, with_self.enter(cls, arguments))
            if "pathlib" in sys.modules and issubclass(cls, sys.modules["pathlib"].PurePath):
                return {"type": "string", "minLength": 1, Hook.BUILD: cls}  # Path("") is the current folder.
        raise Unsupported(f"{type_name(kind)} has no JSON form")

    def union(self, arguments: tuple[Any, ...], scope: Scope, limits: dict[str, Any]) -> Node:
        members = [resolve(argument, scope) for argument in arguments if argument is not UnsetType]
        kinds = [member.type for member in members]
        # The first match wins, and float takes any integer.
        if int in kinds and float in kinds[: kinds.index(int)]:
            members.insert(kinds.index(float), members.pop(kinds.index(int)))
        shaped = [self.shape(each, None if each.type is type(None) else limits) for each in members]
        if len(theirs := [index for index, each in enumerate(members) if _is_pydantic(each)]) > 1:
            from trimtab.schema.pydantic_types import annotated, decoder

            # Pydantic has its own rules for choosing among its types.
            union = typing.Union[tuple(annotated(members[index], limits) for index in theirs)]  # type: ignore[valid-type]  # noqa: UP007
            decode = decoder(union, {"anyOf": [shaped[index] for index in theirs], "$defs": self.defs})
            shaped = [node | {Hook.DECODE: decode} if n in theirs else node for n, node in enumerate(shaped)]
        self.unions.append(nodes := any_of(shaped))
        return nodes[0] if len(nodes) == 1 else {"anyOf": nodes}

    def array(self, kind: Any, cls: type, scope: Scope) -> Node:
        node: Node = {"type": "array"}
        arguments = get_args(kind)
        is_fixed = cls is tuple and arguments and arguments[-1] is not ...
        if is_fixed and any(argument != arguments[0] for argument in arguments):
            self.require_answer(f"{type_name(kind)} mixes types by position; use a NamedTuple or a dataclass")
            node["prefixItems"] = [self.shape(resolve(argument, scope)) for argument in arguments]
        elif arguments:
            item = resolve(arguments[0], scope)
            node["items"] = self.shape(item)
            if cls in (set, frozenset) and (get_origin(item.type) or item.type).__hash__ is None:
                raise Unsupported(f"a set cannot hold {type_name(item.type)}, which is not hashable")
        if is_fixed:
            node |= {"minItems": len(arguments), "maxItems": len(arguments)}
        build: Any = cls
        if cls in (set, frozenset):
            node["uniqueItems"], build = True, partial(_as_set, cls)
        return node | {Hook.BUILD: build if arguments else lambda items: build(plain(items))}

    def map(self, kind: Any, cls: type, scope: Scope) -> Node:
        if not get_args(kind):
            return {"type": "object", Hook.BUILD: lambda items: cls(plain(items))}
        if len(get_args(kind)) != 2:
            raise Unsupported(f"{type_name(kind)} needs a key type and a value type")
        keys, values = (self.shape(resolve(argument, scope)) for argument in get_args(kind))
        if keys.get("type") != "string" or "format" in keys:
            self.require_answer(f"the keys of {type_name(kind)} are not strings")
        names = {} if (keys := key_node(keys)) == _SCALARS[str] else {"propertyNames": keys}
        return {"type": "object", "additionalProperties": values, **names, Hook.BUILD: cls}

    def record(self, cls: Any, scope: Scope) -> Node:
        members = members_of(cls, scope)
        docstring = vars(cls).get("__doc__")
        # Dataclasses and named tuples that have no docstring are given their signature as one.
        prose = read_docstring(None if str(docstring).startswith(f"{cls.__name__}(") else docstring)
        config = cls.__struct_config__ if issubclass(cls, Struct) else None
        tag = {config.tag_field: _choices((config.tag,))} if config and config.tag is not None else {}
        properties: dict[Any, Node] = dict(tag)
        for member in members:
            try:
                node = self.shape(member.annotation)
            except Unsupported as error:
                if error.args[0].startswith(("in ", TOO_LARGE)):  # Only the innermost field is named.
                    raise
                raise Unsupported(f"in {cls.__name__}.{member.name}, {error}") from error
            properties[member.key] = as_property(member, node, prose.parameters.get(member.name))
        supplies = supplies_of(members)
        node = object_node(members, properties, complaining(lambda given: cls(**filled(given, supplies))))
        node[Hook.CLASS_NAME] = cls.__name__
        if tag:
            node["required"] = [*tag, *node.get("required", ())]
        return {**node, "description": prose.description} if prose.description else node


def as_property(member: Member, node: Node, prose: str | None) -> Node:
    """Add a member's default, and its docstring's words unless its own annotation has some."""
    node = dict(node)
    if prose and "description" not in read_notes(member.annotation.notes).keywords:
        node["description"] = prose
    if member.default is not NODEFAULT and (default := as_json(member.default)) is not NODEFAULT:
        node["default"] = default
    return node


def object_node(members: list[Member], properties: dict[str, Node], build: abc.Callable[[Any], Any]) -> Node:
    """A closed object. `build` gets the values that were given, under their Python names."""
    names = {member.key: member.name for member in members}
    if len(names) < len(members):
        raise Unsupported("two of its members have the same name in JSON")
    unchanged = {key for key, name in names.items() if key == name}

    def by_name(values: dict[str, Any]) -> Any:
        if not unchanged.issuperset(values):
            values = {names[key]: values[key] for key in values if key in names}
        return build(values)

    required = [member.key for member in members if member.required]
    node: Node = {"type": "object", "properties": properties, "required": required}
    node |= {"additionalProperties": False, Hook.BUILD: by_name}
    return node if required else without(node, "required")


def _require_distinct(members: list[Node]) -> None:
    """Refuses a union of classes that look alike in JSON, since the first would always be built."""

    def shape(node: Node) -> Node:
        return map_children(without(node, *Hook, *PROSE), shape) | {"required": set(node.get("required", ()))}

    classes = [(each[Hook.CLASS_NAME], shape(each)) for each in members if Hook.CLASS_NAME in each]
    for (earlier, other), (name, own) in combinations(classes, 2):
        if own == other and name != earlier and "properties" in own:
            raise Unsupported(
                f"{earlier} and {name} have the same fields, so JSON cannot say which is meant; "
                f"give each a field such as kind: Literal[{name.lower()!r}]"
            )


def _choices(options: tuple[Any, ...]) -> Node:
    values: dict[Any, Any] = {}
    for option in options:
        if (value := as_json(option)) is NODEFAULT:
            raise Unsupported(f"the choice {option!r} is not a JSON value")
        values.setdefault(identity(value), (value, option))
    if not values:
        raise Unsupported("it has no values to choose from")
    listed = [value for value, _ in values.values()]
    names = {JSON_TYPES[type(value)] for value in listed}
    if names == {"integer", "number"}:
        names = {"number"}
    shared = {"type": names.pop()} if len(names) == 1 and names.isdisjoint({"array", "object"}) else {}
    return {**shared, "enum": listed, Hook.BUILD: lambda value: values[identity(value)][1]}
