"""What a provider's failure means. Nothing above the codecs reads a provider's codes or prose.

A code decides first and the HTTP status second. Prose is read only for failures that many servers have
no code for.
"""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from trimtab.core.model_errors import RETRYABLE_KINDS, Cause, ContextOverflowError, ErrorKind, ModelError
from trimtab.wire.limits import quoted

MAX_QUOTE = 1500
"""Characters of a provider's own text in an error message."""
_MAX_BODY = 2**20

_NO_CREDIT = (
    "insufficient_quota credit_balance_exhausted organization_spend_limit_exceeded "
    "project_spend_limit_exceeded organization_usage_limit_exceeded billing_error "
    "billing_hard_limit_reached billing_not_active enforced_spend_limit_reached "
    "contract_spend_limit_reached exceeded_current_quota_error usage_limit_reached usage_not_included 1113 "
    "insufficient_credits insufficient_balance payment_required Arrearage"
).split()
_BAD_KEY = (
    "API_KEY_INVALID UNAUTHENTICATED authentication_error invalid_authentication_error invalid_api_key"
).split()
_NO_MODEL = (
    "model_not_found model_decommissioned model_deprecated model_retired model_not_available unknown_model "
    "invalid_model DeploymentNotFound 1211"
).split()
_FILTERED = "content_filter content_policy_violation data_inspection_failed 1301".split()
_OVERFLOW = (
    "context_length_exceeded exceed_context_size_error too_many_prompt_tokens model_context_window_exceeded"
).split()
_REFUSED = (
    "invalid_request_error invalid_prompt permission_error not_found_error "
    "request_too_large INVALID_ARGUMENT FAILED_PRECONDITION PERMISSION_DENIED NOT_FOUND"
).split()
_RATE = "rate_limit_exceeded rate_limit_error rate_limit_reached_error slow_down RESOURCE_EXHAUSTED".split()
_TRANSIENT = (
    "server_error server_is_overloaded overloaded_error engine_overloaded_error api_error timeout_error "
    "INTERNAL UNAVAILABLE DEADLINE_EXCEEDED"
).split()

_BY_CODE: dict[str, ErrorKind] = {
    **dict.fromkeys(_NO_CREDIT + _BAD_KEY + _NO_MODEL + _FILTERED + _OVERFLOW + _REFUSED, "rejected"),
    **dict.fromkeys(_RATE, "rate_limited"),
    **dict.fromkeys(_TRANSIENT, "overloaded"),
}
_BY_STATUS: dict[int, ErrorKind] = {
    408: "timed_out",
    429: "rate_limited",
    # 409 is a lock that timed out. 520 to 524 are a content delivery network's words for 502 and 504.
    **dict.fromkeys((409, 500, 502, 503, 504, 520, 521, 522, 523, 524, 529), "overloaded"),
}
_CAUSE_BY_CODE: dict[str, Cause] = {
    **dict.fromkeys(_NO_CREDIT, "no_credit"),
    **dict.fromkeys(_BAD_KEY, "bad_key"),
    **dict.fromkeys(_NO_MODEL, "unknown_model"),
    **dict.fromkeys(_FILTERED, "content_filter"),
    **dict.fromkeys(("tool_use_failed", "output_parse_failed"), "bad_call"),
    "json_validate_failed": "bad_answer",
}
_ADVICE: dict[Cause | None, str] = {
    "no_credit": "Trying again soon will not help: check the account's credit and quota.",
    "bad_key": "Check the key for this provider.",
    "unknown_model": "Check the model id and the base URL.",
}

