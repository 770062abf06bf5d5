"""Tools as an agent runs them: a function, its schema, its effect class and its need for approval."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

from trimtab.core.context import Context
from trimtab.core.errors import ConfigurationError
from trimtab.core.request import FunctionTool, JsonSchema
from trimtab.runs.log import Effect
from trimtab.schema.derive import ToolDerivation, derive
from trimtab.schema.scopes import signature
from trimtab.schema.values import TypeCodec

if TYPE_CHECKING:
    from trimtab.runs.definition import Definition

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
Values = dict[str, Any]
_ALL_ARGUMENTS = ("arguments", "args", "kwargs", "kw", "params", "a", "_")
Approval = bool | Callable[..., object]


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    overrides: Mapping[str, JsonSchema]
    schema: FunctionTool
    """A hand-written schema, in place of derivation. The function gets plain JSON values by name."""
    read_only: bool
    """It has no effect, so is always safe to run again."""
    repeatable: bool
    """Running it again with the same `Context.idempotency_key` has no further effect."""
    approval: Approval
    """True, or a predicate that takes some of the tool's parameters by name, or `arguments` for them all."""
    timeout: float | None


class _Handwritten:
    """Does for a hand-written schema what a derivation does for a derived one."""

    defaults: Mapping[str, Any] = {}

    def __init__(self, function: Callable[..., Any], schema: FunctionTool) -> None:
        self.tool = schema
        self._function = function
        self._codec = TypeCodec({"type": "object", **schema.parameters})
        self._context = [
            name
            for name, parameter in signature(function).parameters.items()
            if parameter.annotation is Context or str(parameter.annotation).split(".")[-1] == "Context"
        ]

    def decode(self, arguments: str) -> Values:
        return dict(self._codec.decode(arguments.strip() or "{}"))

    def call(self, values: Values, context: Context) -> Any:
        return self._function(**values | dict.fromkeys(self._context, context))


class Tool(Generic[P, R]):
    """What `@tool` makes of a function. It can still be called as that function."""

    agent: Definition | None = None
    """Set when the tool is a sub-agent."""

    def __init__(self, function: Callable[P, R], options: ToolOptions) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self.options = options
        label = getattr(function, "__name__", repr(function))
        if unknown := options.keys() - ToolOptions.__optional_keys__:
            known = ", ".join(sorted(ToolOptions.__optional_keys__))
            raise ConfigurationError(f"Tool {label} has no option {min(unknown)!r}. The options are {known}.")
        if not isinstance(options.get("schema", FunctionTool("")), FunctionTool):
            raise ConfigurationError(
                f"The schema of {label} must be a FunctionTool(name, description, parameters)."
            )
        timeout = options.get("timeout")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ConfigurationError(
                f"Tool {label} has timeout={timeout!r}. Pass seconds above zero, or None."
            )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigurationError(
                f"Tool {label} is a generator, so calling it runs nothing. Return a list."
            )
        self.effect: Effect = (
            "read_only"
            if options.get("read_only")
            else "repeatable"
            if options.get("repeatable")
            else "default"
        )
        self.is_async = inspect.iscoroutinefunction(function)

    @functools.cached_property
    def derivation(self) -> ToolDerivation | _Handwritten:
        options = self.options
        if "schema" in options:
            return _Handwritten(self._function, options["schema"])
        return derive(
            self._function,
            name=options.get("name"),
            description=options.get("description"),
            overrides=options.get("overrides"),
        )

    @property
    def __trimtab_tool__(self) -> FunctionTool:
        return self.derivation.tool

    @property
    def name(self) -> str:
        return self.__trimtab_tool__.name

    @functools.cached_property
    def needs_approval(self) -> Callable[[Values], object] | None:
        made = self.derivation
        if isinstance(made, _Handwritten):
            offered = list(made.tool.parameters.get("properties", ()))
        else:  # By Python name, which an alias makes differ from the schema's.
            offered = [each.name for each in made.parameters if each.schema is not None]
        return _predicate(self.options.get("approval", False), self.name, offered)

    def timeout(self, default: float | None) -> float | None:
        return self.options.get("timeout", default)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type) -> Tool[P, R]: ...
    @overload
    def __get__(self: Tool[Concatenate[Any, Q], R], instance: object, owner: type) -> Tool[Q, R]: ...
    def __get__(self, instance: object, owner: type) -> Tool[..., R]:
        if instance is None or not inspect.isfunction(self._function):
            return self
        return Tool(self._function.__get__(instance, owner), self.options)

    def __reduce__(self) -> str:
        """By name, as a function is."""
        return str(vars(self).get("__qualname__"))

    def __repr__(self) -> str:
        return f"Tool({self._function!r})"


def _predicate(approval: Approval, tool: str, offered: list[str]) -> Callable[[Values], object] | None:
    if not callable(approval):
        return (lambda values: True) if approval else None
    parameters = signature(approval).parameters
    named = [n for n, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    unknown = [name for name in named if name not in offered]
    required = [name for name in unknown if parameters[name].default is inspect.Parameter.empty]
    if not required and any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return lambda values: approval(**values)
    if not required and (not named or unknown != named):
        return lambda values: approval(**{name: values[name] for name in named if name in values})
    # Any other name is a slip. Handed the dict, `env == "prod"` would be False, and nobody would be asked.
    if len(parameters) == 1 and unknown[0] in _ALL_ARGUMENTS:
        return approval
    raise ConfigurationError(
        f"The approval predicate of {tool} takes {(required or unknown)[0]!r}, which is not among the tool's "
        f"parameters ({', '.join(offered)}). Use those names, or `arguments` for a dict of them."
    )


def _inner_tool(function: object) -> Tool[..., Any] | None:
    """A tool inside partials, decorators and callable objects, so that wrapping never drops its approval."""
    while function is not None and not isinstance(function, Tool):
        if isinstance(function, functools.partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif isinstance(call := inspect.getattr_static(function, "__call__", None), Tool):
            function = call
        else:
            function = getattr(function, "__wrapped__", None)
    return function


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Declare how an agent may run a function. With no options, it is run at most once for each call."""
    if function is None:
        return lambda function: tool(function, **options)
    if not callable(function):
        raise ConfigurationError(
            f"A tool must be a function, not a {type(function).__name__}. "
            "To give one a hand-written schema, use tool(function, schema=FunctionTool(...))."
        )
    inner = _inner_tool(function)
    made = Tool(
        inner._function if inner and inner is function else function,
        inner.options | options if inner else options,
    )
    made.agent = inner.agent if inner else None
    # Mistakes show at definition, but a method cannot be derived until it is bound to an object.
    if next(iter(signature(function).parameters), None) not in ("self", "cls"):
        made.needs_approval  # noqa: B018
    return made
