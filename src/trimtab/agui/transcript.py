"""A conversation as a browser shows it, and the AG-UI events that keep the browser's copy the same."""

from ag_ui import core as ag

from trimtab.core.events import TextDelta
from trimtab.core.messages import Message
from trimtab.runs import events
from trimtab.runs.machine.policy import Call
from trimtab.schema.jsontext import dump


class Transcript:
    """A fold of what `follow` tells. Its ids are counted from the log, so every process gives the same."""

    def __init__(self, conversation: str) -> None:
        self.messages: dict[str, ag.Message] = {}
        self._conversation = conversation
        self._runs = self._replies = self._received = 0
        self._calls: dict[str, ag.ToolCall] = {}
        self._reply = ag.AssistantMessage(id="")
        self._is_writing = False

    def call_id(self, call: Call) -> str:
        """The id of a call of the latest run. A sub-agent's call is shown as the one that started it."""
        return self._id(call.id.partition("/")[0])

    def snapshot(self) -> list[ag.BaseEvent]:
        """Replace the browser's copy. A reply in progress is begun again, so that deltas can follow.

        It holds the messages themselves, so encode it before the next `take`.
        """
        draft = self._reply if self._is_writing else None
        whole = [each for each in self.messages.values() if each is not draft]
        told: list[ag.BaseEvent] = [ag.MessagesSnapshotEvent(messages=whole)]
        if draft is not None:
            told.append(ag.TextMessageStartEvent(message_id=draft.id, role="assistant"))
            told.append(ag.TextMessageContentEvent(message_id=draft.id, delta=draft.content or ""))
        return told

    def take(self, event: events.RunEvent) -> list[ag.BaseEvent] | None:
        """The events that tell of this one. None if the protocol has none, so that a snapshot must."""
        match event:
            case events.RunStarted():
                self._runs, self._replies = self._runs + 1, 0
                return self._void() if self._is_writing else []  # The run before was ended in mid-reply.
            case events.MessageReceived():
                self._received += 1
                return self.receive(event.id or self._id(f"m{self._received}"), event.message)
            case TextDelta():
                return self._write(event.text)
            case events.TurnFinished():
                if not self._is_writing:
                    self._begin_reply()
                told, self._is_writing = self.pause(), False
                self._replies += 1
                return told
            case events.Restarted() | events.RunStopped(outcome="answer_invalid"):
                return self._void()
            case events.ToolFinished():
                told_call, id = self._show(event.call), self.call_id(event.call)
                result = self.messages[f"{id}-result"] = ag.ToolMessage(
                    id=f"{id}-result", tool_call_id=id, content=event.content
                )
                if event.is_error:
                    result.error = event.content
                if told_call is None or event.is_error:
                    return None
                return [
                    *told_call,
                    ag.ToolCallResultEvent(message_id=result.id, tool_call_id=id, content=event.content),
                ]
            case events.ToolStarted() | events.ApprovalNeeded() | events.ToolDeferred():
                return self._show(event.call)
        return []

    def receive(self, id: str, message: Message) -> list[ag.BaseEvent] | None:
        """`take`, for a user's message."""
        shown = ag.UserMessage(id=id, content=message.text)
        # A deferred call's late result is posted under its run's id. It is for the model alone.
        if id.startswith(f"{self._conversation}#") or self.messages.get(id) == shown:
            return []
        self.messages[id] = shown
        return None

    def pause(self) -> list[ag.BaseEvent]:
        """End the reply in progress, if there is one. The protocol lets none be begun twice, or left open."""
        return [ag.TextMessageEndEvent(message_id=self._reply.id)] if self._is_writing else []

    def _id(self, name: str) -> str:
        return f"trimtab-{self._runs}-{name}"

    def _begin_reply(self) -> None:
        self._reply = ag.AssistantMessage(id=self._id(f"r{self._replies}"))

    def _write(self, text: str) -> list[ag.BaseEvent]:
        told: list[ag.BaseEvent] = []
        if not self._is_writing:
            self._begin_reply()
            self.messages[self._reply.id], self._is_writing = self._reply, True
            told.append(ag.TextMessageStartEvent(message_id=self._reply.id, role="assistant"))
        self._reply.content = (self._reply.content or "") + text
        return [*told, ag.TextMessageContentEvent(message_id=self._reply.id, delta=text)]

    def _void(self) -> list[ag.BaseEvent] | None:
        self._is_writing = False
        return [] if self.messages.pop(self._reply.id, None) is None else None

    def _show(self, call: Call) -> list[ag.BaseEvent] | None:
        id, function = self.call_id(call), ag.FunctionCall(name=call.tool, arguments=dump(call.arguments))
        if (known := self._calls.get(id)) is not None:
            is_edited, known.function = known.function != function, function
            return None if is_edited else []
        self._calls[id] = ag.ToolCall(id=id, function=function)
        reply = self.messages[self._reply.id] = self._reply
        reply.tool_calls = [*(reply.tool_calls or ()), self._calls[id]]
        return [
            ag.ToolCallStartEvent(tool_call_id=id, tool_call_name=call.tool, parent_message_id=reply.id),
            ag.ToolCallArgsEvent(tool_call_id=id, delta=function.arguments),
            ag.ToolCallEndEvent(tool_call_id=id),
        ]
