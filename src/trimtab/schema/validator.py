"""Compiles a JSON Schema into one function that checks a parsed value and returns what it stands for."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from decimal import Decimal
from typing import Any, NoReturn, cast

from trimtab.schema.jsontext import JSON_TYPES, TOO_DEEP, InvalidValue, clip, plain, show
from trimtab.schema.keywords import (
    CONSTRAINTS,
    FORMAT_OF,
    NUMBERS,
    is_regex,
    phrase,
    python_format,
    regex,
    test_for,
)
from trimtab.schema.tree import (
    Hook,
    Node,
    Unsupported,
    follow,
    is_tag,
    item_schemas,
    required_names,
    type_names,
    with_numeric_bounds,
)

Check = Callable[[Any], Any]

_NOUNS = {"null": "null", "boolean": "true or false", "number": "a number", "string": "a string"}
_OBJECT = {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"}
_ARRAY = {"items", "prefixItems"}
_DEPENDENT = ("dependentRequired", "dependentSchemas", "dependencies")
UNCHECKABLE = {"unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef"}
_RARE = {"allOf", "not", "if", "contains", *_DEPENDENT, *UNCHECKABLE}

# What each reference made of each part of the value being checked. Members of a recursive union would
# otherwise read the same part again at every level, in time exponential in its depth.
_outcomes: ContextVar[dict[tuple[int, int], tuple[Any, InvalidValue | None]]] = ContextVar("outcomes")


def compile_schema(schema: Any, *, root: Node | None = None, builds: bool = True) -> Check:
    """Raises `Unsupported` for a schema that cannot be checked. Without `builds`, no hook is run.

    `root` is where references start, if `schema` is a part of a larger one.
    """
    compiler = _Compiler(root or schema, builds)
    try:
        check = compiler.compile(schema)
    except (TypeError, AttributeError, RecursionError) as error:
        raise Unsupported(f"it is not a valid JSON Schema ({error})") from error

    def recursive(value: Any) -> Any:
        token = _outcomes.set({})
        try:
            return check(value)
        except RecursionError:
            raise InvalidValue(TOO_DEEP) from None
        finally:
            _outcomes.reset(token)

    return recursive if compiler.refs else check


def fitting(root: Node) -> Callable[[Any, Any], bool]:
    """A test of a value against any part of `root`. It runs neither user code nor Pydantic's patterns."""
    known: dict[int, tuple[Any, Check]] = {}

    def fits(node: Any, value: Any) -> bool:
        if id(node) not in known:  # Holding the node keeps its id its own.
            known[id(node)] = node, compile_schema(node, root=root, builds=False)
        return _passes(known[id(node)][1], value)

    return fits


def _passes(check: Check, value: Any) -> bool:
    try:
        check(value)
    except InvalidValue:
        return False
    return True


def _wrong_type(names: list[str], value: Any) -> InvalidValue:
    expected = " or ".join(_NOUNS.get(name, f"an {name}") for name in names)
    return InvalidValue(f"expected {expected}, got {show(value)}")


def unknown_name(names: Iterable[str], *path: str) -> InvalidValue:
    return InvalidValue(f"unknown name; the names here are: {clip(', '.join(names), 500) or 'none'}", path)


def _refuse(value: Any) -> NoReturn:
    raise InvalidValue("no value is allowed here")


