"""Whatever the caches hold, the logits are the same bits, and no more is read than must be."""

import os
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.backend.cpu.backend import CpuBackend
from ntx_gds.backend.ops.moe import HALF_LIFE
from ntx_gds.errors import NtxError
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.capacity import Capacity
from ntx_gds.planner.plan import make_plan
from ntx_gds.report import Reporter
from ntx_gds.runner.batch import Batch
from ntx_gds.weights.experts.eviction import UseCounts
from ntx_gds.weights.experts.host_fetch import HostFetcher
from tests.support.backends import error, load, logits_of, random_tokens, run
from tests.support.deferred import DeferredBackend
from tests.support.moe_models import ALL, LAYERS, USED, least, ram_for, room_for
from tests.support.tiny import write_tiny

PASSES = random_tokens(20), *([token] for token in random_tokens(8, seed=1)), [1, 2]


@pytest.fixture(scope="module")
def expected(moe):
    with load(moe) as runner:
        logits = run(runner, *PASSES)
        assert runner.plan.is_resident and set(runner.weights.traffic.expert_uses) == {"vram"}
        return logits


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(4, ALL), st.integers(0, ALL), st.integers(0, 99))
def test_any_cache_sizes_with_delayed_work(moe, expected, slots, ram_slots, seed):
    with load(
        moe, DeferredBackend(seed), room=room_for(slots), ram=ram_for(moe, ram_slots)
    ) as runner:
        assert np.array_equal(run(runner, *PASSES), expected)
        assert np.array_equal(run(runner, *PASSES), expected)  # now warm
        plan = runner.plan
        assert runner.backend.used_bytes() <= plan.vram_budget and plan.ram_bytes <= plan.ram_budget


@pytest.mark.parametrize("ram", [None, 0, 1 << 20])
def test_the_least_vram_streams_attention_too(moe, expected, ram):
    with load(moe, DeferredBackend(1), room=least, ram=ram) as runner:
        assert runner.plan.placement.slots and np.array_equal(run(runner, *PASSES), expected)


def test_a_refusal_names_the_least_budget(moe):
    model = Decoder(open_gguf(moe))
    with CpuBackend(Reporter()) as backend:
        with pytest.raises(NtxError, match="too small") as caught:
            make_plan(model, backend, Capacity(256), 1 << 10, 0)
        mib = int(re.search(r"Use --vram (\d+)MiB", str(caught.value))[1])
        assert make_plan(model, backend, Capacity(256), mib << 20, 0).vram_bytes <= mib << 20
        with pytest.raises(NtxError, match="too small"):
            make_plan(model, backend, Capacity(256), (mib - 1) << 20, 0)


@pytest.mark.parametrize("fence", ["loaded", "released", "on-the-host"])
def test_a_missing_fence_is_noticed(moe, expected, monkeypatch, fence):
    def survives(seed):
        backend = DeferredBackend(seed)
        with load(
            moe, backend, room=room_for(5), ram=0 if fence == "on-the-host" else None
        ) as runner:
            if fence == "on-the-host":
                monkeypatch.setattr(backend.copy, "sync", lambda: None)
            else:
                (backend.compute if fence == "loaded" else backend.copy).wait = lambda event: None
            return np.array_equal(run(runner, *PASSES), expected)

    assert not all(survives(seed) for seed in range(6))


@pytest.fixture
def fills(monkeypatch):
    counted, fill = Counter(), HostFetcher._fill

    def counting(cache, pool, slot, copied, expert, spared):
        counted[expert] += 1
        return fill(cache, pool, slot, copied, expert, spared)

    monkeypatch.setattr(HostFetcher, "_fill", counting)
    return counted


@pytest.mark.parametrize("slots", [4, 9, 30])
def test_a_prompt_of_several_chunks_reads_each_expert_at_most_once(moe, fills, monkeypatch, slots):
    with load(moe) as runner:
        whole = run(runner, random_tokens(100))
    monkeypatch.setattr(CpuBackend, "chunk_rows", 16)
    with load(moe, room=room_for(slots), ram=0) as runner:
        assert error(run(runner, random_tokens(100)), whole) < 5e-3
    assert set(fills.values()) == {1} and len(fills) >= ALL - slots - 2


