"""A map through the batch APIs: each item is paid for once, whatever happens in between."""

import asyncio
import json
import threading
import time
from collections import Counter
from decimal import Decimal
from pathlib import Path

import pytest

import trimtab as tt
from tests.support.agents import until
from tests.support.batches import KEY, MODELS, BatchServer, prompt_of
from tests.support.inspector import Visitor
from trimtab.providers import batches as providers
from trimtab.runs.map import batches
from trimtab.wire.batches import OpenAIBatchCodec

OPENAI, _, CLAUDE, GEMINI = MODELS
PROMPTS = ["a", "b", "c"]
ANSWERS = ["re: a", "re: b", "re: c"]
ONCE = Counter(PROMPTS)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(batches, "FIRST_PAUSE", 0.005)
    monkeypatch.setattr(providers, "SETTLE_SECONDS", 0)
    with BatchServer() as server:
        yield server


@pytest.fixture
def make(server, tmp_path):
    def make(model=OPENAI, **options):
        options.setdefault("client", tt.Client(**server.options))
        return tt.Agent(model, name="labeller", store=tmp_path / "runs.db", **options)

    return make


def answers(runs):
    return [run.answer for run in runs]


def sizes(server):
    return [len(batch.bodies) for batch in server.batches.values()]


def leave(agent, server, prompts=PROMPTS, **options):
    server.held = True
    runs = agent.map(prompts, id="m", batch=True, wait=False, **options)
    server.held = False
    return runs


@pytest.mark.parametrize("model", MODELS)
def test_a_batch_gives_the_same_answers_at_half_the_price(server, make, model):
    agent, server.polls = make(model, max_output_tokens=32_000), 2
    runs = agent.map(PROMPTS, id="m", batch=True)
    assert (answers(runs), server.billed, sizes(server)) == (ANSWERS, ONCE, [3])
    assert answers(agent.map(PROMPTS, id="m", batch=True)) == ANSWERS and server.billed == ONCE
    assert runs[0].cost * 2 == agent.run("a").cost > 0 and (runs[0].turns, runs[0].dropped) == (1, 0)
    [sent] = server.batches.values()
    assert {prompt_of(body): body for body in sent.bodies.values()}["b"] == json.loads(
        runs[1].request(1).content
    )


def test_amap_runs_tools_between_rounds(server, make):
    seen = []

    async def look(word: str) -> str:
        seen.append((word, asyncio.get_running_loop()))
        return f"seen {word}"

    def answer(body):
        said = prompt_of(body)
        return {"text": said} if "seen" in said else {"calls": [("c1", "look", json.dumps({"word": said}))]}

    async def main():
        return await make(tools=[look]).amap(PROMPTS, batch=True), asyncio.get_running_loop()

    server.answer = answer
    runs, loop = asyncio.run(main())
    assert answers(runs) == ["seen a", "seen b", "seen c"] and sizes(server) == [3, 3]
    assert Counter(seen) == Counter((word, loop) for word in PROMPTS)


def test_items_are_split_to_the_limits(server, make, monkeypatch):
    monkeypatch.setattr(OpenAIBatchCodec, "limits", (4, 10_000))
    prompts = [str(n) for n in range(10)] + ["x" * 6000, "y" * 6000]
    assert answers(make().map(prompts, batch=True, concurrency=1)) == [f"re: {each}" for each in prompts]
    assert sizes(server) == [4, 4, 3, 1] and server.billed == Counter(prompts)


@pytest.mark.parametrize("model", [OPENAI, CLAUDE, GEMINI])
def test_expired_and_refused_items_go_again_but_not_for_ever(server, make, model):
    server.fates = {"a": ["expired", "invalid"], "b": ["overloaded"], "c": ["expired"] * 9}
    runs = make(model).map(PROMPTS, batch=True)
    assert [run.outcome for run in runs] == ["completed", "completed", "failed"]
    assert sizes(server) == [3, 3, 2] and server.billed == Counter("ab") and "expired" in str(runs[2].error)


def test_an_item_with_no_result_may_have_been_billed_and_does_not_go_again(server, make):
    server.fates = {"b": ["missing"]}
    assert [run.outcome for run in make().map(["a", "b"], batch=True)] == ["completed", "failed"]
    assert sizes(server) == [2]


def test_an_invalid_answer_is_corrected_in_the_next_batch(server, make):
    server.answer = lambda body: {"text": "no" if prompt_of(body) == "b" else '{"answer": 1}'}
    assert answers(make(answer=int).map(PROMPTS, batch=True)) == [1, 1, 1] and sizes(server) == [3, 1]


