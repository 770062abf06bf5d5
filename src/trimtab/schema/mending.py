"""Forgives a model the two slips that can mean only one thing.

One is a choice in other capitals, which Claude writes even under an enforced schema. The other is null for
an optional property that cannot be null. A value is mended only after it has failed, and is checked again.
"""

from typing import Any

from trimtab.schema.jsontext import InvalidValue, identity
from trimtab.schema.keywords import regex
from trimtab.schema.tree import Node, Unsupported, choices, follow, item_schemas, required_names
from trimtab.schema.validator import compile_schema, fitting

_Mended = dict[tuple[int, int], tuple[Any, Any]]


class Reader:
    """Checks and builds the values of one schema. Raises `Unsupported` for one that cannot be checked."""

    def __init__(self, schema: Node, *, null_is_absent: bool = True) -> None:
        self._schema = schema
        self._null_is_absent = null_is_absent
        self._check = compile_schema(schema)
        self._fits = fitting(schema)

    def read(self, value: Any) -> tuple[Any, Any]:
        """What a parsed value stands for, and the value as it was accepted. Raises `InvalidValue`."""
        try:
            return self._check(value), value
        except InvalidValue:
            try:
                mended = self._mend(self._schema, value, {})
            except (RecursionError, Unsupported):
                mended = value
            if mended == value:
                raise
        return self._check(mended), mended

    def _mend(self, node: Any, value: Any, done: _Mended) -> Any:
        if not isinstance(node, dict) or not isinstance(value, str | list | dict):
            return value
        if "$ref" in node:
            # Remembered, or a recursive union would take time exponential in the value's depth.
            target = follow(self._schema, node["$ref"])
            key = (id(target), id(value))
            if key not in done:
                done[key] = value, self._mend(target, value, done)  # Holding the value keeps its id its own.
            value = done[key][1]
        if isinstance(value, str):
            value = _choice(choices(node), value)
        elif isinstance(value, list):
            first, rest = item_schemas(node)
            items = [self._mend(first[n] if n < len(first) else rest, v, done) for n, v in enumerate(value)]
            value = value if items == value else items
        else:
            value = self._object(node, value, done)
        for part in node.get("allOf", ()):
            value = self._mend(part, value, done)
        if "if" in node:
            value = self._mend(node.get("then" if self._fits(node["if"], value) else "else"), value, done)
        for keyword in ("anyOf", "oneOf"):
            value = self._union(node.get(keyword, []), value, done)
        return value

    def _object(self, node: Node, value: dict[str, Any], done: _Mended) -> dict[str, Any]:
        properties, required = node.get("properties", {}), required_names(node)
        mended = {}
        for key, item in value.items():
            if key in properties:
                child = properties[key]
                if item is None and self._null_is_absent and key not in required:
                    if not self._fits(child, None):
                        continue
            else:
                patterns = node.get("patternProperties", {})
                matching = (patterns[each] for each in patterns if regex(each).search(key))
                child = next(matching, node.get("additionalProperties"))
            name = self._mend(node.get("propertyNames"), key, done)
            mended[key if name in value or name in mended else name] = self._mend(child, item, done)
        return value if mended == value else mended

    def _union(self, members: list[Any], value: Any, done: _Mended) -> Any:
        """The value changes only if no member takes it as it is, and the members agree on the change."""
        if any(self._fits(member, value) for member in members):
            return value
        tried = [(member, self._mend(member, value, done)) for member in members]
        changed = [(member, each) for member, each in tried if each != value]
        # Where none fits even so, the change still lets the error name the fault that remains.
        meant = [each for member, each in changed if self._fits(member, each)] or [v for _, v in changed]
        return meant[0] if len(set(map(identity, meant))) == 1 else value


def _choice(options: Any, text: str) -> str:
    """The one option that differs from `text` in its capitals alone, or else `text`."""
    alike = {each for each in options if isinstance(each, str) and each.lower() == text.lower()}
    return alike.pop() if len(alike) == 1 else text
