"""The HTTP side: who is asking, what is taken from their request, and the stream that answers it."""

import asyncio
import inspect
import json
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

from ag_ui import core as ag
from ag_ui.encoder import EventEncoder
from msgspec import Struct
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from trimtab.agui.interrupts import open_calls
from trimtab.agui.transcript import Transcript
from trimtab.core.errors import ConfigurationError, RunConflictError, StaleDecisionError, TrimtabError
from trimtab.core.messages import Message
from trimtab.core.process import off_loop, warn
from trimtab.core.text import well_formed_json
from trimtab.runs.agent import Agent
from trimtab.runs.chain import wake_workers
from trimtab.runs.run import Run
from trimtab.schema.jsontext import InvalidValue, read_number

MAX_REQUEST_BYTES = 32 * 2**20
MAX_NEW_MESSAGES = 100
_QUIET_SECONDS = 15  # Proxies close a stream that says nothing for long.
_ID = re.compile(r"[A-Za-z0-9_.-]{1,100}")
_STALE = "That has been decided, withdrawn or changed meanwhile. Load the conversation again."


class Caller(Struct, frozen=True):
    """Who your login says is asking, and what they may do."""

    name: str
    """It is logged with their decisions."""
    approves: bool = False
    """Whether they may approve, edit and reject calls."""
    owner: str | None = None
    """Whose conversations they reach, if not their own. A conversation's id is `owner:threadId`."""
    labels: Mapping[str, str] | None = None
    """The conversation's labels."""

    def __post_init__(self) -> None:
        names = [self.name] if self.owner is None else [self.name, self.owner]
        if not all(isinstance(each, str) and each for each in names) or type(self.approves) is not bool:
            raise ConfigurationError(f"{self!r} needs names that are not empty, and a bool for approves.")


class _Refused(Exception):
    """Its arguments are a status, and words that are safe to show the caller."""


