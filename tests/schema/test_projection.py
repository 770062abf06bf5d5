import copy
import json
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator as Reference
from msgspec import Meta

from tests.support.corpus import CORPUS, needs_corpus
from tests.support.schemas import fitting, records, types
from trimtab import FunctionTool, InvalidValue
from trimtab.schema.derive import declared
from trimtab.schema.projection import Projection, project, unwrap, wrap
from trimtab.schema.values import TypeCodec

CLOSED = ["openai", "anthropic", "strict_all_required"]
SUBSETS = [*CLOSED, "gemini"]
STRUCTURE = {
    "type",
    "enum",
    "anyOf",
    "items",
    "properties",
    "required",
    "additionalProperties",
    "description",
    "title",
}
TAKEN = {
    "openai": STRUCTURE | {"format", "pattern", "minLength", "exclusiveMinimum", "maximum"},
    "anthropic": STRUCTURE | {"format"},
    "gemini": STRUCTURE | {"format", "maximum"},
    "strict_all_required": STRUCTURE,
}


def holding(child, *, required=True, **more):
    return {"type": "object", "properties": {"x": child}, "required": ["x"] * required, **more}


def nodes(schema):
    yield schema
    children = [*schema.get("properties", {}).values(), *schema.get("anyOf", ()), schema.get("items")]
    for child in filter(None, children):
        yield from nodes(child)


@settings(max_examples=200)
@given(records(types(free_form=False)), st.sampled_from(SUBSETS), st.data())
def test_any_reply_to_the_projection_restores_to_a_value_of_the_original(annotation, subset, data):
    codec = TypeCodec(annotation)
    before = copy.deepcopy(codec.schema)
    projection = project(codec.schema, subset)
    assert codec.schema == before
    Reference.check_schema(projection.schema)
    for node in nodes(projection.schema):
        assert node.keys() <= TAKEN[subset]
        assert "type" in node or "anyOf" in node
        if node.get("type") == "object":
            assert node["additionalProperties"] is False
            if subset in ("openai", "strict_all_required"):
                assert node["required"] == list(node["properties"])
    restored = projection.restore(json.dumps(data.draw(fitting(projection.schema))))
    Reference(codec.schema).validate(json.loads(restored))
    codec.decode(restored)


@dataclass
class Query:
    price: Decimal
    limit: Annotated[int, Meta(ge=1, description="Rows.")] = 10
    cursor: str | None = "start"


@pytest.mark.parametrize("subset", ["openai", "strict_all_required"])
def test_null_means_the_default_unless_the_type_allows_none(subset):
    projection = project(TypeCodec(Query).schema, subset)
    reply = '{"price": 0.10000000000000000001, "limit": null, "cursor": null}'
    Reference(projection.schema).validate(json.loads(reply))
    assert projection.changed_shape
    assert projection.restore(reply) == '{"price":0.10000000000000000001,"cursor":null}'


@pytest.mark.parametrize(
    "text", ['{"price":  1.0, "cursor": null}', '{"limit": null', "[" * 5000 + "null", "null"]
)
def test_text_with_nothing_to_restore_is_kept_as_sent(text):
    assert project(TypeCodec(Query).schema, "openai").restore(text) is text


def test_stripped_constraint_is_recorded_described_and_checked_locally():
    codec = TypeCodec(Query)
    projection = project(codec.schema, "anthropic")
    assert projection.stripped == ["limit: minimum"]
    assert projection.schema["properties"]["price"] == {"type": "number"}
    assert projection.schema["properties"]["limit"] == {
        "type": "integer",
        "description": "Rows. Must be at least 1. Defaults to 10.",
    }
    assert (projection.changed_shape, projection.optional, projection.unions) == (False, 2, 1)
    with pytest.raises(InvalidValue, match="limit: must be at least 1"):
        codec.decode(projection.restore('{"price": 1, "limit": 0}'))


@pytest.mark.parametrize("required", [True, False])
@pytest.mark.parametrize("annotation", [dict[str, Any], dict[str, int], dict, Any, list, dict | None])
def test_free_form_value_is_never_closed_or_left_out(annotation, required):
    schema = holding(TypeCodec(annotation).schema, required=required)
    for subset in CLOSED:
        assert project(schema, subset).startswith("x")
    assert isinstance(project(schema, "gemini"), Projection)
    assert project(schema, "any").schema == schema


def test_keywords_are_not_confused_with_property_names():
    schema = {
        "type": "object",
        "properties": {name: {"type": "string"} for name in ("default", "minimum", "$ref")},
    }
    assert project(schema, "anthropic").schema == {**schema, "additionalProperties": False}


