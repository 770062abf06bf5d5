"""What every store promises. tests/cluster runs the same classes on PostgreSQL."""

import asyncio
import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.stores import commit, eventually, new, python
from trimtab import RunBusyError, RunConflictError, StoreError, UnknownRunError
from trimtab.runs.stores import open_store
from trimtab.runs.stores.copy import copy_runs
from trimtab.runs.stores.protocol import RunLostError


def ids(infos):
    return [info.id for info in infos]


class Contract:
    @pytest.fixture
    def store(self, spec):
        with contextlib.closing(open_store(spec)) as store:
            yield store

    def test_an_empty_store_knows_no_run(self, store):
        assert (store.read("a"), store.info("a"), store.infos([]), store.find()) == ([], None, {}, [])
        assert store.delete(["a"]) == 0
        store.release("a", 1)
        store.submit([])
        with pytest.raises(UnknownRunError):
            store.claim("a")
        with pytest.raises(UnknownRunError):
            store.append(commit("a", 0, b"x"))

    def test_events_come_back_byte_for_byte(self, store):
        events = [b'{"b":1,"a":2}', b"\0\xff\\u0000'", b"", os.urandom(3 << 20)]
        epoch = store.create(new("a"), events[:1])
        assert store.append(commit("a", 1, *events[1:], epoch=epoch))
        assert [store.read("a", after) for after in range(7)] == [events[after:] for after in range(7)]

    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(name=st.text(st.characters(min_codepoint=1, codec="utf-8"), min_size=1), title=st.text())
    def test_names_are_text_and_never_sql(self, store, name, title):
        store.submit([(new(name, agent=name, title=title), [b"x"])])
        assert ids(store.find(agent=name, prefix=name)) == [name]
        assert store.info(name).title.replace("\0", "\ufffd") == title.replace("\0", "\ufffd")
        assert store.delete([name]) == 1

    @pytest.mark.parametrize("odd", ["a\0", "a\ud800", "A", "a ", "%", "_"])
    def test_a_near_id_is_another_id(self, store, odd):
        store.submit([(new("a", title="\0\ud800"), [b"x"])])
        assert (store.info(odd), store.read(odd), store.find(prefix=odd)) == (None, [], [])
        assert store.delete([odd]) == 0
        for attempt in lambda: store.claim(odd), lambda: store.append(commit(odd, 1, b"y")):
            with pytest.raises(UnknownRunError):
                attempt()

    def test_an_id_is_created_once(self, store):
        with ThreadPoolExecutor(8) as pool:
            epochs = list(pool.map(lambda n: store.create(new("a"), [b"%d" % n]), range(8)))
        [winner] = [n for n, epoch in enumerate(epochs) if epoch is not None]
        store.submit([(new("a"), [b"late"]), (new("b"), [b"first"]), (new("b"), [b"second"])])
        assert (store.read("a"), store.read("b")) == ([b"%d" % winner], [b"first"])
        assert (store.info("a").status, store.info("b").status) == ("working", "unattended")

    def test_a_stale_append_changes_nothing(self, store):
        epoch = store.create(new("a"), [b"0"])
        assert store.append(commit("a", 1, b"decision", turns=1))
        before = store.info("a")
        assert store.append(commit("a", 1, b"late", epoch=epoch, release=True, phase="finished")) is False
        assert store.append(commit("a", 1, b"decision", turns=1)) is False
        assert (store.info("a"), store.read("a")) == (before, [b"0", b"decision"])
        assert store.append(commit("a", 2, b"next", epoch=epoch))

    def test_a_log_never_gets_a_gap(self, store):
        store.create(new("a"), [b"0"])
        with pytest.raises(StoreError, match="replaced"):
            store.append(commit("a", 2, b"x"))

    def test_a_run_has_one_driver_and_the_last_is_fenced(self, store):
        first = store.create(new("a"), [b"0"])
        with pytest.raises(RunBusyError):
            store.claim("a")
        store.release("a", first)
        assert store.info("a").status == "unattended"
        with pytest.raises(RunLostError):
            store.append(commit("a", 1, b"x", epoch=first))
        second = store.claim("a")
        assert second > first > 0
        store.release("a", first)
        with pytest.raises(RunLostError):
            store.append(commit("a", 1, b"x", epoch=first, release=True))
        assert (store.info("a").status, store.read("a")) == ("working", [b"0"])

    def test_an_append_can_release_even_with_no_events(self, store):
        epoch = store.create(new("a"), [b"0"])
        assert store.append(commit("a", 1, epoch=epoch, release=True))
        assert store.info("a").status == "unattended"
        with pytest.raises(RunLostError):
            store.append(commit("a", 1, b"x", epoch=epoch))
        assert store.claim("a") > epoch

    def test_an_old_epoch_has_no_hold_on_a_run_made_anew(self, store):
        old = store.create(new("a"), [b"old"])
        store.release("a", old)
        store.delete(["a"])
        store.create(new("a"), [b"new"])
        store.release("a", old)
        with pytest.raises(RunLostError):
            store.append(commit("a", 1, b"x", epoch=old))
        assert (store.info("a").status, store.read("a")) == ("working", [b"new"])

    def test_racing_claims_have_one_winner(self, store):
        store.submit([(new("a"), [b"0"])])

        def claim(_):
            with contextlib.suppress(RunBusyError):
                return store.claim("a")

        with ThreadPoolExecutor(8) as pool:
            assert len(list(filter(None, pool.map(claim, range(32))))) == 1

    def test_threads_lose_no_append_and_repeat_none(self, store):
        store.submit([(new("a"), [])])

        def add(n):
            while not store.append(commit("a", len(store.read("a")), b"%d" % n)):
                pass

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(add, range(40)))
        assert sorted(map(int, store.read("a"))) == list(range(40))

    def test_tasks_that_share_a_commit_each_get_their_own_result(self, store):
        store.submit([(new(str(n)), [b"0"]) for n in range(50)])
        commits = [commit(str(n), 1, b"%d" % n) for n in range(50)]
        odd = [commit("0", 1, b"rival"), commit("none", 1, b"x"), commit("1", 2, b"x", epoch=12345)]

        async def main():
            return await asyncio.gather(*map(store.aappend, commits + odd), return_exceptions=True)

        *stored, rival, unknown, lost = asyncio.run(main())
        assert stored == [True] * 50
        assert (rival, type(unknown), type(lost)) == (False, UnknownRunError, RunLostError)
        assert [store.read(str(n), 1) for n in range(50)] == [[b"%d" % n] for n in range(50)]

    def test_a_cancelled_append_is_whole_or_absent(self, store):
        epoch = store.create(new("a"), [])

        async def main():
            for n in range(60):
                task = asyncio.create_task(
                    store.aappend(commit("a", len(store.read("a")), b"1", b"2", epoch=epoch))
                )
                for _ in range(1 + n % 3):  # Before the write is queued, and after.
                    await asyncio.sleep(0)
                task.cancel()

        asyncio.run(main())
        eventually(lambda: store.append(commit("a", len(store.read("a")), b"1", b"2", epoch=epoch)))
        events = store.read("a")
        assert events == [b"1", b"2"] * (len(events) // 2)

    def test_a_listing_shows_the_last_summary(self, store):
        epoch = store.create(new("a", title="Hello"), [b"0"])
        made = store.info("a")
        assert (made.turns, made.tokens, made.cost, made.events, made.title) == (0, 0, Decimal(0), 1, "Hello")
        assert abs(made.created_at - time.time()) < 600
        cost = Decimal("0.10000000000000000000001")
        last = commit(
            "a", 1, b"1", epoch=epoch, phase="suspended", waiting=2, turns=3, tokens=2**40, cost=cost
        )
        store.append(last)
        info = store.info("a")
        assert (info.status, info.summary, info.created_at) == ("suspended", last.summary, made.created_at)
        assert info.updated_at >= made.updated_at
        store.append(commit("a", 2, b"2", tokens=None, cost=None))
        assert (store.info("a").tokens, store.info("a").cost) == (None, None)

    def test_filters_and_pages(self, store):
        store.submit([(new(name, agent=name[0]), [b"0"]) for name in ("x/1", "x/2", "y/1", "y/2")])
        store.submit([(new("child", parent="x/1"), [b"0"])])
        store.claim("x/1")
        store.append(commit("x/2", 1, b"1", phase="suspended", waiting=1))
        store.append(commit("y/1", 1, b"1", phase="finished", outcome="failed"))
        for filters, expected in [
            ({}, "y/2 y/1 x/2 x/1"),
            ({"agent": None, "status": None, "waiting": False, "limit": None}, "y/2 y/1 x/2 x/1"),
            ({"agent": "x"}, "x/2 x/1"),
            ({"prefix": "y/"}, "y/2 y/1"),
            ({"status": "working"}, "x/1"),
            ({"status": "unattended"}, "y/2"),
            ({"status": "suspended"}, "x/2"),
            ({"status": "finished", "outcome": "failed"}, "y/1"),
            ({"outcome": "completed"}, ""),
            ({"waiting": True}, "x/2"),
            ({"parent": "x/1"}, "child"),
            ({"limit": 2, "offset": 1}, "y/1 x/2"),
            ({"limit": 0}, ""),
            ({"limit": 10**30, "offset": -1}, "y/2 y/1 x/2 x/1"),
            ({"limit": -1}, ""),
            ({"offset": 10**30}, ""),
            ({"updated_before": store.info("x/2").updated_at}, "y/2 x/1"),
        ]:
            assert ids(store.find(**filters)) == expected.split(), filters

    def test_more_ids_than_a_statement_has_parameters(self, store):
        store.submit([(new(str(n)), [b"0"]) for n in range(1500)])
        asked = [str(n) for n in range(70_000)]
        assert store.infos(asked).keys() == set(asked[:1500])
        assert store.delete(asked) == 1500

    def test_a_family_is_deleted_whole_or_not_at_all(self, store):
        store.submit(
            [(new(n, parent=p), [b"0"]) for n, p in [("a", None), ("b", "a"), ("c", "b"), ("z", None)]]
        )
        epoch = store.claim("c")
        with pytest.raises(RunBusyError, match="'c'"):
            store.delete(["z", "a"])
        assert len(store.infos(list("abcz"))) == 4
        store.release("c", epoch)
        assert store.delete(["a", "b", "a", "none"]) == 3
        assert [store.read(name) for name in "abcz"] == [[], [], [], [b"0"]]

    def test_closing_leaves_other_users_their_claims(self, store):
        epoch, token = store.create(new("a"), [b"0"]), store.process_token()
        store.close()
        assert store.append(commit("a", 1, b"1", epoch=epoch))
        assert store.process_token() == token
        assert [store.is_alive(name) for name in (token, "12", "nonsense", "9" * 30)] == [
            True,
            False,
            False,
            False,
        ]

    def test_a_copy_is_whole_and_repeatable(self, store, tmp_path):
        source = open_store(tmp_path / "source.db")
        source.submit(
            [(new(n, parent=p), [n.encode()]) for n, p in [("a", None), ("b", "a"), ("c", "b"), ("z", None)]]
        )
        source.append(commit("a", 1, b"\0", phase="suspended", waiting=1, cost=Decimal("0.25")))
        assert copy_runs(source, store) == 4
        assert store.infos(list("abcz")) == source.infos(list("abcz"))
        assert store.find() == source.find()
        assert copy_runs(source, store) == 0

        source.append(commit("a", 2, b"more", phase="finished", outcome="completed"))
        store.append(commit("z", 1, b"ahead"))
        assert copy_runs(source, store) == 1
        assert [store.read(name) for name in "abc"] == [source.read(name) for name in "abc"]
        assert replace(store.info("a"), updated_at=0) == replace(source.info("a"), updated_at=0)
        assert store.read("z") == [b"z", b"ahead"]

    def test_a_copy_that_would_mix_or_double_work_writes_nothing(self, store, tmp_path):
        source = open_store(tmp_path / "source.db")
        source.submit([(new("first"), [b"0"])])
        epoch = source.create(new("a"), [b"0", b"one way"])
        with pytest.raises(RunBusyError):
            copy_runs(source, store)
        source.release("a", epoch)
        store.submit([(new("a"), [b"0", b"another way"])])
        with pytest.raises(RunConflictError):
            copy_runs(source, store)
        assert ids(store.find()) == ["a"]


class SharedContract(Contract):
    """For stores that processes share."""

    def test_eight_processes_create_the_store_and_race_for_one_run(self, spec):
        code = """
            import trimtab.runs.stores.sqlite
            print("ready"); input()
            store = open_store(sys.argv[1])
            won = store.create(new("shared"), [b"0"]) is not None
            store.create(new(str(os.getpid())), [b"0"])
            print(won, store.append(commit("shared", 1, b"approved")))
        """
        with contextlib.ExitStack() as stack:
            children = [stack.enter_context(python(code, spec)) for _ in range(8)]
            assert [child.hear() for child in children] == ["ready"] * 8
            for child in children:
                child.say()
            created, approved = zip(*(child.hear().split() for child in children), strict=True)
        assert sorted(created) == sorted(approved) == ["False"] * 7 + ["True"]
        with contextlib.closing(open_store(spec)) as store:
            assert len(store.find()) == 9

    def test_a_killed_driver_loses_its_claim_and_none_of_its_writes(self, store, spec):
        code = """
            store = open_store(sys.argv[1])
            store.append(commit("a", 1, b"1", epoch=store.create(new("a"), [b"0"])))
            print(store.process_token()); input()
        """
        with python(code, spec) as child:
            token = child.hear()
            assert store.is_alive(token) and ids(store.find(status="working")) == ["a"]
            for refused in lambda: store.claim("a"), lambda: store.delete(["a"]):
                with pytest.raises(RunBusyError):
                    refused()
        eventually(lambda: store.find(status="unattended") and not store.is_alive(token))
        assert store.append(commit("a", 2, b"2", epoch=store.claim("a")))
        assert store.read("a") == [b"0", b"1", b"2"]

    def test_a_forked_child_uses_the_store_but_not_its_parents_claims(self, spec):
        code = """
            import asyncio
            store = open_store(sys.argv[1])
            epoch, token = store.create(new("a"), [b"0"]), store.process_token()
            asyncio.run(store.aappend(commit("a", 1, b"1", epoch=epoch)))
            if not os.fork():
                store.release("a", epoch)
                stale = commit("a", 2, b"x", epoch=epoch)
                for attempt in lambda: store.append(stale), lambda: store.claim("a"):
                    try:
                        attempt()
                    except Exception as error:
                        print(type(error).__name__)
                own = store.create(new("b"), [b"0"])
                stored = asyncio.run(store.aappend(commit("b", 1, b"1", epoch=own)))
                print(stored, store.process_token() != token)
                sys.exit()
            os.wait()
            stored = store.append(commit("a", 2, b"2", epoch=epoch))
            print(store.info("a").status, stored, len(store.read("b")))
        """
        with python(code, spec) as child:
            heard = [child.hear() for _ in range(4)]
        assert heard == ["RunLostError", "RunBusyError", "True True", "working True 2"]

    def test_a_store_opened_before_gevent_patches_serves_greenlets(self, spec):
        """As under `gunicorn --preload -k gevent`."""
        pytest.importorskip("gevent")
        code = """
            store = open_store(sys.argv[1])
            store.submit([(new("early"), [b"0"])])
            if os.fork():
                sys.exit(os.wait()[1])
            import faulthandler; faulthandler.dump_traceback_later(60, exit=True)
            from gevent import monkey; monkey.patch_all()
            import gevent, sqlite3

            def drive(id):
                store.process_token()
                epoch = store.create(new(id), [])
                return all(store.append(commit(id, n, b"x", epoch=epoch)) for n in range(5))

            if os.path.exists(sys.argv[1]):  # Make the first writer wait, so that the others queue.
                other = sqlite3.connect(sys.argv[1])
                other.execute("BEGIN IMMEDIATE")
                gevent.spawn_later(0.3, other.rollback)
            print([job.value for job in gevent.joinall([gevent.spawn(drive, str(n)) for n in range(8)])])
        """
        with python(code, spec) as child:
            assert child.hear() == str([True] * 8)

    def test_ctrl_c_at_any_moment_leaves_the_store_usable(self, spec):
        code = """
            import random, signal
            store = open_store(sys.argv[1])
            epoch = store.create(new("a"), [])
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            random.seed(1)
            for _ in range(100):
                size = store.info("a").events
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1.5e-3))
                    for size in range(size, size + 1000, 2):
                        if not store.append(commit("a", size, b"1", b"2", epoch=epoch)):
                            break
                    signal.setitimer(signal.ITIMER_REAL, 0)
                except KeyboardInterrupt:
                    pass
            events = store.read("a")
            print(events == [b"1", b"2"] * (len(events) // 2), store.create(new("b"), [b"0"]) > 0)
        """
        with python(code, spec) as child:
            assert child.hear() == "True True"


class TestMemory(Contract):
    @pytest.fixture
    def spec(self):
        return ":memory:"


class TestSqlite(SharedContract):
    @pytest.fixture
    def spec(self, tmp_path):
        return tmp_path / "new" / "runs.db"
