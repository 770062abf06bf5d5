"""`Client`: route, fit, send, retry, validate, price and trace."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack, cast

from msgspec import Struct

from trimtab.client import arguments
from trimtab.client.arguments import Models
from trimtab.client.cache import NO_KEY, remember
from trimtab.client.call import START, Call
from trimtab.client.options import Options
from trimtab.client.route import Route
from trimtab.client.state import Setup, Target
from trimtab.client.steps import Prepared
from trimtab.client.streams import AsyncStream, Stream
from trimtab.core.errors import ConfigurationError
from trimtab.core.messages import Prompt, as_messages
from trimtab.core.request import CallSettings, Deadlines, FunctionTool, JsonSchema, Settings
from trimtab.core.response import Plan, Response
from trimtab.core.routes import Resolution, RouteRule
from trimtab.fit import CapabilitySource, ModelCapabilities, OperationIntent, Profile, resolve_intent
from trimtab.routing import DEFAULT_RULES, LMRouter

if TYPE_CHECKING:
    from typing_extensions import TypeForm, TypeVar

    from trimtab.fit.sources import Overrides
    from trimtab.providers.lm import ProviderLM
    from trimtab.providers.registry import Provider
    from trimtab.routing.catalog import ModelRegistry
    from trimtab.schema.values import TypeCodec
    from trimtab.transport.protocol import Transport

    T = TypeVar("T", default=Any)

# Each one keeps its answer class and tool functions alive.
_CALLS_KEPT = 64


class _Choice(Struct, frozen=True):
    """A target whose capabilities are still to be looked up."""

    resolution: Resolution
    lm: ProviderLM
    intent: OperationIntent

    def target(self, capabilities: ModelCapabilities) -> Target:
        return Target(self.resolution.provider, self.resolution.model, self.intent, capabilities)


class _Draft(Struct, frozen=True):
    """A call with no cached preparation. All that needs no I/O has been checked."""

    key: Hashable | None
    choices: list[_Choice]
    tools: tuple[FunctionTool, ...]
    answer: TypeCodec | None
    system: str | None
    timeout: float | None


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
        self._profile = profile
        self._capabilities = CapabilitySource(cache_dir, capabilities)
        self._options = Options(strict, retries, deadlines, trace)
        self._schemas = arguments.Schemas()
        self._calls: dict[Hashable, Prepared] = {}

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
        prepared = self._ready(self._look_up(model, answer, settings, need_key=False))
        return prepared.attempt(as_messages(prompt), START, stream=stream).plan

    def complete(
        self,
        model: Models,
        prompt: Prompt,
        *,
        answer: TypeForm[T] | JsonSchema | None = None,
        **settings: Unpack[CallSettings],
    ) -> Response[T]:
        """Ask a model, or the first of a list that can be reached.

        With `answer`, the response has a valid answer or tool calls; anything else is an `AnswerError`.
        """
        messages = tuple(as_messages(prompt))
        return Call(self._ready(self._look_up(model, answer, settings)), messages).complete()

    async def acomplete(
        self,
        model: Models,
        prompt: Prompt,
        *,
        answer: TypeForm[T] | JsonSchema | None = None,
        **settings: Unpack[CallSettings],
    ) -> Response[T]:
        messages = tuple(as_messages(prompt))
        return await Call(await self._aready(self._look_up(model, answer, settings)), messages).acomplete()

    def stream(
        self,
        model: Models,
        prompt: Prompt,
        *,
        answer: TypeForm[T] | JsonSchema | None = None,
        **settings: Unpack[CallSettings],
    ) -> Stream[T]:
        """Like `complete`, with events as the reply forms. There is no retry after the first event."""
        messages = tuple(as_messages(prompt))
        return Stream(Call(self._ready(self._look_up(model, answer, settings)), messages))

    def astream(
        self,
        model: Models,
        prompt: Prompt,
        *,
        answer: TypeForm[T] | JsonSchema | None = None,
        **settings: Unpack[CallSettings],
    ) -> AsyncStream[T]:
        messages = tuple(as_messages(prompt))
        found = self._look_up(model, answer, settings)

        async def start() -> Call:
            return Call(await self._aready(found), messages)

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
        return Setup(self._targets(self._choose(models, settings)), system, tools, answer_schema)

    async def asetup(
        self,
        models: Models,
        settings: Settings,
        tools: tuple[FunctionTool, ...] = (),
        answer_schema: JsonSchema | None = None,
    ) -> Setup:
        system = arguments.checked_system(settings.get("system"))
        return Setup(await self._atargets(self._choose(models, settings)), system, tools, answer_schema)

    def prepare(self, setup: Setup, answer: TypeCodec | None = None) -> Prepared:
        """No I/O. With no codec, an answer is checked against the setup's schema."""
        resolutions = [self.router.resolve(target.name) for target in setup.targets]
        return self._prepare(setup, answer or self._schemas.answer(setup.answer_schema), resolutions)

    def _prepare(self, setup: Setup, answer: TypeCodec | None, resolutions: Sequence[Resolution]) -> Prepared:
        routes = [
            Route(setup, target, self.router.lm_for(target.provider), resolution)
            for target, resolution in zip(setup.targets, resolutions, strict=True)
        ]
        return Prepared.of(self._options, tuple(routes), answer)

    def _choose(self, models: Models, settings: Settings, need_key: bool = True) -> list[_Choice]:
        arguments.check_names(settings)
        choices = []
        for model in arguments.model_list(models):
            resolution = self.router.resolve(model)
            intent = resolve_intent(settings, self._profile, resolution.provider, resolution.model)
            lm = self.router.lm_for(resolution.provider)
            if need_key:
                lm.check_credentials()
            choices.append(_Choice(resolution, lm, intent))
        return choices

    def _targets(self, choices: list[_Choice]) -> tuple[Target, ...]:
        return tuple([c.target(self._capabilities.get(c.lm, c.resolution.model)) for c in choices])

    async def _atargets(self, choices: list[_Choice]) -> tuple[Target, ...]:
        return tuple([c.target(await self._capabilities.aget(c.lm, c.resolution.model)) for c in choices])

    # The cache of preparations. `system` and `timeout` often change with each call, so they stay out of it.

    def _look_up(
        self, models: Models, answer: object, settings: CallSettings, need_key: bool = True
    ) -> Prepared | _Draft:
        system = timeout = None
        tools: Sequence[Any] = ()
        if settings:
            system = arguments.checked_system(settings.pop("system", None))
            if (timeout := settings.pop("timeout", None)) is not None:
                timeout = arguments.checked_timeout(timeout)
            if (listed := settings.pop("tools", None)) is not None:
                tools = arguments.tool_list(listed)
        try:
            prepared = self._calls.get(key := arguments.call_key(models, settings, tools, answer))
        except NO_KEY:
            prepared = key = None
        if prepared is not None:
            for route in prepared.routes:
                if not self._capabilities.fresh(route.target.capabilities):
                    break
            else:
                return prepared if system is None and timeout is None else prepared.given(system, timeout)
        choices = self._choose(models, cast(Settings, settings), need_key)
        codec = self._schemas.answer(answer)
        # What was prepared with no look at the keys is not kept for calls that need them.
        return _Draft(
            key if need_key else None, choices, self._schemas.tools(tools), codec, system, timeout
        )

    def _ready(self, found: Prepared | _Draft) -> Prepared:
        return found if isinstance(found, Prepared) else self._keep(found, self._targets(found.choices))

    async def _aready(self, found: Prepared | _Draft) -> Prepared:
        return (
            found if isinstance(found, Prepared) else self._keep(found, await self._atargets(found.choices))
        )

    def _keep(self, draft: _Draft, targets: tuple[Target, ...]) -> Prepared:
        setup = Setup(targets, None, draft.tools, draft.answer.schema if draft.answer else None)
        prepared = self._prepare(setup, draft.answer, [choice.resolution for choice in draft.choices])
        if draft.key is not None:
            self._calls.pop(draft.key, None)
            remember(self._calls, draft.key, prepared, _CALLS_KEPT)
        return prepared.given(draft.system, draft.timeout)
