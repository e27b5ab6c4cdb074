"""A batch is the input of one pass: unpadded rows from any mix of prompts, tokens and trees."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ntx_gds.arrays import Array
from ntx_gds.kvcache.pages import CachedSequence, PagePool


@dataclass
class Batch:
    """Collects rows on the host. A sequence's rows must be added consecutively.

    Attributes:
        tokens: Each row's token id.
        positions: Each row's position, for RoPE.
        slot_mapping: The KV slot that takes each row's key and value, in page group 0.
        visible: How many leading tokens of its sequence each row attends to.
        tree_mask: With bit j set, the row also attends to node j of its sequence's tree, which is
            cached at index `visible` + j.
        starts: The first row of each of the `sequences`.
        snapshots: Maps a row to a recurrent state's slot and a host array. Just before that row,
            the state is copied to the array.
    """

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slot_mapping: list[int] = field(default_factory=list)
    visible: list[int] = field(default_factory=list)
    tree_mask: list[int] = field(default_factory=list)
    sequences: list[CachedSequence] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    snapshots: dict[int, tuple[int, Array]] = field(default_factory=dict)

    def append(self, pool: PagePool, sequence: CachedSequence, tokens: Sequence[int]) -> range:
        """Commits the tokens to the sequence, with pages from the pool. Returns their rows."""
        assert not sequence.ancestor_masks, "commit the tree first"
        pool.resize(sequence, sequence.length + len(tokens))
        sequence.note_tokens(tokens)
        sequence.length += len(tokens)
        rows = self.add_committed_rows(sequence, tokens)
        for length in list(sequence.snapshots):
            if length <= sequence.length:  # The others are left to later passes.
                next_row = rows.stop - (sequence.length - length)
                self.snapshots[next_row] = (sequence.state_slot, sequence.snapshots.pop(length))
        return rows

    def add_committed_rows(self, sequence: CachedSequence, tokens: Sequence[int]) -> range:
        """Adds rows at the sequence's last committed positions, and returns them."""
        positions = range(sequence.length - len(tokens), sequence.length)
        self.positions += positions
        self.visible += range(positions.start + 1, positions.stop + 1)
        self.tree_mask += [0] * len(tokens)
        return self._add_rows(sequence, tokens, cache_indices=positions)

    def grow_tree(
        self,
        pool: PagePool,
        sequence: CachedSequence,
        tokens: Sequence[int],
        parents: Sequence[int],
    ) -> range:
        """Adds nodes as `add_tree_nodes` does, with pages and records from the pool."""
        pool.resize(sequence, sequence.length + len(sequence.ancestor_masks) + len(tokens))
        pool.add_records(sequence, len(tokens))
        return self.add_tree_nodes(sequence, tokens, parents)

    def add_tree_nodes(
        self, sequence: CachedSequence, tokens: Sequence[int], parents: Sequence[int]
    ) -> range:
        """Adds nodes to the sequence's draft tree, and returns their rows.

        A parent is the index of an earlier node in the tree, or -1 for the committed text.
        """
        first_index = sequence.length + len(sequence.ancestor_masks)
        cache_indices = range(first_index, first_index + len(tokens))
        rows = self._add_rows(sequence, tokens, cache_indices)
        sequence.node_tokens[len(sequence.ancestor_masks) :] = tokens
        for parent in parents:
            mask = 1 << len(sequence.ancestor_masks)  # A node attends to itself.
            if parent >= 0:
                mask |= sequence.ancestor_masks[parent]
            depth = mask.bit_count() - 1
            sequence.ancestor_masks.append(mask)
            self.positions.append(sequence.length + depth)
            self.visible.append(sequence.length)
            self.tree_mask.append(mask)
        return rows

    def remove(self, sequence: CachedSequence) -> range:
        """Takes out a sequence's rows, and moves the later ones up. Returns where they were."""
        index = self.sequences.index(sequence)
        start, stop = [*self.starts, len(self.tokens)][index : index + 2]
        num_removed = stop - start
        del self.sequences[index]
        self.starts[index:] = [first - num_removed for first in self.starts[index + 1 :]]
        columns = [self.tokens, self.positions, self.slot_mapping, self.visible, self.tree_mask]
        for column in columns:
            del column[start:stop]

        # The runner's hook holds on to this dictionary, so it is changed in place.
        for row in sorted(self.snapshots):
            if row > stop:
                self.snapshots[row - num_removed] = self.snapshots.pop(row)
            elif row > start:
                del self.snapshots[row]
        return range(start, stop)

    def pages(self) -> Iterator[int]:
        """Yields the KV pages of each sequence in turn. A shared page comes more than once."""
        for sequence in self.sequences:
            yield from sequence.pages

    def _add_rows(
        self, sequence: CachedSequence, tokens: Sequence[int], cache_indices: range
    ) -> range:
        first_row = len(self.tokens)
        if not self.sequences or self.sequences[-1] is not sequence:
            self.sequences.append(sequence)
            self.starts.append(first_row)
        self.tokens += tokens
        self.slot_mapping += map(sequence.kv_slot, cache_indices)
        return range(first_row, len(self.tokens))
