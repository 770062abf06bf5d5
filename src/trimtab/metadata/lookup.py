"""Finds each model's capabilities once: from its server or the bundled table, under the user's overrides."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from trimtab.core.errors import ConfigurationError
from trimtab.core.process import warn
from trimtab.fit.capabilities import ModelCapabilities
from trimtab.fit.checked import check_model_names, checked
from trimtab.metadata import table
from trimtab.providers.lm import ProviderLM
from trimtab.providers.registry import Provider

if TYPE_CHECKING:
    from trimtab.metadata.live import Lookup, Lookups

Overrides = Mapping[str, Mapping[str, Any] | ModelCapabilities]
"""By `provider:model` or model id. A mapping changes the fields that it names; a whole record replaces."""

_NEVER = float("inf")


class CapabilitySource:
    """For one client's providers. Safe to share between threads and event loops."""

    def __init__(
        self, cache_dir: str | os.PathLike[str] | None = None, overrides: Overrides | None = None
    ) -> None:
        self._cache_dir = cache_dir
        self._overrides = {name: _checked_override(name, value) for name, value in (overrides or {}).items()}
        self._known: dict[tuple[str, str], tuple[ModelCapabilities, float]] = {}
        """By provider and model, each with the time until which it is fresh."""
        self.changes = 0
        """How often a record has been replaced by another, as when a slow source answers at last."""
        self._warned: dict[tuple[str, str], object] = {}
        self._lookups: dict[int, Lookups] = {}

    def fresh_until(self, lm: ProviderLM, model: str) -> float:
        """When what `get` returned must be looked up again."""
        return self._known.get((lm.provider.name, model), (None, 0))[1]

    def get(self, lm: ProviderLM, model: str) -> ModelCapabilities:
        found = self._find(lm, model)
        return found if isinstance(found, ModelCapabilities) else found.wait()

    async def aget(self, lm: ProviderLM, model: str) -> ModelCapabilities:
        found = self._find(lm, model)
        return found if isinstance(found, ModelCapabilities) else await found.await_()

    def without_asking(self, row: Provider, model: str) -> ModelCapabilities:
        """What the table and the overrides say. Servers do not describe their embedding models."""
        override = self._overrides.get(f"{row.name}:{model}", self._overrides.get(model, {}))
        if isinstance(override, ModelCapabilities):
            return override
        return replace(msgspec.convert(table.look_up(row, model), ModelCapabilities), **override)

    def _find(self, lm: ProviderLM, model: str) -> ModelCapabilities | Lookup:
        row = lm.provider
        key = row.name, model
        if time.time() < self.fresh_until(lm, model):
            return self._known[key][0]
        check_model_names(self._overrides, row.name, model, "capabilities=")
        override = self._overrides.get(f"{row.name}:{model}", self._overrides.get(model, {}))
        if isinstance(override, ModelCapabilities):
            return self._keep(key, override, {"source": "user"}, _NEVER)
        # A provider with a factory and no address runs its own server, which a plan must not start.
        if row.quirks.metadata is None or (row.factory and not row.base_url):
            fields = table.look_up(row, model, override.get("follows"))
            if window := lm.own_window:
                fields = {**fields, "context_window": window}
            found = self._keep(key, msgspec.convert(fields, ModelCapabilities), override, _NEVER)
            self._warn_if_retired(key, found.retires)
            return found

        from trimtab.metadata.live import Lookups

        # A forked child has the parent's locks and none of the threads that would release them.
        lookups = self._lookups.setdefault(os.getpid(), Lookups(self._cache_dir))
        return lookups.join(lm, model, lambda found, expires: self._keep(key, found, override, expires))

    def _warn_if_retired(self, key: tuple[str, str], day: str | None) -> None:
        """The model is still called: some accounts keep it, and some providers redirect it."""
        is_retired = day and day <= time.strftime("%Y-%m-%d", time.gmtime())
        # Of the threads that race here, only the one whose mark is kept speaks.
        if is_retired and self._warned.setdefault(key, mark := object()) is mark:
            warn(
                "%s:%s was retired on %s, so calls may fail or go to another model. "
                "`trimtab models` lists current ones.",
                *key,
                day,
            )

    def _keep(
        self, key: tuple[str, str], found: ModelCapabilities, override: dict[str, Any], expires: float
    ) -> ModelCapabilities:
        found = replace(found, **override)
        self.changes += self._known.get(key, (found,))[0] != found
        self._known[key] = found, expires
        return found


def _checked_override(name: str, value: object) -> dict[str, Any] | ModelCapabilities:
    data = msgspec.to_builtins(dict(value) if isinstance(value, Mapping) else value, enc_hook=repr)
    try:
        whole = checked(data, ModelCapabilities)
    except ValueError as error:
        raise ConfigurationError(f"In the capabilities of {name!r}: {error}") from None
    return whole if isinstance(value, ModelCapabilities) else {field: getattr(whole, field) for field in data}
