"""These tests drive a real server with the official `anthropic` package."""

import json
from contextlib import closing

import anthropic
import pytest

from tests.support.scripted_server import ScriptedServer
from tests.support.server import JSON, user
from tests.support.tool_call_families import Family

# This template writes a past turn exactly as the model wrote it, so all of it can be reused.
TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FAMILY = Family(TEMPLATE, user_defined=("<tool_call>", "</tool_call>", "<think>", "</think>"))
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = [{"name": "read", "description": "Reads a file.", "input_schema": SCHEMA}]
CALL = '<tool_call>{"name": "read", "arguments": {"path": "notes.txt"}}</tool_call>'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("messages")
    with closing(ScriptedServer(folder, FAMILY, limits={"KEEP_ALIVE_S": 0.05})) as server:
        yield server


@pytest.fixture
def client(server):
    server.reset()
    with anthropic.Anthropic(base_url=server.origin, api_key="none", max_retries=0) as client:
        yield client


def test_a_streamed_round_of_tool_use_reuses_the_first_turn(server, client):
    server.say(f"<think>I should look.</think>Reading.{CALL}", "It is red.")
    body = {"model": "any", "system": "Be brief.", "tools": TOOLS}
    messages = user("What colour do the notes name?")
    with client.messages.stream(messages=messages, max_tokens=500, **body) as stream:
        first = stream.get_final_message()
    thinking, text, call = first.content
    assert (thinking.thinking, text.text) == ("I should look.", "Reading.")
    assert (call.name, call.input, first.stop_reason) == ("read", {"path": "notes.txt"}, "tool_use")

    messages += [{"role": "assistant", "content": first.content}]
    messages += user([{"type": "tool_result", "tool_use_id": call.id, "content": "red"}])
    with client.messages.stream(messages=messages, max_tokens=500, **body) as stream:
        assert "".join(stream.text_stream) == "It is red."
        second = stream.get_final_message()
    assert second.stop_reason == "end_turn"

    first_turn, second_turn = server.turns
    assert second_turn.prompt.startswith(first_turn.prompt + first_turn.answer)
    cached_tokens = second.usage.cache_read_input_tokens
    assert cached_tokens == second_turn.cached_tokens
    assert cached_tokens >= len(first_turn.prompt_ids) + first.usage.output_tokens
    counted = client.messages.count_tokens(messages=messages, **body).input_tokens
    assert counted == len(second_turn.prompt_ids) == second.usage.input_tokens + cached_tokens


def test_the_beta_client_gets_a_whole_response(server, client):
    server.say("Hello.")
    message = client.beta.messages.create(model="any", max_tokens=50, messages=user("Hi"))
    assert [block.text for block in message.content] == ["Hello."]


def test_pings_fill_a_long_prefill(server, client):
    server.say("Hello.")
    server.hold()
    body = {"messages": user("Wait."), "max_tokens": 50, "stream": True}
    with closing(server.connect()) as connection:
        connection.request("POST", "/v1/messages", json.dumps(body), JSON)
        response = connection.getresponse()
        while response.readline() != b"event: ping\n":
            assert not response.isclosed()
        server.release()
        assert response.read().endswith(b'event: message_stop\ndata: {"type":"message_stop"}\n\n')


def test_an_overflow_is_a_bad_request_even_in_a_stream(client):
    with pytest.raises(anthropic.BadRequestError) as raised:
        client.messages.create(model="any", max_tokens=9, messages=user("x" * 9000), stream=True)
    assert raised.value.body["type"] == "error"
    assert raised.value.body["error"]["message"].startswith("prompt is too long: 90")
