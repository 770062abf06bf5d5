"""Which run an id names. The same id with the same agent and input is the same run, never started twice."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from trimtab.core.errors import ConfigurationError, RunConflictError
from trimtab.core.messages import Message, Prompt, ToolResult, as_messages
from trimtab.runs.definition import Definition, context_of
from trimtab.runs.journal import amend
from trimtab.runs.machine import decisions, log
from trimtab.runs.machine.phases import NOT_KNOWN, NOT_RUN
from trimtab.runs.machine.state import State
from trimtab.runs.stores.protocol import NewRun, RunInfo, Store

ID_LENGTH = 500
ANY_ID_LENGTH = 10_000  # A sub-agent's id is longer than its parent's.
MOST_LABELS = 64
_TITLE_LENGTH = 120


class Opening(Struct, frozen=True):
    """A run that is asked for, and may or may not be stored yet."""

    run: NewRun
    created: log.Created
    is_new: bool
    """It is known not to be stored, so looking can be skipped."""
    before: State | None = None
    """In a conversation, the state of the run that it follows."""

    @classmethod
    def of(
        cls,
        agent: str,
        id: str | None,
        prompt: Prompt,
        history: Sequence[Message] = (),
        parent: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Opening:
        """With no `id`, it gets a random one."""
        name = new_id() if id is None else id if parent else check_id(id)
        messages = (*as_messages(history), *as_messages(prompt))
        if not messages:
            raise ConfigurationError(f"Run {name!r} has no prompt. Pass a string or at least one message.")
        labels = checked_labels(labels) if labels is not None else {}
        digest = hashlib.sha256(log.encode((agent, messages))).hexdigest()[:32]
        created = log.Created(time.time(), log.FORMAT, agent, messages, os.urandom(16).hex(), parent, labels)
        run = NewRun(name, agent, digest, _title(messages), parent, labels, None, created.at)
        return cls(run, created, id is None)

    def redacted(self, agent: Definition, context: Any) -> Opening:
        """With its messages as they may be stored. A conversation's have been redacted on their way in."""
        if agent.hooks.redact is None or self.created.conversation is not None:
            return self
        given = context_of(self.run.id, self.created.labels, context)
        messages = tuple([agent.redacted(given, message) for message in self.created.messages])
        run = replace(self.run, title=_title(messages))
        return replace(self, run=run, created=replace(self.created, messages=messages))

    def as_submitted(self, *, in_bulk: bool = False) -> tuple[NewRun, list[bytes]]:
        """What `Store.submit` takes. Workers take runs that came `in_bulk` only when nothing else is due."""
        return replace(self.run, due_at=0) if in_bulk else self.run, [log.encode(self.created)]

    def check(self, stored: RunInfo) -> None:
        """Refuse to take a stored run for this one, unless it is."""
        check_agent(self.run.agent, stored.id, stored.agent)
        check_labels(self.run.labels, stored)
        if stored.fingerprint != self.run.fingerprint or stored.parent != self.run.parent:
            raise RunConflictError(
                f"Run {stored.id!r} was started with another prompt or history ({stored.title!r}). "
                "Use a new id, or resume that run. For a follow-up, pass history=run.messages with a new id.",
                run_id=stored.id,
            )

    @property
    def open_notes(self) -> list[ToolResult]:
        """Notes in the history that stand for calls of a run that was still open."""
        parts = [part for each in self.created.messages if each.role == "tool" for part in each.parts]
        return [part for part in parts if type(part) is ToolResult and part.open_in is not None]

    def follow_on(self, store: Store) -> None:
        """Refuse a history with a call that may still run, or has run since. The model could repeat it.

        A run that a raised limit could reopen is superseded instead, so that its calls never run.
        """
        for note in self.open_notes:
            earlier = note.open_in or ""
            if store.info(earlier) is None:
                is_safe = note.content == NOT_RUN
            else:
                state = amend(store, earlier, _close_for_good)
                call = next((each for each in state.calls.values() if each.provider_id == note.call_id), None)
                has_begun = call is None or (call.attempts and call.effect != "read_only")
                is_safe = state.closed and call is not None and (note.content == NOT_KNOWN or not has_begun)
            if not is_safe:
                raise RunConflictError(
                    f"This history was taken while run {earlier!r} had a call open, so a follow-up could do "
                    "that call twice. Finish that run (decide its calls and resume it) or cancel it, and "
                    f"then pass history=agent.load({earlier!r}).messages. "
                    f"For a chat, use agent.conversation(id).",
                    run_id=earlier,
                )


def _close_for_good(state: State) -> list[log.Event]:
    return decisions.supersede(state, time.time()) if state.may_reopen else []


def _title(messages: Sequence[Message]) -> str:
    return " ".join(messages[-1].text[: _TITLE_LENGTH * 2].replace("\0", " ").split())[:_TITLE_LENGTH]


def checked_labels(labels: Any) -> dict[str, str]:
    if not isinstance(labels, Mapping):
        raise ConfigurationError(f"labels must be a dict of strings, not a {type(labels).__name__}.")
    pairs = list(labels.items())
    for pair in pairs:
        is_text = all(isinstance(x, str) and x.isprintable() and len(x) <= 200 for x in pair)
        if len(pairs) > MOST_LABELS or not is_text or not pair[0]:
            raise ConfigurationError(
                f"labels must be a dict of at most {MOST_LABELS} names and values, each a str of up to 200 "
                f"printable characters. This one has {len(pairs)}, such as {str(pair[0])[:60]!r}: "
                f"{type(pair[1]).__name__}."
            )
    return {str.__str__(name): str.__str__(value) for name, value in pairs}


def check_labels(labels: Mapping[str, str], stored: RunInfo) -> None:
    if labels != stored.labels:
        # The stored ones are not shown, as they may be another tenant's.
        what = f"The conversation {stored.conversation!r}" if stored.conversation else f"Run {stored.id!r}"
        raise RunConflictError(
            f"{what} has other labels than {dict(labels)}. Use another id.", run_id=stored.id
        )


def new_id() -> str:
    return "r_" + os.urandom(8).hex()


def check_id(id: object, longest: int = ID_LENGTH) -> str:
    if not isinstance(id, str) or not id.isprintable() or not 0 < len(id) <= longest:
        raise ConfigurationError(
            f"{str(id)[:80]!r} ({type(id).__name__}) cannot be a run's id. "
            f"Use a str of 1 to {ID_LENGTH} printable characters."
        )
    return id


def check_agent(name: str, run_id: str, stored: str) -> None:
    if stored != name:
        raise RunConflictError(
            f"Run {run_id!r} belongs to the agent {stored!r}, and this agent is {name!r}. "
            "Use that agent, or another id.",
            run_id=run_id,
        )
