"""From a model string to a provider's LM."""

from trimtab.routing.catalog import ModelRegistry
from trimtab.routing.resolve import DEFAULT_RULES
from trimtab.routing.router import AsyncLMRouter, LMRouter

__all__ = ["DEFAULT_RULES", "AsyncLMRouter", "LMRouter", "ModelRegistry"]
