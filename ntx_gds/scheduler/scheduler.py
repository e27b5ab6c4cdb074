"""Who takes part in the next pass. Plain bookkeeping: first come, first served, and the latest to start gives way."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.planner.capacity import Capacity
from ntx_gds.sampling.request import GenerationRequest


class Scheduler:
    def __init__(
        self,
        prefixes: PrefixCache,
        capacity: Capacity,
        on_leaving: Callable[[GenerationRequest], None] | None,
    ) -> None:
        self._prefix_cache, self._capacity, self._on_leaving = prefixes, capacity, on_leaving
        self.waiting: deque[GenerationRequest] = deque()
        self.running: list[
            GenerationRequest
        ] = []  # in the order of their rows, so that a shared page is written first
        self.preemptions = 0

    def next_pass(self) -> list[GenerationRequest]:
        """Gives all that run the pages for their unread tokens. Returns those that have just been let in."""
        for number, request in enumerate(self.running):
            while (
                request.sequence.pages_needed(len(request.token_ids)) > self._prefix_cache.available
            ):
                self._preempt()
                if number == len(self.running):
                    return []
            self._prefix_cache.reserve(request.sequence, len(request.token_ids))
        return self._admit() if self.waiting else []

    def passed(self) -> None:
        self._prefix_cache.passed()
        everyone, self.running[:] = (
            list(self.running),
            [each for each in self.running if each.remaining_tokens],
        )
        for request in everyone:
            if request.remaining_tokens:
                self._prefix_cache.share(request.sequence, request.token_ids)
            else:
                self._leave(request)

    def remove(self, request: GenerationRequest) -> None:
        if request in self.running:
            self.running.remove(request)
            self._leave(request)
        else:
            with suppress(ValueError):
                self.waiting.remove(request)

    def _admit(self) -> list[GenerationRequest]:
        first, rows = len(self.running), self._capacity.rows - len(self.running)
        headroom = sum(
            map(_grows_soon, self.running)
        )  # so that a newcomer is not put out again at once
        while self.waiting and len(self.running) < self._capacity.sequences:
            request = self.waiting[0]
            pages, unread = self._prefix_cache.cost(request.token_ids)
            headroom += _grows_soon(request)
            if self.running and (unread > rows or pages + headroom > self._prefix_cache.available):
                break
            self._prefix_cache.claim(request.sequence, request.token_ids)
            if not request.output_ids:
                request.cached_tokens = request.sequence.length
            rows -= len(request.token_ids) - request.sequence.length
            self.running.append(self.waiting.popleft())
        return self.running[first:]

    def _preempt(self) -> None:
        """Its pages stay cached until they are needed, and what it has lost by then is read again."""
        self._leave(request := self.running.pop(), preempted=True)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def _leave(self, request: GenerationRequest, *, preempted: bool = False) -> None:
        self._prefix_cache.release(request.sequence, request.token_ids, preempted=preempted)
        if self._on_leaving:
            self._on_leaving(request)


def _grows_soon(request: GenerationRequest) -> bool:
    return request.remaining_tokens - 1 > -len(request.token_ids) % PAGE_SIZE
