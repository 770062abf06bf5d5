"""The model's side of a run: which set-up is in force, and the events that record an attempt's result."""

import zlib
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import msgspec
from msgspec.structs import replace

from trimtab.client.answers import Answered, Called, Cut, Invalid, Refused, Verdict
from trimtab.client.retry import Again
from trimtab.client.setup import Setup, Target
from trimtab.core.messages import Dialect, Message
from trimtab.core.model_errors import ContextOverflowError, ModelError
from trimtab.core.response import Adjustment, Refusal, Response, Usage
from trimtab.core.text import well_formed
from trimtab.fit import ANSWER_SETTINGS, ModelCapabilities
from trimtab.runs.machine import log
from trimtab.runs.machine.compaction import limit_for
from trimtab.runs.machine.limits import Compact, Limits
from trimtab.runs.machine.state import State
from trimtab.schema.tree import without_labels

Judgement = Again | Verdict | ModelError
_LEAST_RESULT = 2000  # Bytes, however small the window.


def logged_setup(config: log.Configured) -> Setup:
    return msgspec.json.decode(config.setup, type=Setup)


def configured(
    models: Sequence[str],
    switched_to: Sequence[str],
    setup: Setup,
    limits: Limits,
    compact: Compact | None,
    redacts: bool,
    rows: tuple[tuple[str, Dialect, msgspec.Raw], ...],
    now: float,
) -> log.Configured:
    # One result may take about a quarter of what a request can hold.
    most = min(limits.tool_result_bytes, max(limit_for(compact, setup.targets[0]) or 1 << 62, _LEAST_RESULT))
    own, switched, encoded = tuple(map(str, models)), tuple(map(str, switched_to)), log.encode(setup)
    return log.Configured(now, own, msgspec.Raw(encoded), switched, most, compact is not None, redacts, rows)


def page_bytes(state: State, compact: Compact | None) -> int:
    """How much of a result may be read at once. It must fit whichever of the run's models gets it."""
    assert state.config is not None
    limits = [limit_for(compact, each, state.view.ceiling) for each in logged_setup(state.config).targets]
    return min([state.config.result_bytes, *[max(limit, _LEAST_RESULT) for limit in limits if limit]])


def own_setup(state: State) -> Setup | None:
    """The set-up that this very run has been given, if it has had a driver."""
    return logged_setup(state.config) if state.config and state.has_own_config else None


def switch_in_force(models: tuple[str, ...], state: State) -> tuple[str, ...]:
    """The models that `resume(model=)` chose. That lasts until the agent itself names others."""
    config = state.config
    return config.switched_to if config and config.models == models else ()


def setup_in_force(fresh: Setup, state: State) -> Setup:
    """The logged set-up if only the models' metadata has changed since, so that requests stay the same.

    A reply from a batch is read under the set-up that asked for it.
    """
    if state.config and state.batch:
        return logged_setup(state.config)
    if state.end or (state.config and bytes(state.config.setup) == log.encode(fresh)):
        return fresh
    if (logged := own_setup(state)) is None or len(logged.targets) != len(fresh.targets):
        return fresh
    pairs = list(zip(logged.targets, fresh.targets, strict=True))
    if any(_knows_more(new.capabilities, old.capabilities) for old, new in pairs):
        return fresh
    refreshed = tuple(replace(old, capabilities=new.capabilities) for old, new in pairs)
    return logged if log.encode(replace(logged, targets=refreshed)) == log.encode(fresh) else fresh


def _knows_more(new: ModelCapabilities, old: ModelCapabilities) -> bool:
    """Whether the run began while the model's metadata could not be had."""
    learnt_window = old.context_window is None and new.context_window is not None
    return (old.source == "unknown" and new.source != "unknown") or (old.cuts_prompt and learnt_window)


