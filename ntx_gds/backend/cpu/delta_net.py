"""Implements `DeltaNetOps` in NumPy.

With S as a head's SSM state, [key_dim, value_dim], each token does this:

    S *= decay                  # In KDA, each row of S has its own.
    u = beta * (v - k @ S)      # the correction
    S += outer(k, u)
    output = q @ S

Unrolled, S is the initial state plus each earlier token's outer(k, u), each decayed since. So the
corrections of a tile of rows solve one triangular system, whether the rows are a prompt's chunk, a
draft tree or a single token. A run of committed rows is treated as a tree without branches.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.core import CpuOps, as_array, queued
from ntx_gds.backend.cpu.formulas import sigmoid
from ntx_gds.backend.cpu.kv_cache import unpack_tree_mask
from ntx_gds.backend.ops.core import Rows
from ntx_gds.backend.ops.delta_net import (
    DeltaNetDims,
    DeltaNetOps,
    DeltaNetWeights,
    KdaWeights,
    RecurrentState,
)
from ntx_gds.backend.tensor import Tensor

# KDA has a decay for each pair of rows and each channel, so it solves for few rows at once.
_KDA_TILE_ROWS = 16


class _Inputs(NamedTuple):
    """The projections of some rows."""

    qkv: Array  # [row, channel], before the convolution
    beta: Array  # [row, head]
    log_decay: Array  # [row, head, head_decays]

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
    log_decays: Array  # [head, node, head_decays], summed from the root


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
        dims = state.dims
        h = self._normed(x, norm)
        qkv = self._linear(weights.qkv, h)
        if weights.gate:
            gates = self._linear(weights.gate, h)
        else:
            qkv, gates = _split_qkvz(dims, qkv)
        beta = self._linear(weights.beta, h)
        if weights.alpha:
            alpha = self._linear(weights.alpha, h)
        else:
            group_heads = dims.value_heads // dims.key_heads
            beta, alpha = _split_by_key_head(dims, beta, [group_heads])

        dt = np.logaddexp(0, alpha + as_array(weights.dt_bias))  # softplus
        log_decay = as_array(weights.a) * dt
        inputs = _Inputs(qkv, sigmoid(beta), log_decay[..., None])
        heads = self._run_heads(inputs, self._dequantize(weights.conv1d), rows, state)
        as_array(out)[:] = self._gated_norm(dims, heads, weights.norm, gates)

    @queued
    def kda(
        self,
        x: Tensor,
        norm: Tensor | None,
        weights: KdaWeights,
        rows: Rows,
        state: RecurrentState,
        out: Tensor,
    ) -> None:
        dims = state.dims
        h = self._normed(x, norm)
        qkv = np.concatenate([self._linear(layer, h) for layer in weights.qkv], axis=1)
        conv_weight = np.concatenate([self._dequantize(part) for part in weights.conv1d])
        gates = self._linear(weights.g_b, self._linear(weights.g_a, h))

        dt = self._linear(weights.f_b, self._linear(weights.f_a, h)) + as_array(weights.dt_bias)
        dt = dt.reshape(len(h), dims.value_heads, dims.key_dim)
        a = as_array(weights.a)[:, None]
        if dims.min_log_decay:
            log_decay = np.float32(dims.min_log_decay) * sigmoid(-a * dt)
        else:
            log_decay = a * np.logaddexp(0, dt)
        inputs = _Inputs(qkv, sigmoid(self._linear(weights.beta, h)), log_decay)
        heads = self._run_heads(inputs, conv_weight, rows, state)
        as_array(out)[:] = self._gated_norm(dims, heads, weights.norm, gates)

    @queued
    def commit_delta(self, state: RecurrentState, slot: int, path: Tensor) -> None:
        records = _view_records(state.dims, as_array(state.records)[as_array(path)])
        _commit(_view_state(state.dims, as_array(state.states)[slot]), records)

    def _gated_norm(self, dims: DeltaNetDims, heads: Array, weight: Tensor, gates: Array) -> Array:
        normed = self._rms_norm(heads, weight).reshape(gates.shape)
        if not dims.sigmoid_gate:
            normed = normed * gates  # SiLU is its input times the sigmoid.
        gated: Array = normed * sigmoid(gates)
        return gated

    def _run_heads(
        self, inputs: _Inputs, conv_weight: Array, rows: Rows, state: RecurrentState
    ) -> Array:
        """Returns all rows' outputs, [row, head, value_dim], and updates the states and records."""
        assert rows.states
        dims = state.dims
        tree_masks = unpack_tree_mask(as_array(rows.tree_mask))
        heads = np.empty((rows.size, dims.value_heads, dims.value_dim), np.float32)

        for sequence, tile in _tiles(dims, rows):
            slot, first_record = as_array(rows.states)[sequence]
            is_node = tree_masks[tile].sum(1) > 0

            # A committed row counts itself among its visible keys, and a tree node does not.
            num_visible = as_array(rows.visible)[tile[0]]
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
        return heads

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
        state_decay = np.exp(log_decays[:, new])  # [head, row, decay]
        log_node_decay = log_decays[:, new, None] - log_decays[:, None]  # [head, row, node, decay]
        node_decay = np.exp(np.where(ancestors[..., None], log_node_decay, -np.inf))

        # Each row's k and q read the initial state, and overlap the keys of the nodes.
        beta = inputs.beta.T[..., None]  # [head, row, 1]
        if dims.channel_decay:  # These decays cannot be taken out of the dot products.
            predicted = (state_decay * k) @ initial.ssm
            from_state = (state_decay * q) @ initial.ssm
            decayed_keys = node_decay * records.keys[:, None]
            overlaps = beta * (decayed_keys @ k[..., None])[..., 0]  # [head, row, node]
            scores = (decayed_keys @ q[..., None])[..., 0]
        else:
            predicted = state_decay * (k @ initial.ssm)
            from_state = state_decay * (q @ initial.ssm)
            all_keys = records.keys.swapaxes(1, 2)  # [head, key_dim, node]
            overlaps = beta * node_decay[..., 0] * (k @ all_keys)
            scores = node_decay[..., 0] * (q @ all_keys)

        known = beta * (v - predicted) - overlaps[..., old] @ records.corrections[:, old]
        records.corrections[:, new] = _forward_substitute(overlaps[..., new], known)
        outputs: Array = from_state + scores @ records.corrections
        return outputs.swapaxes(0, 1)

    def _split_heads(self, dims: DeltaNetDims, qkv: Array) -> tuple[Array, Array, Array]:
        """Splits [row, channel] into q, k and v, each [value head, row, value].

        It L2-normalises q and k, and scales q.
        """
        num_rows = len(qkv)
        qk, v = np.split(qkv, [2 * dims.key_heads * dims.key_dim], axis=1)
        qk = qk.reshape(num_rows, 2, dims.key_heads, dims.key_dim).transpose(1, 2, 0, 3)
        eps = np.float32(dims.qk_eps or self.dims.eps)
        qk = qk / np.sqrt(np.square(qk).sum(-1, keepdims=True) + eps)
        group_heads = dims.value_heads // dims.key_heads
        if dims.by_key_head:
            q, k = np.repeat(qk, group_heads, axis=1)
        else:
            q, k = np.tile(qk, (1, group_heads, 1, 1))
        q = q * np.float32(dims.key_dim**-0.5)
        v = v.reshape(num_rows, dims.value_heads, dims.value_dim).swapaxes(0, 1)
        return q, k, v


