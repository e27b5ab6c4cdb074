"""The tokens in `tokenizer.ggml.suppress_tokens` are never sampled, on any path."""

from dataclasses import replace

import numpy as np
import pytest

from ntx_gds.backend.cpu.core import top_logits_of
from ntx_gds.errors import NtxError
from ntx_gds.sampling.request import GenerationRequest, sample_batch
from ntx_gds.sampling.sampler_config import SamplerConfig
from tests.speculative.test_exact import GREEDY, SEEDED, Prompt, generate
from tests.support.backends import GPU, random_tokens
from tests.support.tiny import VOCAB, write_tiny
from tests.support.vocabularies import load, write_bpe

KEY = "tokenizer.ggml.suppress_tokens"
UNFILTERED = SamplerConfig(temperature=5.0, top_k=0, top_p=1.0, min_p=0.0)
_SMALL = {"layers": 2, "n_embd": 64, "heads": 2, "kv_heads": 1, "n_ff": 64}


class Only:
    """Is a constraint that always allows the same tokens."""

    allows_free_text = True

    def __init__(self, tokens):
        self._allowed = np.isin(np.arange(256), tokens)

    def allowed(self):
        return self._allowed

    def push(self, token):
        pass


def sample_rows(tokenizer, config, logits, count, **options):
    """Samples a token for each of `count` seeds, from no more logits than a request asks for."""
    requests = [
        GenerationRequest([1], tokenizer, replace(config, seed=seed), 16, **options)
        for seed in range(count)
    ]
    rows = [top_logits_of(logits, request.num_logits_needed(len(logits))) for request in requests]
    return sample_batch(requests, rows), requests


@pytest.fixture
def logits():
    """Gives logits in which a lower id is likelier."""
    return np.linspace(5, -5, 256, dtype=np.float32)


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize(
    "config",
    [
        GREEDY,
        SamplerConfig(),
        UNFILTERED,
        SamplerConfig(temperature=0, logit_bias=((3, 100.0),)),
        SamplerConfig(top_k=3, repeat_penalty=0.1),
    ],
)
def test_sampling_is_as_if_their_logits_were_minus_infinity(tmp_path, logits, config, count):
    tokenizer = load(write_bpe(tmp_path / "with.gguf", suppress_tokens=[*range(60), -1, 9999]))
    plain = load(write_bpe(tmp_path / "without.gguf"))
    masked = logits.copy()
    masked[:60] = -1e30
    tokens, _ = sample_rows(tokenizer, config, logits, count)
    assert tokens == sample_rows(plain, config, masked, count)[0]
    assert min(tokens) >= 60


def test_log_probabilities_stay_the_models_own(tmp_path, logits):
    tokenizer = load(write_bpe(tmp_path / "vocab.gguf", suppress_tokens=[0]))
    _, (request,) = sample_rows(tokenizer, GREEDY, logits, 1)
    assert request.logprobs == pytest.approx([logits[1] - np.logaddexp.reduce(logits)], abs=1e-4)


def test_a_grammar_cannot_force_one(tmp_path, logits):
    tokenizer = load(write_bpe(tmp_path / "vocab.gguf", suppress_tokens=[0, 1]))
    assert sample_rows(tokenizer, GREEDY, logits, 1, constraint=Only([0, 1, 99]))[0] == [99]
    _, (request,) = sample_rows(tokenizer, GREEDY, logits, 1, constraint=Only([0, 1]))
    assert request.output_ids == []
    assert "No token" in str(request.error)


@pytest.mark.parametrize("listed", [[0.5], ["a"], "a", list(range(300))])
def test_a_senseless_list_is_refused(tmp_path, listed):
    with pytest.raises(NtxError, match=KEY):
        load(write_bpe(tmp_path / "vocab.gguf", suppress_tokens=listed))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("backend", ["cpu", GPU])
@pytest.mark.parametrize("kept_every", [2, 97])
def test_no_drafter_brings_one_in(tmp_path, backend, kept_every):
    suppressed = [token for token in range(VOCAB) if token % kept_every]
    path = write_tiny(tmp_path / "target.gguf", metadata={KEY: suppressed}, **_SMALL)
    draft = write_tiny(tmp_path / "draft.gguf", **_SMALL)
    prompts = [Prompt(random_tokens(6) * 2, config, 12) for config in (GREEDY, SEEDED)]

    for drafter in ("none", "lookup", draft):
        nodes = None if drafter == "none" else 8
        for request in generate(path, prompts, drafter, nodes, backend).requests:
            assert request.output_ids
            assert set(request.output_ids).isdisjoint(suppressed)
