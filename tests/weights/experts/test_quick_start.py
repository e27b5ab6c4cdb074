"""A quick start serves before any expert is read, and fills the caches while no pass runs."""

import errno
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import numpy as np
import pytest

from ntx_gds.backend.cpu.backend import CpuBackend
from ntx_gds.backend.pinning import HEADROOM_BYTES
from ntx_gds.errors import NtxError
from ntx_gds.io import reader
from ntx_gds.weights.experts import cache, fill
from ntx_gds.weights.experts.eviction import NONE
from ntx_gds.weights.experts.ram_tier import RamTier
from tests.support.backends import GPU, load, run
from tests.support.disk_tier import (
    DECODE,
    N_EXPERT,
    N_LAYER,
    PASSES,
    check_caches,
    load_on_disk,
    resident_logits,
    write_disk_moe,
)
from tests.support.machines import limit_pinning
from tests.support.moe_models import ram_for
from tests.support.recorder import Recorder
from tests.support.server import wait_until

BACKENDS = ["cpu", "emulated", GPU]
RAM_FOR_ALL = None
RAM_FOR_SOME = 21


class SteppedFill:
    """Holds the background fill back until a test asks for steps, each of an expert to a pool."""

    def __init__(self, monkeypatch):
        self.steps_allowed = 0
        self.steps_ended = 0
        is_idle = fill.EngineFirstLock.engine_is_idle.fget
        fill_step = cache.ExpertCache._fill_step

        def may_step(lock):
            return is_idle(lock) and self.steps_ended < self.steps_allowed

        def counted_step(experts, max_bytes):
            try:
                return fill_step(experts, max_bytes)
            finally:
                self.steps_ended += 1

        monkeypatch.setattr(fill.EngineFirstLock, "engine_is_idle", property(may_step))
        monkeypatch.setattr(cache.ExpertCache, "_fill_step", counted_step)
        monkeypatch.setattr(fill, "_STEP_BYTES", 1)

    def step(self, num_steps):
        self.steps_allowed = self.steps_ended + num_steps
        wait_until(lambda: self.steps_ended == self.steps_allowed)

    def finish(self, runner):
        self.steps_allowed = np.inf
        wait_until(lambda: not runner._experts.is_filling)


@pytest.fixture
def stepped(monkeypatch):
    return SteppedFill(monkeypatch)


def load_quickly(path, backend, ram_slots=RAM_FOR_SOME, **options):
    return load_on_disk(path, backend, slots=15, ram_slots=ram_slots, quick_start=True, **options)


def pools_of(runner):
    runner._experts.counts()  # This brings the host's slot maps up to date.
    return runner._experts._pools.all


def held(slots):
    return set(slots.slot_to_expert.tolist()) - {NONE}


def assert_caches_are_full(runner):
    for pool in pools_of(runner):
        assert not len(pool.vram.empty_slots)
        assert not len(pool.ram.empty_slots)
    check_caches(runner)


def assert_decodes(runner, expected, num_tokens=2):
    assert np.array_equal(run(runner, *DECODE[:num_tokens]), expected[:num_tokens])


def before_host_reads(monkeypatch, action):
    """Has each read of the CPU backend or the emulator first call `action(offset, nbytes)`."""
    pread_all = reader._pread_all

    def spy(descriptor, offset, nbytes, buffer):
        action(offset, nbytes)
        return pread_all(descriptor, offset, nbytes, buffer)

    monkeypatch.setattr(reader, "_pread_all", spy)


@pytest.mark.parametrize("backend", ["cpu", "emulated"])
@pytest.mark.parametrize("ram_slots", [RAM_FOR_SOME, RAM_FOR_ALL])
def test_loading_reads_no_expert(disk_moe, monkeypatch, stepped, backend, ram_slots):
    reads = []
    before_host_reads(monkeypatch, lambda *span: reads.append(span))
    with load_quickly(disk_moe, backend, ram_slots) as runner:
        all_extents = runner._experts._pools.extents
        expert_spans = {extent[1:3] for extents in all_extents for extent in extents}
        assert reads
        assert not expert_spans.intersection(reads)
        reads.clear()
        stepped.step(1)
        assert reads
        assert expert_spans.issuperset(reads)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ram_slots", [RAM_FOR_SOME, RAM_FOR_ALL])
