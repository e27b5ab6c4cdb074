"""Implements `RowwiseOps` in NumPy."""

from collections.abc import Sequence

import numpy as np

from ntx_gds.backend.cpu.core import CpuOps, as_array, queued
from ntx_gds.backend.ops.rowwise import PostNorm, RowwiseOps
from ntx_gds.backend.tensor import Tensor


class CpuRowwiseOps(CpuOps, RowwiseOps):
    """The specification of the ops in ops/rowwise.py."""

    @queued
    def rms_norm(self, x: Tensor, weight: Tensor, out: Tensor, column: int = 0) -> None:
        columns = x.shape[1]
        num_parts = weight.shape[0] // columns
        for part in range(num_parts):
            part_weight = weight.rows(part * columns, columns)
            normed = self._rms_norm(as_array(x)[part::num_parts], part_weight)
            as_array(out)[part::num_parts, column : column + columns] = normed

    @queued
    def start_stream(self, x: Tensor, scale: float, outputs: Sequence[Tensor]) -> None:
        as_array(x)[:] *= scale
        for output in outputs:
            as_array(output)[:] = 0

    @queued
    def add_normed(self, outputs: Sequence[Tensor], norm: PostNorm, x: Tensor) -> None:
        total = np.zeros(x.shape, np.float32)
        for output, weight in zip(outputs, norm.branch_weights or [None], strict=True):
            total += self._normed(output, weight)
            as_array(output)[:] = 0
        as_array(x)[:] += self._rms_norm(total, norm.weight)
        if norm.stream_scale:
            as_array(x)[:] *= as_array(norm.stream_scale)

    @queued
    def soft_cap(self, logits: Tensor, cap: float) -> None:
        values = as_array(logits)
        capped = cap * np.tanh(values / cap)
        # An infinite logit comes from damaged weights, and must stay noticeable.
        np.copyto(values, capped, where=np.isfinite(values))
