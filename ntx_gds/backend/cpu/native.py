"""Replaces the NumPy steps that take a pass's time with the C of kernels/cpu/backend/."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.core import as_array
from ntx_gds.backend.cpu.entries import entry_addresses
from ntx_gds.backend.cpu.reference import ReferenceOps
from ntx_gds.backend.cpu.sparse import listed_keys
from ntx_gds.backend.ops.core import Dims, Rows
from ntx_gds.backend.ops.sparse import Entries, KeySource
from ntx_gds.backend.tensor import Tensor
from ntx_gds.native.attention import AttentionArgs, PagedAttention, supports_head_dim
from ntx_gds.native.floats import address_of, contiguous_floats
from ntx_gds.native.index_scores import IndexScores, supports_index_dim
from ntx_gds.native.matmul import COLUMN_MULTIPLE, Matmul
from ntx_gds.native.rowwise import Rowwise
from ntx_gds.native.thread_pool import ThreadPool


class NativeOps(ReferenceOps):
    """The CPU backend's ops. A size that the C code does not take falls back to NumPy."""

    def __init__(
        self,
        dims: Dims,
        run: Callable[[Callable[[], None]], None],
        sync: Callable[[], None],
        library: ctypes.CDLL,
        pool: ThreadPool,
    ) -> None:
        super().__init__(dims, run, sync)
        self._native_matmul = Matmul(library, pool)
        self._native_attention = PagedAttention(library, pool)
        self._native_index_scores = IndexScores(library, pool)
        self._rowwise = Rowwise(library)

    def _dequantize(self, blocks: Tensor) -> Array:
        _, columns = blocks.shape
        if blocks.type == Type.F32 or columns % COLUMN_MULTIPLE:
            return super()._dequantize(blocks)
        return self._native_matmul.dequantize(as_array(blocks), blocks.type, columns)

    def _matmul(self, x: Array, weight: Tensor) -> Array:
        num_rows, columns = weight.shape
        if columns % COLUMN_MULTIPLE:
            return super()._matmul(x, weight)
        return self._native_matmul(x, weight.address, weight.type, num_rows)

    def _rms_norm(self, x: Array, weight: Tensor) -> Array:
        return self._rowwise.rms_norm(x, weight.address, self.dims.eps)

    def _rope(self, heads: Array, angles: Tensor) -> Array:
        return self._rowwise.rope(heads, angles.address, angles.shape[1], self.dims.rope_neox)

    def _swiglu(self, gate: Array, up: Array) -> Array:
        return self._rowwise.swiglu(gate, up)

    def _geglu(self, gate: Array, up: Array) -> Array:
        return self._rowwise.geglu(gate, up)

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
        v_dim = dims.kv_lora_rank or dims.head_dim
        if not (supports_head_dim(dims.head_dim) and supports_head_dim(v_dim)):
            return super()._attention(
                dims, q, rows, cache, scale=scale, sinks=sinks, window=window, picks=picks
            )

        addresses = None
        if picks:
            entries = Entries(cache, 0, dims.kv_slot_values, dims.kv_type)
            addresses = _listed_addresses([KeySource(entries, picks=picks)], rows)
        return self._attend(dims, q, rows, cache, scale, sinks, window, addresses)

    def _listed_attention(
        self, q: Array, rows: Rows, sources: Sequence[KeySource], scale: float, sinks: Array | None
    ) -> Array:
        _, n_head, head_dim = q.shape
        if not supports_head_dim(head_dim):
            return super()._listed_attention(q, rows, sources, scale, sinks)
        (kv_type,) = {source.entries.kv_type for source in sources}
        dims = replace(
            self.dims,
            n_head=n_head,
            n_head_kv=1,
            head_dim=head_dim,
            kv_lora_rank=head_dim,
            kv_type=kv_type,
        )
        addresses = _listed_addresses(sources, rows)
        return self._attend(dims, q, rows, sources[0].entries.pages, scale, sinks, 0, addresses)

    def _index_scores(
        self, q: Array, weights: Array, keys: Entries, rows: Rows, row: int, candidates: Array
    ) -> Array:
        if not supports_index_dim(keys.values):
            return super()._index_scores(q, weights, keys, rows, row, candidates)
        return self._native_index_scores(q, weights, entry_addresses(keys, rows, row, candidates))

    def _attend(
        self,
        dims: Dims,
        q: Array,
        rows: Rows,
        cache: Tensor,
        scale: float,
        sinks: Array | None,
        window: int,
        picks: Array | None,
    ) -> Array:
        """Runs the C attention. `picks` is a result of `_listed_addresses`."""
        v_dim = dims.kv_lora_rank or dims.head_dim
        q = contiguous_floats(q)
        out = np.empty((len(q), dims.n_head, v_dim), np.float32)
        args = AttentionArgs(
            q=address_of(q),
            out=address_of(out),
            sinks=None if sinks is None else address_of(sinks),
            cache=cache.address,
            tiles=rows.tiles.address,
            visible=rows.visible.address,
            tree_mask=rows.tree_mask.address,
            page_table=rows.page_table.address,
            picks=None if picks is None else picks.ctypes.data,
            page_stride=cache.row_bytes,
            num_tiles=rows.tiles.shape[0],
            mask_words=rows.tree_mask.shape[1],
            table_pages=rows.page_table.shape[1],
            max_picks=0 if picks is None else picks.shape[1],
            n_head=dims.n_head,
            n_head_kv=dims.n_head_kv,
            head_dim=dims.head_dim,
            v_dim=v_dim,
            v_start=0 if dims.kv_lora_rank else dims.n_head_kv * dims.head_dim,
            slot_values=dims.kv_slot_values,
            slot_bytes=dims.kv_slot_bytes,
            window=window,
            scale=scale,
            is_q8_0=dims.kv_type == "q8_0",
        )
        self._native_attention(args)
        return out


def _listed_addresses(sources: Sequence[KeySource], rows: Rows) -> Array:
    """Returns the addresses of each row's entries, as int64 [row, entry], padded with zeros."""
    by_row = []
    for row in range(rows.size):
        parts = [
            entry_addresses(source.entries, rows, row, listed_keys(source, rows, row))
            for source in sources
        ]
        by_row.append(np.concatenate(parts))
    table = np.zeros((rows.size, max(map(len, by_row))), np.int64)
    for table_row, addresses in zip(table, by_row, strict=True):
        table_row[: len(addresses)] = addresses
    return table
