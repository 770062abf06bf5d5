"""What every store promises of due times, labels, conversations, drafts and shared bytes."""

import contextlib
import os
import sqlite3
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import trimtab as tt
from tests.cluster.conftest import postgres, url  # noqa: F401
from tests.support.agents import Model, calls
from tests.support.cluster import sql
from tests.support.stores import commit, new
from trimtab.runs.machine import log
from trimtab.runs.stores import open_store, sqlite
from trimtab.runs.stores.copy import copy_runs
from trimtab.runs.stores.protocol import Piece

POSTGRES = pytest.param("postgres", marks=pytest.mark.cluster)
in_sql = pytest.mark.parametrize("kind", ["sqlite", POSTGRES])


@pytest.fixture(params=["memory", "sqlite", POSTGRES])
def kind(request):
    return request.param


@pytest.fixture
def spec(kind, request, tmp_path):
    if kind == "postgres":
        return request.getfixturevalue("url")
    return ":memory:" if kind == "memory" else tmp_path / "runs.db"


@pytest.fixture
def store(spec):
    with contextlib.closing(open_store(spec)) as store:
        yield store


def ask(spec, statement):
    if isinstance(spec, str):
        return sql(spec, statement)
    with contextlib.closing(sqlite3.connect(spec, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def shared_count(spec):
    return ask(spec, "SELECT count(*) FROM trimtab_shared")[0][0]


def ids(infos):
    return [info.id for info in infos]


def holding(*files, text="Look."):
    return log.encode(tt.Message.user(text, *[tt.Attachment("image/png", file) for file in files]))


def test_due_runs_have_no_driver_and_come_most_urgent_first(store):
    assert not store.due(["agent"], 100, 9)
    times = {"bulk": 0, "later": 50, "sooner": 20, "future": 101, "driven": 1, "waiting": 1}
    store.submit([(new(id, due_at=at), [b"0"]) for id, at in times.items()])
    store.submit([(new("theirs", agent="other", due_at=1), [b"0"])])
    epoch = store.claim("driven")
    store.append(commit("waiting", 1, b"1", phase="suspended", due_at=None))
    assert ids(store.due(["agent"], 100, 9)) == ["sooner", "later", "bulk"]
    assert ids(store.due(["agent"], 100, 1))[0] == "sooner"
    store.release("driven", epoch)
    assert set(ids(store.due(["agent", "other"], 10, 9))) == {"driven", "theirs", "bulk"}


def test_one_agents_backlog_does_not_hide_anothers_due_run(store):
    store.submit([(new(str(n), agent="busy", due_at=1), [b"0"]) for n in range(20)])
    store.submit([(new("urgent", agent="quiet", due_at=2), [b"0"])])
    assert ids(store.due(["busy", "quiet"], 100, 3)) == ["0", "1", "2", "urgent"]


def test_a_run_is_due_when_a_sub_agent_at_any_depth_is(store):
    store.submit([(new(id, id, parent), [b"0"]) for id, parent in [("a", None), ("b", "a"), ("c", "b")]])
    for id, due_at in ("a", None), ("b", None), ("c", 50):
        store.append(commit(id, 1, b"1", phase="suspended", due_at=due_at))
    assert [ids(store.due([agent], now, 9)) for agent, now in [("a", 49), ("a", 50), ("c", 50)]] == [
        [],
        ["a"],
        [],
    ]
    store.claim("a")
    assert not store.due(["a"], 50, 9)


def test_strikes_count_claims_until_a_reply_or_an_orderly_end(store):
    store.submit([(new("a"), [b"0"])])
    for _ in range(3):
        store.release("a", store.claim("a"))
    epoch = store.claim("a")
    store.append(commit("a", 1, b"1", epoch=epoch))
    assert store.info("a").strikes == 4
    store.append(commit("a", 2, b"2", epoch=epoch, turns=1))
    assert store.info("a").strikes == 0


def test_many_logs_are_read_whole_and_unknown_runs_are_left_out(store):
    logs = {f"r{n}": [b"%d.%d" % (n, e) for e in range(n + 1)] for n in range(12)}
    assert store.read_many(list(logs)) == {}
    store.submit([(new(id), events) for id, events in logs.items()])
    assert store.read_many([*logs, "r3", "none", "r1\0", "r\ud800"]) == logs


def test_drafts_belong_to_one_request_and_go_with_their_run(store):
    store.submit([(new("a"), [b"0"]), (new("b"), [b"0"])])
    store.put_drafts([Piece("a", 2, 0, "é\0"), Piece("b", 2, 0, "b"), Piece("none", 2, 0, "x")])
    store.put_drafts([Piece("a", 2, 1, "書"), Piece("a", 4, 0, "next")])
    assert [store.draft("a", 2, after) for after in range(3)] == [["é\0", "書"], ["書"], []]
    assert (store.draft("none", 2, 0), store.read("a")) == ([], [b"0"])
    store.drop_drafts("a")
    assert (store.draft("a", 4, 0), store.draft("b", 2, 0)) == ([], ["b"])
    store.delete(["b"])
    store.submit([(new("b"), [b"0"])])
    assert store.draft("b", 2, 0) == []


def test_labels_match_exactly_and_go_with_their_run(store):
    odd = {"a\"b'": "%_\\", "書": ""}
    labels = {"one": {"t": "1"}, "both": {"t": "1", "u": "2"}, "odd": odd, "near": {"t": "01"}, "none": {}}
    store.submit([(new(id, labels=each), [b"0"]) for id, each in labels.items()])
    assert {info.id: info.labels for info in store.find()} == labels
    for id, found in ("one", ["both", "one"]), ("both", ["both"]), ("odd", ["odd"]):
        assert ids(store.find(labels=labels[id])) == found
    store.delete(list(labels))
    store.submit([(new(id), [b"0"]) for id in labels])
    assert not store.find(labels={"t": "1"})


def test_a_large_deletion_takes_whole_conversations_and_families_or_nothing(store, monkeypatch):
    monkeypatch.setattr(sqlite, "LOT", 2)
    monkeypatch.setattr(sqlite, "STEP_SECONDS", 0)
    runs = [new(f"{chat}#{n}", conversation=chat) for n in (1, 2, 3) for chat in "abcde"]
    store.submit([(run, [b"0"]) for run in runs + [new(f"{run.id}/s", parent=run.id) for run in runs]])
    with pytest.raises(tt.RunConflictError, match="'e'"):
        store.delete(ids(runs)[:-1])
    epoch = store.claim("e#3/s")
    with pytest.raises(tt.RunBusyError):
        store.delete(ids(runs))
    assert len(store.find()) == 15
    store.release("e#3/s", epoch)
    assert (store.delete(ids(runs)), store.find(), store.info("a#1/s")) == (30, [], None)


def test_pruning_spares_a_conversation_that_goes_on_meanwhile(store, monkeypatch):
    agent = Model("ok").agent(name="desk", store=tt.RunStore(store))
    for id in "quiet", "woken":
        agent.conversation(id).send("Hello")
    delete = store.delete

    def overtaken(*args, **options):
        agent.conversation("woken").send("Again")
        return delete(*args, **options)

    monkeypatch.setattr(store, "delete", overtaken)
    assert agent.store.prune(timedelta(0)) == 1
    assert [message.text for message in agent.conversation("woken").messages] == [
        "Hello",
        "ok",
        "Again",
        "ok",
    ]


def test_a_thorough_deletion_leaves_no_byte_however_large_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("trimtab.runs.stores.sqlite_file.REBUILT_BYTES", 0)
    store, file = open_store(tmp_path / "runs.db"), b"AAAsecret" * 999
    store.submit([(new(f"r{n}", labels={"who": f"<{n}>" * 9}), [b"<%d>" % n * 99]) for n in range(300)])
    store.append(commit("r7", 1, event := holding(file)))
    store.put_drafts([Piece("r7", 1, 0, "<7>" * 9)])
    assert store.delete(["r7"], thorough=True) == 1
    kept = b"".join(each.read_bytes() for each in tmp_path.iterdir())
    assert (b"<7><7>" in kept, event[200:240] in kept, b"<8><8>" in kept) == (False, False, True)


def test_events_with_shared_bytes_come_back_byte_for_byte(store):
    one, two = os.urandom(9000), os.urandom(4000)
    whole = holding(one, b"small", two, one)
    events = [whole, whole[:5000], holding(text=whole.decode()), b'{"type":"configured"' + b"\xff" * 5000]
    events += [b'{"type":"configured","setup":{"tools":[%b0]}}' % (b"1, " * 1900), holding(one)]
    store.release("a", store.create(new("a"), events[:2]))
    store.append(commit("a", 2, *events[2:]))
    store.submit([(new("b"), events), (new("c"), events)])
    assert [store.read("a", after) for after in range(7)] == [events[after:] for after in range(7)]
    store.delete(["a"])
    copy_runs(store, other := open_store(":memory:"))
    assert store.read_many(["b", "c"]) == other.read_many(["b", "c"]) == {"b": events, "c": events}


@in_sql
def test_a_file_and_a_set_of_tools_are_stored_once_and_go_with_their_last_run(spec):
    file = tt.Attachment("image/png", os.urandom(100_000))
    look = tt.tool(lambda: file, name="look", description=os.urandom(20_000).hex())
    agent = Model(calls(("look", {})), "ok").agent(name="desk", tools=[look], store=spec)
    runs = agent.map([tt.Message.user(f"Item {n}", file) for n in range(5)], id="m")
    assert shared_count(spec) == 2
    assert ask(spec, "SELECT max(length(body)) FROM trimtab_events")[0][0] < 5000
    agent.store.delete(*ids(runs[1:]))
    messages = agent.load("m/0").messages
    assert messages[0].parts[1] == messages[2].parts[0].attachments[0] == file
    agent.store.delete("m/0")
    assert shared_count(spec) == 0


@in_sql
def test_a_write_that_is_refused_leaves_no_file_behind(store, spec):
    store.create(new("a"), [b"0"])
    assert store.create(new("a"), [holding(b"1" * 9000)]) is None
    assert store.append(commit("a", 0, holding(b"2" * 9000))) is False
    assert shared_count(spec) == 0


@in_sql
@pytest.mark.parametrize(
    "change", ["UPDATE trimtab_shared SET body = 'x'", "UPDATE trimtab_events SET body = 'x'"]
)
def test_an_altered_file_is_caught_on_reading(store, spec, change):
    store.create(new("a"), [holding(b"1" * 9000)])
    ask(spec, change)
    with pytest.raises(tt.StoreError, match="event 1 is missing or was altered"):
        store.read("a")


@in_sql
def test_a_files_last_holder_is_deleted_safely_beside_writers_and_readers(store, spec, monkeypatch):
    monkeypatch.setattr("trimtab.runs.stores.sqlite_file.REBUILT_BYTES", 0)
    event = holding(os.urandom(4000), os.urandom(4000))

    def churn(id):
        for _ in range(40):
            store.submit([(new(str(id)), [event])])
            assert store.read(str(id)) == [event]
            assert store.read(str((id + 1) % 3)) in ([], [event])
            assert store.delete([str(id)]) == 1

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, range(3)))
    assert shared_count(spec) == 0


