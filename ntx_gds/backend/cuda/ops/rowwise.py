"""Implements `RowwiseOps` as kernel launches. They need no workspace."""

import math
from collections.abc import Sequence

from ntx_gds.backend.cuda.launch.core import rms_norm_kernel
from ntx_gds.backend.cuda.launch.rowwise import SOFT_CAP, START_STREAM, add_normed_kernel
from ntx_gds.backend.cuda.ops.core import THREAD_VALUES, CudaOps
from ntx_gds.backend.ops.rowwise import PostNorm, RowwiseOps
from ntx_gds.backend.tensor import Tensor
from ntx_gds.sizes import ceil_div


class CudaRowwiseOps(CudaOps, RowwiseOps):
    """Takes one launch for each op."""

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

    def start_stream(self, x: Tensor, scale: float, outputs: Sequence[Tensor]) -> None:
        num_groups = math.prod(x.shape) // THREAD_VALUES
        self._launcher.launch(
            START_STREAM,
            (ceil_div(num_groups, START_STREAM.threads), 1, 1),
            x=x,
            outputs=outputs,
            num_groups=num_groups,
            scale=scale,
        )

    def add_normed(self, outputs: Sequence[Tensor], norm: PostNorm, x: Tensor) -> None:
        num_rows, columns = x.shape
        self._launcher.launch(
            add_normed_kernel(columns, len(outputs)),
            (num_rows, 1, 1),
            outputs=outputs,
            branch_weights=norm.branch_weights,
            weight=norm.weight,
            stream_scale=norm.stream_scale,
            x=x,
            eps=self._dims.eps,
        )

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        count = math.prod(logits.shape)
        grid = (ceil_div(count, SOFT_CAP.threads), 1, 1)
        self._launcher.launch(SOFT_CAP, grid, logits=logits, count=count, cap=cap)
