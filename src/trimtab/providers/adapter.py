"""A model that speaks none of the dialects, plugged in from outside the package."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from trimtab.core.events import StreamEvent
from trimtab.core.lm import Endpoint
from trimtab.core.messages import Message, Origin, Reasoning, Text, ToolCall
from trimtab.core.model_errors import ModelError
from trimtab.core.process import off_loop
from trimtab.core.request import Deadlines, Request
from trimtab.core.response import FinishReason, Response, Usage
from trimtab.providers.lm import ProviderLM
from trimtab.wire.decoding import as_deltas
from trimtab.wire.encoding import dump
from trimtab.wire.replay import blocks_of, seal


class ModelAdapter(ProviderLM):
    """Subclass it, write `reply`, and name the class as a `Provider`'s `factory`."""

    def reply(self, request: Request, timeout: float) -> Response[Any]:
        """Ask your model once, within `timeout` seconds, and return `respond(...)` or raise `ModelError`.

        The request holds the whole conversation. Several threads may be here at once.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method reply(request, timeout).")

    def respond(
        self,
        request: Request,
        *parts: Text | Reasoning | ToolCall,
        data: object = None,
        usage: Usage = Usage(),  # noqa: B008 (it is frozen)
        finish_reason: FinishReason | None = None,
    ) -> Response[Any]:
        """The response with these parts. `data` is any JSON value, which is stored with the turn."""
        sealed = None if data is None else seal(parts, [{"data": data}], opaque=True)
        origin = Origin(self.provider.name, request.model, self.provider.dialect, sealed)
        turn = Message("assistant", parts, origin)
        usual: FinishReason = "tool_calls" if turn.tool_calls else "stop"
        return Response(turn, finish_reason or usual, usage, model=request.model)

    def data_of(self, message: Message) -> Any:
        """The `data` of one of this provider's earlier turns. None for any other message."""
        is_own = message.origin is not None and message.origin.provider == self.provider.name
        return blocks[0].get("data") if is_own and (blocks := blocks_of(message)) else None

    @property
    def base_url(self) -> str:
        """A stand-in for plans to show. No request goes to it."""
        return f"adapter:{self.provider.name}"

    def check_credentials(self) -> None:
        """Override it to raise `MissingCredentialError` before a call is made or a run is stored."""

    def bind(self, request: Request, *, stream: bool = False) -> Endpoint:
        """Prepare a request for `reply`."""
        return _AdapterEndpoint(self, request)


class _Conversation(msgspec.Struct):
    messages: list[Message]


class _AdapterEndpoint:
    """The body is the request as JSON, so that a plan or a trace shows just what `reply` is given."""

    extend: Any = None

    def __init__(self, adapter: ModelAdapter, request: Request) -> None:
        self._adapter = adapter
        self._request = request
        self.url = adapter.base_url
        fields = asdict(replace(request, headers=None))
        self._fields = {name: value for name, value in fields.items() if value not in (None, ())}

    def encode(self, messages: Sequence[Message]) -> bytes:
        return dump(self._fields | {"messages": messages})

    def send(self, body: bytes, deadlines: Deadlines) -> Response[Any]:
        request = replace(self._request, messages=msgspec.json.decode(body, type=_Conversation).messages)
        try:
            return self._adapter.reply(request, deadlines.whole_call)
        except ModelError as error:
            error.provider = error.provider or self._adapter.provider.name
            raise

    async def asend(self, body: bytes, deadlines: Deadlines) -> Response[Any]:
        return await off_loop(lambda: self.send(body, deadlines))

    def open(self, body: bytes, deadlines: Deadlines) -> _WholeReply:
        return _WholeReply(self.send(body, deadlines))

    async def aopen(self, body: bytes, deadlines: Deadlines) -> _AsyncWholeReply:
        return _AsyncWholeReply(await self.asend(body, deadlines))


class _Replayed:
    """A whole reply as a stream, with one delta for each part."""

    def __init__(self, response: Response[Any]) -> None:
        self.response = response
        self._left = iter([as_deltas(response.message.parts)])


class _WholeReply(_Replayed):
    def read(self) -> Sequence[StreamEvent] | None:
        return next(self._left, None)

    def close(self) -> None:
        pass


class _AsyncWholeReply(_Replayed):
    async def read(self) -> Sequence[StreamEvent] | None:
        return next(self._left, None)

    async def close(self) -> None:
        pass
