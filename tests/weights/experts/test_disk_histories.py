"""Whatever passes, floor moves and drafts came before, the disk tier gives every expert's bytes."""

import time
from functools import cache

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cpu.core import as_array
from ntx_gds.report import Reporter
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.speculative.config import SpeculativeConfig
from ntx_gds.speculative.mtp import MtpDrafter
from ntx_gds.weights.experts import fill
from ntx_gds.weights.experts.cache import ExpertCache
from ntx_gds.weights.experts.eviction import NONE
from ntx_gds.weights.experts.expert_pass import ExpertAccess
from tests.support.architectures import write
from tests.support.backends import load, load_with_speculator, random_tokens, run
from tests.support.cores import configure_workers, force_share
from tests.support.disk_tier import (
    BACKENDS,
    N_LAYER,
    TOP_K,
    check_caches,
    load_on_disk,
    write_disk_moe,
)
from tests.support.moe_models import force_guesses
from tests.support.read_faults import ReadFaults
from tests.support.requests import make_requests
from tests.support.scripted_routing import load_scripted

pytestmark = pytest.mark.parametrize("backend", BACKENDS)

N_EXPERT = 32  # Some stay on disk even if each cache has room for the picks of four rows.
RESERVED = -2  # as in kernels/disk/ram_cache.cuh
PROMPT = random_tokens(17)
EVENTS = 20 * ["pass"] + 3 * ["floor move"] + 2 * ["pause", "check"] + ["prompt"]


@pytest.fixture(scope="module")
def wide_moe(tmp_path_factory):
    return write_disk_moe(tmp_path_factory.mktemp("wide-moe") / "moe.gguf", N_EXPERT)


@cache
def resident_prompt_logits(path, backend):
    with load(path, backend) as runner:
        return run(runner, PROMPT)


def record_stray_reads(faults, runner):
    """Returns a list that gets each read whose slot is another expert's as its bytes land.

    It looks straight at the kernels' tables, so it needs the emulator.
    """
    pools = runner._experts._pools
    device_cache = runner._experts._device_cache
    stray_reads = []

    def slot_and_holder(address):
        for layer, pool in enumerate(pools.by_layer):
            in_ram = device_cache.ram_slots(layer).slot_to_expert
            in_vram = device_cache.cache_state(layer).slot_to_expert
            ram_starts = [slot.ctypes.data for slot in pool.host]
            vram_starts = [slot.address for slot in pool.device_slots]
            for starts, holders in ((ram_starts, in_ram), (vram_starts, in_vram)):
                for start, holder in zip(starts, as_array(holders).tolist(), strict=True):
                    if 0 <= address - start < pool.layout.slot_bytes:
                        return start, holder
        return 0, NONE

    def check(call):
        start, holder = slot_and_holder(call.address)
        extents = pools.extents[holder] if holder >= 0 else []
        file_shifts = [file_offset - slot_offset for _, file_offset, _, slot_offset in extents]
        if holder != RESERVED and call.file_offset - (call.address - start) not in file_shifts:
            stray_reads.append(call)

    faults.before_read = check
    return stray_reads


def random_pass(rng, popularity):
    """Returns the picks and the guesses of 1 to 4 rows. About half of the guesses are right."""
    num_rows = rng.choice([1, 1, 1, 2, 3, 4])

    def draw():
        return [rng.choice(N_EXPERT, TOP_K, replace=False, p=popularity) for _ in range(num_rows)]

    # A pass may stop after any layer, or be the MTP layer alone, and so leave guesses open.
    first, last = sorted(rng.choice([0, 0, 1, N_LAYER - 1, N_LAYER - 1], 2, replace=False))
    picks = {layer: draw() for layer in range(first, last + 1)}
    guesses = {}
    for layer in range(1, N_LAYER):
        guesses[layer] = picks[layer] if layer in picks and rng.random() < 0.5 else draw()
    return picks, guesses


@pytest.mark.parametrize(
    ("seed", "ram_slots", "share", "to_vram", "quick_start"),
    [
        (0, 36, None, False, False),
        (1, 36, 0.5, True, False),
        (2, 39, 0.5, False, True),
        (3, None, None, False, True),
    ],
)
def test_random_histories(
    wide_moe, monkeypatch, backend, seed, ram_slots, share, to_vram, quick_start
):
    prompt_logits = resident_prompt_logits(wide_moe, backend)
    rng = np.random.default_rng(seed)
    faults = ReadFaults(monkeypatch, seed, max_delay_s=0.01, partial_share=0.2)
    configure_workers(monkeypatch)
    force_share(monkeypatch, share)
    monkeypatch.setattr(fill, "_STEP_BYTES", 1)
    options = {"ram_slots": ram_slots, "to_vram": to_vram, "quick_start": quick_start}

    with load_scripted(wide_moe, backend, slots=27, cores=bool(share), **options) as routing:
        runner = routing.runner
        stray_reads = record_stray_reads(faults, runner) if backend == "emulated" else []
        max_floor = runner.plan.max_floor
        slot_counts = set()
        popularity = rng.dirichlet(np.ones(N_EXPERT))
        for event in rng.permutation(EVENTS):
            if event == "pass":
                routing.run(*random_pass(rng, popularity))
            elif event == "floor move":
                is_high = runner.pool.floor > max_floor // 2
                runner.pool._move_floor(0 if is_high else max_floor)
            elif event == "prompt":
                runner.pool.reserve(max_floor)
                assert np.array_equal(run(runner, PROMPT), prompt_logits)
            elif event == "pause":  # Any fill takes a few steps, and the topic changes.
                time.sleep(3 * fill._IDLE_S)
                popularity = rng.dirichlet(np.ones(N_EXPERT))
            else:
                check_caches(runner)
            slot_counts.add(runner.plan.experts.vram_slots(runner.pool.floor))
        check_caches(runner)

        assert not stray_reads
        assert faults.calls
        assert len(slot_counts) > 1
        assert (runner.weights.traffic.cpu_bytes > 0) == bool(share)


def test_mtp_and_its_trees_read_the_disk_and_change_no_token(tmp_path, monkeypatch, backend):
    path = write(tmp_path, "glm4moe", Type.Q8_0, changes={"experts": 32, "experts_used": 2})
    config = SpeculativeConfig("mtp", 3)
    (expected,) = make_requests(path, [[1, 2]], 3)
    with load_with_speculator(path, backend, speculative=config) as (runner, speculator):
        EngineLoop(runner, speculator, Reporter()).complete([expected])

    ReadFaults(monkeypatch, max_delay_s=0.004)
    force_guesses(monkeypatch, 2)
    passes = []
    one_pass = ExpertCache.one_pass

    def spy(experts, access, rows, layers, **options):
        passes.append((access, rows, layers))
        return one_pass(experts, access, rows, layers, **options)

    monkeypatch.setattr(ExpertCache, "one_pass", spy)
    (drafted,) = make_requests(path, [[1, 2]], 3)
    with load_on_disk(path, backend, slots=24, ram_slots=30, speculative=config) as runner:
        speculator = config.speculator(runner, MtpDrafter(runner))
        EngineLoop(runner, speculator, Reporter()).complete([drafted])
        assert runner.weights.traffic.expert_uses["disk"] > 0
        check_caches(runner)
    assert drafted.output_ids == expected.output_ids
    assert {access for access, _, _ in passes} == {ExpertAccess.DEVICE_FETCH}
    assert any(layers == 1 for _, _, layers in passes)
    assert any(rows > 1 and layers > 1 for _, rows, layers in passes[1:])
