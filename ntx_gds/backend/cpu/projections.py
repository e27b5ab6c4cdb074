"""Implements joint and grouped projections in NumPy."""

from collections.abc import Sequence

import numpy as np

from ntx_gds.backend.cpu.core import CpuOps, as_array, queued
from ntx_gds.backend.ops.core import Linear
from ntx_gds.backend.ops.projections import ProjectionOps
from ntx_gds.backend.tensor import Tensor


class CpuProjectionOps(CpuOps, ProjectionOps):
    """The specification of the ops in ops/projections.py."""

    @queued
    def project(
        self, x: Tensor, norm: Tensor | None, layers: Sequence[tuple[Linear, Tensor]]
    ) -> None:
        h = self._normed(x, norm)
        for layer, out in layers:
            as_array(out)[:] = self._linear(layer, h)

    @queued
    def grouped_linear(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        groups, outputs, inputs = weight.shape
        results = []
        for group, values in enumerate(np.split(as_array(x), groups, axis=1)):
            matrix = weight.rows(group, 1)._replace(shape=(outputs, inputs))
            results.append(self._matmul(values, matrix))
        as_array(out)[:] = np.concatenate(results, axis=1)
