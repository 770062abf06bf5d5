"""However a sub-agent stops, nothing is left waiting for a driver that will never come."""

import time

import pytest

import trimtab as tt
from tests.support.agents import Model, advance, calls, first, status

export = tt.tool(lambda: tt.Defer(), name="export")


def delegating(*names):
    return calls(*[(name, {"task": "go"}) for name in names])


@pytest.mark.parametrize("news", ["queued message", "late result"])
def test_a_run_that_its_sub_agent_failed_is_due_after_any_news(news):
    child = Model(first(status(401), "done")).agent(name="child")
    model = Model(calls(("export", {})), delegating("child"), "ok")
    agent = model.agent(name="desk", tools=[export, child], store=":memory:")
    chat = agent.conversation("c")
    chat.send("one")
    run = chat.send("two")
    assert run.outcome == "failed"
    run.provide("c1", "42 rows") if news == "late result" else chat.post("three", queue=True)
    assert [info.id for info in agent.store.backend.due(["desk"], time.time(), 10)] == ["c#1"]
    assert advance(agent, "c#1").outcome == "completed"


def test_a_sub_agent_that_runs_out_of_budget_ends_its_own_sub_agents():
    @tt.tool(approval=True)
    def pay() -> str:
        return "paid"

    leaf = Model(calls(("pay", {}))).agent(name="leaf", tools=[pay])
    spender = Model({"text": "done", "usage": (100, 5)}).agent(name="spender")
    limits = tt.Limits(max_tokens=50, parallel_tools=1)
    middle = Model(delegating("leaf", "spender")).agent(name="middle", tools=[leaf, spender], limits=limits)
    agent = Model(delegating("middle"), "ok").agent(tools=[middle], store=":memory:")
    run = agent.run("go")
    [below] = agent.store.list(parent=run.id)
    assert (run.outcome, below.outcome) == ("completed", "budget_exhausted")
    left = {info.agent: (info.outcome, info.waiting) for info in agent.store.list(parent=below.id)}
    assert left == {"leaf": ("cancelled", 0), "spender": ("completed", 0)}
