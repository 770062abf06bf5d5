"""Reasoning as a level, a budget or a switch, and the output cap that it shares."""

from collections.abc import Sequence

from trimtab.core.request import Effort
from trimtab.fit.capabilities import EFFORTS, Conflict, ModelCapabilities
from trimtab.fit.draft import Draft

_BUDGETS: dict[Effort, int] = {
    "minimal": 1024,
    "low": 2048,
    "medium": 8192,
    "high": 16384,
    "xhigh": 24576,
    "max": 32768,
}
"""What a level stands for, where a model takes only the other form."""

_DEFAULT_CAP = 64_000
_ROOM_TO_ANSWER = 8192
_NO_BUDGETS = "the model takes a level, not a budget"

Choice = Effort | int | bool | None
"""A level, a budget, True for a bare switch, or None for nothing sent."""


def _nearest(effort: Effort, levels: Sequence[Effort]) -> Effort:
    """Downward first, as more reasoning than was asked for costs more. `levels` is in rising order."""
    lower = [level for level in levels if EFFORTS.index(level) <= EFFORTS.index(effort)]
    return lower[-1] if lower else levels[0]


def fit_reasoning(draft: Draft) -> None:
    """Write the reasoning fields and the output cap, and note what this choice rules out."""
    model, room = draft.capabilities, draft.fallback.output_room
    cap = _fit_cap(draft)
    # A cap in `extra` is the caller's too.
    given = (draft.intent.extra or {}).keys() & {"max_tokens", "max_completion_tokens", "max_output_tokens"}
    cap_is_ours = (
        draft.intent.max_output_tokens is None and not given and "max_output_tokens" not in draft.unsupported
    )
    if room is not None:
        room = max(min(room, model.max_output_tokens or room), draft.quirks.min_output_tokens)
    choice, reason = _choose(draft, room if cap_is_ours else cap)
    can_stop = "off" in (model.efforts or ())

    conflicts = _conflicts(draft, choice)
    if draft.tools and "tools" in conflicts:
        if not can_stop:
            raise draft.refuse(
                "takes no tools on this API while it reasons, and it cannot stop reasoning. "
                "Call it through the provider's Responses API, as in openai:MODEL."
            )
        choice, reason = "off", "on this API the model takes tools only with reasoning off"
    elif draft.tools and "tools_if_asked" in conflicts and choice is not None:
        choice, reason = None, "on this API the model takes no level beside tools"
    elif draft.intent.forces_tool and "forced_tool" in conflicts and choice is None and can_stop:
        # The forced call was asked for, and the reasoning was not.
        choice, reason = "off", "the model can be made to call a tool only with reasoning off"

    _write(draft, choice)
    _record(draft, choice, reason)
    if cap is None and draft.quirks.needs_cap and "max_output_tokens" not in draft.unsupported:
        # As high as is known to be safe, since a low cap cuts answers.
        needed = _ROOM_TO_ANSWER + (choice if type(choice) is int else 0)
        cap = min(model.max_output_tokens or needed, max(_DEFAULT_CAP, needed))
    if cap_is_ours:
        if room is not None and (cap is None or room < cap):
            cap = room
            draft.adjust("max_output_tokens", None, cap, "the prompt leaves no room for a longer reply")
        draft.default_cap = cap
    _write_cap(draft, cap)
    draft.conflicts = _conflicts(draft, choice)


def show_reasoning(draft: Draft) -> None:
    """A caller who asks for reasoning pays for it, and most providers return it without being asked."""
    fields = draft.capabilities.show_reasoning
    sent = draft.fields.get("reasoning") or draft.fields.get("reasoning_budget")
    if not fields or sent in (None, "off") or draft.intent.reasoning == "off":
        return
    if draft.fallback.hide_reasoning:
        draft.adjust("show_reasoning", True, None, "the provider refused to show the model's thoughts")
    else:
        draft.add_raw(fields)


def ask_to_drop_stale_reasoning(draft: Draft) -> bool:
    """Ask Claude to drop just the reasoning that a change has voided. False if it cannot be asked.

    Only adaptive thinking takes the option. With any other kind, all reasoning must be left out by us.
    """
    # The models that tie reasoning to its conversation think adaptively unless they are told otherwise.
    kind = "adaptive"
    if draft.fields.get("reasoning") == "off" or "reasoning_budget" in draft.fields:
        kind = "other"
    for raw in (draft.raw, draft.intent.extra or {}):
        if isinstance(thinking := raw.get("thinking"), dict):
            kind = thinking.get("type", kind)
    if kind != "adaptive" or not draft.quirks.signed_thinking:
        return False
    option = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    draft.add_raw({"thinking": {"type": kind, **option}})
    reason = "the provider drops reasoning from before a change to the system prompt, tools or history"
    draft.adjust("thinking", None, option, reason)
    return True


def _never_reasons(model: ModelCapabilities) -> bool:
    return model.efforts == () and not (model.budgets or model.reasons_by_default or model.reasoning_on)