@pytest.mark.parametrize("batch", [True, False])
def test_one_can_leave_and_come_back_with_or_without_batch(server, make, batch):
    runs = leave(make(), server)
    assert [run.status for run in runs] == ["suspended"] * 3 and "batch_1" in runs[2].explain()
    assert [info.status for info in make().store.list()] == ["suspended"] * 3
    assert make().estimate([*PROMPTS, "d"], id="m").items == 1
    assert answers(make().map([*PROMPTS, "d"], id="m", batch=batch)) == [*ANSWERS, "re: d"]
    assert server.billed == Counter("abcd") and sizes(server) == [3, 1][: 1 + batch]


def test_nothing_else_asks_for_an_item_that_is_in_a_batch(server, make):
    leave(agent := make(), server)
    with tt.Worker(agent):
        agent.start_map(PROMPTS, id="m")
        assert agent.start("other").wait().answer == "re: other"
    left = agent.run("a", id="m/0"), agent.resume("m/1"), agent.resume("m/2", model=CLAUDE)
    assert [run.status for run in left] == ["suspended"] * 3
    assert answers(agent.map(PROMPTS, id="m")) == ANSWERS and server.billed == ONCE + Counter(["other"])


def test_maps_at_once_pay_once(server, make):
    prompts, got = [str(n) for n in range(60)], []

    def work(batch):
        got.append(answers(make().map(prompts, id="m", batch=batch)))

    threads = [threading.Thread(target=work, args=(batch,)) for batch in (True, True, False)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert got == [[f"re: {each}" for each in prompts]] * 3 and server.billed == Counter(prompts)


@pytest.mark.parametrize("model", [OPENAI, CLAUDE, GEMINI])
@pytest.mark.parametrize("fault", ["lost", "500", "dropped", "429", "failed"])
def test_a_submit_that_goes_wrong_is_paid_for_once(server, make, model, fault):
    server.creates = [fault]
    assert answers(make(model).map(PROMPTS, batch=True)) == ANSWERS and server.billed == ONCE


def test_a_provider_that_keeps_refusing_stops_the_map_and_holds_nothing(server, make):
    server.creates = ["429"] * 9
    with pytest.raises(tt.ModelError):
        make().map(PROMPTS, id="m", batch=True)
    assert [run.dropped for run in make().map(PROMPTS, id="m")] == [0] * 3 and server.billed == ONCE


def test_a_batch_that_is_gone_is_sent_again_only_on_a_persons_word(server, make):
    leave(make(), server)
    server.batches.clear()
    for batch in (True, False):
        runs = make().map(PROMPTS, id="m", batch=batch)
        assert all("resend=True" in run.explain() for run in runs) and server.billed == ONCE
    assert answers(make().map(PROMPTS, id="m", batch=True, resend=True)) == ANSWERS
    assert server.billed == ONCE + ONCE


def test_a_map_that_leaves_a_lost_batch_says_so(server, make, caplog):
    leave(make(), server)
    assert not caplog.text
    server.batches.clear()
    assert {run.status for run in make().map(PROMPTS, id="m", batch=True)} == {"suspended"}
    assert caplog.text.count("batch_1 may have been paid for") == 1


def test_the_items_of_a_lost_batch_wait_for_a_person(server, make):
    leave(agent := make(), server)
    assert not agent.store.list(waiting=True)
    ours, server.batches = server.batches, {}
    agent.map(PROMPTS, id="m")
    assert sorted(info.id for info in agent.store.list(waiting=True)) == ["m/0", "m/1", "m/2"]
    assert Visitor(store=agent.store).get("inbox").words.count("batch_1 may have been paid for") == 3
    server.batches, server.held = ours, True
    agent.map(PROMPTS, id="m", wait=False)
    assert not agent.store.list(waiting=True)


def test_an_item_that_a_batch_left_out_says_how_to_get_it(server, make):
    server.fates = {"b": ["missing"]}
    assert "Run its map again" in make(CLAUDE).map(PROMPTS, id="m", batch=True).records()[1]["error"]
    assert answers(make(CLAUDE).map(PROMPTS, id="m", batch=True)) == ANSWERS


def test_another_accounts_list_does_not_prove_that_a_batch_was_never_made(server, make):
    server.creates = ["lost"]
    leave(make(), server)
    other = tt.Client(**server.options | {"api_keys": {"openai": KEY + "-other"}})
    ours, server.batches = server.batches, {}
    assert all("resend=True" in run.explain() for run in make(client=other).map(PROMPTS, id="m", batch=True))
    server.batches = ours
    assert answers(make().map(PROMPTS, id="m")) == ANSWERS and server.billed == ONCE


def test_a_sender_that_was_taken_for_dead_sends_nothing(server, make, monkeypatch):
    def meanwhile(self, group):
        monkeypatch.setattr(batches.Courier, "_submit", submit)
        monkeypatch.setattr(batches, "_SENDER_SECONDS", 0)
        make().map(PROMPTS, id="m", batch=True)
        submit(self, group)

    submit = batches.Courier._submit
    monkeypatch.setattr(batches.Courier, "_submit", meanwhile)
    assert answers(make().map(PROMPTS, id="m", batch=True)) == ANSWERS and server.billed == ONCE


def test_resend_leaves_a_batch_that_can_be_found(server, make):
    leave(make(), server)
    assert answers(make().map(PROMPTS, id="m", batch=True, resend=True)) == ANSWERS and server.billed == ONCE


def test_a_cancelled_or_deleted_item_does_not_lose_the_others(server, make, monkeypatch):
    server.creates = ["lost"]
    runs = leave(agent := make(CLAUDE), server, concurrency=1)
    agent.store.delete(runs[0].id)
    runs[1].cancel()
    monkeypatch.setattr(batches, "_SENDER_SECONDS", 0)
    left = agent.map({1: "b", 2: "c"}, id="m")
    assert (left[0].outcome, left[1].answer, server.billed) == ("cancelled", "re: c", ONCE)


def test_a_reply_is_not_taken_for_the_answer_to_another_question(server, make):
    leave(make(system="Be kind."), server)
    with pytest.raises(tt.RunConflictError, match="asked with another system prompt"):
        make(system="Be rude.").map(PROMPTS, id="m", batch=True)


def test_the_wait_is_not_time_worked(server, make, monkeypatch):
    leave(agent := make(limits=tt.Limits(max_seconds=100)), server)
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 86_400)
    assert [row["seconds"] < 100 and row["answer"] for row in agent.map(PROMPTS, id="m").records()] == ANSWERS


