"""Declares what a model runner holds on the device besides weights and the ops' workspace.

The plan measures these declarations, and the runner allocates them, so the two cannot disagree.
"""

from dataclasses import dataclass

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.arena import Arena
from ntx_gds.backend.ops.core import LOGIT_ROWS, PAGE_SIZE, TILE_FIELDS
from ntx_gds.backend.tensor import Tensor
from ntx_gds.kvcache.offloaded import LAYERS_ON_DEVICE
from ntx_gds.models.blocks.base import Weights
from ntx_gds.models.blocks.scratch import BlockScratch, declare_scratch
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.capacity import Capacity
from ntx_gds.sizes import ceil_div
from ntx_gds.weights.experts.device_fetch import ExpertCacheBuffers, declare_cache_buffers

MASK_WORD_BITS = 32  # A row's tree mask is uploaded as words of so many bits.
STATE_FIELDS = 2  # A sequence uploads its recurrent state's slot and its tree's first record.
_ROW_FIELDS = 3  # A row uploads its position, its KV slot and how many positions it sees.


@dataclass(frozen=True)
class RecurrentBuffers:
    """Holds the float32 memory of all recurrent layers, one layer after another."""

    states: Tensor  # [layer * sequence, state]
    records: Tensor  # [layer * tree node, record]


@dataclass(frozen=True)
class RunnerBuffers:
    """Holds the runner's buffers, which all lie in one allocation."""

    kv: Tensor  # [layer * KV slot, byte]
    recurrent: RecurrentBuffers | None
    kv_scratch: Tensor  # [KV slot, byte]: slots and pages pass through it when they move
    x: Tensor  # float32 [row, n_embd]: the residual stream
    block_scratch: BlockScratch
    expert_cache: ExpertCacheBuffers | None
    cos_sin: Tensor  # float32 [position, pair, (cos, sin)]: the RoPE table
    embeddings: Tensor  # [chunk row, n_embd], in the file's type
    metadata: Tensor  # int32: what `upload_metadata` sends
    indices: Tensor  # int32: the rows for `copy_rows`, or the records of a tree's path
    head_input: Tensor  # float32 [LOGIT_ROWS, n_embd]: rows of x that are not consecutive
    logits: Tensor  # float32 [LOGIT_ROWS, vocab_size]
    scales: Weights  # one float32 for each of the architecture's own scales


def declare_kv(arena: Arena, model: Decoder, capacity: Capacity) -> Tensor:
    num_layers = LAYERS_ON_DEVICE if capacity.kv_in_ram else len(model.kv_blocks)
    num_slots = num_layers * capacity.pages * PAGE_SIZE
    return arena.take((num_slots, model.dims.kv_slot_bytes), Type.I8)


def declare_recurrent(arena: Arena, model: Decoder, capacity: Capacity) -> RecurrentBuffers | None:
    if not model.recurrent_blocks:
        return None
    num_layers = len(model.recurrent_blocks)
    dims = model.recurrent_blocks[0].dims  # All recurrent layers of a model have the same.
    return RecurrentBuffers(
        states=arena.take((num_layers * capacity.sequences, dims.state_floats), Type.F32),
        records=arena.take((num_layers * capacity.tree_nodes, dims.record_floats), Type.F32),
    )


def declare_buffers(
    arena: Arena, model: Decoder, capacity: Capacity, chunk_rows: int
) -> RunnerBuffers:
    """Takes all of a runner's buffers. `chunk_rows` is the most rows that one op takes."""
    dims = model.dims
    stacks = model.expert_layers
    (embedding_table,) = model.embedding.tensors().values()
    num_positions = capacity.context + capacity.tree_nodes

    # Committing a tree moves KV slots, with a source and a target index for each. Only a shared
    # cache also moves whole pages, with an index for each layer.
    moved_layers = 0 if capacity.shared_pages is None else len(model.kv_blocks)
    moved_slots = max(capacity.tree_nodes, moved_layers * PAGE_SIZE)
    num_indices = max(LOGIT_ROWS, 2 * capacity.tree_nodes, moved_layers)

    return RunnerBuffers(
        kv=declare_kv(arena, model, capacity),
        recurrent=declare_recurrent(arena, model, capacity),
        kv_scratch=arena.take((moved_slots, dims.kv_slot_bytes), Type.I8),
        x=arena.take((capacity.rows, dims.n_embd), Type.F32),
        block_scratch=declare_scratch(arena, model.scratch_dims, capacity.rows, chunk_rows),
        expert_cache=declare_cache_buffers(arena, stacks) if stacks else None,
        cos_sin=arena.take((num_positions, model.rope.rotary_dim // 2, 2), Type.F32),
        embeddings=arena.take((chunk_rows, dims.n_embd), embedding_table.type),
        metadata=arena.take((_max_metadata_words(capacity),), Type.I32),
        indices=arena.take((num_indices,), Type.I32),
        head_input=arena.take((LOGIT_ROWS, dims.n_embd), Type.F32),
        logits=arena.take((LOGIT_ROWS, dims.vocab_size), Type.F32),
        scales={f"{name}.scale": arena.take((1,), Type.F32) for name in model.scales},
    )


def _max_metadata_words(capacity: Capacity) -> int:
    """Bounds what `upload_metadata` sends. At worst, every row is an attention tile of its own."""
    mask_words = ceil_div(capacity.tree_nodes, MASK_WORD_BITS)
    words_per_row = _ROW_FIELDS + mask_words + TILE_FIELDS
    words_per_sequence = STATE_FIELDS + capacity.pages_per_sequence
    return capacity.rows * words_per_row + capacity.sequences * words_per_sequence
