"""Chooses the launch configurations of the MoE kernels."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch.base import WARP_SIZE, Limits, configure
from ntx_gds.backend.cuda.launch.core import (
    DEFAULT_MATMUL_BLOCK,
    MIN_BLOCK_TOKENS,
    Epilogue,
    MatmulBlock,
    matmul_kernel,
    matvec_kernel,
)
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops.activation import SWIGLU, Activation
from ntx_gds.backend.ops.moe import DISK_NOTES_BYTES
from ntx_gds.backend.tensor import Tensor
from ntx_gds.sizes import round_up

MAX_EXPERTS = 1024  # in a layer
MAX_TOP_K = 32

GROUP = configure("group", threads=MAX_EXPERTS)
ASSIGN = configure("assign", threads=64)

# With few tokens to an expert, small blocks hide each other's start.
_SMALL_MATMUL_BLOCK = MatmulBlock(warps=4, warp_tiles=2, max_stages=2)


class ExpertKernels(NamedTuple):
    """The two launches that run an expert."""

    gate_up: Kernel
    down: Kernel


@cache
def route_kernel(num_experts: int) -> Kernel:
    return configure("route", threads=max(256, round_up(num_experts, WARP_SIZE)))


@cache
def cache_admit_kernel(*, has_disk: bool) -> Kernel:
    return configure(
        "cache_admit", threads=MAX_EXPERTS, HAS_DISK=has_disk, DISK_NOTES_BYTES=DISK_NOTES_BYTES
    )


@cache
def combine_kernel(top_k: int) -> Kernel:
    return configure("combine", threads=128, TOP_K=top_k)


@cache
def expert_matvec_kernels(
    limits: Limits,
    gate: Tensor,
    up_type: Type,
    down: Tensor,
    activation: Activation,
    *,
    fetching: bool,
) -> ExpertKernels:
    """Returns the kernels for a few rows. `gate` and `down` give only their shapes and types.

    The `fetching` kernels follow `cache_admit_kernel`. The others need their experts in VRAM.
    """

    def expert_matvec(
        formats: tuple[Type, ...], columns: int, epilogue: Epilogue, activation: Activation = SWIGLU
    ) -> Kernel:
        # The down kernel starts beside the gate and up kernel, and loads its first rows meanwhile.
        dense = matvec_kernel(
            limits, formats, columns, epilogue, activation=activation, beside_matvec=True
        )
        assert dense, "checked with the model's sizes"
        return replace(dense, name="fetching_matvec" if fetching else "expert_matvec")

    return ExpertKernels(
        gate_up=expert_matvec((gate.type, up_type), gate.shape[1], Epilogue.GATE, activation),
        down=expert_matvec((down.type,), down.shape[1], Epilogue.STORE_ONE),
    )


@cache
def expert_matmul_kernels(
    limits: Limits, gate: Tensor, up_type: Type, down: Tensor, block_tokens: int
) -> ExpertKernels:
    """Returns the kernels for many rows. `gate` and `down` give only their shapes and types.

    Both kernels take tiles of the same size, which is `block_tokens` if that fits.
    """
    block = _SMALL_MATMUL_BLOCK if block_tokens == MIN_BLOCK_TOKENS else DEFAULT_MATMUL_BLOCK
    gate_up_kernel = matmul_kernel(limits, (gate.type, up_type), gate.shape[1], block_tokens, block)
    down_kernel = matmul_kernel(limits, (down.type,), down.shape[1], block_tokens, block)
    assert gate_up_kernel and down_kernel, "one warp's rows fit in any card's shared memory"
    if gate_up_kernel.constexprs["BLOCK_TOKENS"] != down_kernel.constexprs["BLOCK_TOKENS"]:
        return expert_matmul_kernels(limits, gate, up_type, down, block_tokens // 2)
    return ExpertKernels(
        gate_up=_as_expert_matmul(gate_up_kernel, gated=True),
        down=_as_expert_matmul(down_kernel, gated=False),
    )


def _as_expert_matmul(dense: Kernel, *, gated: bool) -> Kernel:
    constants = (*dense.constants, ("GATED", gated))
    return replace(dense, name="expert_matmul", constants=constants)
