"""The expert cache follows the pool's floor, leaves all below it alone, and changes no logit."""

import random
from contextlib import contextmanager

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cpu.backend import CpuBackend
from ntx_gds.backend.cpu.core import as_array
from ntx_gds.backend.pinning import HEADROOM_BYTES
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.runner.batch import Batch
from ntx_gds.sizes import GIB, MIB
from ntx_gds.weights.experts import host_fetch
from ntx_gds.weights.experts.eviction import NONE, lowest
from ntx_gds.weights.experts.expert_pass import ExpertAccess
from tests.support.backends import load, logits_of, random_tokens, run
from tests.support.deferred import DeferredBackend, ReplayingBackend
from tests.support.machines import limit_pinning
from tests.support.moe_models import (
    TOTAL_EXPERTS,
    delay_reads,
    force_guesses,
    ram_for,
    record_accesses,
    vram_for,
)
from tests.support.recorder import Recorder
from tests.support.tiny import write_tiny

DECODE_STEPS = [[token] for token in random_tokens(5)]
PASSES = [*DECODE_STEPS, random_tokens(20), *[[1, 2]] * 3, random_tokens(17), *DECODE_STEPS]
# At its highest floor, such a pool has lost more bytes than all experts of `moe` take.
LONG_CONTEXT = {"context": 4096}
SHORT_CONTEXT = {"context": 768}
PATTERN = 0xFF  # As a scale of any weight type, it is NaN.


class FloorDriver:
    """Runs one sequence at chosen floors, with a pattern between its KV pages and the floor."""

    def __init__(self, runner):
        self.runner = runner
        self.cache = runner._experts
        self.accesses = record_accesses(self.cache)
        self._sequence = CachedSequence()
        self._kv_bytes = 6 * runner.plan.layout.page_bytes
        runner.pool.fit = lambda nbytes: None

    def move(self, share):
        """Puts the floor at that share of the way from the KV pages to its highest place."""
        runner = self.runner
        runner.pool._move_floor(
            self._kv_bytes + int(share * (runner.plan.max_floor - self._kv_bytes))
        )
        self._spare = runner.pool.memory.rows(self._kv_bytes, runner.pool.floor - self._kv_bytes)
        if self._spare.nbytes:
            runner.backend.compute.upload(
                np.full(self._spare.nbytes, PATTERN, np.uint8), self._spare
            )

    def move_to_slots(self, num_slots):
        """Puts the floor where VRAM has about so many slots."""
        plan = self.runner.plan
        offsets = sorted(offset for pool in plan.experts.pools for offset in pool.slot_offsets)
        floor = min(max(offsets[-num_slots] - plan.floor_step, self._kv_bytes), plan.max_floor)
        self.move((floor - self._kv_bytes) / (plan.max_floor - self._kv_bytes))

    def forward(self, tokens):
        runner = self.runner
        batch = Batch()
        rows = batch.append(runner.pages, self._sequence, tokens)
        runner.forward(batch)
        return logits_of(runner, rows)

    def run(self, passes, rng):
        """Moves the floor up to twice before each pass. Returns all logits."""
        self.move(0)
        logits = []
        for tokens in passes:
            for _ in range(rng.choice([0, 1, 1, 2])):
                self.assert_pattern_is_whole()
                self.move(rng.choice([0, 1, rng.random(), rng.random()]))
            logits.append(self.forward(tokens))
        self.runner.backend.sync()
        self.assert_pattern_is_whole()
        return np.concatenate(logits)

    def assert_pattern_is_whole(self):
        if self._spare.nbytes:
            assert (self.runner.backend.to_host(self._spare) == PATTERN).all()

    def cached(self):
        """Returns the experts that are in VRAM."""
        self.cache.counts()  # This brings the host's slot maps up to date.
        holders = np.concatenate([pool.vram.slot_to_expert for pool in self.cache._pools.all])
        assert len(holders) == self.runner.plan.experts.vram_slots(self.runner.pool.floor)
        return set(holders.tolist()) - {NONE}


@contextmanager
def drive(path, backend="cpu", slots=6, **options):
    """Yields a driver of a model that has so many slots at the highest floor."""
    with load(path, backend, weight_budget=vram_for(slots), prefill_rows=32, **options) as runner:
        yield FloorDriver(runner)


@pytest.fixture(scope="module")
def expected(moe):
    with load(moe) as runner:
        return run(runner, *PASSES)


