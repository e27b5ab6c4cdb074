"""Implements grouped-query attention. Its options are compile-time variants of the same kernels."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ntx_gds.backend.cuda.launch.attention import (
    FEW_QUERIES,
    MAX_QUERIES,
    MAX_WARP_DIM,
    MERGE_DIMS,
    attention_kernels,
    max_block_queries,
    rope_store_kernel,
)
from ntx_gds.backend.cuda.launch.base import WARP_SIZE, Limits
from ntx_gds.backend.cuda.launch.core import Epilogue, RopeHeads
from ntx_gds.backend.cuda.ops.core import CudaOps, check_size, pack_rope
from ntx_gds.backend.cuda.ops.gemm import gemm_needs
from ntx_gds.backend.cuda.ops.workspace import WorkspaceSizes
from ntx_gds.backend.cuda.source import NestedStruct
from ntx_gds.backend.ops.core import Dims, Linear, Rows
from ntx_gds.backend.ops.gqa import GqaDims, GqaOps, Temperature
from ntx_gds.backend.tensor import Tensor
from ntx_gds.sizes import ceil_div

_WORK = NestedStruct("attention/work.cuh", "Work")
_NO_TEMPERATURE = Temperature(scale=0.0, period=1)


class CudaGqaOps(CudaOps, GqaOps):
    """A layer takes a projection, an epilogue unless that is fused into it, and attention."""

    @staticmethod
    def needs(limits: Limits, dims: Dims, max_rows: int) -> Iterator[WorkspaceSizes]:
        for gqa in dims.all_extras(GqaDims):
            head_multiple = 16 if gqa.head_dim <= MAX_WARP_DIM else 64
            check_size("head size", gqa.head_dim, multiple_of=head_multiple, at_most=512)
            check_size("width of all heads", gqa.q_dim, multiple_of=32, at_most=1 << 16)
            check_size("number of heads to a KV head", gqa.group_size, at_most=MAX_QUERIES)
            yield gemm_needs(max_rows, dims.n_embd, sum(gqa.projected_dims))
            yield gemm_needs(max_rows, gqa.q_dim, dims.n_embd)
            # When attention splits the keys, each block leaves a partial result for each query.
            block_floats = max_block_queries(gqa) * (gqa.head_dim + 4)
            yield WorkspaceSizes(accumulators=limits.multiprocessors * block_floats)

    def project_qkv(
        self,
        gqa: GqaDims,
        x: Tensor,
        norm: Tensor | None,
        qkv: Sequence[Linear],
        qk_norms: tuple[Tensor, Tensor] | None,
        angles: Tensor | None,
        rows: Rows,
        cache: Tensor,
        out: Tensor,
        gates: Tensor | None = None,
    ) -> None:
        dims = self._dims
        rope_dim = 2 * angles.shape[1] if angles else 0
        rope = pack_rope(angles, rows, cache)
        # Norms and 8-bit scales span outputs that different warps compute, so they cannot be fused.
        spans_outputs = qk_norms or gqa.v_norm or dims.kv_type != "f16"
        is_plain = rope_dim == gqa.head_dim and not (gqa.gated or gqa.v_from_k)
        if is_plain and not spans_outputs:
            heads = RopeHeads(gqa.head_dim, dims.rope_neox)
            if self._try_matvec(x, norm, qkv, out, Epilogue.ROPE, rope, heads):
                return

        results = self._project(x, norm, qkv)
        kernel = rope_store_kernel(gqa, dims.kv_type, rope_dim, rope_neox=dims.rope_neox)
        num_heads = gqa.projected_dims[0] // gqa.head_dim + 2 * gqa.n_head_kv
        block_heads = kernel.threads // WARP_SIZE
        self._launcher.launch(
            kernel,
            (ceil_div(num_heads, block_heads), x.shape[0], 1),
            results=results,
            rope=rope,
            qk_norm_weights=qk_norms or (),
            q=out,
            eps=dims.eps,
            gates=gates,
        )

    def attention(
        self,
        gqa: GqaDims,
        q: Tensor,
        rows: Rows,
        cache: Tensor,
        out: Tensor,
        *,
        gates: Tensor | None = None,
        sinks: Tensor | None = None,
        picks: Tensor | None = None,
    ) -> None:
        # A row with picks shares its keys with no other row, so it is a tile by itself.
        num_tiles = rows.size if picks else rows.tiles.shape[0]
        tile_queries = gqa.group_size * (1 if picks else rows.tile_rows)
        max_picks = picks.shape[1] if picks else 0
        kernels = attention_kernels(
            self._limits,
            gqa,
            self._dims.kv_type,
            few_queries=picks is not None or tile_queries <= FEW_QUERIES,
            sinks=sinks is not None,
            gathered=picks is not None,
        )
        tile_parts = ceil_div(min(tile_queries, gqa.group_size * rows.size), kernels.block_queries)
        tile_blocks = tile_parts * gqa.n_head_kv
        splits = kernels.splits(self._limits, num_tiles * tile_blocks, max_picks or gqa.window)

        work = _WORK.pack(
            tiles=rows.tiles,
            sequences=rows.sequences,
            visible=rows.visible,
            gates=gates,
            out=out,
            partials=self._workspace.accumulators,
            mask_words=rows.tree_mask.shape[1],
            max_picks=max_picks,
            tile_blocks=tile_blocks,
            max_splits=splits,
        )
        temperature = gqa.temperature or _NO_TEMPERATURE
        self._launcher.launch(
            kernels.attend,
            (tile_blocks, num_tiles, splits),
            work=work,
            q=q,
            kv_cache=cache,
            page_bytes=cache.shape[1],
            page_table=rows.page_table,
            tree_mask=rows.tree_mask,
            positions=rows.positions,
            picks=picks,
            sinks=sinks,
            arrivals=self._workspace.arrivals,
            table_pitch=rows.page_table.shape[1],
            scale=_base_2_scale(gqa),
            temperature_scale=temperature.scale,
            temperature_period=temperature.period,
        )
        if kernels.merge and splits > 1:
            block_queries = min(tile_queries, kernels.block_queries)
            query_slices = block_queries * ceil_div(gqa.head_dim, MERGE_DIMS)
            self._launcher.launch(kernels.merge, (tile_blocks, num_tiles, query_slices), work=work)


def _base_2_scale(gqa: GqaDims) -> float:
    """Returns the factor on the scores of a softmax that uses exp2, as a float32 quotient."""
    return float(np.float32(math.log2(math.e)) / np.float32(1 / gqa.score_scale))
