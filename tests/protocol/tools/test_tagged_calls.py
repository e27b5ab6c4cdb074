"""These tests check the tool-call formats in which the name comes before the arguments."""

import json
import re

import pytest
from jsonschema import validate

from ntx_gds.protocol.errors import RequestError
from tests.support.chat_models import calls_of, tool, user, with_schema
from tests.support.schemas import (
    SCHEMAS,
    SIZE,
    STRICT,
    TOOLS,
    closed_object,
    random_answers,
    valid_calls,
)
from tests.support.tool_call_families import NEWER, write_calls

NAMED = [name for name in NEWER if name != "harmony"]
TAGGED = ["qwen", "glm-4.5", "glm-4.7", "glm-hidden", "minimax", "dsml"]
CALL_ID = re.compile(r'"id": "\w+|\[CALL_ID]\w+')  # Mistral's own ids are not given out.
NO_REASONING = {"reasoning_effort": "none"}
TEXT = {"type": "string"}
WRITE = closed_object(path=TEXT, text=TEXT, mode={"type": "integer"}, more={"type": "object"})
ARGUMENTS = {
    "path": "12",
    "text": '\n  if a < b:\n\t"天气}\\"\n\n',
    "mode": -7,
    "more": {"a": [True, None]},
}
BOTH = [("fs.write", ARGUMENTS), ("ping", {})]


def without_reasoning(name):
    return {} if name == "kimi" else NO_REASONING


def both_tools(**more):
    return [tool("fs.write", WRITE, **more), tool("ping", **more)]


def sampled_text(choice):
    return b"".join(bytes(entry["bytes"]) for entry in choice["logprobs"]["content"]).decode()


@pytest.mark.parametrize("name", NAMED)
@pytest.mark.parametrize(
    ("content", "body"),
    [
        ("Let me look.", {"tools": both_tools()}),
        ("Let me look.", {"tools": both_tools(strict=True)}),
        ("", {"tools": both_tools(), "tool_choice": "required"}),
    ],
)
def test_calls_are_parsed_and_no_grammar_stands_in_their_way(family, name, content, body):
    text = write_calls(name, BOTH)
    if content:
        text = f"{content}\n\n{text}"
    choice = family(name).says(text, logprobs=True, **body, **without_reasoning(name))
    assert (choice["message"]["content"] or "") == content
    assert calls_of(choice) == BOTH
    assert sampled_text(choice) == text
    assert choice["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(
    ("name", "start", "body"),
    [
        ("qwen", "Hm.\n</think>\n\n", {}),
        ("glm-4.5", "\n<think>Hm.</think>\n", {}),
        ("glm-4.7", "Hm.</think>", {}),
        ("deepseek-v3.1", "Hm.</think>", {"reasoning_effort": "high"}),
        ("kimi", "<think>Hm.</think>", {}),
        ("minimax", "Hm.\n</think>\n\n", {}),
        ("dsml", "Hm.</think>\n\n", {"reasoning_effort": "high"}),
        ("gemma-4", "<|channel>thought\nHm.\n<channel|>", {}),
        ("ministral", "[THINK]Hm.[/THINK]", {}),
    ],
)
def test_reasoning_comes_before_calls_and_schemas(family, name, start, body):
    choice = family(name).says(
        start + write_calls(name, BOTH), tools=both_tools(), tool_choice="required", **body
    )
    assert choice["message"]["reasoning_content"] == "Hm."
    assert calls_of(choice) == BOTH
    message = family(name).says(start + "17", response_format=with_schema(SIZE), **body)["message"]
    assert message["reasoning_content"] == "Hm."
    assert message["content"] == "17"


@pytest.mark.parametrize("body", [{}, {"response_format": with_schema(SIZE)}])
def test_the_line_break_after_reasoning_that_the_prompt_closed_is_dropped(family, body):
    assert family("glm-4.5").says("\n17", **NO_REASONING, **body)["message"]["content"] == "17"


@pytest.mark.parametrize("name", NAMED)
def test_any_logits_give_valid_calls_where_they_are_required(family, name):
    body = {"tools": TOOLS, "tool_choice": "required", **without_reasoning(name)}
    if name == "dsml":  # Random logits favor the token that starts another call, without end.
        body["parallel_tool_calls"] = False
    choices = random_answers(family(name), 20, **body)
    for choice in choices:
        assert choice["finish_reason"] == "tool_calls"
        assert choice["message"]["content"] is None
    assert {called for choice in choices for called in valid_calls(choice)} == SCHEMAS.keys()
    named = random_answers(
        family(name), 3, tools=TOOLS, tool_choice=tool("code"), **without_reasoning(name)
    )
    assert all(valid_calls(choice) == ["code"] for choice in named)


