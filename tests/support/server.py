"""A threaded HTTP/1.1 mock on loopback.

    with MockServer(lambda request: b"{}") as server:
        ...  # call server.url, then look at server.requests

A handler returns a body, or `(status, headers, body)`. A body that is not `bytes` is an iterable of them, and
each is sent at once as one chunk. Raise `HangUp` anywhere to drop the connection. A handler that is to
stall should wait on `server.stopping`, so that it ends with the test.
"""

import contextlib
import json
import socket
import threading
from dataclasses import dataclass, field


class HangUp(Exception):
    """Close the connection and send nothing more."""


@dataclass
class Received:
    method: str
    path: str
    headers: dict[str, str]
    """By lower-case name."""
    body: bytes
    connection: int
    """Which accepted connection carried it, counting from 0."""
    socket: "socket.socket" = field(repr=False)

    @property
    def json(self):
        return json.loads(self.body)


class MockServer:
    """With `tls=True` the certificate is signed by `ca`, a `trustme.CA`. Point SSL_CERT_FILE at `ca_file`."""

    def __init__(self, handler, *, tls=False):
        self.handler = handler
        self.requests = []
        self.connections = 0
        self.stopping = threading.Event()
        self._tls = tls
        self._context = None
        self._open = set()
        self._changed = threading.Condition()
        self._failures = []
        self._cleanup = contextlib.ExitStack()

    def __enter__(self):
        if self._tls:
            self._make_certificate()
        self._listener = self._cleanup.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        self.port = self._listener.getsockname()[1]
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()
        return self

    def __exit__(self, kind, error, traceback):
        self.stopping.set()
        socket.create_connection(("127.0.0.1", self.port)).close()  # Wakes the acceptor on every system.
        self._acceptor.join()
        self.drop_connections()
        self._cleanup.close()
        if self._failures and error is None:
            raise self._failures[0]

    def drop_connections(self):
        with self._changed:
            for connection in self._open:
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def wait_until_open(self, count, timeout=10):
        """Whether the number of open connections came to `count`."""
        with self._changed:
            return self._changed.wait_for(lambda: len(self._open) == count, timeout)

    def _make_certificate(self):
        import ssl

        import trustme

        self.ca = trustme.CA()
        self.ca_file = self._cleanup.enter_context(self.ca.cert_pem.tempfile())
        self._context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.ca.issue_cert("127.0.0.1", "localhost").configure_cert(self._context)

    def _accept(self):
        while True:
            connection, _ = self._listener.accept()
            if self.stopping.is_set():
                connection.close()
                return
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._context:
                connection = self._context.wrap_socket(
                    connection, server_side=True, do_handshake_on_connect=False
                )
            with self._changed:
                self._open.add(connection)
                self.connections += 1
                self._changed.notify_all()
            threading.Thread(target=self._serve, args=(connection, self.connections - 1), daemon=True).start()

    def _serve(self, connection, number):
        try:
            with connection.makefile("rb") as reader:
                while request := _read(reader, number, connection):
                    self.requests.append(request)
                    _write(connection, self.handler(request))
        except (HangUp, OSError):
            pass
        except BaseException as failure:
            self._failures.append(failure)
        finally:
            with self._changed:
                self._open.discard(connection)
                connection.close()
                self._changed.notify_all()


def _read(reader, number, connection):
    if not (first := reader.readline()):
        return None
    method, path, _ = first.decode("latin-1").split(" ")
    headers = {}
    while line := reader.readline().decode("latin-1").strip():
        name, _, value = line.partition(":")
        headers[name.lower()] = value.strip()
    body = reader.read(int(headers.get("content-length", 0)))
    return Received(method, path, headers, body, number, connection)


def _write(connection, answer):
    status, given, body = answer if isinstance(answer, tuple) else (200, {}, answer)
    whole = isinstance(body, bytes)
    events = not whole or body.startswith((b"data:", b"event:"))
    headers = {"content-type": "text/event-stream" if events else "application/json"}
    headers |= {"content-length": len(body)} if whole else {"transfer-encoding": "chunked"}
    headers |= {name.lower(): value for name, value in dict(given).items()}
    lines = [f"HTTP/1.1 {status} Mock", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    head = "\r\n".join(lines).encode("latin-1")
    if whole:
        connection.sendall(head + body)
        return
    connection.sendall(head)
    for chunk in body:
        if chunk:
            connection.sendall(b"%x\r\n%s\r\n" % (len(chunk), chunk))
    connection.sendall(b"0\r\n\r\n")
