"""Every kind of op in one object, with one workspace."""

from typing import Self

from ntx_gds.backend.arena import Layout, allocate_arena
from ntx_gds.backend.base import Backend
from ntx_gds.backend.cuda.attention import CudaAttentionOps
from ntx_gds.backend.cuda.delta import CudaDeltaOps
from ntx_gds.backend.cuda.experts import CudaExpertOps
from ntx_gds.backend.cuda.latent import CudaLatentOps
from ntx_gds.backend.cuda.ops import CudaOps
from ntx_gds.backend.cuda.prediction import CudaPredictionOps
from ntx_gds.backend.cuda.products import Launcher
from ntx_gds.backend.cuda.shapes import Limits
from ntx_gds.backend.ops import Dims


class AllOps(CudaExpertOps, CudaAttentionOps, CudaLatentOps, CudaDeltaOps, CudaPredictionOps):
    @classmethod
    def make(cls, backend: Backend, launcher: Launcher, dims: Dims, rows: int) -> Self:
        return cls(backend, launcher, dims, allocate_arena(backend, workspace(launcher.limits, dims, rows)))


def workspace(limits: Limits, dims: Dims, rows: int) -> Layout:
    """Of each name, the most that any op needs."""
    kinds = CudaOps, CudaExpertOps, CudaAttentionOps, CudaLatentOps, CudaDeltaOps, CudaPredictionOps
    needs = (need for kind in kinds for space in kind.needs(limits, dims, rows) for need in space.items())
    return {name: ((values,), kind) for name, (values, kind) in sorted(needs)}
