"""Latent attention: queries move to the latent's space, attend to the cache as it is, and move back."""

import struct
from collections.abc import Iterator

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch import mla as latent_shapes
from ntx_gds.backend.cuda.launch.core import Limits
from ntx_gds.backend.cuda.launch.mla import FEW_QUERIES, MAX_QUERIES
from ntx_gds.backend.cuda.ops.core import CudaOps, Space, check_sizes, product_space
from ntx_gds.backend.cuda.ops.gemm import address
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops.attention import MlaDims, MlaOps, MlaWeights
from ntx_gds.backend.ops.core import Dims, Rows
from ntx_gds.backend.tensor import Tensor, bytes_of
from ntx_gds.sizes import ceil_div

_GROUP_QUERIES = 1 << 16  # in the latent's space at once, so a long chunk takes its heads in groups
_MAX_SPLITS = 64
_SLAB_TOKENS = 256  # that share one decoding of a head's weights


def _check_supported(dims: Dims, sizes: MlaDims) -> None:
    check_sizes(
        ("latent size", dims.kv_lora_rank, 64, 512),
        ("rotated part of a key", dims.head_dim - dims.kv_lora_rank, 32, 64),
        ("unrotated part of a key", sizes.qk_nope_head_dim, 32, 512),
        ("value size", sizes.v_head_dim, 32, 512),
        ("query rank", sizes.q_lora_rank, 32, 1 << 16),
        ("width of all heads", dims.heads * sizes.v_head_dim, 32, 1 << 16),
    )


