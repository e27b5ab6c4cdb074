"""Implements grouped-query attention in NumPy."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache as memoize

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.core import as_array, queued
from ntx_gds.backend.cpu.entries import store_in_slots
from ntx_gds.backend.cpu.formulas import rms, sigmoid
from ntx_gds.backend.cpu.paged_attention import CpuPagedAttention
from ntx_gds.backend.ops.core import Dims, Linear, Rows
from ntx_gds.backend.ops.gqa import GqaDims, GqaOps, Temperature
from ntx_gds.backend.tensor import Tensor


class CpuGqaOps(CpuPagedAttention, GqaOps):
    """The specification of the ops in ops/gqa.py."""

    @queued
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
        h = self._normed(x, norm)
        heads = [self._linear(layer, h).reshape(len(h), -1, gqa.head_dim) for layer in qkv]
        q = heads[0]
        k = heads[1]
        v = k if gqa.v_from_k else heads[2]
        if gates:
            as_array(gates)[:] = sigmoid(q[:, 1::2]).reshape(gates.shape)
            q = q[:, 0::2]

        if qk_norms:
            q_norm, k_norm = qk_norms
            q = self._norm_heads(q, q_norm)
            k = self._norm_heads(k, k_norm)
        if gqa.v_norm:
            v = v / rms(v, self.dims.eps)
        if angles:
            q = self._rope(q, angles)
            k = self._rope(k, angles)

        as_array(out)[:] = q.reshape(out.shape)
        store_in_slots(np.stack([k, v], axis=1), rows, cache, self.kv_type)

    @queued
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
        queries = as_array(q)
        if gqa.temperature:
            queries = queries * _temperature_factors(gqa.temperature, as_array(rows.positions))
        heads = self._attention(
            _with_heads_of(gqa, self.dims),
            queries,
            rows,
            cache,
            scale=gqa.score_scale,
            sinks=as_array(sinks) if sinks else None,
            window=gqa.window,
            picks=picks,
        )
        result = heads.reshape(out.shape)
        as_array(out)[:] = result * as_array(gates) if gates else result

    def _norm_heads(self, heads: Array, weight: Tensor) -> Array:
        """Norms [row, head, value] in runs as long as the weight: each head, or all together."""
        runs = heads.reshape(len(heads), -1, weight.shape[0])
        return self._rms_norm(runs, weight).reshape(heads.shape)


@memoize
def _with_heads_of(gqa: GqaDims, dims: Dims) -> Dims:
    """Returns the model's sizes with one layer's heads, which describe that layer's cache."""
    return replace(
        dims, n_head=gqa.n_head, n_head_kv=gqa.n_head_kv, head_dim=gqa.head_dim, kv_lora_rank=0
    )


def _temperature_factors(temperature: Temperature, positions: Array) -> Array:
    """Returns each row's factor on its scores, as float32 [row, 1]."""
    factors: Array = 1 + temperature.scale * np.log1p(positions // temperature.period)
    return factors.astype(np.float32)[:, None]