def test_hand_written_forms_are_rewritten():
    cat = {"properties": {"kind": {"const": "cat"}, "age": {"type": ["integer", "null"], "minimum": 0}}}
    pet = {"oneOf": [{"allOf": [{"$ref": "#/definitions/cat"}]}, {"type": "string", "pattern": "(?!a)"}]}
    projection = project(holding(pet, definitions={"cat": cat}), "openai")
    assert projection.schema["properties"]["x"]["anyOf"] == [
        {
            "type": "object",
            "properties": {
                "kind": {"type": "string", "enum": ["cat"]},
                "age": {"anyOf": [{"type": "integer", "minimum": 0}, {"type": "null"}]},
            },
            "required": ["kind", "age"],
            "additionalProperties": False,
        },
        {"type": "string", "description": "Must match (?!a)."},
    ]
    assert projection.stripped == ["x: pattern", "x: oneOf"]


def test_recursion_goes_only_where_it_is_taken():
    chain = holding({"$ref": "#"}, required=False)
    tree = holding({"type": "array", "items": {"$ref": "#"}})
    taken = {s: [isinstance(project(each, s), Projection) for each in (chain, tree)] for s in SUBSETS}
    assert taken == {
        "openai": [True, True],
        "gemini": [True, False],
        "anthropic": [False, False],
        "strict_all_required": [False, False],
    }
    projection, reply = project(chain, "openai"), {"x": {"x": {"x": None}}}
    Reference(projection.schema).validate(reply)
    assert projection.restore(json.dumps(reply)) == '{"x":{"x":{}}}'


def test_schema_past_a_providers_size_is_not_sent():
    deep = {"type": "string"}
    for _ in range(11):
        deep = holding(deep)
    assert "11 levels" in project(deep, "openai")
    wide = {"type": "object", "properties": {f"p{index}": {"type": "string"} for index in range(25)}}
    assert "25 optional" in project(wide, "anthropic")
    doubling = {
        f"d{n}": {"properties": dict.fromkeys("ab", {"$ref": f"#/$defs/d{n + 1}"})} for n in range(40)
    }
    schema = holding({"$ref": "#/$defs/d0"}, **{"$defs": {**doubling, "d40": {"type": "string"}}})
    assert "over 10000 parts" in project(schema, "gemini")


@pytest.mark.parametrize(
    ("annotation", "needed"), [(Query, False), (list[Query], True), (Query | None, True)]
)
def test_only_a_plain_object_goes_unwrapped(annotation, needed):
    schema = TypeCodec(annotation).schema
    assert (wrap(schema) is not schema) is needed


def test_wrapping_keeps_references_pointing_at_the_same_schemas():
    members = [{"$ref": "#"}, {"$ref": "#/$defs/n"}]
    wrapped = wrap({"type": "array", "items": {"anyOf": members}, "$defs": {"n": {"type": "integer"}}})
    for schema in (wrapped, project(wrapped, "openai").schema):
        assert Reference(schema).is_valid({"answer": [1, [2]]})
        assert not Reference(schema).is_valid({"answer": [{"answer": []}]})


def test_unwrapping_keeps_every_digit():
    assert unwrap(' {"answer": [19.990, 1e400, "é"] }') == '[19.990, 1e400, "é"]'


@pytest.mark.parametrize(
    "text",
    ["[1]", '{"answer": 1, "why": 2}', "{}", '{"answer": [1', "", "\udc80", '{"answer":' + "[" * 99_999],
    ids=range(7),
)
def test_reply_that_is_not_the_wrapper_is_kept_as_sent(text):
    assert unwrap(text) is text


def recorded_tools():
    for path in sorted(CORPUS.glob("exchanges/*/*.json")):
        for exchange in json.loads(path.read_bytes())["exchanges"]:
            body = (exchange["request"] or {}).get("body")
            for tool in (body.get("tools") or ()) if isinstance(body, dict) else ():
                tool = tool.get("function", tool) if isinstance(tool, dict) else {}
                if isinstance(schema := tool.get("parameters") or tool.get("input_schema"), dict):
                    yield path.name, tool.get("strict"), schema, exchange["response"]


@needs_corpus
def test_recorded_schemas_are_taken_or_refused_as_providers_did():
    accepted = refused = 0
    for name, strict, schema, response in recorded_tools():
        provider = name.partition("--")[0]
        if response["status"] == 200:
            declared(lambda **values: None, FunctionTool("recorded", None, schema))
            if strict and provider in ("openai", "anthropic"):
                assert isinstance(project(schema, provider), Projection), name
                accepted += 1
        elif strict and provider == "anthropic" and "Too many strict tools" not in response["body"]:
            assert isinstance(project(schema, provider), str), name
            refused += 1
    assert accepted > 50 and refused > 5
