"""Chooses the launch configurations of rope and attention."""

from functools import cache
from typing import Any

from ntx_gds.backend.cuda.launch.base import CHUNK_BYTES, WARP_SIZE, Limits, configure
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops.core import Dims

# A query is one head of one row. An attention block takes up to one of these numbers of them.
FEW_QUERIES = 16
MAX_QUERIES = 128

_WARP_QUERIES = 16
_WARP_KEYS = 16


@cache
def rope_store_kernel(dims: Dims, rope_dim: int, *, gated: bool = False) -> Kernel:
    """Returns the kernel that rotates the first `rope_dim` values of q and k, and stores KV."""
    return configure(
        "rope_store",
        threads=128,
        ROPE_DIM=rope_dim,
        ROPE_NEOX=dims.rope_neox,
        GATED=gated,
        **_head_constants(dims),
    )


@cache
def attention_kernel(
    limits: Limits,
    dims: Dims,
    *,
    few_queries: bool,
    gated: bool = False,
    sinks: bool = False,
    window: int = 0,
) -> Kernel:
    """Returns the attention kernel for blocks of FEW_QUERIES, or else of MAX_QUERIES.

    With few queries, a block's warps divide the keys among them. Otherwise they divide the queries.
    """
    key_bytes = 2 * (2 * dims.head_dim + CHUNK_BYTES)  # an FP16 key and value, each padded
    max_keys = 64 if dims.head_dim <= 128 else 32  # Wider heads leave fewer registers for scores.
    step_keys = next(
        keys for keys in (max_keys, 32, 16) if 2 * keys * key_bytes <= limits.shared_bytes
    )
    stage_bytes = step_keys * key_bytes

    if few_queries:
        max_stages = 3
        key_warps = step_keys // _WARP_KEYS
        warps = key_warps
    else:
        max_stages = 2
        key_warps = 1
        warps = MAX_QUERIES // _WARP_QUERIES
    stages = min(max_stages, limits.shared_bytes // stage_bytes)
    return configure(
        "attention",
        threads=warps * WARP_SIZE,
        shared_bytes=stages * stage_bytes,
        GATED=gated,
        SINKS=sinks,
        WINDOW=window,
        STEP_KEYS=step_keys,
        KEY_WARPS=key_warps,
        STAGES=stages,
        **_head_constants(dims),
    )


def _head_constants(dims: Dims) -> dict[str, Any]:
    return {
        "HEADS": dims.n_head,
        "KV_HEADS": dims.n_head_kv,
        "HEAD_DIM": dims.head_dim,
        "ENTRY_BYTES": dims.kv_slot_bytes,
        "KV_Q8": dims.kv_type == "q8_0",
    }
