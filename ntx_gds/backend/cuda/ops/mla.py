"""Implements MLA as kernel launches, with the up-projections absorbed into q and the output.

Queries are projected into the latent space, attend to the cache as it is stored, and the results
are projected back.
"""

from collections.abc import Iterator

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch.base import Limits
from ntx_gds.backend.cuda.launch.mla import (
    FEW_QUERIES,
    MAX_QUERIES,
    MAX_SPLITS,
    LatentShape,
    mla_attention_kernel,
    mla_heads_kernel,
    mla_query_kernel,
    mla_store_kernel,
)
from ntx_gds.backend.cuda.ops.core import THREAD_VALUES, check_size, pack_rope
from ntx_gds.backend.cuda.ops.gemm import GemmResults, gemm_needs
from ntx_gds.backend.cuda.ops.sparse import CudaSparseOps, pack_latent_output
from ntx_gds.backend.cuda.ops.workspace import WorkspaceSizes
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops.core import Dims, Rows
from ntx_gds.backend.ops.mla import MlaDims, MlaOps, MlaWeights
from ntx_gds.backend.ops.sparse import Entries, IndexerDims, KeySource
from ntx_gds.backend.tensor import Tensor, bytes_of
from ntx_gds.sizes import ceil_div

# About this many queries are in the latent space at once, so a long chunk takes heads in groups.
_GROUP_QUERIES = 1 << 16
_BLOCK_TOKENS = 256  # In mla_heads, this many tokens share one dequantisation of a head's weights.


