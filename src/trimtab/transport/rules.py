"""What every transport checks before it sends, and how it words a failure."""

import re
from functools import lru_cache

from msgspec import Struct

from trimtab.core.hosts import is_loopback
from trimtab.core.model_errors import Delivery, ModelError
from trimtab.core.request import HEADER_NAME

MAX_REPLY_BYTES = 256 * 2**20
"""After decompression. A stream of 128k tokens is about 40 MB with its framing."""
CONNECT_SECONDS = 20
USER_AGENT = "trimtab"

# Stricter than either library's parser, so that neither can find another host in a URL than this does.
_URL = re.compile(
    r"(https?)://(?:[^/?#@\\\x00- ]*@)?(\[[0-9a-f:.]+\]|[\w.-]+)(:[0-9]{1,5})?(?:[/?][^\x00- \x7f]*)?", re.I
)


class Origin(Struct, frozen=True):
    """What a transport needs to know of where a URL leads."""

    name: str
    """Host and port: all of a URL that an error may show."""
    secure: bool
    loopback: bool


@lru_cache(maxsize=256)
def origin_of(url: str) -> Origin:
    """Check a URL, and say where it leads."""
    match = _URL.fullmatch(url) if url.isprintable() else None
    if match is None:
        raise bad_url()
    scheme, host, port = match.groups("")
    return Origin(host + port, scheme.lower() == "https", is_loopback(host))


def check_headers(headers: tuple[tuple[str, str], ...]) -> None:
    """Refuse what could end a header and start another. No value is shown, since any may be a key."""
    for name, value in headers:
        if not re.fullmatch(HEADER_NAME, name):
            raise ModelError(
                "A request header has a name that HTTP does not allow. Use letters, digits and hyphens.",
                kind="invalid_request",
            )
        if not (value.isascii() and value.isprintable()):
            raise ModelError(
                f"The value of the {name} header holds a line break, a control character or a character "
                "outside ASCII. If it is a key, copy it again.",
                kind="invalid_request",
            )


def bad_url() -> ModelError:
    """The URL cannot be used. It is not shown, as it may hold a secret."""
    return ModelError(
        "The request's URL is not a valid http:// or https:// URL. Check the provider's base URL.",
        kind="invalid_request",
    )


def timed_out(origin: Origin, seconds: float, delivery: Delivery) -> ModelError:
    """The wait for a connection or a reply ran out."""
    waited_for = "a connection to" if delivery == "not_sent" else "the reply from"
    return ModelError(
        f"Gave up after waiting {max(seconds, 0):.3g} s for {waited_for} {origin.name}. "
        "Try again, or allow a longer timeout.",
        kind="timed_out",
        delivery=delivery,
    )


def unreachable(origin: Origin, detail: str, delivery: Delivery) -> ModelError:
    """The connection could not be made, or broke."""
    if delivery == "not_sent":
        message = f"Could not connect to {origin.name}: {detail}. Check the base URL, and that it is up."
    else:
        message = f"The connection to {origin.name} broke before the reply was whole: {detail}. Try again."
    return ModelError(message, kind="unreachable", delivery=delivery)


def out_of_descriptors(origin: Origin, limit: int) -> ModelError:
    """The process has too many files open for one more connection."""
    return ModelError(
        f"There is no free connection to {origin.name}, as this process may have only {limit:,} files open. "
        f"Raise that, as with `ulimit -n {limit * 4}`, or lower the concurrency.",
        kind="unreachable",
    )


def proxy_failed(origin: Origin, status: int = 0) -> ModelError:
    """The proxy could not be used. The libraries' own words are left out, as they quote its password."""
    what = f"answered {status} when asked for" if status else "could not be used to reach"
    return ModelError(
        f"The proxy {what} {origin.name}. Check HTTPS_PROXY, http_proxy and ALL_PROXY, "
        "or add the host to NO_PROXY.",
        kind="rejected" if 400 <= status < 500 else "unreachable",
    )


def untrusted(origin: Origin, detail: str) -> ModelError:
    """The server's certificate failed its check."""
    return ModelError(
        f"The certificate of {origin.name} could not be verified: {detail}. "
        "If a private authority signed it, set SSL_CERT_FILE to that authority's PEM file.",
        kind="other",
    )


def malformed(origin: Origin, detail: str) -> ModelError:
    """What came back is not HTTP."""
    return ModelError(
        f"The reply from {origin.name} is not valid HTTP: {detail}. Check the base URL's scheme and port.",
        kind="invalid_reply",
        delivery="maybe_sent",
    )


def too_large(origin: Origin, limit: int) -> ModelError:
    """The reply passed the limit on its size."""
    return ModelError(
        f"The reply from {origin.name} is over the limit of {limit:,} bytes. "
        "If that is expected, pass a transport with a larger max_reply_bytes.",
        kind="invalid_reply",
        delivery="maybe_sent",
    )


def closed(origin: Origin) -> ModelError:
    """A stream was read after it was closed."""
    return ModelError(
        f"The stream from {origin.name} was closed before its end, so no more can be read.",
        kind="other",
        delivery="maybe_sent",
    )
