"""Declares what a model runner holds on the device besides weights and the KV cache.

The plan measures these declarations, and the runner allocates them, so the two cannot disagree.
"""

from dataclasses import dataclass

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.arena import Arena
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import COPY_FIELDS, FEW_ROWS, LOGIT_ROWS, TILE_FIELDS
from ntx_gds.backend.ops.cores import HANDOFF_BYTES
from ntx_gds.backend.ops.states import StateBuffers
from ntx_gds.backend.tensor import Tensor
from ntx_gds.kvcache.layout import KVLayout
from ntx_gds.kvcache.pages import max_window_pages
from ntx_gds.kvcache.tree_commit import MAX_COPIES_PER_NODE
from ntx_gds.models.blocks.base import Module, Weights
from ntx_gds.models.blocks.scratch import BlockScratch, declare_scratch
from ntx_gds.models.blocks.tables import TableSpec
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.capacity import Capacity
from ntx_gds.sizes import ceil_div, round_up
from ntx_gds.weights.experts.device_fetch import ExpertCacheBuffers, declare_cache_buffers

MASK_WORD_BITS = 32  # A row's tree mask is uploaded as words of so many bits.
STATE_FIELDS = 2  # A sequence uploads its recurrent state's slot and its tree's first record.
ANGLES_ALIGNMENT = 4  # Each RoPE's table starts at a multiple of so many words.
WINDOW_STRIDE_STEP = 32  # A window group uploads a multiple of so many pages of its table.
_ROW_FIELDS = 4  # A row uploads its token, its sequence, its position, and how many it sees.


@dataclass(frozen=True)
class PassBuffers:
    """Holds a pass's activations. They keep nothing from one pass to the next."""

    x: Tensor  # float32 [row, residual_dim]: the residual stream
    block_scratch: BlockScratch


@dataclass(frozen=True)
class RunnerBuffers:
    """Holds the runner's buffers outside the VRAM pool, which all lie in one allocation."""

    recurrent: dict[Module, StateBuffers]
    short_pass: PassBuffers  # for up to FEW_ROWS rows
    expert_cache: ExpertCacheBuffers | None
    embeddings: Tensor  # [chunk row, n_embd], in the file's type
    table_rows: dict[TableSpec, Tensor]  # [row, values_per_token], likewise
    metadata: Tensor  # int32: what `upload_metadata` sends
    indices: Tensor  # int32: the rows for `copy_rows`, or what commits a tree's path
    head_input: Tensor  # float32 [LOGIT_ROWS, residual_dim]: rows of x that are not consecutive
    logits: Tensor  # float32 [LOGIT_ROWS, vocab_size]
    handoff: Tensor  # the kernels' notes on the work that they hand to the CPU's cores
    scales: Weights  # one float32 for each of the architecture's own scales


def declare_recurrent(
    arena: Arena, model: Decoder, capacity: Capacity
) -> dict[Module, StateBuffers]:
    by_block = {}
    for block, dims in model.recurrent_blocks.items():
        states = arena.take((capacity.sequences, dims.state_floats), Type.F32)
        records = arena.take((capacity.tree_nodes, dims.record_floats), Type.F32)
        by_block[block] = StateBuffers(states, records)
    return by_block


def declare_pass(arena: Arena, model: Decoder, num_rows: int, chunk_rows: int) -> PassBuffers:
    """Takes the buffers of a pass. `chunk_rows` is the most rows that one op takes."""
    scratch = declare_scratch(arena, model.scratch_dims, num_rows, min(num_rows, chunk_rows))
    x = arena.take((num_rows, model.residual_dim), Type.F32)
    return PassBuffers(x, scratch)


def declare_long_pass(
    arena: Arena, backend: Backend, model: Decoder, num_rows: int, chunk_rows: int
) -> tuple[PassBuffers, Tensor]:
    """Takes all that a pass of over FEW_ROWS rows needs of the VRAM pool, with the ops' workspace.

    The workspace's size decides how products are split. So it is the same for every long pass.
    """
    buffers = declare_pass(arena, model, num_rows, chunk_rows)
    workspace = arena.take((backend.long_workspace_bytes(model.dims, chunk_rows),), Type.I8)
    return buffers, workspace


def declare_buffers(
    arena: Arena, model: Decoder, capacity: Capacity, chunk_rows: int, layout: KVLayout
) -> RunnerBuffers:
    """Takes all of a runner's buffers outside the VRAM pool."""
    dims = model.dims
    stacks = model.expert_layers
    (embedding_table,) = model.embedding.tensors().values()
    max_copies = len(layout.stored_places) * capacity.tree_nodes * MAX_COPIES_PER_NODE
    num_indices = max(LOGIT_ROWS, 2 * COPY_FIELDS * max_copies)  # A copy's fields are int64.

    return RunnerBuffers(
        recurrent=declare_recurrent(arena, model, capacity),
        short_pass=declare_pass(arena, model, min(capacity.rows, FEW_ROWS), chunk_rows),
        expert_cache=declare_cache_buffers(arena, stacks, model.scratch_dims.top_k)
        if stacks
        else None,
        embeddings=arena.take((chunk_rows, dims.n_embd), embedding_table.type),
        table_rows={
            table: arena.take((capacity.rows, table.values_per_token), table.tensor.type)
            for table in model.tables
        },
        metadata=arena.take((_max_metadata_words(model, capacity, layout),), Type.I32),
        indices=arena.take((num_indices,), Type.I32),
        head_input=arena.take((LOGIT_ROWS, model.residual_dim), Type.F32),
        logits=arena.take((LOGIT_ROWS, dims.vocab_size), Type.F32),
        handoff=arena.take((HANDOFF_BYTES,), Type.I8),
        scales={f"{name}.scale": arena.take((1,), Type.F32) for name in model.scales},
    )


def _max_metadata_words(model: Decoder, capacity: Capacity, layout: KVLayout) -> int:
    """Bounds what `upload_metadata` sends. At worst, every row is an attention tile of its own."""
    mask_words = ceil_div(capacity.tree_nodes, MASK_WORD_BITS)
    num_groups = 1 + len(layout.windows)  # Each has a KV slot for a row.
    angle_words = sum(round_up(rope.rotary_dim, ANGLES_ALIGNMENT) for rope in model.ropes)
    words_per_row = angle_words + _ROW_FIELDS + num_groups + mask_words + TILE_FIELDS
    state_words = capacity.sequences * STATE_FIELDS
    return capacity.rows * words_per_row + state_words + _max_table_words(capacity, layout)


def _max_table_words(capacity: Capacity, layout: KVLayout) -> int:
    """Bounds the page tables, as runner/page_tables.py lays them out."""
    max_pages = capacity.pages_per_sequence
    num_windows = len(layout.windows)
    # A sequence's first row may be followed by a whole pass, and then by a draft tree.
    num_rows = capacity.rows + capacity.tree_nodes + 1
    window_pages = max_window_pages(layout.windows, num_rows)
    stride = min(round_up(window_pages, WINDOW_STRIDE_STEP), max_pages)
    # The check of an old prompt cache has rows all over one sequence.
    lone_sequence_words = (1 + num_windows) * max_pages
    return max(capacity.sequences * (max_pages + num_windows * stride), lone_sequence_words)
