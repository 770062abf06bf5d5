"""The bundled model table.

`families.json` holds the rules that models follow, and is edited directly. `models.json` holds limits and
prices, and is written by `scripts/refresh_models.py`. Both name models exactly, never by a prefix.
"""

import os
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec

from trimtab.providers.registry import PROVIDERS, Provider

_VERSIONED = r"(\D*)(\d{1,2})(?:[.-](\d{1,2}))?((?:-.*?)??)(?:-preview|-latest)?"


@cache
def _sections(name: str) -> dict[str, msgspec.Raw]:
    """Only the section that is asked for gets decoded."""
    with open(os.path.join(os.path.dirname(__file__), "data", name), "rb") as file:
        return msgspec.json.decode(file.read(), type=dict[str, msgspec.Raw])


def _section(name: str, key: str, shape: Any = Any) -> Any:
    return msgspec.json.decode(_sections(name).get(key, b"{}"), type=shape)


def families(key: str) -> Any:
    """One section of `families.json`. It is empty if the file has no such section."""
    return _section("families.json", key)


@cache
def date() -> str:
    """The day on which the limits, prices and retirements were read."""
    return str(_section("models.json", "about")["date"])


def listed(provider: str) -> list[str]:
    """Ids to show people. An entry with no output limit may be just a spelling that a price list knows."""
    return [
        id
        for id, entry in _section("models.json", provider).items()
        if "max_output_tokens" in entry and entry.get("retires", "9999") > date()
    ]


def bundled() -> list[tuple[str, str]]:
    """Each provider and current model in the table."""
    return [(name, id) for name in PROVIDERS for id in listed(name)]


def look_up(row: Provider, model: str, follows: str | None = None) -> dict[str, Any]:
    """The fields of `ModelCapabilities` that the table has for this model.

    One with no rules of its own takes those of `follows`, or else of the known model that it is most like.
    """
    row = row.for_model(model)
    maker = row.quirks.models_of or row.name
    if row.variant and (named := re.fullmatch(row.variant.models, model)) and named.lastindex:
        model = named[1]
    model = model.removeprefix("models/")
    stem, day = split_date(model.split(":")[1] if model.startswith("ft:") else model)
    listed = _section("models.json", maker, dict[str, msgspec.Raw])
    entry = listed.get(model) or listed.get(stem)
    fields: dict[str, Any] = msgspec.json.decode(entry) if entry else {}
    # A snapshot with a price of its own is listed, unless it is newer than the table.
    if model not in listed and (model.startswith("ft:") or day > date()):
        fields.pop("prices", None)
    if shown := families("show_reasoning").get(maker if row.variant else row.name):
        fields["show_reasoning"] = shown

    # A reseller's own rules come after the maker's.
    rules = [rule for name in dict.fromkeys([maker, row.name]) for rule in families(name)]
    ruled = [name for rule in rules for name in rule.get("models", ())]
    is_ruled = model in ruled or stem in ruled
    if follows is None and not is_ruled:
        follows = _most_like(row, stem, ruled)
    if follows and follows not in (model, stem):
        # Rules and limits carry over. A price or a date would be a guess.
        borrowed = look_up(row, follows)
        own = {key: value for key, value in borrowed.items() if key not in ("prices", "retires")}
        fields = own | fields | {"follows": follows}
    else:
        for rule in rules:
            models, dialect = rule.pop("models", None), rule.pop("dialect", row.dialect)
            rule.pop("note", None)
            if dialect == row.dialect and (models is None or model in models or stem in models):
                fields |= rule
    # Resellers and subscriptions serve the same models at other prices, and until other dates.
    if row.name not in (maker, *families("same_prices")):
        fields.pop("prices", None)
        fields.pop("retires", None)
    return fields | {"source": "table"} if entry or is_ruled else fields


def _most_like(row: Provider, model: str, known: list[str]) -> str | None:
    """The known model whose rules an unknown one takes, if any."""
    found = (_named_in if row.quirks.deployments else _newest_sibling)(model, known)
    rules = look_up(row, found) if found else {}
    # A model from before reasoning is no guide once it has retired. Nor is a deployment's name for one,
    # since a deployment keeps its name when its model is upgraded.
    is_outdated = not rules.get("efforts") and (row.quirks.deployments or "retires" in rules)
    return None if is_outdated else found


def _newest_sibling(model: str, known: Sequence[str]) -> str | None:
    """The newest of the same line that is no newer than `model`: `gpt-5.4-mini` for `gpt-6-mini`."""
    if (own := _line_and_version(model)) is None:
        return None
    older = {
        name: other[1]
        for name in known
        if (other := _line_and_version(name)) and other[0] == own[0] and other[1] <= own[1]
    }
    return max(older, key=older.__getitem__, default=None)


def _line_and_version(model: str) -> tuple[str, tuple[int, int]] | None:
    if (found := re.fullmatch(_VERSIONED, model)) is None:
        return None
    before, major, minor, after = found.groups("0")
    # xAI's 4.20 came between 4.1 and 4.3.
    return f"{before}#{after}", (int(major), 2 if minor == "20" else int(minor))


def _named_in(deployment: str, known: Sequence[str]) -> str | None:
    """The longest known id in a deployment's name, however punctuated: `gpt-5.4` in `prod_GPT54-eu`."""
    for name in sorted(known, key=len, reverse=True):
        spelled = "[-._ ]?".join(map(re.escape, re.split("[-.]", name.replace("-chat-latest", "-chat"))))
        if re.search(rf"(?<![a-z0-9]){spelled}(?![a-z0-9]|[.-]\d{{1,2}}\b)", deployment.lower()):
            return name
    # A version that the table lacks, after a prefix of the user's own.
    pieces = re.split("[-_]", deployment.lower())
    spans = [(start, end) for end in range(len(pieces), 0, -1) for start in range(end)]
    return next(filter(None, (_newest_sibling("-".join(pieces[a:b]), known) for a, b in spans)), None)


def split_date(model: str) -> tuple[str, str]:
    """A snapshot's model and ISO date, from `-2025-08-07`, `-20250929` or `@20250929`."""
    for length in (11, 9):
        stem, suffix = model[:-length], model[-length:]
        digits = suffix[1:].replace("-", "")
        if stem and suffix.startswith(("-20", "@20")) and len(digits) == 8 and digits.isdigit():
            return stem, f"{digits[:4]}-{digits[4:6]}-{digits[6:]}"
    return model, ""
