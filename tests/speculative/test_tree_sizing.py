"""Trees, lookup and the sizer, on made-up costs."""

import random
from itertools import islice

import numpy as np
import pytest

from ntx_gds.speculative.ngram import add_lookups
from ntx_gds.speculative.tree import Node
from ntx_gds.speculative.tree_sizing import AcceptanceCalibration, TreeSizer

CHANCES = [1.0, *(1.3 / (rank + 2) for rank in range(255))]  # 7.7 tokens a pass


@pytest.mark.parametrize("seed", range(20))
def test_lookups_form_a_tree_of_earlier_text(seed):
    rng = random.Random(seed)
    history, depth = [rng.randrange(3) for _ in range(rng.randrange(1, 60))], rng.randrange(1, 9)
    add_lookups(root := Node(history[-1]), history, depth, 1.0)
    nodes = list(root.best_first())
    assert [node.path_prob for node in nodes] == sorted(
        (node.path_prob for node in nodes), reverse=True
    )
    assert all(
        node.parent in nodes[:place] and node.depth <= depth
        for place, node in enumerate(nodes)
        if place
    )
    assert set(root.children) <= {
        after for token, after in zip(history, history[1:], strict=False) if token == root.token
    }
    assert bool(root.children) == (root.token in history[:-1])


def test_the_longest_match_leads_and_a_loop_goes_round():
    add_lookups(root := Node(3), [1, 2, 3, 4, 5, 9, 3, 6, 1, 2, 3], 2, 1.0)
    assert [node.path() for node in root.best_first()][1:3] == [[4], [4, 5]]
    add_lookups(root := Node(2), [1, 2, 1, 2, 1, 2], 5, 1.0)
    assert list(islice(root.best_first(), 6))[-1].path() == [1, 2, 1, 2, 1]


@pytest.mark.parametrize("truth", [0.0, 0.4, 1.0])
def test_trust_finds_the_factor(truth):
    rng, trust, values = random.Random(0), AcceptanceCalibration(), []
    for _ in range(2000):
        trust.learn(
            {0: 0.6, 1: 0.2}, rng.choices(range(3), [0.6 * truth, 0.2 * truth, 1 - 0.8 * truth])[0]
        )
        values.append(trust.value)
    assert np.mean(values[200:]) == pytest.approx(truth, abs=0.05)


def simulate(pass_s, chances, draft_s, passes=400):
    """The rate reached, over that of plain passes."""
    sizer, tokens, seconds = TreeSizer(256), 0.0, 0.0
    sizer.times.learn(40, pass_s(40))
    for _ in range(passes):
        drafts = sizer.pays
        rows = sizer.nodes_to_check(chances if drafts else [1.0], 1)
        sizer.times.learn(rows, pass_s(rows))
        gained, spent = sum(chances[:rows]), pass_s(rows) + drafts * draft_s
        sizer.learn(1, gained, spent) if drafts else sizer.rest()
        tokens, seconds = tokens + gained, seconds + spent
    return tokens / seconds * pass_s(1)


@pytest.mark.parametrize(
    "pass_s",
    [lambda rows: 0.4, lambda rows: max(0.4, rows / 150), lambda rows: 0.1 + rows / 100],
    ids=["link", "knee", "cpu"],
)
def test_sizing_comes_near_the_best_size_and_gives_up_on_a_useless_draft(pass_s):
    best = max(sum(CHANCES[:rows]) / (pass_s(rows) + 0.05) for rows in range(1, 257)) * pass_s(1)
    assert simulate(pass_s, CHANCES, 0.05) > 0.95 * best
    assert simulate(pass_s, [1.0] + [1e-5] * 255, 0.05) > 0.97
