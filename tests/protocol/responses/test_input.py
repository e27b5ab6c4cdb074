"""These tests check what the model sees of a request to /v1/responses, and what is refused."""

import pytest

from ntx_gds.protocol.errors import RequestError
from tests.support.chat_models import tool
from tests.support.responses_api import accept, function, prompt, prompt_ids, says, write_call

READ = function("read", path="string")
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
USER = {"role": "user", "content": "Hi"}


def parts(part_type, *texts):
    return [{"type": part_type, "text": text} for text in texts]


def call(call_id, arguments="{}"):
    return {"type": "function_call", "call_id": call_id, "name": "read", "arguments": arguments}


def result(call_id, output):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


@pytest.mark.parametrize("name", [None, "hermes", "llama", "qwen", "kimi", "glm-4.7", "harmony"])
def test_a_conversation_has_the_tokens_that_it_has_in_the_chat_api(family, model, name):
    model = family(name) if name else model
    arguments = {"a": '{"path": "a.txt"}', "b": '{"path": "b.txt"}'}
    items = [
        {"type": "message", "role": "developer", "content": parts("input_text", "One.", "Two.")},
        {"role": "user", "content": parts("input_text", "Compare.")},
        {"type": "reasoning", "id": "r", "summary": [], "content": parts("reasoning_text", "Hm.")},
        {"type": "message", "role": "assistant", "content": parts("output_text", "Reading.")},
        *[call(call_id, text) for call_id, text in arguments.items()],
        result("a", "red"),
        result("b", parts("input_text", "blue")),
        {"role": "assistant", "content": "They differ."},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No more."}]},
        USER,
    ]
    calls = [
        {"id": call_id, "function": {"name": "read", "arguments": text}}
        for call_id, text in arguments.items()
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": parts("text", "One.", "Two.")},
        {"role": "user", "content": "Compare."},
        {"role": "assistant", "reasoning": "Hm.", "content": "Reading.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "red"},
        {"role": "tool", "tool_call_id": "b", "content": "blue"},
        {"role": "assistant", "content": "They differ."},
        {"role": "assistant", "refusal": "No more."},
        USER,
    ]
    chat = model.accept(messages=messages, tools=[tool("read", READ["parameters"])])
    body = {"instructions": "Be brief.", "input": items, "tools": [READ]}
    assert prompt_ids(model, **body) == chat.generations[0].token_ids
    counted = model.responder.accept("/v1/responses/input_tokens", body).whole_response()
    assert counted["input_tokens"] == len(chat.generations[0].token_ids)


@pytest.mark.parametrize("kept", ["summary", "content", "encrypted_content", "id"])
def test_reasoning_survives_in_any_one_of_its_forms(model, kept):
    answer = "Tänk\n\nnow.</think>Done."
    reasoning, message = says(model, answer, include=["reasoning.encrypted_content"])["output"]
    reduced = {"type": "reasoning", "summary": [], kept: reasoning[kept]}
    assert prompt(model, input=[USER, reduced, message, USER]).startswith(prompt(model) + answer)


@pytest.mark.parametrize("token", ["gAAAAAB-from-elsewhere", "ntx1.???", "ntx1./w==", "ntx1.é"])
def test_reasoning_that_cannot_be_read_is_passed_over(model, token):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": token}
    assert prompt(model, input=[USER, reasoning, USER]) == prompt(model, input=[USER, USER])


def test_hosted_tools_and_their_items_are_left_out(model):
    hosted = [{"type": "web_search"}, {"type": "mcp", "server_label": "a"}, {"type": "tool_search"}]
    items = [
        {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "a"}},
        {"type": "mcp_list_tools", "id": "m", "tools": [{"name": "a"}]},
        {"type": "tool_search_call", "execution": "server", "arguments": {}},
        USER,
    ]
    assert prompt(model, input=items, tools=[*hosted, READ]) == prompt(model, tools=[READ])
    for choice in ("auto", "required", {"type": "web_search_preview"}):
        assert prompt(model, tools=hosted, tool_choice=choice) == prompt(model)


def test_a_past_call_of_a_built_in_tool_keeps_its_result(model):
    items = [
        USER,
        {"type": "local_shell_call", "call_id": "a", "action": {"command": ["ls"]}},
        result("a", "notes.txt"),
        {"type": "shell_call", "call_id": "b", "action": {"commands": ["pwd"]}},
        {"type": "shell_call_output", "call_id": "b", "output": [{"stdout": "/home"}]},
    ]
    text = prompt(model, input=items)
    shell_call = write_call("local_shell", command=["ls"])
    assert shell_call + "<|im_end|><|im_start|>toolcall00001\nnotes" in text
    assert 'toolcall00002\n[{"stdout": "/home"}]' in text


def test_an_image_in_a_result_becomes_a_note(model):
    items = [USER, call("a"), result("a", [*parts("input_text", "Here:"), IMAGE])]
    assert "Here:\n[An image was left out here" in prompt(model, input=items)


