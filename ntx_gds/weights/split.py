"""A tensor-level split streams the same few matrices of many units, rather than all of a few units.

A slot must hold the largest thing that is streamed. So a split makes the slots smaller, which
leaves more VRAM for resident weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ntx_gds.io.reader import ALIGNMENT
from ntx_gds.sizes import MIB
from ntx_gds.weights.placement import DOUBLE_BUFFER_SLOTS, Placement, Tier, place
from ntx_gds.weights.units import Unit

# A smaller part crosses its link too soon to hide the compute between two parts.
MIN_PART_BYTES = 32 * MIB
# The same matrices of another layer may straddle more blocks of the file.
_SLACK_BYTES = 4 * ALIGNMENT


def place_split(
    units: Sequence[Unit], fixed_bytes: int, vram: int, ram: int, footprint: Callable[[int], int]
) -> Placement | None:
    """Places the units whole or split, whichever leaves the least for the slowest link.

    The arguments and the result are as for `place`.
    """
    whole = place([unit.nbytes for unit in units], fixed_bytes, vram, ram, footprint)
    if whole is None or whole.num_slots < DOUBLE_BUFFER_SLOTS:
        return whole

    options = [whole]
    for max_part_bytes in _part_size_limits(units):
        option = _place_parts(units, max_part_bytes, fixed_bytes, vram, ram, footprint)
        if option:
            options.append(option)
    return min(options, key=lambda option: (option.bytes_in["disk"], option.bytes_in["ram"]))


def parts_of(unit: Unit, tier: Tier, placement: Placement) -> dict[Unit, Tier]:
    """Returns the one or two parts in which a unit is held, each with its tier.

    `tier` is the unit's entry in the placement.
    """
    if not placement.max_part_bytes:
        return {unit: tier}
    streamable, resident = unit.split(placement.max_part_bytes)
    parts: dict[Unit, Tier] = {}
    if streamable:
        parts[streamable] = tier
    if resident:
        parts[resident] = "vram"
    return parts


def _part_size_limits(units: Sequence[Unit]) -> list[int]:
    """Lists the limits on a part's size that are worth trying, in rising order."""
    largest = max(units, key=lambda unit: unit.nbytes)
    limits = set()
    for part in largest.candidate_parts:
        limit = part.nbytes + _SLACK_BYTES
        if part.nbytes >= MIN_PART_BYTES and limit < largest.nbytes:
            limits.add(limit)
    return sorted(limits)


def _place_parts(
    units: Sequence[Unit],
    max_part_bytes: int,
    fixed_bytes: int,
    vram: int,
    ram: int,
    footprint: Callable[[int], int],
) -> Placement | None:
    """Places the units split at one size. Returns None if that does not work.

    Two slots hide a long prefill's loads only if each layer streams one part. So the parts of the
    large units must be able to cover all that is streamed, and a layer's smaller unit only tops up.
    """
    largest_bytes = max(unit.nbytes for unit in units)
    part_sizes: dict[int, int] = {}  # These parts may be streamed. The keys are indices of units.
    large_part_bytes = 0
    resident_bytes = fixed_bytes
    for index, unit in enumerate(units):
        part, rest = unit.split(max_part_bytes)
        if rest:
            resident_bytes += rest.nbytes
        if part is None:
            continue
        is_large_unit = 2 * unit.nbytes > largest_bytes
        if is_large_unit:
            part_sizes[index] = part.nbytes
            large_part_bytes += part.nbytes
        elif 2 * part.nbytes <= max_part_bytes:
            part_sizes[index] = part.nbytes
        else:
            resident_bytes += part.nbytes

    sizes = list(part_sizes.values())
    placement = place(sizes, resident_bytes, vram, ram, footprint, max_slots=DOUBLE_BUFFER_SLOTS)
    if placement is None or placement.num_slots != DOUBLE_BUFFER_SLOTS:
        return None
    streamed_bytes = placement.bytes_in["ram"] + placement.bytes_in["disk"]
    if streamed_bytes > large_part_bytes:
        return None

    tiers: list[Tier] = ["vram"] * len(units)
    for index, tier in zip(part_sizes, placement.tiers, strict=True):
        tiers[index] = tier
    return replace(placement, tiers=tuple(tiers), max_part_bytes=max_part_bytes)
