"""Implements the indexer, and attention over lists of entries, as kernel launches."""

from collections.abc import Iterator, Sequence

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch.base import WARP_SIZE, Limits
from ntx_gds.backend.cuda.launch.indexer import (
    WARP_QUERIES,
    index_query_kernel,
    index_score_kernel,
    index_select_kernel,
    index_store_kernel,
)
from ntx_gds.backend.cuda.launch.mla import (
    FEW_QUERIES,
    MAX_QUERIES,
    MAX_SPLITS,
    LatentShape,
    mla_gather_kernel,
    mla_merge_kernel,
)
from ntx_gds.backend.cuda.ops.core import THREAD_VALUES, CudaOps, check_size
from ntx_gds.backend.cuda.ops.gemm import gemm_needs
from ntx_gds.backend.cuda.ops.workspace import WorkspaceSizes
from ntx_gds.backend.cuda.source import NestedStruct
from ntx_gds.backend.ops.core import PAGE_SIZE, Dims, Rows, kv_entry_bytes
from ntx_gds.backend.ops.sparse import (
    INDEX_NORM_EPS,
    Entries,
    IndexerDims,
    IndexKeyWeights,
    KeySource,
    LatentDims,
    SparseOps,
)
from ntx_gds.backend.tensor import Tensor
from ntx_gds.errors import NtxError
from ntx_gds.sizes import ceil_div, round_up

_MAX_TOP_K = 4096
_SCORE_WARPS = 8  # So many warps of index_score fit on a multiprocessor.
_SCORE_STEP_KEYS = 16

_ENTRIES = NestedStruct("indexer/entries.cuh", "Entries")
_ROW_TABLE = NestedStruct("indexer/entries.cuh", "RowTable")
_KEY_SOURCE = NestedStruct("mla/mla_gather.cu", "KeySource")
_LATENT_OUTPUT = NestedStruct("mla/mla_output.cuh", "LatentOutput")


