"""A map says what it will cost, keeps to its cap, and gives its results as a table."""

import asyncio
import dataclasses
import enum
import threading
import time
from decimal import Decimal

import pandas
import pytest

import trimtab as tt
from tests.support.agents import MODEL, Model, calls, status

# At $0.40 and $1.60 a million, an item costs $0.002.
ITEM, EACH = {"text": "ok", "usage": (1000, 1000)}, Decimal("0.002")
UNPRICED = "openai-chat:made-up-model"


@pytest.fixture(params=["map", "amap"])
def mapped(request):
    if request.param == "map":
        return lambda agent, *args, **options: agent.map(*args, **options)
    return lambda agent, *args, **options: asyncio.run(agent.amap(*args, **options))


def slowly(turn):
    return lambda body: time.sleep(0.005) or turn


def test_the_cap_counts_calls_in_flight_and_earlier_runs_and_loses_nothing(mapped, caplog):
    model, prompts = Model(slowly(ITEM)), [f"go {n}" for n in range(200)]
    agent = model.agent()
    runs = mapped(agent, prompts, id="m", concurrency=64, max_cost=0.1)
    asked = len(model.sent)
    assert 50 <= asked <= 52 and isinstance(runs, list)
    assert [run.id for run in runs] == [f"m/{n}" for n in range(200)]
    assert [run.outcome for run in runs] == ["completed"] * asked + [None] * (200 - asked)
    assert "id='m' and a higher max_cost" in caplog.text
    with pytest.raises(tt.NoAnswerError, match="higher max_cost"):
        _ = runs[-1].answer
    assert runs[-1].messages[0].text == "go 199" and runs.records()[-1]["error"].startswith("stopped")
    assert len(agent.store.list()) == asked  # No worker can find the others.

    mapped(agent, prompts, id="m", max_cost=0.1)
    mapped(agent, {"other": "go"}, id="m", max_cost=0.1)
    assert len(model.sent) == asked
    assert {run.answer for run in mapped(agent, prompts, id="m", max_cost=1)} == {"ok"}
    assert len(model.sent) == 200


@pytest.mark.parametrize("others", [range(100, 200), range(100)], ids=["other keys", "the same keys"])
def test_the_cap_counts_what_another_map_of_its_id_spends_meanwhile(mapped, others):
    def turn(body):
        if body["messages"][0]["content"] == "first":
            agent.map({key: "go" for key in others if key}, id="m", concurrency=1, max_cost=0.1)
        return ITEM

    agent = (model := Model(turn)).agent()
    runs = mapped(agent, ["first", *["go"] * 99], id="m", concurrency=1, max_cost=0.1)
    assert len(model.sent) == 51
    assert sum(run.outcome == "completed" for run in runs) == (51 if 1 in others else 1)


def test_items_that_suddenly_cost_more_do_not_overrun_the_cap():
    def turn(body):
        time.sleep(0.005)
        return {"text": "ok", "usage": (10, 5000 if body["messages"][0]["content"] == "dear" else 1)}

    runs = Model(turn).agent().map(["cheap"] * 100 + ["dear"] * 100, concurrency=64, max_cost=0.05)
    assert 0.05 <= sum(run.cost for run in runs) <= 0.05 + 3 * 0.008


def test_an_item_of_many_turns_is_finished_and_counted():
    def look() -> str:
        return "seen"

    model = Model(*[slowly(calls(("look", {})) | {"usage": (1000, 1000)})] * 19, ITEM)
    runs = model.agent(tools=[look]).map(["go"] * 40, concurrency=32, max_cost=0.2)
    assert {run.outcome for run in runs} == {"completed", None} and 100 <= len(model.sent) <= 140


def test_a_generous_cap_keeps_the_concurrency():
    together = threading.Barrier(16, timeout=20)

    def turn(body):
        if body["messages"][0]["content"] == "meet":
            together.wait()
        return ITEM

    runs = Model(turn).agent().map(["go"] * 3 + ["meet"] * 16, concurrency=16, max_cost=5)
    assert {run.answer for run in runs} == {"ok"}


