"""One forward pass serves prompts, batches and trees, and each gives what a lone sequence would."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.runner.batch import Batch
from tests.support.backends import GPU, load, logits_of, max_relative_error, random_tokens, run
from tests.support.tiny import write_tiny

CLOSE = 5e-3  # Batch shapes round differently, and the KV cache is FP16.
backends = pytest.mark.parametrize("backend", ["cpu", "emulated", GPU])


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_tiny(
        tmp_path_factory.mktemp("small") / "small.gguf", layers=2, n_ff=256, types=Type.Q8_0
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "emulated", GPU])
@pytest.mark.parametrize(
    ("arch", "kv_type"),
    [("llama", "f16"), ("qwen2", "f16"), ("qwen3", "f16"), ("granite", "f16"), ("llama", "q8_0")],
)
def test_kernels_agree_with_numpy(tmp_path, backend, arch, kv_type):
    path = write_tiny(
        tmp_path / "m.gguf", arch=arch, layers=2, n_ff=256, types=Type.Q4_K, tied=arch == "qwen3"
    )
    passes = random_tokens(600 if backend == "gpu" else 20), [1], [2], [3], [4, 5], [6, 7], [8, 9]
    with (
        load(path, backend, context=1024, kv_type=kv_type) as ours,
        load(path, "numpy", context=1024, kv_type=kv_type) as reference,
    ):
        found = run(ours, *passes)
        expected = run(reference, *passes)
    with load(path, "numpy", context=1024) as exact:
        # Two 8-bit caches round some values apart, but by less than either departs from FP16.
        assert max_relative_error(found, expected) < max(
            CLOSE, max_relative_error(expected, run(exact, *passes))
        )


@backends
def test_chunked_equals_whole(small, backend):
    tokens = random_tokens(35)
    with load(small, backend) as runner:
        whole = run(runner, tokens)
        assert (
            max_relative_error(run(runner, tokens[:16], tokens[16:17], tokens[17:]), whole) < CLOSE
        )


@pytest.mark.gpu
def test_a_prompt_longer_than_a_chunk(small):
    passes = [random_tokens(2049), [1]]
    with load(small, "gpu", context=2560) as ours, load(small, context=2560) as cpu:
        assert max_relative_error(run(ours, *passes), run(cpu, *passes)) < CLOSE


@backends
def test_batched_equals_alone(small, backend):
    prompts = [random_tokens(length, seed=length) for length in (1, 17, 6)]
    with load(small, backend, sequences=3, context=32) as runner:
        alone = np.stack([run(runner, [*prompt, 9])[-1] for prompt in prompts])
        sequences = [CachedSequence() for _ in prompts]
        first = Batch()
        for sequence, prompt in zip(sequences[:2], prompts, strict=False):
            first.append(runner.pages, sequence, prompt)
        runner.forward(first)
        second = Batch()
        new_tokens = [[9], [9], [*prompts[2], 9]]  # Two decodes run beside a prefill.
        rows = [
            second.append(runner.pages, sequence, new)[-1]
            for sequence, new in zip(sequences, new_tokens, strict=True)
        ]
        runner.forward(second)
        assert max_relative_error(logits_of(runner, rows), alone) < CLOSE
        for sequence in sequences:
            runner.pages.truncate(sequence, 0)
        assert sorted(runner.pages.free_pages) == list(range(6))


@backends
def test_a_tree_equals_its_paths_and_commits_one(small, backend):
    prompt = random_tokens(14)
    tokens = random_tokens(40, seed=1)
    parents = [-1]
    for node in range(1, 40):
        parents.append(int(np.random.default_rng(node).integers(max(node - 9, 0), node)))

    def path_to(node):
        return [] if node < 0 else [*path_to(parents[node]), node]

    def text(node):
        return prompt + [tokens[step] for step in path_to(node)]

    with load(small, "numpy") as cpu:
        expected = np.stack([run(cpu, text(node))[-1] for node in range(40)])
        expected_next = run(cpu, [*text(39), 7])[-1]
    with load(small, backend, tree_nodes=40) as runner:
        sequence = CachedSequence()
        found = []
        for nodes in (slice(0, 4), slice(4, 40)):  # A tree may grow over several passes.
            batch = Batch()
            if not sequence.length:
                batch.append(runner.pages, sequence, prompt)
            rows = batch.grow_tree(runner.pages, sequence, tokens[nodes], parents[nodes])
            runner.forward(batch)
            found.append(logits_of(runner, rows))
        assert max_relative_error(np.concatenate(found), expected) < CLOSE
        runner.commit(sequence, path_to(39))
        batch = Batch()
        rows = batch.append(runner.pages, sequence, [7])
        runner.forward(batch)
        assert max_relative_error(logits_of(runner, rows), expected_next) < CLOSE
