"""Who may use the inspector: a browser on this machine that has shown the start-up token.

The token buys a cookie. Browsers send a host's cookies to all of its ports, so the cookie is confined to
a random path, under which every page lives. Another local server cannot name that path and so is never
sent the cookie; someone who sees a page's address has the path, but no cookie.
"""

import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_COOKIE = "trimtab"
# The name is what defeats DNS rebinding. Any port will do, so that an SSH tunnel can choose its own.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost)(:[0-9]{1,5})?")
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",  # Under no-referrer, a form's Origin would be "null".
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}


class Gate:
    """Wraps the whole application, so that errors and static files get the same checks and headers."""

    def __init__(self, app: ASGIApp, base: str) -> None:
        self.token = secrets.token_urlsafe(32)
        self.base = base
        self._app = app
        self._session = secrets.token_urlsafe(32)
        self._single_use: str | None = None

    def single_use_token(self) -> str:
        """For a browser's command line, which other users of the machine can read."""
        self._single_use = secrets.token_urlsafe(32)
        return self._single_use

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._intercept(Request(scope)) or self._app)(scope, receive, guarded)

    def _intercept(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not _LOOPBACK.fullmatch(host):
            return _refusal("The inspector answers only at 127.0.0.1 or localhost.")
        if origin != f"http://{host}" and (origin is not None or request.method not in ("GET", "HEAD")):
            return _refusal("The inspector takes requests only from its own pages.")
        if request.scope["path"] == "/" and self._accepts(request.query_params.get("token", "")):
            response = RedirectResponse(self.base + "/", 303)
            response.set_cookie(_COOKIE, self._session, path=self.base + "/", httponly=True, samesite="lax")
            return response
        if not _same(request.cookies.get(_COOKIE, ""), self._session):
            return _refusal("Open the address that `trimtab ui` printed. Its token changes at each start.")
        return None

    def _accepts(self, token: str) -> bool:
        if self._single_use is not None and _same(token, self._single_use):
            self._single_use = None
            return True
        return _same(token, self.token)


def _same(given: str, secret: str) -> bool:
    return given.isascii() and secrets.compare_digest(given, secret)


def _refusal(why: str) -> Response:
    return PlainTextResponse(why, 403)
