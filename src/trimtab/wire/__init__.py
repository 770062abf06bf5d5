"""The four wire dialects: requests to bytes, and bytes to responses. No I/O."""

from functools import cache
from importlib import import_module

from trimtab.core.messages import Dialect
from trimtab.core.quirks import Quirks
from trimtab.core.request import Deadlines, Request
from trimtab.wire.encoding import Codec

__all__ = ["Codec", "codec", "default_deadlines"]


def codec(dialect: Dialect, request: Request, quirks: Quirks, *, provider: str, stream: bool) -> Codec:
    """Everything about a request but its messages."""
    return _codec(dialect)(request, quirks, provider, stream)


def default_deadlines(dialect: Dialect, request: Request) -> Deadlines:
    """The limits of a call whose caller set none. A long call gets the time to reach its output cap."""
    seconds = _codec(dialect).long_call_seconds(request)
    return Deadlines() if seconds is None else Deadlines(seconds)


@cache
def _codec(dialect: Dialect) -> type[Codec]:
    """Only the codec in use is loaded."""
    codec: type[Codec] = getattr(import_module(f"trimtab.wire.{dialect}"), f"{dialect.title()}Codec")
    return codec
