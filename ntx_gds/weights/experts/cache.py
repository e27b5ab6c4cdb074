"""Experts in VRAM slots, which are filled on demand and evicted by their decayed use counts."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import Ops
from ntx_gds.backend.ops.moe import ExpertTable, ExpertWeights, MoeOps
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.reader import Reader
from ntx_gds.report import Reporter
from ntx_gds.weights.experts.device_fetch import DeviceManagedCache
from ntx_gds.weights.experts.eviction import UseCounts, experts_touched
from ntx_gds.weights.experts.host_fetch import HostFetcher, Prefetch, ReadyExperts
from ntx_gds.weights.experts.layer import ExpertStack
from ntx_gds.weights.experts.placement import ExpertPlacement
from ntx_gds.weights.experts.pools import ExpertPools
from ntx_gds.weights.traffic import Traffic

_MAX_LEASED_ROWS = (
    16  # more would push out what decoding needs, and gain from loading beside the arithmetic
)


class ExpertCache:
    """A row picks `used` experts of each stack. `buffers` has those of `books_layout`, and `picks`."""

    def __init__(
        self,
        backend: Backend,
        ops: Ops,
        stacks: Sequence[ExpertStack],
        used: int,
        placement: ExpertPlacement,
        buffers: Mapping[str, Tensor],
        traffic: Traffic,
    ) -> None:
        assert isinstance(ops, MoeOps)
        self._backend, self._ops, self._used, self._traffic = backend, ops, used, traffic
        self._layers = {stack: layer for layer, stack in enumerate(stacks)}
        self._pools = ExpertPools(backend, stacks, placement, buffers["expert_places"])
        self._uses = UseCounts(np.zeros(len(stacks) * self._pools.width))
        self._loan = DeviceManagedCache(backend, self._pools, self._uses, buffers, traffic)
        self.device, self.is_resident = self._pools.device, placement.share("vram") == 1
        self._picks = backend.alloc_pinned(buffers["picks"].nbytes)
        traffic.settle = self._loan.count

    def load(
        self,
        counts: Array | None,
        reader: Reader[Tensor],
        host_reader: Reader[Array],
        advance: Callable[[float], None],
        reporter: Reporter,
    ) -> None:
        """Blocks. It starts with the experts that have the highest counts[layer, expert]."""
        if counts is not None:
            self._uses.scores = UseCounts(counts.ravel()).scores
        self._pools.load(self.counts(), reader, host_reader, advance, reporter)
        if not self.is_resident:
            self._fetcher = HostFetcher(
                self._backend, self._ops, self._pools, self._uses, reader, self._used, self._traffic
            )

    def counts(self) -> Array:
        """[layer, expert]. Blocks."""
        self._loan.end()
        return self._uses.counts().reshape(-1, self._pools.width)

    def start_pass(self, rows: int, layers: int) -> bool:
        """Says whether `use` will only queue ops, which depend on nothing but the number of rows."""
        width = self._pools.width
        if self.is_resident:  # nobody looks at the picks, so this is an estimate
            self._traffic.expert_uses["vram"] += layers * experts_touched(width, self._used, rows)
            return True
        fits = all(pool.sizes.vram >= min(rows * self._used, width) for pool in self._pools.all)
        if not (self._pools.have_homes and rows <= _MAX_LEASED_ROWS and fits):
            self._loan.end()
            return False
        self._fetcher.settle()
        self._loan.extend()
        return True

    def expert_table(self, stack: ExpertStack) -> ExpertTable:
        return self._pools.shelf(self._layers[stack])

    def prefetch(self, stack: ExpertStack, picks: Tensor, *, from_ram: bool) -> Prefetch:
        """Blocks."""
        return Prefetch(
            self._layers[stack], np.flatnonzero(np.bincount(self._read(picks).ravel())), from_ram
        )

    def use(
        self,
        stack: ExpertStack,
        matrices: ExpertWeights,
        picks: Tensor,
        meanwhile: Callable[[], None],
        guess: Prefetch | None,
    ) -> Iterator[ReadyExperts]:
        """As `Fetcher.waves`."""
        layer = self._layers[stack]
        if not (self.is_resident or self._loan.passes):
            yield from self._fetcher.waves(layer, self._read(picks), meanwhile, guess)
            return
        meanwhile()
        if self._loan.passes:
            self._ops.cache_admit(picks, layer, matrices, self._loan.books(layer))
        yield ReadyExperts(
            list(range(self._used)), range(stack.experts), picks.shape[0] * self._used
        )

    def _read(self, picks: Tensor) -> Array:
        self._backend.compute.download(picks, self._picks)
        self._backend.compute.sync()
        return self._picks[: picks.nbytes].view(np.int32).reshape(picks.shape)
