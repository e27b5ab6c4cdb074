"""Implements `DeltaNetOps` in NumPy.

With S as a head's SSM state, [key_dim, value_dim], each token does this:

    S *= decay
    u = beta * (v - k @ S)      # the correction
    S += outer(k, u)
    output = q @ S

Unrolled, S is the initial state plus each earlier token's outer(k, u), each decayed since. So the
corrections of a tile of rows solve one triangular system, whether the rows are a prompt's chunk, a
draft tree or a single token. A run of committed rows is treated as a tree without branches.
"""

from typing import NamedTuple

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.core import CpuOps, as_array, queued, sigmoid
from ntx_gds.backend.cpu.kv_cache import unpack_tree_mask
from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.delta_net import DeltaNetDims, DeltaNetOps, DeltaNetWeights, RecurrentState
from ntx_gds.backend.tensor import Tensor


class _Inputs(NamedTuple):
    """The projections of some rows."""

    qkv: Array  # [row, channel], before the convolution
    beta: Array  # [row, head]
    log_decay: Array  # [row, head]

    def take(self, rows: Array) -> "_Inputs":
        return _Inputs(self.qkv[rows], self.beta[rows], self.log_decay[rows])


class _State(NamedTuple):
    """Views of one sequence's state."""

    conv: Array  # [conv_kernel - 1, channel]: the convolution's last inputs
    ssm: Array  # [head, key_dim, value_dim]


class _Records(NamedTuple):
    """Views of some nodes' records."""

    conv_inputs: Array  # [node, channel]
    keys: Array  # [head, node, key_dim]
    corrections: Array  # [head, node, value_dim]
    log_decays: Array  # [head, node], summed from the root


