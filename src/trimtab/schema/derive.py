"""From a Python callable to a `FunctionTool`, and from a model's arguments back to a call."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

from msgspec import NODEFAULT, Struct

from trimtab.core.context import Context
from trimtab.core.errors import ToolDerivationError
from trimtab.core.request import FunctionTool, JsonSchema
from trimtab.schema.docstrings import read_docstring
from trimtab.schema.jsontext import dump, parse
from trimtab.schema.records import Member, member, with_supplied
from trimtab.schema.scopes import Resolved, Scope, resolve, signature
from trimtab.schema.shapes import Shaper, as_property, is_union, object_node, type_name
from trimtab.schema.tree import Hook, Node, Unsupported, inlined, published
from trimtab.schema.validator import compile_schema
from trimtab.schema.values import raw_schema

_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


class DerivedParameter(Struct, frozen=True):
    name: str
    annotation: str
    source: Literal["annotation", "override", "context", "bound"]
    """Where the schema comes from. The model sees neither a `context` nor a `bound` parameter."""
    required: bool = False
    schema: JsonSchema | None = None

    def describe(self) -> str:
        if self.source == "context":
            return f"{self.name}: receives the call's Context; hidden from the model"
        if self.source == "bound":
            return f"{self.name}: bound by functools.partial; hidden from the model"
        origin = "an override" if self.source == "override" else self.annotation
        return (
            f"{self.name}: {'required' if self.required else 'optional'}, from {origin}: {dump(self.schema)}"
        )


class ToolDerivation:
    """A tool's schema, an account of it, and the way back from arguments to a call. Made by `derive`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        tool: FunctionTool,
        parameters: tuple[DerivedParameter, ...],
        members: list[Member],
        positional: list[inspect.Parameter],
        read: Callable[[Any], dict[str, Any]],
    ) -> None:
        self.tool = tool
        self.parameters = parameters
        self.context_parameter = next((each.name for each in parameters if each.source == "context"), None)
        self._fn = fn
        self._members = members
        self._positional = positional
        self._read = read

    @property
    def defaults(self) -> Mapping[str, Any]:
        """The value of each optional parameter when it is left out. A default factory runs on each access."""
        fixed = {each.name: each.default for each in self._members if not each.required and not each.supply}
        return with_supplied(self._members, fixed)

    def decode(self, arguments: str) -> dict[str, Any]:
        """The arguments that the model gave, typed, by parameter name. Raises `InvalidValue`."""
        return self._read(parse(arguments) if arguments and not arguments.isspace() else {})

    def call(self, values: Mapping[str, Any], context: Context) -> Any:
        keywords = with_supplied(self._members, dict(values))
        if self.context_parameter is not None:
            keywords[self.context_parameter] = context
        leading = [keywords.pop(each.name, each.default) for each in self._positional]
        return self._fn(*leading, **keywords)

    def describe(self) -> str:
        title = f"{self.tool.name}: {self.tool.description}" if self.tool.description else self.tool.name
        return "\n".join([title, *(f"  {parameter.describe()}" for parameter in self.parameters)])

    def __repr__(self) -> str:
        return f"<ToolDerivation {self.tool.name}({', '.join(each.name for each in self.parameters)})>"


def derive(
    fn: Callable[..., Any],
    *,
    name: str | None = None,
    description: str | None = None,
    overrides: Mapping[str, JsonSchema] | None = None,
) -> ToolDerivation:
    """Describe `fn` as a tool, from its signature and docstring. Nothing is called, wrapped or registered.

    `overrides` gives a parameter's JSON Schema by hand. Raises `ToolDerivationError` rather than guess.
    """
    source = _Source(fn)
    name = source.name if name is None else name
    overrides = overrides or {}
    declared = source.parameters(name)
    prose = read_docstring(source.docstring)
    shaper = Shaper()
    explained: list[DerivedParameter] = []
    members: list[Member] = []
    properties: dict[str, Node] = {}
    for parameter in declared:
        written = type_name(parameter.annotation) if parameter.annotation is not parameter.empty else ""
        if parameter.name in source.bound:
            explained.append(DerivedParameter(parameter.name, written, "bound"))
            continue
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise source.error(
                f"{parameter.name!r} takes any number of arguments, which no schema or override can name. "
                "Use named parameters, or write the FunctionTool by hand",
                parameter.name,
            )
        override = overrides.get(parameter.name)
        try:
            annotation = _annotation(parameter, source.scope, overridden=override is not None)
            if _is_context(annotation):
                if any(each.source == "context" for each in explained):
                    raise Unsupported("an earlier parameter already receives the Context")
                explained.append(DerivedParameter(parameter.name, written, "context"))
                continue
            default = NODEFAULT if parameter.default is parameter.empty else parameter.default
            found = member(parameter.name, annotation, default)
            node = shaper.shape(found.annotation) if override is None else _overridden(found, override)
            node = as_property(found, node, prose.parameters.get(parameter.name))
            if override is not None:
                node |= {key: override[key] for key in ("description", "default") if key in override}
            node[Hook.DECODE] = compile_schema(node, null_is_absent=True)
        except Unsupported as error:
            raise _parameter_error(source.name, parameter.name, written, error) from error
        members.append(found)
        properties[found.key] = node
        how: Literal["annotation", "override"] = "annotation" if override is None else "override"
        explained.append(DerivedParameter(found.name, written, how, found.required, published(node)))
    visible = [each.name for each in members]
    if unknown := [key for key in overrides if key not in visible]:
        raise ToolDerivationError(
            f"The override {unknown[0]!r} names no parameter of {source.name} that the model sees. "
            f"Those are: {', '.join(visible) or 'none'}.",
            function=source.name,
            parameter=unknown[0],
        )
    try:
        root = object_node(members, properties, dict)
    except Unsupported as error:
        raise source.error(f"{error}. Change an alias") from error
    tool = FunctionTool(name, prose.description if description is None else description, published(root))
    positional = [each for each in declared if each.kind is each.POSITIONAL_ONLY]
    read = compile_schema(root, null_is_absent=True)
    return ToolDerivation(fn, tool, tuple(explained), members, positional, read)


