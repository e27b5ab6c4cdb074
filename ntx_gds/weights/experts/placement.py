"""Lays out the experts' slots in the VRAM pool, and counts those in RAM. It is pure arithmetic.

Layers differ in their weight types, so there is a pool of slots for each size of expert. In VRAM
the sizes are interleaved, from the top down. So at any floor, all pools cache about the same share
of their experts.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import neg
from typing import NamedTuple

import numpy as np

from ntx_gds.backend.ops.moe import SLOT_ALIGNMENT
from ntx_gds.sizes import MIB
from ntx_gds.weights.experts.layer import ExpertStack
from ntx_gds.weights.placement import Tier

MIN_VRAM_SLOTS = 2  # One expert computes while another loads.
# Landing slots have room for the experts of so many tokens, up to this size in all.
_LANDING_TOKENS = 4
_MAX_LANDING_BYTES = 512 * MIB


class PoolLayout(NamedTuple):
    """Describes the slots for the experts of one size."""

    slot_bytes: int
    num_experts: int
    slot_offsets: tuple[int, ...]  # in the VRAM pool, from the highest down
    ram_slots: int
    always_fits: bool  # Every expert has a slot in VRAM even at the highest floor.

    def vram_slots(self, floor: int) -> int:
        """Returns how many slots lie above the floor. They are the first ones."""
        return _count_above(self.slot_offsets, floor)

    def experts_in(self, tier: Tier, floor: int) -> int:
        """Returns how many experts have this tier as their fastest. Duplicates do not count."""
        in_vram = self.vram_slots(floor)
        if tier == "vram":
            return in_vram
        outside_vram = self.num_experts - in_vram
        in_ram = min(self.ram_slots, outside_vram)
        return in_ram if tier == "ram" else outside_vram - in_ram


@dataclass(frozen=True)
class ExpertPlacement:
    """Lists the pools of the expert cache. A dense model has none."""

    pools: tuple[PoolLayout, ...] = ()

    @property
    def ram_bytes(self) -> int:
        """Returns the size of all slots in RAM, including those that hold duplicates."""
        return sum(pool.ram_slots * pool.slot_bytes for pool in self.pools)

    def vram_slots(self, floor: int) -> int:
        return sum(pool.vram_slots(floor) for pool in self.pools)

    def all_fit(self, floor: int) -> bool:
        """Tells whether every expert has a slot in VRAM."""
        return all(pool.vram_slots(floor) == pool.num_experts for pool in self.pools)

    def bytes_in(self, tier: Tier, floor: int) -> int:
        """Returns the size of the experts that have this tier as their fastest."""
        return sum(pool.experts_in(tier, floor) * pool.slot_bytes for pool in self.pools)

    def share(self, tier: Tier, floor: int) -> float:
        """Returns the fraction of the experts that have this tier as their fastest."""
        in_tier = sum(pool.experts_in(tier, floor) for pool in self.pools)
        return in_tier / sum(pool.num_experts for pool in self.pools)


def min_expert_bytes(stacks: Sequence[ExpertStack]) -> int:
    """Returns the size of the smallest expert cache that works."""
    experts = _experts_by_slot_size(stacks)
    return sum(size * min(count, MIN_VRAM_SLOTS) for size, count in experts.items())


def all_expert_bytes(stacks: Sequence[ExpertStack]) -> int:
    """Returns the size of a slot for every expert."""
    return sum(stack.n_expert * stack.slot_bytes for stack in stacks)


def place_experts(
    stacks: Sequence[ExpertStack], free: Sequence[range], max_floor: int, ram: int
) -> ExpertPlacement:
    """Fills the `free` byte ranges of the VRAM pool, and `ram` bytes of RAM, with slots.

    The highest range must have `min_expert_bytes` beyond `max_floor`. RAM is planned for that
    floor, where VRAM holds the fewest experts.
    """
    if not stacks:
        return ExpertPlacement()
    experts = _experts_by_slot_size(stacks)
    offsets = _lay_out_slots(experts, free)

    partly_cached = {}
    for size, count in experts.items():
        lasting_slots = _count_above(offsets[size], max_floor)
        assert lasting_slots >= min(count, MIN_VRAM_SLOTS)
        if lasting_slots < count:
            partly_cached[size] = count
    ram_slots = _divide_slots(partly_cached, ram)

    pools = tuple(
        PoolLayout(
            slot_bytes=size,
            num_experts=count,
            slot_offsets=offsets[size],
            ram_slots=ram_slots.get(size, 0),
            always_fits=size not in partly_cached,
        )
        for size, count in experts.items()
    )
    return ExpertPlacement(pools)


def with_landing_slots(placement: ExpertPlacement, top_k: int) -> ExpertPlacement:
    """Gives each pool the few slots in RAM that reads land in, if the budget has left it fewer.

    Like KvikIO's bounce buffers, they belong to what a process takes beyond its budget.
    """
    missable = [pool for pool in placement.pools if not pool.always_fits]
    if not missable:
        return placement
    affordable = _MAX_LANDING_BYTES // sum(pool.slot_bytes for pool in missable)

    def widened(pool: PoolLayout) -> PoolLayout:
        wanted = min(_LANDING_TOKENS * top_k, pool.num_experts // 2, affordable)
        return pool if pool.always_fits else pool._replace(ram_slots=max(pool.ram_slots, wanted))

    return ExpertPlacement(tuple(map(widened, placement.pools)))


def _count_above(descending_offsets: Sequence[int], floor: int) -> int:
    return bisect_right(descending_offsets, -floor, key=neg)


def _experts_by_slot_size(stacks: Sequence[ExpertStack]) -> Counter[int]:
    experts: Counter[int] = Counter()
    for stack in stacks:
        experts[stack.slot_bytes] += stack.n_expert
    return experts


def _lay_out_slots(
    experts_by_size: Mapping[int, int], free: Sequence[range]
) -> dict[int, tuple[int, ...]]:
    """Returns the offsets of each size's slots, until the ranges are full or all experts have one.

    Every pool's minimum comes first. Then slots follow by the share of their pool that they bring
    into VRAM.
    """
    shares = []
    for count in experts_by_size.values():
        share = np.arange(1, count + 1) / count
        share[:MIN_VRAM_SLOTS] = 0
        shares.append(share)
    unordered_sizes = np.repeat(list(experts_by_size), list(experts_by_size.values()))
    sizes = unordered_sizes[np.argsort(np.concatenate(shares), kind="stable")]

    offsets = np.empty(0, np.int64)
    for span in _joined_from_the_top(free):
        top = span.stop - span.stop % SLOT_ALIGNMENT
        starts = top - np.cumsum(sizes[len(offsets) :])
        offsets = np.concatenate([offsets, starts[starts >= span.start]])
    placed_sizes = sizes[: len(offsets)]
    return {size: tuple(offsets[placed_sizes == size].tolist()) for size in experts_by_size}


def _joined_from_the_top(spans: Sequence[range]) -> list[range]:
    """Sorts byte ranges from the highest down, and joins those that touch."""
    joined: list[range] = []
    for span in sorted(filter(None, spans), key=lambda span: -span.start):
        if joined and span.stop == joined[-1].start:
            joined[-1] = range(span.start, joined[-1].stop)
        else:
            joined.append(span)
    return joined


def _divide_slots(experts_by_size: Mapping[int, int], budget: int) -> dict[int, int]:
    """Returns the number of slots of each size, for the largest cached share that fits."""
    total_experts = sum(experts_by_size.values())

    def slots_for(num_cached: int) -> dict[int, int]:
        return {
            size: count * num_cached // total_experts for size, count in experts_by_size.items()
        }

    def is_too_many(num_cached: int) -> bool:
        return sum(size * count for size, count in slots_for(num_cached).items()) > budget

    # The range starts at 1, so the index of the first excessive number is the last that fits.
    max_cached = bisect_left(range(1, total_experts + 1), True, key=is_too_many)
    return slots_for(max_cached)
