"""Which of a gateway's hosts get a request, and what that leaves of the model's capabilities."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from trimtab.core.quirks import SAMPLING
from trimtab.core.request import Grammar
from trimtab.fit.capabilities import TOOL_CHOICES, Host, ModelCapabilities
from trimtab.fit.checked import check_provider_names, suggestion
from trimtab.fit.draft import Draft
from trimtab.fit.intent import ProviderOrder

_GRAMMAR_PARAMETERS: dict[Grammar, str] = {"schema": "structured_outputs", "json": "response_format"}


def route(draft: Draft, reach: int) -> tuple[list[str], list[str]]:
    """Write the routing object for the first `reach` pins, and narrow the draft's capabilities to them.

    Returns the pins that are sent, and those that are held back.
    """
    wanted, hosts = draft.intent.providers or ProviderOrder(), draft.capabilities.hosts
    asked, provider = list(wanted.order or ()), draft.row.name
    check_provider_names(draft.intent.provider_rules, {provider}.union(*map(_names, hosts)))
    if draft.quirks.metadata != "openrouter":
        if any(pin.lower() != provider for pin in asked):
            raise draft.refuse(
                f"cannot be pinned to {', '.join(asked)}, as {provider} has no hosts to "
                "choose among. In the profile, put `providers` under the models that it is meant for."
            )
        _apply_rules(draft, [provider])
        return [], []

    for pin in asked:
        if hosts and not _named(hosts, [pin]):
            choices = suggestion(pin, sorted({host.slug for host in hosts}))
            raise draft.refuse(f"has no host {pin!r}, which the profile pins. {choices}")
    if asked and not hosts:
        draft.adjust("providers", None, asked, "no list of hosts could be read to check the pin")

    ignore = _slugs(hosts, draft.fallback.ignore_hosts)
    pins = _pins_after(_slugs(hosts, asked), ignore)
    able = _able(draft, bool(draft.tools))
    usable = [pin for pin in pins if not hosts or _named(able, [pin])]
    if pins and not usable and wanted.allow_fallbacks is False:
        raise draft.refuse(f"takes no tools at {', '.join(pins)}. Pin another host, or allow fallbacks.")
    held = usable[reach:]
    order = pins[: pins.index(held[0])] if held else pins

    # Hosts that are not pinned come after those that are held back.
    fallbacks = False if held else wanted.allow_fallbacks
    routing: dict[str, Any] = {"order": order, "allow_fallbacks": fallbacks, "ignore": ignore}
    if routing := {key: value for key, value in routing.items() if value not in (None, [])}:
        draft.add_raw({"provider": routing})
    if ignore:
        draft.adjust("providers", asked, routing, "an earlier host failed")
    elif held:
        draft.adjust("providers", asked, routing, f"{held[0]} needs another request, sent if this fails")

    pinned = _named(able, order)
    _narrow(draft, pinned)
    _apply_rules(draft, [provider, *order, *(name for host in pinned for name in _names(host))])
    return order, held


def note_ignorable(draft: Draft) -> None:
    """With no pin any host may get the request, and a host ignores in silence what it does not take."""
    routing = draft.raw.get("provider")
    if isinstance(routing, dict) and any(map(routing.get, ("order", "only", "require_parameters"))):
        return
    sent = {name for name, value in (draft.fields | draft.raw).items() if value not in (None, ())}
    if "reasoning_budget" in sent:
        sent.add("reasoning")
    if output := draft.fields.get("output"):
        sent.add(_GRAMMAR_PARAMETERS["json" if output.schema is None else "schema"])
    if lacking := [host for host in _able(draft, "tools" in sent) if sent.intersection(host.lacks)]:
        fields = sorted(sent & {name for host in lacking for name in host.lacks})
        reason = (
            f"these hosts would ignore some of them: {', '.join(sorted({host.slug for host in lacking}))}. "
            "Pin a host, or pass extra={'provider': {'require_parameters': True}}"
        )
        draft.adjust("providers", None, fields, reason)


def host_slug(name: str, capabilities: ModelCapabilities) -> str:
    """The routing slug of the host that an error names, such as `google-vertex` for `Google`."""
    return _slugs(capabilities.hosts, [name])[0]


def _able(draft: Draft, has_tools: bool) -> list[Host]:
    """The gateway itself passes over a host that cannot take a request's tools."""
    return [host for host in draft.capabilities.hosts if not (has_tools and "tools" in host.lacks)]


