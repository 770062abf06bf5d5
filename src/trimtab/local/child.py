"""The program that serves one model. It imports nothing of Trimtab's.

It reads one line of JSON settings, writes its address, and ends when its input closes. The system closes
that pipe however the parent dies. The key comes this way because arguments are visible to other users.
"""

import json
import os
import sys
import threading
import time


def end_with_parent() -> None:
    """Exit as soon as the parent's pipe closes, so that no model outlives its user."""
    sys.stdin.buffer.read()
    os._exit(0)  # An orderly exit during a request crashes llama.cpp.


def main() -> None:
    """Load the model, report its address, and serve it."""
    settings = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=end_with_parent).start()
    # Whatever llama.cpp prints goes to the log, so that the address is all that the parent reads.
    report = os.dup(1)
    os.dup2(2, 1)

    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = settings["path"]
    params.model_alias = {settings["name"]}
    params.hostnames, params.port = ["127.0.0.1"], 0
    params.api_keys = [settings["key"]]
    params.ui = params.endpoint_slots = False
    params.offline = True
    params.verbosity = 1  # Errors only.
    params.n_ctx = settings["context"]
    # Calls queue for the whole context. Parallel slots would have to share it, and fail when it fills.
    params.n_parallel = 1
    params.cache_ram_mib = 1024
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = settings["threads"]
    server = xllamacpp.Server(params)
    os.write(report, f"{server.listening_address}\n".encode())
    threading.Event().wait()


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        time.sleep(0.2)  # llama.cpp logs the cause from a thread of its own, which cannot be flushed.
        print(error, file=sys.stderr, flush=True)
    os._exit(1)
