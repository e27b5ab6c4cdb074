"""Chooses the launch configurations of rope and attention."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from ntx_gds.backend.cuda.launch.base import CHUNK_BYTES, WARP_SIZE, Limits, configure
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops.core import KVType, kv_entry_bytes
from ntx_gds.backend.ops.gqa import GqaDims
from ntx_gds.sizes import KIB, ceil_div

# A query is one head of one row. An attention block takes up to one of these numbers of them.
FEW_QUERIES = 16
MAX_QUERIES = 128
# A warp has the registers for a head of this size. Several warps share a wider one.
MAX_WARP_DIM = 256
MERGE_DIMS = 4 * WARP_SIZE  # A block of `attention_merge` takes this many of a query's values.

_WARP_QUERIES = 16
_WARP_KEYS = 16
_MAX_WARPS = MAX_QUERIES // _WARP_QUERIES
_MAX_STAGED_BYTES = 32 * KIB  # of the heads in a block of `rope_store`
# One block merges up to this many splits of a tile's keys itself.
_MAX_SPLITS_MERGED_IN_PLACE = 32


class AttentionKernels(NamedTuple):
    """The kernels of one attention op. Without `merge`, `attend` merges its own splits."""

    attend: Kernel
    merge: Kernel | None
    block_queries: int
    step_keys: int

    def splits(self, limits: Limits, unsplit_blocks: int, max_keys: int) -> int:
        """Returns among how many blocks to split a tile's keys, so that no multiprocessor idles.

        `max_keys` is the most keys that a row attends to, or 0 if only the context limits them.
        """
        splits = limits.multiprocessors // unsplit_blocks
        if not self.merge:
            splits = min(splits, _MAX_SPLITS_MERGED_IN_PLACE)
        if max_keys:
            splits = min(splits, ceil_div(max_keys, self.step_keys))
        return max(1, splits)


def max_block_queries(gqa: GqaDims) -> int:
    """Returns the most queries that a block takes. Wide heads need two warps for each query."""
    return MAX_QUERIES if gqa.head_dim <= MAX_WARP_DIM else MAX_QUERIES // 2


@cache
def attention_tile_rows(layers: Sequence[GqaDims], longest: int) -> int:
    """Returns the rows of a tile, for sequences of up to `longest` rows and these kinds of layer.

    Each kind is best served by a tile that just fills a block. A larger tile costs it little,
    because several blocks then share the tile, but a smaller one would leave its blocks half empty.
    """
    if not layers:
        return FEW_QUERIES
    best_rows = []
    for gqa in layers:
        has_few = longest * gqa.group_size <= FEW_QUERIES
        block_queries = FEW_QUERIES if has_few else max_block_queries(gqa)
        best_rows.append(max(1, block_queries // gqa.group_size))
    next_power_of_two = 1 << (longest - 1).bit_length()
    return max(min(best_rows), min(max(best_rows), next_power_of_two))


@cache
def rope_store_kernel(gqa: GqaDims, kv_type: KVType, rope_dim: int, *, rope_neox: bool) -> Kernel:
    """Returns the kernel that rotates the first `rope_dim` values of q and k, and stores KV."""
    warps = 4
    if gqa.norm_spans_heads:  # Each block sums the squares of all heads, so there should be few.
        warps = min(32, _MAX_STAGED_BYTES // (4 * gqa.head_dim))
    return configure(
        "rope_store",
        threads=warps * WARP_SIZE,
        ROPE_DIM=rope_dim,
        ROPE_NEOX=rope_neox,
        NORM_SPANS_HEADS=gqa.norm_spans_heads,
        V_FROM_K=gqa.v_from_k,
        V_NORM=gqa.v_norm,
        **_head_constants(gqa),
        **_cache_constants(gqa, kv_type),
    )


@cache
def attention_kernels(
    limits: Limits,
    gqa: GqaDims,
    kv_type: KVType,
    *,
    few_queries: bool,
    sinks: bool = False,
    gathered: bool = False,
) -> AttentionKernels:
    """Returns the kernels for blocks of FEW_QUERIES, or else of `max_block_queries`.

    With few queries, a block's warps divide the keys among them. Otherwise they divide the queries.
    """
    is_wide = gqa.head_dim > MAX_WARP_DIM
    block_queries = FEW_QUERIES if few_queries else max_block_queries(gqa)
    dim_warps = _dim_warps(gqa, few_queries=few_queries, gathered=gathered)
    key_bytes = 2 * (2 * gqa.head_dim + CHUNK_BYTES)  # an FP16 key and value, each padded
    # The warps that share a head exchange their float32 parts of the scores.
    score_bytes = 4 * block_queries * dim_warps if dim_warps > 1 else 0

    max_keys = 64 if gqa.head_dim <= 128 else 32  # Wider heads leave fewer registers for scores.
    fitting_keys = limits.shared_bytes // (2 * key_bytes + score_bytes)
    step_keys = next((keys for keys in (max_keys, 32) if keys <= fitting_keys), _WARP_KEYS)
    stage_bytes = step_keys * key_bytes
    exchange_bytes = step_keys * score_bytes
    max_stages = 3 if few_queries else 2
    stages = min(max_stages, (limits.shared_bytes - exchange_bytes) // stage_bytes)

    key_warps = step_keys // _WARP_KEYS if few_queries else 1
    warps = block_queries // _WARP_QUERIES * key_warps * dim_warps
    assert warps <= _MAX_WARPS
    # These have so many partial results that one block would take longer over them than a launch.
    merges_apart = is_wide or gathered
    work = {
        "BLOCK_QUERIES": block_queries,
        "STEP_KEYS": step_keys,
        "WINDOW": gqa.window,
        "GATHERED": gathered,
        **_head_constants(gqa),
    }
    attend = configure(
        "attention",
        threads=warps * WARP_SIZE,
        shared_bytes=stages * stage_bytes + exchange_bytes,
        SINKS=sinks,
        TEMPERATURE=gqa.temperature is not None,
        KEY_WARPS=key_warps,
        DIM_WARPS=dim_warps,
        STAGES=stages,
        MERGES_APART=merges_apart,
        **work,
        **_cache_constants(gqa, kv_type),
    )
    merge = None
    if merges_apart:
        merge = configure("attention_merge", threads=_MAX_WARPS * WARP_SIZE, **work)
    return AttentionKernels(attend, merge, block_queries, step_keys)


def _dim_warps(gqa: GqaDims, *, few_queries: bool, gathered: bool) -> int:
    """Returns how many warps share a head.

    A wide head does not fit in one warp's registers. And few queries over a window or a list of
    picks take only a step or two in each block, which more warps finish sooner.
    """
    if gqa.head_dim > MAX_WARP_DIM:
        return 4 if few_queries else 2
    has_few_steps = few_queries and (gathered or gqa.window > 0)
    return 4 if has_few_steps and gqa.head_dim == MAX_WARP_DIM else 1


def _head_constants(gqa: GqaDims) -> dict[str, Any]:
    return {
        "HEADS": gqa.n_head,
        "KV_HEADS": gqa.n_head_kv,
        "HEAD_DIM": gqa.head_dim,
        "GATED": gqa.gated,
    }


def _cache_constants(gqa: GqaDims, kv_type: KVType) -> dict[str, Any]:
    return {"ENTRY_BYTES": kv_entry_bytes(2 * gqa.kv_dim, kv_type), "KV_Q8": kv_type == "q8_0"}
