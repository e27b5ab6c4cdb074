"""Decides how many experts VRAM and RAM have slots for. It is pure arithmetic on sizes.

Layers differ in their weight types, so there is a pool for each size of slot. All pools cache the
same share of their experts.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ntx_gds.weights.experts.layer import ExpertStack
from ntx_gds.weights.placement import Tier

MIN_VRAM_SLOTS = 2  # One expert computes while another loads.


class PoolSizes(NamedTuple):
    """Counts the experts of one slot size, and the slots that each tier has for them."""

    slot_bytes: int
    num_experts: int
    vram_slots: int
    ram_slots: int

    def experts_in(self, tier: Tier) -> int:
        """Returns how many experts have this tier as their fastest. Duplicates do not count."""
        if tier == "vram":
            return self.vram_slots
        outside_vram = self.num_experts - self.vram_slots
        in_ram = min(self.ram_slots, outside_vram)
        return in_ram if tier == "ram" else outside_vram - in_ram


@dataclass(frozen=True)
class ExpertPlacement:
    """Lists the pools of the expert cache. A dense model has none."""

    pools: tuple[PoolSizes, ...] = ()
    device_bytes: int = 0

    @property
    def ram_bytes(self) -> int:
        """Returns the size of all slots in RAM, including those that hold duplicates."""
        return sum(pool.ram_slots * pool.slot_bytes for pool in self.pools)

    def bytes_in(self, tier: Tier) -> int:
        """Returns the size of the experts that have this tier as their fastest."""
        return sum(pool.experts_in(tier) * pool.slot_bytes for pool in self.pools)

    def share(self, tier: Tier) -> float:
        """Returns the fraction of the experts that have this tier as their fastest."""
        in_tier = sum(pool.experts_in(tier) for pool in self.pools)
        return in_tier / sum(pool.num_experts for pool in self.pools)


def min_expert_vram(stacks: Sequence[ExpertStack], footprint: Callable[[int], int]) -> int:
    """Returns the VRAM that the smallest working expert cache takes."""
    if not stacks:
        return 0
    nbytes = 0
    for slot_bytes, num_experts in _experts_by_slot_size(stacks).items():
        nbytes += slot_bytes * min(num_experts, MIN_VRAM_SLOTS)
    return footprint(nbytes)


def place_experts(
    stacks: Sequence[ExpertStack], vram: int, ram: int, footprint: Callable[[int], int]
) -> ExpertPlacement:
    """Fills `vram` and `ram` bytes with slots. `vram` must be at least `min_expert_vram`."""
    if not stacks:
        return ExpertPlacement()
    experts = _experts_by_slot_size(stacks)
    vram_slots = _divide_slots(experts, MIN_VRAM_SLOTS, lambda nbytes: footprint(nbytes) <= vram)
    partly_cached = {size: count for size, count in experts.items() if vram_slots[size] < count}
    ram_slots = _divide_slots(partly_cached, 0, lambda nbytes: nbytes <= ram)
    pools = tuple(
        PoolSizes(size, count, vram_slots=vram_slots[size], ram_slots=ram_slots.get(size, 0))
        for size, count in experts.items()
    )
    vram_bytes = sum(pool.vram_slots * pool.slot_bytes for pool in pools)
    return ExpertPlacement(pools, device_bytes=footprint(vram_bytes))


def _experts_by_slot_size(stacks: Sequence[ExpertStack]) -> Counter[int]:
    experts: Counter[int] = Counter()
    for stack in stacks:
        experts[stack.slot_bytes] += stack.n_expert
    return experts


def _divide_slots(
    experts_by_size: Mapping[int, int], min_slots: int, fits: Callable[[int], bool]
) -> dict[int, int]:
    """Returns the number of slots of each size, for the largest cached share that fits."""
    total_experts = sum(experts_by_size.values())

    def slots_for(num_cached: int) -> dict[int, int]:
        slots = {}
        for slot_bytes, num_experts in experts_by_size.items():
            proportional = num_experts * num_cached // total_experts
            slots[slot_bytes] = min(num_experts, max(min_slots, proportional))
        return slots

    def is_too_many(num_cached: int) -> bool:
        nbytes = sum(slot_bytes * count for slot_bytes, count in slots_for(num_cached).items())
        return not fits(nbytes)

    # The range starts at 1, so the index of the first excessive number is the last that fits.
    max_cached = bisect_left(range(1, total_experts + 1), True, key=is_too_many)
    return slots_for(max_cached)
