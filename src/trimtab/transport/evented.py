"""Drives libcurl from an asyncio loop. All of a loop's transfers share one pool of connections."""

import asyncio
import sys
from collections.abc import Coroutine
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

import pycurl

from trimtab.core.process import background_loop
from trimtab.transport import descriptors, rules
from trimtab.transport.loops import Alarm, PerLoop
from trimtab.transport.protocol import AsyncHttpStream, HttpRequest, HttpResponse
from trimtab.transport.transfer import Owner, Transfer, setup_failed

T = TypeVar("T")

MAX_IDLE = 256
MAX_UNREAD_BYTES = 2**20
_A_DAY = 86400
_MOST_ON_WINDOWS = 400  # Its select() fails past 512 sockets.


class Job(Transfer):
    """A transfer that a task can wait for."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self.streaming = self.paused = self._queued = False
        self.unread = 0
        self.alarm = Alarm(loop, self.wake)
        self._loop = loop
        self._waiter: asyncio.Future[None] | None = None

    def set_streaming(self, streaming: bool) -> None:
        """Choose whether each chunk wakes the task. For a whole reply only its end does, which is cheaper."""
        self.paused, self.unread = False, 0
        if streaming != self.streaming:
            self.streaming = streaming
            self.curl.setopt(pycurl.HEADERFUNCTION, self._on_header if streaming else self._lines.append)
            self.curl.setopt(pycurl.WRITEFUNCTION, self._on_streamed if streaming else self._on_body)

    def set_queued(self, queued: bool) -> None:
        """Lift the time limit on connecting, which libcurl also applies to the wait for a free connection."""
        if queued != self._queued:
            self._queued = queued
            self.curl.setopt(pycurl.CONNECTTIMEOUT, _A_DAY if queued else rules.CONNECT_SECONDS)

    def _on_header(self, line: bytes) -> None:
        self._lines.append(line)
        self.wake()

    def _on_streamed(self, chunk: bytes) -> int | None:
        if self.unread >= MAX_UNREAD_BYTES:
            # The loop pushes however slow the reader is. libcurl offers this chunk again on resuming.
            self.paused = True
            return int(pycurl.WRITEFUNC_PAUSE)
        self.unread += len(chunk)
        self.wake()
        return self._on_body(chunk)

    def change(self, deadline: float, timeout: float) -> asyncio.Future[None]:
        """Resolves when something may have happened."""
        if monotonic() >= deadline:
            raise self.timed_out(timeout)
        self.alarm.ring_by(deadline)
        self._waiter = self._loop.create_future()
        return self._waiter

    def wake(self) -> None:
        """Resume the task that waits, if one does."""
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)


class Pool(Owner):
    """One event loop's transfers and connections. The loop watches their sockets for libcurl."""

    def __init__(self) -> None:
        super().__init__()
        self.loop = asyncio.get_running_loop()
        self._active: dict[pycurl.Curl, Job] = {}
        self._idle: list[Job] = []
        self._watched: dict[int, int] = {}
        # Whenever it gets a transfer after being idle, libcurl asks us to watch the socket by which its
        # resolver wakes it. That costs as much as a small call, so it is put off: a request that goes out at
        # once, on an open connection, often ends without it.
        self._put_off: dict[int, int] = {}
        self._putting_off = False
        self._alarm = Alarm(self.loop, self.act)
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._on_socket)
        self._multi.setopt(pycurl.M_MAXCONNECTS, 1024)
        # Past this, libcurl holds a transfer back until a connection is free.
        self._most = _MOST_ON_WINDOWS if sys.platform == "win32" else descriptors.budget()
        self._multi.setopt(pycurl.M_MAX_TOTAL_CONNECTIONS, self._most)

    def _on_socket(self, what: int, socket: int, multi: object, data: object) -> None:
        if self.loop.is_closed():
            return
        changed = self._watched.pop(socket, 0)
        self._put_off.pop(socket, None)
        if what == pycurl.POLL_REMOVE:
            what = 0
        elif self._putting_off and not changed and socket not in descriptors.connections:
            self._put_off[socket] = what
            return
        else:
            self._watched[socket] = what
        changed ^= what
        if changed & pycurl.POLL_IN:
            if what & pycurl.POLL_IN:
                self.loop.add_reader(socket, self.act, socket, pycurl.CSELECT_IN)
            else:
                self.loop.remove_reader(socket)
        if changed & pycurl.POLL_OUT:
            if what & pycurl.POLL_OUT:
                self.loop.add_writer(socket, self.act, socket, pycurl.CSELECT_OUT)
            else:
                self.loop.remove_writer(socket)

    def act(self, socket: int = pycurl.SOCKET_TIMEOUT, event: int = 0) -> None:
        """Let libcurl deal with a ready socket or its timer, and finish the transfers that have ended."""
        try:
            running = self._multi.socket_action(socket, event)[1]
        except pycurl.error as error:
            for curl, job in list(self._active.items()):
                job.fail(pycurl.E_FAILED_INIT, str(error))
                self._finish(curl)
            return
        if running < len(self._active):
            _, finished, failed = self._multi.info_read()
            for curl, code, detail in failed:
                self._active[curl].fail(code, detail)
                self._finish(curl)
            for curl in finished:
                self._finish(curl)
        if self._put_off and not self._putting_off:
            self._watch_all()
        # TLS can hold bytes that the socket no longer shows. Only libcurl's timer tells of them.
        if (timer := self._multi.timeout()) >= 0:
            self._alarm.ring_by(monotonic() + timer / 1000)

    def _watch_all(self) -> None:
        for socket, what in list(self._put_off.items()):
            self._on_socket(what, socket, None, None)

    def _finish(self, curl: pycurl.Curl) -> None:
        job = self._active.pop(curl)
        self._multi.remove_handle(curl)
        job.done = True
        job.wake()

    def start(self, request: HttpRequest, timeout: float, limit: int, *, streaming: bool) -> Job:
        """Begin a request, without waiting for anything."""
        job = self._idle.pop() if self._idle else Job(self.loop)
        try:
            job.set_streaming(streaming)
            job.begin(request, timeout, limit)
            job.set_queued(len(self._active) >= self._most)
            self._putting_off = not self._active
            self._multi.add_handle(job.curl)
            self._active[job.curl] = job
            self.act()
        except BaseException:
            self.release(job)
            raise
        finally:
            self._putting_off = False
        if job.delivery == "not_sent":
            self._watch_all()
        return job

    def release(self, job: Job) -> None:
        """An unfinished transfer is cancelled, which tells the server to stop."""
        if self.inherited:
            return
        reusable = job.done and not job.error and len(self._idle) < MAX_IDLE and not self._multi.closed
        if job.curl in self._active:
            self._finish(job.curl)
            if not self.loop.is_closed():
                self._alarm.ring_by(0)  # Another transfer may have been waiting on this one's connection.
        job.clear()
        if reusable:
            self._idle.append(job)  # With its alarm still set, which the next request may use.
        else:
            job.alarm.cancel()
            job.curl.close()

    async def close(self) -> None:
        """Fail the unfinished transfers and drop every connection, as the loop is ending."""
        for curl, job in list(self._active.items()):
            job.error = rules.closed(job.origin)
            self._finish(curl)
        self._multi.close()
        self._alarm.cancel()
        while self._idle:
            job = self._idle.pop()
            job.alarm.cancel()
            job.curl.close()


