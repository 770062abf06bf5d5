"""What one run of a conversation leaves behind reaches those after it, at no cost that grows with them."""

import json
import time
from unittest import mock

import pytest

import trimtab as tt
from tests.runs.test_compaction import is_summary
from tests.support.agents import Model, calls, first, status
from trimtab.runs import journal
from trimtab.runs.machine import log


def test_an_export_reads_each_event_a_few_times():
    agent = Model("ok").agent(name="desk", store=":memory:")
    chat = agent.conversation("c")
    for n in range(100):
        chat.send(f"message {n}")
    with mock.patch.object(log, "_decode", wraps=log._decode) as decode:
        records = [json.loads(line) for line in agent.store.export()]
    assert [(each["answer"], len(each["messages"])) for each in records] == [("ok", 2)] * 100
    assert decode.call_count <= 4 * sum(len(each["events"]) for each in records)


def test_a_follower_does_not_go_on_into_a_new_conversation_of_the_same_id():
    chat = Model("ok").agent(name="desk", store=":memory:").conversation("c")
    chat.post("old")
    following = chat.follow()
    assert [type(next(following)[1]) for _ in range(2)] == [tt.RunStarted, tt.MessageReceived]
    chat.delete()
    chat.send("new")
    with pytest.raises(tt.UnknownRunError, match="deleted"):
        next(following)


@pytest.mark.parametrize("way", ["send", "post"])
def test_a_switch_of_model_lasts_however_the_next_message_comes(way):
    model = Model(first(status(401), "ok"))
    agent = model.agent(name="desk", store=":memory:")
    chat = agent.conversation("c")
    agent.resume(chat.send("one").id, model="openai-chat:gpt-4o-mini")
    agent.resume(getattr(chat, way)("two").id)
    agent.using(model="openai-chat:gpt-4o").conversation("c").send("three")
    assert [body["model"] for body in model.bodies[1:]] == ["gpt-4o-mini", "gpt-4o-mini", "gpt-4o"]


def test_no_summary_drops_a_call_that_its_runs_end_cut_off():
    def reply(body):
        last = body["messages"][-1]["content"]
        if last == "go":
            return calls(("export", {}), ("helper", {"task": "pay"}), ("ask_user", {"question": "Well?"}))
        return "words " * 300

    def export() -> tt.Defer:
        return tt.Defer()

    helper = Model(calls(("export", {}))).agent(name="helper", tools=[export])
    model = Model(lambda body: "A summary." if is_summary(body) else reply(body))
    tools = [export, helper, tt.ask_user]
    agent = model.agent(name="desk", tools=tools, store=":memory:", compact=tt.Compact(at=1500))
    chat = agent.conversation("c")
    chat.send("go").cancel()
    for _ in range(10):
        journal._kept.clear()
        chat.send("hello")
    sent = model.sent[-1].decode()
    assert "tool_calls" not in sent
    assert (sent.count("- export("), sent.count("- helper("), sent.count("- ask_user(")) == (1, 1, 0)


@pytest.mark.parametrize("between", [0, 2])
@pytest.mark.parametrize("tool", ["nap", "helper"])
def test_with_no_worker_the_next_send_brings_a_timer_that_has_run_out(store_url, tool, between):
    def nap(task: str) -> tt.Defer:
        return tt.Defer(seconds=600, default="Time is up.")

    helper = Model(calls(("nap", {"task": "x"})), "ok").agent(name="helper", tools=[nap])
    model = Model(calls((tool, {"task": "x"})), "ok")
    chat = model.agent(name="desk", tools=[nap, helper], store=store_url).conversation("c")
    for _ in range(2 + between):
        chat.send("hello")
    journal._kept.clear()
    real = time.time
    with mock.patch("time.time", lambda: real() + 601):
        assert chat.send("Well?").outcome == "completed"
        late, last = [each["content"] for each in model.bodies[-1]["messages"][-2:]]
        assert late.endswith("Time is up.") and last == "Well?"
        chat.send("Thanks.")
    assert model.sent[-1].count(b"Time is up.") == 1


def test_deferred_calls_are_listed_oldest_first():
    def export(report: str) -> tt.Defer:
        return tt.Defer()

    model = Model(calls(("export", {"report": "a"})), calls(("export", {"report": "b"})))
    chat = model.agent(tools=[export]).conversation("c")
    chat.send("One.")
    assert [call.arguments["report"] for call in chat.send("Another.").deferred] == ["a", "b"]


def test_a_call_that_is_left_under_way_is_listed_while_its_turn_is_still_open():
    def export() -> tt.Defer:
        return tt.Defer()

    @tt.tool(approval=True)
    def pay() -> str:
        return "paid"

    payer = Model(calls(("pay", {}))).agent(name="payer", tools=[pay])
    model = Model(calls(("export", {}), ("payer", {"task": "Pay."})))
    chat = model.agent(tools=[export, payer.as_tool()]).conversation("c")
    chat.send("One.")
    run = chat.send("Another.")
    assert [call.tool for call in (*run.deferred, *run.pending)] == ["export", "pay"]