def test_the_bits_are_the_same_before_during_and_after_the_fill(
    disk_moe, stepped, backend, ram_slots
):
    expected = resident_logits(disk_moe, backend)
    with load_quickly(disk_moe, backend, ram_slots) as runner:
        experts = runner._experts
        assert not any(held(pool.vram) | held(pool.ram) for pool in pools_of(runner))
        assert_decodes(runner, expected, 1)
        stepped.step(1)
        assert experts.is_filling
        assert_decodes(runner, expected, 3)
        check_caches(runner)

        stepped.finish(runner)
        assert_caches_are_full(runner)
        assert experts.reads_disk == (ram_slots == RAM_FOR_SOME)
        traffic = runner.weights.traffic
        disk_bytes = traffic.streamed_bytes["disk"]
        assert_decodes(runner, expected, 5)
        check_caches(runner)
        assert (traffic.streamed_bytes["disk"] > disk_bytes) == experts.reads_disk


def test_once_ram_holds_every_expert_the_file_is_not_needed(tmp_path, stepped):
    path = write_disk_moe(tmp_path / "moe.gguf")
    expected = resident_logits(path, "emulated")
    with load_quickly(path, "emulated", RAM_FOR_ALL) as runner:
        assert_decodes(runner, expected, 1)
        stepped.finish(runner)
        os.truncate(path, 0)
        assert np.array_equal(run(runner, *PASSES), expected)


@pytest.mark.parametrize("backend", ["cpu", "emulated"])
def test_the_hottest_experts_by_the_saved_counts_come_first(
    disk_moe, monkeypatch, stepped, backend
):
    counts = np.random.default_rng(0).permutation(N_LAYER * N_EXPERT) + 1.0
    load_experts = cache.ExpertCache.load

    def load_with_counts(experts, floor, _, *arguments, **options):
        load_experts(experts, floor, counts.reshape(N_LAYER, N_EXPERT), *arguments, **options)

    monkeypatch.setattr(cache.ExpertCache, "load", load_with_counts)
    with load_quickly(disk_moe, backend) as runner:
        for _ in range(8):
            stepped.step(1)
            for pool in pools_of(runner):
                ranked = sorted(pool.experts.tolist(), key=lambda expert: -counts[expert])
                in_vram = held(pool.vram)
                in_ram = held(pool.ram)
                assert in_vram == set(ranked[: len(in_vram)])
                assert in_ram == set(ranked[len(in_vram) :][: len(in_ram)])
                assert not in_ram or not len(pool.vram.empty_slots)
        assert in_ram
        stepped.finish(runner)
        assert_caches_are_full(runner)


def test_the_fill_waits_for_a_pause_and_a_pass_waits_for_one_step_only(
    disk_moe, monkeypatch, stepped
):
    expected = resident_logits(disk_moe, "cpu")
    may_read = threading.Event()
    is_reading = threading.Event()

    def block(offset, nbytes):
        is_reading.set()
        assert may_read.wait(60)

    with load_quickly(disk_moe, "cpu") as runner, ThreadPoolExecutor(1) as engine:
        lock = runner._experts._lock
        before_host_reads(monkeypatch, block)
        with runner._experts.in_use():
            stepped.steps_allowed = np.inf
            assert not is_reading.wait(5 * fill._IDLE_S)
        assert is_reading.wait(60)

        # From here on no pause is long enough.
        monkeypatch.setattr(fill, "_IDLE_S", 1.0)
        decoded = engine.submit(assert_decodes, runner, expected)
        wait_until(lambda: lock._engine_depth)
        assert not decoded.done()
        may_read.set()
        decoded.result()
        assert stepped.steps_ended == 1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ram_slots", [RAM_FOR_SOME, RAM_FOR_ALL])
def test_a_long_prompt_ends_the_fill_if_ram_holds_every_expert(
    disk_moe, monkeypatch, stepped, backend, ram_slots
):
    prompt = max(PASSES, key=len)
    with load(disk_moe, backend) as resident:
        expected = run(resident, prompt)
    monkeypatch.setattr(cache, "_ROWS_THAT_END_A_FILL", len(prompt))
    with load_quickly(disk_moe, backend, ram_slots) as runner:
        run(runner, DECODE[0])
        assert np.array_equal(run(runner, prompt), expected)
        assert runner._experts.is_filling == (ram_slots == RAM_FOR_SOME)
        stepped.finish(runner)
        assert_caches_are_full(runner)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ram_slots", [RAM_FOR_SOME, RAM_FOR_ALL])
