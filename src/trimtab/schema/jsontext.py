"""Reading a model's JSON exactly and within bounds, and saying what is wrong with it."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

from trimtab.core.errors import ToolError, TrimtabError
from trimtab.core.text import well_formed

MAX_DEPTH = 100
_MAX_LENGTH = 16 * 1024 * 1024
_MAX_DIGITS = 400
TOO_DEEP = f"the JSON is nested too deeply; the limit is {MAX_DEPTH} levels"

JSON_TYPES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    Decimal: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class InvalidValue(TrimtabError, ValueError):
    """A value does not fit its type or schema. The message is short and meant for the model that wrote it."""

    code = "invalid_value"

    def __init__(self, reason: str, path: tuple[str | int, ...] = ()) -> None:
        super().__init__(reason)
        self.reason = reason
        self.path = path

    def __str__(self) -> str:
        where = "".join(
            f".{step}"
            if isinstance(step, str) and step.isidentifier() and len(step) < 80
            else f"[{show(step)}]"
            for step in self.path
        )
        return f"{where.removeprefix('.')}: {self.reason}" if where else self.reason


def complaining(run: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wraps user code. The errors that Pydantic takes for complaints are for the model; others are bugs."""

    def wrapped(value: Any) -> Any:
        try:
            return run(value)
        except InvalidValue:
            raise
        except (ValueError, AssertionError, ToolError) as error:
            raise InvalidValue(clip(str(error), 500) or "the value was not accepted") from error

    return wrapped


def clip(text: str, limit: int) -> str:
    return well_formed(text if len(text) <= limit else text[:limit] + "...")


def show(value: Any) -> str:
    """A value as a message may quote it: short, on one line, with control characters escaped."""
    if isinstance(value, str):
        return dump(clip(value, 60))
    if isinstance(value, dict | list):
        return f"an {JSON_TYPES[type(value)]}"
    return clip(dump(value), 60)


def read_number(text: str) -> Decimal:
    """Keep every digit, so that only a `float` field rounds. The bounds keep arithmetic on it cheap."""
    if len(text) < 100 and "." in text and "e" not in text and "E" not in text:
        return Decimal(text)  # Only an exponent or a great length can put a number out of range.
    try:
        number, rounded = Decimal(text), float(text)
        fits = math.isfinite(rounded) and bool(rounded) == bool(number)
    except ArithmeticError:
        fits = False
    if not fits or len(text) > _MAX_DIGITS or abs(number.adjusted()) >= _MAX_DIGITS:
        raise InvalidValue(f"the number {clip(text, 30)} is out of range")
    # `15e0` must not be written back as the integer 15.
    return Decimal(f"{number}.0") if str(number).lstrip("-").isdigit() else number


_decoder = msgspec.json.Decoder(float_hook=read_number)
_encoder = msgspec.json.Encoder(decimal_format="number")


def parse(text: str | bytes) -> Any:
    """JSON values, with a `Decimal` for each number that has a fraction or an exponent."""
    if len(text) > _MAX_LENGTH:
        raise InvalidValue(f"the JSON is too long; the limit is {_MAX_LENGTH} characters")
    try:
        value = _decoder.decode(text)
    except RecursionError:
        raise InvalidValue(TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidValue(f"not valid JSON ({error})") from None
    if isinstance(text, bytes) or text.count("[") + text.count("{") > MAX_DEPTH:
        _require_shallow(value)
    return value


def dump(value: Any) -> str:
    """The inverse of `parse`."""
    return _encoder.encode(value).decode()


def _require_shallow(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (level := [each for each in level if type(each) is dict or type(each) is list]):
            return
        level = [item for each in level for item in (each.values() if type(each) is dict else each)]
    raise InvalidValue(TOO_DEEP)


def plain(value: Any) -> Any:
    """A parsed value as any JSON library would give it: with floats."""
    kind = type(value)
    if kind is Decimal:
        return float(value)
    if kind is list:
        return [plain(item) for item in value]
    if kind is dict:
        return {key: plain(item) for key, item in value.items()}
    return value


def exact(number: Any) -> Any:
    """A float as the decimal that its author wrote, so that 0.1 in a schema equals 0.1 in a reply."""
    return Decimal(repr(number)) if type(number) is float else number


def identity(value: Any) -> Any:
    """Equal for values that JSON calls equal: 1 and 1.0, but not 1 and true."""
    kind = type(value)
    if kind is bool:
        return bool, value
    if kind is list:
        return tuple(map(identity, value))
    if kind is dict:
        return frozenset((key, identity(item)) for key, item in value.items())
    return exact(value)


class PartialJson:
    """The value of a text that is still arriving. Nothing is validated; the final decoding does that.

    A string shows as it grows, and a number once it is whole, since 12 is no part of 125. At text that cannot
    be JSON, the value stays as it was.
    """

    def __init__(self) -> None:
        self.value: Any = None
        self._text = ""

    def feed(self, text: str) -> bool:
        """Take the next piece, and say whether there was one. All is read again, so space the calls out."""
        import jiter

        self._text += text
        whole = re.sub(r"\A\s*```.*", "", self._text, count=1)
        if whole.rstrip("0123456789.eE+-")[-1:] in " \t\r\n:,[":  # It may end in an unfinished number.
            whole = whole.rstrip("0123456789")
        with suppress(ValueError):
            self.value = jiter.from_json(whole.encode(), partial_mode="trailing-strings", allow_inf_nan=False)
        return bool(text)
