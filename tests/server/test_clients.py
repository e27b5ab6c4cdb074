"""Agents finish a task against a real server, with requests in the shapes that they really send."""

import json
import re
from contextlib import closing
from itertools import pairwise

import pytest

from tests.server.client_shapes import (
    KEY,
    Aider,
    ClaudeCode,
    Codex,
    CodexWithPatches,
    CodexWithToolItem,
    Opencode,
    PydanticAnthropic,
    PydanticChat,
    PydanticResponses,
)
from tests.support.scripted_server import ScriptedServer
from tests.support.server import JSON
from tests.support.tool_call_families import NEWER, write_calls

CONTEXT = 4096
TASK = "Make the colour in notes.txt blue."
READ = ("read", {"path": "notes.txt"})
EDIT = ("edit", {"path": "notes.txt", "old": "red", "new": 'a "deep"\nblue'})
OPENAI_AGENTS = [
    Codex,
    CodexWithPatches,
    CodexWithToolItem,
    Opencode,
    PydanticChat,
    PydanticResponses,
]
ANTHROPIC_AGENTS = [ClaudeCode, PydanticAnthropic]

# This writes a past turn just as the model wrote it, so a prefix that is lost is the server's
# fault. Like Qwen3.5's template, it refuses a system message that is not the first.
TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}"
    "<|im_start|>{{ m.role + '\n' }}"
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content or '' }}"
    "{% for call in m.tool_calls %}<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for key, value in call.function.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}<|im_start|>assistant\n<think>"
)


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    family = NEWER["qwen"]._replace(template=TEMPLATE)
    limits = {"KEEP_ALIVE_S": 0.05}
    with closing(ScriptedServer(folder, family, context=CONTEXT, key=KEY, limits=limits)) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.reset()
    return shared_server


def calling(call, text=""):
    """Returns the model's text for a turn that reasons, may say something, and makes a call."""
    return f"I need {call[0]}.</think>{text}{write_calls('qwen', [call])}"


def assert_reuses_every_earlier_token(turns):
    for earlier, later in pairwise(turns):
        assert later.prompt.startswith(earlier.prompt + earlier.answer)
        assert later.cached_tokens >= len(earlier.prompt_ids) + len(earlier.answer_ids)


@pytest.mark.parametrize("agent", OPENAI_AGENTS + ANTHROPIC_AGENTS)
def test_an_agent_reads_and_edits_a_file_and_reuses_its_prefix(server, agent):
    server.say(calling(READ, "Let me look."), calling(EDIT), "That is all.</think>Done.")
    client = agent(TASK)

    first = client.ask(server)
    assert first.text == "Let me look."
    assert [(call.name, call.arguments) for call in first.calls] == [READ]
    client.add_result(first.calls[0], "colour = red")

    second = client.ask(server)
    assert [(call.name, call.arguments) for call in second.calls] == [EDIT]
    client.add_result(second.calls[0], "One line changed.")

    third = client.ask(server)
    assert (third.text, third.calls) == ("Done.", [])

    turns = server.turns
    for text in ("You work on code.", "Runs edit.", TASK, "colour = red", "One line changed."):
        assert text in turns[-1].prompt
    assert_reuses_every_earlier_token(turns)
    assert third.cached_tokens == turns[-1].cached_tokens


def test_every_agent_can_use_a_model_that_does_not_reason(tmp_path):
    """Codex and Claude Code ask for an effort of reasoning, whatever the model."""
    call_json = json.dumps({"name": READ[0], "arguments": READ[1]})
    with closing(ScriptedServer(tmp_path, "hermes", key=KEY)) as server:
        for agent in OPENAI_AGENTS + ANTHROPIC_AGENTS:
            server.say(f"<tool_call>\n{call_json}\n</tool_call>")
            calls = agent(TASK).ask(server).calls
            assert [(call.name, call.arguments) for call in calls] == [READ], agent


def test_aider_gets_the_edited_file_apart_from_the_reasoning(server):
    edited_file = "notes.txt\n```\ncolour = blue\n```"
    server.say("One word changes.</think>" + edited_file)
    assert Aider(TASK).ask(server).text == edited_file


