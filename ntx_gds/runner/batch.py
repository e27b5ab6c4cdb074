"""The input of one pass: unpadded rows from any mix of prompts, single tokens and trees."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ntx_gds.arrays import Array
from ntx_gds.kvcache.pages import CachedSequence, PagePool


@dataclass
class Batch:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slot_mapping: list[int] = field(
        default_factory=list
    )  # the cache entry that takes the row's key and value
    visible: list[int] = field(
        default_factory=list
    )  # how many leading places of its sequence the row sees
    tree_mask: list[int] = field(default_factory=list)  # bit j: it also sees place visible + j
    sequences: list[CachedSequence] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # the first row of each of those
    snapshots: dict[int, tuple[int, Array]] = field(
        default_factory=dict
    )  # before this row, copy a slot's state out

    def append(self, pool: PagePool, sequence: CachedSequence, tokens: Sequence[int]) -> range:
        """Tokens that are committed at once. Returns their rows."""
        assert not sequence.ancestor_masks, "commit the tree first"
        pool.resize(sequence, sequence.length + len(tokens))
        sequence.length += len(tokens)
        rows = self.read_again(sequence, tokens)
        while sequence.snapshots:
            length, state = sequence.snapshots.popitem()
            self.snapshots[rows.stop - sequence.length + length] = sequence.state_slot, state
        return rows

    def read_again(self, sequence: CachedSequence, tokens: Sequence[int]) -> range:
        """Rows for the last committed places."""
        places = range(sequence.length - len(tokens), sequence.length)
        self.positions += places
        self.visible += range(places.start + 1, places.stop + 1)
        self.tree_mask += [0] * len(tokens)
        return self._add(sequence, tokens, places)

    def grow_tree(
        self,
        pool: PagePool,
        sequence: CachedSequence,
        tokens: Sequence[int],
        parents: Sequence[int],
    ) -> range:
        """Adds nodes to the sequence's tree. A parent is an earlier node's number, or -1 for the committed text."""
        first = sequence.length + len(sequence.ancestor_masks)
        pool.resize(sequence, first + len(tokens))
        pool.add_records(sequence, len(tokens))
        rows = self._add(sequence, tokens, range(first, first + len(tokens)))
        for parent in parents:
            ancestor_mask = 1 << len(sequence.ancestor_masks) | (
                sequence.ancestor_masks[parent] if parent >= 0 else 0
            )
            sequence.ancestor_masks.append(ancestor_mask)
            self.positions.append(sequence.length + ancestor_mask.bit_count() - 1)
            self.visible.append(sequence.length)
            self.tree_mask.append(ancestor_mask)
        return rows

    def _add(self, sequence: CachedSequence, tokens: Sequence[int], places: range) -> range:
        if not self.sequences or self.sequences[-1] is not sequence:
            self.sequences.append(sequence)
            self.starts.append(len(self.tokens))
        self.tokens += tokens
        self.slot_mapping += map(sequence.kv_slot, places)
        return range(len(self.tokens) - len(tokens), len(self.tokens))
