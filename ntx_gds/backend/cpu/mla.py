"""Implements multi-head latent attention (MLA) in NumPy."""

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.core import as_array, queued
from ntx_gds.backend.cpu.entries import store_in_slots
from ntx_gds.backend.cpu.paged_attention import CpuPagedAttention
from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.mla import MlaOps, MlaWeights
from ntx_gds.backend.tensor import Tensor


class CpuMlaOps(CpuPagedAttention, MlaOps):
    """The specification of the ops in ops/mla.py."""

    @queued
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
        h = self._normed(x, norm)
        dims = self.dims
        rope_dim = dims.head_dim - dims.kv_lora_rank

        q_input = h
        if weights.q_down:
            q_down, q_norm = weights.q_down
            low_rank = as_array(q_lora) if q_lora else self._linear(q_down, h)
            q_input = self._rms_norm(low_rank, q_norm)
        q = self._linear(weights.q, q_input).reshape(len(h), dims.n_head, -1)
        q_nope, q_pe = np.split(q, [q.shape[-1] - rope_dim], axis=-1)

        kv = self._linear(weights.kv_down, h)[:, None]  # [row, 1, kv_lora_rank + rope_dim]
        latent, k_pe = np.split(kv, [dims.kv_lora_rank], axis=-1)
        latent = self._rms_norm(latent, weights.kv_norm)
        if angles:
            q_pe = self._rope(q_pe, angles)
            k_pe = self._rope(k_pe, angles)
        store_in_slots(np.concatenate([latent, k_pe], axis=-1), rows, cache, self.kv_type)

        # The up-projections are absorbed into q and the output, so the cache is never expanded.
        k_up, v_up = self._up_projections(weights, qk_nope_head_dim=q_nope.shape[-1])
        q_latent = _per_head_matmul(q_nope, k_up)
        q = np.concatenate([q_latent, q_pe], axis=-1)
        out_latent = self._attention(
            dims, q, rows, cache, scale=weights.scale, window=window, picks=picks
        )
        as_array(out)[:] = _per_head_matmul(out_latent, v_up.swapaxes(1, 2)).reshape(out.shape)

    def _up_projections(self, weights: MlaWeights, qk_nope_head_dim: int) -> tuple[Array, Array]:
        """Returns [head, qk_nope_head_dim, kv_lora_rank] and [head, v_head_dim, kv_lora_rank]."""
        if isinstance(weights.up, Tensor):
            k_up, v_up = np.split(self._dequantize_heads(weights.up), [qk_nope_head_dim], axis=1)
            return k_up, v_up
        k_b, v_b = weights.up
        return self._dequantize_heads(k_b).swapaxes(1, 2), self._dequantize_heads(v_b)

    def _dequantize_heads(self, matrices: Tensor) -> Array:
        heads, rows, columns = matrices.shape
        stacked = matrices._replace(shape=(heads * rows, columns))
        return self._dequantize(stacked).reshape(matrices.shape)


def _per_head_matmul(x: Array, matrices: Array) -> Array:
    """Multiplies [row, head, a] by [head, a, b], and returns [row, head, b]."""
    product: Array = x.swapaxes(0, 1) @ matrices
    return product.swapaxes(0, 1)
