"""What people decide about a run. Each is checked against the store and recorded; none runs anything."""

from collections.abc import Callable, Sequence

from trimtab.core.errors import RunBusyError, StaleDecisionError
from trimtab.runs import log
from trimtab.runs.journal import Journal, amend
from trimtab.runs.state import CallState, Phase, State, summary, totals
from trimtab.runs.steps import LOST
from trimtab.runs.stores.protocol import Store

_WORDS: dict[Phase, str] = {
    "queued": "is waiting for the run to be resumed",
    "pending": "awaits approval",
    "running": "is running",
    "uncertain": "is uncertain",
    "delegated": "is with a sub-agent",
    "done": "already has its result",
}


def open_call(state: State, run_id: str, call_id: str, phase: Phase, now: float) -> CallState:
    """The call, if a decision for `phase` can still be made about it."""
    call = state.calls.get(call_id)
    if call is None:
        open_ids = [other.id for other in state.calls.values() if other.phase == phase]
        why = f"is not open. Calls that are {phase}: {', '.join(open_ids) or 'none'}"
    elif state.closed and phase != "uncertain":
        why = "will not run, as the run has finished"
    elif call.expired(now):
        why = "was not approved in time. Resume the run, and the model will be told"
    elif call.phase != phase:
        why = ("has been approved, and " if call.approved and phase == "pending" else "") + _WORDS[call.phase]
    else:
        return call
    raise StaleDecisionError(
        f"Call {call_id!r} of run {run_id!r} {why}. Load the run again to see where it stands.", run_id=run_id
    )


def check_retry(store: Store, state: State, run_id: str, call: CallState) -> None:
    if state.closed:
        raise StaleDecisionError(
            f"Run {run_id!r} has finished, so call {call.id!r} cannot run again. Settle it instead.",
            run_id=run_id,
        )
    if call.running_in is not None and store.is_alive(call.running_in):
        raise RunBusyError(
            f"Call {call.id!r} of run {run_id!r} ({call.tool}) is still running, so a retry could do it "
            "twice. Wait: its result will settle it.",
            run_id=run_id,
        )


def lineage(store: Store, run_id: str) -> list[str]:
    """The run, its parent and so on."""
    ids = [run_id]
    while (info := store.info(ids[-1])) is not None and info.parent is not None:
        ids.append(info.parent)
    return ids


def owner_of(store: Store, run_id: str, call_id: str) -> tuple[str, str]:
    """The run and the call that an id such as `c2/c1` names."""
    head, slash, rest = call_id.partition("/")
    call = Journal.read(store, run_id).state.calls.get(head) if slash else None
    return owner_of(store, call.child, rest) if call and call.child else (run_id, call_id)


def record(store: Store, run_id: str, decide: Callable[[State], Sequence[log.Event]], now: float) -> State:
    """Append a decision, and tell the runs above that there is work again.

    Those later writes only keep listings right: a driver looks at its sub-agents for itself.
    """
    ids = lineage(store, run_id)
    state = amend(store, run_id, decide, wake=ids[-1])
    for parent in ids[1:]:
        wake(store, parent, now)
    return state


def wake(store: Store, run_id: str, now: float) -> None:
    """Bring a run's listing into line with its sub-agents."""

    def decide(state: State) -> list[log.Event]:
        events: list[log.Event] = []
        for call in state.calls.values():
            if call.phase != "delegated" or call.child is None or store.info(call.child) is None:
                continue
            child = Journal.read(store, call.child).state
            listed = summary(child)
            if not state.closed and (listed.phase == "open" or not listed.waiting):
                events.append(log.Requeued(now, call.id, "its sub-agent can go on"))
            elif (listed.waiting, *totals(child)) != (call.child_waiting, call.child_usage, call.child_cost):
                events += (
                    log.Blocked(now, call.id, listed.waiting),
                    log.ChildSpent(now, call.id, *totals(child)),
                )
        return events

    amend(store, run_id, decide, wake=None)


def is_lost(call: CallState) -> bool:
    """Of a run that has no driver: whether the call is uncertain, though nobody has lived to record that."""
    return call.phase == "running" and call.effect == "default"


def record_lost(store: Store, run_id: str, now: float) -> None:
    """Only a claim proves that the driver is gone."""
    if not any(map(is_lost, Journal.read(store, run_id).state.calls.values())):
        return
    try:
        epoch = store.claim(run_id)
    except RunBusyError:
        return
    try:
        amend(
            store,
            run_id,
            lambda s: [log.Doubted(now, c.id, LOST) for c in s.calls.values() if is_lost(c)],
            None,
        )
    finally:
        store.release(run_id, epoch)


def cancel(store: Store, run_id: str, nonce: str, by: str | None, now: float) -> None:
    def decide(state: State) -> list[log.Event]:
        if state.created.nonce != nonce:
            raise StaleDecisionError(
                f"Run {run_id!r} was deleted and begun anew. Load it again.", run_id=run_id
            )
        if state.end is not None and state.end.outcome not in ("failed", "cancelled"):
            raise StaleDecisionError(
                f"Run {run_id!r} has already finished as {state.end.outcome}, so there is nothing to cancel.",
                run_id=run_id,
            )
        return [cancelled(now, by)]

    cancel_children(store, run_id, record(store, run_id, decide, now), now)


def cancelled(now: float, by: str | None = None) -> log.Ended:
    why = f"The run was cancelled{f' by {by}' if by else ''}. Its messages can start a follow-up run."
    return log.Ended(now, "cancelled", failure=log.Failure(why), by=by)


def cancel_children(store: Store, run_id: str, state: State, now: float) -> None:
    # One that is not stored yet will look at its parent before it does anything.
    children = [call.child for call in state.calls.values() if call.child and store.info(call.child)]
    for child in children:
        cancel_children(store, child, amend(store, child, lambda _: [cancelled(now)], wake=None), now)
    if children:
        wake(store, run_id, now)
