"""What follows a failed attempt: the next model, a wait, a request fitted differently, or the end."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from msgspec.structs import replace

from trimtab.client.state import Again, Progress, Target
from trimtab.core.errors import ModelError
from trimtab.core.request import Request
from trimtab.core.response import Adjustment
from trimtab.fit import Fallback, Fitted, host_slug

FIRST_DELAY = 0.5
LONGEST_BACKOFF = 8.0
LONGEST_SERVER_DELAY = 60.0
_DROP_BLOCK = {"prefix_mismatch_behavior": "drop_block"}
_REJECTION_PHRASES = ("does not match the expected schema", "failed_generation")
_ABOUT_THOUGHTS = r"(?i)reasoning[. ]summar|thinking\S*\.display|include_?thoughts"


def after_failure(
    error: ModelError, progress: Progress, targets: Sequence[Target], retries: int, jitter: float
) -> Again | ModelError:
    """All models draw on one budget, yet moving to a model that has not been tried is always allowed."""
    if not error.retryable:
        if progress.fallback.hide_reasoning or not _refuses_thoughts(error):
            return error
        return Again(replace(progress, fallback=replace(progress.fallback, hide_reasoning=True)))
    failures = progress.failures + 1
    if progress.target + 1 < len(targets):
        failed, following = targets[progress.target : progress.target + 2]
        cause = error.kind if error.status is None else f"{error.kind}, HTTP {error.status}"
        moved = Adjustment("model", failed.name, following.name, f"{failed.name} failed: {cause}")
        fallback = Fallback(release_schema=progress.fallback.release_schema)
        progress = replace(progress, fallback=fallback, adjustments=(*progress.adjustments, moved))
        return Again(replace(progress, target=progress.target + 1, failures=failures))
    if failures > retries or (error.retry_after or 0) > LONGEST_SERVER_DELAY:
        return error
    if error.retry_after is not None:
        # Never early, and spread a little, since every caller was told the same delay.
        delay = error.retry_after * (1 + jitter / 10)
    else:
        doublings = min(max(progress.failures - progress.target, 0), 10)
        delay = min(FIRST_DELAY * 2**doublings, LONGEST_BACKOFF) * (1 - jitter / 2)
    return Again(replace(progress, failures=failures), delay)


def _refuses_thoughts(error: ModelError) -> bool:
    """OpenAI gives reasoning summaries only to verified organizations, and not for every model."""
    return error.status == 400 and re.search(_ABOUT_THOUGHTS, str(error)) is not None


def draw_jitter() -> float:
    """From 0 to 1. `random` would give equally seeded workers equal delays, and disturb their sequence."""
    return int.from_bytes(os.urandom(2)) / 0xFFFF


def is_rejection(error: ModelError) -> bool:
    """Whether a host refused what the model wrote under a schema, as against the schema itself."""
    if error.provider_code == "json_validate_failed":
        return True
    return error.status == 200 and any(phrase in str(error) for phrase in _REJECTION_PHRASES)


def after_rejection(error: ModelError, progress: Progress, request: Request, target: Target) -> Progress:
    """Try the pinned hosts after the one that rejected, then no format. Each step uses up a host."""
    fallback = progress.fallback
    routing = (request.extra or {}).get("provider")
    order = routing.get("order") or () if target.intent.providers and isinstance(routing, dict) else ()
    order = [host for host in order if host not in fallback.ignore_hosts]
    named = host_slug(str(error).partition("Upstream error from ")[2].partition(":")[0], target.capabilities)
    pins = [host for host in order if host.partition("/")[0].lower() == named.lower()]
    # With fallbacks allowed, the rejecter need not be pinned. Only one such host gets a step of its own.
    is_listed = any(host.slug == named for host in target.capabilities.hosts)
    is_unpinned = is_listed and not pins and not fallback.ignore_hosts
    rejecter = named if is_unpinned else next(iter(pins or order), None)
    if order and rejecter and rejecter != order[-1]:
        fallback = replace(fallback, ignore_hosts=(*fallback.ignore_hosts, rejecter))
    else:
        fallback = replace(fallback, ignore_hosts=(), no_format=True)
    return replace(progress, fallback=fallback)


def malformed(error: ModelError) -> ModelError:
    return ModelError(
        f"{error.provider} rejected what the model wrote, also when no output format was sent. "
        f"Simplify the answer type, or use another model. The last rejection: {error}",
        kind="invalid_reply",
        delivery=error.delivery,
        status=error.status,
        provider=error.provider,
        provider_code=error.provider_code,
        partial=error.partial,
    )


def is_stale_reasoning(error: ModelError) -> bool:
    """Newer Claude models tie their reasoning to the system prompt, tools and messages before it."""
    return error.status == 400 and "bound to a different conversation" in str(error)


def dropping_stale_reasoning(fitted: Fitted) -> Fitted:
    """Ask the provider to leave such reasoning out, since the same request can never succeed."""
    request, extra = fitted.request, fitted.request.extra or {}
    # The option sits beside a thinking type, and these models think by default.
    default = {"type": "adaptive"} if request.reasoning is None and request.reasoning_budget is None else {}
    thinking = {**default, **(extra.get("thinking") or {}), "block_binding": _DROP_BLOCK}
    reason = "the provider drops reasoning from before a change to the system prompt, tools or history"
    return replace(
        fitted,
        request=replace(request, extra={**extra, "thinking": thinking}),
        adjustments=(
            *fitted.adjustments,
            Adjustment("thinking", None, {"block_binding": _DROP_BLOCK}, reason),
        ),
    )
