"""Runs whole MoE models on the CUDA ops."""

from contextlib import closing, contextmanager

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.ops.core import FEW_ROWS
from ntx_gds.errors import NtxError
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.capacity import Capacity
from ntx_gds.planner.fit import make_plan
from ntx_gds.report import Reporter
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.sizes import MIB
from ntx_gds.weights.experts.expert_pass import ExpertAccess
from tests.support.backends import GPU, load, make_backend, random_tokens, run
from tests.support.moe_models import force_guesses, record_accesses, vram_for
from tests.support.strict import (
    assert_equals_numpy,
    assert_rows_close,
    follow_routing,
    record_routing,
)
from tests.support.tiny import write_tiny


@pytest.mark.parametrize("backend", ["emulated", GPU])
@pytest.mark.parametrize("arch", ["qwen3moe", "granitemoe", "llama"])
def test_logits_equal_numpy(tmp_path, backend, arch):
    path = write_tiny(tmp_path / "m.gguf", arch=arch, layers=2, experts=6, n_ff=64, types=Type.Q8_0)
    passes = random_tokens(600 if backend == "gpu" else 20), [1], [2], [3], [4, 5], [6, 7], [8, 9]
    assert_equals_numpy(path, backend, passes, 5e-3)


@pytest.mark.parametrize("ram", [None, 0])
def test_the_emulated_cache_changes_no_bit(tmp_path, ram):
    path = write_tiny(tmp_path / "m.gguf", layers=2, experts=6, n_ff=64, types=Type.Q8_0)
    passes = [1], random_tokens(17), [2], [3, 4], [5]
    with (
        load(path, "emulated") as resident,
        load(path, "emulated", weight_budget=vram_for(5), ram=ram) as small,
    ):
        assert np.array_equal(run(small, *passes), run(resident, *passes))
        assert not small.plan.is_resident


def sources_of(runner, *passes):
    """Runs passes of one size. Returns (tier, access) for each tier that their experts were in."""
    traffic = runner.weights.traffic
    traffic.sync_counters()
    uses_before = traffic.expert_uses.copy()
    accesses = record_accesses(runner._experts)
    run(runner, *passes)
    traffic.sync_counters()
    return {(tier, accesses[-1]) for tier in traffic.expert_uses - uses_before}


@pytest.mark.gpu
def test_every_cache_gives_the_same_bits_on_a_gpu(large_moe, monkeypatch):
    tokens = [[token] for token in random_tokens(12)]
    passes = (
        *tokens,
        random_tokens(FEW_ROWS + 30),
        *tokens,
        *[[1, 2, 3]] * 3,
        random_tokens(20),
        *tokens,
    )
    with load(large_moe, "gpu", context=512) as runner:
        expected = run(runner, *passes)
    force_guesses(monkeypatch)
    sources = set()
    for slots in (8, 14, 56):
        for ram in (None, 30 * MIB, 0):
            with load(
                large_moe, "gpu", context=512, weight_budget=vram_for(slots), ram=ram
            ) as runner:
                runner.pool.reserve(runner.plan.max_floor)
                runner.pool.fit = lambda nbytes: None  # So the cache has only those slots.
                for _ in ("cold", "warm"):
                    assert np.array_equal(run(runner, *passes), expected), (slots, ram)
                sources |= sources_of(runner, *tokens) | sources_of(runner, random_tokens(20))
    for access in (ExpertAccess.DEVICE_FETCH, ExpertAccess.HOST_FETCH):
        assert {("ram", access), ("disk", access)} <= sources


@pytest.mark.gpu
def test_the_least_budget_gives_the_same_bits_on_a_gpu(large_moe):
    model = Decoder(open_gguf(large_moe))
    passes = [random_tokens(40), [1], [2], [3, 4]]
    with load(large_moe, "gpu") as runner:
        expected = run(runner, *passes)
    for ram in (None, 0):
        with make_backend("gpu") as backend:
            with pytest.raises(NtxError, match="too small") as caught:
                make_plan(model, backend, Capacity(256), MIB, ram)
            min_vram = int(str(caught.value).split("Use --vram ")[1].split("MiB")[0]) * MIB
            plan = make_plan(model, backend, Capacity(256), min_vram, ram)
            with closing(ModelRunner(model, backend, plan, "auto", Reporter())) as runner:
                assert np.array_equal(run(runner, *passes), expected)


@pytest.mark.gpu
def test_the_first_layers_of_granite(granite_q4km):
    @contextmanager
    def two_layers(backend_name):
        model = Decoder(open_gguf(granite_q4km), skipped=range(2, 24))
        with make_backend(backend_name) as backend:
            plan = make_plan(model, backend, Capacity(256), None, None)
            with closing(ModelRunner(model, backend, plan, "auto", Reporter())) as runner:
                yield runner

    def residuals(runner):
        sequence = CachedSequence()
        results = []
        for tokens in random_tokens(100), *([token] for token in random_tokens(20, seed=1)):
            batch = Batch()
            batch.append(runner.pages, sequence, tokens)
            runner.forward(batch)
            results.append(runner.residual(len(tokens)))
        runner.pages.truncate(sequence, 0)
        return np.concatenate(results)

    tolerance = 1e-2
    with two_layers("gpu") as runner:
        with record_routing(runner) as routing:
            without_graphs = residuals(runner)
        with_graphs = residuals(runner)
    with two_layers("numpy") as reference, follow_routing(reference, routing, tolerance):
        expected = residuals(reference)
    for actual in (without_graphs, with_graphs):
        errors = assert_rows_close(actual, expected, tolerance)
        # Beside the bound on every position, there is a tighter one on typical prefill and decode.
        assert np.median(errors[:100]) < 3e-3
        assert np.median(errors[100:]) < 3e-3