def _group_heads(rows: int) -> int:
    return max(1, _GROUP_QUERIES // (rows * FEW_QUERIES)) * FEW_QUERIES


class CudaMlaOps(CudaOps, MlaOps):
    @staticmethod
    def needs(limits: Limits, dims: Dims, rows: int) -> Iterator[Space]:
        if not (sizes := dims.extra(MlaDims)):
            return
        _check_supported(dims, sizes)
        q_width = dims.heads * (sizes.qk_nope_head_dim + dims.head_dim - dims.kv_lora_rank)
        yield product_space(rows, dims.n_embd, (sizes.q_lora_rank or q_width) + dims.head_dim)
        if sizes.q_lora_rank:
            yield product_space(rows, sizes.q_lora_rank, q_width)
        yield product_space(rows, dims.heads * sizes.v_head_dim, dims.n_embd)
        queries = min(rows * dims.heads, max(_GROUP_QUERIES, rows * FEW_QUERIES))
        split_queries = limits.multiprocessors * MAX_QUERIES
        yield {
            # Once q has been multiplied, its input and cuBLAS's tile are free.
            "tile": (queries * dims.head_dim, Type.F16),
            "halves": (
                max(
                    queries * sizes.qk_nope_head_dim,
                    max(queries, split_queries) * dims.kv_lora_rank,
                ),
                Type.F16,
            ),
            "latent_totals": (2 * split_queries, Type.F32),
            "latent_low_rank": (rows * sizes.q_lora_rank, Type.F32),
        }

    def tile_rows(self, longest: int) -> int:
        if not self._dims.kv_lora_rank:
            return super().tile_rows(longest)
        return min(longest, MAX_QUERIES // min(self._dims.heads, FEW_QUERIES))

    def mla(
        self,
        x: Tensor,
        norm: Tensor,
        w: MlaWeights,
        angles: Tensor,
        rows: Rows,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        dims, sizes = self._dims, self._dims.extra(MlaDims)
        assert sizes and not dims.rope_neox
        products = self._project_latent(x, norm, w, angles, rows, cache, sizes.q_lora_rank)
        if isinstance(w.up, Tensor):
            keys_up = w.up
            values_up = w.up._replace(
                address=w.up.address
                + bytes_of(w.up.type, sizes.qk_nope_head_dim * dims.kv_lora_rank)
            )
        else:
            keys_up, values_up = w.up
        inward = latent_shapes.heads(
            keys_up.type,
            sizes.qk_nope_head_dim,
            dims.kv_lora_rank,
            to_halves=True,
            transposed=keys_up is w.up,
        )
        outward = latent_shapes.heads(
            values_up.type, dims.kv_lora_rank, sizes.v_head_dim, to_halves=False
        )
        query, group = latent_shapes.query(dims, sizes.qk_nope_head_dim), _group_heads(rows.size)

        for first in range(0, dims.heads, group):
            heads = min(group, dims.heads - first)
            plain = self._space["halves"]
            queries = self._space["tile"].view(0, (rows.size, heads, dims.head_dim), Type.F16)
            args = struct.pack(
                "4Q2if4x",
                *map(address, (angles, rows.positions, plain, queries)),
                first,
                heads,
                w.scale,
            )
            blocks = ceil_div(
                heads * (sizes.qk_nope_head_dim + dims.head_dim - dims.kv_lora_rank),
                4 * query.threads,
            )
            self._launch(query, (blocks, rows.size, 1), products + args)
            self._multiply_heads(inward, keys_up.rows(first, heads), plain, queries)
            means = self._attend_latents(queries, rows, cache)
            results = out.view(
                4 * first * sizes.v_head_dim, (rows.size, dims.heads, sizes.v_head_dim), Type.F32
            )
            self._multiply_heads(outward, values_up.rows(first, heads), means, results)

    def _project_latent(
        self,
        x: Tensor,
        norm: Tensor,
        w: MlaWeights,
        angles: Tensor,
        rows: Rows,
        cache: Tensor,
        q_rank: int,
    ) -> bytes:
        """Stores the rows' entries, and returns products whose first matrix is q."""
        products = self._products(x, norm, [w.q_down[0] if w.q_down else w.q, w.kv_down])
        low_rank = self._space["latent_low_rank"].view(0, (rows.size, q_rank), Type.F32)
        tensors = (angles, rows.positions, rows.slot_mapping, cache, w.kv_norm, low_rank)
        args = struct.pack("6Qf4x", *map(address, tensors), self._dims.eps)
        self._launch(latent_shapes.store(self._dims, q_rank), (rows.size, 1, 1), products + args)
        return self._products(low_rank, w.q_down[1], [w.q]) if w.q_down else products

    def _multiply_heads(self, chosen: Kernel, matrices: Tensor, x: Tensor, out: Tensor) -> None:
        """Writes the leading heads of out[row, head, value], and their leading values."""
        tokens, all_heads, pitch = out.shape
        args = struct.pack(
            "3Q4i",
            *map(address, (matrices, x, out)),
            matrices.row_bytes,
            all_heads * pitch,
            pitch,
            tokens,
        )
        self._launch(
            chosen,
            (
                chosen["OUTPUTS"] // chosen["BLOCK_OUTPUTS"],
                matrices.shape[0],
                ceil_div(tokens, _SLAB_TOKENS),
            ),
            args,
        )

    def _attend_latents(self, queries: Tensor, rows: Rows, cache: Tensor) -> Tensor:
        """Returns halves, [row, head, latent], which may lie over the queries."""
        heads, tiles = queries.shape[1], rows.tiles.shape[0]
        block_queries = FEW_QUERIES if rows.tile_rows * heads <= FEW_QUERIES else MAX_QUERIES
        block_heads = block_queries // rows.tile_rows
        blocks = ceil_div(heads, block_heads)
        splits = max(1, min(_MAX_SPLITS, self._limits.multiprocessors // (blocks * tiles)))
        means, totals = self._space["halves"], self._space["latent_totals"]
        tensors = (
            queries,
            cache,
            rows.tiles,
            rows.page_table,
            rows.visible,
            rows.tree_mask,
            means,
            totals,
        )
        counts = rows.page_table.shape[1], rows.tree_mask.shape[1], rows.size, heads, block_heads
        args = struct.pack("8Q5i4x", *map(address, tensors), *counts)
        self._launch(
            latent_shapes.attention(self._limits, self._dims, block_queries),
            (blocks, tiles, splits),
            args,
        )
        if splits == 1:
            return means
        args = struct.pack("3Qi4x", means.address, totals.address, queries.address, splits)
        self._launch(latent_shapes.merge(self._dims), (rows.size * heads, 1, 1), args)
        return queries
