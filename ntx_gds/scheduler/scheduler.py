"""Who takes part in the next pass. Plain bookkeeping: first come, first served, and the latest to start gives way."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ntx_gds.backend.ops.core import PAGE_ENTRIES
from ntx_gds.kvcache.prefix_cache import Prefixes
from ntx_gds.planner.capacity import Capacity
from ntx_gds.sampling.request import Generation


class Admission:
    def __init__(self, prefixes: Prefixes, capacity: Capacity, on_leaving: Callable[[Generation], None] | None) -> None:
        self._prefixes, self._capacity, self._on_leaving = prefixes, capacity, on_leaving
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []  # in the order of their rows, so that a shared page is written first
        self.preemptions = 0

    def next_pass(self) -> list[Generation]:
        """Gives all that run the pages for their unread tokens. Returns those that have just been let in."""
        for number, generation in enumerate(self.running):
            while generation.sequence.lacks(len(generation.history)) > self._prefixes.available:
                self._preempt()
                if number == len(self.running):
                    return []
            self._prefixes.reserve(generation.sequence, len(generation.history))
        return self._admit() if self.waiting else []

    def passed(self) -> None:
        self._prefixes.passed()
        everyone, self.running[:] = list(self.running), [each for each in self.running if each.room]
        for generation in everyone:
            if generation.room:
                self._prefixes.share(generation.sequence, generation.history)
            else:
                self._leave(generation)

    def remove(self, generation: Generation) -> None:
        if generation in self.running:
            self.running.remove(generation)
            self._leave(generation)
        else:
            with suppress(ValueError):
                self.waiting.remove(generation)

    def _admit(self) -> list[Generation]:
        first, rows = len(self.running), self._capacity.rows - len(self.running)
        headroom = sum(map(_grows_soon, self.running))  # so that a newcomer is not put out again at once
        while self.waiting and len(self.running) < self._capacity.sequences:
            generation = self.waiting[0]
            pages, unread = self._prefixes.cost(generation.history)
            headroom += _grows_soon(generation)
            if self.running and (unread > rows or pages + headroom > self._prefixes.available):
                break
            self._prefixes.claim(generation.sequence, generation.history)
            if not generation.tokens:
                generation.cached_tokens = generation.sequence.length
            rows -= len(generation.history) - generation.sequence.length
            self.running.append(self.waiting.popleft())
        return self.running[first:]

    def _preempt(self) -> None:
        """Its pages stay cached until they are needed, and what it has lost by then is read again."""
        self._leave(generation := self.running.pop(), preempted=True)
        self.waiting.appendleft(generation)
        self.preemptions += 1

    def _leave(self, generation: Generation, *, preempted: bool = False) -> None:
        self._prefixes.release(generation.sequence, generation.history, preempted=preempted)
        if self._on_leaving:
            self._on_leaving(generation)


def _grows_soon(generation: Generation) -> bool:
    return generation.room - 1 > -len(generation.history) % PAGE_ENTRIES
