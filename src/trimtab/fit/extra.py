"""The caller's raw fields, and the settings that they write over, which only the encoded body can show."""

from typing import Any

import msgspec
from msgspec.structs import replace

from trimtab.core.messages import Message
from trimtab.core.quirks import SAMPLING
from trimtab.core.request import Request
from trimtab.core.response import Adjustment
from trimtab.fit.draft import Draft
from trimtab.wire import codec

# These address the gateway and not the model, so no model lists them.
_GATEWAY_FIELDS = frozenset(
    "cache_control debug image_config max_tokens max_completion_tokens metadata modalities models plugins "
    "preset prompt_cache_key provider route service_tier session_id stream_options tools trace transforms "
    "usage user".split()
)
_SETTINGS = (*SAMPLING, *"max_output_tokens stop reasoning reasoning_budget tool_choice service_tier".split())


def with_extra(draft: Draft) -> Request:
    """The finished request.

    The caller's `extra` goes in last, less what a gateway would ignore in silence.
    """
    plain = Request(draft.model, extra=draft.raw or None, **draft.fields)
    listed, kept = draft.capabilities.parameters, {}
    for name, value in (draft.intent.extra or {}).items():
        if listed is None or name in listed or name in _GATEWAY_FIELDS:
            kept[name] = value
        else:
            draft.adjust(f"extra.{name}", value, None, "it is not among the model's listed parameters")
    if not kept:
        return plain
    draft.add_raw(kept)
    final = replace(plain, extra=draft.raw)
    _record_overrides(draft, plain, final)
    return final


def _record_overrides(draft: Draft, plain: Request, final: Request) -> None:
    """A setting owns the body fields that go when it does. Record each setting whose fields have changed."""

    def body(request: Request) -> dict[tuple[str, ...], Any]:
        encoder = codec(draft.row.dialect, request, draft.quirks, provider=draft.row.name, stream=False)
        return _leaves(msgspec.json.decode(encoder.encode([Message.user(".")])))

    before, after = body(plain), body(final)
    if not (changed := [path for path, value in before.items() if after.get(path) != value]):
        return
    asked = [(name, name, getattr(draft.intent, name)) for name in _SETTINGS]
    for field, setting, requested in [*asked, ("output", "grammar", draft.intent.grammar or "schema")]:
        if requested is None or getattr(plain, field) in (None, ()):
            continue
        without = body(replace(plain, **{field: () if field == "stop" else None}))
        if path := next((path for path in changed if without.get(path) != before[path]), None):
            requested = list(requested) if field == "stop" else requested
            draft.adjustments = [each for each in draft.adjustments if each.field != setting]
            reason = f"extra sets {'.'.join(path)} as well, and wins"
            draft.adjustments.append(Adjustment(setting, requested, after.get(path), reason))


def _leaves(value: Any) -> dict[tuple[str, ...], Any]:
    if not isinstance(value, dict):
        return {(): value}
    return {(key, *path): leaf for key, item in value.items() for path, leaf in _leaves(item).items()}
