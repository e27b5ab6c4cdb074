"""A limit on pinning costs only the memory beyond it, and changes no logit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.backend.pinning import DRIVER_HEADROOM_BYTES, HEADROOM_BYTES, pinning
from ntx_gds.io.host_memory import host_array
from ntx_gds.kvcache import offloaded
from ntx_gds.sizes import MIB
from tests.support.backends import GPU, half_resident, load, make_backend, random_tokens, run
from tests.support.deferred import DeferredBackend
from tests.support.machines import limit_pinning
from tests.support.moe_models import TOTAL_EXPERTS, vram_for
from tests.support.recorder import Recorder
from tests.support.tiny import write_tiny

PASSES = [random_tokens(37), [5], [6], random_tokens(20, seed=1), [7]]
ROW_BYTES = 4096


@settings(max_examples=100, deadline=None, derandomize=True)
@given(num_rows=st.integers(1, 500), limit_rows=st.integers(0, 600))
def test_every_row_within_the_limit_is_pinned(num_rows, limit_rows):
    backend = make_backend("cpu")
    pinned = limit_pinning(backend, HEADROOM_BYTES + limit_rows * ROW_BYTES)
    rows = host_array(num_rows * ROW_BYTES).reshape(num_rows, ROW_BYTES)
    reporter = Recorder()
    with pinning(backend) as pinner:
        first_piece_rows = pinner.pin(rows)
    pinner.report(reporter, "rows")

    fits = num_rows <= limit_rows
    assert sum(pinned.pieces.values()) == min(num_rows, limit_rows) * ROW_BYTES
    assert len(pinned.pieces) <= 2 * num_rows.bit_length()
    assert first_piece_rows * ROW_BYTES == pinned.pieces.get(rows.ctypes.data, 0)
    assert (first_piece_rows == num_rows) == fits
    assert ("refused to pin" in reporter.text) != fits
    assert backend.pin(host_array(HEADROOM_BYTES))  # KvikIO's buffers still fit.


def test_a_limit_on_each_call_leaves_nothing_pageable():
    backend = make_backend("cpu")
    backend.pin = lambda memory: memory.nbytes <= 500 * MIB
    rows = host_array(2000 * MIB).reshape(2000, MIB)
    with pinning(backend) as pinner:
        assert pinner.pin_evenly([rows]) == [500]
    assert pinner.pageable_bytes == 0


def test_tables_share_a_limit_evenly_in_one_piece_each():
    backend = make_backend("cpu")
    pinned = limit_pinning(backend, HEADROOM_BYTES + 280 * ROW_BYTES)
    tables = [host_array(rows * ROW_BYTES).reshape(rows, ROW_BYTES) for rows in (100, 0, 300)]
    with pinning(backend) as pinner:
        assert pinner.pin_evenly(tables) == [70, 0, 210]
    assert len(pinned.pieces) == 2


def test_a_tiny_limit_is_left_to_the_libraries():
    backend = make_backend("cpu")
    pinned = limit_pinning(backend, HEADROOM_BYTES - 1)
    reporter = Recorder()
    with pinning(backend) as pinner:
        pinner.pin(host_array(2 * MIB).reshape(2, MIB))
    pinner.report(reporter, "rows")
    assert not pinned.pieces
    assert "refused to pin 2.0 MiB of the 2.0 MiB of rows" in reporter.text


@pytest.fixture(scope="module")
def larger_moe(tmp_path_factory):
    """Returns a MoE whose experts exceed a GPU's allocation granularity several times."""
    path = tmp_path_factory.mktemp("larger_moe") / "moe.gguf"
    return write_tiny(
        path, arch="qwen3moe", layers=4, experts=12, experts_used=3, n_embd=256, n_ff=768
    )