def test_codex_is_told_the_namespace_of_a_call(server):
    """Without it, Codex answers that it has no such tool."""
    client = Codex(TASK)
    client.ask(server)
    shown_name = re.search(r'"name": "([^"]*list_tasks)"', server.turns[0].prompt)[1]
    server.say(calling((shown_name, {})))
    client.ask(server)
    item = client.body["input"][-1]
    assert (item["namespace"], item["name"]) == ("tasks", "list_tasks")


def test_codex_gets_a_patch_as_plain_text_and_can_send_it_back(server):
    patch = ("patch", {"input": "BEGIN\n-colour = red\n+colour = blue\nEND"})
    server.say(calling(patch))
    client = CodexWithPatches(TASK)
    (call,) = client.ask(server).calls
    assert (call.name, call.arguments) == patch
    assert client.body["input"][-1]["type"] == "custom_tool_call"

    result = {"type": "custom_tool_call_output", "call_id": call.id, "output": "Applied."}
    client.body["input"].append(result)
    client.ask(server)
    assert "Applied." in server.turns[-1].prompt
    assert_reuses_every_earlier_token(server.turns)


@pytest.mark.parametrize(
    ("agent", "key", "role"), [(Codex, "input", "developer"), (ClaudeCode, "messages", "system")]
)
def test_a_notice_in_the_middle_of_a_task_keeps_the_prefix(server, agent, key, role):
    server.say(calling(READ))
    client = agent(TASK)
    (call,) = client.ask(server).calls
    client.add_result(call, "colour = red")
    client.body[key].append({"role": role, "content": "The date has changed."})
    client.ask(server)
    assert "The date has changed." in server.turns[-1].prompt
    assert_reuses_every_earlier_token(server.turns)


def test_claude_codes_sessions_have_the_same_prompt_whatever_their_billing_line(server):
    for version in ("2.1.358.a01", "2.1.358.f7c"):
        ClaudeCode(TASK, version).ask(server)
    first, second = server.turns
    assert first.prompt == second.prompt


def test_a_tool_that_claude_code_finds_by_a_search_is_shown_to_the_model(server):
    server.say(calling(READ))
    client = ClaudeCode(TASK)
    (call,) = client.ask(server).calls
    found = {"name": "rename", "description": "Moves a file.", "input_schema": {"type": "object"}}
    client.body["tools"].insert(1, found | {"defer_loading": True})
    client.add_result(call, [{"type": "tool_reference", "tool_name": "rename"}])
    client.ask(server)
    assert "Moves a file." in server.turns[-1].prompt


@pytest.mark.parametrize("agent", [Aider, *OPENAI_AGENTS])
def test_an_overflow_has_the_code_and_the_words_that_openais_clients_look_for(server, agent):
    status, text = agent("x" * CONTEXT).post(server)
    error = json.loads(text)["error"]
    assert (status, error["code"]) == (400, "context_length_exceeded")
    # litellm, and so aider, goes only by these words.
    assert f"this model's maximum context length is {CONTEXT} tokens" in error["message"].lower()


@pytest.mark.parametrize("agent", ANTHROPIC_AGENTS)
def test_an_overflow_has_the_words_that_anthropics_clients_look_for(server, agent):
    status, text = agent("x" * CONTEXT).post(server)
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (400, "invalid_request_error")
    # Claude Code reads both numbers, to know how much it must drop.
    match = re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"])
    assert int(match[1]) > CONTEXT >= int(match[2])


def test_codex_gets_events_during_a_slow_pass(server):
    """SSE comments do not reset its idle time-out."""
    client = Codex(TASK)
    server.hold()
    with closing(server.connect()) as connection:
        try:
            connection.request("POST", client.path, json.dumps(client.body), JSON | client.headers)
            response = connection.getresponse()
            lines = [response.readline() for _ in range(30)]
        finally:
            server.release()
        response.read()
    assert any(line.startswith(b"data: {") for line in lines[-6:])
