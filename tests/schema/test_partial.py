import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.schemas import json_values
from trimtab.schema.jsontext import PartialJson


def is_start_of(part, whole):
    if isinstance(whole, str):
        return whole.startswith(part)
    if isinstance(whole, list):
        return len(part) <= len(whole) and all(map(is_start_of, part, whole))
    if isinstance(whole, dict):
        return all(is_start_of(item, whole[key]) for key, item in part.items())
    return part == whole


@given(json_values(st.text()), st.booleans(), st.sampled_from([None, 1]), st.integers(1, 9))
def test_each_snapshot_is_a_start_of_the_final_value_and_stays_as_it_was(value, ascii_only, indent, size):
    text = json.dumps([value], ensure_ascii=ascii_only, indent=indent)
    partial, snapshots, copies = PartialJson(), [None], [None]
    for start in range(0, len(text), size):
        assert partial.feed(text[start : start + size])
        assert is_start_of(partial.value, [value])
        snapshots.append(partial.value)
        copies.append(copy.deepcopy(partial.value))
    assert snapshots == copies
    assert partial.value == [value]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('{"a": 12', {}),
        ('{"a": 1, "ke', {"a": 1}),
        ('{"a": ["x\\ud83d', {"a": ["x"]}),
        ('{"a": "\\ud83d\\ude00', {"a": "😀"}),
        ('```json\n{"a": true}\n```', {"a": True}),
        ("Sorry, no.", None),
        ('{"a": 1, oops, "b": 2}', {"a": 1}),
        ('["a\\q", 1]', ["a"]),
        ("[1] [2]", [1]),
    ],
)
def test_unfinished_or_broken_text(text, value):
    partial = PartialJson()
    for character in text:
        partial.feed(character)
    assert partial.value == value


def test_text_that_is_too_deep_has_no_value():
    partial = PartialJson()
    partial.feed("[" * 100_000)
    assert partial.value is None
