"""`Client`: route, fit, send, retry, validate, price and trace."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

from trimtab.client.call import ClientOptions
from trimtab.client.exchange import START, BlockingExchange, Exchange
from trimtab.client.prepare import Preparer
from trimtab.client.retry import Patience
from trimtab.client.setup import Models, hide_headers
from trimtab.core.errors import ConfigurationError
from trimtab.core.messages import Prompt, as_messages
from trimtab.core.process import finish
from trimtab.core.request import CallSettings, Deadlines, JsonSchema
from trimtab.core.response import Plan, Response
from trimtab.core.routes import Resolution, RouteRule
from trimtab.core.tracebacks import hides_locals
from trimtab.fit import Profile
from trimtab.metadata.lookup import CapabilitySource
from trimtab.providers.streams import AsyncStream, Stream
from trimtab.routing import DEFAULT_RULES, LMRouter

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from trimtab.client.embed import Embedder
    from trimtab.core.vectors import Embeddings
    from trimtab.metadata.lookup import Overrides
    from trimtab.providers.registry import Provider
    from trimtab.routing.catalog import ModelRegistry
    from trimtab.transport.protocol import Transport

T = TypeVar("T")


class Client:
    """Calls any model. One client can be shared by threads, forked processes and event loops.

    Args:
        api_keys: By provider, a key or a function that returns one. These beat the environment.
        base_urls: By provider, where to send its requests.
        env: Read in place of the process's environment.
        catalog: Models and aliases that route without a provider prefix.
        rules: Which provider a bare model id goes to.
        profile: Default settings by model and operation, or the path of their TOML file.
        strict: Refuse a request that would have to be adjusted, before sending it.
        retries: Further attempts after a failure that may pass, for all of a call's models together.
            Left out, a call makes 2, and a run goes on for about 30 seconds.
        cache_dir: Where model metadata and local models are kept.
        trace_dir: A folder that gets `call-trace.jsonl` and `RUN_META.json`.
        transport: Sends the HTTP requests, in place of libcurl.
        providers: Providers to add to the built-in ones.
        allow_http: Allow keys over plain HTTP beyond this machine.
        capabilities: Corrections to what is known of models.
        deadlines: Time limits for each attempt.
    """

    @hides_locals
    def __init__(
        self,
        api_keys: Mapping[str, str | Callable[[], str]] | None = None,
        base_urls: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        catalog: ModelRegistry | None = None,
        rules: Sequence[RouteRule] = DEFAULT_RULES,
        *,
        profile: Profile | str | os.PathLike[str] | None = None,
        strict: bool = False,
        retries: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        trace_dir: str | os.PathLike[str] | None = None,
        transport: Transport | None = None,
        providers: Sequence[Provider] = (),
        allow_http: bool = False,
        capabilities: Overrides | None = None,
        deadlines: Deadlines | None = None,
    ) -> None:
        if retries is not None and (type(retries) is not int or retries < 0):
            raise ConfigurationError(f"retries must be a whole number, 0 or more, not {retries!r}.")
        if isinstance(profile, str | os.PathLike):
            profile = Profile.load(profile)
        trace = None
        if trace_dir is not None:
            from trimtab.client.trace import TraceFiles

            trace = TraceFiles(trace_dir)
        self.router = LMRouter(
            api_keys,
            base_urls,
            env,
            catalog,
            rules,
            providers=providers,
            transport=transport,
            allow_http=allow_http,
            cache_dir=cache_dir,
        )
        self._options = ClientOptions(
            strict, Patience(2 if retries is None else retries), retries is not None, deadlines, trace
        )
        self._metadata = CapabilitySource(cache_dir, capabilities)
        self._preparer = Preparer(self.router, self._metadata, profile, self._options)

    def resolve(self, model: str) -> Resolution:
        """Say where a model string goes, and why. No I/O."""
        return self.router.resolve(model)

    def plan(
        self,
        model: Models,
        prompt: Prompt,
        *,
        answer: object = None,
        stream: bool = False,
        **settings: Unpack[CallSettings],
    ) -> Plan:
        """The first request that `complete`, or `stream`, would send. It calls no model and needs no key."""
        call = finish(
            self._preparer.prepare(model, answer, hide_headers(settings), awaits=False, need_key=False)
        )
        return call.attempt(as_messages(prompt), START, stream=stream).plan

    @overload
    def complete(
        self,
        model: Models,
        prompt: Prompt,
        *,
        answer: JsonSchema | None = None,
        **settings: Unpack[CallSettings],
    ) -> Response[Any]: ...
    @overload
    def complete(
        self, model: Models, prompt: Prompt, *, answer: TypeForm[T], **settings: Unpack[CallSettings]
    ) -> Response[T]: ...
    def complete(
        self, model: Models, prompt: Prompt, *, answer: object = None, **settings: Unpack[CallSettings]
    ) -> Response[Any]:
        """Ask a model, or the first of a list that can be reached.

        With `answer`, the response has a valid answer or tool calls; anything else is an `AnswerError`.
        """
        return finish(self._complete(model, prompt, answer, settings, False))

    @overload
    async def acomplete(
        self,
        model: Models,
        prompt: Prompt,
        *,
        answer: JsonSchema | None = None,
        **settings: Unpack[CallSettings],
    ) -> Response[Any]: ...
    @overload
    async def acomplete(
        self, model: Models, prompt: Prompt, *, answer: TypeForm[T], **settings: Unpack[CallSettings]
    ) -> Response[T]: ...
    async def acomplete(
        self, model: Models, prompt: Prompt, *, answer: object = None, **settings: Unpack[CallSettings]
    ) -> Response[Any]:
        """`complete`, for asyncio."""
        return await self._complete(model, prompt, answer, settings, True)

    @overload
    def stream(
        self,
        model: Models,
        prompt: Prompt,
        *,
        answer: JsonSchema | None = None,
        **settings: Unpack[CallSettings],
    ) -> Stream[Any]: ...
    @overload
    def stream(
        self, model: Models, prompt: Prompt, *, answer: TypeForm[T], **settings: Unpack[CallSettings]
    ) -> Stream[T]: ...
    def stream(
        self, model: Models, prompt: Prompt, *, answer: object = None, **settings: Unpack[CallSettings]
    ) -> Stream[Any]:
        """Like `complete`, with events as the reply forms. There is no retry after the first event."""
        hide_headers(settings)
        messages = tuple(as_messages(prompt))
        call = finish(self._preparer.prepare(model, answer, settings, awaits=False))
        return Stream(lambda: BlockingExchange(Exchange(call, messages, True, False)), is_lazy=True)

    @overload
    def astream(
        self,
        model: Models,
        prompt: Prompt,
        *,
        answer: JsonSchema | None = None,
        **settings: Unpack[CallSettings],
    ) -> AsyncStream[Any]: ...
    @overload
    def astream(
        self, model: Models, prompt: Prompt, *, answer: TypeForm[T], **settings: Unpack[CallSettings]
    ) -> AsyncStream[T]: ...
    def astream(
        self, model: Models, prompt: Prompt, *, answer: object = None, **settings: Unpack[CallSettings]
    ) -> AsyncStream[Any]:
        """`stream`, for asyncio. Use it with `async with`."""
        hide_headers(settings)
        messages = tuple(as_messages(prompt))

        async def open() -> Exchange:
            call = await self._preparer.prepare(model, answer, settings, awaits=True)
            return Exchange(call, messages, True, True)

        return AsyncStream(open, is_lazy=True)

    def embed(
        self,
        model: str,
        texts: str | Iterable[str],
        *,
        dimensions: int | None = None,
        extra: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Embeddings:
        """One vector for each text, in order. Any number of texts is split to the provider's limits.

        A text that is too long is a `ContextOverflowError`. `timeout` is for each request, with its retries.
        """
        return finish(self._embedder(model, dimensions, extra, timeout, False).embed(texts))

    async def aembed(
        self,
        model: str,
        texts: str | Iterable[str],
        *,
        dimensions: int | None = None,
        extra: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Embeddings:
        """`embed`, for asyncio."""
        return await self._embedder(model, dimensions, extra, timeout, True).embed(texts)

    def _embedder(self, *call: Any) -> Embedder:
        from trimtab.client.embed import Embedder

        return Embedder(self.router, self._metadata, self._options, *call)

    async def _complete(
        self, model: Models, prompt: Prompt, answer: object, settings: Any, awaits: bool
    ) -> Response[Any]:
        if settings:
            hide_headers(settings)
        messages = tuple(as_messages(prompt))
        call = await self._preparer.prepare(model, answer, settings, awaits=awaits)
        exchange = Exchange(call, messages, False, awaits)
        await exchange.read()
        return exchange.response


def preparer_of(client: Client) -> Preparer:
    """The way in for agents, which prepare a call as a client does and then make its attempts themselves."""
    return client._preparer


_default: list[Client] = []


def default_client() -> Client:
    """The client of `tt.complete` and of agents that have none. It takes its keys from the environment."""
    if not _default:
        _default.append(Client())
    return _default[0]


def set_default_client(client: Client) -> None:
    """For the command line, whose options apply to every agent that has no client of its own."""
    _default[:] = [client]


if TYPE_CHECKING:
    # Checkers and editors see the methods' own signatures.
    _client = Client()
    resolve, plan = _client.resolve, _client.plan
    complete, acomplete = _client.complete, _client.acomplete
    stream, astream = _client.stream, _client.astream
    embed, aembed = _client.embed, _client.aembed
else:

    def resolve(model):
        """`Client.resolve` on the default client."""
        return default_client().resolve(model)

    def plan(model, prompt, **settings):
        """`Client.plan` on the default client."""
        return default_client().plan(model, prompt, **hide_headers(settings))

    def complete(model, prompt, **settings):
        """`Client.complete` on the default client."""
        return default_client().complete(model, prompt, **hide_headers(settings))

    async def acomplete(model, prompt, **settings):
        """`Client.acomplete` on the default client."""
        return await default_client().acomplete(model, prompt, **hide_headers(settings))

    def stream(model, prompt, **settings):
        """`Client.stream` on the default client."""
        return default_client().stream(model, prompt, **hide_headers(settings))

    def astream(model, prompt, **settings):
        """`Client.astream` on the default client."""
        return default_client().astream(model, prompt, **hide_headers(settings))

    def embed(model, texts, **settings):
        """`Client.embed` on the default client."""
        return default_client().embed(model, texts, **settings)

    async def aembed(model, texts, **settings):
        """`Client.aembed` on the default client."""
        return await default_client().aembed(model, texts, **settings)
