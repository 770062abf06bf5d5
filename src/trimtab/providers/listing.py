"""A provider's list of models, page by page."""

from collections.abc import Callable
from urllib.parse import urlencode

import msgspec
from msgspec import Struct

from trimtab.core.errors import ConfigurationError
from trimtab.core.model_errors import ModelError
from trimtab.core.routes import InferenceInfo, ModelInfo
from trimtab.core.tracebacks import hides_locals
from trimtab.providers.key import Headers
from trimtab.providers.registry import Provider
from trimtab.wire.messages import VERSION_HEADER

MAX_PAGES = 1000
API_FAMILIES = {
    "chat": "openai_chat",
    "responses": "openai_responses",
    "messages": "anthropic_messages",
    "gemini": "gemini_generate_content",
}


class _Entry(Struct):
    """The names that the providers have between them for a model's id and limits."""

    id: str | None = None
    slug: str | None = None
    name: str | None = None
    aliases: tuple[str, ...] | None = None
    context_window: float | None = None
    context_length: float | None = None
    max_context_length: float | None = None
    max_input_tokens: float | None = None
    inputTokenLimit: float | None = None
    max_completion_tokens: float | None = None
    max_tokens: float | None = None
    outputTokenLimit: float | None = None


class _Page(Struct):
    # Ollama says `"data": null` when it has no models.
    data: list[_Entry] | None | msgspec.UnsetType = msgspec.UNSET
    models: list[_Entry] | None | msgspec.UnsetType = msgspec.UNSET
    has_more: bool | None = None
    last_id: str | None = None
    nextPageToken: str | None = None


@hides_locals  # A page that is no list may echo the key.
def list_models(row: Provider, get: Callable[[str, Headers], bytes]) -> list[ModelInfo]:
    """The models in the provider's order, each once. `get` fetches a page, given its path and headers."""
    if row.models_path is None:
        raise ConfigurationError(f"{row.name} has no list of models. Look in its documentation instead.")
    is_messages, path = row.dialect == "messages", row.models_path
    found: dict[str, ModelInfo] = {}
    asked: set[str] = set()
    while path not in asked and len(asked) < MAX_PAGES:
        page, models = _read(row, get(path, (VERSION_HEADER,) if is_messages else ()), is_first=not asked)
        asked.add(path)
        found |= {model.id: model for model in models}
        if page.nextPageToken:
            query = {"pageToken": page.nextPageToken}
        elif page.has_more and (page.last_id or models):
            query = {"after_id" if is_messages else "after": page.last_id or models[-1].id}
        else:
            return list(found.values())
        path = row.models_path + ("&" if "?" in row.models_path else "?") + urlencode(query)
    raise _unreadable(row, f"its pages repeat, or number over {MAX_PAGES}")


def _read(row: Provider, body: bytes, is_first: bool) -> tuple[_Page, list[ModelInfo]]:
    try:
        decoded: _Page | list[_Entry] = msgspec.json.decode(body, type=_Page | list[_Entry])
    except (ValueError, RecursionError) as error:
        raise _unreadable(row, str(error)) from None
    page = _Page(decoded) if isinstance(decoded, list) else decoded  # Together sends a bare array.
    entries = page.models if page.data is msgspec.UNSET else page.data
    if entries is msgspec.UNSET and is_first:  # Google leaves an empty list out, as on a last page.
        raise _unreadable(row, "it has neither 'data' nor 'models'")
    return page, [_model(row, entry) for entry in entries or ()]


def _model(row: Provider, entry: _Entry) -> ModelInfo:
    if not (id := entry.id or entry.slug or (entry.name or "").removeprefix("models/")):
        raise _unreadable(row, "a model has no id")
    windows = entry.context_window, entry.context_length, entry.max_context_length
    window = _first_limit(*windows, entry.max_input_tokens, entry.inputTokenLimit)
    output = _first_limit(entry.max_completion_tokens, entry.max_tokens, entry.outputTokenLimit)
    limits = InferenceInfo(context_window=window, max_output_tokens=output) if window or output else None
    return ModelInfo(id, row.name, API_FAMILIES[row.dialect], entry.aliases or (), inference=limits)


def _unreadable(row: Provider, why: str) -> ModelError:
    message = f"Cannot read {row.name}'s list of models: {why}. Check its base URL."
    return ModelError(message, kind="invalid_reply", delivery="completed", provider=row.name)


def _first_limit(*limits: float | None) -> int | None:
    return next((int(limit) for limit in limits if limit and limit >= 1), None)
