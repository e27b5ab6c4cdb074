"""Which tier holds each unit. Pure arithmetic on sizes.

Placement is static, because a cache never hits on a cyclic scan that is larger than it. Streamed
units are spread evenly among resident ones, and disk units among RAM ones, so all links work at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

Tier = Literal["vram", "ram", "disk"]
STREAMED: tuple[Tier, ...] = ("ram", "disk")
TIERS: tuple[Tier, ...] = ("vram", *STREAMED)

_DEEP_RING_SHARE = 0.04  # of the room: what a ring may take for slots past its second


@dataclass(frozen=True)
class Placement:
    tiers: tuple[Tier, ...]  # by unit
    bytes_in: dict[Tier, int]
    slot_bytes: dict[Tier, int]  # by streamed tier that is in use
    slots: int  # in each such tier's ring
    device_bytes: int  # resident units, slots and copies
    copy_bytes: int  # of the streamed units, for drafting
    part_bytes: int = (
        0  # if set, units are cut to this, and a tier is that of the part. The rest is resident
    )


def place(
    sizes: Sequence[int],
    fixed_bytes: int,
    vram: int,
    ram: int,
    footprint: Callable[[int], int],
    copy_sizes: Sequence[int] = (),
    most_slots: int = 4,
) -> Placement | None:
    """`fixed_bytes` are always resident, `vram` is the room for weights and slots. None if it is too little.

    With `copy_sizes`, a unit that is streamed still takes so much VRAM.
    """

    def build(streamed: list[int], slots: int) -> Placement:
        on_disk = _cover(sizes, streamed, sum(sizes[i] for i in streamed) - ram)
        chosen: dict[int, Tier] = {
            **dict.fromkeys(streamed, "ram"),
            **dict.fromkeys(on_disk, "disk"),
        }
        tiers = tuple(chosen.get(i, "vram") for i in range(len(sizes)))
        held = {
            tier: [size for size, own in zip(sizes, tiers, strict=True) if own == tier]
            for tier in STREAMED
        }
        slot_bytes = {tier: max(held[tier]) for tier in STREAMED if held[tier]}
        resident = fixed_bytes + sum(sizes) - sum(sizes[i] for i in streamed)
        device_bytes = footprint(resident) + slots * sum(map(footprint, slot_bytes.values()))
        if copy_bytes := sum(copy_sizes[i] for i in streamed) if copy_sizes else 0:
            device_bytes += footprint(copy_bytes)
        bytes_in: dict[Tier, int] = {
            "vram": resident,
            **{tier: sum(held[tier]) for tier in STREAMED},
        }
        return Placement(
            tiers, bytes_in, slot_bytes, slots if streamed else 0, device_bytes, copy_bytes
        )

    everything = list(range(len(sizes)))
    deepest = max(2, min(most_slots, int(_DEEP_RING_SHARE * vram / footprint(max(sizes)))))
    for slots in range(deepest, 0, -1):
        placement, streamed_bytes = build([], slots), 0
        while placement.device_bytes > vram and streamed_bytes < sum(sizes):
            streamed = _cover(sizes, everything, streamed_bytes + placement.device_bytes - vram)
            placement, streamed_bytes = build(streamed, slots), sum(sizes[i] for i in streamed)
        if placement.device_bytes <= vram:
            return placement
    return None


def least_vram(
    sizes: Sequence[int], fixed_bytes: int, ram: int, footprint: Callable[[int], int]
) -> int:
    """Room with which `place` succeeds: one slot for each ring, or everything resident if that is less."""
    rings = 2 if min(sizes) <= ram < sum(sizes) else 1
    return min(
        footprint(fixed_bytes) + rings * footprint(max(sizes)), footprint(fixed_bytes + sum(sizes))
    )


def _cover(sizes: Sequence[int], units: list[int], nbytes: int) -> list[int]:
    """Evenly spaced units that add up to `nbytes` and little more: large ones, then small ones for the rest."""
    if nbytes <= 0:
        return []
    largest = max(sizes[i] for i in units)
    large, small = (
        [i for i in units if 2 * sizes[i] > largest],
        [i for i in units if 2 * sizes[i] <= largest],
    )

    def total(chosen: list[int]) -> int:
        return sum(sizes[i] for i in chosen)

    def picks(group: list[int], phase: float) -> list[list[int]]:
        return [
            [group[int((i + phase) * len(group) / n)] for i in range(n)]
            for n in range(len(group) + 1)
        ]

    # A pass starts with large ones, whose loads best cover the host's turn between two passes.
    options = picks(large, 0)
    enough = next(
        (count for count, pick in enumerate(options) if total(pick) >= nbytes), len(options)
    )
    base = options[enough - 1]
    topped_up = next(
        (base + pick for pick in picks(small, 0.5) if total(base + pick) >= nbytes), units
    )
    return sorted(min([*options[enough : enough + 1], topped_up], key=total))