class CudaMlaOps(CudaSparseOps, MlaOps):
    """Adds MLA. For picked keys or a sliding window, it uses the base class's gathering kernel."""

    @staticmethod
    def needs(limits: Limits, dims: Dims, max_rows: int) -> Iterator[WorkspaceSizes]:
        mla = dims.extra(MlaDims)
        if not mla:
            return
        _check_supported(dims, mla)
        q_dim = dims.n_head * _qk_head_dim(dims, mla)
        yield gemm_needs(max_rows, dims.n_embd, (mla.q_lora_rank or q_dim) + dims.head_dim)
        if mla.q_lora_rank:
            yield gemm_needs(max_rows, mla.q_lora_rank, q_dim)
        yield gemm_needs(max_rows, dims.n_head * mla.v_head_dim, dims.n_embd)

        group_queries = min(
            max_rows * dims.n_head, max(_GROUP_QUERIES, max_rows * _head_step(dims))
        )
        split_queries = limits.multiprocessors * MAX_QUERIES
        q_nope_values = group_queries * mla.qk_nope_head_dim
        output_values = max(group_queries, split_queries) * dims.kv_lora_rank
        # Once q has been projected, the GEMM's input and cuBLAS's tile are free.
        yield WorkspaceSizes(
            f16_tile=group_queries * dims.head_dim,
            f16_inputs=max(q_nope_values, output_values),
            mla_softmax_stats=2 * split_queries,
            mla_q_lora=max_rows * mla.q_lora_rank,
        )

    def tile_rows(self, longest: int) -> int:
        if not self._dims.kv_lora_rank:
            return super().tile_rows(longest)
        return min(longest, MAX_QUERIES // min(self._dims.n_head, FEW_QUERIES))

    def mla(
        self,
        x: Tensor,
        norm: Tensor | None,
        weights: MlaWeights,
        angles: Tensor | None,
        rows: Rows,
        cache: Tensor,
        out: Tensor,
        *,
        q_lora: Tensor | None = None,
        picks: Tensor | None = None,
        window: int = 0,
    ) -> None:
        dims = self._dims
        mla = dims.extra(MlaDims)
        assert mla and not (angles and dims.rope_neox)
        q_results = self._project_and_store(
            x, norm, weights, pack_rope(angles, rows, cache), q_lora
        )

        k_up, v_up = _up_projections(weights, dims, mla)
        k_up_kernel = mla_heads_kernel(
            k_up.type,
            mla.qk_nope_head_dim,
            dims.kv_lora_rank,
            to_f16=True,
            transposed=isinstance(weights.up, Tensor),
        )
        v_up_kernel = mla_heads_kernel(v_up.type, dims.kv_lora_rank, mla.v_head_dim, to_f16=False)
        query_kernel = mla_query_kernel(dims, mla.qk_nope_head_dim)

        head_step = _head_step(dims)
        group_heads = max(1, _GROUP_QUERIES // (rows.size * head_step)) * head_step
        for first_head in range(0, dims.n_head, group_heads):
            num_heads = min(group_heads, dims.n_head - first_head)
            q_nope = self._workspace.f16_inputs
            q = self._workspace.f16_tile.view(0, (rows.size, num_heads, dims.head_dim), Type.F16)
            row_values = num_heads * _qk_head_dim(dims, mla)
            self._launcher.launch(
                query_kernel,
                (ceil_div(row_values, THREAD_VALUES * query_kernel.threads), rows.size, 1),
                results=q_results,
                cos_sin=angles,
                q_nope=q_nope,
                q=q,
                first_head=first_head,
                heads=num_heads,
                scale=weights.scale,
            )
            self._multiply_heads(k_up_kernel, k_up.rows(first_head, num_heads), q_nope, q)

            if picks or window:
                entries = Entries(cache, 0, dims.head_dim, dims.kv_type)
                source = KeySource(entries, window, picks)
                latents = self._gather(_latent_shape(dims), q, rows, [source], out=None)
            else:
                latents = self._attend_to_latents(q, rows, cache)
            out_offset = 4 * first_head * mla.v_head_dim
            group_out = out.view(out_offset, (rows.size, dims.n_head, mla.v_head_dim), Type.F32)
            self._multiply_heads(v_up_kernel, v_up.rows(first_head, num_heads), latents, group_out)

    def _project_and_store(
        self,
        x: Tensor,
        norm: Tensor | None,
        weights: MlaWeights,
        rope: bytes,
        q_lora: Tensor | None,
    ) -> GemmResults:
        """Stores the rows' latents and keys. Returns results whose first matrix is q."""
        num_rows = x.shape[0]
        if q_lora:
            layers = [weights.kv_down]
            projected_rank = 0
        else:
            layers = [weights.q_down[0] if weights.q_down else weights.q, weights.kv_down]
            projected_rank = weights.q.weight.shape[1] if weights.q_down else 0
            q_lora = self._workspace.mla_q_lora.view(0, (num_rows, projected_rank), Type.F32)

        results = self._project(x, norm, layers)
        self._launcher.launch(
            mla_store_kernel(self._dims, projected_rank, kv_matrix=len(layers) - 1),
            (num_rows, 1, 1),
            results=results,
            rope=rope,
            norm_weight=weights.kv_norm,
            q_lora=q_lora,
            eps=self._dims.eps,
        )
        if not weights.q_down:
            return results
        _, q_norm = weights.q_down
        return self._project(q_lora, q_norm, [weights.q])

    def _multiply_heads(self, kernel: Kernel, matrices: Tensor, x: Tensor, out: Tensor) -> None:
        """Multiplies each head of x by its own matrix.

        It writes the leading heads of out[row, head, value], and their leading values.
        """
        num_tokens, out_heads, head_pitch = out.shape
        output_blocks = kernel.constexprs["OUTPUTS"] // kernel.constexprs["BLOCK_OUTPUTS"]
        self._launcher.launch(
            kernel,
            (output_blocks, matrices.shape[0], ceil_div(num_tokens, _BLOCK_TOKENS)),
            weights=matrices,
            x=x,
            out=out,
            head_bytes=matrices.row_bytes,
            token_pitch=out_heads * head_pitch,
            head_pitch=head_pitch,
            tokens=num_tokens,
        )

    def _attend_to_latents(self, q: Tensor, rows: Rows, cache: Tensor) -> Tensor:
        """Returns the buffer of the results, FP16 [row, head, kv_lora_rank]. It may be q's."""
        num_heads = q.shape[1]
        num_tiles = rows.tiles.shape[0]
        block_queries = FEW_QUERIES if rows.tile_rows * num_heads <= FEW_QUERIES else MAX_QUERIES
        block_heads = block_queries // rows.tile_rows
        head_blocks = ceil_div(num_heads, block_heads)
        splits = self._limits.multiprocessors // (head_blocks * num_tiles)
        splits = max(1, min(MAX_SPLITS, splits))

        partials = self._workspace.f16_inputs
        softmax_stats = self._workspace.mla_softmax_stats
        self._launcher.launch(
            mla_attention_kernel(self._limits, self._dims, block_queries),
            (head_blocks, num_tiles, splits),
            q=q,
            kv_cache=cache,
            page_bytes=cache.shape[1],
            tiles=rows.tiles,
            page_table=rows.page_table,
            visible=rows.visible,
            tree_mask=rows.tree_mask,
            out=partials,
            softmax_stats=softmax_stats,
            table_pitch=rows.page_table.shape[1],
            mask_words=rows.tree_mask.shape[1],
            rows=rows.size,
            heads=num_heads,
            block_heads=block_heads,
        )
        if splits == 1:
            return partials
        self._merge_splits(
            _latent_shape(self._dims),
            rows.size * num_heads,
            splits,
            pack_latent_output(q, num_heads),
        )
        return q


def _check_supported(dims: Dims, mla: MlaDims) -> None:
    rope_dim = dims.head_dim - dims.kv_lora_rank
    check_size("latent size", dims.kv_lora_rank, multiple_of=64, at_most=512)
    check_size("rotated part of a key", rope_dim, multiple_of=32, at_most=64)
    check_size("unrotated part of a key", mla.qk_nope_head_dim, multiple_of=32, at_most=512)
    check_size("value size", mla.v_head_dim, multiple_of=32, at_most=512)
    check_size("query rank", mla.q_lora_rank, multiple_of=32, at_most=1 << 16)
    check_size("width of all heads", dims.n_head * mla.v_head_dim, multiple_of=32, at_most=1 << 16)


def _latent_shape(dims: Dims) -> LatentShape:
    return LatentShape(dims.head_dim, dims.kv_lora_rank)


def _head_step(dims: Dims) -> int:
    """Returns the number of which a group's heads are a multiple.

    Rows that pick their keys share none, so a block's queries must all be heads of one row.
    """
    return MAX_QUERIES if dims.extra(IndexerDims) else FEW_QUERIES


def _qk_head_dim(dims: Dims, mla: MlaDims) -> int:
    """Returns the size of a head's query, before it is projected into the latent space."""
    rope_dim = dims.head_dim - dims.kv_lora_rank
    return mla.qk_nope_head_dim + rope_dim


def _up_projections(weights: MlaWeights, dims: Dims, mla: MlaDims) -> tuple[Tensor, Tensor]:
    """Returns the matrices for keys and for values, by head.

    If the file joins the two, both tensors keep the joined shape, which gives their pitch by head.
    """
    if not isinstance(weights.up, Tensor):
        return weights.up
    joined = weights.up
    k_bytes = bytes_of(joined.type, mla.qk_nope_head_dim * dims.kv_lora_rank)
    return joined, joined.view(k_bytes, joined.shape, joined.type)
