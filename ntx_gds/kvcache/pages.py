"""Which cache entries belong to which sequence. Plain bookkeeping, with no device calls."""

from dataclasses import dataclass, field

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.sizes import ceil_div

Tokens = tuple[int, ...]


def common_length(first: Tokens, second: Tokens) -> int:
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


@dataclass(eq=False)
class CachedSequence:
    """Committed tokens fill places 0 to length - 1. The nodes of a tree that awaits its commit follow, in order."""

    pages: list[int] = field(default_factory=list)
    length: int = 0
    ancestor_masks: list[int] = field(
        default_factory=list
    )  # by node: a bit for itself and for each ancestor
    state_slot: int = -1  # of its recurrent state
    first_record: int = 0  # of its tree's nodes, in recurrent layers
    snapshots: dict[int, Array] = field(
        default_factory=dict
    )  # by length: where the next pass saves its state

    def kv_slot(self, place: int) -> int:
        return self.pages[place // PAGE_SIZE] * PAGE_SIZE + place % PAGE_SIZE

    def pages_needed(self, places: int) -> int:
        """The further pages that so many places need."""
        return max(ceil_div(places, PAGE_SIZE) - len(self.pages), 0)


class PagePool:
    """Only a recurrent model has `slots`, one of which goes with a sequence's pages, and `records`, for all trees."""

    def __init__(self, pages: int, slots: int = 0, records: int = 0) -> None:
        self.free, self.free_slots = list(reversed(range(pages))), list(reversed(range(slots)))
        self.is_recurrent, self.records = slots > 0, records
        self._trees: dict[CachedSequence, int] = {}  # where each one's records end

    def has_room(self, sequence: CachedSequence, places: int) -> bool:
        return sequence.pages_needed(places) <= len(self.free)

    def resize(self, sequence: CachedSequence, places: int) -> None:
        """Gives the sequence just the pages that so many places need."""
        wanted = ceil_div(places, PAGE_SIZE)
        if not self.has_room(sequence, places):
            raise ValueError(f"the KV cache has no room for {places} tokens")
        while len(sequence.pages) < wanted:
            sequence.pages.append(self.free.pop())
        while len(sequence.pages) > wanted:
            self.free.append(sequence.pages.pop())
        if wanted and sequence.state_slot < 0 and self.is_recurrent:
            sequence.state_slot = self.free_slots.pop()
        elif not wanted and sequence.state_slot >= 0:
            self.free_slots.append(sequence.state_slot)
            sequence.state_slot = -1

    def add_records(self, sequence: CachedSequence, nodes: int) -> None:
        """A tree's records are consecutive, so only the latest tree can grow."""
        if nodes and self.is_recurrent:
            end = next(reversed(self._trees.values()), 0)
            if sequence not in self._trees:
                sequence.first_record = end
            assert self._trees.get(sequence, end) == end <= self.records - nodes
            self._trees[sequence] = end + nodes

    def truncate(self, sequence: CachedSequence, length: int) -> None:
        """Also drops its tree. A length of 0 gives every page back. A recurrent state is not wound back."""
        self._trees.pop(sequence, None)
        sequence.length = length
        sequence.ancestor_masks.clear()
        self.resize(sequence, length)
