import asyncio
import gc

import pytest

import trimtab as tt
from tests.support.agents import Model, calls, first, until
from tests.support.replies import reply


def events_of(agent, how):
    async def collect():
        return [event async for event in agent.astream("go")]

    return list(agent.stream("go")) if how == "sync" else asyncio.run(collect())


def kinds(events):
    names = [type(event).__name__ for event in events]
    return [name for before, name in zip([None, *names], names, strict=False) if name != before]


@pytest.mark.parametrize("how", ["sync", "async"])
def test_events_come_in_order(how):
    model = Model(
        calls(("look", {"n": 1})) | {"reasoning": "let me look"}, calls(("pay", {})) | {"text": "Paying"}
    )
    tools = [
        tt.tool(lambda n: "seen", name="look", overrides={"n": {}}),
        tt.tool(lambda: 1, name="pay", approval=True),
    ]
    events = events_of(model.agent(tools=tools), how)
    assert kinds(events) == [
        *("RunStarted", "ReasoningDelta", "ToolCallDelta", "TurnFinished", "ToolStarted", "ToolFinished"),
        *("TextDelta", "ToolCallDelta", "TurnFinished", "ApprovalNeeded", "RunStopped"),
    ]
    (done,) = [event for event in events if isinstance(event, tt.ToolFinished)]
    assert (done.call.tool, done.call.arguments, done.content) == ("look", {"n": 1}, "seen")
    assert events[-1].status == "suspended"


@pytest.mark.parametrize("how", ["sync", "async"])
def test_shown_text_is_voided_when_a_stream_breaks(how):
    cut = reply("chat", text="one two three four", stream=True).split(b"\n\n")[:3]
    broken = tt.HttpResponse(200, {"content-type": "text/event-stream"}, b"\n\n".join(cut) + b"\n\n")
    text = ""
    for event in events_of(Model(first(broken, "whole")).agent(), how):
        text = "" if isinstance(event, tt.Restarted) else text + getattr(event, "text", "")
    assert text == "whole"


def test_partial_answers_stream():
    events = events_of(Model('{"answer": [100, 200, 300, 400, 500]}').agent(answer=list[int]), "sync")
    assert len([event for event in events if isinstance(event, tt.PartialAnswer)]) > 1


@pytest.mark.parametrize("last", [tt.TextDelta, tt.TurnFinished, tt.ToolStarted, tt.ToolFinished])
def test_leaving_early_frees_the_run_and_leaves_nothing_uncertain(last):
    ran = []
    model = Model(calls(("pay", {})) | {"text": "Paying"}, "done")
    agent = model.agent(tools=[tt.tool(lambda: ran.append(1), name="pay")])
    with agent.stream("go", id="r") as stream:
        next(event for event in stream if isinstance(event, last))
    until(lambda: stream.run.status == "unattended")
    assert agent.resume("r").answer == "done" and ran == [1]


def test_a_dropped_async_stream_frees_the_run():
    agent = Model("word " * 5000).agent()

    async def main():
        async for _ in agent.astream("go", id="r"):
            break
        gc.collect()
        await asyncio.to_thread(until, lambda: agent.load("r").status == "unattended")

    asyncio.run(main())
    assert agent.resume("r").outcome == "completed"


def test_any_exception_reaches_the_reader_of_an_async_stream():
    class Stop(BaseException):
        pass

    with pytest.raises(Stop):
        events_of(Model(Stop()).agent(), "async")
