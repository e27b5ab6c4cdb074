"""Chooses the launch configurations of the indexer's kernels."""

from functools import cache
from typing import Any

from ntx_gds.backend.cuda.launch.base import MAX_THREADS, WARP_SIZE, configure
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops.sparse import IndexerDims
from ntx_gds.sizes import round_up

WARP_QUERIES = 64  # A warp of index_score has registers for this many heads, of all its rows.

_TILE_HEADS = 8
_MAX_WARP_ROWS = 4
_SELECT_SCRATCH_WORDS = 4 * 256 + WARP_SIZE  # struct SelectScratch
_THREAD_CANDIDATES = 4


@cache
def index_store_kernel(dims: IndexerDims, rope_pairs: int) -> Kernel:
    return configure("index_store", threads=WARP_SIZE, **_rope_constants(dims, rope_pairs))


@cache
def index_query_kernel(dims: IndexerDims, rope_pairs: int) -> Kernel:
    return configure("index_query", threads=128, **_rope_constants(dims, rope_pairs))


@cache
def index_score_kernel(dims: IndexerDims, *, share_keys: bool) -> Kernel:
    """With `share_keys`, a warp takes several rows, which pays if they are of one sequence."""
    rows_that_fit = WARP_QUERIES // round_up(dims.n_head, _TILE_HEADS)
    return configure(
        "index_score",
        threads=128,
        HEADS=dims.n_head,
        HEAD_DIM=dims.head_dim,
        RATIO=dims.ratio,
        TOP_K=dims.top_k,
        WARP_ROWS=min(rows_that_fit, _MAX_WARP_ROWS) if share_keys else 1,
    )


@cache
def index_select_kernel(dims: IndexerDims) -> Kernel:
    threads = min(round_up(2 * dims.top_k, WARP_SIZE), MAX_THREADS)
    candidate_words = 2 * _THREAD_CANDIDATES * threads  # Each has a score and an index.
    return configure(
        "index_select",
        threads=threads,
        shared_bytes=4 * (_SELECT_SCRATCH_WORDS + candidate_words + dims.top_k),
        RATIO=dims.ratio,
        TOP_K=dims.top_k,
        EXPAND=dims.expand,
        WIDTH=dims.width,
    )


def _rope_constants(dims: IndexerDims, rope_pairs: int) -> dict[str, Any]:
    return {
        "HEADS": dims.n_head,
        "HEAD_DIM": dims.head_dim,
        "ROPE_START": dims.rope_start,
        "ROPE_PAIRS": rope_pairs,
        "ROPE_NEOX": dims.rope_neox,
    }
