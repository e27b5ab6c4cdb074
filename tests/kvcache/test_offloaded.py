"""A KV cache in RAM gives the bits of one in VRAM, and moves no more than it must."""

from collections import Counter
from contextlib import closing
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.backend.cpu.backend import CpuBackend, CpuStream
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.kvcache import offloaded
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner import workload
from ntx_gds.planner.capacity import Capacity
from ntx_gds.planner.fit import make_plan
from ntx_gds.planner.workload import BatchWorkload
from ntx_gds.report import Reporter
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.runtime import Runtime
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.speculative.config import SpeculativeConfig
from tests.support.architectures import write
from tests.support.backends import (
    GPU,
    half_resident,
    load,
    load_with_speculator,
    random_tokens,
    run,
)
from tests.support.deferred import DeferredBackend
from tests.support.machines import limit_pinning
from tests.support.recorder import Recorder
from tests.support.requests import CONTEXT, assert_same_answers, finish, make_requests
from tests.support.small_model import SIZES
from tests.support.tiny import write_tiny

PASSES = random_tokens(37), [5], [6], random_tokens(30, seed=1), [7]


@pytest.mark.slow
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("backend", ["cpu", "emulated", GPU])
def test_the_logits_are_the_same_bits(small, backend, kv_type):
    with load(small, backend, kv_type=kv_type) as runner:
        expected = run(runner, *PASSES)
    with load(small, backend, kv_type=kv_type, kv_in_ram=True) as runner:
        assert np.array_equal(run(runner, *PASSES), expected)


@pytest.mark.parametrize("shape", [{"layers": 1}, {"layers": 4, "experts": 4}])
def test_one_layer_and_a_moe(tmp_path, shape):
    path = write_tiny(tmp_path / "m.gguf", **shape, **SIZES)
    with load(path) as resident, load(path, DeferredBackend(0), kv_in_ram=True) as in_ram:
        assert np.array_equal(run(in_ram, *PASSES), run(resident, *PASSES))


def crowd(small, backend, drafter, **options):
    """Answers many requests, with shared prefixes, preemptions, spilled pages and draft trees."""
    tree_nodes = None if drafter == "none" else 6
    if drafter == "model":
        drafter = Decoder(open_gguf(small))
    speculative = SpeculativeConfig(drafter, tree_nodes)
    options |= {
        "context": CONTEXT,
        "sequences": 6,
        "shared_pages": 12,
        "prefill_rows": 0,
        "speculative": speculative,
    }
    with load_with_speculator(small, backend, **options) as (runner, speculator):
        prefix_cache = PrefixCache(runner.pages, runner.kv, spill_pages=40)
        engine = EngineLoop(runner, speculator, Reporter(), prefix_cache)
        answers = list(finish(engine, make_requests(small)))
        answers += finish(engine, make_requests(small, max_tokens=3))
        assert engine.preemptions
    return answers


@pytest.fixture(scope="module")
def resident_crowd(small):
    return cache(lambda drafter: crowd(small, "cpu", drafter))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("drafter", ["none", "lookup", "model", "self"])
def test_a_crowd_with_delayed_work_and_streamed_weights(
    small, resident_crowd, monkeypatch, drafter, seed
):
    monkeypatch.setattr(offloaded, "_MAX_GAP_BYTES", seed * 5000)
    monkeypatch.setattr(offloaded, "_SLAB_BYTES_PER_CACHE", 1 + seed * 9000)
    streamed = crowd(
        small, DeferredBackend(seed), drafter, kv_in_ram=True, weight_budget=half_resident
    )
    assert_same_answers(streamed, resident_crowd(drafter))


@pytest.mark.gpu
def test_a_crowd_on_the_gpu(small):
    assert_same_answers(crowd(small, "gpu", "model", kv_in_ram=True), crowd(small, "gpu", "model"))


@pytest.mark.parametrize("stream", ["compute", "copy"])
def test_a_missing_fence_is_noticed(small, stream):
    with load(small) as runner:
        expected = run(runner, *PASSES)

    def survives(seed):
        backend = DeferredBackend(seed)
        getattr(backend, stream).wait = lambda event: None
        with load(small, backend, kv_in_ram=True) as runner:
            return np.array_equal(run(runner, *PASSES), expected)

    assert not all(map(survives, range(6)))


