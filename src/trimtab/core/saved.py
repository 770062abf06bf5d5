"""Messages as versioned JSON, and from the dicts of OpenAI's Chat Completions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from trimtab.core.errors import ConfigurationError, MessageFormatError
from trimtab.core.messages import Attachment, Message, Part, Reasoning, Text, ToolCall, as_messages

FORMAT = "trimtab.messages.v1"
_THOUGHTS = ("reasoning_content", "reasoning")
# What each role may hold beside `role` and `content`. A tool's `name` only repeats that of its call.
_FIELDS = {
    "system": (),
    "developer": (),
    "user": (),
    "assistant": ("tool_calls", "refusal", *_THOUGHTS),
    "tool": ("tool_call_id", "name"),
}


def dump_messages(messages: Iterable[Message]) -> str:
    """JSON text from which `load_messages` restores these messages, provider data included."""
    return msgspec.json.encode({"format": FORMAT, "messages": as_messages(list(messages))}).decode()


def load_messages(text: str | bytes | Sequence[Any]) -> list[Message]:
    """Messages from what `dump_messages` wrote, or from OpenAI-style dicts: a list, or its JSON text.

    Raises `MessageFormatError` for anything else, and for whatever a `Message` cannot keep.
    """
    try:
        saved: Any = msgspec.json.decode(text) if isinstance(text, str | bytes) else text
        if not isinstance(saved, list | tuple):
            if (found := _field(saved, "format")) != FORMAT:
                raise MessageFormatError(
                    f"These messages have format {found!r}, and this Trimtab reads {FORMAT!r}. "
                    "If a newer Trimtab saved them, upgrade."
                )
            return msgspec.convert(saved.get("messages"), list[Message])
    except (ValueError, RecursionError) as error:
        raise MessageFormatError(
            f"Cannot read the saved messages: {error}. "
            "Pass the text that dump_messages() returned, or a list of OpenAI-style dicts."
        ) from None
    messages: list[Message] = []
    for index, item in enumerate(saved):
        try:
            message = item if isinstance(item, Message) else _from_openai(item)
            if message.role == "system" and messages and messages[-1].role != "system":
                raise ValueError("a system message can only come first. Move it there, or make it a user's")
        except ValueError as error:
            raise MessageFormatError(f"Cannot load messages[{index}]: {error}.") from None
        messages.append(message)
    return messages


def _from_openai(item: Any) -> Message:
    if type(item) is dict and len(item) == 2 and type(content := item.get("content")) is str:
        if (role := item.get("role")) in ("user", "assistant"):  # Nearly all are, so they skip the checks.
            return Message("user" if role == "user" else "assistant", (Text(content),))
    if hasattr(item, "model_dump"):  # The SDK's reply, which programs put in the list as it is.
        item = item.model_dump()
    if (role := _field(item, "role")) not in _FIELDS:
        raise ValueError(f"its role is {role!r}, and must be one of: {', '.join(_FIELDS)}")
    _only(item, "role", "content", *_FIELDS[role])
    content = item.get("content")
    if content is None and role == "assistant":
        content = []
    if not isinstance(content, str | list | tuple):
        raise ValueError(f"its 'content' must be a string or a list of parts, not {type(content).__name__}")
    parts = [Text(content)] if isinstance(content, str) else [_part(each) for each in content]
    texts = [part for part in parts if isinstance(part, Text)]
    files = [part for part in parts if isinstance(part, Attachment)]
    if role == "user":
        return Message("user", tuple(parts) or (Text(""),))
    if role == "tool":
        words = "\n".join(part.text for part in texts)
        return Message.tool_result(_field(item, "tool_call_id"), words, attachments=files)
    if files:
        raise ValueError(f"the role {role!r} cannot hold a file. Put it in a user message")
    if role != "assistant":
        return Message("system", tuple(texts))
    thoughts = dict.fromkeys(_field(item, key) for key in _THOUGHTS if item.get(key))
    turn: list[Part] = [*map(Reasoning, thoughts), *(part for part in texts if part.text)]
    if item.get("refusal"):
        turn.append(Text(_field(item, "refusal")))
    if item.get("tool_calls"):
        turn += map(_call, _field(item, "tool_calls", list))
    return Message("assistant", tuple(turn) or (Text(""),))


def _call(call: Any) -> ToolCall:
    function = _only(_field(call, "function", Mapping), "name", "arguments")
    _only(call, "id", "type", "index", "function")
    return ToolCall(_field(call, "id"), _field(function, "name"), _field(function, "arguments"))


def _part(part: Any) -> Text | Attachment:
    kind = _field(part, "type")
    if kind not in ("text", "refusal", "image_url", "input_audio", "file"):
        raise ValueError(f"a part of type {kind!r} cannot be kept. Use text, image_url, input_audio or file")
    _only(part, "type", kind)
    if kind in ("text", "refusal"):
        return Text(_field(part, kind))
    if kind == "image_url" and isinstance(part.get(kind), str):
        return _image(part[kind])
    body = _field(part, kind, Mapping)
    if kind == "image_url":
        return _image(_field(_only(body, "url", "detail" if body.get("detail") == "auto" else ""), "url"))
    if kind == "input_audio":
        sound = _field(_only(body, "data", "format"), "format").replace("mp3", "mpeg")
        return _inline(f"data:audio/{sound};base64,{_field(body, 'data')}")
    _only(body, "file_data", "filename")
    return _inline(_field(body, "file_data"), _field(body, "filename") if body.get("filename") else None)


def _image(url: str) -> Attachment:
    if not url.lower().startswith(("http://", "https://")):
        return _inline(url)
    try:
        if (named := Attachment.from_url(url)).media_type.startswith("image/"):
            return named
    except ConfigurationError:
        pass
    return Attachment.from_url(url, "image/jpeg")  # The address does not say, and some type is needed.


def _inline(url: str, name: str | None = None) -> Attachment:
    head, _, data = url.partition(";base64,")
    if not (head.startswith("data:") and "/" in head and data):
        raise ValueError(f"the file {url[:40]!r} must be written as data:TYPE;base64,DATA")
    media_type = head.removeprefix("data:").partition(";")[0]
    return Attachment(media_type, msgspec.convert("".join(data.split()), bytes), name=name)


def _field(item: Any, key: str, kind: type = str) -> Any:
    if not isinstance(item, (dict, Mapping)):  # The first is far quicker to check.
        raise ValueError(f"a dict with {key!r} was expected, not {type(item).__name__}")
    if not isinstance(value := item.get(key), kind):
        raise ValueError(f"{key!r} is missing, or is not a {'dict' if kind is Mapping else kind.__name__}")
    return value


def _only(item: Any, *keys: str) -> Any:
    """Refuses any other field, unless it is empty, as most are in a reply that the SDK has dumped."""
    for key, value in item.items():
        if key not in keys and value not in (None, "", [], {}):
            raise ValueError(f"Trimtab has no place for its {key!r}. Remove that, or put it in the text")
    return item
