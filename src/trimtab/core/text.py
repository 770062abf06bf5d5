"""Text that is safe to encode, and to show."""

from typing import Any

BLANK = (
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U0001d159\U000e0100-\U000e01ef]"
)
"""A pattern for the characters that Python calls printable, but that take no room or look blank."""


def well_formed(text: str) -> str:
    """A plain `str` with U+FFFD for each lone surrogate, which UTF-8 cannot encode and providers refuse."""
    if type(text) is not str:
        text = str.__str__(text)  # The JSON encoder takes no subclass.
    try:
        if not text.isascii():
            text.encode("utf-16")  # The quickest way to find a surrogate.
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def well_formed_json(value: Any) -> Any:
    """The same for every string and key in a JSON value."""
    if isinstance(value, dict):
        return {well_formed_json(key): well_formed_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [well_formed_json(item) for item in value]
    return well_formed(value) if isinstance(value, str) else value
