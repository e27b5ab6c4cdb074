"""Chooses which experts a cache keeps, by LFU with decay. It makes no device calls.

Here an expert's id counts across all layers: layer * n_expert + its index in the layer.
"""

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.moe import HALF_LIFE

NONE = -1  # It stands for no slot, or for no expert.

# These scores are below that of any expert that has been used. The lowest is evicted first.
_EMPTY_SCORE = -3e30
_DUPLICATE_SCORE = -2e30
_UNUSED_SCORE = -1e30


def expected_distinct_experts(n_expert: int, top_k: int, num_rows: int) -> int:
    """Returns how many of a layer's experts a pass needs, if its rows route independently."""
    chance_unselected = (1 - top_k / n_expert) ** num_rows
    return round(n_expert * (1 - chance_unselected))


class LfuCounts:
    """Keeps a decaying use count for every expert, whether or not it is cached.

    A score is the log2 of a count, plus the half-lives that had passed when it was taken. So the
    counts decay without any write to `scores`.
    """

    def __init__(self, counts: Array) -> None:
        with np.errstate(divide="ignore"):
            log_counts = np.log2(counts.astype(np.float64))
        self.scores: Array = np.maximum(log_counts, _UNUSED_SCORE)
        self._half_lives = 0.0

    def counts(self) -> Array:
        counts: Array = np.exp2(self.scores - self._half_lives)
        return counts

    def decay(self, num_passes: int = 1) -> None:
        self._half_lives += num_passes / HALF_LIFE

    def rebase(self) -> None:
        """Restarts the clock at 0. The counts stay the same."""
        self.scores -= self._half_lives
        self._half_lives = 0.0

    def add(self, experts: Array, row_shares: Array) -> None:
        """Adds to each expert's count the share of the pass's rows that selected it.

        So a whole prompt weighs no more than one decoded token.
        """
        new_scores = np.log2(row_shares) + self._half_lives
        self.scores[experts] = np.logaddexp2(self.scores[experts], new_scores)


class SlotMap:
    """Records which expert is in which slot, for one pool in one tier.

    The slots from `num_evictable` on are locked: they keep their experts for good.
    """

    def __init__(self, num_slots: int, total_experts: int) -> None:
        self.num_evictable = num_slots
        self.slot_to_expert = np.full(num_slots, NONE)
        self.expert_to_slot = np.full(total_experts, NONE)

    def __contains__(self, expert: int) -> bool:
        return bool(self.expert_to_slot.item(expert) != NONE)

    def missing(self, experts: Array) -> Array:
        """Returns those of the experts that have no slot."""
        missing: Array = experts[self.expert_to_slot[experts] == NONE]
        return missing

    def put(self, slot: int, expert: int) -> None:
        """Gives the slot to the expert, and drops the one that had it."""
        evicted = self.slot_to_expert[slot]
        if evicted != NONE:
            self.expert_to_slot[evicted] = NONE
        self.slot_to_expert[slot] = expert
        self.expert_to_slot[expert] = slot

    def replace_all(self, slot_to_expert: Array) -> None:
        """Takes a new expert for every slot. No slot may be empty."""
        self.slot_to_expert[:] = slot_to_expert
        self.expert_to_slot[:] = NONE
        self.expert_to_slot[slot_to_expert] = np.arange(len(slot_to_expert))

    def choose_victims(
        self,
        scores: Array,
        protected: Array,
        count: int,
        *,
        below: float = np.inf,
        faster_tier: "SlotMap | None" = None,
    ) -> list[int]:
        """Returns up to `count` slots to evict, from the lowest score up.

        It takes only scores under `below`, and never the slot of a `protected` expert. Empty slots
        go first, and then duplicates of what `faster_tier` holds.
        """
        slot_scores = scores[self.slot_to_expert]
        if faster_tier is not None:
            is_duplicate = faster_tier.expert_to_slot[self.slot_to_expert] != NONE
            slot_scores[is_duplicate] = _DUPLICATE_SCORE
        slot_scores[self.slot_to_expert == NONE] = _EMPTY_SCORE
        protected_slots = self.expert_to_slot[protected]
        slot_scores[protected_slots[protected_slots != NONE]] = np.inf
        slot_scores[self.num_evictable :] = np.inf

        victims = []
        for _ in range(min(count, len(slot_scores))):
            slot = int(slot_scores.argmin())
            if not slot_scores[slot] < below:
                break
            victims.append(slot)
            slot_scores[slot] = np.inf
        return victims