def deserves_another_go(state: State, targets: Sequence[Target], answer_attempts: int) -> bool:
    """Whether a run that was cut or gave no valid answer could now end otherwise."""
    if not (state.config and state.end and state.may_reopen) or state.end.outcome == "budget_exhausted":
        return False
    before = logged_setup(state.config).targets
    if [each.name for each in before] != [each.name for each in targets]:
        return True
    old, new = before[0].intent.max_output_tokens, targets[0].intent.max_output_tokens
    has_attempts = state.end.outcome == "answer_invalid" and state.corrections + 1 < answer_attempts
    return has_attempts or (old != new and (old is None or new is None or new > old))


def differences(config: log.Configured, models: Sequence[str], fresh: Setup) -> list[str]:
    """Name what `fresh` asks otherwise than a logged run did. The cap and the fallbacks change no answer."""
    logged = logged_setup(config)
    old, new = logged.targets[0], fresh.targets[0]
    pairs: dict[str, Sequence[object]] = {
        "system prompt": (logged.system, fresh.system),
        "answer type": (without_labels(logged.answer_schema), without_labels(fresh.answer_schema)),
        "set of tools": [
            {tool.name: (tool.description, without_labels(tool.parameters)) for tool in each.tools}
            for each in (logged, fresh)
        ],
    }
    if config.models[0] != models[0] and old.name != new.name:
        pairs["model"] = (old.name, new.name)
    elif not config.switched_to:
        pairs |= {name: (getattr(old.intent, name), getattr(new.intent, name)) for name in ANSWER_SETTINGS}
    return [name for name, (before, now) in pairs.items() if before != now]


def on_resume(state: State, now: float) -> list[log.Event]:
    """A driver has taken a stored run up."""
    return [log.Reopened(now) if state.closed else log.Resumed(now)]


def on_setup(state: State, config: log.Configured) -> list[log.Event]:
    """The driver works with this set-up, which is logged if it is new."""
    logged = state.config and replace(state.config, at=config.at)
    return [] if logged and log.encode(logged) == log.encode(config) else [config]


def broke(why: str, now: float) -> list[log.Event]:
    """The run cannot be set up or driven. Its calls are left as they are."""
    return [ended(now, "failed", why)]


def asking(stream: bool, now: float) -> list[log.Event]:
    """A request is about to be sent."""
    return [log.Asking(now, stream)]


def dropped(usage: Usage | None, cost: Decimal | None, now: float) -> list[log.Event]:
    """No reply will be read for the request in hand."""
    return [log.Dropped(now, usage, cost)]


def after_reply(
    state: State,
    response: Response[Any],
    step: Judgement,
    attempts: int,
    is_checked: bool,
    seconds: float,
    now: float,
) -> list[log.Event]:
    """The model replied. `attempts` is how many invalid answers end the run."""
    message = response.message
    arguments: tuple[str | None, ...] = ()
    if isinstance(step, Called):
        pairs = zip(message.tool_calls, step.arguments, strict=True)
        arguments = tuple([None if restored == call.arguments else restored for call, restored in pairs])
    if isinstance(step, Again):
        retry = step.retry
    else:
        retry = state.retry.renewed() if isinstance(step, (Invalid, ModelError)) else state.retry.next_turn()
    replied = log.Replied(
        now,
        message,
        response.finish_reason,
        response.usage,
        round(seconds, 3),
        response.cost,
        response.adjustments and _unlogged(response.adjustments, state),
        arguments,
        isinstance(step, (Again, ModelError)),
        retry,
        zlib.crc32(response.plan.content) if response.plan else None,
    )
    match step:
        case Called():
            return [replied]
        case Answered() if is_checked:
            return [replied, log.Proposed(now, step.json)]
        case Answered():
            return [replied, log.Ended(now, "completed", step.json)]
        case Refused():
            return [replied, ended(now, "refused", str(response.refusal))]
        case Cut():
            why = "The reply was cut at the output limit. Raise max_output_tokens; run.text has what came."
            return [replied, ended(now, "output_limited", why)]
        case Invalid():
            ask = "Answer again, in JSON that fits the schema."
            return [replied, _invalid(state, step.reason, ask, attempts, now)]
        case Again() | ModelError():
            return [replied, *_sequel(step, now)]
    return [replied]


