"""Implements `MtpOps` in NumPy."""

from ntx_gds.backend.cpu.core import CpuOps, as_array, queued
from ntx_gds.backend.ops.mtp import MtpOps
from ntx_gds.backend.tensor import Tensor


class CpuMtpOps(CpuOps, MtpOps):
    """The specification of the op in ops/mtp.py."""

    @queued
    def rms_norm(self, x: Tensor, weight: Tensor, out: Tensor, column: int = 0) -> None:
        columns = x.shape[1]
        turns = weight.shape[0] // columns
        for turn in range(turns):
            normed = self._rms_norm(as_array(x)[turn::turns], weight.rows(turn * columns, columns))
            as_array(out)[turn::turns, column : column + columns] = normed
