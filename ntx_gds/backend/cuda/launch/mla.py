"""Chooses the launch configurations of the MLA kernels."""

from functools import cache
from typing import Any

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch.base import CHUNK_BYTES, RUN_VALUES, WARP_SIZE, Limits, configure
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops.core import Dims

# A query is one head of one row. An attention block takes up to one of these numbers of them.
FEW_QUERIES = 16
MAX_QUERIES = 64

_WARP_QUERIES = 16
_MAX_BLOCK_WEIGHTS = 1 << 14  # A block of mla_heads keeps this many in shared memory, as FP16.


@cache
def mla_store_kernel(dims: Dims, q_lora_rank: int) -> Kernel:
    return configure("mla_store", threads=384, Q_LORA_RANK=q_lora_rank, **_cache_constants(dims))


@cache
def mla_query_kernel(dims: Dims, qk_nope_head_dim: int) -> Kernel:
    return configure("mla_query", threads=256, QK_NOPE_DIM=qk_nope_head_dim, **_key_constants(dims))


@cache
def mla_heads_kernel(
    dtype: Type, inputs: int, outputs: int, *, to_f16: bool, transposed: bool = False
) -> Kernel:
    """Returns the kernel that multiplies each head by its own matrix of [outputs, inputs]."""
    block_outputs = 32
    for size in (128, 64):
        if outputs % size == 0 and size * inputs <= _MAX_BLOCK_WEIGHTS:
            block_outputs = size
            break
    odd_runs = (inputs // RUN_VALUES) | 1
    quarter_bytes = (block_outputs * odd_runs + 2) * CHUNK_BYTES
    return configure(
        "mla_heads",
        threads=128,
        shared_bytes=4 * quarter_bytes,
        formats=(dtype,),
        INPUTS=inputs,
        OUTPUTS=outputs,
        BLOCK_OUTPUTS=block_outputs,
        TO_F16=to_f16,
        TRANSPOSED=transposed,
    )


@cache
def mla_attention_kernel(limits: Limits, dims: Dims, block_queries: int) -> Kernel:
    """Returns the attention kernel. `block_queries` is FEW_QUERIES or MAX_QUERIES."""
    column_warps = 4 if block_queries == FEW_QUERIES else 2
    warps = block_queries // _WARP_QUERIES * column_warps

    def shared_bytes(step_keys: int, stages: int) -> int:
        key_bytes = 2 * dims.head_dim + CHUNK_BYTES  # FP16, padded
        score_bytes = 4 * _WARP_QUERIES * warps
        return step_keys * (stages * key_bytes + score_bytes)

    step_keys, stages = next(
        (step_keys, stages)
        for step_keys, stages in ((32, 3), (32, 2), (16, 2))
        if shared_bytes(step_keys, stages) <= limits.shared_bytes
    )
    return configure(
        "mla_attention",
        threads=warps * WARP_SIZE,
        shared_bytes=shared_bytes(step_keys, stages),
        STEP_KEYS=step_keys,
        COLUMN_WARPS=column_warps,
        STAGES=stages,
        **_cache_constants(dims),
    )


@cache
def mla_merge_kernel(dims: Dims) -> Kernel:
    return configure("mla_merge", threads=256, **_key_constants(dims))


def _key_constants(dims: Dims) -> dict[str, Any]:
    return {"KV_LORA_RANK": dims.kv_lora_rank, "HEAD_DIM": dims.head_dim}


def _cache_constants(dims: Dims) -> dict[str, Any]:
    return {
        "ENTRY_BYTES": dims.kv_slot_bytes,
        "KV_Q8": dims.kv_type == "q8_0",
        **_key_constants(dims),
    }
