"""On one host, who is alive is known at once and never guessed."""

import os
import signal
import sys

import pytest

from tests.support.stores import commit, new, python
from trimtab.runs.stores import open_store

DRIVER = """
    store = open_store(sys.argv[1])
    epoch = store.create(new("a"), [b"0"])
"""


@pytest.mark.parametrize(
    "outlive",
    [
        "if not os.fork(): print(store.info('a').status); input(); os._exit(0)",
        "import subprocess; subprocess.Popen(['/bin/sh', '-c', 'echo working; read line'], close_fds=False)",
    ],
)
def test_a_dead_drivers_children_do_not_keep_its_claim(tmp_path, outlive):
    with python(f"{DRIVER}\n    {outlive}\n    time.sleep(600)", tmp_path / "runs.db") as driver:
        assert driver.hear() == "working"
        driver.kill()
        driver.wait()
        store = open_store(tmp_path / "runs.db")
        assert store.info("a").status == "unattended"
        assert store.claim("a")
        driver.say()


def test_a_frozen_driver_is_still_the_driver(tmp_path):
    with python(DRIVER + "    print('ready'); input()", tmp_path / "runs.db") as driver:
        driver.hear()
        os.kill(driver.pid, signal.SIGSTOP)
        assert open_store(tmp_path / "runs.db").info("a").status == "working"


@pytest.mark.skipif(sys.platform not in ("linux", "darwin"), reason="needs open file description locks")
def test_a_tool_that_reads_the_stores_files_costs_no_claim_and_no_commit(tmp_path):
    code = """
    for name in os.listdir(os.path.dirname(sys.argv[1])):
        open(os.path.join(os.path.dirname(sys.argv[1]), name), "rb").close()
    print("read"); input()
    print(store.append(commit("a", 1, b"1", epoch=epoch))); input()
    """
    with python(DRIVER + code, tmp_path / "runs.db") as driver:
        driver.hear()
        store = open_store(tmp_path / "runs.db")
        assert store.info("a").status == "working"
        store.close()
        driver.say()
        assert driver.hear() == "True"
    assert store.read("a") == [b"0", b"1"]


def test_a_forked_child_loses_no_commit_when_its_parent_leaves(tmp_path):
    code = """
    if os.fork():
        os.read(pipe[0], 1)
        sys.exit()
    store.create(new("b"), [b"0"])
    os.write(pipe[1], b".")
    input()
    print(store.append(commit("b", 1, b"1")))
    os._exit(0)
    """
    with python(DRIVER + "    pipe = os.pipe()" + code, tmp_path / "runs.db") as parent:
        parent.wait()
        parent.say()
        assert parent.hear() == "True"
    assert open_store(tmp_path / "runs.db").read("b") == [b"0", b"1"]


def test_a_clean_exit_leaves_everything_in_the_one_file(tmp_path):
    with python(DRIVER, tmp_path / "runs.db") as driver:
        assert driver.wait() == 0
    assert open_store((tmp_path / "runs.db").rename(tmp_path / "moved.db")).read("a") == [b"0"]


def test_removing_the_lock_file_does_not_free_claims_for_good(tmp_path):
    store = open_store(tmp_path / "runs.db")
    epoch = store.create(new("a"), [b"0"])
    (tmp_path / "runs.db-locks").unlink()
    store.create(new("b"), [b"0"])
    with python("print(open_store(sys.argv[1]).info('a').status)", store.location) as other:
        assert other.hear() == "working"
    assert store.append(commit("a", 1, b"1", epoch=epoch))
