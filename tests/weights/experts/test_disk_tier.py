"""Kernels have the native reader read their misses, and no cache, route or order changes a bit."""

import numpy as np
import pytest

from ntx_gds.weights.experts import disk_tier
from ntx_gds.weights.experts.host_fetch import HostFetcher
from tests.support.backends import run
from tests.support.cores import configure_workers, force_share
from tests.support.disk_tier import (
    BACKENDS,
    N_LAYER,
    PASSES,
    TOP_K,
    check_caches,
    load_on_disk,
    resident_logits,
)
from tests.support.moe_models import force_guesses
from tests.support.read_faults import ReadFaults


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("slots", "ram_slots", "guesses", "share", "to_vram"),
    [
        (15, 21, 0, None, False),
        (15, 21, 2, 0.5, False),
        (15, 0, 1, None, False),
        (18, 20, 2, 1.0, False),
        (15, 21, 2, 0.5, True),
        (18, 0, 0, None, True),
    ],
)
def test_late_and_reordered_reads_change_no_bit(
    disk_moe, monkeypatch, backend, slots, ram_slots, guesses, share, to_vram
):
    expected = resident_logits(disk_moe, backend)
    ReadFaults(monkeypatch, seed=slots + guesses, max_delay_s=0.004, partial_share=0.3)
    force_guesses(monkeypatch, guesses)
    configure_workers(monkeypatch)
    force_share(monkeypatch, share)
    host_rows = []
    fetch = HostFetcher.fetch

    def spy(fetcher, layer, topk_ids, prefetch):
        host_rows.append(len(topk_ids))
        return fetch(fetcher, layer, topk_ids, prefetch)

    monkeypatch.setattr(HostFetcher, "fetch", spy)
    options = {"slots": slots, "ram_slots": ram_slots, "to_vram": to_vram}
    with load_on_disk(disk_moe, backend, cores=bool(share), **options) as runner:
        assert np.array_equal(run(runner, *PASSES), expected)
        check_caches(runner)
        traffic = runner.weights.traffic
        assert traffic.disk_stall_s > 0
        assert (traffic.cpu_bytes > 0) == bool(share)
    assert host_rows == [17] * N_LAYER


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("to_vram", [False, True])
def test_the_stream_waits_where_a_kernel_has_given_up(disk_moe, monkeypatch, backend, to_vram):
    expected = resident_logits(disk_moe, backend)
    ReadFaults(monkeypatch, max_delay_s=0.02)
    monkeypatch.setattr(disk_tier, "PATIENCE_S", 0)
    force_guesses(monkeypatch, TOP_K)
    with load_on_disk(disk_moe, backend, to_vram=to_vram) as runner:
        assert np.array_equal(run(runner, *PASSES), expected)
        check_caches(runner)
