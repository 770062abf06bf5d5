"""What a provider's failure means: decided by its code first, and by the HTTP status second."""

import re
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from trimtab.core.errors import RETRYABLE_KINDS, ContextOverflowError, ErrorKind, ModelError
from trimtab.wire.limits import BadReply, parse

MAX_QUOTE = 1500
"""Characters of a provider's own text in an error message."""
_MAX_BODY = 2**20

_NO_CREDIT = (
    "insufficient_quota credit_balance_exhausted organization_spend_limit_exceeded "
    "project_spend_limit_exceeded organization_usage_limit_exceeded billing_error "
    "billing_hard_limit_reached billing_not_active enforced_spend_limit_reached "
    "contract_spend_limit_reached exceeded_current_quota_error usage_limit_reached usage_not_included 1113"
).split()
_BAD_KEY = (
    "API_KEY_INVALID UNAUTHENTICATED authentication_error invalid_authentication_error invalid_api_key"
).split()
_OVERFLOW = (
    "context_length_exceeded exceed_context_size_error too_many_prompt_tokens model_context_window_exceeded"
).split()
_REFUSED = (
    "invalid_request_error invalid_prompt content_filter permission_error not_found_error model_not_found "
    "request_too_large INVALID_ARGUMENT FAILED_PRECONDITION PERMISSION_DENIED NOT_FOUND"
).split()
_RATE = "rate_limit_exceeded rate_limit_error rate_limit_reached_error slow_down RESOURCE_EXHAUSTED".split()
_TRANSIENT = (
    "server_error server_is_overloaded overloaded_error engine_overloaded_error api_error timeout_error "
    "INTERNAL UNAVAILABLE DEADLINE_EXCEEDED"
).split()

_BY_CODE: dict[str, ErrorKind] = {
    **dict.fromkeys(_NO_CREDIT + _BAD_KEY + _OVERFLOW + _REFUSED, "rejected"),
    **dict.fromkeys(_RATE, "rate_limited"),
    **dict.fromkeys(_TRANSIENT, "overloaded"),
}
_BY_STATUS: dict[int, ErrorKind] = {
    408: "timed_out",
    429: "rate_limited",
    # 520 to 524 are a content delivery network's words for 502 and 504.
    **dict.fromkeys((500, 502, 503, 504, 520, 521, 522, 523, 524, 529), "overloaded"),
}
# Most servers have no code for an overflow, so here alone the prose is read.
_OVERFLOW_PROSE = (
    r"(?i)(prompt|input) (is )?too long|maximum (context|prompt) length|max context length"
    r"|exceeds? (the )?(model's |available )?context (window|size|length|limit)"
    r"|input token count.{0,40} exceeds|exceeded model token limit|prompt exceeds max length"
    r"|longer than the (maximum model|model's context) length|reduce the length of the messages"
)


def classify(status: int, headers: Mapping[str, str], body: bytes, *, provider: str) -> ModelError:
    """The error for a failed exchange. With status 200, `body` is an error found inside a reply."""
    error = _error_object(body[:_MAX_BODY])
    said = quoted(_prose(error))
    codes = _codes(error)
    # Inside a 200, the status that the failure would have had is often given as a number.
    meant = status if status >= 300 else _embedded_status(error)
    kind = _kind(codes, meant)
    details = _objects(error.get("details"))
    daily = any("PerDay" in str(v.get("quotaId")) for d in details for v in _objects(d.get("violations")))
    overflow = any(code in _OVERFLOW for code in codes) or (
        kind not in RETRYABLE_KINDS and re.search(_OVERFLOW_PROSE, said) is not None
    )
    if daily or overflow:
        kind = "rejected"

    code = next((code for code in codes if code in _BY_CODE and code != "invalid_request_error"), None)
    code = code or next(iter(codes), None)
    if code == "content_filter":
        said = f"Provider content filter blocked the prompt: {said}"
    what = f"answered HTTP {status}" if status >= 300 else "reported an error in its reply"
    message = f"{provider} {what}{f' ({code})' if code else ''}: {said or 'no reason given'}"
    if advice := _advice(codes, meant, overflow, daily):
        message = f"{message.rstrip('.')}. {advice}"
    return (ContextOverflowError if overflow else ModelError)(
        message,
        kind=kind,
        delivery="completed",
        status=status,
        retry_after=_retry_after(headers, details),
        provider=provider,
        provider_code=code,
    )


