"""These tests check that no schema of a tool that is not strict is refused under a grammar."""

import pytest

from ntx_gds.protocol.errors import RequestError
from tests.support.chat_models import calls_of, tool
from tests.support.tool_call_families import write_calls

FAMILIES = ["qwen", "glm-4.7", "kimi", "devstral"]
MUST_CALL = {"tool_choice": "required", "reasoning_effort": "none"}
UNENFORCEABLE = [
    ({"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z.]+$"}, "a@b.c"),
    ({"type": "string", "pattern": r"\bx\b"}, "x"),
    ({"type": "string", "pattern": r"^(a)\1$"}, "aa"),
    ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 7),
    ({"type": "integer", "exclusiveMinimum": True, "minimum": 0}, 7),
    ({"type": "number", "maximum": 1.7976931348623157e308, "multipleOf": 1e-12}, 0.5),
    ({"type": "array", "items": {"$ref": "#/$defs/Name"}}, ["ab"]),
    ({"type": "object", "patternProperties": {"^(?!_)": {}}, "properties": {}}, {"a": 1}),
    ({"type": "integer", "$ref": "https://schemas.example/count.json"}, 7),
    ({"type": "integer", "minimum": 9, "maximum": 1}, 7),
]


def parameters_with(schema):
    return {
        "type": "object",
        "properties": {"x": schema, "unit": {"type": "string", "enum": ["cm"]}},
        "required": ["x", "unit"],
        "$defs": {"Name": {"type": "string", "pattern": "^(?=a)"}},
    }


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("schema", "value"), UNENFORCEABLE, ids=range(len(UNENFORCEABLE)))
def test_what_cannot_be_enforced_is_passed_over(family, name, schema, value):
    calls = [("f", {"x": value, "unit": "cm"})]
    tools = [tool("f", parameters_with(schema))]
    choice = family(name).says(write_calls(name, calls), tools=tools, **MUST_CALL)
    assert calls_of(choice) == calls


@pytest.mark.parametrize("name", FAMILIES)
def test_the_rest_of_the_schema_is_enforced_and_the_model_sees_all_of_it(family, name):
    schema, value = UNENFORCEABLE[0]
    fields = {"tools": [tool("f", parameters_with(schema))]} | MUST_CALL
    text = write_calls(name, [("f", {"x": value, "unit": "km"})])
    assert calls_of(family(name).says(text, **fields)) == [("f", {"x": value, "unit": "cm"})]
    assert "(?!" in family(name).prompt(**fields)


def test_a_strict_tool_is_still_refused(family):
    tools = [tool("f", parameters_with(UNENFORCEABLE[0][0]), strict=True)]
    with pytest.raises(RequestError, match="In the tool f: The schema cannot be enforced"):
        family("hermes").accept(tools=tools)