def test_a_pass_uploads_its_own_old_pages_and_downloads_its_new_slots(small, monkeypatch):
    moved = Counter()
    upload = CpuStream.upload
    download = CpuStream.download

    def counted_upload(stream, source, out):
        moved[stream] += source.nbytes
        upload(stream, source, out)

    def counted_download(stream, source, out):
        moved["down"] += source.nbytes
        download(stream, source, out)

    monkeypatch.setattr(offloaded, "_MAX_GAP_BYTES", 0)
    monkeypatch.setattr(CpuStream, "upload", counted_upload)
    monkeypatch.setattr(CpuStream, "download", counted_download)

    def slots_moved(sequence, count):
        slot_bytes = runner.kv.page_bytes / PAGE_SIZE
        batch = Batch()
        batch.append(runner.pages, sequence, random_tokens(count))
        moved.clear()
        runner.forward(batch)
        return moved[runner.backend.copy] / slot_bytes, moved["down"] / slot_bytes

    with load(small, sequences=2, kv_in_ram=True) as runner:
        first = CachedSequence()
        second = CachedSequence()
        assert slots_moved(first, 32) == (0, 32)
        assert slots_moved(second, 70) == (16, 70)
        assert slots_moved(first, 1) == (48, 1)


@settings(derandomize=True)
@given(st.sets(st.integers(0, 60)), st.integers(0, 5))
def test_runs_cover_the_numbers_and_bridge_only_short_gaps(numbers, gap):
    runs = offloaded._merge_into_runs(np.array(sorted(numbers), int), gap)
    bridged = {n for a in numbers for b in numbers if b - a <= gap + 1 for n in range(a, b + 1)}
    assert [n for first, size in runs for n in range(first, first + size)] == sorted(bridged)


def test_a_job_that_outgrows_vram_says_where_its_cache_is(small, resident_crowd, monkeypatch):
    monkeypatch.setattr(workload, "pass_timer", lambda *_: lambda plan, rows: 1.0)
    reporter = Recorder()
    settings = Settings(model=str(small), context=CONTEXT, vram="4MiB", backend="cpu")
    runtime = Runtime(settings, reporter)
    with runtime.engine(BatchWorkload(100, 6, 90)) as engine:
        assert engine.runner.backend.used_bytes() <= 4 << 20 < engine.runner.plan.kv_ram_bytes
        assert_same_answers(finish(engine, make_requests(small)), resident_crowd("none")[:9])
    assert "takes up to 4.5 MiB of RAM" in reporter.text


def test_a_cache_that_ram_cannot_hold_is_not_planned(small):
    with pytest.raises(NtxError, match="KV cache"), load(small, kv_in_ram=True, ram=4096):
        pass


@pytest.mark.parametrize("name", ["qwen35", "gpt-oss", "deepseek2"])
def test_every_kind_of_cache_can_be_in_ram(tmp_path, name):
    path = write(tmp_path, name)
    with load(path) as resident, load(path, DeferredBackend(1), kv_in_ram=True) as in_ram:
        assert np.array_equal(run(in_ram, *PASSES), run(resident, *PASSES))


@pytest.mark.parametrize("kv_in_ram", [False, True])
def test_two_layers_can_share_a_cache(small, kv_in_ram):
    """The last layer overwrites the first one's entries, so every later pass sees the sharing."""

    def logits(backend, *, shares, kv_in_ram=False):
        model = Decoder(open_gguf(small))
        if shares:
            last_attention, _ = model._layers[-1]
            last_attention._branch._cache = model.caches[0]
            del model.caches[-1]
        with backend:
            plan = make_plan(model, backend, Capacity(256, kv_in_ram=kv_in_ram), None, None)
            with closing(ModelRunner(model, backend, plan, "auto", Reporter())) as runner:
                return run(runner, *PASSES)

    expected = logits(CpuBackend(Reporter()), shares=True)
    assert np.array_equal(logits(DeferredBackend(2), shares=True, kv_in_ram=kv_in_ram), expected)
    assert not np.array_equal(logits(CpuBackend(Reporter()), shares=False), expected)


def test_ram_is_pinned_only_as_it_fills(small, monkeypatch):
    monkeypatch.setattr(offloaded, "_SLAB_BYTES_PER_CACHE", 1)
    with load(small, context=4096, kv_in_ram=True) as runner:
        pinned = limit_pinning(runner.backend, 1 << 60)
        run(runner, random_tokens(5 * PAGE_SIZE))
        assert sum(pinned.pieces.values()) == 5 * runner.kv.page_bytes