@pytest.mark.parametrize("context", [SHORT_CONTEXT, LONG_CONTEXT], ids=["cached", "resident"])
@pytest.mark.parametrize("tier", ["mapped RAM", "slow RAM", "some RAM", "disk"])
def test_the_floor_changes_no_bit(moe, expected, monkeypatch, tier, context):
    seed = len(tier) + context["context"]
    delay_reads(monkeypatch, seed)
    if tier == "slow RAM":
        monkeypatch.setattr(CpuBackend, "device_address_of", lambda *_: None)
    ram = {"some RAM": ram_for(moe, 14), "disk": 0}.get(tier)
    with drive(moe, ReplayingBackend(seed), slots=8, ram=ram, **context) as driver:
        assert np.array_equal(driver.run(PASSES, random.Random(seed)), expected)
        has_graphs = tier == "mapped RAM" or context is LONG_CONTEXT
        assert (driver.runner.backend.num_replays > 0) == has_graphs
    assert ExpertAccess.HOST_FETCH in driver.accesses
    assert (ExpertAccess.DEVICE_FETCH in driver.accesses) == (tier == "mapped RAM")
    assert (ExpertAccess.RESIDENT in driver.accesses) == (context is LONG_CONTEXT)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_random_budgets_and_pin_limits(moe, expected, monkeypatch, seed):
    rng = random.Random(seed)
    delay_reads(monkeypatch, seed)
    backend = ReplayingBackend(seed)
    limit_pinning(backend, HEADROOM_BYTES + MIB + ram_for(moe, rng.randrange(20, 60)))
    ram = rng.choice([None, ram_for(moe, rng.randrange(TOTAL_EXPERTS))])
    context = rng.choice([256, 1024, 2048])
    with drive(moe, backend, rng.randrange(5, 40), ram=ram, context=context) as driver:
        assert np.array_equal(driver.run(PASSES, rng), expected)


def test_a_graph_with_a_frozen_number_of_slots_is_noticed(moe, monkeypatch):
    with drive(moe, ReplayingBackend(0), slots=8, **SHORT_CONTEXT) as driver:
        device_cache = driver.cache._device_cache
        real_state = device_cache.cache_state

        def frozen_state(layer):
            state = real_state(layer)
            frozen = driver.runner.backend.alloc(4).view(0, (1,), Type.I32)
            num_slots = driver.cache._pools.by_layer[layer].vram.num_slots
            as_array(frozen)[:] = num_slots
            return state._replace(num_slots=frozen)

        monkeypatch.setattr(device_cache, "cache_state", frozen_state)
        driver.move(0)
        driver.forward([1])
        driver.move(1)
        driver.forward([2])
        with pytest.raises(AssertionError):
            driver.assert_pattern_is_whole()


def test_the_coldest_experts_go_and_freed_slots_fill_first(moe):
    with drive(moe, **SHORT_CONTEXT) as driver:
        driver.move(0)
        for tokens in PASSES:
            driver.forward(tokens)
        before = driver.cached()
        counts = driver.cache.counts().ravel()
        driver.move(0.8)
        after = driver.cached()
        assert after < before
        for pool in driver.cache._pools.all:
            kept = list(after.intersection(pool.experts))
            dropped = list((before - after).intersection(pool.experts))
            assert counts[dropped].max() <= counts[kept].min()

        driver.move(0)
        assert driver.cached() == after
        driver.forward([7])
        assert driver.cached() > after
        driver.forward(random_tokens(20))
        assert len(driver.cached()) == len(before)


