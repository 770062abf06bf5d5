"""The settings that are only lowered or left out: sampling, stops, the service tier and the cache mark."""

from trimtab.core.quirks import SAMPLING
from trimtab.fit.draft import Draft


def fit_sampling(draft: Draft) -> None:
    model, intent = draft.capabilities, draft.intent
    for name in SAMPLING:
        asked = getattr(intent, name)
        is_implied = name == "logprobs" and asked is None and intent.top_logprobs is not None
        if (wanted := is_implied or asked) is None or wanted is False:
            continue
        most = model.max_temperature if name == "temperature" else None
        refusal = _refusal(draft, name, wanted)
        draft.fields[name] = sent = None if refusal else wanted if most is None else min(wanted, most)
        if not is_implied:
            draft.adjust(name, wanted, sent, refusal or f"the model takes at most {most}")
    _fit_stop(draft)
    _fit_service_tier(draft)
    _fit_prompt_cache(draft)


def _refusal(draft: Draft, name: str, wanted: float) -> str | None:
    """Why a sampling setting cannot be sent at all."""
    model = draft.capabilities
    # A model that takes no sampling at all, or no `top_p` while it reasons, refuses the rarer settings too.
    kin = name if name in ("temperature", "seed") else "top_p"
    if name in draft.unsupported:
        return draft.unsupported[name]
    if kin in model.unsupported and "temperature" in model.unsupported:
        return "the model does not take it"
    if kin in draft.conflicts or (f"{name}_except_1" in draft.conflicts and wanted != 1):
        return "the model does not take it while it reasons"
    if name == "top_p" and model.one_sampler and draft.fields.get("temperature") is not None:
        return "the model takes temperature or top_p, not both"
    if name == "top_logprobs" and not draft.fields.get("logprobs"):
        return "it needs logprobs"
    if name == "seed" and draft.row.dialect == "gemini" and not -(2**31) <= wanted < 2**31:
        return "the provider takes only a seed of 32 bits"
    return None


def _fit_service_tier(draft: Draft) -> None:
    wanted = draft.intent.service_tier
    taken = () if "service_tier" in draft.unsupported else dict(draft.quirks.service_tiers or ())
    if wanted in taken:
        draft.fields["service_tier"] = wanted
    else:
        reason = f"the provider's tiers are {', '.join(taken)}" if taken else "no tier can be asked for here"
        draft.adjust("service_tier", wanted, None, reason, already_true=wanted in ("auto", "default"))


def _fit_stop(draft: Draft) -> None:
    if wanted := list(draft.intent.stop or ()):
        most = draft.capabilities.max_stops
        sent = [] if "stop" in draft.unsupported else wanted[:most]
        draft.fields["stop"] = tuple(sent)
        reason = draft.unsupported.get("stop", f"the model takes at most {most}")
        draft.adjust("stop", wanted, sent or None, reason)


def _fit_prompt_cache(draft: Draft) -> None:
    asked, prefix = draft.intent.prompt_cache, draft.quirks.cache_marks
    if prefix is not None and draft.model.startswith(prefix) and "prompt_cache" not in draft.unsupported:
        draft.fields["prompt_cache"] = draft.intent.cache_by_default if asked is None else asked
    elif asked:
        reason = "the provider takes no cache mark, and caches by itself where it can"
        draft.adjust("prompt_cache", True, None, reason, already_true=True)
