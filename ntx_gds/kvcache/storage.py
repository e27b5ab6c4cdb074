"""Holds the KV cache's pages, and moves them within the cache, to the host and back."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import COPY_FIELDS, Ops
from ntx_gds.backend.staging import Staging
from ntx_gds.backend.tensor import Tensor
from ntx_gds.kvcache.layout import KVLayout
from ntx_gds.kvcache.recurrent_state import RecurrentStates
from ntx_gds.kvcache.tree_commit import EntryCopy
from ntx_gds.models.blocks.caches import CacheSpec, PagedCache
from ntx_gds.models.decoder import Decoder


class KVStorage(ABC):
    """Gives each block the caches that it has declared. All methods are ordered with the passes.

    Attributes:
        states: The recurrent states that go with the cache, if the model has any.
    """

    def __init__(
        self, backend: Backend, model: Decoder, layout: KVLayout, states: RecurrentStates | None
    ) -> None:
        self._backend = backend
        self._model = model
        self.layout = layout
        self.page_bytes = layout.page_bytes
        self.states = states

    def identity(self) -> bytes:
        """Returns a hash that is equal wherever the same tokens give the same pages.

        It keys the prefix cache on disk, so a change to what is hashed invalidates saved prompts.
        """
        return self.identity_with(self._model.file.identity())

    def identity_with(self, file_identity: str) -> bytes:
        """Returns what `identity` would be, if the model's file had this identity."""
        model = self._model
        unit_names = [unit.name for unit in model.stored_units]
        parts = (file_identity, model.dims.kv_type, unit_names, self._backend.name, *model.kv_tags)
        return hashlib.sha256(repr(parts).encode()).digest()

    def read(self, page: int) -> Array:
        """Returns a copy of the page's bytes. Blocks."""
        data = np.empty(self.page_bytes, np.uint8)
        self.download(page, data)
        self.sync()
        return data

    def write(self, data: Array, page: int) -> None:
        """Overwrites the page with bytes that `read` has returned. Blocks."""
        self.upload(data, page)
        self.sync()

    def sync(self) -> None:
        """Blocks until all queued copies are done."""
        self._backend.compute.sync()

    def one_pass(
        self, num_pages: int, slots: Sequence[int], pages: Iterable[int]
    ) -> AbstractContextManager[None]:
        """Surrounds a pass that writes these KV slots, and whose sequences hold these pages.

        All of them lie within the first `num_pages`, whose `pool_bytes` must be below the floor.
        """
        return nullcontext()

    @abstractmethod
    def pool_bytes(self, num_pages: int) -> int:
        """Returns how much of the VRAM pool a pass takes while so many pages are in use."""

    @abstractmethod
    def use(self, spec: CacheSpec) -> AbstractContextManager[PagedCache]:
        """Yields the cache, which is valid only for ops that are queued inside the block."""

    @abstractmethod
    def copy_entries(self, lists: Sequence[Sequence[EntryCopy]]) -> None:
        """Runs the lists of copies that `commit_copies` has returned. There must be one."""

    @abstractmethod
    def copy(self, source: int, page: int) -> None:
        """Copies the page `source` over `page`."""

    @abstractmethod
    def download(self, page: int, out: Array) -> None:
        """Queues a copy of the page to the host. It is complete after `sync`."""

    @abstractmethod
    def upload(self, data: Array, page: int) -> None:
        """Queues a copy from the host over the page. The host must leave `data` until `sync`."""


class ResidentKV(KVStorage):
    """Keeps the pages at the bottom of the VRAM pool. Every move goes by the compute stream.

    Args:
        pages: That memory, as [page, byte].
        reserve: It takes so many leading bytes of the pool from the weights.
        indices: It carries the lists of copies to the device.
    """

    def __init__(
        self,
        backend: Backend,
        ops: Ops,
        model: Decoder,
        layout: KVLayout,
        states: RecurrentStates | None,
        *,
        pages: Tensor,
        reserve: Callable[[int], None],
        indices: Staging,
    ) -> None:
        super().__init__(backend, model, layout, states)
        self._ops = ops
        self._pages = pages
        self._reserve = reserve
        self._indices = indices
        self._leases: dict[CacheSpec, AbstractContextManager[PagedCache]] = {}
        for spec, place in layout.places.items():
            cache = PagedCache(pages.view(place.offset, pages.shape), place.group)
            self._leases[spec] = nullcontext(cache)

    def pool_bytes(self, num_pages: int) -> int:
        return num_pages * self.page_bytes

    def use(self, spec: CacheSpec) -> AbstractContextManager[PagedCache]:
        return self._leases[spec]

    def copy_entries(self, lists: Sequence[Sequence[EntryCopy]]) -> None:
        shape = (len(lists), max(map(len, lists)), COPY_FIELDS)
        table = self._indices.device.view(0, shape, Type.I64)
        host_table = self._indices.host()[: table.nbytes].view(np.int64).reshape(shape)
        host_table[:] = 0  # Shorter lists end in copies of no bytes.
        for copies, fields in zip(lists, host_table, strict=True):
            fields[: len(copies)] = [self._fields_of(copy) for copy in copies]
        self._indices.send(table.nbytes)
        self._ops.copy_in_order(self._pages, table)

    def copy(self, source: int, page: int) -> None:
        self._backend.compute.copy(self._pages.rows(source, 1), self._page_to_write(page))

    def download(self, page: int, out: Array) -> None:
        self._backend.compute.download(self._pages.rows(page, 1), out)

    def upload(self, data: Array, page: int) -> None:
        self._backend.compute.upload(data, self._page_to_write(page))

    def _fields_of(self, copy: EntryCopy) -> tuple[int, int, int]:
        source = self._entry_offset(copy.source, copy.source_slot)
        target = self._entry_offset(copy.target, copy.target_slot)
        return source, target, self.layout.places[copy.target].entry_bytes

    def _entry_offset(self, spec: CacheSpec, slot: int) -> int:
        place = self.layout.places[spec]
        page, entry = place.entry_of(slot)
        return page * self.page_bytes + place.offset + entry * place.entry_bytes

    def _page_to_write(self, page: int) -> Tensor:
        self._reserve(self.pool_bytes(page + 1))
        return self._pages.rows(page, 1)
