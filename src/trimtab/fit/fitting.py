"""The fitting function: from an intent and a model's capabilities to a request and its adjustments.

It is pure, so a stored intent and stored capabilities give the same request after a restart. Every
requested setting ends up in the request, or in an adjustment that says what went in its place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from trimtab.core.messages import Message
from trimtab.core.model_errors import ModelError
from trimtab.core.quirks import with_defaults
from trimtab.core.request import CallSettings, FunctionTool, JsonSchema, Request
from trimtab.core.response import Adjustment
from trimtab.fit.capabilities import ModelCapabilities
from trimtab.fit.draft import Draft, Fallback
from trimtab.fit.extra import with_extra
from trimtab.fit.history import Recipient, fit_history
from trimtab.fit.hosts import note_ignorable, route
from trimtab.fit.intent import OperationIntent
from trimtab.fit.media import files_of, fit_media
from trimtab.fit.reasoning import ask_to_drop_stale_reasoning, fit_reasoning, show_reasoning
from trimtab.fit.sampling import fit_sampling
from trimtab.fit.schemas import fit_format, fit_strict_tools, object_rooted
from trimtab.fit.tools import fit_functions, fit_provider_tools
from trimtab.fit.window import check_window
from trimtab.providers.registry import Provider

if TYPE_CHECKING:
    from trimtab.schema.projection import Projection

_SETTINGS = frozenset({*CallSettings.__annotations__, "answer"})


def is_deviation(adjustment: Adjustment) -> bool:
    """Whether a requested setting was changed, which `strict=True` refuses. The rest are notices."""
    is_setting = adjustment.field.partition(".")[0] in _SETTINGS
    return is_setting and adjustment.requested is not None and not adjustment.already_true


class Fitted(Struct, frozen=True, kw_only=True):
    request: Request
    """Without messages."""
    adjustments: tuple[Adjustment, ...]
    schema_held: bool
    """The answer is not asked for yet: fit again with `release_schema` once the tool calls end."""
    wrapped: bool
    guidance: str | None
    """What follows the caller's system prompt: a schema that the model would not otherwise see."""
    takes_system: bool
    answer_projection: Projection | None
    tool_projections: Mapping[str, Projection]
    default_cap: int | None
    """The output cap, if it was our own choice. Only then can `Fallback.output_room` lower it."""
    recipient: Recipient
    row: Provider
    """With its dialect's default quirks filled in."""
    capabilities: ModelCapabilities
    """The model's, at the hosts that this request goes to."""
    pins: tuple[str, ...]
    """The gateway's pinned hosts that this request may go to, in order."""
    held_pins: tuple[str, ...]
    """The pinned hosts after those, which need a request fitted for them. See `next_hosts`."""

    def fit_messages(self, messages: Sequence[Message]) -> tuple[Sequence[Message], tuple[Adjustment, ...]]:
        """The conversation as this model can be sent it. Raises `ModelError` if there is no such form."""
        messages, replaced = fit_media(messages, self.capabilities, self.row.quirks)
        check_window(messages, self.capabilities)
        messages, translated = fit_history(messages, self.recipient)
        return messages, replaced + translated

    def takes_as_it_is(self, turn: Sequence[Message]) -> bool:
        """Whether a reply and its results can follow any fitted conversation, with no new look at the whole.

        Files and a window that cuts have limits on the whole, and so do the ids of a turn written by hand.
        """
        if turn[0].origin is None or self.capabilities.cuts_prompt or any(map(files_of, turn)):
            return False
        return fit_history(turn, self.recipient)[0] is turn

    def with_system(self, system: str | None) -> Request:
        """The request with another system prompt. Nothing else that was fitted depends on it."""
        if self.guidance:
            system = f"{system}\n\n{self.guidance}" if system else self.guidance
        if system and not self.takes_system:
            raise ModelError(
                f"{self.request.model} takes no system prompt, nor the answer's schema, which goes there. "
                "Say both in the prompt, or choose another model.",
                kind="invalid_request",
            )
        return replace(self.request, system=system)

    def restore_answer(self, text: str) -> str:
        """The answer's own JSON: projection undone and wrapper removed."""
        if self.answer_projection is not None:
            text = self.answer_projection.restore(text)
        if not self.wrapped:
            return text
        from trimtab.schema.projection import unwrap

        return unwrap(text)

    def restore_arguments(self, name: str, text: str) -> str:
        projection = self.tool_projections.get(name)
        return text if projection is None else projection.restore(text)


