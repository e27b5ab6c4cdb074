"""These tests use the official openai client, a server process and a real model."""

import json
import subprocess
import sys
from contextlib import closing

import jsonschema
import openai
import pytest

from tests.support.chat_models import HERMES
from tests.support.server import Server, streamed_content, user

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def server(tmp_path_factory, smol_q8):
    limits = {"KEEP_ALIVE_S": 0.05}
    with closing(
        Server(tmp_path_factory.mktemp("server"), smol_q8, "-c", 1024, limits=limits)
    ) as server:
        yield server


def test_streamed_equals_whole(server):
    whole = server.chat(QUESTION, max_tokens=None)
    *chunks, last = server.chat(QUESTION, stream=True, stream_options={"include_usage": True})
    assert "Paris" in whole.choices[0].message.content
    assert whole.choices[0].finish_reason == "stop"
    assert streamed_content(chunks) == whole.choices[0].message.content
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_max_completion_tokens(server):
    answer = server.chat(QUESTION, max_completion_tokens=5)
    assert answer.usage.completion_tokens == 5
    assert answer.choices[0].finish_reason == "length"


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_and_models(server):
    [model] = server.client.models.list()
    assert server.client.models.retrieve(model.id) == model
    answer = server.client.completions.create(
        model=model.id, prompt="1, 2, 3,", temperature=0, stop="5", logprobs=2
    )
    assert answer.model == model.id
    assert answer.choices[0].text == " 4, "
    assert len(answer.choices[0].logprobs.top_logprobs[0]) == 2


def test_two_system_messages_and_a_developers_are_merged(server):
    roles = {"Be brief.": "system", "Be kind.": "system", "Be right.": "developer"}
    merged = [{"role": "system", "content": "\n\n".join(roles)}]
    first = server.chat(merged + user(QUESTION), max_tokens=1)
    second = server.chat(
        [{"role": role, "content": text} for text, role in roles.items()] + user(QUESTION),
        max_tokens=1,
    )
    assert (
        second.usage.prompt_tokens
        == first.usage.prompt_tokens
        == second.usage.prompt_tokens_details.cached_tokens + 1
    )


def test_a_schema_is_enforced(server):
    properties = {"city": {"enum": ["Paris", "Rome"]}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["city"],
        "additionalProperties": False,
    }
    answer = server.chat(
        QUESTION,
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    )
    jsonschema.validate(json.loads(answer.choices[0].message.content), schema)


def test_a_long_pass_gets_headers_at_once_and_keep_alives(server):
    server.hold()
    with closing(server.send(QUESTION, stream=True, max_tokens=1)) as connection:
        response = connection.getresponse()
        assert response.status == 200
        assert response.headers["content-type"].startswith("text/event-stream")
        for _ in range(3):
            assert b": keep-alive\n" in response
        server.wait_until_held()
        server.release()
        assert response.read().endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_during_prefill_is_cancelled_and_its_retry_pays_nothing(
    server, stream
):
    server.wait_until_idle()
    text = f"{stream}: tell me a long story about a lighthouse."
    passes = server.metric("ntx_passes_total", "decode")
    server.hold()
    with closing(server.send(text, stream=stream)):
        server.wait_until_held()
    server.wait_for("ntx_open_requests", 0)
    server.release()
    server.wait_until_idle()
    assert server.metric("ntx_passes_total", "decode") == passes
    usage = server.chat(text, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


def test_a_prompt_longer_than_the_context_is_a_400(server):
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError) as raised:
            server.chat("word " * 2000, stream=stream)
        assert raised.value.code == "context_length_exceeded"


@pytest.mark.filterwarnings("ignore:deprecated")
def test_tools_and_past_calls_reach_the_template_as_json_values(serve, smol_q8, tmp_path):
    """A prompt that is all in the prefix cache must equal the one that was sent before it."""
    # The model's own template has no tools, so a copy of the model gets one that has.
    model = tmp_path / "m.gguf"
    command = [sys.executable, "-m", "gguf.scripts.gguf_new_metadata", smol_q8, model]
    command += ["--chat-template", HERMES, "--force"]
    subprocess.run(command, check=True, capture_output=True)
    server = serve(model, "-c", 256)
    tools = [{"type": "function", "function": {"name": "weather", "description": "天气 <a>"}}]
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city":"Oslo"}'},
    }
    history = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]
    turns = [
        f"tools\n{json.dumps(tools, ensure_ascii=False)}",
        "user\nHi",
        'assistant\n<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>',
        "tool\nRain",
    ]
    expected = (
        "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant"
    )
    sent = server.client.completions.create(model="any", prompt=expected, max_tokens=1).usage
    usage = server.chat(user("Hi") + history, tools=tools, max_tokens=1).usage
    assert (
        usage.prompt_tokens == sent.prompt_tokens == usage.prompt_tokens_details.cached_tokens + 1
    )
