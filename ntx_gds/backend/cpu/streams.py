"""Implements `StreamOps` in NumPy."""

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.core import CpuOps, as_array, queued
from ntx_gds.backend.cpu.formulas import rms, sigmoid
from ntx_gds.backend.ops.streams import GatedStreamWeights, MhcWeights, StreamOps, StreamRead
from ntx_gds.backend.tensor import Tensor


class CpuStreamOps(CpuOps, StreamOps):
    """The specification of the ops in ops/streams.py."""

    @queued
    def repeat_streams(self, values: Tensor, x: Tensor) -> None:
        self._streams(x)[:] = as_array(values)[:, None]

    @queued
    def mean_of_streams(self, x: Tensor, out: Tensor) -> None:
        as_array(out)[:] = self._streams(x).mean(axis=1)

    @queued
    def mhc_read(self, x: Tensor, weights: MhcWeights, out: StreamRead) -> None:
        streams = self._streams(x)
        n_streams = streams.shape[1]
        scale = as_array(weights.scale)
        logits_per_scale = (n_streams, n_streams, n_streams**2)[: len(scale)]

        projected = self._matmul(as_array(x), weights.fn) * self._inverse_rms(as_array(x))
        logits = projected * np.repeat(scale, logits_per_scale) + as_array(weights.base)
        read_weights = sigmoid(logits[:, :n_streams]) + np.float32(weights.eps)
        as_array(out.input)[:] = (read_weights[..., None] * streams).sum(axis=1)
        as_array(out.output)[:] = 0
        as_array(out.mixing)[:, : logits.shape[1]] = logits

    @queued
    def mhc_write(self, read: StreamRead, iterations: int, eps: float, x: Tensor) -> None:
        streams = self._streams(x)
        n_streams = streams.shape[1]
        _, write_logits, mix_logits = np.split(as_array(read.mixing), [n_streams, 2 * n_streams], 1)
        mix = _sinkhorn(mix_logits.reshape(-1, n_streams, n_streams), iterations, eps)
        written = 2 * sigmoid(write_logits)[..., None] * as_array(read.output)[:, None]
        streams[:] = written + mix.swapaxes(1, 2) @ streams

    @queued
    def gated_read(self, x: Tensor, weights: GatedStreamWeights, out: StreamRead) -> None:
        streams = self._streams(x)
        n_streams = streams.shape[1]
        h = (streams * self._inverse_rms(streams)).reshape(x.shape) * as_array(weights.norm)

        low_rank = self._linear(weights.down, h) / n_streams
        gates = sigmoid(self._linear(weights.up, low_rank * sigmoid(low_rank)))
        as_array(out.input)[:] = (gates * h).reshape(streams.shape).mean(axis=1)
        as_array(out.output)[:] = 0
        if weights.inject:
            as_array(out.mixing)[:, :n_streams] = self._linear(weights.inject, h) / n_streams

    @queued
    def gated_write(self, read: StreamRead, x: Tensor) -> None:
        streams = self._streams(x)
        write_logits = as_array(read.mixing)[:, : streams.shape[1]]
        streams += 2 * sigmoid(write_logits)[..., None] * as_array(read.output)[:, None]

    def _streams(self, x: Tensor) -> Array:
        """Returns a writable view, as [row, stream, n_embd]."""
        return as_array(x).reshape(x.shape[0], -1, self.dims.n_embd)

    def _inverse_rms(self, values: Array) -> Array:
        inverse_rms: Array = 1 / rms(values, self.dims.eps)
        return inverse_rms


def _sinkhorn(logits: Array, iterations: int, eps: float) -> Array:
    """Returns matrices whose rows and columns each sum to about 1."""
    exponentials = np.exp(logits - logits.max(2, keepdims=True))
    mix: Array = exponentials / exponentials.sum(2, keepdims=True) + eps
    for iteration in range(iterations):
        if iteration:
            mix /= mix.sum(2, keepdims=True) + eps
        mix /= mix.sum(1, keepdims=True) + eps
    return mix
