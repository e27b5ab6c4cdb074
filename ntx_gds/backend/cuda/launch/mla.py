"""Launch shapes of latent attention's kernels."""

from functools import cache

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch.core import Limits, kernel
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops.core import Dims

FEW_QUERIES, MAX_QUERIES = 16, 64  # of an attention block
_SLAB_WEIGHTS = 1 << 14


def _key(dims: Dims) -> dict[str, int]:
    return {"KV_LORA_RANK": dims.kv_lora_rank, "HEAD_DIM": dims.head_dim}


def _entry(dims: Dims) -> dict[str, int]:
    return {"ENTRY_BYTES": dims.kv_slot_bytes, "KV_Q8": dims.kv_type == "q8_0", **_key(dims)}


@cache
def store(dims: Dims, q_rank: int) -> Kernel:
    return kernel("mla_store", 384, 0, (), Q_LORA_RANK=q_rank, **_entry(dims))


@cache
def query(dims: Dims, plain: int) -> Kernel:
    return kernel("mla_query", 256, 0, (), QK_NOPE_DIM=plain, **_key(dims))


@cache
def heads(
    kind: Type, inputs: int, outputs: int, *, to_halves: bool, transposed: bool = False
) -> Kernel:
    slab = next(
        (size for size in (128, 64) if outputs % size == 0 and size * inputs <= _SLAB_WEIGHTS), 32
    )
    constants = {
        "INPUTS": inputs,
        "OUTPUTS": outputs,
        "BLOCK_OUTPUTS": slab,
        "TO_F16": to_halves,
        "TRANSPOSED": transposed,
    }
    return kernel("mla_heads", 128, 64 * (slab * (inputs // 32 | 1) + 2), (kind,), **constants)


@cache
def attention(limits: Limits, dims: Dims, queries: int) -> Kernel:
    """For FEW_QUERIES or MOST_QUERIES."""
    parts = 4 if queries == FEW_QUERIES else 2
    warps = queries // 16 * parts

    def shared_bytes(keys: int, stages: int) -> int:
        return keys * (stages * (2 * dims.head_dim + 16) + 64 * warps)

    keys, stages = next(
        each for each in ((32, 3), (32, 2), (16, 2)) if shared_bytes(*each) <= limits.shared_bytes
    )
    constants = {"STEP_KEYS": keys, "COLUMN_WARPS": parts, "STAGES": stages, **_entry(dims)}
    return kernel("mla_attention", 32 * warps, shared_bytes(keys, stages), (), **constants)


@cache
def merge(dims: Dims) -> Kernel:
    return kernel("mla_merge", 256, 0, (), **_key(dims))
