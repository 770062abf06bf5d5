"""A run's state, joined to its stored log by compare-and-set."""

from collections.abc import Callable, Sequence

from trimtab.core.errors import UnknownRunError
from trimtab.runs import log
from trimtab.runs.state import State, admits, apply, fold, summary
from trimtab.runs.stores.protocol import Commit, Store


def read_log(store: Store, run_id: str, size: int | None = None) -> list[log.Event]:
    records = store.read(run_id)[:size]
    if not records:
        raise UnknownRunError(
            f"There is no run {run_id!r} in {store.location}. See `trimtab runs list`.",
            run_id=run_id,
        )
    return log.decode(run_id, records)


class Journal:
    """`state` runs ahead of the store by the events in `unsaved`. Nothing acts on those yet."""

    def __init__(self, store: Store, run_id: str, state: State, size: int, epoch: int | None = None) -> None:
        self.store = store
        self.run_id = run_id
        self.state = state
        self.size = size
        self.epoch = epoch
        self.unsaved: list[log.Event] = []

    @classmethod
    def read(cls, store: Store, run_id: str) -> "Journal":
        events = read_log(store, run_id)
        return cls(store, run_id, fold(events), len(events))

    def add(self, event: log.Event) -> None:
        if admits(self.state, event):
            apply(self.state, event)
            self.unsaved.append(event)

    def commit(self, *, release: bool = False, wake: str | None = None) -> Commit:
        records = [log.encode(event) for event in self.unsaved]
        return Commit(self.run_id, self.size, records, summary(self.state), self.epoch, release, wake)

    def saved(self) -> list[log.Event]:
        events, self.unsaved = self.unsaved, []
        self.size += len(events)
        return events

    def rebase(self) -> None:
        """Take in what others have written, then add again those of our events that can still follow."""
        stored = read_log(self.store, self.run_id)
        ours, self.unsaved = self.unsaved, []
        landed = {log.encode(event) for event in stored[self.size :]}  # An interrupted commit may have.
        self.state, self.size = fold(stored), len(stored)
        for event in ours:
            if log.encode(event) not in landed:
                self.add(event)

    def catch_up(self) -> None:
        if self.store.read(self.run_id, self.size):
            self.rebase()


def amend(
    store: Store, run_id: str, decide: Callable[[State], Sequence[log.Event]], wake: str | None
) -> State:
    """Append, without driving the run, whatever `decide` makes of its latest state."""
    while True:
        journal = Journal.read(store, run_id)
        for event in decide(journal.state):
            journal.add(event)
        if not journal.unsaved or store.append(journal.commit(wake=wake)):
            return journal.state
