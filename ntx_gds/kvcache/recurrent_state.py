"""A model's recurrent layers keep their states on the device, in one slot for each sequence."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import Ops, Rows
from ntx_gds.backend.ops.states import StateBuffers
from ntx_gds.backend.staging import Staging
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.models.blocks.base import Module


class RecurrentStates:
    """Moves recurrent states between the device and the host, and commits draft nodes to them.

    On the host, one sequence's state is the bytes of each layer in turn. All work goes on the
    compute stream, so it is ordered with the passes.
    """

    def __init__(
        self,
        backend: Backend,
        ops: Ops,
        by_block: Mapping[Module, StateBuffers],
        indices: Staging,
    ) -> None:
        self._backend = backend
        self._ops = ops
        self._indices = indices
        self.by_block = by_block
        self._host_spans: dict[Module, slice] = {}
        self._host_bytes = 0
        for block, layer in by_block.items():
            start = self._host_bytes
            self._host_bytes += layer.states.row_bytes
            self._host_spans[block] = slice(start, self._host_bytes)

    def empty_host_state(self) -> Array:
        return np.empty(self._host_bytes, np.uint8)

    def read(self, slot: int) -> Array:
        """Copies a slot's state to the host. Blocks."""
        host_state = self.empty_host_state()
        for block in self.by_block:
            self._download(block, slot, host_state)
        self._backend.compute.sync()
        return host_state

    def write(self, host_state: Array, slot: int) -> None:
        """Copies a state from the host into a slot. Blocks."""
        for block, layer in self.by_block.items():
            host_layer = host_state[self._host_spans[block]]
            self._backend.compute.upload(host_layer, layer.states.rows(slot, 1))
        self._backend.compute.sync()

    def snapshot_hook(
        self, snapshots: Mapping[int, tuple[int, Array]]
    ) -> Callable[[Module, Rows], None]:
        """Returns the hook that takes a batch's snapshots. Each block calls it after each chunk.

        `snapshots` maps the end of a chunk, as a row of the batch, to a slot and to the array for
        that slot's state. The arrays are complete once the compute stream has run the pass.
        """

        def after_chunk(block: Module, rows: Rows) -> None:
            snapshot = snapshots.get(rows.first + rows.size)
            if snapshot:
                slot, host_state = snapshot
                self._download(block, slot, host_state)

        return after_chunk

    def commit(self, sequence: CachedSequence, path: Sequence[int]) -> None:
        """Applies the recorded updates of the accepted draft nodes to the sequence's state."""
        records = self._indices.send_indices([sequence.first_record + node for node in path])
        for block, layer in self.by_block.items():
            block.commit_state(self._ops, layer, sequence.state_slot, records)

    def _download(self, block: Module, slot: int, host_state: Array) -> None:
        device_state = self.by_block[block].states.rows(slot, 1)
        self._backend.compute.download(device_state, host_state[self._host_spans[block]])
