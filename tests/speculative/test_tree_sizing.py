"""These tests run the tree sizer on made-up costs."""

import random
from collections import Counter

import numpy as np
import pytest

from ntx_gds.speculative.tree_sizing import AcceptanceCalibration, TreeSizer

MAX_NODES = 256
DRAFT_S = 0.05
# A whole tree of the good draft yields 7.7 tokens.
GOOD_PATH_PROBS = [1.0] + [1.3 / (rank + 2) for rank in range(MAX_NODES - 1)]
USELESS_PATH_PROBS = [1.0] + [1e-5] * (MAX_NODES - 1)


@pytest.mark.parametrize("true_factor", [0.0, 0.4, 1.0])
def test_calibration_finds_the_factor(true_factor):
    rng = random.Random(0)
    calibration = AcceptanceCalibration()
    draft_probs = {0: 0.6, 1: 0.2}
    true_probs = [0.6 * true_factor, 0.2 * true_factor, 1 - 0.8 * true_factor]
    factors = []
    for _ in range(2000):
        (token,) = rng.choices(range(3), true_probs)
        calibration.update(draft_probs, token)
        factors.append(calibration.factor)
    assert np.mean(factors[200:]) == pytest.approx(true_factor, abs=0.05)


def simulated_speedup(pass_s, path_probs, steps=(), num_passes=400):
    """Returns the rate that the sizer reaches, as a multiple of the rate of plain passes."""
    sizer = TreeSizer(MAX_NODES, steps)
    sizer.pass_times.record(40, pass_s(40))  # This stands for the prefill.
    total_tokens = 0.0
    total_s = 0.0
    for _ in range(num_passes):
        is_drafting = sizer.drafting_pays and not sizer.needs_plain_timing(1)
        num_rows = sizer.nodes_to_verify(path_probs if is_drafting else [1.0], num_requests=1)
        num_tokens = sum(path_probs[:num_rows])
        seconds = pass_s(num_rows)
        sizer.pass_times.record(num_rows, seconds)
        if is_drafting:
            seconds += DRAFT_S
            sizer.record_cycle(1, num_rows, num_tokens, seconds)
        else:
            sizer.earn_retry_credit()
        total_tokens += num_tokens
        total_s += seconds
    return total_tokens / total_s * pass_s(1)


def best_speedup(pass_s):
    """Returns what the good draft reaches at its best size."""
    best_tok_s = max(
        sum(GOOD_PATH_PROBS[:rows]) / (pass_s(rows) + DRAFT_S) for rows in range(1, MAX_NODES + 1)
    )
    return best_tok_s * pass_s(1)


@pytest.mark.parametrize(
    "pass_s",
    [lambda rows: 0.4, lambda rows: max(0.4, rows / 150), lambda rows: 0.1 + rows / 100],
    ids=["link", "knee", "cpu"],
)
def test_sizing_comes_near_the_best_size_and_gives_up_on_a_useless_draft(pass_s):
    assert simulated_speedup(pass_s, GOOD_PATH_PROBS) > 0.95 * best_speedup(pass_s)
    assert simulated_speedup(pass_s, USELESS_PATH_PROBS) > 0.97


def speedup_with_graphs(acceptance, seed, num_passes=1500):
    """Simulates quick passes on a GPU, where the first two trees of each size prepare its graph."""
    plain_s = 0.003
    rng = random.Random(seed)
    sizer = TreeSizer(16)
    sizer.pass_times.record(1, plain_s)
    uses_by_size = Counter()
    total_tokens = 0
    total_s = 0.0
    for _ in range(num_passes):
        if not sizer.drafting_pays:
            sizer.earn_retry_credit()
            total_tokens += 1
            total_s += plain_s
            continue
        num_rows = rng.randint(2, 5)
        num_tokens = 1
        while num_tokens < num_rows and rng.random() < acceptance:
            num_tokens += 1
        uses_by_size[num_rows] += 1
        setup_s = 0.03 if uses_by_size[num_rows] <= 2 else 0
        seconds = plain_s * (1.1 + 0.15 * num_rows)
        sizer.record_cycle(1, num_rows, num_tokens, seconds, setup_s)
        total_tokens += num_tokens
        total_s += seconds + setup_s
    return total_tokens / total_s * plain_s


@pytest.mark.parametrize("seed", range(10))
def test_preparing_graphs_does_not_switch_off_a_good_draft(seed):
    assert speedup_with_graphs(0.8, seed) > 1.3
    assert speedup_with_graphs(0.0, seed) > 0.93