def _names(host: Host) -> set[str]:
    return {host.name.lower(), host.tag.lower(), host.slug.lower()}


def _named(hosts: Iterable[Host], names: Iterable[str]) -> list[Host]:
    lowered = {name.lower() for name in names}
    return [host for host in hosts if lowered & _names(host)]


def _slugs(hosts: Sequence[Host], names: Iterable[str]) -> list[str]:
    """Routing takes slugs, and a lower-cased name is not always one. A full tag pins one variant."""
    slugs = []
    for name in names:
        found = _named(hosts, [name])
        slugs += [host.tag if host.tag.lower() == name.lower() else host.slug for host in found] or [name]
    return list(dict.fromkeys(slugs))


def _pins_after(pins: list[str], ignored: Sequence[str]) -> list[str]:
    """The gateway reached a host only because those before it had failed."""
    gone = {slug.lower() for slug in ignored}
    tried = [i for i, pin in enumerate(pins) if gone & {pin.lower(), pin.lower().partition("/")[0]}]
    return pins[tried[-1] + 1 :] if tried else pins


def _narrow(draft: Draft, pinned: Sequence[Host]) -> None:
    """Keep what each of these hosts takes, so that none is passed over or ignores a setting."""
    model = draft.capabilities
    if model.parameters is None:
        return
    lacking = {name: host.name for host in pinned for name in host.lacks}
    listed = tuple(name for name in model.parameters if name not in lacking)
    for name in (*SAMPLING, "stop", "tools", "reasoning"):
        if name in lacking:
            draft.unsupported[name] = f"the host {lacking[name]} does not take it"
        elif name not in listed:
            draft.unsupported[name] = "the model is not listed as taking it"

    choices = set(model.tool_choices if "tool_choice" in listed else ())
    choices = choices.intersection(*(host.tool_choices for host in pinned))
    if model.hosts:
        choices &= {choice for host in model.hosts for choice in host.tool_choices}
    limits = [host.max_output_tokens for host in pinned if host.max_output_tokens]
    windows = [host.context_window for host in pinned if host.context_window]
    draft.pinned_window = min(windows, default=None)
    # Any host may get an unpinned request, so the schema is written for the one that takes least.
    subsets = [host.schema_subset for host in pinned or model.hosts if host.schema_subset]
    draft.capabilities = replace(
        model,
        parameters=listed,
        hosts=tuple(pinned or model.hosts),
        tool_choices=tuple(choice for choice in TOOL_CHOICES if choice in choices),
        # The gateway passes over a host that the prompt does not fit.
        context_window=max(windows, default=model.context_window),
        max_output_tokens=min(limits, default=model.max_output_tokens),
        grammars=tuple(g for g in model.grammars if _GRAMMAR_PARAMETERS.get(g) in listed),
        schema_subset=subsets[0] if subsets else model.schema_subset,
        schema_with_tools=all(host.schema_with_tools for host in pinned) and model.schema_with_tools,
    )


def _apply_rules(draft: Draft, names: Iterable[str]) -> None:
    lowered = {name.lower() for name in names}
    for name, rules in draft.intent.provider_rules.items():
        if name.lower() not in lowered:
            continue
        model = draft.capabilities
        if rules.schema_subset:
            model = replace(model, schema_subset=rules.schema_subset)
        if draft.intent.operation in rules.json_operations:
            model = replace(model, grammars=tuple(g for g in model.grammars if g != "schema"))
            draft.unsupported["schema"] = "the profile says that this provider rejects the operation's schema"
        draft.capabilities = model
