"""A child process whose output is read like the body of a streamed reply."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial

from trimtab.core.model_errors import ModelError
from trimtab.core.process import off_loop

_POLL = 0.01
_GRACE = 2.0
_ERROR_TAIL = 2000


class Program:
    """Runs in an empty folder of its own. `command` is given a second folder, for files that it names."""

    status = 200
    headers: Mapping[str, str] = {}

    def __init__(self, command: Callable[[str], list[str]], stdin: bytes, env: Mapping[str, str]) -> None:
        self._output: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        with contextlib.ExitStack() as cleanup, tempfile.TemporaryFile() as source:
            new_folder = partial(tempfile.TemporaryDirectory, prefix="trimtab-", ignore_cleanup_errors=True)
            files, folder = cleanup.enter_context(new_folder()), cleanup.enter_context(new_folder())
            # Files and not pipes, so that neither side can block on a large prompt or a long complaint.
            self._errors = cleanup.enter_context(tempfile.TemporaryFile())
            source.write(stdin)
            source.seek(0)
            arguments = command(files)
            self._name = os.path.basename(arguments[0])
            self._process = subprocess.Popen(
                arguments,
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                cwd=folder,
                env={**env, "PWD": folder},
                bufsize=0,
                start_new_session=True,
            )
            self._cleanup = cleanup.pop_all()
        threading.Thread(target=self._relay, daemon=True).start()

    def _relay(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            while data := pipe.read(1 << 16):
                self._output.put(data)
        self._process.wait()
        self._output.put(b"")

    @property
    def is_ready(self) -> bool:
        """Whether `read` would return at once."""
        return not self._output.empty()

    def read(self, timeout: float) -> bytes:
        """The next piece of output, or nothing at the end. A failed exit raises, with what it said."""
        try:
            # Python 3.11's queue can wait for ever on a very short timeout.
            data = self._output.get(timeout=min(max(timeout, 0.05), threading.TIMEOUT_MAX))
        except queue.Empty:
            raise ModelError(
                f"`{self._name}` did not answer in time.", kind="timed_out", delivery="maybe_sent"
            ) from None
        if not data and self._process.returncode:
            self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - _ERROR_TAIL))
            said = " ".join(self._errors.read().decode(errors="replace").split())
            raise ModelError(
                f"`{self._name}` ended with status {self._process.returncode} and no reply, saying {said!r}. "
                "Check that it is up to date and works in a terminal.",
                kind="other",
                delivery="maybe_sent",
            )
        return data

    def stop(self, *, force: bool = False) -> None:
        """Signal its whole group, since the command may be a wrapper around the real program."""
        if self._process.poll() is not None:
            return
        if sys.platform == "win32":
            self._process.kill()
        else:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL if force else signal.SIGTERM)

    def close(self) -> None:
        """End the program, by force if it lingers, and delete its folders."""
        with self._cleanup:
            self.stop()
            try:
                self._process.wait(_GRACE)
            except subprocess.TimeoutExpired:
                self.stop(force=True)
                self._process.wait()


class AsyncProgram:
    """A `Program` that an event loop can read."""

    status = Program.status
    headers = Program.headers

    def __init__(self, program: Program) -> None:
        self._program = program

    async def read(self, timeout: float) -> bytes:
        """As `Program.read`, without blocking the loop."""
        import asyncio

        # Polling works on every event loop, and holds none of its threads for the length of a reply.
        end = time.monotonic() + timeout
        while not self._program.is_ready and time.monotonic() < end:
            await asyncio.sleep(_POLL)
        return self._program.read(0)

    async def close(self) -> None:
        """As `Program.close`. It is carried through even if the task is cancelled."""
        self._program.stop()
        # Not a daemon, so that the program's folder is removed even if the process is about to exit.
        closing = threading.Thread(target=self._program.close, name="trimtab-close", daemon=False)
        closing.start()
        await off_loop(closing.join)
