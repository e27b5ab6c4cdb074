"""Requests answered by a real scheduler."""

import math

import pytest

from ntx_gds.errors import NtxError
from ntx_gds.planner.workload import InteractiveWorkload
from ntx_gds.protocol.errors import RequestError
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler import SamplerConfig
from tests.support.chat_models import finish

ENDLESS = {str(token): -100 for token in (297, 299)}


@pytest.fixture
def engine(plain):
    with plain.runtime.engine(InteractiveWorkload(4)) as engine:
        yield engine


@pytest.fixture
def ask(plain, engine):
    def ask(**body):
        exchange = plain.accept(**{"max_tokens": 8, "seed": 1, "logit_bias": ENDLESS} | body)
        for generation in exchange.generations:
            engine.add(generation)
        return finish(exchange, engine.step)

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
    assert texts(ask(prompt="once", max_tokens=24, logit_bias=None, **settings)) == [direct.read()]


def test_token_limits(plain, ask):
    response = ask(max_tokens=None, max_completion_tokens=5)
    assert (response["usage"]["completion_tokens"], response["choices"][0]["finish_reason"]) == (
        5,
        "length",
    )
    for body in ({"max_tokens": None}, {"prompt": "a"}, {"max_tokens": 10**30}):
        (generation,) = plain.accept(**body).generations
        assert generation.remaining_tokens == 2048 - generation.prompt_tokens


def test_each_choice_has_its_own_seed(ask):
    three = texts(ask(n=3))
    assert three == texts(ask(n=3)) and three[:1] == texts(ask())
    assert len({*three, *texts(ask(n=3, seed=2)), *texts(ask(seed=-1))}) == 7


def test_usage_counts_a_prompt_once_and_reports_what_was_cached(plain, ask):
    prompt = list(range(40))
    first, again = ask(prompt=prompt, n=3)["usage"], ask(prompt=[*prompt, 7, 7])["usage"]
    assert (first["prompt_tokens"], first["completion_tokens"], first["total_tokens"]) == (
        40,
        24,
        64,
    )
    assert [each["prompt_tokens_details"]["cached_tokens"] for each in (first, again)] == [0, 40]


@pytest.mark.parametrize("body", [{}, {"prompt": "a"}])
def test_usage_ends_a_stream_that_asks_for_it(ask, body):
    response = ask(stream=True, stream_options={"include_usage": True}, n=2, **body)
    *others, last = response["chunks"]
    assert (last["choices"], last["usage"]) == ([], response["usage"])
    assert all(chunk["usage"] is None for chunk in others)
    assert all(
        chunk["choices"] and "usage" not in chunk for chunk in ask(stream=True, **body)["chunks"]
    )


def test_the_forms_of_a_prompt(plain, ask):
    ids, alone = plain.tokenizer.encode("one"), texts(ask(prompt="one", n=2))
    assert texts(ask(prompt=ids, n=2)) == alone
    assert (
        texts(ask(prompt=["two", "one"], n=2))[2:]
        == texts(ask(prompt=[[5], ids], n=2))[2:]
        == alone
    )
    assert (
        texts(ask(prompt=ids, echo=True))
        == texts(ask(prompt="one", echo=True))
        == ["one" + alone[0]]
    )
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
        assert (
            len(values) == 20
            and values == sorted(values, reverse=True)
            and sum(map(math.exp, values)) < 1
        )
        assert list(top)[:2] == [other["token"] for other in entry["top_logprobs"][:2]]


def test_logprobs_of_a_character_in_four_tokens(plain):
    entries = plain.says("A🙂B", logprobs=True)["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "A🙂B"
    assert all(entry["top_logprobs"] == [] for entry in entries)
    assert plain.says("A🙂B", prompt="xyz", logprobs=0)["logprobs"]["text_offset"] == [
        3,
        4,
        4,
        4,
        4,
        5,
    ]


@pytest.mark.parametrize("stop", ["b c", ["", "zz", "b c"]])
def test_stop_strings(plain, stop):
    choice = plain.says("a b c d", stop=stop)
    assert (choice["message"]["content"], choice["finish_reason"]) == ("a ", "stop")


def test_a_failed_generation_is_a_server_error(plain):
    exchange = plain.accept(n=2)
    exchange.generations[1].error = NtxError("Broken. Mend it.")
    for read in (exchange.chunks, exchange.response):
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
