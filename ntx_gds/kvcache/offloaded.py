"""A KV cache in pinned RAM, whose layers take turns in slots on the device."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.host_memory import host_array
from ntx_gds.kvcache.storage import KVStorage
from ntx_gds.models.decoder import Decoder
from ntx_gds.report import Reporter
from ntx_gds.runner.batch import Batch
from ntx_gds.sizes import MIB

SLOTS = 2  # one in use, and one loading
_BRIDGED_BYTES = MIB  # between two uploads. Sending them too bounds the count of copies


class OffloadedKV(KVStorage):
    """A pass uploads the pages that its sequences had, and downloads the entries that it adds.

    The compute stream waits for every upload and does every download, so once it is idle the host may touch the cache.
    """

    def __init__(
        self, backend: Backend, model: Decoder, slots: Tensor, pages: int, reporter: Reporter
    ) -> None:
        super().__init__(backend, model, slots, pages)
        self._slots, memory = list(self.caches.values()), host_array(pages * self.page_bytes)
        self._entries = memory.reshape(model.layers, -1, slots.row_bytes)
        self._by_page = memory.reshape(model.layers, pages, -1)
        self._loaded, self._released = ([backend.event() for _ in range(SLOTS)] for _ in range(2))
        if not backend.pin(memory):
            reporter.warn(
                "The driver refused to pin the KV cache in RAM, so it moves more slowly. Lower --max-seqs."
            )

    def layers(self, batch: Batch) -> Iterator[int]:
        compute, count, written = (
            self._backend.compute,
            len(self._slots),
            np.unique(batch.slot_mapping),
        )
        pages, rows = np.unique(written // PAGE_SIZE, return_counts=True)
        used = np.fromiter(chain.from_iterable(sequence.pages for sequence in batch.sequences), int)
        old = _runs(
            np.setdiff1d(used, pages[rows == PAGE_SIZE]), _BRIDGED_BYTES // self._by_page.shape[2]
        )
        new = _runs(written, 0)
        for layer in range(min(SLOTS, count)):
            self._upload(layer, old)
        for layer, slot in enumerate(self._slots):
            compute.wait(self._loaded[layer % SLOTS])
            yield layer
            for first, size in new:
                compute.download(
                    slot.rows(first, size), self._entries[layer, first : first + size].ravel()
                )
            compute.record(self._released[layer % SLOTS])
            if layer + SLOTS < count:
                self._upload(layer + SLOTS, old)

    def move_entries(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._backend.compute.sync()
        self._entries[:, targets] = self._entries[:, sources]

    def copy(self, source: int, page: int) -> None:
        self.write(self.read(source), page)

    def read(self, page: int) -> Array:
        self._backend.compute.sync()
        return self._by_page[:, page].copy()

    def write(self, data: Array, page: int) -> None:
        self._backend.compute.sync()
        self._by_page[:, page] = data.reshape(len(self._slots), -1)

    def _upload(self, layer: int, pages: list[tuple[int, int]]) -> None:
        copy, slot = self._backend.copy, self._slots[layer]
        copy.wait(
            self._released[layer % SLOTS]
        )  # which is also after this layer's downloads in the pass before
        for first, size in pages:
            source = self._by_page[layer, first : first + size].ravel()
            copy.upload(source, slot.rows(first * PAGE_SIZE, size * PAGE_SIZE))
        copy.record(self._loaded[layer % SLOTS])


def _runs(numbers: Array, gap: int) -> list[tuple[int, int]]:
    """The first and the size of ranges that cover the sorted `numbers`, and bridge up to `gap` missing ones."""
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > gap + 1) + 1)
    return [(int(run[0]), int(run[-1] - run[0]) + 1) for run in runs if len(run)]
