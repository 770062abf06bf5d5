"""What a caller wants of a call, before any model is considered: its keywords, laid over a profile."""

import os
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from trimtab.core.errors import ConfigurationError
from trimtab.core.model_errors import ModelError
from trimtab.core.quirks import SchemaSubset
from trimtab.core.request import Effort, Grammar, ProviderTool, ProviderToolName, ServiceTier, Settings
from trimtab.fit.capabilities import Record, Tokens
from trimtab.fit.checked import check_model_names, checked
from trimtab.wire.encoding import merged

_Stop = Annotated[str, Meta(min_length=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class ProviderOrder(Record, frozen=True, kw_only=True):
    """Which of a gateway's hosts to try, and whether it may go on to others."""

    order: tuple[str, ...] | None = None
    allow_fallbacks: bool | None = None


class ProviderRules(Record, frozen=True, kw_only=True):
    """What a provider, or a gateway's host, is known to refuse."""

    json_operations: tuple[str, ...] = ()
    """Operations whose schema it rejects. They go to it in JSON mode."""
    schema_subset: SchemaSubset | None = None


class OperationSettings(Record, frozen=True, kw_only=True):
    """None means not set here."""

    reasoning: Effort | None = None
    reasoning_budget: Tokens | None = None
    max_output_tokens: Tokens | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    stop: _Stop | tuple[_Stop, ...] | None = None
    grammar: Grammar | None = None
    prompt_cache: bool | None = None
    extra: dict[str, Any] | None = None
    providers: ProviderOrder | None = None
    top_k: Tokens | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    service_tier: ServiceTier | None = None


class ModelSettings(OperationSettings, frozen=True, kw_only=True):
    operations: dict[str, OperationSettings] = {}


class Profile(Record, frozen=True, kw_only=True):
    """Default settings by model and operation, so that they can live outside the code."""

    default: ModelSettings = msgspec.field(default_factory=ModelSettings)
    models: dict[str, ModelSettings] = {}
    """By `provider:model`, or by the model's id alone."""
    providers: dict[str, ProviderRules] = {}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Profile":
        """Read a TOML file."""
        import tomllib

        name = os.path.expanduser(path)
        try:
            with open(name, encoding="utf-8-sig") as file:
                text = file.read()
            data = tomllib.loads(text)
        except OSError as error:
            raise ConfigurationError(f"Cannot read the profile {name}: {error.strerror}.") from None
        except UnicodeError:
            raise ConfigurationError(f"The profile {name} is not UTF-8 text. Save it as UTF-8.") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            number = str(error).partition("(at line ")[2].partition(",")[0]
            # ascii() shows the curly quote or no-break space that is so often the cause.
            line = ": " + ascii(text.split("\n")[int(number) - 1][:200]) if number.isdigit() else ""
            raise ConfigurationError(
                f"The profile {name} is not valid TOML. {error}{line}. "
                'Text and model names need straight quotes, as in [models."openai:gpt-5.4"].'
            ) from None
        return cls.from_dict(data, f"the profile {name}")

    @classmethod
    def from_dict(cls, data: dict[str, Any], name: str = "the profile") -> "Profile":
        """Takes the same shape as the file. `name` is for error messages."""
        for key in data.keys() & set(ModelSettings.__struct_fields__) - {"providers"}:
            raise ConfigurationError(f"In {name}: {key!r} is outside any section. Put it under [default].")
        try:
            return checked(data, cls)
        except ValueError as error:
            raise ConfigurationError(f"In {name}: {error}") from None

    def layers(self, provider: str, model: str, operation: str | None) -> list[dict[str, Any]]:
        """The settings that apply to a call, weakest first."""
        sections = [self.default, self.models.get(model), self.models.get(f"{provider}:{model}")]
        layers = []
        for section in filter(None, sections):
            general = msgspec.to_builtins(section)
            by_operation = general.pop("operations", {})
            layers += [general, by_operation.get(operation, {})]
        return layers


class OperationIntent(OperationSettings, frozen=True, kw_only=True):
    """The caller's settings laid over the profile's. Run logs store it."""

    operation: str | None = None
    tool_choice: str | None = None
    timeout: Annotated[float, Meta(gt=0)] | None = None
    cache_by_default: bool = False
    """With `prompt_cache` unset, mark the cache where a model takes a mark, and say nothing elsewhere."""
    provider_rules: dict[str, ProviderRules] = {}
    provider_tools: tuple[ProviderToolName, ...] = ()

    @property
    def forces_tool(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")


_HOW_IT_IS_SERVED = (
    "max_output_tokens grammar prompt_cache providers logprobs top_logprobs service_tier operation timeout "
    "cache_by_default provider_rules"
).split()
ANSWER_SETTINGS = [name for name in OperationIntent.__struct_fields__ if name not in _HOW_IT_IS_SERVED]
"""The settings under which a stored answer no longer stands, once they change."""
_KEPT_APART = ("system", "tools", "headers")


def resolve_intent(settings: Settings, profile: Profile | None, provider: str, model: str) -> OperationIntent:
    """A value that no model takes is a `ModelError` of kind `invalid_request`."""
    given: dict[str, Any] = {k: v for k, v in settings.items() if v is not None and k not in _KEPT_APART}
    tools: Any = settings.get("tools") or ()
    if names := {tool.name for tool in tools if isinstance(tool, ProviderTool)}:
        given["provider_tools"] = sorted(names)
    if profile is not None:
        check_model_names(profile.models, provider, model, "the profile's models")
        given = _combine([*profile.layers(provider, model, given.get("operation")), given])
        given["provider_rules"] = msgspec.to_builtins(profile.providers)
    if isinstance(given.get("stop"), str):
        given["stop"] = (given["stop"],)
    try:
        # Through JSON, so that the intent is the same after a run log has held it.
        plain = msgspec.json.decode(msgspec.json.encode(given, enc_hook=_plain))
        # JSON writes NaN and infinity as null, which would read as not set.
        floats = {name: float(value) for name, value in given.items() if isinstance(value, float)}
        return checked(plain | floats, OperationIntent)
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelError(f"Invalid setting. {error}", kind="invalid_request", provider=provider) from None


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, float):
        return float(value)
    raise TypeError(f"A {type(value).__name__} is not a JSON value. Pass numbers, text, lists and dicts.")


def _combine(layers: list[dict[str, Any]]) -> dict[str, Any]:
    combined: dict[str, Any] = {}
    for layer in layers:
        # A level and a budget are one setting: neither may defeat the other from a weaker layer.
        if "reasoning" in layer:
            combined.pop("reasoning_budget", None)
        elif "reasoning_budget" in layer and combined.get("reasoning") == "off":
            del combined["reasoning"]
        combined = merged(combined, layer)
    return combined
