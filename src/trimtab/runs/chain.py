"""A conversation as it is stored: a chain of runs, `id#1`, `id#2` and so on. Only the last can be open.

Each step is one compare-and-set, on a log or on the next run's id, so any process can take it. A step that a
crash cuts off leaves its run due, and whoever next looks at that run takes it.
"""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from trimtab.core.errors import RunConflictError, StoreError, UnknownRunError
from trimtab.core.messages import Message, Text
from trimtab.runs.definition import Definition
from trimtab.runs.identity import Opening, check_agent, check_labels
from trimtab.runs.journal import Journal, Snapshot, amend, cancel_subagents, root_of, was_deleted
from trimtab.runs.machine import decisions, log
from trimtab.runs.machine.phases import CallState, cut_off_effects
from trimtab.runs.machine.state import State
from trimtab.runs.machine.view import LATE
from trimtab.runs.stores.protocol import NewRun, RunInfo, Store, busy_run, unknown_run


def posted(message: Message, id: str | None, mode: log.Mode) -> log.Posted:
    """A message on its way in. With an id, the same message can safely be sent again."""
    digest = None if id is None else hashlib.sha256(log.encode(message)).hexdigest()[:12]
    return log.Posted(time.time(), message, id or os.urandom(8).hex(), digest, mode)


def latest(store: Store, conversation: str, agent: str, labels: Mapping[str, str] | None) -> RunInfo | None:
    """The conversation's last run.

    Refuses one that is another agent's, or has other labels than those given.
    """
    for info in store.find(conversation=conversation, limit=1):
        check_owner(agent, labels, info)
        return info
    return None


def check_owner(agent: str, labels: Mapping[str, str] | None, info: RunInfo) -> None:
    check_agent(agent, info.id, info.agent)
    check_labels(info.labels if labels is None else labels, info)


def place(
    store: Store,
    conversation: str,
    agent: str,
    labels: Mapping[str, str] | None,
    post: log.Posted,
    history: Sequence[Message] = (),
    definition: Definition | None = None,
) -> str | Opening:
    """Store a message in the open run and return its id, or else return the run that should begin with it.

    `history` was said outside the conversation, and goes before the message. Only a new run can take that.
    """
    may_be_owed = post.mode != "join"
    while (info := latest(store, conversation, agent, labels)) is not None:
        try:
            run = Snapshot.of(Journal.read(store, info.id, info))
            if (known := run.state.message_ids.get(post.id)) is not None:
                if known[0] != post.digest:
                    why = f"The conversation {conversation!r} already has another message with the id"
                    raise RunConflictError(
                        f"{why} {post.id!r}. Give each message an id of its own.", run_id=known[1]
                    )
                return known[1]
            if may_be_owed and run.state.has_left_calls:
                may_be_owed = False
                deliver_due(store, conversation)
                continue
            if not _is_over(run):
                if history:
                    raise busy_run(run.id)
                if _join(run, post, definition):
                    return run.id
            elif run.state.inbox:
                _hand_over(run)
            elif (before := _superseded(run)) is not None:
                return _next_run(conversation, agent, info.labels, before, [post], history=history)
        except (StoreError, UnknownRunError):
            if not was_deleted(store, info):
                raise
    return _next_run(conversation, agent, labels or {}, None, [post], history=history)


def submit(store: Store, new: Opening) -> bool:
    """Store a conversation's next run for whoever will drive it. False if someone else was first."""
    store.submit([new.as_submitted()])
    return is_ours(store, new)


def is_ours(store: Store, new: Opening) -> bool:
    """Whether the stored run of that id is this very one."""
    stored = store.info(new.run.id)
    if stored is not None and stored.conversation != new.run.conversation:
        raise RunConflictError(
            f"The run {stored.id!r} is no part of the conversation {new.run.conversation!r}, which needs "
            "that id. Give the conversation another id.",
            run_id=stored.id,
        )
    return stored is not None and stored.fingerprint == new.run.fingerprint


def wake_workers(store: Store, run_id: str) -> None:
    """Hand a stored run to workers, also if it began elsewhere, or has ended with a call that waits."""
    if (info := store.info(run_id)) is not None and (info.outcome is None or info.waits):
        # It follows itself, so that a run which was deleted just now is not stored again, with no events.
        store.submit([(NewRun(info.id, info.agent, info.fingerprint, info.title, follows=info.id), [])])


def _is_over(run: Snapshot) -> bool:
    """Whether the next run may begin.

    An uncertain call holds the conversation up until a person settles it.
    """
    return run.state.closed and (run.state.is_superseded or "uncertain" not in run.standing.needs)


def _join(run: Snapshot, post: log.Posted, agent: Definition | None) -> bool:
    journal = run.journal()
    journal.add(decisions.post(journal.state, post))
    journal.add(decisions.withdraw(journal.state, post.at))
    if not run.store.append(journal.commit(wake=run.id)):
        return False
    journal.saved()
    journal.keep()
    pass_down(run.store, journal.state, journal.state.steering, agent)
    return True


def pass_down(store: Store, state: State, steering: Sequence[log.Posted], agent: Definition | None) -> None:
    """Give new messages to a run's sub-agents, whose calls were asked for before them too.

    One that may have a `redact` of its own is left to its parent's driver, which has the context for that.
    """
    for call in state.calls.values() if steering else ():
        if call.child is None or call.phase == "done":
            continue
        below = agent and agent.subagent(call.tool)
        with suppress(UnknownRunError):
            if agent and below:
                is_alike = below.hooks.redact is agent.hooks.redact
            else:
                is_alike = not ((config := Journal.read(store, call.child).state.config) and config.redacts)
            if is_alike:
                tell(store, call.child, steering, below)


