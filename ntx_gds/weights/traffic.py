"""What has been leased, by the tier that it came from."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ntx_gds.weights.placement import STREAMED, Tier


@dataclass
class Traffic:
    streamed_bytes: dict[Tier, int] = field(default_factory=lambda: dict.fromkeys(STREAMED, 0))
    expert_uses: Counter[Tier] = field(default_factory=Counter)  # an expert counts once in a pass
    disk_wait_s: float = 0.0  # while a read of an expert was outstanding
    settle: Callable[[], None] = lambda: None  # adds what the device has counted. Blocks

    def hit_rates(self) -> dict[str, float | None]:
        """RAM's is a share of VRAM's misses. None where there is nothing to count."""
        uses = self.expert_uses
        misses = uses["ram"] + uses["disk"]
        return {
            "expert_hit_rate": uses["vram"] / uses.total() if uses.total() else None,
            "expert_ram_hit_rate": uses["ram"] / misses if misses else None,
        }