def test_fields_that_change_nothing_here_do_no_harm(model):
    harmless = {
        "truncation": "auto",
        "metadata": {"a": "b"},
        "prompt_cache_key": "key",
        "text": {"verbosity": "low"},
        "reasoning": {"summary": "auto", "context": "all_turns"},
        "service_tier": "flex",
        "background": False,
        "conversation": None,
        "max_tool_calls": 3,
        "max_output_tokens": -1,
        "stream_options": {"include_obfuscation": False},
        "client_metadata": {"a": "b"},
    }
    assert prompt(model, **harmless) == prompt(model)


def test_reasoning_can_be_turned_off(model):
    off = prompt(model) + "</think>"
    assert prompt(model, reasoning={"effort": "none"}) == off
    assert prompt(model, chat_template_kwargs={"enable_thinking": False}) == off
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    assert prompt(model, input=[update, USER]) == off


BAD_SCHEMA = {"type": "json_schema", "name": "a", "schema": {"type": "nothing"}}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": None}, "input", "missing"),
        ({"input": 3}, "input", "list"),
        ({"input": ["Hi"]}, "input[0]", "JSON object"),
        ({"input": [USER, {"content": "a"}]}, "input[1].role", "missing"),
        ({"input": [{"type": "mesage"}]}, "input[0]", "mesage"),
        ({"input": [{"type": ["message"]}]}, "input[0].type", "string"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content", "only text"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, None, "only text"),
        ({"input": [{"role": "user", "content": [{"type": {}}]}]}, None, "only text"),
        ({"input": [{"type": "function_call", "call_id": "a"}]}, "input[0].name", "missing"),
        ({"input": [{"type": "configuration_update", "tools": {}}]}, "input[0].tools", "itself"),
        ({"input": [USER] * 8193}, "input", "over 8192"),
        ({"input": "word " * 3000}, "input", "maximum context length"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "instructions"),
        ({"messages": [USER]}, "messages", "Use input"),
        ({"response_format": {"type": "json_object"}}, "response_format", "Use text.format"),
        ({"guided_json": {"type": "object"}}, "guided_json", "Use text.format"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        ({"text": {"format": BAD_SCHEMA}}, "text.format", "In text.format"),
        ({"max_output_tokens": "many"}, "max_output_tokens", "integer"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "missing"),
        ({"tools": [READ, READ]}, "tools", "Two tools"),
        (
            {"tools": [{"type": "namespace", "name": "a", "tools": [3]}]},
            "tools[0].tools[0]",
            "JSON",
        ),
        ({"tools": [READ], "tool_choice": {"type": "function"}}, "tool_choice", "name"),
        (
            {"tools": [READ], "tool_choice": {"type": "custom", "name": "a"}},
            "tool_choice",
            "not in",
        ),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tool_choice": "any"}, "tool_choice", "none, auto, required"),
    ],
)
def test_a_refusal_names_this_apis_own_field(model, body, param, words):
    with pytest.raises(RequestError, match=words) as caught:
        accept(model, **body)
    assert caught.value.status == 400
    assert caught.value.param == (param or "input[0].content")


def _with_each_value_replaced(value, odd):
    """Yields copies of a JSON value, in each of which one of its nodes has become `odd`."""
    yield odd
    if isinstance(value, dict):
        for key, child in value.items():
            yield from (value | {key: new} for new in _with_each_value_replaced(child, odd))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            for new in _with_each_value_replaced(child, odd):
                yield [*value[:index], new, *value[index + 1 :]]


@pytest.mark.parametrize("odd", [None, -1, "", [[]], {"type": {}}])
def test_an_odd_value_anywhere_is_accepted_or_refused_clearly(model, odd):
    custom = {"type": "custom", "name": "a", "format": {"type": "text"}}
    body = {
        "input": [
            {"type": "message", "id": "m", "role": "user", "content": parts("input_text", "Hi")},
            {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "a"},
            call("a"),
            result("a", parts("input_text", "red")),
            {"type": "custom_tool_call", "name": "a", "namespace": "n", "input": "a"},
            {"type": "tool_search_call", "call_id": "s", "arguments": {}},
            {"type": "tool_search_output", "call_id": "s", "tools": [custom]},
        ],
        "tools": [{"type": "namespace", "name": "n", "description": "a", "tools": [custom]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [custom]},
        "text": {"format": {"type": "text"}},
        "reasoning": {"summary": "auto"},
        "include": ["a"],
        "metadata": {},
        "previous_response_id": None,
    }
    for changed in _with_each_value_replaced(body, odd):
        try:
            builder = model.responder.accept("/v1/responses", changed)
        except RequestError as error:
            assert error.status in (400, 404)
            assert error.param or changed is odd
        else:
            assert builder.encode_keep_alive().startswith(b"event: response.created")
