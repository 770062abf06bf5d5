"""From a call's arguments to its `Prepared`, reusing what earlier calls worked out."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, cast

from msgspec import Struct

from trimtab.client import arguments
from trimtab.client.arguments import Models
from trimtab.client.cache import NO_KEY, remember
from trimtab.client.options import Options
from trimtab.client.route import Route
from trimtab.client.state import Setup, Target
from trimtab.client.steps import Prepared
from trimtab.core.request import CallSettings, FunctionTool, Settings
from trimtab.core.routes import Resolution
from trimtab.fit import CapabilitySource, ModelCapabilities, OperationIntent, Profile, resolve_intent
from trimtab.routing import LMRouter

if TYPE_CHECKING:
    from trimtab.providers.lm import ProviderLM
    from trimtab.schema.values import TypeCodec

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


class Preparer:
    def __init__(
        self, router: LMRouter, capabilities: CapabilitySource, profile: Profile | None, options: Options
    ) -> None:
        self.schemas = arguments.Schemas()
        self._router = router
        self._capabilities = capabilities
        self._profile = profile
        self._options = options
        self._calls: dict[Hashable, Prepared] = {}

    def prepare(self, setup: Setup, answer: TypeCodec | None, resolutions: Sequence[Resolution]) -> Prepared:
        routes = [
            Route(setup, target, self._router.lm_for(target.provider), resolution)
            for target, resolution in zip(setup.targets, resolutions, strict=True)
        ]
        return Prepared.of(self._options, tuple(routes), answer)

    def choose(self, models: Models, settings: Settings, need_key: bool = True) -> list[_Choice]:
        arguments.check_names(settings)
        choices = []
        for model in arguments.model_list(models):
            resolution = self._router.resolve(model)
            intent = resolve_intent(settings, self._profile, resolution.provider, resolution.model)
            lm = self._router.lm_for(resolution.provider)
            if need_key:
                lm.check_credentials()
            choices.append(_Choice(resolution, lm, intent))
        return choices

    def targets(self, choices: list[_Choice]) -> tuple[Target, ...]:
        return tuple([c.target(self._capabilities.get(c.lm, c.resolution.model)) for c in choices])

    async def atargets(self, choices: list[_Choice]) -> tuple[Target, ...]:
        return tuple([c.target(await self._capabilities.aget(c.lm, c.resolution.model)) for c in choices])

    # The cache of preparations. `system` and `timeout` often change with each call, so they stay out of it.

    def look_up(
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
        choices = self.choose(models, cast(Settings, settings), need_key)
        codec = self.schemas.answer(answer)
        # What was prepared with no look at the keys is not kept for calls that need them.
        return _Draft(key if need_key else None, choices, self.schemas.tools(tools), codec, system, timeout)

    def ready(self, found: Prepared | _Draft) -> Prepared:
        return found if isinstance(found, Prepared) else self._keep(found, self.targets(found.choices))

    async def aready(self, found: Prepared | _Draft) -> Prepared:
        return found if isinstance(found, Prepared) else self._keep(found, await self.atargets(found.choices))

    def _keep(self, draft: _Draft, targets: tuple[Target, ...]) -> Prepared:
        setup = Setup(targets, None, draft.tools, draft.answer.schema if draft.answer else None)
        prepared = self.prepare(setup, draft.answer, [choice.resolution for choice in draft.choices])
        if draft.key is not None:
            self._calls.pop(draft.key, None)
            remember(self._calls, draft.key, prepared, _CALLS_KEPT)
        return prepared.given(draft.system, draft.timeout)
