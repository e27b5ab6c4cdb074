"""Decides which worker answers which item. This module does not import Ray."""

from collections.abc import Callable, Hashable, Iterable

from ntx_gds.jobs.rows import BatchItem, Result


class Assignments:
    """Tracks the items that were handed out and have no row yet.

    A silent worker may be slow or hung, and nothing tells which. So it keeps its items, and a
    worker that has nothing else to do gets them too. Only the first result of an item counts.
    """

    def __init__(self, read_items: Callable[[int], list[BatchItem]]) -> None:
        self._read_items = read_items
        self._unfinished: dict[int, BatchItem] = {}  # The keys are the items' numbers.
        self._held: dict[Hashable, set[int]] = {}  # A worker has these numbers in its engine.

    def is_busy(self, worker: Hashable) -> bool:
        return bool(self._held.get(worker))

    def assign(
        self, worker: Hashable, max_items: int, late_workers: Iterable[Hashable] = ()
    ) -> list[BatchItem]:
        """Gives out the items of dropped workers, then unread ones, then those of late workers."""
        if max_items == 0:
            return []
        items = self._not_held_by(self._held)[:max_items]
        items += self._read_items(max_items - len(items))
        self._hold(worker, items)

        punctual_workers = self._held.keys() - set(late_workers)
        copies = self._not_held_by(punctual_workers)[: max_items - len(items)]
        self._hold(worker, copies)
        return items + copies

    def finish(self, worker: Hashable, results: Iterable[Result]) -> list[Result]:
        """Takes a worker's results. Returns those that are the first for their items."""
        first_results = []
        for result in results:
            number = result.label.number
            self._held[worker].remove(number)
            if number in self._unfinished:
                del self._unfinished[number]
                first_results.append(result)
        return first_results

    def drop(self, worker: Hashable) -> None:
        """Frees the items of a worker that will send no more results."""
        self._held.pop(worker, None)

    def _hold(self, worker: Hashable, items: list[BatchItem]) -> None:
        held = self._held.setdefault(worker, set())
        for item in items:
            self._unfinished[item.label.number] = item
            held.add(item.label.number)

    def _not_held_by(self, workers: Iterable[Hashable]) -> list[BatchItem]:
        numbers = set(self._unfinished)
        for worker in workers:
            numbers -= self._held[worker]
        return [self._unfinished[number] for number in sorted(numbers)]
