"""These tests compare the draft's probabilities with the sampler, on made-up logits."""

import math

import numpy as np
import pytest

from ntx_gds.backend.cpu.core import top_logits_of
from ntx_gds.backend.ops.core import TopLogits
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler import Sampler
from ntx_gds.sampling.sampler_config import SamplerConfig
from ntx_gds.speculative.tree import Node
from ntx_gds.speculative.tree_growth import GrowingTree, GrowthBudget, draft_probs
from ntx_gds.tokenizer.tokenizer import load_tokenizer

VOCAB_SIZE = 12
UNFILTERED = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
CONFIGS = [
    SamplerConfig(temperature=0),
    SamplerConfig(temperature=1.5, seed=1, **UNFILTERED),
    SamplerConfig(temperature=0.7, seed=2, repeat_penalty=3.0, **UNFILTERED),
    SamplerConfig(temperature=0, logit_bias=((3, 2.0), (5, -2.0))),
]


@pytest.fixture
def make_tree(models):
    """Gives a function from a config to a tree whose frontier is a chain of four nodes."""
    tokenizer = load_tokenizer(open_gguf(models["target"]))

    def make(config):
        request = GenerationRequest([1, 2], tokenizer, config, context=64)
        tree = GrowingTree(request, Node(2), max_nodes=16, budget=GrowthBudget())
        for token in (7, 8, 9):
            tree.frontier.append(tree.frontier[-1].add_child(token, 0.5))
        return tree

    return make


@pytest.mark.parametrize("seed", range(10))
def test_the_likeliest_token_of_each_node_is_what_its_sampler_would_pick(make_tree, seed):
    rng = np.random.default_rng(seed)
    trees = [make_tree(config) for config in CONFIGS]
    rows = rng.normal(size=(4 * len(trees), VOCAB_SIZE)).astype(np.float32)
    top_logits = [top_logits_of(row, int(rng.integers(1, VOCAB_SIZE))) for row in rows]

    all_probs = draft_probs(trees, top_logits, temperature=0.6, vocab_size=VOCAB_SIZE)

    pairs = zip(CONFIGS, trees, strict=True)
    nodes = [(config, node) for config, tree in pairs for node in tree.frontier]
    for (config, node), row, probs in zip(nodes, top_logits, all_probs, strict=True):
        token, _ = Sampler(config).sample(row, [1, 2, *node.path()])
        assert next(iter(probs)) == token
        assert set(probs) == set(row.token_ids.tolist())
        assert list(probs.values()) == sorted(probs.values(), reverse=True)
        assert sum(probs.values()) == pytest.approx(1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("config", CONFIGS)
def test_damaged_rows_and_padding_tokens_are_not_drafted(make_tree, config):
    top_logits = [
        TopLogits(np.array([4, 6]), np.array([np.nan, 1.0]), math.nan),
        TopLogits(np.array([4]), np.array([np.inf]), math.inf),
        TopLogits(np.array([], np.int64), np.array([]), math.nan),
        TopLogits(np.array([4, VOCAB_SIZE]), np.array([1.0, 1.0]), 2.0),
    ]
    all_probs = draft_probs([make_tree(config)], top_logits, 0.6, VOCAB_SIZE)
    assert [list(probs) for probs in all_probs] == [[], [], [], [4]]
