"""RAM is a second cache, which is filled by the drive and by VRAM's evictions."""

import numpy as np
import pytest

from ntx_gds.weights.experts.cache import ExpertCache
from tests.support.disk_tier import (
    BACKENDS,
    N_EXPERT,
    TOP_K,
    check_caches,
    write_disk_moe,
)
from tests.support.scripted_routing import load_scripted

pytestmark = pytest.mark.parametrize("backend", BACKENDS)

LONE_LAYER = 1  # Its experts have their own size, and so their own pool.


def disk_uses(routing):
    return routing.runner.weights.traffic.expert_uses["disk"]


def cycle(routing, experts, rounds=1):
    """Has LONE_LAYER pick the experts in turn, so many times over."""
    for _ in range(rounds):
        for pair in np.reshape(experts, (-1, TOP_K)).tolist():
            routing.run({LONE_LAYER: [pair]})


def test_what_the_drive_delivers_is_not_read_again_while_it_is_hot(disk_moe, backend):
    with load_scripted(disk_moe, backend, slots=9, ram_slots=0) as routing:
        hot = routing.only_on_disk(LONE_LAYER)[:4]
        assert len(routing.in_vram(LONE_LAYER)) < len(hot)
        cycle(routing, hot, rounds=3)
        assert [read.expert - N_EXPERT for read in routing.commands()] == hot

        # Experts that are used once pass through the coldest slots.
        for _ in range(4):
            cycle(routing, routing.only_on_disk(LONE_LAYER)[:TOP_K])
        uses_before = disk_uses(routing)
        cycle(routing, hot)
        assert disk_uses(routing) == uses_before
        assert routing.runner.weights.traffic.expert_uses["ram"] > 0
        check_caches(routing.runner)


def test_a_cooling_expert_is_written_back_before_vram_drops_it(disk_moe, backend):
    with load_scripted(disk_moe, backend, slots=15, ram_slots=0) as routing:
        cooling = routing.in_vram(LONE_LAYER)[:4]
        assert not set(cooling) & routing.tiers(LONE_LAYER)[1]
        cycle(routing, cooling)
        cycle(routing, routing.only_in_ram(LONE_LAYER)[:4], rounds=4)

        # Nothing was read, so only a kernel can have put these in RAM.
        assert not routing.commands()
        written_back = sorted(set(cooling) & routing.tiers(LONE_LAYER)[1])
        assert written_back
        assert written_back[0] not in routing.in_vram(LONE_LAYER)
        cycle(routing, [written_back[0], routing.in_vram(LONE_LAYER)[0]])
        assert not routing.commands()
        check_caches(routing.runner)


@pytest.mark.parametrize("to_vram", [False, True])
def test_reads_die_out_if_both_caches_together_have_room(disk_moe, monkeypatch, backend, to_vram):
    monkeypatch.setattr(ExpertCache, "start_background_fill", lambda cache: None)
    rng = np.random.default_rng(0)
    options = {"slots": 30, "ram_slots": 43, "to_vram": to_vram, "quick_start": True}
    with load_scripted(disk_moe, backend, **options) as routing:
        pool = routing.runner._experts._pools.by_layer[LONE_LAYER]
        assert not pool.ram_holds_all
        assert N_EXPERT < pool.vram.num_slots + pool.ram.num_slots <= N_EXPERT + 4 * TOP_K
        for _ in range(5):
            cycle(routing, rng.permutation(N_EXPERT))
        assert disk_uses(routing) == N_EXPERT
        check_caches(routing.runner)


@pytest.mark.parametrize("to_vram", [False, True])
def test_vram_takes_up_a_new_topic_although_ram_has_no_room_for_the_old(tmp_path, backend, to_vram):
    path = write_disk_moe(tmp_path / "moe.gguf", n_expert=48)
    with load_scripted(path, backend, slots=60, ram_slots=0, to_vram=to_vram) as routing:
        num_slots = len(routing.in_vram(LONE_LAYER))
        topic = routing.only_on_disk(LONE_LAYER)[:16]
        assert len(routing.only_in_ram(LONE_LAYER)) < len(topic) < num_slots
        cycle(routing, topic, rounds=3)
        assert set(topic) <= set(routing.in_vram(LONE_LAYER))
        check_caches(routing.runner)


def test_duplicates_stay_few(disk_moe, backend):
    rng = np.random.default_rng(0)
    with load_scripted(disk_moe, backend, slots=21, ram_slots=0) as routing:
        for _ in range(24):
            cycle(routing, rng.choice(N_EXPERT, TOP_K, replace=False))
            in_vram, in_ram = routing.tiers(LONE_LAYER)
            assert len(in_vram & in_ram) <= 2 * TOP_K  # The layer's own reads come on top.
        assert disk_uses(routing) > len(in_vram)
