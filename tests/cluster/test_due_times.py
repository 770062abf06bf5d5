"""Temporal's workers keep the due times that `tt.Worker` keeps, and serve conversations."""

import asyncio
import contextlib
import threading
import time

import httpx
import pytest
from temporalio.client import Client

import trimtab as tt
from tests.agui.test_what_a_browser_may_do import PAY, Site, answer
from tests.support.agents import Model, calls, first, status
from tests.support.cluster import sql
from tests.support.inspector import served
from tests.support.stores import eventually
from trimtab.temporal import relay, serve

pytestmark = pytest.mark.cluster


@pytest.fixture
def temporal_worker(temporal, monkeypatch):
    monkeypatch.setattr(relay, "OVERDUE_SECONDS", 600)  # So that a sweep cannot cover for a missed wake-up.

    @contextlib.contextmanager
    def serving(agents):
        async def main():
            stop, client = asyncio.Event(), await Client.connect(temporal.address)
            task = asyncio.create_task(serve(agents, client=client, stop=stop))
            await asyncio.to_thread(done.wait)
            stop.set()
            await task

        done, thread = threading.Event(), threading.Thread(target=lambda: asyncio.run(main()))
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    return serving


@pytest.fixture(params=["temporal", "embedded"])
def worker(request):
    return request.getfixturevalue("temporal_worker") if request.param == "temporal" else tt.Worker


def finished(agent, id):
    eventually(lambda: (info := agent.store.backend.info(id)) and info.status == "finished", 20)
    return agent.load(id)


def nap(seconds):
    return tt.tool(lambda: tt.Defer(seconds=seconds, default="woke"), name="nap")


def test_timers_expiries_and_back_off_end_on_time_and_not_before(url, worker):
    asked = []
    outage = first(status(503, retry_after="1"), status(503, retry_after="1"), "done")
    turns = calls(("nap", {})), calls(("pay", {})), lambda body: asked.append(time.time()) or outage(body)
    model, pay = Model(*turns, retries=0), tt.tool(lambda: "paid", name="pay", approval=True)
    agent = model.agent(name="desk", tools=[nap(1), pay], limits=tt.Limits(approval_seconds=1), store=url)
    with worker([agent]):
        began = time.time()
        agent.start("go", id="r")
        assert finished(agent, "r").answer == "done"
    assert model.results()[0] == "woke" and "paid" not in model.results()
    assert asked[0] >= began + 2 and asked[1] >= asked[0] + 1 and asked[2] >= asked[1] + 1


def test_a_sub_agents_timer_and_a_provided_value_wake_the_parent(url, worker):
    inner = Model(calls(("nap", {})), "rested").agent(name="sleeper", tools=[nap(1)])
    model = Model(calls(("sleeper", {"task": "rest"})), calls(("nap", {})), "done")
    agent = model.agent(name="desk", tools=[inner, nap(3600)], store=url)
    with worker([agent]):
        agent.start("go", id="r")
        run = eventually(lambda: (run := agent.load("r")).turns == 2 and run.deferred and run, 20)
        run.provide(run.deferred[0].id, "early")
        assert finished(agent, "r").answer == "done"
    assert model.results() == ["rested", "early"]


def test_posted_and_queued_messages_are_each_answered_once(url, worker):
    paid = []
    pay = tt.tool(lambda: paid.append(1), name="pay", approval=True)
    agent = Model("hello", calls(("pay", {})), "paid", "bye").agent(name="desk", tools=[pay], store=url)
    chat = agent.conversation("c")
    with worker([agent]):
        assert finished(agent, chat.post("Hi", id="m1").id).answer == "hello"
        run = chat.post("Pay", id="m2").wait(20)
        chat.post("Bye", id="m3", queue=True)
        run.approve(run.pending[0].id)
        assert finished(agent, "c#3").answer == "bye"
    assert [m.text for m in chat.messages if m.role == "user"] == ["Hi", "Pay", "Bye"] and paid == [1]


def test_a_timer_that_a_conversation_went_on_without_still_joins_it(url, worker):
    agent = Model(calls(("nap", {})), "meanwhile", "at last").agent(name="desk", tools=[nap(3)], store=url)
    chat = agent.conversation("c")
    with worker([agent]):
        assert chat.send("Rest").deferred  # It begins outside the workers, and the post hands it over.
        chat.post("Still there?")
        assert finished(agent, "c#2").answer == "at last"
    assert "woke" in chat.messages[-2].text


def test_runs_whose_workflows_were_lost_are_swept_up(url, temporal, temporal_worker, monkeypatch):
    monkeypatch.setattr(relay, "OVERDUE_SECONDS", 0.5)
    agent = Model(calls(("nap", {})), "done").agent(name="desk", tools=[nap(3)], store=url)

    async def terminate():
        name = relay.workflow_id(agent.store.backend.outbox.store_id(), "asleep")
        await (await Client.connect(temporal.address)).get_workflow_handle(name).terminate()

    agent.run("go", id="never-submitted")
    agent.start("go", id="unheard")
    sql(url, "DELETE FROM trimtab_outbox")
    with temporal_worker([agent]):
        assert agent.start("go", id="asleep").wait(20).deferred
        asyncio.run(terminate())
        assert [finished(agent, id).answer for id in ("asleep", "unheard")] == ["done", "done"]
    assert agent.load("never-submitted").turns == 1


def test_a_message_held_up_by_a_run_that_began_elsewhere_is_answered(url, temporal_worker):
    pay = tt.tool(lambda: 1 / 0, name="pay")
    chat = Model(calls(("pay", {})), "at last").agent(name="desk", tools=[pay], store=url).conversation("c")
    chat.send("Pay").cancel()
    run = chat.post("Well?")
    with temporal_worker([Model("at last").agent(name="desk", store=url)]):
        assert run.settle("c1", "paid").wait(10).answer == "at last"


def test_a_browsers_decision_wakes_a_run_that_began_elsewhere(url, temporal_worker):
    site = Site(PAY, "Done.", store=url)
    site.agent.conversation("ana:t").send("Pay")
    body = {"threadId": "t", "runId": "r", "messages": [], "resume": answer(site.asked(), {"approved": True})}
    with temporal_worker([site.agent]), served(site.http.app) as address:
        with httpx.stream("POST", address, json=body, headers={"user": "staff"}):
            assert finished(site.agent, "ana:t#1").answer == "Done."
