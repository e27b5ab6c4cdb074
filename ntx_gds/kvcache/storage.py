"""Holds the KV cache's memory, and moves pages within it, to the host and back.

Here a page means that page of every layer.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import PAGE_SIZE, Ops
from ntx_gds.backend.staging import Staging
from ntx_gds.backend.tensor import Tensor
from ntx_gds.kvcache.recurrent_state import RecurrentStates
from ntx_gds.models.blocks.base import Block
from ntx_gds.models.decoder import Decoder


class KVStorage(ABC):
    """Gives each attention block its KV cache. All its methods are ordered with the passes.

    `device_kv` is [KV slot, byte], for one or more layers. If it holds fewer layers than the model
    has, they take turns in it.

    Attributes:
        caches: Each attention block's part of `device_kv`.
        states: The recurrent states that go with the cache, if the model has any.
        can_move_pages: `copy`, `read` and `write` work. They need scratch that not every plan has.
        lendable: The caches whose KV slots from `slots_reached` on may hold streamed weights.
    """

    states: RecurrentStates | None = None
    can_move_pages = True
    lendable: Sequence[Tensor] = ()

    def __init__(self, backend: Backend, model: Decoder, device_kv: Tensor, num_pages: int) -> None:
        self._backend = backend
        self._model = model
        self._num_pages = num_pages
        self._highest_written_page = 0
        self.page_bytes = len(model.kv_blocks) * PAGE_SIZE * device_kv.row_bytes

        slots_per_layer = num_pages * PAGE_SIZE
        self.caches: dict[Block, Tensor] = {}
        for layer, block in enumerate(model.kv_blocks):
            first_slot = (layer * slots_per_layer) % device_kv.shape[0]
            self.caches[block] = device_kv.rows(first_slot, slots_per_layer)

    def slots_reached(self, written_slots: Sequence[int]) -> int:
        """Returns how many leading KV slots of each layer have ever been in use.

        Call it for every pass, with the KV slots that the pass writes. Pages are handed out from
        the lowest on, so the result grows with the text that the cache holds.
        """
        last_page = max(written_slots) // PAGE_SIZE
        self._highest_written_page = max(self._highest_written_page, last_page)
        return (self._highest_written_page + 1) * PAGE_SIZE

    def identity(self) -> bytes:
        """Returns a hash that is equal wherever the same tokens give the same pages.

        It keys the prefix cache on disk, so a change to what is hashed invalidates saved prompts.
        """
        return self.identity_with(self._model.file.identity())

    def identity_with(self, file_identity: str) -> bytes:
        """Returns what `identity` would be, if the model's file had this identity."""
        model = self._model
        unit_names = [unit.name for unit in model.units + model.fixed_units]
        parts = (file_identity, model.dims.kv_type, unit_names, self._backend.name)
        return hashlib.sha256(repr(parts).encode()).digest()

    def layers(self, written_slots: Sequence[int], pages: Iterable[int]) -> Iterator[int]:
        """Yields each layer's index. Ops that are queued before the next see that layer's cache.

        The pass writes `written_slots`, and its sequences hold `pages`.
        """
        return iter(range(self._model.n_layer))

    @abstractmethod
    def move_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies KV slots within every layer. The sources and targets may overlap."""

    @abstractmethod
    def copy(self, source: int, page: int) -> None:
        """Copies the page `source` over `page`."""

    @abstractmethod
    def read(self, page: int) -> Array:
        """Returns a copy of the page's bytes. Blocks."""

    @abstractmethod
    def write(self, data: Array, page: int) -> None:
        """Overwrites the page with bytes that `read` has returned. Blocks."""


class ResidentKV(KVStorage):
    """Keeps the whole cache in VRAM. Every move goes by the compute stream, through `scratch`."""

    def __init__(
        self,
        backend: Backend,
        ops: Ops,
        model: Decoder,
        device_kv: Tensor,
        *,
        scratch: Tensor,
        indices: Staging,
        states: RecurrentStates | None,
    ) -> None:
        num_layers = len(model.kv_blocks)
        num_pages = device_kv.shape[0] // PAGE_SIZE // num_layers
        super().__init__(backend, model, device_kv, num_pages)
        self._ops = ops
        self._indices = indices
        self._slot_scratch = scratch
        # In these two views, a row is one layer's part of a page.
        layer_page_bytes = PAGE_SIZE * device_kv.row_bytes
        self._by_page = device_kv.view(0, (num_layers * num_pages, layer_page_bytes))
        self._page_scratch = scratch.view(0, (num_layers, layer_page_bytes))
        self.states = states
        self.can_move_pages = scratch.nbytes >= self.page_bytes
        self.lendable = list(self.caches.values())

    def move_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        count = len(sources)
        indices = self._indices.send_indices([*sources, *targets])
        source_rows = indices.rows(0, count)
        target_rows = indices.rows(count, count)
        for cache in self.caches.values():
            self._ops.copy_rows(cache, source_rows, self._slot_scratch, None)
            self._ops.copy_rows(self._slot_scratch, None, cache, target_rows)

    def copy(self, source: int, page: int) -> None:
        self._gather(source)
        self._scatter(page)

    def read(self, page: int) -> Array:
        self._gather(page)
        return self._backend.to_host(self._page_scratch)

    def write(self, data: Array, page: int) -> None:
        self._backend.from_host(data, self._page_scratch)
        self._scatter(page)

    def _gather(self, page: int) -> None:
        self._ops.copy_rows(self._by_page, self._upload_rows_of(page), self._page_scratch, None)

    def _scatter(self, page: int) -> None:
        self._highest_written_page = max(self._highest_written_page, page)
        self._ops.copy_rows(self._page_scratch, None, self._by_page, self._upload_rows_of(page))

    def _upload_rows_of(self, page: int) -> Tensor:
        """Uploads the page's row in `_by_page` for each layer."""
        return self._indices.send_indices(range(page, self._by_page.shape[0], self._num_pages))
