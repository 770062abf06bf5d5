"""What a run asks of a person, as AG-UI interrupts, and the decisions that answer them."""

import hashlib
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec
from ag_ui import core as ag
from msgspec import Struct

from trimtab.core.errors import ToolError
from trimtab.runs.machine.policy import Call
from trimtab.runs.run import Run
from trimtab.schema.jsontext import InvalidValue, dump


class _Verdict(Struct, rename="camel", forbid_unknown_fields=True):
    """The answer to an approval. A misspelt edit is refused, or the call would run without it."""

    approved: bool
    edited_args: dict[str, Any] | None = None
    reason: str = ""


_VERDICT_SCHEMA = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "editedArgs": {"type": "object"},
        "reason": {"type": "string"},
    },
    "required": ["approved"],
}


class OpenCall(Struct):
    """A call that waits for approval, or a question that waits for its answer."""

    run: Run[Any]
    call: Call

    @property
    def id(self) -> str:
        """It changes with the arguments, so that a decision holds only for what the person saw."""
        seen = dump([self.run._state.created.nonce, self.call.id, self.call.arguments, self.call.attempts])
        return hashlib.sha256(seen.encode()).hexdigest()[:24]

    def interrupt(self, call_id: str, approves: bool) -> ag.Interrupt:
        """It has no `responseSchema` for someone who may not answer it."""
        call = self.call
        schema: dict[str, Any] | None
        if call.choices is None:
            reason, message, schema = "tool_call", call.reason, _VERDICT_SCHEMA if approves else None
        else:
            reason, message = "input_required", call.arguments.get("question")
            schema = {"type": "string", "enum": list(call.choices)} if call.choices else {"type": "string"}
        return ag.Interrupt(
            id=self.id,
            reason=reason,
            message=message,
            tool_call_id=call_id,
            response_schema=schema,
            expires_at=datetime.fromtimestamp(call.expires_at, UTC).isoformat() if call.expires_at else None,
            metadata={"tool": call.tool, "arguments": dump(call.arguments)},
        )

    def decision(self, entry: ag.ResumeEntry, by: str) -> Callable[[], object]:
        """A function that records this answer. Raises `InvalidValue` if it has the wrong shape."""
        run, call = self.run, self.call
        if entry.status == "cancelled":
            if call.choices is None:
                return partial(run.reject, call.id, by=by)
            return partial(run.provide, call.id, ToolError("The user gave no answer."), by)
        if call.choices is not None:
            return partial(run.provide, call.id, entry.payload, by)
        try:
            verdict = msgspec.convert(entry.payload, _Verdict)
        except msgspec.ValidationError as error:
            raise InvalidValue(f"An approval takes approved, editedArgs and reason: {error}.") from None
        if not verdict.approved:
            return partial(run.reject, call.id, verdict.reason, by)
        edits = None
        if verdict.edited_args is not None and dump(verdict.edited_args) != dump(call.arguments):
            # The protocol's edit replaces all the arguments, and None is how `approve` leaves one out.
            edits = dict.fromkeys(call.arguments) | verdict.edited_args
        return partial(run.approve, call.id, by, arguments=edits)


def open_calls(run: Run[Any]) -> list[OpenCall]:
    """All that a person can answer, with what the run's sub-agents ask."""
    questions = [call for call in run.deferred if call.choices is not None]
    return [OpenCall(run, call) for call in run.pending + questions]
