"""Launch shapes of the kernels that work on heads."""

from functools import cache

from ntx_gds.backend.cuda.launch.core import Limits, kernel
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops.core import Dims

MAX_QUERIES = 128  # of an attention block


def _heads(dims: Dims) -> dict[str, int]:
    return {
        "HEADS": dims.heads,
        "KV_HEADS": dims.kv_heads,
        "HEAD_DIM": dims.head_dim,
        "ENTRY_BYTES": dims.kv_slot_bytes,
        "KV_Q8": dims.kv_type == "q8_0",
    }


@cache
def rope_store(dims: Dims, rope_size: int | None = None, gated: bool = False) -> Kernel:
    """Without `rope_size`, the whole head turns."""
    constants = {
        "ROPE_DIM": rope_size or dims.head_dim,
        "ROPE_NEOX": dims.rope_neox,
        "GATED": gated,
    }
    return kernel("rope_store", 128, 0, (), **constants, **_heads(dims))


@cache
def attention(
    limits: Limits,
    dims: Dims,
    few_queries: bool,
    gated: bool = False,
    sinks: bool = False,
    window: int = 0,
) -> Kernel:
    def stage_bytes(keys: int) -> int:
        return 2 * keys * (2 * dims.head_dim + 16)

    most_keys = 64 if dims.head_dim <= 128 else 32  # wider heads leave fewer registers for scores
    keys = next(
        keys for keys in (most_keys, 32, 16) if 2 * stage_bytes(keys) <= limits.shared_bytes
    )
    stages = min(3 if few_queries else 2, limits.shared_bytes // stage_bytes(keys))
    key_warps = keys // 16 if few_queries else 1
    threads = 32 * key_warps if few_queries else 2 * MAX_QUERIES
    constants = {"STEP_KEYS": keys, "KEY_WARPS": key_warps, "STAGES": stages, **_heads(dims)}
    return kernel(
        "attention",
        threads,
        stages * stage_bytes(keys),
        (),
        GATED=gated,
        SINKS=sinks,
        WINDOW=window,
        **constants,
    )
