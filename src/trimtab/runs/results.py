"""From what a model replied, or a tool did, to the events that record it. No I/O."""

from decimal import Decimal
from typing import TYPE_CHECKING, Any

import msgspec

from trimtab.client.steps import Again, Answered, Calls, Cut, Invalid, Refused, Verdict
from trimtab.core.errors import ModelError, ToolError
from trimtab.core.messages import Attachment, Message
from trimtab.core.response import Refusal, Response
from trimtab.core.text import well_formed
from trimtab.runs import log
from trimtab.runs.limits import Limits
from trimtab.runs.state import CallState, State
from trimtab.runs.steps import Stop, Tools, harmless_failure, without_result
from trimtab.runs.tools import Tool
from trimtab.schema.values import InvalidValue, encode_result

if TYPE_CHECKING:
    from trimtab.runs.run import Run

ATTACHMENT_BYTES = 64 << 20
_REPEAT_DELAY = 0.1


def after_reply(
    state: State,
    response: Response[Any],
    verdict: Again | Verdict,
    *,
    typed: bool,
    attempts: int,
    began: float,
    now: float,
) -> list[log.Event]:
    message = response.message
    arguments: tuple[str | None, ...] = ()
    if isinstance(verdict, Calls):
        pairs = zip(message.tool_calls, verdict.arguments, strict=True)
        arguments = tuple([None if restored == call.arguments else restored for call, restored in pairs])
    if isinstance(verdict, Again):
        progress = verdict.progress
    else:
        progress = state.progress.correcting() if isinstance(verdict, Invalid) else state.progress.next_turn()
    replied = log.Replied(
        now,
        message,
        response.finish_reason,
        response.usage,
        round(now - began, 3),
        response.cost,
        tuple([new for new in response.adjustments if new not in state.adjustments]),
        arguments,
        isinstance(verdict, Again),
        progress,
    )
    match verdict:
        case Answered():
            return [replied, log.Ended(now, "completed", verdict.json if typed else None)]
        case Refused():
            return [replied, log.Ended(now, "refused", failure=log.Failure(str(response.refusal)))]
        case Cut():
            why = "The reply was cut at the output limit. Raise max_output_tokens; run.text has what came."
            return [replied, log.Ended(now, "output_limited", failure=log.Failure(why))]
        case Invalid() if state.corrections + 1 < attempts:
            ask = f"That answer is not valid: {verdict.reason}\nAnswer again, in JSON that fits the schema."
            return [replied, log.Corrected(now, Message.user(ask))]
        case Invalid():
            why = f"No valid answer in {attempts} attempts: {verdict.reason}. run.text has the last one."
            return [replied, log.Ended(now, "answer_invalid", failure=log.Failure(well_formed(why)))]
    return [replied]


def after_failure(state: State, error: ModelError, again: Again | None, now: float) -> log.AttemptFailed:
    billed = error.partial if error.partial and error.partial.usage.total_tokens is not None else None
    return log.AttemptFailed(
        now,
        log.Failure.of(error),
        # An explicit resume gets a fresh retry budget.
        again.progress if again else state.progress.correcting(),
        again.delay if again else 0,
        billed.usage if billed else None,
        billed.cost if billed else None,
    )


def after_last_failure(error: ModelError, over_budget: Stop | None, now: float) -> log.Ended:
    if over_budget is not None and over_budget[0] == "budget_exhausted":  # The time limit cut the call short.
        return log.Ended(now, over_budget[0], failure=over_budget[1])
    if error.provider_code == "content_filter":  # Azure reports a blocked prompt as an HTTP error.
        return log.Ended(now, "refused", failure=log.Failure(str(Refusal("prompt", str(error)))))
    return log.Ended(now, "failed", failure=log.Failure.of(error))


