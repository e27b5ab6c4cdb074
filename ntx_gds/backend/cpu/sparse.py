"""Implements the indexer, and attention over lists of entries, in NumPy."""

from collections.abc import Sequence

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.core import CpuOps, as_array, queued
from ntx_gds.backend.cpu.entries import read_entries, seen_entries, seen_keys
from ntx_gds.backend.cpu.kv_cache import pack_values
from ntx_gds.backend.ops.core import PAGE_SIZE, Rows
from ntx_gds.backend.ops.sparse import (
    INDEX_NORM_EPS,
    NO_KEY,
    Entries,
    IndexerDims,
    IndexKeyWeights,
    KeySource,
    SparseOps,
)
from ntx_gds.backend.tensor import Tensor


class CpuSparseOps(CpuOps, SparseOps):
    """The specification of the ops in ops/sparse.py."""

    @queued
    def store_index_keys(
        self,
        x: Tensor,
        norm: Tensor | None,
        weights: IndexKeyWeights,
        angles: Tensor,
        rows: Rows,
        cache: Tensor,
        dims: IndexerDims,
        head_weights: Tensor,
    ) -> None:
        h = self._normed(x, norm)
        as_array(head_weights)[:] = self._linear(weights.head_weights, h)

        keys = self._linear(weights.key, h)
        keys = keys - keys.mean(-1, keepdims=True)
        keys /= np.sqrt(np.square(keys).mean(-1, keepdims=True) + np.float32(INDEX_NORM_EPS))
        keys = keys * as_array(weights.norm_weight) + as_array(weights.norm_bias)
        rotated = _rotate(keys[:, None], as_array(angles), dims.rope_start, neox=dims.rope_neox)
        packed = pack_values(rotated[:, 0], "f16")

        entry_bytes = packed.shape[1]
        entries = as_array(cache)[:, : PAGE_SIZE * entry_bytes].reshape(-1, PAGE_SIZE, entry_bytes)
        pages, offsets = np.divmod(as_array(rows.slot_mapping), PAGE_SIZE)
        entries[pages, offsets] = packed

    @queued
    def select_keys(
        self,
        q: Tensor,
        head_weights: Tensor | None,
        keys: Entries,
        rows: Rows,
        dims: IndexerDims,
        out: Tensor,
        *,
        angles: Tensor | None = None,
    ) -> None:
        queries = as_array(q).reshape(rows.size, dims.n_head, dims.head_dim)
        if angles:
            queries = _rotate(queries, as_array(angles), dims.rope_start, neox=dims.rope_neox)
        weights = as_array(head_weights) if head_weights else np.ones(queries.shape[:2], np.float32)

        for row in range(rows.size):
            tokens = seen_keys(rows, row)
            candidates = tokens[dims.ratio - 1 :: dims.ratio]
            best = np.arange(len(candidates))
            if len(candidates) > dims.top_k:
                scores = self._index_scores(queries[row], weights[row], keys, rows, row, candidates)
                best = self._best_entries(scores, dims.top_k)
            picks = _list_picks(tokens, best, dims)
            as_array(out)[row, : len(picks)] = picks
            as_array(out)[row, len(picks) :] = NO_KEY

    @queued
    def latent_attention(
        self,
        q: Tensor,
        rows: Rows,
        sources: Sequence[KeySource],
        scale: float,
        sinks: Tensor | None,
        out: Tensor,
        *,
        angles: Tensor | None = None,
    ) -> None:
        head_dim = sources[0].entries.values
        queries = as_array(q).reshape(rows.size, -1, head_dim)
        sink_scores = as_array(sinks) if sinks else None
        heads = self._listed_attention(queries, rows, sources, scale, sink_scores)
        if angles:
            backwards = as_array(angles) * np.array([1, -1], np.float32)
            heads = _rotate(heads, backwards, start=head_dim - 2 * angles.shape[1], neox=False)
        as_array(out)[:] = heads.reshape(out.shape)

    def _index_scores(
        self, q: Array, weights: Array, keys: Entries, rows: Rows, row: int, candidates: Array
    ) -> Array:
        """Returns one row's score for each of the candidates, which are key indices."""
        products = read_entries(keys, rows, row, candidates) @ q.T  # [entry, head]
        scores: Array = np.maximum(products, 0) @ weights
        return scores

    def _best_entries(self, scores: Array, top_k: int) -> Array:
        """Returns the ascending indices of the top-k scores. Of equal ones, the earliest win."""
        scores = np.nan_to_num(scores, nan=-np.inf)
        threshold = np.partition(scores, -top_k)[-top_k]
        is_picked = scores > threshold
        ties = np.flatnonzero(scores == threshold)
        is_picked[ties[: top_k - np.count_nonzero(is_picked)]] = True
        return np.flatnonzero(is_picked)

    def _listed_attention(
        self,
        q: Array,
        rows: Rows,
        sources: Sequence[KeySource],
        scale: float,
        sinks: Array | None,
    ) -> Array:
        """Takes q as [row, head, value], and returns the results in the same shape."""
        out = np.empty_like(q)
        sink = np.float32(-np.inf) if sinks is None else sinks[:, None]
        for row in range(rows.size):
            parts = [
                read_entries(source.entries, rows, row, listed_keys(source, rows, row))
                for source in sources
            ]
            keys = np.concatenate(parts)
            scores = q[row] @ keys.T * np.float32(scale)  # [head, key]
            row_max = np.maximum(scores.max(-1, keepdims=True), sink)
            probs = np.exp(scores - row_max)
            row_sum = probs.sum(-1, keepdims=True) + np.exp(sink - row_max)
            out[row] = probs @ keys / row_sum
        return out


def listed_keys(source: KeySource, rows: Rows, row: int) -> Array:
    """Returns the key indices of the entries that a row takes from a source."""
    if source.picks:
        picks: Array = as_array(source.picks)[row]
        return np.extract(picks != NO_KEY, picks)
    seen = seen_entries(rows, row, source.entries.ratio)
    return seen[-source.window :] if source.window else seen


def _list_picks(tokens: Array, best: Array, dims: IndexerDims) -> Array:
    """Converts the numbers of entries to key indices. `tokens` are those of the row's text."""
    whole_tokens = len(tokens) - len(tokens) % dims.ratio
    pools: Array = tokens[:whole_tokens].reshape(-1, dims.ratio)[best]
    if not dims.expand:
        return pools[:, -1]
    if not dims.tail:
        return pools.ravel()
    return np.concatenate([pools.ravel(), tokens[whole_tokens:]])


def _rotate(heads: Array, cos_sin: Array, start: int, *, neox: bool) -> Array:
    """Returns `heads`, [row, head, value], with RoPE applied from the value `start` on."""
    pairs = np.arange(cos_sin.shape[1])
    first = start + (pairs if neox else 2 * pairs)
    second = first + (len(pairs) if neox else 1)
    cos = cos_sin[:, None, :, 0]
    sin = cos_sin[:, None, :, 1]
    rotated = heads.copy()
    rotated[..., first] = heads[..., first] * cos - heads[..., second] * sin
    rotated[..., second] = heads[..., first] * sin + heads[..., second] * cos
    return rotated
