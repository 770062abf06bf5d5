"""A run never outgrows its model's window, and loses neither its task nor an effect."""

import json

import pytest

import trimtab as tt
from tests.support.agents import MODELS, Model, calls
from trimtab.runs.machine.view import READER

TASK = "Reconcile the ledger."


def is_summary(body):
    return "<conversation>" in json.dumps(body)


class Job:
    """A model with a hard window, which calls `step` until that has been done `steps` times."""

    def __init__(self, steps, window, result="r" * 900, say=""):
        self.done, self.steps, self.window, self.say = [], steps, window, say
        self.tool = tt.tool(lambda: self.done.append(1) or result, name="step")
        self.model = Model(self.reply)

    def reply(self, body):
        size = len(json.dumps(body)) // 4
        if size > self.window:
            error = {"message": "maximum context length exceeded", "code": "context_length_exceeded"}
            return tt.HttpResponse(400, {}, json.dumps({"error": error}).encode())
        if is_summary(body):
            return "Steps were taken."
        if len(self.done) == self.steps:
            return "done"
        return calls(("step", {})) | {"reasoning": "next", "text": self.say}


@pytest.mark.parametrize("say", ["", "words " * 100])
@pytest.mark.parametrize("dialect", MODELS)
def test_a_long_job_stays_inside_the_window(dialect, say):
    job = Job(60, 6000, say=say)
    limits = tt.Limits(max_turns=100)
    agent = job.model.agent(MODELS[dialect], tools=[job.tool], compact=tt.Compact(at=3000), limits=limits)
    run = agent.run(TASK)
    assert (run.answer, len(job.done), len(run.messages)) == ("done", 60, 122)
    assert all(TASK in json.dumps(body) for body in job.model.bodies if not is_summary(body))
    assert "history" in {adjustment.field for adjustment in run.adjustments}
    assert run.usage.input_tokens == 10 * len(job.model.sent)
    if say:
        assert "step({})" in json.dumps(job.model.bodies[-1])
    assert agent.load(run.id).messages == run.messages


def test_an_overflow_teaches_it_the_window_and_compact_false_fails():
    for compact, outcome in ((True, "completed"), (False, "failed")):
        job = Job(40, 3000, say="words " * 50)
        run = job.model.agent(tools=[job.tool], compact=compact, limits=tt.Limits(max_turns=99)).run(TASK)
        assert run.outcome == outcome


def test_a_system_message_stays_first():
    job = Job(30, 6000, say="words " * 100)
    agent = job.model.agent(tools=[job.tool], compact=tt.Compact(at=2000), limits=tt.Limits(max_turns=99))
    prompt = tt.load_messages([{"role": "system", "content": "Be brief."}, {"role": "user", "content": TASK}])
    assert agent.run(prompt).answer == "done"
    assert job.model.bodies[-1]["messages"][0]["content"] == "Be brief."


def test_a_huge_result_is_set_aside_and_can_be_read():
    text = "a" * 600_000 + " needle 42"
    model = Model(calls(("dump", {})), calls((READER, {"id": "m2", "find": "needle"})), "done")
    run = model.agent("openai-chat:gpt-4o-mini", tools=[tt.tool(lambda: text, name="dump")]).run(TASK)
    assert run.answer == "done" and "needle 42" in model.results()[-1]
    assert max(map(len, model.sent)) < 20_000 and run.messages[2].parts[0].content == text


def test_it_holds_in_a_sub_agent():
    job = Job(40, 3000, say="words " * 50)
    child = job.model.agent(name="child", tools=[job.tool], limits=tt.Limits(max_turns=99))
    parent = Model(calls(("child", {"task": TASK})), "ok")
    assert parent.agent(tools=[child]).run("go").answer == "ok" and parent.results() == ["done"]


def test_a_long_chat_is_compacted_and_a_new_process_sends_the_same_bytes(tmp_path):
    from trimtab.runs import journal

    sent = []
    for is_fresh in (False, True):
        model = Model(lambda body: "A summary." if is_summary(body) else "reply " * 150)
        agent = model.agent(compact=tt.Compact(at=4000), store=tmp_path / f"{is_fresh}.db")
        for n in range(150):
            if is_fresh:
                journal._kept.clear()
            agent.conversation("c").send(f"message {n} " * 80)
        assert max(map(len, model.sent)) < 25_000 and len(agent.conversation("c").messages) == 300
        sent.append(model.sent)
    assert sent[0] == sent[1]


@pytest.mark.parametrize(
    ("compact", "say", "fullest"),
    [(True, "", 0.5), (tt.Compact(at=90_000), "", 0.7), (True, "words " * 1200, 0.75)],
    ids=["results", "at", "prose"],
)
def test_in_a_large_window_results_go_early_and_nothing_else_does(compact, say, fullest):
    job = Job(70, 128_000, result="r" * 6000, say=say)
    limits = tt.Limits(max_turns=99)
    run = job.model.agent("openai-chat:gpt-4o-mini", tools=[job.tool], compact=compact, limits=limits).run(
        TASK
    )
    # This mock counts no tokens, so the estimate is one for every five bytes.
    assert run.answer == "done" and max(map(len, job.model.sent)) / 5 / 128_000 == pytest.approx(
        fullest, abs=0.03
    )
    assert job.model.results()[-1] == "r" * 6000
