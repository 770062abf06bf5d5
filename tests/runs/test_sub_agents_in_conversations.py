"""A message reaches a sub-agent's calls just as it does the run's own."""

import shutil
import time
from datetime import timedelta
from unittest import mock

import pytest

import trimtab as tt
from tests.runs.test_races import Died, Racing, die
from tests.support.agents import Model, calls, until
from tests.support.crashes import clerk
from tests.support.version_1 import FIXTURES
from trimtab.runs.journal import amend
from trimtab.runs.machine import log


def told(chat, text):
    return str(chat.messages).count(text)


def test_its_deferred_call_holds_nothing_up_and_the_result_joins_later(store_url):
    agent = clerk(store_url, effects := [], [])
    chat = agent.conversation("c")
    [call] = chat.send("m1 helper:export").deferred
    run = chat.send("m2 ")
    assert (run.id, run.outcome, [each.id for each in run.deferred]) == ("c#1", "completed", [call.id])
    assert told(chat, "A call of this sub-agent is under way") == 1
    assert chat.send("m3 ").outcome == "completed"

    # It is listed and spared meanwhile, and what the sub-agent cost is counted once.
    [info] = agent.store.list(waiting=True)
    assert (info.id, info.waiting, info.cost) == ("c#1", 1, run.cost)
    assert run.usage.input_tokens == 10 * (run.turns + agent.store.list(parent="c#1")[0].turns)
    assert agent.store.prune(timedelta(0)) == 0

    run = run.provide(call.id, "42 rows").provide(call.id, "42 rows")
    with pytest.raises(tt.StaleDecisionError, match="another value"):
        run.provide(call.id, "no rows")
    assert (run.deferred, agent.store.list(waiting=True)) == ([], [])
    assert agent.resume("c#3").outcome == "completed"
    assert (told(chat, "42 rows"), len(effects), agent.store.prune(timedelta(0))) == (1, 1, 4)


def test_a_webhook_can_name_the_sub_agents_own_run():
    agent = clerk(":memory:", effects := [], [])
    chat = agent.conversation("c")
    chat.send("m1 helper:export")
    chat.send("m2 ")
    run_id, call_id, *_ = effects[0].split()
    agent.store.load(run_id).provide(call_id, "42 rows")
    assert (told(chat, "42 rows"), agent.load("c#1").deferred) == (1, [])


def test_a_worker_finds_its_timer_after_both_runs_have_ended(store_url):
    agent = clerk(store_url, [], [], nap=600)
    chat = agent.conversation("c")
    chat.send("m1 helper:timer")
    assert chat.send("m2 ").outcome == "completed"
    assert agent.store.backend.due(["clerk"], time.time(), 10) == []
    real = time.time
    with mock.patch("time.time", lambda: real() + 601), tt.Worker(agent):
        until(lambda: [run.outcome for run in chat.runs] == ["completed"] * 2)
    assert told(chat, "<timer 1>") == 1
    assert agent.store.backend.due(["clerk"], time.time() + 601, 10) == []


def test_it_holds_two_levels_down():
    export = tt.tool(lambda: tt.Defer(), name="export")
    inner = Model(calls(("export", {})), "begun").agent(name="inner", tools=[export])
    middle = Model(calls(("inner", {"task": "go"})), "handed on").agent(name="middle", tools=[inner])
    outer = Model(calls(("middle", {"task": "go"})), "It is running.", "Here it is.")
    agent = outer.agent(name="outer", tools=[middle])
    chat = agent.conversation("c")
    chat.send("Export it")
    run = chat.send("Well?")
    assert (run.answer, [call.id for call in run.deferred]) == ("It is running.", ["c1/c1/c1"])
    assert run.provide("c1/c1/c1", "42 rows").deferred == []
    assert (agent.resume("c#2").answer, told(chat, "42 rows")) == ("Here it is.", 1)


def test_a_value_is_delivered_though_whoever_gave_it_died():
    agent = clerk(tt.RunStore(store := Racing()), [], [])
    chat = agent.conversation("c")
    chat.send("m1 helper:export")
    run = chat.send("m2 ")
    with mock.patch.object(store, "submit", lambda runs: die()), pytest.raises(Died):
        run.provide("c1/c1", "42 rows")
    assert [info.id for info in store.due(["clerk"], time.time(), 10)] == ["c#1"]
    agent.resume("c#1")
    assert told(chat, "42 rows") == 1


def test_no_call_starts_though_the_sender_died_before_passing_its_message_down():
    agent = clerk(tt.RunStore(store := Racing()), effects := [], [])
    chat = agent.conversation("c")

    def post_and_die():
        with mock.patch("trimtab.runs.chain.pass_down", lambda *_: die()), pytest.raises(Died):
            chat.post("m2 ")

    # The first start is the sub-agent's own, and the second is its call's.
    store.before("started", lambda: store.before("started", post_and_die))
    assert (chat.send("m1 helper:email").outcome, effects) == ("completed", [])


def test_an_answer_to_a_question_is_read_once_though_a_sub_agent_is_open():
    chat = clerk(":memory:", [], []).conversation("c")
    chat.send("m1 ask_user helper:pay")
    assert (chat.send("m2 ").outcome, told(chat, "m2 ")) == ("completed", 1)


def test_the_same_value_again_is_no_error_once_the_sub_agent_has_answered():
    agent = clerk(":memory:", [], [])
    agent.run("m1 helper:export", id="r").provide("c1/c1", "42 rows")
    assert agent.resume("r").provide("c1/c1", "42 rows").outcome == "completed"


def test_logs_of_format_3_go_on(tmp_path):
    """Never make this fixture again: it stands for what users have in their stores."""
    agent = clerk(shutil.copy(FIXTURES / "log-v3.db", tmp_path / "runs.db"), effects := [], [])
    for info in agent.store.list():  # Each raises unless its log still folds to the bytes that were sent.
        assert all(agent.load(info.id).request(turn + 1).content for turn in range(info.turns))
    agent.load("value#1").provide("c1/c1", "42 rows")
    with tt.Worker(agent):
        until(lambda: all(info.outcome and not (info.waiting or info.due_at) for info in agent.store.list()))
    for id, text in (("value", "42 rows"), ("timer", "<timer 1>"), ("answer", "m2 ")):
        assert told(agent.conversation(id), text) == 1
    assert effects == []


def test_a_log_that_has_moved_to_a_later_format_is_refused():
    agent = clerk(":memory:", [], [])
    agent.run("m1 pay", id="r")
    amend(agent.store.backend, "r", lambda state: [log.Upgraded(time.time(), log.NEWEST_FORMAT + 1)])
    with pytest.raises(tt.StoreError, match=f"it has format {log.NEWEST_FORMAT + 1}.*upgrade"):
        agent.load("r")