def test_a_cancelled_amap_leaves_its_batch_to_be_fetched(server, make):
    async def main():
        task = asyncio.create_task(make().amap(PROMPTS, id="m", batch=True))
        await asyncio.to_thread(until, lambda: server.batches)
        task.cancel()
        await asyncio.wait([task])

    server.held = True
    asyncio.run(main())
    server.held = False
    assert answers(make().map(PROMPTS, id="m")) == ANSWERS and server.billed == ONCE


@pytest.mark.parametrize("model", [OPENAI, CLAUDE, GEMINI])
def test_headers_go_with_every_request(server, make, model):
    make(model, headers={"x-team": "data"}).map(PROMPTS, batch=True)
    assert {request.headers.get("x-team") for request in server.requests} == {"data"}


def test_each_account_gets_one_batch(server, make):
    def client(ctx):
        keys = {"openai": server.options["api_keys"]["openai"] + str(int(ctx.run_id[-1:] or 0) % 2)}
        return tt.Client(**server.options | {"api_keys": keys})

    assert answers(make(client=client).map(PROMPTS, batch=True)) == ANSWERS and sorted(sizes(server)) == [
        1,
        2,
    ]


def test_what_cannot_work_is_refused_before_anything_is_stored(server, make):
    with pytest.raises(tt.ConfigurationError, match="cannot send batches to groq"):
        make([OPENAI, "groq:llama-3.3-70b-versatile"]).map(PROMPTS, batch=True)
    with pytest.raises(tt.ConfigurationError, match="needs an id"):
        make().map(PROMPTS, batch=True, wait=False)
    assert not make().store.list() and not server.requests


def test_an_estimate_is_halved(make):
    assert make().estimate(PROMPTS, batch=True).cost * 2 == make().estimate(PROMPTS).cost > 0


def test_the_cap_counts_what_is_in_batches(server, make):
    agent, prompts = make(max_output_tokens=10), [str(n) for n in range(60)]
    each = agent.map(["x"], batch=True)[0].cost
    for _ in range(3):
        leave(agent, server, prompts, max_cost=20 * each)
    assert len(server.batches) == 2
    runs = agent.map(prompts, id="m", batch=True, max_cost=20 * each)
    assert 20 * each <= sum(run.cost for run in runs) <= 23 * each
    server.batches.clear()
    assert answers(agent.map(prompts, id="m", batch=True, max_cost=Decimal(5))) and len(server.batches) == 1
    assert server.billed == Counter([*prompts, "x"])


def test_very_long_replies_do_not_take_a_first_batch_past_the_cap(server, make):
    server.answer = lambda body: {"text": "ok", "usage": (10, 30_000)}
    runs = make().map([str(n) for n in range(40)], batch=True, max_cost=1)
    assert 1 <= sum(run.cost for run in runs) <= 1 + 3 * runs[0].cost


def test_a_cap_that_other_items_hold_does_not_hang_the_map(server, make):
    leave(make(), server, max_cost=0.01)
    [run] = make().map({"new": "d"}, id="m", max_cost=0.01)
    assert "Batches hold" in run.explain() and server.billed == ONCE


def test_the_manuals_example(server, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", server.options["api_keys"]["openai"])
    monkeypatch.setenv("OPENAI_BASE_URL", server.options["base_urls"]["openai"])
    page = (Path(__file__).parents[2] / "docs/batches.md").read_text("utf-8")
    exec(page.split("```python")[1].split("```")[0], {})
    assert "'re: It broke.'" in capsys.readouterr().out and sizes(server) == [2]
