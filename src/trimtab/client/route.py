"""The way to one target: fitted and bound once, then used for many calls."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct

from trimtab.client.cache import remember
from trimtab.client.recovery import dropping_stale_reasoning
from trimtab.client.state import Setup, Target
from trimtab.core.lm import Endpoint
from trimtab.core.request import Request
from trimtab.core.routes import Resolution
from trimtab.fit import Fallback, Fitted, fit

if TYPE_CHECKING:
    from trimtab.providers.lm import ProviderLM

_FITS_KEPT = 16
_BINDINGS_KEPT = 32


class Binding(Struct, frozen=True):
    fitted: Fitted
    request: Request
    """The fitted request, with the caller's system prompt."""
    endpoint: Endpoint


class Route:
    def __init__(self, setup: Setup, target: Target, lm: ProviderLM, resolution: Resolution) -> None:
        self.setup = setup
        self.target = target
        self.lm = lm
        self.resolution = resolution
        self._fits: dict[Fallback, Fitted] = {}
        self._bindings: dict[tuple[str | None, Fallback, bool, bool], Binding] = {}

    def bind(self, system: str | None, fallback: Fallback, stream: bool, stale_reasoning: bool) -> Binding:
        key = (system, fallback, stream, stale_reasoning)
        binding = self._bindings.get(key)
        if binding is None:
            # Fitting is the costly half, so it is kept apart from a system prompt that may change each call.
            fitted = self._fits.get(fallback) or self._fit(fallback)
            if stale_reasoning:
                fitted = dropping_stale_reasoning(fitted)
            request = fitted.with_system(system)
            binding = Binding(fitted, request, self.lm.bind(request, stream=stream))
            remember(self._bindings, key, binding, _BINDINGS_KEPT)
        return binding

    def _fit(self, fallback: Fallback) -> Fitted:
        target = self.target
        fitted = fit(
            target.intent,
            target.capabilities,
            self.lm.provider,
            target.model,
            system=None,
            tools=self.setup.tools,
            answer_schema=self.setup.answer_schema,
            fallback=fallback,
        )
        return remember(self._fits, fallback, fitted, _FITS_KEPT)
