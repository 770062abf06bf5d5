"""`Run`: a snapshot of a run as users see it, and the decisions that can be made from it."""

from __future__ import annotations

import sys
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from decimal import Decimal
from types import MappingProxyType
from typing import Any, Generic, TypeVar, cast

import msgspec
from msgspec.structs import replace

from trimtab.core.errors import NoAnswerError, TrimtabError, WaitTimeoutError
from trimtab.core.messages import Message
from trimtab.core.process import off_loop
from trimtab.core.response import Adjustment, Plan, Usage
from trimtab.runs import decide
from trimtab.runs.decide import Decision
from trimtab.runs.definition import Definition
from trimtab.runs.driver.sync import check_may_block
from trimtab.runs.follow import Followed, Follower
from trimtab.runs.journal import Snapshot, read_log
from trimtab.runs.machine import calls, log
from trimtab.runs.machine.policy import Call
from trimtab.runs.machine.standing import Need, Status
from trimtab.runs.machine.state import State, fold
from trimtab.schema.values import InvalidValue

T_co = TypeVar("T_co", covariant=True)
_UNREAD: Any = object()
_NO_LABELS: Mapping[str, str] = MappingProxyType({})
_WAIT_SECONDS = 0.05


class Run(Generic[T_co]):
    """A run as it stood when this was made. Each decision returns a newer one."""

    # A map holds a hundred thousand of these.
    __slots__ = (
        *("id", "agent", "status", "outcome", "usage", "cost", "turns", "dropped", "text"),
        *("labels", "conversation"),
        *("_store", "_agent", "_size", "_snapshot", "_end", "_answer", "_message", "_model", "_seconds"),
    )

    def __init__(self, snapshot: Snapshot, agent: Definition | None, *, slim: bool = False) -> None:
        """A `slim` run lets go of its messages, and reads them from the store again when asked."""
        state = snapshot.state
        self._store, self._agent, self._size = snapshot.store, agent, state.events
        self._snapshot = None if slim and not (state.calls or state.under_way) else snapshot
        self._end, self._answer = state.end, _UNREAD
        self._message: str | None = None
        self._model, self._seconds = _last_model(state), state.seconds
        self.id: str = snapshot.id
        self.agent: str = state.created.agent
        self.status: Status = snapshot.standing.status
        self.outcome: log.Outcome | None = snapshot.standing.outcome
        self.turns: int = state.turns
        self.dropped: int = state.dropped
        """Requests whose replies were never read. `usage` and `cost` hold an estimate for each."""
        labels = state.created.labels
        self.labels: Mapping[str, str] = MappingProxyType(labels) if labels else _NO_LABELS
        self.conversation: str | None = state.created.conversation
        self.text: str = state.text
        """The last reply's text, kept also when it is no valid answer."""
        self.usage: Usage = snapshot.usage
        self.cost: Decimal | None = snapshot.standing.cost

    def __repr__(self) -> str:
        return f"Run(id={self.id!r}, status={self.status!r}, outcome={self.outcome!r})"

    def __deepcopy__(self, memo: object) -> Run[T_co]:
        return self

    def __reduce__(self) -> str:
        raise TypeError(f"Run {self.id!r} holds an open store. Pass its id, and load it where it is needed.")

    @property
    def _state(self) -> State:
        return self._seen.state

    @property
    def _seen(self) -> Snapshot:
        return self._snapshot or Snapshot.alone(self._store, self.id, self.events)

    @property
    def events(self) -> list[log.Event]:
        """The log, read from the store."""
        return read_log(self._store, self.id, self._size)

    @property
    def messages(self) -> list[Message]:
        """The whole transcript. A call that has no result is answered with a note that says so."""
        state = self._state
        state = state if state.view.is_transcript else fold(self.events, plain=True)
        return state.transcript(self.id if state.may_reopen or not state.closed else None)

    def request(self, turn: int) -> Plan:
        """The request of a turn, counted from 1, as it was sent. It needs no key and sends nothing.

        A log holds no address, so `url` is the one that this process would use. Raises `RequestChangedError`
        if the body can no longer be built byte for byte.
        """
        from trimtab.runs import past

        return past.request(self._store, self.id, self.events, turn, self._agent)

    @property
    def forked_from(self) -> tuple[str, int] | None:
        """For a fork, its original's id and the turn at which it began."""
        fork = self._state.created.fork
        return (fork.run, fork.turn) if fork else None

    @property
    def adjustments(self) -> list[Adjustment]:
        """What was changed to fit the model, each listed once."""
        return list(self._state.adjustments)

    @property
    def error(self) -> TrimtabError | None:
        """Why the run finished as anything but `completed`."""
        return self._end.failure.error(self.id) if self._end and self._end.failure else None

    @property
    def pending(self) -> list[Call]:
        """Calls that await approval, with those of sub-agents."""
        return self._calls("pending")

    @property
    def uncertain(self) -> list[Call]:
        """Calls that may or may not have taken effect, with those of sub-agents."""
        return [replace(call, reason=call.reason or calls.LOST) for call in self._calls("uncertain")]

    @property
    def deferred(self) -> list[Call]:
        """Calls that wait for a value or for the user's answer, with those of sub-agents."""
        return self._calls("deferred")

    def _calls(self, need: Need) -> list[Call]:
        found = self._snapshot.calls(need) if self._snapshot else ()
        return [calls.view(call, prefix) for prefix, _, call in found]

    @property
    def expires_at(self) -> float | None:
        """When the first pending approval lapses."""
        return min((call.expires_at for call in self.pending if call.expires_at), default=None)

    @property
    def answer(self) -> T_co:
        """The answer: typed when the run came from its agent, and plain JSON when from a `RunStore`."""
        if self._end is None or self._end.outcome != "completed":
            raise NoAnswerError(f"Run {self.id!r} has no answer. {self.explain()}", run_id=self.id)
        if self._answer is _UNREAD:
            stored = self._end.answer
            try:
                if self._agent is not None and self._agent.answer is not None:
                    self._answer = self._agent.answer.decode(self.text if stored is None else stored)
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
        lines = [f"It finished as {self.outcome}. {self.error or ''}".strip()] if self._end else []
        for call in self.uncertain:
            lines.append(
                f"{_brief(call)} may have taken effect: {call.reason}. Check, then call "
                f"run.settle({call.id!r}, result) if it did, or run.retry({call.id!r}) if it did not."
            )
        for call in self.pending:
            lines.append(
                f"{_brief(call)} awaits approval: call run.approve({call.id!r}) or "
                f"run.reject({call.id!r}, reason)."
            )
        for call in self.deferred:
            lines.append(f"{_brief(call)} waits for a value: call run.provide({call.id!r}, value).")
        if (batch := self._state.batch if self.status == "suspended" else None) is not None:
            lines.append(batch_advice(batch))
        elif self.outcome == "failed":
            lines.append(f"Fix the cause, and {resume} tries again.")
        elif self.status == "suspended":
            lines.append(f"Then call {resume}.")
        elif self.status == "unattended":
            lines.append(f"It has work to do and nobody is driving it: call {resume}.")
        elif self.status == "working":
            lines.append("It is still working: run.wait() returns when it stops.")
        return " ".join(lines)

    def reload(self) -> Run[T_co]:
        """A newer snapshot. If `post` gave this one, it is of the run that now holds that message."""
        found = Snapshot.load(self._store, self.id)
        while self._message in found.state.handed_over:
            found = Snapshot.load(self._store, log.run_of(self.conversation, found.state.created.number + 1))
        run: Run[T_co] = Run(found, self._agent)
        run._message = self._message
        return run

    def wait(self, timeout: float | None = None) -> Run[T_co]:
        """Follow a run that something else drives, until it is finished or suspended."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while (run := self._stopped(deadline)) is None:
            check_may_block("wait()", "`await agent.await_run(run)`")
            time.sleep(_WAIT_SECONDS)
        return run

    def _stopped(self, deadline: float | None) -> Run[T_co] | None:
        if self.outcome == "completed" and self.conversation is None:
            return self  # Nothing can change it any more.
        info = self._store.info(self.id)
        if info is None or info.status in ("finished", "suspended"):
            state = (run := self.reload())._state
            is_passed_on = state.closed and any(post.id == self._message for post in state.inbox)
            if run.status in ("finished", "suspended") and not (is_passed_on and not run.uncertain):
                return run
        if deadline is not None and time.monotonic() > deadline:
            why = "unattended. Resume it, or start a worker for its agent. If one is running, see its log"
            why = "working. Wait longer" if info is not None and info.status == "working" else why
            raise WaitTimeoutError(f"Run {self.id!r} is still {why}.", run_id=self.id)
        return None

    def follow(self, after: str | None = None) -> Iterator[Followed]:
        """Each event with its cursor, from the start or from `after`, until the run is finished or suspended.

        It only watches, so it works in any process.
        """
        return Follower(self._store, self.id, after, is_conversation=False, waits=False).events()

    def afollow(self, after: str | None = None) -> AsyncIterator[Followed]:
        """`follow`, for asyncio."""
        return Follower(self._store, self.id, after, is_conversation=False, waits=False).aevents()

    def approve(
        self, call_id: str, by: str | None = None, *, arguments: Mapping[str, Any] | None = None
    ) -> Run[T_co]:
        """Let a pending call run. `arguments` replace those of the same names, and the model is told."""
        Decision(self._seen, self._agent, call_id, by).approve(arguments)
        return self.reload()

    def reject(self, call_id: str, reason: str = "", by: str | None = None) -> Run[T_co]:
        """Refuse a pending call. The model reads `reason`."""
        Decision(self._seen, self._agent, call_id, by).reject(reason)
        return self.reload()

    def provide(self, call_id: str, value: object, by: str | None = None) -> Run[T_co]:
        """Give a deferred call its result, or a `ToolError`. Giving the same value again does nothing."""
        Decision(self._seen, self._agent, call_id, by).provide(value)
        return self.reload()

    async def aprovide(self, call_id: str, value: object, by: str | None = None) -> Run[T_co]:
        """`provide`, for asyncio."""
        return await off_loop(lambda: self.provide(call_id, value, by))

    def settle(self, call_id: str, result: object, by: str | None = None) -> Run[T_co]:
        """Say what an uncertain call did: give its result, or a `ToolError` if it failed."""
        Decision(self._seen, self._agent, call_id, by).settle(result)
        return self.reload()

    def retry(self, call_id: str, by: str | None = None) -> Run[T_co]:
        """Say that an uncertain call did not take effect, so that the next resume runs it."""
        Decision(self._seen, self._agent, call_id, by).retry()
        return self.reload()

    def cancel(self, by: str | None = None) -> Run[T_co]:
        """End the run and its sub-agents. A running tool is uncertain until its result comes."""
        decide.cancel(self._seen, by)
        return self.reload()


async def await_stop(run: Run[T_co], timeout: float | None) -> Run[T_co]:
    """`Run.wait`, for asyncio."""
    import asyncio

    deadline = None if timeout is None else time.monotonic() + timeout
    while (stopped := await off_loop(lambda: run._stopped(deadline))) is None:
        await asyncio.sleep(_WAIT_SECONDS)
    return stopped


def stored_answer(run: Run[Any]) -> str | msgspec.Raw | None:
    """The answer as it is stored, so that no number loses a digit, and on one line."""
    if run._end is None or run._end.outcome != "completed":
        return None
    typed = run._end.answer
    return run.text if typed is None else msgspec.Raw(msgspec.json.format(typed, indent=-1))


def _last_model(state: State) -> str | None:
    for message in reversed(state.view.messages):
        if origin := message.origin:
            return sys.intern(f"{origin.provider}:{origin.model}")
    return None


def batch_advice(batch: log.Batched) -> str:
    name = batch.id or batch.label
    if not batch.is_uncertain:
        return f"It waits for the batch {name}. Run its map again to fetch the reply."
    return (
        f"The batch {name} may have been paid for, but cannot be found. "
        "Check the key and the provider's console. To send it again, run its map with resend=True."
    )


def _brief(call: Call) -> str:
    text = ", ".join(f"{name}={value!r}" for name, value in call.arguments.items())
    return f"{call.tool}({text if len(text) <= 200 else text[:199] + '…'})"
