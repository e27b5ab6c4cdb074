"""A plan says where everything of one model goes, at any floor of the VRAM pool."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from ntx_gds.io.mirrored_reader import MirrorCopy
from ntx_gds.io.reader import ALIGNMENT
from ntx_gds.kvcache.layout import KVLayout
from ntx_gds.planner.capacity import Capacity
from ntx_gds.sizes import MIB, round_up
from ntx_gds.tokenizer.context_limit import ContextSource
from ntx_gds.weights.experts.placement import (
    ExpertPlacement,
)
from ntx_gds.weights.placement import TIERS, Placement, Tier

# The pool's floor moves in steps of this share of all that we take of VRAM.
_FLOOR_STEP_SHARE = 1 / 512


@dataclass(frozen=True)
class Plan:
    """Says where everything of one model goes, and how large it is.

    Attributes:
        chunk_rows: The most rows that one op takes. A larger batch runs in chunks.
        placement: Where all weights but the routed experts live, at any floor of the pool.
        kv_bytes: The most that the KV cache takes of the VRAM pool.
        max_floor: The most that the KV cache and a long pass's scratch take of it together.
        pool_bytes: The size of the VRAM pool. Expert slots fill all that the units leave of it.
        expert_vram: By so much the slots beyond the units enlarge the pool's allocation.
        scratch_bytes: The buffers outside the pool, and a long pass's scratch in it.
        kv_room: By so much the KV cache could be larger, before the model no longer runs well.
        kv_ram_bytes: The KV cache in RAM, if it is offloaded.
        state_bytes: The recurrent states in VRAM.
        overhead_bytes: What the driver and libraries take of VRAM.
        context_source: What has set the context: -c, the trained length, the VRAM or a batch job.
        vram_left, ram_left: What the budgets leave to other programs, as in `Budgets`.
        draft: The plan of a separate draft model. Its KV is part of `kv_bytes`.
        mirrors: The copies of the model that share the reads, including the original.
        warm_start: The experts' use counts carry over between runs.
        quick_start: Passes may run before the expert caches are full.
        lacks_lookup: `--draft auto` has a use for prompt lookup, but no VRAM for its trees.
    """

    capacity: Capacity
    chunk_rows: int
    layout: KVLayout
    placement: Placement
    experts: ExpertPlacement
    embedding_in_ram: bool
    vram_budget: int
    ram_budget: int
    kv_bytes: int
    scratch_bytes: int
    overhead_bytes: int
    state_bytes: int
    max_floor: int
    pool_bytes: int
    expert_vram: int
    kv_room: int = 0
    context_source: ContextSource = "option"
    kv_ram_bytes: int = 0
    vram_left: int = 0
    ram_left: int = 0
    draft: "Plan | None" = None
    mirrors: tuple[MirrorCopy, ...] = ()
    warm_start: bool = False
    quick_start: bool = False
    lacks_lookup: bool = False

    @property
    def floor_step(self) -> int:
        return round_up(max(int(_FLOOR_STEP_SHARE * self.vram_bytes), 1), ALIGNMENT)

    def floor_for(self, nbytes: int) -> int:
        """Returns the floor at which the pool's first `nbytes` are reserved."""
        return min(round_up(nbytes, self.floor_step), self.max_floor)

    @property
    def free_pages(self) -> int:
        """Returns how many KV pages can be in use while all weights stay in VRAM, in any pass."""
        if self.capacity.kv_in_ram:
            return self.capacity.pages
        floors = range(0, self.max_floor + self.floor_step, self.floor_step)
        num_resident = bisect_left(floors, True, key=lambda floor: not self.is_resident_at(floor))
        resident_floor = floors[num_resident - 1] if num_resident else 0
        long_pass_bytes = self.max_floor - self.kv_bytes  # Its scratch lies above the pages.
        free_bytes = max(resident_floor - long_pass_bytes, 0)
        return min(free_bytes // self.layout.page_bytes, self.capacity.pages)

    def vram_for_context(self, context: int) -> int:
        """Returns the --vram with which such a context has its KV cache in VRAM and runs well."""
        wanted = replace(self.capacity, context=context, shared_pages=0)
        page_bytes = self.layout.page_bytes
        num_tables = 1 + len(self.layout.windows) + bool(self.draft)
        table_bytes = 4 * wanted.sequences * num_tables  # for each page
        growth = wanted.pages * (page_bytes + table_bytes) - self.kv_bytes
        return round_up(self.vram_budget - self.kv_room + growth, MIB)

    @property
    def draft_bytes(self) -> int:
        return self.draft.vram_bytes if self.draft else 0

    @property
    def reserved_bytes(self) -> int:
        """Returns the VRAM that holds anything but this model's weights."""
        buffer_bytes = self.kv_bytes + self.state_bytes + self.scratch_bytes
        return buffer_bytes + self.overhead_bytes + self.draft_bytes

    @property
    def vram_bytes(self) -> int:
        return self.placement.device_bytes + self.expert_vram + self.reserved_bytes

    @property
    def spare_bytes(self) -> int:
        """Returns the part of the VRAM budget that nothing takes."""
        return self.vram_budget - self.vram_bytes

    @property
    def ram_bytes(self) -> int:
        """Returns the most RAM that the KV cache and the weights take, without the embeddings."""
        unit_bytes = self.placement.bytes_at(self.max_floor)["ram"]
        return unit_bytes + self.experts.ram_bytes + self.kv_ram_bytes

    @property
    def late_ram_bytes(self) -> int:
        """Returns the part of `ram_bytes` that is taken only as the KV cache fills."""
        loaded_expert_bytes = 0 if self.experts.all_fit(0) else self.experts.ram_bytes
        return self.ram_bytes - self.placement.bytes_at(0)["ram"] - loaded_expert_bytes

    @property
    def weight_bytes(self) -> dict[Tier, int]:
        """Returns the size of the weights in each tier while the KV cache is empty."""
        return self.weight_bytes_at(0)

    @property
    def is_resident(self) -> bool:
        """Says whether all weights stay in VRAM at every floor."""
        return self.is_resident_at(self.max_floor)

    def weight_bytes_at(self, floor: int) -> dict[Tier, int]:
        """Returns the size of the weights in each tier at a floor, with the experts."""
        floor = min(floor, self.max_floor)
        unit_bytes = self.placement.bytes_at(floor)
        return {tier: unit_bytes[tier] + self.experts.bytes_in(tier, floor) for tier in TIERS}

    def is_resident_at(self, floor: int) -> bool:
        """Says whether all weights are in VRAM at a floor, including every expert."""
        weight_bytes = self.weight_bytes_at(floor)
        return not (weight_bytes["ram"] or weight_bytes["disk"])

    def streams_no_worse_than(self, other: "Plan") -> bool:
        """Says whether this plan has lost neither of two things that the other may have.

        They are the overlap of loading and compute, and resident units while the KV cache is empty.
        """
        keeps_overlap = self.placement.overlaps_loads or not other.placement.overlaps_loads
        keeps_residency = other.streams_units_at(0) or not self.streams_units_at(0)
        return keeps_overlap and keeps_residency

    def streams_units_at(self, floor: int) -> bool:
        """Says whether every pass at a floor streams some units through a ring.

        Routed experts do not count. A MoE that keeps only experts outside VRAM is not resident,
        and yet streams no units.
        """
        return self.placement.streams_at(floor)
