"""Blocks keep their intermediate activations in these device buffers.

Blocks run one after another, so all layers share one set. Each buffer is sized for the block that
needs the most, and a block views it in its own shape.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.arena import Arena
from ntx_gds.backend.ops.moe import MAX_MATVEC_ROWS
from ntx_gds.backend.tensor import Tensor


class ScratchDims(NamedTuple):
    """Says how many values a block needs per row of each buffer. A 0 means that it needs none."""

    q_dim: int = 0
    attn_gate_dim: int = 0
    mla_out_dim: int = 0
    q_lora_rank: int = 0
    index_q_dim: int = 0
    index_heads: int = 0
    picks: int = 0
    delta_net_out_dim: int = 0
    moe_dim: int = 0
    top_k: int = 0
    mtp_dim: int = 0
    ngram_embedding_dim: int = 0
    ngram_key_dim: int = 0
    ngram_value_dim: int = 0
    branch_in_dim: int = 0
    branch_out_dim: int = 0
    stream_mixing_dim: int = 0


@dataclass(frozen=True)
class BlockScratch:
    """Holds the buffers, which are float32 but for ids and picks. An unneeded one is empty."""

    # These hold one chunk.
    q: Tensor  # [row, q_dim]: the queries, and then the attention's output
    attn_gates: Tensor  # [row, attn_gate_dim]
    mla_out: Tensor  # [row, mla_out_dim]
    index_q: Tensor  # [row, index_q_dim]: an indexer's queries
    index_head_weights: Tensor  # [row, index_heads]
    delta_net_out: Tensor  # [row, delta_net_out_dim]
    ngram_embeddings: Tensor  # [row, ngram_embedding_dim]
    ngram_keys: Tensor  # [row, ngram_key_dim]
    ngram_values: Tensor  # [row, ngram_value_dim]
    mtp_concat: Tensor  # [row, 2 * mtp_dim]: an embedding and a hidden state side by side

    # These hold the whole batch.
    branch_in: Tensor  # [row, branch_in_dim]: a branch's input, unless that is the residual stream
    branch_out: Tensor  # [row, branch_out_dim]: its output, likewise
    stream_mixing: Tensor  # [row, stream_mixing_dim]: how that is written to several streams
    q_lora: Tensor  # [row, q_lora_rank]: the low-rank query that MLA shares with its indexer
    picks: Tensor  # [row, picks]: an indexer's, which later layers may reuse
    mtp_hidden: Tensor  # [row, mtp_dim]
    moe_input: Tensor  # [row, moe_dim]: the normed residual stream
    topk_ids: Tensor  # [row, top_k]
    topk_weights: Tensor  # [row, top_k]
    shared_expert_gates: Tensor  # [row]

    expert_outputs: Tensor  # [row * top_k, moe_dim], for a pass of up to MAX_MATVEC_ROWS

    @property
    def carried(self) -> list[Tensor]:
        """Returns the buffers whose rows a layer hands on to later ones, beside the residual."""
        return [self.picks] if self.picks.nbytes else []


def largest_scratch_dims(needs: Iterable[ScratchDims]) -> ScratchDims:
    """Returns the largest need for each buffer."""
    needs_by_field = zip(*needs, strict=True)
    return ScratchDims(*(max(values) for values in needs_by_field))


def declare_scratch(
    arena: Arena, dims: ScratchDims, max_rows: int, chunk_rows: int
) -> BlockScratch:
    """Takes the buffers for batches of up to `max_rows` rows, in chunks of up to `chunk_rows`."""
    moe_rows = max_rows if dims.top_k else 0
    matvec_rows = min(max_rows, MAX_MATVEC_ROWS)
    return BlockScratch(
        q=arena.take((chunk_rows, dims.q_dim), Type.F32),
        attn_gates=arena.take((chunk_rows, dims.attn_gate_dim), Type.F32),
        mla_out=arena.take((chunk_rows, dims.mla_out_dim), Type.F32),
        index_q=arena.take((chunk_rows, dims.index_q_dim), Type.F32),
        index_head_weights=arena.take((chunk_rows, dims.index_heads), Type.F32),
        delta_net_out=arena.take((chunk_rows, dims.delta_net_out_dim), Type.F32),
        ngram_embeddings=arena.take((chunk_rows, dims.ngram_embedding_dim), Type.F32),
        ngram_keys=arena.take((chunk_rows, dims.ngram_key_dim), Type.F32),
        ngram_values=arena.take((chunk_rows, dims.ngram_value_dim), Type.F32),
        mtp_concat=arena.take((chunk_rows, 2 * dims.mtp_dim), Type.F32),
        branch_in=arena.take((max_rows, dims.branch_in_dim), Type.F32),
        branch_out=arena.take((max_rows, dims.branch_out_dim), Type.F32),
        stream_mixing=arena.take((max_rows, dims.stream_mixing_dim), Type.F32),
        q_lora=arena.take((max_rows, dims.q_lora_rank), Type.F32),
        picks=arena.take((max_rows, dims.picks), Type.I32),
        mtp_hidden=arena.take((max_rows, dims.mtp_dim), Type.F32),
        moe_input=arena.take((moe_rows, dims.moe_dim), Type.F32),
        topk_ids=arena.take((moe_rows, dims.top_k), Type.I32),
        topk_weights=arena.take((moe_rows, dims.top_k), Type.F32),
        shared_expert_gates=arena.take((moe_rows,), Type.F32),
        expert_outputs=arena.take((matvec_rows * dims.top_k, dims.moe_dim), Type.F32),
    )


def f32_view(buffer: Tensor, num_rows: int, row_dim: int) -> Tensor:
    """Returns the start of a buffer as a contiguous float32 [num_rows, row_dim]."""
    return Tensor(buffer.address, (num_rows, row_dim), Type.F32)
