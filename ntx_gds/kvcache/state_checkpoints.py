"""Checkpoints are copies of recurrent states in RAM, filed under the tokens that led to them.

A recurrent state cannot be rolled back, so a cached prefix can be resumed only where a checkpoint
was saved. A checkpoint within a prompt is taken by the pass that prefills it, as a snapshot.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.pages import CachedSequence, Tokens
from ntx_gds.kvcache.recurrent_state import RecurrentStates

# The next request often diverges from this one before its end: at a changed last message, or where
# the template opened the reasoning that it leaves out of past turns. These are in tokens.
_DISTANCES_FROM_END = (8, 64, 512)


class CheckpointPolicy(NamedTuple):
    """Says how many checkpoints to keep, and where to save them.

    They are always saved where a prompt diverges from an earlier one, and at a preemption.
    """

    max_checkpoints: int = 0
    for_turns: bool = False  # This also saves them near the end of a prompt, and after its answer.


class StateCheckpoints:
    """Keeps checkpoints in RAM, and evicts the least recently used."""

    def __init__(self, states: RecurrentStates, policy: CheckpointPolicy) -> None:
        self._states = states
        self._policy = policy
        self._saved: OrderedDict[Tokens, Array] = OrderedDict()  # The oldest comes first.
        self._pending: dict[Tokens, Array] = {}  # The next pass fills these.

    def lengths(self, tokens: Sequence[int]) -> list[int]:
        """Lists the lengths of the prefixes of `tokens` that have a checkpoint, longest first."""
        text = tuple(tokens)
        lengths = [len(prefix) for prefix in self._saved if text[: len(prefix)] == prefix]
        return sorted(lengths, reverse=True)

    def get(self, prefix: Tokens) -> Array | None:
        """Returns the checkpoint that follows `prefix`. Nothing ever writes to that array again."""
        return self._saved.get(prefix)

    def add(self, prefix: Tokens, host_state: Array) -> None:
        """Adds a checkpoint from the disk. That may exceed the limit, until the next `restore`."""
        self._saved[prefix] = host_state

    def restore(self, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        """Gives a new sequence the checkpoint at its length, unless that is 0. Blocks."""
        if sequence.length:
            prefix = tuple(tokens[: sequence.length])
            self._saved.move_to_end(prefix)
            self._states.write(self._saved[prefix], sequence.state_slot)
        self._evict_down_to(self._policy.max_checkpoints)

    def request_snapshots(
        self, sequence: CachedSequence, tokens: Sequence[int], num_matched: int
    ) -> None:
        """Has the next pass save checkpoints within a new prompt.

        The prompt diverges from all earlier ones after `num_matched` tokens.
        """
        # The likeliest to be of use come first, in case the limit is reached.
        lengths_by_priority = [num_matched]
        if self._policy.for_turns:
            nearest, *farther = [len(tokens) - distance for distance in _DISTANCES_FROM_END]
            lengths_by_priority = [nearest, num_matched, *farther]

        for length in lengths_by_priority:
            if length < sequence.length + PAGE_SIZE:  # It would save too little prefill.
                continue
            prefix = tuple(tokens[:length])
            if prefix in self._saved or prefix in self._pending:
                continue
            if self._make_room_for_one():
                host_state = self._states.empty_host_state()
                sequence.snapshots[length] = host_state
                self._pending[prefix] = host_state

    def finish_pass(self) -> list[Tokens]:
        """Keeps the snapshots that the pass has taken, and returns their prefixes."""
        prefixes = []
        while self._pending:
            prefix, host_state = self._pending.popitem()
            self._saved[prefix] = host_state
            prefixes.append(prefix)
        return prefixes

    def save_at_release(
        self, sequence: CachedSequence, tokens: Sequence[int], *, preempted: bool
    ) -> None:
        """Saves the sequence's present state, if it is likely to be resumed. Blocks."""
        if not (preempted or self._policy.for_turns):
            return
        prefix = tuple(tokens[: sequence.length])
        if not prefix or prefix in self._saved:
            return
        if self._make_room_for_one():
            self._saved[prefix] = self._states.read(sequence.state_slot)

    def clear(self) -> None:
        self._saved.clear()

    def _make_room_for_one(self) -> bool:
        """Evicts a checkpoint if need be. Returns False if pending ones fill the limit."""
        if len(self._pending) >= self._policy.max_checkpoints:
            return False
        self._evict_down_to(self._policy.max_checkpoints - 1)
        return True

    def _evict_down_to(self, count: int) -> None:
        while len(self._saved) + len(self._pending) > count:
            self._saved.popitem(last=False)
