"""Drives libcurl from the calling thread, with no event loop.

A lane is a transfer with connections of its own. One caller has it at a time, and it belongs to no thread:
so a stream can move between threads, and a thread that ends leaves nothing behind.

Whatever waits is looked up in its module at each use, since gevent may replace it after this import.
"""

import select
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import TypeGuard
from weakref import WeakSet

import pycurl

from trimtab.core.process import on_fork
from trimtab.transport import descriptors, rules
from trimtab.transport.protocol import HttpRequest
from trimtab.transport.transfer import Transfer, setup_failed

MAX_IDLE_LANES = 64
_DESCRIPTORS_A_LANE = 3  # A socket, and two by which libcurl wakes itself.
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
        """The sockets that are ready, after waiting at most that long."""
        readers = [socket for socket, events in self._events.items() if events & _IN]
        writers = [socket for socket, events in self._events.items() if events & _OUT]
        if not readers and not writers:
            time.sleep(milliseconds / 1000)
            return []
        found = select.select(readers, writers, writers, milliseconds / 1000)
        return [(socket, 0) for socket in set().union(*found)]


# Elsewhere select(2) fails on descriptors above 1023, and an epoll set would be shared with a forked child.
_Poll = (lambda: vars(select)["poll"]()) if hasattr(select, "poll") else SelectPoll
_IN, _OUT = getattr(select, "POLLIN", 1), getattr(select, "POLLOUT", 4)
_EVENTS = {pycurl.POLL_NONE: 0, pycurl.POLL_IN: _IN, pycurl.POLL_OUT: _OUT, pycurl.POLL_INOUT: _IN | _OUT}


def _came_from_callback(error: BaseException | None) -> TypeGuard[BaseException]:
    """Whether one of our callbacks raised it. An interactive prompt puts its errors in the same place."""
    trace = error and error.__traceback__
    return bool(trace and trace.tb_frame.f_back is sys._getframe(1))


class Lane(Transfer):
    """A transfer with connections of its own, which its caller drives step by step."""

    def __init__(self) -> None:
        super().__init__()
        self.made_for = select.select  # A lane from before gevent's patching would block every greenlet.
        self._poll = _Poll()
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._on_socket)
        self._multi.setopt(pycurl.M_MAXCONNECTS, 8)
        self._added = False
        most = descriptors.budget() // _DESCRIPTORS_A_LANE
        self._most_idle = min(MAX_IDLE_LANES, most // 4)
        _open.add(self)

    def _on_socket(self, what: int, socket: int, multi: object, data: object) -> None:
        if what == pycurl.POLL_REMOVE:
            self._poll.unregister(socket)
        else:
            self._poll.register(socket, _EVENTS[what])

    def start(self, request: HttpRequest, timeout: float, limit: int) -> None:
        """Begin a request, without waiting for anything."""
        try:
            self.begin(request, timeout, limit)
            self._added = True
            self._multi.add_handle(self.curl)
        except pycurl.error as error:
            self._added = self.done = False
            raise setup_failed(request, error) from None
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
        except pycurl.error as error:
            self.done = True
            self.fail(pycurl.E_FAILED_INIT, str(error))
            return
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
        if self.done and not self.error and (len(_idle) < self._most_idle or _waiting):
            _idle.append(self)
        else:
            self.close()
        if _waiting:
            _wake_first()

    def close(self) -> None:
        """Drop the connections. This also sends an HTTP/2 cancellation that would wait for the next use."""
        _open.discard(self)
        self._multi.close()
        self.curl.close()


_idle: list[Lane] = []
_open: WeakSet[Lane] = WeakSet()
"""All lanes, idle or not."""
_waiting: "deque[threading.Lock]" = deque()
"""Callers who wait for a lane, in order of arrival."""
for _inherited in (_idle, _open, _waiting):
    on_fork(after_in_child=_inherited.clear)


def _lane(request: HttpRequest, timeout: float) -> Lane:
    """When descriptors run short, callers take turns. Each waits for half its time at most."""
    if not _waiting and (lane := _free_lane(request)):
        return lane
    deadline = monotonic() + timeout / 2
    turn = threading.Lock()  # Not an Event, which can deadlock if the collector closes a stream inside it.
    turn.acquire()
    _waiting.append(turn)
    try:
        while not (_waiting[0] is turn and (lane := _free_lane(request))):
            if not (left := deadline - monotonic()) > 0:
                raise rules.out_of_descriptors(rules.origin_of(request.url), descriptors.limit())
            turn.acquire(timeout=min(left, _LONGEST_WAIT_MS / 1000))
        return lane
    finally:
        _waiting.remove(turn)
        _wake_first()


def _free_lane(request: HttpRequest) -> Lane | None:
    """An idle lane or a new one. None if it is better to wait for one that is in use."""
    while _idle:
        try:
            lane = _idle.pop()
        except IndexError:  # Another thread took the last.
            break
        if lane.made_for is select.select:
            return lane
        lane.close()
    if _open and (len(_open) * _DESCRIPTORS_A_LANE >= descriptors.budget() or descriptors.are_scarce()):
        return None
    try:
        return Lane()
    except pycurl.error as error:
        raise setup_failed(request, error) from None


def _wake_first() -> None:
    with suppress(IndexError, RuntimeError):  # Nobody waits, or the first is already woken.
        _waiting[0].release()


def exchange(request: HttpRequest, timeout: float, limit: int, *, streaming: bool) -> Lane:
    """Send a request, and wait for the whole reply or a stream's headers. The caller releases the lane."""
    deadline = monotonic() + timeout
    lane = _lane(request, timeout)
    try:
        lane.start(request, timeout, limit)
        while not lane.has_reply(streaming):
            if (left := deadline - monotonic()) <= 0:
                raise lane.timed_out(timeout)
            lane.step(left)
    except BaseException:
        lane.release()
        raise
    return lane


class Stream:
    """libcurl runs only inside `read`, so a slow reader holds the server back and nothing piles up."""

    def __init__(self, lane: Lane) -> None:
        self._lane: Lane | None = lane
        self._busy = threading.Lock()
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
        """Give the lane back, hanging up if the reply is unfinished. Any thread may call it."""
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
