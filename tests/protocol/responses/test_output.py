"""These tests check the items and events of /v1/responses. `says` checks that the two agree."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.protocol.errors import RequestError
from tests.support.chat_models import say_tokens
from tests.support.responses_api import (
    accept,
    function,
    parse_stream,
    prompt,
    says,
    write_call,
)
from tests.support.tool_call_families import write_calls

USER = {"role": "user", "content": "Hi"}
READ = function("read", path="string")
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "BEGIN" /.+/'}
PATCH = {"type": "custom", "name": "patch", "description": "Edits files.", "format": GRAMMAR}
GOALS = {"type": "namespace", "name": "goals", "description": "Plans.", "tools": [function("get")]}
TOOLS = [READ, PATCH, GOALS]


def calls_in(response):
    return [item for item in response["output"] if "call_id" in item]


def test_an_answer_is_a_sequence_of_items(model):
    response = says(model, "Hm.</think>Ok." + write_call("read", path="a"), tools=TOOLS)
    reasoning, message, call = response["output"]
    assert reasoning["content"] == [{"type": "reasoning_text", "text": "Hm."}]
    assert reasoning["summary"] == [{"type": "summary_text", "text": "Hm."}]
    assert message["content"][0]["text"] == "Ok."
    assert (call["name"], json.loads(call["arguments"])) == ("read", {"path": "a"})
    assert response["status"] == "completed"
    assert [tool["name"] for tool in response["tools"]] == ["read", "patch", "goals"]
    assert response["timings"]["predicted_n"] == response["usage"]["output_tokens"]
    reasoning_tokens = len(model.tokenizer.encode("Hm.</think>", add_bos=False))
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": reasoning_tokens}


@pytest.mark.parametrize(
    ("summary", "live", "late"),
    [
        (None, "reasoning_text", "reasoning_summary_text"),
        ("auto", "reasoning_summary_text", "reasoning_text"),
    ],
)
def test_reasoning_streams_in_the_form_that_was_asked_for(model, summary, live, late):
    events = says(model, "xyz</think>", reasoning={"summary": summary})["events"]
    deltas = [(event["type"].split(".")[1], event["delta"]) for event in events if "delta" in event]
    assert deltas == [(live, "x"), (live, "y"), (live, "z"), (late, "xyz")]


def test_an_empty_answer_is_an_empty_message(plain):
    (message,) = says(plain, "")["output"]
    assert message["content"][0]["text"] == ""


def test_a_custom_tool_takes_plain_text(family):
    qwen = family("qwen")
    text = 'BEGIN\n-a "b"\n+c\\d'
    response = says(
        qwen, "</think>" + write_calls("qwen", [("patch", {"input": text})]), tools=TOOLS
    )
    (call,) = response["output"]
    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "patch", text)
    assert json.dumps("Lark grammar:\n" + GRAMMAR["definition"])[1:] in prompt(qwen, tools=TOOLS)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({"diff": "a"}, "a"), ({"input": "a", "b": "c"}, "a"), ({}, ""), ({"a": 1}, '{"a": 1}')],
)
def test_a_custom_tools_argument_may_be_misnamed(model, arguments, expected):
    (call,) = says(model, "</think>" + write_call("patch", **arguments), tools=TOOLS)["output"]
    assert call["input"] == expected


@pytest.mark.parametrize("name", ["goals__get", "goals.get", "get"])
def test_a_call_carries_its_namespace(model, name):
    (call,) = says(model, "</think>" + write_call(name), tools=TOOLS)["output"]
    assert (call["namespace"], call["name"]) == ("goals", "get")
    assert write_call("goals__get") in prompt(model, input=[USER, call], tools=TOOLS)


def test_tools_may_come_in_an_item(model):
    default = {"type": "namespace", "name": "functions", "description": "", "tools": [READ]}
    items = [{"type": "additional_tools", "role": "developer", "tools": [default]}, USER]
    assert prompt(model, input=items) == prompt(model, tools=[READ])
    (call,) = says(model, "</think>" + write_call("read", path="a"), input=items)["output"]
    assert (call["namespace"], call["name"]) == ("functions", "read")


def test_a_tool_that_the_clients_search_has_found_can_be_called(model):
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    answer = "</think>" + write_call("tool_search", query="plans")
    (search,) = says(model, answer, tools=tools)["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "plans"})

    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [GOALS]}
    body = {"input": [USER, search, found], "tools": tools}
    assert prompt(model, **body).startswith(prompt(model, tools=tools) + answer)
    assert '{"name": "goals__get"' in prompt(model, **body)
    (call,) = says(model, "</think>" + write_call("goals__get"), **body)["output"]
    assert (call["namespace"], call["name"]) == ("goals", "get")


def allowed(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"tool_choice": "auto"}, ["get", "get"]),
        ({"tool_choice": "none"}, []),
        ({"tool_choice": "required"}, ["get", "get"]),
        ({"parallel_tool_calls": False}, ["get"]),
        ({"tool_choice": {"type": "function", "name": "get"}}, ["get"]),
        ({"tool_choice": allowed("required", {"type": "namespace", "name": "goals"})}, ["get"] * 2),
        ({"tool_choice": allowed("auto", {"type": "web_search"})}, []),
    ],
)
def test_tool_choice_limits_the_calls(model, fields, names):
    answer = "</think>" + "\n".join([write_call("goals__get")] * 2)
    response = says(model, answer, tools=TOOLS, max_output_tokens=len(answer), **fields)
    assert [call["name"] for call in calls_in(response)] == names


def test_tool_choice_forces_a_custom_tool(model):
    choice = {"type": "custom", "name": "patch"}
    response = says(model, "</think>No.", tools=TOOLS, tool_choice=choice, max_output_tokens=60)
    added = [event["item"] for event in response["events"] if event["type"].endswith("item.added")]
    assert [item["name"] for item in added] == ["patch"]


def test_text_format_constrains_the_answer(model):
    text = {"format": {"type": "json_schema", "name": "a", "schema": {"const": [1]}}}
    message = says(model, "</think>Never.", text=text)["output"][-1]
    assert json.loads(message["content"][0]["text"]) == [1]


@pytest.mark.parametrize(("name", "key"), [("read", "path"), ("patch", "input")])
def test_a_call_that_was_cut_is_never_done(model, name, key):
    answer = "</think>" + write_call(name, **{key: "notes.txt"})
    until_whole = len(model.tokenizer.encode(answer[: answer.index("}")], add_bos=False))
    for max_tokens in range(1, until_whole + 1):
        response = says(model, answer, tools=TOOLS, max_output_tokens=max_tokens)
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        assert calls_in(response) == []  # `says` has checked that these are the done items.
        assert not any("arguments" in event or "input" in event for event in response["events"])

    response = says(model, answer, tools=TOOLS, stop=".txt")
    assert (response["status"], calls_in(response)) == ("incomplete", [])


def test_a_budget_closes_the_reasoning(model):
    reasoning = says(model, "xyzxyz</think>", reasoning_budget=2)["output"][0]
    assert reasoning["content"][0]["text"] == "xy"


def test_text_that_was_cut_is_incomplete(model):
    response = says(model, "x</think>xyzxyz", max_output_tokens=4)
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]


@pytest.mark.parametrize("tokens_per_read", [1, 1000])
def test_logprobs_are_those_of_the_text(model, tokens_per_read):
    answer = "Smör?</think>\n\nSmör." + write_call("read", path="a")
    message = says(model, answer, tokens_per_read, tools=TOOLS, top_logprobs=2)["output"][1]
    logprobs = message["content"][0]["logprobs"]
    assert b"".join(bytes(entry["bytes"]) for entry in logprobs).decode() == "Smör."
    assert {len(entry["top_logprobs"]) for entry in logprobs} == {2}


@pytest.mark.parametrize("has_started", [False, True])
def test_a_failure_ends_the_stream_with_its_own_event(model, has_started):
    builder = accept(model, temperature=0, tools=TOOLS, stream=True)
    stream = b""
    if has_started:
        tokens = say_tokens(model, builder, "</think>" + write_call("read", path="a" * 100))
        for _ in range(60):
            next(tokens)
        stream = b"".join(map(builder.encode_chunk, builder.chunks()))
        assert b"function_call_arguments.delta" in stream
    stream += builder.encode_error(RequestError("The disk failed.", status=500))
    failed = parse_stream(stream.decode())[-1]
    assert failed["type"] == "response.failed"
    assert failed["response"]["error"] == {"code": "server_error", "message": "The disk failed."}
    assert failed["response"]["output"] == []


PIECES = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "read", "arguments": {'),
    *("Word", " ", "\n", "å😀", '"', "}"),
    write_call("read", path="a"),
    write_call("patch", input="a\nb"),
    write_call("get"),
    write_call("unknown", a=[1]),
]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    pieces=st.lists(st.sampled_from(PIECES), max_size=6),
    tokens_per_read=st.integers(1, 9),
    max_tokens=st.integers(1, 250),
)
def test_any_answer_adds_up_and_is_taken_back(model, pieces, tokens_per_read, max_tokens):
    answer = "Hm.</think>" + "".join(pieces)
    body = {"tools": TOOLS, "max_output_tokens": max_tokens}
    streamed = says(model, answer, tokens_per_read, **body)
    whole = says(model, answer, 1000, **body)
    assert streamed["status"] == whole["status"]
    for call in calls_in(streamed):
        assert isinstance(json.loads(call.get("arguments", "{}")), dict)

    def next_prompt(response, **fields):
        results = [{"type": "function_call_output", "output": "ok"} for _ in calls_in(response)]
        items = [*fields.pop("input", []), *results, USER]
        return prompt(model, input=items, tools=TOOLS, **fields)

    sent_back = next_prompt(streamed, input=[USER, *streamed["output"]])
    references = [{"id": item["id"]} for item in streamed["output"]]
    assert next_prompt(streamed, input=[USER, *references]) == sent_back
    assert next_prompt(streamed, previous_response_id=streamed["id"]) == sent_back
    assert next_prompt(whole, input=[USER, *whole["output"]]) == sent_back
