"""What happens when a tool fails, hangs or returns something odd."""

import asyncio
import contextvars
import datetime
import functools
import pickle
import sys
import threading
import uuid

import pytest

import trimtab as tt
from tests.support.agents import MODELS, Model, calls, until

PAY = calls(("pay", {}))


def paying(body, *, is_async=False, limits=None, **options):
    async def apay(ctx: tt.Context):
        return body(ctx)

    def pay(ctx: tt.Context):
        return body(ctx)

    model = Model(PAY, "done")
    return model, model.agent(
        tools=[tt.tool(apay if is_async else pay, name="pay", **options)], limits=limits
    )


def raising(seen):
    def body(ctx):
        seen.append(ctx)
        raise RuntimeError("password=hunter2")

    return body


@pytest.mark.parametrize("is_async", [False, True])
def test_a_tool_error_is_a_definite_failure(drive, is_async):
    def body(ctx):
        raise tt.ToolError("no such order")

    model, agent = paying(body, is_async=is_async)
    run = drive(agent)
    assert run.answer == "done" and "no such order" in model.results()[0]
    assert run.messages[2].parts[0].is_error


@pytest.mark.parametrize("is_async", [False, True])
def test_any_other_exception_suspends_and_its_text_is_only_logged(drive, is_async, caplog):
    seen = []
    model, agent = paying(raising(seen), is_async=is_async)
    run = drive(agent, id="r")
    assert (run.status, [call.tool for call in run.uncertain]) == ("suspended", ["pay"])
    assert drive.resume(agent, "r").status == "suspended" and len(seen) == len(model.sent) == 1
    assert "hunter2" in caplog.text and "hunter2" not in "".join(agent.store.export())
    with pytest.raises(tt.NoAnswerError, match=r"run.settle\('c1'.*run.retry\('c1'"):
        _ = run.answer

    assert run.settle("c1", {"paid": True}, by="ana").status == "unattended"
    assert drive.resume(agent, "r").answer == "done"
    assert (model.results(), len(seen)) == (['{"paid":true}'], 1)


def test_a_retry_runs_once_more_and_an_old_snapshot_cannot_order_another():
    seen = []
    _, agent = paying(raising(seen))
    old = agent.run("go", id="r")
    old.retry("c1")
    assert agent.resume("r").uncertain
    with pytest.raises(tt.StaleDecisionError, match="changed since"):
        old.retry("c1")
    assert [ctx.attempt for ctx in seen] == [1, 2]


def test_settling_with_an_error():
    model, agent = paying(raising([]))
    agent.run("go", id="r").settle("c1", tt.ToolError("the bank said no"))
    assert agent.resume("r").messages[2].parts[0].is_error and "the bank said no" in model.results()[0]


def test_a_repeatable_tool_keeps_its_key_then_becomes_uncertain(drive):
    seen = []
    _, agent = paying(raising(seen), repeatable=True)
    assert drive(agent, id="r").uncertain
    assert len(seen) == 3 and len({ctx.idempotency_key for ctx in seen}) == 1
    agent.store.delete("r")
    drive(agent, id="r")
    assert seen[-1].idempotency_key != seen[0].idempotency_key


def test_a_denial_after_a_lost_attempt_is_not_reported_as_nothing_done():
    @tt.tool(repeatable=True)
    def pay():
        raise OSError

    agent = Model(PAY, "done").agent(
        tools=[pay], policy=lambda context, call: tt.Deny("closed") if call.attempts else tt.Allow
    )
    assert [call.tool for call in agent.run("go").uncertain] == ["pay"]


def test_the_model_reads_only_the_class_of_a_read_only_tools_exception(drive):
    model, agent = paying(raising([]), read_only=True)
    assert drive(agent).answer == "done"
    assert "RuntimeError" in model.results()[0] and b"hunter2" not in model.sent[-1]


def test_a_timed_out_thread_blocks_retry_and_its_late_result_settles(drive):
    go = threading.Event()
    model, agent = paying(lambda ctx: go.wait(20) and "paid late", timeout=0.05)
    run = drive(agent, id="r")
    assert "timed out" in run.uncertain[0].reason
    with pytest.raises(tt.RunBusyError, match="still running"):
        run.retry("c1")
    go.set()
    until(lambda: not agent.load("r").uncertain)
    assert drive.resume(agent, "r").answer == "done" and model.results() == ["paid late"]


def test_a_timed_out_thread_that_fails_late_can_be_retried():
    go = threading.Event()
    _, agent = paying(lambda ctx: "paid" if ctx.attempt > 1 else go.wait(20) / 0, timeout=1)
    run = agent.run("go", id="r")
    go.set()
    until(lambda: len(agent.load("r").events) > len(run.events))
    run.retry("c1")
    assert agent.resume("r").answer == "done"


def test_a_timed_out_task_is_cancelled(drive):
    ended = []

    @tt.tool(timeout=0.05)
    async def pay():
        try:
            await asyncio.sleep(20)
        finally:
            ended.append(True)

    run = drive(Model(PAY, "done").agent(tools=[pay]))
    assert "timed out" in run.uncertain[0].reason and ended
    assert run.retry("c1").status == "unattended"


