"""How a model string became a provider and a model."""

from typing import Any, Literal

from msgspec import Struct


class RouteRule(Struct, frozen=True):
    prefix: str
    provider: str
    note: str = ""


class ModelInfo(Struct, frozen=True, omit_defaults=True):
    id: str
    provider: str
    api_family: str
    aliases: tuple[str, ...] = ()
    extensions: dict[str, Any] | None = None


class Resolution(Struct, frozen=True):
    requested: str
    model: str
    provider: str
    adapter: str
    source: Literal["object", "prefix", "catalog", "rule"]
    rule: RouteRule | None = None
    env_key: str | None = None
    model_info: ModelInfo | None = None
    compat: str | None = None
