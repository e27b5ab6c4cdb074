"""Implements GLM-5.3-Flash's indexer, which scores pools of a few tokens."""

from collections.abc import Sequence
from dataclasses import replace

from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.pooling import PoolDims, PoolWeights
from ntx_gds.backend.ops.projections import ProjectionDims, ProjectionOps
from ntx_gds.backend.ops.sparse import INDEX_NORM_EPS, IndexerDims, SparseOps
from ntx_gds.backend.tensor import Tensor
from ntx_gds.models.blocks.base import BranchIO, ForwardContext, Weights, linear
from ntx_gds.models.blocks.indexer import (
    Indexer,
    LowRankQuery,
    indexer_scratch,
    picks_view,
    read_indexer_dims,
)
from ntx_gds.models.blocks.pooling import MAX_POOL_TOKENS, Pooling
from ntx_gds.models.blocks.scratch import f32_view
from ntx_gds.models.metadata import Metadata, damaged
from ntx_gds.models.tensor_map import TensorMap


def read_pooled_indexer_dims(metadata: Metadata, q_lora_rank: int) -> IndexerDims:
    """Reads the indexer's sizes. The file counts its budget in tokens, and the result in pools."""
    dims = read_indexer_dims(metadata)
    ratio = metadata.size("attention.indexer.kpool", MAX_POOL_TOKENS, minimum=2)
    if dims.top_k % ratio:
        raise damaged(metadata.file, f"its indexer picks {dims.top_k} tokens in pools of {ratio}")
    if not metadata.flag("attention.indexer.kpool_select_tail", default=True):
        raise metadata.unsupported(
            "whose tokens do not attend to their own unfinished pool "
            "(attention.indexer.kpool_select_tail)"
        )
    return replace(
        dims,
        top_k=dims.top_k // ratio,
        ratio=ratio,
        expand=True,
        tail=True,
        q_input_dim=q_lora_rank,
    )


class PooledIndexer(Indexer):
    """Picks the tokens of the best pools, and those of the unfinished one. Nothing is rotated.

    A pool's key is the sum over its tokens of softmax(gate(h) + ape) * layer_norm(attn_k(h)), with
    a softmax for each channel. q = attn_q_b(q_input), and the heads' weights are proj(h).
    """

    def __init__(self, tensors: TensorMap, dims: IndexerDims) -> None:
        n_embd = tensors.n_embd
        q_dim = dims.n_head * dims.head_dim
        self._dims = dims
        self.op_dims = (dims, ProjectionDims(n_embd, 2 * dims.head_dim + dims.n_head))
        # The queries' buffer first holds the keys and the gates.
        self.scratch_dims = indexer_scratch(dims)._replace(
            index_q_dim=max(q_dim, 2 * dims.head_dim)
        )
        self.matvec_groups = (("indexer.attn_q_b",),)

        claimed = tensors.linear("indexer.attn_q_b", q_dim, dims.q_input_dim)
        claimed |= tensors.linear("indexer.attn_k", dims.head_dim, n_embd)
        claimed |= tensors.floats("indexer.k_norm.weight", dims.head_dim)
        claimed |= tensors.floats("indexer.k_norm.bias", dims.head_dim)
        claimed |= tensors.linear("indexer_compressor_gate", dims.head_dim, n_embd)
        claimed |= tensors.floats("indexer_compressor_ape.weight", dims.ratio, dims.head_dim)
        claimed |= tensors.linear("indexer.proj", dims.n_head, n_embd)
        self.claimed = claimed

        pool_dims = PoolDims(
            dims.head_dim, dims.ratio, gated=True, always_f16=True, value_norm_eps=INDEX_NORM_EPS
        )
        self._pooling = Pooling(pool_dims)
        self.include(self._pooling)

    def select(
        self,
        weights: Weights,
        ctx: ForwardContext,
        chunks: Sequence[Rows],
        io: BranchIO,
        q_input: LowRankQuery,
    ) -> Tensor:
        ops = ctx.ops_as(SparseOps)
        dims = self._dims
        picks = picks_view(ctx, dims)
        key_layer = linear(weights, "indexer.attn_k")
        gate_layer = linear(weights, "indexer_compressor_gate")
        head_layer = linear(weights, "indexer.proj")
        q_up = linear(weights, "indexer.attn_q_b")
        pool_weights = PoolWeights(
            value_norm=(weights["indexer.k_norm.weight"], weights["indexer.k_norm.bias"]),
            position_bias=weights["indexer_compressor_ape.weight"],
        )

        with self._pooling.use(ctx) as pooled_keys:
            for rows in chunks:
                keys_and_gates = f32_view(ctx.scratch.index_q, 2 * rows.size, dims.head_dim)
                keys = keys_and_gates.rows(0, rows.size)
                gates = keys_and_gates.rows(rows.size, rows.size)
                head_weights = f32_view(ctx.scratch.index_head_weights, rows.size, dims.n_head)
                layers = [(key_layer, keys), (gate_layer, gates), (head_layer, head_weights)]
                ctx.ops_as(ProjectionOps).project(rows.of(io.x), io.norm, layers)
                self._pooling.run(ctx, rows, pooled_keys, keys, gates, pool_weights)

                q = f32_view(ctx.scratch.index_q, rows.size, dims.n_head * dims.head_dim)
                ctx.ops.linear(rows.of(q_input.x), q_up, q, norm=q_input.norm)
                ops.select_keys(q, head_weights, pooled_keys, rows, dims, rows.of(picks))
        return picks
