"""These tests check that JSON has the finish reason `length` if, and only if, it was cut short."""

import numpy as np
import pytest

from ntx_gds.backend.ops.core import TopLogits
from ntx_gds.jobs.cut_short import cut_short_failure
from ntx_gds.jobs.rows import BatchItem, Label
from ntx_gds.protocol.responder import CHAT_URL
from tests.support.chat_models import Model, calls_of, tool, with_schema
from tests.support.schemas import SIZE, closed_object
from tests.support.tool_call_families import write_calls

SCHEMA = closed_object(a={"type": "string"})
TEXT = '{"a": "x;y"}'
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "x;y"}}\n</tool_call>'
TOOLS = [tool("f", SCHEMA)]
TOOL_CHOICES = [{}, {"tool_choice": "required"}, {"parallel_tool_calls": False}]


def count_tokens(model, text):
    return len(model.tokenizer.encode(text, add_bos=False))


def run(model, text, **body):
    """Returns the builder of a request whose likeliest tokens spell `text`, once it has ended."""
    builder = model.accept(temperature=0, **body)
    (generation,) = builder.generations
    script = model.tokenizer.encode(text, add_bos=False)
    script.append(model.tokenizer.vocabulary.roles["eos"])
    while not generation.finished:
        logits = np.zeros(model.tokenizer.vocab_size, np.float32)
        logits[script.pop(0)] = 30
        generation.sample(TopLogits(np.arange(len(logits)), logits, 30.0))
    return builder


@pytest.mark.parametrize("route", [{}, {"prompt": "a"}])
@pytest.mark.parametrize("stop", [";", "}", '"}', "{"])
def test_a_stop_string_cuts_json_short(plain, route, stop):
    choice = plain.says(TEXT, response_format=with_schema(SCHEMA), stop=stop, **route)
    assert choice["finish_reason"] == "length"


def test_a_stop_string_cuts_a_number_short_though_its_start_is_a_number(plain):
    choice = plain.says("17", response_format=with_schema(SIZE), stop="7")
    assert choice["finish_reason"] == "length"


def test_a_stop_string_in_the_reasoning_leaves_the_json_whole(family):
    body = {"response_format": with_schema(SIZE), "stop": "Hm"}
    assert family("thinking").says("<think>Hm</think>17", **body)["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("schema", "text", "reason"),
    [
        (SCHEMA, TEXT, "stop"),
        (SCHEMA, TEXT[:-1], "length"),
        ({"type": "boolean"}, "true", "stop"),
        ({"type": "string"}, '"a"', "stop"),
        ({"type": "integer"}, "17", "length"),
        (SIZE, "3", "length"),
        (SIZE, "17", "stop"),
    ],
)
def test_json_that_ends_at_the_limit_is_whole_unless_it_could_go_on(plain, schema, text, reason):
    limit = count_tokens(plain, text)
    choice = plain.says(text, response_format=with_schema(schema), max_tokens=limit)
    assert choice["message"]["content"] == text
    assert choice["finish_reason"] == reason


@pytest.mark.parametrize(
    ("spare_context", "body", "limit"),
    [
        (0, {}, None),
        (-1, {}, "context"),
        (-1, {"max_tokens": 99}, "context"),
        (9, {"max_tokens": 2}, "max_tokens"),
        (9, {"stop": ";"}, "stop_string"),
    ],
)
def test_the_request_names_what_cut_it_short(plain, spare_context, body, limit):
    context = 1 + count_tokens(plain, TEXT) + spare_context
    model = Model(plain.runtime.settings.model, context=context)
    builder = run(model, TEXT, prompt=[5], response_format=with_schema(SCHEMA), **body)
    assert builder.generations[0].cut_short_by == limit
    assert builder.json_cut_short == (limit is not None)


@pytest.mark.parametrize("body", TOOL_CHOICES)
def test_a_stop_string_cuts_a_call_short(family, body):
    model = family("hermes")
    assert model.says(CALL, tools=TOOLS, stop=";", **body)["finish_reason"] == "length"
    assert run(model, CALL, tools=TOOLS, stop=";", **body).json_cut_short


@pytest.mark.parametrize("body", TOOL_CHOICES)
def test_a_limit_cuts_a_call_short_even_before_its_name(family, body):
    model = family("hermes")
    for limit in range(1, count_tokens(model, CALL) - 3):
        assert run(model, CALL, tools=TOOLS, max_tokens=limit, **body).json_cut_short, limit


def test_a_batch_row_blames_no_stop_string_for_a_call_beyond_repair(family):
    builder = run(family("hermes"), CALL.replace("x;y", 'x"y'), tools=TOOLS)
    item = BatchItem(Label(number=1, line=1, custom_id=None), CHAT_URL, {})
    assert builder.json_cut_short
    assert "beyond repair" in cut_short_failure(item, builder, {}).message


@pytest.mark.parametrize("body", TOOL_CHOICES)
def test_a_stop_string_after_a_call_leaves_it_whole(family, body):
    choice = family("hermes").says(CALL, tools=TOOLS, stop="</tool_call>", **body)
    assert choice["finish_reason"] == "tool_calls"
    assert calls_of(choice) == [("f", {"a": "x;y"})]


@pytest.mark.parametrize("body", [{}, {"tool_choice": "required"}])
@pytest.mark.parametrize(
    ("name", "stop", "reason"),
    [
        ("qwen", "<parameter=b", "length"),
        ("qwen", "\n<parameter=b>", "length"),
        ("qwen", "parameter=b", "length"),
        ("qwen", "</function>", "tool_calls"),
        ("qwen", "</tool_call>", "tool_calls"),
        ("glm-4.5", "<arg_key>b", "length"),
        ("glm-4.5", "</tool_call>", "tool_calls"),
        ("glm-4.7", "<arg_key>b", "length"),
        ("glm-4.7", "</tool_call>", "tool_calls"),
    ],
)
def test_a_stop_string_between_tagged_arguments_cuts_a_call_short(family, body, name, stop, reason):
    tools = [tool("f", closed_object(a={"type": "string"}, b={"type": "string"}))]
    text = write_calls(name, [("f", {"a": "x", "b": "y"})])
    stops = ["</tool_call>", stop]
    choice = family(name).says(text, tools=tools, stop=stops, reasoning_effort="none", **body)
    assert choice["finish_reason"] == reason


@pytest.mark.parametrize("body", [{}, {"tools": TOOLS, "parallel_tool_calls": False}])
def test_free_text_is_no_json(family, body):
    model = family("hermes")
    assert model.says("a;b", stop=";", **body)["finish_reason"] == "stop"
    assert not run(model, "a;b", max_tokens=1, **body).json_cut_short
