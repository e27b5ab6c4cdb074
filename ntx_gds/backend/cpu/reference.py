"""Joins the NumPy ops, which are the specification of the CUDA kernels and of the native ones."""

from ntx_gds.backend.cpu.delta_net import CpuDeltaNetOps
from ntx_gds.backend.cpu.gqa import CpuGqaOps
from ntx_gds.backend.cpu.mla import CpuMlaOps
from ntx_gds.backend.cpu.moe import CpuMoeOps
from ntx_gds.backend.cpu.ngram import CpuNgramOps
from ntx_gds.backend.cpu.pooling import CpuPoolingOps
from ntx_gds.backend.cpu.projections import CpuProjectionOps
from ntx_gds.backend.cpu.rowwise import CpuRowwiseOps
from ntx_gds.backend.cpu.sparse import CpuSparseOps
from ntx_gds.backend.cpu.streams import CpuStreamOps


class ReferenceOps(
    CpuMoeOps,
    CpuGqaOps,
    CpuMlaOps,
    CpuSparseOps,
    CpuDeltaNetOps,
    CpuNgramOps,
    CpuStreamOps,
    CpuPoolingOps,
    CpuProjectionOps,
    CpuRowwiseOps,
):
    """Has every family of ops, in plain NumPy with float32 activations."""
