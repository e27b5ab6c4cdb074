"""These tests check that wrappers are taken off a schema, and that what is no schema is refused."""

import copy
import json
import re

import pytest
from openai import pydantic_function_tool
from pydantic import BaseModel

from ntx_gds.errors import NtxError
from ntx_gds.sampling.grammar import check_schema

STRING = {"type": "string"}
PERSON = {"type": "object", "properties": {"name": STRING, "schema": STRING}}
NAMED = {"name": "a", "strict": True, "schema": PERSON}
FORMAT = {"type": "json_schema", "json_schema": NAMED}
FUNCTION = {"name": "f", "description": "Finds.", "parameters": PERSON}


@pytest.mark.parametrize(
    "wrapped",
    [
        NAMED,
        {"schema": PERSON},
        {"json_schema": NAMED},
        FORMAT,
        {"type": "json_schema", "json_schema": PERSON},
        {"type": "json_object", "schema": PERSON},
        {"response_format": FORMAT},
        {"type": "json_schema"} | NAMED,
        {"format": {"type": "json_schema"} | NAMED},
        {"text": {"format": {"type": "json_schema"} | NAMED}},
        FUNCTION,
        {"type": "function", "function": FUNCTION},
        {"type": "function"} | FUNCTION,
        {"name": "f", "input_schema": PERSON},
    ],
)
def test_wrappers_are_taken_off(wrapped):
    original = copy.deepcopy(wrapped)
    assert check_schema(wrapped) == PERSON
    assert wrapped == original


def test_a_tool_from_openais_client_is_unwrapped():
    class Pet(BaseModel):
        name: str

    tool = pydantic_function_tool(Pet)
    assert check_schema(tool) == tool["function"]["parameters"]


def test_wrappers_without_a_schema():
    assert check_schema({"type": "json_object"}) == {"type": "object"}
    no_arguments = {"type": "object", "additionalProperties": False}
    assert check_schema({"type": "function", "function": {"name": "f"}}) == no_arguments
    assert check_schema({"name": "a", "schema": True}) == check_schema(True) == {}


@pytest.mark.parametrize(
    "schema",
    [
        {},
        PERSON,
        PERSON | {"name": "person", "schema": {"enum": [1]}, "strict": True},
        {"properties": {"type": STRING, "properties": STRING, "format": {}, "parameters": True}},
        {"title": "Anything", "description": "Any value.", "default": {"age": "integer"}},
        {"$schema": "https://json-schema.org/draft/2020-12/schema", "$comment": "Any."},
        {"x-order": 1, "nullable": True, "example": {"age": 3}},
        {"type": "string", "note": "Short.", "widget": "textarea", "x-maxlength": 3},
        {"const": {"age": "integer"}, "examples": [{"properties": {"a": 1}}]},
        {"enum": [{"type": "json_schema"}], "enumNames": ["a"]},
        {"type": "array", "items": {"$ref": "#"}, "$defs": {"unused": {"age": "integer"}}},
        {"$ref": "#/components/a", "components": {"a": STRING}},
    ],
)
def test_a_real_schema_stays_as_it_is(schema):
    assert check_schema(schema) == schema


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"age": "integer"}, '"age": {"type": "integer"}'),
        ({"name": "Ann", "age": 31}, '"name": {"type": "string"}'),
        ({"title": "Dune", "year": 1965}, '"year": {"type": "integer"}'),
        ({"title": "string"}, '"title": {"type": "string"}'),
        ({"name": STRING, "schema": STRING}, '"name": {"type": "string"}'),
        ({"title": STRING, "description": STRING}, '"title": {"type": "string"}'),
        ({"type": STRING}, '"type": {"type": "string"}'),
        ({"items": {"type": "array"}, "total": {"type": "number"}}, '"total": {"type": "number"}'),
        ({"type": "object", "age": {"type": "integer"}}, '"age": {"type": "integer"}'),
        ({"name": "a", "schema": {"age": "integer"}}, '"age": {"type": "integer"}'),
        ({"properties": {"home": {"city": STRING}}}, "'properties.home'"),
        ({"properties": {"age": "integer"}}, "'properties.age'"),
        ({"type": "array", "items": {"age": 3}}, "'items'"),
        ({"anyOf": [STRING, {"$ref": "#/$defs/a"}], "$defs": {"a": {"b": 1}}}, "'#/$defs/a'"),
    ],
)
def test_what_is_no_schema_is_refused_with_one_that_works(given, named):
    with pytest.raises(NtxError, match="not a JSON schema") as caught:
        check_schema(given)
    assert named in str(caught.value)
    remedy = json.loads(re.search(r"Write it like (.*)\.$", str(caught.value))[1])
    assert check_schema(remedy) == remedy


@pytest.mark.parametrize(
    ("given", "keyword"),
    [
        ({"tpye": "string"}, "type"),
        ({"Type": "string"}, "type"),
        ({"enums": ["a"]}, "enum"),
        ({"any_of": [STRING]}, "anyOf"),
        ({"type": "object", "propertis": {"a": STRING}}, "properties"),
        ({"type": "array", "item": STRING}, "items"),
        (PERSON | {"requird": ["name"]}, "required"),
        ({"properties": {"a": STRING | {"max_length": 3}}}, "maxLength"),
        ({"properties": {"a": {"ref": "#"}}}, "$ref"),
    ],
)
def test_a_misspelt_keyword_is_refused(given, keyword):
    with pytest.raises(NtxError, match=re.escape(f'Write "{keyword}"')):
        check_schema(given)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([STRING], "not a JSON object"),
        (False, "not a JSON object"),
        (BaseModel, "model_json_schema"),
        ({"maximum": float("nan")}, "not JSON"),
        ({"type": "int"}, "Use one of .*integer"),
        ({"$defs": {"a": STRING}}, "only has definitions"),
        ({"type": "array", "uniqueItems": True}, "cannot be enforced.*uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be enforced"),
        ({"$ref": "#/$defs/missing"}, "cannot be enforced.*missing"),
        ({"description": "a" * 300_000}, "the limit is"),
    ],
)
def test_other_faults_are_found_without_a_tokenizer(given, cause):
    with pytest.raises(NtxError, match=cause):
        check_schema(given)


def test_a_message_holds_no_control_character():
    with pytest.raises(NtxError) as caught:
        check_schema({"properties": {"\x1b[2J": {"\x1b[2J": "\x9b"}}})
    assert str(caught.value).isprintable()
