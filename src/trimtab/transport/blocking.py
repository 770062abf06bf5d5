"""Drives libcurl from the calling thread, with no event loop.

A lane is a transfer with connections of its own. One caller has it at a time, and it belongs to no thread:
so a stream can move between threads, and a thread that ends leaves nothing behind.
"""

import select
import sys
from _thread import allocate_lock
from time import monotonic, sleep
from typing import TypeGuard

import pycurl

from trimtab.transport import forking, rules
from trimtab.transport.protocol import HttpRequest, HttpResponse
from trimtab.transport.transfer import Transfer

MAX_IDLE_LANES = 64
# How soon a wait notices another thread's close(), or Ctrl-C on Windows.
_LONGEST_WAIT_MS = 200
_SYS = vars(sys)


class SelectPoll:
    """`select.poll` for Windows, which lacks it, and whose select takes sockets of any number."""

    def __init__(self) -> None:
        self._events: dict[int, int] = {}
        self.register = self._events.__setitem__
        self.unregister = self._events.__delitem__

    def poll(self, milliseconds: float) -> list[tuple[int, int]]:
        readers = [socket for socket, events in self._events.items() if events & _IN]
        writers = [socket for socket, events in self._events.items() if events & _OUT]
        if not readers and not writers:
            sleep(milliseconds / 1000)
            return []
        found = select.select(readers, writers, writers, milliseconds / 1000)
        return [(socket, 0) for socket in set().union(*found)]


# Elsewhere select(2) fails on descriptors above 1023, and an epoll set would be shared with a forked child.
_Poll = getattr(select, "poll", SelectPoll)
_IN, _OUT = getattr(select, "POLLIN", 1), getattr(select, "POLLOUT", 4)
_EVENTS = {pycurl.POLL_NONE: 0, pycurl.POLL_IN: _IN, pycurl.POLL_OUT: _OUT, pycurl.POLL_INOUT: _IN | _OUT}


def _came_from_callback(error: BaseException | None) -> TypeGuard[BaseException]:
    """As against an error that an interactive prompt reported while this thread was in libcurl."""
    trace = error and error.__traceback__
    return bool(trace and trace.tb_frame.f_back is sys._getframe(1))


class Lane(Transfer):
    def __init__(self) -> None:
        super().__init__()
        self._poll = _Poll()
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._on_socket)
        self._multi.setopt(pycurl.M_MAXCONNECTS, 8)
        self._added = False

    def _on_socket(self, what: int, socket: int, multi: object, data: object) -> None:
        if what == pycurl.POLL_REMOVE:
            self._poll.unregister(socket)
        else:
            self._poll.register(socket, _EVENTS[what])

    def start(self, request: HttpRequest, timeout: float, limit: int) -> None:
        self.begin(request, timeout, limit)
        self._added = True
        self._multi.add_handle(self.curl)
        self._act(pycurl.SOCKET_TIMEOUT)

    def step(self, seconds: float) -> None:
        """Wait at most that long for something to happen, and let libcurl deal with it."""
        wait = _LONGEST_WAIT_MS if seconds * 1000 > _LONGEST_WAIT_MS else max(seconds * 1000, 0)
        # TLS can hold bytes that the socket no longer shows. Only libcurl's timer tells of them.
        timer = self._multi.timeout()
        ready = self._poll.poll(timer if 0 <= timer < wait else wait)
        for socket, _ in ready:
            self._act(socket)
        if not ready:
            self._act(pycurl.SOCKET_TIMEOUT)

    def _act(self, socket: int) -> None:
        # A signal's handler may run inside one of our callbacks. pycurl passes on KeyboardInterrupt and
        # SystemExit, but only prints any other exception, such as a task queue's time limit.
        printed = _SYS.get("last_value")
        try:
            running = self._multi.socket_action(socket, 0)[1]
        finally:
            if (lost := _SYS.get("last_value")) is not printed and _came_from_callback(lost):
                raise lost
        if not running:
            self.done = True
            for _, code, detail in self._multi.info_read()[2]:
                self.fail(code, detail)

    def release(self) -> None:
        """An unfinished transfer is cancelled, which tells the server to stop."""
        if self.inherited:
            return
        if self._added:
            self._added = False
            self._multi.remove_handle(self.curl)
        self.clear()
        if self.done and not self.error and len(_idle) < MAX_IDLE_LANES:
            _idle.append(self)
        else:
            # Closing also sends an HTTP/2 cancellation that would otherwise wait for the lane's next use.
            self._multi.close()
            self.curl.close()


_idle: list[Lane] = []
forking.in_child(_idle.clear)


def _lane() -> Lane:
    try:
        return _idle.pop()
    except IndexError:
        return Lane()


def send(request: HttpRequest, timeout: float, limit: int) -> HttpResponse:
    deadline = monotonic() + timeout
    lane = _lane()
    try:
        lane.start(request, timeout, limit)
        while not lane.done:
            if (left := deadline - monotonic()) <= 0:
                raise lane.timed_out(timeout)
            lane.step(left)
        return lane.response()
    finally:
        lane.release()


def open_stream(request: HttpRequest, timeout: float, limit: int) -> "Stream":
    deadline = monotonic() + timeout
    lane = _lane()
    try:
        lane.start(request, timeout, limit)
        while not lane.has_head():
            if lane.error:
                raise lane.error
            if (left := deadline - monotonic()) <= 0:
                raise lane.timed_out(timeout)
            lane.step(left)
    except BaseException:
        lane.release()
        raise
    return Stream(lane)


class Stream:
    """libcurl runs only inside `read`, so a slow reader holds the server back and nothing piles up."""

    def __init__(self, lane: Lane) -> None:
        self._lane: Lane | None = lane
        self._busy = allocate_lock()
        self._closing = self._ended = False
        self._origin = lane.origin
        self.status = lane.status
        self.headers = lane.headers()

    def read(self, timeout: float) -> bytes:
        try:
            with self._busy:
                return self._read(timeout)
        finally:
            if self._closing:
                self.close()

    def _read(self, timeout: float) -> bytes:
        if self._ended:
            return b""
        lane = self._lane
        if lane is None or lane.inherited:
            raise rules.closed(self._origin)
        deadline, left = monotonic() + timeout, timeout
        while not (lane.chunks or lane.done):
            lane.step(left)
            if not (lane.chunks or lane.done):
                if self._closing:
                    raise rules.closed(self._origin)
                if (left := deadline - monotonic()) <= 0:
                    raise lane.timed_out(timeout)
        data = lane.take()
        if lane.done and not lane.error:
            self._ended = self._closing = True
        return data

    def close(self) -> None:
        self._closing = True
        if not self._busy.acquire(blocking=False):
            return  # The reader closes on its way out.
        lane, self._lane = self._lane, None
        self._busy.release()
        if lane is None or lane.inherited:
            return
        try:
            if not lane.done:
                lane.step(0)  # Often only the end marker is unread, and then the connection can be kept.
        finally:
            lane.release()

    def __del__(self) -> None:
        self.close()
