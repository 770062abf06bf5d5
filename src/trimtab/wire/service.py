"""What the APIs beside chat share: a request's shape, and reading a reply."""

from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from trimtab.core.model_errors import ModelError
from trimtab.core.request import HiddenHeaders
from trimtab.wire.limits import quoted

T = TypeVar("T")


class ServiceRequest(Struct, frozen=True):
    """A request, less its address and key."""

    method: Literal["GET", "POST"]
    path: str
    body: bytes = b""
    headers: tuple[tuple[str, str], ...] = ()
    unversioned: bool = False
    """True if `path` follows the base URL without its final `/v1` or `/v1beta`."""
    callers: HiddenHeaders | None = None
    """The caller's own headers, which are kept apart because they may be secret."""


def read_as(shape: type[T], body: bytes | msgspec.Raw, provider: str) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except (ValueError, RecursionError) as error:
        raise unusable(provider, quoted(str(error))) from None


def unusable(provider: str, why: str, advice: str = "Check the base URL and the model id") -> ModelError:
    return ModelError(
        f"The reply of {provider} cannot be used: {why}. {advice}.",
        kind="invalid_reply",
        delivery="completed",
        provider=provider,
    )
