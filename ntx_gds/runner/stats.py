"""Measures the time, the passes and the streamed bytes of prefill or decode."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ntx_gds.backend.base import Backend
from ntx_gds.weights.placement import STREAMED, Tier
from ntx_gds.weights.store import WeightStore
from ntx_gds.weights.traffic import Traffic

_MAX_TYPICAL_SETUP_SHARE = 0.1


class Stopwatch:
    """Times work from its creation on, without one-time setup such as compiling kernels."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._started = time.perf_counter()
        self._setup_s_before = backend.setup_s()

    def seconds(self) -> float:
        return time.perf_counter() - self._started - self.setup_s()

    def setup_s(self) -> float:
        """Returns the setup time that `seconds` leaves out."""
        return self._backend.setup_s() - self._setup_s_before

    def is_typical(self) -> bool:
        """Says whether there was little enough setup to trust the time.

        The device works on while the host sets up, so a long setup makes the rest look quick.
        """
        return self.setup_s() <= _MAX_TYPICAL_SETUP_SHARE * self.seconds()


@dataclass
class PhaseStats(Traffic):
    """Adds up the passes of one phase, with the weight traffic that they caused."""

    tokens: int = 0
    passes: int = 0
    seconds: float = 0.0

    @contextmanager
    def one_pass(self, weights: WeightStore, tokens: int) -> Iterator[None]:
        """Counts the block as a pass of so many tokens. It must end by waiting for the device."""
        traffic = weights.traffic
        traffic.sync_counters()
        started = time.perf_counter()
        disk_wait_s_before = traffic.disk_wait_s
        cpu_bytes_before = traffic.cpu_bytes
        streamed_bytes_before = dict(traffic.streamed_bytes)
        expert_uses_before = traffic.expert_uses.copy()
        yield
        traffic.sync_counters()
        self.seconds += time.perf_counter() - started
        self.tokens += tokens
        self.passes += 1
        self.disk_wait_s += traffic.disk_wait_s - disk_wait_s_before
        self.cpu_bytes += traffic.cpu_bytes - cpu_bytes_before
        for tier in STREAMED:
            self.streamed_bytes[tier] += traffic.streamed_bytes[tier] - streamed_bytes_before[tier]
        self.expert_uses += traffic.expert_uses - expert_uses_before

    @property
    def tok_s(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0

    @property
    def tokens_per_pass(self) -> float:
        return self.tokens / self.passes if self.passes else 0.0

    def gb_s(self, *tiers: Tier) -> float:
        """Returns the mean rate at which weights came from these tiers together."""
        if not self.seconds:
            return 0.0
        nbytes = sum(self.streamed_bytes[tier] for tier in tiers)
        return nbytes / self.seconds / 1e9
