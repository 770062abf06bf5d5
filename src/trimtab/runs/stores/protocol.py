"""What a store promises: append-only logs of opaque events, each with at most one driver."""

from collections.abc import Sequence
from decimal import Decimal
from math import inf
from typing import Literal, NamedTuple, Protocol, TypedDict, Unpack

from msgspec import Struct

from trimtab.core.errors import RunBusyError, RunConflictError, StoreError, UnknownRunError
from trimtab.runs.machine.log import Outcome
from trimtab.runs.machine.phases import Wait
from trimtab.runs.machine.standing import Status, Summary


class NewRun(Struct, frozen=True):
    id: str
    agent: str
    fingerprint: str
    """A digest of the agent's name, the prompt and the history."""
    title: str
    parent: str | None = None
    labels: dict[str, str] = {}
    conversation: str | None = None
    due_at: float = 0
    """Left at 0, workers take it only when nothing else is due."""
    map: str | None = None
    follows: str | None = None
    """The run before it in its conversation. If that has been deleted, this one is not stored."""

    @property
    def summary(self) -> Summary:
        return Summary(due_at=self.due_at)


class RunInfo(Struct, frozen=True):
    """A run as a listing shows it, read without its log."""

    id: str
    agent: str
    status: Status
    """An open run is `working` while a live driver holds it, and otherwise `unattended`."""
    outcome: Outcome | None
    waiting: int
    turns: int
    tokens: int | None
    cost: Decimal | None
    title: str
    parent: str | None
    created_at: float
    updated_at: float
    events: int
    fingerprint: str
    due_at: float | None = None
    """When the run has work to do with no word from outside."""
    waits: tuple[Wait, ...] = ()
    checkpoint: int = 0
    labels: dict[str, str] = {}
    conversation: str | None = None
    strikes: int = 0
    """How many drivers in a row have claimed it, and then neither got a reply nor left in order."""
    map: str | None = None
    """The id of the map that it is an item of."""
    reason: str | None = None

    @property
    def summary(self) -> Summary:
        """What is stored of it. `RunStore.list` has already applied the time now to what it returns."""
        phase = self.status if self.status == "suspended" or self.status == "finished" else "open"
        return Summary(
            phase,
            self.outcome,
            self.waiting,
            self.turns,
            self.tokens,
            self.cost,
            self.waits,
            self.due_at,
            self.checkpoint,
            self.reason,
        )


class Alike(Struct, frozen=True):
    """Items of one map that stand alike, counted."""

    map: str
    agent: str
    status: Status
    outcome: Outcome | None
    reason: str | None
    count: int
    example: str
    """The id of one of them."""
    created_at: float
    updated_at: float
    tokens: int | None
    cost: Decimal | None


class Commit(Struct, frozen=True):
    """Events that are stored together or not at all."""

    run_id: str
    after: int
    """How many events the log must hold now: the compare-and-set."""
    events: Sequence[bytes]
    summary: Summary
    epoch: int | None = None
    """The driver's claim. None for a decision, which anyone may append."""
    release: bool = False
    """Give the claim up in the same transaction."""
    wake: str | None = None
    """A run that now has work. If that run was submitted to workers, they must come to hear of it."""


class Piece(NamedTuple):
    """Some text of a reply in progress."""

    run_id: str
    event: int
    number: int
    text: str


class Filters(TypedDict, total=False):
    """What `Store.find` takes. None is the same as leaving a filter out."""

    agent: str | None
    agent_has: str | None
    status: Status | None
    outcome: Outcome | None
    waiting: bool
    """Runs that may need a person, by `Summary.may_wait`."""
    unfinished: bool
    labels: dict[str, str] | None
    conversation: str | None
    map: str | None
    """The empty string keeps the runs that are no map's items."""
    reason: str | None
    prefix: str | None
    parent: str | None
    updated_before: float | None
    limit: int | None
    offset: int


def page(filters: Filters) -> tuple[int, int]:
    """The limit and offset, within what every store can count."""
    limit, most = filters.get("limit"), 2**61
    return most if limit is None else min(max(limit, 0), most), min(max(filters.get("offset", 0), 0), most)


class RunLostError(RunBusyError):
    """The claim has been released, or another driver has taken the run."""


def unknown_run(run_id: str, location: str) -> UnknownRunError:
    return UnknownRunError(
        f"There is no run {run_id!r} in {location}. Check the id, or see `trimtab runs list`.", run_id=run_id
    )


def busy_run(run_id: str) -> RunBusyError:
    return RunBusyError(
        f"Run {run_id!r} is being driven by another thread or process. Wait for it, or cancel it.",
        run_id=run_id,
    )


def part_of_conversation(conversation: str) -> RunConflictError:
    return RunConflictError(
        f"That would leave part of the conversation {conversation!r}, which could then not be read. "
        "Delete all of its runs, as conversation.delete() does."
    )


