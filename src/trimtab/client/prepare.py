"""From a call's arguments to its `ModelCall`, reusing what earlier calls worked out."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import msgspec
from msgspec.structs import replace

from trimtab.client.call import ClientOptions, ModelCall, remember
from trimtab.client.setup import (
    Models,
    Setup,
    Target,
    check_names,
    checked_models,
    checked_system,
    checked_timeout,
    checked_tools,
    split_tools,
)
from trimtab.core.errors import ConfigurationError
from trimtab.core.request import FunctionTool, Settings
from trimtab.fit import ModelCapabilities, Profile, resolve_intent
from trimtab.metadata.lookup import CapabilitySource
from trimtab.routing import LMRouter

if TYPE_CHECKING:
    from trimtab.schema.values import TypeCodec

T = TypeVar("T")

# Each entry keeps an answer class or tool functions alive, so the caches are small.
_CALLS_KEPT = 64
_FUNCTIONS_KEPT = 256
_ANSWERS_KEPT = 32
_NO_KEY = (TypeError, ValueError, OverflowError, RecursionError)
"""Raised for a value that cannot be part of a key. Such a value still works, uncached."""
_NOT_LOOKED_UP = ModelCapabilities()

# Lists and dicts go into a key as bytes. No later change reaches those, and they tell 1 from 1.0 and True.
_fingerprint = msgspec.msgpack.Encoder().encode


class Preparer:
    """Checks and prepares one client's calls, and those of its agents. Safe to share between threads."""

    def __init__(
        self, router: LMRouter, metadata: CapabilitySource, profile: Profile | None, options: ClientOptions
    ) -> None:
        self._router = router
        self._metadata = metadata
        self._profile = profile
        self._options = options
        self._calls: dict[Hashable, tuple[ModelCall, float, int]] = {}
        """Each with the time until which its models' metadata is fresh, and the source's `changes`."""
        self._tools: dict[Hashable, FunctionTool] = {}
        self._answers: dict[Hashable, TypeCodec] = {}

    async def prepare(
        self,
        models: Models,
        answer: object,
        settings: Any,
        *,
        awaits: bool,
        need_key: bool = True,
        for_run: bool = False,
    ) -> ModelCall:
        """The call for these arguments, from the cache if they were seen before.

        It suspends only if `awaits`, and then only to read a model's metadata. It changes `settings`, which
        must have been through `hide_headers`.
        """
        system = timeout = headers = None
        tools: Sequence[Any] = ()
        if settings:
            # These three often change with each call, so they are no part of the key.
            headers = settings.pop("headers", None)
            system = checked_system(settings.pop("system", None))
            timeout = checked_timeout(settings.pop("timeout", None))
            tools = checked_tools(settings.pop("tools", None))
        key: Hashable | None
        try:
            key = (
                models if type(models) is str else tuple(map(_model_key, checked_models(models))),
                _fingerprint(settings) if settings else None,
                _tools_key(tools) if tools else None,
                None if answer is None else _answer_key(answer),
                need_key,
                for_run,
            )
            call, fresh_until, changes = self._calls.get(key) or (None, 0, 0)
        except _NO_KEY:
            call = key = None
        if call is None or changes != self._metadata.changes or time.time() >= fresh_until:
            tools, provider_tools = split_tools([_declared(tool) for tool in tools])
            targets = self.targets(models, {**settings, "tools": provider_tools}, for_run=for_run)
            lms = [self._router.lm_for(target.provider).for_model(target.model) for target in targets]
            for lm in lms if need_key else ():
                lm.check_credentials()
            codec, schemas = self._codec(answer), tuple([self._schema(tool) for tool in tools])
            fresh_until, changes = float("inf"), self._metadata.changes
            for at, (lm, target) in enumerate(zip(lms, targets, strict=True)):
                source = self._metadata
                found = await source.aget(lm, target.model) if awaits else source.get(lm, target.model)
                targets[at] = replace(target, capabilities=found)
                fresh_until = min(fresh_until, source.fresh_until(lm, target.model))
            setup = Setup(tuple(targets), None, schemas, codec.schema if codec else None)
            call = self.restore(setup, codec, checked_models(models))
            if key is not None:
                self._calls.pop(key, None)
                remember(self._calls, key, (call, fresh_until, changes), _CALLS_KEPT)
        if system is None and timeout is None and headers is None:
            return call
        return call.given(system, timeout, headers)

    def targets(self, models: Models, settings: Mapping[str, Any], *, for_run: bool) -> list[Target]:
        """Each model with the settings that apply to it, and as yet no capabilities. No I/O."""
        check_names(settings)
        targets = []
        for model in checked_models(models):
            found = self._router.resolve(model)
            intent = resolve_intent(cast(Settings, settings), self._profile, found.provider, found.model)
            # Each turn of a run repeats the one before, so marking the prompt cache pays.
            intent = replace(intent, cache_by_default=for_run)
            targets.append(Target(found.provider, found.model, intent, _NOT_LOOKED_UP))
        return targets

    def restore(self, setup: Setup, answer: TypeCodec | None, models: Sequence[str] = ()) -> ModelCall:
        """The call for a set-up that is already whole, such as one from a run's log. No I/O."""
        resolutions = [self._router.resolve(name) for name in models or [t.name for t in setup.targets]]
        routes = tuple(
            [(self._router.lm_for(found.provider).for_model(found.model), found) for found in resolutions]
        )
        return ModelCall(self._options, setup, routes, answer, {}, {})

    def _schema(self, tool: object) -> FunctionTool:
        if isinstance(tool, FunctionTool):
            try:  # A copy, since a cached request must not follow later changes to the caller's schema.
                return msgspec.json.decode(msgspec.json.encode(tool), type=FunctionTool)
            except (TypeError, ValueError, RecursionError) as error:
                raise ConfigurationError(
                    f"The tool {tool.name!r} is not plain JSON Schema: {error}."
                ) from None
        if not callable(tool):
            raise ConfigurationError(
                f"A tool is a function or a FunctionTool, not a {type(tool).__name__}. "
                "For a schema of your own, pass FunctionTool(name, description, parameters)."
            )
        from trimtab.schema.derive import derive

        return _memoized(
            self._tools,
            lambda: cast(Hashable, (type(tool), tool)),
            lambda: derive(tool).tool,
            _FUNCTIONS_KEPT,
        )

    def _codec(self, answer: object) -> TypeCodec | None:
        if answer is None:
            return None
        from trimtab.schema.values import TypeCodec

        if isinstance(answer, TypeCodec):  # An agent has made its own.
            return answer
        return _memoized(self._answers, lambda: _answer_key(answer), lambda: TypeCodec(answer), _ANSWERS_KEPT)


def _memoized(
    cache: dict[Hashable, T], key_of: Callable[[], Hashable], build: Callable[[], T], limit: int
) -> T:
    try:
        value = cache.get(key := key_of())
    except _NO_KEY:
        return build()
    return remember(cache, key, build(), limit) if value is None else value


def _model_key(model: str) -> Hashable:
    # A str subclass may name a provider, and still equal the plain string.
    return model if type(model) is str else (str.__str__(model), getattr(model, "provider", None))


def _declared(tool: object) -> Any:
    """An agent's `Tool` stands for its schema."""
    return getattr(tool, "__trimtab_tool__", tool)


def _tools_key(tools: Sequence[Any]) -> Any:
    if {*map(type, tools)} == {FunctionTool}:
        return _fingerprint(tools)
    # The key holds the functions themselves, so their ids cannot pass to others while it lives.
    return tuple(
        [_fingerprint(t) if type(t) is FunctionTool else (type(t), t) for t in map(_declared, tools)]
    )


def _answer_key(answer: object) -> Hashable:
    # Unions and literals are equal whatever their order, which their schemas keep.
    return _fingerprint(answer) if isinstance(answer, dict) else (answer, repr(answer))
