"""What a model call is, and where it stands. Run logs store these, so fields are added but never changed."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from trimtab.core.request import FunctionTool, JsonSchema
from trimtab.core.response import Adjustment
from trimtab.fit import Fallback, ModelCapabilities, OperationIntent


class Target(Struct, frozen=True):
    """One model that a call may go to."""

    provider: str
    model: str
    intent: OperationIntent
    capabilities: ModelCapabilities

    @property
    def name(self) -> str:
        return f"{self.provider}:{self.model}"


class Setup(Struct, frozen=True, omit_defaults=True):
    """With the messages and a `Progress`, this alone decides a request's bytes. It holds no key or URL."""

    targets: tuple[Target, ...]
    system: str | None = None
    tools: tuple[FunctionTool, ...] = ()
    answer_schema: JsonSchema | None = None


class Progress(Struct, frozen=True, omit_defaults=True):
    target: int = 0
    failures: int = 0
    """Failed attempts so far, on all targets together."""
    fallback: Fallback = Fallback()
    stalled: tuple[str, ...] = ()
    """Names of the targets that wrote endless whitespace under an output format."""
    adjustments: tuple[Adjustment, ...] = ()
    stale_reasoning: tuple[str, ...] = ()
    """Names of the targets that refused their earlier reasoning, because what came before it has changed."""

    def next_turn(self) -> Progress:
        """Where a run's next model call starts."""
        # An account that was refused thoughts once will be refused them on every turn.
        fallback = Fallback(hide_reasoning=self.fallback.hide_reasoning and not self.target)
        return Progress(fallback=fallback, stalled=self.stalled, stale_reasoning=self.stale_reasoning)

    def correcting(self) -> Progress:
        """Where a corrective turn starts: with the model and format that gave the invalid answer."""
        return replace(self, failures=0)


class Again(Struct, frozen=True):
    """Make another attempt, from `progress`, after `delay` seconds."""

    progress: Progress
    delay: float = 0.0
