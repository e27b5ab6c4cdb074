"""`DeltaOps` in NumPy.

With S the memory, a token does S *= decay; S += k u', where u = strength * (v - k'S); and it reads q'S. Unrolled, S is
the first memory plus the earlier tokens' k u', each decayed since. So the corrections u of a tile of rows solve one
triangular system, whether the rows are a prompt's chunk, a tree, or a single token.
"""

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.core import CpuOps, as_array, queued, sigmoid
from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.delta_net import DeltaNetDims, DeltaNetOps, DeltaNetWeights, RecurrentState
from ntx_gds.backend.tensor import Tensor


class CpuDeltaNetOps(CpuOps, DeltaNetOps):
    @queued
    def delta_net(
        self,
        x: Tensor,
        norm: Tensor,
        w: DeltaNetWeights,
        rows: Rows,
        memory: RecurrentState,
        out: Tensor,
    ) -> None:
        assert rows.states
        dims, h = memory.dims, self._norm(as_array(x), norm)
        decays = as_array(w.a) * np.logaddexp(0, self._apply(w.alpha, h) + as_array(w.dt_bias))
        inputs = self._apply(w.qkv, h), sigmoid(self._apply(w.beta, h)), decays
        results, taps = (
            np.empty((len(h), dims.heads, dims.value_size), np.float32),
            self._decode(w.conv1d),
        )
        masks = np.unpackbits(
            as_array(rows.tree_mask).view(np.uint8), axis=1, bitorder="little"
        ).astype(bool)
        for first, count, sequence, _, _ in as_array(rows.tiles):
            (slot, first_record), own = (
                as_array(rows.states)[sequence],
                np.arange(first, first + count),
            )
            state, in_tree = as_array(memory.states)[slot], masks[own].sum(1) > 0
            if as_array(rows.visible)[first] == (not in_tree[0]):  # nothing comes before it
                state[:] = 0
            if len(run := own[~in_tree]):
                records, ancestor_masks = (
                    np.empty((len(run), dims.record_floats), np.float32),
                    np.tri(len(run), dtype=bool),
                )
                results[run] = self._read(
                    dims, state, records, ancestor_masks, taps, *(each[run] for each in inputs)
                )
                _commit(dims, state, records)
            if len(tree := own[in_tree]):
                nodes = np.flatnonzero(masks[tree[-1]])[-1] + 1
                records, ancestor_masks = (
                    as_array(memory.records)[first_record:][:nodes],
                    masks[tree, :nodes],
                )
                results[tree] = self._read(
                    dims, state, records, ancestor_masks, taps, *(each[tree] for each in inputs)
                )
        gates = self._apply(w.gate, h)
        as_array(out)[:] = self._norm(results, w.norm).reshape(out.shape) * gates * sigmoid(gates)

    @queued
    def commit_delta(self, memory: RecurrentState, slot: int, path: Tensor) -> None:
        _commit(
            memory.dims, as_array(memory.states)[slot], as_array(memory.records)[as_array(path)]
        )

    def _read(
        self,
        dims: DeltaNetDims,
        state: Array,
        records: Array,
        ancestor_masks: Array,
        taps: Array,
        qkv: Array,
        strengths: Array,
        decays: Array,
    ) -> Array:
        """The rows are the last nodes, whose records it writes. lineages[row, node] marks it and its ancestors."""
        (recent, memory), (inputs, keys, corrections, logs) = (
            _parts_of_state(dims, state),
            _parts(dims, records),
        )
        old = len(records) - len(qkv)
        inputs[old:] = qkv
        paths = [np.flatnonzero(ancestor_mask) for ancestor_mask in ancestor_masks]
        windows = np.stack(
            [
                np.concatenate([recent, inputs[path[-dims.conv_kernel :]]])[-dims.conv_kernel :]
                for path in paths
            ]
        )
        q, k, v = self._heads_of(dims, (windows * taps.T).sum(1))
        keys[:, old:] = k
        for row, path in enumerate(paths):
            logs[:, old + row] = decays[row] + (logs[:, path[-2]] if len(path) > 1 else 0)
        left = np.exp(logs[:, old:, None])  # of the first memory
        shares = np.exp(
            np.where(ancestor_masks, logs[:, old:, None] - logs[:, None], -np.inf)
        )  # of each node's addition
        strengths = strengths.T[..., None]
        overlaps = strengths * shares * (k @ keys.swapaxes(1, 2))
        known = strengths * (v - left * (k @ memory)) - overlaps[..., :old] @ corrections[:, :old]
        corrections[:, old:] = _substitute(overlaps[..., old:], known)
        results: Array = left * (q @ memory) + shares * (q @ keys.swapaxes(1, 2)) @ corrections
        return results.swapaxes(0, 1)

    def _heads_of(self, dims: DeltaNetDims, convolved: Array) -> tuple[Array, Array, Array]:
        """q, k and v as [head, row, value]. Keys have length 1."""
        qk, v = np.split(
            convolved * sigmoid(convolved), [2 * dims.key_heads * dims.key_size], axis=1
        )
        qk = qk.reshape(len(qk), 2, dims.key_heads, dims.key_size).transpose(1, 2, 0, 3)
        qk = qk / np.sqrt(np.square(qk).sum(-1, keepdims=True) + np.float32(self.dims.eps))
        q, k = np.tile(qk, (1, dims.heads // dims.key_heads, 1, 1))
        return (
            q * np.float32(dims.key_size**-0.5),
            k,
            v.reshape(len(v), dims.heads, -1).swapaxes(0, 1),
        )


def _substitute(below: Array, values: Array) -> Array:
    """Solves (1 + below) u = values for each head, reading only what is below the diagonal."""
    for row in range(1, values.shape[1]):
        values[:, row] -= (below[:, row, None, :row] @ values[:, :row])[:, 0]
    return values


def _commit(dims: DeltaNetDims, state: Array, path: Array) -> None:
    (recent, memory), (inputs, keys, corrections, logs) = (
        _parts_of_state(dims, state),
        _parts(dims, path),
    )
    recent[:] = np.concatenate([recent, inputs])[len(inputs) :]
    memory *= np.exp(logs[:, -1, None, None])
    memory += (keys * np.exp(logs[:, -1:] - logs)[..., None]).swapaxes(1, 2) @ corrections


def _parts_of_state(dims: DeltaNetDims, state: Array) -> tuple[Array, Array]:
    recent, memory = np.split(state, [(dims.conv_kernel - 1) * dims.channels])
    return recent.reshape(-1, dims.channels), memory.reshape(
        dims.heads, dims.key_size, dims.value_size
    )


def _parts(dims: DeltaNetDims, records: Array) -> tuple[Array, Array, Array, Array]:
    """Views: inputs[node, channel], keys and corrections [head, node, value], and logs[head, node]."""
    by_head = records[:, dims.channels :].reshape(len(records), dims.heads, -1).swapaxes(0, 1)
    return (
        records[:, : dims.channels],
        by_head[..., : dims.key_size],
        by_head[..., dims.key_size : -1],
        by_head[..., -1],
    )
