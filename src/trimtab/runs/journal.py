"""A run's state, joined to its stored log by compare-and-set.

Anyone may read a run or amend it. Only a driver claims one.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise

from msgspec import Struct

from trimtab.core.errors import StoreError, UnknownRunError
from trimtab.core.response import Usage
from trimtab.runs.machine import decisions, log
from trimtab.runs.machine.phases import CallState
from trimtab.runs.machine.standing import Need, Standing, need_of, standing, summary
from trimtab.runs.machine.state import State, admits, apply, begin, fold, restore
from trimtab.runs.stores.protocol import Commit, RunInfo, Store, unknown_run

Decide = Callable[[State], Sequence[log.Event]]
_KEPT_RUNS = 256
_KEPT_BYTES = 64 << 20
_WORTH_KEEPING = 24  # Events. A shorter log is read as quickly as it would be looked up.
_PAGE = 128


class _Kept(Struct, frozen=True):
    """A state that this process has already folded. It is never changed, and is checked before each use."""

    run_id: str
    state: State
    last: bytes
    """Its last event. If the store has the same in that place, it is the same run."""


_kept: dict[tuple[int, str], _Kept] = {}
"""One for each long run or conversation, so that each decision or message reads only what is new."""


def read_log(store: Store, run_id: str, size: int | None = None) -> list[log.Event]:
    """The run's events, or the first `size` of them."""
    records = store.read(run_id)[:size]
    if not records:
        raise unknown_run(run_id, store.location)
    return log.decode(run_id, records)


class Journal:
    """`state` runs ahead of the store by the events in `unsaved`. Nothing acts on those yet."""

    def __init__(self, store: Store, run_id: str, state: State, last: bytes = b"") -> None:
        self.store = store
        self.run_id = run_id
        self.state = state
        self.size = state.events
        """How many events are stored."""
        self.last = last
        self.epoch: int | None = None
        """The claim, if this is a driver's journal."""
        self.unsaved: list[log.Event] = []
        self._records: list[bytes] = []

    @classmethod
    def new(cls, store: Store, run_id: str, created: log.Created, before: State | None) -> Journal:
        """For a run that is not stored yet."""
        journal = cls(store, run_id, begin(created, before))
        journal.size, journal.unsaved = 0, [created]
        return journal

    @classmethod
    def read(cls, store: Store, run_id: str, info: RunInfo | None = None) -> Journal:
        if (info := info or store.info(run_id)) is None:
            if store.info(first := log.run_of(run_id, 1)) is None:
                raise unknown_run(run_id, store.location)
            why = f"{run_id!r} is a conversation, not a run. Load one of its runs, such as {first!r}."
            raise UnknownRunError(why, run_id=run_id)
        return cls(store, run_id, *_fold_stored(store, info))

    def add(self, events: Iterable[log.Event], *, if_possible: bool = False) -> None:
        """`if_possible` is for events that others' writes may have overtaken. Any other misfit is a bug."""
        for event in events:
            if admits(self.state, event):
                apply(self.state, event)
                self.unsaved.append(event)
            elif not if_possible:
                raise AssertionError(f"{type(event).__name__} cannot follow in run {self.run_id!r}")

    def commit(self, *, release: bool = False, wake: str | None = None) -> Commit:
        """What to append to the store. If that succeeds call `saved`, and otherwise `rebase`."""
        self._records = [log.encode(event) for event in self.unsaved]
        return Commit(self.run_id, self.size, self._records, summary(self.state), self.epoch, release, wake)

    def saved(self) -> list[log.Event]:
        events, self.unsaved = self.unsaved, []
        self.size += len(events)
        self.last = self._records[-1] if events else self.last
        return events

    def rebase(self) -> None:
        """Take in what others have written, then add again those of our events that can still follow."""
        stored = Journal.read(self.store, self.run_id)
        # A commit that was interrupted may have been stored all the same.
        landed = set(self.store.read(self.run_id, self.size)[: stored.size - self.size])
        # A checkpoint of ours holds the state that we are giving up.
        ours, self.unsaved = [event for event in self.unsaved if type(event) is not log.Checkpoint], []
        self.state, self.size, self.last = stored.state, stored.size, stored.last
        self.add([event for event in ours if log.encode(event) not in landed], if_possible=True)

    def catch_up(self) -> None:
        if self.store.read(self.run_id, self.size):
            self.rebase()

    def claim(self) -> int:
        """Become the run's driver, and take in what was written before that. Returns the epoch."""
        epoch = self.store.claim(self.run_id)
        try:
            records = self.store.read(self.run_id, self.size - 1)
            if records[:1] != [self.last]:  # It has been deleted, and another run has its id.
                raise unknown_run(self.run_id, self.store.location)
            if records[1:]:
                self.rebase()
        except BaseException:
            self.store.release(self.run_id, epoch)
            raise
        return epoch

    def keep(self) -> None:
        """Remember the state, which must be saved and must not change afterwards."""
        conversation = self.state.created.conversation
        if conversation is None and (self.size < _WORTH_KEEPING or self.state.closed):
            return
        key = id(self.store), conversation or self.run_id
        _kept.pop(key, None)
        _kept[key] = _Kept(self.run_id, self.state, self.last)
        room = _KEPT_BYTES
        for count, (key, kept) in enumerate(reversed(_kept.copy().items())):
            room -= kept.state.view.size + kept.state.view.held
            if count and (room < 0 or count >= _KEPT_RUNS):
                _kept.pop(key, None)


