"""`Client`: route, fit, send, retry, validate, price and trace."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

from trimtab.client import arguments
from trimtab.client.arguments import Models
from trimtab.client.call import START, Call
from trimtab.client.options import Options
from trimtab.client.preparer import Preparer
from trimtab.client.state import Setup
from trimtab.client.steps import Prepared
from trimtab.client.streams import AsyncStream, Stream
from trimtab.core.errors import ConfigurationError
from trimtab.core.messages import Prompt, as_messages
from trimtab.core.request import CallSettings, Deadlines, FunctionTool, JsonSchema, Settings
from trimtab.core.response import Plan, Response
from trimtab.core.routes import Resolution, RouteRule
from trimtab.fit import CapabilitySource, Profile
from trimtab.routing import DEFAULT_RULES, LMRouter

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from trimtab.fit.sources import Overrides
    from trimtab.providers.registry import Provider
    from trimtab.routing.catalog import ModelRegistry
    from trimtab.schema.values import TypeCodec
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
        cache_dir: Where model metadata and local models are kept.
        trace_dir: A folder that gets `call-trace.jsonl` and `RUN_META.json`.
        transport: Sends the HTTP requests, in place of libcurl.
        providers: Providers to add to the built-in ones.
        allow_http: Allow keys over plain HTTP beyond this machine.
        capabilities: Corrections to what is known of models.
        deadlines: Time limits for each attempt.
    """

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
        retries: int = 2,
        cache_dir: str | os.PathLike[str] | None = None,
        trace_dir: str | os.PathLike[str] | None = None,
        transport: Transport | None = None,
        providers: Sequence[Provider] = (),
        allow_http: bool = False,
        capabilities: Overrides | None = None,
        deadlines: Deadlines | None = None,
    ) -> None:
        if type(retries) is not int or retries < 0:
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
        options = Options(strict, retries, deadlines, trace)
        self._preparer = Preparer(self.router, CapabilitySource(cache_dir, capabilities), profile, options)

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
        prepared = self._preparer.ready(self._preparer.look_up(model, answer, settings, need_key=False))
        return prepared.attempt(as_messages(prompt), START, stream=stream).plan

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
        messages = tuple(as_messages(prompt))
        found = self._preparer.look_up(model, answer, settings)
        return Call(self._preparer.ready(found), messages).complete()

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
        messages = tuple(as_messages(prompt))
        found = self._preparer.look_up(model, answer, settings)
        return await Call(await self._preparer.aready(found), messages).acomplete()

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
        messages = tuple(as_messages(prompt))
        found = self._preparer.look_up(model, answer, settings)
        return Stream(Call(self._preparer.ready(found), messages))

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
        messages = tuple(as_messages(prompt))
        found = self._preparer.look_up(model, answer, settings)

        async def start() -> Call:
            return Call(await self._preparer.aready(found), messages)

        return AsyncStream(start)

    # The steps that `Agent` drives for itself.

    def setup(
        self,
        models: Models,
        settings: Settings,
        tools: tuple[FunctionTool, ...] = (),
        answer_schema: JsonSchema | None = None,
    ) -> Setup:
        """Check the credentials, then gather everything that decides a request's bytes."""
        system = arguments.checked_system(settings.get("system"))
        choices = self._preparer.choose(models, settings)
        return Setup(self._preparer.targets(choices), system, tools, answer_schema)

    async def asetup(
        self,
        models: Models,
        settings: Settings,
        tools: tuple[FunctionTool, ...] = (),
        answer_schema: JsonSchema | None = None,
    ) -> Setup:
        system = arguments.checked_system(settings.get("system"))
        choices = self._preparer.choose(models, settings)
        return Setup(await self._preparer.atargets(choices), system, tools, answer_schema)

    def prepare(self, setup: Setup, answer: TypeCodec | None = None) -> Prepared:
        """No I/O. With no codec, an answer is checked against the setup's schema."""
        resolutions = [self.router.resolve(target.name) for target in setup.targets]
        return self._preparer.prepare(
            setup, answer or self._preparer.schemas.answer(setup.answer_schema), resolutions
        )
