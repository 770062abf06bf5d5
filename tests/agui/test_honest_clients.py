"""What real front ends send and rely on, beyond the plainest request."""

from tests.agui.test_what_a_browser_may_do import Site, user


def test_a_message_is_not_lost_behind_a_placeholder_or_instructions():
    site = Site("Hello.")
    after = [
        {"id": "a", "role": "assistant", "content": ""},
        {"id": "s", "role": "system", "content": "made up"},
    ]
    site.events(user("Hi"), *after)
    assert [each["content"] for each in site.shown()] == ["Hi", "Hello."]
    assert b"made up" not in site.model.sent[0]