class _Source:
    """What lies under the partials, decorators and bound methods: the function whose text the user wrote."""

    def __init__(self, fn: Any) -> None:
        self.fn = fn
        self.bound: set[str] = set()
        layers, holder = [fn], None
        while callable(fn) and not isinstance(fn, type) and len(layers) < 100:
            if isinstance(fn, functools.partial):
                self.bound.update(fn.keywords)
                fn = fn.func
            elif inspect.ismethod(fn):
                holder = fn.__self__ if isinstance(fn.__self__, type) else type(fn.__self__)
                fn = fn.__func__
            elif hasattr(fn, "__wrapped__"):
                fn = fn.__wrapped__
            elif not inspect.isroutine(fn):
                fn = fn.__call__
            else:
                break
            layers.append(fn)
        self.function = fn
        self.outermost = next(filter(inspect.isfunction, layers), fn)
        self.scope = Scope(fn, holder)
        named = [layer for layer in layers if _is_named(layer)] or layers
        self.name: str = getattr(named[0], "__name__", type(named[0]).__name__)
        if hasattr(named[0], "__name__"):
            self.docstring = inspect.getdoc(named[0])
        else:  # A callable object: its method says more of the parameters than its class does.
            self.docstring = fn.__doc__ or named[0].__doc__

    def parameters(self, name: str) -> list[inspect.Parameter]:
        if not callable(self.function) or isinstance(self.function, type):
            raise self.error(
                "it is not a function. To take a class as input, write a function with it as a parameter"
            )
        if inspect.isgeneratorfunction(self.outermost) or inspect.isasyncgenfunction(self.outermost):
            raise self.error("it is a generator, so calling it would run nothing. Return a list instead")
        if not _TOOL_NAME.fullmatch(name):
            raise self.error(
                f"{name!r} is not 1 to 64 ASCII letters, digits, '_' or '-'. Pass another with name="
            )
        fn = self.fn
        if isinstance(fn, functools.partial):
            # Given a `__wrapped__`, as by `update_wrapper`, its signature would show the bound values again.
            fn = functools.partial(fn.func, *fn.args, **fn.keywords)
        try:
            return list(signature(fn).parameters.values())
        except (TypeError, ValueError) as error:
            raise self.error(
                f"its signature cannot be read ({error}). Write a FunctionTool by hand"
            ) from error

    def error(self, reason: str, parameter: str | None = None) -> ToolDerivationError:
        message = f"Cannot derive a tool from {self.name}: {reason}."
        return ToolDerivationError(message, function=self.name, parameter=parameter)


def _is_named(layer: Any) -> bool:
    return hasattr(layer, "__name__") or not (
        isinstance(layer, functools.partial) or hasattr(layer, "__wrapped__")
    )


def _annotation(parameter: inspect.Parameter, scope: Scope, *, overridden: bool) -> Resolved:
    try:
        if parameter.annotation is parameter.empty:
            raise Unsupported("it has no type annotation (`Any` accepts any JSON)")
        return resolve(parameter.annotation, scope)
    except Unsupported:
        if overridden:
            return Resolved(Any, scope)
        raise


def _is_context(annotation: Resolved) -> bool:
    options = get_args(annotation.type) if is_union(annotation.type) else (annotation.type,)
    options = tuple(resolve(option, annotation.scope).type for option in options)
    return Context in options and all(option in (Context, type(None)) for option in options)


def _overridden(found: Member, override: JsonSchema) -> Node:
    """The override is checked first. The function still gets its annotated type, if that has a JSON form."""
    schema = inlined(raw_schema(override))
    check = compile_schema(schema)
    try:
        build = compile_schema(Shaper().shape(found.annotation), null_is_absent=True)
    except Unsupported:
        return {**schema, Hook.DECODE: check}

    def decode(value: Any) -> Any:
        check(value)
        return build(value)

    return {**schema, Hook.DECODE: decode}


def _parameter_error(function: str, parameter: str, written: str, reason: Unsupported) -> ToolDerivationError:
    return ToolDerivationError(
        f"Cannot derive parameter {parameter!r}{f' ({written})' if written else ''} of {function}: {reason}. "
        f"Change its type, give its schema with overrides={{{parameter!r}: {{...}}}}, "
        "or write the FunctionTool by hand.",
        function=function,
        parameter=parameter,
    )
