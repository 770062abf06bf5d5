"""`Conversation`: a chat with an agent that any process can add to."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from trimtab.core.errors import ConfigurationError, RunConflictError
from trimtab.core.messages import Message, Text
from trimtab.core.process import finish, off_loop
from trimtab.runs import chain
from trimtab.runs.definition import Definition, context_of
from trimtab.runs.driver.driver import awaiting, drive, drive_when_free
from trimtab.runs.driver.env import Env
from trimtab.runs.driver.sync import Blocking, Waiter, check_may_block
from trimtab.runs.follow import Followed, Follower
from trimtab.runs.identity import ID_LENGTH, Opening, check_id, checked_labels
from trimtab.runs.journal import Snapshot
from trimtab.runs.machine import log
from trimtab.runs.machine.state import fold
from trimtab.runs.run import Run
from trimtab.runs.stores.protocol import RunInfo
from trimtab.runs.streams import RunStream

T_co = TypeVar("T_co", covariant=True)


class Conversation(Generic[T_co]):
    """A chain of runs, of which at most one is open. Get one from `agent.conversation(id)`.

    It holds no state of its own: everything is read from the store, so it can be made anew for each request.
    """

    def __init__(self, agent: Definition, env: Env, id: str, labels: Mapping[str, str] | None) -> None:
        self.id = check_id(id, ID_LENGTH - 20)
        self._agent, self._env, self._store = agent, env, env.store
        self._labels = None if labels is None else checked_labels(labels)

    def __repr__(self) -> str:
        return f"Conversation({self.id!r})"

    def send(
        self, message: str | Message, *, id: str | None = None, context: Any = None, queue: bool = False
    ) -> Run[T_co]:
        """Add a message, and return the run that answered it, once that is finished or suspended.

        If a run is open, the message joins it, and calls that have not started are withdrawn. With `queue` it
        waits for that run's end instead. The same `id` is the same message, and is answered once.
        """
        check_may_block("send()", "`await chat.asend(...)`")
        return finish(self._send(message, id, context, queue, Blocking()))

    async def asend(
        self, message: str | Message, *, id: str | None = None, context: Any = None, queue: bool = False
    ) -> Run[T_co]:
        """`send`, for asyncio."""
        return await self._send(message, id, context, queue, awaiting())

    def post(self, message: str | Message, *, id: str | None = None, queue: bool = False) -> Run[T_co]:
        """Only store a message, for a `Worker` or the next `send`. Its run's `wait` gives the answer."""
        post = self._posted(message, id, None, queue)
        while isinstance(placed := self._place(post), Opening):
            if chain.submit(self._store, placed):
                return self._load(placed.run.id)
        chain.wake_workers(self._store, placed)
        run = self._load(placed)
        run._message = post.id
        return run

    async def apost(self, message: str | Message, *, id: str | None = None, queue: bool = False) -> Run[T_co]:
        """`post`, for asyncio."""
        return await off_loop(lambda: self.post(message, id=id, queue=queue))

    @property
    def runs(self) -> list[Run[T_co]]:
        """Its runs, oldest first."""
        # Each is folded by itself, since folding each on top of all before it would take quadratic time.
        logs = self._logs()
        earlier = [Snapshot.alone(self._store, id, log.decode(id, records)) for id, records in logs[:-1]]
        return [Run(each, self._agent) for each in earlier] + [self._load(id) for id, _ in logs[-1:]]

    @property
    def messages(self) -> list[Message]:
        """The whole transcript, with the messages that have yet to be answered."""
        messages: list[Message] = []
        unanswered: list[Message] = []
        for id, records in self._logs():
            state = fold(log.decode(id, records), plain=True)
            messages += state.transcript(None if state.closed else id)
            unanswered = [post.message for post in state.inbox]
        return messages + unanswered

    def follow(self, after: str | None = None, *, wait: bool = True) -> Iterator[Followed]:
        """Each event with its cursor, from the start or from `after`. It never drives the conversation.

        It goes on for as long as you iterate. Without `wait`, it ends once nothing is under way.
        """
        self._latest()
        return self._follower(after, wait).events()

    async def afollow(self, after: str | None = None, *, wait: bool = True) -> AsyncIterator[Followed]:
        """`follow`, for asyncio."""
        async for each in self._follower(after, wait).aevents():
            yield each

    def delete(self) -> int:
        """Remove all its runs for good, and count them. It is a `RunBusyError` while one is being driven."""
        while self._latest() is not None:
            try:
                ids = [info.id for info in self._store.find(conversation=self.id)]
                return self._store.delete(ids, thorough=True)
            except RunConflictError:
                time.sleep(0.01)  # A message has just begun another run.
        return 0

    async def adelete(self) -> int:
        """`delete`, for asyncio."""
        return await off_loop(self.delete)

    def _latest(self) -> RunInfo | None:
        return chain.latest(self._store, self.id, self._agent.name, self._labels)

    def _follower(self, after: str | None, waits: bool) -> Follower:
        check = partial(chain.check_owner, self._agent.name, self._labels)
        return Follower(self._store, self.id, after, is_conversation=True, waits=waits, check=check)

    def _logs(self) -> list[tuple[str, list[bytes]]]:
        count = int(info.id.rpartition("#")[2]) if (info := self._latest()) else 0
        ids = [log.run_of(self.id, number) for number in range(1, count + 1)]
        logs = self._store.read_many(ids)
        return [(id, logs[id]) for id in ids if id in logs]

    def _load(self, run_id: str) -> Run[T_co]:
        return Run(Snapshot.load(self._store, run_id), self._agent)

    def _place(self, post: log.Posted, history: Sequence[Message] = ()) -> str | Opening:
        return chain.place(self._store, self.id, self._agent.name, self._labels, post, history, self._agent)

    def _posted(self, message: str | Message, id: str | None, context: Any, queue: bool) -> log.Posted:
        message = Message.user(message) if isinstance(message, str) else message
        if not isinstance(message, Message) or message.role != "user":
            what = f"{message.role} message" if isinstance(message, Message) else type(message).__name__
            raise ConfigurationError(f"A conversation takes a string or a Message.user(...), not a {what}.")
        if not any(type(part) is not Text or part.text.strip() for part in message.parts):
            raise ConfigurationError("The message is empty. Give it some text or an attachment.")
        if id is not None and not (isinstance(id, str) and id.isprintable() and 0 < len(id) <= 200):
            raise ConfigurationError(
                f"{str(id)[:80]!r} cannot be a message's id. Use a str of 1 to 200 printable characters."
            )
        post = chain.posted(message, id, "queue" if queue else "steer")
        if self._agent.hooks.redact is None:
            return post
        labels = info.labels if self._labels is None and (info := self._latest()) else self._labels or {}
        return replace(post, message=self._agent.redacted(context_of(self.id, labels, context), message))

    async def _send(
        self,
        message: str | Message,
        id: str | None,
        context: Any,
        queue: bool,
        waiter: Waiter,
        history: Sequence[Message] = (),
    ) -> Run[T_co]:
        agent, store, env = self._agent, self._store, replace(self._env, context=context)
        posted = partial(self._posted, message, id, context, queue)
        post = await waiter.call(store, posted) if agent.hooks.redact else posted()  # That reads the labels.
        while isinstance(placed := await waiter.call(store, lambda: self._place(post, history)), Opening):
            try:
                return Run(await drive(agent, placed, env, waiter), agent)
            except RunConflictError:
                if await waiter.call(store, partial(chain.is_ours, store, placed)):
                    raise
        # The message has joined a run. If that ends without answering it, the next one will.
        while True:
            left = await drive_when_free(agent, placed, env, waiter, reopen=id is not None)
            assert left is not None
            if not left.state.is_superseded or post.id not in left.state.handed_over:
                return Run(left, agent)
            placed = log.run_of(self.id, left.state.created.number + 1)


def stream_send(
    chat: Conversation[T_co],
    message: str | Message,
    context: Any = None,
    *,
    queue: bool = False,
    history: Sequence[Message] = (),
) -> RunStream[T_co]:
    """`send`, with events as they happen, for the command line. `history` is stored as it is, before it."""
    work = partial(chat._send, message, None, context, queue, history=history)
    return RunStream(chat.id, work, lambda _: chat.runs[-1])
