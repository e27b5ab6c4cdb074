"""These tests check Harmony, gpt-oss's chat format, through the API."""

import json
import random

import pytest
from jsonschema import validate

from ntx_gds.chat.harmony import HarmonySplitter, HarmonyStream, TaggedHarmonyStream
from ntx_gds.chat.reasoning import ReasoningSplitter
from ntx_gds.protocol.errors import RequestError
from tests.support.chat_models import calls_of, tool, user, with_schema
from tests.support.schemas import PET, SCHEMAS, SIZE, STRICT, TOOLS, random_answers, valid_calls

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"


@pytest.fixture
def harmony(family):
    return family("harmony")


def reasoning_and_content(choice):
    return choice["message"].get("reasoning_content"), choice["message"]["content"]


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (f"{THOUGHT}{FINAL}Yes.<|return|>more", "Hm.", "Yes."),
        (f"{FINAL}<think>Yes.", None, "<think>Yes."),
        (
            f"{THOUGHT}{THOUGHT}<|channel|>commentary<|message|>A{NEXT}{FINAL}B",
            "Hm.\n\nHm.",
            "A\n\nB",
        ),
        ("<|channel|>commentary to=assistant<|channel|>analysis<|message|>Hm.", "Hm.", ""),
        ("<|channel|>commentary to=python<|message|>1 + 1<|call|>", "1 + 1", ""),
        ("<|channel|>commentary to=functions.f<|message|>{}<|call|>", "{}", ""),
        (f"{THOUGHT}<|channel|>fin", "Hm.", ""),
        ("today, with no header", None, "today, with no header"),
        ("<|channel|>" + "long " * 70, None, "long " * 70),
    ],
)
def test_each_channel_becomes_reasoning_or_content(harmony, text, reasoning, content):
    choice = harmony.says(text)
    assert reasoning_and_content(choice) == (reasoning, content)
    assert choice["finish_reason"] == "stop"


def test_stop_strings_match_in_messages_but_not_in_headers(harmony):
    choice = harmony.says(f"{THOUGHT}{FINAL}An assistant.", stop=["assistant", "<|", "Hm.!"])
    assert reasoning_and_content(choice) == ("Hm.", "An ")


@pytest.mark.parametrize(
    "body", [{"tools": TOOLS}, {"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}]
)
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.code <|constrain|>json",
        "<|channel|>commentary to=functions.code<|constrain|>json",
        "<|channel|>commentary to=functions.code",
        " to=functions.code<|channel|>commentary json",
    ],
)
@pytest.mark.parametrize("thought", [THOUGHT, ""])
def test_calls(harmony, thought, header, body):
    choice = harmony.says(f'{thought}{header}<|message|>{{"code": "AB-1"}}<|call|>', **body)
    assert calls_of(choice) == [("code", {"code": "AB-1"})]
    assert choice["finish_reason"] == "tool_calls"
    assert reasoning_and_content(choice) == ("Hm." if thought else None, None)


def test_strict_tools_allow_text_and_a_word_before_a_call(harmony):
    assert reasoning_and_content(harmony.says(f"{THOUGHT}{FINAL}No.", tools=STRICT)) == (
        "Hm.",
        "No.",
    )
    preamble = "<|channel|>commentary<|message|>Wait."
    call = "<|channel|>commentary to=functions.ping<|message|>{}"
    choice = harmony.says(preamble + NEXT + call, tools=STRICT)
    assert reasoning_and_content(choice) == (None, "Wait.")
    assert calls_of(choice) == [("ping", {})]


@pytest.mark.parametrize("header", [FINAL, "<|channel|>final <|constrain|>json<|message|>"])
def test_a_schema_applies_to_the_final_message(harmony, header):
    choice = harmony.says(f"{THOUGHT}{header}17", response_format=with_schema(SIZE))
    assert reasoning_and_content(choice) == ("Hm.", "17")


def test_any_logits_give_valid_calls_and_json(harmony):
    choices = random_answers(harmony, 12, tools=TOOLS, tool_choice="required")
    assert {called for choice in choices for called in valid_calls(choice)} == SCHEMAS.keys()
    for choice in choices:
        assert len(calls_of(choice)) == 1
        assert not choice["message"]["content"]
    for schema in (PET, {"const": "<|end|>"}):
        for choice in random_answers(harmony, 6, response_format=with_schema(schema)):
            validate(json.loads(choice["message"]["content"]), schema)


def test_each_earlier_call_is_followed_by_its_result(harmony):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    answer = {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": "Hm.",
        "tool_calls": calls,
    }
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"]
    prompt = harmony.prompt(messages=[*user(), answer, *results], tools=[tool("f"), tool("g")])
    turns = "".join(
        f" to=functions.{name}<|channel|>commentary json<|message|>{{}}<|call|>"
        f"<|start|>functions.{name}<|message|>{name.upper()}{NEXT}"
        for name in "fg"
    )
    unmarked = prompt.replace("«", "").replace("»", "")
    assert unmarked.endswith(f"analysis<|message|>Hm.\n\nWait.{NEXT}{turns}")


def test_reasoning_effort(harmony):
    assert "Effort: low" in harmony.prompt(reasoning_effort="low")
    with pytest.raises(RequestError, match="'hgih' is not supported.*low, medium or high"):
        harmony.accept(reasoning_effort="hgih")


def test_the_plain_text_splits_as_the_labelled_one_does(harmony):
    def split(stream, splitter, tokens):
        pieces = [stream.push(token) for token in tokens]
        pieces.append(stream.finish())
        results = [splitter.push(piece) for piece in pieces]
        results.append(splitter.finish())
        return ["".join(part).strip() for part in zip(*results, strict=True)]

    rng = random.Random(0)
    tokenizer = harmony.tokenizer
    for _ in range(200):
        bodies = [
            "".join(rng.choices(["a", " ", "\n", "🦙", "<|", "final"], k=3))
            for _ in range(rng.randint(1, 4))
        ]
        thoughts = rng.randint(0, len(bodies))
        channels = ["analysis"] * thoughts + ["final"] * (len(bodies) - thoughts)
        messages = [
            f"<|channel|>{channel}<|message|>{body}"
            for channel, body in zip(channels, bodies, strict=True)
        ]
        tokens = tokenizer.encode(NEXT.join(messages))
        expected = ["\n\n".join(part).strip() for part in (bodies[:thoughts], bodies[thoughts:])]
        assert split(HarmonyStream(tokenizer), HarmonySplitter(), tokens) == expected
        assert split(TaggedHarmonyStream(tokenizer), ReasoningSplitter(""), tokens) == expected
