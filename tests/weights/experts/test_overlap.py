"""Where the host fetches, experts compute while others load, and a prompt prefetches."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.backend.cpu.backend import CpuReader
from ntx_gds.backend.cpu.moe import CpuMoeOps
from ntx_gds.errors import NtxError
from ntx_gds.io.reader import Read
from ntx_gds.weights.experts import host_fetch, ram_tier
from ntx_gds.weights.experts.host_fetch import HostFetcher
from tests.support.backends import load, max_relative_error, random_tokens, run
from tests.support.deferred import DeferredBackend
from tests.support.moe_models import (
    N_EXPERT,
    TOP_K,
    TOTAL_EXPERTS,
    delay_reads,
    min_vram,
    ram_for,
    record_fills,
    record_picks,
    vram_for,
)

DECODE_STEPS = [[token] for token in random_tokens(12)]
PROMPTS = [random_tokens(num_tokens, seed=num_tokens) for num_tokens in (100, 20, 70)]
PASSES = [PROMPTS[0], *DECODE_STEPS, PROMPTS[1], [1, 2, 3], PROMPTS[2], *DECODE_STEPS]
ROOMY_SLOTS = 10 * TOP_K + 2  # With so many slots, both pools may prefetch.


@pytest.fixture(scope="module")
def expected(moe):
    with load(moe) as runner:
        return run(runner, *PASSES)


def record_prefetches(patch):
    """Returns a list that collects each expert whose load a prefetch starts."""
    prefetched = []
    start_prefetch = HostFetcher._start_prefetch

    def spy(fetcher, prefetch, pending):
        loading_before = set(fetcher._loading)
        start_prefetch(fetcher, prefetch, pending)
        prefetched.extend(fetcher._loading.keys() - loading_before)

    patch.setattr(HostFetcher, "_start_prefetch", spy)
    return prefetched


@pytest.mark.slow
@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(ROOMY_SLOTS, TOTAL_EXPERTS - 12), st.integers(0, 6), st.integers(0, 99))
def test_prefetch_changes_no_bit(moe, expected, slots, ram_slots, seed):
    with pytest.MonkeyPatch.context() as patch:
        prefetched = record_prefetches(patch)
        delay_reads(patch, seed)
        ram = ram_for(moe, ram_slots)
        with load(moe, DeferredBackend(seed), weight_budget=vram_for(slots), ram=ram) as runner:
            assert np.array_equal(run(runner, *PASSES), expected)
    assert prefetched


@pytest.mark.parametrize("ram", [None, 0])
@pytest.mark.parametrize(("seed", "num_tokens"), [(0, 24), (1, 100), (2, 256)])
def test_a_prompt_loads_the_next_layer_early_and_each_expert_once(
    moe, monkeypatch, ram, seed, num_tokens
):
    tokens = random_tokens(num_tokens)
    with load(moe) as runner:
        whole = run(runner, tokens)
    fills = record_fills(monkeypatch)
    early = record_prefetches(monkeypatch)
    delay_reads(monkeypatch, seed)
    with load(moe, DeferredBackend(seed), weight_budget=vram_for(ROOMY_SLOTS), ram=ram) as runner:
        assert np.array_equal(run(runner, tokens), whole)
    assert len(set(fills)) == len(fills)
    assert {expert // N_EXPERT for expert in early} >= {1, 2, 3}


@pytest.mark.parametrize("weight_budget", [min_vram, vram_for(5)])
def test_a_cramped_cache_prefetches_nothing(moe, expected, monkeypatch, weight_budget):
    prefetched = record_prefetches(monkeypatch)
    with load(moe, weight_budget=weight_budget, ram=0) as runner:
        assert np.array_equal(run(runner, *PASSES), expected)
        assert not prefetched


def test_a_right_prefetch_counts_as_a_miss_and_a_wrong_one_as_bytes(moe, monkeypatch):
    monkeypatch.setattr(host_fetch, "_ROWS_TO_PREFETCH_FROM_DISK", 0)  # So some are wrong.
    prefetched = record_prefetches(monkeypatch)
    filled = record_fills(monkeypatch)
    picked = record_picks(monkeypatch)
    with load(moe, weight_budget=vram_for(ROOMY_SLOTS), ram=0) as runner:
        run(runner, [7] * 20)
        traffic = runner.weights.traffic
        nbytes = sum(runner._experts._pools.unit_bytes[expert] for expert in filled)
    assert set(prefetched) & picked and set(prefetched) - picked
    assert traffic.expert_uses.total() == len(picked)
    assert traffic.expert_uses["disk"] == len(set(filled) & picked)
    assert traffic.streamed_bytes["disk"] == nbytes


def test_a_failed_prefetch_stops_the_pass(moe, monkeypatch):
    start = HostFetcher._start_prefetch

    def failing(fetcher, prefetch, pending):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(CpuReader, "_start_piece", lambda *_: lambda: os.read(-1, 1))
            start(fetcher, prefetch, pending)

    monkeypatch.setattr(HostFetcher, "_start_prefetch", failing)
    with (
        load(moe, weight_budget=vram_for(ROOMY_SLOTS), ram=0) as runner,
        pytest.raises(NtxError, match="Reading .* failed"),
    ):
        run(runner, PROMPTS[0])


def test_misses_start_at_once_and_each_computes_before_the_next_is_waited_for(moe, monkeypatch):
    log = []

    def note(owner, name, letter):
        original = getattr(owner, name)

        def noted(*args):
            log.append(letter)
            return original(*args)

        monkeypatch.setattr(owner, name, noted)

    with load(moe, weight_budget=vram_for(TOTAL_EXPERTS // 2), ram=0) as runner:
        runner.loaded.embedding.load(lambda nbytes: None)
        note(HostFetcher, "fetch", " ")
        note(HostFetcher, "_fill_slot", "s")
        note(Read, "wait", "w")
        note(CpuMoeOps, "run_experts", "c")
        run(runner, *DECODE_STEPS)
    layers = "".join(log).split()
    for layer in layers:
        misses = layer.count("s")
        assert layer.startswith("s" * misses)
        assert layer.count("c") == max(misses, 1)  # Each computes while the next is on its way.
        assert layer.count("wc") == misses
    assert {0, 1, 2} <= {layer.count("s") for layer in layers}


def test_small_and_large_passes_agree(moe):
    tokens = random_tokens(40)
    with load(moe) as runner:
        in_parts = run(runner, tokens[:16], tokens[16:32], tokens[32:])
        assert max_relative_error(in_parts, run(runner, tokens)) < 5e-3


def test_only_short_passes_upload_experts_by_kernel(moe, monkeypatch):
    monkeypatch.setattr(ram_tier, "_MIN_KERNEL_UPLOAD_BYTES", 0)
    passes = random_tokens(300), random_tokens(20)
    with load(moe, context=512) as runner:
        expected_logits = run(runner, *passes)

    backend = DeferredBackend(0)
    upload_sizes = []

    def upload(source, out):
        upload_sizes.append(source.nbytes)
        backend.copy.upload(source, out)

    backend.faster_upload = lambda memory, scratch: upload
    with load(moe, backend, context=512, weight_budget=vram_for(TOP_K * 2)) as runner:
        run(runner, passes[0])
        assert not upload_sizes
        assert np.array_equal(run(runner, *passes), expected_logits)
        assert upload_sizes
