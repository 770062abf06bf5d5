"""One libcurl easy handle, reused for request after request. It never waits: its driver does."""

import os
import sys
from collections.abc import Iterator, Mapping
from functools import cache, cached_property

import pycurl

from trimtab.core.model_errors import Delivery, ModelError
from trimtab.core.process import watch_forks
from trimtab.transport import descriptors, rules
from trimtab.transport.protocol import HttpRequest, HttpResponse

_SUPPRESS_CONNECT_HEADERS = 265  # pycurl has no name for this option,
_E_TOO_LARGE = 100  # nor for this error.
_MALFORMED = (
    pycurl.E_UNSUPPORTED_PROTOCOL,
    pycurl.E_FTP_WEIRD_SERVER_REPLY,  # Despite its name, for HTTP too.
    pycurl.E_BAD_CONTENT_ENCODING,
    _E_TOO_LARGE,
)
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_NOWHERE = rules.Origin("", secure=False, loopback=False)


def trusted_roots() -> str:
    """The PEM file of authorities. A folder of them would switch off libcurl's cache of parsed ones."""
    found = os.environ.get("SSL_CERT_FILE") or next(filter(os.path.isfile, _SYSTEM_BUNDLES), None)
    if found:
        return found
    import certifi

    return certifi.where()


def tls_options(platform: str = sys.platform) -> dict[int, bytes | int | None]:
    """Trust the authorities that the user names, else the system's, for servers and proxies alike."""
    is_named = bool(os.environ.get("SSL_CERT_FILE"))
    # Windows otherwise refuses an authority that has no list of revocations, as many companies' have not.
    flags = pycurl.SSLOPT_REVOKE_BEST_EFFORT
    if platform in ("win32", "darwin") and not is_named:
        flags |= pycurl.SSLOPT_NATIVE_CA
    # On Windows a file replaces the system's store. On macOS the two add up.
    file = os.fsencode(trusted_roots()) if is_named or platform != "win32" else None
    options = {
        pycurl.SSL_OPTIONS: flags,
        pycurl.PROXY_SSL_OPTIONS: flags,
        pycurl.CAINFO: file,
        pycurl.PROXY_CAINFO: file,
    }
    if platform != "win32":  # Its TLS library refuses the option, even to unset it.
        folder = os.fsencode(os.environ.get("SSL_CERT_DIR", "")) or None
        options |= {pycurl.CAPATH: folder, pycurl.PROXY_CAPATH: folder}
    elif roots := _roots_under_wine():
        options |= dict.fromkeys((pycurl.CAINFO_BLOB, pycurl.PROXY_CAINFO_BLOB), None if is_named else roots)
    return options


@cache
def _roots_under_wine() -> bytes | None:
    """The system's store as PEM. Wine accepts any certificate unless libcurl has roots to check it by."""
    if sys.platform == "win32":
        import ctypes

        if hasattr(ctypes.windll.ntdll, "wine_get_version"):
            import ssl

            roots = [ssl.DER_cert_to_PEM_cert(root) for root, _, _ in ssl.enum_certificates("ROOT")]
            return "".join(roots).encode() + b"\n"
    return None


def setup_failed(request: HttpRequest, error: pycurl.error) -> ModelError:
    """Why libcurl could not begin a request: it needs descriptors for a handle, or its build is too old."""
    origin = rules.origin_of(request.url)
    if descriptors.are_scarce():
        return rules.out_of_descriptors(origin, descriptors.limit())
    return ModelError(
        f"The request to {origin.name} could not be set up: {error}. This is {pycurl.version}. "
        "Install a newer one, or pass transport=HttpxTransport().",
        kind="other",
    )


def header_lines(headers: tuple[tuple[str, str], ...]) -> list[str]:
    """Checked headers in libcurl's form."""
    rules.check_headers(headers)
    # To libcurl, "Name;" is an empty header and "Name:" removes one that it would add by itself.
    lines = [f"{name}: {value}" if value.strip() else f"{name};" for name, value in headers]
    return [*lines, "Expect:", "Content-Type:"]


