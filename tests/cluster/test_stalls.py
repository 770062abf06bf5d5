"""A database that is slow, silent or locked, or whose clock is stepped."""

import asyncio
import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import trimtab as tt
from tests.support.agents import Model, calls
from tests.support.cluster import PASSWORD, sql
from tests.support.programs import free_port
from tests.support.stores import commit, eventually, new, shown
from trimtab.runs.stores import open_store, postgres_server
from trimtab.runs.stores import postgres as postgres_store

pytestmark = pytest.mark.cluster


class Staller:
    """A TCP relay that holds back one statement, or its reply, until `go` is set. No socket is closed."""

    def __init__(self, port):
        self.port, self.marker = port, None
        self.stalled, self.go = threading.Event(), threading.Event()
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def stall(self, marker, *, reply):
        self.marker, self.reply = marker, reply

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                server, held = socket.create_connection(("127.0.0.1", self.port)), threading.Event()
                for ends in (client, server, True), (server, client, False):
                    threading.Thread(target=self._pump, args=(*ends, held), daemon=True).start()

    def _pump(self, source, sink, outbound, held):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 20):
                if outbound and self.marker and self.marker in data:
                    self.marker = None
                    held.set()
                if held.is_set() and outbound != self.reply:
                    self.stalled.set()
                    self.go.wait()
                sink.sendall(data)


@pytest.fixture
def staller(postgres, url):
    staller = Staller(postgres.port)
    staller.url = url.replace(f":{postgres.port}/", f":{staller.listener.getsockname()[1]}/")
    with staller.listener:
        yield staller
    staller.go.set()
    assert staller.stalled.is_set()


@pytest.mark.parametrize("reply", [False, True])
def test_a_write_on_a_silent_connection_is_made_once_on_another(staller, reply):
    store = open_store(staller.url)
    epoch = store.create(new("a"), [b"0"])
    staller.stall(b"second", reply=reply)
    assert store.append(commit("a", 1, b"second", epoch=epoch))
    staller.go.set()
    assert store.append(commit("a", 2, b"third", epoch=epoch))
    assert store.read("a") == [b"0", b"second", b"third"]


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("replaced", [False, True])
def test_a_late_acknowledgement_starts_no_tool_that_another_driver_has_run(
    staller, url, monkeypatch, replaced, asynchronous
):
    monkeypatch.setattr(postgres_store, "SLOW_SECONDS", 0.2)
    paid = []

    def pay(ctx: tt.Context) -> None:
        paid.append(ctx.context)

    model = Model(calls(("pay", {})), "done")
    slow, other = (model.agent(name="shop", tools=[pay], store=where) for where in (staller.url, url))
    drive = (lambda *args, **options: asyncio.run(slow.arun(*args, **options))) if asynchronous else slow.run
    staller.stall(b'"started"', reply=True)
    with ThreadPoolExecutor(1) as pool:
        driving = pool.submit(drive, "go", id="r", context="slow")
        assert staller.stalled.wait(30)
        sql(url, "SELECT pg_sleep(0.3)")
        if replaced:
            sql(url, "UPDATE trimtab_runs SET renewed_at = NULL")  # As when the lease lapses.
            run = other.resume("r")
            run.retry(run.uncertain[0].id)
            other.resume("r", context="other")
        staller.go.set()
        with contextlib.suppress(tt.RunBusyError):
            driving.result()
    assert (other.load("r").answer, paid) == ("done", ["other" if replaced else "slow"])


def test_a_locked_run_holds_up_no_other_and_goes_on_when_it_is_free(url):
    store = open_store(url)
    epochs = {id: store.create(new(id), []) for id in "abc"}

    async def main():
        with psycopg.connect(url) as admin:
            admin.execute("SELECT FROM trimtab_runs WHERE id = 'a' FOR UPDATE")
            locked, *others = (
                asyncio.create_task(store.aappend(commit(id, 0, b"x", epoch=epochs[id]))) for id in epochs
            )
            assert await asyncio.gather(*others) == [True, True]
            assert store.append(commit("b", 1, b"y", epoch=epochs["b"]))
            assert not locked.done()
        return await locked

    assert asyncio.run(main())
    assert store.read("a") == [b"x"]


@pytest.mark.parametrize("lock", ["SELECT FROM trimtab_runs FOR UPDATE", "LOCK trimtab_runs"])
def test_a_lock_that_lasts_is_an_error_that_says_so(url, monkeypatch, lock):
    store = open_store(url)
    store.submit([(new("a"), [])])
    monkeypatch.setattr(postgres_server, "PATIENCE_SECONDS", 0.3)
    with psycopg.connect(url) as admin:
        admin.execute(lock)
        for write in lambda: store.append(commit("a", 0, b"x")), lambda: store.claim("a"):
            with pytest.raises(tt.StoreError, match="holds a lock"):
                write()
    assert store.append(commit("a", 0, b"x"))


def test_a_statement_that_is_only_slow_gets_longer_on_each_try(url, monkeypatch):
    monkeypatch.setattr(postgres_server, "STATEMENT_SECONDS", 0.25)
    assert open_store(url)._server.query("SELECT 7 FROM pg_sleep(0.6)") == [(7,)]


@pytest.mark.parametrize("step", ["+ interval '1 hour'", "- interval '1 hour'"])
def test_a_step_of_the_databases_clock_frees_no_live_run_and_holds_up_nothing(url, step):
    store, rival = open_store(url), open_store(url + "?application_name=rival")
    store.create(new("live"), [b"0"])
    token = store.process_token()
    store.submit([(new("dead"), [b"0"])])
    assert store.outbox.take("agent", 9)
    sql(url, "UPDATE trimtab_runs SET claim = 1, renewed_at = now() - interval '9 seconds' WHERE id = 'dead'")
    sql(url, f"UPDATE trimtab_recovered SET at = at {step}")
    eventually(lambda: rival.info("dead").status == "unattended")  # The server's start is now long past.
    moved = f"SET renewed_at = renewed_at {step}"
    sql(url, f"UPDATE trimtab_runs {moved}; UPDATE trimtab_processes {moved}")
    sql(url, f"UPDATE trimtab_outbox SET due = due {step}")

    with pytest.raises(tt.RunBusyError):
        rival.claim("live")
    assert rival.is_alive(token) and rival.claim("dead")
    assert [wake.run_id for wake in rival.outbox.take("agent", 9)] == ["dead"]


def test_a_server_that_is_not_there_is_an_error_without_the_password():
    with pytest.raises(tt.StoreError, match="Check the URL") as caught:
        tt.RunStore(f"postgresql://app:{PASSWORD}@127.0.0.1:{free_port()}/db").list()
    assert PASSWORD not in shown(caught.value)
