"""Blocks share one set of scratch buffers."""

from itertools import permutations

from ntx_gds.backend.arena import Arena
from ntx_gds.models.blocks.scratch import ScratchDims, declare_scratch, largest_scratch_dims


def test_each_buffer_takes_the_largest_need_in_any_order():
    needs = [ScratchDims(q_dim=512), ScratchDims(q_dim=128, attn_gate_dim=128), ScratchDims()]
    for order in permutations(needs):
        assert largest_scratch_dims(order) == ScratchDims(q_dim=512, attn_gate_dim=128)


def test_a_buffer_that_no_block_needs_takes_no_memory():
    arena = Arena()
    scratch = declare_scratch(arena, ScratchDims(q_dim=64), max_rows=1000, chunk_rows=8)
    assert arena.nbytes == scratch.q.nbytes == 8 * 64 * 4