def test_a_model_that_fits_takes_no_ram_until_the_floor_evicts(moe):
    backend = ReplayingBackend(0)
    pinned = limit_pinning(backend, 64 * GIB)
    with drive(moe, backend, **LONG_CONTEXT) as driver:
        traffic = driver.runner.weights.traffic
        pinned_at_start = sum(pinned.pieces.values())
        driver.move(0)
        driver.forward([1])
        assert sum(pinned.pieces.values()) == pinned_at_start

        driver.move(1)
        assert sum(pinned.pieces.values()) == pinned_at_start + driver.runner.plan.experts.ram_bytes
        driver.move_to_slots(TOTAL_EXPERTS // 2)
        driver.forward([2])
        driver.move(0)
        num_replays = backend.num_replays
        driver.forward([3])
        assert backend.num_replays == num_replays + 1
        assert len(driver.cached()) == TOTAL_EXPERTS
    resident = ExpertAccess.RESIDENT
    assert driver.accesses == [resident, ExpertAccess.DEVICE_FETCH, resident]
    assert traffic.streamed_bytes["disk"] == 0


def test_evicted_experts_are_demoted_and_not_read_again(moe):
    ram = ram_for(moe, TOTAL_EXPERTS // 2 + 4)
    with drive(moe, DeferredBackend(2), TOTAL_EXPERTS // 2 + 2, ram=ram, **SHORT_CONTEXT) as driver:
        assert not any(pool.ram_holds_all for pool in driver.cache._pools.all)
        driver.run(PASSES, random.Random(1))
        streamed_bytes = driver.runner.weights.traffic.streamed_bytes
    assert streamed_bytes["ram"] > 0
    assert streamed_bytes["disk"] == 0


def test_a_move_settles_the_prefetches_of_an_abandoned_pass(moe, monkeypatch):
    delay_reads(monkeypatch, seed=0)
    monkeypatch.setattr(host_fetch, "_ROWS_TO_PREFETCH_FROM_DISK", 1)  # The prompt is short.

    def abandon(layers):
        raise InterruptedError

    with drive(moe, DeferredBackend(0), slots=14, ram=0, **SHORT_CONTEXT) as driver:
        runner = driver.runner
        driver.move_to_slots(34)
        batch = Batch()
        batch.append(runner.pages, CachedSequence(), random_tokens(20))
        with pytest.raises(InterruptedError):
            runner.forward(batch, abandon)
        assert driver.cache._fetcher._loading
        driver.move(1)
        assert not driver.cache._fetcher._loading
        driver.forward(random_tokens(20))
        driver.assert_pattern_is_whole()


def test_ram_that_other_programs_took_meanwhile_is_left_to_them(moe, expected, monkeypatch):
    reporter = Recorder()
    with drive(moe, reporter=reporter, **LONG_CONTEXT) as driver:
        free_bytes = driver.runner.plan.experts.ram_bytes // 3
        monkeypatch.setattr(
            "ntx_gds.weights.experts.ram_tier.available_ram", lambda: GIB + free_bytes
        )
        assert np.array_equal(driver.run(PASSES, random.Random(0)), expected)
        assert 0 < sum(pool.host.nbytes for pool in driver.cache._pools.all) <= free_bytes
    assert reporter.text.count("The others are read from disk") == 1


def test_pageable_experts_are_locked_while_they_leave_a_cache(moe, expected):
    backend = ReplayingBackend(3)
    reporter = Recorder()
    pinned = limit_pinning(backend, HEADROOM_BYTES + MIB + ram_for(moe, TOTAL_EXPERTS // 2))
    with drive(moe, backend, reporter=reporter, **LONG_CONTEXT) as driver:
        logits = []
        for tokens, num_slots in zip(DECODE_STEPS, [40, 36, 8, 8, 40], strict=True):
            driver.move_to_slots(num_slots)
            logits.append(driver.forward(tokens))
        for pool in driver.cache._pools.all:
            num_pinned = pinned.pieces[pool.host.ctypes.data] // pool.layout.slot_bytes
            pageable = set(pool.ram.slot_to_expert[num_pinned:].tolist())
            assert pageable and pageable <= driver.cached()
    assert np.array_equal(np.concatenate(logits), expected[: len(logits)])
    device = ExpertAccess.DEVICE_FETCH
    host = ExpertAccess.HOST_FETCH
    assert driver.accesses == [device, device, host, host, device]
    assert reporter.text.count("the host fetches experts") == 1


@pytest.mark.parametrize("seed", range(5))
def test_lowest_equals_a_sort(seed):
    values = np.random.default_rng(seed).integers(6, size=30).astype(float)
    for count in range(33):
        indices = lowest(values, count)
        assert len(set(indices)) == len(indices)
        assert np.array_equal(values[indices], np.sort(values)[:count])


@pytest.mark.parametrize("ram", [None, 0])
def test_the_floor_changes_no_bit_on_emulated_kernels(tmp_path, ram):
    path = write_tiny(tmp_path / "m.gguf", layers=2, experts=6, n_ff=64, types=Type.Q8_0)
    with load(path, "emulated") as resident:
        expected = run(resident, *DECODE_STEPS)
    with drive(path, "emulated", slots=3, ram=ram, **LONG_CONTEXT) as driver:
        logits = []
        for tokens, num_slots in zip(DECODE_STEPS, [12, 4, 9, 3, 12], strict=True):
            driver.move_to_slots(num_slots)
            logits.append(driver.forward(tokens))
            driver.assert_pattern_is_whole()
    assert np.array_equal(np.concatenate(logits), expected)
    assert set(driver.accesses) == {ExpertAccess.RESIDENT, ExpertAccess.DEVICE_FETCH}


@pytest.mark.gpu
@pytest.mark.parametrize("ram", [None, 30 * MIB])
def test_the_floor_changes_no_bit_on_a_gpu(large_moe, monkeypatch, ram):
    passes = [*PASSES, *DECODE_STEPS * 4]
    with load(large_moe, "gpu") as runner:
        expected = run(runner, *passes)
    force_guesses(monkeypatch)
    with drive(large_moe, "gpu", slots=20, ram=ram, context=65536) as driver:
        assert np.array_equal(driver.run(passes, random.Random(0)), expected)
    assert set(driver.accesses) == set(ExpertAccess)
