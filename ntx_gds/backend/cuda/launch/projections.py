"""Chooses the launch configurations of joint and grouped projections."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch.base import Limits, configure
from ntx_gds.backend.cuda.launch.core import Epilogue, matmul_kernel, matvec_kernel
from ntx_gds.backend.cuda.source import Kernel

MAX_MATRICES = 3  # A GEMM takes so many matrices, and a kernel knows so many weight types.
_MAX_JOBS = 16  # With more, a kernel's arguments could pass their limit of 4 KiB.

STORE_EACH = configure("store_each", threads=256)


@cache
def matvec_jobs_kernel(
    limits: Limits, formats: tuple[Type, ...], columns: int, num_jobs: int, *, norm: bool
) -> Kernel | None:
    """Returns the kernel for one row, or None if one launch cannot take the jobs."""
    if len(formats) > MAX_MATRICES or num_jobs > _MAX_JOBS:
        return None
    matvec = matvec_kernel(limits, formats, columns, Epilogue.STORE, norm=norm)
    if matvec is None:
        return None
    return replace(matvec, name="matvec_jobs", constants=(*matvec.constants, ("JOBS", num_jobs)))


@cache
def grouped_matmul_kernel(limits: Limits, dtype: Type, columns: int, block_tokens: int) -> Kernel:
    matmul = matmul_kernel(limits, (dtype,), columns, block_tokens)
    assert matmul, "every card has room for any format"
    return replace(matmul, name="grouped_matmul")


def share_blocks(sizes: Sequence[int], num_blocks: int) -> list[int]:
    """Divides blocks among jobs in proportion to their sizes. Every job gets at least one."""
    total_size = sum(sizes)
    shares = [max(1, num_blocks * size // total_size) for size in sizes]
    while sum(shares) > num_blocks and max(shares) > 1:
        shares[shares.index(max(shares))] -= 1
    return shares