def test_the_fill_keeps_above_a_floor_that_moves(disk_moe, stepped, backend, ram_slots):
    expected = resident_logits(disk_moe, backend)
    with load_quickly(disk_moe, backend, ram_slots) as runner:
        max_floor = runner.plan.max_floor
        runner.pool._move_floor(0)
        stepped.step(7)
        slots_in_use = sum(len(held(pool.vram)) for pool in pools_of(runner))

        runner.pool.reserve(max_floor)
        assert sum(len(held(pool.vram)) for pool in pools_of(runner)) < slots_in_use
        below_floor = runner.pool.memory.rows(0, max_floor)
        runner.backend.from_host(np.zeros(max_floor, np.uint8), below_floor)
        stepped.finish(runner)
        assert not runner.backend.to_host(below_floor).any()
        assert_caches_are_full(runner)
        assert_decodes(runner, expected, 1)


@pytest.mark.parametrize("backend", ["cpu", "emulated"])
def test_closing_waits_for_the_step_under_way_and_starts_no_other(
    disk_moe, monkeypatch, stepped, backend
):
    may_read = threading.Event()
    is_reading = threading.Event()

    def block(offset, nbytes):
        is_reading.set()
        assert may_read.wait(60)

    with ExitStack() as model, ThreadPoolExecutor(1) as engine:
        runner = model.enter_context(load_quickly(disk_moe, backend))
        background_fill = runner._experts._background_fill
        before_host_reads(monkeypatch, block)
        stepped.steps_allowed = np.inf
        assert is_reading.wait(60)
        readers_closed = []
        close = reader.Reader.close

        def spy(closing_reader):
            readers_closed.append(closing_reader)
            close(closing_reader)

        monkeypatch.setattr(reader.Reader, "close", spy)
        closed = engine.submit(model.close)
        wait_until(background_fill._stop.is_set)
        wait([closed], timeout=0.1)
        closed_early = list(readers_closed)
        may_read.set()
        closed.result()
    assert readers_closed
    assert not closed_early
    assert stepped.steps_ended == 1
    background_fill.raise_any_error()


@pytest.mark.parametrize("backend", ["cpu", "emulated"])
def test_a_failed_read_of_the_fill_fails_the_next_pass(disk_moe, monkeypatch, stepped, backend):
    def fail(offset, nbytes):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with load_quickly(disk_moe, backend) as runner:
        with monkeypatch.context() as patch:
            before_host_reads(patch, fail)
            stepped.step(1)
        with pytest.raises(NtxError, match=re.escape(f"Reading {disk_moe} failed: Input/output")):
            run(runner, DECODE[0])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ram_slots", [RAM_FOR_SOME, RAM_FOR_ALL])
def test_ram_that_is_only_partly_pinned(disk_moe, monkeypatch, stepped, backend, ram_slots):
    expected = resident_logits(disk_moe, backend)
    pinned_slots = 40 if ram_slots == RAM_FOR_ALL else 10
    preparing = RamTier.preparing

    def prepare_under_a_limit(ram_tier):
        limit_pinning(ram_tier._backend, HEADROOM_BYTES + ram_for(disk_moe, pinned_slots))
        return preparing(ram_tier)

    monkeypatch.setattr(RamTier, "preparing", prepare_under_a_limit)
    reporter = Recorder()
    with load_quickly(disk_moe, backend, ram_slots, reporter=reporter) as runner:
        assert "of experts in RAM" in reporter.text
        # Experts that kernels cannot read in RAM are locked in VRAM, which needs full caches.
        assert runner._experts.is_filling == (ram_slots == RAM_FOR_SOME)
        assert_decodes(runner, expected)
        stepped.finish(runner)
        assert_decodes(runner, expected)


@pytest.mark.parametrize("will_pin", [False, True])
def test_the_ram_cache_is_faulted_in_only_to_be_pinned(tmp_path, monkeypatch, stepped, will_pin):
    """The CPU backend pins nothing, so its start does not wait for gigabytes of zeros."""
    touched = []
    monkeypatch.setattr("ntx_gds.weights.experts.ram_tier.touch", touched.append)
    if will_pin:
        monkeypatch.setattr(CpuBackend, "locks_pages", True)
    with load_quickly(write_disk_moe(tmp_path / "moe.gguf"), "cpu") as runner:
        ram_bytes = sum(pool.host.nbytes for pool in pools_of(runner))
    assert ram_bytes > 0
    assert sum(memory.nbytes for memory in touched) == (ram_bytes if will_pin else 0)
