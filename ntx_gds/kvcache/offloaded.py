"""Keeps the KV cache in pinned RAM. Its layers take turns in a few buffers on the device."""

import mmap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.backend.pinning import pinning
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.host_memory import host_array
from ntx_gds.kvcache.storage import KVStorage
from ntx_gds.models.decoder import Decoder
from ntx_gds.report import Reporter
from ntx_gds.sizes import MIB, round_up

LAYERS_ON_DEVICE = 2  # One layer computes while the next loads.

# Two uploads with no more than this between them become one, which bounds the number of copies.
_MAX_GAP_BYTES = MIB


class _Run(NamedTuple):
    """Names consecutive pages or KV slots."""

    first: int
    size: int


class OffloadedKV(KVStorage):
    """For each layer, a pass uploads its sequences' pages, and downloads the KV slots it writes.

    The compute stream waits for every upload and does every download. So once that stream is idle,
    the host may touch the cache.
    """

    def __init__(
        self,
        backend: Backend,
        model: Decoder,
        device_kv: Tensor,
        num_pages: int,
        reporter: Reporter,
    ) -> None:
        super().__init__(backend, model, device_kv, num_pages)
        self._device_caches = list(self.caches.values())
        layer_bytes = num_pages * PAGE_SIZE * device_kv.row_bytes
        # Layers may be pinned apart, so no two share a page of RAM.
        layer_stride = round_up(layer_bytes, mmap.PAGESIZE)
        memory = host_array(model.n_layer * layer_stride).reshape(model.n_layer, layer_stride)
        by_layer = memory[:, :layer_bytes]
        self._by_slot = by_layer.reshape(model.n_layer, -1, device_kv.row_bytes)
        self._by_page = by_layer.reshape(model.n_layer, num_pages, -1)
        self._loaded = [backend.event() for _ in range(LAYERS_ON_DEVICE)]
        self._released = [backend.event() for _ in range(LAYERS_ON_DEVICE)]
        with pinning(backend) as pinner:
            pinner.pin(memory)
        pinner.report(reporter, "KV cache")

    def layers(self, written_slots: Sequence[int], pages: Iterable[int]) -> Iterator[int]:
        compute = self._backend.compute
        num_layers = len(self._device_caches)
        sorted_slots = np.unique(written_slots)
        page_runs = self._pages_to_upload(sorted_slots, pages)
        slot_runs = _merge_into_runs(sorted_slots, max_gap=0)

        for layer in range(min(LAYERS_ON_DEVICE, num_layers)):
            self._upload(layer, page_runs)
        for layer, cache in enumerate(self._device_caches):
            compute.wait(self._loaded[layer % LAYERS_ON_DEVICE])
            yield layer
            for first, size in slot_runs:
                host_slots = self._by_slot[layer, first : first + size]
                compute.download(cache.rows(first, size), host_slots.ravel())
            compute.record(self._released[layer % LAYERS_ON_DEVICE])
            if layer + LAYERS_ON_DEVICE < num_layers:
                self._upload(layer + LAYERS_ON_DEVICE, page_runs)

    def move_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._backend.compute.sync()
        self._by_slot[:, targets] = self._by_slot[:, sources]

    def copy(self, source: int, page: int) -> None:
        self.write(self.read(source), page)

    def read(self, page: int) -> Array:
        self._backend.compute.sync()
        return self._by_page[:, page].copy()

    def write(self, data: Array, page: int) -> None:
        self._backend.compute.sync()
        self._by_page[:, page] = data.reshape(len(self._device_caches), -1)

    def _pages_to_upload(self, written_slots: Array, pages: Iterable[int]) -> list[_Run]:
        """Leaves out the pages that the pass overwrites completely."""
        written_pages, slots_per_page = np.unique(written_slots // PAGE_SIZE, return_counts=True)
        overwritten = written_pages[slots_per_page == PAGE_SIZE]
        needed = np.setdiff1d(np.fromiter(pages, int), overwritten)
        layer_page_bytes = self._by_page.shape[2]
        return _merge_into_runs(needed, max_gap=_MAX_GAP_BYTES // layer_page_bytes)

    def _upload(self, layer: int, page_runs: list[_Run]) -> None:
        stream = self._backend.copy
        cache = self._device_caches[layer]
        # The buffer's last release also comes after this layer's downloads in the previous pass.
        stream.wait(self._released[layer % LAYERS_ON_DEVICE])
        for first, size in page_runs:
            host_pages = self._by_page[layer, first : first + size]
            stream.upload(host_pages.ravel(), cache.rows(first * PAGE_SIZE, size * PAGE_SIZE))
        stream.record(self._loaded[layer % LAYERS_ON_DEVICE])


def _merge_into_runs(numbers: Array, max_gap: int) -> list[_Run]:
    """Covers the sorted `numbers` with runs. A run spans gaps of up to `max_gap` missing ones."""
    if not len(numbers):
        return []
    run_starts = np.flatnonzero(np.diff(numbers) > max_gap + 1) + 1
    runs = []
    for members in np.split(numbers, run_starts):
        first = int(members[0])
        last = int(members[-1])
        runs.append(_Run(first, last - first + 1))
    return runs
