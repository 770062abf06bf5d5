"""Text that is safe to encode."""

from typing import Any


def well_formed(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot encode and providers refuse, with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def well_formed_json(value: Any) -> Any:
    """The same for every string and key in a JSON value."""
    if isinstance(value, dict):
        return {well_formed_json(key): well_formed_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [well_formed_json(item) for item in value]
    return well_formed(value) if isinstance(value, str) else value
