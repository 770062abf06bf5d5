"""A model that follows a script. Everything between it and the agent is the real thing."""

import inspect
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import msgspec
from msgspec import Struct

from trimtab.client.client import Client
from trimtab.core.model_errors import ModelError
from trimtab.core.quirks import Quirks
from trimtab.providers.registry import Provider
from trimtab.runs.agent import Agent, standing_in
from trimtab.runs.tools import Tool
from trimtab.schema.projection import unwrap
from trimtab.schema.scopes import signature
from trimtab.schema.values import encode_result
from trimtab.testing.canned import CannedTransport
from trimtab.transport.protocol import HttpRequest, HttpResponse


class _CallStep(Struct):
    tool: object
    arguments: str


class _Answer(Struct):
    value: object


class _Refusal(Struct):
    reason: str


def call(tool: Callable[..., Any] | Agent[Any] | str, /, *args: Any, **kwargs: Any) -> _CallStep:
    """A step that calls one of the agent's tools. Put several in a list to call them together."""
    if isinstance(tool, Agent):
        tool = tool.as_tool()
    if isinstance(tool, str) and args:
        raise TypeError(f"The script names {tool!r} by a string, so give its arguments by name.")
    if not isinstance(tool, str):
        try:
            bound = signature(tool).bind_partial(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"The script's call does not fit {tool!r}: {error}.") from None
        kwargs = dict(zip(bound.arguments, args, strict=False)) | kwargs
    return _CallStep(tool, encode_result(kwargs))


def answer(value: object) -> _Answer:
    """A step that gives a typed answer. Only a str needs this; any other value is a step by itself."""
    return _Answer(value)


def refusal(reason: str = "I can't help with that.") -> _Refusal:
    """A step in which the model declines."""
    return _Refusal(reason)


class ScriptedModel(CannedTransport):
    """Each request takes the next step.

    A step is text, a value of the answer type, `call(...)`, a list of calls, `refusal()`, a `ModelError`
    to raise, or a function from the request's body to any of those.
    """

    name = "scripted:model"

    def __init__(self, *steps: object) -> None:
        self.steps = deque(steps)
        """What is left."""
        self.requests: list[dict[str, Any]] = []
        """The bodies sent so far, in the Chat Completions dialect."""
        quirks = Quirks(reports_cost=True, web_search="", code_execution="")
        row = Provider(
            "scripted", "chat", "http://localhost/scripted", default_key="made-up-key", quirks=quirks
        )
        self.client = Client(providers=[row], transport=self, env={})
        self._overrun: AssertionError | None = None
        self._ids = itertools.count(1)

    @contextmanager
    def standing_in(self, *agents: Agent[Any]) -> Iterator["ScriptedModel"]:
        """Be these agents' model for a while. Raises at the end if steps are left."""
        with ExitStack() as stack:
            for agent in agents:
                stack.enter_context(standing_in(agent, self.name, self.client))
            yield self
        if self._overrun:  # Inside a sub-agent, the error only failed that run.
            raise self._overrun
        if self.steps:
            raise AssertionError(f"The script has {len(self.steps)} steps left, from {self.steps[0]!r}.")

    def send(self, request: HttpRequest, timeout: float) -> HttpResponse:
        body = msgspec.json.decode(request.body)
        self.requests.append(body)
        if not self.steps:
            self._overrun = AssertionError(f"The script has no step left for: {body['messages'][-1]}")
            raise self._overrun
        step = self.steps.popleft()
        if inspect.isfunction(step):
            step = step(body)
        if isinstance(step, ModelError):
            raise step
        message = self._message(step, body)
        finish = "tool_calls" if "tool_calls" in message else "stop"
        # About four bytes to a token, so that limits can be tested.
        read, written = len(request.body) // 4, len(str(message)) // 4
        usage = {"prompt_tokens": read, "completion_tokens": written, "cost": 0}
        if not body.get("stream"):
            whole = {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}
            return HttpResponse(200, {"content-type": "application/json"}, msgspec.json.encode(whole))
        words = re.findall(r"\s*\S+|\s+", message.pop("content", ""))
        chunks: list[object] = [{"choices": [{"delta": {"content": word}}]} for word in words]
        chunks.append({"choices": [{"delta": message, "finish_reason": finish}], "usage": usage})
        events = b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)
        return HttpResponse(200, {"content-type": "text/event-stream"}, events + b"data: [DONE]\n\n")

    def _message(self, step: object, body: dict[str, Any]) -> dict[str, Any]:
        if isinstance(step, str):
            return {"content": step}
        if isinstance(step, _Refusal):
            return {"refusal": step.reason}
        calls: list[Any] = step if isinstance(step, list) else [step]
        if calls and all(isinstance(each, _CallStep) for each in calls):
            return {"tool_calls": [self._call(index, each) for index, each in enumerate(calls)]}
        text = encode_result({"answer": step.value if isinstance(step, _Answer) else step})
        bare = unwrap(text)
        # A schema whose one property is `answer` is our wrapper, unless the value has that shape by itself.
        schema = body.get("response_format", {}).get("json_schema", {}).get("schema", {})
        is_wrapped = list(schema.get("properties", ())) == ["answer"] and unwrap(bare) == bare
        return {"content": text if is_wrapped else bare}

    def _call(self, index: int, step: _CallStep) -> dict[str, Any]:
        tool = step.tool
        if callable(tool):
            tool = (tool if isinstance(tool, Tool) else Tool(tool, {})).name
        function = {"name": tool, "arguments": step.arguments}
        return {"index": index, "id": f"call_{next(self._ids)}", "type": "function", "function": function}
