"""These tests run n-gram lookup on made-up texts, and the tree sizer on made-up costs."""

import random
from itertools import islice, pairwise

import numpy as np
import pytest

from ntx_gds.speculative.ngram import add_ngram_drafts
from ntx_gds.speculative.tree import Node
from ntx_gds.speculative.tree_sizing import AcceptanceCalibration, TreeSizer

MAX_NODES = 256
DRAFT_S = 0.05
# A whole tree of the good draft yields 7.7 tokens.
GOOD_PATH_PROBS = [1.0] + [1.3 / (rank + 2) for rank in range(MAX_NODES - 1)]
USELESS_PATH_PROBS = [1.0] + [1e-5] * (MAX_NODES - 1)


def ngram_tree(token_ids, max_depth):
    root = Node(token_ids[-1])
    add_ngram_drafts(root, token_ids, max_depth, calibration=1.0)
    return root


@pytest.mark.parametrize("seed", range(20))
def test_ngram_drafts_form_a_tree_of_earlier_text(seed):
    rng = random.Random(seed)
    token_ids = [rng.randrange(3) for _ in range(rng.randrange(1, 60))]
    max_depth = rng.randrange(1, 9)
    root = ngram_tree(token_ids, max_depth)

    nodes = list(root.best_first())
    path_probs = [node.path_prob for node in nodes]
    assert path_probs == sorted(path_probs, reverse=True)
    for index, node in enumerate(nodes[1:], start=1):
        assert node.parent in nodes[:index]
        assert node.depth <= max_depth
    followers = {following for token, following in pairwise(token_ids) if token == root.token}
    assert set(root.children) <= followers
    assert bool(root.children) == (root.token in token_ids[:-1])


def test_the_longest_match_leads():
    root = ngram_tree([1, 2, 3, 4, 5, 9, 3, 6, 1, 2, 3], max_depth=2)
    paths = [node.path() for node in root.best_first()]
    assert paths[1:3] == [[4], [4, 5]]


def test_a_loop_goes_round():
    root = ngram_tree([1, 2, 1, 2, 1, 2], max_depth=5)
    best_nodes = list(islice(root.best_first(), 6))
    assert best_nodes[-1].path() == [1, 2, 1, 2, 1]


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


def simulated_speedup(pass_s, path_probs, num_passes=400):
    """Returns the rate that the sizer reaches, as a multiple of the rate of plain passes."""
    sizer = TreeSizer(MAX_NODES)
    sizer.pass_times.record(40, pass_s(40))  # This stands for the prefill.
    total_tokens = 0.0
    total_s = 0.0
    for _ in range(num_passes):
        is_drafting = sizer.drafting_pays
        num_rows = sizer.nodes_to_verify(path_probs if is_drafting else [1.0], num_requests=1)
        num_tokens = sum(path_probs[:num_rows])
        seconds = pass_s(num_rows)
        sizer.pass_times.record(num_rows, seconds)
        if is_drafting:
            seconds += DRAFT_S
            sizer.record_cycle(1, num_tokens, seconds)
        else:
            sizer.earn_retry_credit()
        total_tokens += num_tokens
        total_s += seconds
    return total_tokens / total_s * pass_s(1)


@pytest.mark.parametrize(
    "pass_s",
    [lambda rows: 0.4, lambda rows: max(0.4, rows / 150), lambda rows: 0.1 + rows / 100],
    ids=["link", "knee", "cpu"],
)
def test_sizing_comes_near_the_best_size_and_gives_up_on_a_useless_draft(pass_s):
    best_tok_s = max(
        sum(GOOD_PATH_PROBS[:rows]) / (pass_s(rows) + DRAFT_S) for rows in range(1, MAX_NODES + 1)
    )
    best_speedup = best_tok_s * pass_s(1)
    assert simulated_speedup(pass_s, GOOD_PATH_PROBS) > 0.95 * best_speedup
    assert simulated_speedup(pass_s, USELESS_PATH_PROBS) > 0.97