def fit(
    intent: OperationIntent,
    capabilities: ModelCapabilities,
    row: Provider,
    model: str,
    *,
    tools: Sequence[FunctionTool] = (),
    answer_schema: JsonSchema | None = None,
    fallback: Fallback = Fallback(),  # noqa: B008 (it is frozen)
) -> Fitted:
    """Raises `ModelError` (`invalid_request`) where tools or a pinned host would have to be dropped."""

    row = replace(row, quirks=with_defaults(row.quirks, row.dialect))

    def for_hosts(reach: int) -> Fitted:
        return _fit(Draft(intent, capabilities, row, model, tools, fallback), answer_schema, reach)

    # The request is fitted to the first pinned host. The next ones share it, as long as that costs nothing.
    fitted, reach = for_hosts(1), 1
    while fitted.held_pins:
        try:
            wider = for_hosts(reach := reach + 1)
        except ModelError:
            break
        if _less_routing(wider) != _less_routing(fitted):
            break
        fitted = wider
    return replace(fitted, request=fitted.with_system(None))


def next_hosts(fitted: Fitted, fallback: Fallback) -> Fallback | None:
    """What to fit with after a request's pinned hosts have failed. None if no host was held back."""
    if not fitted.held_pins:
        return None
    return replace(fallback, ignore_hosts=(*fallback.ignore_hosts, *fitted.pins))


def _less_routing(fitted: Fitted) -> tuple[Request, str | None]:
    request = fitted.request
    return replace(request, extra={**(request.extra or {}), "provider": None}), fitted.guidance


def _fit(draft: Draft, answer_schema: JsonSchema | None, reach: int) -> Fitted:
    """The order matters: hosts narrow what the model takes, and reasoning rules out other settings."""
    _note_guesses(draft)
    pins, held_pins = route(draft, reach)
    fit_functions(draft)
    fit_provider_tools(draft)
    fit_reasoning(draft)
    keeps_reasoning = not draft.fallback.drop_reasoning or ask_to_drop_stale_reasoning(draft)
    show_reasoning(draft)
    fit_sampling(draft)
    schema = None if answer_schema is None else object_rooted(answer_schema)
    projection, held = fit_format(draft, schema)
    tool_projections = fit_strict_tools(draft)
    request = with_extra(draft)
    note_ignorable(draft)
    return Fitted(
        request=request,
        adjustments=tuple(draft.adjustments),
        schema_held=held,
        wrapped=schema is not answer_schema,
        guidance=draft.guidance,
        takes_system="system" not in draft.unsupported,
        answer_projection=projection,
        tool_projections=tool_projections,
        default_cap=draft.default_cap,
        recipient=Recipient(draft.row, draft.model, keeps_reasoning),
        row=draft.row,
        capabilities=draft.capabilities,
        pins=tuple(pins),
        held_pins=tuple(held_pins),
    )


def _note_guesses(draft: Draft) -> None:
    model = draft.capabilities
    if model.follows:
        reason = f"the table has no rules for this model, so it is taken to be like {model.follows}"
        draft.adjust("capabilities", None, model.follows, reason)
        # The codec goes by the model's name, which here says nothing. Reasoning must still go back.
        if draft.quirks.encrypted_reasoning and model.efforts:
            draft.add_raw({"include": ["reasoning.encrypted_content"]})
    if model.source == "unknown" and model.parameters is not None:
        draft.adjust("capabilities", None, "unknown", "no metadata was found, so only core fields are sent")