_pools = PerLoop(Pool, Pool.close)


async def _exchange(request: HttpRequest, timeout: float, limit: int, streaming: bool) -> tuple[Pool, Job]:
    """Send a request, and wait for the whole reply or a stream's headers. The caller releases the job."""
    deadline = monotonic() + timeout
    try:
        pool = await _pools.get()
        job = pool.start(request, timeout, limit, streaming=streaming)
    except pycurl.error as error:
        raise setup_failed(request, error) from None
    try:
        while not job.has_reply(streaming):
            await job.change(deadline, timeout)
    except BaseException:
        pool.release(job)
        raise
    return pool, job


async def send(request: HttpRequest, timeout: float, limit: int) -> HttpResponse:
    """Send a request and wait for the whole reply."""
    if _cannot_watch_sockets():
        return await _relay(send(request, timeout, limit))
    pool, job = await _exchange(request, timeout, limit, streaming=False)
    try:
        return job.response()
    finally:
        pool.release(job)


async def open_stream(request: HttpRequest, timeout: float, limit: int) -> AsyncHttpStream:
    """Send a request and wait for the reply's headers."""
    if _cannot_watch_sockets():
        return RelayedStream(await _relay(open_stream(request, timeout, limit)))
    return Stream(*await _exchange(request, timeout, limit, streaming=True))


class Stream:
    """A reply that is still arriving. Its transfer pauses when too much is unread."""

    def __init__(self, pool: Pool, job: Job) -> None:
        self._pool = pool
        self._job: Job | None = job
        self._ended = False
        self._origin = job.origin
        self.status = job.status
        self.headers = job.headers()

    async def read(self, timeout: float) -> bytes:
        deadline = monotonic() + timeout
        while (job := self._job) and not (job.chunks or job.done):
            await job.change(deadline, timeout)
        if job is None:
            if self._ended:
                return b""
            raise rules.closed(self._origin)
        data = job.take()
        job.unread = 0
        if job.done:
            if not job.error:
                self._ended = True
                await self.close()
        elif job.paused:
            job.paused = False
            # If resuming fails, so does the transfer, and the next read reports that.
            with suppress(pycurl.error):
                job.curl.pause(pycurl.PAUSE_CONT)
            self._pool.act()
        return data

    async def close(self) -> None:
        job, self._job = self._job, None
        if job:
            self._pool.release(job)

    def __del__(self) -> None:
        # The collector may run on any thread, or inside one of libcurl's callbacks.
        if self._job and not self._pool.inherited:
            with suppress(RuntimeError):  # The loop has ended, and the pool with it.
                self._pool.loop.call_soon_threadsafe(self._pool.release, self._job)


def _cannot_watch_sockets() -> bool:
    """True of Windows' default loop. Its transfers are relayed to a loop in the background."""
    return type(asyncio.get_running_loop()).add_reader is asyncio.AbstractEventLoop.add_reader


def _relay(work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    loop = background_loop("sockets", asyncio.SelectorEventLoop)
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


class RelayedStream:
    """A reply that is arriving on the loop in the background."""

    def __init__(self, stream: AsyncHttpStream) -> None:
        self._stream, self.status, self.headers = stream, stream.status, stream.headers

    async def read(self, timeout: float) -> bytes:
        return await _relay(self._stream.read(timeout))

    async def close(self) -> None:
        await _relay(self._stream.close())
