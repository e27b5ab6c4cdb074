"""These tests cover what ends reasoning and answers: budgets, efforts, stops and `ignore_eos`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.backend.ops.core import TopLogits
from tests.support.chat_models import HERMES, calls_of, finish, tool, with_schema
from tests.support.tool_call_families import write_calls

ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
TAGGED = ["thinking", "spelled", "hidden"]


def reply(name, reasoning, answer):
    if name == "harmony":
        return f"{ANALYSIS}{reasoning}{FINAL}{answer}"
    return f"<think>\n{reasoning}\n</think>\n\n{answer}"


def ramble(model, opening, filler="7", **body):
    """Returns the choice and generation of a model that repeats `filler` for as long as it may.

    After its reasoning has been closed for it, it says `5` and ends its turn.
    """
    tokenizer = model.tokenizer
    builder = model.accept(temperature=0, max_tokens=60, **body)
    (generation,) = builder.generations
    script = tokenizer.encode(opening, add_bos=False) + tokenizer.encode(filler, add_bos=False) * 60
    ending = [*tokenizer.encode("5", add_bos=False), tokenizer.vocabulary.roles["eos"]]
    closed_by = (*tokenizer.encode(">", add_bos=False), *tokenizer.vocabulary.special_ids.values())

    def step():
        written = generation.output_ids
        is_overruled = written != script[: len(written)]
        token = script[len(written)]
        if is_overruled:
            token = ending[0] if written[-1] in closed_by else ending[1]
        logits = np.zeros(tokenizer.vocab_size, np.float32)
        logits[token] = 30
        generation.sample(TopLogits(np.arange(len(logits)), logits, 30.0))

    return finish(builder, step)["choices"][0], generation


@pytest.mark.parametrize("name", [*TAGGED, "harmony"])
@pytest.mark.parametrize("stop", ["Question:", "\n", ">"])
def test_a_stop_string_skips_reasoning_and_ends_the_answer(family, name, stop):
    choice = family(name).says(reply(name, f"a{stop}b", f"c{stop}d"), stop=stop)
    assert choice["message"]["reasoning_content"] == f"a{stop}b"
    assert (choice["message"]["content"], choice["finish_reason"]) == ("c", "stop")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["<think>", "</think>", "<th", "a", "b", "\n", "é"]), max_size=8))
def test_a_stop_string_cuts_the_content_and_changes_nothing_else(family, pieces):
    text = "".join(pieces)
    whole = family("spelled").says(text)["message"]
    stopped = family("spelled").says(text, stop="\na")["message"]
    assert stopped == whole | {"content": whole["content"].partition("\na")[0]}


@pytest.mark.parametrize("name", [*TAGGED, "harmony"])
@pytest.mark.parametrize("fields", [{}, {"response_format": with_schema({"type": "integer"})}])
def test_a_budget_closes_the_reasoning_and_the_answer_follows(family, name, fields):
    opening = ANALYSIS if name == "harmony" else "<think>"
    choice, generation = ramble(family(name), opening, reasoning_budget=10, **fields)
    # The token that opens the reasoning counts.
    assert choice["message"]["reasoning_content"] == "7" * 9
    assert (choice["message"]["content"], choice["finish_reason"]) == ("5", "stop")
    assert 10 < generation.reasoning_tokens < len(generation.output_ids)


def test_a_budget_waits_for_the_end_of_a_character(family):
    opened = {"opened": True}
    choice, _ = ramble(
        family("thinking"), "", "🙂", thinking_budget_tokens=5, chat_template_kwargs=opened
    )
    assert choice["message"]["reasoning_content"] == "🙂🙂"


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("name", "style"), [("thinking", "hermes"), ("qwen", "qwen")])
def test_the_tag_that_a_budget_forces_is_never_part_of_a_call(family, name, style, restarts):
    model = family(name)
    call = write_calls(style, [("write", {"text": "one two"})])
    start, end = call.split(" two")
    reasoning = f"Hm.\n{start}"
    text = f"{reasoning}</think>" + (f"\n{call}" if restarts else f" two{end}")
    body = {"tools": [tool("write")], "chat_template_kwargs": {"opened": True}}
    budget = len(model.tokenizer.encode(reasoning, add_bos=False))

    choice = model.says(text, reasoning_budget=budget, **body)
    assert choice["message"]["reasoning_content"] == reasoning
    assert calls_of(choice) == ([("write", {"text": "one two"})] if restarts else [])
    if not restarts:  # The same tag is part of the value if the model itself wrote it.
        assert calls_of(model.says(text, **body)) == [("write", {"text": "one</think> two"})]


def test_without_a_budget_the_reasoning_goes_on(family):
    choice, generation = ramble(family("thinking"), "<think>", reasoning_budget=-1)
    assert (choice["finish_reason"], generation.reasoning_tokens) == ("length", 60)


def test_a_budget_leaves_an_answer_without_reasoning_alone(family):
    choice = family("thinking").says("A long answer.", reasoning_budget=0)
    assert choice["message"]["content"] == "A long answer."


def test_the_effort_none_stops_a_model_that_has_no_switch(family, templated):
    for model, opening in [(templated(HERMES + "<think>\n"), ""), (family("harmony"), ANALYSIS)]:
        choice, _ = ramble(model, opening, reasoning_effort="none")
        assert choice["message"] == {"role": "assistant", "content": "5", "refusal": None}


def test_any_model_takes_any_effort_that_agents_send(family):
    assert family("plain").prompt(reasoning_effort="high") == family("plain").prompt()
    harmony = family("harmony")
    assert harmony.prompt(reasoning_effort="xhigh") == harmony.prompt(reasoning_effort="high")
    assert harmony.prompt(reasoning_effort="minimal") == harmony.prompt(reasoning_effort="low")
    assert harmony.prompt(reasoning_effort="auto") == harmony.prompt()


def test_ignore_eos_runs_to_the_limit_but_lets_a_grammar_end(plain):
    choice = plain.says("Hi", prompt="a", ignore_eos=True, max_tokens=9, logprobs=0)
    assert (len(choice["logprobs"]["tokens"]), choice["finish_reason"]) == (9, "length")
    choice = plain.says("Hi", prompt="a", ignore_eos=True, max_tokens=9, grammar='root ::= "Hi"')
    assert (choice["text"], choice["finish_reason"]) == ("Hi", "stop")
