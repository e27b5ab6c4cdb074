"""The further kinds of attention in NumPy."""

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.core import CpuOps, as_array, queued, sigmoid
from ntx_gds.backend.ops.attention import GatedOps, MlaOps, MlaWeights, SinkOps
from ntx_gds.backend.ops.core import Linear, Rows
from ntx_gds.backend.tensor import Tensor


class CpuAttentionOps(CpuOps, GatedOps, SinkOps, MlaOps):
    @queued
    def project_gated_qkv(
        self,
        x: Tensor,
        norm: Tensor,
        qkv: tuple[Linear, Linear, Linear],
        head_norms: tuple[Tensor, Tensor] | None,
        angles: Tensor,
        rows: Rows,
        cache: Tensor,
        out: Tensor,
        gates: Tensor,
    ) -> None:
        q, k, v = self._heads(x, norm, qkv)
        as_array(gates)[:] = sigmoid(q[:, 1::2]).reshape(gates.shape)
        self._place(q[:, 0::2], k, v, head_norms, angles, rows, cache, out)

    @queued
    def gated_attention(
        self, q: Tensor, rows: Rows, cache: Tensor, gates: Tensor, out: Tensor
    ) -> None:
        results = self._attend(as_array(q), rows, cache, self.dims.head_dim**-0.5)
        as_array(out)[:] = results.reshape(out.shape) * as_array(gates)

    @queued
    def sink_attention(
        self, q: Tensor, rows: Rows, cache: Tensor, sinks: Tensor, window: int, out: Tensor
    ) -> None:
        results = self._attend(
            as_array(q), rows, cache, self.dims.head_dim**-0.5, as_array(sinks), window
        )
        as_array(out)[:] = results.reshape(out.shape)

    @queued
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
        h, turn = self._norm(as_array(x), norm), as_array(angles)[as_array(rows.positions), None]
        q = self._apply(
            w.q, self._norm(self._apply(w.q_down[0], h), w.q_down[1]) if w.q_down else h
        )
        plain, turning = np.split(
            q.reshape(len(h), self.dims.heads, -1), [-2 * turn.shape[2]], axis=-1
        )
        latent, key = np.split(
            self._apply(w.kv_down, h)[:, None], [self.dims.kv_lora_rank], axis=-1
        )
        self._store(
            np.concatenate([self._norm(latent, w.kv_norm), self._rotate(key, turn)], axis=-1),
            rows,
            cache,
        )
        if isinstance(w.up, Tensor):
            keys_up, values_up = np.split(self._by_head(w.up), [plain.shape[-1]], axis=1)
        else:
            keys_up, values_up = self._by_head(w.up[0]).swapaxes(1, 2), self._by_head(w.up[1])
        q = np.concatenate([_per_head(plain, keys_up), self._rotate(turning, turn)], axis=-1)
        latents = self._attend(q, rows, cache, w.scale)
        as_array(out)[:] = _per_head(latents, values_up.swapaxes(1, 2)).reshape(out.shape)

    def _by_head(self, matrices: Tensor) -> Array:
        heads, rows, columns = matrices.shape
        return self._decode(matrices._replace(shape=(heads * rows, columns))).reshape(
            matrices.shape
        )


def _per_head(values: Array, matrices: Array) -> Array:
    """[row, head, a] by [head, a, b]"""
    product: Array = values.swapaxes(0, 1) @ matrices
    return product.swapaxes(0, 1)
