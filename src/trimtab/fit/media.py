"""Attachments that a model cannot take.

The caller's own is an error, since the caller can change it. A tool's is replaced by a note: the tool has
already run, and an error would end the run at the same place on every resume.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from trimtab.core.messages import Attachment, Message, Part, ToolResult
from trimtab.core.model_errors import ModelError
from trimtab.core.quirks import MediaLimits, Quirks
from trimtab.core.response import Adjustment
from trimtab.fit.capabilities import ModelCapabilities

_TEXT = ("text/", "application/json")
# The types that go with each medium, where a model lists the medium and its provider lists no types.
_USUAL = {
    "file": ("application/pdf",),
    "audio": ("audio/wav", "audio/x-wav", "audio/mpeg"),
    "video": ("video/mp4",),
}


class _File(Struct, frozen=True):
    """One attachment of a conversation, measured."""

    attachment: Attachment
    """Under its real type."""
    label: str
    """The type that it came with."""
    size: int
    """Bytes in a request, where it is written in base64."""
    side: int
    is_text: bool
    from_tool: bool

    @property
    def medium(self) -> str:
        kind = self.attachment.media_type.partition("/")[0].lower()
        return kind if kind in ("image", "audio", "video") else "file"

    def __str__(self) -> str:
        name = self.attachment.name
        return f"the {self.attachment.media_type} attachment" + (f" {name!r}" if name else "")


def fit_media(
    messages: Sequence[Message], model: ModelCapabilities, quirks: Quirks
) -> tuple[Sequence[Message], tuple[Adjustment, ...]]:
    """The messages with each file under its real type, and a note for each tool's file that cannot go."""
    files: list[_File] = []
    for message in messages:
        if (found := message.__dict__.get("files")) is None:  # This spares a call for each message.
            found = files_of(message)
        files += found
    if not files:
        return messages, ()
    limits = model.media or quirks.media or MediaLimits()
    problems = [_problem(file, model, limits, quirks) for file in files]
    for file, problem in zip(files, problems, strict=True):
        if problem and not file.from_tool:
            raise ModelError(
                f"The model cannot take {file}: {problem}. Change or remove it, or choose another model.",
                kind="invalid_request",
            )
    _make_room(files, problems, limits)

    adjustments = []
    for file, problem in zip(files, problems, strict=True):
        if problem:
            reason = f"{problem}, so a note stands in the tool's result"
            adjustments.append(Adjustment("history.attachments", str(file), None, reason))
        elif file.label != (real := file.attachment.media_type):
            adjustments.append(
                Adjustment("history.media_type", file.label, real, "that is what its bytes are")
            )
    if not adjustments:
        return messages, ()
    rest = iter(problems)
    fitted = [_rewritten(message, [next(rest) for _ in files_of(message)]) for message in messages]
    return fitted, tuple(dict.fromkeys(adjustments))


def files_of(message: Message) -> tuple[_File, ...]:
    """Worked out once, and kept on the message. A model's own turn goes back as it came."""
    files: tuple[_File, ...] | None = message.__dict__.get("files")
    if files is None:
        files = ()
        for part in message.parts:
            if type(part) is ToolResult:
                files += tuple([_measured(each, from_tool=True) for each in part.attachments])
            elif type(part) is Attachment and message.role != "assistant":
                files += (_measured(part, from_tool=False),)
        message.__dict__["files"] = files
    return files


def _measured(attachment: Attachment, from_tool: bool) -> _File:
    from trimtab.core.filetypes import longest_side, real_type

    data, label = attachment.data, attachment.media_type
    if data is None:
        return _File(attachment, label, 0, 0, False, from_tool)
    kind = real_type(data, label) or label
    is_text = kind.startswith(_TEXT)
    size = len(data) if is_text else (len(data) + 2) // 3 * 4
    # The codecs send text as text, and refuse any that is not UTF-8.
    if is_text and from_tool:
        is_text = data.decode(errors="replace").encode() == data
    return _File(replace(attachment, media_type=kind), label, size, longest_side(data), is_text, from_tool)


def _problem(file: _File, model: ModelCapabilities, limits: MediaLimits, quirks: Quirks) -> str | None:
    """Why this file cannot be sent. In doubt the caller's file goes, and a tool's does not."""
    kind, media = file.attachment.media_type, model.attachments
    if file.is_text:
        return None
    if file.attachment.data is None and not limits.urls:
        return "the provider fetches no URLs, so it needs the file's bytes"
    if media is not None and file.medium not in media:
        return f"the model reads only {', '.join(('text', *media))}"
    if file.medium == "image" and (file.from_tool or limits.published):
        if kind not in limits.images:
            return f"an image must be one of {', '.join(limits.images)}"
        if limits.image_bytes and file.size > limits.image_bytes:
            return f"it is {file.size:,} bytes in base64, and the limit is {limits.image_bytes:,}"
        if limits.image_side and file.side > limits.image_side:
            return f"it is {file.side:,} pixels on one side, and the limit is {limits.image_side:,}"
    if not file.from_tool:
        return None
    if file.attachment.data == b"":
        return "it is empty"
    if file.medium == "image":
        return None
    if not kind.startswith(limits.files or (_USUAL[file.medium] if media else ())):
        return "the model is not known to read this type"
    if file.attachment.url and (file.medium == "audio" or not quirks.file_urls):
        return "the provider does not fetch such a file from a URL"
    return None


def _make_room(files: list[_File], problems: list[str | None], limits: MediaLimits) -> None:
    """Give a problem to each tool's file that one request has no room for. The oldest go first."""
    size = images = side = 0
    few, small = limits.many_images or (limits.image_count, 0)
    # The caller's files are always sent, so they are counted first.
    for n in sorted(range(len(files)), key=lambda n: (files[n].from_tool, -n)):
        file = files[n]
        if problems[n]:
            continue
        count = images + (file.medium == "image")
        most = few if max(side, file.side) > small else limits.image_count
        if file.from_tool and size + file.size > limits.total_bytes:
            problems[n] = f"one request holds at most {limits.total_bytes:,} bytes of files, in base64"
        elif file.from_tool and count > max(most, images):
            problems[n] = f"one request holds at most {most} such images"
        else:
            size, images, side = size + file.size, count, max(side, file.side)


def _rewritten(message: Message, problems: list[str | None]) -> Message:
    """The copy is kept on the message, so that it too is encoded only once."""
    files = files_of(message)
    if not any(problems) and all(file.label == file.attachment.media_type for file in files):
        return message
    known: tuple[list[str | None], Message] | None = message.__dict__.get("with notes")
    if known is None or known[0] != problems:
        rest = zip(files, problems, strict=True)
        parts: list[Part] = []
        for part in message.parts:
            if type(part) is ToolResult:
                own = [next(rest) for _ in part.attachments]
                notes = [f"[Not shown: {file}, because {problem}.]" for file, problem in own if problem]
                kept = tuple([file.attachment for file, problem in own if not problem])
                part = replace(
                    part, content="\n".join(filter(None, [part.content, *notes])), attachments=kept
                )
            parts.append(next(rest)[0].attachment if type(part) is Attachment else part)
        known = message.__dict__["with notes"] = problems, Message(message.role, tuple(parts))
    return known[1]
