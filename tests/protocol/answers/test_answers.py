"""These tests answer requests with a real engine, and check the responses."""

import math

import pytest

from ntx_gds.errors import NtxError
from ntx_gds.planner.workload import InteractiveWorkload
from ntx_gds.protocol.errors import RequestError
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler_config import SamplerConfig
from tests.support.chat_models import finish

BAN_STOP_TOKENS = {"297": -100, "299": -100}


@pytest.fixture
def engine(plain):
    with plain.runtime.engine(InteractiveWorkload(4)) as engine:
        yield engine


@pytest.fixture
def ask(plain, engine):
    def ask(**body):
        defaults = {"max_tokens": 8, "seed": 1, "logit_bias": BAN_STOP_TOKENS}
        builder = plain.accept(**defaults | body)
        for generation in builder.generations:
            engine.add(generation)
        return finish(builder, engine.step)

    return ask


def texts(response):
    return [
        choice["text"] if "text" in choice else choice["message"]["content"]
        for choice in response["choices"]
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 2, "top_k": 3},
        {"temperature": 2, "top_p": 0.3, "min_p": 0},
        {"temperature": 2, "min_p": 0.5},
        {"repeat_penalty": 0.5},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
    ],
)
def test_an_answer_is_the_engines_own(plain, engine, ask, settings):
    direct = GenerationRequest(
        plain.tokenizer.encode("once"), plain.tokenizer, SamplerConfig(seed=1, **settings), 2048, 24
    )
    engine.add(direct)
    while engine.busy:
        engine.step()
    assert texts(ask(prompt="once", max_tokens=24, logit_bias=None, **settings)) == [
        direct.read_text()
    ]


def test_token_limits(plain, ask):
    response = ask(max_tokens=None, max_completion_tokens=5)
    assert response["usage"]["completion_tokens"] == 5
    assert response["choices"][0]["finish_reason"] == "length"
    for body in ({"max_tokens": None}, {"prompt": "a"}, {"max_tokens": 10**30}):
        (generation,) = plain.accept(**body).generations
        assert generation.remaining_tokens == 2048 - generation.prompt_tokens


def test_each_choice_has_its_own_seed(ask):
    three = texts(ask(n=3))
    assert three == texts(ask(n=3))
    assert three[:1] == texts(ask())
    assert len({*three, *texts(ask(n=3, seed=2)), *texts(ask(seed=-1))}) == 7


def test_usage_counts_a_prompt_once_and_reports_what_was_cached(plain, ask):
    prompt = list(range(40))
    first = ask(prompt=prompt, n=3)["usage"]
    again = ask(prompt=[*prompt, 7, 7])["usage"]
    assert first["prompt_tokens"] == 40
    assert first["completion_tokens"] == 24
    assert first["total_tokens"] == 64
    assert first["prompt_tokens_details"]["cached_tokens"] == 0
    assert again["prompt_tokens_details"]["cached_tokens"] == 40


@pytest.mark.parametrize("body", [{}, {"prompt": "a"}])
def test_usage_ends_a_stream_that_asks_for_it(ask, body):
    response = ask(stream=True, stream_options={"include_usage": True}, n=2, **body)
    *others, last = response["chunks"]
    assert last["choices"] == []
    assert last["usage"] == response["usage"]
    assert all(chunk["usage"] is None for chunk in others)
    for chunk in ask(stream=True, **body)["chunks"]:
        assert chunk["choices"]
        assert "usage" not in chunk


def test_the_forms_of_a_prompt(plain, ask):
    token_ids = plain.tokenizer.encode("one")
    alone = texts(ask(prompt="one", n=2))
    assert texts(ask(prompt=token_ids, n=2)) == alone
    assert texts(ask(prompt=["two", "one"], n=2))[2:] == alone
    assert texts(ask(prompt=[[5], token_ids], n=2))[2:] == alone
    for prompt in (token_ids, "one"):
        assert texts(ask(prompt=prompt, echo=True)) == ["one" + alone[0]]
    assert plain.prompt(prompt="<|im_start|>a") == "«<|im_start|>»a"


def test_logit_bias(ask):
    assert texts(ask(logit_bias={str(ord("Z")): 100})) == ["Z" * 8]


def test_logprobs_agree_between_the_two_shapes(plain, ask):
    chat = ask(logprobs=True, top_logprobs=20, temperature=0)["choices"][0]["logprobs"]["content"]
    ids = plain.accept().generations[0].token_ids
    completion = ask(prompt=ids, logprobs=2, temperature=0)["choices"][0]["logprobs"]
    assert [entry["token"] for entry in chat] == completion["tokens"]
    assert [entry["logprob"] for entry in chat] == pytest.approx(
        completion["token_logprobs"], abs=0.01
    )
    for entry, top in zip(chat, completion["top_logprobs"], strict=True):
        values = [other["logprob"] for other in entry["top_logprobs"]]
        assert len(values) == 20
        assert values == sorted(values, reverse=True)
        assert sum(map(math.exp, values)) < 1
        assert list(top)[:2] == [other["token"] for other in entry["top_logprobs"][:2]]


def test_logprobs_of_a_character_in_four_tokens(plain):
    entries = plain.says("A🙂B", logprobs=True)["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "A🙂B"
    assert all(entry["top_logprobs"] == [] for entry in entries)
    logprobs = plain.says("A🙂B", prompt="xyz", logprobs=0)["logprobs"]
    assert logprobs["text_offset"] == [3, 4, 4, 4, 4, 5]


@pytest.mark.parametrize("stop", ["b c", ["", "zz", "b c"]])
def test_stop_strings(plain, stop):
    choice = plain.says("a b c d", stop=stop)
    assert choice["message"]["content"] == "a "
    assert choice["finish_reason"] == "stop"


def test_a_failed_generation_is_a_server_error(plain):
    builder = plain.accept(n=2)
    builder.generations[1].error = NtxError("Broken. Mend it.")
    for read in (builder.chunks, builder.whole_response):
        with pytest.raises(RequestError) as caught:
            read()
        assert caught.value.status == 500
        assert caught.value.body() == {
            "error": {
                "message": "Broken. Mend it.",
                "type": "server_error",
                "param": None,
                "code": None,
            }
        }


def test_any_model_name_is_answered_with_the_real_one(ask):
    assert ask(model="gpt-4o")["model"] == "plain"
