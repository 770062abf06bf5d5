"""From a Python callable to a `FunctionTool`, and from a model's arguments back to a call."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

from msgspec import NODEFAULT, Struct

from trimtab.core.context import Context
from trimtab.core.errors import ToolDerivationError
from trimtab.core.request import TOOL_NAME, FunctionTool, JsonSchema
from trimtab.schema.docstrings import read_docstring
from trimtab.schema.handwritten import handwritten, raw_schema
from trimtab.schema.jsontext import InvalidValue, dump, parse
from trimtab.schema.mending import Reader
from trimtab.schema.records import Member, filled, member, supplies_of
from trimtab.schema.scopes import Resolved, Scope, resolve, signature
from trimtab.schema.shapes import Shaper, as_property, is_union, object_node, type_name
from trimtab.schema.shown import show_value
from trimtab.schema.tree import Hook, Node, Outline, Unsupported, only, published, required_names
from trimtab.schema.validator import compile_schema, unknown_name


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


class _Decoded(dict[str, Any]):
    """Typed arguments that remember the model's JSON, which `shown` compares them with."""

    __slots__ = ("given",)
    given: dict[str, Any]


class ToolDerivation:
    """A tool's schema, an account of it, and the way back from arguments to a call.

    Made by `derive`, or by `declared` for a hand-written schema.
    """

    def __init__(
        self,
        source: "_Source",
        tool: FunctionTool,
        parameters: tuple[DerivedParameter, ...],
        members: list[Member],
        read: Callable[[Any], tuple[dict[str, Any], Any]],
    ) -> None:
        self.tool = tool
        self.parameters = parameters
        self.context_parameter = next((each.name for each in parameters if each.source == "context"), None)
        self._fn = source.fn
        self._members = members
        self._supplies = supplies_of(members)
        self._positional = [each for each in source.parameters if each.kind is each.POSITIONAL_ONLY]
        self._read = read

    @property
    def names(self) -> tuple[str, ...]:
        """The arguments as `decode` names them. An alias makes a name differ from the schema's."""
        return tuple(each.name for each in self._members)

    @property
    def defaults(self) -> Mapping[str, Any]:
        """The value of each optional parameter when it is left out. A default factory runs on each access."""
        fixed = {each.name: each.default for each in self._members if not each.required and not each.supply}
        return filled(fixed, self._supplies)

    def decode(self, arguments: str) -> dict[str, Any]:
        """The arguments that the model gave, typed, by parameter name. Raises `InvalidValue`."""
        values, given = self._read(parse(arguments) if arguments and not arguments.isspace() else {})
        decoded = _Decoded(values)
        decoded.given = given
        return decoded

    def shown(self, values: Mapping[str, Any]) -> str:
        """The values as they will run, as JSON text under the names that the model used.

        Pass the very dict that `decode` returned, without the defaults. The same arguments then give the same
        text in any process, and it differs from the model's JSON only where decoding changed something.
        """
        keys = {each.name: each.key for each in self._members}
        named = {keys.get(name, name): value for name, value in values.items()}
        return dump(show_value(named, getattr(values, "given", None)))

    def call(self, values: Mapping[str, Any], context: Context) -> Any:
        """Call the function with decoded values, and with `context` if it takes one."""
        keywords = filled(dict(values), self._supplies)
        ours = {} if self.context_parameter is None else {self.context_parameter: context}
        leading = [(ours if p.name in ours else keywords).pop(p.name, p.default) for p in self._positional]
        return self._fn(*leading, **keywords | ours)

    def describe(self) -> str:
        """The tool and where each parameter's schema came from, for a person to read."""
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
    source.require_derivable(name)
    prose = read_docstring(source.docstring)
    shaper = Shaper()
    explained: list[DerivedParameter] = []
    members: list[Member] = []
    properties: dict[str, Node] = {}
    for parameter in source.parameters:
        written = _written(parameter)
        if hidden := source.hidden.get(parameter.name):
            explained.append(hidden)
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
            found = member(parameter.name, annotation, _default(parameter))
            node = shaper.root(found.annotation) if override is None else _overridden(found, override)
            node = as_property(found, node, prose.parameters.get(parameter.name))
            if override is not None:
                node |= only(override, "description", "default")
            node[Hook.DECODE] = compile_schema(node)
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
    return ToolDerivation(source, tool, tuple(explained), members, Reader(root).read)


