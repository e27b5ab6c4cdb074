"""These tests compare whole chains of samplers with llama.cpp's, on seeded random cases."""

from dataclasses import asdict, replace

import numpy as np
import pytest

from ntx_gds.backend.cpu.core import top_logits_of
from ntx_gds.errors import NtxError
from ntx_gds.sampling.filters import log_softmax
from ntx_gds.sampling.sampler import Sampler, sample_indices
from ntx_gds.sampling.sampler_config import DEFAULT_SAMPLERS, SamplerConfig, sampler_names
from tests.support.llama_samplers import llama_cpp_scores
from tests.support.oracles import llama_cpp
from tests.support.vocabularies import load, write_bpe

BREAKER_LISTS = [(), ("\n", ":", '"', "*"), ("b:",), ("cab", "c", "bc"), ("x<", "abca", "ab")]


@pytest.fixture(scope="module")
def vocabulary_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("chain") / "vocabulary.gguf"
    return write_bpe(path, merges=("a b", "b c", "a :"), words=[f"w{n}" for n in range(700)])


@pytest.fixture(scope="module")
def tokenizer(vocabulary_path):
    return load(vocabulary_path)


def random_config(rng):
    def pick(*values):
        return values[rng.integers(len(values))]

    shuffled = tuple(rng.choice(DEFAULT_SAMPLERS, rng.integers(8)).tolist())
    return SamplerConfig(
        temperature=pick(0, 0.6, 1, 1.7),
        top_k=pick(0, 3, 40, 40),
        top_p=pick(1, 0.5, 0.95),
        min_p=pick(0, 0.02, 0.3),
        repeat_penalty=pick(1, 1, 1.4, 0.8),
        repeat_last_n=pick(-1, 0, 5, 64),
        top_n_sigma=pick(-1, -1, 0, 0.7, 2),
        typical_p=pick(1, 1, 0.3, 0.9),
        xtc_probability=pick(0, 0, 1),
        xtc_threshold=pick(0.02, 0.1, 0.6),
        dry_multiplier=pick(0, 0.8, 3),
        dry_base=pick(1, 1.1, 1.75),
        dry_allowed_length=pick(0, 1, 2, 2, 4),
        dry_penalty_last_n=pick(-1, -1, 0, 3, 30),
        dry_sequence_breakers=pick(*BREAKER_LISTS),
        min_keep=pick(0, 0, 1, 6),
        samplers=pick(DEFAULT_SAMPLERS, DEFAULT_SAMPLERS, shuffled),
        seed=int(rng.integers(2**31)),
    )


def repetitive_text(rng, tokenizer):
    """Returns tokens of a small alphabet, in which earlier stretches come again."""
    alphabet = [tokenizer.encode(text)[0] for text in ("a", "b", "c", "ab", "bc", "a:", ":", "x")]
    alphabet += tokenizer.encode("<")
    alphabet = rng.choice(alphabet, rng.integers(1, 9))
    token_ids = rng.choice(alphabet, rng.integers(1, 40)).tolist()
    for _ in range(rng.integers(4)):
        start = rng.integers(len(token_ids))
        token_ids += token_ids[start : start + rng.integers(1, 12)]
    return token_ids


def random_logits(rng, tokenizer, token_ids):
    """Returns logits in which the text's tokens are likely, so that penalties matter."""
    logits = rng.normal(0, 2.5, tokenizer.vocab_size)
    logits[token_ids] += 6
    return logits.astype(np.float32)


def whole_row(logits):
    return top_logits_of(logits, len(logits))


def assert_as_llama_cpp(vocabulary_path, tokenizer, make_config, compare):
    rng = np.random.default_rng(0)
    cases = []
    our_scores = []
    for _ in range(300):
        config = make_config(rng)
        token_ids = repetitive_text(rng, tokenizer)
        logits = random_logits(rng, tokenizer, token_ids)
        cases.append({"config": asdict(config), "token_ids": token_ids, "logits": logits.tolist()})

        sampler = Sampler(config, tokenizer)
        prompt = token_ids[: rng.integers(1, len(token_ids) + 1)]
        sampler.run_chain(whole_row(logits), prompt)  # The rest is seen as an answer is.
        tokens, scores = sampler.run_chain(whole_row(logits), token_ids)
        our_scores.append(dict(zip(tokens.tolist(), scores.tolist(), strict=True)))

    their_scores = llama_cpp_scores(llama_cpp("llama-server"), vocabulary_path, cases)
    for case, ours, theirs in zip(cases, our_scores, their_scores, strict=True):
        assert ours.keys() == theirs.keys(), case["config"]
        our_row = np.array(list(ours.values()))
        their_row = np.array([theirs[token] for token in ours])
        np.testing.assert_allclose(compare(our_row), compare(their_row), rtol=1e-4, atol=1e-5)


def test_a_chain_keeps_llama_cpp_s_tokens_with_its_probabilities(vocabulary_path, tokenizer):
    def softmax(scores):
        return np.exp(log_softmax(scores))

    assert_as_llama_cpp(vocabulary_path, tokenizer, random_config, softmax)


def test_dry_gives_llama_cpp_s_scores(vocabulary_path, tokenizer):
    def only_dry(rng):
        return replace(random_config(rng), samplers=("dry",), dry_multiplier=0.8)

    assert_as_llama_cpp(vocabulary_path, tokenizer, only_dry, np.asarray)


