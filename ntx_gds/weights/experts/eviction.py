"""Which experts a cache keeps. Plain bookkeeping, in which an expert is a number across all layers."""

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.moe import HALF_LIFE

NONE = -1
_EMPTY, _SECOND_COPY, _UNUSED = -3e30, -2e30, -1e30  # what such slots are worth, below any score


def experts_touched(total: int, used: int, rows: int) -> int:
    """Of a layer's, by rows that route apart."""
    return round(total * (1 - (1 - used / total) ** rows))


class UseCounts:
    """Decayed counts of every expert, cached or not."""

    def __init__(self, counts: Array) -> None:
        with np.errstate(divide="ignore"):
            # log2 of a count, plus the half-lives before it was taken. So time passes with no change to the array.
            self.scores: Array = np.maximum(np.log2(counts.astype(np.float64)), _UNUSED)
        self._half_lives = 0.0

    def counts(self) -> Array:
        counts: Array = np.exp2(self.scores - self._half_lives)
        return counts

    def start_pass(self, passes: int = 1) -> None:
        self._half_lives += passes / HALF_LIFE

    def rebase(self) -> None:
        """Counts time from now."""
        self.scores -= self._half_lives
        self._half_lives = 0.0

    def add(self, experts: Array, shares: Array) -> None:
        """An expert gains the share of the pass's rows that picked it, so a prompt weighs no more than one token."""
        self.scores[experts] = np.logaddexp2(
            self.scores[experts], np.log2(shares) + self._half_lives
        )


class Slots:
    """Who is where, in one pool of one tier."""

    def __init__(self, slots: int, experts: int) -> None:
        self.holders, self.of = np.full(slots, NONE), np.full(experts, NONE)

    def __contains__(self, expert: int) -> bool:
        return bool(self.of.item(expert) != NONE)

    def lacking(self, experts: Array) -> Array:
        lacking: Array = experts[self.of[experts] == NONE]
        return lacking

    def put(self, slot: int, expert: int) -> None:
        if self.holders[slot] != NONE:
            self.of[self.holders[slot]] = NONE
        self.holders[slot], self.of[expert] = expert, slot

    def replace(self, holders: Array) -> None:
        """Of all slots, none of them empty."""
        self.holders[:], self.of[:] = holders, NONE
        self.of[holders] = np.arange(len(holders))

    def cheapest(
        self,
        scores: Array,
        spared: Array,
        count: int,
        below: float = np.inf,
        above: "Slots | None" = None,
    ) -> list[int]:
        """Up to `count` slots worth less than `below`, none a `spared` expert's.

        What the tier `above` has is worth little.
        """
        worth = scores[self.holders]
        if above:
            worth[above.of[self.holders] != NONE] = _SECOND_COPY
        worth[self.holders == NONE] = _EMPTY
        taken = self.of[spared]
        worth[taken[taken != NONE]] = np.inf
        slots: list[int] = []
        while len(slots) < min(count, len(worth)) and worth[slot := int(worth.argmin())] < below:
            slots.append(slot)
            worth[slot] = np.inf
        return slots
