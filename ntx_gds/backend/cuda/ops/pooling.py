"""Implements `PoolingOps` as kernel launches."""

from collections.abc import Iterator

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch.base import Limits
from ntx_gds.backend.cuda.launch.pooling import pool_kernel, shared_kv_heads_kernel
from ntx_gds.backend.cuda.ops.core import CudaOps, check_size, pack_rope
from ntx_gds.backend.cuda.ops.sparse import pack_row_table
from ntx_gds.backend.cuda.ops.workspace import WorkspaceSizes
from ntx_gds.backend.ops.core import Dims, Rows
from ntx_gds.backend.ops.pooling import PoolDims, PoolingOps, PoolWeights, SharedKVDims
from ntx_gds.backend.ops.sparse import Entries
from ntx_gds.backend.tensor import Tensor

_MAX_VALUES = 1024


class CudaPoolingOps(CudaOps, PoolingOps):
    """Adds the kernels that write pooled caches, and the window beside them."""

    @staticmethod
    def needs(limits: Limits, dims: Dims, max_rows: int) -> Iterator[WorkspaceSizes]:
        for pool in dims.all_extras(PoolDims):
            check_size("size of a pooled entry", pool.dim, multiple_of=32, at_most=_MAX_VALUES)
            yield WorkspaceSizes(accumulators=pool.ratio * pool.input_dim)
        for heads in dims.all_extras(SharedKVDims):
            check_size("head size", heads.head_dim, multiple_of=8, at_most=_MAX_VALUES)
            check_size("rotated part of a head", heads.rope_dim, multiple_of=4, at_most=_MAX_VALUES)

    def pool(
        self,
        values: Tensor,
        gates: Tensor | None,
        weights: PoolWeights,
        angles: Tensor | None,
        rows: Rows,
        cache: Entries,
        dims: PoolDims,
    ) -> None:
        assert cache.tree_pages
        raw_rows = rows.in_group(cache.tree_group)
        value_norm_weight, value_norm_bias = weights.value_norm or (None, None)
        position_bias = weights.position_bias
        if position_bias and position_bias.type != Type.F32:
            floats = self._workspace.accumulators.view(0, position_bias.shape, Type.F32)
            self.dequantize(position_bias, floats)
            position_bias = floats
        # Rows read each other's raw values, so only a lone row can take both steps at once.
        steps = [(True, True)] if rows.size == 1 else [(True, False), (False, True)]
        for store, pool in steps:
            kernel = pool_kernel(
                dims,
                cache.kv_type,
                store=store,
                pool=pool,
                value_norm=weights.value_norm is not None,
                norm=weights.norm is not None,
                rope_dim=2 * angles.shape[1] if angles else 0,
                rope_neox=self._dims.rope_neox,
            )
            self._launcher.launch(
                kernel,
                (rows.size, 1, 1),
                values=values,
                gates=gates,
                value_norm_weight=value_norm_weight,
                value_norm_bias=value_norm_bias,
                position_bias=position_bias,
                norm_weight=weights.norm,
                cos_sin=angles,
                rows=pack_row_table(rows),
                slot_mapping=rows.in_group(cache.group).slot_mapping,
                raw_slot_mapping=raw_rows.slot_mapping,
                raw_page_table=raw_rows.page_table,
                pages=cache.pages,
                raw_pages=cache.tree_pages,
                page_bytes=cache.pages.shape[1],
                raw_page_bytes=cache.tree_pages.shape[1],
                eps=self._dims.eps,
                value_norm_eps=dims.value_norm_eps,
            )

    def store_shared_kv(
        self, q: Tensor, kv: Tensor, kv_norm: Tensor, angles: Tensor, rows: Rows, cache: Entries
    ) -> None:
        head_dim = cache.values
        self._launcher.launch(
            shared_kv_heads_kernel(head_dim, 2 * angles.shape[1], cache.kv_type),
            (rows.size, q.shape[1] // head_dim + 1, 1),
            rope=pack_rope(angles, rows.in_group(cache.group), cache.pages),
            q=q,
            kv=kv,
            kv_norm_weight=kv_norm,
            eps=self._dims.eps,
        )
