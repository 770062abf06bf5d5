"""No message of a conversation is lost or answered twice, and none is overtaken by an older call."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest

import trimtab as tt
from tests.support.agents import Model, calls, first, status, until

PAY = calls(("pay", {}))


def echo(body):
    return "re " + body["messages"][-1]["content"]


def said(chat, role="user"):
    return [message.text for message in chat.messages if message.role == role]


def test_each_message_is_answered_in_the_light_of_all_before(store_url):
    model = Model(echo)
    agent = model.agent(name="desk", store=store_url)
    assert agent.conversation("c").send("one").answer == "re one"
    assert asyncio.run(agent.conversation("c").asend("two")).answer == "re two"
    chat = agent.conversation("c")
    assert [each["content"] for each in model.bodies[-1]["messages"]] == ["one", "re one", "two"]
    assert [message.text for message in chat.messages] == ["one", "re one", "two", "re two"]
    assert [run.answer for run in chat.runs] == ["re one", "re two"]
    assert "one" not in "".join(agent.store.export("c#2")).replace("None", "")


def test_the_same_id_is_the_same_message(store_url):
    model = Model(echo)
    chat = model.agent(name="desk", store=store_url).conversation("c")
    for text in ("one", "two", "one"):
        assert chat.send(text, id=text).answer == f"re {text}"
    with pytest.raises(tt.RunConflictError, match="'one'"):
        chat.send("other", id="one")
    assert len(model.sent) == 2


def test_another_owner_cannot_use_it():
    agent = Model(echo).agent(name="desk")
    agent.conversation("c", labels={"tenant": "acme"}).send("one")
    theirs = agent.conversation("c", labels={"tenant": "beta"})
    for use in (lambda: theirs.send("x"), lambda: theirs.messages, theirs.follow, theirs.delete):
        with pytest.raises(tt.RunConflictError):
            use()


def test_a_message_withdraws_a_call_with_its_approval():
    paid, model = [], Model(PAY, "stopped")
    chat = model.agent(
        name="desk", tools=[tt.tool(lambda: paid.append(1), name="pay", approval=True)]
    ).conversation("c")
    run = chat.send("pay")
    run.approve("c1")
    assert (chat.send("no, wait").answer, paid) == ("stopped", [])
    assert [each["role"] for each in model.bodies[-1]["messages"]] == ["user", "assistant", "tool", "user"]


def test_a_message_that_comes_while_the_model_writes_stops_its_calls_and_its_answer():
    paid = []
    for turn in (PAY, "too soon"):
        model = Model(lambda body, turn=turn: chat.post("wait") and turn, echo)  # noqa: B023
        chat = model.agent(name="desk", tools=[tt.tool(lambda: paid.append(1), name="pay")]).conversation(
            str(turn)[:3]
        )
        assert (chat.send("go").answer, paid, len(chat.runs)) == ("re wait", [], 1)


def test_a_message_stops_a_sub_agents_call_too():
    paid = []
    pay = tt.tool(lambda: paid.append(1), name="pay")
    child = Model(lambda body: chat.post("wait") and PAY, "held").agent(name="child", tools=[pay])
    chat = Model(calls(("child", {"task": "pay"})), echo).agent(name="desk", tools=[child]).conversation("c")
    assert (chat.send("go").answer, paid) == ("re wait", [])


def test_a_queued_message_waits_for_the_runs_end():
    paid = []
    agent = Model(PAY, "paid", echo).agent(
        name="desk", tools=[tt.tool(lambda: paid.append(1), name="pay", approval=True)]
    )
    chat = agent.conversation("c")
    run = chat.send("pay")
    chat.post("and then", queue=True)
    run.approve("c1")
    with tt.Worker(agent):
        until(lambda: said(chat, "assistant")[-1] == "re and then")
    assert (paid, said(chat), len(chat.runs)) == ([1], ["pay", "and then"], 2)


def test_a_message_answers_a_question():
    model = Model(calls(("ask_user", {"question": "Which?"})), "ok")
    chat = model.agent(name="desk", tools=[tt.ask_user]).conversation("c")
    assert chat.send("order").status == "suspended"
    assert (chat.send("blue").answer, model.results()) == ("ok", ["blue"])


def test_another_deferred_call_holds_nothing_up_and_its_result_joins_later():
    model = Model(calls(("export", {})), echo)
    agent = model.agent(name="desk", tools=[tt.tool(lambda: tt.Defer(), name="export")])
    chat = agent.conversation("c")
    run = chat.send("export")
    assert chat.send("hello").answer == "re hello"
    for _ in range(2):
        agent.load(run.id).provide("c1", "42 rows")
    with tt.Worker(agent):
        until(lambda: "42 rows" in said(chat, "assistant")[-1])
    assert sum("42 rows" in text for text in said(chat)) == 1


def test_an_uncertain_call_holds_it_up():
    model = Model(PAY, echo)
    chat = model.agent(name="desk", tools=[tt.tool(lambda: 1 / 0, name="pay")]).conversation("c")
    chat.send("pay")
    run = chat.send("well?", id="m")
    assert (run.status, len(model.sent)) == ("suspended", 1)
    run.settle("c1", "paid")
    assert chat.send("well?", id="m").answer == "re well?"


def test_it_goes_on_after_a_failure_or_a_cancel():
    model = Model(first(status(400), "ok"), PAY, echo)
    chat = model.agent(name="desk", tools=[tt.tool(lambda: 1, name="pay", approval=True)]).conversation("c")
    assert chat.send("one").outcome == "failed" and chat.send("two").answer == "ok"
    chat.send("three").cancel()
    assert chat.send("four").answer == "re four" and said(chat) == ["one", "two", "three", "four"]


@pytest.mark.parametrize("cancel", [False, True])
def test_a_refused_file_does_not_fail_every_later_message(cancel):
    chat = Model(echo).agent(name="desk").conversation("c")
    sent = tt.Message.user("see", tt.Attachment(media_type="video/mp4", data=b"film"))
    assert (run := chat.send(sent)).outcome == "failed"
    run.cancel() if cancel else None
    run = chat.send("never mind")
    assert (run.answer, chat.messages[0]) == ("re never mind", sent)
    assert b"see" in run.request(1).content and "history" in [each.field for each in run.adjustments]


def test_nor_does_a_message_that_a_filter_blocked():
    blocked = tt.HttpResponse(400, {}, b'{"error": {"message": "blocked", "code": "content_filter"}}')
    chat = Model(lambda body: blocked if "rude" in str(body) else "ok").agent(name="desk").conversation("c")
    assert [chat.send(text).outcome for text in ("rude", "sorry")] == ["refused", "completed"]


def test_waiting_on_a_queued_message_gives_its_own_answer():
    agent = Model(PAY, "paid", echo).agent(name="desk", tools=[tt.tool(lambda: 1, name="pay", approval=True)])
    chat = agent.conversation("c")
    run, queued = chat.send("pay"), chat.post("hours?", queue=True)
    run.approve("c1")
    with tt.Worker(agent):
        assert (queued.wait().answer, run.wait().answer) == ("re hours?", "paid")


def test_nothing_blocks_the_loop_of_a_worker_and_that_can_serve_again():
    agent = Model(echo).agent(name="desk")
    chat, worker = agent.conversation("c"), tt.Worker(agent)

    async def main():
        async with worker:
            run = chat.post("one")
            for blocking in (run.wait, lambda: list(run.follow()), lambda: chat.send("x")):
                with pytest.raises(tt.ConfigurationError, match="would block"):
                    blocking()
            return await agent.await_run(run)

    assert asyncio.run(main()).answer == "re one"
    for text in ("two", "three"):
        with worker:
            assert chat.post(text).wait(10).answer == f"re {text}"


def test_many_senders_at_once(store_url):
    model = Model("ok")
    agent = model.agent(name="desk", store=store_url)
    with ThreadPoolExecutor(6) as pool:
        runs = list(pool.map(lambda n: agent.conversation("c").send(f"m{n % 20}", id=str(n % 20)), range(40)))
    assert {run.answer for run in runs} == {"ok"}
    assert sorted(said(agent.conversation("c"))) == sorted(f"m{n}" for n in range(20))
    assert agent.conversation("c").messages[-1].role == "assistant"


def test_deleting_leaves_no_bytes_and_pruning_breaks_nothing(tmp_path):
    agent = Model(echo).agent(name="desk", store=tmp_path / "runs.db")
    for name in ("kept", "very-private"):
        for _ in range(3):
            agent.conversation(name).send(f"{name} words")
    with pytest.raises(tt.RunConflictError):
        agent.store.delete("kept#1")
    assert agent.conversation("very-private").delete() == 3
    assert not any(
        b"very-private" in file.read_bytes() for file in tmp_path.glob("runs.db*") if file.is_file()
    )
    agent.conversation("kept").post("open")
    agent.store.prune(timedelta(0))
    assert len(agent.conversation("kept").messages) == 7


def test_a_follower_goes_on_from_any_cursor(store_url):
    agent = Model(PAY, "paid", echo).agent(
        name="desk", tools=[tt.tool(lambda: 1, name="pay")], store=store_url
    )
    chat = agent.conversation("c")
    chat.send("pay")
    chat.send("thanks")
    whole = list(chat.follow(wait=False))
    assert "".join(event.text for _, event in whole if isinstance(event, tt.TextDelta)) == "paidre thanks"
    for at, (cursor, _) in enumerate(whole, 1):
        assert list(chat.follow(cursor, wait=False)) == whole[at:]
    assert isinstance(list(chat.runs[0].follow())[-1][1], tt.RunStopped)


def test_a_follower_sees_a_reply_in_progress_and_deltas_are_not_kept(store_url):
    seen = threading.Event()

    class Slow(Model):
        async def aopen(self, request, timeout):
            stream = await super().aopen(request, timeout)
            read, reads = stream.read, itertools.count()

            async def halting(timeout):
                if next(reads) == 8:
                    assert await asyncio.to_thread(seen.wait, 10)
                return await read(timeout)

            stream.read = halting
            return stream

    agent = Slow("The first half. " * 20).agent(name="desk", store=store_url)
    chat, texts = agent.conversation("c"), []
    with tt.Worker(agent):
        run = chat.post("go")
        for _, event in chat.follow(wait=False):
            if isinstance(event, tt.TextDelta):
                texts.append(event.text)
                seen.set()
    assert len(texts) > 1 and "".join(texts) == "The first half. " * 20
    assert not any(agent.store.backend.draft(run.id, event, 0) for event in range(5))


def test_a_cursor_of_a_deleted_conversation_skips_nothing_of_a_new_one():
    agent = Model(echo).agent()
    chat = agent.conversation("c")
    chat.send("one")
    *_, (cursor, _) = chat.follow(wait=False)
    with pytest.raises(tt.UnknownRunError, match="a conversation, not a run.*'c#1'"):
        agent.load("c")
    chat.delete()
    with pytest.raises(tt.UnknownRunError):
        list(chat.follow(cursor, wait=False))
    chat.send("two")
    with pytest.raises(tt.UnknownRunError, match="Follow from the start"):
        list(chat.follow(cursor, wait=False))


def test_a_follower_of_a_quiet_conversation_looks_less_often(monkeypatch):
    chat = Model(echo).agent().conversation("c")
    chat.send("one")
    pauses = []

    def sleep(seconds):
        pauses.append(seconds)
        if sum(pauses) > 10:
            raise TimeoutError

    monkeypatch.setattr(
        "trimtab.runs.follow.time", SimpleNamespace(sleep=sleep, monotonic=lambda: sum(pauses))
    )
    with pytest.raises(TimeoutError):
        list(chat.follow())
    assert max(pauses) <= 0.2 and len(pauses) < 80
