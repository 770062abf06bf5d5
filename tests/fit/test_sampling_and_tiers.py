"""Each sampling setting and tier is sent under its provider's name for it, or is in an adjustment."""

import json

import pytest

import trimtab as tt
from tests.support.calls import scripted
from tests.support.command import trimtab
from tests.support.fitting import client as with_metadata
from tests.support.fitting import made_up
from tests.support.wire import sdk_faults
from trimtab.core.quirks import SAMPLING
from trimtab.core.request import Settings
from trimtab.fit.intent import OperationSettings

ALL = {
    "top_k": 7,
    "seed": 0,
    "frequency_penalty": 0.5,
    "presence_penalty": -0.5,
    "logprobs": True,
    "top_logprobs": 2,
}
PENALTIES, LOGPROBS = {"frequency_penalty", "presence_penalty"}, {"logprobs", "top_logprobs"}
plan = tt.Client(env={}).plan


def left_out(made):
    return {each.field for each in made.adjustments if each.sent is None}


def test_a_setting_in_the_table_is_declared_everywhere():
    for fields in (
        Settings.__annotations__,
        tt.Request.__struct_fields__,
        OperationSettings.__struct_fields__,
    ):
        assert set(SAMPLING) <= set(fields)
    shown = trimtab("ask", "--help").out
    assert all(f"--{name.replace('_', '-')} " in shown for name in SAMPLING)


@pytest.mark.parametrize(
    ("model", "missing"),
    [
        ("vllm:m", set()),
        ("openai-chat:gpt-4.1", {"top_k"}),
        ("openai-chat:gpt-5", set(ALL) - {"seed"}),
        ("openai:gpt-4.1", set(ALL) - LOGPROBS),
        ("openai:gpt-5.5", set(ALL)),
        ("anthropic:claude-sonnet-4-5", set(ALL) - {"top_k"}),
        ("anthropic:claude-opus-5", set(ALL)),
        ("claude-code:claude-sonnet-4-5", set(ALL)),
        ("gemini:gemini-2.5-flash", PENALTIES),
        ("vertex:gemini-2.5-flash", set()),
        ("groq:llama-3.3-70b-versatile", set(ALL) - {"seed"}),
        ("mistral:mistral-large-latest", LOGPROBS),
    ],
)
def test_each_changes_the_bytes_or_is_reported(model, missing):
    assert left_out(plan(model, "Hi", **ALL)) == missing
    for name, value in ALL.items():
        assert (plan(model, "Hi", **{name: value}).content == plan(model, "Hi").content) == (name in missing)


def test_the_spellings():
    assert ALL.items() <= plan("vllm:m", "Hi", **ALL).body.items()
    assert plan("mistral:mistral-large-latest", "Hi", seed=3).body["random_seed"] == 3
    assert plan("vertex:gemini-2.5-flash", "Hi", **ALL).body["generationConfig"] == {
        "topK": 7,
        "seed": 0,
        "frequencyPenalty": 0.5,
        "presencePenalty": -0.5,
        "responseLogprobs": True,
        "logprobs": 2,
    }
    body = plan("openai:gpt-4.1", "Hi", top_logprobs=0, extra={"include": ["file_search_call.results"]}).body
    assert (body["include"], body["top_logprobs"]) == (
        ["file_search_call.results", "message.output_text.logprobs"],
        0,
    )
    assert not sdk_faults("responses", body)
    assert not sdk_faults("chat", plan("openai-chat:gpt-4.1", "Hi", **ALL, service_tier="flex").body)


def test_reasoning_a_gateway_and_extra_each_have_their_say():
    assert left_out(plan("anthropic:claude-sonnet-4-5", "Hi", top_k=7, reasoning="low")) == {"top_k"}
    assert not plan("openai:gpt-5.5", "Hi", logprobs=True, reasoning="off").adjustments
    assert not plan("anthropic:claude-opus-5", "Hi", logprobs=False).adjustments
    assert left_out(plan("gemini:gemini-2.5-flash", "Hi", seed=2**40)) == {"seed"}
    made = with_metadata(made_up(hosts=(("Acme", "acme", "seed"),), supported_parameters=["seed"]))
    assert left_out(made.plan("openrouter:acme/m", "Hi", **ALL)) == set(ALL) - {"seed"}
    (change,) = plan("vllm:m", "Hi", seed=1, extra={"seed": 2}).adjustments
    assert (change.field, change.requested, change.sent) == ("seed", 1, 2)


@pytest.mark.parametrize(
    ("model", "tier", "sent"),
    [
        ("openai:gpt-5.4", "flex", "flex"),
        ("anthropic:claude-opus-5", "default", "standard_only"),
        ("anthropic:claude-opus-5", "flex", None),
        ("gemini:gemini-2.5-flash", "default", "standard"),
        ("groq:llama-3.3-70b-versatile", "default", "on_demand"),
        ("vllm:m", "priority", None),
    ],
)
def test_a_tier_goes_in_the_providers_word(model, tier, sent):
    made = plan(model, "Hi", service_tier=tier)
    assert made.body.get("service_tier", made.body.get("serviceTier")) == sent
    assert left_out(made) == (set() if sent else {"service_tier"})


def test_a_tier_is_not_priced_as_the_standard_one():
    with scripted() as (client, _):
        costs = [
            client.complete("gemini:gemini-2.5-flash", "Hi", service_tier=t).cost for t in ("flex", "default")
        ]
    assert costs[0] is None and costs[1] > 0


@pytest.mark.parametrize(
    "given",
    [
        {"seed": 1.5},
        {"seed": True},
        {"top_k": 0},
        {"presence_penalty": float("nan")},
        {"service_tier": "felx"},
    ],
)
def test_a_value_that_nobody_takes_is_refused(given):
    with pytest.raises(tt.ModelError, match=next(iter(given))):
        plan("vllm:m", "Hi", **given)


def test_a_router_refuses_what_its_dialect_cannot_say():
    with scripted() as (client, server), pytest.raises(tt.ModelError, match="seed"):
        client.router.complete(tt.Request("anthropic:m", [tt.Message.user("Hi")], seed=1))
    assert not server.calls


def test_profiles_and_the_command_line(tmp_path):
    (tmp_path / "p.toml").write_text("[default]\nseed = 5\nlogprobs = true\nservice_tier = 'flex'\n")
    options = "--top-k 7 --frequency-penalty 0.5 --presence-penalty -0.5 --top-logprobs 2 --json".split()
    shown = trimtab("plan", "-m", "vllm:m", "--profile", tmp_path / "p.toml", *options, "Hi").json()
    assert (ALL | {"seed": 5}).items() <= shown["body"].items()
    shown = trimtab("plan", "-m", "openai:gpt-5.4", "--web-search", "--service-tier", "flex", "--json", "Hi")
    assert {"tools": [{"type": "web_search"}], "service_tier": "flex"}.items() <= json.loads(shown.out)[
        "body"
    ].items()