class _Compiler:
    def __init__(self, root: Node, builds: bool) -> None:
        self.root = root
        self.builds = builds
        self.fits = fitting(root) if builds and isinstance(root, dict) and Hook.LAX in root else None
        self.refs: dict[str, Check] = {}

    def compile(self, node: Any) -> Check:
        if isinstance(node, bool):
            return plain if node else _refuse
        if not isinstance(node, dict):
            raise Unsupported(f"{node!r} stands where a schema should be")
        if self.builds and Hook.DECODE in node:
            return cast(Check, node[Hook.DECODE])
        names = type_names(node)
        kinds = {kind for kind, name in JSON_TYPES.items() if name in names or not names}
        if "number" in names:
            kinds.add(int)
        rules = self.constraints(node) + self.conditions(node)
        build = node.get(Hook.BUILD) if self.builds else None
        # A reader checks the value's parts and returns them built. Only a hand-written node has several.
        readers = self.readers(node)
        may_hold_decimals = not kinds.isdisjoint((Decimal, list, dict))
        read = readers.pop() if readers else plain if may_hold_decimals and not build else None
        rules += readers
        if read and not (names or rules or build):  # A bare union or reference.
            return read

        def check(value: Any) -> Any:
            if type(value) not in kinds:
                if "integer" not in names or type(value) not in (Decimal, float) or value != int(value):
                    raise _wrong_type(names, value)
                value = int(value)
            for rule in rules:
                rule(value)
            if read is not None:
                value = read(value)
            return value if build is None else build(value)

        return check

    def constraints(self, node: Node) -> list[Check]:
        rules = []
        for keyword, argument in with_numeric_bounds(node).items():
            if keyword not in CONSTRAINTS:
                continue
            if keyword == "pattern" and not (self.builds or is_regex(argument)):
                continue  # It is Pydantic's, in a dialect that only Pydantic reads.
            if keyword == "format" and node.get(Hook.TYPED_FORMAT) == argument:
                if argument in FORMAT_OF.values():
                    rules.append(_rule(*python_format(argument)))
                continue
            if demand := phrase(keyword, argument):
                rules.append(_rule(test_for(keyword, argument), demand))
        return rules

    def conditions(self, node: Node) -> list[Check]:
        """The keywords that only hand-written schemas use."""
        if _RARE.isdisjoint(node):
            return []
        if unknown := UNCHECKABLE.intersection(node):
            raise Unsupported(f"the keyword {min(unknown)!r} cannot be checked")
        rules = [self.compile(part) for part in node.get("allOf", ())]
        if "not" in node:
            banned = self.compile(node["not"])
            rules.append(_rule(lambda value: not _passes(banned, value), "not match the schema under 'not'"))
        if "if" in node:
            test, yes, no = (self.compile(node.get(key, True)) for key in ("if", "then", "else"))
            rules.append(lambda value: yes(value) if _passes(test, value) else no(value))
        if "contains" in node:
            rules.append(self.contains(node))
        for keyword in _DEPENDENT:
            for name, needs in node.get(keyword, {}).items():
                then = {"required": needs} if isinstance(needs, list) else needs
                rules.append(self.compile({"if": {"type": "object", "required": [name]}, "then": then}))
        return rules

    def contains(self, node: Node) -> Check:
        wanted = self.compile(node["contains"])
        least, most = node.get("minContains", 1), node.get("maxContains", float("inf"))
        return _rule(
            lambda value: type(value) is not list or least <= sum(_passes(wanted, v) for v in value) <= most,
            f"have from {least} to {most} items that match the schema under 'contains'",
        )

    def readers(self, node: Node) -> list[Check]:
        readers = [self.reference(node["$ref"])] if "$ref" in node else []
        if not _OBJECT.isdisjoint(node):
            readers.append(self.object(node))
        if not _ARRAY.isdisjoint(node):
            readers.append(self.array(node))
        return readers + [self.union(node[key], key == "oneOf") for key in ("anyOf", "oneOf") if key in node]

    def reference(self, ref: str) -> Check:
        refs = self.refs
        if ref not in refs:
            refs[ref] = _refuse  # Marks it as under way, which ends a recursive schema's compilation.
            refs[ref] = self.compile(follow(self.root, ref))

        def read(value: Any) -> Any:
            if type(value) not in (dict, list):
                return refs[ref](value)
            outcomes, key = _outcomes.get(), (id(refs[ref]), id(value))
            if key not in outcomes:
                try:
                    outcomes[key] = refs[ref](value), None
                except InvalidValue as failure:
                    outcomes[key] = None, failure
            result, error = outcomes[key]
            if error is not None:
                raise InvalidValue(error.reason, error.path)
            return result

        return read

    def object(self, node: Node) -> Check:
        properties = node.get("properties", {})
        fields = {name: self.compile(child) for name, child in properties.items()}
        if not isinstance(node.get("required", []), list | bool):
            raise Unsupported(f"'required' must be a list of names, not {node['required']!r}")
        required = required_names(node)
        patterns = [
            (regex(key), self.compile(child)) for key, child in node.get("patternProperties", {}).items()
        ]
        extra = node.get("additionalProperties", True)
        read_extra = self.compile(extra)
        read_key = self.compile(node["propertyNames"]) if "propertyNames" in node else None
        # Tags go first, so that the wrong member of a union fails before its parts are read.
        tags = [name for name, child in properties.items() if is_tag(child)]

        def read_other(key: str, item: Any) -> Any:
            checks = [check for pattern, check in patterns if pattern.search(key)]
            if key in fields:
                checks.append(fields[key])
            if not checks and extra is False:
                raise unknown_name(fields)
            return [check(item) for check in checks or [read_extra]][-1]

        direct = {} if patterns else fields  # A listed name must also pass the patterns that match it.

        def read(value: Any) -> Any:
            if type(value) is not dict:
                return plain(value)
            result = {}
            try:
                for key in tags:
                    if key in value:
                        fields[key](value[key])
                for key, item in value.items():
                    check = direct.get(key)
                    item = check(item) if check else read_other(key, item)
                    result[read_key(key) if read_key else key] = item
            except InvalidValue as error:
                error.path = (key, *error.path)
                raise
            for key in required:
                if key not in value:
                    missing = ", ".join(show(name) for name in required if name not in value)
                    raise InvalidValue(f"missing required {clip(missing, 500)}")
            return result

        return read

    def array(self, node: Node) -> Check:
        first, rest = item_schemas(node)
        checks, read_rest = dict(enumerate(map(self.compile, first))), self.compile(rest)

        def read(value: Any) -> Any:
            if type(value) is not list:
                return plain(value)
            result = []
            try:
                for index, item in enumerate(value):
                    result.append(checks.get(index, read_rest)(item))
            except InvalidValue as error:
                error.path = (len(result), *error.path)
                raise
            return result

        return read

    def union(self, members: list[Any], exactly_one: bool) -> Check:
        pairs = [(member, self.compile(member)) for member in members]
        declared = list(dict.fromkeys(name for member in members for name in type_names(member)))
        # Only members that could take the value's JSON type are tried, so only they complain.
        by_type = {kind: [pair for pair in pairs if _could_take(pair[0], kind)] for kind in JSON_TYPES}
        # Pydantic coerces values and ignores unknown keys, so it could take what was meant for another
        # member. Those whose schemas fit therefore go first, and Pydantic's get what no other could take.
        fits = self.fits
        lax = [pair for pair in pairs if fits and Hook.DECODE in pair[0]]
        objects = [member.get("properties", {}) for member in members if isinstance(member, dict)]
        tags = {(name,) for properties in objects for name, child in properties.items() if is_tag(child)}

        def read(value: Any) -> Any:
            candidates = by_type[type(value)] or lax
            if len(candidates) == 1:
                return candidates[0][1](value)
            if fits:
                candidates = sorted(candidates, key=lambda pair: not fits(pair[0], value))
            results, errors = [], []
            for _, check in candidates:
                try:
                    results.append(check(value))
                except InvalidValue as error:
                    errors.append(error)
                if results and not exactly_one:
                    break
            if len(results) == 1:
                return results[0]
            if results:
                raise InvalidValue("must match exactly one of the alternatives, but matches several")
            if not errors:
                raise _wrong_type(declared, value)
            # A member whose tag differs was not meant, so its complaint is left out.
            errors = [error for error in errors if error.path not in tags] or errors
            reasons = dict.fromkeys(clip(str(error), 200) for error in errors)
            if len(reasons) == 1:
                raise errors[0]
            raise InvalidValue(f"matches none of the alternatives ({clip('; or '.join(reasons), 800)})")

        return read


def _could_take(member: Any, kind: type) -> bool:
    """By its declared types alone. Any number may turn out to be an integer, as 3.0 is."""
    names, own = type_names(member), {"integer", "number"} if kind in NUMBERS else {JSON_TYPES[kind]}
    return not names or not own.isdisjoint(names)


def _rule(test: Callable[[Any], object], demand: str) -> Check:
    def rule(value: Any) -> None:
        if not test(value):
            is_counted = isinstance(value, list | dict) and demand.startswith("have at")
            raise InvalidValue(f"must {demand}, got {len(value) if is_counted else show(value)}")

    return rule
