"""The checks on `headers=`. A value may be a secret, so no error and no traceback shows one."""

import re
from collections.abc import Mapping

from trimtab.core.errors import ConfigurationError
from trimtab.core.request import HEADER_NAME, HiddenHeaders

_LONGEST_NAME = 256
_LONGEST_VALUE = 16_384
_KEYS = (
    "authorization api-key x-api-key x-goog-api-key x-amz-date x-amz-security-token chatgpt-account-id"
).split()
_FRAMING = (
    "accept accept-encoding connection content-encoding content-length content-type expect host keep-alive "
    "proxy-authorization te trailer transfer-encoding upgrade"
).split()


def checked_headers(given: object) -> HiddenHeaders | None:
    """A copy that is safe to send and to hold. None if there are no headers."""
    if given is None or type(given) is HiddenHeaders:
        return given
    found = _copied(given)
    del given
    if isinstance(found, str):
        raise ConfigurationError(found)
    return found if found.by_name else None


def _copied(given: object) -> HiddenHeaders | str:
    """The copy, or what is wrong. Nothing is raised from here, where the values are."""
    if not isinstance(given, Mapping):
        return f"headers must be a dict of names and values, not a {type(given).__name__}."
    headers: dict[str, str] = {}
    for position, (written, value) in enumerate(given.items(), 1):
        if (
            not isinstance(written, str)
            or len(written) > _LONGEST_NAME
            or not re.fullmatch(HEADER_NAME, written)
        ):
            return f"Name {position} in headers is not valid. Use letters, digits and -, with no colon."
        name = written.lower()
        if name in _KEYS:
            return f"headers cannot set {name!r}, which holds the key. Pass Client(api_keys=...)."
        if name in _FRAMING:
            return f"headers cannot set {name!r}, which belongs to the connection. Leave it out."
        if name in headers:
            return f"headers has {name!r} twice. Join its values with a comma."
        is_text = isinstance(value, str) and value.isascii() and value.isprintable()
        if not is_text or not 0 < len(value.strip()) <= _LONGEST_VALUE:
            return (
                f"The header {name!r} must be a str of 1 to {_LONGEST_VALUE:,} printable ASCII characters, "
                "with no line break. Strip or encode it."
            )
        headers[name] = str.strip(value)
    return HiddenHeaders(headers)
