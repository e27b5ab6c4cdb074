"""Other tests rely on the scripted server to say its text, and to leave the rest to the product."""

from contextlib import closing

import pytest

from tests.support.chat_models import tool, user, with_schema
from tests.support.scripted_server import ScriptedServer
from tests.support.tool_call_families import write_calls


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with closing(ScriptedServer(tmp_path_factory.mktemp("server"), "qwen")) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.reset()
    return shared_server


def test_the_model_says_its_text_at_any_temperature(server):
    server.say("I should look.</think>" + write_calls("qwen", [("read", {"path": "é.txt"})]))
    message = server.chat("Hi", tools=[tool("read")], temperature=1.5).choices[0].message
    assert message.reasoning_content == "I should look."
    assert message.tool_calls[0].function.name == "read"
    assert "é.txt" in message.tool_calls[0].function.arguments


def test_an_answer_waits_for_the_prompt_that_it_names(server):
    server.say("</think>A title", when="Name this chat")
    server.say("</think>Hello")
    prompts = ["Hi", "Hi again", "Name this chat"]
    answers = [server.chat(prompt).choices[0].message.content or "" for prompt in prompts]
    assert answers == ["Hello", "", "A title"]


def test_a_grammar_wins_over_the_script(server):
    server.say('</think>"no"')
    response = server.chat("Hi", response_format=with_schema({"const": "yes"}))
    assert response.choices[0].message.content == '"yes"'


def test_the_turns_show_the_prompt_and_what_was_cached(server):
    messages = user("A long question. " * 20)
    server.chat(messages)
    usage = server.chat(messages).usage
    first, second = server.turns
    assert first.prompt.startswith("<|im_start|>user")
    assert len(second.prompt_ids) == usage.prompt_tokens
    assert second.cached_tokens == usage.prompt_tokens_details.cached_tokens > 300
