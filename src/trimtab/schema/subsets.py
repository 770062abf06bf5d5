"""What each provider's structured output and strict tools take of JSON Schema."""

from typing import Literal

from msgspec import Struct

from trimtab.schema.keywords import CONSTRAINTS

_FORMATS = frozenset({"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"})


class Subset(Struct, frozen=True, kw_only=True):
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


SUBSETS = {
    "openai": Subset(
        keeps=CONSTRAINTS - {"uniqueItems", "minProperties", "maxProperties"},
        formats=_FORMATS,
        all_required=True,
        recursion="any",
        limits={"levels of nesting": 10, "properties": 5000, "enum values": 1000},
    ),
    # Anthropic states 16 unions, but has refused a schema with exactly 16 as too complex.
    "anthropic": Subset(formats=_FORMATS | {"uri"}, limits={"optional properties": 24, "unions": 15}),
    "gemini": Subset(
        keeps=frozenset({"minimum", "maximum", "minItems", "maxItems"}),
        formats=frozenset({"date-time", "date", "time"}),
        closed=False,
        recursion="optional",
        enum_types=frozenset({"string", "integer", "number"}),
    ),
    "strict_all_required": Subset(all_required=True),
}
