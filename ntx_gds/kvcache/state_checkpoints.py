"""Checkpoints are copies of recurrent states in RAM, filed under the tokens that led to them.

A recurrent state cannot be rolled back, so a cached prefix can be resumed only where a checkpoint
was saved. A checkpoint within a prompt is taken by the pass that reaches it, as a snapshot.
"""

import math
import struct
from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.pages import CachedSequence, Tokens
from ntx_gds.kvcache.recurrent_state import RecurrentStates

# The next request often diverges from this one before its end: at a changed last message, or where
# the template opened the reasoning that it leaves out of past turns. These are in tokens.
CHECKPOINT_DISTANCES = (8, 64, 512)
_TOKEN_BYTES = 4


class CheckpointPolicy(NamedTuple):
    """Says how many checkpoints to keep, and where to save them.

    They are always saved where a prompt diverges from an earlier one, and at a preemption.
    """

    max_checkpoints: int = 0
    for_turns: bool = False  # This also saves them near the end of a prompt, and after its answer.


class _Snapshot(NamedTuple):
    sequence: CachedSequence
    length: int
    host_state: Array


class _Pending(NamedTuple):
    prefix: Tokens
    snapshot: _Snapshot


class StateCheckpoints:
    """Keeps checkpoints in RAM, and evicts the least recently used."""

    def __init__(self, states: RecurrentStates, policy: CheckpointPolicy) -> None:
        self._states = states
        self._policy = policy
        # Both are keyed by `_pack` of the prefix.
        self._saved: OrderedDict[bytes, Array] = OrderedDict()  # The oldest comes first.
        self._pending: dict[bytes, _Pending] = {}  # Passes to come fill these.
        # These are the states of unfinished prompts, after their latest pass. They are kept apart,
        # so that the token budget has no say in where a later prompt resumes.
        self._progress: dict[CachedSequence, _Snapshot] = {}

    def lengths(self, tokens: Sequence[int]) -> list[int]:
        """Lists the lengths of the prefixes of `tokens` that have a checkpoint, longest first."""
        return sorted(_prefix_lengths(tokens, self._saved), reverse=True)

    def pending_length(self, tokens: Sequence[int]) -> int:
        """Returns the length of the longest prefix of `tokens` with a snapshot to come, or 0."""
        return max(_prefix_lengths(tokens[:-1], self._pending), default=0)

    def get(self, prefix: Tokens) -> Array | None:
        """Returns the checkpoint that follows `prefix`. Nothing ever writes to that array again."""
        return self._saved.get(_pack(prefix))

    def add(self, prefix: Tokens, host_state: Array) -> None:
        """Adds a checkpoint from the disk. That may exceed the limit, until the next `restore`."""
        self._saved[_pack(prefix)] = host_state

    def restore(self, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        """Gives a sequence the checkpoint at its length, unless that is 0. Blocks."""
        self._drop_snapshots(sequence, up_to=sequence.length)
        if sequence.length:
            key = _pack(tokens[: sequence.length])
            # The conversation's earliest checkpoint may serve others that share its system prompt.
            earliest = next(filter(key.startswith, sorted(self._saved, key=len)))
            self._saved.move_to_end(earliest)
            self._saved.move_to_end(key)
            self._states.write(self._saved[key], sequence.state_slot)
        self._evict_down_to(self._policy.max_checkpoints)

    def request_snapshots(
        self, sequence: CachedSequence, tokens: Sequence[int], num_matched: int
    ) -> None:
        """Has the passes of a new prompt save checkpoints within it.

        The prompt diverges from all earlier ones after `num_matched` tokens.
        """
        # The likeliest to be of use come first, in case the limit is reached.
        lengths_by_priority = [num_matched]
        if self._policy.for_turns:
            nearest, *farther = [len(tokens) - distance for distance in CHECKPOINT_DISTANCES]
            lengths_by_priority = [nearest, num_matched, *farther]

        packed = _pack(tokens)
        for length in lengths_by_priority:
            if length < sequence.length + PAGE_SIZE:  # It would save too little prefill.
                continue
            key = packed[: length * _TOKEN_BYTES]
            if key in self._saved or key in self._pending:
                continue
            if self._make_room_for_one():
                host_state = self._states.empty_host_state()
                sequence.snapshots[length] = host_state
                snapshot = _Snapshot(sequence, length, host_state)
                self._pending[key] = _Pending(tuple(tokens[:length]), snapshot)

    def finish_pass(self) -> list[Tokens]:
        """Keeps the snapshots that the pass has taken, and returns their prefixes."""
        prefixes = []
        for key, (prefix, snapshot) in reversed(list(self._pending.items())):
            if snapshot.length <= snapshot.sequence.length:
                del self._pending[key]
                self._saved[key] = snapshot.host_state
                prefixes.append(prefix)
        return prefixes

    def save_progress(self, sequence: CachedSequence) -> None:
        """Copies an unfinished prompt's state, in case its next pass stops halfway. Blocks."""
        latest = self._progress.get(sequence)
        is_new = latest is None or latest.length < sequence.length
        if self._policy.for_turns and is_new:
            host_state = self._states.read(sequence.state_slot)
            self._progress[sequence] = _Snapshot(sequence, sequence.length, host_state)

    def keep_progress(self, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        """Makes a checkpoint of the state that `save_progress` last copied, if there is one."""
        progress = self._progress.get(sequence)
        self.forget(sequence)
        if progress and self._make_room_for_one():
            self._saved[_pack(tokens[: progress.length])] = progress.host_state

    def forget(self, sequence: CachedSequence) -> None:
        """Drops the progress of a prompt that has ended, and any snapshot that it did not reach."""
        self._progress.pop(sequence, None)
        self._drop_snapshots(sequence, up_to=math.inf)

    def save_at_release(
        self, sequence: CachedSequence, tokens: Sequence[int], *, preempted: bool
    ) -> None:
        """Saves the sequence's present state, if it is likely to be resumed. Blocks."""
        if not (preempted or self._policy.for_turns):
            return
        key = _pack(tokens[: sequence.length])
        if not key or key in self._saved:
            return
        if self._make_room_for_one():
            self._saved[key] = self._states.read(sequence.state_slot)

    def clear(self) -> None:
        self._saved.clear()

    def _drop_snapshots(self, sequence: CachedSequence, up_to: float) -> None:
        for key, (_, snapshot) in list(self._pending.items()):
            if snapshot.sequence is sequence and snapshot.length <= up_to:
                del self._pending[key]
                sequence.snapshots.pop(snapshot.length, None)

    def _make_room_for_one(self) -> bool:
        """Evicts a checkpoint if need be. Returns False if pending ones fill the limit."""
        if len(self._pending) >= self._policy.max_checkpoints:
            return False
        self._evict_down_to(self._policy.max_checkpoints - 1)
        return True

    def _evict_down_to(self, count: int) -> None:
        while len(self._saved) + len(self._pending) > count:
            self._saved.popitem(last=False)


def _pack(tokens: Sequence[int]) -> bytes:
    """Returns the key for a prefix.

    The checkpoints of one conversation share nearly all their tokens. Bytes compare far more
    quickly than tuples do, and keep their hash.
    """
    return struct.Struct(f"={len(tokens)}i").pack(*tokens)


def _prefix_lengths(tokens: Sequence[int], keys: Collection[bytes]) -> list[int]:
    """Lists the lengths, in tokens, of the keys with which `tokens` starts."""
    if not keys:
        return []
    packed = _pack(tokens)
    return [len(key) // _TOKEN_BYTES for key in keys if packed.startswith(key)]
