"""Decoded arguments back to JSON, so that an approver sees what a validator made of them.

Values are read from the objects themselves: a serializer may round, mask or leave out what the tool will get.
`given` is the model's JSON for the same place. Its spelling is kept wherever it still means the value.
"""

import dataclasses
import functools
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from decimal import Decimal
from enum import Enum
from typing import Any

import msgspec
from msgspec import NODEFAULT, UNSET, Struct

from trimtab.core.text import well_formed
from trimtab.schema.jsontext import MAX_DEPTH, dump, exact
from trimtab.schema.keywords import FORMAT_OF
from trimtab.schema.records import Member, is_record, members_of
from trimtab.schema.scopes import Scope
from trimtab.schema.tree import Unsupported

_Field = tuple[str, str, Callable[[], Any] | None]
"""A field's name in Python, its name in JSON, and what makes its default."""


def show_value(value: Any, given: Any, trail: tuple[int, ...] = ()) -> Any:
    """`value` as JSON values. `trail` holds the objects that it lies inside."""
    if isinstance(value, Enum):
        return show_value(value.value, given, trail)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return well_formed(str.__str__(value))
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float | Decimal):
        number = Decimal(exact(float(value)) if isinstance(value, float) else value)
        if not number.is_finite():
            return str(number)
        is_same_number = type(given) is Decimal and given == number
        return given if isinstance(value, Decimal) and (is_same_number or _spells(given, value)) else number
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    if isinstance(value, tuple(FORMAT_OF)):
        return given if _spells(given, value) else str(msgspec.to_builtins(value, enc_hook=str))
    if id(value) in trail or len(trail) > MAX_DEPTH:
        return "..."
    return _composite(value, given, (*trail, id(value)))


def _spells(given: Any, value: Any) -> bool:
    """Whether `given` is a string for this very value, with the same UTC offset if it has one."""
    try:
        return isinstance(given, str) and str(msgspec.convert(given, type(value))) == str(value)
    except msgspec.ValidationError:
        return False


def _composite(value: Any, given: Any, trail: tuple[int, ...]) -> Any:
    cls = type(value)
    if hasattr(cls, "get_secret_value"):
        # What the model wrote is in the log already. A secret from anywhere else must stay out of it.
        secret = show_value(value.get_secret_value(), given, trail)
        return secret if secret == given else "(a secret that the model did not write)"
    if getattr(cls, "__pydantic_root_model__", False):
        return show_value(value.root, given, trail)
    if isinstance(value, Mapping):
        names = {_key(key, trail): item for key, item in value.items()}
        parts = given if isinstance(given, dict) else {}
        order = dict.fromkeys([*(key for key in parts if key in names), *sorted(names)])
        return {key: show_value(names[key], parts.get(key), trail) for key in order}
    if hasattr(cls, "__pydantic_fields__") or is_record(cls):
        return _record(value, given, trail)
    if isinstance(value, Set):
        # A set has no order of its own: the model's if it holds the same items, and otherwise sorted.
        items = sorted((show_value(item, None, trail) for item in value), key=dump)
        return given if isinstance(given, list) and sorted(given, key=dump) == items else items
    if isinstance(value, list | tuple | deque):
        listed = iter(given if isinstance(given, list) else ())
        return [show_value(item, next(listed, None), trail) for item in value]
    if isinstance(value, Iterator):  # Reading it would leave nothing for the tool.
        return given
    if hasattr(cls, "tolist"):  # NumPy's arrays and scalars.
        return show_value(value.tolist(), given, trail)
    if str(value) == object.__repr__(value):  # It has no words of its own.
        return show_value(_attributes(value), given, trail) or cls.__name__
    return well_formed(re.sub(r" at 0x[0-9a-fA-F]+", "", str(value)))  # An address differs in each process.


def _key(key: Any, trail: tuple[int, ...]) -> str:
    shown = show_value(key, None, trail)
    return shown if isinstance(shown, str) else dump(shown)


def _attributes(value: Any) -> dict[str, Any]:
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    return {name: getattr(value, name, None) for name in names if not name.startswith("_")}


def _record(value: Any, given: Any, trail: tuple[int, ...]) -> Any:
    """The fields that the model wrote, and any other that no longer holds its default."""
    cls, parts = type(value), given if isinstance(given, dict) else {}
    try:
        fields = _fields(value, parts)
    except Unsupported:  # Its annotations name types that have since gone out of scope.
        fields = [(name, name, None) for name in _attributes(value)]
    shown = {}
    if isinstance(value, Struct) and (config := cls.__struct_config__).tag is not None:
        shown[config.tag_field] = config.tag
    for name, key, default in fields:
        item = getattr(value, name, UNSET)
        if dataclasses.is_dataclass(cls) and all(each.name != name for each in dataclasses.fields(cls)):
            item = parts.get(key, UNSET)  # An InitVar, which the object does not keep.
        if item is UNSET:
            continue
        item = show_value(item, parts.get(key), trail)
        if default is not None and key not in parts:
            usual = show_value(default(), None, trail)
            # A default such as a new UUID differs on each decoding, so no approval could ever match it.
            if item == usual or (isinstance(given, dict) and usual != show_value(default(), None, trail)):
                continue
        shown[key] = item
    return shown | show_value(getattr(value, "__pydantic_extra__", None) or {}, given, trail)


def _fields(value: Any, parts: dict[str, Any]) -> list[_Field]:
    cls = type(value)
    if not hasattr(cls, "__pydantic_fields__"):
        return [(each.name, each.key, _default(each)) for each in members_of(cls, Scope(cls))]
    fields: list[_Field] = []
    for name, field in cls.__pydantic_fields__.items():
        aliases = getattr(field.validation_alias, "choices", [field.validation_alias])
        keys = [*(alias for alias in aliases if isinstance(alias, str)), name]
        data = {"validated_data": _attributes(value)} if field.default_factory else {}
        default = functools.partial(field.get_default, call_default_factory=True, **data)
        key = next((key for key in keys if key in parts), keys[0])
        fields.append((name, key, None if field.is_required() else default))
    return fields


def _default(member: Member) -> Callable[[], Any] | None:
    if member.supply or member.default is NODEFAULT:
        return member.supply
    default = getattr(member.default, "factory", member.default)  # As msgspec holds a factory.
    return default if callable(default) else lambda: default
