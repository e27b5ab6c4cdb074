"""A limit on pinning costs only the memory beyond it, and changes no logit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.backend.pinning import HEADROOM_BYTES, pinning
from ntx_gds.io.host_memory import host_array
from ntx_gds.sizes import MIB
from tests.support.backends import GPU, half_resident, load, make_backend, random_tokens, run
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
    with pinning(backend, "rows", reporter) as pinner:
        is_one_piece = pinner.pin_rows(rows)

    fits = num_rows <= limit_rows
    assert sum(pinned.pieces.values()) == min(num_rows, limit_rows) * ROW_BYTES
    assert len(pinned.pieces) <= 2 * num_rows.bit_length()
    assert is_one_piece == fits
    assert ("refused to pin" in reporter.text) != fits
    assert backend.pin(host_array(HEADROOM_BYTES))  # KvikIO's buffers still fit.


def test_a_limit_on_each_call_leaves_nothing_pageable():
    backend = make_backend("cpu")
    backend.pin = lambda memory: memory.nbytes <= 500 * MIB
    rows = host_array(2000 * MIB).reshape(2000, MIB)
    reporter = Recorder()
    with pinning(backend, "rows", reporter) as pinner:
        assert not pinner.pin_rows(rows)
    assert pinner.pageable_bytes == 0
    assert not reporter.text


def test_a_tiny_limit_is_left_to_the_libraries():
    backend = make_backend("cpu")
    pinned = limit_pinning(backend, HEADROOM_BYTES - 1)
    reporter = Recorder()
    with pinning(backend, "rows", reporter) as pinner:
        pinner.pin_rows(host_array(2 * MIB).reshape(2, MIB))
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
@pytest.mark.parametrize("contents", ["weights", "experts", "KV cache"])
def test_half_pinned_memory_gives_the_same_bits(larger, larger_moe, contents, backend_name):
    path, options = {
        "weights": (larger, {"weight_budget": half_resident}),
        "experts": (larger_moe, {"weight_budget": vram_for(TOTAL_EXPERTS // 2)}),
        "KV cache": (larger, {"kv_in_ram": True, "kv_type": "q8_0", "context": 1008}),
    }[contents]
    backend = make_backend(backend_name)
    unlimited = limit_pinning(backend, 1 << 60)
    with load(path, backend, **options) as runner:
        expected = run(runner, *PASSES)
        half_bytes = runner.plan.ram_bytes // 2
        limit_bytes = sum(unlimited.pieces.values()) - half_bytes

    backend = make_backend(backend_name)
    limited = limit_pinning(backend, HEADROOM_BYTES + limit_bytes)
    reporter = Recorder()
    with load(path, backend, reporter=reporter, **options) as runner:
        assert np.array_equal(run(runner, *PASSES), expected)
    assert limit_bytes - half_bytes // 3 < sum(limited.pieces.values()) <= limit_bytes + MIB
    assert reporter.text.count(f"of {contents} in RAM. That part crosses PCIe more slowly") == 1
