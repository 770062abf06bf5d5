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


def look_up(row: Provider, model: str) -> dict[str, Any]:
    """The fields of `ModelCapabilities` that the table has for this model."""
    maker = row.quirks.models_of or row.name
    model = model.removeprefix("models/")
    names = (model, undated(model))
    listed = msgspec.json.decode(_sections("models.json").get(maker, b"{}"), type=dict[str, msgspec.Raw])
    entry = listed.get(model) or listed.get(names[1])
    fields: dict[str, Any] = msgspec.json.decode(entry) if entry else {}
    known = entry is not None
    # Snapshots of one model can differ in price, and so can its resellers and subscriptions.
    if model not in listed or row.name not in (maker, *_section("families.json", "same_prices")):
        fields.pop("prices", None)

    for rule in _section("families.json", maker):
        models, dialect = rule.pop("models", None), rule.pop("dialect", row.dialect)
        rule.pop("note", None)
        if dialect == row.dialect and (models is None or not set(names).isdisjoint(models)):
            fields |= rule
            known = known or models is not None
    return fields | {"source": "table"} if known else fields


def undated(model: str) -> str:
    """The id without a snapshot's date (`-2025-08-07`, `-20250929`, `@20250929`) or a fine-tune's marks."""
    if model.startswith("ft:"):
        model = model.split(":")[1]
    for length in (11, 9):
        stem, date = model[:-length], model[-length:]
        digits = date[1:].replace("-", "")
        if stem and date.startswith(("-20", "@20")) and len(digits) == 8 and digits.isdigit():
            return stem
    return model


def gateway_rules(model: str) -> dict[str, Any]:
    """What a gateway's metadata leaves out about a model. Here the first prefix that matches counts."""
    rules: dict[str, dict[str, Any]] = _section("families.json", "gateway_models")
    return next((fields for prefix, fields in rules.items() if model.lstrip("~").startswith(prefix)), {})


def host_rules() -> dict[str, dict[str, Any]]:
    """Fields of `Host` that a gateway's metadata leaves out, by slug."""
    rules: dict[str, dict[str, Any]] = _section("families.json", "gateway_hosts")
    return rules
