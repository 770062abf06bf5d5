"""What people decide about a run. Each is checked against the store and recorded; none runs anything."""

from collections.abc import Callable, Sequence

from trimtab.core.errors import RunBusyError, StaleDecisionError
from trimtab.runs import log
from trimtab.runs.journal import Journal, amend
from trimtab.runs.state import CallState, Phase, State
from trimtab.runs.stores.protocol import Store

Decide = Callable[[CallState, float], log.Event]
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
    for child, parent in zip(ids, ids[1:], strict=False):

        def wake(above: State, child: str = child) -> list[log.Event]:
            blocked = [c for c in above.calls.values() if c.child == child and c.phase == "delegated"]
            return [log.Requeued(now, call.id, "its sub-agent can go on") for call in blocked]

        amend(store, parent, wake, wake=None)
    return state


def cancel(store: Store, run_id: str, by: str | None, now: float) -> None:
    def decide(state: State) -> list[log.Event]:
        if state.end is not None and state.end.outcome not in ("failed", "cancelled"):
            raise StaleDecisionError(
                f"Run {run_id!r} has already finished as {state.end.outcome}, so there is nothing to cancel.",
                run_id=run_id,
            )
        return [cancelled(now, by)]

    cancel_children(store, record(store, run_id, decide, now), now)


def cancelled(now: float, by: str | None = None) -> log.Ended:
    why = f"The run was cancelled{f' by {by}' if by else ''}. Its messages can start a follow-up run."
    return log.Ended(now, "cancelled", failure=log.Failure(why), by=by)


def cancel_children(store: Store, state: State, now: float) -> None:
    for call in state.calls.values():
        # One that is not stored yet will look at its parent before it does anything.
        if call.child is not None and store.info(call.child) is not None:
            cancel_children(store, amend(store, call.child, lambda _: [cancelled(now)], wake=None), now)
