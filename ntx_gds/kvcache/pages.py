"""The page pool tracks which KV pages belong to which sequence. It makes no device calls.

A *position* counts tokens within a sequence. A *KV slot* is where the KV cache keeps the key and
value of one position. A sequence's list of pages, which vLLM calls its block table, maps the first
to the second. A sequence has one such list for each page group (see layout.py).
"""

import heapq
from array import array
from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass, field

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.sizes import ceil_div

Tokens = tuple[int, ...]
PageTable = MutableSequence[int]

NO_PAGE = -1
_NO_STATE_SLOT = -1


def new_page_table(length: int = 0) -> PageTable:
    """Returns an int32 array of NO_PAGE. Every pass copies it, which is slow for a list."""
    return array("i", [NO_PAGE]) * length


def common_prefix_length(first: Tokens, second: Tokens) -> int:
    """Counts the leading tokens in which the two agree."""
    for position, (token, other) in enumerate(zip(first, second, strict=False)):
        if token != other:
            return position
    return min(len(first), len(second))


def pages_of_window(windows: Sequence[int]) -> int:
    """Counts the pages that the window groups need before a sequence's last page.

    All groups slide with the largest window, so that a page of tokens has all its parts or none.
    """
    return ceil_div(max(windows, default=0), PAGE_SIZE)


