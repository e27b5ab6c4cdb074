"""Implements the indexer, and attention over lists of entries, in NumPy."""

from collections.abc import Sequence

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.core import CpuOps, as_array, queued
from ntx_gds.backend.cpu.entries import read_entries, seen_entries, seen_keys, store_in_slots
from ntx_gds.backend.cpu.formulas import attend, layer_norm, rotate
from ntx_gds.backend.ops.core import Rows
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

        norm_weight = as_array(weights.norm_weight)
        norm_bias = as_array(weights.norm_bias)
        keys = layer_norm(self._linear(weights.key, h), norm_weight, norm_bias, INDEX_NORM_EPS)
        keys = rotate(keys[:, None], as_array(angles), neox=dims.rope_neox, start=dims.rope_start)
        store_in_slots(keys, rows, cache, "f16")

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
            queries = rotate(queries, as_array(angles), neox=dims.rope_neox, start=dims.rope_start)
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
            heads = rotate(heads, backwards, neox=False, start=head_dim - 2 * angles.shape[1])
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
        head_sinks = None if sinks is None else sinks[:, None]
        for row in range(rows.size):
            parts = [
                read_entries(source.entries, rows, row, listed_keys(source, rows, row))
                for source in sources
            ]
            keys = np.concatenate(parts)
            scores = q[row] @ keys.T * np.float32(scale)  # [head, key]
            out[row] = attend(scores, keys, head_sinks)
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
    return np.concatenate([pools.ravel(), tokens[whole_tokens:]])
