"""These tests check the parser of tool calls that are JSON objects (Hermes, Llama, Granite)."""

import json

import pytest

from tests.support.chat_models import calls_of, tool

TOOLS = [tool("f", {"type": "object"}), tool("g")]
TRICKY = {"a": '}"</tool_call>\\', "b": {"c": ["天气"]}}
F = json.dumps({"name": "f", "arguments": TRICKY}, ensure_ascii=False)
G = '{"name": "g", "arguments": {}}'
LLAMA_F = F.replace("arguments", "parameters")
BOTH = [("f", TRICKY), ("g", {})]


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        *[
            (name, f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n", None, BOTH)
            for name in ("hermes", "spelled", "hidden")
        ],
        (
            "hermes",
            f"Let me look.\n\n<tool_call>{G}</tool_call>\nDone.",
            "Let me look.Done.",
            BOTH[1:],
        ),
        ("hermes", f"<tool_call>{G}", None, BOTH[1:]),
        ("hermes", f"<tool_call>{F[:-1]}\n</tool_call><tool_call>{G}</tool_call>", None, BOTH),
        (
            "hermes",
            '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>',
            None,
            [("f", {"a": 1})],
        ),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>',
            None,
            [("f", {"a": 1})],
        ),
        ("hermes", '<tool_call>{"name": "g"}</tool_call>', None, BOTH[1:]),
        (
            "hermes",
            '<tool_call>{"name": "new", "arguments": {}, "id": {"n": 1}}</tool_call>',
            None,
            [("new", {})],
        ),
        ("llama", LLAMA_F, None, BOTH[:1]),
        ("llama", f"<|python_tag|>{LLAMA_F}; {G}", None, BOTH),
        ("llama", '\n{"type": "function", "name": "g", "parameters": {}}', None, BOTH[1:]),
        ("granite", f"<|tool_call|>[{F}, {G}]", None, BOTH),
        ("granite", f"<tool_call>[\n  {F},\n  {G}\n]", None, BOTH),
        ("granite", f"[{G}]", None, BOTH[1:]),
    ],
)
def test_calls_are_parsed(family, name, text, content, calls):
    choice = family(name).says(text, tools=TOOLS)
    assert choice["message"]["content"] == content
    assert calls_of(choice) == calls
    assert choice["finish_reason"] == "tool_calls"
    assert len({call["id"] for call in choice["message"]["tool_calls"]}) == len(calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", " a < b <tool_ca \n"),
        ("hermes", "Write <tool_call> and then </tool_call>."),
        ("hermes", "<tool_call>{oops}</tool_call>"),
        ("hermes", '<tool_call>{"name": "f", "argu'),
        ("hermes", G),
        ("llama", '{"name": "Ada", "parameters": {}}'),
        ("llama", f"Say {G}"),
        ("granite", "[1] is the source."),
    ],
)
def test_what_is_no_call_stays_content(family, name, text):
    choice = family(name).says(text, tools=TOOLS)
    assert choice["message"]["content"] == text
    assert calls_of(choice) == []
    assert choice["finish_reason"] == "stop"


def test_without_tools_nothing_is_parsed_and_control_tokens_stay_hidden(family):
    assert family("granite").says(f"<|tool_call|>[{G}]")["message"]["content"] == f"[{G}]"


def test_a_call_that_is_cut_off_ends_with_length(family):
    choice = family("hermes").says(
        '<tool_call>{"name":"f","arguments":{"A":"BCDEFG"}}', tools=TOOLS, max_tokens=34
    )
    assert choice["finish_reason"] == "length"
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"A":"BCD'}