def quoted(text: str, limit: int = MAX_QUOTE) -> str:
    """A provider's words on one bounded line, with nothing that a terminal would act on."""
    words = "".join([c if c.isprintable() else " " for c in text[:limit]]).split()
    # Whole words only: part of an echoed key would escape redaction.
    return " ".join(words if len(text) <= limit else [*words[:-1], "..."])


def _error_object(body: bytes) -> dict[str, Any]:
    try:
        value = parse(msgspec.json.decode, body)
    except BadReply:
        value = None
    if isinstance(value, list) and value:
        value = value[0]  # Google's streaming endpoints put their error in an array.
    if not isinstance(value, dict):
        return {"message": body.decode(errors="replace")}
    for key in ("response", "error"):
        if isinstance(value.get(key), dict):
            value = value[key]
    return dict(value)


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _prose(error: dict[str, Any]) -> str:
    found = [error.get(key) for key in ("message", "Message", "error", "detail")]
    # OpenRouter's own message is a stock phrase; the host's is in `raw`.
    found += [metadata.get("raw") for metadata in _objects(error.get("metadata"))]
    return ": ".join([x if isinstance(x, str) else msgspec.json.encode(x).decode() for x in found if x])


def _codes(error: dict[str, Any]) -> list[str]:
    """The provider's words for the failure, the most specific first."""
    inner = _objects(error.get("details")) + _objects(error.get("metadata"))
    found = [item.get(key) for item in inner for key in ("error_code", "reason", "error_type")]
    found += [error.get(key) for key in ("code", "status", "type")]
    if error.get("code") == 1113:
        found.insert(0, "1113")
    return [quoted(code, 80) for code in found if isinstance(code, str) and code not in ("", "error")]


def _embedded_status(error: dict[str, Any]) -> int | None:
    for key in ("code", "status_code", "status"):
        if re.fullmatch("[45][0-9][0-9]", str(error.get(key))):
            return int(error[key])
    return None


def _kind(codes: list[str], status: int | None) -> ErrorKind:
    by_status = "other" if status is None else _BY_STATUS.get(status, "rejected")
    for code in codes:
        # Some servers stamp every failure with one of these two, a bad key or a rate limit included.
        if (code == "api_error" and status) or (code == "invalid_request_error" and status in (408, 429)):
            continue
        if kind := _BY_CODE.get(code):
            return by_status if kind == "overloaded" and by_status in RETRYABLE_KINDS else kind
    if status is None and any(re.search("(?i)rate.?limit", code) for code in codes):
        return "rate_limited"
    return by_status


def _advice(codes: list[str], status: int | None, overflow: bool, daily: bool) -> str:
    if overflow:
        return "Shorten the conversation, or use a model with a larger context window."
    if daily or status == 402 or any(code in _NO_CREDIT for code in codes):
        return "Trying again soon will not help: check the account's credit and quota."
    if status == 401 or any(code in _BAD_KEY for code in codes):
        return "Check the key for this provider."
    if status == 404:
        return "Check the model id and the base URL."
    if status is not None and status < 400:
        return "Redirects are not followed: give the final address as the base URL."
    return ""


def _retry_after(headers: Mapping[str, str], details: list[dict[str, Any]]) -> float | None:
    header = headers.get("retry-after", "")
    milliseconds = _number(headers.get("retry-after-ms", ""))
    delays = [
        # Azure sends 0 ms beside a Retry-After of 1 s.
        None if milliseconds is None or (header and not milliseconds) else milliseconds / 1000,
        _number(header),
        *[_number(str(detail.get("retryDelay")).removesuffix("s")) for detail in details],
    ]
    delay = next((delay for delay in delays if delay is not None), None)
    return _until(header) if delay is None and header else delay


def _number(text: str) -> float | None:
    return float(text) if re.fullmatch(r"[0-9]{1,15}(\.[0-9]*)?", text.strip()) else None


def _until(date: str) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    try:
        fields = parsedate_tz(date)
        return None if fields is None else max(0.0, mktime_tz(fields) - time.time())
    except (ValueError, OverflowError):
        return None
