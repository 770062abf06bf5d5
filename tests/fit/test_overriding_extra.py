import pytest

import trimtab as tt


@pytest.mark.parametrize(
    ("model", "settings", "extra", "adjusted"),
    [
        ("gpt-4.1", {"temperature": 0.2, "top_p": 0.5}, {"temperature": 1}, [("temperature", 0.2, 1)]),
        ("gpt-4.1", {"temperature": 0.2}, {"temperature": 0.2, "store": True}, []),
        ("gpt-5", {"reasoning": "max"}, {"reasoning": {"effort": "low"}}, [("reasoning", "max", "low")]),
        ("gpt-5", {"reasoning": "low"}, {"reasoning": {"summary": "auto"}}, []),
        ("claude-sonnet-4-5", {"stop": "a"}, {"stop_sequences": ["b"]}, [("stop", ["a"], ["b"])]),
        ("claude-sonnet-4-5", {}, {"max_tokens": 5}, []),
        (
            "gemini-2.5-flash",
            {"max_output_tokens": 900},
            {"generationConfig": {"maxOutputTokens": 5}},
            [("max_output_tokens", 900, 5)],
        ),
        ("openai-chat:gpt-4.1", {"answer": int}, {"response_format": None}, [("grammar", "schema", None)]),
    ],
)
def test_a_setting_that_extra_overwrites_is_an_adjustment(model, settings, extra, adjusted):
    plan = tt.Client().plan(model, "hello", extra=extra, **settings)
    assert [(each.field, each.requested, each.sent) for each in plan.adjustments] == adjusted