def lost_run(run_id: str) -> RunLostError:
    return RunLostError(
        f"This driver no longer holds run {run_id!r}. Load the run to see where it stands.", run_id=run_id
    )


def refusal(commit: Commit, events: int | None, holds: bool, location: str) -> Exception | Literal[False]:
    """Why a commit was not stored, given the log's length (None if there is no such run)."""
    if events is None:
        return unknown_run(commit.run_id, location)
    if commit.epoch is not None and not holds:
        return lost_run(commit.run_id)
    if events < commit.after:
        return StoreError(
            f"Run {commit.run_id!r} had {commit.after} events, but {location} now holds {events}. "
            "The run or the store was replaced, perhaps by a backup. Load the run again."
        )
    return False


class Store(Protocol):
    """Safe to share between threads and to inherit across a fork. Failures are `StoreError`.

    A write that returns is durable. An epoch is a positive number that grows with each claim of a run.
    A write that is interrupted or cancelled is stored whole or not at all, possibly a moment later.
    """

    blocking: bool
    """Whether calls may wait on a disk or a network, and so belong off the event loop."""
    location: str
    """Where the store is, for messages. It holds no password."""

    def create(self, run: NewRun, events: Sequence[bytes]) -> int | None:
        """Store a new run, claimed by the caller, and return the epoch. None if the id exists.

        Also None if the run that it `follows` does not.
        """

    def submit(self, runs: Sequence[tuple[NewRun, Sequence[bytes]]]) -> None:
        """Store new runs, unclaimed, and wake workers for them. A run that exists only wakes them."""

    def restore(self, runs: Sequence[tuple[RunInfo, Sequence[bytes]]]) -> None:
        """Store runs from another store together, unclaimed, with their times. Skip those that exist."""

    def claim(self, run_id: str) -> int:
        """Become the driver. `RunBusyError` if a live one exists, `UnknownRunError` if the run does not."""

    def release(self, run_id: str, epoch: int) -> None:
        """Give a claim up, if it still stands. Never raises: one that cannot be written lapses anyway."""

    def append(self, commit: Commit) -> bool:
        """False if the log has grown past `after`. Raises `RunLostError`, or `UnknownRunError`."""

    async def aappend(self, commit: Commit) -> bool:
        """The same, off the event loop. Concurrent runs share transactions."""

    def read(self, run_id: str, after: int = 0) -> list[bytes]:
        """The events after the first `after`, byte for byte. Empty for an unknown run."""

    def read_many(self, run_ids: Sequence[str]) -> dict[str, list[bytes]]:
        """The whole logs of those runs that exist."""

    def due(
        self, agents: Sequence[str], now: float, limit: int, *, submitted: bool = False
    ) -> Sequence[RunInfo]:
        """Runs of these agents that have no driver, and are due or have a sub-agent that is.

        An open sub-agent counts only while the run is suspended. One that has ended is due for a result
        that it left under way, which always counts.

        They come most urgent first, and about `limit` for each agent. `submitted` asks only for those that
        were handed to workers, where the store keeps that.
        """

    def put_drafts(self, drafts: Sequence[Piece]) -> None:
        """Keep more of the text of replies in progress. It is no part of any log, and need not be durable."""

    def draft(self, run_id: str, event: int, after: int) -> list[str]:
        """The pieces of the reply to the request that is event number `event`, less the first `after`."""

    def drop_drafts(self, run_id: str) -> None: ...

    def info(self, run_id: str) -> RunInfo | None:
        return self.infos([run_id]).get(run_id)

    def infos(self, run_ids: Sequence[str]) -> dict[str, RunInfo]:
        """Those of any number of runs that exist."""

    def find(self, **filters: Unpack[Filters]) -> Sequence[RunInfo]:
        """Newest first: the children of `parent`, or the runs that have no parent."""

    def count_items(self, **filters: Unpack[Filters]) -> Sequence[Alike]:
        """The maps' items among what `find` would give with no limit, counted by the store."""

    def delete(self, run_ids: Sequence[str], *, thorough: bool = False, before: float = inf) -> int:
        """Remove and count runs, with their descendants and whatever shared bytes only they hold.

        `RunBusyError` if one has a driver, and `RunConflictError` if part of a conversation would be left.
        Nothing changes then, unless it came about during a large deletion: that may go in steps, each of
        whole families and conversations.
        `thorough` asks that no copy of their bytes stays in the store's files, however long that takes.
        A run that was last changed at or after `before` is spared, with the rest of its conversation.
        """

    def process_token(self) -> str:
        """A name for this process, for `is_alive`."""

    def is_alive(self, token: str) -> bool: ...

    def close(self) -> None:
        """Free connections. Others may share this object, so claims stand and the next call reconnects."""
