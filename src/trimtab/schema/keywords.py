"""The JSON Schema keywords that constrain a value without describing its parts: a test and a phrase for each.

The phrase serves twice: in the error for a value that fails, and in the description that stands in for a
keyword which a provider does not take.
"""

import operator
import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

import msgspec

from trimtab.schema.jsontext import JSON_TYPES, clip, dump, exact, identity
from trimtab.schema.tree import Node, Unsupported

Test = Callable[[Any], object]
NUMBERS = (int, float, Decimal)
DECIMAL_TEXT: Node = {"type": "string", "pattern": r"^-?[0-9]+(\.[0-9]+)?$"}

# keyword: (the values it applies to, how the value or its length compares with the bound, the phrase)
_BOUNDS: dict[str, tuple[tuple[type, ...], Callable[[Any, Any], bool], str]] = {
    "minimum": (NUMBERS, operator.ge, "be at least {}"),
    "maximum": (NUMBERS, operator.le, "be at most {}"),
    "exclusiveMinimum": (NUMBERS, operator.gt, "be greater than {}"),
    "exclusiveMaximum": (NUMBERS, operator.lt, "be less than {}"),
    "multipleOf": (NUMBERS, lambda value, step: _is_multiple(value, step), "be a multiple of {}"),
    "minLength": ((str,), operator.ge, "have at least {} character(s)"),
    "maxLength": ((str,), operator.le, "have at most {} character(s)"),
    "minItems": ((list,), operator.ge, "have at least {} item(s)"),
    "maxItems": ((list,), operator.le, "have at most {} item(s)"),
    "minProperties": ((dict,), operator.ge, "have at least {} key(s)"),
    "maxProperties": ((dict,), operator.le, "have at most {} key(s)"),
}
CONSTRAINTS = frozenset({*_BOUNDS, "pattern", "format", "uniqueItems", "enum", "const"})


def phrase(keyword: str, argument: Any) -> str | None:
    """What follows "must", or None if this asks for nothing that we check."""
    if keyword in _BOUNDS:
        return _BOUNDS[keyword][2].format(argument)
    if keyword == "pattern":
        return f"match {argument}"
    if keyword == "format" and argument in FORMATS:
        return f"be {FORMATS[argument][0]}"
    if keyword == "uniqueItems" and argument:
        return "have no repeated items"
    if keyword == "enum":
        return f"be one of {clip(dump(argument), 500)}"
    if keyword == "const":
        return f"be {clip(dump(argument), 500)}"
    return None


def test_for(keyword: str, argument: Any) -> Test:
    """A value of a type that the keyword does not speak of passes, as JSON Schema has it."""
    if keyword in _BOUNDS:
        kinds, holds, _ = _BOUNDS[keyword]
        if type(argument) not in NUMBERS or (keyword == "multipleOf" and argument <= 0):
            raise Unsupported(f"{keyword!r} cannot be {argument!r}")
        bound = exact(argument)
        measure: Callable[[Any], Any] = exact if kinds is NUMBERS else len
        return lambda value: type(value) not in kinds or holds(measure(value), bound)
    if keyword == "uniqueItems":
        return lambda value: type(value) is not list or len(set(map(identity, value))) == len(value)
    if keyword in ("enum", "const"):
        options = argument if keyword == "enum" else [argument]
        if not isinstance(options, list):
            raise Unsupported(f"'enum' must be a list, not {argument!r}")
        allowed = frozenset(map(identity, options))
        return lambda value: identity(value) in allowed
    matches = regex(argument).search if keyword == "pattern" else _format_test(argument)
    return lambda value: type(value) is not str or matches(value)


def _is_multiple(value: int | Decimal, step: int | Decimal) -> bool:
    (a, b), (c, d) = value.as_integer_ratio(), step.as_integer_ratio()
    return (a * d) % (b * c) == 0


