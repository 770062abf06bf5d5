"""The routers: resolve a request's model, then hand it to that provider's LM. No retries, no policy."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace

from trimtab.core.errors import ConfigurationError, NotConfiguredError
from trimtab.core.process import off_loop
from trimtab.core.request import Deadlines, FunctionTool, Request
from trimtab.core.response import Response
from trimtab.core.routes import ModelInfo, Resolution, RouteRule
from trimtab.core.tracebacks import hides_locals
from trimtab.providers.address import OWN_VARIABLE, Address, Place, checked_url, named_addresses
from trimtab.providers.credentials import KeySource, env_key
from trimtab.providers.lm import DEFAULT_DEADLINES, ProviderLM
from trimtab.providers.registry import Provider
from trimtab.providers.streams import AsyncStream, Stream
from trimtab.routing.catalog import ModelRegistry, canonical
from trimtab.routing.options import by_provider, checked_rules, provider_table
from trimtab.routing.resolve import DEFAULT_RULES, Resolver, plain, suggestion
from trimtab.transport.protocol import Transport

DIALECT_NAMES = {
    "chat": "Chat Completions",
    "responses": "Responses",
    "messages": "Messages",
    "gemini": "Gemini",
}


class _Router:
    @hides_locals
    def __init__(
        self,
        api_keys: Mapping[str, KeySource] | None = None,
        base_urls: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        catalog: ModelRegistry | Iterable[ModelInfo] | None = None,
        rules: Sequence[RouteRule] = DEFAULT_RULES,
        *,
        providers: Sequence[Provider] = (),
        transport: Transport | None = None,
        allow_http: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._providers = provider_table(providers)
        # An entry that is None is still an entry: it must not fall back to the environment's key.
        self._keys = {
            name: "" if key is None else key
            for name, key in by_provider(api_keys, "api_keys", self._providers).items()
        }
        self._urls = {
            name: checked_url(url, name, f"base_urls[{name!r}]")
            for name, url in by_provider(base_urls, "base_urls", self._providers).items()
        }
        self._env = os.environ if env is None else env
        if catalog is not None and not isinstance(catalog, ModelRegistry):
            catalog = ModelRegistry(catalog)
        self._resolver = Resolver(self._providers, catalog, checked_rules(rules))
        self._lm_options = {"transport": transport, "allow_http": allow_http, "cache_dir": cache_dir}
        self._addresses: dict[tuple[str, str | None], Address] = {}
        self._lms: dict[str, ProviderLM] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}(<keys for {sorted(self._keys)}>, base_urls={self._urls})"

    @property
    def providers(self) -> Mapping[str, Provider]:
        """Every provider's row by name, with your own."""
        return MappingProxyType(self._providers)

    def provider(self, name: str) -> Provider:
        """One provider's row. An unknown name is an error that suggests the nearest."""
        if row := self._providers.get(canonical(name)):
            return row
        raise ConfigurationError(
            f"There is no provider called {name!r}. {suggestion(name, self._providers)}"
            "To add a provider of your own, pass its row in providers=."
        )

    def resolve(self, model: str) -> Resolution:
        """Where a model string leads, and why. No I/O, and no key is needed."""
        route = self._resolver.route(model)
        row = route.provider.for_model(route.model)
        place = self._place(row)
        factory = row.factory and getattr(row.factory, "__name__", str(row.factory)).rpartition(":")[2]
        return Resolution(
            plain(model),
            route.model,
            row.name,
            factory or DIALECT_NAMES[row.dialect],
            route.source,
            route.rule,
            None if row.name in self._keys else env_key(row, self._env),
            route.model_info,
            row.compat,
            place.url if place else None,
            place.source if place else None,
        )

    def _place(self, row: Provider) -> Place | None:
        if row.factory and not row.base_url:
            return None  # It runs a program or a server of its own.
        key = row.name, row.variant.name if row.variant else None
        if key not in self._addresses:
            self._addresses[key] = Address(row, self._urls.get(row.name), self._env)
        try:
            return self._addresses[key].place()
        except NotConfiguredError:
            if row.base_url and not row.url_template:
                raise  # A variable is set to something that is no address.
            return None  # It is yet to be set up, and a call says how.

    def lm(self, model: str) -> ProviderLM:
        """The LM of the model's provider, once it is known to have a key and an address."""
        route = self._resolver.route(model)
        lm = self.lm_for(route.provider.name)
        lm.for_model(route.model).check_credentials()
        return lm

    def lm_for(self, provider: str) -> ProviderLM:
        """The one LM of a provider, whether or not it has a key."""
        if lm := self._lms.get(provider):
            return lm
        row = self.provider(provider)
        # Of two threads that race here, both get the same LM. Building one does no I/O.
        return self._lms.get(row.name) or self._lms.setdefault(row.name, self._build(row))

    @hides_locals
    def _build(self, row: Provider) -> ProviderLM:
        if row.name not in self._urls:
            # A mistyped name there would send a gateway's key to the vendor.
            by_provider(named_addresses(self._env), OWN_VARIABLE, self._providers)
        key, url = self._keys.get(row.name), self._urls.get(row.name)
        return _factory(row)(row, api_key=key, base_url=url, env=self._env, **self._lm_options)

    def _routed(self, request: Request) -> tuple[ProviderLM, Request]:
        for tool in request.tools:
            if not isinstance(tool, FunctionTool):
                raise ConfigurationError(
                    f"A router takes each tool as a FunctionTool, not a {type(tool).__name__}. "
                    "For a function, pass derive(function).tool."
                )
        route = self._resolver.route(request.model)
        lm = self.lm_for(route.provider.name).for_model(route.model)
        lm.check_credentials()
        return lm, replace(request, model=route.model)