def declared(fn: Callable[..., Any], schema: FunctionTool) -> ToolDerivation:
    """Join `fn` to a hand-written schema. It gets plain JSON values by name, and its `Context` if it asks."""
    source = _Source(fn)
    root, reader = handwritten({"type": "object", **schema.parameters}, is_answer=False)
    listed = root.get("properties", {})
    named = {p.name: p for p in source.parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in source.parameters)
    for name, parameter in named.items():
        if name not in listed and name not in source.hidden and "Context" in _written(parameter):
            try:  # If it cannot be read it may be ours, and the tool would run without its idempotency key.
                _options(resolve(parameter.annotation, source.scope))
            except Unsupported as error:
                raise source.error(str(error), name) from error
    members, explained = [], list(source.hidden.values())
    for name, child in listed.items():
        default = _default(named[name]) if name in named else NODEFAULT
        members.append(Member(name, name, Resolved(Any, source.scope), default is NODEFAULT, default))
        explained.append(DerivedParameter(name, "", "override", name in required_names(root), child))

    def read(value: Any) -> tuple[dict[str, Any], Any]:
        if type(value) is not dict:
            raise InvalidValue("the arguments must be an object")
        values, given = reader.read(value)
        # An open schema lets any name through: one that would replace a bound value, or crash the call.
        for name in values:
            if name not in listed and (name in source.bound or not (takes_any or name in named)):
                raise unknown_name(listed, name)
        return values, given

    return ToolDerivation(source, schema, tuple(explained), members, read)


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

    def require_derivable(self, name: str) -> None:
        if not callable(self.function) or isinstance(self.function, type):
            raise self.error(
                "it is not a function. To take a class as input, write a function with it as a parameter"
            )
        if inspect.isgeneratorfunction(self.outermost) or inspect.isasyncgenfunction(self.outermost):
            raise self.error("it is a generator, so calling it would run nothing. Return a list instead")
        if not re.fullmatch(TOOL_NAME, name):
            raise self.error(
                f"{name!r} is not 1 to 64 ASCII letters, digits, '_' or '-'. Pass another with name="
            )

    @functools.cached_property
    def parameters(self) -> list[inspect.Parameter]:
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

    @functools.cached_property
    def hidden(self) -> dict[str, DerivedParameter]:
        """The parameters that are not the model's to fill: bound ones, and the one that takes the Context."""
        hidden: dict[str, DerivedParameter] = {}
        for each in self.parameters:
            if each.name in self.bound:
                hidden[each.name] = DerivedParameter(each.name, _written(each), "bound")
            elif each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) and _is_context(each, self.scope):
                if any(earlier.source == "context" for earlier in hidden.values()):
                    reason = Unsupported("an earlier parameter already receives the Context")
                    raise _parameter_error(self.name, each.name, _written(each), reason)
                hidden[each.name] = DerivedParameter(each.name, _written(each), "context")
        return hidden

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


def _default(parameter: inspect.Parameter) -> Any:
    return NODEFAULT if parameter.default is parameter.empty else parameter.default


def _written(parameter: inspect.Parameter) -> str:
    return "" if parameter.annotation is parameter.empty else type_name(parameter.annotation)


def _is_context(parameter: inspect.Parameter, scope: Scope) -> bool:
    try:
        options = _options(resolve(parameter.annotation, scope))
    except (Unsupported, RecursionError):
        return False
    return Context in options and all(option in (Context, type(None)) for option in options)


def _options(annotation: Resolved) -> list[Any]:
    """The members of a union, through any aliases. Another type is its own only member."""
    if not is_union(annotation.type):
        return [annotation.type]
    return [kind for each in get_args(annotation.type) for kind in _options(resolve(each, annotation.scope))]


def _overridden(found: Member, override: JsonSchema) -> Node:
    """The override is checked first. The function still gets its annotated type, if that has a JSON form."""
    schema = Outline().inline(raw_schema(override))
    check = compile_schema(schema)
    try:
        reader = Reader(Shaper().root(found.annotation))
    except Unsupported:
        return {**schema, Hook.DECODE: check}

    def decode(value: Any) -> Any:
        check(value)
        return reader.read(value)[0]

    return {**schema, Hook.DECODE: decode}


def _parameter_error(function: str, parameter: str, written: str, reason: Unsupported) -> ToolDerivationError:
    return ToolDerivationError(
        f"Cannot derive parameter {parameter!r}{f' ({written})' if written else ''} of {function}: {reason}. "
        f"Change its type, give its schema with overrides={{{parameter!r}: {{...}}}}, "
        "or write the FunctionTool by hand.",
        function=function,
        parameter=parameter,
    )
