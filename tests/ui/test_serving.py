import signal
import socket
import subprocess
import sys

import httpx
import pytest

import trimtab as tt
from tests.support.inspector import Shop
from trimtab.ui import serve

# The browser is a stand-in that prints the address it was given.
PROGRAM = """
import webbrowser, trimtab as tt, trimtab.ui
webbrowser.open = lambda url: print(url, flush=True)
trimtab.ui.serve(tt.RunStore())
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_it_serves_at_the_printed_address_and_stops_quietly(stop):
    Shop().agent.run("Pay", id="ticket-7")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell leaves SIGINT ignored in what it runs in the background.
    program = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + PROGRAM
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        try:
            printed, opened = (process.stdout.readline().split()[-1] for _ in range(2))
            assert printed.startswith("http://127.0.0.1:") and printed != opened
            for url in (opened, printed):
                assert "ticket-7" in httpx.get(url, follow_redirects=True, trust_env=False, timeout=60).text
            process.send_signal(stop)
            rest = "".join(process.communicate(timeout=60))
        finally:
            process.kill()
    assert process.returncode == 0 and "Traceback" not in rest and "token=" not in rest


def test_a_port_in_use_says_what_to_do():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with pytest.raises(tt.ConfigurationError, match="Choose another port"):
            serve(tt.RunStore(), port=taken.getsockname()[1], open_browser=False)


@pytest.mark.parametrize("package", ["jinja2", "starlette", "uvicorn"])
def test_a_missing_extra_says_how_to_install_it(package):
    program = f"import sys; sys.modules[{package!r}] = None" + PROGRAM
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert "MissingExtraError" in done.stderr and "pip install '.[ui]'" in done.stderr
