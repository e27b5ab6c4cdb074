"""A prompt reads only the experts that it picks, in the file's order, and keeps the drive busy."""

from itertools import takewhile

import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cpu.moe import CpuMoeOps
from tests.support.backends import load, random_tokens, run
from tests.support.moe_models import ram_for, record_picks, vram_for
from tests.support.tiny import write_tiny

N_LAYER = 2
N_EXPERT = 96
TOP_K = 4
VRAM_SLOTS = 32


@pytest.fixture(scope="module")
def sparse_moe(tmp_path_factory):
    """Writes a MoE of which a short prompt leaves many experts out."""
    path = tmp_path_factory.mktemp("sparse") / "moe.gguf"
    sizes = {"layers": N_LAYER, "experts": N_EXPERT, "experts_used": TOP_K, "n_ff": 64}
    return write_tiny(path, arch="qwen3moe", types=Type.Q8_0, **sizes)


def record_reads(patch, runner):
    """Returns a list that collects (expert, file offset, read) for each read into VRAM."""
    cache = runner._experts
    expert_at = {}
    for expert in range(N_LAYER * N_EXPERT):
        for extent in cache._pools.extents[expert]:
            expert_at[extent.file_offset, extent.nbytes] = expert

    reads = []
    reader = cache._readers.to_vram
    start = reader.start

    def spy(path, offset, nbytes, out):
        read = start(path, offset, nbytes, out)
        reads.append((expert_at[offset, nbytes], offset, read))
        return read

    patch.setattr(reader, "start", spy)
    return reads


@pytest.mark.parametrize("ram_slots", [0, 80])
def test_only_picked_experts_are_read_and_in_the_order_of_the_file(
    sparse_moe, monkeypatch, ram_slots
):
    picked = record_picks(monkeypatch)
    ram = ram_for(sparse_moe, ram_slots)
    with load(sparse_moe, weight_budget=vram_for(VRAM_SLOTS), ram=ram) as runner:
        (pool,) = runner._experts._pools.all
        on_disk = set(pool.ram.missing(pool.vram.missing(pool.experts)).tolist())
        reads = record_reads(monkeypatch, runner)
        run(runner, random_tokens(24))

    assert len(on_disk - picked) > 20
    assert on_disk & picked <= {expert for expert, _, _ in reads} <= picked
    for layer in range(N_LAYER):
        offsets = [offset for expert, offset, _ in reads if expert // N_EXPERT == layer]
        assert len(offsets) > 3 * 10
        for matrix in range(3):  # Gate, up and down each have a tensor of their own.
            assert offsets[matrix::3] == sorted(set(offsets[matrix::3]))


def test_disk_reads_stay_in_flight_across_a_run_of_misses_in_ram(sparse_moe, monkeypatch):
    ram = ram_for(sparse_moe, 80)
    with load(sparse_moe, weight_budget=vram_for(VRAM_SLOTS), ram=ram) as runner:
        # Without use counts, each layer's first experts start in VRAM, and its next ones in RAM.
        (pool,) = runner._experts._pools.all
        in_ram = [expert for expert in range(N_EXPERT) if expert in pool.ram]
        reads = record_reads(monkeypatch, runner)
        add_experts = CpuMoeOps.add_experts
        groups = []

        def spy(ops, routing, weights, experts, *args):
            in_flight = {expert for expert, _, read in reads if read.in_flight}
            groups.append((experts, len(in_flight)))
            add_experts(ops, routing, weights, experts, *args)

        monkeypatch.setattr(CpuMoeOps, "add_experts", spy)
        run(runner, random_tokens(200))

    before_the_disk = takewhile(lambda group: group[0][-1] <= in_ram[-1], groups)
    depths = [depth for experts, depth in before_the_disk if experts[0] in in_ram]
    assert len(depths) > 2 * TOP_K
    assert min(depths) >= TOP_K
