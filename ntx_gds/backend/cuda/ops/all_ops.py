"""Joins every family of CUDA ops in one object, with one workspace."""

from typing import Self

from ntx_gds.backend.arena import allocate
from ntx_gds.backend.base import Backend
from ntx_gds.backend.cuda.launch.base import Launcher, Limits
from ntx_gds.backend.cuda.ops.attention import CudaAttentionOps
from ntx_gds.backend.cuda.ops.core import CudaOps
from ntx_gds.backend.cuda.ops.delta_net import CudaDeltaNetOps
from ntx_gds.backend.cuda.ops.gemm import MAX_TOKENS_WITHOUT_CUBLAS
from ntx_gds.backend.cuda.ops.mla import CudaMlaOps
from ntx_gds.backend.cuda.ops.moe import CudaMoeOps
from ntx_gds.backend.cuda.ops.mtp import CudaMtpOps
from ntx_gds.backend.cuda.ops.workspace import WorkspaceSizes
from ntx_gds.backend.ops.core import FEW_ROWS, Dims
from ntx_gds.backend.tensor import Tensor

_FAMILIES = (CudaOps, CudaMoeOps, CudaAttentionOps, CudaMlaOps, CudaDeltaNetOps, CudaMtpOps)


class AllOps(CudaMoeOps, CudaAttentionOps, CudaMlaOps, CudaDeltaNetOps, CudaMtpOps):
    """The ops that the CUDA backend hands out."""

    @classmethod
    def make(cls, backend: Backend, launcher: Launcher, dims: Dims, max_rows: int) -> Self:
        """Allocates the workspace for chunks of up to `max_rows` rows, and returns the ops."""
        buffers = allocate(backend, workspace_sizes(launcher.limits, dims, max_rows).declare)
        few_rows_sizes = workspace_sizes(launcher.limits, dims, min(max_rows, FEW_ROWS))
        return cls(backend, launcher, dims, buffers, few_rows_sizes)

    def idle_workspace(self) -> list[tuple[Tensor, int]]:
        buffers = self._workspace
        in_use = self._few_rows_sizes
        idle = [
            (_tail(buffers.accumulators, in_use.accumulators), FEW_ROWS),
            (_tail(buffers.f16_inputs, in_use.f16_inputs), FEW_ROWS),
        ]
        if not self._dims.extras:  # Some of the other families use the tile at any number of rows.
            idle.append((buffers.f16_tile, MAX_TOKENS_WITHOUT_CUBLAS))
        return idle


def workspace_sizes(limits: Limits, dims: Dims, max_rows: int) -> WorkspaceSizes:
    """Returns the size of each buffer. Raises NtxError if the kernels cannot take the model."""
    needs: list[WorkspaceSizes] = []
    for family in _FAMILIES:
        needs.extend(family.needs(limits, dims, max_rows))
    return WorkspaceSizes.largest(needs)


def _tail(buffer: Tensor, first: int) -> Tensor:
    return buffer.rows(first, buffer.shape[0] - first)
