"""Starts the real servers that scripts/install_servers.sh installs."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

SERVERS = Path(__file__).parents[2] / ".servers"
MODEL = "ibm-granite/granite-4.0-350m"
MODEL_CACHE = SERVERS / "cache"


def installed(path):
    if not (SERVERS / path).exists():
        pytest.fail(f".servers/{path} is missing. Run scripts/install_servers.sh.")
    return SERVERS / path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def program(command, folder, ready, **variables):
    """Runs in `folder`, which is also its home, until the block ends. Its output goes to `folder/log`."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **variables}
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(
            list(map(str, command)), cwd=folder, env=environment, stdout=log, stderr=log, process_group=0
        )
    try:
        deadline = time.monotonic() + 90
        while not ready():
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"{command[0]} did not start:\n{(folder / 'log').read_text()[-2000:]}")
            time.sleep(0.05)
        yield environment
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # The group, since Ollama starts a runner of its own.
        process.wait()
