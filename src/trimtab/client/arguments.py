"""A call's arguments: checked, copied, and turned into a key that says when work can be reused."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import msgspec

from trimtab.client.cache import memoized
from trimtab.core.errors import ConfigurationError
from trimtab.core.request import FunctionTool, Settings
from trimtab.core.text import well_formed

if TYPE_CHECKING:
    from trimtab.schema.values import TypeCodec

Models = str | Sequence[str]

_FUNCTIONS_KEPT = 256
_ANSWERS_KEPT = 32
_SETTINGS = (*Settings.__annotations__, "tools", "answer")
# Other libraries' names, where the nearest spelling would mislead.
_KNOWN_AS = {
    "effort": "reasoning",
    "instructions": "system",
    "max_completion_tokens": "max_output_tokens",
    "output_type": "answer",
    "reasoning_effort": "reasoning",
    "response_format": "answer",
    "response_model": "answer",
    "schema": "answer",
    "thinking": "reasoning",
}

# Bytes are a copy, so a later change to a list or dict cannot reach them, and they tell 1 from 1.0 and True.
_fingerprint = msgspec.msgpack.Encoder().encode


def check_names(settings: Mapping[str, object]) -> None:
    for name in settings:
        if name not in _SETTINGS:
            raise ConfigurationError(f"There is no setting named {name!r}. {_advice(name)}")


def _advice(name: str) -> str:
    import difflib

    if name == "stream":
        return "To stream a reply, call stream() or astream()."
    if nearest := _KNOWN_AS.get(name) or next(iter(difflib.get_close_matches(name, _SETTINGS, 1)), None):
        return f"Did you mean {nearest!r}?"
    return (
        f"The settings are {', '.join(_SETTINGS)}. "
        f"To send a provider's own field, pass extra={{{name!r}: ...}}."
    )


def checked_system(system: object) -> str | None:
    if system is None:
        return None
    if isinstance(system, str):
        return well_formed(str.__str__(system))
    raise ConfigurationError(f"system must be a string, not a {type(system).__name__}.")


def checked_timeout(timeout: object) -> float:
    if isinstance(timeout, (int, float)) and not isinstance(timeout, bool) and 0 < timeout < float("inf"):
        return timeout
    raise ConfigurationError(f"timeout must be a finite number of seconds above 0, not {timeout!r}.")


def model_list(models: Models) -> Sequence[str]:
    if not isinstance(models, (list, tuple)):
        # If it is not a string either, the router says so.
        return (cast(str, models),)
    if not models:
        raise ConfigurationError("The list of models is empty. Name at least one, such as 'openai:gpt-5'.")
    return models


def tool_list(tools: object) -> list[Any]:
    """Each tool as its `FunctionTool` if it has one, else as it was given."""
    if not isinstance(tools, (list, tuple)):
        raise ConfigurationError(f"tools must be a list, not a {type(tools).__name__}. Write tools=[...].")
    return [t if type(t) is FunctionTool else getattr(t, "__trimtab_tool__", t) for t in tools]


class Schemas:
    """Derives tools and answer types once, however the other settings of their calls vary."""

    def __init__(self) -> None:
        self._tools: dict[Hashable, FunctionTool] = {}
        self._answers: dict[Hashable, TypeCodec] = {}

    def tools(self, tools: Sequence[Any]) -> tuple[FunctionTool, ...]:
        return tuple([self._tool(tool) for tool in tools])

    def _tool(self, tool: object) -> FunctionTool:
        if isinstance(tool, FunctionTool):
            return _copy(tool)
        return memoized(self._tools, lambda: (type(tool), tool), lambda: _derived(tool), _FUNCTIONS_KEPT)

    def answer(self, answer: object) -> TypeCodec | None:
        if answer is None:
            return None
        from trimtab.schema.values import TypeCodec

        return memoized(self._answers, lambda: _answer_key(answer), lambda: TypeCodec(answer), _ANSWERS_KEPT)


def _derived(function: object) -> FunctionTool:
    from trimtab.schema.derive import derive

    if not callable(function):
        raise ConfigurationError(
            f"A tool is a function or a FunctionTool, not a {type(function).__name__}. "
            "For a schema of your own, pass FunctionTool(name, description, parameters)."
        )
    return derive(function).tool


def _copy(tool: FunctionTool) -> FunctionTool:
    """A cached request must not follow later changes to the caller's schema."""
    try:
        return msgspec.json.decode(msgspec.json.encode(tool), type=FunctionTool)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigurationError(f"The tool {tool.name!r} is not plain JSON Schema: {error}.") from None


def call_key(models: Models, settings: Mapping[str, Any], tools: Sequence[Any], answer: object) -> Hashable:
    """Equal only for calls that can share their preparation. It, or its hash, may raise one of `NO_KEY`."""
    return (
        models if type(models) is str else tuple(map(_model_key, model_list(models))),
        _fingerprint(settings) if settings else None,
        _tools_key(tools) if tools else None,
        None if answer is None else _answer_key(answer),
    )


def _model_key(model: str) -> Hashable:
    # A str subclass may name a provider, and still equal the plain string.
    return model if type(model) is str else (str.__str__(model), getattr(model, "provider", None))


def _tools_key(tools: Sequence[Any]) -> object:
    # The key holds the functions themselves, so their ids cannot pass to others while it lives.
    kinds = tuple(map(type, tools))
    declared = kinds.count(FunctionTool)
    if declared == len(tools):
        return _fingerprint(tools)
    if declared:
        tools = [_fingerprint(tool) if type(tool) is FunctionTool else tool for tool in tools]
    return kinds, tuple(tools)


def _answer_key(answer: object) -> Hashable:
    # Unions and literals are equal whatever their order, which their schemas keep.
    return _fingerprint(answer) if isinstance(answer, dict) else (answer, repr(answer))
