"""Every kind of op in one object, with one workspace."""

from typing import Self

from ntx_gds.backend.arena import Layout, allocate_arena
from ntx_gds.backend.base import Backend
from ntx_gds.backend.cuda.launch.core import Limits
from ntx_gds.backend.cuda.ops.attention import CudaAttentionOps
from ntx_gds.backend.cuda.ops.core import CudaOps
from ntx_gds.backend.cuda.ops.delta_net import CudaDeltaNetOps
from ntx_gds.backend.cuda.ops.gemm import ALWAYS_OURS, Launcher
from ntx_gds.backend.cuda.ops.mla import CudaMlaOps
from ntx_gds.backend.cuda.ops.moe import CudaMoeOps
from ntx_gds.backend.cuda.ops.mtp import CudaMtpOps
from ntx_gds.backend.ops.core import FEW_ROWS, Dims
from ntx_gds.backend.tensor import Tensor

_GROWING = "sums", "halves"  # with the rows


class AllOps(CudaMoeOps, CudaAttentionOps, CudaMlaOps, CudaDeltaNetOps, CudaMtpOps):
    @classmethod
    def make(cls, backend: Backend, launcher: Launcher, dims: Dims, rows: int) -> Self:
        space = allocate_arena(backend, workspace(launcher.limits, dims, rows))
        few = workspace(launcher.limits, dims, min(rows, FEW_ROWS))
        space |= {f"few_{name}": space[name].view(0, *few[name]) for name in _GROWING}
        return cls(backend, launcher, dims, space)

    def idle_workspace(self) -> list[tuple[Tensor, int]]:
        pairs = ((self._space[name], self._space[f"few_{name}"].shape[0]) for name in _GROWING)
        idle = [(whole.rows(few, whole.shape[0] - few), FEW_ROWS) for whole, few in pairs]
        return (
            idle if self._dims.extras else [*idle, (self._space["tile"], ALWAYS_OURS)]
        )  # some extras use the tile


def workspace(limits: Limits, dims: Dims, rows: int) -> Layout:
    """Of each name, the most that any op needs."""
    kinds = CudaOps, CudaMoeOps, CudaAttentionOps, CudaMlaOps, CudaDeltaNetOps, CudaMtpOps
    needs = (
        need for kind in kinds for space in kind.needs(limits, dims, rows) for need in space.items()
    )
    return {name: ((values,), kind) for name, (values, kind) in sorted(needs)}