def _fold_stored(store: Store, info: RunInfo) -> tuple[State, bytes]:
    """A run's state and its last event, from the latest point that needs nothing before it.

    A conversation's run goes on from the run before, so the search may lead back along its chain.
    """
    kept, chain = _kept.get((id(store), info.conversation or info.id)), [info]
    earlier: list[RunInfo] = []
    while (start := _start_of(store, chain[-1], kept)) is None and (number := _number(chain[-1])) > 1:
        if not earlier:
            reach = 1 if kept and len(chain) == 1 else _PAGE
            ids = [log.run_of(info.conversation, n) for n in range(max(number - reach, 1), number)]
            found = store.infos(ids)
            earlier = [found[id] for id in ids if id in found]
        if not earlier or _number(earlier[-1]) != number - 1:
            if was_deleted(store, info):
                raise unknown_run(info.id, store.location)
            raise StoreError(
                f"The conversation {info.conversation!r} lacks its run {number - 1}. Delete the rest."
            )
        chain.append(earlier.pop())

    ids = [each.id for each in reversed(chain)]
    whole = ids[1:] if start else ids
    logs = store.read_many(whole) if len(whole) > 1 else {id: store.read(id) for id in whole}
    state, last = (start[0], start[1][0]) if start else (None, b"")
    unread = log.decode(ids[0], start[1][1:]) if start else []
    records = start[1] if start else []
    for run_id in whole:
        if not (records := logs.get(run_id, [])):
            raise unknown_run(run_id, store.location)
        created, *rest = log.decode(run_id, records)
        assert isinstance(created, log.Created)
        if state is not None:
            if state.events > created.after:  # What we kept of that run is from after this one began.
                _kept.pop((id(store), info.conversation or ""), None)
                return _fold_stored(store, info)
            for event in unread[: created.after - state.events]:
                apply(state, event)
        state, unread = begin(created, state), rest
    assert state is not None
    for event in unread:
        apply(state, event)
    return state, records[-1] if records else last


def _start_of(store: Store, info: RunInfo, kept: _Kept | None) -> tuple[State, list[bytes]] | None:
    """A state from the middle of this run, with its last event and those that follow."""
    if kept is not None and kept.run_id == info.id and kept.state.events > info.checkpoint:
        records = store.read(info.id, kept.state.events - 1)
        if records[:1] == [kept.last]:
            return kept.state.copy(), records
    return at_checkpoint(store, info)


def at_checkpoint(store: Store, info: RunInfo) -> tuple[State, list[bytes]] | None:
    """The state at a run's latest checkpoint, with that event and those that follow."""
    if info.checkpoint and (records := store.read(info.id, info.checkpoint)):
        if (state := restore(log.decode(info.id, records[:1])[0])) is not None:
            return state, records
    return None


def was_deleted(store: Store, info: RunInfo) -> bool:
    """Whether the run has been deleted since `info` was read. Another may have its id by now."""
    return (now := store.info(info.id)) is None or now.created_at != info.created_at


def _number(info: RunInfo) -> int:
    return 0 if info.conversation is None else int(info.id.rpartition("#")[2])


def amend(store: Store, run_id: str, *deciders: Decide) -> State:
    """Append, without driving the run, what each decider in turn makes of its latest state.

    Workers are woken.
    """
    while True:
        journal = Journal.read(store, run_id)
        for decide in deciders:
            journal.add(decide(journal.state))
        line = lineage(store, run_id) if journal.unsaved and journal.state.created.parent else [run_id]
        # Once a sub-agent or its first ancestor has ended, it cannot make that one due. So its parents are
        # woken: before, in case this process dies, and after, in case their calls are parked again meanwhile.
        root = store.info(line[-1]) if line[1:] else None
        above = line if root and (root.outcome or journal.state.closed) else []
        _wake_parents(store, above)
        if not journal.unsaved or store.append(journal.commit(wake=line[-1])):
            journal.saved()
            journal.keep()
            _wake_parents(store, above)
            return journal.state


