"""Chooses which experts a cache keeps, by LFU with decay. It makes no device calls.

Here an expert's id counts across all layers: layer * n_expert + its index in the layer.
"""

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.moe import HALF_LIFE

NONE = -1  # It stands for no slot, or for no expert.
NO_EXPERTS: Array = np.empty(0, np.int64)

# These scores are below that of any expert that has been used. The lowest is evicted first.
_EMPTY_SCORE = -3e30
_DUPLICATE_SCORE = -2e30
_UNUSED_SCORE = -1e30

# A prompt tells which experts its answer will use. So a pass of over so many rows counts as one
# decoded token for every few of them, up to a limit that leaves other answers their experts.
_MAX_DECODE_ROWS = 16
_PROMPT_ROWS_PER_TOKEN = 4
_MAX_PROMPT_TOKENS = 64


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
        self._deferred: list[tuple[Array, Array]] = []  # experts, and what to add to their counts

    def counts(self) -> Array:
        counts: Array = np.exp2(self.scores - self._half_lives)
        return counts

    def decay(self, num_passes: int = 1) -> None:
        self._half_lives += num_passes / HALF_LIFE

    def rebase(self) -> None:
        """Restarts the clock at 0. The counts stay the same."""
        self.scores -= self._half_lives
        self._half_lives = 0.0

    def add(self, experts: Array, rows_per_expert: Array, num_rows: int) -> None:
        """Adds to each expert's count the share of the pass's rows that selected it.

        A prompt weighs more, but only from `add_deferred` on. If it did at once, its first layers
        would evict the experts that its later layers are about to use.
        """
        row_shares = rows_per_expert / num_rows
        self._add_counts(experts, row_shares)
        if num_rows > _MAX_DECODE_ROWS:
            weight = min(num_rows / _PROMPT_ROWS_PER_TOKEN, _MAX_PROMPT_TOKENS)
            self._deferred.append((experts, (weight - 1) * row_shares))

    def add_deferred(self) -> None:
        """Adds the rest of the last prompt's weight. Call it between passes."""
        while self._deferred:
            self._add_counts(*self._deferred.pop())

    def _add_counts(self, experts: Array, counts: Array) -> None:
        new_scores = np.log2(counts) + self._half_lives
        self.scores[experts] = np.logaddexp2(self.scores[experts], new_scores)


class SlotMap:
    """Records which expert is in which slot, for one pool in one tier.

    Attributes:
        slot_to_expert: It has only the slots that may be used, so its length follows the floor.
        locked: These experts are never chosen for eviction.
    """

    def __init__(self, num_slots: int, total_experts: int) -> None:
        self.slot_to_expert: Array = np.full(num_slots, NONE)
        self.expert_to_slot: Array = np.full(total_experts, NONE)
        self.locked = NO_EXPERTS

    @property
    def num_slots(self) -> int:
        return len(self.slot_to_expert)

    @property
    def empty_slots(self) -> Array:
        return np.flatnonzero(self.slot_to_expert == NONE)

    @property
    def num_evictable(self) -> int:
        return self.num_slots - len(self.locked)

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
        """Takes a new list of slots, of any length, each with its expert or NONE."""
        self.slot_to_expert = slot_to_expert.astype(np.int64)
        filled = np.flatnonzero(slot_to_expert != NONE)
        self.expert_to_slot[:] = NONE
        self.expert_to_slot[slot_to_expert[filled]] = filled

    def resize(self, num_slots: int) -> None:
        """Adds empty slots at the end, or drops the last slots with their experts."""
        kept = self.slot_to_expert[:num_slots]
        added = np.full(num_slots - len(kept), NONE)
        self.replace_all(np.concatenate([kept, added]))

    def slot_scores(self, scores: Array, faster_tier: "SlotMap | None" = None) -> Array:
        """Returns what each slot is worth.

        Empty slots are worth least, and then duplicates of what `faster_tier` holds. The slot of a
        locked expert is worth infinity.
        """
        slot_scores: Array = scores[self.slot_to_expert]
        if faster_tier is not None:
            is_duplicate = faster_tier.expert_to_slot[self.slot_to_expert] != NONE
            slot_scores[is_duplicate] = _DUPLICATE_SCORE
        slot_scores[self.slot_to_expert == NONE] = _EMPTY_SCORE
        if len(self.locked):
            slot_scores[self.slots_of(self.locked)] = np.inf
        return slot_scores

    def choose_victims(self, scores: Array, protected: Array, count: int) -> list[int]:
        """Returns up to `count` slots to evict, from the lowest score up.

        It never takes the slot of a `protected` expert. It is quickest for a few slots, as `lowest`
        is for many.
        """
        slot_scores = self.slot_scores(scores)
        slot_scores[self.slots_of(protected)] = np.inf

        victims = []
        for _ in range(min(count, len(slot_scores))):
            slot = int(slot_scores.argmin())
            if slot_scores[slot] == np.inf:
                break
            victims.append(slot)
            slot_scores[slot] = np.inf
        return victims

    def slots_of(self, experts: Array) -> Array:
        """Returns the slots of those of the experts that have one."""
        slots: Array = self.expert_to_slot[experts]
        found: Array = slots[slots != NONE]
        return found


def lowest(values: Array, count: int) -> Array:
    """Returns the indices of up to `count` values, from the lowest up. Later ones win a tie."""
    count = min(count, len(values))
    if not count:
        return np.empty(0, np.int64)
    limit = np.partition(values, count - 1)[count - 1]
    below = np.flatnonzero(values < limit)
    tied = np.flatnonzero(values == limit)[::-1]
    ascending = below[np.argsort(values[below], kind="stable")]
    indices: Array = np.concatenate([ascending, tied[: count - len(below)]])
    return indices
