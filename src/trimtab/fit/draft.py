"""A request being fitted, with the record of how it departs from the intent."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from trimtab.core.model_errors import ModelError
from trimtab.core.quirks import Quirks
from trimtab.core.request import FunctionTool
from trimtab.core.response import Adjustment
from trimtab.fit.capabilities import Conflict, ModelCapabilities, Record
from trimtab.fit.intent import OperationIntent
from trimtab.providers.registry import Provider
from trimtab.wire.encoding import merged


class Fallback(Record, frozen=True):
    """What earlier replies to this call have shown."""

    release_schema: bool = False
    """The tool phase is over, so a held schema goes out in place of the tools."""
    no_format: bool = False
    ignore_hosts: tuple[str, ...] = ()
    hide_reasoning: bool = False
    """The provider refused to show the model's thoughts."""
    drop_reasoning: bool = False
    """The provider refused the model's earlier reasoning, because what came before it has changed."""
    output_room: int | None = None
    """The tokens that the prompt leaves in the window. It lowers our own output cap, never the caller's."""


class Draft(Struct):
    """Each step of `fit` reads the intent and the capabilities here, and writes fields of the `Request`."""

    intent: OperationIntent
    capabilities: ModelCapabilities
    row: Provider
    model: str
    tools: Sequence[FunctionTool]
    fallback: Fallback
    fields: dict[str, Any] = {}
    raw: dict[str, Any] = {}
    """Body fields that a `Request` has no name for."""
    adjustments: list[Adjustment] = []
    unsupported: dict[str, str] = {}
    """Why each setting that cannot be sent is left out. Steps add to it."""
    conflicts: set[Conflict] = set()
    """What the chosen reasoning rules out."""
    guidance: str | None = None
    """Follows the caller's system prompt."""
    default_cap: int | None = None
    """The output cap, if the caller gave none and one is sent."""
    pinned_window: int | None = None
    """The smallest context window of the gateway's hosts that the request is pinned to."""
    strict_used: tuple[int, int, int] = (0, 0, 0)
    """How much of the model's `strict_limits` the schemas so far have taken."""

    def __post_init__(self) -> None:
        self.unsupported |= dict.fromkeys(self.capabilities.unsupported, "the model does not take it")
        self.unsupported |= dict.fromkeys(self.quirks.unsupported, f"{self.row.name} does not take it")

    @property
    def quirks(self) -> Quirks:
        return self.row.quirks

    def adjust(self, field: str, requested: Any, sent: Any, reason: str, already_true: bool = False) -> None:
        if sent != requested:
            self.adjustments.append(Adjustment(field, requested, sent, reason, already_true))

    def add_raw(self, fields: Mapping[str, Any]) -> None:
        self.raw = merged(self.raw, fields)

    def refuse(self, problem: str) -> ModelError:
        return ModelError(
            f"{self.row.name}:{self.model} {problem}", kind="invalid_request", provider=self.row.name
        )