# Patterns for prose, all matched without regard to case.
_BAD_CALL_PROSE = (
    r"(error|failed) (in |while |to )?(pars|extract)\w* (the )?tool[ _]call"
    r"|tool call (parsing|validation) failed"
    r"|failed to call a function|model did not call a tool|but model called a tool"  # Groq, behind a gateway
    r"|failed to parse input at pos|output that does not match the expected \S+ format"  # llama.cpp
    r"|invalid diff: now finding less tool calls|^xml syntax error"  # llama.cpp, and Ollama's Qwen parser
    r"|unexpected tokens remaining in message header|validation errors? for list\[functiondefinition"  # vLLM
)
_BAD_ANSWER_PROSE = r"does not match the expected schema|failed_generation"
_NO_CREDIT_PROSE = (
    r"credit balance is too low|insufficient (account )?(balance|credits?|funds)|used all available credits"
    r"|have any credits|reached your specified .{0,20}usage limits|exceeded its monthly spending cap"
    r"|free-models-per-day|per day limit exceeded"
)
_GONE = r"(not found|does not exist|decommissioned|retired|no longer (available|supported|served))"
# Read only in a failure that waiting will not mend. The first that matches is the cause.
_CAUSE_BY_PROSE: dict[Cause, str] = {
    "stale_reasoning": r"bound to a different conversation",
    "thoughts_refused": r"reasoning[. ]summar|thinking\S*\.display|include_?thoughts",
    "bad_key": r"(incorrect|invalid) api key|api key (not valid|expired|was reported as leaked)",
    "content_filter": r"content (filtering|management) policy|violating our usage policy|input was flagged",
    "unknown_model": (
        rf"(^|: |the |this |requested )model(code)?:? (\S+ )?(is |was |has been )?{_GONE}"
        r"|(^|: )(invalid|unknown|no such) model(:| name| id|$)|not a valid model id"
        r"|supported api model names"
        r"|model identifier is invalid|no endpoints found for \S+$|model \S+ has been deprecated"
    ),
}
# A 404 that speaks of a model is about the model, unless it names something else that can be missing.
_MODEL_PROSE = r"\b(models?|deployment)\b"
_OTHER_THING_PROSE = r"(?<![\w-])(files?|images?|url|container|conversation|cached ?content|tool)\b"
_OVERFLOW_PROSE = (
    r"(prompt|input) (is )?too long|maximum (context|prompt) length|max context length"
    r"|exceeds? (the )?(model's |available )?context (window|size|length|limit)"
    r"|input token count.{0,40} exceeds|exceeded model token limit|prompt exceeds max length"
    r"|longer than the (maximum model|model's context) length|reduce the length of the messages"
    r"|`inputs` tokens \+ `max_new_tokens` must be"
)
# How embedding servers say that one text, or a request's texts together, are too much.
_SIZE_PROSE = (
    r"maximum input length|max(_tokens_per_request| \d+ tokens per request)|array length must be"  # OpenAI
    r"|split into more batches|too many (tokens|inputs) in|tokens, exceeding max"  # Mistral
    r"|too large to process|must have less than \d+|batch size.{0,40}(maximum|larger)"  # llama.cpp, TEI
    r"|at most \d+ requests can be|number of texts must be at most"  # Gemini, Cohere
)
_SHORTEN = "Shorten the conversation, or use a model with a larger context window."
_WINDOW = r"context length (?:is|of) (?:only )?(?P<window>\d+)"
# How servers give the sizes in an overflow: the window, and either the prompt or the total and the cap.
_SIZES = (
    r"(?P<prompt>\d+) \+ \d+ > (?P<window>\d+)",  # Anthropic
    r"must be <= (?P<window>\d+)\. given: (?P<prompt>\d+) `inputs`",  # Together, Hugging Face
    # OpenAI, DeepSeek, OpenRouter, SGLang and older vLLM
    _WINDOW + r".*?requested (?:about |a total of )?(?P<total>\d+) tokens"
    r".*?(?P<cap>\d+) (?:tokens )?(?:in|for) the (?:completion|output)",
    _WINDOW + r".*?(?:has|contains)(?: at least)? (?P<prompt>\d+) input tokens",  # vLLM
    r"passed (?P<prompt>\d+) input tokens.*?" + _WINDOW,  # vLLM
)


def classify(
    status: int, headers: Mapping[str, str], body: bytes, *, provider: str, now: float = 0
) -> ModelError:
    """The error for a failed exchange. With status 200, `body` is an error found inside a reply."""
    error = _error_object(body[:_MAX_BODY])
    said = quoted(_prose(error), MAX_QUOTE)
    codes = _codes(error)
    # Inside a 200, the status that the failure would have had is often given as a number.
    meant = status if status >= 300 else _embedded_status(error)
    kind = _kind(codes, meant)
    details = _objects(error.get("details"))
    daily = any("PerDay" in str(v.get("quotaId")) for d in details for v in _objects(d.get("violations")))
    lasting = kind not in RETRYABLE_KINDS

    cause = "no_credit" if daily else _stated_cause(codes, said, status, meant)
    overflow = cause is None and (
        any(code in _OVERFLOW for code in codes) or (lasting and _says(_OVERFLOW_PROSE, said))
    )
    if overflow or cause == "no_credit":
        kind = "rejected"
    else:
        cause = cause or (_cause_of_refusal(said, meant) if lasting else None)
        kind = _as_advised(kind, headers.get("x-should-retry"))
        if cause is None and meant == 429 and kind == "rejected":
            cause = "no_credit"  # A limit that waiting does not lift is a quota.

    code = next((code for code in codes if code in _BY_CODE and code != "invalid_request_error"), None)
    code = code or next(iter(codes), None)
    host = _host(error, said)
    room = _room(said) if overflow else None
    if code == "content_filter":
        said = f"Provider content filter blocked the prompt: {said}"
    what = f"answered HTTP {status}" if status >= 300 else "reported an error in its reply"
    message = f"{provider} {what}{f' ({code})' if code else ''}: {said or 'no reason given'}"
    if advice := _advice(cause, meant, overflow, room):
        message = f"{message.rstrip('.')}. {advice}"
    failure = (ContextOverflowError if overflow else ModelError)(
        message,
        kind=kind,
        delivery="completed",
        status=status,
        retry_after=_retry_after(headers, details, now),
        provider=provider,
        provider_code=code,
        cause=cause,
        host=host,
    )
    if isinstance(failure, ContextOverflowError):
        failure.room = room
    return failure


