import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.stores import eventually
from trimtab import StoreError
from trimtab.runs.stores import group_commit
from trimtab.runs.stores.group_commit import Batcher
from trimtab.runs.stores.sqlite_file import SqliteFile


def test_a_lone_caller_writes_on_its_own_thread():
    assert Batcher(lambda jobs: [threading.current_thread()]).run("job") is threading.current_thread()


def test_threads_and_tasks_that_wait_share_one_transaction_and_the_writer_then_ends(monkeypatch):
    monkeypatch.setattr(group_commit, "IDLE_SECONDS", 0.01)
    batches, writers, go = [], [], threading.Event()

    def write(jobs):
        batches.append(sorted(jobs))
        writers.append(threading.current_thread())
        go.wait()
        return [-job for job in jobs]

    async def tasks():
        return await asyncio.gather(*map(batcher.arun, range(4, 10)))

    batcher = Batcher(write)
    with ThreadPoolExecutor(5) as pool:
        threads = [pool.submit(batcher.run, 0)]
        eventually(lambda: batches)
        threads += [pool.submit(batcher.run, n) for n in range(1, 4)]
        loop = pool.submit(asyncio.run, tasks())
        eventually(lambda: len(batcher._waiting) == 9)
        go.set()
    assert [thread.result() for thread in threads] + loop.result() == [-n for n in range(10)]
    assert batches == [[0], list(range(1, 10))]
    eventually(lambda: not writers[1].is_alive())
    assert asyncio.run(batcher.arun(5)) == -5


def test_tasks_that_are_ready_together_share_a_transaction_though_the_writer_is_free():
    batches = []
    batcher = Batcher(lambda jobs: batches.append(jobs) or jobs)

    async def task(n):
        time.sleep(0.002)  # Like a send on a socket, this lets the writer's thread run.
        return await batcher.arun(n)

    async def tasks():
        await batcher.arun(-1)
        return await asyncio.gather(*map(task, range(20)))

    assert asyncio.run(tasks()) == list(range(20))
    assert len(batches) < 10


def test_a_call_from_a_signal_handler_in_mid_write_fails_and_does_not_hang(tmp_path):
    batcher = Batcher(lambda jobs: [batcher.run("inner")])
    file = SqliteFile(str(tmp_path / "runs.db"))
    for nested in lambda: batcher.run("outer"), lambda: file.use(lambda db: file.query("SELECT 1")):
        with pytest.raises(StoreError, match="signal handler"):
            nested()


def test_one_bad_write_does_not_fail_those_beside_it(tmp_path):
    file = SqliteFile(str(tmp_path / "runs.db"))

    def insert(place):
        return lambda db: db.execute("INSERT INTO trimtab_events VALUES (?, 0, '')", [place]).rowcount

    first, bad, last = file.write([insert(1), insert("no number"), insert(2)])
    assert (first, type(bad), last) == (1, StoreError, 1)
    assert file.query("SELECT place FROM trimtab_events") == [(1,), (2,)]
