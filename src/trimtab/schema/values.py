"""An answer from JSON to its type, and a tool's result to JSON."""

import math
import os
from collections import deque
from collections.abc import Mapping, MappingView
from typing import Any

import msgspec

from trimtab.core.errors import ToolDerivationError
from trimtab.core.request import JsonSchema
from trimtab.core.text import well_formed, well_formed_json
from trimtab.schema.handwritten import handwritten
from trimtab.schema.jsontext import InvalidValue, dump, parse
from trimtab.schema.mending import Reader
from trimtab.schema.tree import Unsupported, follow, published, without

__all__ = ["InvalidValue", "TypeCodec", "encode_result"]
_INFINITIES = {math.inf: "Infinity", -math.inf: "-Infinity"}


class TypeCodec:
    """A type's schema and decoder. A dict in place of a type is a JSON Schema, for plain JSON values."""

    def __init__(self, annotation: Any) -> None:
        self.schema: JsonSchema
        if isinstance(annotation, dict):
            self.schema, self._reader = handwritten(annotation, is_answer=True)
            return
        # A call with a hand-written schema, or with none, should not pay for loading these.
        from trimtab.schema.scopes import Scope, resolve
        from trimtab.schema.shapes import Shaper, type_name

        try:
            node = Shaper(is_answer=True).root(resolve(annotation, Scope()))
            self.schema, self._reader = published(node, named=True), Reader(node)
            if "$ref" in node:  # Providers need to see an object at the root.
                self.schema = follow(self.schema, node["$ref"]) | without(self.schema, "$ref")
        except Unsupported as error:
            raise ToolDerivationError(
                f"Cannot derive a schema from {type_name(annotation)}: {error}. "
                "Change the type, or pass a JSON Schema as a dict in its place."
            ) from error

    def decode(self, json_text: str | bytes) -> Any:
        """Raises `InvalidValue`."""
        return self._reader.read(parse(json_text))[0]

    def accept(self, json_text: str) -> tuple[Any, str]:
        """The value, and its text to store: `json_text` itself unless a slip in it was forgiven."""
        parsed = parse(json_text)
        value, accepted = self._reader.read(parsed)
        return value, json_text if accepted is parsed else dump(accepted)


def encode_result(value: Any) -> str:
    """What a model reads of a tool's return value: a string as it is, and anything else as JSON."""
    if isinstance(value, str):
        return well_formed(str.__str__(value))
    try:
        try:
            text = _encoder.encode(value).decode()
        except UnicodeEncodeError:  # Lone surrogates, as in file names that are not UTF-8.
            value = well_formed_json(msgspec.to_builtins(value, enc_hook=_simplify))
            text = _encoder.encode(value).decode()
        # The encoder writes an infinity as null, which would read as a missing value.
        return _with_infinities(value, text) if "null" in text else text
    except InvalidValue:
        raise
    except RecursionError:
        raise InvalidValue("the result contains itself, or is nested too deeply to be JSON") from None
    except Exception as error:
        raise InvalidValue(
            f"the result, of type {type(value).__name__}, cannot be written as JSON ({type(error).__name__})"
        ) from error


def _with_infinities(value: Any, text: str) -> str:
    def spelled(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: spelled(item) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return [spelled(item) for item in part]
        return _INFINITIES.get(part, part) if isinstance(part, float) else part

    try:
        parts = msgspec.to_builtins(value, enc_hook=_simplify)
    except InvalidValue:  # It holds JSON that is already written, as a msgspec.Raw.
        return text
    return _encoder.encode(spelled(parts)).decode() if "inf" in repr(parts) else text  # Spares most the walk.


def _simplify(value: Any) -> Any:
    if isinstance(value, type):
        raise InvalidValue(f"the class {value.__name__} cannot be written as JSON; return an instance")
    if hasattr(value, "__pydantic_serializer__"):
        return value.__pydantic_serializer__.to_python(value, mode="json", by_alias=True)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, deque | range | MappingView):
        return list(value)  # type: ignore[arg-type]
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars.
        return value.tolist()
    for scalar in (str, int, float):
        if isinstance(value, scalar):
            return str.__str__(value) if isinstance(value, str) else scalar(value)
    raise InvalidValue(
        f"a value of type {type(value).__name__} cannot be written as JSON; "
        "return a string, JSON values, a dataclass or a model"
    )


_encoder = msgspec.json.Encoder(enc_hook=_simplify)
