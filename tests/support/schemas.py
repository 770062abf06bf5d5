"""Hypothesis strategies for JSON values, Python types, and values that fit a schema."""

from dataclasses import field, make_dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec
from hypothesis import strategies as st

NAMES = st.sampled_from(["a", "b", "c"])
_WORDS = st.sampled_from(["", "a", "ab", "b", "2025-01-31", "1.5"])


def json_values(strings=_WORDS):
    scalars = st.none() | st.booleans() | st.integers(-1, 4) | st.sampled_from([0.5, 1.0, 2.5]) | strings
    return st.recursive(
        scalars,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES | strings, inner, max_size=3),
        max_leaves=8,
    )


def _record(style, fields):
    if style == "typed dict":
        return TypedDict(
            "R", {name: NotRequired[kind] if loose else kind for name, (kind, loose) in fields.items()}
        )
    default = field if style == "dataclass" else msgspec.field
    rows = [
        (name, kind, default(default="unset")) if loose else (name, kind)
        for name, (kind, loose) in fields.items()
    ]
    return (make_dataclass if style == "dataclass" else msgspec.defstruct)("R", rows, kw_only=True)


def records(inner):
    fields = st.dictionaries(NAMES, st.tuples(inner, st.booleans()), max_size=3)
    return st.builds(_record, st.sampled_from(["typed dict", "dataclass", "struct"]), fields)


def types(*, free_form=True):
    leaves = [int, float, str, bool, date, Decimal, Literal["a", "b"], Literal["a"], Literal[1, "a", None]]
    leaves += [Annotated[int, msgspec.Meta(gt=0, le=3)], Annotated[str, msgspec.Meta(min_length=1)], set[int]]
    return st.recursive(
        st.sampled_from(leaves + ([Any, dict[str, int], list] if free_form else [])),
        lambda inner: (
            records(inner)
            | inner.map(lambda kind: list[kind])
            | inner.map(lambda kind: kind | None)
            | st.builds(lambda one, other: one | other, inner, inner)
        ),
        max_leaves=6,
    )


def fitting(schema):
    """Values for a schema derived from `types`, or projected from one."""
    if "anyOf" in schema:
        return st.one_of(map(fitting, schema["anyOf"]))
    if "enum" in schema:
        return st.sampled_from(schema["enum"])
    kind = schema.get("type")
    if kind == "object" and "properties" in schema:
        parts = {name: fitting(child) for name, child in schema["properties"].items()}
        required = {name: parts.pop(name) for name in schema.get("required", ())}
        return st.fixed_dictionaries(required, optional=parts)
    if kind == "object":
        return st.dictionaries(NAMES, fitting(schema.get("additionalProperties", {})), max_size=2)
    if kind == "array":
        return st.lists(fitting(schema.get("items", {})), max_size=2, unique_by=repr)
    if kind == "string":
        return st.just(
            "2025-01-31" if "format" in schema or "date" in schema.get("description", "") else "1.5"
        )
    scalars = {"integer": [1, 2, 3], "number": [1, 2.5], "boolean": [True, False], "null": [None]}
    return st.sampled_from(scalars[kind]) if kind else json_values()
