"""A pass may stop after any layer, and the floor may move at once, while loads are in flight."""

import random

import numpy as np
import pytest

from ntx_gds.backend.ops.core import FEW_ROWS
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.runner.batch import Batch
from tests.support.backends import load, logits_of, random_tokens, run
from tests.support.deferred import ReplayingBackend
from tests.support.moe_models import delay_reads, min_vram, ram_for, vram_for

PASSES = [random_tokens(20), [1], [2], [3, 4], random_tokens(17), [5], [6]]
NAN_BYTE = 0xFF


@pytest.fixture(scope="module")
def expected(moe):
    with load(moe) as runner:
        return run(runner, *PASSES)


def stop_a_pass(runner, rng):
    """Starts a pass of another sequence, and drops that after a random layer."""
    sequence = CachedSequence()
    batch = Batch()
    batch.append(runner.pages, sequence, random_tokens(rng.choice([1, 24, 24, FEW_ROWS + 1])))
    last_layer = rng.randrange(1, runner.model.n_layer)
    runner.forward(batch, lambda layer: [sequence] if layer == last_layer else [], eager=True)
    runner.pages.truncate(sequence, 0)


def overwrite_free_memory(runner, rng):
    """Raises the floor outside a pass, and fills all between the KV pages and it with NaN."""
    pool = runner.pool
    start = runner.kv.pool_bytes(runner.pages.top)
    pool.reserve(rng.randrange(start, runner.plan.max_floor))
    free = pool.memory.rows(start, pool.floor - start)
    if free.nbytes:
        runner.backend.compute.upload(np.full(free.nbytes, NAN_BYTE, np.uint8), free)


@pytest.mark.parametrize("seed", range(9))
def test_the_other_sequences_keep_their_bits(moe, expected, monkeypatch, seed):
    rng = random.Random(seed)
    delay_reads(monkeypatch, seed)
    options = {
        "weight_budget": [min_vram, vram_for(8), vram_for(36)][seed % 3],
        "ram": [None, ram_for(moe, 14), 0][seed // 3 % 3],
    }
    if options["ram"] is None and seed % 2:
        options["kv_in_ram"] = True
    with load(moe, ReplayingBackend(seed), context=272, sequences=2, **options) as runner:
        sequence = CachedSequence()
        logits = []
        for tokens in PASSES:
            for disturb in rng.choices([stop_a_pass, overwrite_free_memory], k=2):
                disturb(runner, rng)
            batch = Batch()
            rows = batch.append(runner.pages, sequence, tokens)
            runner.forward(batch)
            logits.append(logits_of(runner, rows))
    assert np.array_equal(np.concatenate(logits), expected)
