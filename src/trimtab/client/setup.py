"""What a model call is made of, and the checks on its arguments. `Client` and `Agent` share both. No I/O."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, cast

from msgspec import Struct

from trimtab.core.errors import ConfigurationError
from trimtab.core.hints import nearest
from trimtab.core.request import FunctionTool, JsonSchema, ProviderTool, Settings
from trimtab.core.text import well_formed
from trimtab.fit import ModelCapabilities, OperationIntent

Models = str | Sequence[str]
"""A model string, or a list of them to fall back through."""

_SETTINGS = (*Settings.__annotations__, "tools", "answer")
# Other libraries' names for our settings.
_KNOWN_AS = {
    **dict.fromkeys(["effort", "reasoning_effort", "thinking"], "reasoning"),
    **dict.fromkeys(["instructions", "system_prompt"], "system"),
    **dict.fromkeys(["max_tokens", "max_completion_tokens"], "max_output_tokens"),
    **dict.fromkeys(["output_type", "response_format", "response_model", "schema"], "answer"),
    "extra_body": "extra",
    "random_seed": "seed",
    "stop_sequences": "stop",
}
# `extra` is sent and stored, so it is advised only for fields that are known to belong in a request's body.
_BODY_FIELDS = ("logit_bias min_p parallel_tool_calls repetition_penalty verbosity").split()
_ADVICE = {
    **{name: f"To send a provider's own field, pass extra={{{name!r}: ...}}." for name in _BODY_FIELDS},
    **dict.fromkeys(["api_key", "api_keys"], "Keys belong to a client: Client(api_keys={provider: key})."),
    **dict.fromkeys(
        ["api_base", "base_url", "base_urls"],
        "Addresses belong to a client: Client(base_urls={provider: url}).",
    ),
    **dict.fromkeys(["max_retries", "num_retries", "retries"], "Pass it to a client: Client(retries=...)."),
    **dict.fromkeys(["default_headers", "extra_headers"], "Pass them as headers={name: value}."),
    "stream": "To stream a reply, call stream() or astream().",
}


# Run logs store the next two, so fields may be added but never changed.


class Target(Struct, frozen=True):
    """One model that a call may go to, with the settings and capabilities that apply to it."""

    provider: str
    model: str
    intent: OperationIntent
    capabilities: ModelCapabilities

    @property
    def name(self) -> str:
        return f"{self.provider}:{self.model}"


class Setup(Struct, frozen=True, omit_defaults=True):
    """All that decides a request's bytes, but the messages and the `RetryState`. It holds no key or URL."""

    targets: tuple[Target, ...]
    system: str | None = None
    tools: tuple[FunctionTool, ...] = ()
    answer_schema: JsonSchema | None = None


def check_names(given: Iterable[str], also: Collection[str] = (), advice: Mapping[str, str] = {}) -> None:
    """Refuse a keyword that is no setting. `also` and `advice` add the caller's own keywords and hints."""
    for name in given:
        if name not in _SETTINGS and name not in also:
            hint = {**advice, **_ADVICE}.get(name)
            if meant := _KNOWN_AS.get(name) or (not hint and nearest(name, (*_SETTINGS, *also), 0.8)):
                hint = f"Did you mean {meant!r}?"
            hint = hint or f"The settings are {', '.join(_SETTINGS)}."
            raise ConfigurationError(f"There is no setting named {name!r}. {hint}")


def checked_models(models: Models) -> tuple[str, ...]:
    if not isinstance(models, (list, tuple)):
        return (cast(str, models),)  # If it is not a string either, the router says so.
    if not models:
        raise ConfigurationError("The list of models is empty. Name at least one, as 'provider:model'.")
    return tuple(models)


def checked_system(system: object) -> str | None:
    if system is None:
        return None
    if isinstance(system, str):
        return well_formed(system)
    raise ConfigurationError(f"system must be a string, not a {type(system).__name__}.")


def checked_timeout(timeout: object) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, (int, float)) and not isinstance(timeout, bool) and 0 < timeout < float("inf"):
        return timeout
    raise ConfigurationError(f"timeout must be a finite number of seconds above 0, not {timeout!r}.")


def checked_tools(tools: object) -> Sequence[Any]:
    if tools is None:
        return ()
    if type(tools) is not list and (isinstance(tools, str | Mapping) or not isinstance(tools, Collection)):
        raise ConfigurationError(f"tools must be a list, not a {type(tools).__name__}. Write tools=[...].")
    return list(tools)


def split_tools(tools: Sequence[Any]) -> tuple[list[Any], list[ProviderTool]]:
    """The tools that the program runs, and those that the provider runs."""
    for tool in tools:
        if isinstance(tool, type) and issubclass(tool, ProviderTool):
            raise ConfigurationError(f"tools holds the class {tool.__name__}. Write {tool.__name__}().")
    ours = [tool for tool in tools if not isinstance(tool, ProviderTool)]
    return ours, [tool for tool in tools if isinstance(tool, ProviderTool)]


def hide_headers(settings: Any) -> Any:
    """Check `headers=` and hide its values, in place, before anything can raise with them in its frame."""
    if "headers" in settings:
        from trimtab.client.headers import checked_headers

        settings["headers"] = checked_headers(settings.pop("headers"))
    return settings