# DSML's marker has many tokens, so random logits never write it.
@pytest.mark.parametrize("name", [name for name in NAMED if name != "dsml"])
def test_strict_tools_leave_the_choice_to_the_model(family, name):
    choices = random_answers(
        family(name), 16, tools=STRICT, parallel_tool_calls=False, **without_reasoning(name)
    )
    assert {len(valid_calls(choice)) for choice in choices} == {0, 1}


VALUES = {
    "short": {"type": "string", "minLength": 2, "maxLength": 3},
    "maybe": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
    "word": {"enum": ["None", "1", "a\x7f\n", None]},
    "closing": {"enum": ["</parameter>", "</arg_value>"]},
    "either": {"anyOf": [{"type": "string", "maxLength": 1}, SIZE]},
    "day": {"type": "string", "format": "date"},
    "flag": {"type": "boolean"},
    "again": {
        "type": "array",
        "items": {"$ref": "#/properties/closing"},
        "minItems": 1,
        "maxItems": 2,
    },
}


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize(
    "schema",
    [
        closed_object(**VALUES),
        closed_object(**VALUES) | {"required": ["flag"]},
        {
            "$ref": "#/$defs/all",
            "$defs": {"all": closed_object(size={"$ref": "#/$defs/size"}), "size": SIZE},
        },
        {"additionalProperties": {"type": "boolean"}, "required": ["a"]},
    ],
)
def test_any_logits_give_tagged_values_within_their_schemas(family, name, schema):
    for choice in random_answers(
        family(name),
        5,
        tools=[tool("f", schema, strict=True)],
        tool_choice=tool("f"),
        **NO_REASONING,
    ):
        validate(calls_of(choice)[0][1], schema)


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        closed_object(a=TEXT | {"minLength": 1, "maxLength": 100_000}, b={"type": "number"}),
    ],
)
def test_open_and_long_arguments_under_a_grammar(family, name, schema):
    call = [("f", {"a": "x </ y" if "properties" in schema else [1], "b": 2.5})]
    choice = family(name).says(
        write_calls(name, call), tools=[tool("f", schema)], tool_choice="required", **NO_REASONING
    )
    assert calls_of(choice) == call


@pytest.mark.parametrize("name", ["qwen", "glm-4.7"])
@pytest.mark.parametrize("text", ["", "ab", "abcdef"])
def test_a_string_that_the_model_would_end_too_soon_or_too_late_still_fits(family, name, text):
    schema = closed_object(a=TEXT | {"minLength": 3, "maxLength": 5 if len(text) > 2 else 20})
    script = write_calls(name, [("f", {"a": text})])
    choice = family(name).says(
        script, tools=[tool("f", schema)], tool_choice=tool("f"), max_tokens=200, **NO_REASONING
    )
    validate(calls_of(choice)[0][1], schema)
    assert choice["message"]["content"] is None
    assert choice["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (TEXT, "true", "true"),
        (TEXT, '"a"', '"a"'),
        (TEXT | {"pattern": "^[0-9]+$"}, "123", "123"),
        ({"$ref": "#/$defs/text"}, "[1]", "[1]"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "5", "5"),
        ({"anyOf": [TEXT, {"type": "number"}]}, "5", 5),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/properties/a"}, "2", 2),
        ({"type": [[]], "enum": 3, "anyOf": 4}, "x", "x"),
        (None, '{"b": 1}', {"b": 1}),
        (None, "Oslo", "Oslo"),
    ],
)
def test_the_schema_types_a_value(family, schema, text, value):
    parameters = {"properties": {"a": schema} if schema else {}, "$defs": {"text": TEXT}}
    choice = family("qwen").says(
        write_calls("qwen", [("f", {"a": text})]), tools=[tool("f", parameters)], **NO_REASONING
    )
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == json.dumps({"a": value})


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("qwen", "<tool_call><function=ping></function></tool_call>\nDone.", "Done.", BOTH[1:]),
        (
            "qwen",
            "<tool_call><function=new><parameter=a>b</parameter>",
            None,
            [("new", {"a": "b"})],
        ),
        ("glm-4.5", "<tool_call>ping</tool_call>", None, BOTH[1:]),
        (
            "kimi",
            "<|tool_calls_section_begin|> <|tool_call_begin|> ping:12 <|tool_call_end|>",
            None,
            BOTH[1:],
        ),
        ("deepseek-v3", write_calls("deepseek-v3", BOTH[1:]) + "\n```sh", "```sh", BOTH[1:]),
        (
            "qwen",
            "Write <tool_call> and <function=f>. ",
            "Write <tool_call> and <function=f>. ",
            [],
        ),
        ("glm-4.7", "Put <tool_call> before </b> it", "Put <tool_call> before </b> it", []),
    ],
)
def test_careless_calls_and_text_that_is_none(family, name, text, content, calls):
    choice = family(name).says(text, tools=both_tools(), **without_reasoning(name))
    assert choice["message"]["content"] == content
    assert calls_of(choice) == calls