class LMRouter(_Router):
    """Sends each request once, as given, to the provider that its model names.

    It does not fit, retry, validate or price, so that you can build a policy of your own on it.
    It takes `Client`'s options for keys, addresses and routing.
    """

    def complete(self, request: Request, *, deadlines: Deadlines = DEFAULT_DEADLINES) -> Response[Any]:
        """Send the request once, and return the whole reply."""
        lm, request = self._routed(request)
        return lm.complete(request, deadlines=deadlines)

    def stream(self, request: Request, *, deadlines: Deadlines = DEFAULT_DEADLINES) -> Stream[Any]:
        """Stream the reply as deltas. Use it in `with`, so that leaving early hangs up."""
        lm, request = self._routed(request)
        return lm.stream(request, deadlines=deadlines)

    def list_models(self, provider: str) -> list[ModelInfo]:
        """Ask a provider which models it serves. The result can fill a `ModelRegistry`."""
        return self.lm_for(provider).list_models()


class AsyncLMRouter(_Router):
    """`LMRouter` for an event loop, with the same options."""

    async def complete(self, request: Request, *, deadlines: Deadlines = DEFAULT_DEADLINES) -> Response[Any]:
        """Send the request once, and return the whole reply."""
        lm, request = self._routed(request)
        return await lm.acomplete(request, deadlines=deadlines)

    def stream(self, request: Request, *, deadlines: Deadlines = DEFAULT_DEADLINES) -> AsyncStream[Any]:
        """Use it with `async with`, `async for` or `await`."""
        lm, request = self._routed(request)
        return lm.astream(request, deadlines=deadlines)

    async def list_models(self, provider: str) -> list[ModelInfo]:
        """Ask a provider which models it serves. The result can fill a `ModelRegistry`."""
        return await off_loop(self.lm_for(provider).list_models)


def _factory(row: Provider) -> Callable[..., ProviderLM]:
    if not isinstance(row.factory, str):
        return row.factory or ProviderLM
    module, _, attribute = row.factory.partition(":")
    factory: Callable[..., ProviderLM] = getattr(import_module(module), attribute)
    return factory
