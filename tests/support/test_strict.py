"""The strict comparisons accept near ties, and reject every planted fault."""

import numpy as np
import pytest

from ntx_gds.backend.ops.moe import RouterConfig, Scoring
from tests.support.backends import load, random_tokens, run
from tests.support.strict import (
    assert_greedy,
    assert_rows_close,
    could_select,
    follow_routing,
    record_routing,
)
from tests.support.tiny import write_tiny

SIZES = {"layers": 2, "n_embd": 64, "heads": 2, "kv_heads": 1, "n_ff": 32}
PASSES = random_tokens(40), [1], [2], [3]
TOLERANCE = 2e-3
PROMPT = [1, 2, 3]


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    with load(
        write_tiny(tmp_path_factory.mktemp("strict") / "m.gguf", experts=4, **SIZES)
    ) as runner:
        yield runner


def recorded_run(runner):
    with record_routing(runner) as routing:
        logits = run(runner, *PASSES)
    return logits, routing


def assert_follows(runner, logits, routing):
    with follow_routing(runner, routing, TOLERANCE):
        expected = run(runner, *PASSES)
    assert_rows_close(logits, expected, TOLERANCE)


@pytest.mark.parametrize("factor", [1.1, np.nan])
def test_an_error_at_one_position_is_rejected(runner, factor):
    logits, routing = recorded_run(runner)
    assert_follows(runner, logits, routing)
    logits[17] *= factor
    with pytest.raises(AssertionError, match=r"Positions \[17\]"):
        assert_follows(runner, logits, routing)


def test_decode_without_experts_is_rejected(runner, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(runner.ops, "combine", lambda *arguments: None)
        logits, routing = recorded_run(runner)
    with pytest.raises(AssertionError, match=r"position 4[012]|Positions \[40, 41, 42\]"):
        assert_follows(runner, logits, routing)


def test_other_experts_without_a_tie_are_rejected(runner):
    logits, routing = recorded_run(runner)
    routing[1][5] = sorted({0, 1, 2, 3} - set(routing[1][5]))
    with pytest.raises(AssertionError, match=r"layer 1, position 5: .* no near tie"):
        assert_follows(runner, logits, routing)


def test_a_tie_that_falls_the_other_way_is_followed(tmp_path):
    """Experts 0 and 1 have nearly equal router logits, in opposite orders in the two files."""
    router = np.random.default_rng(0).normal(0, 0.2, (4, 64))
    paths = []
    for factor in (1 + 1e-4, 1 - 1e-4):
        router[1] = factor * router[0]
        extra = {"blk.0.ffn_gate_inp.weight": router}
        paths.append(write_tiny(tmp_path / f"{factor}.gguf", experts=4, extra=extra, **SIZES))
    with load(paths[0]) as leader, load(paths[1]) as follower:
        logits, routing = recorded_run(leader)
        with pytest.raises(AssertionError, match="Positions"):
            assert_rows_close(logits, run(follower, *PASSES), TOLERANCE)
        assert_follows(follower, logits, routing)


@pytest.mark.parametrize(
    ("experts", "possible"),
    [
        ([0, 1], True),
        ([2, 3], True),
        ([0, 2], False),
        ([4, 5], False),
        ([0, 0], False),
        ([0], False),
    ],
)
def test_a_tie_between_groups_allows_only_those_groups(experts, possible):
    logits = np.array([1.0, 0.5, 0.5, 1.001, 2.0, -3.0])
    rule = RouterConfig(2, scoring=Scoring.SIGMOID, n_group=3, topk_group=1)
    assert could_select(experts, logits, None, rule, slack=0.01) == possible


def decode(runner, ranks):
    """Returns an answer's tokens and log-probabilities, given each token's rank (0 is best)."""
    tokens = []
    logprobs = []
    for rank in ranks:
        logits = run(runner, PROMPT + tokens)[-1]
        tokens.append(int(np.argsort(-logits)[rank]))
        logprobs.append(logits[tokens[-1]] - np.logaddexp.reduce(logits))
    return tokens, logprobs


def test_an_answer_is_checked_past_a_near_tie(runner):
    second, best = np.sort(run(runner, PROMPT)[-1])[-2:]
    margin = best - second + 1e-3  # so that the first token is a near tie
    assert_greedy(runner, PROMPT, *decode(runner, [1, 0, 0, 0]), margin=margin)
    with pytest.raises(AssertionError, match="Position 2: token"):
        assert_greedy(runner, PROMPT, *decode(runner, [1, 0, 200, 0]), margin=margin)


def test_a_wrong_log_probability_or_an_early_stop_is_rejected(runner):
    tokens, logprobs = decode(runner, [0, 0, 0])
    assert_greedy(runner, PROMPT, tokens[:2], logprobs[:2], stopped_by={tokens[2]})
    unlikely = decode(runner, [0, 0, 200])[0][-1]
    with pytest.raises(AssertionError, match="too early"):
        assert_greedy(runner, PROMPT, tokens[:2], logprobs[:2], stopped_by={unlikely})
    logprobs[2] -= 0.1
    with pytest.raises(AssertionError, match="Position 2: the log-probability"):
        assert_greedy(runner, PROMPT, tokens, logprobs)
