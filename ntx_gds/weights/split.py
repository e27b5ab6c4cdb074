"""Streams the same few matrices of many units, rather than all of a few: smaller slots leave VRAM for weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ntx_gds.io.reader import ALIGNMENT
from ntx_gds.sizes import MIB
from ntx_gds.weights.placement import Placement, Tier, place
from ntx_gds.weights.units import Unit

MIN_PART_BYTES = (
    32 * MIB
)  # a smaller one crosses its link too soon to hide the work between two of them
_SLACK_BYTES = (
    4 * ALIGNMENT
)  # the same matrices of another layer may straddle more blocks of the file
_SLOTS = 2


def place_split(
    units: Sequence[Unit], fixed_bytes: int, vram: int, ram: int, footprint: Callable[[int], int]
) -> Placement | None:
    """As `place`, with the cut that leaves the least for the slowest link."""
    whole = place([unit.nbytes for unit in units], fixed_bytes, vram, ram, footprint)
    if whole is None or whole.slots < _SLOTS:
        return whole
    options = whole, *_cut_placements(units, fixed_bytes, vram, ram, footprint)
    return min(options, key=lambda each: (each.bytes_in["disk"], each.bytes_in["ram"]))


def parts_of(unit: Unit, tier: Tier, placement: Placement) -> dict[Unit, Tier]:
    """What `unit` is held as, if `tier` is its entry in the placement."""
    moving, staying = unit.cut(placement.part_bytes) if placement.part_bytes else (unit, None)
    homes: tuple[tuple[Unit | None, Tier], ...] = (moving, tier), (staying, "vram")
    return {part: home for part, home in homes if part}


def _cut_placements(
    units: Sequence[Unit], fixed_bytes: int, vram: int, ram: int, footprint: Callable[[int], int]
) -> Iterator[Placement]:
    """Two slots hide a long prompt's loads only with one part to a layer, so a layer's smaller unit just tops up."""
    largest = max(units, key=lambda unit: unit.nbytes)
    large = {i for i, unit in enumerate(units) if 2 * unit.nbytes > largest.nbytes}
    limits = {part.nbytes + _SLACK_BYTES for part in largest.parts if part.nbytes >= MIN_PART_BYTES}
    for most in sorted(limit for limit in limits if limit < largest.nbytes):
        cuts = [unit.cut(most) for unit in units]
        sizes = {
            i: part.nbytes
            for i, (part, _) in enumerate(cuts)
            if part and (i in large or 2 * part.nbytes <= most)
        }
        total = sum(part.nbytes for cut in cuts for part in cut if part)
        staying = fixed_bytes + total - sum(sizes.values())
        found = place(list(sizes.values()), staying, vram, ram, footprint, most_slots=_SLOTS)
        offered = sum(sizes.get(i, 0) for i in large)
        if (
            found
            and found.slots == _SLOTS
            and found.bytes_in["ram"] + found.bytes_in["disk"] <= offered
        ):
            tiers = dict(zip(sizes, found.tiers, strict=True))
            yield replace(
                found, tiers=tuple(tiers.get(i, "vram") for i in range(len(units))), part_bytes=most
            )
