"""Watching a run or a conversation from any process.

A follower only reads, so its leaving changes nothing.
"""

from __future__ import annotations

import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import astuple

from trimtab.core.errors import ConfigurationError, UnknownRunError
from trimtab.core.events import TextDelta
from trimtab.core.process import off_loop
from trimtab.runs.driver.sync import check_may_block
from trimtab.runs.events import (
    ASKED_AGAIN,
    MessageReceived,
    Restarted,
    RunEvent,
    RunStarted,
    RunStopped,
    announce,
)
from trimtab.runs.journal import Snapshot, at_checkpoint
from trimtab.runs.machine import log
from trimtab.runs.machine.standing import summary
from trimtab.runs.machine.state import State, apply, begin
from trimtab.runs.stores.protocol import RunInfo, Store, unknown_run

Followed = tuple[str, RunEvent]
"""An event, and the cursor from which to go on after it."""
_POLL_SECONDS, _QUIET_POLL_SECONDS = 0.05, 0.2
_RUNS_AT_ONCE = 50


class _Cursor(Struct):
    """A cursor. It holds all that another process needs to go on with no gap and no repeat."""

    run: int = 1
    """The run's number in its conversation."""
    event: int = 0
    """How many events of its log have been told."""
    part: int = 0
    """How much of the next one has."""
    shown: int = 0
    """The characters of the reply in progress that have been told, and below, their checksum."""
    checksum: int = 0
    nonce: int = 0
    """A checksum that tells the run from a later one of the same id. It is 0 until that is known."""

    def __str__(self) -> str:
        return ".".join(map(str, astuple(self)))


