"""Shorthand for codec tests, and a check of request bodies against the official SDKs' types."""

import collections.abc
import json
import types
import typing
from functools import cache

import typing_extensions

from trimtab import PROVIDERS, Message, Request
from trimtab.fit.history import Recipient, fit_history
from trimtab.wire import codec

ROWS = {"chat": "openai-chat", "responses": "openai", "messages": "anthropic", "gemini": "gemini"}
HISTORY = {"chat": "messages", "responses": "input", "messages": "messages", "gemini": "contents"}


def row_of(name):
    """A row, given as itself, by its name, or by its dialect."""
    return PROVIDERS[ROWS.get(name, name)] if isinstance(name, str) else name


def bind(name, model="m", stream=False, **fields):
    row = row_of(name)
    return codec(row.dialect, Request(model, **fields), row.quirks, provider=row.name, stream=stream)


def fitted(name, messages, model="m"):
    return fit_history(messages, Recipient(row_of(name), model))


def body_of(name, messages=None, model="m", **fields):
    messages, _ = fitted(name, messages or [Message.user("Hi")], model)
    return json.loads(bind(name, model, **fields).encode(messages))


def answered(turn):
    """A turn, and what a user would add after it."""
    results = [Message.tool_result(call.id, f"result {n}") for n, call in enumerate(turn.tool_calls)]
    return [turn, *(results or [Message.user("Go on")])]


def streamed(codec, body, size):
    """The deltas and the decoder, after feeding it `size` bytes at a time and then the end."""
    decoder = codec.decoder()
    pieces = [body[start : start + size] for start in range(0, len(body), size)]
    return [delta for piece in [*pieces, b""] for delta in decoder.feed(piece)], decoder


def sdk_faults(dialect, body):
    """Where a body departs from the SDK's own request type, unknown keys included."""
    if dialect == "gemini":
        return _gemini_faults(body)
    if dialect == "chat":
        from openai.types.chat import completion_create_params as module

        name = "CompletionCreateParams"
    elif dialect == "responses":
        from openai.types.responses import response_create_params as module

        name = "ResponseCreateParams"
    else:
        from anthropic.types import message_create_params as module

        name = "MessageCreateParams"
        # The SDK no longer lists these two, though older models take them, as recordings show.
        body = {key: value for key, value in body.items() if key not in ("temperature", "top_p")}
    return _faults(body, getattr(module, name + ("Streaming" if body.get("stream") else "NonStreaming")), "$")


def _gemini_faults(body):
    import pydantic
    from google.genai import types as google

    class Body(pydantic.BaseModel, extra="forbid"):
        contents: list[google.Content]
        systemInstruction: google.Content | None = None
        tools: list[google.Tool] | None = None
        toolConfig: google.ToolConfig | None = None
        generationConfig: google.GenerationConfig | None = None

    try:
        Body.model_validate_json(json.dumps(body))
    except pydantic.ValidationError as error:
        return [f"{fault['loc']}: {fault['msg']}" for fault in error.errors()]
    return []


@cache
def _fields(typed_dict):
    return typing_extensions.get_type_hints(typed_dict, include_extras=True)


def _faults(value, hint, path):
    # Pydantic would pass too much: it checks an Iterable lazily, and lets unknown keys through.
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Required, typing.Annotated):
        return _faults(value, arguments[0], path)
    if origin in (typing.Union, types.UnionType):
        return min((_faults(value, option, path) for option in arguments), key=_distance)
    if origin is typing.Literal:
        return [] if value in arguments else [f"{path} is {value!r}"]
    if typing_extensions.is_typeddict(hint) and isinstance(value, dict):
        fields = _fields(hint)
        needed = [key for key, field in fields.items() if typing.get_origin(field) is typing.Required]
        faults = [f"{path}.{key} is missing" for key in needed if key not in value]
        faults += [f"{path}.{key} is unknown" for key in value if key not in fields]
        return faults + [
            f for key in value if key in fields for f in _faults(value[key], fields[key], f"{path}.{key}")
        ]
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence) and isinstance(value, list):
        return [
            fault for n, item in enumerate(value) for fault in _faults(item, arguments[0], f"{path}[{n}]")
        ]
    kinds = {float: (int, float), typing.Any: object}.get(hint, origin or hint)
    plain = kinds in (str, int, bool, dict, object, types.NoneType, (int, float))
    return [] if plain and isinstance(value, kinds) else [f"{path} is a {type(value).__name__}"]


def _distance(faults):
    """Of a union's options, report the one that got furthest."""
    return (len(faults) > 0, -min(map(len, faults), default=0))