def applies_to(keyword: str, json_type: str | None) -> bool:
    """Whether a keyword constrains values of this type. None stands for any type."""
    if keyword not in CONSTRAINTS or json_type is None or keyword in ("enum", "const"):
        return keyword in CONSTRAINTS
    kinds = _BOUNDS[keyword][0] if keyword in _BOUNDS else (list,) if keyword == "uniqueItems" else (str,)
    return json_type in (JSON_TYPES[kind] for kind in kinds)


_DATE = r"\d{4}-\d\d-\d\d"
_TIME = r"([01]\d|2[0-3]):([0-5]\d):([0-5]\d|60)(?:\.\d+)?(?:[Zz]|([+-])([01]\d|2[0-3]):([0-5]\d))"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_LABEL = r"[A-Za-z\d](?:[A-Za-z\d-]{0,61}[A-Za-z\d])?"
_HOST = rf"(?=.{{1,253}}\Z){_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_URI_TEXT = r"(?:[\w.~!$&'()*+,;=:@/?-]|%[\da-fA-F]{2})*+"

# The formats that are checked. format: (what a value must be, its grammar)
FORMATS = {
    "date-time": ("a date and time such as 2025-01-31T09:30:00Z", f"{_DATE}[Tt]{_TIME}"),
    "date": ("a date such as 2025-01-31", _DATE),
    "time": ("a time such as 09:30:00Z", _TIME),
    "duration": (
        "an ISO 8601 duration in whole units with none skipped, such as P1DT2H0M30S",
        rf"P(?:(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{_HOURS})?|{_HOURS}|\d+W)",
    ),
    "uuid": ("a UUID", r"(?i:[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12})"),
    "email": (
        "an email address",
        rf'(?:{_ATOM}(?:\.{_ATOM})*|"(?:[ !#-\[\]-~]|\\[ -~])*")@(?:{_HOST}|\[(?:IPv6:)?([\da-fA-F:.]+)\])',
    ),
    "hostname": ("a host name", _HOST),
    "uri": (
        "an absolute URI, with spaces and other scripts percent-encoded",
        rf"[A-Za-z][A-Za-z\d+.-]*:(?://(?:[^/?#@\[\]\s]*@)?\[([\da-fA-F:.]+)\])?{_URI_TEXT}(?:#{_URI_TEXT})?",
    ),
    "ipv4": ("an IPv4 address", r"([\d.]+)"),
    "ipv6": ("an IPv6 address", r"([\da-fA-F.]*:[\da-fA-F:.]*)"),
}
FORMAT_OF: dict[type, str] = {
    datetime: "date-time",
    date: "date",
    time: "time",
    timedelta: "duration",
    UUID: "uuid",
}
# A Python time may have no offset, and a timedelta has no months.
_PYTHON_PHRASES = {
    "time": "a time such as 09:30:00",
    "duration": "an ISO 8601 duration in days or less, such as P1DT30M",
}


def _format_test(name: str) -> Callable[[str], bool]:
    """Whether a string has one of `FORMATS`."""
    grammar = re.compile(FORMATS[name][1], re.ASCII)

    def test(text: str) -> bool:
        if not (found := grammar.fullmatch(text)):
            return False
        if name.startswith("date") and not _reads(date.fromisoformat, text[:10]):
            return False
        if name.endswith("time"):
            return found[3] != "60" or _ends_a_utc_day(found)
        if found.lastindex:  # The group is an IP address.
            import ipaddress

            return _reads(ipaddress.ip_address, found[1])
        return True

    return test


def _ends_a_utc_day(found: re.Match[str]) -> bool:
    """Only that minute can have a leap second."""
    hour, minute, _, sign, hours, minutes = found.groups("0")
    offset = (int(hours) * 60 + int(minutes)) * (-1 if sign == "-" else 1)
    return (int(hour) * 60 + int(minute) - offset) % 1440 == 1439


def python_format(name: str) -> tuple[Callable[[Any], bool], str]:
    """The test and the demand for a format that stands for one of `FORMAT_OF`'s types."""
    read = partial(msgspec.convert, type=next(kind for kind, known in FORMAT_OF.items() if known == name))
    return lambda text: _reads(read, text), f"be {_PYTHON_PHRASES.get(name, FORMATS[name][0])}"


def _reads(read: Callable[[str], object], text: str) -> bool:
    try:
        read(text)
    except (ValueError, msgspec.ValidationError):
        return False
    return True


# What each class escape stands for between brackets.
_CLASSES = {
    r"\d": "0-9",
    r"\D": r"\x00-/:-\U0010ffff",
    r"\w": "0-9A-Z_a-z",
    r"\W": r"\x00-/:-@\[-\^`{-\U0010ffff",
    r"\s": r"\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff",
    r"\S": r"\x00-\x08\x0e-\x1f!-\x9f\xa1-\u167f\u1681-\u1fff\u200b-\u2027\u202a-\u202e\u2030-\u205e"
    r"\u2060-\u2fff\u3001-\ufefe\uff00-\U0010ffff",
}
_OUTSIDE = {
    **{escape: f"[{members}]" for escape, members in _CLASSES.items()},
    r"\b": r"(?a:\b)",
    r"\B": r"(?!(?a:\b))",
    "(?<": "(?P<",
    "[]": "(?!)",
    "[^]": "(?s:.)",
}
_ESCAPE = r"\\u\{[0-9a-fA-F]+\}|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\c[A-Za-z]|\\k<\w+>|\\."
# A `]` that comes first is a member only where a later one closes the class, as in `[^]]`.
_BRACKETS = r"\[\^?(?:\](?=[^\[\]]*(?<!\\)\]))?(?:\\.|[^\]\\])*\]"


def regex(pattern: str) -> re.Pattern[str]:
    r"""A pattern of JSON Schema's, which are ECMAScript's, respelled for Python. Raises `Unsupported`.

    Left as it is, `\d` and `\w` would take any script, `.` a carriage return, and `$` a final newline.
    """
    flags = found[1] if (found := re.match(r"\(\?([a-z]+)\)", pattern)) else ""
    spelling = _OUTSIDE | {
        "$": "$" if "m" in flags else r"\Z",
        ".": "." if "s" in flags else r"[^\n\r\u2028\u2029]",
    }

    def respell(token: re.Match[str]) -> str:
        text = token[0]
        return spelling.get(text) or (_brackets(text) if text[0] == "[" else _escape(text))

    try:
        return re.compile(re.sub(rf"{_ESCAPE}|{_BRACKETS}|[$.]|\(\?<(?![=!])", respell, pattern))
    except (re.error, OverflowError, ValueError) as error:
        raise Unsupported(f"Python cannot check the pattern {pattern!r} ({error})") from None


def is_regex(pattern: str) -> bool:
    try:
        return bool(regex(pattern))
    except Unsupported:
        return False


def _brackets(text: str) -> str:
    def respell(token: re.Match[str]) -> str:
        before, escape, after = token.groups()
        if escape:  # A hyphen beside a class escape is a hyphen, not a range.
            return r"\-" * len(before) + _CLASSES[escape] + r"\-" * len(after)
        return _escape(token[0]) if token[0][0] == "\\" else re.escape(token[0])

    return "[" + re.sub(rf"(-?)(\\[dDwWsS])(-?)|{_ESCAPE}|[\[&|~]", respell, text[1:])


def _escape(text: str) -> str:
    if len(text) == 2:
        return text
    if text[1] == "k":
        return f"(?P={text[3:-1]})"
    if text[1] == "c":
        code = ord(text[2]) % 32
    elif text[2] == "{":
        code = int(text[3:-1], 16)
    else:  # A surrogate pair, which is one character.
        code = ord(bytes.fromhex(text.replace(r"\u", "")).decode("utf-16-be"))
    return rf"\U{code:08x}"
