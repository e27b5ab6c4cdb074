"""The feed-forward block of a mixture of experts."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.arena import Layout
from ntx_gds.backend.ops.core import Linear, Rows
from ntx_gds.backend.ops.moe import (
    ExpertTable,
    ExpertWeights,
    MoeDims,
    MoeOps,
    Router,
    RouterConfig,
    Routing,
)
from ntx_gds.models.blocks.base import Block, ForwardContext, Weights
from ntx_gds.models.blocks.feed_forward import gated_shapes
from ntx_gds.models.metadata import Metadata, damaged
from ntx_gds.models.tensor_map import TensorMap, Tensors, linear
from ntx_gds.sizes import ceil_div
from ntx_gds.weights.experts.host_fetch import Prefetch

_SOFTMAX, _SIGMOID = 1, 2  # as `expert_gating_func` has them
_FUSED = "ffn_gate_up_exps.weight"
_PARTS = "ffn_gate", "ffn_up", "ffn_down"
PREFILL_ROWS = 256  # so many pick nearly all that is guessed for them


class MoeConfig(NamedTuple):
    """Of a layer."""

    n_expert: int
    n_ff: int
    router: RouterConfig
    n_ff_shared: int = 0  # of the expert that all rows use
    has_shared_expert_gate: bool = False  # on that one
    has_score_bias: bool = False  # a bias steers the choice
    biased: bool = False
    clamped: bool = False


def read_experts(metadata: Metadata, size_key: str = "expert_feed_forward_length") -> MoeConfig:
    """With a softmax among the picks."""
    total = metadata.size("expert_count", 4096, 0)
    if metadata.count("expert_group_count", total) > 1:
        raise metadata.unsupported("with groups of experts")
    rule = RouterConfig(
        metadata.size("expert_used_count", total), scale=metadata.multiplier("expert_weights_scale")
    )
    return MoeConfig(total, metadata.size(size_key, 1 << 20), rule)


def read_scored_experts(metadata: Metadata, *, sigmoid: bool) -> MoeConfig:
    """DeepSeek's kind, whose rule the file spells out. `sigmoid` holds where it does not."""
    total, size = (
        metadata.size("expert_count", 4096, 0),
        metadata.size("expert_feed_forward_length", 1 << 20),
    )
    function = metadata.count("expert_gating_func", 255) or (_SIGMOID if sigmoid else _SOFTMAX)
    groups = metadata.count("expert_group_count", total) or 1
    if function not in (_SOFTMAX, _SIGMOID) or (function == _SOFTMAX and groups > 1):
        raise metadata.unsupported(
            f"with expert_gating_func {function} over {groups} groups of experts"
        )
    rule = RouterConfig(
        top_k=metadata.size("expert_used_count", total),
        sigmoid=function == _SIGMOID,
        normalise=metadata.flag("expert_weights_norm", False),
        scale=metadata.multiplier("expert_weights_scale"),
        n_group=groups,
        topk_group=metadata.size("expert_group_used_count", groups) if groups > 1 else 1,
    )
    if total % groups or rule.top_k > total // groups * rule.topk_group:
        raise damaged(
            metadata.file,
            f"it picks {rule.top_k} of {total} experts from {rule.topk_group} of {groups} groups",
        )
    return MoeConfig(
        total,
        size,
        rule,
        size * metadata.count("expert_shared_count", 64),
        has_score_bias=rule.sigmoid,
    )


