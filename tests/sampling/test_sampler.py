"""These tests compare the sampler with transformers, with OpenAI's formulas and with itself."""

from dataclasses import replace

import numpy as np
import pytest

from ntx_gds.backend.cpu.core import top_logits_of
from ntx_gds.errors import NtxError
from ntx_gds.sampling.sampler import Sampler, sample_indices
from ntx_gds.sampling.sampler_config import SamplerConfig


def top_logits_for(sampler, logits, token_ids):
    """Keeps only as many of the logits as the sampler asks for."""
    return top_logits_of(logits, sampler.num_logits_needed(len(logits), token_ids))


def sample(config, logits, token_ids):
    sampler = Sampler(config)
    return sampler.sample(top_logits_for(sampler, logits, token_ids), token_ids)


def reference_probs(config, logits, token_ids):
    """Returns the distribution that the processors of transformers give, in llama.cpp's order."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(config.repeat_penalty),
        transformers.TopKLogitsWarper(config.top_k or len(logits)),
        transformers.TopPLogitsWarper(config.top_p),
        transformers.MinPLogitsWarper(config.min_p),
        transformers.TemperatureLogitsWarper(config.temperature),
    ]
    scores = torch.tensor(logits[None])
    for processor in processors:
        scores = processor(torch.tensor([token_ids]), scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "config",
    [
        SamplerConfig(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0),
        SamplerConfig(temperature=0.7, top_k=5, top_p=1.0, min_p=0.0, repeat_penalty=3.0),
        SamplerConfig(temperature=1.5, top_k=0, top_p=0.7, min_p=0.0),
        SamplerConfig(temperature=1.0, top_k=10, top_p=0.95, min_p=0.2, repeat_penalty=0.3),
    ],
)
def test_samples_follow_the_distribution_of_transformers(config):
    logits = np.random.default_rng(0).normal(0, 2, 60).astype(np.float32)
    token_ids = np.argsort(-logits)[[0, 1, 14, 40]].tolist()
    expected = reference_probs(config, logits, token_ids)

    # The noise changes with the length of the text, and with the seed.
    tokens = []
    for seed in range(40):
        for num_repeats in range(50):
            longer_text = token_ids + token_ids[:1] * num_repeats
            token, _ = sample(replace(config, seed=seed), logits, longer_text)
            tokens.append(token)
    for seed in range(40, 2040):
        token, _ = sample(replace(config, seed=seed), logits, token_ids)
        tokens.append(token)

    frequencies = np.bincount(tokens, minlength=len(logits)) / len(tokens)
    assert np.abs(frequencies - expected).max() < 0.025
    assert not frequencies[expected == 0].any()


def test_greedy_takes_the_first_of_equals_and_reports_the_raw_probability():
    logits = np.log(np.array([0.1, 0.4, 0.4, 0.1], np.float32))
    logprob = pytest.approx(np.log(0.4))
    assert sample(SamplerConfig(temperature=0), logits, []) == (1, logprob)
    assert sample(SamplerConfig(temperature=0, repeat_penalty=1.5), logits, [1]) == (2, logprob)


def test_logits_that_are_not_finite_are_refused():
    with pytest.raises(NtxError, match="not finite"):
        sample(SamplerConfig(), np.array([0, np.nan], np.float32), [])


@pytest.mark.parametrize(
    ("presence", "frequency", "bias"), [(1.5, 0, -3), (0, 0.7, -100), (-0.5, 0.4, 0), (0, 0, 6)]
)
def test_bias_and_penalties_follow_openai_s_formula_from_the_top_logits(presence, frequency, bias):
    logits = np.random.default_rng(0).normal(0, 2, 5000).astype(np.float32)
    biased_tokens = [int(logits.argmax()), 17, 4000]
    biases = np.zeros(len(logits))
    biases[biased_tokens] = bias
    config = SamplerConfig(
        temperature=0,
        presence_penalty=presence,
        frequency_penalty=frequency,
        logit_bias=tuple((token, bias) for token in biased_tokens),
    )
    sampler = Sampler(config)

    token_ids = [0]  # The penalties do not count the prompt.
    counts = np.zeros(len(logits), int)
    for _ in range(150):
        scores = logits - frequency * counts - np.where(counts > 0, presence, 0) + biases
        token, _ = sampler.sample(top_logits_for(sampler, logits, token_ids), token_ids)
        assert token == scores.argmax()
        token_ids.append(token)
        counts[token] += 1


@pytest.mark.parametrize("seed", range(8))
def test_sampling_as_a_batch_changes_no_token(seed):
    rng = np.random.default_rng(seed)
    configs = [
        SamplerConfig(),
        SamplerConfig(temperature=0),
        SamplerConfig(temperature=1.3, top_k=500, top_p=1.0, min_p=0.0),
        SamplerConfig(temperature=0.5, top_k=7, top_p=0.6, min_p=0.0),
        SamplerConfig(temperature=2, top_k=3, top_p=0.0, min_p=1.0),
    ]
    inputs = []
    for row in range(80):
        config = replace(configs[row % len(configs)], seed=int(rng.integers(2**62)))
        if row % 3 == 0:
            config = replace(config, repeat_penalty=1.4, logit_bias=((3, -2.0),))
        sampler = Sampler(config)
        logits = rng.normal(0, rng.choice([0.3, 4]), rng.integers(1, 200))
        logits_with_ties = logits.round(1).astype(np.float32)
        token_ids = rng.integers(200, size=rng.integers(1, 90)).tolist()
        inputs.append((sampler, top_logits_for(sampler, logits_with_ties, token_ids), token_ids))
    damaged_logits = top_logits_of(np.array([0, np.nan], np.float32), 2)
    damaged_input = (Sampler(SamplerConfig()), damaged_logits, [])

    *indices, damaged_index = sample_indices([*inputs, damaged_input])

    assert damaged_index is None
    for (sampler, top_logits, token_ids), index in zip(inputs, indices, strict=True):
        token, _ = sampler.sample(top_logits, token_ids)
        assert index is not None
        assert top_logits.token_ids[index] == token
