"""Where the KV cache is kept, and how its pages move, with all their layers, within it and to and from the host."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import PAGE_SIZE, Ops
from ntx_gds.backend.staging import Staging
from ntx_gds.backend.tensor import Tensor
from ntx_gds.kvcache.recurrent_state import RecurrentStates
from ntx_gds.models.decoder import Decoder
from ntx_gds.runner.batch import Batch


class KVStorage(ABC):
    """All that it does is ordered with the passes. `kv` is device memory for one or more layers."""

    states: RecurrentStates | None = None
    is_usable = True  # for whole pages
    lendable: Sequence[Tensor] = ()  # caches that are idle past `entries_reached`

    def __init__(self, backend: Backend, model: Decoder, kv: Tensor, pages: int) -> None:
        self._backend, self._model, self._pages = backend, model, pages
        self.page_bytes, entries = (
            len(model.kv_blocks) * PAGE_SIZE * kv.row_bytes,
            pages * PAGE_SIZE,
        )
        self.caches = {
            block: kv.rows(n * entries % kv.shape[0], entries)
            for n, block in enumerate(model.kv_blocks)
        }
        self._last_page = 0  # of all that were ever written

    def entries_reached(self, batch: Batch) -> int:
        """Call it for every batch. Pages are handed out from the first on, so this grows with the text that is held."""
        self._last_page = max(self._last_page, max(batch.slot_mapping) // PAGE_SIZE)
        return (self._last_page + 1) * PAGE_SIZE

    def identity(self) -> bytes:
        """Equal where the same tokens give the same pages."""
        model, units = self._model, [unit.name for unit in (*self._model.units, *self._model.fixed)]
        parts = model.file.identity(), model.dims.kv_type, units, self._backend.name
        return hashlib.sha256(repr(parts).encode()).digest()

    def layers(self, batch: Batch) -> Iterator[int]:
        """Numbers the layers. Ops that are queued before the next number see that layer's cache."""
        return iter(range(self._model.layers))

    @abstractmethod
    def move_entries(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """The two may overlap."""

    @abstractmethod
    def copy(self, source: int, page: int) -> None: ...

    @abstractmethod
    def read(self, page: int) -> Array:
        """Blocks."""

    @abstractmethod
    def write(self, data: Array, page: int) -> None:
        """Blocks."""


class ResidentKV(KVStorage):
    """In VRAM. All goes by the compute stream, and through `scratch`."""

    def __init__(
        self,
        backend: Backend,
        ops: Ops,
        model: Decoder,
        kv: Tensor,
        scratch: Tensor,
        indices: Staging,
        states: RecurrentStates | None,
    ) -> None:
        layers = len(model.kv_blocks)
        super().__init__(backend, model, kv, kv.shape[0] // PAGE_SIZE // layers)
        self._ops, self._indices, self.states, self._entries = ops, indices, states, scratch
        self._kv = kv.view(0, (layers * self._pages, PAGE_SIZE * kv.row_bytes))
        self._scratch = scratch.view(0, (layers, self._kv.row_bytes))
        self.is_usable, self.lendable = (
            scratch.nbytes >= self.page_bytes,
            list(self.caches.values()),
        )

    def move_entries(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        both, count = self._indices.send_indices([*sources, *targets]), len(sources)
        for cache in self.caches.values():
            self._ops.copy_rows(cache, both.rows(0, count), self._entries, None)
            self._ops.copy_rows(self._entries, None, cache, both.rows(count, count))

    def copy(self, source: int, page: int) -> None:
        self._ops.copy_rows(self._kv, self._rows(source), self._scratch, None)
        self._store(page)

    def read(self, page: int) -> Array:
        self._ops.copy_rows(self._kv, self._rows(page), self._scratch, None)
        return self._backend.to_host(self._scratch)

    def write(self, data: Array, page: int) -> None:
        self._backend.from_host(data, self._scratch)
        self._store(page)

    def _store(self, page: int) -> None:
        self._last_page = max(self._last_page, page)
        self._ops.copy_rows(self._scratch, None, self._kv, self._rows(page))

    def _rows(self, page: int) -> Tensor:
        return self._indices.send_indices(range(page, self._kv.shape[0], self._pages))
