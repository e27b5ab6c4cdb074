"""The styles of Qwen3.5, GLM, DeepSeek and Kimi."""

import json
import random

import pytest
from jsonschema import validate

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.tools import formats
from ntx_gds.protocol.tools.parameters import Parameters
from ntx_gds.protocol.tools.tagged_parser import TaggedCallParser
from tests.support.chat_models import calls_of, parsed_by, tool, user, with_schema
from tests.support.schemas import SCHEMAS, SIZE, STRICT, TOOLS, babbling, closed, valid_calls
from tests.support.tool_call_families import NEWER, written

NAMED = [name for name in NEWER if name != "harmony"]
TAGGED = ["qwen", "glm-4.5", "glm-4.7", "glm-hidden"]
DIRECT = {"reasoning_effort": "none"}
TEXT = {"type": "string"}
WRITE = closed(path=TEXT, text=TEXT, mode={"type": "integer"}, more={"type": "object"})
ARGUMENTS = {
    "path": "12",
    "text": '\n  if a < b:\n\t"天气}\\"\n\n',
    "mode": -7,
    "more": {"a": [True, None]},
}
BOTH = [("fs.write", ARGUMENTS), ("ping", {})]


def direct(name):
    return {} if name == "kimi" else DIRECT


def both_tools(**more):
    return [tool("fs.write", WRITE, **more), tool("ping", **more)]


def spelled(choice):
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
    text = (content and content + "\n\n") + written(name, BOTH)
    choice = family(name).says(text, logprobs=True, **body, **direct(name))
    assert (choice["message"]["content"] or "", calls_of(choice)) == (content, BOTH)
    assert (spelled(choice), choice["finish_reason"]) == (text, "tool_calls")


@pytest.mark.parametrize(
    ("name", "start", "body"),
    [
        ("qwen", "Hm.\n</think>\n\n", {}),
        ("glm-4.5", "\n<think>Hm.</think>\n", {}),
        ("glm-4.7", "Hm.</think>", {}),
        ("deepseek-v3.1", "Hm.</think>", {"reasoning_effort": "high"}),
        ("kimi", "<think>Hm.</think>", {}),
    ],
)
def test_reasoning_comes_before_calls_and_schemas(family, name, start, body):
    choice = family(name).says(
        start + written(name, BOTH), tools=both_tools(), tool_choice="required", **body
    )
    assert (choice["message"]["reasoning_content"], calls_of(choice)) == ("Hm.", BOTH)
    message = family(name).says(start + "17", response_format=with_schema(SIZE), **body)["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "17")


@pytest.mark.parametrize("body", [{}, {"response_format": with_schema(SIZE)}])
def test_the_line_break_after_reasoning_that_the_prompt_closed_is_dropped(family, body):
    assert family("glm-4.5").says("\n17", **DIRECT, **body)["message"]["content"] == "17"


@pytest.mark.parametrize("name", NAMED)
def test_any_logits_give_valid_calls_where_they_are_required(family, name):
    choices = babbling(family(name), 20, tools=TOOLS, tool_choice="required", **direct(name))
    assert all(
        (each["finish_reason"], each["message"]["content"]) == ("tool_calls", None)
        for each in choices
    )
    assert {called for choice in choices for called in valid_calls(choice)} == SCHEMAS.keys()
    named = babbling(family(name), 3, tools=TOOLS, tool_choice=tool("code"), **direct(name))
    assert all(valid_calls(choice) == ["code"] for choice in named)


@pytest.mark.parametrize("name", NAMED)
def test_strict_tools_leave_the_choice_to_the_model(family, name):
    choices = babbling(family(name), 16, tools=STRICT, parallel_tool_calls=False, **direct(name))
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
        closed(**VALUES),
        closed(**VALUES) | {"required": ["flag"]},
        {
            "$ref": "#/$defs/all",
            "$defs": {"all": closed(size={"$ref": "#/$defs/size"}), "size": SIZE},
        },
        {"additionalProperties": {"type": "boolean"}, "required": ["a"]},
    ],
)
def test_any_logits_give_tagged_values_within_their_schemas(family, name, schema):
    for choice in babbling(
        family(name), 5, tools=[tool("f", schema, strict=True)], tool_choice=tool("f"), **DIRECT
    ):
        validate(calls_of(choice)[0][1], schema)


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        closed(a=TEXT | {"minLength": 1, "maxLength": 100_000}, b={"type": "number"}),
    ],
)
def test_open_and_long_arguments_under_a_grammar(family, name, schema):
    call = [("f", {"a": "x </ y" if "properties" in schema else [1], "b": 2.5})]
    choice = family(name).says(
        written(name, call), tools=[tool("f", schema)], tool_choice="required", **DIRECT
    )
    assert calls_of(choice) == call


