"""Implements `MoeOps` in NumPy."""

from collections.abc import Mapping

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.core import CpuOps, as_array, as_bytes, queued
from ntx_gds.backend.cpu.formulas import sigmoid
from ntx_gds.backend.ops.activation import SWIGLU, Activation
from ntx_gds.backend.ops.core import Linear
from ntx_gds.backend.ops.moe import (
    HALF_LIFE,
    HOST_SLOT,
    LAYER_COUNTERS,
    MISSES,
    OFFSETS,
    SLOT_ALIGNMENT,
    SLOT_START,
    USES,
    CacheState,
    ExpertLookup,
    ExpertWeights,
    MoeOps,
    Router,
    Routing,
    Scoring,
)
from ntx_gds.backend.tensor import Tensor


class CpuMoeOps(CpuOps, MoeOps):
    """The specification of the ops in ops/moe.py."""

    @queued
    def route(self, x: Tensor, router: Router, out: Routing) -> None:
        config = router.config
        h = self._normed(x, router.norm)
        experts_input = self._normed(x, router.experts_norm) if router.experts_norm else h
        as_array(out.normed)[:] = experts_input

        logits = self._linear(router.logits, h).astype(np.float64)  # [row, expert]
        scores = router_scores(config.logit_scale * logits, config.scoring)
        if router.lookup:
            topk_ids = _look_up(router.lookup, config.top_k)
        else:
            topk_ids = _select(scores, router)
        topk_weights = np.take_along_axis(scores, topk_ids, axis=1)
        if config.renormalize:
            topk_weights = _normalize(topk_weights)
        as_array(out.topk_ids)[:] = topk_ids
        as_array(out.topk_weights)[:] = config.scale * topk_weights

        if router.shared_expert_gate:
            shared_logits = self._linear(router.shared_expert_gate, h)
            as_array(out.shared_gates)[:] = sigmoid(shared_logits)[:, 0]

    @queued
    def assign_slots(self, locations: Tensor, slot_starts: Mapping[int, int]) -> None:
        as_array(locations)[list(slot_starts), SLOT_START] = list(slot_starts.values())

    @queued
    def cache_admit(
        self, routing: Routing, layer: int, weights: ExpertWeights, state: CacheState
    ) -> None:
        assert weights.table.host_slots
        topk_ids = routing.topk_ids
        locations = as_array(state.locations)
        scores = as_array(state.scores)
        (num_slots,) = as_array(state.num_slots)
        slot_to_expert = as_array(state.slot_to_expert)[:num_slots]
        counters = as_array(state.counters)

        first_expert = layer * weights.table.locations.shape[0]
        selected, uses = np.unique(as_array(topk_ids) + first_expert, return_counts=True)
        misses = selected[locations[selected, SLOT_START] < 0]
        if layer == 0:
            counters[0] += 1
        layer_counters = counters[1:].reshape(-1, LAYER_COUNTERS)[layer]
        layer_counters[USES] += len(selected)
        layer_counters[MISSES] += len(misses)

        # Old counts are not decayed. New uses weigh more, which orders the experts the same way.
        num_passes = counters[0]
        new_scores = np.log2(uses / topk_ids.shape[0]) + num_passes / HALF_LIFE
        scores[selected] = np.logaddexp2(scores[selected], new_scores)

        for expert in misses:
            is_needed = np.isin(slot_to_expert, selected)
            is_locked = locations[slot_to_expert, HOST_SLOT] < 0
            slot_scores = np.where(is_needed | is_locked, np.inf, scores[slot_to_expert])
            slot_scores[slot_to_expert < 0] = -np.inf
            slot = slot_scores.argmin()
            evicted = slot_to_expert[slot]
            if evicted >= 0:
                locations[evicted, SLOT_START] = -1
            slot_start = int(as_array(state.slot_starts)[slot])
            locations[expert, SLOT_START] = slot_start
            slot_to_expert[slot] = expert

            host_copy = as_array(weights.table.host_slots)[locations[expert, HOST_SLOT]]
            memory = weights.table.vram.view(slot_start * SLOT_ALIGNMENT, host_copy.shape)
            as_bytes(memory)[:] = host_copy

    @queued
    def run_experts(
        self, routing: Routing, weights: ExpertWeights, experts: range, out: Tensor
    ) -> None:
        topk_ids = as_array(routing.topk_ids)
        normed = as_array(routing.normed)
        outputs = as_array(out).reshape(*topk_ids.shape, -1)
        for row, rank in np.ndindex(topk_ids.shape):
            expert = int(topk_ids[row, rank])
            if expert in experts:
                outputs[row, rank] = self._run_expert(weights, expert, normed[row : row + 1])

    @queued
    def combine(self, routing: Routing, expert_outputs: Tensor, x: Tensor) -> None:
        topk_weights = as_array(routing.topk_weights)
        outputs = as_array(expert_outputs).reshape(*topk_weights.shape, -1)
        for rank in range(topk_weights.shape[1]):
            as_array(x)[:] += topk_weights[:, rank, None] * outputs[:, rank]

    @queued
    def add_experts(
        self, routing: Routing, weights: ExpertWeights, experts: range, max_pairs: int, x: Tensor
    ) -> None:
        topk_ids = as_array(routing.topk_ids)
        for expert in np.intersect1d(topk_ids, experts).tolist():
            rows, ranks = np.nonzero(topk_ids == expert)
            output = self._run_expert(weights, expert, as_array(routing.normed)[rows])
            output *= as_array(routing.topk_weights)[rows, ranks, None]
            if len(np.unique(rows)) == len(rows):
                as_array(x)[rows] += output
            else:  # A lookup has named the expert twice for a row. This sum is much slower.
                np.add.at(as_array(x), rows, output)

    @queued
    def add_shared(
        self,
        normed: Tensor,
        gate: Linear,
        up: Linear,
        down: Linear,
        shared_gates: Tensor | None,
        x: Tensor,
        activation: Activation = SWIGLU,
    ) -> None:
        output = self._feed_forward(as_array(normed), gate, up, down, activation)
        if shared_gates:
            output *= as_array(shared_gates)[:, None]
        as_array(x)[:] += output

    def _run_expert(self, weights: ExpertWeights, expert: int, h: Array) -> Array:
        """Takes h, [row, n_embd], through one expert, which must be in its VRAM slot."""
        location = as_array(weights.table.locations)[expert].tolist()
        slot = weights.table.vram.rows(location[SLOT_START] * SLOT_ALIGNMENT, 1)
        gate_offset, up_offset, down_offset = location[OFFSETS:]
        gate = _layer_of_expert(weights.gate, expert, slot, gate_offset)
        up = _layer_of_expert(weights.up, expert, slot, up_offset)
        down = _layer_of_expert(weights.down, expert, slot, down_offset)
        return self._feed_forward(h, gate, up, down, weights.activation)