def size_complaint(error: ModelError) -> str | None:
    """The provider's words, if it refused a request for embeddings because of its size."""
    said = str(error).removesuffix(_SHORTEN).rstrip(". ")
    is_said = error.kind != "rate_limited" and _says(_SIZE_PROSE, said)
    return said if isinstance(error, ContextOverflowError) or error.status == 413 or is_said else None


def _error_object(body: bytes) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(body.decode(errors="replace"))
    except (ValueError, RecursionError):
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


def _as_advised(kind: ErrorKind, should_retry: str | None) -> ErrorKind:
    """The kind, once the server's own word on retrying is obeyed."""
    if kind in RETRYABLE_KINDS:
        return "rejected" if should_retry == "false" else kind
    return "overloaded" if should_retry == "true" else kind


def _says(pattern: str, said: str) -> bool:
    return re.search(pattern, said, re.IGNORECASE) is not None


def _stated_cause(codes: list[str], said: str, status: int, meant: int | None) -> Cause | None:
    """A cause that holds whether or not the failure looks like a passing one."""
    if cause := next((_CAUSE_BY_CODE[code] for code in codes if code in _CAUSE_BY_CODE), None):
        return cause
    if meant in (401, 402):
        return "bad_key" if meant == 401 else "no_credit"
    # The model's slips come first, since their messages quote what it wrote, which may be anything.
    if _says(_BAD_CALL_PROSE, said):
        return "bad_call"
    if status == 200 and _says(_BAD_ANSWER_PROSE, said):  # A 400 in these words is about the schema itself.
        return "bad_answer"
    return "no_credit" if _says(_NO_CREDIT_PROSE, said) else None


def _cause_of_refusal(said: str, status: int | None) -> Cause | None:
    said = re.sub(r"\w+://\S+", "", said)  # An attachment's address can hold any word.
    for cause, pattern in _CAUSE_BY_PROSE.items():
        if _says(pattern, said):
            return cause
    if status in (404, 410) and _says(_MODEL_PROSE, said) and not _says(_OTHER_THING_PROSE, said):
        return "unknown_model"
    return None


def _host(error: dict[str, Any], said: str) -> str | None:
    """The server behind OpenRouter that failed."""
    if named := re.search(r"Upstream error from ([^:]{1,40}):", said):
        return named[1]
    names = [metadata.get("provider_name") for metadata in _objects(error.get("metadata"))]
    return next((quoted(name, 40) for name in names if name and isinstance(name, str)), None)


def _room(said: str) -> int | None:
    """What the window leaves for output, if an overflow's message gives the sizes and the prompt fits."""
    said = re.sub(r"(?<=\d),(?=\d{3})", "", said)
    for pattern in _SIZES:
        if found := re.search(pattern, said, re.IGNORECASE):
            sizes = {name: int(digits) for name, digits in found.groupdict().items()}
            if f"at least {sizes['window'] + 1} tokens" in said:
                return None  # vLLM stopped counting at the first token too many, so the prompt may be longer.
            prompt = sizes["prompt"] if "prompt" in sizes else sizes["total"] - sizes["cap"]
            return sizes["window"] - prompt if prompt < sizes["window"] else None
    return None


def _advice(cause: Cause | None, status: int | None, overflow: bool, room: int | None) -> str:
    if room:
        return f"Set max_output_tokens to {room} or less, or shorten the conversation."
    if overflow:
        return _SHORTEN
    if cause is None and status == 404:
        return "Check the base URL, the model id, and any file or id that the request names."
    if status is not None and status < 400:
        return "Redirects are not followed: give the final address as the base URL."
    return _ADVICE.get(cause, "")


def _retry_after(headers: Mapping[str, str], details: list[dict[str, Any]], now: float) -> float | None:
    header = headers.get("retry-after", "")
    milliseconds = _number(headers.get("retry-after-ms", ""))
    delays = [
        # Azure sends 0 ms beside a Retry-After of 1 s.
        None if milliseconds is None or (header and not milliseconds) else milliseconds / 1000,
        _number(header),
        *[_number(str(detail.get("retryDelay")).removesuffix("s")) for detail in details],
    ]
    delay = next((delay for delay in delays if delay is not None), None)
    return _until(header, now) if delay is None and header else delay


def _number(text: str) -> float | None:
    return float(text) if re.fullmatch(r"[0-9]{1,15}(\.[0-9]*)?", text.strip()) else None


def _until(date: str, now: float) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    try:
        fields = parsedate_tz(date)
        return None if fields is None else max(0.0, mktime_tz(fields) - now)
    except (ValueError, OverflowError):
        return None
