"""A call left in the text is told from an answer that talks about calls."""

import json

import pytest

from trimtab.wire.leaks import leaked_call

CALL = '{"name": "pay", "arguments": {"amount": 5}}'
MARKUP = [
    f"<tool_call>\n{CALL}\n</tool_call>",
    '<tool_call>{"name": "other", "argu',
    "<tool_call>pay\n<arg_key>amount</arg_key><arg_value>5</arg_value></tool_call>",
    "<tool_call>\n<function=pay>\n<parameter=amount>5</parameter></function></tool_call>",
    '<function=pay>{"amount": 5}</function>',
    f"[TOOL_CALLS][{CALL}]",
    '[TOOL_CALLS]pay[ARGS]{"amount": 5}',
    f"<|python_tag|>{CALL}",
    f"<|tool_call|>[{CALL}]",
    f"<TOOLCALL>[{CALL}]</TOOLCALL>",
    '<|channel|>commentary to=functions.pay <|constrain|>json<|message|>{"amount": 5}<|call|>',
    'assistantcommentary to=functions.pay json{"amount": 5}',
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.pay:0<|tool_call_argument_begin|>{}",
    "<\uff5ctool\u2581calls\u2581begin\uff5c><\uff5ctool\u2581call\u2581begin\uff5c>pay<\uff5ctool\u2581sep\uff5c>{}",
    '<invoke name="pay">\n<parameter name="amount">5</parameter></invoke>',
    "<|tool_call>call:pay{amount:5}<tool_call|>",
]


@pytest.mark.parametrize("markup", MARKUP)
def test_markup_is_a_leak_unless_it_is_quoted(markup):
    assert leaked_call(markup, ["pay"]) and leaked_call(f"I will use `pay` now. {markup}", ["pay"])
    assert not leaked_call(f"A call looks like this:\n```\n{markup}\n```\nThat is all.", ["pay"])
    assert not leaked_call(f"Write `{' '.join(markup.split())}` to call it.", ["pay"])
    assert not leaked_call(json.dumps({"example": markup}), ["pay"])
    assert not leaked_call(f"<think>{markup}</think>It is paid.", ["pay"])
    assert not leaked_call(markup, [])


@pytest.mark.parametrize(
    "text",
    [
        CALL,
        f" [{CALL}]\n",
        f"{CALL}\n{CALL}",
        f"```json\n{CALL}\n```",
        CALL[:-2],
        '{"type": "function", "name": "pay", "parameters": {}}',
        f'{{"tool_calls": [{{"id": "1", "function": {CALL}}}]}}',
        "[pay(amount=5)]",
    ],
)
def test_bare_json_is_a_leak_only_if_it_calls_an_offered_tool(text):
    assert leaked_call(text, ["pay"]) and not leaked_call(text, ["refund"])


@pytest.mark.parametrize(
    "text",
    [
        "",
        "It is paid.",
        "Qwen wraps calls in <tool_call> and </tool_call> tags, and Mistral writes [TOOL_CALLS] first.",
        '{"name": "pay"}',
        '{"name": "pay", "description": "Pays.", "parameters": {}}',
        '{"name": ["pay"], "arguments": {}}',
        "It printed <function pay at 0x7f>.",
        "[" * 100_000,
        "<tool_call " * 100_000,
    ],
    ids=lambda text: text[:30],
)
def test_an_answer_is_no_leak(text):
    assert not leaked_call(text, ["pay"])
