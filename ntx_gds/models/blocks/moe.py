"""The feed-forward block of a mixture of experts."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.arena import Layout
from ntx_gds.backend.ops.core import Linear, Rows
from ntx_gds.backend.ops.moe import ExpertOps, MixtureDims, Router, Routing, Rule, Shelf, Stack
from ntx_gds.models.blocks.base import Block, State, Weights
from ntx_gds.models.blocks.feed_forward import gated_shapes
from ntx_gds.models.metadata import Keys, damaged
from ntx_gds.models.tensor_map import Inventory, Tensors, linear
from ntx_gds.sizes import ceil_div
from ntx_gds.weights.experts.host_fetch import Guess

_SOFTMAX, _SIGMOID = 1, 2  # as `expert_gating_func` has them
_FUSED = "ffn_gate_up_exps.weight"
_PARTS = "ffn_gate", "ffn_up", "ffn_down"
PROMPT_ROWS = 256  # so many pick nearly all that is guessed for them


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

    waits = True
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
        self._shapes = [matrix._replace(address=0) for matrix in self.stack.matrices()]
        self.sizes = MixtureDims(total, experts.rule.used, experts.size, experts.shared_size)

    def scratch(self, rows: int, chunk_rows: int) -> Layout:
        return {
            "normed": ((rows, self._width), Type.F32),
            "picks": ((rows, self.experts.rule.used), Type.I32),
            "pick_weights": ((rows, self.experts.rule.used), Type.F32),
            "valves": ((rows,), Type.F32),
            "pick_results": ((self.experts.rule.used, self._width), Type.F32),
        }

    def run(self, w: Weights, s: State, chunks: Sequence[Rows]) -> None:
        """The order of the sum depends on the pass's size alone, so the cache's state cannot change a logit.

        One row keeps each pick's result, so hits can compute while misses load. Many take the experts by number.
        """
        assert s.experts
        ops, results = s.extra(ExpertOps), s.scratch["pick_results"]
        stack = self._matrices(w, s.experts.shelf(self.stack))
        guess = self.following._guess(s, chunks) if s.look_ahead and self.following else None
        routing = self._route(w, s, chunks, self.experts.rule)
        shared = partial(s.piece, (self, "shared"), partial(self._add_shared, w, s, chunks, routing))
        meanwhile = shared if self.experts.shared_size else lambda: None
        waves = s.experts.use(self.stack, stack, routing.picks, meanwhile, guess)
        if routing.picks.shape[0] == 1:
            for wave in waves:
                ops.run_picks(routing, stack, wave.ranks, results)
            ops.add_picks(routing, results, s.x.rows(0, 1))
            return
        for wave in waves:
            for rows in chunks:
                ops.add_experts(routing.rows(rows.first, rows.size), stack, wave.experts, wave.picks, rows.of(s.x))

    def _route(self, w: Weights, s: State, chunks: Sequence[Rows], rule: Rule) -> Routing:
        shape = sum(rows.size for rows in chunks), rule.used
        picks, weights = s.scratch["picks"].view(0, shape, Type.I32), s.scratch["pick_weights"].view(0, shape, Type.F32)
        routing = Routing(s.scratch["normed"], picks, weights, s.scratch["valves"]).rows(0, shape[0])

        def route() -> None:
            valve = linear(w, "ffn_gate_inp_shexp") if self.experts.valve else None
            router = Router(w[self._norm], linear(w, "ffn_gate_inp"), w.get("exp_probs_b.bias"), valve, rule)
            for rows in chunks:
                s.extra(ExpertOps).route(rows.of(s.x), router, routing.rows(rows.first, rows.size))

        s.piece((self, rule.used), route)
        return routing

    def _guess(self, s: State, chunks: Sequence[Rows]) -> Guess:
        """Our router on the stream of the layer before. Only its first picks are sure enough to pay for a read."""
        assert s.experts
        rule = self.experts.rule
        with s.weights.use(self.unit) as w:
            picks = self._route(w, s, chunks[:1], rule._replace(used=ceil_div(rule.used, 2))).picks
        return s.experts.guess(self.stack, picks, from_ram=picks.shape[0] >= PROMPT_ROWS)

    def _add_shared(self, w: Weights, s: State, chunks: Sequence[Rows], routing: Routing) -> None:
        gate, up, down = (linear(w, f"{name}_shexp") for name in _PARTS)
        for rows in chunks:
            valves = rows.of(routing.valves) if self.experts.valve else None
            s.extra(ExpertOps).add_shared(rows.of(routing.normed), gate, up, down, valves, rows.of(s.x))

    def _matrices(self, w: Weights, shelf: Shelf) -> Stack:
        gate, up, down = (
            Linear(weight, w.get(f"{name}_exps.bias"), w.get(f"{name}_exps.scale", w.get(f"{name}.scale")))
            for name, weight in zip(_PARTS, self._shapes, strict=True)
        )
        return Stack(gate, up, down, shelf, self.experts.clamped)