@pytest.mark.parametrize("seed", range(4))
def test_the_top_logits_give_the_sample_of_the_whole_chain_on_the_whole_row(tokenizer, seed):
    rng = np.random.default_rng(seed)
    num_short_rows = 0
    for _ in range(100):
        config = replace(random_config(rng), logit_bias=((97, -3.0),) * rng.integers(2))
        token_ids = repetitive_text(rng, tokenizer)
        sampler = Sampler(config, tokenizer)
        reference = Sampler(config, tokenizer)
        reference._usual = None  # It runs every chain step by step.
        # A pass asks once, and then samples along a path of draft tokens.
        num_logits = sampler.num_logits_needed(tokenizer.vocab_size, token_ids)
        num_short_rows += num_logits < tokenizer.vocab_size
        for _ in range(5):
            logits = random_logits(rng, tokenizer, token_ids)
            row = top_logits_of(logits, num_logits)
            index, *_ = sample_indices([(sampler, row, token_ids)] * 4)
            token, _ = reference.sample(whole_row(logits), token_ids)
            assert sampler.sample(row, token_ids)[0] == token, config
            assert index is None or row.token_ids[index] == token
            token_ids.append(token)
    assert num_short_rows > 20


@pytest.mark.parametrize(
    "penalty",
    [{"dry_multiplier": 50.0}, {"repeat_penalty": 9.0, "repeat_last_n": -1}],
    ids=["dry", "repeat"],
)
def test_the_top_logits_reach_past_hundreds_of_penalised_tokens(tokenizer, penalty):
    sampler = Sampler(SamplerConfig(temperature=0, **penalty), tokenizer)
    logits = np.linspace(5, 10, tokenizer.vocab_size, dtype=np.float32)
    token_ids = [1, 2]
    for expected in range(tokenizer.vocab_size - 1, tokenizer.vocab_size - 300, -1):
        num_logits = sampler.num_logits_needed(tokenizer.vocab_size, token_ids)
        token, _ = sampler.sample(top_logits_of(logits, num_logits), token_ids)
        assert token == expected
        token_ids += [token, 1, 2]


def test_a_draft_path_gets_the_penalties_of_a_text_that_has_it_and_leaves_no_trace(tokenizer):
    rng = np.random.default_rng(0)
    for _ in range(100):
        config = replace(random_config(rng), dry_multiplier=1.0)
        text = repetitive_text(rng, tokenizer)
        row = whole_row(random_logits(rng, tokenizer, text))
        sampler = Sampler(config, tokenizer)
        for length in range(1, len(text), 7):
            path = rng.choice(text, rng.integers(4)).tolist()
            scores = sampler.apply_penalties(row, text[:length], path)
            expected = Sampler(config, tokenizer).apply_penalties(row, text[:length] + path)
            assert np.array_equal(scores, expected)


@pytest.mark.filterwarnings("error")
def test_any_chain_with_extreme_settings_samples_a_token(tokenizer):
    extremes = {
        "temperature": [0, 5e-324, 1e308],
        "top_k": [0, 1, 10**30],
        "top_n_sigma": [-1, 5e-324, 1e308],
        "repeat_penalty": [1e-6, 1e6],
        "repeat_last_n": [1, 10**30],
        "frequency_penalty": [-2, 2],
        "dry_multiplier": [5e-324, 1e6],
        "dry_base": [1, 1 + 1e-15, 1e6],
        "dry_allowed_length": [0, 10**30],
        "dry_penalty_last_n": [1, 10**30],
        "min_keep": [0, 10**30],
        **{name: [0, 5e-324, 1] for name in ("top_p", "min_p", "typical_p", "xtc_threshold")},
    }
    rng = np.random.default_rng(0)
    for _ in range(300):
        settings = {name: values[rng.integers(len(values))] for name, values in extremes.items()}
        kinds = rng.choice(DEFAULT_SAMPLERS, rng.integers(1, 5))
        samplers = tuple(rng.choice(kinds, rng.choice([1, 3, 32])).tolist())
        sampler = Sampler(
            SamplerConfig(**settings, xtc_probability=1, samplers=samplers), tokenizer
        )
        token_ids = repetitive_text(rng, tokenizer)
        logits = random_logits(rng, tokenizer, token_ids)
        row = top_logits_of(logits, sampler.num_logits_needed(len(logits), token_ids))
        assert sampler.sample(row, token_ids)[0] in row.token_ids


def test_xtc_s_coin_has_its_probability_and_depends_only_on_seed_and_position():
    config = SamplerConfig(temperature=0, xtc_probability=0.3, seed=5)
    row = whole_row(np.log(np.array([0.6, 0.3, 0.05, 0.05], np.float32)))
    forwards = Sampler(config)
    tokens = [forwards.sample(row, [0] * length)[0] for length in range(1500)]
    assert np.bincount(tokens) / len(tokens) == pytest.approx([0.7, 0.3], abs=0.04)
    for length in range(0, 1500, 50):
        assert Sampler(config).sample(row, [0] * length)[0] == tokens[length]


def test_a_ban_holds_at_any_temperature_and_banning_every_token_is_an_error():
    row = whole_row(np.array([9, 0], np.float32))
    config = SamplerConfig(temperature=1e30, top_p=1, min_p=0, logit_bias=((0, -np.inf),))
    assert {Sampler(config).sample(row, [1] * length)[0] for length in range(30)} == {1}
    config = replace(config, logit_bias=((0, -np.inf), (1, -np.inf)))
    with pytest.raises(NtxError, match="bans every token"):
        Sampler(config).sample(row, [1])


@pytest.mark.parametrize(
    ("spelled", "names"),
    [
        ("edskypmxt", DEFAULT_SAMPLERS),
        ("kia", ("top_k", "infill", "adaptive_p")),
        ("top_k; Min-P;temp", ("top_k", "min_p", "temperature")),
        ("temperature", ("temperature",)),
        (["nucleus", "typical_p", "topk", "tfs_z"], ("top_p", "typ_p", "top_k", "tfs_z")),
        ([], ()),
    ],
)
def test_samplers_have_llama_cpp_s_spellings(spelled, names):
    assert sampler_names(spelled) == names
