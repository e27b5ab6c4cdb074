"""`ExpertOps` in NumPy."""

from collections.abc import Mapping, Sequence

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.core import CpuOps, as_array, queued, sigmoid
from ntx_gds.backend.ops.core import Linear
from ntx_gds.backend.ops.moe import (
    HALF_LIFE,
    HOST_SLOT,
    OFFSETS,
    SLOT,
    CacheState,
    ExpertWeights,
    MoeOps,
    Router,
    Routing,
)
from ntx_gds.backend.tensor import Tensor


class CpuMoeOps(CpuOps, MoeOps):
    @queued
    def route(self, x: Tensor, router: Router, out: Routing) -> None:
        as_array(out.normed)[:] = h = self._norm(as_array(x), router.norm)
        rule, logits = router.config, self._apply(router.logits, h).astype(np.float64)
        scores = (
            sigmoid(logits)
            if rule.sigmoid
            else _shares(np.exp(logits - logits.max(1, keepdims=True)))
        )
        merits = (
            scores + as_array(router.e_score_correction_bias)
            if router.e_score_correction_bias
            else scores.copy()
        )
        if rule.n_group > 1:
            grouped = merits.reshape(len(h), rule.n_group, -1)
            losers = _best_first(np.sort(grouped)[..., -2:].sum(-1))[:, rule.topk_group :]
            grouped[np.arange(len(h))[:, None], losers] = -np.inf
        as_array(out.topk_ids)[:] = picks = _best_first(merits)[:, : rule.top_k]
        weights = np.take_along_axis(scores, picks, axis=1)
        as_array(out.topk_weights)[:] = rule.scale * (
            _shares(weights) if rule.normalise else weights
        )
        if router.shared_expert_gate:
            as_array(out.shared_gates)[:] = sigmoid(self._apply(router.shared_expert_gate, h))[:, 0]

    @queued
    def assign(self, places: Tensor, slots: Mapping[int, int]) -> None:
        as_array(places)[list(slots), SLOT] = list(slots.values())

    @queued
    def cache_admit(
        self, picks: Tensor, layer: int, stack: ExpertWeights, books: CacheState
    ) -> None:
        assert stack.table.host_slots
        places, scores, holders, tally = map(as_array, books)
        wanted, counts = np.unique(
            as_array(picks) + layer * stack.table.locations.shape[0], return_counts=True
        )
        missing = wanted[places[wanted, SLOT] < 0]
        tally[0] += layer == 0
        tally[1 + 2 * layer :][:2] += len(wanted), len(missing)
        scores[wanted] = np.logaddexp2(
            scores[wanted], np.log2(counts / picks.shape[0]) + tally[0] / HALF_LIFE
        )
        for expert in missing:
            slot = np.where(np.isin(holders, wanted), np.inf, scores[holders]).argmin()
            places[holders[slot], SLOT], places[expert, SLOT], holders[slot] = -1, slot, expert
            as_array(stack.table.slots)[slot] = as_array(stack.table.host_slots)[
                places[expert, HOST_SLOT]
            ]

    @queued
    def run_experts(
        self, routing: Routing, stack: ExpertWeights, ranks: Sequence[int], out: Tensor
    ) -> None:
        for rank in ranks:
            as_array(out)[rank] = self._expert(
                stack, int(as_array(routing.topk_ids)[0, rank]), as_array(routing.normed)
            )

    @queued
    def combine(self, routing: Routing, results: Tensor, x: Tensor) -> None:
        for weight, y in zip(as_array(routing.topk_weights)[0], as_array(results), strict=True):
            as_array(x)[:] += weight * y

    @queued
    def add_experts(
        self, routing: Routing, stack: ExpertWeights, experts: range, most_picks: int, x: Tensor
    ) -> None:
        picks = as_array(routing.topk_ids)
        for number in np.intersect1d(picks, experts).tolist():
            rows, ranks = np.nonzero(picks == number)
            y = self._expert(stack, number, as_array(routing.normed)[rows])
            as_array(x)[rows] += as_array(routing.topk_weights)[rows, ranks, None] * y

    @queued
    def add_shared(
        self,
        normed: Tensor,
        gate: Linear,
        up: Linear,
        down: Linear,
        valves: Tensor | None,
        x: Tensor,
    ) -> None:
        as_array(x)[:] += self._gated(as_array(normed), gate, up, down) * (
            as_array(valves)[:, None] if valves else 1
        )

    def _expert(self, stack: ExpertWeights, number: int, h: Array) -> Array:
        place = as_array(stack.table.locations)[number].tolist()
        slot = stack.table.slots.rows(place[SLOT], 1)
        gate, up, down = (
            Linear(
                slot.view(offset, weight.shape, weight.type),
                bias and bias.rows(number, 1),
                scale and scale.rows(number % scale.shape[0], 1),
            )
            for (weight, bias, scale), offset in zip(
                (stack.gate, stack.up, stack.down), place[OFFSETS:], strict=True
            )
        )
        if not stack.clamped:
            return self._gated(h, gate, up, down)
        g, u = np.minimum(self._apply(gate, h), 7), np.clip(self._apply(up, h), -7, 7)
        return self._apply(down, g * sigmoid(1.702 * g) * (u + 1))


def _best_first(values: Array) -> Array:
    return np.argsort(-values, kind="stable")


def _shares(values: Array) -> Array:
    shares: Array = values / (values.sum(1, keepdims=True) + 1e-20)
    return shares
