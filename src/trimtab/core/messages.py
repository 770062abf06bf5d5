"""A conversation: messages and their parts. These are stored, so fields may be added but never changed."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import force_setattr

from trimtab.core.errors import ConfigurationError
from trimtab.core.text import well_formed

Dialect = Literal["chat", "responses", "messages", "gemini"]


class _Part(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True, gc=False):
    pass


class Text(_Part, frozen=True, tag="text"):
    """Words in a message."""

    text: str

    def __post_init__(self) -> None:
        if type(self.text) is str and self.text.isascii():
            return
        if not isinstance(self.text, str):
            raise TypeError(f"A message's text must be a str, not {type(self.text).__name__}.")
        force_setattr(self, "text", well_formed(self.text))


class Reasoning(_Part, frozen=True, tag="reasoning"):
    """Thoughts as shown to people; empty when hidden. The signed original is in the turn's `origin`."""

    text: str


class Attachment(_Part, frozen=True, tag="attachment"):
    """An image, document or sound, held as bytes or named by a URL that the provider fetches."""

    media_type: str
    data: bytes | None = None
    url: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        if (self.data is None) == (self.url is None):
            raise ValueError(f"The {self.media_type} attachment needs either data or a url, and not both.")

    def __repr__(self) -> str:
        return f"Attachment({self.media_type!r}, {self.url or f'{len(self.data or ())} bytes'})"

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], media_type: str | None = None) -> Attachment:
        """Read a file. Its type is what its bytes show, or else what its name says."""
        name = os.fspath(path)
        with open(name, "rb") as file:
            data = file.read()
        return cls(media_type or _media_type(name, data), data, name=well_formed(os.path.basename(name)))

    @classmethod
    def from_url(cls, url: str, media_type: str | None = None) -> Attachment:
        """A file that the provider fetches itself. Left out, its type is taken from the URL's ending."""
        return cls(media_type or _media_type(url.partition("?")[0]), url=url)


def _media_type(name: str, data: bytes = b"") -> str:
    import mimetypes

    from trimtab.core.filetypes import real_type

    # Python 3.11 does not know WebP.
    found = "image/webp" if name.lower().endswith(".webp") else mimetypes.guess_type(name)[0]
    found = real_type(data, found)
    if found is None:
        raise ConfigurationError(
            f"Cannot tell what kind of file {name!r} is. Pass media_type='image/png' or such."
        )
    return found


class ToolCall(_Part, frozen=True, tag="tool_call"):
    """The model's request to run a tool."""

    id: str
    name: str
    arguments: str
    """The model's exact text, which need not be valid JSON."""


class ToolResult(_Part, frozen=True, tag="tool_result"):
    """What a call gave, as the model reads it."""

    call_id: str
    content: str
    is_error: bool = False
    attachments: tuple[Attachment, ...] = ()
    open_in: str | None = None
    """Set on a note that stands for a call with no result yet: the id of the run in which it may still run.
    """

    def __post_init__(self) -> None:
        if not isinstance(self.content, str):
            raise TypeError(
                f"The result of call {self.call_id!r} must be a str, not {type(self.content).__name__}. "
                "Encode it first, as JSON for example."
            )
        force_setattr(self, "content", well_formed(self.content))


Part = Text | Reasoning | Attachment | ToolCall | ToolResult


class Origin(Struct, frozen=True, omit_defaults=True, gc=False):
    """Who wrote an assistant turn, with what they need back unchanged: signatures, ids and block order."""

    provider: str
    model: str
    """The id that was asked for, which is what the next request is compared with."""
    dialect: Dialect
    data: str | None = None
    """JSON text that only this dialect's codec reads. None when the parts say everything."""


class Citation(_Part, frozen=True):
    """A source that a turn rests on. What the provider did not say is None."""

    url: str | None = None
    """As the provider gave it, so it need not be a web address."""
    title: str | None = None
    quote: str | None = None
    """Words from the source."""
    start: int | None = None
    end: int | None = None
    """`message.text[start:end]` is the passage that cites it."""


