"""The logits are the same however tokens are split into passes, and wherever the weights are."""

import numpy as np
import pytest

from ntx_gds.evaluate.benchmark import Benchmark
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.runner.batch import Batch
from tests.support.architecture_models import ARCHITECTURES
from tests.support.backends import load, logits_of, max_relative_error, random_tokens, run
from tests.support.deferred import DeferredBackend
from tests.support.strict import assert_rows_close, follow_routing, record_routing
from tests.support.strict_picks import follow_picks, record_picks

pytestmark = pytest.mark.parametrize("name", ARCHITECTURES)
TOLERANCE = 2e-3


def test_all_three_tiers_give_the_same_bits(file_of, name):
    def room(model):
        experts = 4 * model.expert_layers[0].slot_bytes if model.expert_layers else 0
        return model.head.nbytes + 5 * max(unit.nbytes for unit in model.units) // 2 + experts

    passes = random_tokens(70), [1], [2], [3, 4]
    with load(file_of(name)) as runner:
        expected = run(runner, *passes)
        model_bytes = runner.plan.weight_bytes["vram"]
    uses_all_tiers = []
    for seed, ram in enumerate([0, model_bytes // 4, model_bytes // 2, model_bytes]):
        with load(file_of(name), DeferredBackend(seed), weight_budget=room, ram=ram) as runner:
            assert np.array_equal(run(runner, *passes), expected)
            uses_all_tiers.append(all(runner.plan.weight_bytes_at(runner.pool.floor).values()))
    assert any(uses_all_tiers)


def test_a_prompt_equals_its_tokens_one_by_one(steady_file_of, name):
    tokens = random_tokens(90)
    with load(steady_file_of(name)) as runner:
        assert (
            max_relative_error(run(runner, *([token] for token in tokens)), run(runner, tokens))
            < TOLERANCE
        )


def test_a_cache_of_8_bits_is_close(file_of, name):
    tokens = random_tokens(40)
    tolerance = 0.03
    with (
        load(file_of(name), kv_type="q8_0") as runner,
        record_routing(runner) as routing,
        record_picks(runner) as picks,
    ):
        actual = run(runner, tokens)
    with (
        load(file_of(name)) as reference,
        follow_routing(reference, routing, tolerance),
        follow_picks(reference, picks, tolerance),
    ):
        expected = run(reference, tokens)
    assert_rows_close(actual, expected, tolerance)
    assert (actual != expected).any(axis=1).all()


def test_bench_starts_each_repetition_from_the_same_state(file_of, name):
    with load(file_of(name)) as runner:
        benchmark = Benchmark(runner, 20, 0)
        assert benchmark.run(1, 3, 1)[1] == benchmark.run(1, 3, 1)[1]


@pytest.mark.parametrize("seed", range(5))
def test_trees_of_several_sequences_equal_their_paths(steady_file_of, name, seed):
    """The last tree grows in two passes, as a draft's does. Then each keeps a path and goes on."""
    rng = np.random.default_rng(seed)
    num_nodes = 40
    prompts = [random_tokens(int(rng.integers(1, 60)), seed + index) for index in range(2)]
    tokens = random_tokens(num_nodes, seed)
    parents = [int(rng.integers(max(node - 3, -1), node)) for node in range(num_nodes)]
    cut = int(rng.integers(1, num_nodes))
    path = [num_nodes - 1]
    while parents[path[0]] >= 0:
        path.insert(0, parents[path[0]])

    backend = DeferredBackend(seed)
    with load(steady_file_of(name), backend, sequences=3, tree_nodes=2 * num_nodes) as runner:
        sequences = [CachedSequence(), CachedSequence()]
        batch = Batch()
        rows = []
        for sequence, prompt, end in zip(sequences, prompts, (num_nodes, cut), strict=True):
            batch.append(runner.pages, sequence, prompt)
            rows += batch.grow_tree(runner.pages, sequence, tokens[:end], parents[:end])
        runner.forward(batch)
        first_pass = logits_of(runner, rows)

        batch = Batch()
        rows = batch.grow_tree(runner.pages, sequences[1], tokens[cut:], parents[cut:])
        runner.forward(batch)
        trees = np.concatenate([first_pass, logits_of(runner, rows)]).reshape(2, num_nodes, -1)

        for sequence in sequences:
            runner.commit(sequence, path)
        for sequence, prompt, tree_logits in zip(sequences, prompts, trees, strict=True):
            batch = Batch()
            rows = batch.append(runner.pages, sequence, [7])
            runner.forward(batch)
            actual = np.concatenate([tree_logits[path], logits_of(runner, rows)])
            text = prompt + [tokens[node] for node in path] + [7]
            expected = run(runner, text)[len(prompt) :]
            assert max_relative_error(actual, expected) < TOLERANCE
