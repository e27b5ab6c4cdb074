"""These tests check the prompts that requests to /v1/messages make, and the refusals."""

import json
import re

import pytest
from anthropic.types import ErrorResponse, MessageTokensCount

from ntx_gds.protocol.anthropic.request import MessagesBody
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.request import MAX_MESSAGES
from ntx_gds.protocol.responder import COUNT_TOKENS_URL, MESSAGES_URL, error_body
from tests.support.anthropic_messages import accept, prompt_ids, says
from tests.support.chat_models import FAMILIES, tool, user

PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"name": "read", "description": "Reads.", "input_schema": PATH}
CHAT_READ = tool("read", PATH, description="Reads.")
CACHED = {"cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf"}}


def text(content, **fields):
    return {"type": "text", "text": content, **fields}


def assistant(content):
    return [{"role": "assistant", "content": content}]


def tool_use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "read", "input": {"path": call_id}}


def tool_result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def after_call(*blocks):
    return user() + assistant([tool_use("a")]) + user(list(blocks))


def prompt(model, **body):
    return b"".join(map(model.tokenizer.piece, prompt_ids(model, **body))).decode()


def chat_ids(model, **body):
    return model.accept(**body).generations[0].token_ids


def count(model, **body):
    response = accept(model, COUNT_TOKENS_URL, max_tokens=None, **body).whole_response()
    return MessageTokensCount.model_validate(response, strict=True).input_tokens


