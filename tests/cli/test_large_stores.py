"""A command reads what it is about, and not all that its store holds. Work is counted, and never timed."""

import subprocess
import sys
from pathlib import Path

import trimtab as tt
from tests.support.agents import Model
from tests.support.command import trimtab

COUNTING = """
import runpy, sys
from unittest import mock
from trimtab.runs.machine import log
from trimtab.runs.stores import rows

with mock.patch.object({0}, {1!r}, wraps={0}.{1}) as counted:
    try:
        runpy.run_module("trimtab", run_name="__main__")
    finally:
        print(counted.call_count, file=sys.stderr)
"""


def count(function, *args):
    """How often the command calls this function."""
    code = COUNTING.format(*function.split("."))
    done = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return int(done.stderr.split()[-1])


def test_deleting_a_conversation_folds_none_of_its_finished_runs():
    chat = Model("ok").agent(name="desk", store="runs.db").conversation("c")
    for n in range(30):
        chat.send(f"message {n}")
    assert count("log._decode", "runs", "delete", "--conversation", "c", "--yes", "--store", "runs.db") == 0
    assert tt.RunStore("runs.db").list() == []


def test_a_few_rows_of_a_large_job_read_only_their_own_runs(server):
    Path("in.csv").write_text("text\n" + "\n".join(f"row {n}" for n in range(1010)))
    command = ("map", "in.csv", "Say {text}")
    whole = trimtab(*command).out
    assert count("rows.to_info", *command, "-n", "5") == 5
    assert trimtab(*command).out == whole and len(server.requests) == 1010
