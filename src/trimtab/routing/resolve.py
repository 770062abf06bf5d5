"""From a model string to a provider and a wire id: object, prefix, catalog, rule. No I/O."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from trimtab.core.errors import AmbiguousModelError, UnknownModelError
from trimtab.core.hints import nearest
from trimtab.core.routes import ModelInfo, RouteRule
from trimtab.providers.registry import Provider
from trimtab.routing.catalog import ModelRegistry, canonical

DEFAULT_RULES = (
    RouteRule("claude-", "anthropic", "Anthropic's Claude models"),
    RouteRule("gpt-", "openai", "OpenAI's GPT models; for gpt-oss, name a host, as in 'ollama:gpt-oss:20b'"),
    RouteRule("o1", "openai", "OpenAI's o-series"),
    RouteRule("o3", "openai", "OpenAI's o-series"),
    RouteRule("o4", "openai", "OpenAI's o-series"),
    RouteRule("sora-", "openai", "OpenAI's Sora models"),
    RouteRule("gemini-", "gemini", "Google's Gemini models"),
    RouteRule("veo-", "gemini", "Google's Veo models"),
    RouteRule("grok-", "xai", "xAI's Grok models"),
)

# What other libraries call these providers. Used only to word a suggestion.
_KNOWN_ELSEWHERE = {
    "azure-openai": "azure",
    "claude": "anthropic",
    "codex": "openai-codex",
    "google": "gemini",
    "google-genai": "gemini",
    "google-gla": "gemini",
    "google-vertex": "vertex",
    "grok": "xai",
    "hosted-vllm": "vllm",
    "ollama-chat": "ollama",
    "openai-responses": "openai",
    "vertex-ai": "vertex",
}


class Route(Struct, frozen=True):
    """The provider and wire id that a model string leads to, and the step that decided it."""

    provider: Provider
    model: str
    source: Literal["object", "prefix", "catalog", "rule"]
    rule: RouteRule | None = None
    model_info: ModelInfo | None = None


class Resolver(Struct, frozen=True):
    """All that routing consults: the providers, a catalog and rules."""

    providers: Mapping[str, Provider]
    catalog: ModelRegistry | None
    rules: Sequence[RouteRule]

    def route(self, model: object) -> Route:
        """The first step that matches. If none does, the error suggests a spelling."""
        if not isinstance(model, str) or not model:
            raise self._unknown(model, f"{model!r} is not a model. Pass a string such as 'openai:gpt-6-sol'.")
        name = plain(model)
        carried = getattr(model, "provider", None)
        carried = plain(carried) if isinstance(carried, str) else ""
        if row := self.providers.get(canonical(carried)):
            return Route(row, name, "object")

        head, _, rest = name.partition(":")
        if rest and (row := self.providers.get(canonical(head))):
            return Route(row, rest, "prefix")

        if matches := self.catalog.matches(name) if self.catalog else ():
            if len(matches) > 1:
                raise _ambiguous(name, matches)
            info = matches[0]
            return Route(self._row(name, info.provider, "The catalog"), info.id, "catalog", model_info=info)

        for tried, rule in enumerate(self.rules, 1):
            if name.startswith(rule.prefix):
                row = self._row(name, rule.provider, f"The rule for {rule.prefix!r}", self.rules[:tried])
                return Route(row, name, "rule", rule)

        note = f" Its provider attribute, {carried!r}, is not a known provider." if carried else ""
        searched = "prefix or rule" if self.catalog is None else "prefix, catalog entry or rule"
        message = f"No provider {searched} matches {name!r}.{note} {self._fix(name)}"
        raise self._unknown(name, message, self.rules)

    def _row(self, name: str, provider: str, who: str, tried: Sequence[RouteRule] = ()) -> Provider:
        if row := self.providers.get(canonical(provider)):
            return row
        raise self._unknown(
            name,
            f"{who} sends {name!r} to {provider!r}, which is not a known provider. "
            f"{suggestion(provider, self.providers)}Describe it as a Provider row, "
            "then pass that in providers= or construct a ProviderLM from it directly.",
            tried,
        )

    def _fix(self, name: str) -> str:
        tidy = name.strip().strip("\"'")
        for spelling in (tidy, tidy.lower()):
            if spelling != name and any(spelling.startswith(rule.prefix) for rule in self.rules):
                return f"Did you mean {spelling!r}?"
        # Whichever comes first is the separator: 'ollama/qwen3:4b', but 'grok:meta/llama'.
        head = tidy.partition(":")[0].partition("/")[0]
        separator, rest = tidy[len(head) : len(head) + 1], tidy[len(head) + 1 :].strip()
        if provider := likely_provider(head, self.providers):
            if rest:
                hosted = f" On OpenRouter it would be 'openrouter:{tidy}'." if separator == "/" else ""
                return f"Did you mean '{provider}:{rest}'?{hosted}"
            if provider == canonical(head.lower()):
                return f"That names a provider but no model: write '{provider}:<model>'."
        if self.catalog and (close := nearest(tidy, self.catalog.names())):
            return f"Did you mean {close!r}?"
        if head == "ft":
            return f"A fine-tune needs its provider first: write 'openai:{tidy}'."
        if separator == "/":
            return f"Put the provider first, as in 'openrouter:{tidy}', or 'local:{tidy}' to run it here."
        return f"Put the provider first, as in 'openai:{tidy}', 'openrouter:{tidy}' or 'ollama:{tidy}'."

    def _unknown(self, model: object, message: str, tried: Sequence[RouteRule] = ()) -> UnknownModelError:
        searched = self.catalog is not None and isinstance(model, str) and model != ""
        return UnknownModelError(message, model=model, rules_tried=tried, catalog_searched=searched)


def plain(text: str) -> str:
    """The characters of a str subclass. `str()` would give an enum member's name."""
    return str.__str__(text)


def likely_provider(name: str, providers: Mapping[str, Provider]) -> str | None:
    """The provider that a mistyped name, or another library's name, probably means."""
    name = canonical(name.strip().lower())
    return _KNOWN_ELSEWHERE.get(name) or nearest(name, providers)


def suggestion(name: str, providers: Mapping[str, Provider]) -> str:
    """A sentence that offers the likely provider, or nothing."""
    likely = likely_provider(name, providers)
    return f"Did you mean {likely!r}? " if likely else ""


def _ambiguous(name: str, matches: Sequence[ModelInfo]) -> AmbiguousModelError:
    choices = " or ".join(f"'{canonical(info.provider)}:{info.id}'" for info in matches)
    return AmbiguousModelError(
        f"The catalog has {len(matches)} entries for {name!r}. Say which you mean: {choices}.",
        model=name,
        providers=list(dict.fromkeys(canonical(info.provider) for info in matches)),
    )
