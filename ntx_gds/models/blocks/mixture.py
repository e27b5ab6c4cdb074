"""The feed-forward block of a mixture of experts."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.arena import Layout
from ntx_gds.backend.extra.experts import Expert, ExpertOps, Routing, Rule
from ntx_gds.backend.ops import Linear, Rows
from ntx_gds.backend.tensor import Array
from ntx_gds.models.blocks.base import Block, State, Weights
from ntx_gds.models.blocks.feed_forward import gated_shapes
from ntx_gds.models.inventory import Inventory, Tensors, linear
from ntx_gds.models.keys import Keys, damaged
from ntx_gds.sizes import ceil_div
from ntx_gds.weights.expert_cache import Guess

_SOFTMAX, _SIGMOID = 1, 2  # as `expert_gating_func` has them
_FUSED = "ffn_gate_up_exps.weight"
_SMALL_PASS_ROWS = 16


class Experts(NamedTuple):
    """Of a layer."""

    total: int
    size: int
    rule: Rule
    shared_size: int = 0  # of the expert that all rows use
    valve: bool = False  # on that one
    favoured: bool = False  # a bias steers the choice
    biased: bool = False
    clamped: bool = False


def read_experts(keys: Keys, size_key: str = "expert_feed_forward_length") -> Experts:
    """With a softmax among the picks."""
    total = keys.size("expert_count", 4096, 0)
    if keys.count("expert_group_count", total) > 1:
        raise keys.unsupported("with groups of experts")
    rule = Rule(keys.size("expert_used_count", total), scale=keys.multiplier("expert_weights_scale"))
    return Experts(total, keys.size(size_key, 1 << 20), rule)


def read_scored_experts(keys: Keys, *, sigmoid: bool) -> Experts:
    """DeepSeek's kind, whose rule the file spells out. `sigmoid` holds where it does not."""
    total, size = keys.size("expert_count", 4096, 0), keys.size("expert_feed_forward_length", 1 << 20)
    function = keys.count("expert_gating_func", 255) or (_SIGMOID if sigmoid else _SOFTMAX)
    groups = keys.count("expert_group_count", total) or 1
    if function not in (_SOFTMAX, _SIGMOID) or (function == _SOFTMAX and groups > 1):
        raise keys.unsupported(f"with expert_gating_func {function} over {groups} groups of experts")
    rule = Rule(
        used=keys.size("expert_used_count", total),
        sigmoid=function == _SIGMOID,
        normalise=keys.flag("expert_weights_norm", False),
        scale=keys.multiplier("expert_weights_scale"),
        groups=groups,
        groups_used=keys.size("expert_group_used_count", groups) if groups > 1 else 1,
    )
    if total % groups or rule.used > total // groups * rule.groups_used:
        raise damaged(keys.file, f"it picks {rule.used} of {total} experts from {rule.groups_used} of {groups} groups")
    return Experts(total, size, rule, size * keys.count("expert_shared_count", 64), favoured=rule.sigmoid)


