"""These tests check the models whose reasoning is not between `<think>` tags."""

import pytest

from tests.support.call_parsing import TOOLS
from tests.support.chat_models import calls_of, user, with_schema
from tests.support.tool_call_families import write_calls

TAGS = {"gemma-4": ("<|channel>thought\n", "\n<channel|>"), "ministral": ("[THINK]", "[/THINK]")}
each_family = pytest.mark.parametrize("name", TAGS)


def parts(choice):
    return choice["message"].get("reasoning_content"), choice["message"]["content"]


@each_family
@pytest.mark.parametrize(
    "body", [{}, {"tools": TOOLS}, {"tools": TOOLS, "parallel_tool_calls": False}]
)
def test_only_the_familys_own_tags_count(family, name, body):
    opening, closing = TAGS[name]
    choice = family(name).says(f"{opening}No </think>.{closing}Yes. No", stop="No", **body)
    assert parts(choice) == ("No </think>.", "Yes. ")
    assert parts(family(name).says("<think>a</think>b", **body)) == (None, "<think>a</think>b")


@each_family
def test_a_budget_closes_the_reasoning(family, name):
    opening, _ = TAGS[name]
    body = {"reasoning_budget": 3, "response_format": with_schema({"const": 7})}
    reasoning, content = parts(family(name).says(opening + "1" * 40, **body))
    assert 0 < len(reasoning) <= 3
    assert content == "7"


@each_family
def test_a_call_may_end_reasoning_that_is_never_closed(family, name):
    calls = [("read", {"path": "a"})]
    choice = family(name).says(f"{TAGS[name][0]}Hm.{write_calls(name, calls)}", tools=TOOLS)
    assert parts(choice) == ("Hm.", None)
    assert calls_of(choice) == calls


@each_family
@pytest.mark.parametrize(
    "answer",
    [{"content": "Yes.", "reasoning_content": "Hm."}, {"content": "<think>Hm.</think>Yes."}],
)
def test_past_reasoning_is_written_in_the_familys_tags(family, name, answer):
    prompt = family(name).prompt(messages=[*user(), {"role": "assistant", **answer}, *user()])
    opening, closing = TAGS[name]
    assert f"{opening}Hm.{closing}Yes." in prompt.replace("«", "").replace("»", "")
    assert f"«{closing.strip()}»" in prompt


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("<|channel>thought\n<channel|>Yes.", "Yes."),
        ("Yes.<|channel>thought\n<channel|> No.<channel|>", "Yes. No."),
        ("Yes.<|channel>thought\nHm.<channel|>", "Yes.<|channel>thought\nHm.<channel|>"),
        ("Yes.<|channel>th", "Yes.<|channel>th"),
    ],
)
def test_gemmas_empty_thoughts_are_dropped(family, text, content):
    assert parts(family("gemma-4").says(text)) == (None, content)


def test_nothing_is_dropped_from_a_value(family):
    model = family("gemma-4")
    schema = with_schema({"type": "string"})
    assert parts(model.says('"<channel|>"', response_format=schema)) == (None, '"<channel|>"')
    calls = [("read", {"path": "<channel|>"})]
    assert calls_of(model.says(write_calls("gemma-4", calls), tools=TOOLS)) == calls