def amend_undriven(store: Store, run_id: str, decide: Decide) -> None:
    """`amend`, with the run claimed meanwhile. Raises `RunBusyError` if it has a driver."""
    epoch = store.claim(run_id)
    try:
        amend(store, run_id, decide)
    finally:
        store.release(run_id, epoch)


def _wake_parents(store: Store, line: list[str]) -> None:
    for child, parent in pairwise(line):
        amend(store, parent, partial(decisions.subagent_ended, child=child, now=time.time()))


def lineage(store: Store, run_id: str) -> list[str]:
    """The run, its parent and so on."""
    ids = [run_id]
    while (info := store.info(ids[-1])) is not None and info.parent is not None:
        ids.append(info.parent)
    return ids


def root_of(store: Store, run_id: str) -> State:
    """The state of the run at the top of a sub-agent's line."""
    return Journal.read(store, lineage(store, run_id)[-1]).state


def subagents_of(state: State) -> list[str]:
    """The ids of its sub-agents' runs that have not reported back. They need not be stored yet."""
    return [wait.run for wait in state.waits if wait.run is not None]


def cancel_subagents(store: Store, state: State) -> None:
    """End the sub-agents of a run that has ended. One that is not stored yet will see that for itself."""
    for child in subagents_of(state):
        with suppress(UnknownRunError):
            ended = amend(store, child, lambda child: decisions.cancel(child, None, time.time()))
            cancel_subagents(store, ended)


class Snapshot(Struct, frozen=True):
    """A run at one moment, with those of its sub-agents that are open or have a call under way."""

    store: Store
    id: str
    state: State
    last: bytes
    at: float
    driven: bool
    children: dict[str, Snapshot]
    """By the id of each one's run."""
    standing: Standing

    @classmethod
    def of(cls, journal: Journal, *, driven: bool = False, at: float | None = None) -> Snapshot:
        """It reads the store only for sub-agents. Do not use the journal afterwards."""
        state, at, children = journal.state, at or time.time(), {}
        below = subagents_of(state) + [call.child for call in state.under_way.values() if call.child]
        infos = journal.store.infos(below) if below else {}
        for child in below:
            with suppress(UnknownRunError):
                children[child] = cls.load(journal.store, child, at, infos.get(child))
        whole = standing(summary(state), {id: child.standing for id, child in children.items()}, at, driven)
        return cls(journal.store, journal.run_id, state, journal.last, at, driven, children, whole)

    @classmethod
    def load(
        cls, store: Store, run_id: str, at: float | None = None, info: RunInfo | None = None
    ) -> Snapshot:
        """`info` spares a query, if the caller has just read it."""
        info = info or store.info(run_id)
        journal = Journal.read(store, run_id, info)
        # A log that has grown since `info` was read had a driver then.
        driven = info is None or info.status == "working" or journal.size > info.events
        return cls.of(journal, driven=driven, at=at)

    @classmethod
    def alone(cls, store: Store, run_id: str, events: Sequence[log.Event]) -> Snapshot:
        """A run with no driver, from its own log and nothing before it in its conversation."""
        return cls.of(Journal(store, run_id, fold(events, plain=True)))

    def journal(self) -> Journal:
        """One that goes on from here, and leaves this snapshot as it is."""
        return Journal(self.store, self.id, self.state.copy(), self.last)

    @property
    def usage(self) -> Usage:
        open_ones = [self.children[id] for id in subagents_of(self.state) if id in self.children]
        return sum([child.usage for child in open_ones], self.state.usage)

    def calls(
        self, need: Need, prefix: str = "", closed: bool = False
    ) -> Iterator[tuple[str, Snapshot, CallState]]:
        """The calls with this need: the prefix of each one's id, the run that made it, and itself."""
        if need not in self.standing.needs:
            return
        state, closed = self.state, closed or self.state.closed
        in_hand = [call for call in state.calls.values() if call.id not in state.under_way]
        for call in (*state.under_way.values(), *in_hand):
            if call.child in self.children:
                yield from self.children[call.child].calls(need, f"{prefix}{call.id}/", closed)
            elif need == need_of(call.wait, closed and call.id not in state.under_way, self.at, self.driven):
                yield prefix, self, call
