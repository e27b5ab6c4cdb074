"""Launch shapes of latent attention's kernels."""

from functools import cache

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.shapes import Limits, kernel
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops import Dims

FEW_QUERIES, MOST_QUERIES = 16, 64  # of an attention block
_SLAB_WEIGHTS = 1 << 14


def _key(dims: Dims) -> dict[str, int]:
    return {"LATENT": dims.latent, "HEAD_SIZE": dims.head_size}


def _entry(dims: Dims) -> dict[str, int]:
    return {"ENTRY_BYTES": dims.entry_bytes, "KV_Q8": dims.kv_type == "q8_0", **_key(dims)}


@cache
def store(dims: Dims, q_rank: int) -> Kernel:
    return kernel("latent_store", 384, 0, (), RANK=q_rank, **_entry(dims))


@cache
def query(dims: Dims, plain: int) -> Kernel:
    return kernel("latent_query", 256, 0, (), PLAIN=plain, **_key(dims))


@cache
def heads(kind: Type, inputs: int, outputs: int, *, to_halves: bool, transposed: bool = False) -> Kernel:
    slab = next((size for size in (128, 64) if outputs % size == 0 and size * inputs <= _SLAB_WEIGHTS), 32)
    constants = {"INPUTS": inputs, "OUTPUTS": outputs, "SLAB": slab, "TO_HALVES": to_halves, "TRANSPOSED": transposed}
    return kernel("latent_heads", 128, 64 * (slab * (inputs // 32 | 1) + 2), (kind,), **constants)


@cache
def attention(limits: Limits, dims: Dims, queries: int) -> Kernel:
    """For FEW_QUERIES or MOST_QUERIES."""
    parts = 4 if queries == FEW_QUERIES else 2
    warps = queries // 16 * parts

    def shared_bytes(keys: int, stages: int) -> int:
        return keys * (stages * (2 * dims.head_size + 16) + 64 * warps)

    keys, stages = next(each for each in ((32, 3), (32, 2), (16, 2)) if shared_bytes(*each) <= limits.shared_bytes)
    constants = {"KEYS": keys, "PARTS": parts, "STAGES": stages, **_entry(dims)}
    return kernel("latent_attention", 32 * warps, shared_bytes(keys, stages), (), **constants)


@cache
def merge(dims: Dims) -> Kernel:
    return kernel("latent_merge", 256, 0, (), **_key(dims))
