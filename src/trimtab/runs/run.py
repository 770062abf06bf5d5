"""A snapshot of a run, and the decisions that can be made from it."""

from __future__ import annotations

import time
from collections.abc import Callable
from decimal import Decimal
from typing import Any, Generic, TypeVar, cast

import msgspec

from trimtab.core.errors import NoAnswerError, RunBusyError, StaleDecisionError, TrimtabError, UnknownRunError
from trimtab.core.messages import Message
from trimtab.core.response import Adjustment, Usage, plus
from trimtab.core.text import well_formed
from trimtab.runs import decisions, log
from trimtab.runs.journal import Journal, read_log
from trimtab.runs.limits import Limits
from trimtab.runs.policy import Call
from trimtab.runs.results import finished, plain_arguments
from trimtab.runs.state import CallState, Phase, State, fold, sendable, summary
from trimtab.runs.steps import LOST
from trimtab.runs.stores.protocol import Outcome, Status, Store
from trimtab.schema.values import InvalidValue, TypeCodec

T_co = TypeVar("T_co", covariant=True)
_UNREAD: Any = object()
_WAIT_SECONDS = 0.1


def view(call: CallState, prefix: str = "") -> Call:
    return Call(
        prefix + call.id, call.tool, plain_arguments(call), call.reason, call.expires_at, call.attempts
    )


