"""Time, passes and streamed bytes of one phase of a run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ntx_gds.backend.base import Backend
from ntx_gds.weights.placement import STREAMED, Tier
from ntx_gds.weights.store import WeightStore
from ntx_gds.weights.traffic import Traffic


class Stopwatch:
    """Leaves out work that is done only once, such as compiling."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._started, self._setup_s = (
            backend,
            time.perf_counter(),
            backend.setup_s(),
        )

    def seconds(self) -> float:
        return time.perf_counter() - self._started - self.setup_s()

    def setup_s(self) -> float:
        return self._backend.setup_s() - self._setup_s

    def is_typical(self) -> bool:
        """The device works on while the host sets up, so much of that makes the rest look quick."""
        return self.setup_s() <= 0.1 * self.seconds()


@dataclass
class PhaseStats(Traffic):
    tokens: int = 0
    passes: int = 0
    seconds: float = 0.0

    @contextmanager
    def one_pass(self, weights: WeightStore, tokens: int) -> Iterator[None]:
        """The work inside must end by waiting for the device."""
        (traffic := weights.traffic).settle()
        started, waited = time.perf_counter(), traffic.disk_wait_s
        bytes_before, uses_before = dict(traffic.streamed_bytes), traffic.expert_uses.copy()
        yield
        traffic.settle()
        self.disk_wait_s += traffic.disk_wait_s - waited
        self.seconds += time.perf_counter() - started
        self.tokens += tokens
        self.passes += 1
        for tier in STREAMED:
            self.streamed_bytes[tier] += traffic.streamed_bytes[tier] - bytes_before[tier]
        self.expert_uses += traffic.expert_uses - uses_before

    @property
    def tok_s(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0

    @property
    def tokens_per_pass(self) -> float:
        return self.tokens / self.passes if self.passes else 0.0

    def gb_s(self, *tiers: Tier) -> float:
        return (
            sum(self.streamed_bytes[tier] for tier in tiers) / self.seconds / 1e9
            if self.seconds
            else 0.0
        )
