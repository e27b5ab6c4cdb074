"""These counters say how much of the weights came from each tier."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ntx_gds.weights.placement import STREAMED, Tier


@dataclass
class Traffic:
    """Counts streamed bytes and uses of experts, by the tier that they came from."""

    streamed_bytes: dict[Tier, int] = field(default_factory=lambda: dict.fromkeys(STREAMED, 0))
    cpu_bytes: int = 0  # The CPU's cores computed on these in RAM, so they were not streamed.
    expert_uses: Counter[Tier] = field(default_factory=Counter)  # An expert counts once in a pass.
    disk_wait_s: float = 0.0  # A read of an expert was outstanding for so long.
    disk_stall_s: float = 0.0  # Of that, kernels waited for a read for so long.
    # This adds what the device has counted to the fields above. It blocks.
    sync_counters: Callable[[], None] = lambda: None

    def hit_rates(self) -> dict[str, float | None]:
        """Returns the expert cache's hit rates, with None where there is nothing to count.

        The rate for RAM is a share of the misses in VRAM.
        """
        uses = self.expert_uses
        total_uses = uses.total()
        vram_misses = uses["ram"] + uses["disk"]
        return {
            "expert_hit_rate": uses["vram"] / total_uses if total_uses else None,
            "expert_ram_hit_rate": uses["ram"] / vram_misses if vram_misses else None,
        }