class Follower:
    """Turns a log, and the text of a reply in progress, into the events of a stream."""

    def __init__(
        self,
        store: Store,
        id: str,
        after: str | None,
        *,
        is_conversation: bool,
        waits: bool,
        check: Callable[[RunInfo], None] = lambda info: None,
    ) -> None:
        """Unless it `waits`, it ends once there is nothing more to come without word from outside.

        `check` raises for a run that must not be shown. Someone else may begin one after the follower has.
        """
        self._check = check
        self._store, self._id, self._is_conversation, self._waits = store, id, is_conversation, waits
        parts = [] if after is None else str(after).split(".")
        if parts and not (len(parts) in (5, 6) and all(p.isdecimal() and len(p) < 12 for p in parts)):
            raise ConfigurationError(f"{str(after)[:60]!r} is no cursor. Pass one from follow(), or None.")
        self._place = _Cursor(*map(int, parts))
        self._state: State | None = None
        self._created_at: float | None = None
        self._pieces: list[str] = []
        self._news_at = time.monotonic()

    @property
    def pause(self) -> float:
        """The seconds to wait before the next look. A server may have many followers of quiet runs."""
        is_lively = (self._state and self._state.asking) or time.monotonic() < self._news_at + 1
        return _POLL_SECONDS if is_lively else _QUIET_POLL_SECONDS

    def events(self) -> Iterator[Followed]:
        while (found := self.look()) is not None:
            yield from found
            if not found:
                check_may_block("follow()", "afollow()")
            time.sleep(0 if found else self.pause)

    async def aevents(self) -> AsyncIterator[Followed]:
        import asyncio

        while (found := await off_loop(self.look)) is not None:
            for each in found:
                yield each
            await asyncio.sleep(0 if found else self.pause)

    def so_far(self) -> Iterator[Followed]:
        """All that has happened until now, with no waiting."""
        while True:
            before = self._place.run, self._place.event
            yield from self.look() or ()
            if before == (self._place.run, self._place.event):
                return

    def look(self) -> list[Followed] | None:
        """What is new. None at the end."""
        store, place = self._store, self._place
        run_id = log.run_of(self._id, place.run) if self._is_conversation else self._id
        info = store.info(run_id)
        if info is None and (self._state is not None or place.event or not self._is_conversation):
            raise unknown_run(run_id, store.location)
        if info is not None:
            self._check(info)
            if self._state is not None and info.created_at != self._created_at:
                raise _deleted(run_id)
            self._created_at = info.created_at
            self._state = self._state or self._shortcut(info)
        size = self._state.events if self._state else 0
        if info is not None and info.events > size:
            events = log.decode(run_id, store.read(run_id, size))
            return [told for event in events for told in self._take(run_id, event)]
        if (state := self._state) is None:
            return [] if self._waits else None
        if state.asking:
            self._pieces += store.draft(run_id, state.asking, len(self._pieces))
            self._pieces = self._pieces and ["".join(self._pieces), *[""] * (len(self._pieces) - 1)]
            if self._pieces and len(text := self._pieces[0]) > place.shown and state.events == place.event:
                new, place.shown, place.checksum = text[place.shown :], len(text), _checksum(text)
                return [(str(place), TextDelta(new))]
        if state.closed and self._is_conversation and store.info(log.run_of(self._id, place.run + 1)):
            return [] if store.read(run_id, size) else self._next_runs()
        if self._waits or info is None or info.status not in ("finished", "suspended"):
            return []
        now = Snapshot.load(store, run_id)
        is_idle = now.state.events == size and now.standing.status in ("finished", "suspended")
        is_passed_on = self._is_conversation and state.closed and state.inbox
        return None if is_idle and not (is_passed_on and "uncertain" not in now.standing.needs) else []

    def _shortcut(self, info: RunInfo) -> State | None:
        """The state at the run's checkpoint, if the cursor is of this very run and is past that."""
        start = at_checkpoint(self._store, info) if info.checkpoint < self._place.event else None
        return start[0] if start and _checksum(start[0].created.nonce) == self._place.nonce else None

    def _next_runs(self) -> list[Followed]:
        """Go on to the conversation's next runs, many at a time."""
        first, told = self._place.run + 1, []
        ids = [log.run_of(self._id, number) for number in range(first, first + _RUNS_AT_ONCE)]
        # The logs are read last, so each run that has a next one is whole.
        infos = self._store.infos(ids)
        logs = self._store.read_many(list(infos))
        for number, id in enumerate(takewhile(logs.__contains__, ids), first):
            self._place, self._state, self._created_at = _Cursor(number), None, infos[id].created_at
            told += [each for event in log.decode(id, logs[id]) for each in self._take(id, event)]
        return told

    def _take(self, run_id: str, event: log.Event) -> list[Followed]:
        place, self._news_at = self._place, time.monotonic()
        told: list[RunEvent]
        if self._state is None:
            assert isinstance(event, log.Created)
            if place.nonce not in (0, nonce := _checksum(event.nonce)):
                raise _deleted(run_id)
            state = self._state = begin(event, plain=True)
            place.nonce, message_id = nonce, next(iter(event.message_ids), None)
            fresh = event.messages[event.carried :] if event.conversation else event.messages[-1:]
            told = [RunStarted(run_id), *[MessageReceived(each, message_id) for each in fresh]]
        else:
            state = self._state
            calls, was, said = state.calls, summary(state).phase, state.view.said
            apply(state, event)
            told = self._tell_reply(event)
            if state.view.said < said:  # A run that is opened again takes back its cut or invalid reply.
                told.append(ASKED_AGAIN)
            if isinstance(event, log.Posted):
                told.append(MessageReceived(event.message, None if event.digest is None else event.id))
            elif (news := announce(event, calls)) is not None:
                told.append(news)
            if (now := summary(state)).phase != was and now.phase != "open":
                told.append(RunStopped(run_id, now.phase, now.outcome))
        if state.events <= place.event:
            return []
        followed: list[Followed] = []
        for each in told[place.part : -1]:
            place.part += 1
            followed.append((str(place), each))
        place.event, place.part = state.events, 0
        if not state.asking or isinstance(event, log.Asking):
            place.shown, place.checksum, self._pieces = 0, 0, []
        return followed + [(str(place), last) for last in told[-1:]]

    def _tell_reply(self, event: log.Event) -> list[RunEvent]:
        """Make what has been shown of a reply come to its whole text, or void it."""
        shown = self._place.shown
        if isinstance(event, log.Replied) and not event.discarded:
            text = event.message.text
            if _checksum(text[:shown]) == self._place.checksum:
                return [TextDelta(text[shown:])] if text[shown:] else []
            return [Restarted("the whole reply differs from its start"), TextDelta(text)]
        is_void = shown and isinstance(event, log.Replied | log.AttemptFailed | log.Dropped)
        return [ASKED_AGAIN] if is_void else []


def _deleted(run_id: str) -> UnknownRunError:
    why = f"That cursor is of an earlier run {run_id!r}, which has been deleted."
    return UnknownRunError(f"{why} Follow from the start, with after=None.", run_id=run_id)


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))