def check_call(call: CallState, tools: Tools) -> dict[str, Any] | str:
    """The call's typed arguments, or why it cannot be run."""
    tool = tools.get(call.tool)
    if tool is None:
        return f"There is no tool named {call.tool!r}. The tools are: {', '.join(tools) or 'none'}."
    try:
        values: dict[str, Any] = tool.derivation.decode(call.arguments)
    except InvalidValue as error:
        return well_formed(f"Invalid arguments for {call.tool}: {error}")
    return values


def refused_call(call: CallState, how: log.How, why: str, now: float) -> log.Event:
    if call.unsure:  # The model must not be told that nothing happened.
        return log.Doubted(now, call.id, f"an attempt gave no result, and it may not run again: {why}")
    return log.Finished(now, call.id, how, well_formed(why), True)


def finished(call: CallState, value: object, how: log.How, limit: int, now: float) -> log.Finished:
    """Raises `InvalidValue` for a value that has no JSON form."""
    attachments: tuple[Attachment, ...] = ()
    if isinstance(value, Attachment):
        value = [value]
    if isinstance(value, list | tuple) and Attachment in map(type, value):
        attachments = tuple(item for item in value if isinstance(item, Attachment))
        value = "\n".join(encode_result(item) for item in value if not isinstance(item, Attachment))
    failed = isinstance(value, ToolError)
    content = well_formed(str(value) if failed else encode_result(value))

    size = len(content) if content.isascii() else len(content.encode())
    if size <= limit and attachments:
        size, limit = sum(len(item.data or b"") for item in attachments), ATTACHMENT_BYTES
    if size > limit:
        # Calling an effect a failure would invite the model to repeat it.
        did = "failed" if failed else "succeeded"
        content = (
            f"The call {did}, but its result of {size} bytes is over the limit of {limit} and was left out."
        )
        content += " Ask for less." if call.effect == "read_only" else " Do not repeat it."
        return log.Finished(now, call.id, how, content, failed or call.effect == "read_only")
    return log.Finished(
        now, call.id, "failed" if failed and how == "returned" else how, content, failed, attachments
    )


def after_fault(
    call: CallState,
    tool: Tool[..., Any],
    limits: Limits,
    reason: str,
    now: float,
    running_in: str | None = None,
) -> log.Event:
    """The body raised or timed out."""
    if call.effect == "read_only":
        return harmless_failure(call, reason, now)
    delay = _REPEAT_DELAY * 2 ** min(call.attempts - 1, 8)
    return without_result(call, tool, limits, reason, now, delay=delay, running_in=running_in)


def after_child(
    call: CallState, run: "Run[Any]", limit: int, now: float
) -> tuple[list[log.Event], log.Failure | None]:
    """The events for a sub-agent that has stopped, and why its parent must fail, if it must."""
    spent, state = log.ChildSpent(now, call.id, run.usage, run.cost), run.journal().state
    end = state.end
    # A child that failed may have had effects. Told of the failure, the model would delegate them again.
    if run.blocked or run.outcome == "failed":
        blocked = log.Blocked(now, call.id, len(run.pending) + len(run.uncertain))
        return [spent, blocked], end.failure if end and end.outcome == "failed" else None
    if end is None:
        return [spent, log.Requeued(now, call.id, "its sub-agent has more to do")], None
    value: object = state.text if end.answer is None else end.answer
    if end.outcome != "completed":
        ran = ", ".join(dict.fromkeys(state.effects))
        caution = f" It had already called {ran}; do not have that repeated." if ran else ""
        value = ToolError(f"The sub-agent ended as {end.outcome}, with no answer.{caution}")
    return [spent, finished(call, value, "returned", limit, now)], None


def plain_arguments(call: CallState) -> dict[str, Any]:
    """For people to read. A number keeps every digit that the tool would get."""
    values = _ARGUMENTS.decode(call.arguments.strip() or "{}")
    return dict(values)


def _number(text: str) -> object:
    return float(text) if Decimal(repr(float(text))) == Decimal(text) else Decimal(text)


_ARGUMENTS = msgspec.json.Decoder(float_hook=_number)