class Mixture(Block):
    """Routes every row before it touches an expert, so a pass needs each expert once, however long it is.

    The experts' matrices are in `stack`. Their biases and scales are too small to read apart, and go with the router.
    """

    needs = (ExpertOps,)
    following: "Mixture | None" = None  # in a pass

    def __init__(self, have: Inventory, width: int, experts: Experts, norm: str = "ffn_norm") -> None:
        self.experts, self._width, self._norm = experts, width, f"{norm}.weight"
        total, shapes, stacked = experts.total, gated_shapes(width, experts.size), Tensors()
        tensors = have.floats(self._norm, width) | have.matrix("ffn_gate_inp.weight", total, width)
        if experts.favoured:
            tensors |= have.floats("exp_probs_b.bias", total)
        if experts.biased:
            tensors |= have.floats("ffn_gate_inp.bias", total)
        if experts.valve:
            tensors |= have.matrix("ffn_gate_inp_shexp.weight", 1, width)
        if experts.shared_size:
            for name, shape in gated_shapes(width, experts.shared_size).items():
                tensors |= have.linear(f"{name}_shexp", *shape)
        if _FUSED in have and not experts.biased:
            stacked |= have.matrix(_FUSED, total, 2 * experts.size, width)
            del shapes["ffn_gate"], shapes["ffn_up"]
        for name, shape in shapes.items():
            stacked |= have.matrix(f"{name}_exps.weight", total, *shape)
            if experts.biased:
                tensors |= have.floats(f"{name}_exps.bias", total, shape[0])
            if name not in have.scaled:
                have.floats(f"{name}_exps.input_scale", total, optional=True)
                tensors |= have.floats(f"{name}_exps.scale", total, optional=True)
        self.unit, self.stack = have.unit("ffn", tensors), have.stack(stacked)

    def scratch(self, rows: int, chunk_rows: int) -> Layout:
        return {
            "normed": ((rows, self._width), Type.F32),
            "picks": ((rows, self.experts.rule.used), Type.I32),
            "pick_weights": ((rows, self.experts.rule.used), Type.F32),
            "grouped_picks": ((rows * self.experts.rule.used,), Type.I32),
            "pick_results": ((min(rows, _SMALL_PASS_ROWS), self.experts.rule.used, self._width), Type.F32),
        }

    def run(self, w: Weights, s: State, chunks: Sequence[Rows]) -> None:
        """The order of the sum depends on the pass's size alone, so the cache's state cannot change a logit.

        A small pass keeps each pick's result, so hits can compute while misses load. A large one has no room for
        that, and takes the experts in order of number.
        """
        assert s.experts
        ops, grouped, results = s.extra(ExpertOps), s.scratch["grouped_picks"], s.scratch["pick_results"]
        count, step = sum(rows.size for rows in chunks), max(rows.size for rows in chunks)
        guess = self.following._guess(s, chunks) if s.look_ahead and self.following else None
        routing, counts = self._route(w, s, chunks, self.experts.rule)
        starts, small = list(accumulate(counts.tolist(), initial=0)), count <= _SMALL_PASS_ROWS
        compute, out = (ops.run_expert, results) if small else (ops.add_expert, s.x)
        shared = partial(self._add_shared, w, s, chunks)
        for number, matrices in s.experts.use(self.stack, counts / count, shared, hits_first=small, guess=guess):
            expert = self._expert(w, matrices, number)
            for first in range(starts[number], end := starts[number + 1], step):
                compute(routing, grouped.rows(first, min(step, end - first)), expert, out)
        for rows in chunks if small else ():
            ops.add_picks(rows.of(results), rows.of(s.x))

    def _route(self, w: Weights, s: State, chunks: Sequence[Rows], rule: Rule) -> tuple[Routing, Array]:
        """Also groups the picks, and gives each expert's count."""
        ops, count = s.extra(ExpertOps), sum(rows.size for rows in chunks)
        picks, weights = (s.scratch[name]._replace(shape=(count, rule.used)) for name in ("picks", "pick_weights"))
        routing = Routing(s.scratch["normed"], picks, weights)
        router = w[self._norm], linear(w, "ffn_gate_inp"), w.get("exp_probs_b.bias"), rule
        for rows in chunks:
            ops.route(rows.of(s.x), *router, routing.rows(rows.first, rows.size))
        return routing, ops.group(picks, self.experts.total, s.scratch["grouped_picks"])

    def _guess(self, s: State, chunks: Sequence[Rows]) -> Guess:
        """Our router on the stream of the layer before. Only its first picks are sure enough to pay for a read."""
        rule = self.experts.rule
        with s.weights.use(self.unit) as w:
            _, counts = self._route(w, s, chunks, rule._replace(used=ceil_div(rule.used, 2)))
        return Guess(self.stack, counts.nonzero()[0])

    def _add_shared(self, w: Weights, s: State, chunks: Sequence[Rows]) -> None:
        if self.experts.shared_size:
            shared = Expert(linear(w, "ffn_gate_shexp"), linear(w, "ffn_up_shexp"), linear(w, "ffn_down_shexp"))
            valve = linear(w, "ffn_gate_inp_shexp") if self.experts.valve else None
            for rows in chunks:
                s.extra(ExpertOps).add_shared(rows.of(s.scratch["normed"]), shared, valve, rows.of(s.x))

    def _expert(self, w: Weights, matrices: Weights, number: int) -> Expert:
        if fused := matrices.get(_FUSED):
            size = self.experts.size
            matrices |= {"ffn_gate_exps.weight": fused.rows(0, size), "ffn_up_exps.weight": fused.rows(size, size)}

        def part(name: str) -> Linear:
            biases, scales = w.get(f"{name}_exps.bias"), w.get(f"{name}_exps.scale")
            scale = scales.rows(number, 1) if scales else w.get(f"{name}.scale")
            return Linear(matrices[f"{name}_exps.weight"], biases.rows(number, 1) if biases else None, scale)

        return Expert(part("ffn_gate"), part("ffn_up"), part("ffn_down"), self.experts.clamped)
