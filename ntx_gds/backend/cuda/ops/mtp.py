"""Implements `MtpOps` as kernel launches."""

from collections.abc import Iterator

from ntx_gds.backend.cuda.launch.base import Limits
from ntx_gds.backend.cuda.launch.core import rms_norm_kernel
from ntx_gds.backend.cuda.ops.core import CudaOps
from ntx_gds.backend.cuda.ops.gemm import gemm_needs
from ntx_gds.backend.cuda.ops.workspace import WorkspaceSizes
from ntx_gds.backend.ops.core import Dims
from ntx_gds.backend.ops.mtp import MtpDims, MtpOps
from ntx_gds.backend.tensor import Tensor


class CudaMtpOps(CudaOps, MtpOps):
    """Adds the one norm that is not fused into a projection."""

    @staticmethod
    def needs(limits: Limits, dims: Dims, max_rows: int) -> Iterator[WorkspaceSizes]:
        mtp = dims.extra(MtpDims)
        if mtp:
            yield gemm_needs(max_rows, mtp.input_dim, dims.n_embd)

    def rms_norm(self, x: Tensor, weight: Tensor, out: Tensor, column: int = 0) -> None:
        num_rows, columns = x.shape
        self._launcher.launch(
            rms_norm_kernel(columns),
            (num_rows, 1, 1),
            x=x,
            weight=weight,
            out=out.view(4 * column, out.shape, out.type),
            out_pitch=out.shape[1],
            weight_rows=weight.shape[0] // columns,
            eps=self._dims.eps,
        )
