"""Launch shapes of the kernels of a mixture of experts."""

from dataclasses import replace
from functools import cache

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch import core as shapes
from ntx_gds.backend.cuda.launch.core import CLAMPED_GATE, GATE, STORE_ONE, Limits, kernel
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.tensor import Tensor
from ntx_gds.sizes import round_up

MAX_EXPERTS, MAX_USED = 1024, 32
GROUP, LEASE = kernel("group", MAX_EXPERTS), kernel("cache_admit", MAX_EXPERTS)
FETCH, ASSIGN = kernel("fetch", 512), kernel("assign", 64)


@cache
def route(experts: int) -> Kernel:
    return kernel("route", max(256, round_up(experts, 32)))


@cache
def add_picks(used: int) -> Kernel:
    return kernel("combine", 128, TOP_K=used)


@cache
def matvecs(
    limits: Limits, gate: Tensor, up: Type, down: Tensor, clamped: bool
) -> tuple[Kernel, Kernel]:
    """Of gate with up, and of down."""
    activation = CLAMPED_GATE if clamped else GATE
    first = shapes.matvec(
        limits, (gate.type, up), gate.shape[1], False, activation, None, "expert_matvec"
    )
    second = shapes.matvec(
        limits, (down.type,), down.shape[1], False, STORE_ONE, None, "expert_matvec"
    )
    assert first and second, "checked with the model's sizes"
    return first, second


@cache
def matmuls(
    limits: Limits, gate: Tensor, up: Type, down: Tensor, tokens: int
) -> tuple[Kernel, Kernel]:
    """Likewise. Both take tiles of the same size, which is `tokens` if that fits."""
    block = (
        (4, 2, 2) if tokens == 8 else (8, 2, 4)
    )  # with few picks, small blocks hide each other's start
    first = shapes.matmul(limits, (gate.type, up), gate.shape[1], tokens, block)
    second = shapes.matmul(limits, (down.type,), down.shape[1], tokens, block)
    assert first and second, "one warp's rows fit in any card's shared memory"
    if first["BLOCK_TOKENS"] != second["BLOCK_TOKENS"]:
        return matmuls(limits, gate, up, down, tokens // 2)
    return _of_experts(first, True), _of_experts(second, False)


def _of_experts(dense: Kernel, gated: bool) -> Kernel:
    return replace(dense, name="expert_matmul", constants=(*dense.constants, ("GATED", gated)))
