"""`PredictionOps` as kernel launches."""

import struct
from collections.abc import Iterator
from functools import cache

from ntx_gds.backend.cuda.launch.core import Limits, kernel
from ntx_gds.backend.cuda.ops.core import CudaOps, Space, product_space
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.ops.core import Dims
from ntx_gds.backend.ops.mtp import MtpDims, MtpOps
from ntx_gds.backend.tensor import Tensor
from ntx_gds.sizes import round_up


@cache
def rms_norm(columns: int) -> Kernel:
    return kernel("rms_norm", min(1024, round_up(columns // 4, 32)), COLUMNS=columns)


class CudaMtpOps(CudaOps, MtpOps):
    @staticmethod
    def needs(limits: Limits, dims: Dims, rows: int) -> Iterator[Space]:
        if joined := dims.extra(MtpDims):
            yield product_space(rows, joined.input_dim, dims.n_embd)

    def norm(self, x: Tensor, weight: Tensor, out: Tensor, column: int = 0) -> None:
        args = struct.pack(
            "3Qif",
            x.address,
            weight.address,
            out.address + 4 * column,
            out.shape[1],
            self._dims.eps,
        )
        self._launch(rms_norm(x.shape[1]), (x.shape[0], 1, 1), args)