def test_replies_that_report_no_usage_still_reach_the_cap():
    model = Model({"text": "ok", "usage": None})
    for _ in range(2):
        model.agent().map(["go"] * 100, id="m", max_cost=0.05)
        assert 0 < len(model.sent) < 8


def test_a_model_with_no_price_is_refused_before_anything_starts():
    model = Model(ITEM)
    helper = tt.Agent(UNPRICED, name="helper")
    for agent in model.agent(UNPRICED), model.agent([MODEL, UNPRICED]), model.agent(tools=[helper]):
        with pytest.raises(tt.ConfigurationError, match="made-up-model has no known price"):
            agent.map(["go"], max_cost=1)
        assert not model.sent and not agent.store.list()
    assert model.agent(UNPRICED).estimate(["go"]).cost is None
    prices = {"prices": [tt.Price(input=Decimal(1), output=Decimal(1))]}
    assert (
        Model(ITEM, capabilities={UNPRICED: prices}).agent(UNPRICED).map(["go"], max_cost=1)[0].cost == EACH
    )


@pytest.mark.parametrize("cap", [0, -1, float("nan"), float("inf"), "5", True])
def test_a_cap_that_is_no_sum_is_refused(cap):
    with pytest.raises(tt.ConfigurationError, match="max_cost"):
        Model(ITEM).agent().map(["go"], max_cost=cap)


def test_an_estimate_needs_no_key_and_counts_all_that_is_sent():
    def tokens(prompt, **options):
        return tt.Agent(MODEL, client=tt.Client(env={}), **options).estimate([prompt] * 10).input_tokens / 10

    bare = tokens("word" * 100)
    assert 100 <= bare <= 115 and tokens("字" * 400) > 400
    assert tokens("word" * 100, system="word" * 50) == bare + 50
    assert tokens("word" * 100, answer=Ticket) > bare + 20
    assert tokens(tt.Message.user("word" * 100, tt.Attachment("image/png", b"x" * 10**6))) == bare + 1500


def test_an_estimate_leaves_out_what_is_done_and_learns_from_it():
    model, prompts = Model(ITEM), [f"go {n:02}" for n in range(50)]
    agent = model.agent(max_output_tokens=20)
    before = agent.estimate(prompts, id="m")
    assert (before.items, before.output_tokens, model.sent) == (50, 1000, [])
    assert before.cost == (before.input_tokens * Decimal("0.4") + 1600) / 10**6
    agent.map(prompts[:5], id="m")
    after = asyncio.run(agent.aestimate(prompts, id="m"))
    assert (after.items, after.done, after.input_tokens, after.cost) == (45, 5, 45_000, 45 * EACH)
    assert "45 to ask" in str(after) and "5 finished items" in str(after) and "go 05" in str(after)


class Mood(enum.Enum):
    GOOD = "good"


@dataclasses.dataclass
class Ticket:
    mood: Mood
    cost: int
    tags: list[str] = dataclasses.field(default_factory=list)


def test_records_are_flat_and_alike_and_line_up_with_the_input():
    def turn(body):
        if body["messages"][-1]["content"] == "bad":
            return status(400)
        return status(503) if body["model"] == "gpt-4.1" else ITEM | {"text": '{"mood": "good", "cost": 7}'}

    agent = Model(turn).agent(["openai-chat:gpt-4.1", MODEL], answer=Ticket)
    bad, good = agent.map(pandas.Series(["bad", "fine"], index=[30, 10])).records()
    assert list(bad) == list(good) and good.pop("seconds") >= 0
    assert good == {
        "key": 10,
        "mood": "good",
        "answer_cost": 7,
        "tags": [],
        "error": None,
        "model": MODEL,
        "input_tokens": 1000,
        "output_tokens": 1000,
        "cost": 0.002,
    }
    assert (bad["key"], bad["mood"], bad["error"][:7]) == (30, None, "failed:")
    assert pandas.DataFrame([bad, good])["cost"].dtype == "float64"
    assert Model("ok").agent().map({"a": "go"}).records()[0]["answer"] == "ok"
