"""Targets that are kept up through a batch of evictions equal those of a fresh look at RAM."""

import numpy as np
import pytest

from ntx_gds.weights.experts.demotion import DemotionTargets
from ntx_gds.weights.experts.eviction import NONE, SlotMap

NUM_EXPERTS = 40


def random_tier(rng, num_slots):
    holders = rng.choice(NUM_EXPERTS, num_slots, replace=False)
    holders[rng.random(num_slots) < 0.05] = NONE
    tier = SlotMap(num_slots, NUM_EXPERTS)
    tier.replace_all(holders)
    return tier


def expected_target(ram, vram, scores, protected, min_duplicates, victim):
    if victim == NONE or victim in ram:
        return NONE
    holders = ram.slot_to_expert.tolist()
    if NONE in holders:
        return holders.index(NONE)
    duplicates = [expert for expert in holders if expert in vram]
    if len(duplicates) > min_duplicates:
        return holders.index(max(duplicates, key=scores.item))
    unneeded = [expert for expert in holders if expert in vram or expert not in protected]
    colder = [expert for expert in unneeded if scores[expert] < scores[victim]]
    return holders.index(min(colder, key=scores.item)) if colder else NONE


@pytest.mark.parametrize("ram_slots", [0, 3, 20])
def test_random_batches(ram_slots):
    rng = np.random.default_rng(ram_slots)
    for _ in range(200):
        scores = rng.normal(size=NUM_EXPERTS).round(1)
        ram = random_tier(rng, ram_slots)
        vram = random_tier(rng, 12)
        protected = vram.missing(rng.permutation(NUM_EXPERTS))[:14]
        state = (ram, vram, scores, protected, int(rng.integers(0, 10)))
        targets = DemotionTargets(*state)
        for slot, expert in zip(rng.permutation(vram.num_slots), protected, strict=False):
            victim = vram.slot_to_expert[slot]
            target = targets.replace(victim, expert)
            assert target == expected_target(*state, victim)
            if target != NONE:
                ram.put(target, victim)
            vram.put(slot, expert)
