"""Reads OpenRouter's list of models, and each model's list of hosts. Unknown values are passed over."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from trimtab.fit.capabilities import EFFORTS, TOOL_CHOICES, Host, ModelCapabilities, Price
from trimtab.metadata import table
from trimtab.metadata.cache import UNREADABLE, Documents

T = TypeVar("T")

UNKNOWN = ModelCapabilities(parameters=("tools",))
"""Only core fields go to a model that has no metadata."""

# These choose among hosts or add a plug-in. Any other suffix, such as :free, is a model of its own.
_ROUTING_SUFFIXES = frozenset({"nitro", "floor", "exacto", "online"})
_RATES = {
    "input": "prompt",
    "output": "completion",
    "cache_read": "input_cache_read",
    "cache_write": "input_cache_write",
}


def describe(documents: Documents, model: str) -> Iterator[ModelCapabilities]:
    """Yields better and better answers, the cached one first, so that a caller can stop waiting."""
    name, *suffixes = model.split(":")
    listed_id = ":".join([name, *(suffix for suffix in suffixes if suffix not in _ROUTING_SUFFIXES)])
    hosts_path = f"/models/{listed_id}/endpoints"
    # What OpenRouter's metadata leaves out about a model. The first prefix that matches counts.
    by_prefix: dict[str, dict[str, Any]] = table.families("gateway_models")
    rules = next((by_prefix[prefix] for prefix in by_prefix if listed_id.lstrip("~").startswith(prefix)), {})

    def current() -> ModelCapabilities:
        try:
            listing = msgspec.json.decode(documents.read("/models"), type=dict[str, msgspec.Raw])
            found = msgspec.convert(msgspec.json.decode(listing[listed_id]) | rules, ModelCapabilities)
        except UNREADABLE:
            return UNKNOWN
        return _with_hosts(found, documents.read(hosts_path))

    yield (best := current())
    # The list may be older than the model.
    if documents.refresh("/models", _parse_models, soon=best is UNKNOWN) or best is UNKNOWN:
        yield (best := current())
    # Only a listed id goes into a URL.
    if best is not UNKNOWN:
        documents.refresh(hosts_path, _parse_hosts, soon=not best.hosts)
        yield current()


def _parse_models(body: bytes) -> dict[str, ModelCapabilities]:
    return dict(_each(msgspec.json.decode(body)["data"], lambda entry: (str(entry["id"]), _model(entry))))


def _parse_hosts(body: bytes) -> list[tuple[Host, list[str]]]:
    return _each(msgspec.json.decode(body)["data"]["endpoints"], _host)


def _each(entries: list[Any], parse: Callable[[Any], T]) -> list[T]:
    """One odd entry does not spoil the rest."""
    parsed = []
    for entry in entries:
        with suppress(*UNREADABLE):
            parsed.append(parse(entry))
    return parsed


def _model(entry: dict[str, Any]) -> ModelCapabilities:
    parameters = entry["supported_parameters"]
    media = (entry.get("architecture") or {}).get("input_modalities")
    fields = {
        "source": "server",
        "context_window": entry.get("context_length") or None,
        "max_output_tokens": (entry.get("top_provider") or {}).get("max_completion_tokens") or None,
        "attachments": media and [kind for kind in ("image", "audio", "video", "file") if kind in media],
        "parameters": parameters,
        **_reasoning(entry.get("reasoning"), "reasoning" in parameters),
    }
    return replace(msgspec.convert(fields, ModelCapabilities), prices=_prices(entry.get("pricing") or {}))


def _reasoning(reasoning: dict[str, Any] | None, is_parameter: bool) -> dict[str, Any]:
    if reasoning is None:
        # A router has no such object either, and passes the setting on.
        return {} if is_parameter else {"efforts": []}
    levels = reasoning.get("supported_efforts") or EFFORTS
    mandatory = bool(reasoning.get("mandatory"))
    return {
        "efforts": ["off"] * (not mandatory) + [level for level in EFFORTS[1:] if level in levels],
        "budgets": (1, None) if reasoning.get("supports_max_tokens") else False,
        "reasons_by_default": mandatory or bool(reasoning.get("default_enabled")),
    }


def _prices(pricing: dict[str, Any]) -> tuple[Price, ...]:
    prices = []
    try:
        tiers = [{"min_prompt_tokens": 0}, *(pricing.get("overrides") or ())]
        for tier in sorted(tiers, key=lambda tier: tier["min_prompt_tokens"]):
            per_token = pricing | tier
            rates: dict[str, Any] = {
                ours: Decimal(per_token[theirs]).scaleb(6)
                for ours, theirs in _RATES.items()
                if per_token.get(theirs)
            }
            prices.append(Price(**rates, above=int(tier["min_prompt_tokens"])))
    except (*UNREADABLE, ArithmeticError):
        return ()  # A router's price is -1, and a tier may have a condition that we cannot judge.
    return tuple(prices)


def _host(entry: dict[str, Any]) -> tuple[Host, list[str]]:
    choices = entry.get("supports_tool_choice") or {}
    fields = {
        "name": entry["provider_name"],
        "tag": entry["tag"],
        "context_window": entry.get("context_length") or None,
        "max_output_tokens": entry.get("max_completion_tokens") or None,
        "tool_choices": [c for c in TOOL_CHOICES if choices.get("function" if c == "named" else c, True)],
    }
    return msgspec.convert(fields, Host), msgspec.convert(entry["supported_parameters"], list[str])


def _with_hosts(model: ModelCapabilities, document: bytes) -> ModelCapabilities:
    try:
        listed = msgspec.json.decode(document, type=list[tuple[Host, frozenset[str]]])
    except UNREADABLE:
        return model
    rules, hosts = table.families("gateway_hosts"), []  # What the metadata leaves out about a host.
    for host, taken in listed:
        lacks = tuple(name for name in model.parameters or () if name not in taken)
        hosts.append(replace(host, lacks=lacks, **rules.get(host.slug, {})))
    return replace(model, hosts=tuple(dict.fromkeys(hosts)))
