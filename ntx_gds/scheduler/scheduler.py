"""The scheduler decides which requests take part in the next pass. It makes no device calls."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.disk_loader import DiskLoader
from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.planner.capacity import Capacity
from ntx_gds.sampling.request import GenerationRequest


class Scheduler:
    """Admits requests first come, first served. When KV pages run out, it preempts the newest.

    `on_release` is called for each request that finishes, is cancelled or is preempted. With a
    `disk_loader`, a request keeps its place in the queue until its pages have come from the disk.
    """

    def __init__(
        self,
        prefix_cache: PrefixCache,
        capacity: Capacity,
        on_release: Callable[[GenerationRequest], None] | None,
        disk_loader: DiskLoader | None = None,
    ) -> None:
        self._prefix_cache = prefix_cache
        self._capacity = capacity
        self._on_release = on_release
        self._disk_loader = disk_loader
        self.waiting: deque[GenerationRequest] = deque()
        # These are in the order of their rows, so a shared page is written before it is read.
        self.running: list[GenerationRequest] = []
        self.preemptions = 0

    def schedule(self, max_disk_wait_s: float = 0.0) -> list[GenerationRequest]:
        """Gives each running request the KV pages for its next pass, and then admits more.

        Returns the requests that it has just admitted.
        """
        for index, request in enumerate(self.running):
            num_tokens = len(request.token_ids)
            while request.sequence.pages_needed(num_tokens) > self._prefix_cache.available_pages:
                self._preempt_newest()
                if index == len(self.running):  # The request has preempted itself.
                    return []
            self._prefix_cache.reserve(request.sequence, num_tokens)
        return self._admit(max_disk_wait_s) if self.waiting else []

    def finish_pass(self) -> None:
        """Offers the pages that the pass has filled for reuse, and releases finished requests."""
        self._prefix_cache.finish_pass()
        requests = list(self.running)
        self.running[:] = [request for request in requests if not request.finished]
        for request in requests:
            if request.finished:
                self._release(request)
            else:
                self._prefix_cache.cache_full_pages(request.sequence, request.token_ids)

    def remove(self, request: GenerationRequest) -> None:
        """Takes a request out of whichever queue holds it, if any does."""
        if request in self.running:
            self.running.remove(request)
            self._release(request)
        else:
            with suppress(ValueError):
                self.waiting.remove(request)
            if self._disk_loader:
                self._disk_loader.forget(request.sequence)

    def _admit(self, max_disk_wait_s: float) -> list[GenerationRequest]:
        loader = self._disk_loader
        deadline = time.monotonic() + max_disk_wait_s
        if loader:
            for request in islice(self.waiting, 1, self._capacity.sequences):
                loader.look_ahead(request.sequence, request.token_ids)

        admitted = []
        free_rows = self._capacity.rows - len(self.running)
        # These pages stay free, so that a request is not preempted right after its admission.
        headroom = sum(1 for request in self.running if _may_outgrow_last_page(request))
        while self.waiting and len(self.running) < self._capacity.sequences:
            request = self.waiting[0]
            num_pages, num_rows = self._prefix_cache.admission_cost(request.token_ids)
            if _may_outgrow_last_page(request):
                headroom += 1
            fits = (
                num_rows <= free_rows and num_pages + headroom <= self._prefix_cache.available_pages
            )
            if self.running and not fits:
                break
            if loader and not loader.load(request.sequence, request.token_ids, deadline):
                break

            self._prefix_cache.start_sequence(request.sequence, request.token_ids)
            if not request.output_ids:  # A preempted request keeps its first count.
                request.cached_tokens = request.sequence.length
            free_rows -= len(request.token_ids) - request.sequence.length
            self.waiting.popleft()
            self.running.append(request)
            admitted.append(request)
        return admitted

    def _preempt_newest(self) -> None:
        """Sends the newest request back to the head of the queue.

        Its pages stay cached until others need them. What it has lost by then is recomputed.
        """
        request = self.running.pop()
        self._release(request, preempted=True)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def _release(self, request: GenerationRequest, *, preempted: bool = False) -> None:
        self._prefix_cache.release(request.sequence, request.token_ids, preempted=preempted)
        if self._on_release:
            self._on_release(request)


def _may_outgrow_last_page(request: GenerationRequest) -> bool:
    free_in_last_page = -len(request.token_ids) % PAGE_SIZE
    tokens_to_store = request.remaining_tokens - 1  # The last token never enters the KV cache.
    return tokens_to_store > free_in_last_page
