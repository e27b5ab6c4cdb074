"""MLA with a sliding window equals transformers' DeepSeek-V3 under a banded mask.

No supported architecture has such a layer, so these tests give one to a `deepseek2`.
"""

from functools import partial

import numpy as np
import pytest
import torch

from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.models.blocks.mla import MLA
from ntx_gds.runner.batch import Batch
from tests.support.architectures import steady
from tests.support.backends import GPU, load, logits_of, random_tokens
from tests.support.strict import assert_rows_close
from tests.support.twins import twin

WINDOW = 21
TOLERANCES = {"numpy": 2e-3, "cpu": 2e-3, "emulated": 1e-2, "gpu": 1e-2}

each_backend = pytest.mark.parametrize("backend", ["numpy", "cpu", "emulated", GPU])


@pytest.fixture(autouse=True)
def _windowed_mla(monkeypatch):
    windowed = partial(MLA, sliding_window=WINDOW)
    monkeypatch.setattr("ntx_gds.models.architectures.deepseek2.MLA", windowed)


@pytest.fixture(scope="module")
def path(steady_file_of):
    return steady_file_of("deepseek2")


@pytest.fixture(scope="module")
def oracle(path):
    """Returns a function from tokens to the logits at every position."""
    model = twin(path, steady("deepseek2"))

    def logits(tokens):
        positions = torch.arange(len(tokens))
        distance = positions[:, None] - positions
        mask = torch.where((distance >= 0) & (distance < WINDOW), 0.0, -torch.inf)
        return model(torch.tensor([tokens]), attention_mask=mask[None, None]).logits[0].numpy()

    return logits


@each_backend
def test_prefill_and_decode_past_the_window(path, oracle, backend):
    tokens = random_tokens(70)
    passes = [tokens[:40], tokens[40:64], tokens[64:68], tokens[68:69], tokens[69:]]
    logits = []
    with load(path, backend) as runner:
        assert {cache.window for cache in runner.model.caches} == {WINDOW}
        sequence = CachedSequence()
        for new_tokens in passes:
            runner.pages.slide_windows(sequence)
            batch = Batch()
            rows = batch.append(runner.pages, sequence, new_tokens)
            runner.forward(batch)
            logits.append(logits_of(runner, rows))
    assert_rows_close(np.concatenate(logits), oracle(tokens), TOLERANCES[backend])


@each_backend
def test_a_node_of_a_tree_has_the_window_of_its_path(path, oracle, backend):
    prompt = random_tokens(30)
    nodes = random_tokens(6, seed=1)
    parents = [-1, -1, 0, 1, 2, 3]
    with load(path, backend, tree_nodes=len(nodes)) as runner:
        sequence = CachedSequence()
        batch = Batch()
        batch.append(runner.pages, sequence, prompt)
        batch.grow_tree(runner.pages, sequence, nodes, parents)
        runner.forward(batch)
        logits = logits_of(runner, range(len(prompt), len(prompt) + len(nodes)))
    for first in (0, 1):
        expected = oracle(prompt + nodes[first::2])[len(prompt) :]
        assert_rows_close(logits[first::2], expected, TOLERANCES[backend])