def router_scores(logits: Array, scoring: Scoring) -> Array:
    """Turns a router's logits, [row, expert], into its scores."""
    if scoring is Scoring.SOFTMAX:
        return _softmax(logits)
    if scoring is Scoring.SIGMOID:
        return sigmoid(logits)
    scores: Array = np.sqrt(np.logaddexp(logits, 0))
    return scores


def _select(scores: Array, router: Router) -> Array:
    """Returns each row's top-k experts, the best first."""
    config = router.config
    scores_for_choice = scores.copy()
    if router.e_score_correction_bias:
        scores_for_choice += as_array(router.e_score_correction_bias)
    if config.n_group > 1:
        _mask_worst_groups(scores_for_choice, config.n_group, config.topk_group)
    return _best_first(scores_for_choice)[:, : config.top_k]


def _look_up(lookup: ExpertLookup, top_k: int) -> Array:
    """Returns the experts that the table names for each row's token."""
    listed = as_array(lookup.table)[as_array(lookup.tokens)]
    topk_ids: Array = listed[:, np.arange(top_k) % listed.shape[1]]
    return topk_ids


def _layer_of_expert(stacked: Linear, expert: int, slot: Tensor, offset: int) -> Linear:
    """Returns one expert's matrix, which is at `offset` in its slot, with its bias and scale."""
    weight = slot.view(offset, stacked.weight.shape, stacked.weight.type)
    bias = stacked.bias.rows(expert, 1) if stacked.bias else None
    scale = stacked.scale
    if scale and scale.shape[0] > 1:
        scale = scale.rows(expert, 1)
    return Linear(weight, bias, scale)


def _mask_worst_groups(scores: Array, n_group: int, topk_group: int) -> None:
    """Sets scores, [row, expert], to minus infinity outside each row's best groups."""
    num_rows = len(scores)
    grouped = scores.reshape(num_rows, n_group, -1)  # This is a view.
    group_scores = np.sort(grouped)[..., -2:].sum(-1)
    worst_groups = _best_first(group_scores)[:, topk_group:]
    grouped[np.arange(num_rows)[:, None], worst_groups] = -np.inf


def _best_first(values: Array) -> Array:
    """Returns each row's indices by falling value. On a tie, the lower index comes first."""
    return np.argsort(-values, kind="stable")


def _softmax(logits: Array) -> Array:
    return _normalize(np.exp(logits - logits.max(1, keepdims=True)))


def _normalize(values: Array) -> Array:
    normalized: Array = values / (values.sum(1, keepdims=True) + 1e-20)
    return normalized
