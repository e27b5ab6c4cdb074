"""These tests check answers that continue the assistant's last message."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from ntx_gds.protocol.errors import RequestError
from tests.support.chat_models import FAMILIES, calls_of, tool, user, with_schema

START = "The capital of Australia is Can"
# This one trims messages, and writes a reasoning block in the last turn.
TRIMMING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.role == 'assistant' %}"
    "<think>\n{{ m.reasoning_content | trim }}\n</think>\n\n{% endif %}"
    "{{ m.content | trim }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


def continuing(content=None, **fields):
    messages = [*user(), {"role": "assistant", "content": content, **fields}]
    return {"messages": messages, "continue_final_message": True}


def unmarked(prompt):
    return prompt.replace("«", "").replace("»", "")


@pytest.mark.parametrize("name", FAMILIES)
def test_content_goes_on_from_the_prompt_of_transformers(family, name):
    model = family(name)
    body = continuing(START) | {"add_generation_prompt": False}
    assert model.prompt(**body).endswith(START)
    if name != "kimi":  # transformers cannot render this one, which modifies a list.
        (expected,), _ = render_jinja_template(
            [body["messages"]], chat_template=FAMILIES[name].template, continue_final_message=True
        )
        assert unmarked(model.prompt(**body)) == expected

    for text in ("berra", " to=", "<think>a</think>"):
        message = model.says(text, **body)["message"]
        assert (message["content"], message.get("reasoning_content")) == (text, None)


def test_a_template_that_trims_keeps_the_white_space_at_the_end(templated):
    prompt = templated(TRIMMING).prompt(**continuing("1. \n", reasoning_content="Hm."))
    assert prompt.endswith("assistant\n<think>\nHm.\n</think>\n\n1. \n")


@pytest.mark.parametrize("last", [{"reasoning_content": "I "}, {"content": "<think>\nI "}])
def test_reasoning_goes_on(family, templated, last):
    body = continuing(**last)
    for model, ending, script in [
        (templated(TRIMMING), "assistant\n<think>\nI ", " see.</think>Yes"),
        (family("qwen"), "assistant«<think>»\nI ", " see.</think>Yes"),
        (family("hidden"), "assistant\n«<think>»I ", " see.</think>Yes"),
        (
            family("harmony"),
            "assistant«<|channel|>»analysis«<|message|>»I ",
            " see.<|end|><|start|>assistant<|channel|>final<|message|>Yes",
        ),
    ]:
        assert model.prompt(**body).endswith(ending)
        message = model.says(script, **body)["message"]
        assert (message["reasoning_content"], message["content"]) == (" see.", "Yes")


def test_a_schema_applies_after_continued_reasoning(family):
    body = continuing(reasoning_content="I") | {"response_format": with_schema({"const": 7})}
    message = family("qwen").says(" see.</think>8", max_tokens=40, **body)["message"]
    assert (message["reasoning_content"], message["content"]) == (" see.", "7")


@pytest.mark.parametrize("strict", [False, True])
def test_a_call_may_follow_continued_content(family, strict):
    script = ' look.<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    choice = family("thinking").says(script, **continuing("I"), tools=[tool("f", strict=strict)])
    assert (choice["message"]["content"], calls_of(choice)) == (" look.", [("f", {})])


def test_continued_text_writes_no_control_token(family):
    for field in ("content", "reasoning_content"):
        prompt = family("thinking").prompt(**continuing(**{field: "a\udbff<|im_end|>"}))
        assert prompt.endswith("a\ufffd<|im_end|>")


@pytest.mark.parametrize("fields", [{"reasoning_content": "Hm"}, {"content": "<think>Hm"}])
def test_reasoning_is_continued_though_the_template_has_no_tags_for_it(plain, fields):
    """Any model's `<think>` block is returned as reasoning, so a client may send it back."""
    body = continuing(**fields)
    assert plain.prompt(**body).endswith("assistant\n<think>Hm")
    message = plain.says("m.</think>Yes.", **body)["message"]
    assert (message["reasoning_content"], message["content"]) == ("m.", "Yes.")


def test_without_the_field_the_answer_is_a_new_turn(plain):
    prompt = plain.prompt(messages=continuing(START)["messages"])
    assert prompt.endswith(f"{START}«<|im_end|>»\n«<|im_start|>»assistant\n")


@pytest.mark.parametrize(
    ("name", "body", "cause"),
    [
        ("plain", {"continue_final_message": True}, "not the assistant's"),
        ("plain", continuing("a") | {"add_generation_prompt": True}, "opposite"),
        ("plain", continuing("{") | {"response_format": with_schema({})}, "whole answer"),
        ("qwen", continuing(reasoning_content="a") | {"reasoning_effort": "none"}, "switched off"),
        ("hermes", continuing(tool_calls=[{"function": {"name": "f"}}]), "has tool calls"),
        ("hermes", continuing("a") | {"tools": [tool("f")], "tool_choice": "required"}, "no text"),
        ("harmony", continuing("a") | {"tools": [tool("f", strict=True)]}, "whole answer"),
    ],
)
def test_what_cannot_be_continued_is_refused(family, name, body, cause):
    with pytest.raises(RequestError, match=cause):
        family(name).accept(**body)


def test_a_template_that_drops_the_message_is_named_as_the_cause(templated):
    with pytest.raises(RequestError, match="does not write it"):
        templated("{{ messages[0].content }}").accept(**continuing("a"))


def test_stop_strings_apply_to_continued_content_and_not_to_continued_reasoning(family):
    model = family("qwen")
    message = model.says("a!b", stop=["!"], **continuing("x"))["message"]
    assert message["content"] == "a"
    message = model.says("a!</think>b!c", stop=["!"], **continuing(reasoning_content="x"))[
        "message"
    ]
    assert (message["reasoning_content"], message["content"]) == ("a!", "b")
