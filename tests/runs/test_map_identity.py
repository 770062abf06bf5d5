"""A map that is run again gives stored answers only to the question that they answered."""

import pytest

import trimtab as tt
from tests.support.agents import MODELS, Model, status

CUT = {"text": "Half", "finish": "length"}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": MODELS["messages"]}, "model"),
        ({"system": "Be rude."}, "system prompt"),
        ({"answer": int}, "answer type"),
        ({"temperature": 1}, "temperature"),
        ({"reasoning": "high"}, "reasoning"),
        ({"tools": [tt.tool(lambda: 1, name="look")]}, "set of tools"),
    ],
)
def test_another_question_under_the_same_id_is_a_conflict(change, named):
    model = Model("ok")
    model.agent().map(["a"], id="eval")
    for again in (model.agent(**change).map, model.agent(**change).start_map):
        with pytest.raises(tt.RunConflictError, match=f"'eval/0' was answered with another {named}"):
            again(["a", "b"], id="eval")
    assert len(model.sent) == len(model.agent().store.list()) == 1


@pytest.mark.parametrize(
    "change", [{"max_output_tokens": 200}, {"model": [MODELS["chat"], MODELS["messages"]]}]
)
@pytest.mark.parametrize("bad", [CUT, "no number"])
def test_a_higher_cap_or_another_fallback_retries_only_what_had_no_answer(change, bad):
    options = {"answer": int, "answer_attempts": 1, "max_output_tokens": 100}
    before = Model(lambda body: bad if body["messages"][-1]["content"] == "b" else '{"answer": 1}')
    for _ in range(2):
        assert before.agent(**options).map(["a", "b"], id="m")[1].outcome != "completed"
    after = Model('{"answer": 2}')
    runs = after.agent(**options | change).map(["a", "b"], id="m")
    assert ([run.answer for run in runs], len(before.sent), len(after.sent)) == ([1, 2], 2, 1)
    assert [message.text for message in runs[1].messages] == ["b", '{"answer": 2}'] and runs[1].turns == 2


def test_a_wrong_model_that_answered_nothing_can_be_changed():
    Model(status(400)).agent().map(["a"], id="m")
    assert Model("ok").agent(MODELS["messages"]).map(["a"], id="m")[0].answer == "ok"


def test_a_table_is_refused_and_a_column_is_keyed_by_its_index():
    import pandas

    table, agent = pandas.DataFrame({"text": ["a", "b"]}, index=[17, 4]), Model("ok").agent()
    for misread in (table, {"a", "b"}, pandas.Series(["a", None])):
        with pytest.raises(tt.ConfigurationError):
            agent.map(misread)
    assert [run.id for run in agent.map(table["text"], id="m")] == ["m/17", "m/4"]


def test_a_column_that_cannot_be_mapped_says_how_to_mend_it():
    import pandas

    for column, advice in [
        (pandas.Series(["a", None]), "dropna"),
        (pandas.Series(["a", None], dtype="string"), "dropna"),
        (pandas.Series(["a", "b"], index=[0, 0]), "reset_index"),
        (pandas.Series(["a"], index=["two\nlines"]), "The key 'two.*reset_index"),
    ]:
        with pytest.raises(tt.ConfigurationError, match=advice):
            Model("ok").agent().map(column)


def test_an_empty_id_is_refused():
    with pytest.raises(tt.ConfigurationError, match="cannot be a run's id"):
        Model("ok").agent().start_map(["a"], id="")
