"""Implements pooling in NumPy."""

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.core import CpuOps, as_array, queued
from ntx_gds.backend.cpu.entries import locate_entries, read_entries, seen_keys, store_in_slots
from ntx_gds.backend.cpu.formulas import layer_norm, rms
from ntx_gds.backend.cpu.kv_cache import pack_values
from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.pooling import PoolDims, PoolingOps, PoolWeights
from ntx_gds.backend.ops.sparse import Entries
from ntx_gds.backend.tensor import Tensor


class CpuPoolingOps(CpuOps, PoolingOps):
    """The specification of the ops in ops/pooling.py."""

    @queued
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
        raw_cache = Entries(cache.tree_pages, cache.tree_group, dims.raw_values)
        raw = _raw_slots(values, gates, weights, dims)
        _write_slots(raw_cache, rows, raw)

        bias = self._dequantize(weights.position_bias) if weights.position_bias else None
        completes_pool = (as_array(rows.positions) + 1) % dims.ratio == 0
        for row in np.flatnonzero(completes_pool).tolist():
            keys = seen_keys(rows, row)[-dims.num_pools * dims.ratio :]
            entry = _pooled(read_entries(raw_cache, rows, row, keys), bias, dims)[None]
            if weights.norm:
                entry = self._rms_norm(entry, weights.norm)
            if angles:
                entry = self._rope_from(dims.rope_start, entry[:, None], angles.rows(row, 1))

            (packed,) = pack_values(entry, cache.kv_type)
            for pages, offsets in locate_entries(cache, rows, row, keys[-1:]):
                for offset in offsets:
                    as_array(pages).ravel()[offset : offset + len(packed)] = packed

    @queued
    def store_shared_kv(
        self, q: Tensor, kv: Tensor, kv_norm: Tensor, angles: Tensor, rows: Rows, cache: Entries
    ) -> None:
        rope_start = cache.values - 2 * angles.shape[1]
        heads = as_array(q).reshape(rows.size, -1, cache.values)
        heads /= rms(heads, self.dims.eps)
        heads[:] = self._rope_from(rope_start, heads, angles)
        kv_head = self._rms_norm(as_array(kv), kv_norm)[:, None]
        _write_slots(cache, rows, self._rope_from(rope_start, kv_head, angles))

    def _rope_from(self, start: int, heads: Array, angles: Tensor) -> Array:
        """Returns `heads`, [row, head, value], with RoPE applied from the value `start` on."""
        rotated = self._rope(heads[..., start:].copy(), angles)
        return np.concatenate([heads[..., :start], rotated], axis=-1)


def _write_slots(cache: Entries, rows: Rows, values: Array) -> None:
    """Stores [row, value] in the rows' own KV slots, in a cache with an entry for each token."""
    store_in_slots(values, rows.in_group(cache.group), cache.pages, cache.kv_type)


def _raw_slots(values: Tensor, gates: Tensor | None, weights: PoolWeights, dims: PoolDims) -> Array:
    """Returns what each row keeps in the raw cache, as [row, raw_values]."""
    x = as_array(values)
    if weights.value_norm:
        weight, bias = weights.value_norm
        x = layer_norm(x, as_array(weight), as_array(bias), dims.value_norm_eps)
    parts = [x, as_array(gates)] if gates else [x]
    by_pool = np.stack([part.reshape(len(x), dims.num_pools, dims.dim) for part in parts], axis=2)
    return by_pool[:, ::-1].reshape(len(x), dims.raw_values)


def _pooled(raw: Array, bias: Array | None, dims: PoolDims) -> Array:
    """Returns an entry before its norm, from the raw slots of the tokens that it covers."""
    if not dims.gated:
        mean: Array = raw.mean(0)
        return mean

    assert bias is not None
    slots = raw.reshape(len(raw), dims.num_pools, 2, dims.dim)  # [token, pool, value or gate, dim]
    values = slots[-dims.ratio :, 0, 0]
    gates = slots[-dims.ratio :, 0, 1] + bias[:, -dims.dim :]
    if len(raw) > dims.ratio:  # The first entry has no pool to overlap.
        values = np.concatenate([slots[: dims.ratio, 1, 0], values])
        gates = np.concatenate([slots[: dims.ratio, 1, 1] + bias[:, : dims.dim], gates])
    shares = np.exp(gates - gates.max(0))
    entry: Array = (shares * values).sum(0) / shares.sum(0)
    return entry
