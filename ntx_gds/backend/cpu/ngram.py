"""Implements `NgramOps` in NumPy."""

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.core import CpuOps, as_array, queued
from ntx_gds.backend.cpu.formulas import rms, sigmoid
from ntx_gds.backend.cpu.kv_cache import unpack_tree_mask
from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.ngram import MIN_SCORE, NgramDims, NgramNorms, NgramOps
from ntx_gds.backend.ops.states import StateBuffers
from ntx_gds.backend.tensor import Tensor


class CpuNgramOps(CpuOps, NgramOps):
    """The specification of the ops in ops/ngram.py."""

    @queued
    def add_gated_values(
        self, dims: NgramDims, keys: Tensor, values: Tensor, norms: NgramNorms, x: Tensor
    ) -> None:
        shape = (-1, dims.n_streams, dims.n_embd)
        streams = as_array(x).reshape(shape)
        key = self._norm_streams(as_array(keys).reshape(shape), norms.key)
        query = self._norm_streams(streams, norms.query)
        score = (key * query).sum(-1, keepdims=True) * np.float32(dims.n_embd**-0.5)
        gate = sigmoid(np.sign(score) * np.sqrt(np.maximum(np.abs(score), np.float32(MIN_SCORE))))
        gated = gate * as_array(values)[:, None]
        streams += gated
        as_array(keys)[:] = self._norm_streams(gated, norms.conv).reshape(keys.shape)

    @queued
    def add_dilated_conv(
        self,
        dims: NgramDims,
        inputs: Tensor,
        weight: Tensor,
        rows: Rows,
        state: StateBuffers,
        x: Tensor,
    ) -> None:
        assert rows.states
        taps = self._dequantize(weight).T
        tree_masks = unpack_tree_mask(as_array(rows.tree_mask))
        is_node = tree_masks.sum(1) > 0
        sequences = as_array(rows.sequences)

        for sequence in np.unique(sequences):
            slot, first_record = as_array(rows.states)[sequence]
            history = as_array(state.states)[slot].reshape(dims.history, dims.channels)
            own_rows = np.flatnonzero(sequences == sequence)
            if as_array(rows.positions)[own_rows[0]] == 0:
                history[:] = 0

            run = own_rows[~is_node[own_rows]]
            extended = np.concatenate([history, as_array(inputs)[run]])
            as_array(x)[run] += _convolve(dims, extended, taps)
            history[:] = extended[len(run) :]

            records = as_array(state.records)[first_record:]
            for row in own_rows[is_node[own_rows]]:
                path = np.flatnonzero(tree_masks[row])
                records[path[-1]] = as_array(inputs)[row]
                extended = np.concatenate([history, records[path]])
                as_array(x)[row] += _convolve(dims, extended[len(path) - 1 :], taps)[0]

    @queued
    def commit_ngram(self, dims: NgramDims, state: StateBuffers, slot: int, path: Tensor) -> None:
        history = as_array(state.states)[slot].reshape(dims.history, dims.channels)
        inputs = as_array(state.records)[as_array(path)]
        history[:] = np.concatenate([history, inputs])[len(inputs) :]

    def _norm_streams(self, streams: Array, weight: Tensor) -> Array:
        """Norms [row, stream, n_embd] along its last axis. Each stream has weights of its own."""
        normed: Array = streams / rms(streams, self.dims.eps)
        normed *= as_array(weight).reshape(streams.shape[1:])
        return normed


def _convolve(dims: NgramDims, inputs: Array, taps: Array) -> Array:
    """Returns the SiLU of the convolution at each of the inputs after the first `history`."""
    num_rows = len(inputs) - dims.history
    sums = np.zeros((num_rows, dims.channels), np.float32)
    for index, tap in enumerate(taps):
        start = index * dims.dilation
        sums += tap * inputs[start : start + num_rows]
    activated: Array = sums * sigmoid(sums)
    return activated
