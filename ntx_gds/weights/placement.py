"""Placement decides which tier holds each unit. It is pure arithmetic on sizes.

It is static, because an LRU cache never hits on a cyclic scan that is larger than the cache.
Streamed units are spread evenly among resident ones, and disk units among RAM ones, so that all
links work at once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

Tier = Literal["vram", "ram", "disk"]
STREAMED: tuple[Tier, ...] = ("ram", "disk")
TIERS: tuple[Tier, ...] = ("vram", *STREAMED)

DOUBLE_BUFFER_SLOTS = 2  # With so many slots, a load can overlap the compute.
_MAX_DEEP_RING_SHARE = 0.04  # A ring gets more slots than that only within this share of VRAM.


@dataclass(frozen=True)
class Placement:
    """Says where each unit lives, and how much memory that takes."""

    tiers: tuple[Tier, ...]  # There is one for each unit.
    bytes_in: dict[Tier, int]
    slot_bytes: dict[Tier, int]  # Only the streamed tiers that hold a unit are here.
    num_slots: int  # Each of their rings has so many. It is 0 if no unit is streamed.
    device_bytes: int  # This counts resident units, slots and the self-draft's copies.
    self_draft_bytes: int  # The self-draft's copies of the streamed units take so much.
    # If this is set, units are split at tensor level into a part of up to this size and the rest.
    # A unit's tier is then that of the part, and the rest is resident.
    max_part_bytes: int = 0


def place(
    sizes: Sequence[int],
    fixed_bytes: int,
    vram: int,
    ram: int,
    footprint: Callable[[int], int],
    copy_sizes: Sequence[int] = (),
    max_slots: int = 4,
) -> Placement | None:
    """Places units so that as little as possible is streamed. Returns None if VRAM is too small.

    Args:
        sizes: The bytes of each unit, in the order of use.
        fixed_bytes: The bytes of the weights that are always resident.
        vram: The budget for weights and slots.
        ram: The budget for streamed units. The others stay on disk.
        footprint: Gives the VRAM that an allocation of some size really takes.
        copy_sizes: The VRAM that each unit still takes if it is streamed, for the self-draft.
        max_slots: The limit on the slots of a ring.
    """
    total_bytes = sum(sizes)

    def placement_for(streamed: list[int], slots: int) -> Placement:
        tiers = _assign_tiers(sizes, streamed, ram)
        resident_bytes = fixed_bytes + total_bytes - _total_bytes(sizes, streamed)
        bytes_in: dict[Tier, int] = {"vram": resident_bytes}
        slot_bytes: dict[Tier, int] = {}
        device_bytes = footprint(resident_bytes)
        for tier in STREAMED:
            tier_sizes = [sizes[unit] for unit in streamed if tiers[unit] == tier]
            bytes_in[tier] = sum(tier_sizes)
            if tier_sizes:
                slot_bytes[tier] = max(tier_sizes)
                device_bytes += slots * footprint(slot_bytes[tier])

        copy_bytes = _total_bytes(copy_sizes, streamed) if copy_sizes else 0
        if copy_bytes:
            device_bytes += footprint(copy_bytes)
        return Placement(
            tiers=tuple(tiers),
            bytes_in=bytes_in,
            slot_bytes=slot_bytes,
            num_slots=slots if streamed else 0,
            device_bytes=device_bytes,
            self_draft_bytes=copy_bytes,
        )

    all_units = list(range(len(sizes)))
    affordable_slots = int(_MAX_DEEP_RING_SHARE * vram / footprint(max(sizes)))
    deepest_ring = max(DOUBLE_BUFFER_SLOTS, min(max_slots, affordable_slots))
    for slots in range(deepest_ring, 0, -1):
        placement = placement_for([], slots)
        streamed_bytes = 0
        # Slots and copies take VRAM too, so streaming the excess may leave a new excess.
        while placement.device_bytes > vram and streamed_bytes < total_bytes:
            excess_bytes = placement.device_bytes - vram
            streamed = _choose_units(sizes, all_units, streamed_bytes + excess_bytes)
            placement = placement_for(streamed, slots)
            streamed_bytes = _total_bytes(sizes, streamed)
        if placement.device_bytes <= vram:
            return placement
    return None


def min_vram(
    sizes: Sequence[int], fixed_bytes: int, ram: int, footprint: Callable[[int], int]
) -> int:
    """Returns a VRAM budget with which placement succeeds.

    That is one slot for each ring, or everything resident if that takes less.
    """
    uses_ram_and_disk = min(sizes) <= ram < sum(sizes)
    num_rings = 2 if uses_ram_and_disk else 1
    all_streamed = footprint(fixed_bytes) + num_rings * footprint(max(sizes))
    all_resident = footprint(fixed_bytes + sum(sizes))
    return min(all_streamed, all_resident)


def _assign_tiers(sizes: Sequence[int], streamed: list[int], ram: int) -> list[Tier]:
    """Returns each unit's tier. The streamed units that do not fit in RAM stay on disk."""
    tiers: list[Tier] = ["vram"] * len(sizes)
    for unit in streamed:
        tiers[unit] = "ram"
    excess_bytes = _total_bytes(sizes, streamed) - ram
    for unit in _choose_units(sizes, streamed, excess_bytes):
        tiers[unit] = "disk"
    return tiers


def _choose_units(sizes: Sequence[int], units: list[int], nbytes: int) -> list[int]:
    """Chooses evenly spaced units that add up to `nbytes` and little more.

    It takes large units, and covers the remainder with one more or with small ones, whichever is
    less. If the units add up to less than `nbytes`, it takes them all.
    """
    if nbytes <= 0:
        return []
    largest = max(sizes[unit] for unit in units)
    large_units = [unit for unit in units if 2 * sizes[unit] > largest]
    small_units = [unit for unit in units if 2 * sizes[unit] <= largest]

    options = []
    too_few: list[int] = []
    # A pass starts with large units, whose loads best cover the host's turn between two passes.
    for chosen in _evenly_spaced_choices(large_units, phase=0):
        if _total_bytes(sizes, chosen) >= nbytes:
            options.append(chosen)
            break
        too_few = chosen

    remainder = nbytes - _total_bytes(sizes, too_few)
    topped_up = units
    for chosen in _evenly_spaced_choices(small_units, phase=0.5):
        if _total_bytes(sizes, chosen) >= remainder:
            topped_up = too_few + chosen
            break
    options.append(topped_up)

    smallest = min(options, key=lambda option: _total_bytes(sizes, option))
    return sorted(smallest)


def _evenly_spaced_choices(units: list[int], phase: float) -> Iterator[list[int]]:
    """Yields none of the units, then one, then two, and so on. `phase` shifts them, in strides."""
    for count in range(len(units) + 1):
        yield [units[int((step + phase) * len(units) / count)] for step in range(count)]


def _total_bytes(sizes: Sequence[int], units: list[int]) -> int:
    return sum(sizes[unit] for unit in units)
