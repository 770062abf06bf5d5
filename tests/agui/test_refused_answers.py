"""An answer that `check` refuses does not stay in the browser."""

from tests.agui.test_what_a_browser_may_do import Site, user


def test_the_last_attempt_is_taken_back_too():
    site = Site("We guarantee it.", check=lambda ctx, answer: False)
    events = site.events(user("Will it last?"))
    assert events[-1]["code"] == "answer_invalid"
    assert [each["role"] for each in events[-2]["messages"]] == ["user"]
    assert [each["role"] for each in site.shown()] == ["user"]