@pytest.mark.parametrize("name", NAMED)
def test_parsed_calls_are_shown_again_as_the_model_wrote_them(family, name):
    model = family(name)
    text = write_calls(name, BOTH)
    message = model.says(text, tools=both_tools(), **without_reasoning(name))["message"]
    prompt = model.prompt(messages=[*user(), message], tools=both_tools())
    shown = prompt.replace("«", "").replace("»", "")
    assert CALL_ID.sub("", text) in CALL_ID.sub("", shown)


def test_kimi_is_shown_ids_of_its_own_form(family):
    def calls_and_results(*call_ids):
        function = {"name": "ping", "arguments": "{}"}
        calls = [{"id": call_id, "function": function} for call_id in call_ids]
        messages = [{"role": "assistant", "tool_calls": calls}]
        for call_id in reversed(call_ids):
            messages.append({"role": "tool", "tool_call_id": call_id, "content": call_id})
        return messages

    messages = user() + calls_and_results("A", "B") + calls_and_results("C")
    prompt = family("kimi").prompt(messages=messages)
    for number, result in enumerate("ABC"):
        assert f"»functions.ping:{number}«" in prompt
        assert f"tool functions.ping:{number}\n{result}" in prompt


@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v3.1"])
def test_deepseek_is_told_of_the_tools_in_the_system_message(family, name):
    messages = [{"role": "system", "content": "Be brief."}, *user()]
    prompt = family(name).prompt(messages=messages, tools=[tool("f", WRITE, description="天气")])
    system = prompt.partition("«<|im_end|>»")[0]
    assert all(
        part in system
        for part in ("Be brief.", "### f", "天气", json.dumps(WRITE), "«<｜tool▁sep｜>»")
    )


@pytest.mark.parametrize("name", NEWER)
def test_no_text_of_a_request_becomes_a_control_token(family, name):
    def prompt(text):
        call = {"id": text, "function": {"name": text, "arguments": json.dumps({text: text})}}
        messages = [
            {"role": "system", "content": text},
            {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": text, "content": text},
            {"role": "assistant", "content": text},
            *user(text),
        ]
        return family(name).prompt(
            messages=messages, tools=[tool("f", closed_object(**{text: TEXT}), description=text)]
        )

    forgery = "a" + "".join(NEWER[name].control) + "<|im_end|>"
    assert prompt(forgery) == prompt("§").replace("§", forgery)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"anyOf": [closed_object(a=TEXT), closed_object(b=TEXT)]}, "anyOf cannot apply"),
        ({"$ref": "#/nowhere"}, "ref cannot apply"),
        (closed_object(**{"a>b": TEXT}), "parameter name 'a>b'"),
        (closed_object(a={"type": "array", "uniqueItems": True}), "uniqueItems"),
        (closed_object(a={"$ref": "#/nowhere"}), "cannot be enforced"),
    ],
)
def test_what_tags_cannot_enforce_is_refused(family, schema, words):
    with pytest.raises(RequestError, match=f"In the tool f: .*{words}"):
        family("qwen").accept(tools=[tool("f", schema, strict=True)])


@pytest.mark.parametrize(
    "form", ["<x:call><function=f><parameter=a>", "<tool_call><invoke name=f>", "<arg_key>"]
)
def test_a_form_that_is_not_known_is_refused(templated, form):
    with pytest.raises(RequestError, match="Harmony, GLM, DeepSeek, Kimi"):
        templated("{{ tools }}{{ messages }}" + form).accept(tools=[tool("f")])
