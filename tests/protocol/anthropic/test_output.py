"""These tests check the responses of /v1/messages. `says` checks each as a stream too."""

import json

import anthropic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.protocol.anthropic.response import PING
from ntx_gds.protocol.errors import RequestError
from tests.support.anthropic_messages import accept, prompt_ids, read_stream, says
from tests.support.chat_models import user
from tests.support.tool_call_families import write_calls

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "limit": {"type": "number"}}}
TOOLS = [{"name": name, "input_schema": SCHEMA} for name in ("read", "list")]
CALLS = [("read", {"path": 'a "b".txt', "limit": 120}), ("list", {"path": "é"})]


def write(family_name, calls):
    if family_name != "hermes":
        return write_calls(family_name, calls)
    objects = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return "\n".join(f"<tool_call>{json.dumps(each)}</tool_call>" for each in objects)


def calls_in(response):
    blocks = [block for block in response["content"] if block["type"] == "tool_use"]
    return [(block["name"], block["input"]) for block in blocks]


def ending(response):
    return response["stop_reason"], response["stop_sequence"]


def test_reasoning_text_and_calls_each_get_a_block(family):
    response = says(family("qwen"), "Hm.</think>Reading." + write("qwen", CALLS), tools=TOOLS)
    thinking, text, first, second = response["content"]
    assert thinking["thinking"] == "Hm."
    assert thinking["signature"]
    assert text == {"type": "text", "text": "Reading."}
    assert calls_in(response) == CALLS
    assert first["id"] != second["id"]
    assert ending(response) == ("tool_use", None)
    assert response["timings"]["predicted_n"] == response["usage"]["output_tokens"]


def test_the_stop_reason_tells_what_ended_the_answer(plain):
    assert ending(says(plain, "One. Two.")) == ("end_turn", None)
    assert ending(says(plain, "One. Two.", max_tokens=2)) == ("max_tokens", None)
    stopped = says(plain, "One. Two.", stop_sequences=["?", " Two"])
    assert ending(stopped) == ("stop_sequence", " Two")
    assert stopped["content"] == [{"type": "text", "text": "One."}]
    full = says(plain, "y" * 200, messages=user("x" * 1950))
    assert ending(full) == ("model_context_window_exceeded", None)


def test_the_budget_closes_the_reasoning(family):
    thinking = {"type": "enabled", "budget_tokens": 5}
    response = says(family("qwen"), "x" * 40, thinking=thinking)
    assert [block["type"] for block in response["content"]] == ["thinking", "text"]
    assert response["content"][0]["thinking"].strip() == "x" * 5


def test_a_grammar_is_enforced(plain):
    response = says(plain, "no", grammar='root ::= "yes"')
    assert response["content"] == [{"type": "text", "text": "yes"}]


def test_a_limit_of_zero_only_reads_the_prompt(plain):
    response = says(plain, "One.", max_tokens=0)
    assert (response["content"], response["stop_reason"]) == ([], "max_tokens")
    assert response["usage"]["output_tokens"] == 0


@pytest.mark.parametrize("name", ["hermes", "glm-4.5", "kimi"])
def test_a_call_that_is_cut_at_any_token_is_whole_or_absent(family, name):
    model = family(name)
    text = write(name, CALLS)
    counts = set()
    for max_tokens in range(1, len(model.tokenizer.encode(text, add_bos=False)), 4):
        response = says(model, text, 16, tools=TOOLS, max_tokens=max_tokens)
        calls = calls_in(response)
        assert calls == CALLS[: len(calls)]
        assert response["stop_reason"] == "max_tokens"
        counts.add(len(calls))
    assert counts >= {0, 1}


def test_a_call_that_a_stop_sequence_cuts_is_left_out(family):
    response = says(family("hermes"), write("hermes", CALLS), tools=TOOLS, stop_sequences=["20"])
    assert response["content"] == []
    assert ending(response) == ("stop_sequence", "20")


