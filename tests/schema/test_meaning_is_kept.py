"""Hand-written schemas whose meaning a rewrite for a provider could lose."""

import json
from dataclasses import dataclass
from typing import Annotated

import pytest
from jsonschema import Draft202012Validator as Reference
from msgspec import Meta

import trimtab as tt


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def plan(model, **settings):
    return tt.Client(env={}).plan(model, "Hi", **settings)


@pytest.mark.parametrize(
    ("bounds", "enforced", "described"),
    [
        ({"minimum": 0, "exclusiveMinimum": True}, {"exclusiveMinimum": 0}, "Must be greater than 0."),
        ({"maximum": 9, "exclusiveMaximum": True}, {"exclusiveMaximum": 9}, "Must be less than 9."),
        ({"minimum": 0, "exclusiveMinimum": False}, {"minimum": 0}, "Must be at least 0."),
    ],
)
def test_a_bound_made_exclusive_by_a_flag_reaches_the_model_as_a_number(bounds, enforced, described):
    answer = holding(n={"type": "integer", **bounds})
    openai = plan("openai:gpt-5.4", answer=answer).body["text"]["format"]["schema"]
    assert openai["properties"]["n"] == {"type": "integer", **enforced}
    claude = plan("anthropic:claude-opus-4-6", answer=answer).body["output_config"]["format"]["schema"]
    assert claude["properties"]["n"] == {"type": "integer", "description": described}


@pytest.mark.parametrize("step", ["items/0", "additionalItems"])
def test_a_reference_into_a_tuple_follows_it_when_it_is_respelled(step):
    pair = {"type": "array", "items": [{"type": "string"}], "additionalItems": {"type": "string"}}
    tool = tt.FunctionTool("f", None, holding(items=pair, name={"$ref": f"#/properties/items/{step}"}))
    sent = Reference(plan("anthropic:claude-opus-4-6", tools=[tool]).body["tools"][0]["input_schema"])
    assert [sent.is_valid({"items": [], "name": name}) for name in ("a", 1)] == [True, False]


def test_properties_beside_a_reference_do_not_shut_out_those_of_its_target():
    pet = {"$ref": "#/$defs/named", **holding(age={"type": "integer"})}
    answer = holding(pet=pet) | {"$defs": {"named": holding(name={"type": "string"})}}
    sent = plan("openai:gpt-5.4", answer=answer)
    assert [(each.field, each.sent) for each in sent.adjustments] == [("grammar", "json")]
    assert "named" in json.dumps(sent.body)


def test_a_class_whose_schema_was_opened_by_hand_is_built_from_its_own_fields():
    @dataclass
    class Point:
        x: int

    def plot(point: Annotated[Point, Meta(extra_json_schema={"additionalProperties": True})]): ...

    assert tt.derive(plot).decode('{"point": {"x": 1, "y": 2}}') == {"point": Point(1)}
