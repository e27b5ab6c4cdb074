"""Tests `echo` with `logprobs` on /v1/completions, with transformers as the oracle."""

import json

import numpy as np
import pytest
import torch

from ntx_gds.hub.convert.convert import convert
from ntx_gds.planner.workload import InteractiveWorkload
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.formatting.token_text import text_offsets
from ntx_gds.report import Reporter
from tests.support.chat_models import Model, finish
from tests.support.hf_models import save_model, save_sentencepiece
from tests.support.program import ntx

TOLERANCE = 0.02
# lm-eval's `local-completions` sends these fields with each batch of prompts.
HARNESS_FIELDS = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}


class Scorer:
    """Holds a tiny model twice: in transformers, and behind /v1/completions."""

    def __init__(self, folder):
        self.oracle = save_model(folder / "source")
        self.path = folder / "model.gguf"
        convert(folder / "source", self.path, "F32", Reporter())
        self.model = Model(self.path, context=256)
        self.tokenizer = self.model.tokenizer

    def ask(self, **body):
        builder = self.model.accept(**body)
        with self.model.runtime.engine(InteractiveWorkload(4)) as engine:
            for generation in builder.generations:
                engine.add(generation)
            return finish(builder, engine.step)

    def expected(self, token_ids):
        """Returns the log-probabilities of the vocabulary after each token."""
        return self.oracle(torch.tensor([token_ids])).logits[0].log_softmax(-1).numpy()

    def expected_scores(self, token_ids):
        return self.expected(token_ids)[np.arange(len(token_ids) - 1), token_ids[1:]].tolist()


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return Scorer(tmp_path_factory.mktemp("scorer"))


def read_as_a_harness(choice, context_length):
    """Returns a continuation's log-likelihood, and whether greedy decoding would write it.

    The harness takes the last entry to be the one token that it had the model sample.
    """
    scores = choice["logprobs"]["token_logprobs"][context_length:-1]
    alternatives = choice["logprobs"]["top_logprobs"][context_length:-1]
    pairs = zip(scores, alternatives, strict=True)
    return sum(scores), all(score == max(top.values()) for score, top in pairs)


@pytest.mark.parametrize("ends_its_turn", [False, True])
def test_a_harness_reads_the_likelihoods_of_transformers(scorer, ends_its_turn):
    context = scorer.tokenizer.encode("The quick brown fox didn't jump over 1234567 lazy dogs")
    greedy = list(context)
    for _ in range(3):
        greedy.append(int(scorer.expected(greedy)[-1].argmax()))
    prompts = [[*context, 5], greedy, [*context, 7, 8]]
    bias = {str(scorer.tokenizer.vocabulary.roles["eos"]): 100 if ends_its_turn else -100}

    response = scorer.ask(prompt=prompts, logit_bias=bias, **HARNESS_FIELDS)
    for prompt, choice in zip(prompts, response["choices"], strict=True):
        likelihood, is_greedy = read_as_a_harness(choice, len(context))
        expected = sum(scorer.expected_scores(prompt)[len(context) - 1 :])
        assert likelihood == pytest.approx(expected, abs=TOLERANCE)
        assert is_greedy == (prompt is greedy)
        assert choice["finish_reason"] == ("stop" if ends_its_turn else "length")


def test_a_text_is_scored_with_no_answer(scorer):
    text = "<|im_start|>Naïve 日本 cafés"
    token_ids = scorer.tokenizer.encode(text)
    response = scorer.ask(prompt=text, echo=True, logprobs=0, max_tokens=0, n=2)
    assert response["usage"]["completion_tokens"] == 0
    for choice in response["choices"]:
        assert (choice["text"], choice["finish_reason"]) == (text, "length")
        logprobs = choice["logprobs"]
        assert logprobs["tokens"][0] == "<|im_start|>"
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        expected = scorer.expected_scores(token_ids)
        assert logprobs["token_logprobs"][1:] == pytest.approx(expected, abs=TOLERANCE)
        assert all(len(top) == 1 for top in logprobs["top_logprobs"][1:])
        for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
            is_part_of_a_character = "\\x" in token
            assert (
                not text[offset].isascii()
                if is_part_of_a_character
                else text.startswith(token, offset)
            )


def test_the_answer_follows_the_prompt_in_every_column(scorer):
    bias = {str(scorer.tokenizer.encode("Z")[0]): 100}
    body = {"prompt": "The fox", "logprobs": 3, "max_tokens": 2, "logit_bias": bias}
    (alone,) = scorer.ask(**body)["choices"]
    (echoed,) = scorer.ask(echo=True, **body)["choices"]
    assert echoed["text"] == "The foxZZ" == "".join(echoed["logprobs"]["tokens"])
    assert {key: column[-2:] for key, column in echoed["logprobs"].items()} == alone["logprobs"]


def test_n_probs_adds_the_entries_of_llama_server(scorer):
    (choice,) = scorer.ask(prompt="The fox", n_probs=2, max_tokens=1, temperature=0)["choices"]
    (entry,) = choice["logprobs"]["content"]
    expected = scorer.expected(scorer.tokenizer.encode("The fox"))[-1]
    assert [other["id"] for other in entry["top_logprobs"]] == np.argsort(-expected)[:2].tolist()
    assert entry["logprob"] == pytest.approx(expected.max(), abs=TOLERANCE)
    assert choice["logprobs"]["token_logprobs"] == [entry["logprob"]]


def test_n_probs_asks_a_chat_for_logprobs(plain):
    entries = plain.says("Hi", n_probs=2)["logprobs"]["content"]
    assert [len(entry["top_logprobs"]) for entry in entries] == [2, 2]


def test_offsets_pass_over_what_the_tokenizer_adds(tmp_path):
    save_model(tmp_path / "source")
    save_sentencepiece(tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "model.gguf", "F32", Reporter())
    tokenizer = Model(tmp_path / "model.gguf").tokenizer
    text = "the the fox</s>the"
    token_ids = tokenizer.encode(text, add_bos=True)
    offsets = text_offsets(text, token_ids, tokenizer)
    spans = [text[start:end] for start, end in zip(offsets, [*offsets[1:], None], strict=True)]
    assert spans == ["", "the", " the", " fox", "</s>", "the"]


def test_offsets_recover_after_text_that_was_normalized(scorer):
    text = "cafe\u0301s serve the fox"
    token_ids = scorer.tokenizer.encode("cafés serve the fox")
    offsets = text_offsets(text, token_ids, scorer.tokenizer)
    assert offsets == sorted(offsets)
    assert text[offsets[-1] :].encode() == scorer.tokenizer.piece(token_ids[-1])


def test_too_many_scores_are_refused(plain):
    with pytest.raises(RequestError, match="Send fewer prompts"):
        plain.accept(prompt=[[1] * 2000] * 30, echo=True, logprobs=20)


@pytest.mark.slow
def test_a_batch_job_scores_its_lines(scorer, tmp_path):
    prompts = [scorer.tokenizer.encode(f"The quick brown fox jumps {end}") for end in ("up", "on")]
    lines = [
        {
            "custom_id": str(index),
            "url": "/v1/completions",
            "body": {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0},
        }
        for index, prompt in enumerate(prompts)
    ]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    ntx("batch", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "-m", scorer.path)
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert len(rows) == len(prompts)
    for row in rows:
        (choice,) = row["response"]["body"]["choices"]
        expected = scorer.expected_scores(prompts[int(row["custom_id"])])
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=TOLERANCE)
