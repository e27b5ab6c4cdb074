from dataclasses import replace

import numpy as np
import pytest

from ntx_gds.backend.cpu.core import candidates_of
from ntx_gds.errors import NtxError
from ntx_gds.sampling.sampler import Sampler, SamplerConfig, find_together


def sample(settings, logits, history):
    sampler = Sampler(settings)
    return sampler.choose(candidates_of(logits, sampler.wanted(len(logits))), history)


def reference(logits, history, s):
    """The distribution that transformers' processors give, in llama.cpp's order."""
    torch, t = pytest.importorskip("torch"), pytest.importorskip("transformers")
    steps = [
        t.RepetitionPenaltyLogitsProcessor(s.repeat_penalty),
        t.TopKLogitsWarper(s.top_k or len(logits)),
        t.TopPLogitsWarper(s.top_p),
        t.MinPLogitsWarper(s.min_p),
        t.TemperatureLogitsWarper(s.temperature),
    ]
    scores = torch.tensor(logits[None])
    for step in steps:
        scores = step(torch.tensor([history]), scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "settings",
    [
        SamplerConfig(1.0, 0, 1.0, 0.0),
        SamplerConfig(0.7, 5, 1.0, 0.0, 3.0),
        SamplerConfig(1.5, 0, 0.7, 0.0),
        SamplerConfig(1.0, 10, 0.95, 0.2, 0.3),
    ],
)
def test_draws_follow_transformers(settings):
    logits = np.random.default_rng(0).normal(0, 2, 60).astype(np.float32)
    history = np.argsort(-logits)[[0, 1, 14, 40]].tolist()
    expected = reference(logits, history, settings)
    # The noise changes with the seed, and with the length of the text.
    draws = [
        sample(replace(settings, seed=n % 40), logits, history + history[:1] * (n // 40 % 50))[0]
        for n in range(2000)
    ]
    draws += [sample(replace(settings, seed=n), logits, history)[0] for n in range(40, 2040)]
    found = np.bincount(draws, minlength=60) / 4000
    assert np.abs(found - expected).max() < 0.025
    assert not found[expected == 0].any()


def test_greedy_takes_the_first_of_equals_and_reports_the_raw_probability():
    logits = np.log(np.array([0.1, 0.4, 0.4, 0.1], np.float32))
    assert sample(SamplerConfig(0), logits, []) == (1, pytest.approx(np.log(0.4)))
    assert sample(SamplerConfig(0, repeat_penalty=1.5), logits, [1]) == (
        2,
        pytest.approx(np.log(0.4)),
    )


def test_logits_that_are_not_finite_are_refused():
    with pytest.raises(NtxError, match="not finite"):
        sample(SamplerConfig(), np.array([0, np.nan], np.float32), [])


@pytest.mark.parametrize(
    ("presence", "frequency", "bias"), [(1.5, 0, -3), (0, 0.7, -100), (-0.5, 0.4, 0), (0, 0, 6)]
)
def test_bias_and_penalties_follow_openai_s_formula_from_a_shortlist(presence, frequency, bias):
    logits, history = np.random.default_rng(0).normal(0, 2, 5000).astype(np.float32), [0]
    biased = [int(logits.argmax()), 17, 4000]
    settings = SamplerConfig(0, presence_penalty=presence, frequency_penalty=frequency)
    sampler = Sampler(replace(settings, logit_bias=tuple((token, bias) for token in biased)))
    for _ in range(150):
        counts = np.bincount(np.array(history[1:], int), minlength=len(logits))
        scores = (
            logits
            - frequency * counts
            - presence * (counts > 0)
            + bias * np.isin(range(len(logits)), biased)
        )
        history.append(
            sampler.choose(candidates_of(logits, sampler.wanted(len(logits))), history)[0]
        )
        assert history[-1] == scores.argmax()


@pytest.mark.parametrize("seed", range(8))
def test_drawing_together_changes_no_draw(seed):
    rng = np.random.default_rng(seed)
    kinds = [
        SamplerConfig(),
        SamplerConfig(0),
        SamplerConfig(1.3, 0, 1.0, 0.0),
        SamplerConfig(0.5, 7, 0.6, 0.0),
        SamplerConfig(2, 3, 0.0, 1.0),
    ]
    draws = []
    for number in range(80):
        extras = {"repeat_penalty": 1.4, "logit_bias": ((3, -2.0),)} if number % 3 == 0 else {}
        sampler = Sampler(
            replace(kinds[number % len(kinds)], seed=int(rng.integers(2**62)), **extras)
        )
        logits = (
            rng.normal(0, rng.choice([0.3, 4]), rng.integers(1, 200)).round(1).astype(np.float32)
        )  # with ties
        history = rng.integers(200, size=rng.integers(1, 90)).tolist()
        draws.append((sampler, candidates_of(logits, sampler.wanted(len(logits))), history))
    damaged = Sampler(SamplerConfig()), candidates_of(np.array([0, np.nan], np.float32), 2), []
    *places, unfound = find_together([*draws, damaged])
    assert unfound is None
    for (sampler, candidates, history), at in zip(draws, places, strict=True):
        assert candidates.tokens[at] == sampler.choose(candidates, history)[0]