class CudaSparseOps(CudaOps, SparseOps):
    """Adds sparse attention. Scores borrow the accumulators, for as many rows at a time as fit."""

    @staticmethod
    def needs(limits: Limits, dims: Dims, max_rows: int) -> Iterator[WorkspaceSizes]:
        for indexer in dims.all_extras(IndexerDims):
            check_size("indexer's head size", indexer.head_dim, multiple_of=32, at_most=128)
            check_size("number of indexer heads", indexer.n_head, at_most=WARP_QUERIES)
            check_size("indexer's budget", indexer.top_k, at_most=_MAX_TOP_K)
            yield gemm_needs(max_rows, dims.n_embd, indexer.head_dim + indexer.n_head)
            yield gemm_needs(max_rows, indexer.q_input_dim, indexer.q_dim)
            yield WorkspaceSizes(f16_inputs=max_rows * indexer.q_dim)
        for latent in dims.all_extras(LatentDims):
            check_size("head size", latent.head_dim, multiple_of=64, at_most=512)
            split_queries = limits.multiprocessors * MAX_QUERIES
            yield WorkspaceSizes(
                f16_inputs=split_queries * latent.head_dim, mla_softmax_stats=2 * split_queries
            )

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
        results = self._project(x, norm, [weights.key, weights.head_weights])
        self._launcher.launch(
            index_store_kernel(dims, angles.shape[1]),
            (rows.size, 1, 1),
            results=results,
            cos_sin=angles,
            slot_mapping=rows.slot_mapping,
            cache=cache,
            page_bytes=cache.shape[1],
            norm_weight=weights.norm_weight,
            norm_bias=weights.norm_bias,
            head_weights=head_weights,
            eps=INDEX_NORM_EPS,
        )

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
        assert keys.kv_type == "f16" and keys.ratio == dims.ratio
        query_kernel = index_query_kernel(dims, angles.shape[1] if angles else 0)
        query_blocks = ceil_div(q.shape[1], THREAD_VALUES * query_kernel.threads)
        f16_q = self._workspace.f16_inputs
        self._launcher.launch(
            query_kernel, (query_blocks, rows.size, 1), q=q, cos_sin=angles, out=f16_q
        )

        scores = self._score_buffer(rows, dims)
        batch_rows, score_pitch = scores.shape
        row_table = pack_row_table(rows)
        score_kernel = index_score_kernel(dims, share_keys=rows.size >= 2 * rows.tiles.shape[0])
        for first_row in range(0, rows.size, batch_rows):
            num_rows = min(batch_rows, rows.size - first_row)
            row_groups = ceil_div(num_rows, score_kernel.constexprs["WARP_ROWS"])
            splits = self._score_splits(row_groups, score_pitch)
            self._launcher.launch(
                score_kernel,
                (ceil_div(row_groups * splits * WARP_SIZE, score_kernel.threads), 1, 1),
                keys=_pack_entries(keys, rows),
                rows=row_table,
                q=f16_q,
                head_weights=head_weights,
                scores=scores,
                score_pitch=score_pitch,
                first_row=first_row,
                end_row=first_row + num_rows,
                splits=splits,
            )
            self._launcher.launch(
                index_select_kernel(dims),
                (num_rows, 1, 1),
                rows=row_table,
                scores=scores,
                picks=out,
                score_pitch=score_pitch,
                first_row=first_row,
            )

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
        shape = LatentShape(
            head_dim, head_dim, float_io=True, back_pairs=angles.shape[1] if angles else 0
        )
        heads = q._replace(shape=(rows.size, q.shape[1] // head_dim, head_dim))
        self._gather(shape, heads, rows, sources, out, scale=scale, sinks=sinks, angles=angles)

    def _gather(
        self,
        shape: LatentShape,
        q: Tensor,
        rows: Rows,
        sources: Sequence[KeySource],
        out: Tensor | None,
        *,
        scale: float = 1.0,
        sinks: Tensor | None = None,
        angles: Tensor | None = None,
    ) -> Tensor:
        """Attends from q, [row, head, value], and returns the buffer that has the results.

        Without `out`, that is q or a buffer of the workspace.
        """
        (kv_type,) = {source.entries.kv_type for source in sources}
        num_heads = q.shape[1]
        # Smaller blocks spread one or two rows over more multiprocessors.
        is_few = num_heads <= FEW_QUERIES or rows.size <= 2
        block_heads = FEW_QUERIES if is_few else MAX_QUERIES
        kernel = mla_gather_kernel(self._limits, shape, kv_type, block_heads, len(sources))
        head_blocks = ceil_div(num_heads, block_heads)

        splits = min(MAX_SPLITS, self._limits.multiprocessors // (head_blocks * rows.size))
        widths = [_width_of(source) for source in sources]
        if all(widths):
            splits = min(splits, ceil_div(sum(widths), kernel.constexprs["STEP_KEYS"]))
        splits = max(1, splits)

        partials = self._workspace.f16_inputs
        softmax_stats = self._workspace.mla_softmax_stats
        out = out or (partials if splits == 1 else q)
        output = pack_latent_output(out, num_heads, angles)
        self._launcher.launch(
            kernel,
            (head_blocks, rows.size, splits),
            sources=[_pack_source(source, rows) for source in sources],
            rows=pack_row_table(rows),
            out=output,
            q=q,
            sinks=sinks,
            partials=partials,
            softmax_stats=softmax_stats,
            scale=scale,
        )
        if splits > 1:
            self._merge_splits(shape, rows.size * num_heads, splits, output)
        return out

    def _merge_splits(self, shape: LatentShape, queries: int, splits: int, output: bytes) -> None:
        """Merges the partial results that attention has left in the workspace."""
        self._launcher.launch(
            mla_merge_kernel(shape),
            (queries, 1, 1),
            partials=self._workspace.f16_inputs,
            softmax_stats=self._workspace.mla_softmax_stats,
            out=output,
            splits=splits,
        )

    def _score_buffer(self, rows: Rows, dims: IndexerDims) -> Tensor:
        """Returns scratch for the scores of some of the rows, as float32 [row, entry]."""
        max_keys = rows.max_keys or rows.max_pages * PAGE_SIZE
        pitch = round_up(ceil_div(max_keys, dims.ratio), WARP_SIZE)
        (num_floats,) = self._workspace.accumulators.shape
        if pitch > num_floats:
            raise NtxError(
                f"The indexer has room for {num_floats * dims.ratio:,} tokens on the GPU, "
                f"and the context has {max_keys:,}. Use a smaller --context."
            )
        num_batches = ceil_div(rows.size, num_floats // pitch)
        shape = (ceil_div(rows.size, num_batches), pitch)
        return self._workspace.accumulators.view(0, shape, Type.F32)

    def _score_splits(self, row_groups: int, max_entries: int) -> int:
        """Returns among how many warps to split the keys of a group of rows.

        A few groups fill the card once. Many take smaller splits, so that the last wave is short.
        """
        card_warps = _SCORE_WARPS * self._limits.multiprocessors
        waves = 1 if row_groups <= _SCORE_WARPS else 4
        splits = min(waves * card_warps // row_groups, max_entries // _SCORE_STEP_KEYS)
        return max(1, splits)


def pack_latent_output(out: Tensor, num_heads: int, angles: Tensor | None = None) -> bytes:
    """Returns a `struct LatentOutput`."""
    return _LATENT_OUTPUT.pack(values=out, cos_sin=angles, heads=num_heads)


def _width_of(source: KeySource) -> int:
    """Returns the most entries that a row takes from a source, or 0 if there is no limit."""
    return source.picks.shape[1] if source.picks else source.window


def _pack_source(source: KeySource, rows: Rows) -> bytes:
    return _KEY_SOURCE.pack(
        entries=_pack_entries(source.entries, rows),
        picks=source.picks,
        width=_width_of(source),
        ratio=source.entries.ratio,
    )


def _pack_entries(entries: Entries, rows: Rows) -> bytes:
    tree_pages = entries.tree_pages
    return _ENTRIES.pack(
        pages=entries.pages,
        page_bytes=entries.pages.shape[1],
        page_table=rows.in_group(entries.group).page_table,
        tree_pages=tree_pages,
        tree_page_bytes=tree_pages.shape[1] if tree_pages else 0,
        tree_page_table=rows.in_group(entries.tree_group).page_table,
        entry_bytes=kv_entry_bytes(entries.values, entries.kv_type),
        tree_slot_bytes=entries.tree_slot_bytes,
    )


def pack_row_table(rows: Rows) -> bytes:
    """Returns a `struct RowTable`."""
    return _ROW_TABLE.pack(
        sequences=rows.sequences,
        visible=rows.visible,
        tree_mask=rows.tree_mask,
        table_pitch=rows.page_table.shape[1],
        mask_words=rows.tree_mask.shape[1],
    )