class MoE(Block):
    """Routes every row before it touches an expert, so a pass needs each expert once, however long it is.

    The experts' matrices are in `stack`. Their biases and scales are too small to read apart, and go with the router.
    """

    waits = True
    following: "MoE | None" = None  # in a pass

    def __init__(
        self, tensor_map: TensorMap, n_embd: int, experts: MoeConfig, norm: str = "ffn_norm"
    ) -> None:
        self.experts, self._n_embd, self._norm = experts, n_embd, f"{norm}.weight"
        total, shapes, stacked = experts.n_expert, gated_shapes(n_embd, experts.n_ff), Tensors()
        tensors = tensor_map.floats(self._norm, n_embd) | tensor_map.matrix(
            "ffn_gate_inp.weight", total, n_embd
        )
        if experts.has_score_bias:
            tensors |= tensor_map.floats("exp_probs_b.bias", total)
        if experts.biased:
            tensors |= tensor_map.floats("ffn_gate_inp.bias", total)
        if experts.has_shared_expert_gate:
            tensors |= tensor_map.matrix("ffn_gate_inp_shexp.weight", 1, n_embd)
        if experts.n_ff_shared:
            for name, shape in gated_shapes(n_embd, experts.n_ff_shared).items():
                tensors |= tensor_map.linear(f"{name}_shexp", *shape)
        if _FUSED in tensor_map and not experts.biased:
            stacked |= tensor_map.matrix(_FUSED, total, 2 * experts.n_ff, n_embd)
            del shapes["ffn_gate"], shapes["ffn_up"]
        for name, shape in shapes.items():
            stacked |= tensor_map.matrix(f"{name}_exps.weight", total, *shape)
            if experts.biased:
                tensors |= tensor_map.floats(f"{name}_exps.bias", total, shape[0])
            if name not in tensor_map.scaled:
                tensor_map.floats(f"{name}_exps.input_scale", total, optional=True)
                tensors |= tensor_map.floats(f"{name}_exps.scale", total, optional=True)
        self.unit, self.stack = tensor_map.unit("ffn", tensors), tensor_map.stack(stacked)
        self._shapes = [matrix._replace(address=0) for matrix in self.stack.matrices()]
        self.sizes = MoeDims(total, experts.router.top_k, experts.n_ff, experts.n_ff_shared)

    def scratch(self, rows: int, chunk_rows: int) -> Layout:
        return {
            "normed": ((rows, self._n_embd), Type.F32),
            "picks": ((rows, self.experts.router.top_k), Type.I32),
            "pick_weights": ((rows, self.experts.router.top_k), Type.F32),
            "valves": ((rows,), Type.F32),
            "pick_results": ((self.experts.router.top_k, self._n_embd), Type.F32),
        }

    def run(self, w: Weights, ctx: ForwardContext, chunks: Sequence[Rows]) -> None:
        """The order of the sum depends on the pass's size alone, so the cache's state cannot change a logit.

        One row keeps each pick's result, so hits can compute while misses load. Many take the experts by number.
        """
        assert ctx.experts
        ops, results = ctx.extra(MoeOps), ctx.scratch["pick_results"]
        stack = self._matrices(w, ctx.experts.expert_table(self.stack))
        guess = (
            self.following._guess(ctx, chunks) if ctx.prefetch_experts and self.following else None
        )
        routing = self._route(w, ctx, chunks, self.experts.router)
        shared = partial(
            ctx.run_graph_piece,
            (self, "shared"),
            partial(self._add_shared, w, ctx, chunks, routing),
        )
        meanwhile = shared if self.experts.n_ff_shared else lambda: None
        waves = ctx.experts.use(self.stack, stack, routing.topk_ids, meanwhile, guess)
        if routing.topk_ids.shape[0] == 1:
            for wave in waves:
                ops.run_experts(routing, stack, wave.ranks, results)
            ops.combine(routing, results, ctx.x.rows(0, 1))
            return
        for wave in waves:
            for rows in chunks:
                ops.add_experts(
                    routing.rows(rows.first, rows.size),
                    stack,
                    wave.experts,
                    wave.picks,
                    rows.of(ctx.x),
                )

    def _route(
        self, w: Weights, ctx: ForwardContext, chunks: Sequence[Rows], rule: RouterConfig
    ) -> Routing:
        shape = sum(rows.size for rows in chunks), rule.top_k
        picks, weights = (
            ctx.scratch["picks"].view(0, shape, Type.I32),
            ctx.scratch["pick_weights"].view(0, shape, Type.F32),
        )
        routing = Routing(ctx.scratch["normed"], picks, weights, ctx.scratch["valves"]).rows(
            0, shape[0]
        )

        def route() -> None:
            valve = linear(w, "ffn_gate_inp_shexp") if self.experts.has_shared_expert_gate else None
            router = Router(
                w[self._norm], linear(w, "ffn_gate_inp"), w.get("exp_probs_b.bias"), valve, rule
            )
            for rows in chunks:
                ctx.extra(MoeOps).route(rows.of(ctx.x), router, routing.rows(rows.first, rows.size))

        ctx.run_graph_piece((self, rule.top_k), route)
        return routing

    def _guess(self, ctx: ForwardContext, chunks: Sequence[Rows]) -> Prefetch:
        """Our router on the stream of the layer before. Only its first picks are sure enough to pay for a read."""
        assert ctx.experts
        rule = self.experts.router
        with ctx.weights.use(self.unit) as w:
            picks = self._route(
                w, ctx, chunks[:1], rule._replace(top_k=ceil_div(rule.top_k, 2))
            ).topk_ids
        return ctx.experts.prefetch(self.stack, picks, from_ram=picks.shape[0] >= PREFILL_ROWS)

    def _add_shared(
        self, w: Weights, ctx: ForwardContext, chunks: Sequence[Rows], routing: Routing
    ) -> None:
        gate, up, down = (linear(w, f"{name}_shexp") for name in _PARTS)
        for rows in chunks:
            valves = rows.of(routing.shared_gates) if self.experts.has_shared_expert_gate else None
            ctx.extra(MoeOps).add_shared(
                rows.of(routing.normed), gate, up, down, valves, rows.of(ctx.x)
            )

    def _matrices(self, w: Weights, shelf: ExpertTable) -> ExpertWeights:
        gate, up, down = (
            Linear(
                weight,
                w.get(f"{name}_exps.bias"),
                w.get(f"{name}_exps.scale", w.get(f"{name}.scale")),
            )
            for name, weight in zip(_PARTS, self._shapes, strict=True)
        )
        return ExpertWeights(gate, up, down, shelf, self.experts.clamped)