def _choose(draft: Draft, cap: int | None) -> tuple[Choice, str]:
    effort, budget, model = draft.intent.reasoning, draft.intent.reasoning_budget, draft.capabilities
    if effort is None and budget is None:
        return None, ""
    if _never_reasons(model):
        return None, "the model does not reason"
    if "reasoning" in draft.unsupported:
        return None, draft.unsupported["reasoning"]

    efforts = EFFORTS if model.efforts is None else model.efforts
    levels = [level for level in EFFORTS[1:] if level in efforts]
    budgets = model.budgets or ((1, None) if draft.quirks.takes_budgets else None)
    if model.budgets is False or "reasoning_budget" in draft.unsupported:
        budgets = None
    if effort == "off":
        if "off" in efforts:
            return "off", "reasoning is off"
        least: Choice = levels[0] if levels else budgets[0] if budgets else None
        return least, "the model cannot stop reasoning"
    if budgets and (budget is not None or not levels):
        return _choose_budget(draft, budget or _BUDGETS[effort or "medium"], budgets, cap)
    if not levels and model.reasoning_on:
        return True, "the model has a switch and no levels"
    if not levels:
        return None, "the model has no levels"
    if effort is None:
        wanted = [level for level, tokens in _BUDGETS.items() if tokens <= (budget or 0)] or [levels[0]]
        return _nearest(wanted[-1], levels), _NO_BUDGETS
    return _nearest(effort, levels), f"the model takes the levels {', '.join(levels)}"


def _choose_budget(
    draft: Draft, wanted: int, budgets: tuple[int, int | None], cap: int | None
) -> tuple[Choice, str]:
    least, most = budgets
    budget = max(least, min(wanted, most or wanted))
    reason = f"the model takes a budget from {least}" + (f" to {most}" if most else "")
    if draft.intent.reasoning_budget is None:
        reason = "the model takes a budget in tokens, not a level"
    room = cap or draft.capabilities.max_output_tokens
    shares_cap = draft.quirks.needs_cap or draft.capabilities.budget_below_cap
    if not shares_cap or room is None or budget < room:
        return budget, reason
    # The cap bounds what the caller pays, so it is the budget that gives way, leaving room to answer.
    if least < room:
        budget = max(least, room - min(room // 2, _ROOM_TO_ANSWER))
        return budget, f"a budget must be below the output cap of {room}"
    return None, f"the least budget, {least}, is not below the output cap of {room}"


def _conflicts(draft: Draft, choice: Choice) -> set[Conflict]:
    model = draft.capabilities
    if choice == "off" or (choice is None and not model.reasons_by_default):
        return set()
    return {*model.not_with_reasoning, *(model.not_with_budget if type(choice) is int else ())}


def _write(draft: Draft, choice: Choice) -> None:
    model = draft.capabilities
    if choice is True:
        draft.add_raw(model.reasoning_on or {})
    elif choice == "off" and model.reasoning_off is not None:
        draft.add_raw(model.reasoning_off)
    elif choice is not None:
        draft.fields["reasoning_budget" if type(choice) is int else "reasoning"] = choice


def _record(draft: Draft, choice: Choice, reason: str) -> None:
    """A setting that went out in the other form has that form as its `sent`, unless both were given."""
    effort, budget = draft.intent.reasoning, draft.intent.reasoning_budget
    sent = "on" if choice is True else choice
    is_off = effort == "off" and _never_reasons(draft.capabilities)
    if effort is None or budget is None:
        field = "reasoning" if budget is None else "reasoning_budget"
        draft.adjust(field, budget or effort, sent, reason, already_true=is_off)
    elif type(choice) is int and effort != "off":
        alone = "a level and a budget cannot go together, so the budget is sent"
        draft.adjust("reasoning", effort, None, alone)
        draft.adjust("reasoning_budget", budget, choice, reason)
    else:
        draft.adjust("reasoning", effort, sent, reason, already_true=is_off)
        has_level = choice in _BUDGETS and effort != "off"
        draft.adjust("reasoning_budget", budget, None, _NO_BUDGETS if has_level else reason)


def _fit_cap(draft: Draft) -> int | None:
    wanted, limit = draft.intent.max_output_tokens, draft.capabilities.max_output_tokens
    least = draft.quirks.min_output_tokens
    if wanted is None:
        return None
    if "max_output_tokens" in draft.unsupported:
        cap, reason = None, draft.unsupported["max_output_tokens"]
    elif wanted < least:
        cap, reason = least, f"{draft.row.name} takes no cap below {least}"
    else:
        cap, reason = min(wanted, limit or wanted), f"the model writes at most {limit} tokens"
        # A gateway passes over a host whose window cannot hold the prompt and the cap together.
        if (window := draft.pinned_window) and cap >= window:
            cap, reason = None, f"the host's whole window is {window} tokens, which ends the reply"
    draft.adjust("max_output_tokens", wanted, cap, reason)
    return cap


def _write_cap(draft: Draft, cap: int | None) -> None:
    listed = draft.capabilities.parameters or ()
    spellings = [name for name in ("max_tokens", "max_completion_tokens") if name in listed]
    if cap and spellings and draft.quirks.output_cap_field not in spellings:
        draft.add_raw({spellings[0]: cap})
    else:
        draft.fields["max_output_tokens"] = cap
