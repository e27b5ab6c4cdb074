"""These tests check how reasoning is split from an answer's content."""

import random
import re

import pytest

from ntx_gds.chat.reasoning import ReasoningSplitter
from tests.support.chat_models import calls_of, tool

OPENED = {"chat_template_kwargs": {"opened": True}}


def split(prompt, pieces):
    splitter = ReasoningSplitter(prompt)
    deltas = [*map(splitter.push, pieces), splitter.finish()]
    return tuple(map("".join, zip(*deltas, strict=True)))


@pytest.mark.parametrize("prompt", ["assistant\n", "assistant\n<think>\n"])
def test_streamed_equals_a_regular_expression_on_the_whole(prompt):
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(
            rng.choices(["<think>", "</think>", "</th", "<", "\n", " ", "a"], k=rng.randint(0, 8))
        )
        block = re.fullmatch(
            r"(?s)\s*<think>(.*?)(?:</think>(.*))?", prompt.removeprefix("assistant\n") + text
        )
        expected = (block[1].strip(), (block[2] or "").lstrip()) if block else ("", text)
        assert split(prompt, text) == split(prompt, [text]) == expected


def test_text_is_not_held_longer_than_needed():
    splitter = ReasoningSplitter("")
    assert splitter.push("<think>") == ("", "")
    assert splitter.push("\nHm") == ("Hm", "")
    assert splitter.push(" <") == ("", "")
    assert splitter.push("b") == (" <b", "")
    assert splitter.push("</think>") == ("", "")
    assert splitter.push("\n\nYes") == ("", "Yes")
    assert splitter.push(" <") == ("", " <")


@pytest.mark.parametrize("name", ["thinking", "spelled", "hidden"])
@pytest.mark.parametrize(("start", "body"), [("<think>\n", {}), ("", OPENED)])
def test_reasoning_content(family, name, start, body):
    message = family(name).says(f"{start}Hm.\n</think>\n\nYes.", **body)["message"]
    assert message["reasoning_content"] == "Hm."
    assert message["content"] == "Yes."


def test_a_call_inside_the_reasoning_is_no_call(family):
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    for strict in (False, True):
        choice = family("thinking").says(
            f"<think>{call}</think>\n\n{call}", tools=[tool("f", strict=strict)]
        )
        assert choice["message"]["reasoning_content"] == call
        assert calls_of(choice) == [("f", {})]