def refusal(model, url=MESSAGES_URL, **body):
    with pytest.raises(RequestError) as raised:
        accept(model, url, **body)
    assert raised.value.status == 400
    error = ErrorResponse.model_validate(error_body(url, raised.value), strict=True).error
    assert error.type == "invalid_request_error"
    return error.message


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "plain"])
def test_a_conversation_has_the_tokens_that_it_has_in_chat_completions(family, name):
    thinking = {"type": "thinking", "thinking": "Both.", "signature": ""}
    results = [tool_result("a", "red", **CACHED), tool_result("b", [text("blue"), text("green")])]
    body = {
        "system": [text("Be brief.", **CACHED), text("Be kind.")],
        "tools": [READ | CACHED],
        "messages": [
            *user([text("Read a"), text("and b.")]),
            {"role": "system", "content": [text("It is Monday.")]},
            *assistant([thinking, text("Reading."), tool_use("a"), tool_use("b")]),
            *user([*results, text("Go on.")]),
            *assistant("Done."),
            *user("Thanks."),
            *user("Again."),
        ],
    }
    calls = [
        {"id": path, "function": {"name": "read", "arguments": f'{{"path": "{path}"}}'}}
        for path in "ab"
    ]
    turn = {"role": "assistant", "content": "Reading.", "reasoning_content": "Both."}
    chat_messages = [
        {"role": "system", "content": "Be brief.\nBe kind."},
        *user("Read a\nand b."),
        {"role": "system", "content": "It is Monday."},
        turn | {"tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "red"},
        {"role": "tool", "tool_call_id": "b", "content": "blue\ngreen"},
        *user("Go on."),
        *assistant("Done."),
        *user("Thanks."),
        *user("Again."),
    ]
    expected = chat_ids(family(name), messages=chat_messages, tools=[CHAT_READ])
    assert prompt_ids(family(name), **body) == expected
    assert count(family(name), **body) == len(expected)


def test_the_billing_header_stays_out_of_the_prompt(plain):
    header = "x-anthropic-billing-header: cc_version=1.2.abc; cc_entrypoint=cli;"
    expected = prompt_ids(plain, system="Be brief.")
    assert prompt_ids(plain, system=[text(header), text("Be brief.")]) == expected
    assert prompt_ids(plain, system=f"{header}\nBe brief.") == expected
    assert prompt_ids(plain, system=[text(header)]) == prompt_ids(plain)


def test_adjacent_messages_of_the_assistant_are_one_turn(family):
    result = user([tool_result("a", "red")])
    apart = user() + assistant("Reading.") + assistant([tool_use("a")]) + result
    together = user() + assistant([text("Reading."), tool_use("a")]) + result
    model = family("hermes")
    assert prompt_ids(model, messages=apart) == prompt_ids(model, messages=together)


def test_a_system_message_can_last_until_the_next_user_message(plain):
    note = [{"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}]
    assert "Hurry." in prompt(plain, messages=user() + note)
    assert "Hurry." not in prompt(plain, messages=user() + note + assistant("Yes.") + user())


def test_documents_and_search_results_are_read_as_text(plain):
    source = {"type": "text", "media_type": "text/plain", "data": "Plain."}
    blocks = [
        {"type": "document", "title": "Notes", "source": source},
        {"type": "document", "source": {"type": "content", "content": [text("A."), text("B.")]}},
        {"type": "search_result", "title": "Hit", "source": "c.txt", "content": [text("C.")]},
    ]
    assert "Notes\nPlain.\nA.\nB.\nHit\nc.txt\nC." in prompt(plain, messages=user(blocks))


def test_what_only_anthropics_servers_have_is_left_out(family):
    blocks = [
        {"type": "redacted_thinking", "data": "abc"},
        text("It is "),
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "sky"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        text("blue."),
    ]
    body = {
        "messages": user() + assistant(blocks) + user(),
        "tools": [{"type": "web_search_20250305", "name": "web_search"}, READ],
        "metadata": {"user_id": "u"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
    }
    model = family("hermes")
    messages = user() + assistant("It is blue.") + user()
    assert prompt_ids(model, **body) == prompt_ids(model, messages=messages, tools=[READ])


def test_a_failed_result_says_so(family):
    messages = after_call(tool_result("a", "No such file.", is_error=True))
    assert "Error: No such file." in prompt(family("hermes"), messages=messages)


@pytest.mark.parametrize("block", [IMAGE, PDF])
def test_media_is_refused_from_a_user_but_left_out_from_a_tool(family, block):
    model = family("hermes")
    message = refusal(model, messages=user([text("Look."), block]))
    assert message.startswith("messages[0].content[1] is a block of type")
    assert "reads only text" in message
    for blocks in ([tool_result("a", [block])], [tool_result("a", "Attached."), block]):
        assert f"[The {block['type']} is left out" in prompt(model, messages=after_call(*blocks))


def test_a_deferred_tool_is_defined_where_it_is_found_so_the_prefix_stays(family):
    model = family("hermes")
    tools = [{"name": "grep", "input_schema": PATH, "defer_loading": True}, READ]
    reference = {"type": "tool_reference", "tool_name": "grep"}
    messages = after_call(tool_result("a", [reference, reference]))
    found = prompt(model, messages=messages, tools=tools)
    assert found.startswith(prompt(model, tools=[READ]))
    assert found.count('"name": "grep"') == 1

    call = '<tool_call>\n{"name": "grep", "arguments": {"path": "b"}}\n</tool_call>'
    choice = {"type": "any"}
    [block] = says(model, call, messages=messages, tools=tools, tool_choice=choice)["content"]
    assert block["name"] == "grep"


def test_a_deferred_tool_is_listed_if_the_model_could_not_find_it(family):
    grep = {"name": "grep", "input_schema": PATH, "defer_loading": True}
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert "grep" in prompt(family("hermes"), tools=[search, READ, grep])
    assert "grep" in prompt(family("hermes"), tools=[grep])


@pytest.mark.parametrize(
    ("name", "fields", "effort"),
    [
        ("qwen", {}, None),
        ("qwen", {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "none"),
        ("deepseek-v3.1", {"thinking": {"type": "adaptive"}}, "auto"),
        ("deepseek-v3.1", {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "auto"),
        ("harmony", {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low"),
        ("harmony", {"output_config": {"effort": "high"}}, "high"),
    ],
)
def test_thinking_sets_the_templates_switch(family, name, fields, effort):
    assert prompt_ids(family(name), **fields) == chat_ids(family(name), reasoning_effort=effort)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_model_takes_any_thinking_and_effort(family, name):
    for thinking in ("adaptive", "disabled"):
        body = {"thinking": {"type": thinking}, "output_config": {"effort": "max"}}
        assert count(family(name), **body) == len(prompt_ids(family(name), **body))


def test_the_shared_fields_apply(family):
    model = family("qwen")
    variables = {"chat_template_kwargs": {"enable_thinking": False}}
    assert prompt_ids(model, **variables) == chat_ids(model, reasoning_effort="none")
    [token] = model.tokenizer.encode("z", add_bos=False)
    response = says(model, "ab", max_tokens=2, logit_bias={str(token): 100}, **variables)
    assert response["content"] == [text("zz")]


def test_a_last_message_of_the_assistant_is_continued(plain):
    messages = user() + assistant("The capital is Can")
    assert prompt(plain, messages=messages).endswith("The capital is Can")
    assert says(plain, "berra", messages=messages)["content"] == [text("berra")]
    assert prompt_ids(plain, messages=user() + assistant([])) == prompt_ids(plain)


@pytest.mark.parametrize(
    ("body", "start"),
    [
        ({"messages": None}, "messages is missing."),
        ({"messages": assistant("")}, "messages has no content."),
        ({"messages": user(5)}, "messages[0].content is invalid: it must be a string or a list"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content[0].text is missing."),
        ({"messages": user([{"type": "video"}])}, "messages[0].content[0] is invalid: its type"),
        ({"messages": user([tool_use("a")])}, "messages[0].content[0] is a tool_use block."),
        ({"messages": assistant([tool_result("a", "")])}, "messages[0].content[0] is a tool_res"),
        ({"messages": user([tool_result("a", "")] * MAX_MESSAGES) + user()}, "messages has more"),
        ({"system": [IMAGE]}, "system[0] is a block of type image"),
        ({"tools": [{"name": "read"}]}, "tools[0].input_schema is missing."),
        ({"tool_choice": {"type": "tool"}}, "tool_choice is invalid: the type tool needs a name."),
        ({"tools": [READ], "tool_choice": {"type": "tool", "name": "a"}}, "tool_choice names a,"),
        ({"stop_sequences": [1]}, "stop_sequences[0] is invalid"),
        ({"thinking": {"type": "on"}}, "thinking.type is invalid"),
        ({"response_format": {"type": "json_object"}}, "response_format is not supported here."),
        ({"reasoning_effort": "none"}, "reasoning_effort is not supported here. Use thinking."),
        ({"guided_choice": ["a"]}, "guided_choice is not supported. Use output_config.format."),
        ({"min_tokens": 9}, "min_tokens is not supported."),
        ({"thread": {"type": "continue"}}, "thread is not supported."),
        ({"compaction": {"type": "summarize"}}, "compaction is not supported."),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": "tree"}}}},
            "In output_config.format:",
        ),
    ],
)
def test_a_refusal_names_this_apis_field(family, body, start):
    assert refusal(family("hermes"), **body).startswith(start)


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({}, None),
        ({"reasoning_budget": 0}, 0),
        ({"reasoning_budget": 0, "thinking": {"type": "enabled", "budget_tokens": 9}}, 9),
    ],
)
def test_a_budget_may_have_the_other_apis_name(fields, budget):
    request = MessagesBody.parse({"messages": user("Hi")} | fields).to_request()
    assert request.reasoning_budget == budget


def places_in(value):
    """Yields the container and the key of every value, at any depth."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


def test_an_odd_value_anywhere_is_accepted_or_refused_but_never_crashes(family):
    document = {"type": "document", "source": {"type": "content", "content": [text("A.")]}}
    reference = {"type": "tool_reference", "tool_name": "read"}
    fields = {
        "system": [text("Be brief.")],
        "messages": after_call(tool_result("a", [document, reference], is_error=True)),
        "tools": [READ | {"type": "custom", "defer_loading": True}, READ | {"name": "list"}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 9},
        "output_config": {"effort": "low"},
        "stop_sequences": ["."],
        "max_tokens": 9,
    }
    body = json.loads(json.dumps(fields))
    statuses = set()
    for container, key in list(places_in(body)):
        original = container[key]
        for odd_value in (None, True, -1, 10**300, "", "\udc00", "text", [], [[]], {}):
            container[key] = odd_value
            try:
                accept(family("thinking"), **body).chunks()
                statuses.add(200)
            except RequestError as error:
                statuses.add(error.status)
        container[key] = original
    assert statuses == {200, 400}


def test_an_overflow_is_worded_as_clients_expect_and_can_be_counted(plain):
    messages = user("x" * 3000)
    num_tokens = count(plain, messages=messages)
    assert num_tokens == count(plain, messages=user("x" * 1000)) + 2000
    message = refusal(plain, messages=messages)
    assert message.startswith(f"prompt is too long: {num_tokens} tokens > 2047 maximum. ")
    assert "It fits with -c" in message

    with pytest.raises(RequestError, match="This model's maximum context length is 2048 tokens"):
        plain.accept(messages=messages)


@pytest.mark.parametrize("url", [MESSAGES_URL, COUNT_TOKENS_URL])
def test_a_far_longer_prompt_is_not_counted_to_its_end(plain, url):
    message = refusal(plain, url, messages=user("x " * 500_000))
    assert re.match(r"prompt is too long: \d+ tokens > 2047 maximum\. It was counted only", message)


@pytest.mark.parametrize(
    ("status", "error_type"),
    [
        (401, "authentication_error"),
        (403, "permission_error"),
        (404, "not_found_error"),
        (413, "request_too_large"),
        (415, "invalid_request_error"),
        (429, "rate_limit_error"),
        (500, "api_error"),
        (503, "overloaded_error"),
    ],
)
def test_each_status_has_anthropics_error_type(status, error_type):
    body = error_body(MESSAGES_URL, RequestError("No.", status))
    assert body == {"type": "error", "error": {"type": error_type, "message": "No."}}