def test_calls_run_together_within_the_bound_and_are_reported_in_order(drive):
    together, running, most = threading.Barrier(3), set(), []

    def work(n: int) -> int:
        running.add(n)
        most.append(len(running))
        together.wait(20)
        running.discard(n)
        return n

    model = Model(calls(*[("work", {"n": n}) for n in range(9)]), "done")
    drive(model.agent(tools=[work], limits=tt.Limits(parallel_tools=3)))
    assert model.results() == [str(n) for n in range(9)] and max(most) == 3


def test_one_raises_one_ends_and_one_needs_approval(drive):
    ran = []
    tools = [
        tt.tool(lambda: 1 / 0, name="raises"),
        tt.tool(lambda: ran.append("ends"), name="ends"),
        tt.tool(lambda: ran.append("asks"), name="asks", approval=True),
    ]
    agent = Model(calls(("raises", {}), ("ends", {}), ("asks", {})), "done").agent(tools=tools)
    run = drive(agent, id="r")
    assert ([c.id for c in run.uncertain], [c.id for c in run.pending], ran) == (["c1"], ["c3"], ["ends"])
    run.approve("c3").settle("c1", "fine")
    assert drive.resume(agent, "r").answer == "done" and ran == ["ends", "asks"]


def test_results_are_encoded_and_stay_the_same_bytes_after_a_reload():
    value = {"b": datetime.date(2027, 1, 2), "a": uuid.UUID(int=1), "text": "nul\0 \udc80"}
    model, agent = paying(lambda ctx: value)
    run = agent.run("go", id="r")
    assert model.results()[0].startswith('{"b":"2027-01-02","a":"00000000-')
    assert agent.load("r").messages == run.messages


@pytest.mark.parametrize("read_only", [False, True])
def test_a_result_with_no_json_form_fails_the_run_and_names_the_tool(read_only):
    model, agent = paying(lambda ctx: object(), read_only=read_only)
    run = agent.run("go")
    assert run.outcome == "failed" and "pay" in str(run.error) and len(model.sent) == 1
    assert bool(run.uncertain) is not read_only


def test_an_oversized_result_is_left_out_without_calling_the_effect_a_failure():
    model, agent = paying(lambda ctx: "é" * 60, limits=tt.Limits(tool_result_bytes=100))
    run = agent.run("go")
    assert "succeeded" in model.results()[0] and "120 bytes" in model.results()[0]
    assert not run.messages[2].parts[0].is_error


def test_attachments_in_a_result_reach_the_model():
    model = Model(calls(("shot", {})), "done")
    shot = tt.tool(lambda: ["the page", tt.Attachment("image/png", b"PNG!")], name="shot")
    model.agent(MODELS["messages"], tools=[shot]).run("go")
    assert b"UE5HIQ==" in model.sent[-1] and b"the page" in model.sent[-1]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_tool_sees_the_live_context_and_the_callers_context_variables(drive, is_async):
    tenant, seen = contextvars.ContextVar("tenant"), []
    tenant.set("acme")
    _, agent = paying(lambda ctx: seen.append((ctx.context, ctx.run_id, tenant.get())), is_async=is_async)
    drive(agent, id="r", context="secret-handle")
    assert seen == [("secret-handle", "r", "acme")]
    assert "secret-handle" not in "".join(agent.store.export())


def test_an_async_tool_behind_a_plain_wrapper_is_awaited(drive):
    async def pay() -> str:
        return "paid"

    model = Model(PAY, "done")
    drive(model.agent(tools=[functools.wraps(pay)(lambda: pay())]))
    assert model.results() == ["paid"]


def test_a_hand_written_schema_is_checked_before_the_function_runs():
    schema = tt.FunctionTool("pay", None, {"type": "object", "properties": {"n": {"minimum": 1}}})
    model = Model(calls(("pay", {"n": 0}), ("pay", {"n": 2})), "done")
    model.agent(tools=[tt.tool(lambda n: n * 2, schema=schema)]).run("go")
    assert "Invalid" in model.results()[0] and model.results()[1] == "4"


def test_a_repeatable_tools_first_attempt_can_settle_it_late():
    go = threading.Event()
    model, agent = paying(
        lambda ctx: go.wait(20) and "paid" if ctx.attempt == 1 else 1 / 0, repeatable=True, timeout=1
    )
    run = agent.run("go", id="r")
    with pytest.raises(tt.RunBusyError):
        run.retry("c1")
    go.set()
    until(lambda: not agent.load("r").uncertain)
    assert agent.resume("r").answer == "done" and model.results() == ["paid"]


def test_a_tool_that_exits_does_not_end_the_program(drive):
    assert "SystemExit" in drive(paying(lambda ctx: sys.exit(2))[1]).uncertain[0].reason


def test_a_sync_run_inside_an_async_tool():
    _, inner = paying(lambda ctx: "paid", is_async=True, timeout=20)
    model, outer = paying(lambda ctx: inner.run("go").answer, is_async=True)
    assert outer.run("go").answer == "done" and model.results() == ["done"]


@tt.tool(read_only=True)
def double(n: int) -> int:
    return n * 2


def test_a_tool_pickles_as_a_function_does():
    assert pickle.loads(pickle.dumps(double)) is double