def tell(store: Store, child: str, steering: Sequence[log.Posted], agent: Definition | None) -> None:
    """Give messages to one sub-agent, and so to those below it."""
    hear = [partial(decisions.hear, posted=posted) for posted in steering]
    told = amend(store, child, *hear, lambda told: decisions.withdraw(told, time.time()))
    pass_down(store, told, () if told.closed else steering, agent)


def _superseded(run: Snapshot) -> State | None:
    """The run's state, once nothing can be added to its messages. None if it has changed meanwhile."""
    state = run.state
    if events := decisions.supersede(state, time.time()):
        journal = run.journal()
        journal.add(events)
        if not run.store.append(journal.commit()):
            return None
        state = journal.state
    cancel_subagents(run.store, state)  # They can never go on, and only once ended are their timers due.
    return state


def _next_run(
    conversation: str,
    agent: str,
    labels: Mapping[str, str],
    before: State | None,
    posts: list[log.Posted],
    carried: int = 0,
    history: Sequence[Message] = (),
) -> Opening:
    number, after = (before.created.number + 1, before.events) if before else (1, 0)
    messages = [post.message for post in posts]
    new = Opening.of(agent, log.run_of(conversation, number), messages, history, labels=labels)
    ids = {post.id: post.digest for post in posts if post.digest is not None}
    created = replace(
        new.created, conversation=conversation, number=number, after=after, message_ids=ids, carried=carried
    )
    if before and cut_off_effects(before.calls.values()):
        created = replace(created, format=3)  # An older release would leave these out of its summaries.
    # Two senders of the same words are two messages, so the nonce is what tells their runs apart.
    run = replace(new.run, conversation=conversation, fingerprint=created.nonce)
    return Opening(replace(run, follows=before.created.run) if before else run, created, True, before)


def _hand_over(run: Snapshot) -> None:
    """Begin the next run with the messages that this one has left unanswered."""
    if (before := _superseded(run)) is not None:
        created, posts = before.created, list(before.inbox)
        new = _next_run(created.conversation or "", created.agent, created.labels, before, posts, len(posts))
        submit(run.store, new)
        amend(run.store, run.id, lambda state: decisions.supersede(state, time.time(), handed_over=True))


def _deliver(store: Store, root: log.Created, run_id: str, call: CallState) -> None:
    """Post the result of a call that the conversation has gone on without."""
    assert call.provided is not None and root.conversation is not None
    output = call.provided.output
    what = "failure" if output.is_error else "result"
    text = f"{LATE}{what} of {call.tool}({call.arguments[:200]}), which was under way.]\n"
    message = Message("user", (Text(text + output.content), *output.attachments))
    post = posted(message, f"{run_id}/{call.id}", "join")
    while isinstance(new := place(store, root.conversation, root.agent, root.labels, post), Opening):
        if new.before is None:  # The conversation has just been deleted, and must stay so.
            raise unknown_run(run_id, store.location)
        if submit(store, new):
            return
    wake_workers(store, new)


def _deliver_all(run: Snapshot, root: log.Created) -> Snapshot:
    """Post each later result that has come or timed out, in a run or below it.

    Returns the run as it is then.
    """
    store = run.store
    if [child for child in run.children.values() if _deliver_all(child, root) is not child]:
        run = Snapshot.load(store, run.id)
    done = [
        call.id
        for call in run.state.under_way.values()
        if call.expired(run.at) or (call.child and not run.children[call.child].standing.owes_results)
    ]
    if not done:
        return run
    state = amend(store, run.id, partial(decisions.timed_out, now=run.at))
    for call in [state.under_way[id] for id in done if id in state.under_way]:
        if call.child is None:
            _deliver(store, root, run.id, call)
        amend(store, run.id, partial(decisions.delivered, call_id=call.id, now=time.time()))
    return Snapshot.load(store, run.id)


def deliver_due(store: Store, conversation: str) -> None:
    """Post the later results that have come or timed out in any of its runs, as a worker would have."""
    for info in reversed(store.find(conversation=conversation, waiting=True)):
        if info.due_at is not None or any(wait.within for wait in info.waits):
            run = Snapshot.load(store, info.id)
            _deliver_all(run, run.state.created)


def catch_up(run: Snapshot) -> Snapshot:
    """Do what is due in a conversation and needs no driver: later results, and the next run."""
    if run.children or run.state.under_way:
        root = run.state if run.state.created.parent is None else root_of(run.store, run.id)
        run = _deliver_all(run, root.created)
    if run.state.inbox and run.state.closed and run.state.created.conversation:
        (_hand_over if _is_over(run) else _hold)(run)
        return Snapshot.load(run.store, run.id)
    return run


def _hold(run: Snapshot) -> None:
    """If a sub-agent's call has been settled since the snapshot, that wrote to this log, and this fails."""
    uncertain = {id: child.standing.needs.get("uncertain", 0) for id, child in run.children.items()}
    journal = run.journal()
    journal.add(decisions.held_up(journal.state, uncertain, run.at))
    if journal.unsaved:
        run.store.append(journal.commit())