class CpuDeltaNetOps(CpuOps, DeltaNetOps):
    """The specification of the ops in ops/delta_net.py."""

    @queued
    def delta_net(
        self,
        x: Tensor,
        norm: Tensor | None,
        weights: DeltaNetWeights,
        rows: Rows,
        state: RecurrentState,
        out: Tensor,
    ) -> None:
        assert rows.states
        dims = state.dims
        h = self._normed(x, norm)
        dt = np.logaddexp(0, self._linear(weights.alpha, h) + as_array(weights.dt_bias))  # softplus
        inputs = _Inputs(
            qkv=self._linear(weights.qkv, h),
            beta=sigmoid(self._linear(weights.beta, h)),
            log_decay=as_array(weights.a) * dt,
        )
        conv_weight = self._dequantize(weights.conv1d)
        tree_masks = unpack_tree_mask(as_array(rows.tree_mask))
        heads = np.empty((len(h), dims.value_heads, dims.value_dim), np.float32)

        for first_row, tile_rows, sequence, _, _ in as_array(rows.tiles):
            slot, first_record = as_array(rows.states)[sequence]
            tile = np.arange(first_row, first_row + tile_rows)
            is_node = tree_masks[tile].sum(1) > 0

            # A committed row counts itself among its visible keys, and a tree node does not.
            num_visible = as_array(rows.visible)[first_row]
            committed_before = num_visible if is_node[0] else num_visible - 1
            if committed_before == 0:
                as_array(state.states)[slot] = 0
            initial = _view_state(dims, as_array(state.states)[slot])

            run = tile[~is_node]
            if len(run):
                records = _view_records(dims, np.empty((len(run), dims.record_floats), np.float32))
                ancestors = np.tri(len(run), dtype=bool)
                heads[run] = self._delta_rule(
                    dims, initial, records, ancestors, conv_weight, inputs.take(run)
                )
                _commit(initial, records)

            nodes = tile[is_node]
            if len(nodes):
                tree_size = np.flatnonzero(tree_masks[nodes[-1]])[-1] + 1
                tree_records = as_array(state.records)[first_record : first_record + tree_size]
                records = _view_records(dims, tree_records)
                ancestors = tree_masks[nodes, :tree_size]
                heads[nodes] = self._delta_rule(
                    dims, initial, records, ancestors, conv_weight, inputs.take(nodes)
                )

        gates = self._linear(weights.gate, h)
        normed = self._rms_norm(heads, weights.norm).reshape(out.shape)
        if not dims.sigmoid_gate:
            normed = normed * gates  # SiLU is its input times the sigmoid.
        as_array(out)[:] = normed * sigmoid(gates)

    @queued
    def commit_delta(self, state: RecurrentState, slot: int, path: Tensor) -> None:
        records = _view_records(state.dims, as_array(state.records)[as_array(path)])
        _commit(_view_state(state.dims, as_array(state.states)[slot]), records)

    def _delta_rule(
        self,
        dims: DeltaNetDims,
        initial: _State,
        records: _Records,
        ancestors: Array,
        conv_weight: Array,
        inputs: _Inputs,
    ) -> Array:
        """Returns the rows' outputs, [row, head, value_dim], and leaves the state alone.

        The rows are the last nodes of `records`, and it writes their records. `ancestors` is
        bool [row, node], and marks the row's own node and those on its path from the root.
        """
        num_old = len(records.conv_inputs) - len(inputs.qkv)
        old = slice(None, num_old)
        new = slice(num_old, None)
        paths = [np.flatnonzero(row_ancestors) for row_ancestors in ancestors]

        records.conv_inputs[new] = inputs.qkv
        convolved = _convolve(initial.conv, records.conv_inputs, paths, conv_weight)
        q, k, v = self._split_heads(dims, convolved * sigmoid(convolved))
        records.keys[:, new] = k

        log_decays = records.log_decays
        for row, path in enumerate(paths):
            parent_log_decay = log_decays[:, path[-2]] if len(path) > 1 else 0
            log_decays[:, num_old + row] = inputs.log_decay[row] + parent_log_decay
        # These say how much is left, at each row, of the initial state and of each node's addition.
        state_decay = np.exp(log_decays[:, new, None])  # [head, row, 1]
        log_node_decay = log_decays[:, new, None] - log_decays[:, None]
        node_decay = np.exp(np.where(ancestors, log_node_decay, -np.inf))  # [head, row, node]

        beta = inputs.beta.T[..., None]  # [head, row, 1]
        all_keys = records.keys.swapaxes(1, 2)  # [head, key_dim, node]
        overlaps = beta * node_decay * (k @ all_keys)  # [head, row, node]
        known = beta * (v - state_decay * (k @ initial.ssm))
        known = known - overlaps[..., old] @ records.corrections[:, old]
        records.corrections[:, new] = _forward_substitute(overlaps[..., new], known)

        from_state = state_decay * (q @ initial.ssm)
        from_nodes = (node_decay * (q @ all_keys)) @ records.corrections
        outputs: Array = from_state + from_nodes
        return outputs.swapaxes(0, 1)

    def _split_heads(self, dims: DeltaNetDims, qkv: Array) -> tuple[Array, Array, Array]:
        """Splits [row, channel] into q, k and v, each [value head, row, value].

        It L2-normalises q and k, and scales q.
        """
        num_rows = len(qkv)
        qk, v = np.split(qkv, [2 * dims.key_heads * dims.key_dim], axis=1)
        qk = qk.reshape(num_rows, 2, dims.key_heads, dims.key_dim).transpose(1, 2, 0, 3)
        qk = qk / np.sqrt(np.square(qk).sum(-1, keepdims=True) + np.float32(self.dims.eps))
        q, k = np.tile(qk, (1, dims.value_heads // dims.key_heads, 1, 1))
        q = q * np.float32(dims.key_dim**-0.5)
        v = v.reshape(num_rows, dims.value_heads, dims.value_dim).swapaxes(0, 1)
        return q, k, v


def _convolve(conv_state: Array, conv_inputs: Array, paths: list[Array], weight: Array) -> Array:
    """Returns the causal convolution at the end of each path of nodes, as [row, channel]."""
    conv_kernel = weight.shape[1]
    windows = []
    for path in paths:
        history = np.concatenate([conv_state, conv_inputs[path[-conv_kernel:]]])
        windows.append(history[-conv_kernel:])
    convolved: Array = (np.stack(windows) * weight.T).sum(1)
    return convolved


def _forward_substitute(lower: Array, values: Array) -> Array:
    """Solves (I + lower) @ u = values in place, for each head. It reads only below the diagonal."""
    for row in range(1, values.shape[1]):
        values[:, row] -= (lower[:, row, None, :row] @ values[:, :row])[:, 0]
    return values


def _commit(state: _State, path: _Records) -> None:
    """Applies the records of a path, from the root down, to a state."""
    num_nodes = len(path.conv_inputs)
    state.conv[:] = np.concatenate([state.conv, path.conv_inputs])[num_nodes:]

    ssm = state.ssm
    ssm *= np.exp(path.log_decays[:, -1, None, None])
    decay_since = np.exp(path.log_decays[:, -1:] - path.log_decays)  # [head, node]
    ssm += (path.keys * decay_since[..., None]).swapaxes(1, 2) @ path.corrections


def _view_state(dims: DeltaNetDims, floats: Array) -> _State:
    conv, ssm = np.split(floats, [(dims.conv_kernel - 1) * dims.channels])
    return _State(
        conv=conv.reshape(-1, dims.channels),
        ssm=ssm.reshape(dims.value_heads, dims.key_dim, dims.value_dim),
    )


def _view_records(dims: DeltaNetDims, floats: Array) -> _Records:
    by_head = floats[:, dims.channels :].reshape(len(floats), dims.value_heads, -1).swapaxes(0, 1)
    return _Records(
        conv_inputs=floats[:, : dims.channels],
        keys=by_head[..., : dims.key_dim],
        corrections=by_head[..., dims.key_dim : -1],
        log_decays=by_head[..., -1],
    )
