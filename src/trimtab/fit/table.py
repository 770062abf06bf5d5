"""The bundled model table.

`families.json` holds the rules that models follow, and is edited directly. `models.json` holds limits and
prices, and is written by `scripts/refresh_models.py`. Both name models exactly, never by a prefix, so
that a new model is unknown instead of being taken for a sibling.
"""

import os
from functools import cache
from typing import Any

import msgspec

from trimtab.providers.registry import Provider


@cache
def _sections(name: str) -> dict[str, msgspec.Raw]:
    """Only the section that is asked for gets decoded."""
    with open(os.path.join(os.path.dirname(__file__), "data", name), "rb") as file:
        return msgspec.json.decode(file.read(), type=dict[str, msgspec.Raw])


def _section(name: str, key: str) -> Any:
    return msgspec.json.decode(_sections(name).get(key, b"{}"))


def listed(provider: str) -> list[str]:
    """Ids to show people. An entry with no output limit may be just a spelling that a price list knows."""
    return [id for id, entry in _section("models.json", provider).items() if "max_output_tokens" in entry]


def look_up(row: Provider, model: str) -> dict[str, Any]:
    """The fields of `ModelCapabilities` that the table has for this model."""
    maker = row.quirks.models_of or row.name
    model = model.removeprefix("models/")
    stem, date = split_date(model.split(":")[1] if model.startswith("ft:") else model)
    listed = msgspec.json.decode(_sections("models.json").get(maker, b"{}"), type=dict[str, msgspec.Raw])
    entry = listed.get(model) or listed.get(stem)
    fields: dict[str, Any] = msgspec.json.decode(entry) if entry else {}
    known = entry is not None
    # A snapshot with a price of its own is listed, unless it is newer than the table.
    is_priced = model in listed or (
        not model.startswith("ft:") and date <= _section("models.json", "about")["date"]
    )
    # Resellers and subscriptions serve the same models at other prices.
    if not is_priced or row.name not in (maker, *_section("families.json", "same_prices")):
        fields.pop("prices", None)
    if shown := _section("families.json", "show_reasoning").get(row.name):
        fields["show_reasoning"] = shown

    for rule in _section("families.json", maker):
        models, dialect = rule.pop("models", None), rule.pop("dialect", row.dialect)
        rule.pop("note", None)
        if dialect == row.dialect and (models is None or model in models or stem in models):
            fields |= rule
            known = known or models is not None
    return fields | {"source": "table"} if known else fields


def split_date(model: str) -> tuple[str, str]:
    """A snapshot's model and ISO date, from `-2025-08-07`, `-20250929` or `@20250929`."""
    for length in (11, 9):
        stem, suffix = model[:-length], model[-length:]
        digits = suffix[1:].replace("-", "")
        if stem and suffix.startswith(("-20", "@20")) and len(digits) == 8 and digits.isdigit():
            return stem, f"{digits[:4]}-{digits[4:6]}-{digits[6:]}"
    return model, ""


def gateway_rules(model: str) -> dict[str, Any]:
    """What a gateway's metadata leaves out about a model. Here the first prefix that matches counts."""
    rules: dict[str, dict[str, Any]] = _section("families.json", "gateway_models")
    return next((fields for prefix, fields in rules.items() if model.lstrip("~").startswith(prefix)), {})


def host_rules() -> dict[str, dict[str, Any]]:
    """Fields of `Host` that a gateway's metadata leaves out, by slug."""
    rules: dict[str, dict[str, Any]] = _section("families.json", "gateway_hosts")
    return rules
