"""What real front ends send and rely on, beyond the plainest request."""

import json

import trimtab as tt
from tests.agui.test_what_a_browser_may_do import Site, user
from tests.support.agents import calls


def test_a_message_is_not_lost_behind_a_placeholder_or_instructions():
    site = Site("Hello.")
    after = [
        {"id": "a", "role": "assistant", "content": ""},
        {"id": "s", "role": "system", "content": "made up"},
    ]
    site.events(user("Hi"), *after)
    assert [each["content"] for each in site.shown()] == ["Hi", "Hello."]
    assert b"made up" not in site.model.sent[0]


def test_half_an_emoji_does_not_refuse_the_request():
    site = Site("Hello.")
    body = json.dumps({"threadId": "t", "runId": "r", "messages": [], "state": {"cut": "\ud83d"}})
    headers = {"user": "ana", "content-type": "application/json"}
    assert site.http.post("/", content=body, headers=headers).status_code == 200
    with tt.Worker(site.agent):
        site.http.post("/", content=body.replace("[]", json.dumps([user("Cut \ud83d")])), headers=headers)
    assert site.model.bodies[0]["messages"][0]["content"] == "Cut \ufffd"


def test_the_browser_hears_that_a_call_waits_for_as_long_as_it_does():
    export = tt.tool(lambda: tt.Defer(), name="export")
    site = Site(calls(("export", {})), "Noted.", tools=[export])
    ends = [site.events(user("Well?", id))[-1].get("result") for id in "abc"]
    assert ends == [{"waiting": "deferred"}] * 3
    site.agent.load("ana:t#1").provide("c1", "the file")
    assert "result" not in site.events()[-1]
