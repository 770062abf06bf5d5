import time

import pytest

import trimtab as tt
from tests.support.agents import Model, calls, first, status

PAY = calls(("pay", {}))
DELEGATE = calls(("billing", {"task": "refund A1"}))


def family(body=lambda: "paid", last='{"answer": 5}', limits=None, **options):
    inner, outer = Model(PAY, last), Model(DELEGATE, "done")
    child = inner.agent(name="billing", tools=[tt.tool(body, name="pay", **options)], answer=int)
    return inner, outer, outer.agent(name="desk", tools=[child], limits=limits)


def test_a_sub_agent_is_a_run_of_its_own_and_its_usage_counts(drive):
    inner, outer, parent = family()
    run = drive(parent, id="r")
    assert (run.answer, outer.results(), run.usage.input_tokens, run.turns) == ("done", ["5"], 40, 2)
    assert inner.bodies[0]["messages"][-1]["content"] == "refund A1"
    assert [info.id for info in parent.store.list()] == ["r"]
    assert [(info.agent, info.outcome) for info in parent.store.list(parent="r")] == [
        ("billing", "completed")
    ]


def test_its_approvals_show_on_the_parent(drive):
    paid = []
    _, _, parent = family(lambda: paid.append(1), approval=True)
    run = drive(parent, id="r")
    assert (run.status, [(call.id, call.tool) for call in run.pending]) == ("suspended", [("c1/c1", "pay")])
    assert (run.usage.input_tokens, parent.store.list(waiting=True)[0].waiting) == (20, 1)
    assert run.approve("c1/c1").status == parent.store.list()[0].status == "unattended"
    assert drive.resume(parent, "r").usage.input_tokens == 40 and paid == [1]


def test_uncertain_calls_show_two_levels_up(drive):
    _, _, middle = family(lambda: 1 / 0)
    top = Model(calls(("desk", {"task": "t"})), "all done").agent(tools=[middle])
    run = drive(top, id="r")
    assert [call.id for call in run.uncertain] == ["c1/c1/c1"]
    run.settle("c1/c1/c1", "paid")
    assert drive.resume(top, "r").answer == "all done"


def test_the_parents_budget_stops_the_child():
    inner, outer, parent = family(last=PAY, limits=tt.Limits(max_tokens=60))
    run = parent.run("go")
    assert (run.outcome, len(outer.sent), len(inner.sent)) == ("budget_exhausted", 1, 3)


def test_a_childs_outage_fails_the_parent_so_that_nothing_is_delegated_twice(drive):
    paid = []
    _, outer, parent = family(lambda: paid.append(1), last=first(status(401), '{"answer": 5}'))
    assert drive(parent, id="r").error.status == 401 and len(outer.sent) == 1
    assert drive.resume(parent, "r").answer == "done" and paid == [1]


def test_a_child_with_no_answer_tells_the_parent_what_it_had_done():
    _, outer, parent = family(last="no idea")
    parent.run("go")
    assert "answer_invalid" in outer.results()[0] and "already called pay" in outer.results()[0]


def test_cancelling_the_parent_cancels_the_child():
    _, _, parent = family(approval=True)
    run = parent.run("go", id="r")
    assert run.cancel().pending == []
    assert parent.store.list(parent="r")[0].outcome == "cancelled"
    with pytest.raises(tt.StaleDecisionError):
        run.approve("c1/c1")


def test_a_child_is_neither_deleted_nor_resumed_by_itself():
    inner, _, parent = family(approval=True)
    parent.run("go", id="r").approve("c1/c1")
    child = parent.store.list(parent="r")[0].id
    with pytest.raises(tt.RunConflictError):
        parent.store.delete(child)
    with pytest.raises(tt.RunConflictError, match="Resume its parent"):
        inner.agent(name="billing").resume(child)


def test_a_cancelled_parent_is_listed_with_its_childs_uncertain_call_and_spending():
    _, _, parent = family(lambda: 1 / 0)
    run = parent.run("go", id="r").cancel()
    assert [(info.waiting, info.tokens) for info in parent.store.list(waiting=True)] == [(1, 30)]
    run.settle("c1/c1", "paid")
    assert not parent.store.list(waiting=True)


def test_a_parent_that_drains_during_its_child_is_listed_as_unattended():
    _, _, parent = family(lambda: time.sleep(0.2))
    with parent.stream("go", id="r") as stream:
        next(event for event in stream if isinstance(event, tt.ToolStarted))
    assert parent.store.list()[0].status == stream.run.status == "unattended"
    assert parent.resume("r").answer == "done"


def test_giving_a_sub_agent_options_keeps_it_one():
    child = Model(PAY).agent(name="billing", tools=[tt.tool(lambda: 1, name="pay", approval=True)])
    run = Model(DELEGATE).agent(tools=[tt.tool(child.as_tool(), timeout=30)]).run("go")
    assert [call.id for call in run.pending] == ["c1/c1"]