def first_window_page(windows: Sequence[int], length: int) -> int:
    """Returns the index of the first page that a sequence of this length needs in a window group.

    The window counts from the start of its last page, so it moves a whole page at a time.
    """
    return max(length // PAGE_SIZE - pages_of_window(windows), 0)


def max_window_pages(windows: Sequence[int], num_rows: int) -> int:
    """Returns the most pages of a window group that a sequence holds in a pass of so many rows."""
    return pages_of_window(windows) + ceil_div(PAGE_SIZE - 1 + num_rows, PAGE_SIZE)


@dataclass(eq=False)
class CachedSequence:
    """Describes what the KV cache holds of one sequence.

    Committed tokens fill positions 0 to `length` - 1. The nodes of a draft tree that awaits its
    commit are stored after them, in the order in which they were added.
    """

    pages: PageTable = field(default_factory=new_page_table)
    length: int = 0
    # Each window group has a table as long as `pages`, with NO_PAGE where the window has passed.
    window_pages: list[PageTable] = field(default_factory=list)
    page_at_slide: int = 0  # `PagePool.slide_windows` last ran while the length was in this page.
    # Each node of the draft tree has a mask, with a bit for itself and for each of its ancestors.
    ancestor_masks: list[int] = field(default_factory=list)
    node_tokens: list[int] = field(default_factory=list)  # It starts with those nodes' tokens.
    # This starts with the committed tokens. A request shares its own list, which is ahead of them.
    token_ids: list[int] = field(default_factory=list)
    # A separate draft model has written its part of the pages for so many leading tokens.
    draft_length: int = 0
    draft_nodes: int = 0  # So many leading nodes of its path are known to have that part.
    length_on_disk: int = 0  # The disk cache has so many tokens of its prompt, in page group 0.

    # Only recurrent models use the fields below.
    state_slot: int = _NO_STATE_SLOT
    first_record: int = 0  # The records of the draft tree's nodes start here.
    # When the next pass reaches one of these lengths, it copies the state into that array.
    snapshots: dict[int, Array] = field(default_factory=dict)

    def kv_slot(self, position: int, group: int = 0) -> int:
        pages = self.window_pages[group - 1] if group else self.pages
        return pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE

    def note_tokens(self, tokens: Sequence[int]) -> None:
        """Records the tokens that will be committed next."""
        self.token_ids[self.length : self.length + len(tokens)] = tokens

    def pages_needed(self, num_tokens: int) -> int:
        """Counts the pages that the sequence lacks in each group, to hold `num_tokens` in all."""
        return max(ceil_div(num_tokens, PAGE_SIZE) - len(self.pages), 0)


class PagePool:
    """Hands out KV pages to sequences. It always takes the lowest page that is free.

    Only a recurrent model has `slots` and `records`. A sequence has one slot for its recurrent
    state for as long as it has any page. A draft node records its update of the state rather than
    applying it, and all trees share the records.

    Attributes:
        windows: The sliding window of each page group from 1 on.
        max_rows: The most rows that one sequence has in a pass.
        free_pages: The free pages, as a heap. Only `take` and `give_back` may change it.
        top: One more than the highest page that is not free.
    """

    def __init__(
        self,
        pages: int,
        slots: int = 0,
        records: int = 0,
        *,
        windows: Sequence[int] = (),
        max_rows: int | None = None,
    ) -> None:
        self.num_pages = pages
        self.windows = windows
        self.num_groups = 1 + len(windows)
        self.max_rows = max_rows or pages * PAGE_SIZE
        self.free_pages = list(range(pages))
        self.top = 0
        self._is_taken = [False] * pages
        self.free_state_slots = list(reversed(range(slots)))
        self.is_recurrent = slots > 0
        self.num_records = records
        # This has the end of each draft tree's records. The latest tree comes last.
        self._record_ends: dict[CachedSequence, int] = {}

    @property
    def num_taken(self) -> int:
        return self.num_pages - len(self.free_pages)

    def page_tables(self, sequence: CachedSequence) -> list[PageTable]:
        """Returns the sequence's own list of pages for each group."""
        while len(sequence.window_pages) < len(self.windows):
            sequence.window_pages.append(new_page_table())
        return [sequence.pages, *sequence.window_pages]

    def take(self) -> int:
        """Returns the lowest free page. There must be one."""
        page = heapq.heappop(self.free_pages)
        self._is_taken[page] = True
        self.top = max(self.top, page + 1)
        return page

    def give_back(self, page: int) -> None:
        assert page != NO_PAGE and self._is_taken[page]
        self._is_taken[page] = False
        heapq.heappush(self.free_pages, page)
        # Each step down undoes the step up of one `take`.
        while self.top and not self._is_taken[self.top - 1]:
            self.top -= 1

    def can_fit(self, sequence: CachedSequence, num_tokens: int) -> bool:
        """Tells whether enough pages are free for the sequence to hold `num_tokens` in all."""
        return sequence.pages_needed(num_tokens) * self.num_groups <= len(self.free_pages)

    def resize(self, sequence: CachedSequence, num_tokens: int) -> None:
        """Gives the sequence exactly the pages that `num_tokens` need."""
        num_pages = ceil_div(num_tokens, PAGE_SIZE)
        if not self.can_fit(sequence, num_tokens):
            raise ValueError(f"the KV cache has no room for {num_tokens} tokens")
        if num_pages != len(sequence.pages):
            for table in self.page_tables(sequence):
                self._resize_table(table, num_pages)

        if num_pages:
            self.give_state_slot(sequence)
        elif sequence.state_slot != _NO_STATE_SLOT:
            self.free_state_slots.append(sequence.state_slot)
            sequence.state_slot = _NO_STATE_SLOT

    def slide_windows(self, sequence: CachedSequence) -> None:
        """Frees the pages that the windows have passed. It is not for the prefix cache's sequences.

        The sequence cannot be truncated to an earlier page afterwards, but it can be emptied.
        """
        last_page = sequence.length // PAGE_SIZE
        if last_page == sequence.page_at_slide:
            return
        sequence.page_at_slide = last_page
        first = first_window_page(self.windows, sequence.length)
        for table in sequence.window_pages:
            for index in reversed(range(first)):
                if table[index] == NO_PAGE:
                    break
                self.give_back(table[index])
                table[index] = NO_PAGE

    def give_state_slot(self, sequence: CachedSequence) -> None:
        """Gives the sequence a slot for its recurrent state, if it needs one and has none."""
        if self.is_recurrent and sequence.state_slot == _NO_STATE_SLOT:
            sequence.state_slot = self.free_state_slots.pop()

    def add_records(self, sequence: CachedSequence, num_nodes: int) -> None:
        """Reserves records for more nodes of the sequence's draft tree.

        A tree's records are consecutive, so only the latest tree can grow.
        """
        if not num_nodes or not self.is_recurrent:
            return
        first_free = next(reversed(self._record_ends.values()), 0)
        if sequence in self._record_ends:
            assert self._record_ends[sequence] == first_free
        else:
            sequence.first_record = first_free
        assert first_free + num_nodes <= self.num_records
        self._record_ends[sequence] = first_free + num_nodes

    def truncate(self, sequence: CachedSequence, length: int) -> None:
        """Sets the sequence's length, and drops its draft tree.

        A length of 0 gives every page back. A recurrent state is not rolled back.
        """
        self._record_ends.pop(sequence, None)
        if length < sequence.length:
            sequence.page_at_slide = 0
        sequence.length = length
        sequence.draft_length = min(sequence.draft_length, length)
        sequence.draft_nodes = min(sequence.draft_nodes, length // PAGE_SIZE)
        sequence.ancestor_masks.clear()
        self.resize(sequence, length)

    def _resize_table(self, table: PageTable, num_pages: int) -> None:
        while len(table) < num_pages:
            table.append(self.take())
        while len(table) > num_pages:
            page = table.pop()
            if page != NO_PAGE:
                self.give_back(page)
