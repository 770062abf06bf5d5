"""A fork's summaries list the calls that its original had made, so that its model repeats none."""

import json

import pytest

import trimtab as tt
from tests.support.agents import Model, calls


def pay(amount: int) -> str:
    return "paid"


def reply(body):
    last = body["messages"][-1]
    if "<conversation>" in last["content"]:
        return "A summary."
    if last["role"] == "user" and last["content"].startswith("Pay"):
        return calls(("pay", {"amount": int(last["content"].split()[1])}))
    if last["role"] == "user" and last["content"] == "List them.":
        return calls(("read_set_aside", {"id": "effects"}))
    return "words " * 300


@pytest.mark.parametrize("twice", [False, True])
def test_a_fork_that_is_summarised_lists_the_originals_calls(twice):
    model = Model(reply)
    agent = model.agent(tools=[pay])
    for text in ["Pay 5", "Hello", "Hello", "Hello", "Bye"]:
        run = agent.conversation("c").send(text)
    run = agent.fork(run.id, turn=1) if twice else run
    fork = model.agent(tools=[pay], compact=tt.Compact(at=1200)).fork(run.id, turn=1)
    sent = json.dumps(model.bodies[-1]["messages"])
    assert "A summary." in sent and "pay(" in sent
    assert fork.messages == agent.conversation("c").messages


def test_a_fork_can_read_the_whole_list():
    model = Model(reply)
    agent = model.agent(tools=[pay], compact=tt.Compact(at=1200))
    for text in [*[f"Pay {10**17 + n}" for n in range(30)], "List them."]:
        run = agent.conversation("c").send(text)
    whole = model.results()[-1]
    assert whole.count("pay(") == 30
    fork = agent.fork(run.id, turn=1)
    assert [m for m in fork.messages if m.role == "tool"][-1].parts[0].content == whole
    assert agent.fork(fork.id, turn=1).messages == fork.messages
