"""The named members of dataclasses, TypedDicts, named tuples and msgspec structs, in one form."""

import dataclasses
from collections.abc import Callable
from typing import Any

from msgspec import NODEFAULT, Struct

from trimtab.schema.constraints import is_pydantic_field
from trimtab.schema.scopes import Resolved, Scope, class_annotations, is_typed_dict, resolve
from trimtab.schema.tree import Unsupported


class Member(Struct):
    """A field of a class, or a parameter of a function."""

    name: str
    key: str
    """Its name in JSON."""
    annotation: Resolved
    required: bool
    default: Any
    """NODEFAULT if there is none to show."""
    supply: Callable[[], Any] | None = None
    """Makes the default where Python's own would be a Pydantic `Field` object, or missing."""


def member(name: str, annotation: Resolved, default: Any = NODEFAULT, key: str | None = None) -> Member:
    found = Member(name, key or name, annotation, default is NODEFAULT, default)
    if is_pydantic_field(default):
        with_field = Resolved(annotation.type, annotation.scope, (*annotation.notes, default))
        found = Member(name, found.key, with_field, True, NODEFAULT)
    for field in filter(is_pydantic_field, found.annotation.notes):
        if isinstance(field.validation_alias, str):
            found.key = field.validation_alias
        if not field.is_required() and (found.required or found.supply):
            found.required, found.supply = False, _default_of(field)
            found.default = NODEFAULT if field.default_factory else field.default
    return found


def _default_of(field: Any) -> Callable[[], Any]:
    if getattr(field, "default_factory_takes_validated_data", False):
        raise Unsupported("a default_factory that takes other fields works only inside a Pydantic model")
    return lambda: field.get_default(call_default_factory=True)


def supplies_of(members: list[Member]) -> dict[str, Callable[[], Any]]:
    return {each.name: each.supply for each in members if each.supply}


def filled(values: dict[str, Any], supplies: dict[str, Callable[[], Any]]) -> dict[str, Any]:
    """The values, with each default that is missing and that Python would not fill in by itself."""
    if not supplies:
        return values
    return {name: supply() for name, supply in supplies.items() if name not in values} | values


def is_record(cls: type) -> bool:
    return (
        dataclasses.is_dataclass(cls)
        or is_typed_dict(cls)
        or issubclass(cls, Struct)
        or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    )


def members_of(cls: Any, scope: Scope) -> list[Member]:
    annotations = class_annotations(cls, scope)

    def annotation(name: str) -> Resolved:
        if name not in annotations:
            raise Unsupported(f"{cls.__name__}.{name} has no type annotation")
        return resolve(*annotations[name])

    if is_typed_dict(cls):
        members = [member(name, annotation(name)) for name in annotations]
        for each in members:
            # Python cannot see these two in a postponed annotation, so its own list may be wrong.
            marks = each.annotation.qualifiers
            each.required &= "Required" in marks or (
                "NotRequired" not in marks and each.name in cls.__required_keys__
            )
        return members
    if issubclass(cls, Struct):
        names, defaults = cls.__struct_fields__, cls.__struct_defaults__
        defaults = (NODEFAULT,) * (len(names) - len(defaults)) + defaults
        rows = zip(names, defaults, cls.__struct_encode_fields__, strict=True)
        return [member(name, annotation(name), default, key) for name, default, key in rows]
    if dataclasses.is_dataclass(cls):
        # `dataclasses.fields` would leave out each InitVar, which the constructor needs.
        return [
            member(name, annotation(name), _dataclass_default(field))
            for name, field in cls.__dataclass_fields__.items()
            if field.init and field._field_type.name != "_FIELD_CLASSVAR"  # type: ignore[attr-defined]
        ]
    return [member(name, annotation(name), cls._field_defaults.get(name, NODEFAULT)) for name in cls._fields]


def _dataclass_default(field: "dataclasses.Field[Any]") -> Any:
    """A factory is not run: it stands in as a default that is not JSON."""
    default = field.default_factory if field.default is dataclasses.MISSING else field.default
    return NODEFAULT if default is dataclasses.MISSING else default
