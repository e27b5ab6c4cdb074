"""Chooses where in RAM the experts go that the host evicts from VRAM. It makes no device calls."""

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.weights.experts.eviction import NONE, SlotMap


class DemotionTargets:
    """Rates a pool's slots in RAM once, and keeps that up to date through a batch of evictions.

    As in kernels/disk/ram_cache.cuh, a victim takes an empty slot, or else that of the hottest
    duplicate if there are more than `min_duplicates`, or else that of the coldest expert if that is
    colder. A `protected` expert keeps its slot until it is in VRAM. The scores must not change
    during the batch.
    """

    def __init__(
        self, ram: SlotMap, vram: SlotMap, scores: Array, protected: Array, min_duplicates: int
    ) -> None:
        self._ram = ram
        self._scores = scores
        self._slot_scores = ram.slot_scores(scores)
        self._slot_scores[ram.slots_of(vram.missing(protected))] = np.inf
        self._num_empty = len(ram.empty_slots)

        duplicates = ram.slots_of(vram.slot_to_expert[vram.slot_to_expert != NONE])
        self._num_spare = len(duplicates) - min_duplicates
        self._duplicate_scores = np.full(ram.num_slots, -np.inf)  # by slot
        self._duplicate_scores[duplicates] = self._slot_scores[duplicates]

    def replace(self, victim: int, expert: int) -> int:
        """Notes that `expert` is about to take the place in VRAM of `victim`, which may be NONE.

        Returns the slot in RAM that the caller must give to the victim, or NONE.
        """
        target = NONE
        if victim != NONE and victim in self._ram:
            self._forget_duplicate(self._ram.expert_to_slot.item(victim))
        elif victim != NONE and self._ram.num_slots:
            target = self._take_slot(self._scores.item(victim))

        slot = self._ram.expert_to_slot.item(expert)
        if slot != NONE:
            self._slot_scores[slot] = self._scores[expert]
            self._duplicate_scores[slot] = self._scores[expert]
            self._num_spare += 1
        return target

    def _take_slot(self, score: float) -> int:
        """Returns the slot for a victim with that score, or NONE if it is too cold for any."""
        if self._num_spare > 0 and not self._num_empty:
            slot = int(self._duplicate_scores.argmax())
        else:
            slot = int(self._slot_scores.argmin())
            if self._slot_scores[slot] >= score:
                return NONE

        self._num_empty = max(self._num_empty - 1, 0)
        self._forget_duplicate(slot)
        self._slot_scores[slot] = score
        return slot

    def _forget_duplicate(self, slot: int) -> None:
        if self._duplicate_scores[slot] != -np.inf:
            self._duplicate_scores[slot] = -np.inf
            self._num_spare -= 1