def _tiles(dims: DeltaNetDims, rows: Rows) -> Iterator[tuple[int, Array]]:
    """Yields a sequence and some of its rows, to be solved for together."""
    for first_row, tile_rows, sequence, _, _ in as_array(rows.tiles):
        end = first_row + tile_rows
        step = _KDA_TILE_ROWS if dims.channel_decay else tile_rows
        for start in range(first_row, end, step):
            yield sequence, np.arange(start, min(start + step, end))


def _split_by_key_head(dims: DeltaNetDims, values: Array, cuts: list[int]) -> list[Array]:
    """Cuts each key head's share of a row at these places, and gathers the pieces of each kind."""
    by_head = values.reshape(len(values), dims.key_heads, -1)
    return [piece.reshape(len(values), -1) for piece in np.split(by_head, cuts, axis=2)]


def _split_qkvz(dims: DeltaNetDims, qkvz: Array) -> tuple[Array, Array]:
    """Returns the convolution's input and the gates."""
    group_values = dims.value_heads // dims.key_heads * dims.value_dim
    cuts = [dims.key_dim, 2 * dims.key_dim, 2 * dims.key_dim + group_values]
    q, k, v, gates = _split_by_key_head(dims, qkvz, cuts)
    return np.concatenate([q, k, v], axis=1), gates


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
    ssm *= np.exp(path.log_decays[:, -1, :, None])
    decay_since = np.exp(path.log_decays[:, -1:] - path.log_decays)  # [head, node, decay]
    ssm += (path.keys * decay_since).swapaxes(1, 2) @ path.corrections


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
        corrections=by_head[..., dims.key_dim : -dims.head_decays],
        log_decays=by_head[..., -dims.head_decays :],
    )