def test_a_prompt_leaves_the_decode_set_cached(moe, fills):
    with load(moe, room=room_for(LAYERS * USED + 2 * USED + 1), ram=0) as runner:
        for tokens in ([7], [7], random_tokens(200)):
            run(runner, tokens)
        assert len(fills) > ALL // 2
        fills.clear()
        run(runner, [7])
    assert not fills


def test_ram_holds_what_vram_lacks(moe):
    """Together they have just room for all, so a RAM that kept second copies would send reads to the disk."""
    with load(moe, room=room_for(ALL // 2 + 1), ram=ram_for(moe, ALL // 2 + 2)) as runner:
        run(runner, *([token] for token in random_tokens(60)))
        uses = runner.weights.traffic.expert_uses
        assert all(pool.ram < pool.experts for pool in runner.plan.experts.pools)
    assert uses["ram"] > 100 and uses["disk"] == 0 and uses.total() == 60 * LAYERS * USED


def test_batched_equals_alone(moe):
    prompts = [random_tokens(length, seed=length) for length in (1, 17, 6)]
    with load(moe, room=room_for(9), sequences=3, context=32) as runner:
        alone, batch = np.stack([run(runner, prompt)[-1] for prompt in prompts]), Batch()
        rows = [batch.append(runner.pages, CachedSequence(), prompt)[-1] for prompt in prompts]
        runner.forward(batch)
        assert error(logits_of(runner, rows), alone) < 5e-3


def test_a_failed_read_stops_the_pass(tmp_path):
    path = write_tiny(tmp_path / "m.gguf", experts=8, n_ff=64)
    with load(path, room=room_for(4), ram=0) as runner, pytest.MonkeyPatch.context() as patch:
        runner._embedding.load(lambda nbytes: None)

        def broken(*arguments):
            raise OSError(5, "Input/output error")

        patch.setattr(os, "preadv", broken)
        with pytest.raises(NtxError, match="m.gguf failed: Input/output error"):
            run(runner, random_tokens(20))


@pytest.mark.parametrize("slots", [2 * USED + 2, ALL // 2])
def test_the_device_keeps_the_books_as_the_host_would(moe, monkeypatch, slots):
    def outcome():
        with load(moe, room=room_for(slots)) as runner:
            run(
                runner,
                *PASSES,
                *([token] for token in random_tokens(30)),
                random_tokens(20),
                [3],
                [4],
            )
            runner.weights.traffic.settle()
            return (
                runner._experts._loan.passes,
                runner.weights.traffic.expert_uses,
                runner._experts.counts(),
            )

    monkeypatch.setattr("ntx_gds.weights.experts.device_fetch._LONGEST_LOAN", 7)
    passes, uses, counts = outcome()
    monkeypatch.setattr(CpuBackend, "map_for_kernels", lambda *_: None)
    host_passes, host_uses, host_counts = outcome()
    assert (passes, host_passes) == (2, 0) and counts == pytest.approx(host_counts, rel=1e-4)
    assert uses.total() == host_uses.total() and uses["ram"] == pytest.approx(
        host_uses["ram"], rel=0.03
    )


def test_decoding_from_ram_asks_nothing_of_the_host(moe, expected, monkeypatch):
    with load(moe, room=room_for(ALL // 2)) as runner:
        replayed, replay = [], runner.backend.run_graph
        monkeypatch.setattr(
            runner.backend,
            "replay",
            lambda key, work, **how: replayed.append(key) or replay(key, work),
        )
        assert np.array_equal(run(runner, *PASSES), expected)
    assert [rows.size for (rows,) in replayed] == [len(tokens) for tokens in PASSES[1:]] and len(
        set(replayed)
    ) == 2


def test_counts_halve_in_a_half_life():
    uses = UseCounts(np.array([8.0, 0, 0]))
    for _ in range(HALF_LIFE):
        uses.start_pass()
    uses.add(np.array([0, 1]), np.array([1, 0.25]))
    assert uses.counts() == pytest.approx([5, 0.25, 0])
