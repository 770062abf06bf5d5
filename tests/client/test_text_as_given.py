"""Text reaches the provider as it was given, however its message was built."""

import pytest

import trimtab as tt
from tests.support.calls import MODELS


class Marked(str):
    """As NumPy, Beautiful Soup and MarkupSafe give."""


def body(model, prompt):
    return tt.Client(env={}).plan(model, prompt).content


@pytest.mark.parametrize("model", MODELS.values())
@pytest.mark.parametrize("text", ["plain", "naïve", "half \ud83d"])
def test_a_subclass_of_str_is_sent_as_its_text(model, text):
    def talk(text):
        asked = tt.Message.assistant(text, tt.ToolCall("c1", "find", "{}"))
        return [tt.Message.user(text), asked, tt.Message.tool_result("c1", text)]

    assert body(model, Marked(text)) == body(model, text)
    assert body(model, talk(Marked(text))) == body(model, talk(text))


@pytest.mark.parametrize("model", MODELS.values())
@pytest.mark.parametrize("text", ["", " \n", "<the text>", '"%b"\\\n', "\x00\u2028", "漢" * 5000])
def test_a_turn_of_one_text_is_written_as_any_other(model, text):
    def talk(*parts):
        return [tt.Message.user("Hi"), tt.Message("assistant", parts), tt.Message.user("So?")]

    assert body(model, talk(tt.Text(text))) == body(model, talk(tt.Text(text), tt.Text("")))
