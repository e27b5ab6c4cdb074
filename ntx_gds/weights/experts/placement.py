"""How many experts VRAM and RAM have slots for. Pure arithmetic on sizes.

Layers differ in their weight types, so there is a pool for each size of slot. All pools cache the same share.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ntx_gds.weights.experts.layer import ExpertStack
from ntx_gds.weights.placement import Tier

_MIN_SLOTS = 2  # one in use, and one loading


class Pool(NamedTuple):
    slot_bytes: int
    experts: int
    vram: int  # slots
    ram: int

    def held(self, tier: Tier) -> int:
        """RAM's slots beyond those that VRAM leaves it hold only second copies."""
        ram = min(self.ram, self.experts - self.vram)
        return {"vram": self.vram, "ram": ram, "disk": self.experts - self.vram - ram}[tier]


@dataclass(frozen=True)
class ExpertPlacement:
    """The default is a dense model's."""

    pools: tuple[Pool, ...] = ()
    device_bytes: int = 0

    @property
    def ram_bytes(self) -> int:
        return sum(pool.ram * pool.slot_bytes for pool in self.pools)

    def bytes_in(self, tier: Tier) -> int:
        return sum(pool.held(tier) * pool.slot_bytes for pool in self.pools)

    def share(self, tier: Tier) -> float:
        return sum(pool.held(tier) for pool in self.pools) / sum(
            pool.experts for pool in self.pools
        )


def least_expert_vram(stacks: Sequence[ExpertStack], footprint: Callable[[int], int]) -> int:
    least = sum(size * min(count, _MIN_SLOTS) for size, count in _experts_by_size(stacks).items())
    return footprint(least) if stacks else 0


def place_experts(
    stacks: Sequence[ExpertStack], vram: int, ram: int, footprint: Callable[[int], int]
) -> ExpertPlacement:
    """`vram` is at least `least_expert_vram`."""
    if not stacks:
        return ExpertPlacement()
    experts = _experts_by_size(stacks)
    in_vram = _divide(experts, _MIN_SLOTS, lambda nbytes: footprint(nbytes) <= vram)
    cached_in_part = {size: count for size, count in experts.items() if in_vram[size] < count}
    in_ram = _divide(cached_in_part, 0, lambda nbytes: nbytes <= ram)
    pools = tuple(
        Pool(size, count, in_vram[size], in_ram.get(size, 0)) for size, count in experts.items()
    )
    return ExpertPlacement(pools, footprint(sum(pool.vram * pool.slot_bytes for pool in pools)))


def _experts_by_size(stacks: Sequence[ExpertStack]) -> Counter[int]:
    experts = Counter[int]()
    for stack in stacks:
        experts[stack.slot_bytes] += stack.experts
    return experts


def _divide(experts: Mapping[int, int], least: int, fits: Callable[[int], bool]) -> dict[int, int]:
    """Slots by size, for the largest share that fits."""
    total = sum(experts.values())

    def slots(cached: int) -> dict[int, int]:
        return {
            size: min(count, max(least, count * cached // total)) for size, count in experts.items()
        }

    def too_many(cached: int) -> bool:
        return not fits(sum(size * count for size, count in slots(cached).items()))

    return slots(bisect_left(range(1, total + 1), True, key=too_many))