class ChatEndpoint:
    """An ASGI app that serves an agent's conversations over AG-UI. A `Worker` must drive them.

    Args:
        login: Takes the Starlette request, and returns a `Caller`, or None to refuse. It may be async.
    """

    def __init__(
        self, agent: Agent[Any], *, login: Callable[[Request], Caller | None | Awaitable[Caller | None]]
    ) -> None:
        if not callable(login):
            raise ConfigurationError(f"login= must be a function from a request to a Caller, not {login!r}.")
        self._agent, self._login = agent, login

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        try:
            response = await self._respond(Request(scope, receive))
        except _Refused as refusal:
            status, why = refusal.args
            response = JSONResponse({"error": why}, status, {"allow": "POST"})
        except ClientDisconnect:
            return
        await response(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        if request.method != "POST":
            raise _Refused(405, "Use POST.")
        # Another site's page cannot send this type unasked, so it cannot act with the user's cookies.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise _Refused(415, "Send the content type application/json.")
        said = await off_loop(lambda: self._login(request))
        caller = await said if inspect.isawaitable(said) else said
        if caller is None:
            raise _Refused(401, "Log in first.")
        if not isinstance(caller, Caller):
            raise ConfigurationError(f"login= must return a Caller or None, not a {type(caller).__name__}.")
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_REQUEST_BYTES:
                raise _Refused(413, "A request may have 32 MiB. Send a shorter message, and no old ones.")
        visit = await off_loop(lambda: _Visit(self._agent, caller, _read(bytes(body))))
        headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
        return StreamingResponse(visit.stream(), headers=headers, media_type="text/event-stream")


class _Visit:
    """One request. Making it stores what the request brings, and `stream` then only watches."""

    def __init__(self, agent: Agent[Any], caller: Caller, asked: ag.RunAgentInput) -> None:
        self._caller, self._asked = caller, asked
        chat = self._chat = agent.conversation(
            f"{caller.owner or caller.name}:{asked.thread_id}", labels=caller.labels
        )
        self._follower = chat._follower(None, waits=False)
        self._transcript = Transcript(chat.id)
        try:
            run = self._latest()
            for _, event in self._follower.so_far():
                self._transcript.take(event)
            self._store(run)
        except InvalidValue as error:
            raise _Refused(400, str(error)) from None
        except StaleDecisionError:
            raise _Refused(409, _STALE) from None
        except RunConflictError as error:
            warn("A request to the conversation %r was refused: %s", chat.id, error)
            raise _Refused(409, "This thread or message id is in use for something else.") from None

    def _latest(self) -> Run[Any] | None:
        return self._chat._load(info.id) if (info := self._chat._latest()) else None

    def _store(self, run: Run[Any] | None) -> None:
        # Clients send the whole history. Only the user's messages at its end can be new.
        said = filter(_was_said, reversed(self._asked.messages))
        last = [*takewhile(lambda each: each.role == "user", said)][::-1]
        new = {each.id: _message(each) for each in last if each.id not in self._transcript.messages}
        if len(new) > MAX_NEW_MESSAGES:
            raise _Refused(413, f"A request may have {MAX_NEW_MESSAGES} new messages. Send fewer.")
        waiting = {each.id: each for each in open_calls(run)} if run else {}
        decisions, dismissals = [], []
        for entry in self._asked.resume or ():
            call = waiting.pop(entry.interrupt_id, None)
            is_theirs = call is not None and (self._caller.approves or call.call.choices is not None)
            if entry.status == "cancelled":
                # A client must cancel what it cannot answer before it may go on, so that is never an error.
                dismissals += [call.decision(entry, self._caller.name)] if call and is_theirs else []
            elif call is None:
                raise _Refused(409, _STALE)
            elif not is_theirs:
                raise _Refused(403, "You may not decide on this call. Someone who may approve has to.")
            else:
                decisions.append(call.decision(entry, self._caller.name))
        if run and (decisions or dismissals or run.status == "unattended"):
            wake_workers(self._chat._store, run.id)  # The app may have begun it with `send`.
        for decide in decisions:
            decide()
        for id, message in new.items():
            self._chat.post(message, id=id)
            self._transcript.receive(id, message)
        for dismiss in dismissals:
            with suppress(StaleDecisionError):  # A new message has withdrawn or answered it.
                dismiss()

    async def stream(self) -> AsyncIterator[str]:
        """The conversation so far, and then all that happens until it needs someone or has its answer."""
        yield _encoded([ag.RunStartedEvent(thread_id=self._asked.thread_id, run_id=self._asked.run_id)])
        yield await off_loop(lambda: _encoded(self._transcript.snapshot()))
        said_at = time.monotonic()
        try:
            while (told := await off_loop(self._news)) is not None:
                if told or time.monotonic() > said_at + _QUIET_SECONDS:
                    yield told or ": waiting\n\n"
                    said_at = time.monotonic()
                await asyncio.sleep(self._follower.pause)
            end = await off_loop(self._end)
        except TrimtabError as error:
            warn("The conversation %r can no longer be followed: %s", self._chat.id, error)
            end = ag.RunErrorEvent(message="The conversation cannot be read.", code=error.code)
        yield _encoded([*self._transcript.pause(), end])

    def _news(self) -> str | None:
        if (found := self._follower.look()) is None:
            return None
        transcript, told = self._transcript, []
        for _, event in found:
            pause, news = transcript.pause(), transcript.take(event)
            told.append(_encoded(pause + transcript.snapshot() if news is None else news))
        return "".join(told)

    def _end(self) -> ag.BaseEvent:
        run = self._latest()
        outcome: ag.RunFinishedOutcome = ag.RunFinishedSuccessOutcome()
        if run and (calls := open_calls(run)):
            asks = [
                each.interrupt(self._transcript.call_id(each.call), self._caller.approves) for each in calls
            ]
            outcome = ag.RunFinishedInterruptOutcome(interrupts=asks)
        elif run and run.outcome == "cancelled":
            outcome = ag.RunFinishedCancelledOutcome()
        elif run and run.outcome not in (None, "completed"):
            # The error's own words are for the developer, and may name a host, a path or an account.
            return ag.RunErrorEvent(message="The assistant could not finish its answer.", code=run.outcome)
        waits = run and self._waits_for(run)
        return ag.RunFinishedEvent(
            thread_id=self._asked.thread_id,
            run_id=self._asked.run_id,
            outcome=outcome,
            result={"waiting": waits} if waits else None,
        )

    def _waits_for(self, run: Run[Any]) -> str | None:
        """What the conversation waits for, if anything. An earlier run may have left a call under way."""
        if run.uncertain or run.deferred:
            return "uncertain" if run.uncertain else "deferred"
        chat = self._chat
        infos = chat._store.find(conversation=chat.id, waiting=True) if run._state.has_left_calls else ()
        return "deferred" if any(wait.kind == "under_way" for info in infos for wait in info.waits) else None


def _encoded(events: list[ag.BaseEvent]) -> str:
    return "".join(map(EventEncoder().encode, events))


def _read(body: bytes) -> ag.RunAgentInput:
    try:
        # An edited amount keeps every digit. JavaScript that cuts text short can leave half of an emoji.
        given = json.loads(body.decode(), parse_float=read_number, parse_constant=read_number)
        asked = ag.RunAgentInput.model_validate(well_formed_json(given))
    except ValidationError as error:
        first = error.errors()[0]
        raise _Refused(400, f"This is no RunAgentInput. At {first['loc']}: {first['msg'][:200]}.") from None
    except (ValueError, RecursionError):
        raise _Refused(400, "The body is not JSON in UTF-8.") from None
    _check_id(asked.thread_id)
    return asked


def _check_id(id: str) -> None:
    if not _ID.fullmatch(id):
        raise _Refused(400, f"{id[:60]!r} cannot be an id. Use 1 to 100 letters, digits, '_', '.' or '-'.")


def _was_said(given: ag.Message) -> bool:
    """False for what a client may put after a new message: instructions, or an empty place for the reply."""
    if isinstance(given, ag.AssistantMessage):
        return bool(given.content or given.tool_calls)
    return given.role in ("user", "tool")


def _message(given: Any) -> Message:
    """A user's message. It is text only: a file that the model refuses would be in every later request."""
    _check_id(given.id)
    parts = [ag.TextPart(text=given.content)] if isinstance(given.content, str) else given.content
    if not all(isinstance(part, ag.TextPart) for part in parts):
        raise _Refused(400, f"Message {given.id!r} has a file. Send only text.")
    if not (text := "\n".join(part.text for part in parts)).strip():
        raise _Refused(400, f"Message {given.id!r} is empty.")
    return Message.user(text)