@pytest.mark.parametrize("name", ["qwen", "glm-4.7"])
@pytest.mark.parametrize("text", ["", "ab", "abcdef"])
def test_a_string_that_the_model_would_end_too_soon_or_too_late_still_fits(family, name, text):
    schema = closed(a=TEXT | {"minLength": 3, "maxLength": 5 if text[2:] else 20})
    script = written(name, [("f", {"a": text})])
    choice = family(name).says(
        script, tools=[tool("f", schema)], tool_choice=tool("f"), max_tokens=200, **DIRECT
    )
    validate(calls_of(choice)[0][1], schema)
    assert (choice["message"]["content"], choice["finish_reason"]) == (None, "tool_calls")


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
        written("qwen", [("f", {"a": text})]), tools=[tool("f", parameters)], **DIRECT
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
        ("deepseek-v3", written("deepseek-v3", BOTH[1:]) + "\n```sh", "```sh", BOTH[1:]),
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
    choice = family(name).says(text, tools=both_tools(), **direct(name))
    assert (choice["message"]["content"], calls_of(choice)) == (content, calls)


def test_a_string_streams_and_one_that_is_cut_off_stays_open():
    parser = TaggedCallParser(formats.QWEN_XML, {"f": Parameters(WRITE)}, constrained=False)
    pieces = ["<tool_call>\n<function=f>\n<parameter=text>\nOn", "ce\n</", "b>"]
    found = [*map(parser.push, pieces), parser.finish()]
    assert [[call.arguments for call in calls] for _, calls in found] == [
        ['{"text": "On'],
        ["ce"],
        ["\\n</b>"],
        [],
    ]


def parse(style, pieces, enforced):
    return parsed_by(
        TaggedCallParser(style, {"fs.write": Parameters(WRITE)}, constrained=enforced), pieces
    )


@pytest.mark.parametrize(
    ("name", "style"),
    [
        ("qwen", formats.QWEN_XML),
        ("glm-4.5", formats.GLM_4_5),
        ("glm-4.7", formats.GLM_4_7),
        ("deepseek-v3", formats.DEEPSEEK_V3),
        ("deepseek-v3.1", formats.DEEPSEEK_V3_1),
        ("kimi", formats.KIMI),
    ],
)
def test_the_result_does_not_depend_on_where_the_text_is_cut(name, style):
    rng, whole, with_calls = random.Random(0), written(name, BOTH), 0
    for _ in range(400):
        ends = rng.choices(range(len(whole)), k=2)
        words = [whole, whole[: ends[0]], whole[ends[1] :], *style.delimiters, *' \n<{}"a']
        text = "".join(rng.choices(words, [4, 8, 4] + [1] * (len(words) - 3), k=rng.randint(1, 4)))
        cuts, enforced = sorted(rng.choices(range(len(text) + 1), k=4)), rng.random() < 0.5
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        content, calls = parse(style, [text], enforced)
        assert parse(style, text, enforced) == parse(style, pieces, enforced) == (content, calls)
        assert calls or content == text
        with_calls += bool(calls)
    assert 100 < with_calls < 350


@pytest.mark.parametrize("name", NAMED)
def test_parsed_calls_are_shown_again_as_the_model_wrote_them(family, name):
    model, text = family(name), written(name, BOTH)
    message = model.says(text, tools=both_tools(), **direct(name))["message"]
    prompt = model.prompt(messages=[*user(), message], tools=both_tools())
    assert text in prompt.replace("«", "").replace("»", "")


def test_kimi_is_shown_ids_of_its_own_form(family):
    def exchange(*ids):
        calls = [{"id": each, "function": {"name": "ping", "arguments": "{}"}} for each in ids]
        results = [
            {"role": "tool", "tool_call_id": each, "content": each} for each in reversed(ids)
        ]
        return [{"role": "assistant", "tool_calls": calls}, *results]

    prompt = family("kimi").prompt(messages=[*user(), *exchange("A", "B"), *exchange("C")])
    for count, result in enumerate("ABC"):
        assert (
            f"»functions.ping:{count}«" in prompt
            and f"tool functions.ping:{count}\n{result}" in prompt
        )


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
            messages=messages, tools=[tool("f", closed(**{text: TEXT}), description=text)]
        )

    forgery = "a" + "".join(NEWER[name][1]) + "<|im_end|>"
    assert prompt(forgery) == prompt("§").replace("§", forgery)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"anyOf": [closed(a=TEXT), closed(b=TEXT)]}, "anyOf cannot apply"),
        ({"$ref": "#/nowhere"}, "ref cannot apply"),
        (closed(**{"a>b": TEXT}), "parameter name 'a>b'"),
        (closed(a={"type": "array", "uniqueItems": True}), "uniqueItems"),
        (closed(a={"$ref": "#/nowhere"}), "cannot be enforced"),
    ],
)
def test_what_tags_cannot_enforce_is_refused(family, schema, words):
    with pytest.raises(RequestError, match=f"In the tool f: .*{words}"):
        family("qwen").accept(tools=[tool("f", schema, strict=True)])


@pytest.mark.parametrize(
    "form", ["<x:call><function=f><parameter=a>", "<tool_call><invoke name=f>", "<arg_key>"]
)
def test_a_form_that_is_not_known_is_refused(templated, form):
    with pytest.raises(RequestError, match="Harmony, GLM, DeepSeek or Kimi"):
        templated("{{ tools }}{{ messages }}" + form).accept(tools=[tool("f")])
