"""What signs a request, and how it is kept out of sight."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import reduce

from msgspec.structs import replace

from trimtab.core.model_errors import ModelError
from trimtab.core.request import HiddenHeaders
from trimtab.providers.registry import Provider
from trimtab.transport.protocol import HttpRequest, HttpResponse

Headers = tuple[tuple[str, str], ...]

_FRAGMENT = 12  # This much of a key is hidden wherever it shows, as an echo may be cut short or escaped.
_HIDDEN = "[key]"
_SECRET_HEADER = re.compile("auth|key|token|secret|password|cookie", re.I)


class Key:
    """The headers that sign a request, and the address that they may go to.

    They travel in this object so that no traceback can print them.
    """

    __slots__ = ("_if_refused", "_secrets", "base_url", "headers", "signer")

    def __init__(
        self,
        headers: Headers = (),
        secrets: tuple[str, ...] = (),
        if_refused: str = "",
        base_url: str = "",
        signer: Callable[[HttpRequest], Headers] | None = None,
    ) -> None:
        self._if_refused = if_refused
        self._secrets = secrets
        self.headers = headers
        self.base_url = base_url
        self.signer = signer
        """For a signature that covers the whole request: it gives all of the headers to send."""

    def __repr__(self) -> str:
        return "Key(...)"

    def at(self, base_url: str, row: Provider) -> Key:
        """This key for one address, which also guards any secrets in the row's own headers."""
        guarded = [value for name, value in row.headers if _SECRET_HEADER.search(name)]
        others = [value.strip().removeprefix("Bearer ") for value in guarded]
        return Key(self.headers, (*self._secrets, *others), self._if_refused, base_url, self.signer)

    @property
    def is_secret(self) -> bool:
        """Whether there is anything to guard. A keyless server's placeholder is not."""
        return any(self._secrets)

    @property
    def is_token(self) -> bool:
        """Whether it goes as a bearer token."""
        return any(name == "authorization" for name, _ in self.headers)

    def scrub(self, error: ModelError) -> ModelError:
        """Hide the key in an error's text, and drop its causes and frames, which may hold the key too."""
        advice = f" {self._if_refused}" if self._if_refused and error.status == 401 else ""
        error.args = (self._redact(str(error)) + advice,)
        if error.provider_code:
            error.provider_code = self._redact(error.provider_code)
        error.__cause__ = error.__context__ = None
        return error.with_traceback(None)

    def scrub_reply(self, reply: HttpResponse) -> HttpResponse:
        """The reply, with any echo of the key hidden if it is an error."""
        if reply.status < 300:
            return reply
        return replace(reply, body=self._redact(reply.body.decode(errors="replace")).encode())

    def _redact(self, text: str) -> str:
        return reduce(redact, self._secrets, text)


def redact(text: str, secret: str) -> str:
    """The text with the secret hidden, and any long piece of it too."""
    if not secret:
        return text
    if len(secret) < _FRAGMENT:
        # A key as short as "k" must not eat into ordinary words.
        return re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", _HIDDEN, text)
    fragments = {secret[i : i + _FRAGMENT] for i in range(len(secret) - _FRAGMENT + 1)}
    pieces: list[str] = []
    shown_from = 0
    for i in range(len(text)):
        if text[i : i + _FRAGMENT] in fragments:
            if i > shown_from or not pieces:
                pieces += [text[shown_from:i], _HIDDEN]
            shown_from = i + _FRAGMENT
    return "".join(pieces) + text[shown_from:]


def scrub_headers(error: ModelError, headers: HiddenHeaders | None) -> None:
    """Hide any echo of a caller's headers. A value as short as "1" could be any word, so it stays."""
    if headers:
        Key(secrets=tuple([value for value in headers.by_name.values() if len(value) > 3])).scrub(error)
