"""What a run sends: a view of its transcript, which only a logged event can shorten."""

from __future__ import annotations

from itertools import takewhile
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from trimtab.core.messages import Attachment, Message, Reasoning, Text, ToolCall, ToolResult

READER = "read_set_aside"
"""The tool that reads back what was set aside."""
LATE = "[Not from the user: the "
"""How a message begins that holds the result of a call which a conversation went on without."""
SUMMARY = -1
"""The number of a summary, which is no message of the transcript."""
_WORTH_SETTING_ASIDE = 600
_STUB_LENGTH = 200
_STUB_SIZE = 330  # With its note.
_MEDIA_SIZE = 5000  # About the text that costs as many tokens as an image.
_EFFECTS_KEPT = 500


class View(Struct):
    """The messages of the next request. In a conversation, each run takes over the view of the one before."""

    messages: list[Message] = []
    numbers: list[int] = []
    """Each message's place in the transcript, by which the model can ask to read it."""
    said: int = 0
    """The length of the transcript."""
    size: int = 0
    """About how many bytes of text the messages hold."""
    held: int = 0
    """The bytes of all attachments so far."""
    counted: tuple[int, int] = (0, 0)
    """The provider's latest count of tokens, and `size` at that time."""
    ceiling: int | None = None
    """Tokens that are known to be too many, from an overflow."""
    task: tuple[int, ...] = ()
    """The numbers of the messages that no summary may replace."""
    effects: list[str] = []
    """A line for each of the latest calls that may have changed something."""
    effect_counts: dict[str, int] = {}
    offers_reader: bool = False
    refused: Literal["files", "all"] | None = None
    """What of the newest messages may be why the model would not take them."""
    is_transcript: bool = True
    """Whether these are still just the run's own messages, unchanged."""
    spare: int = 0
    """How much of `size` would be freed if every result were set aside."""
    ceiling_lapses: bool = False
    """Whether the next reply lifts `ceiling`."""

    def copy(self) -> View:
        return replace(
            self,
            messages=self.messages.copy(),
            numbers=self.numbers.copy(),
            effects=self.effects.copy(),
            effect_counts=self.effect_counts.copy(),
        )

    def add(self, message: Message) -> None:
        self.messages.append(message)
        self.numbers.append(self.said)
        self.said += 1
        self.size += (size := size_of(message))
        self.spare += spare_of(message, size)
        for file in _files(message):
            self.held += len(file.data or b"")

    def add_result(self, message: Message, limit: int) -> bool:
        """Add a tool's result, or just its start if it is over `limit` bytes. True in that case."""
        result = message.parts[0]
        assert isinstance(result, ToolResult)
        if len(result.content) * 4 <= limit or (size := _bytes(result.content)) <= limit:
            self.add(message)
            return False
        did, shown = "failed" if result.is_error else "succeeded", result.content[: min(limit // 8, 4000)]
        note = (
            f"[The call {did}, but its result of {size} bytes is too large to show whole. "
            f'Do not repeat the call. To read on, call {READER}(id="m{self.said}", offset={len(shown)}). '
            f"It begins:]\n{shown}"
        )
        self.add(Message("tool", (replace(result, content=note),)))
        if not self.offers_reader:
            self._edited(offers_reader=True)
        return True

    def withhold_refused(self) -> bool:
        """Put a note in place of what was refused, or it would fail every later turn too. True if any was."""
        refused, self.refused, at, before = self.refused, None, len(self.messages), self.messages.copy()
        while refused and at and (message := self.messages[at - 1]).role == "user":
            at -= 1
            if refused == "all" or _files(message):
                kept = [part for part in message.parts if type(part) is Text and refused == "files"]
                what = "An attachment" if refused == "files" else "A message"
                self.messages[at] = Message("user", (*kept, Text(f"[{what} was refused, and is left out.]")))
        if self.messages != before:
            self.size, self.is_transcript = sum(map(size_of, self.messages)), False
        return self.messages != before

    def add_effect(self, tool: str, line: str) -> None:
        self.effects.append(line)
        self.effect_counts[tool] = self.effect_counts.get(tool, 0) + 1
        if len(self.effects) > 2 * _EFFECTS_KEPT:
            del self.effects[:-_EFFECTS_KEPT]

    def drop_last(self) -> None:
        self.size -= size_of(self.messages.pop())
        self.numbers.pop()
        self.said -= 1

    def tokens(self, overhead: int) -> int:
        """An estimate of the next request. `overhead` is the size of its system prompt and tools."""
        count, then = self.counted
        # New text is taken to be dense. The provider's count is believed, unless no text is that sparse.
        return max(count + (self.size - then) // 3, (self.size + overhead) // (5 if count else 3))

    def has_media(self) -> bool:
        """Whether it holds a file whose tokens cannot be told from its bytes."""
        return any(_is_media(file) for message in self.messages for file in _files(message))

    def late_size(self) -> int:
        """The bytes of the large late results that the model has yet to reply to."""
        newest = takewhile(lambda message: message.role == "user", reversed(self.messages))
        return sum(map(size_of, filter(_is_large_and_late, newest)))

    def set_aside(self, upto: int, late: bool) -> None:
        for at, (message, number) in enumerate(zip(self.messages[:upto], self.numbers, strict=False)):
            if late and _is_large_and_late(message):
                self.messages[at] = Message.user(_note(message.text, number, _WORTH_SETTING_ASIDE))
            elif not late and spare_of(message, size_of(message)):
                parts = [_stub(part, number) if type(part) is ToolResult else part for part in message.parts]
                self.messages[at] = Message("tool", tuple(parts))
        self._edited(offers_reader=True)

    def is_kept(self, at: int) -> bool:
        """Whether no summary may replace this message."""
        return self.numbers[at] in self.task or self.messages[at].role == "system"

    def summarise(self, upto: int, summary: Message, offers_reader: bool, keeps_task: bool) -> None:
        self.task = self.task if keeps_task else self.task[-1:]
        kept = [at for at in range(upto) if self.is_kept(at)]
        self.messages[:upto] = [*[self.messages[at] for at in kept], summary]
        self.numbers[:upto] = [*[self.numbers[at] for at in kept], SUMMARY]
        self._edited(offers_reader)

    def _edited(self, offers_reader: bool) -> None:
        self.messages = [_unsigned(message) for message in self.messages]
        sizes = list(map(size_of, self.messages))
        before, self.size, self.spare = self.size, sum(sizes), sum(map(spare_of, self.messages, sizes))
        count, then = self.counted
        # Scaled, so that text which the provider found dense is still taken to be.
        self.counted = (count * self.size // max(then, before, 1), self.size) if count else (0, 0)
        self.offers_reader |= offers_reader
        self.is_transcript = False


def size_of(message: Message) -> int:
    size = 12
    for part in message.parts:
        if type(part) is Text:
            size += _bytes(part.text)
        elif type(part) is ToolCall:
            size += len(part.name) + _bytes(part.arguments) + 30
        elif type(part) is ToolResult:
            size += _bytes(part.content) + sum(map(_file_size, part.attachments))
        elif type(part) is Attachment:
            size += _file_size(part)
    return size


def spare_of(message: Message, size: int) -> int:
    """The bytes that setting this message aside would free."""
    return size - _STUB_SIZE if size > _WORTH_SETTING_ASIDE and message.role == "tool" else 0


def _bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _file_size(file: Attachment) -> int:
    return _MEDIA_SIZE if _is_media(file) else len(file.data or b"")


def _is_media(file: Attachment) -> bool:
    return not file.media_type.startswith("text/")


def _files(message: Message) -> list[Attachment]:
    files: list[Attachment] = []
    for part in message.parts:
        files += (part,) if type(part) is Attachment else part.attachments if type(part) is ToolResult else ()
    return files


def _stub(result: ToolResult, number: int) -> ToolResult:
    start = result.content.partition("It begins:]\n")[2] or result.content
    return ToolResult(result.call_id, _note(start, number, _STUB_LENGTH), result.is_error)


def _note(text: str, number: int, shown: int) -> str:
    note = f'[Set aside to save room. To read it again, call {READER}(id="m{number}"). It begins:]\n'
    return note + text.encode()[:shown].decode(errors="ignore")


def _is_large_and_late(message: Message) -> bool:
    is_late = message.role == "user" and message.text.startswith(LATE)
    return is_late and size_of(message) > 2 * _WORTH_SETTING_ASIDE


def _unsigned(message: Message) -> Message:
    """Claude signs its reasoning together with all that came before, so any edit voids it.

    The other providers sign a turn by itself, and need their signatures back.
    """
    origin = message.origin
    is_claudes = origin and (origin.dialect == "messages" or "claude" in origin.model)
    if origin is None or origin.data is None or not is_claudes:
        return message
    parts = tuple([part for part in message.parts if type(part) is not Reasoning])
    return Message(message.role, parts or (Text("(no reply)"),))