# dict=True lets codecs keep a message's encoded form on it, for as long as the message lives.
class Message(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True, dict=True):
    """One turn of a conversation: the user's, the model's, or a tool's result.

    A conversation may open with `system` messages, which a client adds to its system prompt.
    """

    role: Literal["user", "assistant", "tool", "system"]
    parts: tuple[Part, ...]
    origin: Origin | None = None
    citations: tuple[Citation, ...] = ()
    """For people to read. What a provider needs back of them is in `origin`."""

    @classmethod
    def user(cls, text: str, *attachments: Attachment | os.PathLike[str]) -> Message:
        """A user's turn, with any files as attachments or paths."""
        if not attachments:
            return cls("user", (Text(text),))
        files = tuple(a if isinstance(a, Attachment) else Attachment.from_path(a) for a in attachments)
        return cls("user", (Text(text), *files) if text else files)

    @classmethod
    def assistant(cls, text: str, *tool_calls: ToolCall) -> Message:
        """A turn of the model's, written by hand, as for an example in a prompt."""
        return cls("assistant", (Text(text), *tool_calls) if text or not tool_calls else tool_calls)

    @classmethod
    def tool_result(
        cls, call_id: str, content: str, is_error: bool = False, attachments: Sequence[Attachment] = ()
    ) -> Message:
        """The result of the call with this id, for the model to read."""
        return cls("tool", (ToolResult(call_id, content, is_error, tuple(attachments)),))

    @property
    def text(self) -> str:
        """Its text parts, joined."""
        text = ""
        for part in self.parts:
            if type(part) is Text:
                text += part.text
        return text

    @property
    def reasoning(self) -> str:
        """The model's thoughts, as far as it shows them."""
        return "\n\n".join([part.text for part in self.parts if type(part) is Reasoning and part.text])

    @property
    def sources(self) -> list[Citation]:
        """Each cited source once, in order, as a `url` and a `title` alone."""
        titles: dict[str, Citation] = {}
        for each in self.citations:
            if name := each.url or each.title:
                titles.setdefault(name, Citation(each.url, each.title))
        return list(titles.values())

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that it asks for."""
        return [part for part in self.parts if type(part) is ToolCall]


Prompt = str | Message | Sequence[Message]
_ONLY_MESSAGES = frozenset({Message})


def as_messages(prompt: Prompt) -> Sequence[Message]:
    if isinstance(prompt, str):
        return (Message("user", (Text(prompt),)),)
    if isinstance(prompt, (list, tuple)) and _ONLY_MESSAGES.issuperset(map(type, prompt)):
        return prompt
    if isinstance(prompt, Message):
        return (prompt,)
    wrong = next(m for m in prompt if type(m) is not Message) if isinstance(prompt, list | tuple) else prompt
    raise ConfigurationError(
        f"A prompt is a string or a list of Message, but this one has a {type(wrong).__name__}. "
        "Build messages with Message.user(), Message.assistant() and Message.tool_result(), "
        "and pass instructions as system=. For OpenAI-style dicts, use load_messages()."
    )


def are_plain(messages: Sequence[Message], own: Origin) -> bool:
    """Whether each is one text, with no origin or the model's `own`. Such messages need no fitting."""
    for message in messages:
        parts, origin = message.parts, message.origin
        if len(parts) != 1 or type(parts[0]) is not Text or (origin is not None and origin != own):
            return False
    return True


def lift_system(system: str | None, messages: Sequence[Message]) -> tuple[str | None, Sequence[Message]]:
    """`system` with the opening system messages added to it, and the messages after those."""
    texts = [system]
    while messages and messages[0].role == "system" and all(type(p) is Text for p in messages[0].parts):
        texts += [part.text for part in messages[0].parts if type(part) is Text and part.text != system]
        messages = messages[1:]
    return "\n\n".join(filter(None, texts)) or None, messages
