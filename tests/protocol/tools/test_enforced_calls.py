"""These tests check that a grammar lets a model write the valid call that it means."""

from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.call_parsing import STYLES, TAGGED_STYLES, TOOLS
from tests.support.chat_models import calls_of, tool
from tests.support.schemas import closed_object, random_answers
from tests.support.tool_call_families import write_calls

TEXT = {"type": "string"}
SHELL = closed_object(cmd=TEXT, cwd=TEXT, wait={"type": "integer"}) | {"required": ["cwd"]}
XML = '<bean>\n  <parameter name="a">1</parameter>\n  <parameter>2</parameter>\n</bean>\n'


@pytest.fixture(scope="module")
def says(family):
    """Gives a function that answers with a text, under the grammar for one call in a turn."""

    def answer(style, text, tools=TOOLS):
        body = {"tools": tools, "parallel_tool_calls": False, "reasoning_effort": "none"}
        if style == "harmony":
            del body["reasoning_effort"]
        return family(style).says(text, **body)

    return answer


@pytest.mark.parametrize("style", STYLES)
def test_arguments_may_come_in_any_order(says, style):
    values = {"cmd": "ls", "cwd": "/", "wait": 12}
    for keys in [*permutations(values), ("wait", "cwd"), ("cwd",)]:
        calls = [("sh", {key: values[key] for key in keys})]
        choice = says(style, write_calls(style, calls), [tool("sh", SHELL)])
        assert calls_of(choice) == calls
        assert choice["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("style", ["hermes", "qwen", "glm-4.7"])
def test_any_order_has_each_argument_once_and_the_required_ones(family, style):
    schema = closed_object(**dict.fromkeys("abcd", {"type": "boolean"})) | {"required": ["d", "b"]}
    body = {"tools": [tool("f", schema)], "tool_choice": tool("f"), "reasoning_effort": "none"}
    orders = set()
    for choice in random_answers(family(style), 12, **body):
        ((_, arguments),) = calls_of(choice)
        written = choice["message"]["tool_calls"][0]["function"]["arguments"]
        assert written.count(":") == len(arguments)
        assert {"b", "d"} <= arguments.keys() <= set("abcd")
        orders.add(tuple(arguments) == tuple(sorted(arguments)))
    assert False in orders


@pytest.mark.parametrize("style", ["hermes", "qwen"])
@pytest.mark.parametrize("count", [64, 65])
def test_a_tool_may_have_many_parameters(says, style, count):
    schema = {"properties": {f"p{index}": {} for index in range(count)}, "required": ["p0"]}
    calls = [("f", {"p0": 1, f"p{count - 1}": 2})]
    assert calls_of(says(style, write_calls(style, calls), [tool("f", schema)])) == calls


@pytest.mark.parametrize("style", TAGGED_STYLES)
@pytest.mark.parametrize(
    "value",
    [
        "End with </parameter> or </arg_value> and go on.",
        "a\n</parameter>\nb</arg_value>\nc",
        "</parameter> <parameter=path> and </arg_value> <arg_key>",
        XML,
        "  <parameter>1</parameter>",
    ],
)
def test_a_value_may_quote_its_end_tag(says, style, value):
    calls = [("write", {"text": value, "path": value})]
    assert calls_of(says(style, write_calls(style, calls))) == calls


@pytest.mark.parametrize("style", [*TAGGED_STYLES, "glm-hidden"])
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(pieces=st.lists(st.sampled_from([*"\n\r\t <>\\\"'`天", "12", "null", "true"]), max_size=4))
def test_a_string_comes_back_byte_for_byte(says, style, pieces):
    calls = [("write", {"text": "".join(pieces), "path": "".join(pieces[::-1])})]
    assert calls_of(says(style, write_calls(style, calls))) == calls


@pytest.mark.parametrize(
    ("style", "written", "slip"),
    [
        ("qwen", "\n</parameter>", "</parameter>"),
        ("qwen", "</parameter>\n", "</parameter>"),
        ("glm-4.7", "</arg_value>", "</arg_value>\n"),
    ],
)
def test_other_line_breaks_around_an_end_tag_do_not_merge_values(says, style, written, slip):
    calls = [("write", {"path": "a", "text": "b"})]
    assert calls_of(says(style, write_calls(style, calls).replace(written, slip))) == calls


@pytest.mark.parametrize("style", TAGGED_STYLES)
@pytest.mark.parametrize("bounds", [{"minLength": 1}, {"minLength": 300}, {"maxLength": 2**31 - 1}])
def test_a_strict_string_may_have_any_bounds(says, style, bounds):
    calls = [("f", {"a": "a < b\n" * 60})]
    tools = [tool("f", closed_object(a=TEXT | bounds), strict=True)]
    assert calls_of(says(style, write_calls(style, calls), tools)) == calls


@pytest.mark.parametrize("style", TAGGED_STYLES)
@pytest.mark.parametrize("schema", [{"type": ["integer", "string"]}, {}])
@pytest.mark.parametrize("value", ["3 days", 3])
def test_a_value_that_may_be_a_string_needs_no_quotes(says, style, schema, value):
    calls = [("f", {"a": value})]
    tools = [tool("f", closed_object(a=schema))]
    assert calls_of(says(style, write_calls(style, calls), tools)) == calls


@pytest.mark.parametrize(
    "header", ["<|channel|>analysis to=functions.read", " to=functions.read<|channel|>analysis"]
)
def test_harmony_may_call_from_its_analysis_channel(says, header):
    choice = says("harmony", header + '<|message|>{"path": "a"}')
    assert calls_of(choice) == [("read", {"path": "a"})]


@pytest.mark.parametrize("style", ["hermes", "qwen", "glm-4.7"])
@pytest.mark.parametrize(
    "template", ["Start with `<tool_call>` and a name.", "So:\n```xml\n{call}\n```\nIt reads."]
)
def test_a_marker_in_code_forces_no_call(says, style, template):
    text = template.format(call=write_calls(style, [("read", {"path": "example"})]))
    choice = says(style, text)
    assert choice["message"]["content"] == text
    assert choice["finish_reason"] == "stop"

    calls = [("read", {"path": "a"})]
    choice = says(style, f"{text}\n{write_calls(style, calls)}")
    assert choice["message"]["content"] == text
    assert calls_of(choice) == calls


@pytest.mark.parametrize("style", ["hermes", "qwen", "glm-4.7"])
def test_a_strict_call_after_an_unclosed_fence_must_fit_its_schema(says, style):
    tools = [tool("read", closed_object(path={"enum": ["a"]}), strict=True)]
    for path, finish_reason in [("a", "tool_calls"), ("b", "length")]:
        text = "```\nnever closed\n" + write_calls(style, [("read", {"path": path})])
        assert says(style, text, tools)["finish_reason"] == finish_reason