@pytest.mark.parametrize("verb", ["map", "start_map"])
def test_a_map_holds_no_copy_of_a_file_for_each_item(store, verb, monkeypatch):
    monkeypatch.setattr("trimtab.runs.map.driving._LOT_BYTES", 1_000_000)
    model, file = (
        Model(lambda body: model.sent.clear() or "ok"),
        tt.Attachment("image/png", os.urandom(300_000)),
    )
    agent = model.agent(name="desk", store=tt.RunStore(store))
    agent.run("Warm up.")
    prompts = [tt.Message.user(f"Item {n}", file) for n in range(60)]
    tracemalloc.start()
    try:
        runs = agent.map(prompts, concurrency=1) if verb == "map" else agent.start_map(prompts)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 30 * 300_000 and runs[-1].messages[0] == prompts[-1]


@pytest.mark.parametrize(("verb", "write"), [("send", "create"), ("post", "submit")])
def test_a_message_that_a_deletion_overtakes_begins_the_conversation_anew(store, verb, write, monkeypatch):
    chat = Model("ok").agent(name="desk", store=tt.RunStore(store)).conversation("c")
    chat.send("Forget this")
    real = getattr(store, write)

    def overtaken(*args):
        monkeypatch.setattr(store, write, real)
        assert chat.delete() == 1
        return real(*args)

    monkeypatch.setattr(store, write, overtaken)
    assert getattr(chat, verb)("Hello").id == "c#1"
    assert (ids(store.find()), chat.messages[0].text) == (["c#1"], "Hello")