def after_check(state: State, objection: str | None, attempts: int, now: float) -> list[log.Event]:
    """The agent's `check` has ruled on the proposed answer."""
    assert state.proposed is not None
    if objection is None:
        return [log.Ended(now, "completed", state.proposed.answer)]
    return [_invalid(state, objection, "Answer again.", attempts, now)]


def _invalid(state: State, reason: str, ask: str, attempts: int, now: float) -> log.Event:
    if state.corrections + 1 < attempts:
        return log.Corrected(now, Message.user(f"That answer is not valid: {reason}\n{ask}"))
    why = f"No valid answer in {attempts} attempts: {reason}. run.text has the last one."
    return ended(now, "answer_invalid", why)


def after_failure(
    state: State, error: ModelError, step: Judgement, ceiling: int | None, now: float
) -> list[log.Event]:
    """An attempt failed. `ceiling` is given for an overflow that compaction can mend."""
    assert isinstance(step, Again | ModelError)
    retry, delay = (step.retry, step.delay) if isinstance(step, Again) else (state.retry.renewed(), 0)
    usage, cost = (error.billed.usage, error.billed.cost) if error.billed else (None, None)
    failed = log.AttemptFailed(now, log.Failure.of(error), retry, delay, usage, cost, ceiling)
    if ceiling and (state.view.has_media() or _has_left_a_known_window(state)):
        return [log.Upgraded(now, 3), replace(failed, for_one_turn=True)]
    return [failed] if ceiling else [failed, *_sequel(step, now)]


def _has_left_a_known_window(state: State) -> bool:
    """Whether a fallback is being asked, in place of a first model whose window need not be learnt."""
    if not state.retry.target or state.config is None:
        return False
    return logged_setup(state.config).targets[0].capabilities.context_window is not None


def in_next_batch(state: State, error: ModelError, step: Judgement, retries: int) -> Judgement:
    """What follows an item's failure in a batch. A go can take a day, so each counts and none is delayed.

    One that was refused for free goes again too, since a whole batch is refused for one bad item.
    """
    if isinstance(step, Again) and not step.delay:
        return step
    is_free = error.retryable or (error.kind != "invalid_reply" and error.cause is None and not error.billed)
    if not is_free or isinstance(error, ContextOverflowError) or state.retry.failures >= retries:
        return error if isinstance(step, Again) else step
    return Again(replace(state.retry, failures=state.retry.failures + 1))


def _sequel(step: Again | ModelError, now: float) -> list[log.Event]:
    if isinstance(step, Again):
        return [log.Corrected(now, Message.user(step.note), slip=True)] if step.note else []
    if step.cause == "content_filter":  # Some providers report a blocked prompt as an HTTP error.
        return [ended(now, "refused", str(Refusal("prompt", str(step))))]
    return [log.Ended(now, "failed", failure=log.Failure.of(step))]


def within_budget(event: log.Event, spent: log.Ended | None) -> log.Event:
    """What follows an attempt, given the end that a budget now calls for."""
    if spent is None or type(event) is log.AttemptFailed:
        return event
    has_failed = type(event) is log.Ended and event.outcome == "failed"
    # A call that the time limit cut short is no failure of the model. And a run that needs no more turns
    # still says so if its limit could not be enforced.
    return spent if has_failed == (spent.outcome == "budget_exhausted") else event


def clock_stepped(seconds: float, now: float) -> list[log.Event]:
    """The driver saw the system's clock jump."""
    return [log.ClockStepped(now, seconds)]


def ended(now: float, outcome: log.Outcome, why: str) -> log.Ended:
    """An end with no answer."""
    return log.Ended(now, outcome, failure=log.Failure(well_formed(why)))


def _unlogged(adjustments: tuple[Adjustment, ...], state: State) -> tuple[Adjustment, ...]:
    """A long run can have one for each file that no longer fits, so they are looked up in a set."""
    logged = set(map(log.encode, state.adjustments))
    return tuple([each for each in adjustments if log.encode(each) not in logged])
