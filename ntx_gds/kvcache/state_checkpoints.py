"""Recurrent states in RAM, by the tokens that led to them. A prefix can be taken up only where one was saved."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.kvcache.disk_cache import DiskCache
from ntx_gds.kvcache.pages import CachedSequence, Tokens
from ntx_gds.kvcache.recurrent_state import RecurrentStates

# The next request often parts from this one before its end: at a changed last message, or where the template opened
# the reasoning that it leaves out of past turns.
_BEFORE_THE_END = (512, 64, 8)


class CheckpointPolicy(NamedTuple):
    """States are saved where a prompt parts from an earlier one, and at a preemption."""

    most: int = 0
    for_turns: bool = False  # also near the end of each prompt, and after each answer


class StateCheckpoints:
    """The longest unused make room."""

    def __init__(
        self,
        states: RecurrentStates,
        saving: CheckpointPolicy,
        store: DiskCache | None,
        identity: bytes,
    ) -> None:
        self._states, self._saving, self._store, self._key = (
            states,
            saving,
            store,
            identity + b"states",
        )
        self._saved: OrderedDict[Tokens, Array] = OrderedDict()
        self._coming: dict[Tokens, Array] = {}  # that the next pass fills

    def lengths(self, tokens: Sequence[int]) -> list[int]:
        """Of the prefixes whose states are in RAM, the longest first."""
        whole = tuple(tokens)
        return sorted(
            (len(saved) for saved in self._saved if whole[: len(saved)] == saved), reverse=True
        )

    def recall(self, tokens: Sequence[int]) -> None:
        """Brings the longest prefix's state from the store, if that has a longer one. `resume` makes its room."""
        beyond = max(self.lengths(tokens), default=0)
        stored = (
            self._store.longest_prefix(self._key, tuple(tokens), beyond) if self._store else None
        )
        if stored:
            self._saved[stored[0]] = stored[1]

    def resume(self, sequence: CachedSequence, tokens: Sequence[int], known: int) -> None:
        """Restores the state at the sequence's length, and orders new ones. Others had read `known` of the tokens."""
        if start := sequence.length:
            self._saved.move_to_end(prefix := tuple(tokens[:start]))
            self._states.write(self._saved[prefix], sequence.state_slot)
        self._trim(self._saving.most)
        far = [len(tokens) - distance for distance in _BEFORE_THE_END if self._saving.for_turns]
        for length in (
            *far[-1:],
            known,
            *far[-2::-1],
        ):  # the likeliest to be of use first, in case room runs out
            prefix = tuple(tokens[:length])
            is_new = (
                length >= start + PAGE_SIZE
                and prefix not in self._saved
                and prefix not in self._coming
            )
            if is_new and self._make_room():
                sequence.snapshots[length] = self._coming[prefix] = self._states.blank()

    def passed(self) -> None:
        while self._coming:
            prefix, state = self._coming.popitem()
            self._saved[prefix] = state
            if self._store:
                self._store.save_whole(self._key, prefix, state)

    def keep(self, sequence: CachedSequence, tokens: Sequence[int], *, preempted: bool) -> None:
        prefix = tuple(tokens[: sequence.length])
        if (
            prefix
            and (preempted or self._saving.for_turns)
            and prefix not in self._saved
            and self._make_room()
        ):
            self._saved[prefix] = self._states.read(sequence.state_slot)

    def clear(self) -> None:
        self._saved.clear()

    def _make_room(self) -> bool:
        if len(self._coming) >= self._saving.most:
            return False
        self._trim(self._saving.most - 1)
        return True

    def _trim(self, count: int) -> None:
        while len(self._saved) + len(self._coming) > count:
            self._saved.popitem(last=False)
