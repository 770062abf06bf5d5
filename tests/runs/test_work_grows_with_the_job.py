"""What a small job reads does not grow with all else that is stored. Work is counted, and never timed."""

from contextlib import contextmanager
from unittest import mock

import pytest

import trimtab as tt
from tests.support.agents import Model, calls
from trimtab.fit import media
from trimtab.runs.driver import reader
from trimtab.runs.machine import log
from trimtab.runs.stores import memory
from trimtab.runs.stores.sqlite_file import SqliteFile
from trimtab.testing import ScriptedModel, call


@contextmanager
def counting(owner, name):
    """Yields a list that gains an item with each call."""
    made, real = [], getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args: (made.append(None), real(*args))[1]):
        yield made


def talk(store, messages):
    chat = Model("ok").agent(name="desk", store=store).conversation("c")
    for n in range(messages):
        chat.send(f"message {n}")
    return chat


def test_a_message_in_memory_looks_only_at_the_latest_runs():
    chat = talk(":memory:", 100)
    with counting(memory._Stored, "info") as rows:
        assert chat.send("one more").id == "c#101"
    assert len(rows) < 10


def test_a_follower_reads_a_conversations_runs_many_at_a_time(tmp_path):
    chat = talk(tmp_path / "runs.db", 120)
    with counting(SqliteFile, "query") as queries:
        told = list(chat.follow(wait=False))
    said = [event.message.text for _, event in told if isinstance(event, tt.MessageReceived)]
    assert said == [f"message {n}" for n in range(120)] and len(queries) < 60
    for at in range(0, len(told), 37):
        assert list(chat.follow(told[at][0], wait=False)) == told[at + 1 :]


def test_a_follower_that_is_behind_hears_of_a_deletion():
    chat = talk(":memory:", 120)
    with pytest.raises(tt.UnknownRunError):
        for _, event in chat.follow(wait=False):
            if event == tt.RunStarted("c#10"):
                chat.delete()


def test_sub_agents_in_a_conversation_do_not_each_read_its_log():
    helper = Model("done").agent(name="helper")
    model = Model(calls(*[("helper", {"task": f"task {n}"}) for n in range(100)]), "ok")
    chat = model.agent(tools=[helper], store=":memory:").conversation("c")
    with counting(log, "_decode") as decoded:
        assert chat.send("go").answer == "ok"
    assert model.results() == ["done"] * 100 and len(decoded) < 2000


def test_waiting_sub_agents_are_looked_up_together(tmp_path):
    @tt.tool(approval=True)
    def pay() -> str: ...

    helper = Model(calls(("pay", {}))).agent(name="helper", tools=[pay])
    model = Model(calls(*[("helper", {"task": f"task {n}"}) for n in range(30)]))
    run = model.agent(tools=[helper], store=tmp_path / "runs.db").run("go")
    with counting(SqliteFile, "query") as queries:
        assert len(run.reload().pending) == 30
    assert len(queries) < 40


def test_a_rerun_reads_each_item_once_and_its_records_nothing(tmp_path):
    agent, prompts = Model("ok").agent(store=tmp_path / "runs.db"), [f"row {n}" for n in range(30)]
    first = agent.map(prompts, id="job").records()
    with counting(SqliteFile, "query") as queries:
        assert agent.map(prompts, id="job").records() == first
    assert {each["model"] for each in first} == set(agent.models) and len(queries) < 40


def test_all_runs_with_a_prefix_are_found_with_no_look_at_the_others(tmp_path):
    agent = Model("ok").agent(store=tmp_path / "runs.db")
    agent.start_map([f"row {n}" for n in range(1000)], id="job")
    steps = []
    agent.store.backend._file.use(lambda db: db.set_progress_handler(lambda: steps.append(None), 1))
    assert len(agent.store.list(prefix="job/12")) == 11 and len(steps) < 2000


def test_a_follower_goes_on_from_a_checkpoint_before_its_cursor():
    @tt.tool(read_only=True)
    def look(n: int) -> str:
        return f"{n} " * 20_000

    steps = iter([*[call(look, n) for n in range(40)], "done"])
    model = ScriptedModel(*[lambda body: next(steps) if "tools" in body else "A summary."] * 100)
    agent = tt.Agent(model.name, client=model.client, tools=[look], compact=tt.Compact(at=1000))
    told = list((run := agent.run("go")).follow())
    for at in range(len(told) - 20, len(told)):
        assert list(run.follow(told[at][0])) == told[at + 1 :]
    with counting(log, "_decode") as decoded:
        assert list(run.follow(told[-2][0])) == told[-1:]
    assert len(decoded) < 30 < len(run.events) / 4
    with pytest.raises(tt.UnknownRunError, match="deleted"):
        list(run.follow(told[-2][0].rpartition(".")[0] + ".1"))


def test_paging_through_a_result_reads_the_log_once():
    @tt.tool(read_only=True)
    def look() -> str:
        return "".join(f"{n:09}," for n in range(10_000))

    pages = [call("read_set_aside", id="m2", offset=n * 10_000) for n in range(10)]
    model = ScriptedModel(call(look), *pages, "done")
    agent = tt.Agent(model.name, client=model.client, tools=[look], limits=tt.Limits(tool_result_bytes=2000))
    with counting(reader, "read_log") as reads:
        results = [each.parts[0].content for each in agent.run("go").messages if each.role == "tool"]
    assert [each[:9] for each in results[1:]] == [f"{n * 1000:09}" for n in range(10)] and len(reads) == 1


def test_files_that_are_left_out_are_not_each_compared_with_all_the_others(monkeypatch):
    compared = []

    class Counted(tt.Adjustment, frozen=True):
        def __eq__(self, other):
            compared.append(None)
            return super().__eq__(other)

        def __hash__(self):
            return super().__hash__()

    @tt.tool(read_only=True)
    def save(n: int) -> object:
        return ["Saved.", tt.Attachment("application/zip", b"PK", name=f"{n}.zip")]

    monkeypatch.setattr(media, "Adjustment", Counted)
    model = ScriptedModel(*[call(save, n) for n in range(30)], "done")
    run = tt.Agent(model.name, client=model.client, tools=[save]).run("go")
    assert [each.field for each in run.adjustments].count("history.attachments") == 30 > len(compared)
