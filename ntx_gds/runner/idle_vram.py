"""The parts of an engine's buffers that a pass leaves alone."""

from ntx_gds.backend.ops.core import Ops
from ntx_gds.backend.tensor import Tensor
from ntx_gds.kvcache.storage import KVStorage
from ntx_gds.runner.batch import Batch


class IdleMemory:
    """Scratch is sized for the longest prompt, and the KV cache for the longest text."""

    def __init__(self, ops: Ops, x: Tensor, kv: KVStorage) -> None:
        self._workspace, self._x, self._kv = ops.idle_workspace(), x, kv
        self.regions = [*(region for region, _ in self._workspace), x, *kv.lendable]

    def busy_bytes(self, batch: Batch) -> list[int]:
        """From the start of each region, until the next pass."""
        rows, entries = len(batch.tokens), self._kv.entries_reached(batch)
        return [
            *(region.nbytes * (rows > most_rows) for region, most_rows in self._workspace),
            rows * self._x.row_bytes,
            *(entries * cache.row_bytes for cache in self._kv.lendable),
        ]
