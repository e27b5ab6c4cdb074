"""Chooses the launch configurations of the kernels in kernels/pooling/."""

from functools import cache

from ntx_gds.backend.cuda.launch.base import WARP_SIZE, configure
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops.core import KVType, kv_entry_bytes
from ntx_gds.backend.ops.pooling import PoolDims
from ntx_gds.sizes import round_up


@cache
def pool_kernel(
    dims: PoolDims,
    kv_type: KVType,
    *,
    store: bool,
    pool: bool,
    value_norm: bool = False,
    norm: bool = False,
    rope_dim: int = 0,
    rope_neox: bool = False,
) -> Kernel:
    """Returns the kernel that stores raw values, that pools them, or that does both."""
    return configure(
        "pool",
        threads=round_up(dims.dim // 4, WARP_SIZE),
        STORE=store,
        POOL=pool,
        DIM=dims.dim,
        RATIO=dims.ratio,
        GATED=dims.gated,
        POOLS=dims.num_pools,
        VALUE_NORM=value_norm,
        NORM=norm,
        ROPE_START=dims.rope_start,
        ROPE_PAIRS=rope_dim // 2,
        ROPE_NEOX=rope_neox,
        KV_Q8=kv_type == "q8_0",
        ENTRY_BYTES=kv_entry_bytes(dims.dim, kv_type),
    )


@cache
def shared_kv_heads_kernel(head_dim: int, rope_dim: int, kv_type: KVType) -> Kernel:
    return configure(
        "shared_kv_heads",
        threads=round_up(head_dim // 4, WARP_SIZE),
        HEAD_DIM=head_dim,
        ROPE_DIM=rope_dim,
        KV_Q8=kv_type == "q8_0",
        ENTRY_BYTES=kv_entry_bytes(head_dim, kv_type),
    )
