"""A KV cache in RAM gives the bits of one in VRAM, and moves no more than it must."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.backend.cpu.backend import CpuBackend, CpuStream
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.kvcache import offloaded as streamed_kv
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner import workload
from ntx_gds.planner.workload import BatchWorkload
from ntx_gds.report import Reporter
from ntx_gds.runner.batch import Batch
from ntx_gds.runtime import Runtime
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.speculative.config import SpeculativeConfig
from tests.support.backends import GPU, half, load, load_drafted, random_tokens, run
from tests.support.deferred import DeferredBackend
from tests.support.recorder import Recorder
from tests.support.requests import CONTEXT, assert_same, finish, generations
from tests.support.small_model import SIZES
from tests.support.tiny import write_tiny

PASSES = random_tokens(37), [5], [6], random_tokens(30, seed=1), [7]


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("backend", ["cpu", "emulated", GPU])
def test_the_logits_are_the_same_bits(small, backend, kv_type):
    with load(small, backend, kv_type=kv_type) as runner:
        expected = run(runner, *PASSES)
    with load(small, backend, kv_type=kv_type, kv_in_ram=True) as runner:
        assert np.array_equal(run(runner, *PASSES), expected)


@pytest.mark.parametrize("shape", [{"layers": 1}, {"layers": 4, "experts": 4}])
def test_one_layer_and_a_mixture(tmp_path, shape):
    path = write_tiny(tmp_path / "m.gguf", **shape, **SIZES)
    with load(path) as resident, load(path, DeferredBackend(0), kv_in_ram=True) as streamed:
        assert np.array_equal(run(streamed, *PASSES), run(resident, *PASSES))


def crowd(small, backend, drafter, **options):
    """With shared prefixes, preemptions, spilled pages and trees."""
    speculative = SpeculativeConfig(
        Decoder(open_gguf(small)) if drafter == "model" else drafter,
        None if drafter == "none" else 6,
    )
    options |= {
        "context": CONTEXT,
        "sequences": 6,
        "shared_pages": 12,
        "prefill_rows": 0,
        "speculative": speculative,
    }
    with load_drafted(small, backend, **options) as (runner, speculator):
        engine = EngineLoop(
            runner, speculator, Reporter(), PrefixCache(runner.pages, runner.kv, spill_pages=40)
        )
        answers = [*finish(engine, generations(small)), *finish(engine, generations(small, most=3))]
        assert engine.preemptions
    return answers


@pytest.fixture(scope="module")
def resident_crowd(small):
    return cache(lambda drafter: crowd(small, "cpu", drafter))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("drafter", ["none", "lookup", "model"])
def test_a_crowd_with_delayed_work_and_streamed_weights(
    small, resident_crowd, monkeypatch, drafter, seed
):
    monkeypatch.setattr(streamed_kv, "_BRIDGED_BYTES", seed * 5000)
    streamed = crowd(small, DeferredBackend(seed), drafter, kv_in_ram=True, room=half)
    assert_same(streamed, resident_crowd(drafter))


@pytest.mark.gpu
def test_a_crowd_on_the_gpu(small):
    assert_same(crowd(small, "gpu", "model", kv_in_ram=True), crowd(small, "gpu", "model"))


@pytest.mark.parametrize("stream", ["compute", "copy"])
def test_a_missing_fence_is_noticed(small, stream):
    with load(small) as runner:
        expected = run(runner, *PASSES)

    def survives(seed):
        getattr(backend := DeferredBackend(seed), stream).wait = lambda event: None
        with load(small, backend, kv_in_ram=True) as runner:
            return np.array_equal(run(runner, *PASSES), expected)

    assert not all(map(survives, range(6)))


def test_a_pass_uploads_its_own_old_pages_and_downloads_its_new_entries(small, monkeypatch):
    moved, upload, download = Counter(), CpuStream.upload, CpuStream.download
    monkeypatch.setattr(streamed_kv, "_BRIDGED_BYTES", 0)
    monkeypatch.setattr(
        CpuStream, "upload", lambda s, a, b: moved.update({s: a.nbytes}) or upload(s, a, b)
    )
    monkeypatch.setattr(
        CpuStream, "download", lambda s, a, b: moved.update(down=a.nbytes) or download(s, a, b)
    )

    def entries_moved(sequence, count):
        batch, entry_bytes = Batch(), runner.kv.page_bytes / PAGE_SIZE
        batch.append(runner.pages, sequence, random_tokens(count))
        moved.clear()
        runner.forward(batch)
        return moved[runner.backend.copy] / entry_bytes, moved["down"] / entry_bytes

    with load(small, sequences=2, kv_in_ram=True) as runner:
        first, second = CachedSequence(), CachedSequence()
        assert entries_moved(first, 32) == (0, 32)
        assert entries_moved(second, 70) == (16, 70)
        assert entries_moved(first, 1) == (48, 1)


@settings(derandomize=True)
@given(st.sets(st.integers(0, 60)), st.integers(0, 5))
def test_runs_cover_the_numbers_and_bridge_only_short_gaps(numbers, gap):
    runs = streamed_kv._runs(np.array(sorted(numbers), int), gap)
    bridged = {n for a in numbers for b in numbers if b - a <= gap + 1 for n in range(a, b + 1)}
    assert [n for first, size in runs for n in range(first, first + size)] == sorted(bridged)


def test_a_job_that_outgrows_vram_says_where_its_cache_is(small, resident_crowd, monkeypatch):
    monkeypatch.setattr(workload, "pass_timer", lambda *_: lambda plan, rows: 1.0)
    runtime = Runtime(
        Settings(model=str(small), context=CONTEXT, vram="4MiB", backend="cpu"),
        reporter := Recorder(),
    )
    with runtime.engine(BatchWorkload(100, 6, 90)) as engine:
        assert engine.runner.backend.used_bytes() <= 4 << 20 < engine.runner.plan.kv_ram_bytes
        assert_same(finish(engine, generations(small)), resident_crowd("none")[:9])
    assert "of 64 sequences takes 4.5 MiB of RAM" in reporter.text


def test_a_refused_pin_is_reported(small, monkeypatch):
    monkeypatch.setattr(CpuBackend, "pin", lambda *_: False)
    with load(small, kv_in_ram=True, reporter=(reporter := Recorder())):
        assert "refused to pin the KV cache" in reporter.text


@pytest.mark.parametrize("options", [{"speculative": SpeculativeConfig("self")}, {"ram": 4096}])
def test_what_cannot_stream_is_not_planned(small, options):
    with pytest.raises(NtxError, match="KV cache"), load(small, kv_in_ram=True, **options):
        pass
