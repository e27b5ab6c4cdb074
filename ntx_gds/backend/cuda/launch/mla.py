"""Chooses the launch configurations of the MLA kernels."""

from functools import cache
from typing import Any, NamedTuple

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch.base import CHUNK_BYTES, RUN_VALUES, WARP_SIZE, Limits, configure
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops.core import Dims, KVType

# A query is one head of one row. An attention block takes up to one of these numbers of them.
FEW_QUERIES = 16
MAX_QUERIES = 64
MAX_SPLITS = 64  # of the keys, among blocks

_WARP_QUERIES = 16
_MAX_BLOCK_WEIGHTS = 1 << 14  # A block of mla_heads keeps this many in shared memory, as FP16.
_GATHER_STATIC_BYTES = 4608  # mla_gather's table of addresses, and its scratch


class LatentShape(NamedTuple):
    """Describes the queries and the results of attention in the latent space."""

    head_dim: int
    v_dim: int  # So many leading values of a key are its value.
    float_io: bool = False  # Both are float32, and not FP16.
    back_pairs: int = 0  # RoPE turns back so many pairs at the end of a result.


@cache
def mla_store_kernel(dims: Dims, q_lora_rank: int, kv_matrix: int = 1) -> Kernel:
    return configure(
        "mla_store",
        threads=384,
        Q_LORA_RANK=q_lora_rank,
        KV_MATRIX=kv_matrix,
        **_cache_constants(dims),
    )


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
    constants = _cache_constants(dims)
    return _flash_kernel("mla_attention", limits.shared_bytes, block_queries, constants)


@cache
def mla_gather_kernel(
    limits: Limits, shape: LatentShape, kv_type: KVType, block_heads: int, sources: int
) -> Kernel:
    """Returns attention over lists of entries. `block_heads` is FEW_QUERIES or MAX_QUERIES."""
    constants = {"KV_Q8": kv_type == "q8_0", "SOURCES": sources, **_shape_constants(shape)}
    max_shared_bytes = limits.shared_bytes - _GATHER_STATIC_BYTES
    return _flash_kernel("mla_gather", max_shared_bytes, block_heads, constants)


@cache
def mla_merge_kernel(shape: LatentShape) -> Kernel:
    return configure("mla_merge", threads=256, **_shape_constants(shape))


def _flash_kernel(
    name: str, max_shared_bytes: int, block_queries: int, constants: dict[str, Any]
) -> Kernel:
    """Configures a kernel that is built on mla_flash.cuh."""
    head_dim: int = constants["HEAD_DIM"]
    column_warps = 4 if block_queries == FEW_QUERIES else 2
    warps = block_queries // _WARP_QUERIES * column_warps

    def shared_bytes(step_keys: int, stages: int) -> int:
        key_bytes = 2 * head_dim + CHUNK_BYTES  # FP16, padded
        score_bytes = 4 * _WARP_QUERIES * warps
        return step_keys * (stages * key_bytes + score_bytes)

    step_keys, stages = next(
        (step_keys, stages)
        for step_keys, stages in ((32, 3), (32, 2), (16, 2))
        if shared_bytes(step_keys, stages) <= max_shared_bytes
    )
    return configure(
        name,
        threads=warps * WARP_SIZE,
        shared_bytes=shared_bytes(step_keys, stages),
        STEP_KEYS=step_keys,
        COLUMN_WARPS=column_warps,
        STAGES=stages,
        **constants,
    )


def _shape_constants(shape: LatentShape) -> dict[str, Any]:
    return {
        "KV_LORA_RANK": shape.v_dim,
        "HEAD_DIM": shape.head_dim,
        "FLOAT_IO": shape.float_io,
        "BACK_PAIRS": shape.back_pairs,
    }


def _key_constants(dims: Dims) -> dict[str, Any]:
    return {"KV_LORA_RANK": dims.kv_lora_rank, "HEAD_DIM": dims.head_dim}


def _cache_constants(dims: Dims) -> dict[str, Any]:
    return {
        "ENTRY_BYTES": dims.kv_slot_bytes,
        "KV_Q8": dims.kv_type == "q8_0",
        **_key_constants(dims),
    }
