"""Specifies attention over the paged KV cache in NumPy. GQA and MLA both build on it."""

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.core import CpuOps, as_array
from ntx_gds.backend.cpu.entries import slots_of
from ntx_gds.backend.cpu.formulas import attend
from ntx_gds.backend.cpu.kv_cache import kv_slots_of, picked_keys, unpack_kv, visibility
from ntx_gds.backend.ops.core import PAGE_SIZE, Dims, Rows
from ntx_gds.backend.tensor import Tensor

_MINUS_INFINITY = np.float32(-np.inf)


class CpuPagedAttention(CpuOps):
    """Has the step that native.py replaces with C."""

    def _attention(
        self,
        dims: Dims,
        q: Array,
        rows: Rows,
        cache: Tensor,
        *,
        scale: float,
        sinks: Array | None = None,
        window: int = 0,
        picks: Tensor | None = None,
    ) -> Array:
        """Returns [row, head, value], for a layer that has the heads of `dims`.

        A group is the query heads that share a KV head.
        """
        num_rows = len(q)
        group_size = dims.n_head // dims.n_head_kv
        v_dim = dims.kv_lora_rank or dims.head_dim
        q = q.reshape(num_rows, dims.n_head_kv, group_size, dims.head_dim)
        out = np.empty((num_rows, dims.n_head_kv, group_size, v_dim), np.float32)
        if sinks is not None:
            sinks = sinks.reshape(dims.n_head_kv, group_size, 1, 1)

        for first_row, tile_rows, sequence, num_keys, common_keys in as_array(rows.tiles):
            tile = slice(first_row, first_row + tile_rows)
            visible = as_array(rows.visible)[tile]
            mask = visibility(visible, as_array(rows.tree_mask)[tile], num_keys, window)
            if picks:
                mask = picked_keys(as_array(picks)[tile], num_keys)
            first_key = max(common_keys - window, 0) if window else 0
            kv_slots = kv_slots_of(as_array(rows.page_table)[sequence], first_key, num_keys)

            pages, offsets = np.divmod(kv_slots, PAGE_SIZE)
            kv = unpack_kv(slots_of(cache, dims.kv_slot_bytes)[pages, offsets], dims)
            kv = kv.transpose(1, 2, 0, 3)[:, :, None]  # [k or v, KV head, 1, key, head_dim]
            k = kv[0]
            v = kv[-1, ..., :v_dim]  # In MLA, this is the start of k.
            tile_q = q[tile].transpose(1, 2, 0, 3)  # [KV head, group, row, head_dim]

            scores = tile_q @ k.swapaxes(-1, -2) * np.float32(scale)  # [KV head, group, row, key]
            scores = np.where(mask[:, first_key:], scores, _MINUS_INFINITY)
            out[tile] = attend(scores, v, sinks).transpose(2, 0, 1, 3)
        return out.reshape(num_rows, dims.n_head, v_dim)