class Headers(Mapping[str, str]):
    """Parsed on first use, since few callers read the headers of a good reply."""

    def __init__(self, lines: list[bytes]) -> None:
        self._lines = lines

    @cached_property
    def _fields(self) -> dict[str, str]:
        fields: dict[str, str] = {}
        for line in self._lines:
            name, colon, value = line.decode("latin-1").partition(":")
            if line.startswith(b"HTTP/"):
                fields.clear()  # What came before belongs to an interim reply.
            elif colon:
                name, value = name.lower(), value.strip()
                fields[name] = f"{fields[name]}, {value}" if name in fields else value
        return fields

    def __getitem__(self, name: str) -> str:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


class Owner:
    """Something that holds a libcurl handle. Once `inherited` in a fork, it must never call libcurl again."""

    def __init__(self) -> None:
        self.inherited = False
        watch_forks(self)

    def forked(self) -> None:
        import ctypes

        # It is never freed, even at exit: that would end the parent's TLS sessions and wait for its threads.
        self.inherited = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


class Transfer(Owner):
    """One request at a time on a libcurl handle: its options, what has arrived, and any failure."""

    def __init__(self) -> None:
        super().__init__()
        self.origin = _NOWHERE
        self.chunks: list[bytes] = []
        self.done = False
        self.error: ModelError | None = None
        self._lines: list[bytes] = []
        self._url: str | None = None
        self._headers: tuple[tuple[str, str], ...] | None = None
        self._sends = self._received = self._limit = 0

        self.curl = curl = pycurl.Curl()
        curl.setopt(pycurl.NOSIGNAL, True)
        curl.setopt(pycurl.PROTOCOLS, pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS)
        curl.setopt(pycurl.USERAGENT, rules.USER_AGENT)
        curl.setopt(pycurl.ACCEPT_ENCODING, "gzip")
        curl.setopt(pycurl.CONNECTTIMEOUT, rules.CONNECT_SECONDS)
        # A model may think in silence for longer than a NAT remembers the connection.
        curl.setopt(pycurl.TCP_KEEPALIVE, True)
        # PIPEWAIT stays off: on an HTTP/1.1 server it makes a burst of calls wait for the first one's reply.
        curl.setopt(_SUPPRESS_CONNECT_HEADERS, 1)
        curl.setopt(pycurl.SOCKOPTFUNCTION, descriptors.note_socket)
        curl.setopt(pycurl.PREREQFUNCTION, self._before_send)
        curl.setopt(pycurl.HEADERFUNCTION, self._lines.append)
        curl.setopt(pycurl.WRITEFUNCTION, self._on_body)

    def begin(self, request: HttpRequest, timeout: float, limit: int) -> None:
        """Set the options that differ from the last request's."""
        if request.url != self._url:
            self._aim(request.url)
        if request.headers != self._headers:
            self.curl.setopt(pycurl.HTTPHEADER, header_lines(request.headers))
            self._headers = request.headers
        if not timeout > 0:
            raise rules.timed_out(self.origin, timeout, "not_sent")
        if request.method == "POST":
            self.curl.setopt(pycurl.POSTFIELDS, request.body)  # Not copied.
            # libcurl sends one buffer and then waits for the socket again, so a large body gets a larger one.
            self.curl.setopt(pycurl.UPLOAD_BUFFERSIZE, 2**19 if len(request.body) > 2**16 else 2**16)
        else:
            self.curl.setopt(pycurl.HTTPGET, True)
        self._sends = self._received = 0
        self._limit = limit
        self.done = False

    def _aim(self, url: str) -> None:
        self.origin = origin = rules.origin_of(url)
        curl = self.curl
        curl.setopt(pycurl.URL, url.encode())
        # An empty proxy is none at all; with None, libcurl reads the environment.
        curl.setopt(pycurl.PROXY, "" if origin.loopback else None)
        if origin.secure or not origin.loopback:
            for option, value in tls_options().items():
                curl.setopt(option, value)
        self._url = url

    def clear(self) -> None:
        """Let go of both bodies, which an idle handle or a kept error would otherwise hold."""
        self.curl.setopt(pycurl.POSTFIELDS, b"")
        self.chunks.clear()
        self._lines.clear()

    def _before_send(self, *addresses: object) -> int:
        # When a reused connection dies with no reply, libcurl sends the request again by itself.
        # The first may have been acted on, so that choice belongs to the caller.
        self._sends += 1
        return int(pycurl.PREREQFUNC_OK if self._sends == 1 else pycurl.PREREQFUNC_ABORT)

    def _on_body(self, chunk: bytes) -> int | None:
        self._received += len(chunk)
        if self._received > self._limit:
            return 0  # Aborts the transfer.
        self.chunks.append(chunk)
        return None

    @property
    def status(self) -> int:
        """The latest HTTP status, or 0 before any."""
        status: int = self.curl.getinfo(pycurl.RESPONSE_CODE)
        return status

    def headers(self) -> Headers:
        """A copy of the reply's headers, which outlasts this handle's next use."""
        return Headers(self._lines.copy())

    def has_reply(self, streaming: bool) -> bool:
        """Whether the whole reply is here, or for a stream its headers. A failure before that is raised."""
        if streaming and (self.chunks or (self._lines and self._lines[-1].isspace() and self.status >= 200)):
            return True
        if self.error:
            raise self.error
        return self.done

    def take(self) -> bytes:
        """What has arrived. A failure is raised only after the bytes that came before it were taken."""
        if self.error and not self.chunks:
            raise self.error
        data = b"".join(self.chunks)
        self.chunks.clear()
        return data

    def response(self) -> HttpResponse:
        """The whole reply, once it is here."""
        return HttpResponse(self.status, self.headers(), b"".join(self.chunks))

    @property
    def delivery(self) -> Delivery:
        """Whether the server may have seen the request."""
        return "maybe_sent" if self._sends else "not_sent"

    def timed_out(self, seconds: float) -> ModelError:
        """The error for a wait that ran out."""
        return rules.timed_out(self.origin, seconds, self.delivery)

    def fail(self, code: int, detail: str) -> None:
        """Keep libcurl's failure as a `ModelError`, for the reader to raise."""
        detail = "".join(filter(str.isprintable, detail))  # It may quote the server.
        self.error = self._explain(code, detail.rstrip(". ") or f"libcurl error {code}")

    def _explain(self, code: int, detail: str) -> ModelError:
        origin = self.origin
        if self._received > self._limit:
            return rules.too_large(origin, self._limit)
        if self._sends:
            if code in _MALFORMED:
                return rules.malformed(origin, detail)
            if self._sends > 1 or self._blames_proxy(detail):
                detail = "it was closed"
            return rules.unreachable(origin, detail, "maybe_sent")
        if code == pycurl.E_URL_MALFORMAT:
            return rules.bad_url()
        if descriptors.are_scarce():  # libcurl would blame the name, the server or the file of authorities.
            return rules.out_of_descriptors(origin, descriptors.limit())
        if code == pycurl.E_OPERATION_TIMEDOUT:
            return self.timed_out(rules.CONNECT_SECONDS)
        if code == pycurl.E_SSL_CACERT_BADFILE:
            return rules.untrusted(origin, f"no certificates could be read from {trusted_roots()}")
        if code == pycurl.E_PEER_FAILED_VERIFICATION:
            return rules.untrusted(origin, detail)
        tunnel = self.curl.getinfo(pycurl.HTTP_CONNECTCODE)
        if tunnel != 200 and self._blames_proxy(detail):
            return rules.proxy_failed(origin, tunnel)
        return rules.unreachable(origin, detail, "not_sent")

    def _blames_proxy(self, detail: str) -> bool:
        # A proxy URL that does not parse is never "used", and is the one quoted in full.
        return not self.origin.loopback and bool(self.curl.getinfo(pycurl.USED_PROXY) or "proxy" in detail)
