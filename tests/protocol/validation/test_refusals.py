"""These tests check that a bad request is refused with a message that names the fault."""

import copy
import json
import random

import pytest

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.responder import CHAT_URL, COMPLETIONS_URL
from ntx_gds.protocol.validation.body import parse_json
from tests.support.chat_models import tool, user, with_schema

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def with_past_call(arguments):
    return [
        *user(),
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": arguments}}],
        },
    ]


def nested(levels, key="items"):
    return {key: nested(levels - 1, key)} if levels else {}


def refusal(model, **body):
    with pytest.raises(RequestError) as caught:
        model.accept(**body)
    assert caught.value.status == 400
    return caught.value.body()["error"]


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"messages": None}, "messages", "missing"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": ["Hi"]}, "messages[0]", "JSON object"),
        ({"messages": user() * 8193}, "messages", "at most 8192"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role", "'assistant'"),
        ({"messages": user(None)}, "messages[0].content", "no content"),
        ({"messages": user([IMAGE])}, "messages[0].content", "'image_url'"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content", "without a string"),
        ({"messages": user("7" * 2048)}, "messages", "2048"),
        ({"messages": user("7" * 2_000_000)}, "messages", "at least"),
        ({"max_tokens": 0}, "max_tokens", "1"),
        ({"max_tokens": "5"}, "max_tokens", "integer"),
        ({"n": 129}, "n", "128"),
        ({"temperature": -1}, "temperature", "0"),
        ({"temperature": float("nan")}, None, "NaN"),
        ({"temperature": 10**400}, None, "finite"),
        ({"presence_penalty": 3}, "presence_penalty", "2"),
        ({"stop": ["a"] * 33}, "stop", "32"),
        ({"stop": "a" * 257}, "stop[0]", "256"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "20"),
        ({"logit_bias": {"300": 1}}, "logit_bias", "0 to 299"),
        ({"logit_bias": [[-1, 1]]}, "logit_bias", "0 to 299"),
        ({"logit_bias": {"a" * 257: 1}}, "logit_bias", "256"),
        ({"logit_bias": [1, 2]}, "logit_bias", "pair"),
        ({"logit_bias": [[1, True]]}, "logit_bias", "false to ban"),
        ({"logit_bias": {"1": 101}}, "logit_bias", "100"),
        ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "logit_bias", "1024"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs"),
        ({"response_format": with_schema({"uniqueItems": True})}, "response_format", "uniqueItems"),
        (
            {"response_format": with_schema({"type": "integer", "minimum": 2, "maximum": 1})},
            "response_format",
            "minim",
        ),
        ({"response_format": with_schema(nested(64))}, "response_format", "64 levels"),
        ({"response_format": with_schema({"title": "a" * 300_000})}, "response_format", "262,144"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type", "'function'"),
        ({"tools": [tool('a"b')]}, "tools[0].function.name", "letters"),
        ({"tools": [tool("f")] * 2}, "tools", "same name"),
        ({"tools": [tool(f"f{n}") for n in range(257)]}, "tools", "256"),
        ({"tools": [tool("f"), tool("g", {"not": {}}, strict=True)]}, "tools", "tool g"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": [tool("f")], "tool_choice": "any"}, "tool_choice", "required"),
        ({"tools": [tool("f")], "tool_choice": tool("g")}, "tool_choice", "names g"),
        ({"tools": [tool("f")], "tool_choice": {"type": "function"}}, "tool_choice", "name"),
        (
            {"chat_template_kwargs": {"eos_token": "a"}},
            "chat_template_kwargs.eos_token",
            "not supported",
        ),
        ({"functions": [{"name": "f"}]}, "functions", "Use tools"),
        ({"modalities": ["text", "audio"]}, "modalities", "only text"),
        ({"repetition_penalty": 0}, "repetition_penalty", "greater"),
        ({"max_tokens": 5.5}, "max_tokens", "integer"),
        ({"repeat_last_n": -2}, "repeat_last_n", "-1"),
        ({"samplers": "k" * 33}, "samplers", "32"),
        ({"dry_sequence_breakers": "a,b"}, "dry_sequence_breakers", "list"),
        ({"min_tokens": 5}, "min_tokens", "not supported"),
        ({"add_generation_prompt": False}, "add_generation_prompt", "opposite"),
        ({"metadata": nested(100)}, None, "100 levels"),
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": []}, "prompt", "at least 1"),
        ({"prompt": [1, "a"]}, "prompt", "token ids"),
        ({"prompt": [True]}, "prompt", "token ids"),
        ({"prompt": [1, 300]}, "prompt", "0 to 299"),
        ({"prompt": [[1], [-1]]}, "prompt", "0 to 299"),
        ({"prompt": ["a"] * 65, "n": 2}, "prompt", "128"),
        ({"prompt": "a", "suffix": "b"}, "suffix", "no fill-in-the-middle tokens"),
        ({"prompt": "a", "best_of": 3}, "best_of", "not supported"),
        ({"prompt": "a", "echo": True, "suffix": "b"}, "echo", "with suffix"),
        ({"prompt": "a", "tools": [tool("f")]}, "tools", CHAT_URL),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(family, body, param, words):
    error = refusal(family("hermes"), **body)
    assert error["type"] == "invalid_request_error"
    assert error["param"] == param
    assert words in error["message"]
    assert len(error["message"]) < 400


def test_a_long_prompt_has_the_code_that_clients_look_for(plain):
    assert plain.accept(prompt=[1] * 2047).generations[0].remaining_tokens == 1
    assert refusal(plain, prompt=[1] * 2048)["code"] == "context_length_exceeded"


def test_fields_that_ask_for_nothing_are_ignored(plain):
    harmless = {
        "user": "u",
        "store": True,
        "metadata": {"a": "b"},
        "service_tier": "auto",
        "unheard_of": 1,
    }
    neutral = {
        "suffix": "",
        "modalities": ["text"],
        "repetition_penalty": 1.0,
        "tools": [],
        "tool_choice": "auto",
    }
    more = {
        "stop": None,
        "top_k": -1,
        "reasoning_effort": "none",
        "response_format": {"type": "text"},
    }
    assert plain.prompt(**harmless, **neutral, **more) == plain.prompt()


def test_what_the_template_cannot_do(plain, templated, tmp_path):
    assert "Hermes" in refusal(plain, tools=[tool("f")])["message"]
    assert "would drop" in refusal(plain, messages=with_past_call("{}"))["message"]
    for source, cause in [
        (None, "missing"),
        ("chatml", "never reads"),
        ("{{ raise_exception(messages|length) }}", "'1'"),
    ]:
        model = templated(source)
        message = refusal(model)["message"]
        assert cause in message
        assert "--raw" not in message
        assert str(tmp_path) not in message
        assert model.prompt(prompt="still") == "still"


@pytest.mark.parametrize(
    ("url", "body", "status"), [("/v1/embeddings", {}, 404), (CHAT_URL, [], 400)]
)
def test_other_urls_and_bodies(plain, url, body, status):
    with pytest.raises(RequestError) as caught:
        plain.responder.accept(url, body)
    assert caught.value.status == status


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"a": "\xff"}', "UTF-8"),
        (b"[" * 101 + b"]" * 101, "100 levels"),
        (b"[" * 1_000_000, "100 levels"),
        (b"[NaN]", "NaN"),
        (b"[1e999]", "finite"),
        (b"9" * 5000, "finite"),
    ],
    ids=range(7),
)
def test_bad_json(data, words):
    with pytest.raises(RequestError, match=words):
        parse_json(data)


def test_lone_surrogates_become_the_replacement_character(plain):
    assert parse_json(rb'{"\ud800": "\udc80\ud83d\ude42"}') == {"\ufffd": "\ufffd🙂"}
    assert plain.prompt(prompt="a\udcff\ud800") == "a\ufffd\ufffd"


_SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "array", "maxItems": 2, "items": {"pattern": "a+"}}},
}
_COMMON = dict.fromkeys(
    ["n", "max_tokens", "seed", "top_k", "top_p", "min_p", "temperature", "repeat_penalty"], 1
) | {
    "stop": ["a"],
    "logit_bias": {"1": 1},
    "stream_options": {"include_usage": True},
    "response_format": with_schema(_SCHEMA),
}
_CHAT = {
    "messages": [
        *with_past_call("{}"),
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "a"}]},
    ],
    "tools": [tool("f", _SCHEMA, description="d", strict=True)],
    "tool_choice": {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "auto", "tools": [tool("f")]},
    },
    "chat_template_kwargs": {"opened": True},
}
_ODD_VALUES = [
    None,
    True,
    -1,
    0,
    0.5,
    2**63,
    10**300,
    1e308,
    float("inf"),
    "",
    "\udc00",
    "<|im_end|>",
    [],
    [[]],
    {},
    {"\ud800": 1},
]


def _locations(value):
    """Yields the container and the key of every value, at any depth."""
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield value, key
        if isinstance(item, dict | list):
            yield from _locations(item)


@pytest.mark.parametrize(
    ("url", "fields"), [(CHAT_URL, _CHAT), (COMPLETIONS_URL, {"prompt": [[1, 2]], "logprobs": 1})]
)
def test_an_odd_value_anywhere_is_accepted_or_refused_but_never_crashes(family, url, fields):
    rng = random.Random(0)
    statuses = set()
    for _ in range(1500):
        body = json.loads(json.dumps(_COMMON | fields))
        container, key = rng.choice(list(_locations(body)))
        container[key] = copy.deepcopy(rng.choice(_ODD_VALUES))
        try:
            reply = family("thinking").responder.accept(url, body).chunks()
            status = 200
        except RequestError as error:
            reply = error.body()
            status = error.status
        json.dumps(reply, ensure_ascii=False, allow_nan=False).encode()
        statuses.add(status)
    assert statuses == {200, 400}
