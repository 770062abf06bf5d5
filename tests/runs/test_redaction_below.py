"""Whatever passes between an agent and its sub-agents goes through each `redact` on its way."""

from unittest import mock

import pytest

import trimtab as tt
from tests.support.agents import Model, calls


@tt.tool(approval=True)
def pay() -> str:
    return "paid"


def above(child, name, dynamic=False, **options):
    tools = (lambda ctx: [child]) if dynamic else [child]
    return Model(calls((child.name, {"task": "go"})), "ok").agent(name=name, tools=tools, **options)


@pytest.mark.parametrize(
    "waits", [("ask_user", {"question": "Card?"}), ("pay", {})], ids=["question", "approval"]
)
@pytest.mark.parametrize("shape", ["plain", "nested", "inherited", "dynamic", "posted", "running"])
def test_neither_its_model_nor_its_log_gets_the_secret(shape, waits):
    def hide(ctx, text):
        return text.replace("4242", ctx.context["mask"])

    def while_it_writes(body):
        if shape == "running" and len(model.sent) == 1:
            with mock.patch("trimtab.runs.chain.pass_down"):
                chat.post("It is 4242.")
        return calls(waits)

    model = Model(while_it_writes, "done")
    child = model.agent(name="leaf", tools=[tt.ask_user, pay], redact=None if shape == "inherited" else hide)
    if shape in ("nested", "inherited"):
        child = above(child, "middle", redact=hide if shape == "inherited" else None)
    agent = above(child, "desk", shape == "dynamic", store=":memory:")
    chat, context = agent.conversation("c"), {"mask": "####"}
    run = chat.send("Hello", context=context)
    if shape == "posted":
        run = agent.resume(chat.post("It is 4242.").id, context=context)
    elif shape != "running":
        run = chat.send("It is 4242.", context=context)
    assert run.outcome == "completed" and b"It is ####." in model.sent[-1]
    leaf = next(line for line in reversed([*agent.store.export(run.id)]))
    assert "It is 4242" not in leaf and not any(b"4242" in body for body in model.sent)


def test_one_that_it_inherits_is_not_applied_twice():
    model = Model(calls(("pay", {})), "done")
    child = model.agent(name="leaf", tools=[pay])
    chat = above(child, "desk", store=":memory:", redact=lambda ctx, text: f"<{text}>").conversation("c")
    chat.send("Hello")
    assert chat.post("Wait").pending == []
    chat.send("Go on")
    assert "<Wait>" in str(model.bodies[-1]) and "<<Wait" not in str(model.bodies[-1])


def exporter(**options):
    model = Model(calls(("export", {})), lambda body: body["messages"][-1]["content"])
    return model.agent(name="leaf", tools=[tt.tool(lambda: tt.Defer(), name="export")], **options)


def hiding(word):
    return lambda ctx, text: text.replace(word, "#")


def test_a_sub_agent_alone_cannot_take_a_value_that_its_parent_would_redact():
    leaf = exporter(store=tt.RunStore(":memory:"))
    agent = above(leaf, "desk", store=leaf.store, redact=hiding("secret"))
    [below] = agent.store.list(parent=agent.run("go").id)
    with pytest.raises(tt.ConfigurationError, match="the agent at the top"):
        leaf.load(below.id).provide("c1", "a secret")
    agent.load(below.id).provide("c1", "a secret")
    assert "a secret" not in str([*agent.store.export()])


@pytest.mark.parametrize("through", ["the top run", "its own run"])
def test_a_sub_agent_from_a_tools_function_can_be_given_a_value(through):
    agent = above(exporter(redact=hiding("secret")), "desk", dynamic=True, store=":memory:")
    run = agent.run("go")
    [below] = agent.store.list(parent=run.id)
    run.provide("c1/c1", "a secret") if through == "the top run" else agent.load(below.id).provide(
        "c1", "a secret"
    )
    assert agent.resume(run.id).messages[2].parts[0].content == "a #"


@pytest.mark.parametrize("through", ["the top run", "its own run"])
def test_a_late_result_goes_through_every_redact_between_its_call_and_the_conversation(through):
    middle = above(exporter(redact=hiding("pin")), "middle", redact=hiding("iban"))
    chat = (agent := above(middle, "desk", store=":memory:", redact=hiding("card"))).conversation("c")
    chat.send("go")
    run, call_id = chat.send("Well?"), "c1/c1/c1"
    if through == "its own run":
        run, call_id = agent.load(agent.store.list(parent=agent.store.list(parent=run.id)[0].id)[0].id), "c1"
    run.provide(call_id, "pin iban card").provide(call_id, "pin iban card")
    assert chat.messages[-1].text.endswith("\n# # #")
