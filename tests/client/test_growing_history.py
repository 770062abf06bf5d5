"""A run adds each turn to the body before it. That must give the bytes that encoding all of it would."""

import pytest

import trimtab as tt
from tests.support.agents import MODELS, Model, calls


def look_up(step: int) -> str:
    """Look up one step."""
    return f"step {step}"


@pytest.mark.parametrize("name", MODELS.values())
def test_after_turns_that_had_to_be_translated(name):
    foreign = tt.Message("assistant", (tt.Reasoning("Hm."), tt.ToolCall("odd id!", "look_up", '{"step": 0}')))
    earlier = [tt.Message.user("Go"), foreign, tt.Message.tool_result("odd id!", "step 0")]
    model = Model(None, *[calls(("look_up", {"step": step})) for step in (1, 2, 3)], "Done.")
    run = model.agent(name, tools=[look_up], store=":memory:").run(earlier)
    rebuilt = [run.request(turn) for turn in (1, 2, 3, 4)]
    assert model.sent == [plan.content for plan in rebuilt]
    assert all(b"Hm." not in body for body in model.sent)
    assert all("history" in [change.field for change in plan.adjustments] for plan in rebuilt)