@pytest.mark.parametrize("backend_name", ["cpu", GPU])
@pytest.mark.parametrize("contents", ["weights", "experts"])
def test_half_pinned_memory_gives_the_same_bits(larger, larger_moe, contents, backend_name):
    path, options = {
        "weights": (larger, {"weight_budget": half_resident}),
        "experts": (larger_moe, {"weight_budget": vram_for(TOTAL_EXPERTS // 3)}),
    }[contents]
    backend = make_backend(backend_name)
    unlimited = limit_pinning(backend, 1 << 60)
    with load(path, backend, **options) as runner:
        # What a rising floor pins later may use the headroom, so only the load is compared.
        half_bytes = (runner.plan.ram_bytes - runner.plan.late_ram_bytes) // 2
        limit_bytes = sum(unlimited.pieces.values()) - half_bytes
        expected = run(runner, *PASSES)

    backend = make_backend(backend_name)
    limited = limit_pinning(backend, HEADROOM_BYTES + limit_bytes)
    reporter = Recorder()
    with load(path, backend, reporter=reporter, **options) as runner:
        assert limit_bytes - half_bytes // 3 < sum(limited.pieces.values()) <= limit_bytes + MIB
        assert np.array_equal(run(runner, *PASSES), expected)
    assert reporter.text.count(f"of {contents} in RAM. That part crosses PCIe more slowly") == 1


@pytest.mark.parametrize("backend_name", ["cpu", GPU])
def test_a_kv_cache_that_outgrows_the_limit_gives_the_same_bits(larger, monkeypatch, backend_name):
    monkeypatch.setattr(offloaded, "_SLAB_BYTES_PER_CACHE", 1)  # A slab is one page.
    passes = random_tokens(70), [1], [2]
    options = {"kv_in_ram": True, "kv_type": "q8_0"}
    with load(larger, backend_name, **options) as runner:
        expected = run(runner, *passes)

    reporter = Recorder()
    with load(larger, backend_name, reporter=reporter, **options) as runner:
        two_pages = 2 * runner.kv.page_bytes
        pinned = limit_pinning(runner.backend, DRIVER_HEADROOM_BYTES + two_pages)
        assert np.array_equal(run(runner, *passes), expected)
        assert sum(pinned.pieces.values()) == two_pages
    assert reporter.text.count("refused to pin more RAM for the KV cache") == 1


def check_locked_experts(path, open_backend, vram_slots, pinned_share):
    """Checks that the device still manages the cache, and never evicts a pageable expert."""
    passes = [*PASSES, *([token] for token in random_tokens(12, seed=2))]
    with load(path, open_backend(), weight_budget=vram_for(vram_slots)) as runner:
        expected = run(runner, *passes)
        limit_bytes = int(pinned_share * runner.plan.ram_bytes)

    backend = open_backend()
    pinned = limit_pinning(backend, HEADROOM_BYTES + limit_bytes)
    reporter = Recorder()
    with load(path, backend, weight_budget=vram_for(vram_slots), reporter=reporter) as runner:
        assert np.array_equal(run(runner, *passes), expected)
        assert runner._experts._device_cache.passes
        runner._experts.counts()  # This brings the host's slot maps up to date.
        for pool in runner._experts._pools.all:
            num_pinned = pinned.pieces[pool.host.ctypes.data] // pool.layout.slot_bytes
            pageable = pool.ram.slot_to_expert[num_pinned:]
            assert len(pageable)
            assert not len(pool.vram.missing(pageable))
    assert "That part stays in VRAM" in reporter.text


@pytest.mark.parametrize(("vram_slots", "pinned_share"), [(20, 0.95), (30, 0.7), (44, 0.5)])
def test_a_few_pageable_experts_stay_in_vram(moe, vram_slots, pinned_share):
    check_locked_experts(moe, lambda: DeferredBackend(vram_slots), vram_slots, pinned_share)


@pytest.mark.gpu
def test_a_few_pageable_experts_stay_in_a_gpus_vram(larger_moe):
    check_locked_experts(larger_moe, lambda: make_backend("gpu"), 30, 0.8)
