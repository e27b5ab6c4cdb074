"""The states of a model's recurrent layers on the device, a slot for each sequence."""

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
    """On the host a state is bytes [layer, byte]. All goes by the compute stream, so it is ordered with the passes."""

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
        self._backend, self._ops, self._indices, layers = (
            backend,
            ops,
            indices,
            len(model.recurrent),
        )
        slots, nodes = states.shape[0] // layers, records.shape[0] // layers
        self.by_block: dict[Block, RecurrentState] = {
            block: RecurrentState(
                block.dims, states.rows(layer * slots, slots), records.rows(layer * nodes, nodes)
            )
            for layer, block in enumerate(model.recurrent)
        }
        self._shape = layers, states.row_bytes

    def blank(self) -> Array:
        return np.empty(self._shape, np.uint8)

    def read(self, slot: int) -> Array:
        """Blocks."""
        state = self.blank()
        for memory, layer in zip(self.by_block.values(), state, strict=True):
            self._backend.compute.download(memory.states.rows(slot, 1), layer)
        self._backend.compute.sync()
        return state

    def write(self, state: Array, slot: int) -> None:
        """Blocks."""
        for memory, layer in zip(self.by_block.values(), state.reshape(self._shape), strict=True):
            self._backend.compute.upload(layer, memory.states.rows(slot, 1))
        self._backend.compute.sync()

    def saver(self, snapshots: Mapping[int, tuple[int, Array]]) -> Callable[[Block, Rows], None]:
        """For a pass with `Batch.snapshots`. They are whole once the compute stream has run it."""
        layers = {block: layer for layer, block in enumerate(self.by_block)}

        def after_chunk(block: Block, rows: Rows) -> None:
            if wanted := snapshots.get(rows.first + rows.size):
                slot, state = wanted
                self._backend.compute.download(
                    self.by_block[block].states.rows(slot, 1), state[layers[block]]
                )

        return after_chunk

    def commit(self, sequence: CachedSequence, path: Sequence[int]) -> None:
        records = self._indices.send_indices([sequence.first_record + node for node in path])
        for memory in self.by_block.values():
            self._ops.commit_delta(memory, sequence.state_slot, records)
