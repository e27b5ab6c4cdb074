"""A model's recurrent layers keep their states on the device, in one slot for each sequence."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import Ops, Rows
from ntx_gds.backend.ops.delta_net import DeltaNetOps, RecurrentState
from ntx_gds.backend.staging import Staging
from ntx_gds.backend.tensor import Tensor
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.models.blocks.base import Block
from ntx_gds.models.decoder import Decoder


class RecurrentStates:
    """Moves recurrent states between the device and the host, and commits draft nodes to them.

    `states` is [layer * slot, state], and `records` is [layer * node, record]. On the host, one
    sequence's state is uint8 [layer, byte]. All work goes on the compute stream, so it is ordered
    with the passes.
    """

    def __init__(
        self,
        backend: Backend,
        ops: Ops,
        model: Decoder,
        states: Tensor,
        records: Tensor,
        indices: Staging,
    ) -> None:
        assert isinstance(ops, DeltaNetOps)
        self._backend = backend
        self._ops = ops
        self._indices = indices

        num_layers = len(model.recurrent_blocks)
        num_slots = states.shape[0] // num_layers
        num_records = records.shape[0] // num_layers
        self._host_shape = (num_layers, states.row_bytes)
        self.by_block: dict[Block, RecurrentState] = {}
        for layer, block in enumerate(model.recurrent_blocks):
            layer_states = states.rows(layer * num_slots, num_slots)
            layer_records = records.rows(layer * num_records, num_records)
            self.by_block[block] = RecurrentState(block.dims, layer_states, layer_records)

    def empty_host_state(self) -> Array:
        return np.empty(self._host_shape, np.uint8)

    def read(self, slot: int) -> Array:
        """Copies a slot's state to the host. Blocks."""
        host_state = self.empty_host_state()
        for layer, host_layer in zip(self.by_block.values(), host_state, strict=True):
            self._backend.compute.download(layer.states.rows(slot, 1), host_layer)
        self._backend.compute.sync()
        return host_state

    def write(self, host_state: Array, slot: int) -> None:
        """Copies a state from the host into a slot. Blocks."""
        host_layers = host_state.reshape(self._host_shape)
        for layer, host_layer in zip(self.by_block.values(), host_layers, strict=True):
            self._backend.compute.upload(host_layer, layer.states.rows(slot, 1))
        self._backend.compute.sync()

    def snapshot_hook(
        self, snapshots: Mapping[int, tuple[int, Array]]
    ) -> Callable[[Block, Rows], None]:
        """Returns the hook that takes a batch's snapshots. Each block calls it after each chunk.

        `snapshots` maps the end of a chunk, as a row of the batch, to a slot and to the array for
        that slot's state. The arrays are complete once the compute stream has run the pass.
        """
        layer_of = {block: layer for layer, block in enumerate(self.by_block)}

        def after_chunk(block: Block, rows: Rows) -> None:
            snapshot = snapshots.get(rows.first + rows.size)
            if snapshot:
                slot, host_state = snapshot
                device_state = self.by_block[block].states.rows(slot, 1)
                self._backend.compute.download(device_state, host_state[layer_of[block]])

        return after_chunk

    def commit(self, sequence: CachedSequence, path: Sequence[int]) -> None:
        """Applies the recorded updates of the accepted draft nodes to the sequence's state."""
        records = self._indices.send_indices([sequence.first_record + node for node in path])
        for layer in self.by_block.values():
            self._ops.commit_delta(layer, sequence.state_slot, records)
