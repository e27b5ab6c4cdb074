"""Runs a round of tool use with reasoning through `serve`, with each API's official client."""

from contextlib import closing

import anthropic
import pytest

from tests.support.chat_models import tool, user
from tests.support.schemas import closed_object
from tests.support.scripted_server import ScriptedServer
from tests.support.tool_call_families import write_calls

pytestmark = pytest.mark.slow

# These are the texts around a family's reasoning, as the model writes them after its prompt.
REASONING = {
    "gemma-4": "<|channel>thought\n{}\n<channel|>",
    "ministral": "[THINK]{}[/THINK]",
    "minimax": "{}\n</think>\n\n",
    "dsml": "{}</think>",
}
SCHEMA = closed_object(path={"type": "string"}, lines={"type": "integer"})
ARGUMENTS = {"path": "12", "lines": 12}


@pytest.fixture(scope="module", params=REASONING)
def served(request, tmp_path_factory):
    with closing(ScriptedServer(tmp_path_factory.mktemp("family"), request.param)) as server:
        yield request.param, server


def chat_round(server, strict):
    body = {
        "model": "any",
        "tools": [tool("read", SCHEMA, strict=strict)],
        "reasoning_effort": "high",
    }
    with server.client.chat.completions.stream(messages=user(), **body) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "Got"}
    answer = server.chat([*user(), message, result], **body).choices[0].message
    return message.reasoning_content, answer.reasoning_content, answer.content


def responses_round(server, strict):
    tools = [{"type": "function", "name": "read", "parameters": SCHEMA, "strict": strict}]
    body = {"model": "any", "tools": tools, "reasoning": {"effort": "high"}}
    with server.client.responses.stream(input=user(), **body) as stream:
        reasoning, call = stream.get_final_response().output
    sent_call = {key: getattr(call, key) for key in ("type", "call_id", "name", "arguments")}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Got"}
    answer = server.client.responses.create(input=[*user(), reasoning, sent_call, result], **body)
    return reasoning.content[0].text, answer.output[0].content[0].text, answer.output_text


def messages_round(server, strict):
    tools = [{"name": "read", "input_schema": SCHEMA, "strict": strict}]
    thinking = {"type": "enabled", "budget_tokens": 1024}
    body = {"model": "any", "max_tokens": 2048, "tools": tools, "thinking": thinking}
    with anthropic.Anthropic(base_url=server.origin, api_key="none", max_retries=0) as client:
        with client.messages.stream(messages=user(), **body) as stream:
            reasoning, call = stream.get_final_message().content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Got"}
        messages = [*user(), {"role": "assistant", "content": [reasoning, call]}, *user([result])]
        last_reasoning, answer = client.messages.create(messages=messages, **body).content
    return reasoning.thinking, last_reasoning.thinking, answer.text


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("run_round", [chat_round, responses_round, messages_round])
def test_a_round_of_tool_use_with_reasoning(served, run_round, strict):
    name, server = served
    call = write_calls(name, [("read", ARGUMENTS)])
    server.reset()
    server.say(REASONING[name].format("Hm.") + call, REASONING[name].format("So.") + "Red.")
    assert run_round(server, strict) == ("Hm.", "So.", "Red.")
    _, second = server.turns
    assert "Got" in second.prompt.partition(call)[2]
    if name in ("gemma-4", "ministral"):  # The other two test templates write no reasoning.
        assert REASONING[name].format("Hm.") + call in second.prompt
