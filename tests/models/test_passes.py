"""However tokens are dealt into passes, and wherever the weights are, the logits are the same."""

import numpy as np
import pytest

from ntx_gds.evaluate.benchmark import Benchmark
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.runner.batch import Batch
from tests.support.architectures import SHAPES
from tests.support.backends import error, load, logits_of, random_tokens, run
from tests.support.deferred import DeferredBackend
from tests.support.strict import assert_rows_close, follow_routing, record_routing

pytestmark = pytest.mark.parametrize("name", SHAPES)
TOLERANCE = 2e-3


def test_all_three_tiers_give_the_same_bits(file_of, name):
    def room(model):
        experts = 4 * model.expert_layers[0].slot_bytes if model.expert_layers else 0
        return model.head.nbytes + 5 * max(unit.nbytes for unit in model.units) // 2 + experts

    passes = random_tokens(70), [1], [2], [3, 4]
    with load(file_of(name)) as runner:
        expected, held = run(runner, *passes), runner.plan.weight_bytes["vram"]
    for seed, ram in enumerate([0, held // 8, held // 2, held]):
        with load(file_of(name), DeferredBackend(seed), room=room, ram=ram) as runner:
            assert np.array_equal(run(runner, *passes), expected)
            assert seed != 1 or all(runner.plan.weight_bytes.values())


def test_a_prompt_equals_its_tokens_one_by_one(steady_file_of, name):
    tokens = random_tokens(90)
    with load(steady_file_of(name)) as runner:
        assert error(run(runner, *([token] for token in tokens)), run(runner, tokens)) < TOLERANCE


def test_a_cache_of_8_bits_is_close(file_of, name):
    tokens = random_tokens(40)
    tolerance = 0.03
    with load(file_of(name), kv_type="q8_0") as runner, record_routing(runner) as routing:
        actual = run(runner, tokens)
    with load(file_of(name)) as reference, follow_routing(reference, routing, tolerance):
        expected = run(reference, tokens)
    assert_rows_close(actual, expected, tolerance)
    assert (actual != expected).any(axis=1).all()


def test_bench_starts_each_repetition_from_the_same_state(file_of, name):
    with load(file_of(name)) as runner:
        benchmark = Benchmark(runner, 20, 0)
        assert benchmark.run(1, 3, 1)[1] == benchmark.run(1, 3, 1)[1]


@pytest.mark.parametrize("seed", range(5))
def test_trees_of_several_sequences_equal_their_paths(steady_file_of, name, seed):
    """The last tree grows in two passes, as a draft's does. Then each keeps a path, and reads on."""
    rng, nodes = np.random.default_rng(seed), 40
    texts = [random_tokens(int(rng.integers(1, 60)), seed + number) for number in range(2)]
    tokens, parents = (
        random_tokens(nodes, seed),
        [int(rng.integers(max(n - 3, -1), n)) for n in range(nodes)],
    )
    paths = []
    for node, parent in enumerate(parents):
        paths.append([*(paths[parent] if parent >= 0 else []), node])
    with load(
        steady_file_of(name), DeferredBackend(seed), sequences=3, tree_nodes=2 * nodes
    ) as runner:
        batch, sequences, cut = (
            Batch(),
            [CachedSequence(), CachedSequence()],
            int(rng.integers(1, nodes)),
        )
        rows = []
        for sequence, text, end in zip(sequences, texts, (nodes, cut), strict=True):
            batch.append(runner.pages, sequence, text)
            rows += batch.grow_tree(runner.pages, sequence, tokens[:end], parents[:end])
        runner.forward(batch)
        first = logits_of(runner, rows)
        rows = (batch := Batch()).grow_tree(runner.pages, sequences[1], tokens[cut:], parents[cut:])
        runner.forward(batch)
        found, kept = (
            np.concatenate([first, logits_of(runner, rows)]).reshape(2, nodes, -1),
            paths[-1],
        )
        for sequence in sequences:
            runner.commit(sequence, kept)
        for sequence, text, own in zip(sequences, texts, found, strict=True):
            rows = (batch := Batch()).append(runner.pages, sequence, [7])
            runner.forward(batch)
            ours = np.concatenate([own[kept], logits_of(runner, rows)])
            assert (
                error(ours, run(runner, [*text, *(tokens[node] for node in kept), 7])[len(text) :])
                < TOLERANCE
            )
