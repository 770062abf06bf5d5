"""Looking back at a stored run: the request of any turn, and a fork from just before one."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from trimtab.client.call import Attempt
from trimtab.client.client import Client, default_client, preparer_of
from trimtab.client.setup import Setup
from trimtab.core.errors import ConfigurationError, RequestChangedError
from trimtab.core.messages import Message, ToolResult
from trimtab.core.model_errors import ModelError
from trimtab.core.quirks import Quirks
from trimtab.core.response import Adjustment, Plan
from trimtab.providers.registry import Provider
from trimtab.runs.definition import Definition
from trimtab.runs.driver.asker import turn_attempt, with_reader
from trimtab.runs.identity import Opening
from trimtab.runs.journal import Journal, read_log
from trimtab.runs.machine import calls, log, turns
from trimtab.runs.machine.phases import result_message
from trimtab.runs.machine.state import State, effects_in, finished_calls, fold
from trimtab.runs.stores.protocol import Store
from trimtab.wire.batches import sendable

_NOWHERE = "https://address-not-stored.invalid"
_UNCHECKED = Adjustment("request", None, None, "this turn was logged with no digest, so it cannot be checked")


def request(
    store: Store, run_id: str, events: Sequence[log.Event], turn: int, agent: Definition | None
) -> Plan:
    """Build a turn's request again, and check it against the digest that was logged with its reply."""
    size = _size_before(run_id, events, turn)
    state, reply = _state_after(store, events[:size]), events[size]
    assert isinstance(reply, log.Replied) and state.config is not None
    setup, asking = turns.logged_setup(state.config), events[state.asking]
    stream = isinstance(asking, log.Asking) and asking.stream

    def build(client: Client) -> Attempt:
        preparer = preparer_of(client)
        # Whoever looks back must not be refused or warned for what was adjusted then.
        call = preparer.restore(setup, None)
        call = replace(call, options=replace(call.options, strict=False, warned=None))
        return turn_attempt(with_reader(call) if state.view.offers_reader else call, state, stream)

    own = agent.client if agent else None
    try:
        plan = build(own or (_stand_in(state.config, setup) if state.config.rows else default_client())).plan
    except (ConfigurationError, ModelError):  # This process has no address for the provider.
        plan = build(_stand_in(state.config, setup)).plan
    if state.batch is not None:
        plan, reply = replace(plan, content=sendable(plan.content)), replace(reply, sent=state.batch.sent)
    if reply.sent is None:
        return replace(plan, adjustments=(*plan.adjustments, _UNCHECKED))
    if reply.sent != zlib.crc32(plan.content):
        error = RequestChangedError(
            f"Turn {turn} of run {run_id!r} was sent as other bytes than this Trimtab builds from its log. "
            "Use the release and the providers that sent it. "
            "This error's .plan has what would be sent today.",
            run_id=run_id,
        )
        error.plan = plan
        raise error
    return plan


def _stand_in(config: log.Configured, setup: Setup) -> Client:
    """A client that can build the run's requests but send none, since a log holds no address."""
    rows = [
        Provider(name, dialect, _NOWHERE, quirks=msgspec.json.decode(quirks, type=Quirks))
        for name, dialect, quirks in config.rows
    ]
    return Client(env={}, providers=rows, base_urls={each.provider: _NOWHERE for each in setup.targets})


def _size_before(run_id: str, events: Sequence[log.Event], turn: object, *, or_next: bool = False) -> int:
    """How many events came before a turn's reply."""
    sizes = [at for at, event in enumerate(events) if type(event) is log.Replied] + [len(events)] * or_next
    if type(turn) is not int or not 1 <= turn <= len(sizes):
        has = f"Pass a number from 1 to {len(sizes)}." if sizes else "It has had no reply yet."
        raise ConfigurationError(f"Run {run_id!r} has no turn {turn!r}. {has}")
    return sizes[turn - 1]


def _earlier(store: Store, created: log.Event) -> Iterator[list[log.Event]]:
    """The logs of a conversation's earlier runs, latest first, each as far as the next follows on from it."""
    while isinstance(created, log.Created) and created.number > 1:
        yield (events := read_log(store, log.run_of(created.conversation, created.number - 1), created.after))
        created = events[0]


def _state_after(store: Store, events: Sequence[log.Event]) -> State:
    logs, state = [events], None
    for earlier in _earlier(store, events[0]):
        assert isinstance(earlier[0], log.Created)
        if (stored := Journal.read(store, earlier[0].run).state).events == len(earlier):
            state = stored
            break
        logs.append(earlier)
    for each in reversed(logs):
        state = fold(each, state)
    assert state is not None
    return state


def fork(store: Store, run_id: str, turn: int, agent: str, id: str | None) -> Opening:
    """A new run from just before a turn. It holds all that it needs, so it outlives the original."""
    events = read_log(store, run_id)
    # A run that stopped with a request still to send can be forked at that turn too.
    last = fold(events, plain=True)
    has_next = not last.calls and last.view.messages[-1].role != "assistant"
    size = _size_before(run_id, events, turn, or_next=has_next)
    state = _state_after(store, events[:size])
    earlier = list(_earlier(store, events[0]))[::-1]
    messages = [message for each in earlier for message in fold(each, plain=True).transcript()]
    messages += fold(events[:size], plain=True).view.messages
    recorded: dict[str, tuple[log.Output, ...]] = {}
    # A call that was made more than once gets its results in order, beginning with those after the fork.
    for _, key, output in sorted(_results(store, events, agent), key=lambda found: found[0] < size):
        recorded[key] = (*recorded.get(key, ()), output)
    # The view keeps only the latest effects, and the fork's model may ask to read them all.
    effects = [line for each in (*earlier, events[:size]) for line in effects_in(each)]
    view = replace(state.view, effects=effects, ceiling=None, ceiling_lapses=False)
    is_whole = view.messages == messages and not (view.offers_reader or effects)
    origin = log.Fork(run_id, turn, recorded, None if is_whole else view, state.has_called)
    # Open calls are no danger here, as a fork repeats nothing unasked.
    new = Opening.of(agent, id, list(map(_closed, messages)), labels=state.created.labels)
    digest = hashlib.sha256(log.encode((agent, state.created.nonce, turn))).hexdigest()[:32]
    return replace(new, run=replace(new.run, fingerprint=digest), created=replace(new.created, fork=origin))


def _closed(message: Message) -> Message:
    parts = [replace(part, open_in=None) if type(part) is ToolResult else part for part in message.parts]
    return replace(message, parts=tuple(parts))


def _results(
    store: Store, events: Sequence[log.Event], agent: str | None = None
) -> Iterator[tuple[int, str, log.Output]]:
    """What the model read of each call, with the place in the log where it came. Sub-agents' calls too."""
    created = events[0]
    assert isinstance(created, log.Created)
    for at, call in finished_calls(events):
        if call.result and call.result.how in ("invalid", "withdrawn", "under_way"):
            continue
        if call.child is not None and store.info(call.child) is not None:
            yield from ((at, *found[1:]) for found in _results(store, read_log(store, call.child)))
        result = result_message(call).parts[0]
        assert isinstance(result, ToolResult)
        key = calls.key_of(
            agent or created.agent, call.tool, call.arguments if call.unedited is None else call.unedited
        )
        yield at, key, log.Output(result.content, result.is_error, result.attachments)
