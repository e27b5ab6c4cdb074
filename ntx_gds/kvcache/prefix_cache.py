"""Keeps what the model has read, as a tree of pages, for any later sequence that starts with the same tokens.

A page that no sequence uses is idle. When pages run short, the longest idle moves to RAM, and from there it is dropped.
A sequence lets go of its pages last to first, so both orders hold children before their parents.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.disk_cache import DiskCache, page_key
from ntx_gds.kvcache.pages import CachedSequence, PagePool, Tokens, common_length
from ntx_gds.kvcache.state_checkpoints import CheckpointPolicy, StateCheckpoints
from ntx_gds.kvcache.storage import KVStorage
from ntx_gds.sizes import ceil_div


@dataclass(eq=False, slots=True)
class _Prefix:
    """Only one with a full page of tokens has children."""

    tokens: Tokens
    parent: "_Prefix | None"
    key: bytes  # in the store
    page: int = -1  # unless it is in RAM
    users: int = 0
    written: bool = True  # else the coming pass writes it
    children: dict[Tokens, "_Prefix"] = field(default_factory=dict)
    ordered: list[Tokens] = field(default_factory=list)  # the children's tokens

    def closest(self, tokens: Tokens) -> tuple["_Prefix | None", int]:
        """The child that agrees for longest, and for how long. In sorted order, that is a neighbour."""
        at = bisect_left(self.ordered, tokens)
        near = (self.children[other] for other in self.ordered[max(at - 1, 0) : at + 1])
        found = ((child, common_length(child.tokens, tokens)) for child in near)
        return max(found, key=lambda pair: pair[1], default=(None, 0))


class PrefixCache:
    """Sequences only read the pages that they share. The tail of a prefix that ends within a page is copied."""

    def __init__(
        self,
        pool: PagePool,
        mover: KVStorage,
        spill_pages: int = 0,
        store: DiskCache | None = None,
        saving: CheckpointPolicy | None = None,
    ) -> None:
        self._pool, self._mover, self._spill_pages, self._store = pool, mover, spill_pages, store
        self._root = _Prefix((), None, mover.identity() if store else b"")
        self._paths: dict[
            CachedSequence, list[_Prefix]
        ] = {}  # the shared pages with which each sequence starts
        self._idle: OrderedDict[_Prefix, None] = OrderedDict()
        self._spilled: OrderedDict[_Prefix, Array] = OrderedDict()
        self._promised: list[_Prefix] = []
        self._checkpoints = (
            StateCheckpoints(mover.states, saving or CheckpointPolicy(), store, self._root.key)
            if mover.states
            else None
        )

    @property
    def available(self) -> int:
        return len(self._pool.free) + len(self._idle)

    def cost(self, tokens: Sequence[int]) -> tuple[int, int]:
        """At most how many available pages and rows a sequence of these tokens would take."""
        prefix, known = self._root, list[_Prefix]()
        while child := prefix.children.get(_page_of(tokens, len(known), len(tokens) - 1)):
            if len(child.tokens) < PAGE_SIZE or child.page < 0:
                break
            known.append(prefix := child)
        start = len(known) * PAGE_SIZE
        if self._checkpoints:
            lengths = self._checkpoints.lengths(tokens[:start])
            start = next(
                (n for n in lengths if not n % PAGE_SIZE or self._copies(known[n // PAGE_SIZE])), 0
            )
        shared = sum(1 for _ in takewhile(lambda each: each.users, known[: start // PAGE_SIZE]))
        return CachedSequence().pages_needed(len(tokens)) - shared, len(tokens) - start

    def claim(self, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        """Starts an empty sequence with all that is known of the tokens, except the last, whose logits are needed.

        It gets pages for the rest too. Later sequences may share those at once, if their rows follow in the same pass.
        """
        path, known = self._hold_known(tokens)
        starts = [known, known - known % PAGE_SIZE]
        if self._checkpoints:
            self._checkpoints.recall(tokens[:known])
            starts = [*self._checkpoints.lengths(tokens[:known]), 0]
        for start in starts:
            while len(path) > ceil_div(start, PAGE_SIZE):
                self._let_go(path.pop())
            if not start % PAGE_SIZE or (self.available and self._copies(path[-1])):
                break
        tail = path.pop() if start % PAGE_SIZE else None
        self._paths[sequence], sequence.pages, sequence.length = (
            path,
            [prefix.page for prefix in path],
            start,
        )
        if tail:
            self.reserve(sequence, start)
            self._mover.copy(tail.page, sequence.pages[-1])
            self._let_go(tail)
        self.reserve(sequence, len(tokens))
        if self._checkpoints:
            self._checkpoints.resume(sequence, tokens, known)
        parent = path[-1] if path else self._root
        while (
            len(page := _page_of(tokens, len(path), len(tokens))) == PAGE_SIZE
            and page not in parent.children
        ):
            parent = self._add(parent, page, sequence.pages[len(path)])
            parent.written = False
            path.append(parent)
            self._promised.append(parent)

    def reserve(self, sequence: CachedSequence, places: int) -> None:
        if lacking := sequence.pages_needed(places):
            self.make_room(lacking)
            self._pool.resize(sequence, places)

    def passed(self) -> None:
        """A pass has written all that `claim` promised."""
        while self._promised:
            self._promised.pop().written = True
        if self._checkpoints:
            self._checkpoints.passed()

    def share(self, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        """Offers the pages that the sequence has filled."""
        path = self._paths[sequence]
        while (len(path) + 1) * PAGE_SIZE <= sequence.length:
            self._extend(sequence, _page_of(tokens, len(path), sequence.length))

    def release(self, sequence: CachedSequence, tokens: Sequence[int], *, preempted: bool) -> None:
        """Empties the sequence. What it has read stays known."""
        if self._checkpoints:
            self._checkpoints.keep(sequence, tokens, preempted=preempted)
        self.share(sequence, tokens)
        if tail := _page_of(tokens, len(self._paths[sequence]), sequence.length):
            self._extend(sequence, tail)
        path = self._paths.pop(sequence)
        if self._store:
            chain = [(prefix.tokens, prefix.page) for prefix in path]
            self._store.save(self._root.key, chain, self._mover.page_bytes, self._mover.read)
        for prefix in reversed(path):
            self._let_go(prefix)
        del sequence.pages[: len(path)]
        self._pool.truncate(sequence, 0)

    def make_room(self, pages: int) -> None:
        """Frees that many of the available pages."""
        while len(self._pool.free) < pages:
            prefix, _ = self._idle.popitem(last=False)
            if self._spill_pages:
                self._spilled[prefix] = self._mover.read(prefix.page)
                if len(self._spilled) > self._spill_pages:
                    self._drop(self._spilled.popitem(last=False)[0])
            else:
                self._drop(prefix)
            self._pool.free.append(prefix.page)
            prefix.page = -1

    def clear(self) -> None:
        """Forgets all that no sequence uses."""
        self._pool.free += (prefix.page for prefix in self._idle)
        for prefix in (*self._spilled, *self._idle):
            self._drop(prefix)
        self._spilled.clear()
        self._idle.clear()
        if self._checkpoints:
            self._checkpoints.clear()

    def _hold_known(self, tokens: Sequence[int]) -> tuple[list[_Prefix], int]:
        """The pages that agree with all but the last of the tokens, and for how long. The last may agree in part."""
        path, known = list[_Prefix](), 0
        while known == len(path) * PAGE_SIZE:
            prefix, length = self._find(
                path[-1] if path else self._root, _page_of(tokens, len(path), len(tokens) - 1)
            )
            if not prefix:
                break
            path.append(prefix)
            known += length
        return path, known

    def _copies(self, prefix: _Prefix) -> bool:
        return prefix.written and self._mover.is_usable

    def _find(self, parent: _Prefix, tokens: Tokens) -> tuple[_Prefix | None, int]:
        """The best match for a page, brought to the device and held, and its length."""
        prefix, length = parent.closest(tokens)
        if (
            self._store
            and length < len(tokens)
            and (stored := self._store.closest(parent.key, tokens, length))
        ):
            own, data = stored
            return self._add(parent, own, self._load(data)), common_length(own, tokens)
        if not prefix or not length:
            return None, 0
        if prefix.page < 0:
            prefix.page = self._load(self._spilled.pop(prefix))
        self._hold(prefix)
        return prefix, length

    def _load(self, data: Array) -> int:
        self.make_room(1)
        self._mover.write(data, page := self._pool.free.pop())
        return page

    def _extend(self, sequence: CachedSequence, tokens: Tokens) -> None:
        """Moves the sequence's first private page into the tree. Of two equal pages, one is kept."""
        path = self._paths[sequence]
        parent, page = path[-1] if path else self._root, sequence.pages[len(path)]
        if not (prefix := parent.children.get(tokens)):
            path.append(self._add(parent, tokens, page))
            return
        if self._spilled.pop(prefix, None) is None:
            self._pool.free.append(page)
        else:
            prefix.page = page
        self._hold(prefix)
        sequence.pages[len(path)] = prefix.page
        path.append(prefix)

    def _add(self, parent: _Prefix, tokens: Tokens, page: int) -> _Prefix:
        key = page_key(parent.key, tokens) if self._store else b""
        prefix = parent.children[tokens] = _Prefix(tokens, parent, key, page, users=1)
        insort(parent.ordered, tokens)
        return prefix

    def _drop(self, prefix: _Prefix) -> None:
        assert prefix.parent and not prefix.children
        del prefix.parent.children[prefix.tokens]
        del prefix.parent.ordered[bisect_left(prefix.parent.ordered, prefix.tokens)]

    def _hold(self, prefix: _Prefix) -> None:
        prefix.users += 1
        self._idle.pop(prefix, None)

    def _let_go(self, prefix: _Prefix) -> None:
        prefix.users -= 1
        if not prefix.users:
            self._idle[prefix] = None


def _page_of(tokens: Sequence[int], number: int, end: int) -> Tokens:
    return tuple(tokens[number * PAGE_SIZE : min((number + 1) * PAGE_SIZE, end)])
