"""Loads a small MoE with experts on disk onto the CUDA ops, and checks what its caches hold."""

from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.ops.moe import HOST_SLOT, LOCATION_WORDS, SLOT_START
from ntx_gds.io.reader import ALIGNMENT
from ntx_gds.native.read_queue import ReadQueue
from ntx_gds.weights.experts.eviction import NONE
from tests.support.backends import (
    GPU,
    load,
    make_backend,
    random_tokens,
    run,
    skip_unless_cufile_opens,
)
from tests.support.cores import backend_with_cores
from tests.support.moe_models import ram_for, vram_for
from tests.support.read_faults import host_route
from tests.support.tiny import write_tiny

N_LAYER = 3
N_EXPERT = 16
TOP_K = 2

BACKENDS = ["emulated", GPU]
DECODE = [[token] for token in random_tokens(10)]
PASSES = [*DECODE[:6], [1, 2], random_tokens(17), *DECODE[6:], [3, 4]]


@pytest.fixture(scope="session")
def disk_moe(tmp_path_factory):
    return write_disk_moe(tmp_path_factory.mktemp("disk-moe") / "moe.gguf")


def write_disk_moe(path, n_expert=N_EXPERT):
    """Writes a MoE with two sizes of expert, which the emulator runs quickly."""
    return write_tiny(
        path,
        arch="qwen3moe",
        types=lambda name: Type.Q5_0 if name.startswith("blk.1.ffn_down") else Type.Q8_0,
        layers=N_LAYER,
        experts=n_expert,
        experts_used=TOP_K,
        n_ff=64,
    )


@contextmanager
def load_on_disk(
    path, backend_name, *, slots=12, ram_slots=21, cores=False, to_vram=False, **options
):
    """Yields a runner whose caches keep about so many slots.

    With `to_vram`, reads go straight to the pool: by cuFile on a GPU, and else by pread.
    """
    if to_vram and backend_name == "gpu":
        skip_unless_cufile_opens(path)
    open_backend = backend_with_cores if cores else make_backend
    backend = open_backend(backend_name, options.get("reporter"))
    backend.alloc_granularity = ALIGNMENT  # A tiny model would fit in what a GPU rounds up.
    # Under a sanitizer kernels read RAM slowly, which would leave the fetching to the host.
    backend.device_address_of = lambda memory, scratch: backend.mapped_address(memory)
    if to_vram and backend_name == "gpu":
        options["io"] = "gds"
    elif to_vram:
        backend.open_vram_route = lambda pool, io_path: host_route(pool)
    ram = None if ram_slots is None else ram_for(path, ram_slots)
    with load(path, backend, weight_budget=vram_for(slots), ram=ram, **options) as runner:
        runner.pool.reserve(runner.plan.max_floor)
        runner.pool.fit = lambda nbytes: None
        yield runner


@cache
def resident_logits(path, backend):
    """Returns the logits of PASSES with every expert in VRAM."""
    with load(path, backend) as runner:
        return run(runner, *PASSES)


def read_queue(runner):
    """Returns the queue in which the runner's kernels post. It lasts until the runner closes."""
    queue_memory = runner._experts._disk_tier._reader._native._kept_alive[0]
    return ReadQueue.from_buffer(queue_memory)


def check_caches(runner):
    """Asserts that every slot has its expert's bytes, and that the kernels' tables agree."""
    with runner._experts._lock.for_engine():  # A fill must not run meanwhile.
        _check_caches(runner)


def _check_caches(runner):
    experts = runner._experts
    pools = experts._pools
    has_table = experts._device_cache.passes > 0
    experts.counts()  # This brings the host's slot maps up to date.
    table = runner.backend.to_host(pools.locations).view(np.int32).reshape(-1, LOCATION_WORDS)
    for pool in pools.all:
        for slots in (pool.vram, pool.ram):
            holders = slots.slot_to_expert[slots.slot_to_expert != NONE]
            assert len(set(holders)) == len(holders)
        for expert in pool.experts.tolist():
            slot = pool.vram.expert_to_slot[expert]
            host_slot = pool.ram.expert_to_slot[expert]
            if has_table:
                assert table[expert, HOST_SLOT] == host_slot
                assert table[expert, SLOT_START] == (pool.slot_starts[slot] if slot >= 0 else NONE)
            if slot != NONE:
                _check_slot(pools, expert, runner.backend.to_host(pool.device_slots[slot]))
            if host_slot != NONE:
                _check_slot(pools, expert, pool.host[host_slot])


def _check_slot(pools, expert, memory):
    layer, index = divmod(expert, pools.n_expert)
    unit = pools.stacks[layer].unit(index)
    expected = np.zeros(unit.nbytes, np.uint8)
    for path, file_offset, nbytes, unit_offset in unit.extents:
        expected[unit_offset:][:nbytes] = np.fromfile(path, np.uint8, nbytes, offset=file_offset)
    for matrix in unit.tensors().values():
        span = slice(matrix.address, matrix.address + matrix.nbytes)
        assert np.array_equal(memory[span], expected[span]), f"expert {expert} is stale"