@pytest.mark.parametrize("value", ["1e999", "[" * 95 + "]" * 95])
def test_a_call_that_could_not_be_sent_back_is_left_out(family, value):
    call = f'<tool_call>{{"name": "read", "arguments": {{"limit": {value}}}}}</tool_call>'
    response = says(family("hermes"), call, tools=TOOLS)
    assert response["content"] == []
    assert response["stop_reason"] == "max_tokens"


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"type": "auto"}, CALLS),
        ({"type": "any"}, CALLS),
        ({"type": "none"}, []),
        ({"type": "auto", "disable_parallel_tool_use": True}, CALLS[:1]),
        ({"type": "any", "disable_parallel_tool_use": True}, CALLS[:1]),
        ({"type": "tool", "name": "read"}, CALLS[:1]),
    ],
)
def test_tool_choice_limits_the_calls(family, choice, expected):
    text = write("glm-4.5", CALLS)
    response = says(family("glm-4.5"), text, tools=TOOLS, tool_choice=choice)
    assert calls_in(response) == expected


def test_a_schema_or_a_strict_tool_is_enforced(family):
    model = family("hermes")
    output_format = {"type": "json_schema", "schema": {"const": "yes"}}
    for body in ({"output_config": {"format": output_format}}, {"output_format": output_format}):
        assert says(model, '"no"', **body)["content"] == [{"type": "text", "text": '"yes"'}]

    schema = {"type": "object", "properties": {"path": {"const": "a"}}, "required": ["path"]}
    tools = [{"name": "read", "input_schema": schema, "strict": True}]
    call = '<tool_call>\n{"name": "read", "arguments": {"path": "b"}}\n</tool_call>'
    assert calls_in(says(model, call, tools=tools)) == [("read", {"path": "a"})]


def test_a_long_silence_is_broken_by_events_that_add_nothing(family, monkeypatch):
    model = family("qwen")
    text = "Hm.</think>Reading." + write("qwen", CALLS[:1])
    usual = says(model, text, tools=TOOLS)["content"]
    monkeypatch.setattr("ntx_gds.protocol.anthropic.response.MAX_SILENCE_S", 0)
    padded = says(model, text, tools=TOOLS)["content"]
    assert len(padded) > len(usual)
    assert {block.get("thinking") for block in padded[2:-1]} == {""}

    def sent_back(content):
        messages = [*user(), {"role": "assistant", "content": content}, *user()]
        return prompt_ids(model, messages=messages, tools=TOOLS)

    assert sent_back(padded) == sent_back(usual)
    assert len(says(model, "Hm.</think>Hi.")["content"]) == 2


def test_a_long_silence_is_broken_though_no_pass_has_the_request(family, monkeypatch):
    builder = accept(family("qwen"), stream=True, tools=TOOLS)
    builder.chunks()
    assert builder.encode_keep_alive() == PING
    monkeypatch.setattr("ntx_gds.protocol.anthropic.response.MAX_SILENCE_S", 0)
    assert b"event: content_block_stop" in builder.encode_keep_alive()


def test_the_official_client_raises_a_streams_error(plain):
    builder = accept(plain, stream=True)
    [start] = builder.chunks()
    wire = builder.encode_chunk(start) + builder.encode_error(RequestError("It broke.", 500))
    with pytest.raises(anthropic.APIStatusError) as raised:
        read_stream(wire)
    assert raised.value.body["error"] == {"type": "api_error", "message": "It broke."}


@pytest.mark.parametrize("name", ["hermes", "qwen", "glm-4.5", "deepseek-v3.1"])
@settings(max_examples=25, deadline=None, derandomize=True)
@given(data=st.data())
def test_any_stream_adds_up_to_a_response_that_is_taken_back(family, name, data):
    model = family(name)
    call = write(name, CALLS[:1])
    pieces = st.one_of(
        st.sampled_from([call, write(name, CALLS), "<think>", "</think>", "\n", "Hi", "\u2028🦉"]),
        st.integers(0, len(call)).map(lambda cut: call[:cut]),
        st.integers(0, len(call)).map(lambda cut: call[cut:]),
    )
    text = "".join(data.draw(st.lists(pieces, max_size=4)))
    body = {
        "tools": TOOLS,
        "thinking": {"type": "adaptive"},
        "max_tokens": data.draw(st.just(400) | st.integers(1, 150)),
        "stop_sequences": data.draw(st.sampled_from([[], ["20"], ["Hi"]])),
    }
    response = says(model, text, data.draw(st.integers(1, 20)), **body)

    history = [*user(), {"role": "assistant", "content": response["content"]}]
    results = [
        {"type": "tool_result", "tool_use_id": block["id"], "content": "Done."}
        for block in response["content"]
        if block["type"] == "tool_use"
    ]
    for messages in (history, history + user(results or "Go on.")):
        assert accept(model, messages=messages, **body).generations
