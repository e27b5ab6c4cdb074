"""Implements `MtpOps` in NumPy."""

from ntx_gds.backend.cpu.core import CpuOps, as_array, queued
from ntx_gds.backend.ops.mtp import MtpOps
from ntx_gds.backend.tensor import Tensor


class CpuMtpOps(CpuOps, MtpOps):
    """The specification of the op in ops/mtp.py."""

    @queued
    def rms_norm(self, x: Tensor, weight: Tensor, out: Tensor, column: int = 0) -> None:
        as_array(out)[:, column : column + x.shape[1]] = self._rms_norm(as_array(x), weight)
