"""Provides a small MoE, and memory budgets that give its expert cache a chosen size."""

import random
from functools import cache

import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cpu.backend import CpuReader
from ntx_gds.backend.cpu.core import as_bytes
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.runner.expert_prefetch import PrefetchTrial
from ntx_gds.weights.experts.host_fetch import HostFetcher
from tests.support.backends import one_slot
from tests.support.tiny import write_tiny

N_LAYER = 4
N_EXPERT = 12
TOP_K = 3
TOTAL_EXPERTS = N_LAYER * N_EXPERT


def _weight_type(name):
    """Gives the model two sizes of expert, with slices that start at unaligned offsets."""
    return Type.Q5_0 if name.startswith(("blk.1.ffn_down", "blk.2.ffn_down")) else Type.Q8_0


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    return write_tiny(
        tmp_path_factory.mktemp("moe") / "moe.gguf",
        arch="qwen3moe",
        types=_weight_type,
        shards=3,
        tied=True,
        layers=N_LAYER,
        experts=N_EXPERT,
        experts_used=TOP_K,
        n_ff=96,
    )


def vram_for(num_slots):
    """Returns a `weight_budget` for `load` that holds all units, and about so many experts."""

    def weight_budget(model):
        stacks = model.expert_layers
        expert_bytes = num_slots * sum(stack.slot_bytes for stack in stacks) // len(stacks)
        unit_bytes = sum(unit.nbytes for unit in model.units)
        return model.head.nbytes + unit_bytes + expert_bytes + 2 * 4096

    return weight_budget


def min_vram(model):
    """Serves as a `weight_budget` for `load` so small that the units stream as well."""
    largest_unit = max(unit.nbytes for unit in model.units)
    return one_slot(model) + largest_unit + 4 * model.expert_layers[0].slot_bytes


def ram_for(path, num_slots):
    """Returns a RAM budget that holds about so many experts."""
    return num_slots * Decoder(open_gguf(path)).expert_layers[0].slot_bytes


def force_guesses(patch, guesses_per_row=TOP_K):
    """Has decode from disk guess so many experts of the next layer, whatever a trial would show."""
    patch.setattr(PrefetchTrial, "guesses_per_row", guesses_per_row)


def record_accesses(experts):
    """Returns a list that collects the `ExpertAccess` of each pass of an expert cache."""
    accesses = []
    one_pass = experts.one_pass

    def spy(access, *arguments, **options):
        accesses.append(access)
        return one_pass(access, *arguments, **options)

    experts.one_pass = spy
    return accesses


def delay_reads(patch, seed):
    """Leaves each piece of a read as garbage until a random time, or until it is waited for."""
    rng = random.Random(seed)
    pending = []
    start = CpuReader._start_piece

    def delayed(reader, path, offset, nbytes, out, at):
        if pending and rng.random() < 0.3:
            rng.choice(pending[-20:])()
        as_bytes(out)[at : at + nbytes] = 0x7E
        pending.append(cache(lambda: start(reader, path, offset, nbytes, out, at)()))
        return pending[-1]

    patch.setattr(CpuReader, "_start_piece", delayed)


def record_fills(patch):
    """Returns a list that collects each expert that the host starts to load into VRAM."""
    filled = []
    fill_slot = HostFetcher._fill_slot

    def spy(fetcher, pool, slot, copied, expert, targets):
        filled.append(expert)
        fill_slot(fetcher, pool, slot, copied, expert, targets)

    patch.setattr(HostFetcher, "_fill_slot", spy)
    return filled


def record_picks(patch):
    """Returns a set that collects each expert that a router selects while the host fetches."""
    picked = set()
    fetch = HostFetcher.fetch

    def spy(fetcher, layer, topk_ids, prefetch):
        picked.update((layer * fetcher._pools.n_expert + topk_ids).ravel().tolist())
        return fetch(fetcher, layer, topk_ids, prefetch)

    patch.setattr(HostFetcher, "fetch", spy)
    return picked
