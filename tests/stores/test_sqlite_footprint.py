import random

import pytest

from tests.support.stores import commit, new
from trimtab.runs.stores import open_store


@pytest.mark.parametrize(
    ("turns", "call", "result"), [(200, 450, 2250), (200, 1350, 1350), (2000, 600, 2100)]
)
def test_the_store_with_its_wal_grows_with_its_events_alone(tmp_path, turns, call, result):
    store = open_store(tmp_path / "runs.db")
    epoch = store.create(new("a"), [])
    for turn in range(turns):
        store.append(commit("a", 2 * turn, b"c" * call, epoch=epoch))
        store.append(commit("a", 2 * turn + 1, b"r" * result, epoch=epoch))
        if turn % 10 == 0:
            assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1_300_000 * turns / 200


def test_no_byte_of_a_deleted_run_stays_in_any_file(tmp_path):
    store, seeded = open_store(tmp_path / "runs.db"), random.Random(4)
    sizes = dict.fromkeys(range(30), 0)
    store.submit([(new(str(n), title=f"<{n}>" * 9), []) for n in sizes])
    for _ in range(2000):  # Interleaved, so that rows move between pages and leave copies behind.
        n = seeded.randrange(30)
        store.append(commit(str(n), sizes[n], b"<%d>" % n * seeded.randrange(5, 200), turns=sizes[n]))
        sizes[n] += 1
    for n in range(0, 30, 2):
        store.delete([str(n)])
    kept = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert [n for n in sizes if b"<%d>" % n * 3 in kept] == list(range(1, 30, 2))
