"""What is too large for the window does no lasting harm, and can still be read."""

import json

import pytest

import trimtab as tt
from tests.runs.test_compaction import is_summary
from tests.support.agents import Model, calls, status
from trimtab.runs import journal
from trimtab.runs.machine.view import READER

SMALL = "openai-chat:gpt-4o-mini"
OVERFLOW = tt.HttpResponse(400, {}, b'{"error": {"message": "too long", "code": "context_length_exceeded"}}')


@pytest.mark.parametrize("joins", ["a new run", "an open run"])
@pytest.mark.parametrize("letter", ["x", "語"])
def test_a_huge_late_result_is_set_aside_and_can_be_read(store_url, joins, letter):
    def reply(body):
        last = body["messages"][-1]["content"]
        if len(json.dumps(body)) > 500_000:
            return OVERFLOW
        if READER in last:
            return calls((READER, {"id": last.split('id="')[1].split('"')[0], "find": "needle"}))
        return calls(("export", {})) if last == "go" else last[-40:]

    model = Model(reply)
    agent = model.agent(
        SMALL, name="desk", tools=[tt.tool(lambda: tt.Defer(), name="export")], store=store_url
    )
    chat = agent.conversation("c")
    run = chat.send("go")
    chat.send("hello") if joins == "a new run" else chat.post("hello")
    run.provide("c1", result := letter * 600_000 + " needle 42")
    run = agent.resume(chat.runs[-1].id)
    assert run.answer.endswith("needle 42") and max(map(len, model.sent)) < 20_000
    journal._kept.clear()
    assert run.request(run.turns).content == model.sent[-1]
    assert sum(message.text.endswith(result) for message in chat.messages) == 1
    assert "history" in {adjustment.field for adjustment in run.adjustments}


@pytest.mark.parametrize("where", [{"data": b"%PDF-1.4"}, {"url": "https://files.example/a.pdf"}])
def test_a_file_that_overflows_does_not_shrink_the_window_for_good(where):
    def reply(body):
        if is_summary(body):
            return "A summary."
        return OVERFLOW if '"type": "document"' in json.dumps(body) else "reply " * 100

    model = Model(reply)
    chat = model.agent("anthropic:claude-sonnet-4-5", name="desk", store=":memory:").conversation("c")
    for _ in range(10):
        chat.send("hello " * 100)
    file = tt.Attachment(media_type="application/pdf", **where)
    assert isinstance(chat.send(tt.Message.user("Read it.", file)).error, tt.ContextOverflowError)
    assert chat.send("Never mind.").outcome == "completed"
    model.sent.clear()
    for _ in range(20):
        journal._kept.clear()
        chat.send("hello " * 100)
    assert len(model.sent) == 20 and len(model.bodies[-1]["messages"]) > 40


@pytest.mark.parametrize("window", ["learnt from an overflow", "a fallback's"])
def test_a_page_of_a_result_fits_a_window_that_is_smaller_than_the_first_models(window):
    def reply(body):
        if window == "a fallback's" and body["model"] != "gpt-4":
            return status(503)
        if len(text := json.dumps(body)) > 24_000:
            return OVERFLOW
        if "needle" in text:
            return "found"
        return calls((READER, {"id": "m2", "offset": 5000}) if READER in text else ("dump", {}))

    dump = tt.tool(lambda: "a" * 6000 + "needle" + "b" * 50_000, name="dump")
    models = [SMALL, "openai-chat:gpt-4"] if window == "a fallback's" else SMALL
    run = Model(reply, retries=0).agent(models, tools=[dump], store=":memory:").run("go")
    assert (run.outcome, run.turns) == ("completed", 3)


def test_a_fallbacks_overflow_does_not_shrink_the_first_models_window():
    def reply(body):
        if body["model"] == "gpt-4o-mini":
            return status(503) if is_down else "reply " * 100
        return "A summary." if is_summary(body) else OVERFLOW if len(json.dumps(body)) > 8000 else "ok"

    model, is_down = Model(reply, retries=0), False
    chat = model.agent([SMALL, "openai-chat:tiny"], name="desk", store=":memory:").conversation("c")
    for n in range(11):
        is_down = n == 10
        assert chat.send("hello " * 100).outcome == "completed"
    is_down = False
    model.sent.clear()
    for _ in range(20):
        chat.send("hello " * 100)
    assert len(model.sent) == 20
