"""Finds the parts of a runner's buffers that a pass leaves idle, so that they can hold weights."""

from ntx_gds.backend.ops.core import Ops
from ntx_gds.backend.tensor import Tensor
from ntx_gds.kvcache.storage import KVStorage
from ntx_gds.runner.batch import Batch


class IdleVram:
    """Lists the buffers that most passes do not fill.

    The workspace and the residual stream `x` are sized for the longest prompt, and the KV cache
    for the longest text.
    """

    def __init__(self, ops: Ops, x: Tensor, kv: KVStorage) -> None:
        self._workspace = ops.idle_workspace()
        self._x = x
        self._kv = kv
        self.regions = [region for region, _ in self._workspace]
        self.regions.append(x)
        self.regions.extend(kv.lendable)

    def busy_bytes(self, batch: Batch) -> list[int]:
        """Returns how much of the start of each of the `regions` is in use until the next pass."""
        num_rows = len(batch.tokens)
        num_kv_slots = self._kv.slots_reached(batch.slot_mapping)
        busy = []
        for region, max_idle_rows in self._workspace:
            busy.append(region.nbytes if num_rows > max_idle_rows else 0)
        busy.append(num_rows * self._x.row_bytes)
        for cache in self._kv.lendable:
            busy.append(num_kv_slots * cache.row_bytes)
        return busy
