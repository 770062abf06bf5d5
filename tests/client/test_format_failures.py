"""An output format can make a model stall on whitespace, or a host reject what the model wrote."""

import json

import pytest

from tests.support.calls import (
    CHAT,
    every_dialect,
    every_way,
    failure,
    prepared,
    scripted,
    streamed_ways,
    whole_ways,
)
from tests.support.replies import sse
from trimtab import AnswerError, Message, ModelError, Profile
from trimtab.client.retry import RetryState
from trimtab.core.process import finish

GOOD = {"text": '{"answer": 7}'}
STALL = {"text": '{"answer":' + " \n" * 500, "finish": "length"}

ROUTED = "openrouter:made/up"
PARAMETERS = ["max_tokens", "response_format", "structured_outputs"]
HOSTS = {"Alpha": "alpha", "Google": "google-vertex/global", "Gamma": "gamma"}
METADATA = {
    "/v1/models": {"data": [{"id": "made/up", "supported_parameters": PARAMETERS}]},
    "/v1/models/made/up/endpoints": {
        "data": {
            "endpoints": [
                {"provider_name": name, "tag": tag, "supported_parameters": PARAMETERS}
                for name, tag in HOSTS.items()
            ]
        }
    },
}
PINNED = Profile.from_dict({"default": {"providers": {"order": list(HOSTS), "allow_fallbacks": False}}})
ALL = ["alpha", "google-vertex", "gamma"]


def rejection(host=None):
    message = f"Upstream error from {host}: " * bool(host) + "JSON does not match the expected schema."
    body = {"error": {"code": 502, "message": message}}
    return lambda request: sse(body) if request.json.get("stream") else json.dumps(body).encode()


def ladder(server):
    bodies = [request.json for request in server.calls]
    return [(b["provider"]["order"], b["provider"].get("ignore"), "response_format" in b) for b in bodies]


@every_dialect
@whole_ways
def test_a_stall_is_asked_again_with_no_format_and_paid_for(ask, model):
    with scripted(STALL, GOOD, retries=0) as (client, server):
        response = ask(client, model, "Count", answer=int)
        assert server.calls[1].body == client.plan(model, "Count", answer=int, grammar="none").content
    assert (response.answer, response.usage.total_tokens) == (7, 30)
    assert ("grammar", "schema", "none") in [(a.field, a.requested, a.sent) for a in response.adjustments]


@pytest.mark.parametrize(
    ("step", "settings", "options", "requests"),
    [
        (STALL, {}, {}, 2),
        (STALL, {}, {"strict": True}, 1),
        (STALL, {"grammar": "none"}, {}, 1),
        ({"text": '{"answer": 7}' + " " * 999, "finish": "length"}, {}, {}, 1),
    ],
)
def test_a_stall_is_bounded_and_needs_all_its_signs(step, settings, options, requests):
    with scripted(step, **options) as (client, server), pytest.raises(AnswerError) as raised:
        client.complete(CHAT, "Count", answer=int, **settings)
    assert (raised.value.reason, len(server.calls)) == ("length", requests)


@streamed_ways
def test_a_stream_hangs_up_on_a_stall(ask):
    def stall(request):
        def chunks():
            yield from [sse({"choices": [{"delta": {"content": text}}]}) for text in ["{", *["\n "] * 500]]
            request.socket.recv(1)

        return 200, {}, chunks()

    with scripted(stall) as (client, server):
        with pytest.raises(AnswerError, match="whitespace") as raised:
            ask(client, CHAT, "Count", answer=int)
        assert server.wait_until_open(0)
    assert (raised.value.reason, raised.value.response.cost, len(server.calls)) == ("length", None, 1)


@streamed_ways
def test_whitespace_inside_a_string_is_no_stall(ask):
    padded = 'a"' + " " * 5000

    def slowly(request):
        text = json.dumps({"answer": padded})
        pieces = [sse({"choices": [{"delta": {"content": text[i : i + 500]}}]}) for i in range(0, 5500, 500)]
        return 200, {}, [*pieces, sse({"choices": [{"delta": {}, "finish_reason": "stop"}]}, "[DONE]")]

    with scripted(slowly) as (client, _):
        assert ask(client, CHAT, "Pad", answer=str).answer == padded


def test_a_run_remembers_a_stall_in_later_turns():
    with scripted(STALL) as (client, _):
        call = prepared(client, CHAT, {"type": "integer"})
        attempt = call.attempt([Message.user("Count")], RetryState())
        attempt.begin(10, awaits=False)
        finish(attempt.read())
        step = call.judge(attempt, call.options.patience, remaining=10)
    assert "response_format" in attempt.plan.body
    assert "response_format" not in call.attempt(attempt.body.given, step.retry.next_turn()).plan.body


@every_way
def test_rejections_go_down_the_hosts_and_then_drop_the_format(ask):
    steps = rejection(), rejection("Google"), rejection("Gamma"), GOOD
    with scripted(*steps, metadata=METADATA, profile=PINNED, retries=0) as (client, server):
        assert ask(client, ROUTED, "Count", answer=int).answer == 7
    assert ladder(server) == [
        (ALL, None, True),
        (ALL[1:], ALL[:1], True),
        (ALL[2:], ALL[:2], True),
        (ALL, None, False),
    ]


def test_the_ladder_goes_on_after_the_host_that_was_named():
    with scripted(rejection("Google"), GOOD, metadata=METADATA, profile=PINNED) as (client, server):
        client.complete(ROUTED, "Count", answer=int)
    assert ladder(server)[1] == (["gamma"], ["google-vertex"], True)


@pytest.mark.parametrize(("profile", "requests"), [(PINNED, 4), (None, 2)])
def test_endless_rejections_end_as_an_invalid_reply(profile, requests):
    with scripted(rejection("Stranger"), metadata=METADATA, profile=profile, retries=9) as (client, server):
        with pytest.raises(ModelError, match="expected schema") as raised:
            client.complete(ROUTED, "Count", answer=int)
    assert (raised.value.kind, len(server.calls)) == ("invalid_reply", requests)


def test_a_refused_schema_starts_no_ladder_but_a_refused_generation_does():
    with scripted(failure(400, "Your schema does not match the expected schema")) as (client, server):
        with pytest.raises(ModelError) as raised:
            client.complete(CHAT, "Count", answer=int)
    assert (raised.value.kind, len(server.calls)) == ("rejected", 1)
    with scripted(failure(400, "Failed to generate JSON", code="json_validate_failed"), GOOD) as (client, _):
        assert client.complete("groq:openai/gpt-oss-120b", "Count", answer=int).answer == 7


def test_a_rejecter_that_is_not_pinned_is_the_one_ignored():
    profile = Profile.from_dict({"default": {"providers": {"order": ["Alpha"]}}})
    steps = rejection("Google"), rejection("Gamma"), GOOD
    with scripted(*steps, metadata=METADATA, profile=profile) as (client, server):
        assert client.complete(ROUTED, "Count", answer=int).answer == 7
    pins = ["alpha"]
    assert ladder(server) == [(pins, None, True), (pins, ["google-vertex"], True), (pins, None, False)]
