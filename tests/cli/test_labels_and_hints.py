"""A map's answers belong to their labels, and a printed next step is one that can be taken."""

import re
import shlex
from pathlib import Path

import pytest

from tests.support.command import answering, last_text, trimtab

MAP = ("map", "in.csv", "{text}")


@pytest.fixture(autouse=True)
def rows(server):
    Path("in.csv").write_text("text\na\nb\n")


def test_a_maps_runs_are_labelled_and_no_owner_gets_anothers_answers(server):
    trimtab(*MAP, "--label", "tenant=acme", "--label", "plan=pro")
    trimtab(*MAP, "--label", "plan=pro", "--label", "tenant=acme")
    assert len(server.requests) == 2
    trimtab(*MAP, "--label", "tenant=bolt")
    trimtab(*MAP)
    assert len(server.requests) == 6
    totals = trimtab("runs", "cost", "--per", "tenant", "--json").json()
    assert [(each["value"], each["runs"]) for each in totals] == [(None, 2), ("acme", 2), ("bolt", 2)]
    assert trimtab("runs", "delete", "--label", "tenant=acme", "--json").json() == {"deleted": 2}
    assert "2 from before" in trimtab(*MAP, "--label", "tenant=bolt").err


@pytest.mark.parametrize("more", [(), ("--dry-run",)])
def test_a_label_that_cannot_be_stored_is_refused_before_anything_is_asked(server, more):
    assert "200" in trimtab(*MAP, "--label", "tenant=" + "x" * 201, *more, code=2).err
    assert not server.requests


SHOP = """
import trimtab as tt

@tt.tool(approval=True)
def refund(order: str) -> str:
    "Pay an order back."
    return "paid"

payer = tt.Agent("groq:mock", name="payer", tools=[refund])
desk: tt.Agent[str] = tt.Agent("groq:mock", name="desk", tools=[payer])
"""


@pytest.fixture
def shop(server):
    def handler(request):
        if request.json["messages"][-1]["role"] == "tool":
            return answering(request, text=last_text(request))
        name = request.json["tools"][0]["function"]["name"]
        return answering(request, calls=[("call_1", name, {"task" if name == "payer" else "order": "A1"})])

    server.handler = handler
    Path("my shop.py").write_text(SHOP)


def resume_command(done):
    return shlex.split(re.search(r"trimtab (runs resume .*)", done.out + done.err)[1])


def test_a_sub_agents_run_goes_on_through_its_parent(shop):
    trimtab("run", "my shop.py:desk", "Refund", "--id", "7", code=3)
    (child,) = trimtab("runs", "list", "--parent", "7", "--json").json()
    command = resume_command(trimtab("runs", "approve", child["id"], "c1"))
    assert command[2:] == ["MODULE:AGENT", "7"]
    assert trimtab(*command[:2], "my shop.py:desk", "7").out == "paid"


def test_the_hint_gives_the_agents_name(shop):
    trimtab("run", "my shop.py:payer", "Refund", "--id", "7", code=3)
    done = trimtab("runs", "approve", "7", "c1")
    assert resume_command(done)[2] == "MODULE:AGENT" and "the agent 'payer'" in done.err


@pytest.mark.parametrize("command", [MAP, ("chat", "--id", "talk")])
def test_a_run_that_has_no_module_goes_on_by_the_command_that_made_it(server, command):
    server.handler = lambda request: (400, {}, b'{"error": {"message": "Bad"}}')
    trimtab(*command, stdin="Hi\n", code=1)
    shown = trimtab("runs", "show", trimtab("runs", "list", "--json").json()[0]["id"]).out
    assert f"`trimtab {command[0]}` command again" in shown and "MODULE:AGENT" not in shown
