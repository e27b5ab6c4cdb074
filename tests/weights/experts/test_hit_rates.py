"""The cache on a real model's routing, and the yardsticks that it is measured by."""

import random
from functools import cache
from pydoc_data.topics import topics

import pytest

from ntx_gds.tokenizer.tokenizer import load_tokenizer
from tests.support.backends import load
from tools.bench.hit_rates import hit_rates, least_recently_used, optimum, record


def test_granite_beats_lru_and_nears_the_optimum(granite_q4km):
    with load(granite_q4km, context=400) as runner:
        picks = record(runner, load_tokenizer(runner.model.file).encode(topics["objects"])[:400])
    for share, least in ((1 / 8, 0.27), (1 / 4, 0.46), (1 / 2, 0.76)):
        lru, ours, best = hit_rates(runner.model, picks, share)
        assert max(lru, least) < ours < best


@pytest.mark.parametrize("seed", range(20))
def test_the_optimum_equals_a_full_search(seed):
    uses = random.Random(seed).choices(range(6), k=16)

    @cache
    def most_hits(at, held):
        if at == len(uses):
            return 0
        if uses[at] in held or len(held) < 3:
            return (uses[at] in held) + most_hits(at + 1, held | {uses[at]})
        return max(most_hits(at + 1, held - {victim} | {uses[at]}) for victim in held)

    assert least_recently_used(uses, 3) <= optimum(uses, 3) == most_hits(0, frozenset()) / len(uses)
