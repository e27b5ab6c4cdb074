"""Models with an indexer, on texts that are longer than its budget.

The other tests of trees and passes use models that pick every key. Here the runs that are compared
follow the same picks and routes, so that no position needs an excuse.
"""

from functools import partial
from unittest.mock import patch

import numpy as np
import pytest

from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.models.decoder import Decoder
from ntx_gds.runner.batch import Batch
from tests.support.backends import load, logits_of, random_tokens, run
from tests.support.converted import MAIN_MODELS, RECIPES, converted_file
from tests.support.deferred import DeferredBackend
from tests.support.float_weights import with_mxfp4_as_floats
from tests.support.llama_logits import OTHER_BUILD, llama_cpp_choices
from tests.support.strict import assert_rows_close, follow_routing, record_routing
from tests.support.strict_picks import could_pick, follow_picks, record_picks

INDEXED_MODELS = [
    name for name in MAIN_MODELS if {"index_topk", "indexer_budget"} & set(RECIPES[name].config)
]
TOLERANCE = 2e-3
KERNEL_TOLERANCE = 1e-2

each_model = pytest.mark.parametrize("name", INDEXED_MODELS)
pytestmark = pytest.mark.slow


def assert_equals_one_pass(path, tokens, logits, routing, picks, tolerance):
    """Asserts that the logits are those of one NumPy pass that makes the same choices."""
    with (
        load(path, "numpy", context=1024) as reference,
        follow_routing(reference, routing, tolerance),
        follow_picks(reference, picks, tolerance),
    ):
        expected = run(reference, tokens)
    return assert_rows_close(logits, expected, tolerance)


@each_model
@pytest.mark.skipif(not OTHER_BUILD, reason="Build 9222 runs no indexer.")
def test_every_position_equals_llama_cpp(name, tmp_path):
    path = converted_file(name)
    tokens = random_tokens(300)
    passes = [tokens[:285], tokens[285:290], *([token] for token in tokens[290:])]
    logits, routing, picks = llama_cpp_choices(with_mxfp4_as_floats(path, tmp_path), passes)
    assert picks
    assert_equals_one_pass(path, tokens, logits, routing, picks, KERNEL_TOLERANCE)


@each_model
def test_passes_of_any_size_equal_one_pass(name):
    path = converted_file(name)
    tokens = random_tokens(130)
    cuts = np.sort(np.random.default_rng(0).choice(np.arange(1, 130), 40, replace=False))
    passes = [part.tolist() for part in np.split(np.array(tokens), cuts)]
    with load(path) as runner, record_routing(runner) as routing, record_picks(runner) as picks:
        logits = run(runner, *passes)
    assert_equals_one_pass(path, tokens, logits, routing, picks, TOLERANCE)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "cpu") for name in INDEXED_MODELS),
        *((name, "emulated") for name in INDEXED_MODELS if "deepseek4" in name),
        *(pytest.param(name, "gpu", marks=pytest.mark.gpu) for name in INDEXED_MODELS),
    ],
)
def test_a_tree_equals_its_paths(name, backend):
    """One path is then kept, and the text goes on."""
    path = converted_file(name)
    prompt = random_tokens(61)
    num_nodes = 36
    nodes = random_tokens(num_nodes, seed=1)
    rng = np.random.default_rng(0)
    parents = [int(rng.integers(max(node - 3, -1), node)) for node in range(num_nodes)]

    # A row's text is a list of rows. Until the commit, a row's number is also its key index.
    texts = [list(range(row + 1)) for row in range(len(prompt))]
    for node, parent in enumerate(parents):
        texts.append([*texts[len(prompt) + parent], len(prompt) + node])
    kept = texts[-1]
    key_indices = [*texts, list(range(len(kept) + 1))]

    with (
        load(path, backend, tree_nodes=num_nodes) as runner,
        record_routing(runner) as routing,
        record_picks(runner, key_indices) as picks,
    ):
        sequence = CachedSequence()
        batch = Batch()
        batch.append(runner.pages, sequence, prompt)
        batch.grow_tree(runner.pages, sequence, nodes, parents)
        runner.forward(batch)
        tree_logits = logits_of(runner, range(len(texts)))
        runner.commit(sequence, [row - len(prompt) for row in kept[len(prompt) :]])
        batch = Batch()
        next_rows = batch.append(runner.pages, sequence, [7])
        runner.forward(batch)
        logits = np.concatenate([tree_logits, logits_of(runner, next_rows)])

    tokens = [*prompt, *nodes, 7]
    for rows in ([*kept, len(texts)], texts[-2], texts[-3], texts[-12]):
        assert_equals_one_pass(
            path,
            [tokens[row] for row in rows],
            logits[rows],
            [[layer[row] for row in rows] for layer in routing],
            [[indexer[row] for row in rows] for indexer in picks],
            TOLERANCE if backend == "cpu" else KERNEL_TOLERANCE,
        )


@each_model
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_the_kv_in_ram_gives_the_same_bits(name, kv_type):
    passes = random_tokens(70), [1], [2, 3]
    with load(converted_file(name), kv_type=kv_type) as runner:
        expected = run(runner, *passes)
    with load(converted_file(name), DeferredBackend(0), kv_type=kv_type, kv_in_ram=True) as runner:
        assert np.array_equal(run(runner, *passes), expected)


def test_shared_picks_outlast_a_sequence_that_leaves_the_batch():
    tokens = random_tokens(50)
    with load(converted_file("glm-dsa"), "numpy", sequences=2) as runner:
        expected = run(runner, tokens)
        leaving = CachedSequence()
        batch = Batch()
        batch.append(runner.pages, leaving, random_tokens(13, seed=1))
        batch.append(runner.pages, CachedSequence(), tokens)
        runner.forward(batch, lambda layers: [leaving] if layers == 1 else [], eager=True)
        assert_rows_close(logits_of(runner, range(len(tokens))), expected, TOLERANCE)


def test_a_layer_attends_to_all_keys_if_no_indexer_has_run_before_it():
    """Only the layers that share picks are left. Stale picks would be zeros, or worse."""
    with (
        patch("tests.support.backends.Decoder", partial(Decoder, skipped=[0, 2])),
        load(converted_file("glm-dsa"), "numpy") as runner,
        patch.object(runner.ops, "mla", wraps=runner.ops.mla) as mla,
    ):
        assert np.isfinite(run(runner, random_tokens(30))).all()
    assert [call.kwargs["picks"] for call in mla.call_args_list] == [None, None]


def test_only_a_near_tie_is_excused():
    scores = np.array([5.0, 1.0, 3.0, 2.9])
    assert could_pick([0, 2], scores, slack=0)
    assert could_pick([0, 3], scores, slack=0.06)
    assert not could_pick([0, 3], scores, slack=0.04)

    path = converted_file("deepseek32")
    tokens = random_tokens(30)
    with load(path) as runner, record_routing(runner) as routing, record_picks(runner) as picks:
        logits = run(runner, tokens)
    picks[0][-1] = np.arange(len(picks[0][-1]))
    with pytest.raises(AssertionError, match="Indexer 0, position 29"):
        assert_equals_one_pass(path, tokens, logits, routing, picks, TOLERANCE)