class Run(Generic[T_co]):
    """The run as it stood when this was made. Each decision returns a newer one."""

    # A map holds a hundred thousand of these.
    __slots__ = (
        *("id", "agent", "status", "outcome", "usage", "cost", "turns", "text"),
        *("_store", "_codec", "_size", "_state", "_children", "_end", "_answer", "_at"),
    )

    def __init__(self, journal: Journal, codec: TypeCodec | None, *, working: bool = False) -> None:
        state = journal.state
        self._store, self._codec, self._size = journal.store, codec, journal.size
        self._state: State | None = state
        self._end, self._answer, self._at = state.end, _UNREAD, time.time()
        self._children: dict[str, Run[Any]] | None = None
        self.id: str = journal.run_id
        self.agent: str = state.created.agent
        self.outcome: Outcome | None = state.end.outcome if state.end else None
        self.turns: int = state.turns
        self.text: str = state.text
        """The last reply's text, kept also when it is no valid answer."""
        self.usage: Usage = state.usage
        self.cost: Decimal | None = state.cost

        waits = state.end is None and summary(state).phase == "suspended"
        for call in state.calls.values():
            child = load_child(self._store, call)
            if child is not None:
                self._children = (self._children or {}) | {call.id: child}
                self.usage, self.cost = self.usage + child.usage, plus(self.cost, child.cost)
            if call.expired(self._at) or (call.phase == "delegated" and not (child and child.blocked)):
                waits = False
        self.status: Status = (
            "finished" if state.end else "suspended" if waits else "working" if working else "unattended"
        )

    def __repr__(self) -> str:
        return f"Run(id={self.id!r}, status={self.status!r}, outcome={self.outcome!r})"

    def __deepcopy__(self, memo: object) -> Run[T_co]:
        return self

    def __reduce__(self) -> str:
        raise TypeError(f"Run {self.id!r} holds an open store. Pass its id, and load it where it is needed.")

    @property
    def _full(self) -> State:
        return self._state or fold(self.events)

    def journal(self) -> Journal:
        """For drivers. Writing through it spoils this snapshot."""
        return Journal(self._store, self.id, self._full, self._size)

    def slim(self) -> Run[T_co]:
        """Let go of the conversation. It is read from the store again when asked for."""
        if self._state is not None and not self._state.calls:
            self._state = None
        return self

    @property
    def events(self) -> list[log.Event]:
        """The log, read from the store."""
        return read_log(self._store, self.id, self._size)

    @property
    def messages(self) -> list[Message]:
        """Can always be sent: a call that has no result yet is answered with a note that says so."""
        return sendable(self._full)

    @property
    def adjustments(self) -> list[Adjustment]:
        return list(self._full.adjustments)

    @property
    def error(self) -> TrimtabError | None:
        """Why the run finished as anything but `completed`."""
        return self._end.failure.error(self.id) if self._end and self._end.failure else None

    @property
    def pending(self) -> list[Call]:
        """Calls that await approval, with those of sub-agents."""
        return self._open("pending", "")

    @property
    def uncertain(self) -> list[Call]:
        """Calls that may or may not have taken effect, with those of sub-agents."""
        return self._open("uncertain", "")

    def _open(self, phase: Phase, prefix: str) -> list[Call]:
        if self._state is None or (phase == "pending" and self._state.closed):
            return []
        calls = []
        for call in self._state.calls.values():
            if call.phase == phase and not call.expired(self._at):
                calls.append(view(call, prefix))
            elif phase == "uncertain" and self.status == "unattended" and decisions.is_lost(call):
                calls.append(msgspec.structs.replace(view(call, prefix), reason=LOST))
            elif self._children and call.id in self._children:
                calls += self._children[call.id]._open(phase, f"{prefix}{call.id}/")
        return calls

    @property
    def blocked(self) -> bool:
        """Whether nothing more can happen until a person decides."""
        return self.status == "suspended" or (self.outcome not in (None, "failed") and bool(self.uncertain))

    @property
    def expires_at(self) -> float | None:
        """When the first pending approval lapses."""
        return min((call.expires_at for call in self.pending if call.expires_at), default=None)

    @property
    def answer(self) -> T_co:
        """Typed when the run came from its agent; plain JSON when it came from a `RunStore`."""
        if self._end is None or self._end.outcome != "completed":
            raise NoAnswerError(f"Run {self.id!r} has no answer. {self.explain()}", run_id=self.id)
        if self._answer is _UNREAD:
            stored = self._end.answer
            try:
                if self._codec is not None:
                    self._answer = self._codec.decode(self.text if stored is None else stored)
                else:
                    self._answer = self.text if stored is None else msgspec.json.decode(stored)
            except InvalidValue as error:
                raise NoAnswerError(
                    f"The stored answer of run {self.id!r} does not fit the agent's present answer type: "
                    f"{error}. agent.store.load({self.id!r}).answer has it as plain JSON.",
                    run_id=self.id,
                ) from None
        return cast(T_co, self._answer)

    def explain(self) -> str:
        """Where the run stands, and what to do next."""
        resume = f"agent.resume({self.id!r})"
        lines = (
            [f"It finished as {self.outcome}." + (f" {self.error}" if self.error else "")]
            if self._end
            else []
        )
        for call in self.uncertain:
            lines.append(
                f"{call.tool}({_brief(call)}) may have taken effect: {call.reason}. Check, then call "
                f"run.settle({call.id!r}, result) if it did, or run.retry({call.id!r}) if it did not."
            )
        for call in self.pending:
            lines.append(
                f"{call.tool}({_brief(call)}) awaits approval: "
                f"call run.approve({call.id!r}) or run.reject({call.id!r}, reason)."
            )
        if self.outcome == "failed":
            lines.append(f"Fix the cause, and {resume} tries again.")
        elif self.status == "suspended":
            lines.append(f"Then call {resume}.")
        elif self.status == "unattended":
            lines.append(f"It has work to do and nobody is driving it: call {resume}.")
        elif self.status == "working":
            lines.append("It is still working: run.wait() returns when it stops.")
        return " ".join(lines)

    def reload(self) -> Run[T_co]:
        return load(self._store, self.id, self._codec)

    def wait(self, timeout: float | None = None) -> Run[T_co]:
        """Follow a run that something else drives, until it is finished or suspended."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while (run := self._stopped(deadline)) is None:
            time.sleep(_WAIT_SECONDS)
        return run

    async def await_(self, timeout: float | None = None) -> Run[T_co]:
        import asyncio

        deadline = None if timeout is None else time.monotonic() + timeout
        while (run := await asyncio.to_thread(self._stopped, deadline)) is None:
            await asyncio.sleep(_WAIT_SECONDS)
        return run

    def _stopped(self, deadline: float | None) -> Run[T_co] | None:
        info = self._store.info(self.id)
        if info is None or info.status in ("finished", "suspended"):
            if (run := self.reload()).status in ("finished", "suspended"):
                return run
        if deadline is not None and time.monotonic() > deadline:
            working = info is not None and info.status == "working"
            why = (
                "working. Wait longer"
                if working
                else "unattended. Resume it, or start a worker for its agent"
            )
            raise WaitTimeoutError(f"Run {self.id!r} is still {why}.", run_id=self.id)
        return None

    def approve(self, call_id: str, by: str | None = None) -> Run[T_co]:
        return self._decide(call_id, "pending", lambda call, now: log.Approved(now, call.id, _name(by)))

    def reject(self, call_id: str, reason: str = "", by: str | None = None) -> Run[T_co]:
        """The model reads `reason`."""
        why = well_formed(f"Not run: a person rejected the call. {reason}".strip())
        return self._decide(
            call_id,
            "pending",
            lambda call, now: log.Finished(now, call.id, "rejected", why, True, by=_name(by)),
        )

    def settle(self, call_id: str, result: object, by: str | None = None) -> Run[T_co]:
        """Say what an uncertain call did: give its result, or a `ToolError` if it failed."""

        def decide(call: CallState, now: float) -> log.Event:
            try:
                event = finished(call, result, "settled", Limits().tool_result_bytes, now)
            except InvalidValue as error:
                raise TypeError(f"Cannot settle call {call_id!r} with this result: {error}") from None
            return msgspec.structs.replace(event, by=_name(by))

        return self._decide(call_id, "uncertain", decide)

    def retry(self, call_id: str, by: str | None = None) -> Run[T_co]:
        """Say that an uncertain call did not take effect, so that the next resume runs it."""
        return self._decide(
            call_id, "uncertain", lambda call, now: log.Requeued(now, call.id, "a person asked", _name(by))
        )

    def cancel(self, by: str | None = None) -> Run[T_co]:
        """End the run and its sub-agents. A running tool is uncertain until its result comes."""
        decisions.cancel(self._store, self.id, self._full.created.nonce, _name(by), time.time())
        return self.reload()

    def _decide(
        self, call_id: str | Call, phase: Phase, decide: Callable[[CallState, float], log.Event]
    ) -> Run[T_co]:
        path = call_id.id if isinstance(call_id, Call) else str(call_id)
        seen = next((call.attempts for call in self._open(phase, "") if call.id == path), None)
        run_id, own_id = decisions.owner_of(self._store, self.id, path)
        now = time.time()
        if phase == "uncertain":
            decisions.record_lost(self._store, run_id, now)

        def checked(state: State) -> list[log.Event]:
            call = decisions.open_call(state, run_id, own_id, phase, now)
            # What someone found out about one attempt says nothing of the next.
            replaced = run_id == self.id and state.created.nonce != self._full.created.nonce
            if replaced or seen not in (None, call.attempts):
                raise StaleDecisionError(
                    f"Call {path!r} of run {self.id!r} has changed since this snapshot was made. "
                    "Load the run again, and decide on what it shows.",
                    run_id=self.id,
                )
            event = decide(call, now)
            if isinstance(event, log.Requeued):
                decisions.check_retry(self._store, state, run_id, call)
            return [event]

        decisions.record(self._store, run_id, checked, now)
        return self.reload()


class WaitTimeoutError(RunBusyError, TimeoutError):
    """`Run.wait` gave up. The run goes on."""


def stored_answer(run: Run[Any]) -> str | msgspec.Raw | None:
    """As stored, so that no number loses a digit; on one line, however the model laid it out."""
    if run._end is None or run._end.outcome != "completed":
        return None
    typed = run._end.answer
    return run.text if typed is None else msgspec.Raw(msgspec.json.format(typed, indent=-1))


def _name(by: str | None) -> str | None:
    return None if by is None else well_formed(str(by))


def _brief(call: Call) -> str:
    text = ", ".join(f"{name}={value!r}" for name, value in call.arguments.items())
    return text if len(text) <= 200 else text[:199] + "…"


def load(store: Store, run_id: str, codec: TypeCodec | None) -> Run[Any]:
    journal = Journal.read(store, run_id)
    info = None if journal.state.end else store.info(run_id)
    # A log that has grown since it was read had a driver then.
    return Run(
        journal, codec, working=info is not None and (info.status == "working" or info.events > journal.size)
    )


def load_child(store: Store, call: CallState) -> Run[Any] | None:
    """None if the call is no sub-agent's, or that has not been stored yet."""
    try:
        return None if call.child is None else load(store, call.child, None)
    except UnknownRunError:
        return None
